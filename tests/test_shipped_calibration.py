"""A score and a calibration belong to the model that ships."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax
from support.photos import make_photos

from finetune_app import evaluate, load_model
from finetune_app.tasks.calibration import calibration_error
from finetune_app.tasks.registry import new_task


def test_a_head_that_replaces_a_trained_one_is_scored_and_calibrated_as_itself(runs):
    root = make_photos(runs.folder / "photos", {"red": 60, "blue": 60, "green": 60})
    new = make_photos(runs.folder / "new", {"red": 40, "blue": 40, "green": 40}, seed=3)
    data = f"data.root={root}", "train.refit=true"
    run = runs.train("run", *data, "thaw.phases=[{thaw:[head],steps:2}]")
    fitted = runs.train("fitted", *data, "thaw.phases=[{thaw:[head],steps:1,solve:true}]")
    for part, key in (("validation", "loss"), ("calibration", "temperature")):
        assert run.summary[part][key] == pytest.approx(fitted.summary[part][key], rel=0.25)
    scores = evaluate(load_model(run.path), new)
    low, high = run.summary["validation"]["interval"]["accuracy"]
    assert low < scores["accuracy"] < high
    assert scores["calibration_error"] < 0.2


@given(st.integers(0, 1000), st.integers(3, 40), st.sampled_from([1.0, 3.0, 30.0]))
def test_a_calibration_never_raises_the_error(seed, rows, sharpness):
    random = np.random.default_rng(seed)
    truth = random.integers(3, size=rows)
    flags = np.eye(3, dtype=np.float32)[truth]
    logits = (sharpness * (2 * flags - 1 + random.normal(0, 0.7, flags.shape))).astype(np.float32)

    task = new_task("single_label", "abc")
    reported = task.calibrate(logits, truth)
    right = logits.argmax(1) == truth
    error = calibration_error(task.values(logits).max(1), right)
    assert error == pytest.approx(reported["error_after"], abs=1e-5)
    assert error <= calibration_error(softmax(logits, 1).max(1), right) + 1e-5

    task = new_task("multi_label", "abc")
    reported = task.calibrate(logits, flags)
    error = calibration_error(task.values(logits), flags > 0)
    assert error == pytest.approx(reported["error_after"], abs=1e-5)
    assert error <= calibration_error(expit(logits), flags > 0) + 1e-5


def test_labels_that_stay_uncalibrated_are_still_told_apart():
    flags = np.eye(2, dtype=np.float32)[np.arange(20) % 2]
    logits = 12 * (2 * flags - 1)
    task = new_task("multi_label", "ab")
    task.calibrate(logits, flags)
    assert task.scale.tolist() == [1, 1]
    assert ((task.values(logits) >= task.to_record()["thresholds"]) == flags).all()
