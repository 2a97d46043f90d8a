"""The best model is the one that validation scored, whatever the module keeps to itself."""

import shutil

import pytest
from support.photos import make_photos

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
