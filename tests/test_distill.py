"""A student learns from a teacher's answers, and is scored on what neither has seen."""

import json
import shutil
from contextlib import ExitStack
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from support.commands import command
from support.nets import Net
from support.photos import make_photos
from support.planted import planted_set
from support.runs import Runs, assert_same_weights

import finetune_app
from finetune_app.core.config import TrainConfig
from finetune_app.core.deadline import Deadline
from finetune_app.core.errors import UserError
from finetune_app.core.world import World
from finetune_app.data.images.decode import decode
from finetune_app.data.images.formats import UnavailableImage
from finetune_app.data.sources.files import find_unlabelled
from finetune_app.extras.distill.student import imitation_task, joint_source, towards_labels
from finetune_app.extras.distill.teacher import Teacher
from finetune_app.inference.predictor import Predictor
from finetune_app.run.plan import open_labelled_source
from finetune_app.tasks.registry import new_task

FITTED = "thaw.phases=[{thaw:[head],solve:true,steps:1}]"
WIDE = "+model.width=24"
COLOURS = {"blue": 10, "green": 10, "red": 10}


@pytest.fixture(scope="module")
def teacher(tmp_path_factory, photos):
    return Runs(tmp_path_factory.mktemp("teacher"), photos).train("run", FITTED, WIDE).path


@pytest.fixture
def more(tmp_path):
    return make_photos(tmp_path / "more", COLOURS, seed=7)


def _from(teacher, more):
    return f"distill.teacher={teacher}", f"distill.unlabelled={more}"


def _messages(run):
    return " ".join(event.get("message", "") for event in run.events())


@pytest.mark.parametrize("task", ["single_label", "multi_label", "regression"])
def test_a_student_that_can_equal_its_teacher_does_so_from_wrong_labels(runs, task):
    data = planted_set(runs.folder / "set", task)
    teacher = runs.train("teacher", *data, FITTED)
    labels = runs.folder / "set/labels.csv"
    header, *rows = labels.read_text().splitlines()
    files, rest = zip(*(row.split(",", 1) for row in rows[:20]), strict=True)
    wrong = map(",".join, zip(files, np.roll(rest, 1), strict=True))
    labels.write_text("\n".join([header, *wrong, *rows[100:130]]))
    asked = *_from(teacher.path, runs.folder / "set"), "distill.label_weight=0"
    student = runs.train("student", *data, FITTED, *asked)

    found, metric = student.summary["distillation"], student.summary["metrics"][0]
    assert found["unlabelled"] == 82  # of 132, of which 50 are labelled
    scored = finetune_app.evaluate(
        finetune_app.load_model(teacher.path), labels, split="validation"
    )
    assert found["teacher"]["validation"][metric] == pytest.approx(scored[metric], abs=1e-4)
    assert scored[metric] > 0.8
    assert student.summary["validation"][metric] == pytest.approx(scored[metric], abs=0.02)


def test_a_teacher_on_several_depths_teaches_columns_that_come_in_another_order(runs, photos):
    files, labels = sorted(photos.glob("*/*/*")), runs.folder / "labels.csv"
    rows = (f"{file},{file.parent.name},{np.asarray(Image.open(file)).mean()}" for file in files)
    labels.write_text("\n".join(["file,colour,level", *rows]))
    data = "data=csv", f"data.labels={labels}", "task=multi_output", FITTED, "data.image_size=32"
    data += "model._target_=null", "model.name=test_resnet", "model.pretrained=false"
    deep = "model.head_type=depths", "data.label_column=[colour,level]"
    teacher = runs.train("teacher", *data, *deep)
    other = "data.label_column=[level,colour]", f"distill.teacher={teacher.path}"
    student = runs.train("student", *data, *other).summary
    for metric in ("colour/accuracy", "level/r2"):
        expected = teacher.summary["validation"][metric]
        found = student["distillation"]["teacher"]["validation"][metric]
        assert found == pytest.approx(expected, abs=1e-4)
        assert student["validation"][metric] > 0.7


def test_a_column_of_wide_logits_counts_no_more_than_a_number():
    targets = np.array([[1, 0, 5], [0, 1, 7]], np.float32)
    task = new_task("multi_output", ["a=x", "a=y", "b"])
    task.prepare(TrainConfig(), targets)
    taught = torch.tensor([[9.0, -9, -1], [-9, 9, 1]])
    loss = imitation_task(task, taught.numpy())
    for forgotten in ([0, 0, 1], [1, 1, 0]):
        assert loss.loss_sum(taught * torch.tensor(forgotten), taught) == pytest.approx(1)


