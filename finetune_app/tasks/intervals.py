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


def independent_share(groups: np.ndarray | None) -> float:
    """Groups for each row. Shots of one object are mostly right or wrong together."""
    return 1.0 if groups is None else len(np.unique(groups)) / len(groups)


def bootstrap_variances(
    measure: Callable[[np.ndarray], Mapping[str, float]],
    rows: int,
    columns: int = 1,
    groups: np.ndarray | None = None,
) -> dict[str, float]:
    """The variance of each metric that `measure` gives for a list of row numbers.

    The rows of one of `groups` are drawn together.
    """
    random = np.random.default_rng(0)
    if groups is None or independent_share(groups) == 1:
        groups = np.arange(rows)
    in_order, sizes = np.argsort(groups, kind="stable"), np.unique(groups, return_counts=True)[1]
    starts = sizes.cumsum() - sizes
    share = min(1, max(_FEWEST_ROWS, _MOST_CELLS // columns) / rows)
    count = max(min(2, len(sizes)), round(share * len(sizes)))

    def resample() -> np.ndarray:
        drawn = random.integers(len(sizes), size=count)
        ends = sizes[drawn].cumsum()
        within = np.arange(ends[-1]) - np.repeat(ends - sizes[drawn], sizes[drawn])
        return np.asarray(in_order[np.repeat(starts[drawn], sizes[drawn]) + within])

    draws = [measure(resample()) for _ in range(_RESAMPLES)]
    scale = count / len(sizes)
    return {name: float(np.var([d[name] for d in draws])) * scale for name in draws[0]}
