"""95% intervals: how far a score might move on another sample of as many images."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np

# Counts and curves behind the classification metrics, defined as in scikit-learn.
#
# scikit-learn's own functions check their input on every call, which the bootstrap cannot afford.


DENSE_UP_TO = 1000  # classes


@dataclass(frozen=True)
class Counts:
    """For each class: the images that have it, that are given it, and both."""

    samples: np.ndarray
    claimed: np.ndarray
    correct: np.ndarray

    @classmethod
    def of_classes(cls, truth: np.ndarray, predicted: np.ndarray, classes: int) -> "Counts":
        parts = truth, predicted, truth[truth == predicted]
        return cls(*(np.bincount(part, minlength=classes) for part in parts))

    @classmethod
    def of_labels(cls, truth: np.ndarray, predicted: np.ndarray) -> "Counts":
        return cls(truth.sum(0), predicted.sum(0), (truth & predicted).sum(0))

    @property
    def precision(self) -> np.ndarray:
        return np.asarray(self.correct / self.claimed.clip(min=1))

    @property
    def recall(self) -> np.ndarray:
        return np.asarray(self.correct / self.samples.clip(min=1))

    @property
    def f1(self) -> np.ndarray:
        return np.asarray(2 * self.correct / (self.samples + self.claimed).clip(min=1))

    def per_class(self, classes: Sequence[str], **more: np.ndarray) -> dict[str, dict[str, Any]]:
        columns = {"precision": self.precision, "recall": self.recall, "f1": self.f1}
        return by_class(classes, **columns, **more, samples=self.samples)

    def never_right(self, classes: Sequence[str]) -> list[str]:
        return list(compress(classes, (self.samples > 0) & (self.correct == 0)))


def by_class(classes: Sequence[str], **columns: np.ndarray) -> dict[str, dict[str, Any]]:
    rows = zip(classes, *(column.tolist() for column in columns.values()), strict=True)
    return {name: dict(zip(columns, row, strict=True)) for name, *row in rows}


def confusion(truth: np.ndarray, predicted: np.ndarray, classes: int) -> dict[str, Any]:
    """A matrix with a row for each true class, or [true, predicted, count] for its filled cells."""
    cells = truth * classes + predicted
    if classes <= DENSE_UP_TO:
        matrix = np.bincount(cells, minlength=classes**2).reshape(classes, classes)
        return {"confusion_matrix": matrix.tolist()}
    filled, counts = np.unique(cells, return_counts=True)
    return {"confusion_pairs": np.stack([*np.divmod(filled, classes), counts], 1).tolist()}


def ranked_hits(truth: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """With each column's images ranked by score: which have the label, and how many images and
    how many with the label a threshold at each one's score lets through."""
    order = np.argsort(-scores, axis=0)
    ranked, has = np.take_along_axis(scores, order, 0), np.take_along_axis(truth, order, 0)
    # Equal scores pass or fail a threshold together.
    passed = np.broadcast_to(np.arange(1, len(scores) + 1)[:, None], scores.shape).copy()
    passed[:-1][ranked[:-1] == ranked[1:]] = len(scores)
    passed = np.minimum.accumulate(passed[::-1])[::-1]
    return has, passed, np.take_along_axis(has.cumsum(0), passed - 1, 0)


def average_precision(truth: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """For each column; 0 where no image has the label."""
    has, passed, hits = ranked_hits(truth, scores)
    return np.asarray((has * hits / passed).sum(0) / has.sum(0).clip(min=1))


def best_f1(truth: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """For each column, the highest F1 that any threshold gives."""
    has, passed, hits = ranked_hits(truth, scores)
    return np.asarray((2 * hits / (passed + has.sum(0))).max(0))


# 95% intervals: how far a score might move on another sample of as many images.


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
