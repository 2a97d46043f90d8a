"""predict, evaluate, export and load_model, against plain timm, onnxruntime and scikit-learn."""

import csv
import io
import json
import shutil

import numpy as np
import onnxruntime
import pytest
import timm
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file
from sklearn import metrics
from support.photos import make_photos
from support.runs import Runs

from finetune_app import load_model
from finetune_app.cli.commands import main
from finetune_app.tasks.metrics import score

CLASSES = {"=SUM(A1)": 14, "-1": 14, "007": 14}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    for seed, split in enumerate(["train", "val", "test"]):
        make_photos(folder / "photos" / split, {k: n - 4 * seed for k, n in CLASSES.items()}, seed)
    model = ("model.name=test_resnet", "model._target_=null", "model.pretrained=false")
    phases = "thaw.phases=[{thaw:[all],steps:40}]"
    return Runs(folder, folder / "photos").train("run", *model, phases, "data.image_size=32")


@pytest.fixture
def command(capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == status
        return capsys.readouterr()

    return run


def _images(trained, split="val"):
    return sorted((trained.path.parent / "photos" / split).rglob("*.png"))


@pytest.fixture(scope="module")
def by_plain_timm(trained):
    model = timm.create_model(f"local-dir:{trained.path / 'model'}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    inputs = torch.stack([transform(Image.open(path)) for path in _images(trained)])
    return model.pretrained_cfg["label_names"], inputs, model(inputs).detach()


def test_evaluate_gives_the_runs_own_scores(trained, command):
    assert trained.summary["validation"]["accuracy"] > 0.4
    for split, folder in (("validation", "val"), ("test", "test")):
        output = command(
            "evaluate", trained.path / "model", trained.path.parent / "photos" / folder
        )
        scores = json.loads(output.out)
        for key in ("accuracy", "balanced_accuracy", "samples", "per_class", "confusion_matrix"):
            assert scores[key] == trained.summary[split][key]
    best = max(event["accuracy"] for event in trained.events("validation"))
    assert trained.summary["validation"]["accuracy"] == best


def test_predict_and_load_model_agree_with_plain_timm(trained, by_plain_timm, command):
    classes, _, logits = by_plain_timm
    assert classes == sorted(CLASSES)
    folder = trained.path.parent / "photos/val"
    output = command(
        "predict", trained.path, folder, "--format=jsonl", "--top-k=9", "--batch-size=7"
    )
    rows = [json.loads(line) for line in output.out.splitlines()]
    assert [row["path"] for row in rows] == list(map(str, _images(trained)))
    for row, expected in zip(rows, logits.softmax(1), strict=True):
        found = {row[f"label{n}"]: row[f"confidence{n}"] for n in ("", "_2", "_3")}
        assert [found[name] for name in classes] == pytest.approx(expected.tolist(), abs=0.01)
        assert list(found.values()) == sorted(found.values(), reverse=True)

    model = load_model(trained.path / "model")
    inputs = torch.stack([model.preprocess(path) for path in _images(trained)])
    assert [model.classes[i] for i in model(inputs).argmax(1)] == [row["label"] for row in rows]


def test_csv_cells_are_never_formulas(trained, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(_images(trained)[0], "@cmd, é.png")
    command("predict", trained.path, "@cmd, é.png", "--top-k=3", "--output=out/found.csv")
    [row] = csv.DictReader(io.StringIO((tmp_path / "out/found.csv").read_text("utf-8")))
    assert list(row)[:3] == ["path", "label", "confidence"]
    assert row["path"] == "'@cmd, é.png"
    assert {row["label"], row["label_2"], row["label_3"]} == {"'=SUM(A1)", "-1", "007"}


def test_predict_names_what_it_cannot_read_and_does_the_rest(trained, command, tmp_path):
    shutil.copy(_images(trained)[0], tmp_path / "good.png")
    (tmp_path / "bad\x1b[2J.jpg").write_text("no image")
    (tmp_path / "phone.heic").write_text("other")
    output = command("predict", trained.path, tmp_path, status=1)
    assert len(output.out.splitlines()) == 2
    assert "bad\\x1b[2J.jpg: not one of" in output.err
    assert "1 .heic" in output.err


def test_a_failed_prediction_leaves_the_old_output(trained, command, tmp_path):
    (tmp_path / "old.csv").write_text("earlier")
    output = command("predict", trained.path, "nowhere", "--output", tmp_path / "old.csv", status=1)
    assert "nowhere" in output.err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_evaluate_goes_by_class_name(trained, command, tmp_path):
    shutil.copytree(trained.path.parent / "photos/val/=SUM(A1)", tmp_path / "=SUM(A1)")
    scores = json.loads(command("evaluate", trained.path, tmp_path).out)
    assert scores["confusion_matrix"][2] == trained.summary["validation"]["confusion_matrix"][2]
    (tmp_path / "=SUM(A1)/bad.png").touch()
    assert "bad.png" in command("evaluate", trained.path, tmp_path, status=1).err
    assert (
        json.loads(command("evaluate", trained.path, tmp_path, "--skip-unreadable").out) == scores
    )
    make_photos(tmp_path, {"unknown": 1})
    assert "no such classes" in command("evaluate", trained.path, tmp_path, status=1).err
    splits = trained.path.parent / "photos"
    assert "several splits" in command("evaluate", trained.path, splits, status=1).err


def test_the_onnx_file_takes_any_batch_size(trained, by_plain_timm, command, tmp_path):
    classes, inputs, logits = by_plain_timm
    command("export", trained.path / "model", "--format", "onnx", "--output", tmp_path / "m.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == classes
    for count in (1, len(inputs)):
        [found] = session.run(None, {"images": inputs[:count].numpy()})
        np.testing.assert_allclose(found, logits[:count], atol=1e-4)


def test_a_torchvision_model_loads_without_this_package(runs):
    model = ("model=torchvision", "model.name=shufflenet_v2_x0_5", "model.pretrained=false")
    run = runs.train("run", *model, "model._target_=null", "thaw.phases=[{thaw:[head],steps:1}]")
    config = json.loads((run.path / "model/config.json").read_text())
    plain = torchvision.models.get_model(config["architecture"], num_classes=config["num_classes"])
    plain.load_state_dict(load_file(run.path / "model/model.safetensors"))
    inputs = torch.randn(2, 3, 16, 16)
    assert plain.eval()(inputs).equal(load_model(run.path / "model")(inputs))


def test_a_model_folder_calls_a_function_only_on_trust(runs):
    run = runs.train("run", "model._target_=support.nets.build_net", "run.max_steps=1")
    with pytest.raises(ValueError, match="trust_code=True"):
        load_model(run.path / "model")
    assert load_model(run.path / "model", trust_code=True).classes == ["blue", "green", "red"]


def test_the_test_split_never_chooses_the_model(runs):
    root = shutil.copytree(runs.photos, runs.folder / "with test")
    make_photos(root / "test", {"red": 3, "blue": 2}, seed=7)
    tested, untested = runs.train("tested", f"data.root={root}"), runs.train("untested")
    assert tested.summary["validation"] == untested.summary["validation"]
    assert (tested.summary["test"]["samples"], untested.summary["test"]) == (5, None)


@pytest.mark.parametrize("engine", ["fsdp1", "fsdp2", "ddp"])
def test_validation_counts_each_image_once_on_three_ranks(runs, three_ranks, command, engine):
    # 13 images in batches of 12 leave two ranks with nothing in the last one.
    run = runs.train("run", "+model.batchnorm=true", f"engine={engine}", on=three_ranks)
    model, paths = load_model(run.path), sorted((runs.photos / "val").rglob("*.png"))
    logits = model(torch.stack([model.preprocess(path) for path in paths]))
    labels = torch.tensor([model.classes.index(path.parent.name) for path in paths])
    found = run.summary["validation"]
    assert found["loss"] == pytest.approx(torch.nn.functional.cross_entropy(logits, labels).item())
    assert found["confusion_matrix"] == metrics.confusion_matrix(labels, logits.argmax(1)).tolist()


@pytest.mark.filterwarnings("ignore")
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=30))
def test_scores_match_scikit_learn(pairs):
    truth, predicted = zip(*pairs, strict=True)
    scores = score(truth, predicted, "abcd")
    precision, recall, _, _ = metrics.precision_recall_fscore_support(
        truth, predicted, labels=range(4)
    )
    assert scores["accuracy"] == metrics.accuracy_score(truth, predicted)
    balanced = metrics.balanced_accuracy_score(truth, predicted)
    assert scores["balanced_accuracy"] == pytest.approx(balanced)
    assert [each["precision"] for each in scores["per_class"].values()] == list(precision)
    assert [each["recall"] for each in scores["per_class"].values()] == list(recall)
