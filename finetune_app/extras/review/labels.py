"""What held-out predictions say of the labels: which to check, and whether more would help."""

import csv
import io
import os
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from finetune_app.core.files import as_text, write_text
from finetune_app.core.run_folder import RunFolder
from finetune_app.data.copies import joined
from finetune_app.data.dataset import Dataset
from finetune_app.data.labels.readers import SUSPECT
from finetune_app.data.samples import SPLITS, TEST, VALIDATION
from finetune_app.data.split import deal
from finetune_app.extras.labelling.page import (
    THUMBNAIL_SIDE,
    Item,
    fields_of,
    guesses_of,
    write_page,
)
from finetune_app.extras.review.pictures import thumbnail
from finetune_app.tasks.predictions import Predictions, scores
from finetune_app.tasks.task import Scores, Task

_COLUMNS = ("path", "split", "label", "suggested", "score", "duplicate_of")
_SUSPECTS_SHOWN = 32
_SUSPECTS_ON_THE_PAGE = 64
_CORRECTIONS = "corrections.csv"
_ADVICE = f"Then train as before, with a new run.dir and data.corrections={_CORRECTIONS}."
_DUPLICATES_SHOWN = 12
_MIN_GROUPS = 6  # with fewer, holding one out would leave a head too little to learn from

# For the learning curve, a head learns from one of so many parts, and is scored on the others.
_PART_COUNTS = (8, 4, 2)
_FITS_PER_POINT = 2
_MIN_FITTED = 8
_MAX_CURVE_IMAGES = 1600
_MIN_GAIN = 0.01  # of a score up to 1, or as a share of an error in the labels' units
_CLASSES_NAMED = 5


def with_frozen_logits(task: Task, dataset: Dataset, rows: Predictions) -> Predictions:
    """Give each image the logits of a head on the features of all images outside its group."""
    # A look-alike joins its original's group, or each would vouch for the other's label.
    originals = _rows_of_originals(dataset, rows)
    groups = np.arange(len(rows))
    groups[list(originals)] = list(originals.values())
    groups = joined(groups, rows.groups)
    has_enough_groups = groups.max() + 1 >= _MIN_GROUPS
    logits = task.out_of_fold(rows.features, rows.targets, groups if has_enough_groups else None)
    return replace(rows, groups=groups, logits=logits.numpy())


def find_suspects(
    task: Task, dataset: Dataset, rows: Predictions, folder: RunFolder
) -> dict[str, Any]:
    """Write suspects.csv and the page to correct them in. Returns the first for the report."""
    review = task.review_labels(rows.logits, rows.features, rows.targets)
    originals = _rows_of_originals(dataset, rows)
    split_of = np.zeros(len(dataset.source), int)
    for code, split in enumerate(SPLITS):
        split_of[dataset.splits[split]] = code

    def describe(row: int) -> dict[str, Any]:
        index = rows.indices[row]
        return {
            "path": dataset.name(index),
            "split": SPLITS[split_of[index]],
            "label": task.label_text(rows.targets[row]),
            "suggested": task.label_text(review.suggested[row]),
            "score": round(float(review.scores[row]), 6),
            "duplicate_of": dataset.name(rows.indices[originals[row]]) if row in originals else "",
        }

    def with_thumbnail(row: int) -> dict[str, Any]:
        return describe(row) | {"thumbnail": thumbnail(dataset.original(rows.indices[row]))}

    ranked = np.argsort(-review.scores, kind="stable").tolist()
    listed = [row for row in ranked if review.doubted[row] or row in originals]
    write_suspects(folder.suspects, [describe(row) for row in listed])
    doubted = [row for row in ranked if review.doubted[row]]
    suspects = []
    items = []
    for row in doubted[:_SUSPECTS_ON_THE_PAGE]:
        image = dataset.original(rows.indices[row])
        suspects.append(describe(row) | {"thumbnail": thumbnail(image)})
        items.append(_as_item(task, dataset, rows, row, thumbnail(image, THUMBNAIL_SIDE)))
    if items and not dataset.source.load_row:  # a correction names a file
        write_page(folder.suspects_page, items, fields_of(task), _CORRECTIONS, "review", _ADVICE)
    pairs = list(originals.items())[:_DUPLICATES_SHOWN]
    return {
        "checked": len(rows),
        "suspect_count": len(doubted),
        "suspects": suspects[:_SUSPECTS_SHOWN],
        "duplicate_count": len(_look_alikes_across(dataset)),
        "duplicates": [[with_thumbnail(row) for row in pair] for pair in pairs],
    }


