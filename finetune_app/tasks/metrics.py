"""The counts and curves behind the metrics, their 95% intervals, and how scores are compared.

The metrics are defined as in scikit-learn. Its functions check their input on every call, which
the bootstrap cannot afford.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

_MAX_DENSE_CLASSES = 1000  # with more, only the filled cells of a confusion matrix are stored
_Z = 1.959964  # 95% of a normal distribution lies within so many standard deviations
_RESAMPLES = 200
# A larger table is resampled in part, and its variance is scaled to the whole.
_MAX_RESAMPLED_CELLS = 20_000
_MIN_RESAMPLED_ROWS = 500


@dataclass(frozen=True)
class Counts:
    """For each class: the images that have it, those that it is predicted for, and both."""

    samples: np.ndarray
    predicted: np.ndarray
    correct: np.ndarray

    @classmethod
    def of_classes(cls, truth: np.ndarray, predicted: np.ndarray, classes: int) -> "Counts":
        """From a class number for each image."""
        return cls(
            samples=np.bincount(truth, minlength=classes),
            predicted=np.bincount(predicted, minlength=classes),
            correct=np.bincount(truth[truth == predicted], minlength=classes),
        )

    @classmethod
    def of_labels(cls, truth: np.ndarray, predicted: np.ndarray) -> "Counts":
        """From a row of flags for each image."""
        return cls(truth.sum(0), predicted.sum(0), (truth & predicted).sum(0))

    @property
    def precision(self) -> np.ndarray:
        return np.asarray(self.correct / self.predicted.clip(min=1))

    @property
    def recall(self) -> np.ndarray:
        return np.asarray(self.correct / self.samples.clip(min=1))

    @property
    def f1(self) -> np.ndarray:
        return np.asarray(2 * self.correct / (self.samples + self.predicted).clip(min=1))

    def per_class(self, classes: Sequence[str], **more: np.ndarray) -> dict[str, dict[str, Any]]:
        columns = {"precision": self.precision, "recall": self.recall, "f1": self.f1}
        return by_class(classes, **columns, **more, samples=self.samples)

    def never_right(self, classes: Sequence[str]) -> list[str]:
        return list(compress(classes, (self.samples > 0) & (self.correct == 0)))


def by_class(classes: Sequence[str], **columns: np.ndarray) -> dict[str, dict[str, Any]]:
    """From an array for each figure to a record for each class."""
    records: dict[str, dict[str, Any]] = {name: {} for name in classes}
    for figure, column in columns.items():
        for name, value in zip(classes, column.tolist(), strict=True):
            records[name][figure] = value
    return records


def confusion(truth: np.ndarray, predicted: np.ndarray, classes: int) -> dict[str, Any]:
    """A matrix with a row for each true class, or [true, predicted, count] for its filled cells."""
    cells = truth * classes + predicted
    if classes <= _MAX_DENSE_CLASSES:
        matrix = np.bincount(cells, minlength=classes**2).reshape(classes, classes)
        return {"confusion_matrix": matrix.tolist()}
    filled, counts = np.unique(cells, return_counts=True)
    rows, columns = np.divmod(filled, classes)
    return {"confusion_pairs": np.stack([rows, columns, counts], 1).tolist()}


def average_precision(truth: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """For each column; 0 where no image has the label."""
    positive, flagged, hits = _ranked(truth, scores)
    return np.asarray((positive * hits / flagged).sum(0) / positive.sum(0).clip(min=1))


def best_f1(truth: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """For each column, the highest F1 that any threshold gives."""
    positive, flagged, hits = _ranked(truth, scores)
    return np.asarray((2 * hits / (flagged + positive.sum(0))).max(0))


def _ranked(truth: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Ranks each column's images by score, highest first.

    Gives for each rank whether that image has the label, how many images a threshold at its score
    flags, and how many of those have the label.
    """
    order = np.argsort(-scores, axis=0)
    ranked = np.take_along_axis(scores, order, 0)
    positive = np.take_along_axis(truth, order, 0)
    flagged = np.broadcast_to(np.arange(1, len(scores) + 1)[:, None], scores.shape).copy()
    # Equal scores pass or fail a threshold together, so all of them take the count of the last.
    flagged[:-1][ranked[:-1] == ranked[1:]] = len(scores)
    flagged = np.minimum.accumulate(flagged[::-1])[::-1]
    hits = np.take_along_axis(positive.cumsum(0), flagged - 1, 0)
    return positive, flagged, hits


