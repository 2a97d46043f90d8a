"""Make probabilities mean what they say, by rescaling logits on held-out images."""

import numpy as np
import torch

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
