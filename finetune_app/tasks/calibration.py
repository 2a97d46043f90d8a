"""Precision and recall against the threshold, for each class or label."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from scipy.special import betaincinv

# Make probabilities mean what they say, by rescaling logits on held-out images.


_BINS = 15
_SMALLEST_SCALE, _LARGEST_SCALE = 0.02, 50.0


def calibration_error(confidences: np.ndarray, right: np.ndarray) -> float:
    """The expected calibration error: the mean gap to the share that is right, over equal bins."""
    bins = (np.nan_to_num(confidences) * _BINS).astype(int).clip(max=_BINS - 1).ravel()
    gaps = np.bincount(bins, weights=(confidences.astype(float) - right).ravel())
    return float(np.abs(gaps).sum() / bins.size)


def softmax_scale(logits: torch.Tensor, labels: torch.Tensor) -> float:
    """The factor on the logits with the least cross-entropy: one over the temperature."""
    # As in Platt's method, N images earn no more certainty than (N + 1) / (N + 2). Without that
    # a model that makes no mistake on them would be scaled without end.
    doubt = 1 / (len(labels) + 2)
    own = logits.gather(1, labels[:, None])[:, 0]
    others = (logits.sum(1) - own) / (logits.shape[1] - 1)
    wanted = ((1 - doubt) * own + doubt * others).double().mean()
    low, high = _SMALLEST_SCALE, _LARGEST_SCALE
    for _ in range(24):  # the loss is convex, so bisect on the sign of its slope
        scale = (low * high) ** 0.5
        expected = ((logits * scale).softmax(1) * logits).sum(1).double().mean()
        low, high = (low, scale) if expected > wanted else (scale, high)
    return float(scale)


def sigmoid_scales(logits: torch.Tensor, present: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Platt's method: a scale and a shift for each label. The scale keeps the order of images."""
    from scipy.optimize import minimize
    from scipy.special import expit

    def loss(line: np.ndarray, scores: np.ndarray, wanted: np.ndarray) -> tuple[float, np.ndarray]:
        moved = line[0] * scores + line[1]
        error = expit(moved) - wanted
        value = (np.logaddexp(0, moved) - wanted * moved).mean()
        return value, np.array([(error * scores).mean(), error.mean()])

    lines = np.tile([1.0, 0.0], (logits.shape[1], 1))
    bounds = [(_SMALLEST_SCALE, _LARGEST_SCALE), (None, None)]
    for label, (scores, flags) in enumerate(zip(logits.T, present.T, strict=True)):
        scores, has = scores[~flags.isnan()], flags[~flags.isnan()].numpy() > 0
        yes, no = has.sum(), (~has).sum()
        if yes and no:
            data = scores.double().numpy(), np.where(has, (yes + 1) / (yes + 2), 1 / (no + 2))
            lines[label] = minimize(loss, lines[label], data, jac=True, bounds=bounds).x
    return lines[:, 0], lines[:, 1]


# Precision and recall against the threshold, for each class or label.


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
