"""Find the unlabelled images that would show a student what is held out."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from finetune_app.core.config import DataConfig
from finetune_app.data.copies import find_copies
from finetune_app.data.dataset import Dataset
from finetune_app.data.fingerprint import hexdigest
from finetune_app.data.labels.classes import group_of
from finetune_app.data.labels.numbers import Numbers
from finetune_app.data.samples import TEST, VALIDATION, PackedNames, Source
from finetune_app.data.store import Checks
from finetune_app.extras.distill.teacher import size_and_latency
from finetune_app.inference.predictor import Predictor
from finetune_app.tasks.regression import Regression
from finetune_app.tasks.task import Task

# What a student learns: the teacher's logits, for labelled and unlabelled images alike.
#
# The loss is their squared error, which suits every task, and which a head can be fitted to directly.


_ROUNDS = 60


class Imitation(Regression):
    """The squared error against a teacher's logits. As in `task`, each column counts the same.

    A column's error is a share of its variance, or a class's wide logits would drown a number.
    """

    def __init__(self, task: Task, logits: np.ndarray) -> None:
        super().__init__(task.classes)
        variances, self._weights = logits.var(0), np.ones(len(task.classes))
        for outputs in task.columns.values():
            own = variances[outputs]
            self._weights[outputs] /= len(task.columns) * max(own.sum(), len(own))

    def loss_sum(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        errors = (logits.float() - targets).square()
        return (errors * self._constant("_weights", logits.device)).sum()


@dataclass(frozen=True)
class Lesson:
    """Its data set goes on from the labelled one, in its image numbers and its training split."""

    dataset: Dataset
    loss: Imitation
    digests: dict[str, str]  # of what the keys of `distill` name, for a resume
    facts: dict[str, Any]

    def summary(self, student: Path) -> dict[str, Any]:
        # This run has just written the folder.
        predictor = Predictor.on_cpu(student, trust_code=True, mapped=True)
        return self.facts | {"student": size_and_latency(student, predictor)}


def joint_source(labelled: Source, unlabelled: Source | None, rows: np.ndarray) -> Source:
    """The labelled images, then these rows of the unlabelled. The targets are still all 0."""
    count, total = len(labelled), len(labelled) + len(rows)
    labels = Numbers(labelled.classes, np.zeros((total, 1), np.float32))
    if not unlabelled:
        return replace(labelled, labels=labels)

    def load(index: int) -> Any:
        return labelled.load(index) if index < count else unlabelled.load(int(rows[index - count]))

    names = [*map(labelled.name, range(count)), *map(unlabelled.name, rows)]
    splits = np.pad(labelled.splits, (0, len(rows)))
    # Without the counts, a row could pass from one source to the other unnoticed.
    taken = hexdigest([count, labelled.rows, len(rows), unlabelled.rows[rows]])
    stamp = f"{labelled.stamp} {taken} {unlabelled.stamp}"
    return Source(PackedNames(names), splits, labels, load_row=load, stamp=stamp)


def towards_labels(logits: np.ndarray, labels: np.ndarray, task: Task, weight: float) -> np.ndarray:
    """For each image, the logits with the least sum of the task's loss and of the squared error.

    So a label pulls at a teacher that is wrong, and changes little where it is right.
    """
    taught, targets = torch.from_numpy(logits), torch.from_numpy(labels)
    moved, imitation = taught.clone().requires_grad_(), Imitation(task, logits)
    optimizer = torch.optim.Rprop([moved], lr=0.1)  # goes by signs, and so needs no scale
    for _ in range(_ROUNDS):
        optimizer.zero_grad()
        (imitation.loss_sum(moved, taught) + weight * task.loss_sum(moved, targets)).backward()
        optimizer.step()
    return moved.detach().numpy()


# Find the unlabelled images that would show a student what is held out.


def copies_of_labelled(dataset: Dataset, joint: Source, checks: Checks, threads: int) -> np.ndarray:
    """For each of `joint`'s images. The labelled come first, and all targets are alike."""
    families, _ = find_copies(joint, checks, dataset.preprocessing, threads)
    return np.isin(families, families[: len(dataset.source)])


def in_held_out_groups(dataset: Dataset, names: list[str], config: DataConfig) -> np.ndarray:
    """For each unlabelled image. Only a path can tell its group."""
    groups = dataset.source.groups
    if not (groups and config.group_pattern):
        return np.zeros(len(names), bool)
    members = np.concatenate([dataset.splits[VALIDATION], dataset.splits[TEST]])
    held_out = {groups.values[code] for code in groups.codes[members].tolist()}
    return np.array([group_of(name, config.group_pattern) in held_out for name in names], bool)
