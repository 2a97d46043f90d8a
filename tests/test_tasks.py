"""Each task's loss, metrics, intervals and calibration, against PyTorch, SciPy and scikit-learn."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from scipy.special import expit, softmax
from scipy.stats import binomtest
from sklearn import metrics
from sklearn.dummy import DummyClassifier, DummyRegressor
from support.scores import judged
from torch.nn import functional

from finetune_app.core.config import Config, TaskConfig, TrainConfig
from finetune_app.core.errors import UserError
from finetune_app.tasks import registry
from finetune_app.tasks.output import PredictOptions
from finetune_app.tasks.predictions import Predictions, scores_of_part
from finetune_app.tasks.registry import create_task, new_task, stored_task
from finetune_app.tasks.regression import Regression

pytestmark = pytest.mark.filterwarnings("ignore:::sklearn")
SEEDS = st.integers(0, 10**6)
few = hypothesis_settings(max_examples=15)


def make(name, targets, classes="abc", **train):
    train = TrainConfig(**train)
    return create_task(Config(task=TaskConfig(name), train=train), classes, targets), train


def table_of(task, logits, targets):
    return task.reduce(torch.tensor(logits), torch.tensor(targets)).numpy()


def draw_classes(random, probabilities):
    return (probabilities.cumsum(1) < random.random((len(probabilities), 1))).sum(1)


@few
@given(SEEDS, st.integers(1, 30))
def test_single_label_scores_match_scikit_learn(seed, rows):
    random = np.random.default_rng(seed)
    logits = random.normal(size=(rows, 4))
    truth = random.integers(4, size=rows)
    task, _ = make("single_label", truth, "abcd")
    table = table_of(task, logits, truth)
    predicted = logits.argmax(1)
    found = task.scores(table, truth)
    expected = {
        "accuracy": metrics.accuracy_score(truth, predicted),
        "balanced_accuracy": metrics.balanced_accuracy_score(truth, predicted),
        "macro_f1": metrics.f1_score(truth, predicted, average="macro"),
        "loss": metrics.log_loss(truth, softmax(logits, 1), labels=range(4)),
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-5)
    columns = metrics.precision_recall_fscore_support(truth, predicted, labels=range(4))
    for name, column in zip(("precision", "recall", "f1", "samples"), columns, strict=True):
        assert [row[name] for row in found["per_class"].values()] == pytest.approx(column)
    matrix = metrics.confusion_matrix(truth, predicted, labels=range(4))
    assert found["confusion_matrix"] == matrix.tolist()

    context = task.baseline_and_intervals(table, truth)
    guess = DummyClassifier().fit(logits, truth)
    assert context["baseline"]["accuracy"] == guess.score(logits, truth)
    interval = binomtest(int(matrix.trace()), rows).proportion_ci(method="wilson")
    assert context["interval"]["accuracy"] == pytest.approx(list(interval), abs=1e-6)
    missed = [name for i, name in enumerate("abcd") if matrix[i].any() and not matrix[i, i]]
    assert context["never_right"] == missed


@few
@given(SEEDS, st.integers(1, 30))
def test_multi_label_scores_match_scikit_learn_with_ties_and_absent_labels(seed, rows):
    random = np.random.default_rng(seed)
    logits = random.integers(-3, 3, (rows, 3)) + 0.5
    truth = (random.random((rows, 3)) < [0.5, 0.3, 0.05]).astype(np.float32)
    task, _ = make("multi_label", truth)
    found = task.scores(table_of(task, logits, truth), truth)
    present = truth.any(0)
    occurring = truth.any(0) | (logits > 0).any(0)

    def mean(scores, labels):
        return scores[labels].mean() if labels.any() else 0

    expected = {
        "mean_average_precision": mean(
            metrics.average_precision_score(truth, logits, average=None), present
        ),
        "macro_f1": mean(metrics.f1_score(truth, logits > 0, average=None), occurring),
        "micro_f1": metrics.f1_score(truth, logits > 0, average="micro"),
        "loss": metrics.log_loss(truth.ravel(), expit(logits).ravel(), labels=[0, 1]),
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-5)
    baseline = task.baseline_and_intervals(logits, truth)["baseline"]
    constant = mean(
        metrics.average_precision_score(truth, np.zeros_like(truth), average=None), present
    )
    assert baseline["mean_average_precision"] == pytest.approx(constant)
    guesses = (np.tile(guess, (rows, 1)) for guess in np.ndindex(2, 2, 2))
    best = max(metrics.f1_score(truth, guess, average="micro") for guess in guesses)
    assert baseline["micro_f1"] == pytest.approx(best)


@few
@given(SEEDS, st.integers(2, 30))
def test_regression_scores_are_in_the_labels_units(seed, rows):
    random = np.random.default_rng(seed)
    train = (random.normal(size=(50, 3)) * [1e-3, 1, 1e4] + [0, -5, 1e5]).astype(np.float32)
    truth = train[:rows].astype(float)
    logits = random.normal(size=(rows, 3))
    truth[:, 1] = 2  # R² is undefined here
    task, _ = make("regression", train)
    found = task.scores(table_of(task, logits, truth), truth)
    predicted = logits * train.std(0) + train.mean(0)
    expected = {
        "mae": metrics.mean_absolute_error(truth, predicted),
        "rmse": metrics.root_mean_squared_error(truth, predicted),
        "r2": metrics.r2_score(truth, predicted),
        "loss": task.loss_sum(torch.tensor(logits), torch.tensor(truth)).item() / rows,
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-3)
    median = DummyRegressor(strategy="median").fit(logits, truth).predict(logits)
    baseline = task.baseline_and_intervals(logits, truth)["baseline"]
    assert baseline["mae"] == pytest.approx(metrics.mean_absolute_error(truth, median))


@pytest.mark.parametrize("name", ["single_label", "multi_label", "regression"])
def test_intervals_cover_the_score_on_the_whole_population(name):
    random = np.random.default_rng(0)
    logits = 2 * random.normal(size=(20_000, 2)) + [1.5, -1.5]
    targets = {
        "single_label": draw_classes(random, softmax(logits, 1)),
        "multi_label": (random.random(logits.shape) < expit(logits)).astype(np.float32),
        "regression": 3 * logits + random.normal(size=logits.shape),
    }[name]
    task, _ = make(name, targets, "ab")
    table = table_of(task, logits, targets)
    true = task.scores(table, targets)
    samples = np.arange(6000).reshape(30, -1)
    intervals = [
        task.baseline_and_intervals(table[rows], targets[rows])["interval"] for rows in samples
    ]
    for metric in task.metrics:
        low, high = np.array([interval[metric] for interval in intervals]).T
        assert ((low <= true[metric]) & (true[metric] <= high)).sum() >= 25
        spread = np.std([task.scores(table[rows], targets[rows])[metric] for rows in samples])
        assert (high - low).mean() < 1.6 * 3.92 * spread


@pytest.mark.parametrize(
    ("counts", "unbalanced"),
    [
        ([68, 32], True),
        ([40, 4], True),
        ([100, 100, 100, 9], True),
        ([58, 42], False),
        ([100, 100, 100, 1], False),
        ([24, 12, 45, 18, 47, 29, 20, 20, 11, 80], True),
        ([24, 30, 20, 28], False),
    ],
)
def test_only_clearly_unbalanced_classes_change_the_defaults(counts, unbalanced):
    targets = np.repeat(range(len(counts)), counts)
    classes = list(map(str, range(len(counts))))
    task, _ = make("single_label", targets, classes)
    expected = ("per_image", "balanced_accuracy") if unbalanced else (None, "accuracy")
    assert (task.class_weights, task.select) == expected
    assert bool(task.notes) == unbalanced
    task, _ = make("single_label", targets, classes, class_weights=None, select="loss")
    assert (task.class_weights, task.select, task.notes) == (None, "loss", [])
    assert task.loss_weight(targets[:3]) == 3


def test_default_weights_do_not_smooth_every_image_towards_the_rare_class():
    targets = np.repeat([0, 1], [98, 2])
    at_target = torch.tensor([[0.95, 0.05]]).log().requires_grad_()
    task, _ = make("single_label", targets, "ab", label_smoothing=0.1)
    task.loss_sum(at_target, torch.tensor([0])).backward()
    assert at_target.grad.abs().max() < 1e-6
    assert task.loss_weight(targets[:98]) == pytest.approx(task.loss_weight(targets[98:]))
    task, _ = make("single_label", targets, "ab", label_smoothing=0.1, class_weights="balanced")
    assert "towards 'b'" in task.notes[-1]


def test_listed_weights_are_pytorchs():
    torch.manual_seed(0)
    logits = torch.randn(9, 3)
    labels = torch.arange(9) % 3
    weights = torch.tensor([1.0, 2, 5])
    task, _ = make("single_label", labels.numpy(), class_weights=[1, 2, 5], label_smoothing=0.1)
    found = task.loss_sum(logits, labels) / task.loss_weight(labels.numpy())
    expected = functional.cross_entropy(logits, labels, weights, label_smoothing=0.1)
    torch.testing.assert_close(found, expected)
    several = (torch.rand(9, 3) < 0.4).float()
    task, _ = make("multi_label", several.numpy(), class_weights=[1, 2, 5])
    found = task.loss_sum(logits, several) / task.loss_weight(several.numpy())
    expected = functional.binary_cross_entropy_with_logits(logits, several, pos_weight=weights)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("name", "targets", "settings", "message"),
    [
        ("regression", np.eye(3), {"select": "accuracy"}, "one of r2, mae, rmse, loss"),
        ("regression", np.eye(3), {"class_weights": "balanced"}, "no classes to weigh"),
        ("regression", np.eye(3)[:2], {}, "'c' is 0 for every training image"),
        ("multi_label", np.eye(3), {"class_weights": [1]}, "1 values for 3 classes"),
        ("ranking", np.eye(3), {}, "one of single_label, multi_label, regression"),
    ],
)
def test_settings_that_do_not_fit_the_task_are_refused(name, targets, settings, message):
    with pytest.raises(UserError, match=message):
        make(name, targets, **settings)


@pytest.mark.parametrize("name", ["single_label", "multi_label", "regression"])
def test_a_diverged_model_is_the_worst(name):
    targets = np.arange(3) if name == "single_label" else np.eye(3)
    task, _ = make(name, targets)
    scores = task.scores(table_of(task, np.full((3, 3), np.nan), targets), targets)
    assert task.goodness(scores, "loss") == -np.inf
    assert task.goodness({"loss": 1.0}, "loss") > task.goodness({"loss": 2.0}, "loss")


def test_high_accuracy_on_unbalanced_classes_does_not_beat_guessing():
    truth = np.repeat([0, 1], [90, 10])
    always = np.tile([1.0, 0.0], (100, 1))
    task, _ = make("single_label", truth, "ab")
    assert not judged(task, table_of(task, always, truth), truth)["beats_guessing"]
    assert judged(task, table_of(task, np.eye(2)[truth], truth), truth)["beats_guessing"]
    numbers = np.arange(100.0)[:, None]
    task, _ = make("regression", numbers, "a", select="mae")
    assert not judged(task, np.ones((100, 1)), numbers)["beats_guessing"]
    assert judged(task, (numbers - 49) / 29, numbers)["beats_guessing"]


def test_above_a_thousand_classes_the_confusion_matrix_is_sparse():
    truth = np.array([0, 0, 1000, 1000, 7])
    predicted = np.array([0, 3, 2, 2, 1000])
    task, _ = make("single_label", truth, list(map(str, range(1001))))
    scores = task.scores(table_of(task, np.eye(1001)[predicted], truth), truth)
    assert "confusion_matrix" not in scores
    assert scores["confusion_pairs"] == [[0, 0, 1], [0, 3, 1], [7, 1000, 1], [1000, 2, 2]]


def reloaded(task):
    return stored_task(json.loads(json.dumps(task.to_record())), task.classes)


@pytest.mark.parametrize("temperature", [0.4, 3.0])
def test_calibration_finds_the_temperature_that_distorted_the_logits(temperature):
    random = np.random.default_rng(0)
    honest = 2 * random.normal(size=(4000, 3)).astype(np.float32)
    truth = draw_classes(random, softmax(honest, 1))
    task, _ = make("single_label", truth)
    found = task.calibrate(honest * temperature, truth)
    assert found["temperature"] == pytest.approx(temperature, rel=0.07)
    assert found["error_after"] < 0.03 < 0.1 < found["error_before"]
    values = reloaded(task).values(honest * temperature)
    np.testing.assert_allclose(values, softmax(honest, 1), atol=0.03)


def test_a_few_flawless_images_do_not_earn_certainty():
    truth = np.arange(8) % 2
    logits = np.tile(np.eye(2, dtype=np.float32), (4, 1))
    task, _ = make("single_label", truth, "ab")
    task.calibrate(logits, truth)
    assert task.values(logits).max() == pytest.approx(9 / 10, abs=1e-3)


def test_calibrated_thresholds_give_nearly_the_best_f1_on_other_images():
    random = np.random.default_rng(0)
    honest = (1.5 * random.normal(size=(8000, 3)) - [0, 2, 4]).astype(np.float32)
    truth = (random.random(honest.shape) < expit(honest)).astype(np.float32)
    logits = honest / 2 - 1
    task, _ = make("multi_label", truth)
    task.calibrate(logits[:3000], truth[:3000])
    task = reloaded(task)
    assert np.abs(task.values(logits) - expit(honest)).mean() < 0.015
    found = task.scores(logits[3000:], truth[3000:])["per_class"]
    for number, name in enumerate("abc"):
        p, r, _ = metrics.precision_recall_curve(truth[3000:, number], logits[3000:, number])
        assert found[name]["f1"] > (2 * p * r / (p + r + 1e-9)).max() - 0.03


@pytest.mark.parametrize(
    ("options", "label", "confidence"),
    [
        (PredictOptions(), "b", 0.6),
        (PredictOptions(threshold=0.7), "unsure", 0.6),
        (PredictOptions(thresholds={"c": 0.1}), "c", 0.1),
        (PredictOptions(thresholds={"c": 0.11}), "b", 0.6),
        (PredictOptions(thresholds={"b": 0.9}), "a", 0.3),
        (PredictOptions(threshold=0.5, thresholds={"b": 0.9}), "unsure", 0.6),
    ],
)
def test_a_class_is_answered_just_when_it_reaches_its_threshold(options, label, confidence):
    answer = new_task("single_label", "abc").answerer(options)(np.array([0.3, 0.6, 0.1]))
    assert answer == {"label": label, "confidence": confidence}


def test_a_folded_head_gives_the_labels_units_and_can_be_unfolded():
    torch.manual_seed(0)
    head = torch.nn.Conv2d(4, 2, 1)
    inputs = torch.randn(5, 4, 1, 1)
    task, _ = make("regression", np.array([[10.0, -1], [30, 0]]), "ab")
    weights = {f"head.{key}": value.clone() for key, value in head.state_dict().items()}
    expected = head(inputs).flatten(1).detach().numpy() * [10, 0.5] + [20, -0.5]
    for layers in (["head"], []):
        stored, record = task.export(weights, layers)
        logits = functional.conv2d(inputs, stored["head.weight"], stored["head.bias"]).flatten(1)
        loaded = stored_task(record, "ab")
        np.testing.assert_allclose(loaded.values(logits.numpy()), expected, rtol=1e-5)
        assert np.allclose(logits, expected, rtol=1e-5) == bool(layers)
        torch.testing.assert_close(loaded.undo_export(stored, layers), weights)


def test_a_perfect_model_is_perfect_on_images_that_lack_some_labels():
    targets = np.eye(3, dtype=np.float32)
    task, _ = make("multi_label", targets)
    rows = np.arange(3)
    perfect = Predictions(rows, targets, rows, logits=8 * targets - 4)
    scores = scores_of_part(task, perfect.take(rows[:2]))
    del scores["loss"]
    assert scores == {"samples": 2} | dict.fromkeys(task.metrics, 1.0)
    none = scores_of_part(task, Predictions(rows, 0 * targets, rows, logits=targets - 4))
    assert none["mean_average_precision"] is none["macro_f1"] is None


class Count(Regression):
    kind = "count"

    @classmethod
    def suits(cls, column, classes, label_spec):
        return column == "seeds"

    def activate(self, rescaled):
        return rescaled.round()


def test_a_registered_kind_serves_as_a_task_and_as_a_column(monkeypatch):
    monkeypatch.setattr(registry, "_TASK_KINDS", (Count, *registry._TASK_KINDS))
    monkeypatch.setattr(registry, "_COLUMN_KINDS", (Count, *registry._COLUMN_KINDS))
    targets = np.array([[1, 1], [3, 3]], np.float32)
    for name, expected in (("count", [2, 2]), ("multi_output", [2, 2.25])):
        task, _ = make(name, targets, ["seeds", "grams"])
        assert reloaded(task).values(np.full((1, 2), 0.25)).tolist() == [expected]
