"""Whole runs of each task: the summary, predict, evaluate and ONNX agree with scikit-learn."""

import csv
import io
import json

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from huggingface_hub import ModelCard
from PIL import Image
from scipy.special import expit
from sklearn import metrics
from support.commands import command
from support.photos import make_photos
from support.runs import Runs, assert_same_weights

from finetune_app import evaluate, load_model, predict
from finetune_app.tasks.calibration import threshold_rows

COLOURS = ["blue", "green", "red"]
LONGER = "thaw.phases=[{thaw:[head],steps:10},{thaw:[all],steps:20}]"
TIMM = ("model.name=test_resnet", "model._target_=null", "model.pretrained=false")
TASKS = {
    "multi_label": ("task=multi_label", "data.label_column=tags"),
    "regression": ("task=regression", "data.label_column=[grams,metres]", "augment.jitter=0"),
}


class Bounded(torch.nn.Module):
    """No scaling can be folded into this head."""

    def __init__(self, num_classes):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 4, 3)
        self.fc = torch.nn.Linear(4, num_classes)

    def forward(self, x):
        return 3 * self.fc(self.conv(x).mean((2, 3))).tanh()


class Wide:
    """Wide images with a stripe for each colour that they have, and two numbers that follow."""

    def __init__(self, folder):
        random = np.random.default_rng(0)
        self.folder = folder
        self.file = folder / "labels.csv"
        has = random.random((100, 3)) < 0.4
        has[~has.any(1), 0] = True
        numbers = np.stack([90_000 + 4_000 * has[:, 0], 0.002 * has[:, 1] + 0.001 * has[:, 2]], 1)
        numbers += random.normal(size=(100, 2)) * [300, 0.0001]
        rows = [["file", "split", "tags", "grams", "metres", "photographer"]]
        for i, own in enumerate(has):
            pixels = random.integers(0, 150, (16, 48, 3)) + random.integers(0, 60, 3)
            for place in np.flatnonzero(own):
                pixels[:, 16 * place : 16 * place + 16, 2 - place] += 45
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{i:03}.png")
            tags = [name for name, present in zip(COLOURS, own, strict=True) if present]
            rows.append([f"{i:03}.png", "train" if i < 60 else "val", tags, *numbers[i], "me"])
        with self.file.open("w") as file:
            csv.writer(file).writerows(rows)
        self.held_out = sorted(folder.glob("*.png"))[60:]
        self.truth = {"multi_label": has[60:], "regression": numbers[60:]}

    def train(self, folder, name, task, *extra, **options):
        data = "data=csv", f"data.labels={self.file}", *TASKS[task]
        return Runs(folder, self.folder).train(name, *data, *extra, **options)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return Wide(tmp_path_factory.mktemp("wide"))


@pytest.fixture(scope="module", params=TASKS)
def trained(request, wide, tmp_path_factory):
    task = request.param
    fitted = "thaw.phases=[{thaw:[head],steps:1,solve:auto}]", "data.image_size=32"
    settings = (*TIMM, *fitted) if task == "regression" else (LONGER,)
    return wide.train(tmp_path_factory.mktemp("run"), "run", task, *settings)


def by_scikit_learn(task, truth, answers):
    if task == "regression":
        values = [[answer["values"][name] for name in ("grams", "metres")] for answer in answers]
        return {
            "r2": metrics.r2_score(truth, values),
            "mae": metrics.mean_absolute_error(truth, values),
            "rmse": metrics.root_mean_squared_error(truth, values),
        }
    scores = [[answer["probabilities"][name] for name in COLOURS] for answer in answers]
    given = [[name in answer["labels"] for name in COLOURS] for answer in answers]
    return {
        "mean_average_precision": metrics.average_precision_score(truth, scores),
        "macro_f1": metrics.f1_score(truth, given, average="macro"),
        "micro_f1": metrics.f1_score(truth, given, average="micro"),
    }


