"""The real wandb client: offline, against a stand-in on loopback, and against a closed port."""

import json
import os
import shutil
import subprocess
import sys

import pandas as pd
import pytest
import yaml
from support.planted import planted_set
from support.ranks import free_port
from support.runs import REPOSITORY, Run
from support.wandb_server import StandIn, as_dict, offline_records, offline_rows

from finetune_app.cli.flags import as_overrides
from finetune_app.tracking.wandb_sink import event_row, results_row

KEY = "0123456789abcdef" * 2 + "deadbeef"
TRACKED = ("tracker=wandb", "train.log_every_steps=1")
FOLDS = (*TRACKED, "data.folds=2")


def _losses(rows, key="train/loss"):
    return [(row["step"], row[key]) for row in rows if key in row]


def _run_record(folder):
    return next(record.run for record in offline_records(folder) if record.HasField("run"))


def _name_and_tags(folder):
    record = _run_record(folder)
    return record.display_name, list(record.tags)


def _assert_no_key_on_disk(runs):
    files = [path for path in runs.folder.rglob("*") if path.is_file()]
    assert [path for path in files if KEY.encode() in path.read_bytes()] == []


def test_without_a_login_one_offline_run_holds_the_config_and_metrics(runs):
    assert runs.launch("run", *TRACKED, ranks=2) == [0, 0]
    run = Run(runs.folder / "run")
    [folder] = run.path.glob("wandb/offline-run-*")
    assert f"wandb sync {folder}" in runs.output

    records = list(offline_records(folder))
    rows = offline_rows(folder)
    config = as_dict(_run_record(folder).config.update)
    assert config["optim"]["lr"] == 0.01
    assert _losses(rows) == _losses(run.events("train"), "loss")
    assert _losses(rows, "validation/accuracy") == _losses(run.events("validation"), "accuracy")
    assert _losses(rows, "phase_start") == [(0, "phase 0"), (4, "phase 1"), (9, "phase 2")]
    last = [row for row in rows if "train/loss" in row][-1]
    for stage in ("stem", "head"):
        assert last[f"lr/{stage}"] == run.events("train")[-1]["lr"][stage]
    assert last["trainable_parameters"] == run.summary["phases"][-1]["trainable_parameters"]
    assert rows[-1]["best/accuracy"] == run.summary["validation"]["accuracy"]
    assert rows[-1]["best/per_class.nrows"] == 3
    assert any(key.startswith("best/confusion_matrix") for key in rows[-1])
    assert not any("mistakes" in key for key in rows[-1])
    assert "model" not in [record.artifact.type for record in records]
    assert not any(record.HasField("stats") for record in records)


def test_the_model_and_images_go_only_when_asked_for(runs):
    uploads = ("tracker.upload_model=true", "tracker.upload_images=true", "run.max_steps=1")
    assert runs.launch("run", *TRACKED, *uploads) == [0]
    [folder] = runs.folder.glob("run/wandb/offline-run-*")
    assert _name_and_tags(folder) == ("run", [])
    assert "model" in [record.artifact.type for record in offline_records(folder)]
    assert offline_rows(folder)[-1]["best/mistakes.count"] > 0


@pytest.mark.parametrize(
    ("typed", "tags"),
    [("[]", ["night", "v2"]), pytest.param("[mine]", ["mine"], marks=pytest.mark.slow)],
)
def test_the_environment_names_and_tags_a_run(runs, typed, tags):
    environment = {"WANDB_NAME": "first try", "WANDB_TAGS": "night,v2"}
    words = f"tracker.tags={typed}", "run.max_steps=1"
    assert runs.launch("run", *TRACKED, *words, environment=environment) == [0]
    [folder] = runs.folder.glob("run/wandb/offline-run-*")
    assert _name_and_tags(folder) == ("first try", tags)


