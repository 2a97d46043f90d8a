"""Several columns in one model, each held to a model of its own and to scikit-learn."""

import copy
import csv
import io
import json
import re
import shlex
from itertools import product

import numpy as np
import onnxruntime
import pytest
import torch
from huggingface_hub import ModelCard
from PIL import Image
from sklearn import metrics
from support.commands import command
from support.datasets import load
from support.photos import picture
from support.runs import Runs, assert_same_weights
from support.scores import judged
from torch.nn import functional

from finetune_app import evaluate, load_model, predict
from finetune_app.cli.compose import compose
from finetune_app.core.config import TrainConfig
from finetune_app.core.errors import UserError
from finetune_app.data.labels.spec import LabelSpec
from finetune_app.tasks.registry import new_task, stored_task
from finetune_app.tracking.wandb_sink import results_row

NAN = np.nan
OUTPUTS = ["colour=blue", "colour=green", "colour=red", "level=0", "level=1", "level=2", "grams"]
PHASES = "thaw.phases=[{thaw:[head],solve:true,steps:1},{thaw:[all],steps:6}]"


def prepared(name, classes, targets, label_spec=None):
    task = new_task(name, classes, label_spec)
    task.prepare(TrainConfig(), targets)
    return task


def read(folder, text, kind="columns", **options):
    for number in range(30):
        picture(number).save(folder / f"{number}.png")
    (folder / "labels.csv").write_text(text)
    return load(folder, kind, source="csv", labels=str(folder / "labels.csv"), **options).source


def test_each_column_is_read_as_what_it_holds(tmp_path):
    source = read(
        tmp_path,
        "file;a=b;grade;kg;note\n0.png;rust;10;-1,5;x\n1.png;None;2,00;;y\n2.png;NA;2;0;z\n"
        "3.png;rust;;3;\n4.png;;NA;;\n5.png;skip;0;1;\n",
        label_column=["a=b", "grade", "kg"],
        ignore_labels=["skip"],
    )
    assert source.classes == ["a\\=b=None", "a\\=b=rust", "grade=0", "grade=2", "grade=10", "kg"]
    expected = [
        [0, 1, 0, 0, 1, -1.5],
        [1, 0, 0, 1, 0, NAN],
        [NAN, NAN, 0, 1, 0, 0],
        [0, 1, NAN, NAN, NAN, 3],
        [NAN, NAN, 1, 0, 0, 1],
    ]
    np.testing.assert_array_equal(source.targets, expected)
    assert any("4 unknown cell" in note for note in source.notes)


def test_an_ignored_number_takes_only_its_own_cell_however_it_is_written(tmp_path):
    text = "file,grade,kg,cm\n0.png,-999.00,1.5,-999.00\n1.png,1,-9.99e2,2.5\n2.png,2,0.5,0.5\n"
    source = read(tmp_path, text, label_column=["grade", "kg", "cm"], ignore_labels=["-999"])
    expected = [[NAN, NAN, 1.5, NAN], [1, 0, NAN, 2.5], [0, 1, 0.5, 0.5]]
    np.testing.assert_array_equal(source.targets, expected)


def test_column_kinds_overrule_the_guess(tmp_path):
    rows = (f"{n}.png,{n % 3},{('Mild', 'bad', 'none')[n % 3]},{n % 15}" for n in range(30))
    text = "file,count,state,breed\n" + "\n".join(rows)
    with pytest.raises(UserError, match=r"classes or a measurement.*column_kinds\.breed"):
        read(tmp_path, text)
    kinds = {"count": "number", "state": ["none", "mild", "bad"], "breed": "class"}
    source = read(tmp_path, text, column_kinds=kinds)
    assert source.classes[:5] == ["count", "state=none", "state=mild", "state=bad", "breed=0"]
    reading = {"column_kinds": kinds}
    task = prepared("multi_output", source.classes, source.targets, LabelSpec(reading))
    assert task.key_metrics[2:] == ("count/r2", "state/quadratic_kappa", "breed/accuracy")
    with pytest.raises(UserError, match="line 3 has 'bad'"):
        read(tmp_path, text, column_kinds=kinds | {"state": ["none", "mild"]})


