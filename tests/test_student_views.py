"""A student is not shown the views that would change its teacher's answer."""

from unittest import mock

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from support.runs import assert_same_weights
from torch import nn

FITTED = "thaw.phases=[{thaw:[head],solve:true,steps:1}]"
USUAL = {"flip": True, "min_area": 0.6, "max_aspect": 1.33, "jitter": 0.2}


class Gauge(nn.Module):
    """Its features are each channel's level, its peak, and its balance of left and right."""

    def __init__(self, num_classes, reads):
        super().__init__()
        self.reads = reads
        self.conv = nn.Conv2d(3, 3, 1, bias=False)
        self.conv.weight.data = torch.eye(3)[..., None, None]
        self.fc = nn.Linear(3, num_classes)

    def forward(self, x):
        x = self.conv(x)
        left, right = x.chunk(2, dim=3)
        features = {"level": x.mean((2, 3)), "peak": x.amax((2, 3))}
        return self.fc(features.get(self.reads, (left - right).mean((2, 3))))


def _draw(subject, label, random):
    pixels = random.integers(40, 60, (32, 32, 3), np.uint8)
    if subject == "side":
        pixels[:, 16 * label : 16 * (label + 1)] += 150
    elif subject == "speck" and label:
        top, left = random.integers(0, 30, 2)
        pixels[top : top + 3, left : left + 3] = 255
    elif subject == "shade":
        pixels += np.uint8(70 + 20 * label)
    elif subject == "hue":
        pixels[..., label] += 150
    return Image.fromarray(pixels)


def _taught(runs, subject, reads):
    """The words for a student, whose teacher's folder says nothing of its augmentation."""
    random = np.random.default_rng(0)
    for number in range(60):
        file = runs.folder / "set" / str(number % 2) / f"{number}.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        _draw(subject, number % 2, random).save(file)
    words = f"data.root={runs.folder / 'set'}", "data.image_size=32"
    gauge = "model._target_=test_student_views.Gauge", f"+model.reads={reads}"
    teacher = runs.train("teacher", *words, *gauge, FITTED)
    assert teacher.summary["validation"]["accuracy"] == 1
    return *words, f"distill.teacher={teacher.path / 'model'}"


def _augmentation(run):
    plan = yaml.safe_load((run.path / "config.yaml").read_text())
    return {key: plan["augment"][key] for key in USUAL}


@pytest.mark.parametrize(
    ("subject", "reads", "turned_off"),
    [
        ("side", "balance", {"flip": False}),
        ("speck", "peak", {"min_area": 1, "max_aspect": 1}),
        ("shade", "level", {"jitter": 0}),
        ("hue", "level", {}),
    ],
)
def test_just_the_views_that_change_the_answer_are_turned_off(runs, subject, reads, turned_off):
    student = runs.train("student", *_taught(runs, subject, reads), FITTED)
    assert _augmentation(student) == USUAL | turned_off


def test_a_typed_value_is_kept_with_a_warning(runs):
    typed = "augment.flip=true", "augment.rotate=180", "augment.jitter=0.1"
    student = runs.train("student", *_taught(runs, "side", "balance"), FITTED, *typed)
    assert _augmentation(student)["flip"] is True
    warnings = " ".join(event["message"] for event in student.events("warning"))
    assert "augment.flip=false" in warnings
    assert "augment.rotate=0" in warnings
    assert "augment.jitter" not in warnings


def test_a_resume_on_other_ranks_keeps_the_choice(runs, two_ranks):
    words = *_taught(runs, "side", "balance"), "optim=sgd"
    plain = runs.train("plain", *words, "augment.flip=false", f"cache.dir={runs.folder / 'other'}")
    runs.train("run", *words, "run.max_steps=5", on=two_ranks)
    with mock.patch("finetune_app.extras.distill.student.check_views", side_effect=AssertionError):
        run = runs.train("run", *words)
    assert_same_weights(run.final_weights(), plain.final_weights(), 1e-4)