# 95% intervals: how far a score might move on another sample of as many images.


def wilson(share: float, trials: float) -> list[float]:
    """For a share of so many trials. Unlike the normal interval, it has a width at 0 and 1."""
    pull = _Z**2 / trials
    middle = (share + pull / 2) / (1 + pull)
    half_width = _Z * math.sqrt((share * (1 - share) + pull / 4) / trials) / (1 + pull)
    low = min(share, middle - half_width)
    high = max(share, middle + half_width)
    return [max(0.0, low), min(1.0, high)]


def share_interval(share: float, variance: float, max_trials: float) -> list[float]:
    """For a score from 0 to 1: Wilson's interval, for as many trials as have this variance."""
    trials = max_trials
    if variance > 0 and 0 < share < 1:
        trials = min(share * (1 - share) / variance, max_trials)
    return wilson(share, trials)


def normal_interval(score: float, variance: float, bounds: tuple[float, float]) -> list[float]:
    """`bounds` are the lowest and the highest value that the metric can have."""
    half_width = _Z * variance**0.5
    return [max(score - half_width, bounds[0]), min(score + half_width, bounds[1])]


def independent_share(groups: np.ndarray | None) -> float:
    """Groups per row. Shots of one object are mostly right or wrong together."""
    return 1.0 if groups is None else len(np.unique(groups)) / len(groups)


def bootstrap_variances(
    measure: Callable[[np.ndarray], Mapping[str, float]],
    rows: int,
    columns: int = 1,
    groups: np.ndarray | None = None,
    resample_count: int = _RESAMPLES,
) -> dict[str, float]:
    """The variance of each metric that `measure` gives for an array of row numbers.

    The rows of one group are drawn together.
    """
    if groups is None or independent_share(groups) == 1:
        groups = np.arange(rows)
    rows_by_group = np.argsort(groups, kind="stable")
    _, sizes = np.unique(groups, return_counts=True)
    starts = sizes.cumsum() - sizes
    max_rows = max(_MIN_RESAMPLED_ROWS, _MAX_RESAMPLED_CELLS // columns)
    groups_drawn = round(min(1, max_rows / rows) * len(sizes))
    groups_drawn = max(groups_drawn, min(2, len(sizes)))

    random = np.random.default_rng(0)
    resamples = []
    for _ in range(resample_count):
        drawn = random.integers(len(sizes), size=groups_drawn)
        lengths = sizes[drawn]
        ends = lengths.cumsum()
        within_group = np.arange(ends[-1]) - np.repeat(ends - lengths, lengths)
        resamples.append(measure(rows_by_group[np.repeat(starts[drawn], lengths) + within_group]))

    share_drawn = groups_drawn / len(sizes)
    variances = {}
    for metric in resamples[0]:
        variances[metric] = float(np.var([scores[metric] for scores in resamples])) * share_drawn
    return variances


# Comparing scores


class ClassScore(NamedTuple):
    metric: str
    value: float
    samples: int


def scores_by_class(scores: Mapping[str, Any]) -> dict[str, ClassScore]:
    """From a split's scores, the usual figure of each class, label or measurement that it has."""
    by_name = {}
    for name, row in scores.get("per_class", {}).items():
        metric = "average_precision" if "average_precision" in row else "recall"
        if row["samples"]:
            by_name[name] = ClassScore(metric, row[metric], row["samples"])
    for part in (scores, *scores.get("outputs", {}).values()):
        for name, row in part.get("per_target", {}).items():
            by_name[name] = ClassScore("r2", row["r2"], part["samples"])
    return by_name


def is_error(metric: str, lower_is_better: Collection[str]) -> bool:
    """Whether lower is better. A column's name may come before the metric's."""
    name = metric.rpartition("/")[2]
    return name == "loss" or name in lower_is_better


def goodness(score: float | None, is_lower_better: bool) -> float:
    """Higher is better, and a score that is no number is the worst."""
    if score is None or not np.isfinite(score):
        return -np.inf
    return float(-score if is_lower_better else score)


def beats_guessing(
    context: Mapping[str, Any], metric: str, lower_is_better: Collection[str]
) -> bool:
    """Whether the metric's whole interval is better than the baseline."""
    intervals = context["interval"]
    if metric not in intervals:  # such as the loss, for which the default metric stands in
        metric = next(iter(intervals))
    is_lower_better = is_error(metric, lower_is_better)
    worst = min(goodness(end, is_lower_better) for end in intervals[metric])
    return worst > goodness(context["baseline"][metric], is_lower_better)