def test_a_validation_file_may_lack_a_class_or_add_one(tmp_path):
    (tmp_path / "val.csv").write_text("file,Size,kind\n4.png,1,b\n5.png,2,new\n")
    text = "file,kind,size\n0.png,a,0.5\n1.png,b,1.5\n2.png,a,1\n3.png,b,7\n"
    source = read(tmp_path, text, validation_labels=str(tmp_path / "val.csv"))
    assert source.classes == ["kind=a", "kind=b", "size"]
    np.testing.assert_array_equal(source.targets[-2:], [[0, 1, 1], [NAN, NAN, 2]])


def test_a_later_file_cannot_turn_grades_into_classes(tmp_path):
    text = "file,grade,kg\n0.png,0,1.5\n1.png,1,2.5\n2.png,2,1\n"
    later = tmp_path / "more.csv"
    later.write_text("file,grade,kg\n3.png,1,2\n4.png,about 2,1\n")
    with pytest.raises(UserError, match=r"line 3 has 'about 2'.*no grade"):
        read(tmp_path, text, more_labels=str(later))


@pytest.mark.parametrize("header", ["disease,leaf side", "label,class", "label,grade 0=none"])
def test_several_likely_columns_lead_to_a_command_that_works(tmp_path, header):
    text = f"file,{header}\n" + "".join(f"{n}.png,{'ab'[n % 2]},{'xyz'[n % 3]}\n" for n in range(9))
    try:
        said = " ".join(read(tmp_path, text, "one").notes)
    except UserError as error:
        said = str(error)
    config = compose(shlex.split(re.search(r"task=multi_output '.*?'", said)[0]))
    assert config.data.label_columns == header.split(",")


@pytest.fixture(scope="module")
def cells():
    random = np.random.default_rng(0)
    colour = random.choice(3, 90, p=[0.7, 0.2, 0.1])
    level = random.integers(0, 3, 90)
    grams = 500 + 20 * random.normal(size=(90, 1))
    targets = np.hstack([np.eye(3)[colour], np.eye(3)[level], grams]).astype(np.float32)
    features = torch.tensor(targets @ random.normal(size=(7, 12)) + random.normal(size=(90, 12)))
    targets[:9, :3] = NAN
    targets[5:20, 3:6] = NAN
    targets[30:35, 6] = NAN
    task = prepared("multi_output", OUTPUTS, targets)
    return task, features.float(), targets, colour, level


def test_an_empty_cell_costs_only_that_cell(cells):
    task, _, targets, colour, level = cells
    logits = torch.randn(90, 7, generator=torch.Generator().manual_seed(0), requires_grad=True)
    loss = task.loss_sum(logits, torch.tensor(targets))
    loss.backward()
    np.testing.assert_array_equal(logits.grad == 0, np.isnan(targets))

    weights = torch.tensor(81 / 3 / np.bincount(colour[9:])).float()
    rows = np.r_[:5, 20:90]
    grams = targets[:, 6]
    expected = (
        functional.cross_entropy(logits[9:, :3], torch.tensor(colour[9:]), weights, reduction="sum")
        + functional.cross_entropy(logits[rows, 3:6], torch.tensor(level[rows]), reduction="sum")
        + np.nansum(
            (logits[:, 6].detach().numpy() - (grams - np.nanmean(grams)) / np.nanstd(grams)) ** 2
        )
    )
    assert loss.item() == pytest.approx(expected.item() / 3, rel=1e-5)
    assert task.loss_weight(targets) == pytest.approx((81 + 75 + 85) / 3)


def test_each_head_is_that_of_a_model_of_its_own(cells):
    task, features, targets, colour, _ = cells
    weight, bias, _ = task.fit_head(features, targets)
    alone = prepared("single_label", "abc", colour[9:])
    torch.testing.assert_close((weight[:3], bias[:3]), alone.fit_head(features[9:], colour[9:])[:2])
    rows = np.r_[:30, 35:90]
    grams = targets[rows, 6:]
    alone = prepared("regression", ["grams"], grams)
    torch.testing.assert_close((weight[6:], bias[6:]), alone.fit_head(features[rows], grams)[:2])


def test_a_copy_is_calibrated_without_the_original(cells):
    task, features, targets, *_ = cells
    before = task.to_record()
    calibrated = copy.copy(task)
    calibrated.calibrate(5 * task.out_of_fold(features, targets).numpy(), targets)
    assert task.to_record() == before != calibrated.to_record()


def test_a_scale_that_is_taken_over_survives_storing(cells):
    task = copy.copy(cells[0])
    task.scale = task.scale * [2, 2, 2, 4, 4, 4, 1]
    assert stored_task(task.to_record(), OUTPUTS).scale.tolist() == task.scale.tolist()


