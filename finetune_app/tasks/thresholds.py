"""Precision and recall against the threshold, for each class or label."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.special import betaincinv

COLUMNS = ("class", "threshold", "precision", "recall", "flagged", "sure_recall")


def threshold_rows(
    probabilities: np.ndarray, targets: np.ndarray, classes: Sequence[str]
) -> Iterator[tuple[str | float, ...]]:
    """For each whole percent of recall, about the highest threshold that reaches it.

    `sure_recall` is the least that new images will show, with 95% confidence (Clopper-Pearson).
    """
    for number, (name, scores) in enumerate(zip(classes, probabilities.T, strict=True)):
        flags = targets == number if targets.ndim == 1 else targets[:, number]
        own, scores = np.sort(scores[flags > 0]), scores[~np.isnan(flags)]
        if not len(own):
            continue
        needed = -(-np.arange(1, 101) * len(own) // 100)
        thresholds = np.unique(_rounded_down(np.unique(own[-needed])))[::-1]
        hits = len(own) - np.searchsorted(own, thresholds)
        flagged = len(scores) - np.searchsorted(np.sort(scores), thresholds)
        sure = betaincinv(hits, len(own) - hits + 1, 0.05)
        shares = np.round([hits / flagged, hits / len(own), flagged / len(scores), sure], 6)
        for threshold, *figures in zip(thresholds, *shares.tolist(), strict=True):
            yield name, float(threshold), *figures


def _rounded_down(probabilities: np.ndarray) -> list[float]:
    """To three digits of the distance from 0 or 1, and far enough below for a prediction in
    another batch, whose last bits differ, to reach it too."""
    distances = np.minimum(probabilities, 1 - probabilities).clip(min=1e-9)
    powers = 10.0 ** (2 - np.floor(np.log10(distances)))
    return list(np.floor((probabilities - 1e-3 * distances).clip(min=0) * powers) / powers)
