"""One record of what a model has seen, which splits, folds, `evaluate` and `suggest` all ask."""

import csv
import json
import shutil

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from support.runs import Runs
from support.specimens import save, shot, specimen, specimen_of

from finetune_app import evaluate, load_model
from finetune_app.core.errors import UserError
from finetune_app.extras.suggest.command import suggest
from finetune_app.inference.predictor import Predictor

HEAD = "thaw.phases=[{thaw:[head],solve:true,steps:1}]"


def _pictures(root, numbers, suffix="png", change=lambda image: image):
    for number in numbers:
        save(change(specimen(number)), root / "ab"[number % 2] / f"{number}_0.{suffix}")
    return root


def _on_side(run, *sides):
    images = json.loads((run.path / "dataset.json").read_text())["images"]
    return {specimen_of(name) for name, entry in images.items() if entry[0].startswith(sides)}


@pytest.mark.parametrize("decode", ["first", "lazy"])
@pytest.mark.parametrize(
    ("suffix", "change"),
    [("bmp", lambda image: image), ("jpg", lambda image: image), ("png", lambda i: i.reduce(2))],
)
def test_evaluate_leaves_out_copies_and_no_other_image(runs, decode, suffix, change):
    root = _pictures(runs.folder / "photos", range(40))
    run = runs.train("run", HEAD, f"data.root={root}", f"data.decode={decode}")
    again = _pictures(runs.folder / "again", range(60), suffix, change)
    scores = evaluate(load_model(run.path), again)
    assert (scores["left_out"], scores["samples"]) == (32, 28)


def test_new_files_with_the_names_and_sizes_of_old_ones_are_scored(runs):
    for folder, first in (("photos", 0), ("new", 100)):
        for number in range(20):
            save(
                specimen(first + number), runs.folder / folder / "ab"[number % 2] / f"{number}.bmp"
            )
    run = runs.train("run", HEAD, f"data.root={runs.folder / 'photos'}", "data.decode=lazy")
    assert evaluate(load_model(run.path), runs.folder / "new")["samples"] == 20


def test_a_short_lazy_run_has_seen_only_its_batches(runs):
    root = _pictures(runs.folder / "photos", range(60))
    run = runs.train("run", f"data.root={root}", "data.decode=lazy", "run.max_steps=2")
    assert evaluate(load_model(run.path), root)["left_out"] == 2 * 12


def test_new_frames_of_a_fixed_camera_are_no_copies(runs):
    random = np.random.default_rng(0)

    def frame(image):
        pixels = np.asarray(specimen(0)) + random.normal(0, 3, (64, 64, 3))
        return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))

    root, new = (_pictures(runs.folder / n, range(40), change=frame) for n in ("photos", "new"))
    run = runs.train("run", HEAD, f"data.root={root}")
    assert evaluate(load_model(run.path), new)["samples"] == 40


@pytest.mark.parametrize("folds", ["null", "3"])
@pytest.mark.parametrize("key", ["model.weights={}", "model.weights={}/model/model.safetensors"])
def test_no_image_of_a_parent_or_of_its_parent_is_scored(runs, two_ranks, key, folds):
    first = runs.train("first", HEAD, f"data.root={_pictures(runs.folder / 'a', range(40))}")
    words = f"data.root={_pictures(runs.folder / 'b', range(40, 70))}", key.format(first.path)
    second = runs.train("second", HEAD, *words)
    learned = _on_side(first, "train") | _on_side(second, "train")

    root = _pictures(runs.folder / "c", range(90), "jpg")
    words = f"data.root={root}", key.format(second.path), f"data.folds={folds}"
    third = runs.train("third", HEAD, *words, on=two_ranks, report=True)
    scored = _on_side(third, "validation", "fold")
    assert not scored & learned
    assert third.summary["validation"]["samples"] == len(scored) >= 15
    assert len(_on_side(third, "train", "fold") & set(range(70, 90))) >= 10
    assert json.loads((third.path / "review.json").read_text())["notes"] == []
    with pytest.raises(UserError, match="trained on all of these"):
        evaluate(load_model(third.path), _pictures(runs.folder / "d", learned))


def test_a_given_split_loses_the_parents_images_and_a_resume_needs_no_parent(runs):
    first = runs.train("first", HEAD, f"data.root={_pictures(runs.folder / 'a', range(20))}")
    known = len(_on_side(first, "train"))
    _pictures(runs.folder / "b/train", range(100, 120))
    _pictures(runs.folder / "b/val", range(30))
    words = f"data.root={runs.folder / 'b'}", f"model.weights={first.path}"
    runs.train("second", *words, "run.max_steps=2")
    shutil.rmtree(first.path)
    second = runs.train("second", *words, "run.max_steps=4")
    scores = second.summary["validation"]
    assert (scores["left_out"], scores["samples"]) == (known, 30 - known)
    assert evaluate(load_model(second.path), runs.folder / "a")["left_out"] == known