def test_the_summary_and_evaluate_match_scikit_learn_on_the_predictions(trained, wide):
    task = trained.summary["task"]
    scores = trained.summary["validation"]
    asked = "predict", trained.path, *wide.held_out, *["--probabilities"] * (task != "regression")
    answers = [json.loads(line) for line in command(*asked, "--format=jsonl").out.splitlines()]
    expected = by_scikit_learn(task, wide.truth[task], answers)
    evaluated = json.loads(command("evaluate", trained.path, wide.file, "--split=validation").out)
    for found in (scores, evaluated):
        assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-3)
    select = trained.summary["select"]
    assert scores["beats_guessing"]
    assert scores[select] == pytest.approx(max(e[select] for e in trained.events("validation")))

    row = next(csv.DictReader(io.StringIO(command(*asked).out)))
    by_name = answers[0].get("values") or answers[0]["probabilities"]
    assert {name: float(row[name]) for name in by_name} == by_name
    assert json.loads(row.get("labels", "null")) == answers[0].get("labels")
    assert "not apply" in command(*asked, "--top-k=2", status=1).err


def test_evaluate_says_when_a_file_lacks_the_columns_of_training(trained, wide, tmp_path):
    rows = list(csv.reader(wide.file.read_text().splitlines()))[61:]
    is_numbers = trained.summary["task"] == "regression"
    header, kept = (["Grams", "Metres"], slice(3, 5)) if is_numbers else (["labels"], slice(2, 3))
    with (labels := tmp_path / "other.csv").open("w") as file:
        csv.writer(file).writerows([["image", *header], *([row[0], *row[kept]] for row in rows)])
    output = command("evaluate", trained.path, labels, f"data.root={wide.folder}")
    assert json.loads(output.out)["loss"] == pytest.approx(
        trained.summary["validation"]["loss"], 1e-3
    )
    assert is_numbers or "other columns than training" in output.err


