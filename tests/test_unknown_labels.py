"""Cells that nobody knows: each result must be that of the known cells alone."""

import csv

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit
from sklearn import metrics
from sklearn.linear_model import Ridge
from support.datasets import load
from support.photos import picture
from support.planted import _picture
from support.runs import assert_same_weights
from support.scores import judged
from torch.nn import functional

from finetune_app import evaluate, load_model, predict
from finetune_app.core.config import Config, TaskConfig, TrainConfig
from finetune_app.core.errors import UserError
from finetune_app.tasks.calibration import threshold_rows
from finetune_app.tasks.registry import create_task
from finetune_app.tasks.ridge import held_out_errors, standardised

TASKS = ("multi_label", "regression")


def make(name, targets, **train):
    config = Config(task=TaskConfig(name), train=TrainConfig(**train))
    return create_task(config, "abcd"[: targets.shape[1]], targets)


def problem(name, rows=120):
    """Features, noisy logits and targets. High values of `b` are unknown more often than low."""
    random = np.random.default_rng(0)
    features = random.normal(size=(rows, 6))
    signal = features[:, :3] + 0.3 * random.normal(size=(rows, 3))
    targets = (signal > 0 if name == "multi_label" else signal * [1, 50, 0.1] + 7).astype("f4")
    targets[random.random(rows) < 0.2 + 0.4 * (signal[:, 1] > 0), 1] = np.nan
    targets[random.random(rows) < 0.5, 2] = np.nan
    logits = (signal + random.normal(size=(rows, 3))).astype("f4")
    return torch.tensor(features).float(), logits, targets


def columns_of(values, targets):
    return [(t[~np.isnan(t)], v[~np.isnan(t)]) for t, v in zip(targets.T, values.T, strict=True)]


