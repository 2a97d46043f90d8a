"""The best model is the one that validation scored, whatever the module keeps to itself."""

import math
import shutil

import pytest
from support.photos import make_photos

from finetune_app.training.schedule import Best

OWN = ("model._target_=support.nets.OwnHabits", "thaw.phases=[{thaw:[all],steps:12}]")


@pytest.mark.parametrize("engine", ["single", "fsdp1", "fsdp2"])
def test_what_a_module_cached_for_later_weights_is_dropped(runs, two_ranks, engine):
    root = shutil.copytree(runs.photos, runs.folder / "photos")
    # With most training images blue, training only makes the model worse on the others.
    make_photos(root / "train", {"blue": 60}, seed=5)
    shutil.rmtree(root / "val/blue")
    shutil.copytree(root / "val", root / "test")
    overrides = (*OWN, f"data.root={root}", f"engine={engine}", "train.select=loss", "optim=sgd")
    slow = ("optim.lr=0.0005", "train.class_weights=null", "train.validate_every_epochs=0.25")
    run = runs.train("run", *overrides, *slow, on=None if engine == "single" else two_ranks)
    best, test = run.summary["validation"], run.summary["test"]
    assert abs(best["loss"] - run.events("validation")[-1]["loss"]) > 1e-3
    assert test["loss"] == pytest.approx(best["loss"], abs=1e-6)


def test_all_leaves_alone_what_the_model_itself_has_fixed(runs):
    weights = runs.train("run", *OWN).final_weights()
    assert (weights["table"] == 1).all()
    assert weights["offsets"].any()


# At 80%, the standard error is 4 points on 100 images, and 0.4 on 10,000.
@pytest.mark.parametrize(
    ("goodness", "loss", "margin", "images", "wins"),
    [
        (0.77, 0.4, 1, 100, True),
        (0.83, 0.6, 1, 100, False),
        (0.75, 0.4, 1, 100, False),
        (0.85, 0.6, 1, 100, True),
        (0.75, 0.4, 2, 100, True),
        (0.79, 0.4, 1, 10_000, False),
        (0.79, 0.4, 0, 100, False),
        (0.80, 0.4, 0, 100, True),
        (0.99, math.nan, 1, 100, False),
    ],
)
def test_the_lower_loss_wins_only_within_the_margin(goodness, loss, margin, images, wins):
    assert Best(2, goodness, loss).beats(Best(1, 0.8, 0.5), margin, images) == wins


def test_ties_do_not_lead_away_from_the_top_score():
    kept = Best(0, 0.90, 1.0)
    for step in range(1, 11):  # each 2 points lower, with a lower loss; a standard error is 3
        found = Best(step, 0.90 - 0.02 * step, 1 / (step + 1))
        kept = found if found.beats(kept, 1, 100, top=0.90) else kept
    assert kept.step == 1


def test_an_error_or_a_missing_score_gets_no_margin():
    assert not Best(2, -0.31, 0.4).beats(Best(1, -0.3, 0.5), 1, 100)
    assert Best(2, 0.1, 0.6).beats(Best(1, -math.inf, 0.5), 1, 100)
    assert not Best(2, 0.9, math.inf).beats(None)