def test_a_wrong_cell_is_the_first_suspect():
    level = np.arange(60) % 3
    targets = np.hstack([np.eye(3)[np.arange(60) // 20], np.eye(3)[level]]).astype(np.float32)
    features = torch.tensor(targets + np.random.default_rng(0).normal(0, 0.1, (60, 6))).float()
    targets[7, 3:] = [0, 0, 1]
    targets[8, :3] = NAN
    task = prepared("multi_output", OUTPUTS[:6], targets)
    review = task.review_labels(task.out_of_fold(features, targets).numpy(), features, targets)
    assert np.flatnonzero(review.doubted).tolist() == [7] == [review.scores.argmax()]
    assert task.label_text(review.suggested[7]) == "colour=blue, level=1"


def test_a_column_without_known_cells_has_no_score(cells):
    task, _, targets, *_ = cells
    scores = judged(task, np.zeros((4, 7), np.float32), targets[5:9])
    assert list(scores["outputs"]) == ["grams"]
    assert (scores["colour/accuracy"], scores["mean_score"]) == (None, scores["grams/r2"])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outputs")
    random = np.random.default_rng(0)
    rows = []
    for number in range(120):
        tint, level = random.integers(0, 3, 2)
        pixels = np.asarray(picture(number, tint)) * (0.4 + 0.25 * level)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number:03}.png")
        row = {"colour": ("red", "green", "blue")[tint], "level": level}
        row["grams"] = round(5000 + 10 * pixels.mean(), 1)
        row |= {list(row)[number % 3]: ""} if number % 7 == 0 else {}
        rows.append({"file": f"{number:03}.png", "split": "train" if number < 80 else "val", **row})
    with (folder / "labels.csv").open("w") as file:
        (table := csv.DictWriter(file, rows[0])).writeheader()
        table.writerows(rows)
    runs = Runs(tmp_path_factory.mktemp("runs"), folder)
    words = "data=csv", f"data.labels={folder / 'labels.csv'}", "task=multi_output", PHASES
    words += ("data.label_column=[colour,level,grams]",)
    return runs, words, runs.train("run", *words, report=True), rows[80:]


def test_the_summary_predict_and_evaluate_agree_with_scikit_learn(trained):
    runs, _, run, rows = trained
    model = load_model(run.path / "model", trust_code=True)
    answers = predict(model, [row["file"] for row in rows], root=runs.photos)

    def pairs(column, field):
        both = [
            (r[column], a["outputs"][column][field]) for r, a in zip(rows, answers, strict=True)
        ]
        return zip(*(pair for pair in both if pair[0] != ""), strict=True)

    truth, given = pairs("level", "label")
    expected = {
        "colour/accuracy": metrics.accuracy_score(*pairs("colour", "label")),
        "level/quadratic_kappa": metrics.cohen_kappa_score(
            truth, list(map(int, given)), weights="quadratic"
        ),
        "grams/r2": metrics.r2_score(*pairs("grams", "value")),
    }
    assert min(expected.values()) > 0.3
    expected["mean_score"] = np.mean(list(expected.values()))
    scored = evaluate(model, runs.photos / "labels.csv", split="validation")
    for scores in (run.summary["validation"], scored):
        assert {key: scores[key] for key in expected} == pytest.approx(expected, abs=1e-3)
    temperatures = [own["temperature"] for own in run.summary["calibration"]["outputs"].values()]
    assert len(set(temperatures)) == 2  # one for each column of classes

    (other := runs.folder / "other.csv").write_text("Level,image\n2,080.png\n2,081.png\n")
    assert list(evaluate(model, other, root=runs.photos)["outputs"]) == ["level"]


def test_predict_and_explain_name_each_column(trained, tmp_path):
    runs, _, run, _ = trained
    asked = run.path, runs.photos / "080.png", "--trust-code"
    [row] = csv.DictReader(io.StringIO(command("predict", *asked).out))
    assert ",".join(list(row)[:-2]) == "path,colour,colour.confidence,level,level.confidence,grams"
    for _ in range(2):
        command("predict", *asked, "--threshold", "level=1=0", "--output", tmp_path / "p.jsonl")
    outputs = json.loads((tmp_path / "p.jsonl").read_text())["outputs"]
    assert (outputs["level"]["label"], outputs["colour"]["label"]) == ("1", row["colour"])
    assert outputs["grams"] == {"value": float(row["grams"])}

    def explained(*words):
        listed = command("explain", *asked, "--output", tmp_path, *words).out
        return [line["label"] for line in csv.DictReader(io.StringIO(listed))]

    assert explained() == [f"colour={row['colour']}", f"level={row['level']}", "grams"]
    assert explained("--label", "level") == [f"level={row['level']}"]


def test_the_end_to_end_file_gives_each_columns_answer(trained, tmp_path):
    runs, _, run, _ = trained
    command("export", run.path, "--trust-code", "--end-to-end", "--output", tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    photo = runs.photos / "081.png"
    [values] = session.run(["values"], {"image": np.asarray(Image.open(photo))})
    [answer] = predict(load_model(run.path, trust_code=True), [photo], probabilities=True)
    columns = json.loads(session.get_modelmeta().custom_metadata_map["task"])["columns"]
    for name, own in answer["outputs"].items():
        expected = list(own["probabilities"].values()) if "label" in own else [own["value"]]
        assert values[slice(*columns[name])] == pytest.approx(expected, rel=1e-3, abs=0.03)


def test_the_report_the_card_and_wandb_have_a_part_for_each_column(trained):
    _, _, run, _ = trained
    page = (run.path / "report.html").read_text()
    assert re.findall(r"<h1>Column (\w+)", page) == ["colour", "level", "grams"]
    assert page.count("Confusion matrix of") == page.count("<h2>Thresholds") == 2
    assert json.loads((run.path / "review.json").read_text())["notes"] == []
    results = ModelCard.load(run.path / "model" / "README.md").data.eval_results
    assert "level/quadratic_kappa" in [result.metric_type for result in results]
    row = results_row(run.summary, [])
    assert row["best/grams/mae"] == run.summary["validation"]["outputs"]["grams"]["mae"]
    assert {"best/colour/confusion_matrix", "best/grams/predictions"} <= row.keys()


def test_a_stopped_run_resumes_exactly_and_two_ranks_agree(trained, two_ranks):
    runs, words, run, _ = trained
    runs.train("stopped", *words, "run.max_steps=3")
    assert_same_weights(runs.train("stopped", *words).final_weights(), run.final_weights())
    sharded = runs.train(
        "sharded", *words, "engine=fsdp1", "train.update_batchnorm=new", on=two_ranks
    )
    assert sharded.summary["validation"]["mean_score"] == pytest.approx(
        run.summary["validation"]["mean_score"], abs=0.05
    )


def test_folds_by_group_on_two_ranks_score_each_column(trained, two_ranks):
    runs, words, *_ = trained
    words += "data.folds=3", r"data.group_pattern=(\d\d)\d", "model.head_type=depths"
    run = runs.train("folds", *words, "engine=fsdp1", on=two_ranks, report=True)
    with (runs.photos / "labels.csv").open() as given, (run.path / "out_of_fold.csv").open() as own:
        pairs = list(zip(csv.DictReader(given), csv.DictReader(own), strict=True))
    assert [row["path"] for _, row in pairs] == [row["file"] for row, _ in pairs]
    assert len({(row["path"][:2], row["fold"]) for _, row in pairs}) == 12

    pooled = run.summary["cross_validation"]
    measures = {"colour/accuracy": (metrics.accuracy_score, str)}
    measures["grams/r2"] = metrics.r2_score, float
    for scores, (name, (measure, kind)) in product((pooled, *pooled["folds"]), measures.items()):
        column = name.partition("/")[0]
        fold = str(scores.get("fold", ""))
        rows = [pair for pair in pairs if pair[0][column] and fold in ("", pair[1]["fold"])]
        truth, answers = ([kind(pair[side][column]) for pair in rows] for side in (0, 1))
        assert scores[name] == pytest.approx(measure(truth, answers), abs=1e-3)
    assert pooled["colour/accuracy"] > pooled["baseline"]["colour/accuracy"]
    assert pooled["groups"] == 12

    page = (run.path / "report.html").read_text()
    assert page.count("Confusion matrix of the out-of-fold images") == 2
    assert json.loads((run.path / "review.json").read_text())["notes"] == []
    first = json.loads((run.path / "folds/1/summary.json").read_text())
    for summary, scores in ((run.summary, pooled), (first, pooled["folds"][0])):
        assert results_row(summary, [])["best/colour/accuracy"] == scores["colour/accuracy"]