@pytest.mark.parametrize("key", ["model.weights", "distill.teacher"])
def test_a_refitted_model_is_taken_from_before_its_refit(runs, key):
    data = f"data.root={_pictures(runs.folder / 'photos', range(60))}"
    first = runs.train("first", HEAD, data, "train.refit=true")
    words = data, f"{key}={first.path}", "distill.trust_code=true", "seed=1"
    runs.train("second", *words, "run.max_steps=2")
    second = runs.train("second", *words, "run.max_steps=4")
    assert _on_side(second, "validation") == _on_side(first, "validation")
    assert second.summary["validation"]["learned_before"] == 0
    if key == "distill.teacher":
        teacher = second.summary["distillation"]["teacher"]["validation"]
        assert teacher["accuracy"] == first.summary["validation"]["accuracy"]

    # Without its run folder, nothing is left to score honestly, and every output says so.
    alone = shutil.copytree(first.path / "model", runs.folder / "alone")
    third = runs.train("third", HEAD, data, f"{key}={alone}", "distill.trust_code=true")
    assert third.summary["validation"]["learned_before"] == 12
    assert any("scores are too high" in event["message"] for event in third.events("warning"))
    assert "scores are too high" in (third.path / "model/README.md").read_text()


@pytest.mark.parametrize("ending", ["train.refit=true", "data.folds=2"])
def test_a_new_class_is_not_all_that_validates(runs, ending):
    data = f"data.root={_pictures(runs.folder / 'photos', range(60))}"
    first = runs.train("first", HEAD, data, ending)
    for number in range(100, 130):
        save(specimen(number), runs.folder / "photos/c" / f"{number}_0.png")
    scores = runs.train("second", HEAD, data, f"model.weights={first.path}").summary["validation"]
    assert [sum(row) for row in scores["confusion_matrix"]] == [6, 6, 6]
    assert scores["learned_before"] == (0 if "refit" in ending else 12)


def test_a_finished_run_notices_another_split_and_other_files_of_the_same_size(runs):
    root, labels = _pictures(runs.folder / "photos", range(20), "bmp"), runs.folder / "labels.csv"

    def write(tested):
        rows = (f"{f},{f.parent.name},{'test' if tested in f.name else 'train'}" for f in files)
        labels.write_text("\n".join(["file,label,split", *rows]))

    files, words = sorted(root.glob("*/*")), (HEAD, "data=csv", f"data.labels={labels}")
    write("2_")
    runs.train("run", *words, "data.decode=lazy")
    write("3_")
    with pytest.raises(UserError, match="the splits or groups of the images"):
        runs.train("run", *words, "data.decode=lazy")
    write("2_")
    _pictures(root, range(20), "bmp", ImageOps.flip)
    with pytest.raises(UserError, match="the contents of the images"):
        runs.train("run", *words, "data.decode=lazy")


def test_a_students_unlabelled_images_are_not_scored_but_are_suggested(runs):
    data = f"data.root={_pictures(runs.folder / 'photos', range(40))}"
    more = _pictures(runs.folder / "more", range(100, 110))
    teacher = runs.train("teacher", HEAD, data)
    words = f"distill.teacher={teacher.path}", "distill.trust_code=true"
    student = runs.train("student", HEAD, data, *words, f"distill.unlabelled={more}")
    model = shutil.copytree(student.path / "model", runs.folder / "model")

    everything = _pictures(runs.folder / "again", [*range(40), *range(100, 115)], "jpg")
    assert evaluate(load_model(model), everything)["left_out"] == 32 + 10
    suggest(Predictor.on_cpu(model, True), model, [everything], [], 50, runs.folder / "next.csv")
    with (runs.folder / "next.csv").open(encoding="utf-8-sig", newline="") as file:
        picks = {specimen_of(row[0]) for row in list(csv.reader(file))[1:]}
    assert picks == set(range(100, 115))