def test_a_label_counts_as_much_as_its_weight_says():
    logits = np.array([[2.0, 0.0], [0.0, 1.0]], np.float32)
    labels = np.array([[0.0, np.nan], [4.0, 1.0]], np.float32)
    moved = towards_labels(logits, labels, new_task("regression", ["a", "b"]), 3.0)
    np.testing.assert_allclose(moved, [[0.5, 0], [3, 1]], atol=1e-3)
    logits = np.array([[4.0, 0, 0], [2, 0, 0], [0, 0, 4]], np.float32)
    moved = towards_labels(logits, np.array([0, 1, 2]), new_task("single_label", list("abc")), 1.0)
    assert moved.argmax(1).tolist() == [0, 1, 2]
    assert np.abs(moved - logits)[0].max() < 0.3


def test_a_resume_is_exact_and_asks_the_teacher_nothing_twice(runs, teacher, more):
    whole = runs.train("whole", *_from(teacher, more), report=True)
    assert whole.summary["train_samples"] == 48
    page = (whole.path / "report.html").read_text()
    parameters = sum(p.numel() for p in finetune_app.load_model(teacher).parameters())
    assert f"<td>{parameters:,}</td>" in page
    assert "48 labelled and 30 unlabelled" in page
    assert not json.loads((whole.path / "review.json").read_text())["notes"]

    with mock.patch.object(Predictor, "rows", side_effect=AssertionError):
        runs.train("run", *_from(teacher, more), "run.max_steps=6")
    shutil.rmtree(runs.folder / "cache")
    run = runs.train("run", *_from(teacher, more))
    assert_same_weights(run.final_weights(), whole.final_weights())


def test_a_teacher_whose_code_has_changed_is_asked_again(runs, teacher, photos):
    def accuracy(name):
        summary = runs.train(name, FITTED, f"distill.teacher={teacher}").summary
        return summary["distillation"]["teacher"]["validation"]["accuracy"]

    before, forward = accuracy("before"), Net.forward
    with mock.patch.object(Net, "forward", lambda net, images: forward(net, images.flip(1))):
        expected = finetune_app.evaluate(finetune_app.load_model(teacher), photos / "val")
        assert accuracy("after") == expected["accuracy"] != before


@pytest.mark.parametrize("fault", ["no extra", "no memory"])
def test_an_image_that_the_teacher_could_not_read_is_learned_once_it_can(
    runs, teacher, more, fault
):
    asked = FITTED, *_from(teacher, more)
    with ExitStack() as patches:
        if fault == "no extra":
            pytest.importorskip("pillow_heif").from_pillow(Image.new("RGB", (32, 32))).save(
                more / "heic.jpg"
            )
            for module in ("data.images.formats", "data.store", "extras.distill.teacher"):
                patches.enter_context(mock.patch(f"finetune_app.{module}.READS_HEIC", False))
        else:
            Image.new("RGB", (32, 32)).save(more / "large.png")

            def short_of_memory(content, preprocessing):
                if content == (more / "large.png").read_bytes():
                    raise UnavailableImage("too large to decode in the memory that is left")
                return decode(content, preprocessing)

            patches.enter_context(
                mock.patch("finetune_app.inference.predictor.decode", short_of_memory)
            )
        assert runs.train("before", *asked).summary["distillation"]["unlabelled"] == 30
    assert runs.train("after", *asked).summary["distillation"]["unlabelled"] == 31


def test_the_same_rows_divided_otherwise_between_two_sources_have_another_stamp(runs, more):
    config = runs.config("run", "distill.teacher=any", f"distill.unlabelled={more}")
    labelled, unlabelled = open_labelled_source(config, World()), find_unlabelled(config, World())
    first, second = (
        joint_source(labelled.take(np.arange(count)), unlabelled, np.arange(count, 6))
        for count in (2, 3)
    )
    assert first.load(2) != second.load(2)
    assert first.stamp != second.stamp


def test_two_ranks_learn_what_one_does(runs, teacher, more, two_ranks):
    asked = *_from(teacher, more), "optim=sgd"
    sharded = runs.train("sharded", *asked, "engine=fsdp2", on=two_ranks)
    alone = runs.train("alone", *asked, f"cache.dir={runs.folder / 'other'}")
    assert_same_weights(sharded.final_weights(), alone.final_weights(), 1e-4)


def test_two_ranks_resume_exactly_after_a_kill(runs, teacher, more, two_ranks):
    asked = *_from(teacher, more), "engine=fsdp1", "model._target_=support.nets.Eventful"
    assert -9 in runs.launch("run", *asked, ranks=2, environment={"ACCIDENT": "SIGKILL:7"})
    run, whole = (runs.train(name, *asked, on=two_ranks) for name in ("run", "whole"))
    assert [event["step"] for event in run.events("resume")] == [4]
    assert_same_weights(run.final_weights(), whole.final_weights())


def test_a_resume_refuses_another_teacher_or_other_images(runs, teacher, more):
    asked = _from(shutil.copytree(teacher / "model", runs.folder / "teacher"), more)
    other = runs.train("other", FITTED, "run.max_steps=1")
    runs.train("run", *asked, "run.max_steps=2")
    shutil.copytree(other.path / "model", runs.folder / "teacher", dirs_exist_ok=True)
    Image.new("RGB", (20, 20)).save(next(more.rglob("*.png")))
    with pytest.raises(UserError, match=r"(?s)distill\.teacher.*distill\.unlabelled"):
        runs.train("run", *asked)


