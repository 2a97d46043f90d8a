"""Read a summary's confusion matrix, which is dense for few classes and sparse for many."""

from collections.abc import Mapping
from typing import Any


def confusion_cells(scores: Mapping[str, Any]) -> list[list[int]]:
    """The true class's number, the predicted one's and the count, wherever that is above 0."""
    dense = [
        [actual, predicted, count]
        for actual, counts in enumerate(scores.get("confusion_matrix") or [])
        for predicted, count in enumerate(counts)
        if count
    ]
    return dense or list(scores.get("confusion_pairs") or [])