def test_a_trial_of_the_sweep_file_logs_its_metric_to_the_agents_run(runs):
    sweep = yaml.safe_load((REPOSITORY / "examples/wandb_sweep.yaml").read_text())
    fixed = [word for word in sweep["command"] if word.startswith("+")]
    drawn = [f"--{k}={v.get('min') or v['values'][0]}" for k, v in sweep["parameters"].items()]
    agent = {"WANDB_SWEEP_ID": "sweep1", "WANDB_RUN_ID": "trial1"}
    assert runs.launch("run", *TRACKED, *fixed, *drawn, environment=agent) == [0]
    [folder] = runs.folder.glob("run/wandb/offline-run-*-trial1")
    assert _run_record(folder).sweep_id == "sweep1"
    assert sweep["metric"]["name"] in offline_rows(folder)[-1]


@pytest.mark.parametrize(
    ("words", "overrides"),
    [
        ("--optim.lr=0.1 --seed 3 --data.header", "optim.lr=0.1 seed=3 data.header=true"),
        ("--train.clip_norm=None data.root=None", "train.clip_norm=null data.root=null"),
        (
            "--experiment auto --+model.width=-4 --thaw lora",
            "+experiment=auto +model.width=-4 thaw=lora",
        ),
        ("--optim={'lr':0.1,'betas':[0.5,0.9]}", "++optim.lr=0.1|++optim.betas=[0.5, 0.9]"),
        ("-m --cfg job --config-dir a.b --run ~seed", "-m --cfg job --config-dir a.b --run ~seed"),
    ],
)
def test_an_agents_flags_become_overrides(words, overrides):
    assert as_overrides(words.split()) == overrides.split("|" if "|" in overrides else " ")


TRIAL = """
import sys, finetune_app, wandb
quiet = wandb.Settings(x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True)
with wandb.init(config={"seed": 5}, settings=quiet) as trial:
    trial.log({"before": 1})
    finetune_app.train(sys.argv[1], overrides=sys.argv[2:])
    trial.log({"after": 1})
"""


@pytest.mark.slow
def test_train_logs_to_the_trial_that_its_caller_has_opened(runs):
    agent = {"WANDB_SWEEP_ID": "sweep1", "WANDB_RUN_ID": "trial1", "WANDB_MODE": "offline"}
    words = runs.overrides("run", *TRACKED, "+experiment=folder")
    script = [sys.executable, "-c", TRIAL, runs.photos, *words]
    subprocess.run(script, cwd=runs.folder, env=os.environ | agent, check=True, timeout=600)
    [folder] = runs.folder.glob("**/offline-run-*")
    rows = offline_rows(folder)
    run = Run(runs.folder / "run")
    assert _losses(rows) == _losses(run.events("train"), "loss")
    assert rows[0]["before"] == rows[-1]["after"] == 1
    assert rows[-2]["best/accuracy"] == run.summary["validation"]["accuracy"]


def test_the_environment_chooses_the_folder_and_the_id_of_each_job(runs):
    environment = {"WANDB_DIR": str(runs.folder / "elsewhere"), "WANDB_RUN_ID": "mine"}
    words = *TRACKED, "run.max_steps=1"
    assert runs.launch("run", *words, environment=environment) == [0]
    sweep = ["--multirun", *runs.overrides(None, *words, "seed=0,1")]
    assert runs.launch("sweep", *sweep, environment=environment, bare=True) == [0]
    folders = sorted(runs.folder.glob("**/offline-run-*"))
    assert {folder.parents[1].name for folder in folders} == {"elsewhere"}
    assert sorted(_run_record(folder).run_id for folder in folders) == ["mine", "mine-0", "mine-1"]


def _without_folders_of_wandb():
    for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR", "XDG_DATA_HOME", "XDG_CACHE_HOME"):
        os.environ.pop(name, None)


def test_the_results_reach_wandb_from_an_unwritable_home(runs):
    options = {"environment": {"HOME": "/proc/nobody"}, "prepare": _without_folders_of_wandb}
    assert runs.launch("run", *TRACKED, "run.max_steps=1", **options) == [0]
    [folder] = runs.folder.glob("run/wandb/offline-run-*")
    assert offline_rows(folder)[-1]["best/per_class.nrows"] == 3


