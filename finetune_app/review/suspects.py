"""Rank labels by how strongly a head that never saw them disagrees."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from finetune_app.review import noise
from finetune_app.tasks.task import Task

# In spreads of the errors: a number that is missed by more is listed.
_FAR_OFF = 2.0
# With fewer in its class, a head that has not seen an image disagrees whatever its label.
_FEWEST_IMAGES = 3
_NEIGHBOURS, _ROWS_AT_ONCE = 20, 256


@dataclass(frozen=True)
class Verdicts:
    """What the held-out predictions say of each image's label."""

    doubted: np.ndarray  # whether they disagree with it
    scores: np.ndarray  # from 0 to 1, and higher where the label is likelier to be wrong
    suggested: np.ndarray  # in the form of the targets
    wrong_share: float  # an estimate: most labels that are doubted are just hard


def judge(task: Task, logits: np.ndarray, features: torch.Tensor, targets: np.ndarray) -> Verdicts:
    """`logits` come from models that never saw those labels."""
    if task.label_kind == "one":
        odds = np.exp(logits - logits.max(1, keepdims=True))
        given = odds[np.arange(len(odds)), targets] / odds.sum(1, dtype=float)
        can_be_learned = np.bincount(targets)[targets] >= _FEWEST_IMAGES
        doubted = (logits.argmax(1) != targets) & can_be_learned
        given[doubted] *= _company(features, targets, np.flatnonzero(doubted))
        wrong = noise.wrong_classes(logits[can_be_learned], targets[can_be_learned])
        return Verdicts(doubted, (1 - given) * can_be_learned, logits.argmax(1), wrong)
    if task.label_kind == "several":
        against = np.nanmax(logits * (1 - 2 * targets), 1).astype(float)
        return Verdicts(
            against > 0,
            (1 + np.tanh(against / 2)) / 2,
            logits > 0,
            noise.wrong_flags(logits, targets),
        )
    values = task.values(logits)
    errors = np.abs(values - targets)[:, ~np.isnan(targets).all(0)]
    # Wrong labels inflate a standard deviation. Two thirds of normal errors lie within one.
    spreads = np.nanmax(errors / np.nanquantile(errors, 0.68, axis=0).clip(min=1e-12), 1)
    return Verdicts(
        spreads > _FAR_OFF,
        spreads / (spreads + _FAR_OFF),
        values,
        noise.wrong_numbers(values, targets),
    )


def _company(features: torch.Tensor, targets: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """How many of each row's neighbours share its label, as a share that is never quite 0.

    An unusual image that is rightly labelled often has such neighbours, and a wrong label seldom.
    """
    units, count = functional.normalize(features - features.mean(0)), _NEIGHBOURS + 1
    parts = units[rows].split(_ROWS_AT_ONCE)
    nearest = torch.cat([(p @ units.T).topk(min(count, len(units))).indices for p in parts]).numpy()
    same = (targets[nearest] == targets[rows, None]).sum(1)  # the row itself is among them
    return np.asarray(same / np.bincount(targets)[targets[rows]].clip(max=count))


def label_text(label_kind: str, classes: Sequence[str], target: np.ndarray) -> str:
    if label_kind == "one":
        return classes[int(target)]
    if label_kind == "several":
        return ", ".join(classes[number] for number in np.flatnonzero(target > 0.5).tolist())
    if len(classes) == 1:
        return f"{target[0]:.6g}"
    pairs = zip(classes, target, strict=True)
    return ", ".join(f"{name}={value:.6g}" for name, value in pairs if not np.isnan(value))
