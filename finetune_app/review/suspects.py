"""Rank labels by how strongly a head that never saw them disagrees."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from finetune_app.tasks.task import Task

# In spreads of the errors: a number that is missed by more is listed.
_FAR_OFF = 2.0
# With fewer in its class, a head that has not seen an image disagrees whatever its label.
_FEWEST_IMAGES = 3


@dataclass(frozen=True)
class Verdicts:
    """What the held-out predictions say of each image's label."""

    doubted: np.ndarray  # whether they disagree with it
    scores: np.ndarray  # from 0 to 1, and higher where the label is likelier to be wrong
    suggested: np.ndarray  # in the form of the targets


def judge(task: Task, logits: np.ndarray, targets: np.ndarray) -> Verdicts:
    """`logits` are out of fold, and not those that the task was calibrated on."""
    if task.label_kind == "one":
        odds = np.exp(logits - logits.max(1, keepdims=True))
        given = odds[np.arange(len(odds)), targets] / odds.sum(1, dtype=float)
        can_be_learned = np.bincount(targets)[targets] >= _FEWEST_IMAGES
        doubted = (logits.argmax(1) != targets) & can_be_learned
        return Verdicts(doubted, (1 - given) * can_be_learned, logits.argmax(1))
    if task.label_kind == "several":
        against = np.where(targets > 0.5, -logits, logits).max(1).astype(float)
        return Verdicts(against > 0, (1 + np.tanh(against / 2)) / 2, logits > 0)
    values = task.values(logits)
    errors = np.abs(values - targets)
    # Wrong labels inflate a standard deviation. Two thirds of normal errors lie within one.
    spreads = (errors / np.quantile(errors, 0.68, axis=0).clip(min=1e-12)).max(1)
    return Verdicts(spreads > _FAR_OFF, spreads / (spreads + _FAR_OFF), values)


def label_text(label_kind: str, classes: Sequence[str], target: np.ndarray) -> str:
    if label_kind == "one":
        return classes[int(target)]
    if label_kind == "several":
        return ", ".join(classes[number] for number in np.flatnonzero(target > 0.5))
    if len(classes) == 1:
        return f"{target[0]:.6g}"
    return ", ".join(f"{name}={value:.6g}" for name, value in zip(classes, target, strict=True))