def test_long_names_are_shortened_and_stay_apart(runs):
    columns = ["a question " * 20 + end for end in ("one", "two")]
    paths = runs.photos.glob("train/*/*")
    rows = [(path, path.parent.name, "xy"[number % 2]) for number, path in enumerate(paths)]
    pd.DataFrame(rows, columns=["file", *columns]).to_csv(runs.folder / "a.csv", index=False)
    data = "data=csv", f"data.labels={runs.folder / 'a.csv'}", "task=multi_output"
    names = f"data.label_column=[{','.join(columns)}]", f"tracker.project={'p' * 200}"
    environment = {"WANDB_TAGS": f"{'t' * 70}1,{'t' * 70}2", "WANDB_RUN_ID": "i" * 70}
    words = *TRACKED, *data, *names, "run.max_steps=1"
    assert runs.launch("run", *words, environment=environment) == [0]
    assert "W&B stopped" not in runs.output
    [folder] = runs.folder.glob("run/wandb/offline-run-*")
    assert len(set(_name_and_tags(folder)[1])) == 2
    tables = [key for key in offline_rows(folder)[-1] if key.endswith("/per_class.nrows")]
    tables.remove("best/per_class.nrows")
    assert len(tables) == 2


@pytest.fixture
def server():
    with StandIn() as server:
        yield server
        server.shutdown()


@pytest.mark.slow
def test_a_resumed_run_continues_one_history_and_fills_in_what_an_outage_lost(runs, server):
    online = {"WANDB_BASE_URL": server.url, "WANDB_API_KEY": KEY}
    down = online | {"WANDB_BASE_URL": f"http://127.0.0.1:{free_port()}"}
    assert runs.launch("run", *TRACKED, "run.max_steps=3", environment=online) == [0]
    outage = ("run.max_steps=7", "tracker.timeout=2")
    assert runs.launch("run", *TRACKED, *outage, environment=down) == [0]
    run = Run(runs.folder / "run")
    assert "out of reach" in runs.output
    assert (run.summary["status"], run.summary["steps"]) == ("finished", 7)
    [offline] = run.path.glob("wandb/offline-run-*")
    assert [step for step, _ in _losses(offline_rows(offline))] == list(range(1, 8))

    assert runs.launch("run", *TRACKED, environment=online) == [0]
    assert "W&B stopped" not in runs.output
    [rows] = server.histories.values()
    assert _losses(rows) == _losses(run.events("train"), "loss")
    assert [step for step, _ in _losses(rows)] == list(range(1, 14))
    _assert_no_key_on_disk(runs)


@pytest.mark.slow
def test_a_resume_from_an_older_checkpoint_shows_each_step_once(runs, server):
    online = {"WANDB_BASE_URL": server.url, "WANDB_API_KEY": KEY}
    assert runs.launch("run", *TRACKED, "run.max_steps=7", environment=online) == [0]
    run = Run(runs.folder / "run")
    shutil.rmtree(run.checkpoints()[-1])
    shutil.copytree(run.path, runs.folder / "offline")
    assert runs.launch("run", *TRACKED, environment=online) == [0]
    assert [event["step"] for event in run.events("resume")] == [4]
    [rows] = server.histories.values()
    assert _losses(rows) == sorted(set(_losses(run.events("train"), "loss")))
    assert [step for step, _ in _losses(rows, "phase_start")] == [0, 4, 9]

    assert runs.launch("offline", *TRACKED) == [0]
    [offline] = runs.folder.glob("offline/wandb/offline-run-*")
    assert _losses(offline_rows(offline)) == _losses(rows)


@pytest.mark.slow
@pytest.mark.parametrize("is_restored", [False, True])
def test_steps_that_go_otherwise_after_an_older_checkpoint_are_logged(runs, server, is_restored):
    online = {"WANDB_BASE_URL": server.url, "WANDB_API_KEY": KEY}
    run = Run(runs.folder / "run")
    assert runs.launch("run", *TRACKED, "run.max_steps=4", environment=online) == [0]
    shutil.copytree(run.path, runs.folder / "backup")
    assert runs.launch("run", *TRACKED, "run.max_steps=8", environment=online) == [0]
    shutil.rmtree(run.path if is_restored else run.checkpoints()[-1])
    if is_restored:
        shutil.copytree(runs.folder / "backup", run.path)
    assert runs.launch("run", *TRACKED, "thaw.stretch=2", environment=online) == [0]
    [rows] = server.histories.values()
    assert set(_losses(run.events("train"), "loss")) <= set(_losses(rows))
    assert rows[-1]["best/accuracy"] == run.summary["validation"]["accuracy"]


