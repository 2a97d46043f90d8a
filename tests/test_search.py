"""The search for a backbone and a size, and `+experiment=auto` from photos to its report."""

import json
import shutil
import time

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from support.datasets import load_folder
from support.photos import make_photos
from support.runs import Run, assert_same_weights

from finetune_app import evaluate, load_model, predict
from finetune_app.auto.candidate import Candidate
from finetune_app.auto.costs import Costs, Pace
from finetune_app.core.deadline import Deadline
from finetune_app.core.errors import UserError

SEARCH = (
    *("model=auto", "model._target_=null", "model.pretrained=false", "data.image_size=null"),
    *("search.models=[no_such_net,test_resnet]", "search.image_sizes=[16,32]"),
)
HEAD = "thaw.phases=[{thaw:[head],solve:true,steps:1}]"


def choices(run):
    return {event["question"]: event for event in run.events("decision")}


def test_a_search_leaves_out_what_cannot_be_had_and_is_not_run_twice(runs):
    words = *SEARCH, "thaw.phases=[{thaw:[head],steps:3}]"
    run = runs.train("run", *words, "run.max_steps=1")
    [decision] = run.events("decision")
    assert sorted(row["image_size"] for row in decision["evidence"]) == [16, 32]
    assert "left out no_such_net" in run.events("warning")[0]["message"]
    size = yaml.safe_load((run.path / "config.yaml").read_text())["data"]["image_size"]
    assert decision["choice"].startswith(f"test_resnet at {size} px")
    runs.train("run", *words, patches=[("finetune_app.run.plan.search_model", None)])
    assert run.summary["steps"] == 3


@pytest.mark.parametrize(("size", "tried"), [("null", [32, 48]), ("64", [64])])
def test_sizes_are_rounded_to_whole_patches_and_a_given_one_is_kept(runs, size, tried):
    words = "search.models=[test_vit]", "search.image_sizes=[30,44]", f"data.image_size={size}"
    run = runs.train("run", *SEARCH[:3], *words, HEAD)
    assert sorted(row["image_size"] for row in choices(run)["Which model?"]["evidence"]) == tried


@pytest.mark.parametrize("has_a_side", [True, False])
def test_images_are_mirrored_unless_they_face_one_way(runs, has_a_side):
    root = make_photos(runs.folder / "photos", {"red": 30, "blue": 30})
    for number, path in enumerate(sorted(root.rglob("*.png"))):
        pixels = np.array(Image.open(path))
        pixels[:, :6] = 255
        Image.fromarray(pixels if has_a_side or number % 2 else pixels[:, ::-1]).save(path)
    run = runs.train("run", *SEARCH, HEAD, f"data.root={root}", "search.flip=true")
    assert choices(run)["Mirror training images?"]["choice"] == ("No" if has_a_side else "Yes")


