"""predict, evaluate, export and load_model, against plain timm, onnxruntime and scikit-learn."""

import csv
import io
import json
import os
import shutil
import sys

import numpy as np
import onnxruntime
import pytest
import timm
import torch
import torchvision
from PIL import Image
from safetensors.torch import load_file
from sklearn import metrics
from support.commands import command
from support.photos import make_photos
from support.runs import Runs

from finetune_app import embed, evaluate, load_model, predict
from finetune_app.cli.commands import main

CLASSES = {"=SUM(A1)": 14, "-1": 14, "007": 14}
NOVELTY = "novelty", "unfamiliar"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    for seed, split in enumerate(["train", "val", "test"]):
        make_photos(folder / "photos" / split, {k: n - 4 * seed for k, n in CLASSES.items()}, seed)
    model = ("model.name=test_resnet", "model._target_=null", "model.pretrained=false")
    phases = "thaw.phases=[{thaw:[all],steps:40}]"
    return Runs(folder, folder / "photos").train("run", *model, phases, "data.image_size=32")


def _images(trained, split="val"):
    return sorted((trained.path.parent / "photos" / split).rglob("*.png"))


@pytest.fixture(scope="module")
def by_plain_timm(trained):
    model = timm.create_model(f"local-dir:{trained.path / 'model'}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    inputs = torch.stack([transform(Image.open(path)) for path in _images(trained)])
    task = json.loads((trained.path / "model/config.json").read_text())["task"]
    calibrated = model(inputs).detach() / task["temperature"]
    return model.pretrained_cfg["label_names"], inputs, calibrated


def test_evaluate_gives_the_runs_own_scores(trained):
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


def test_predict_and_load_model_agree_with_plain_timm(trained, by_plain_timm):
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


def test_csv_cells_are_never_formulas(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(_images(trained)[0], "@cmd, é.png")
    command("predict", trained.path, "@cmd, é.png", "--top-k=3", "--output=out/found.csv")
    [row] = csv.DictReader(io.StringIO((tmp_path / "out/found.csv").read_text("utf-8")))
    assert list(row)[:3] == ["path", "label", "confidence"]
    assert row["path"] == "'@cmd, é.png"
    assert {row["label"], row["label_2"], row["label_3"]} == {"'=SUM(A1)", "-1", "007"}


def test_predict_names_what_it_cannot_read_and_does_the_rest(trained, tmp_path):
    shutil.copy(_images(trained)[0], tmp_path / "good.png")
    (tmp_path / "bad\x1b[2J.jpg").write_text("no image")
    (tmp_path / "notes.pdf").write_text("other")
    output = command("predict", trained.path, tmp_path, status=1)
    assert len(output.out.splitlines()) == 2
    assert "bad\\x1b[2J.jpg: not one of" in output.err
    assert "1 .pdf" in output.err


def test_a_failed_prediction_leaves_the_old_output(trained, tmp_path):
    (tmp_path / "old.csv").write_text(earlier := "path,label,confidence")
    output = command("predict", trained.path, "nowhere", "--output", tmp_path / "old.csv", status=1)
    assert "nowhere" in output.err
    assert [path.read_text() for path in tmp_path.iterdir()] == [earlier]


def test_evaluate_goes_by_class_name(trained, tmp_path):
    shutil.copytree(trained.path.parent / "photos/val/=SUM(A1)", tmp_path / "=SUM(A1)")
    scores = json.loads(command("evaluate", trained.path, tmp_path).out)
    assert scores["confusion_matrix"][2] == trained.summary["validation"]["confusion_matrix"][2]
    (tmp_path / "=SUM(A1)/bad.png").touch()
    assert "bad.png" in command("evaluate", trained.path, tmp_path, status=1).err
    assert (
        json.loads(command("evaluate", trained.path, tmp_path, "--skip-unreadable").out) == scores
    )
    make_photos(tmp_path, {"unknown": 1})
    counted = json.loads(command("evaluate", trained.path, tmp_path, "--skip-unreadable").out)
    assert counted == scores | {"unknown_classes": {"unknown": 1}}
    splits = trained.path.parent / "photos"
    assert "several splits" in command("evaluate", trained.path, splits, status=1).err
    scores = json.loads(command("evaluate", trained.path, splits, "--split=test").out)
    assert scores["confusion_matrix"] == trained.summary["test"]["confusion_matrix"]


def test_evaluate_reads_a_label_file_with_the_keys_of_training(trained, tmp_path):
    root = trained.path.parent / "photos/val"
    rows = [f"{path.relative_to(root)};big;{path.parent.name}" for path in _images(trained)]
    (labels := tmp_path / "labels.csv").write_text("\n".join(["file;size;the kind", *rows]))
    keys = f"data.root={root}", "data.label_column=the kind", "data.plain_labels=true"
    scores = json.loads(command("evaluate", trained.path, labels, "--batch-size=5", *keys).out)
    assert scores["confusion_matrix"] == trained.summary["validation"]["confusion_matrix"]
    model = load_model(trained.path)
    found = evaluate(model, labels, root=root, label_column="the kind", plain_labels=True)
    assert found["per_class"] == scores["per_class"]
    assert "takes no fit" in command("evaluate", trained.path, labels, "data.fit=pad", status=1).err


def test_a_name_that_is_not_utf8_reaches_standard_output_as_it_is(trained, tmp_path, monkeypatch):
    shutil.copy(_images(trained)[0], tmp_path / os.fsdecode(b"caf\xe9.png"))
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(raw := io.BytesIO(), write_through=True))
    assert main(["predict", str(trained.path), str(tmp_path)]) == 0
    assert b"caf\xe9.png," in raw.getvalue()


def test_probabilities_are_the_same_in_csv_json_and_python(trained, by_plain_timm):
    classes, _, logits = by_plain_timm
    asked = "predict", trained.path, *_images(trained), "--probabilities"
    rows = [json.loads(line) for line in command(*asked, "--format=jsonl").out.splitlines()]
    found = [[row["probabilities"][name] for name in classes] for row in rows]
    np.testing.assert_allclose(found, logits.softmax(1), atol=0.01)
    header, *cells = csv.reader(io.StringIO(command(*asked).out))
    assert header == ["path", "label", "confidence", "-1", "007", "'=SUM(A1)", *NOVELTY]
    assert [list(map(float, row[3:6])) for row in cells] == found
    images = (Image.open(path) for path in _images(trained))
    answers = predict(load_model(trained.path), images, probabilities=True, batch_size=4)
    np.testing.assert_allclose(
        [list(a["probabilities"].values()) for a in answers], found, atol=1e-5
    )

    middle = float(np.median(np.max(found, 1)))
    rows = command(*asked, f"--threshold={middle}", "--format=jsonl").out.splitlines()
    assert [json.loads(row)["label"] == "unsure" for row in rows] == list(np.max(found, 1) < middle)
    assert "no 'cat'" in command(*asked, "--threshold=cat=0.5", status=1).err
    assert "from 0 to 1" in command(*asked, "--threshold==SUM(A1)=95", status=1).err


def test_embeddings_are_timms_features_before_the_classifier(trained, tmp_path):
    paths, model = _images(trained), load_model(trained.path)
    (bad := tmp_path / "bad.png").touch()
    command("embed", trained.path, bad, *paths, "--output", tmp_path / "found.npz", status=1)
    found = np.load(tmp_path / "found.npz")
    assert found["paths"].tolist() == list(map(str, paths))
    inputs = torch.stack([model.preprocess(path) for path in paths])
    expected = model.forward_head(model.forward_features(inputs), pre_logits=True).detach()
    np.testing.assert_allclose(found["embeddings"], expected, atol=1e-5)
    np.testing.assert_allclose(embed(model, paths, batch_size=7), expected, atol=1e-5)
    with pytest.raises(ValueError, match=r"Cannot read .*bad\.png"):
        embed(model, [bad])


def test_the_onnx_file_takes_any_batch_size(trained, by_plain_timm, tmp_path):
    classes, inputs, logits = by_plain_timm
    command("export", trained.path / "model", "--output", tmp_path / "m.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == classes
    for count in (1, len(inputs)):
        [found] = session.run(None, {"images": inputs[:count].numpy()})
        np.testing.assert_allclose(found, logits[:count], atol=1e-4)


def test_large_weights_go_into_a_file_beside_the_onnx_model(runs, monkeypatch):
    run = runs.train("run", "+model.width=16", "run.max_steps=1")
    monkeypatch.setattr("finetune_app.inference.export._MAX_ONE_FILE_BYTES", 0)
    command("export", run.path, "--output", runs.folder / "out/m.onnx")
    moved = (runs.folder / "out").rename(runs.folder / "moved")
    assert sorted(path.name for path in moved.iterdir()) == ["m.onnx", "m.onnx.data"]
    model, path = load_model(run.path), next(runs.photos.rglob("*.png"))
    session = onnxruntime.InferenceSession(moved / "m.onnx")
    [logits] = session.run(None, {"images": model.preprocess(path)[None].numpy()})
    [answer] = predict(model, [path])
    assert torch.tensor(logits).softmax(1).max() == pytest.approx(answer["confidence"], abs=1e-4)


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
def test_validation_counts_each_image_once_on_three_ranks(runs, three_ranks, engine):
    # 13 images in batches of 12 leave two ranks with nothing in the last one.
    run = runs.train("run", "+model.batchnorm=true", f"engine={engine}", on=three_ranks)
    model, paths = load_model(run.path), sorted((runs.photos / "val").rglob("*.png"))
    logits = model(torch.stack([model.preprocess(path) for path in paths]))
    labels = torch.tensor([model.classes.index(path.parent.name) for path in paths])
    found = run.summary["validation"]
    assert found["loss"] == pytest.approx(torch.nn.functional.cross_entropy(logits, labels).item())
    assert found["confusion_matrix"] == metrics.confusion_matrix(labels, logits.argmax(1)).tolist()
