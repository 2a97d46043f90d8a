"""Make probabilities mean what they say, and list what each threshold on them would give."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

# Those of `threshold_rows`.
COLUMNS = ("class", "threshold", "precision", "recall", "flagged", "sure_recall")

_BINS = 15
_MIN_SCALE = 0.02
_MAX_SCALE = 50.0
_BISECTIONS = 24  # enough for six digits of a scale in that range


def calibration_error(confidences: np.ndarray, right: np.ndarray) -> float:
    """The expected calibration error: the mean gap to the share that is right, over equal bins."""
    bins = (np.nan_to_num(confidences) * _BINS).astype(int).clip(max=_BINS - 1).ravel()
    gaps = np.bincount(bins, weights=(confidences.astype(float) - right).ravel())
    return float(np.abs(gaps).sum() / bins.size)


def softmax_scale(logits: torch.Tensor, labels: torch.Tensor) -> float:
    """The factor on the logits with the least cross-entropy: one over the temperature."""
    # As in Platt's method, N images earn no more certainty than (N + 1) / (N + 2). Without that
    # a model that makes no mistake on them would be scaled without end.
    smoothing = 1 / (len(labels) + 2)
    of_label = logits.gather(1, labels[:, None])[:, 0]
    of_others = (logits.sum(1) - of_label) / (logits.shape[1] - 1)
    target_logit = ((1 - smoothing) * of_label + smoothing * of_others).double().mean()

    # The loss is convex, and its slope is the expected logit minus the target's.
    low = _MIN_SCALE
    high = _MAX_SCALE
    for _ in range(_BISECTIONS):
        scale = (low * high) ** 0.5
        expected_logit = ((logits * scale).softmax(1) * logits).sum(1).double().mean()
        if expected_logit > target_logit:
            high = scale
        else:
            low = scale
    return float(scale)


def sigmoid_scales(logits: torch.Tensor, targets: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Platt's method: a scale and a shift for each label. The scale keeps the order of images."""
    from scipy.optimize import minimize  # slow to import, and prediction does not need it

    scales = np.ones(logits.shape[1])
    shifts = np.zeros(logits.shape[1])
    for label, flags in enumerate(targets.T):
        is_known = ~flags.isnan()
        is_positive = flags[is_known].numpy() > 0
        positives = is_positive.sum()
        negatives = (~is_positive).sum()
        if not (positives and negatives):
            continue
        soft_targets = np.where(is_positive, (positives + 1) / (positives + 2), 1 / (negatives + 2))
        result = minimize(
            _platt_loss,
            x0=np.array([1.0, 0.0]),
            args=(logits[is_known, label].double().numpy(), soft_targets),
            jac=True,
            bounds=[(_MIN_SCALE, _MAX_SCALE), (None, None)],
        )
        scales[label], shifts[label] = result.x
    return scales, shifts


def _platt_loss(
    line: np.ndarray, logits: np.ndarray, soft_targets: np.ndarray
) -> tuple[float, np.ndarray]:
    """The binary cross-entropy under a scale and a shift, and its gradient."""
    scale, shift = line
    rescaled = scale * logits + shift
    loss = (np.logaddexp(0, rescaled) - soft_targets * rescaled).mean()
    residuals = np.exp(-np.logaddexp(0, -rescaled)) - soft_targets
    return loss, np.array([(residuals * logits).mean(), residuals.mean()])


def threshold_rows(
    probabilities: np.ndarray, targets: np.ndarray, classes: Sequence[str]
) -> Iterator[tuple[str | float, ...]]:
    """For each class and each whole percent of recall, about the highest threshold that reaches it.

    `sure_recall` is the least that new images will show, with 95% confidence (Clopper-Pearson).
    """
    from scipy.special import betaincinv  # slow to import, and prediction does not need it

    for index, (name, column) in enumerate(zip(classes, probabilities.T, strict=True)):
        flags = targets == index if targets.ndim == 1 else targets[:, index]
        positives = np.sort(column[flags > 0])
        if not len(positives):
            continue
        labelled = np.sort(column[~np.isnan(flags)])
        hits_needed = np.ceil(np.arange(1, 101) * len(positives) / 100).astype(int)
        lowest_hits = np.unique(positives[-hits_needed])
        thresholds = np.unique(_rounded_down(lowest_hits))[::-1]

        hits = len(positives) - np.searchsorted(positives, thresholds)
        flagged = len(labelled) - np.searchsorted(labelled, thresholds)
        precision = hits / flagged
        recall = hits / len(positives)
        sure_recall = betaincinv(hits, len(positives) - hits + 1, 0.05)
        figures = np.round([precision, recall, flagged / len(labelled), sure_recall], 6)
        for threshold, row in zip(thresholds, figures.T.tolist(), strict=True):
            yield name, float(threshold), *row


def _rounded_down(probabilities: np.ndarray) -> np.ndarray:
    """To three digits of the distance from 0 or 1.

    The result is far enough below for a prediction in another batch, whose last bits differ, to
    reach it too.
    """
    distances = np.minimum(probabilities, 1 - probabilities).clip(min=1e-9)
    powers = 10.0 ** (2 - np.floor(np.log10(distances)))
    lowered = (probabilities - 1e-3 * distances).clip(min=0)
    return np.asarray(np.floor(lowered * powers) / powers)