@pytest.mark.parametrize("decode", ["first", "lazy"])
@pytest.mark.parametrize("change", ["add", "remove", "replace", "relabel", "one class"])
def test_a_finished_run_refuses_changed_images(runs, change, decode):
    root = _pictures(runs.folder / "photos", range(20))
    words = HEAD, f"data.root={root}", f"data.decode={decode}", "data.fraction=0.9"
    before = runs.train("run", *words).snapshot()
    for file in root.glob("*/*"):
        file.touch()
    assert runs.train("run", *words).snapshot() == before

    if change == "add":
        _pictures(root, [20])
    for file in sorted(root.glob("a/*"))[:4]:
        if change == "remove":
            file.unlink()
        elif change == "replace":
            ImageOps.flip(specimen(99)).save(file)
        elif change == "relabel":
            file.rename(root / "b" / file.name)
    if change == "one class":
        shutil.rmtree(root / "a")
    with pytest.raises(UserError, match="has finished, and its images have changed"):
        runs.train("run", *words)
    shutil.rmtree(root)
    assert runs.train("run", *words).snapshot() == before


_SPECIMENS = 120
_COPIES = {
    "none": [],
    "saved again": [lambda image: image.resize((56, 56)), lambda image: image],
    "mirrored": [ImageOps.mirror, lambda image: image.point(lambda level: 0.8 * level)],
    "shots": [lambda image: shot(image, 1), lambda image: shot(image, 2)],
}
_CELLS = {
    "single_label": ("label", lambda bits: "ab"[bits[0]]),
    "multi_label": ("x,y", lambda bits: f"{bits[0]},{bits[1]}"),
    "regression": ("kg", lambda bits: f"{bits[0] + 0.1 * bits[1] + 0.01}"),
    "multi_output": ("kind,size", lambda bits: f"{'ab'[bits[0]]},{'sl'[bits[1]]}"),
}
# Wide enough to learn every label by heart.
_BY_HEART = "model._target_=support.nets.Memoriser", HEAD, "data.group_look_alikes=true"
_MANY_STEPS = (
    *("thaw.phases=[{thaw:[all],steps:150}]", "train.validate_every_epochs=1000", "optim.lr=0.003"),
    *("augment.min_area=1", "augment.max_aspect=1", "augment.flip=false", "augment.jitter=0"),
)


def _is_near_chance(scores, task):
    """Learned by heart, these would be over 0.9."""
    if task == "regression":
        return scores["r2"] < 0.25
    metric = {"single_label": "accuracy", "multi_label": "mean_average_precision"}
    return scores[metric.get(task, "mean_score")] < 0.78


@settings(max_examples=24, suppress_health_check=list(HealthCheck))
@given(
    task=st.sampled_from(list(_CELLS)),
    copies=st.sampled_from(list(_COPIES)),
    earlier=st.sampled_from([None, "model.weights", "distill.teacher"]),
    earlier_refit=st.booleans(),
    ending=st.sampled_from(["train.refit=false", "train.refit=true", "data.folds=3"]),
)
def test_every_score_of_random_labels_is_near_chance(
    tmp_path_factory, task, copies, earlier, earlier_refit, ending
):
    folder = tmp_path_factory.mktemp("chance")
    runs, (header, cells) = Runs(folder, folder), _CELLS[task]
    bits = np.random.default_rng(0).integers(2, size=(2 * _SPECIMENS, 2))

    def labelled(name, numbers, changes):
        rows = [f"file,{header}"]
        for number in numbers:
            image = specimen(number)
            for take, change in enumerate(changes):
                save(change(image), folder / name / f"{number}_{take}.jpg", quality=95 - take)
                rows.append(f"{name}/{number}_{take}.jpg,{cells(bits[number])}")
        (folder / f"{name}.csv").write_text("\n".join(rows))
        return "data=csv", f"data.labels={folder / name}.csv", f"task={task}", *_BY_HEART

    original = [lambda image: image]
    words = [*labelled("all", range(_SPECIMENS), original + _COPIES[copies]), ending]
    words += ["data.validation_fraction=0.4"]
    if earlier:
        old = labelled("old", range(_SPECIMENS - 16), original)
        first = runs.train("first", *old, *_MANY_STEPS, f"train.refit={earlier_refit}")
        words += [f"{earlier}={first.path}"]
        if earlier == "distill.teacher":  # which takes neither folds nor a refit
            words += ["distill.trust_code=true", "data.folds=null", "train.refit=false"]
        else:  # a new head would forget what the parent knows
            words += ["thaw.phases=[{thaw:[head],steps:1,lr_scale:0}]"]
    run = runs.train("run", *words)

    reported = [run.summary["validation"]]
    if earlier == "distill.teacher":
        reported.append(run.summary["distillation"]["teacher"]["validation"])
    labelled("again", range(_SPECIMENS + 20), [lambda image: image.resize((60, 60))])
    model = load_model(run.path)
    reported.append(evaluate(model, folder / "again.csv"))
    assert all(_is_near_chance(scores, task) for scores in reported)