@pytest.mark.parametrize("name", TASKS)
def test_the_loss_is_the_mean_over_known_cells_and_no_other_has_a_gradient(name):
    _, logits, targets = problem(name)
    task = make(name, targets)
    known = torch.tensor(~np.isnan(targets))
    outputs = torch.tensor(logits, requires_grad=True)
    truth = torch.tensor(targets)
    loss = task.loss_sum(outputs, truth) / task.loss_weight(targets)
    if name == "multi_label":
        expected = functional.binary_cross_entropy_with_logits(outputs[known], truth[known])
    else:
        frame = pd.DataFrame(targets)
        scaled = torch.tensor(((frame - frame.mean()) / frame.std(ddof=0)).to_numpy()).float()
        expected = functional.mse_loss(outputs[known], scaled[known])
    gradients = (torch.autograd.grad(value, outputs)[0] for value in (loss, expected))
    torch.testing.assert_close(*gradients)
    assert task.scores(logits, targets)["loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert not task.errors(task.values(logits), targets)[~known].any()


def test_multi_label_scores_match_scikit_learn_on_the_known_cells():
    _, logits, targets = problem("multi_label")
    columns = columns_of(logits, targets)
    pooled_truth, pooled = map(np.concatenate, zip(*columns, strict=True))
    expected = {
        "mean_average_precision": np.mean([metrics.average_precision_score(*c) for c in columns]),
        "macro_f1": np.mean([metrics.f1_score(truth, own > 0) for truth, own in columns]),
        "micro_f1": metrics.f1_score(pooled_truth, pooled > 0),
    }
    # A label of which nothing is known takes no part.
    logits, targets = (np.c_[a, np.full(120, v)] for a, v in ((logits, 1.0), (targets, np.nan)))
    found = judged(make("multi_label", targets), logits, targets)
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    shares = [truth.mean() for truth, _ in columns]
    assert found["baseline"]["mean_average_precision"] == pytest.approx(np.mean(shares))
    assert all(low < found[name] < high for name, (low, high) in found["interval"].items())


def test_regression_scores_match_scikit_learn_on_the_known_cells():
    _, logits, targets = problem("regression")
    task = make("regression", targets)
    targets[:, 0] = np.nan  # as in a test split without this measurement
    columns = dict(zip("bc", columns_of(task.values(logits), targets)[1:], strict=True))
    found = judged(task, logits, targets)
    assert list(found["per_target"]) == list(found["pairs"]) == ["b", "c"]
    for name, metric in (("r2", metrics.r2_score), ("mae", metrics.mean_absolute_error)):
        expected = [metric(*pair) for pair in columns.values()]
        assert [own[name] for own in found["per_target"].values()] == pytest.approx(expected, 1e-5)
        assert found[name] == pytest.approx(np.mean(expected), rel=1e-5)
    assert sorted(true for true, _ in found["pairs"]["b"]) == sorted(columns["b"][0])
    with pytest.raises(UserError, match="'a' is unknown for every training image"):
        make("regression", targets)


def test_calibration_and_thresholds_are_those_of_each_label_alone():
    _, logits, targets = problem("multi_label")
    task = make("multi_label", targets)
    task.calibrate(logits, targets)
    rows = list(threshold_rows(expit(logits), targets, "abc"))
    for at, (truth, own) in enumerate(columns_of(logits, targets)):
        alone = make("multi_label", truth[:, None])
        alone.calibrate(own[:, None], truth[:, None])
        for key in ("scale", "shift", "thresholds"):
            assert task.to_record()[key][at] == pytest.approx(alone.to_record()[key][0])
        for _, threshold, precision, *_ in (row for row in rows if row[0] == "abc"[at]):
            expected = metrics.precision_score(truth, expit(own) >= threshold)
            assert precision == pytest.approx(expected, abs=1e-5)


def test_each_output_of_the_head_is_ridge_on_its_known_rows():
    features, _, targets = problem("regression")
    task = make("regression", targets)
    inputs = standardised(features)[0].numpy()
    weight, bias, _ = task.fit_head(features, targets)
    found = task.values((features @ weight.T + bias).numpy())
    held_out = task.values(task.out_of_fold(features, targets).numpy())
    for at, truth in enumerate(targets.T):
        rows = np.flatnonzero(~np.isnan(truth))
        fits = [Ridge(a).fit(inputs[rows], truth[rows]) for a in (3, 1, 0.3, 0.1, 0.03, 0.01, 1e-3)]
        best = min(fits, key=lambda fit: np.abs(fit.predict(inputs) - found[:, at]).max())
        close = {"abs": 1e-4 * float(truth[rows].std())}
        assert found[:, at] == pytest.approx(best.predict(inputs), **close)
        # These leave out one row at a time, also to choose their penalty.
        without = [Ridge(fit.alpha).fit(inputs[rows[1:]], truth[rows[1:]]) for fit in fits]
        gaps = [abs(fit.predict(inputs)[rows[0]] - held_out[rows[0], at]) for fit in without]
        assert min(gaps) < close["abs"]


@pytest.mark.parametrize("name", TASKS)
def test_the_search_and_the_review_see_through_the_gaps(name):
    features, _, targets = problem(name)
    task = make(name, targets)
    assert task.fit_head(features, targets)[2]["held_out"][task.select] > 0.85
    errors = [held_out_errors(task, own, targets, None) for own in features.split(3, 1)]
    assert (len(errors[0]), errors[0].mean() < 0.5, errors[1].mean() > 0.9) == (120, True, True)
    alone = targets.copy()
    alone[0] = [np.nan, np.nan, 1]
    alone[1:, 2] = np.nan
    found = held_out_errors(task, features, alone, None)
    assert (len(found), found[0]) == (120, 1)
    row = features[:, 0].argmax()
    targets[row] = [0, np.nan, np.nan]
    logits = task.out_of_fold(features, targets).numpy()
    assert task.review_labels(logits, features, targets).scores.argmax() == row


def test_near_copies_stay_on_one_side_and_a_sparse_column_reaches_both(tmp_path):
    random = np.random.default_rng(0)
    rows = []
    for number in range(20):
        image = _picture(random, [120] * 3)
        for name in (f"{number}.png", f"{number}.jpg"):
            image.save(tmp_path / name, quality=95)
            rows.append(f"{name},{number},{number if number in (3, 11, 17) else ''}\n")
    (tmp_path / "labels.csv").write_text("file,mass,length\n" + "".join(rows))
    for seed in range(3):
        dataset = load(tmp_path, "numbers", seed, source="csv", labels=str(tmp_path / "labels.csv"))
        train, held = (dataset.targets[dataset.splits[s]] for s in ("train", "validation"))
        assert set(train[:, 0]).isdisjoint(held[:, 0])
        assert np.isfinite(train[:, 1]).any()
        assert np.isfinite(held[:, 1]).any()


def _write(folder, name, unknown):
    _, _, targets = problem(name, 40)
    with (folder / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerow(["file", "split", *"abc"])
        for number, row in enumerate(targets.tolist()):
            picture(number).save(folder / f"{number:02}.png")
            cells = (unknown if np.isnan(value) else value for value in row)
            csv.writer(file).writerow([f"{number:02}.png", ("val", "train")[number > 15], *cells])
    return targets[:16]


@pytest.mark.parametrize(("name", "unknown"), [("multi_label", -1), ("regression", "")])
def test_a_run_reports_the_scores_of_the_known_cells(runs, name, unknown):
    truth = _write(runs.folder, name, unknown)
    labels = runs.folder / "labels.csv"
    data = "data=csv", f"data.root={runs.folder}", f"data.labels={labels}", f"task={name}"
    phases = "thaw.phases=[{thaw:[head],steps:1,solve:true},{thaw:[all],steps:2}]"
    run = runs.train("run", *data, phases, report=True)
    images = [runs.folder / f"{number:02}.png" for number in range(16)]
    options = {"probabilities": True} if name == "multi_label" else {}
    model = load_model(run.path / "model", trust_code=True)
    answers = predict(model, images, **options)
    values = np.array([list(a.get("values", a.get("probabilities")).values()) for a in answers])
    metric = metrics.average_precision_score if options else metrics.r2_score
    expected = np.mean([metric(*pair) for pair in columns_of(values, truth)])
    again = evaluate(model, labels, split="validation")
    for scores in (run.summary["validation"], again):
        assert scores[run.summary["select"]] == pytest.approx(expected, abs=1e-3)
    assert "failed" not in (run.path / "review.json").read_text()
    assert "nan" not in (run.path / "suspects.csv").read_text()
    assert ">nan" not in (run.path / "report.html").read_text("utf-8")


@pytest.mark.slow
def test_two_ranks_with_unequal_numbers_of_known_cells_train_as_one(runs, two_ranks):
    _write(runs.folder, "multi_label", "NA")
    data = f"data.root={runs.folder}", f"data.labels={runs.folder / 'labels.csv'}"
    words = "data=csv", *data, "task=multi_label", "optim=sgd", "train.update_batchnorm=new"
    one = runs.train("one", *words)
    two = runs.train("two", *words, on=two_ranks)
    assert_same_weights(one.final_weights(), two.final_weights(), 1e-5)