def write_suspects(path: Path, rows: list[dict[str, Any]]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, _COLUMNS)
    writer.writeheader()
    for row in rows:
        writer.writerow({k: as_text(v) if isinstance(v, str) else v for k, v in row.items()})
    write_text(path, text.getvalue())


def learning_curve(task: Task, frozen: Predictions, strata: np.ndarray) -> dict[str, Any] | None:
    """The score of a frozen head by its number of labels. None if they are too few to halve.

    `frozen` is from `with_frozen_logits`, and `strata` has a class number for each of its rows.
    """
    metric = task.select if task.select in task.metrics else task.metrics[0]
    total = len(frozen)
    with_all = scores(task, frozen)
    points = [*_smaller_sets(task, frozen, strata, metric), (total, with_all[metric])]
    points = [point for point in points if np.isfinite(task.goodness({metric: point[1]}, metric))]
    if len(points) < 2 or points[-1][0] < total:
        return None

    is_error = task.is_error(metric)
    sizes, values = np.array(points).T
    errors = (values if is_error else 1 - values).clip(min=0)
    # Errors fall about as a power of the labels, and that fit is steadier than the last step.
    power = np.polyfit(np.log(sizes), np.log(errors + errors.mean() / total + 1e-12), 1)[0]
    gain = float(errors[-1] * (1 - 2 ** np.clip(power, -1, 0)))
    return {
        "metric": metric,
        "points": points,
        "doubled": with_all[metric] + (-gain if is_error else gain),
        "helps": bool(gain > _MIN_GAIN * (errors[-1] if is_error else 1)),
        "classes": _classes_short_of_labels(with_all),
    }


def _as_item(task: Task, dataset: Dataset, rows: Predictions, row: int, picture: str) -> Item:
    values = task.values(rows.logits[row : row + 1])[0]
    return Item(
        path=Path(os.path.abspath(dataset.source.path(rows.indices[row]))),
        reason=SUSPECT,
        thumbnail=picture,
        guess=task.describe(values),
        guesses=guesses_of(task, values),
        label=task.label_text(rows.targets[row]),
    )


def _look_alikes_across(dataset: Dataset) -> dict[int, int]:
    return dataset.look_alikes_across(VALIDATION) | dataset.look_alikes_across(TEST)


def _rows_of_originals(dataset: Dataset, rows: Predictions) -> dict[int, int]:
    """From the row of a scored image to that of its look-alike across the split."""
    row_of = {index: row for row, index in enumerate(rows.indices.tolist())}
    return {
        row_of[image]: row_of[original]
        for image, original in _look_alikes_across(dataset).items()
        if image in row_of and original in row_of
    }


def _smaller_sets(
    task: Task, frozen: Predictions, strata: np.ndarray, metric: str
) -> list[tuple[int, float]]:
    """The number of labels and the score, for each size."""
    shuffled_groups = np.random.default_rng(0).permutation(frozen.groups.max() + 1)[frozen.groups]
    chosen = np.argsort(shuffled_groups, kind="stable")[:_MAX_CURVE_IMAGES]
    sample = frozen.take(chosen)
    strata = strata[chosen]
    min_size = max(_MIN_FITTED, 2 * len(np.unique(strata)))

    points = []
    for part_count in _PART_COUNTS:
        parts = deal(strata, sample.groups, part_count, seed=0)
        masks = [parts == part for part in range(_FITS_PER_POINT)]
        sizes = [np.count_nonzero(mask) for mask in masks]
        if min(sizes) < min_size:
            continue
        values = [_score_of_head(task, sample.take(m), sample.take(~m))[metric] for m in masks]
        if None not in values:
            points.append((round(fmean(sizes)), fmean(values)))
    return points


def _score_of_head(task: Task, train: Predictions, held_out: Predictions) -> Scores:
    weight, bias, _ = task.fit_head(train.features, train.targets, train.groups)
    logits = held_out.features @ weight.T + bias
    return scores(task, replace(held_out, logits=logits.numpy()))


def _classes_short_of_labels(all_scores: Scores) -> list[dict[str, Any]]:
    """Those that are missed most, for the number of images that they have."""
    rows = [
        {"name": name, "images": row["samples"], "score": row.get("average_precision", row["f1"])}
        for name, row in all_scores.get("per_class", {}).items()
        if row["samples"]
    ]
    rows.sort(key=lambda row: (row["score"] - 1) / row["images"] ** 0.5)
    worse_half = rows[: (len(rows) + 1) // 2]
    return [row for row in worse_half[:_CLASSES_NAMED] if row["score"] < 1]
