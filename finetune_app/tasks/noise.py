"""Estimate how many labels are wrong, from predictions that never saw them.

A hard image is missed with little confidence, and a wrong label with as much as a right one is
met. So each label is taken as a draw from the model at some sharpness, or else as a draw by lot,
and the answer is the least share of lots that explains the labels about as well as any.
"""

import numpy as np
from scipy import special

_SHARPNESS = np.geomspace(0.25, 8, 26)
_SHARES = np.concatenate([[0], np.geomspace(1e-4, 0.9, 120)])
_AS_WELL = 1.0  # in log-likelihood
_MOST_CELLS = 20_000


def wrong_classes(logits: np.ndarray, targets: np.ndarray) -> float:
    """The share of wrong labels, for logits (N, C) and class numbers."""
    rows, classes = (
        _some(len(logits), min(_MOST_CELLS, 2_000_000 // logits.shape[1])),
        logits.shape[1],
    )
    given = logits[rows, targets[rows]]
    by_model = [np.exp(s * given - special.logsumexp(s * logits[rows], 1)) for s in _SHARPNESS]
    return _share_by_lot(by_model, 1 / classes) * (1 - 1 / classes)


def wrong_flags(logits: np.ndarray, flags: np.ndarray) -> float:
    """The share of images with a wrong flag."""
    margins = np.where(flags > 0.5, logits, -logits)[np.isfinite(flags)]
    margins = margins[_some(len(margins), _MOST_CELLS)]
    cells = _share_by_lot([special.expit(s * margins) for s in _SHARPNESS], 0.5) / 2
    return float(1 - (1 - cells) ** np.isfinite(flags).sum(1).mean())


def wrong_numbers(values: np.ndarray, targets: np.ndarray) -> float:
    """The share of wrong numbers in the worst column. Honest errors have long tails too."""
    from scipy import stats  # slow to import

    shares = []
    measured = np.isfinite(targets).any(0)
    for predicted, given in zip(values.T[measured], targets.T[measured], strict=True):
        errors = (predicted - given)[np.isfinite(given)][:_MOST_CELLS]
        spread, by_lot = np.median(np.abs(errors)) + 1e-12, np.nanstd(given) * 2**0.5 + 1e-12
        by_model = [stats.t.pdf(errors, 4, scale=2 * spread / s) for s in _SHARPNESS]
        shares.append(_share_by_lot(by_model, stats.norm.pdf(errors, scale=by_lot)))
    return max(shares)


def _share_by_lot(by_model: list[np.ndarray], by_lot: np.ndarray | float) -> float:
    chances = np.stack(by_model).astype(np.float32)
    fits = np.array(
        [np.log((1 - e) * chances + e * by_lot + 1e-12).sum(1, dtype=float).max() for e in _SHARES]
    )
    return float(_SHARES[np.argmax(fits >= fits.max() - _AS_WELL)])


def _some(count: int, most: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(count)[:most]
