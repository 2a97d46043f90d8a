"""Which of several runs or of two models is best, and whether its lead means anything."""

import base64
import csv
import json
import re
import shutil
import sys
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import balanced_accuracy_score
from support.commands import command
from support.photos import make_photos
from support.planted import planted_set

from finetune_app import compare, evaluate, load_model, predict
from finetune_app.cli.commands import main
from finetune_app.core.run_folder import RunFolder
from finetune_app.report.runs import RunView, verdict
from finetune_app.tasks.paired import Scored, paired_test
from finetune_app.tasks.predictions import Predictions
from finetune_app.tasks.registry import new_task

FITTED = "thaw.phases=[{thaw:[head],solve:true,steps:1}]"
UNTRAINED = "thaw.phases=[{thaw:[head],steps:1}]", "optim.lr=0"


def _answering(is_right, truth, groups):
    task = new_task("single_label", ["a", "b", "c"])
    logits = np.eye(3, dtype=np.float32)[np.where(is_right, truth, (truth + 1) % 3)]
    rows = np.arange(len(truth))
    return Scored(task, Predictions(rows, truth, groups, reduced=task.reduce_arrays(logits, truth)))


@pytest.mark.parametrize(("images", "shots", "accuracy"), [(60, 1, 0.95), (240, 12, 0.8)])
def test_equally_good_models_tie(images, shots, accuracy, monkeypatch):
    """Each model is right or wrong on all shots of an object together."""
    monkeypatch.setattr("finetune_app.tasks.paired._RESAMPLES", 100)
    random = np.random.default_rng(0)
    groups = np.arange(images) // shots
    ties = 0
    for _ in range(200):
        truth = random.integers(3, size=images // shots)[groups]
        pair = (random.random(images // shots)[groups] < accuracy for _ in range(2))
        old, new = (_answering(is_right, truth, groups) for is_right in pair)
        ties += paired_test(old, new, "accuracy").verdict == "tie"
    assert ties >= 0.92 * 200


@pytest.mark.parametrize("shots", [1, 5])
def test_the_interval_is_that_of_a_paired_t_test_on_the_groups(shots):
    random = np.random.default_rng(shots)
    groups = np.arange(600) // shots
    truth = random.integers(3, size=600)
    ease = random.random(600 // shots)[groups]
    old, new = (ease + random.normal(0, 0.15, 600) > bar for bar in (0.3, 0.22))
    outcome = paired_test(*(_answering(right, truth, groups) for right in (old, new)), "accuracy")
    by_group = (right.reshape(-1, shots).mean(1) for right in (new, old))
    low, high = stats.ttest_rel(*by_group).confidence_interval()
    assert outcome.interval == pytest.approx((low, high), abs=0.04 * (high - low))
    assert outcome.verdict == "better"


def _labels(run, files):
    return np.array([answer["label"] for answer in predict(load_model(run.path), files)])


def test_compare_counts_what_predict_answers_on_shared_classes_and_unseen_images(runs):
    old = runs.train("old", *UNTRAINED)
    root = shutil.copytree(runs.photos, runs.folder / "more")
    make_photos(root / "train", {"<b>grey": 12}, seed=3)
    for folder in root.glob("*/green"):
        folder.rename(folder.with_name("Green"))
    new = runs.train("new", FITTED, f"data.root={root}", "data.image_size=20")
    test = make_photos(runs.folder / "test", {"red": 30, "blue": 20, "<b>grey": 5}, seed=4)
    files = sorted([*test.glob("red/*"), *test.glob("blue/*")])
    shutil.copy(next(runs.photos.glob("train/red/*")), test / "red")

    page = runs.folder / "changes.html"
    result = json.loads(command("compare", old.path, new.path, test, "--output", page).out)
    truth = np.array([file.parent.name for file in files])
    was_right, is_right = (_labels(run, files) == truth for run in (old, new))
    assert (result["samples"], result["left_out"], result["metric"]) == (50, 1, "accuracy")
    assert (result["old"], result["new"]) == pytest.approx((was_right.mean(), is_right.mean()))
    assert result["better"] == (is_right & ~was_right).sum()
    assert result["worse"] == (was_right & ~is_right).sum()
    assert result["classes"]["red"]["new"] == pytest.approx(is_right[truth == "red"].mean())
    assert result["new_classes"]["<b>grey"]["samples"] == 5
    assert result["dropped_classes"] == {}
    assert compare(load_model(old.path), new.path, test) == result

    text = page.read_text()
    assert text.count("<figure>") == result["better"] + result["worse"] > 0
    assert "&lt;b&gt;grey" in text
    assert "<b>grey" not in text
    command("compare", old.path, new.path, test, "--output", page)  # it replaces its own page
    assert "lost classes" in command(
        "compare", new.path, runs.train("same", FITTED).path, test, "--fail-if-worse", status=1
    ).err  # fmt: skip


def test_the_gate_fails_only_for_a_worse_model_and_groups_widen_the_interval(runs):
    bad = runs.train("bad", *UNTRAINED, "train.select=balanced_accuracy")
    good = runs.train("good", FITTED, "train.select=balanced_accuracy")
    test = make_photos(runs.folder / "test", {"red": 40, "green": 20, "blue": 30}, seed=4)
    gate = test, "--fail-if-worse"
    result = json.loads(command("compare", bad.path, good.path, *gate).out)
    files = sorted(test.glob("*/*"))
    truth = [file.parent.name for file in files]
    assert result["verdict"] == "better"
    assert result["new"] == pytest.approx(balanced_accuracy_score(truth, _labels(good, files)))
    assert json.loads(command("compare", good.path, good.path, *gate).out)["verdict"] == "tie"
    assert "is worse" in command("compare", good.path, bad.path, *gate, status=1).err

    grouped = compare(bad.path, good.path, test, group_pattern=r"^\w+/\d+-\d+-\d")
    assert grouped["groups"] == 9
    assert np.ptp(grouped["interval"]) > np.ptp(result["interval"])


@pytest.mark.parametrize(("task", "metric"), [("regression", "mae"), ("multi_label", "micro_f1")])
def test_compare_works_for_other_tasks_and_from_a_frame(runs, task, metric):
    words = *planted_set(runs.folder / "set", task), f"train.select={metric}"
    bad, good = runs.train("bad", *words, *UNTRAINED), runs.train("good", *words, FITTED)
    labels = runs.folder / "set/labels.csv"
    result = compare(bad.path, good.path, pd.read_csv(labels), split="validation")
    assert (result["metric"], result["verdict"]) == (metric, "better")
    assert result["better"] > result["worse"]
    scores = evaluate(load_model(good.path), labels, split="validation")
    assert result["new"] == pytest.approx(scores[metric])
    assert np.mean(result["interval"]) == pytest.approx(abs(result["new"] - result["old"]))


def test_a_terminal_gets_tables_and_evaluate_counts_unknown_classes(runs, capsys):
    run = runs.train("run", FITTED)
    test = make_photos(runs.folder / "test", {"red": 6, "blue": 4, "=grey": 3}, seed=4)
    table = runs.folder / "rows.csv"
    for _ in range(2):  # it replaces its own file
        scores = json.loads(command("evaluate", run.path, test, "--output", table).out)
    assert (scores["samples"], scores["unknown_classes"]) == (10, {"=grey": 3})
    rows = list(csv.DictReader(table.read_text().splitlines()))
    assert [row["label"] for row in rows] == list(_labels(run, [row["path"] for row in rows]))
    assert all(json.loads(row["is_right"]) == (row["label"] == row["truth"]) for row in rows)

    capsys.readouterr()
    with mock.patch.object(sys.stdout, "isatty", return_value=True):
        assert main(["evaluate", str(run.path), str(test)]) == 0
        assert main(["compare", str(run.path), str(run.path), str(test)]) == 0
    output = capsys.readouterr().out
    assert "Weakest first" in output
    assert "cannot tell the two models apart" in output
    assert "{" not in output


def _verdict(*runs):
    return verdict([RunView.read(RunFolder(run.path)) for run in runs])


def test_runs_are_ranked_by_the_paired_test_only_on_the_same_held_out_images(runs):
    words = *planted_set(runs.folder / "set", "regression"), "train.select=mae"
    good, twin = runs.train("good", *words, FITTED), runs.train("twin", *words, FITTED)
    bad = runs.train("bad", *words, *UNTRAINED)
    text = _verdict(bad, good)
    assert text.startswith(f"Best: {good.path}, with a validation MAE of")
    assert f"{good.summary['validation']['mae']:.4g} against" in text
    assert text.endswith("beyond noise.")
    assert _verdict(good, bad, twin).endswith(f"within noise of {twin.path}.")

    root = f"data.root={runs.photos / 'train'}"
    seeds = [runs.train(f"seed-{seed}", FITTED, root, f"seed={seed}") for seed in (0, 1)]
    assert _verdict(*seeds).startswith("No run is named the best")
    assert _verdict(good, seeds[0]).startswith("No run is named the best")
    twin.path.joinpath("held_out.npz").unlink()  # as in a run of an earlier release
    assert _verdict(good, twin).startswith("No run is named the best")


def test_the_report_has_the_winner_a_test_column_and_curves_named_by_settings(runs):
    root = runs.folder / "photos"
    shutil.copytree(runs.photos, root)
    shutil.copytree(root / "val", root / "test")
    next(root.glob("test/red/*")).unlink()
    jobs = [
        runs.train(f"sweep/{job}", f"data.root={root}", f"optim.lr={rate}", "run.max_steps=4")
        for job, rate in enumerate((1e-7, 0.05))
    ]
    assert main(["report", str(runs.folder / "sweep")]) == 0
    page = (runs.folder / "sweep/report.html").read_text("utf-8")
    best = max(jobs, key=lambda run: run.summary["validation"]["accuracy"])
    assert f"Best: {best.path}," in page
    table = page[page.index('class="runs"') : page.index("</table>")]
    header, *rows = (re.findall(r"<t[hd][^>]*>([^<\n]*)", row) for row in table.split("<tr>")[1:])
    tests = [float(row[header.index("Test accuracy")].strip("%")) / 100 for row in rows]
    assert tests == pytest.approx([run.summary["test"]["accuracy"] for run in jobs], abs=1e-3)
    chart = base64.b64decode(re.search(r'each run" src="[^,]*,([^"]*)', page)[1]).decode()
    assert ">0: optim.lr=1e-07<" in chart
    assert ">1: optim.lr=0.05<" in chart
