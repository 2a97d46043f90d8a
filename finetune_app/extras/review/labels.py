"""Would more labels help? The score of a head on the frozen features, by its number of labels."""

import csv
import io
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch

from finetune_app.core.files import as_text, write_text
from finetune_app.data.copies import joined
from finetune_app.data.dataset import Dataset
from finetune_app.data.samples import TEST, VALIDATION
from finetune_app.data.split import deal
from finetune_app.extras.review.pictures import thumbnail
from finetune_app.tasks.task import Scores, Task

# suspects.csv, and the thumbnails of its first rows for the report.


_COLUMNS = ("path", "split", "label", "suggested", "score", "duplicate_of")
_SUSPECTS_SHOWN, _COPIES_SHOWN = 32, 12


class FrozenRows(NamedTuple):
    """A row for each labelled image."""

    features: torch.Tensor
    targets: np.ndarray
    strata: np.ndarray
    groups: np.ndarray
    logits: np.ndarray  # from a head on all rows outside its group


def review_labels(
    dataset: Dataset,
    task: Task,
    members: dict[str, np.ndarray],
    features: torch.Tensor,
    known: np.ndarray | None,
    path: Path,
) -> tuple[dict[str, Any], FrozenRows]:
    """`members` are the images of each split, training first, and `features` has their rows.

    Out-of-fold logits that are `known` for the training images replace those of a frozen head.
    """
    indices = np.concatenate(list(members.values()))
    splits = np.repeat(list(members), [len(part) for part in members.values()])
    targets = dataset.targets[indices]
    across = dataset.look_alikes_across(VALIDATION) | dataset.look_alikes_across(TEST)
    row_of = {index: row for row, index in enumerate(indices.tolist())}
    copies = {row_of[i]: row_of[j] for i, j in across.items() if i in row_of and j in row_of}
    # A look-alike shares its original's fold, or each would vouch for the other's label.
    groups = np.arange(len(indices))
    groups[list(copies)] = list(copies.values())
    groups = joined(groups, dataset.families[indices])
    logits = task.out_of_fold(features, targets, groups if groups.max() >= 5 else None).numpy()
    frozen = FrozenRows(features, targets, dataset.source.strata[indices], groups, logits)
    logits = logits if known is None else filled_in(known, logits)
    verdicts = task.verdicts(logits, features, targets)

    def describe(row: int) -> dict[str, Any]:
        label, suggested = (task.label_text(own[row]) for own in (targets, verdicts.suggested))
        original = dataset.name(indices[copies[row]]) if row in copies else ""
        score = round(float(verdicts.scores[row]), 6)
        cells = (dataset.name(indices[row]), str(splits[row]), label, suggested, score, original)
        return dict(zip(_COLUMNS, cells, strict=True))

    def pictured(row: int) -> dict[str, Any]:
        return describe(row) | {"thumbnail": thumbnail(dataset.original(indices[row]))}

    ranked = np.argsort(-verdicts.scores, kind="stable").tolist()
    write_suspects(
        path, [describe(row) for row in ranked if verdicts.doubted[row] or row in copies]
    )
    doubted = [row for row in ranked if verdicts.doubted[row]]
    return {
        "checked": len(indices),
        "suspect_count": len(doubted),
        "suspects": [pictured(row) for row in doubted[:_SUSPECTS_SHOWN]],
        "duplicate_count": len(across),
        "duplicates": [
            [pictured(row) for row in pair] for pair in list(copies.items())[:_COPIES_SHOWN]
        ],
    }, frozen


def write_suspects(path: Path, rows: list[dict[str, Any]]) -> None:
    table = csv.DictWriter(text := io.StringIO(), _COLUMNS)
    table.writeheader()
    for row in rows:
        table.writerow({k: as_text(v) if isinstance(v, str) else v for k, v in row.items()})
    write_text(path, text.getvalue())


def filled_in(known: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """`logits`, with its first rows replaced by those that are `known` and not NaN."""
    first = np.where(np.isnan(known), logits[: len(known)], known)
    return np.concatenate([first, logits[len(known) :]])


# Would more labels help? The score of a head on the frozen features, by its number of labels.


_PARTS, _FITS = (8, 4, 2), 2  # a head learns from one part, and is scored on the others
_FEWEST_FITTED, _MOST_DEALT = 8, 1600
_LEAST_GAIN = 0.01  # of a score up to 1, or as a share of an error in the labels' units
_CLASSES_NAMED = 5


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
