"""The search for a backbone and a size, and `+experiment=auto` from photos to its report."""

import json

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from support.datasets import load_folder
from support.photos import make_photos
from support.runs import Run, assert_same_weights, do_nothing
from support.trunk import TrunkLog

from finetune_app import evaluate, load_model
from finetune_app.auto.candidate import Candidate
from finetune_app.auto.context import Choice
from finetune_app.auto.rules import RULES
from finetune_app.core.deadline import ImageSeconds
from finetune_app.core.errors import UserError
from finetune_app.training.planner import Decision

AUTO_MODEL = (
    "model=auto",
    "model._target_=null",
    "model.pretrained=false",
    "data.image_size=null",
)
SEARCH = (*AUTO_MODEL, "search.models=[no_such_net,test_resnet]", "search.image_sizes=[16,32]")
VIT_THEN_RESNET = (*AUTO_MODEL, "search.models=[test_vit,test_resnet]", "search.image_sizes=[32]")
THAW_STEPS = "finetune_app.auto.context.Costs.thaw_steps"
MEASURE = "finetune_app.auto.candidate.Candidate.measure"
HEAD = "thaw.phases=[{thaw:[head],solve:true,steps:1}]"


def choices(run):
    return {event["question"]: event for event in run.events("decision")}


def plan_of(run):
    return yaml.safe_load((run.path / "config.yaml").read_text())


def test_a_search_leaves_out_what_cannot_be_had_and_is_not_run_twice(runs):
    words = *SEARCH, "thaw.phases=[{thaw:[head],steps:3}]"
    run = runs.train("run", *words, "run.max_steps=1")
    [decision] = run.events("decision")
    assert [row["model"] for row in decision["evidence"]] == ["test_resnet"]
    assert "left out no_such_net" in run.events("warning")[0]["message"]
    size = plan_of(run)["data"]["image_size"]
    assert decision["choice"].startswith(f"test_resnet at {size} px")
    runs.train("run", *words, patches=[("finetune_app.run.plan.search_model", None)])
    assert run.summary["steps"] == 3


@pytest.mark.parametrize(("size", "tried"), [("null", [32, 48]), ("64", [64])])
def test_sizes_are_rounded_to_whole_patches_and_a_given_one_is_kept(runs, size, tried):
    words = "search.models=[test_vit]", "search.image_sizes=[30,44]", f"data.image_size={size}"
    run = runs.train("run", *AUTO_MODEL, *words, HEAD)
    assert sorted(row["image_size"] for row in choices(run)["Which model?"]["evidence"]) == tried


def _photos_with_a_stripe(runs, always_left):
    root = make_photos(runs.folder / "photos", {"red": 30, "blue": 30})
    for number, path in enumerate(sorted(root.rglob("*.png"))):
        pixels = np.array(Image.open(path))
        pixels[:, :6] = 255
        Image.fromarray(pixels if always_left or number % 2 else pixels[:, ::-1]).save(path)
    return f"data.root={root}"


@pytest.mark.parametrize(("always_left", "mirrored"), [(True, "No"), (False, "Yes")])
def test_images_are_mirrored_unless_they_face_one_way(runs, always_left, mirrored):
    photos = _photos_with_a_stripe(runs, always_left)
    run = runs.train("run", *SEARCH, HEAD, photos, "search.flip=true")
    assert choices(run)["Flip training images left to right?"]["choice"] == mirrored


def test_typed_mirroring_is_kept(runs):
    photos = _photos_with_a_stripe(runs, always_left=True)
    run = runs.train("run", *SEARCH, HEAD, photos, "search.flip=true", "augment.flip=true")
    assert plan_of(run)["augment"]["flip"] is True


def test_a_listed_rule_sets_its_values_and_records_its_decision(runs):
    def smoothing(context):
        decision = Decision("Smooth labels?", "A little", f"{context.leader.name} leads.")
        return Choice({"train.label_smoothing": 0.03}, decision)

    patches = [("finetune_app.auto.search.RULES", [*RULES, smoothing])]
    run = runs.train("run", *SEARCH, HEAD, patches=patches)
    assert plan_of(run)["train"]["label_smoothing"] == 0.03
    assert choices(run)["Smooth labels?"]["reason"] == "test_resnet leads."


