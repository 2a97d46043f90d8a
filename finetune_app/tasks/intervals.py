"""95% intervals: how far a score might move on another sample of as many images."""

import math
from collections.abc import Callable, Mapping

import numpy as np

Z = 1.959964
_RESAMPLES = 200
# A larger table is resampled in part, and its spread is scaled to the whole.
_MOST_CELLS, _FEWEST_ROWS = 20_000, 500


def wilson(share: float, count: float) -> list[float]:
    """For a share of `count` trials. Unlike the normal interval, it has a width at 0 and 1."""
    pull = Z**2 / count
    middle = (share + pull / 2) / (1 + pull)
    reach = Z * math.sqrt((share * (1 - share) + pull / 4) / count) / (1 + pull)
    return [max(0.0, min(share, middle - reach)), min(1.0, max(share, middle + reach))]


def share_interval(share: float, variance: float, most: float) -> list[float]:
    """For a score from 0 to 1: Wilson's, for as many trials as have this variance, up to `most`."""
    trials = share * (1 - share) / variance if variance > 0 and 0 < share < 1 else most
    return wilson(share, min(trials, most))


def bootstrap_variances(
    measure: Callable[[np.ndarray], Mapping[str, float]], rows: int, columns: int = 1
) -> dict[str, float]:
    """The variance of each metric that `measure` gives for a list of row numbers."""
    random = np.random.default_rng(0)
    size = min(rows, max(_FEWEST_ROWS, _MOST_CELLS // columns))
    draws = [measure(random.integers(rows, size=size)) for _ in range(_RESAMPLES)]
    return {name: float(np.var([d[name] for d in draws])) * size / rows for name in draws[0]}