@pytest.mark.slow
def test_an_upload_that_never_ends_is_reported(runs, server):
    server.stalls_uploads = True
    online = {"WANDB_BASE_URL": server.url, "WANDB_API_KEY": KEY}
    upload = ("tracker.upload_model=true", "tracker.timeout=6", "run.max_steps=1")
    assert runs.launch("run", *TRACKED, *upload, environment=online) == [0]
    assert "the model did not reach W&B" in runs.output
    assert "To upload the rest: wandb sync" in runs.output


@pytest.mark.parametrize(
    ("task", "metric", "table"),
    [("multi_label", "mean_average_precision", "per_class"), ("regression", "r2", "predictions")],
)
def test_the_other_tasks_and_decisions_have_rows(runs, task, metric, table):
    run = runs.train("run", *planted_set(runs.folder / "photos", task), "run.max_steps=1")
    validation = run.events("validation")[-1]
    best = run.summary["validation"]
    scores = {f"validation/{key}": validation[key] for key in ("loss", *run.summary["metrics"])}
    assert {k: v for k, v in event_row(validation).items() if "validation" in k} == scores

    words = {"question": "What next", "choice": "b", "reason": "It gained most."}
    decision = {"event": "decision", "step": 1, **words, "evidence": [{"a": 1}, {"a": "none"}]}
    assert event_row(decision)["decision/choice"] == "b"
    row = results_row(run.summary, [decision])
    assert row[f"best/{metric}"] == best[metric]
    assert row[f"best/{metric}_baseline"] == best["baseline"][metric]
    assert len(row[f"best/{table}"].data) == (31 if task == "regression" else 3)
    assert row["evidence"].get_column("a") == [1, "none"]


def test_a_fold_whose_last_event_has_a_row_still_logs_its_results(runs):
    ending_in_a_decision = "thaw.planner=auto", "train.validate_every_epochs=100"
    assert runs.launch("run", *FOLDS, *ending_in_a_decision) == [0]
    for number in "12":
        fold = Run(runs.folder / "run/folds" / number)
        assert number == "2" or event_row(fold.events()[-1])  # only the first fold decides
        [folder] = fold.path.glob("wandb/offline-run-*")
        assert offline_rows(folder)[-1]["best/accuracy"] == fold.summary["validation"]["accuracy"]


def test_under_a_sweeps_agent_the_trial_has_every_folds_scores(runs):
    agent = {"WANDB_SWEEP_ID": "sweep1", "WANDB_RUN_ID": "trial1"}
    assert runs.launch("run", *FOLDS, environment=agent) == [0]
    [folder] = runs.folder.glob("run/**/offline-run-*")
    [file] = folder.glob("files/media/table/folds_*.json")
    table = json.loads(file.read_text())
    logged = pd.DataFrame(table["data"], columns=table["columns"]).set_index("fold")
    answers = pd.read_csv(runs.folder / "run/out_of_fold.csv")
    expected = (answers["truth"] == answers["label"]).groupby(answers["fold"]).mean()
    assert logged["accuracy"].to_dict() == pytest.approx(expected.to_dict())


@pytest.mark.slow
def test_a_fold_that_starts_over_loses_no_rows(runs, server):
    online = {"WANDB_BASE_URL": server.url, "WANDB_API_KEY": KEY}
    words = *FOLDS, "model._target_=support.nets.Eventful", "thaw.phases=[{thaw:[all],steps:6}]"
    assert runs.launch("run", *words, environment=online | {"ACCIDENT": "error:5"}) == [1]
    [rows] = (rows for name, rows in server.histories.items() if name.endswith("-1"))
    failed = len(rows)
    assert runs.launch("run", *words, "optim.lr=0.02", environment=online) == [0]
    fold = Run(runs.folder / "run/folds/1")
    assert len(fold.events("start")) == 1
    assert _losses(rows[failed:]) == _losses(fold.events("train"), "loss")
    assert rows[-1]["best/accuracy"] == fold.summary["validation"]["accuracy"]
