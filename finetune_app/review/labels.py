"""suspects.csv, and the thumbnails of its first rows for the report."""

import csv
import io
from pathlib import Path
from typing import Any

import numpy as np
import torch

from finetune_app.data.copies import joined
from finetune_app.data.dataset import Dataset
from finetune_app.data.samples import TEST, VALIDATION
from finetune_app.review.learning_curve import FrozenRows
from finetune_app.review.pictures import thumbnail
from finetune_app.runtime.files import write_text
from finetune_app.runtime.spreadsheet import as_text
from finetune_app.tasks.task import Task

_COLUMNS = ("path", "split", "label", "suggested", "score", "duplicate_of")
_SUSPECTS_SHOWN, _COPIES_SHOWN = 32, 12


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
        "suspect_count": min(len(doubted), round(verdicts.wrong_share * len(indices))),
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