def test_onnx_gives_what_predict_gives(trained, wide, tmp_path):
    command("export", trained.path, "--output", tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    model = load_model(trained.path)
    metadata = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    assert metadata["preprocessing"]["fit"] == metadata["preprocessing"]["crop_mode"] == "squash"
    inputs = torch.stack([model.preprocess(path) for path in wide.held_out])
    [found] = session.run(None, {"images": inputs.numpy()})
    if metadata["task"]["name"] == "regression":
        expected = [list(answer["values"].values()) for answer in predict(model, wide.held_out)]
        plain = timm.create_model(f"local-dir:{trained.path / 'model'}", pretrained=True).eval()
        for outputs in (found, model(inputs).detach(), plain(inputs).detach()):
            assert (np.abs(np.asarray(outputs) - expected) < [1, 1e-6]).all()
    else:
        answers = predict(model, wide.held_out, probabilities=True)
        expected = [list(answer["probabilities"].values()) for answer in answers]
        np.testing.assert_allclose(expit(found), expected, atol=1e-4)
        given = [[name in answer["labels"] for name in COLOURS] for answer in answers]
        assert (expit(found) >= metadata["task"]["thresholds"]).tolist() == given


def test_the_hub_reads_the_model_card_and_its_example_runs(trained, wide):
    card = ModelCard.load(trained.path / "model/README.md")
    found = {result.metric_type: result.metric_value for result in card.data.eval_results}
    scores = trained.summary["validation"]
    assert found == pytest.approx({m: scores[m] for m in trained.summary["metrics"]}, abs=1e-6)
    assert str(wide.folder.parent) not in card.content
    for example in card.text.split("```python")[1:]:
        code = example.partition("```")[0].replace("MODEL_FOLDER", str(trained.path / "model"))
        exec(code.replace("photo.jpg", str(wide.held_out[0])), {})


def test_a_head_that_is_not_linear_still_gives_the_labels_units(wide, tmp_path):
    bounded = "model._target_=test_task_runs.Bounded", "thaw.phases=[{thaw:[all],steps:30}]"
    run = wide.train(tmp_path, "run", "regression", *bounded)
    model = load_model(run.path)
    outputs = model(torch.stack([model.preprocess(path) for path in wide.held_out])).detach()
    expected = pytest.approx(run.summary["validation"]["r2"], abs=1e-4)
    assert metrics.r2_score(wide.truth["regression"], outputs) == expected
    assert evaluate(model, wide.file, split="validation")["r2"] == expected


@pytest.mark.parametrize(
    ("task", "engine"),
    [
        ("multi_label", "fsdp1"),
        ("regression", "fsdp2"),
        pytest.param("multi_label", "fsdp2", marks=pytest.mark.slow),
        pytest.param("multi_label", "ddp", marks=pytest.mark.slow),
        pytest.param("regression", "fsdp1", marks=pytest.mark.slow),
        pytest.param("regression", "ddp", marks=pytest.mark.slow),
    ],
)
def test_two_ranks_train_as_one_process_does(wide, tmp_path, two_ranks, task, engine):
    settings = "optim=sgd", "cache.trunk=true"
    alone = wide.train(tmp_path, "alone", task, *settings)
    shared = wide.train(tmp_path, "shared", task, *settings, f"engine={engine}", on=two_ranks)
    assert_same_weights(shared.final_weights(), alone.final_weights(), 1e-5)
    for name in ("loss", *alone.summary["metrics"]):
        expected = pytest.approx(alone.summary["validation"][name], rel=1e-3)
        assert shared.summary["validation"][name] == expected


def test_an_unbalanced_run_says_what_it_chose_and_its_thresholds_hold_in_predict(runs, capsys):
    root = runs.folder / "parts"
    make_photos(root / "train", {"good": 40, "=bad": 10, "[odd](x)": 1})
    make_photos(root / "val", {"good": 20, "=bad": 10}, seed=1)
    make_photos(root / "val", {"good": 0, "=bad": 0, "[odd](x)": 1}, seed=1)
    run = runs.train("run", f"data.root={root}", "train.class_weights=null", LONGER)
    said = capsys.readouterr().out
    scores = run.summary["validation"]
    assert "balanced accuracy picks the best model" in said
    assert any(" accuracy" in line and f"{20 / 31:.1%}" in line for line in said.splitlines())
    assert "never gets [odd](x) right" in said
    assert r"\[odd\](x)" in (run.path / "model/README.md").read_text()
    assert scores["balanced_accuracy"] == max(
        e["balanced_accuracy"] for e in run.events("validation")
    )

    model = load_model(run.path)
    paths = sorted(root.glob("val/*/*"))
    truth = [path.parent.name == "=bad" for path in paths]
    table = csv.DictReader(io.StringIO((run.path / "thresholds.csv").read_text()))
    rows = [row for row in table if row["class"] == "'=bad"]
    assert float(rows[-1]["recall"]) == 1
    for row in rows:
        answers = predict(model, paths, thresholds={"=bad": float(row["threshold"])}, batch_size=5)
        flagged = [answer["label"] == "=bad" for answer in answers]
        found = metrics.precision_score(truth, flagged), metrics.recall_score(truth, flagged)
        assert found == pytest.approx((float(row["precision"]), float(row["recall"])), abs=1e-6)

    answers = predict(model, paths)
    wrong = [
        a["confidence"] for a, p in zip(answers, paths, strict=True) if a["label"] != p.parent.name
    ]
    mistakes = json.loads((run.path / "mistakes.json").read_text())["mistakes"]
    assert [m["confidence"] for m in mistakes] == pytest.approx(sorted(wrong)[::-1], abs=1e-4)
    error = evaluate(model, root / "val")["calibration_error"]
    assert error == pytest.approx(run.summary["calibration"]["error_after"], abs=1e-4)


@pytest.mark.parametrize("sharpness", [0.1, 1, 6])
def test_every_percent_of_recall_has_a_threshold_that_costs_little_more_than_it_must(sharpness):
    random = np.random.default_rng(0)
    truth = random.random((3000, 1)) < 0.2
    scores = expit(sharpness * (random.normal(size=truth.shape) + 2 * truth - 1))
    rows = list(threshold_rows(scores, truth, ["a"]))
    precisions, recalls, _ = metrics.precision_recall_curve(truth, scores)
    assert len(rows) <= 100
    for wanted in (0.5, 0.95, 1):
        _, threshold, precision, recall, flagged, _ = next(row for row in rows if row[3] >= wanted)
        given = scores >= threshold
        expected = metrics.precision_score(truth, given), metrics.recall_score(truth, given)
        assert (precision, recall, flagged) == pytest.approx((*expected, given.mean()), abs=1e-6)
        assert precision > precisions[recalls >= wanted][-1] - 0.03
