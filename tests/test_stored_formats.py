"""What a release stored opens in every later one. Never regenerate a fixture: add one."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import yaml
from support.runs import Run

from finetune_app import load_model, predict
from finetune_app.cli.commands import main
from finetune_app.cli.compose import compose
from finetune_app.core.errors import UserError
from finetune_app.core.files import FORMAT_VERSION
from finetune_app.core.migrate import read_configs
from finetune_app.core.run_folder import RunFolder
from finetune_app.core.world import World
from finetune_app.run.train import run_training

FIXTURES = Path(__file__).parent / "stored"


@pytest.fixture(params=(1, 2, 3, 4))
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / f"v{request.param}", tmp_path / "stored"))
    return json.loads(Path("expected.json").read_text())


def test_a_stored_run_resumes_with_its_weights_optimizer_and_split(stored):
    run = Run(Path("run"))
    weights, steps = run.stored("model."), run.stored("optimizer.")["fc.weight.step"]
    record = json.loads(Path("run/dataset.json").read_text())
    images = record["images"]
    if record["format_version"] < 3:  # as if it had held out other images than today's rules do
        images["train/red/0-1-00.png"][0], images["val/red/1-1-00.png"][0] = "validation", "train"
    Path("run/dataset.json").write_text(json.dumps(record))

    assert main(["resume", "run", "run.max_steps=6"]) == 0
    assert run.events("resume")[0]["step"] == stored["stopped_at"]
    assert run.stored("optimizer.")["fc.weight.step"] == steps + 1
    # One step of AdamW moves a weight by about its rate at most.
    assert 0 < (run.stored("model.")["fc.weight"] - weights["fc.weight"]).abs().max() < 0.01
    assert main(["resume", "run"]) == 0
    assert (run.summary["status"], run.summary["steps"]) == ("finished", 8)
    assert json.loads(Path("run/dataset.json").read_text())["images"] == images


@pytest.mark.parametrize("name", ["rival", "steered"])
def test_stored_folds_keep_their_images_and_end_on_one_plan(tmp_path, monkeypatch, name):
    """Both runs were stopped in their second fold. A second model had scored the first of one."""
    monkeypatch.chdir(shutil.copytree(FIXTURES / "v3-folds", tmp_path / "stored"))
    shutil.copytree(FIXTURES / "v3/photos", "photos")
    images = json.loads(Path(name, "dataset.json").read_text())["images"]
    assert main(["resume", name]) == 0

    run = Run(Path(name))
    with (run.path / "out_of_fold.csv").open(newline="") as file:
        folds = {row["path"]: f"fold {row['fold']}" for row in csv.DictReader(file)}
    assert folds == {path: entry[0] for path, entry in images.items()}
    starts = Run(run.path / "folds/1").events("start")
    assert len(starts) == (2 if name == "rival" else 1)
    assert not (run.path / "folds/rival").exists()


@pytest.mark.parametrize("stored", [3], indirect=True)
def test_a_stored_run_notices_a_new_image_before_and_after_it_finishes(stored, capsys):
    old, new = Path("photos/train/red/0-1-00.png"), Path("photos/train/red/new.png")
    for _ in ("stopped", "finished"):
        shutil.copy(old, new)
        with pytest.raises(SystemExit):
            main(["resume", "run"])
        assert "added: train/red/new.png" in capsys.readouterr().err
        new.unlink()
        assert main(["resume", "run"]) == 0


@pytest.mark.parametrize("decoder", ["host", "device"])
@pytest.mark.parametrize("stored", [3], indirect=True)
def test_a_run_that_stored_a_decoder_resumes_without_it(stored, decoder):
    for path in Path("run").glob("*.yaml"):
        settings = yaml.safe_load(path.read_text())
        settings["data"]["decoder"] = decoder
        path.write_text(yaml.safe_dump(settings))
    assert main(["report", "run"]) == 0
    assert main(["resume", "run"]) == 0
    assert Run(Path("run")).summary["status"] == "finished"


@pytest.mark.parametrize("typed", ["data.decoder=device", "+data.decoder=host", "+experiment=old"])
def test_the_removed_decoder_key_is_explained(tmp_path, typed):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/old.yaml").write_text("# @package _global_\ndata: {decoder: device}")
    with pytest.raises(UserError, match=r"'data\.decoder'.* has been removed"):
        compose([typed], tmp_path)


@pytest.mark.parametrize("stored", [3], indirect=True)
def test_a_run_that_chose_its_batch_size_resumes_whether_or_not_32_was_typed(stored):
    path = Path("run/request.yaml")
    settings = yaml.safe_load(path.read_text())
    settings["data"]["batch_size"] = 32  # as format 3 stored it in either case
    path.write_text(yaml.safe_dump(settings))
    request = read_configs(RunFolder(Path("run"))).request
    for steps, typed in (6, None), (7, 32), (8, None):
        values = {"data.batch_size": typed, "run.max_steps": steps}
        run_training(request.with_values(values), World())
        assert yaml.safe_load(Path("run/config.yaml").read_text())["data"]["batch_size"] == 4
        assert Run(Path("run")).summary["steps"] == steps
    with pytest.raises(UserError, match=r"data\.batch_size: was 4, is 64"):
        run_training(request.with_values({"data.batch_size": 64}), World())


@pytest.mark.parametrize("stored", [3], indirect=True)
def test_a_run_that_stopped_with_only_the_first_model_of_its_search_starts_again(stored):
    shutil.rmtree("run/checkpoints")
    Path("run/summary.json").unlink()
    config = json.loads(Path("run/model/config.json").read_text())
    Path("run/model/config.json").write_text(json.dumps(config | {"is_first_model": True}))
    Path("run/model/of_another_library.json").touch()
    assert main(["resume", "run"]) == 0
    assert Run(Path("run")).summary["status"] == "finished"
    assert not Path("run/model/of_another_library.json").exists()


def test_a_stored_model_and_run_open(stored, capsys):
    assert main(["evaluate", "run/model", "photos/val"]) == 0
    scores, summary = json.loads(capsys.readouterr().out), Run(Path("run")).summary
    assert scores["confusion_matrix"] == summary["validation"]["confusion_matrix"]
    assert main(["report", "run"]) == 0
    assert f"{scores['accuracy']:.1%}" in Path("run/report.html").read_text("utf-8")


@pytest.mark.parametrize("stored", [3, 4], indirect=True)
def test_a_stored_model_predicts_as_it_did(stored):
    found = predict(load_model("run/model"), sorted(Path("photos/val").rglob("*.png")))
    assert found == [pytest.approx(fields, abs=1e-5) for fields in stored["predictions"]]


def test_every_record_carries_its_format_version(runs):
    run = runs.train("run")
    records = [json.loads(path.read_text()) for path in run.path.rglob("*.json")]
    records += [yaml.safe_load(path.read_text()) for path in run.path.glob("*.yaml")]
    records.append(run.events()[0])
    assert {record["format_version"] for record in records} == {FORMAT_VERSION}