@pytest.mark.parametrize("place_matters", [True, False])
def test_left_and_right_get_a_grid_head_and_no_mirrors(runs, place_matters):
    random, root = np.random.default_rng(0), runs.folder / "photos"
    for number in range(96):
        pixels, label = random.integers(0, 60, (96, 96, 3), np.uint8), number % 2
        left = 28 + 24 * (label if place_matters else random.integers(2))
        pixels[28:44, left : left + 16, 0 if place_matters else label] = 255
        (root / f"kind {label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(root / f"kind {label}" / f"{number}.png")
    words = *SEARCH[:-1], "search.image_sizes=[96]", "search.flip=true", f"data.root={root}"
    run = runs.train("run", *words, HEAD, "thaw=auto", "run.max_steps=1")
    plan = yaml.safe_load((run.path / "config.yaml").read_text())
    assert (plan["model"]["head_type"] == "grid") == place_matters
    assert plan["augment"]["flip"] != place_matters
    assert run.summary["validation"]["accuracy"] > 0.9


@pytest.mark.parametrize(("steps", "expected"), [(10, "grid"), (100, "depths")])
def test_a_long_thaw_does_without_a_grid_head_that_gains_little(runs, steps, expected):
    def measure(candidate, _task, count):
        errors = {"pooled": 0.6, "depths": 0.5, "grid": 0.4}
        candidate._errors = {kind: np.full(count, error) for kind, error in errors.items()}

    patches = [
        ("finetune_app.auto.candidate.Candidate.measure", measure),
        ("finetune_app.auto.costs.Costs.steps", lambda *_: steps),
    ]
    run = runs.train("run", *SEARCH, HEAD, "thaw=auto", "run.max_steps=1", patches=patches)
    assert yaml.safe_load((run.path / "config.yaml").read_text())["model"]["head_type"] == expected


@pytest.mark.parametrize("words", [SEARCH, ("thaw=auto", "search.image_sizes=[16,32]")])
def test_a_budget_that_cannot_do_is_refused_with_one_that_would(runs, words):
    with pytest.raises(UserError, match=r"too short.*run.minutes=[\d.]+ would do"):
        runs.train("run", *words, HEAD, "run.minutes=0.001")


def test_a_quicker_candidate_is_tried_past_the_deadline_before_a_run_is_refused(runs):
    def pace(candidate):
        return Pace(1, 1).times(60 if candidate.name == "test_vit" else 0.001)

    def expected(_search, candidate):  # the slow one is by far the better
        return 0.001 if candidate.name == "test_vit" else 0.5

    patches = [
        ("finetune_app.auto.search.Search._expected", expected),
        ("finetune_app.auto.candidate.Candidate.pace", property(pace)),
        ("finetune_app.auto.search._SEARCH_SHARE", 0),
    ]
    words = *SEARCH[:4], "search.models=[test_vit,test_resnet]", "search.image_sizes=[32]", HEAD
    run = runs.train("run", *words, "run.minutes=5", patches=patches)
    assert run.summary["model"] == "test_resnet"


def test_more_time_never_raises_the_expected_error():
    random = np.random.default_rng(0)
    for error, gain, seconds in random.uniform(0.001, 1, (50, 3)):
        pace = Pace(seconds / 10, seconds / 5)
        budgets = (Deadline(minutes, time.time(), startup_seconds=5) for minutes in (1, 3, 10, 100))
        errors = [Costs(own, 900, 0.2, 100, 1).expected_error(error, gain, pace) for own in budgets]
        assert errors == sorted(errors, reverse=True)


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
    words, on = (HEAD, f"data.root={root}"), two_ranks if ranks == 2 else None
    plain, refit = (runs.train(v, *words, f"train.refit={v}", on=on) for v in ("false", "true"))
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
    words, on = (*plain, "train.validate_every_epochs=99"), two_ranks if ranks == 2 else None
    stepped, run = (runs.train(v, *phases(v), *words, on=on) for v in ("false", "true"))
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
    patches = [("finetune_app.train.schedule.Best.beats", lambda *_: True)]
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


def _stop(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize("task", ["single_label", "regression"])
def test_a_run_that_stops_in_its_search_leaves_a_first_model_and_goes_on(runs, task):
    root = make_photos(runs.folder / "photos", {"10": 20, "30": 20})
    new = make_photos(runs.folder / "new", {"10": 15, "30": 15}, seed=1)
    labels = runs.folder / "labels.csv"
    rows = (f"{path.relative_to(root)},{path.parent.name}\n" for path in root.rglob("*.png"))
    labels.write_text("path,label\n" + "".join(rows))
    words = *SEARCH, HEAD, "data=csv", f"data.root={root}", f"data.labels={labels}", f"task={task}"
    with pytest.raises(KeyboardInterrupt):
        runs.train("run", *words, patches=[("finetune_app.auto.search.Search._choose", _stop)])
    folder = runs.folder / "run"
    for truth in (10, 30):
        answers = predict(load_model(folder), new / str(truth))
        found = [own["values"]["label"] if "values" in own else own["label"] for own in answers]
        assert np.mean(list(map(float, found))) == pytest.approx(truth, abs=8)

    own = "model._target_=null", "model.name=test_resnet", f"model.weights={folder}"
    with pytest.raises(UserError, match="would replace its model"):
        runs.train("run", *words[len(SEARCH) :], *own)
    assert runs.train("run", *words).summary["status"] == "finished"
    shutil.rmtree(folder / "checkpoints")
    (folder / "summary.json").unlink()
    with pytest.raises(UserError, match="would replace its model"):
        runs.train("run", *words)


def test_candidates_are_measured_under_a_typed_normalisation(runs):
    words = *SEARCH, HEAD, "data.mean=[0.1]", "data.std=[0.05]"
    with pytest.raises(KeyboardInterrupt):
        runs.train("run", *words, patches=[("finetune_app.auto.search.Search._choose", _stop)])
    stored = json.loads((runs.folder / "run/model/config.json").read_text())["preprocessing"]
    assert (stored["mean"], stored["std"]) == ([0.1] * 3, [0.05] * 3)


def test_a_candidate_that_runs_out_of_memory_is_left_out(runs):
    measure = Candidate.measure

    def greedy(candidate, *arguments):
        if candidate.name == "test_vit":
            raise torch.OutOfMemoryError("CUDA out of memory.")
        measure(candidate, *arguments)

    words = *SEARCH[:4], "search.models=[test_vit,test_resnet]", "search.image_sizes=[32]", HEAD
    patches = [("finetune_app.auto.candidate.Candidate.measure", greedy)]
    run = runs.train("run", *words, patches=patches)
    assert "left out test_vit at 32 px. CUDA out of" in run.events("warning")[0]["message"]
    assert run.summary["model"] == "test_resnet"


@pytest.mark.parametrize(
    ("steps", "given", "expected"),
    [(20, 32, (16, "new")), (200, 32, (32, "thawed")), (20, 8, (8, "thawed"))],
)
def test_a_short_thaw_gets_half_the_batch_unless_that_was_given(runs, steps, given, expected):
    words = *SEARCH, "thaw=auto", f"data.batch_size={given}", "run.max_steps=1"
    patches = [("finetune_app.auto.costs.Costs.steps", lambda *_: steps)]
    plan = yaml.safe_load(
        (runs.train("run", *words, patches=patches).path / "config.yaml").read_text()
    )
    assert (plan["data"]["batch_size"], plan["train"]["update_batchnorm"]) == expected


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
