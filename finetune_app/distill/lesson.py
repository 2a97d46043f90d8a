"""What a student learns: the teacher's logits, for labelled and unlabelled images alike.

The loss is their squared error, which suits every task, and which a head can be fitted to directly.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from finetune_app.data.dataset import Dataset
from finetune_app.data.fingerprint import hexdigest
from finetune_app.data.samples import NUMBERS, Found, Listing, PackedNames, Source
from finetune_app.distill.teacher import size_and_latency
from finetune_app.inference.predictor import Predictor
from finetune_app.tasks.regression import Regression
from finetune_app.tasks.task import Task

_ROUNDS = 60


@dataclass(frozen=True)
class Lesson:
    """Its data set goes on from the labelled one, in its image numbers and its training split."""

    dataset: Dataset
    teacher_marks: np.ndarray
    digests: dict[str, str]  # of what the keys of `distill` name, for a resume
    facts: dict[str, Any]

    @property
    def loss(self) -> Task:
        return Regression(self.dataset.classes)  # standardises nothing, as it has seen no targets

    def trained_marks(self, refitted: bool) -> np.ndarray:
        """The student also knows what its teacher was trained on."""
        return np.union1d(self.dataset.trained_marks(refitted), self.teacher_marks)

    def summary(self, student: Path) -> dict[str, Any]:
        predictor = Predictor.on_cpu(student, trust_code=True)  # this run has just written it
        return self.facts | {"student": size_and_latency(student, predictor)}


def joint_source(labelled: Source, unlabelled: Found | None, rows: np.ndarray) -> Source:
    """The labelled images, then these rows of the unlabelled. The targets are still all 0."""
    count, total = len(labelled), len(labelled) + len(rows)
    targets = np.zeros((total, 1), np.float32)
    if not unlabelled:
        return replace(labelled, label_kind=NUMBERS, targets=targets)

    def load(index: int) -> Any:
        return labelled.load(index) if index < count else unlabelled.load(int(rows[index - count]))

    names = [*map(labelled.name, range(count)), *(unlabelled.listing.names[row] for row in rows)]
    splits = np.pad(labelled.splits, (0, len(rows)))
    stamp = f"{labelled.stamp} {hexdigest([labelled.rows, rows])} {unlabelled.stamp}"
    found = Found(Listing(PackedNames(names), splits, labelled.classes, targets), load, stamp)
    return Source(found, NUMBERS, np.arange(total), splits, labelled.classes, targets, None, [], [])


def towards_labels(logits: np.ndarray, labels: np.ndarray, task: Task, weight: float) -> np.ndarray:
    """For each image, the logits with the least sum of the task's loss and of the squared error.

    So a label pulls at a teacher that is wrong, and changes little where it is right.
    """
    taught, targets = torch.from_numpy(logits), torch.from_numpy(labels)
    variance = max(1.0, float(logits.var(0).mean()))
    moved = taught.clone().requires_grad_()
    optimizer = torch.optim.Rprop([moved], lr=0.1)  # goes by signs, and so needs no scale
    for _ in range(_ROUNDS):
        optimizer.zero_grad()
        error = (moved - taught).square().mean(1).sum() / variance
        (error + weight * task.loss_sum(moved, targets)).backward()
        optimizer.step()
    return moved.detach().numpy()