def test_copies_of_held_out_images_are_not_learned_from(runs):
    data = planted_set(runs.folder / "set", "single_label")
    teacher, more = runs.train("teacher", *data, FITTED).path, runs.folder / "more"
    make_photos(more, {"new": 3})
    shutil.copy(runs.folder / "set/110.png", more)
    Image.open(runs.folder / "set/111.png").save(more / "same pixels.bmp")
    Image.open(runs.folder / "set/112.png").resize((40, 40)).save(more / "smaller.jpg", quality=92)
    (more / "broken.jpg").write_text("no image")
    run = runs.train("run", *data, FITTED, *_from(teacher, more))
    assert run.summary["distillation"]["unlabelled"] == 3
    assert "Left out 3 unlabelled" in _messages(run)
    assert "broken.jpg" in _messages(run)


def test_unlabelled_images_of_a_held_out_group_are_not_learned_from(runs, teacher, more):
    make_photos(more, {"a": 0, "b": 0, "c": 0, "d": 4}, seed=1)  # as the validation images' names
    run = runs.train("run", FITTED, *_from(teacher, more), r"data.group_pattern='(\d)-\d-'")
    assert run.summary["distillation"]["unlabelled"] == 30


def _held_out(run):
    images = json.loads((run.path / "dataset.json").read_text())["images"]
    return {name for name, entry in images.items() if entry[0] == "validation"}


def test_validation_is_on_what_the_teacher_has_not_seen_or_says_otherwise(runs, photos, more):
    root = f"data.root={photos / 'train'}"
    teacher = runs.train("teacher", root, FITTED)
    assert _held_out(runs.train("alone", root, FITTED, "seed=1")) != _held_out(teacher)
    run = runs.train("run", root, FITTED, "seed=1", *_from(teacher.path, more))
    assert _held_out(run) == _held_out(teacher)
    assert not run.summary["distillation"]["flattered"]

    refitted = runs.train("refitted", root, FITTED, "train.refit=true")
    alone = shutil.copytree(refitted.path / "model", runs.folder / "model")
    run = runs.train("flattered", root, FITTED, *_from(alone, more))
    assert run.summary["distillation"]["flattered"] == ["validation"]
    assert "scores are too high" in run.events("warning")[0]["message"]
    for learned in (photos / "train", more):  # through the teacher, and without labels
        assert "trained on all" in command("evaluate", run.path, learned, status=1).err


def test_a_given_split_is_scored_without_what_the_teacher_was_trained_on(runs, teacher, photos):
    root = shutil.copytree(photos, runs.folder / "moved")
    for file in sorted((root / "train/red").iterdir())[:4]:
        file.rename(root / "val/red" / file.name)
    run = runs.train("run", f"data.root={root}", FITTED, f"distill.teacher={teacher}")
    assert (run.summary["validation"]["samples"], run.summary["validation"]["left_out"]) == (13, 4)


def test_the_teacher_gets_its_share_of_the_time_and_a_resume_keeps_that_choice(runs, teacher):
    more = make_photos(runs.folder / "more", {"any": 300}, seed=7)
    asked, clock, ask = (*_from(teacher, more), "run.minutes=600"), [0.0], Teacher.logits

    def slowly(self, images, rows):
        clock[0] += 90 * len(rows)  # so six hours are 240 images, of which 61 are labelled
        return ask(self, images, rows)

    with (
        mock.patch.object(Teacher, "logits", slowly),
        mock.patch(
            "finetune_app.extras.distill.teacher.time", perf_counter=lambda: clock[0]
        ) as time,
        mock.patch.object(Deadline, "seconds_used", side_effect=lambda: clock[0]),
    ):
        time.monotonic.return_value = 0
        run = runs.train("run", *asked, "run.max_steps=2")
    choices = {event["question"]: event["choice"] for event in run.events("decision")}
    assert choices["How many unlabelled images?"] == "128 of 300"
    assert runs.train("run", *asked).summary["distillation"]["unlabelled"] == 128


def test_a_teacher_for_something_else_is_refused(runs, teacher):
    root = make_photos(runs.folder / "other", {"blue": 4, "pink": 4})
    with pytest.raises(UserError, match=r"(?s)green: only the teacher.*pink: only the labels"):
        runs.train("run", f"data.root={root}", f"distill.teacher={teacher}")
    with pytest.raises(UserError, match=r"distill\.teacher="):
        runs.config("run", "+experiment=distill")
    with pytest.raises(UserError, match=r"data\.folds cannot go with distill\.teacher"):
        runs.config("run", f"distill.teacher={teacher}", "data.folds=2")
    assert not (runs.folder / "run").exists()