@pytest.mark.parametrize("place_matters", [True, False])
def test_left_and_right_get_a_grid_head_and_no_mirrors(runs, place_matters):
    random = np.random.default_rng(0)
    root = runs.folder / "photos"
    for number in range(96):
        pixels = random.integers(0, 60, (96, 96, 3), np.uint8)
        label = number % 2
        left = 28 + 24 * (label if place_matters else random.integers(2))
        pixels[28:44, left : left + 16, 0 if place_matters else label] = 255
        (root / f"kind {label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(root / f"kind {label}" / f"{number}.png")
    words = *SEARCH[:-1], "search.image_sizes=[96]", "search.flip=true", f"data.root={root}"
    run = runs.train("run", *words, HEAD, "thaw=auto", "run.max_steps=1")
    plan = plan_of(run)
    assert (plan["model"]["head_type"] == "grid") == place_matters
    assert plan["augment"]["flip"] != place_matters
    assert run.summary["validation"]["accuracy"] > 0.9


@pytest.mark.parametrize("words", [SEARCH, ("thaw=auto", "search.image_sizes=[16,32]")])
def test_a_budget_that_cannot_do_is_refused_with_one_that_would(runs, words):
    with pytest.raises(UserError, match=r"too short.*run.minutes=[\d.]+ would do"):
        runs.train("run", *words, HEAD, "run.minutes=0.001")


def as_if(measured):
    """Patches under which each (name, size) has this mean error, and these seconds per image."""

    def measure(candidate, _task):
        key = candidate.name, candidate.size
        noise = np.random.default_rng(list(measured).index(key)).normal(0, 0.3, 96)
        errors = measured[key][0] + noise - noise.mean()
        candidate._errors = dict.fromkeys(("pooled", "depths", "grid"), errors)

    def image_seconds(candidate):
        return ImageSeconds(1, 1).times(measured[candidate.name, candidate.size][1])

    return [
        (MEASURE, measure),
        ("finetune_app.auto.candidate.Candidate.image_seconds", property(image_seconds)),
    ]


@pytest.mark.parametrize(
    ("vit", "resnet", "winner"),
    [
        ((0.3, 0.1), (0.5, 0.001), "test_vit"),  # however much time the other leaves to thaw
        ((0.5, 0.001), (0.3, 0.1), "test_resnet"),
        ((0.3, 0.1), (0.31, 0.001), "test_resnet"),  # a tie
        ((0.001, 60), (0.5, 0.001), "test_resnet"),  # the better one's pass does not fit
    ],
)
def test_the_lowest_error_that_fits_the_time_wins(runs, vit, resnet, winner):
    patches = as_if({("test_vit", 32): vit, ("test_resnet", 32): resnet})
    run = runs.train("run", *VIT_THEN_RESNET, HEAD, "run.minutes=5", patches=patches)
    assert run.summary["model"] == winner


def test_a_quicker_candidate_is_tried_past_the_deadline_before_a_run_is_refused(runs):
    patches = as_if({("test_vit", 32): (0.001, 60), ("test_resnet", 32): (0.5, 0.001)})
    patches.append(("finetune_app.auto.search.SEARCH_SHARE", 0))
    run = runs.train("run", *VIT_THEN_RESNET, HEAD, "run.minutes=5", patches=patches)
    assert run.summary["model"] == "test_resnet"


@pytest.mark.parametrize(("side", "tried"), [(32, [32, 64]), (64, [64])])
def test_no_size_far_below_the_images_is_tried_while_theirs_fits(runs, side, tried):
    root = make_photos(runs.folder / "photos", {"red": 20, "blue": 20})
    for path in root.rglob("*.png"):
        Image.open(path).resize((side, side)).save(path)
    patches = as_if({("test_resnet", size): (0.3, size * 1e-5) for size in (16, 32, 64)})
    words = *SEARCH[:-1], "search.image_sizes=[16,32,64]", f"data.root={root}"
    run = runs.train("run", *words, HEAD, patches=patches)
    assert sorted(row["image_size"] for row in choices(run)["Which model?"]["evidence"]) == tried
    assert plan_of(run)["data"]["image_size"] == side


def test_the_users_validation_split_scores_the_candidates(runs):
    """Its labels are the wrong way round, which the training images alone could not show."""
    root = runs.folder / "photos"
    make_photos(root / "train", {"red": 30, "blue": 30})
    words = *SEARCH, HEAD, f"data.root={root}", "model.head_type=pooled"
    alone = runs.train("alone", *words)
    make_photos(root / "val", {"red": 25, "blue": 25}, seed=1)
    for old, new in ("red", "x"), ("blue", "red"), ("x", "blue"):
        (root / "val" / old).rename(root / "val" / new)
    given = runs.train("given", *words)
    without, with_split = (choices(run)["Which model?"]["evidence"][0] for run in (alone, given))
    assert (without["images"], without["error"] < 0.5) == (60, True)
    assert (with_split["images"], with_split["error"] > 0.95) == (50, True)


def test_validation_images_of_classes_outside_the_sample_score_nothing(runs):
    """The sample has 24 of the 60 classes, whose 24 validation images are too few."""
    root = runs.folder / "photos"
    for split, count in ("train", 4), ("val", 1):
        make_photos(root / split, {f"kind {n}": count for n in range(60)}, seed=count)
    run = runs.train("run", *SEARCH, HEAD, f"data.root={root}", "run.max_steps=1")
    assert choices(run)["Which model?"]["evidence"][0]["images"] == 96


def test_the_other_backbones_are_tried_where_a_patch_head_was_hoped_for_in_vain(runs):
    patches = [
        ("finetune_app.auto.search.only_patches_can_win", lambda _context: True),
        ("finetune_app.auto.search.choose_patch_head", do_nothing),
    ]
    run = runs.train("run", *VIT_THEN_RESNET, HEAD, patches=patches)
    assert len(choices(run)["Which model?"]["evidence"]) == 2


@pytest.mark.parametrize("head", ["pooled", "depths", "grid"])
@pytest.mark.parametrize(("ranks", "engine"), [(1, "single"), (2, "fsdp1")])
def test_the_winners_features_are_reused_and_give_the_same_head(
    runs, two_ranks, ranks, engine, head
):
    root = make_photos(runs.folder / "photos", {"red": 60, "blue": 60})
    on = two_ranks if ranks == 2 else None
    words = *SEARCH[:-1], "search.image_sizes=[32]", f"model.head_type={head}", f"engine={engine}"
    images = {}
    heads = {}
    for name in ("reused", "anew"):
        log = TrunkLog(runs.folder / f"{name}.txt")
        patches = [log.patch]
        if name == "anew":
            patches.append(("finetune_app.auto.candidate.Candidate.known_features", do_nothing))
        places = f"data.root={root}", f"cache.dir={runs.folder / f'{name}-cache'}"
        heads[name] = runs.train(name, *words, HEAD, *places, on=on, patches=patches).best_weights()
        images[name] = log.images().total()
    assert images["anew"] - images["reused"] >= 80  # of the 96 that the search has measured
    assert_same_weights(heads["reused"], heads["anew"], 1e-2)


def test_a_fraction_keeps_every_class_and_all_test_images(tmp_path):
    make_photos(tmp_path / "photos/train", {"red": 50, "blue": 5})
    make_photos(tmp_path / "photos/test", {"red": 4, "blue": 4}, seed=1)
    dataset = load_folder(tmp_path / "photos", fraction=0.25)
    assert [dataset.counts(s).tolist() for s in dataset.splits] == [[2, 10], [1, 2], [4, 4]]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_refit_learns_from_held_out_images_and_reports_their_honest_score(runs, two_ranks, ranks):
    root = runs.folder / "photos"
    make_photos(root / "train", {"red": 20, "blue": 20})
    make_photos(root / "test", {"red": 9, "blue": 9}, seed=1)
    on = two_ranks if ranks == 2 else None
    plain = runs.train("plain", HEAD, f"data.root={root}", "train.refit=false", on=on)
    refit = runs.train("refit", HEAD, f"data.root={root}", "train.refit=true", on=on)
    assert refit.summary["validation"] == plain.summary["validation"]

    everything = runs.folder / "everything"
    make_photos(everything / "train", {"red": 20, "blue": 20})
    make_photos(everything / "val", {"red": 2, "blue": 2}, seed=2)
    reference = runs.train("all", HEAD, f"data.root={everything}", "train.refit=true")
    assert not reference.summary["refit"]  # that split was the user's
    model = load_model(refit.path)
    torch.testing.assert_close(
        model.fc.weight, load_model(reference.path).fc.weight, atol=1e-3, rtol=1e-2
    )
    scores = evaluate(model, root / "test")
    assert scores["loss"] == pytest.approx(refit.summary["test"]["loss"], abs=1e-4)
    with pytest.raises(UserError, match="trained on all of these 40"):
        evaluate(model, root / "train")


def test_the_experiment_runs_to_its_report_and_review(runs, photos):
    words = f"data.root={photos}", f"cache.dir={runs.folder}/cache", "tracker=none", "run.minutes=5"
    models = "search.models=[test_resnet,test_vit]", "search.image_sizes=[16,32]"
    quick = "model.pretrained=false", "run.max_steps=20"
    assert runs.launch("run", "+experiment=auto", *words, *models, *quick, bare=True) == [0]
    run = Run(runs.folder / "run")
    assert len(run.summary["phases"]) > 1
    assert choices(run)["Which model?"]["choice"] in (run.path / "report.html").read_text("utf-8")
    review = json.loads((run.path / "review.json").read_text())
    assert (review["notes"], review["checked"]) == ([], len(list(photos.rglob("*.png"))))


@pytest.mark.parametrize(("ranks", "engine"), [(1, "single"), (2, "fsdp1"), (2, "fsdp2")])
def test_a_thaw_is_kept_under_a_head_fitted_to_its_features(runs, two_ranks, ranks, engine):
    def phases(refit):
        thaw = f"{{thaw:[layer3],steps:6,refit_head:{refit}}}"
        return f"thaw.phases=[{{thaw:[head],steps:1,lr_scale:0}},{thaw}]", f"engine={engine}"

    # Without augmentation, as the head is fitted to the first view.
    plain = "augment.min_area=1", "augment.max_aspect=1", "augment.flip=false", "augment.jitter=0"
    words = *plain, "train.validate_every_epochs=99"
    on = two_ranks if ranks == 2 else None
    stepped = runs.train("stepped", *phases(refit=False), *words, on=on)
    run = runs.train("run", *phases(refit=True), *words, on=on)
    assert_same_weights(run.final_weights(), stepped.final_weights())
    assert run.summary["validation"]["step"] == 7

    again = runs.train("again", HEAD, *plain, f"model.weights={run.path / 'model'}")
    loss = again.summary["validation"]["loss"]
    assert run.summary["validation"]["loss"] == pytest.approx(loss, rel=0.02)
    assert stepped.summary["validation"]["loss"] != pytest.approx(loss, rel=0.1)


def test_a_thawed_model_learns_from_the_held_out_images_too(runs):
    root = make_photos(runs.folder / "photos", {"red": 20, "blue": 20})
    first = "thaw.phases=[{thaw:[head],solve:auto,steps:1}]"
    words = first, f"data.root={root}", "thaw=auto", "run.max_steps=20"
    # As if every validation were better than those before it.
    patches = [("finetune_app.training.schedule.Best.beats", lambda *_: True)]
    run = runs.train("run", *words, patches=patches)
    plain = runs.train("plain", *words, "train.refit=false", patches=patches)
    assert (run.summary["refit"], run.summary["validation"]["step"]) == (True, 20)
    assert run.summary["validation"] == plain.summary["validation"]
    with pytest.raises(UserError, match="trained on all of these 40"):
        evaluate(load_model(run.path), root)


def test_the_end_of_a_phase_wins_a_tie_with_its_middle(runs):
    # The middle's loss is the lower one, as the fitted head is made wrong on purpose.
    def backwards(task, features, *_):
        return torch.zeros(len(task.classes), features.shape[1]), torch.arange(3.0), {}

    phases = "thaw.phases=[{thaw:[all],steps:8,refit_head:true}]", "train.tie_margin=100"
    patches = [("finetune_app.tasks.task.Task.fit_head", backwards)]
    run = runs.train("run", *phases, "train.validate_every_epochs=0.5", patches=patches)
    *middle, last = (event["loss"] for event in run.events("validation"))
    assert (min(middle) < last, run.summary["validation"]["step"]) == (True, 8)


def test_candidates_are_measured_under_a_typed_normalisation(runs):
    def stop(candidate, *_):
        raise KeyboardInterrupt(candidate.backbone.preprocessing)

    words = *SEARCH, HEAD, "data.mean=[0.1]", "data.std=[0.05]"
    with pytest.raises(KeyboardInterrupt) as stopped:
        runs.train("run", *words, patches=[(MEASURE, stop)])
    [preprocessing] = stopped.value.args
    assert list(preprocessing.mean) == [0.1] * 3
    assert list(preprocessing.std) == [0.05] * 3


def test_a_candidate_that_runs_out_of_memory_is_left_out(runs):
    measure = Candidate.measure

    def greedy(candidate, *arguments):
        if candidate.name == "test_vit":
            raise torch.OutOfMemoryError("CUDA out of memory.")
        measure(candidate, *arguments)

    run = runs.train("run", *VIT_THEN_RESNET, HEAD, patches=[(MEASURE, greedy)])
    assert "left out test_vit at 32 px. CUDA out of" in run.events("warning")[0]["message"]
    assert run.summary["model"] == "test_resnet"


@pytest.mark.parametrize(
    ("steps", "batch_size", "batchnorm", "expected"),
    [
        (20, "null", "null", (16, "new")),
        (200, "null", "null", (32, "thawed")),
        (20, 32, "null", (32, "thawed")),
        (20, "null", "thawed", (32, "thawed")),
    ],
)
def test_a_short_thaw_gets_half_the_batch_unless_a_value_was_typed(
    runs, steps, batch_size, batchnorm, expected
):
    """Also where the typed value is the default."""
    typed = f"data.batch_size={batch_size}", f"train.update_batchnorm={batchnorm}"
    patches = [(THAW_STEPS, lambda *_: steps)]
    run = runs.train("run", *SEARCH, *typed, "thaw=auto", "run.max_steps=1", patches=patches)
    plan = plan_of(run)
    assert (plan["data"]["batch_size"], plan["train"]["update_batchnorm"]) == expected


def test_too_little_time_lowers_only_an_open_share_of_the_images(runs):
    words = *SEARCH, HEAD, "run.minutes=10"
    patches = [("finetune_app.auto.context.Costs.passes", lambda *_: 0.5)]
    patches.append(("finetune_app.auto.context.FIRST_IMAGES", 1))
    unset = runs.train("unset", *words, patches=patches)
    typed = runs.train("typed", *words, "data.fraction=1", patches=patches)
    assert plan_of(unset)["data"]["fraction"] == 0.5
    assert plan_of(typed)["data"]["fraction"] == 1
    assert typed.summary["train_samples"] == 48


def test_the_search_keeps_typed_defaults_for_a_patch_head(runs):
    model = *AUTO_MODEL, "search.models=[test_resnet]", "model.head_type=patches"
    typed = "data.image_size=64", "data.batch_size=32", "train.update_batchnorm=thawed"
    run = runs.train("run", *model, *typed, "thaw.phases=[{thaw:[head],steps:1,solve:false}]")
    plan = plan_of(run)
    assert (plan["data"]["batch_size"], plan["train"]["update_batchnorm"]) == (32, "thawed")


def test_an_optional_phase_follows_only_a_thaw_that_gained_enough(runs):
    phases = "[{thaw:[head],steps:1},{thaw:['top:50%'],steps:8},{thaw:[all],steps:1,optional:true}]"
    plain = runs.train("plain", f"thaw.phases={phases}")
    losses = {event["step"]: event["loss"] for event in plain.events("validation")}
    gain = 1 - losses[9] / losses[1]
    assert (plain.summary["steps"], gain > 0.01) == (10, True)
    for least, steps in (gain - 0.01, 10), (gain + 0.01, 9):
        run = runs.train(f"{steps}", f"thaw.phases={phases}", f"thaw.least_gain={least}")
        assert (run.summary["steps"], run.summary["steps_left"]) == (steps, 0)
    runs.train("9", f"thaw.phases={phases}", "thaw.least_gain=null")
    assert run.summary["validation"] == plain.summary["validation"]
    assert run.summary["steps"] == 10
