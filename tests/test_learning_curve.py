"""The report's answer to "would more labels help?"."""

import json

import numpy as np
import pytest
import torch
from sklearn.linear_model import RidgeClassifierCV
from support.planted import planted_set

from finetune_app.core.config import TrainConfig
from finetune_app.extras.review.labels import learning_curve
from finetune_app.tasks.predictions import Predictions
from finetune_app.tasks.registry import new_task


def _draw(count, spreads, seed=0):
    """Classes around fixed centres, which lie this far from the origin."""
    centres = np.random.default_rng(9).normal(size=(len(spreads), 100)) * np.array(spreads)[:, None]
    labels = np.arange(count) % len(spreads)
    return centres[labels] + np.random.default_rng(seed).normal(size=(count, 100)), labels


def _curve(features, labels, groups=None):
    task = new_task("single_label", "abcdef"[: labels.max() + 1])
    task.prepare(TrainConfig(), labels)
    features = torch.tensor(features).float()
    if groups is None:
        groups = np.arange(len(labels))
    logits = task.out_of_fold(features, labels, groups).numpy()
    frozen = Predictions(np.arange(len(labels)), labels, groups, logits, features)
    return learning_curve(task, frozen, labels)


def test_the_curve_and_its_end_are_near_what_new_images_give():
    spreads = [0.25] * 4
    curve = _curve(*_draw(400, spreads))
    new = _draw(4000, spreads, seed=1)
    assert [size for size, _ in curve["points"]] == [50, 100, 200, 400]
    for size, score in (*curve["points"], (800, curve["doubled"])):
        head = RidgeClassifierCV(np.logspace(0, 4, 5)).fit(*_draw(size, spreads))
        assert score == pytest.approx(head.score(*new), abs=0.07)
    assert curve["helps"]


@pytest.mark.parametrize("spread", [0, 2])
def test_labels_do_not_help_where_there_is_nothing_or_nothing_more_to_learn(spread):
    assert not _curve(*_draw(600, [spread] * 3))["helps"]


def test_copies_do_not_lift_the_curve():
    features, labels = (np.repeat(part, 4, 0) for part in _draw(150, [0] * 3))
    assert max(score for _, score in _curve(features, labels, np.arange(600) // 4)["points"]) < 0.45


def test_the_classes_that_are_confused_need_labels_most():
    named = [row["name"] for row in _curve(*_draw(240, [1, 0.1, 1, 1, 0.1, 1]))["classes"]]
    assert sorted(named[:2]) == ["b", "e"]


def test_a_handful_of_images_has_no_curve():
    assert _curve(*_draw(9, [1] * 3)) is None


def test_the_report_gives_the_answer(runs):
    fitted_head = "thaw.phases=[{thaw:[head],solve:true,steps:1}]"
    words = *planted_set(runs.folder / "photos", "multi_label"), fitted_head
    run = runs.train("run", *words, report=True)
    review, page = (run.path / name for name in ("review.json", "report.html"))
    curve = json.loads(review.read_text())["learning_curve"]
    assert curve["metric"] == "mean_average_precision"
    gain = curve["doubled"] - curve["points"][-1][1]
    assert f"by about {100 * gain:.1f} points" in page.read_text()
