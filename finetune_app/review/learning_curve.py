"""Would more labels help? The score of a head on the frozen features, by its number of labels."""

from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch

from finetune_app.data.folds import deal
from finetune_app.tasks.task import Scores, Task

_PARTS, _FITS = (8, 4, 2), 2  # a head learns from one part, and is scored on the others
_FEWEST_FITTED, _MOST_DEALT = 8, 1600
_LEAST_GAIN = 0.01  # of a score up to 1, or as a share of an error in the labels' units
_CLASSES_NAMED = 5


class FrozenRows(NamedTuple):
    """A row for each labelled image."""

    features: torch.Tensor
    targets: np.ndarray
    strata: np.ndarray
    groups: np.ndarray
    logits: np.ndarray  # from a head on all rows outside its group


def learning_curve(task: Task, rows: FrozenRows) -> dict[str, Any] | None:
    """None where there are too few images to halve them."""
    metric = task.select if task.select in task.metrics else task.metrics[0]
    whole, total = _scores(task, rows.logits, rows.targets), len(rows.groups)
    points = [*_smaller_sets(task, rows, metric), (total, whole[metric])]
    points = [point for point in points if np.isfinite(task.goodness({metric: point[1]}, metric))]
    if len(points) < 2 or points[-1][0] < total:
        return None
    is_error = task.is_error(metric)
    sizes, scores = np.array(points).T
    errors = (scores if is_error else 1 - scores).clip(min=0)
    # Errors fall about as a power of the labels, and that fit is steadier than the last step.
    power = np.polyfit(np.log(sizes), np.log(errors + errors.mean() / total + 1e-12), 1)[0]
    gain = float(errors[-1] * (1 - 2 ** np.clip(power, -1, 0)))
    return {
        "metric": metric,
        "points": points,
        "doubled": whole[metric] + (-gain if is_error else gain),
        "helps": bool(gain > _LEAST_GAIN * (errors[-1] if is_error else 1)),
        "classes": _neediest(whole),
    }


def _smaller_sets(task: Task, rows: FrozenRows, metric: str) -> list[tuple[int, float]]:
    by_lot = np.random.default_rng(0).permutation(rows.groups.max() + 1)[rows.groups]
    dealt = np.argsort(by_lot, kind="stable")[:_MOST_DEALT]
    features, targets = rows.features[dealt], rows.targets[dealt]
    strata, groups = rows.strata[dealt], rows.groups[dealt]
    fewest, points = max(_FEWEST_FITTED, 2 * len(np.unique(strata))), []
    for parts in _PARTS:
        folds = deal(strata, groups, parts, seed=0)
        sets = [folds == part for part in range(_FITS)]
        if min(map(np.count_nonzero, sets)) < fewest:
            continue
        found = []
        for own in sets:
            weight, bias, _ = task.fit_head(features[own], targets[own], groups[own])
            logits = (features[~own] @ weight.T + bias).numpy()
            found.append(_scores(task, logits, targets[~own])[metric])
        if None not in found:
            points.append((round(fmean(map(np.count_nonzero, sets))), fmean(found)))
    return points


def _scores(task: Task, logits: np.ndarray, targets: np.ndarray) -> Scores:
    return task.scores(task.table(logits, targets), targets)


def _neediest(scores: Scores) -> list[dict[str, Any]]:
    """The classes that are missed most, for the number of images that they have."""
    rows = [
        {"name": name, "images": own["samples"], "score": own.get("average_precision", own["f1"])}
        for name, own in scores.get("per_class", {}).items()
        if own["samples"]
    ]
    rows.sort(key=lambda row: (row["score"] - 1) / row["images"] ** 0.5)
    return [row for row in rows[: min(_CLASSES_NAMED, (len(rows) + 1) // 2)] if row["score"] < 1]
