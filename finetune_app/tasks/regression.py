"""The kind of output that gives one or several numbers for each image."""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np
import torch

from finetune_app.core.config import TrainConfig
from finetune_app.core.errors import UserError
from finetune_app.data.labels.outputs import Numbers
from finetune_app.data.labels.spec import LabelSpec
from finetune_app.tasks.metrics import bootstrap_variances, by_class, normal_interval
from finetune_app.tasks.output import (
    Answerer,
    LabelReview,
    Output,
    PredictOptions,
    Scores,
    Units,
    named_values,
    stored_row,
)

# The (true, predicted) pairs that are kept for the report to draw.
_MAX_PAIRS = 500
_MAX_PAIRED_COLUMNS = 12
# Wrong labels inflate the errors' standard deviation. For normal errors, this quantile equals it.
_SPREAD_QUANTILE = 0.68
_DOUBTED_SPREADS = 2.0  # a label that is missed by more is in doubt


class Regression(Output):
    """The squared error of standardised targets, so that one rate suits labels in any unit."""

    kind = "regression"
    label_kind = Numbers
    metrics = ("r2", "mae", "rmse")
    lower_is_better = ("mae", "rmse")
    is_number = True
    about_outputs = (
        "It gives the labels' own units if `task.folded` in `config.json` is true. Otherwise they "
        "are `outputs * task.std + task.mean`."
    )
    units: Units

    def __init__(self, classes: Sequence[str], name: str = "", span: slice | None = None) -> None:
        super().__init__(classes, name, span)
        self.units = Units(np.zeros(len(classes)), np.ones(len(classes)))

    def _set_units(self, units: Units) -> None:
        self.units = units
        if not units.is_folded:
            self.scale = units.std.array
            self.shift = units.mean.array

    # Training

    def prepare(self, config: TrainConfig, targets: np.ndarray) -> list[str]:
        if config.class_weights not in ("auto", None):
            raise UserError("task=regression has no classes to weigh. Drop train.class_weights.")
        for name, column in zip(self.classes, targets.T, strict=True):
            values = np.unique(column[~np.isnan(column)])
            if len(values) < 2:
                value = f"{values[0]:g}" if len(values) else "unknown"
                raise UserError(
                    f"'{name}' is {value} for every training image, so there is nothing to learn. "
                    "Name other columns with data.label_column."
                )
        mean = np.nanmean(targets, 0, dtype=float)
        std = np.nanstd(targets, 0, dtype=float)
        self._set_units(Units(mean, std))
        return []

    def loss_sum(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        mean = self.units.mean.on(logits.device)
        std = self.units.std.on(logits.device)
        errors = logits.float() - (targets.nan_to_num() - mean) / std
        return (errors * ~targets.isnan()).square().mean(1).sum()

    def as_outputs(self, targets: np.ndarray) -> torch.Tensor:
        return super().as_outputs((targets - self.units.mean.array) / self.units.std.array)

    # Scoring. `reduce` keeps the logits whole.

    def scores(self, reduced: np.ndarray, targets: np.ndarray) -> Scores:
        by_column = _metrics_by_column(targets, self.values(reduced))
        counts = (~np.isnan(targets)).sum(0)
        is_measured = counts > 0
        losses = np.square(by_column["rmse"] / self.units.std.array[is_measured])
        return {
            "loss": float(np.average(losses, weights=counts[is_measured])),
            **_means(by_column),
            "samples": len(targets),
            "per_target": by_class(list(compress(self.classes, is_measured)), **by_column),
        }

    def baseline_and_intervals(
        self, reduced: np.ndarray, targets: np.ndarray, groups: np.ndarray | None
    ) -> Scores:
        values = self.values(reduced)

        def measure(rows: np.ndarray) -> dict[str, float]:
            return _means(_metrics_by_column(targets[rows], values[rows]))

        variances = bootstrap_variances(measure, len(targets), targets.shape[1], groups)
        interval = {}
        for metric, score in _means(_metrics_by_column(targets, values)).items():
            bounds = (-np.inf, 1.0) if metric == "r2" else (0.0, np.inf)
            interval[metric] = normal_interval(score, variances[metric], bounds)
        return {
            "baseline": _baseline(targets),
            "interval": interval,
            "never_right": [],
            "pairs": self._pairs(values, targets),
        }

    def _pairs(self, values: np.ndarray, targets: np.ndarray) -> dict[str, list[list[float]]]:
        shuffled = np.random.default_rng(0).permutation(len(targets))
        pairs = {}
        for column, name in enumerate(self.classes[:_MAX_PAIRED_COLUMNS]):
            rows = shuffled[~np.isnan(targets[shuffled, column])][:_MAX_PAIRS]
            if len(rows):
                pairs[name] = np.stack([targets[rows, column], values[rows, column]], 1).tolist()
        return pairs

    def errors(self, values: np.ndarray, targets: np.ndarray) -> np.ndarray:
        errors = np.where(np.isnan(targets), 0, np.abs(values - targets) / self.units.std.array)
        if self.is_column:
            # From 0 to 1 like a confidence, or numbers would always be the worst mistakes.
            return np.asarray(np.tanh(errors / 2))
        return errors

    def review_labels(
        self, logits: np.ndarray, features: torch.Tensor, targets: np.ndarray
    ) -> LabelReview:
        values = self.values(logits)
        errors = np.abs(values - targets)[:, _is_measured(targets)]
        spread = np.nanquantile(errors, _SPREAD_QUANTILE, axis=0).clip(min=1e-12)
        worst = np.nanmax(errors / spread, 1)
        return LabelReview(worst > _DOUBTED_SPREADS, worst / (worst + _DOUBTED_SPREADS), values)

    def label_text(self, target: np.ndarray) -> str:
        if len(self.classes) == 1:
            return self.describe(target)
        return super().label_text(target)

    # Answers

    def answerer(self, options: PredictOptions) -> Answerer:
        if options != PredictOptions():
            raise UserError(
                "A regression model gives numbers, so --top-k, --probabilities and --threshold "
                "do not apply."
            )

        def answer(row: np.ndarray) -> dict[str, Any]:
            values = named_values(self.classes, row)
            return {"value": values[self.name]} if self.is_column else {"values": values}

        return answer

    def describe(self, row: np.ndarray) -> str:
        return ", ".join(f"{value:.6g}" for value in row)

    # The stored record

    def to_record(self) -> dict[str, Any]:
        return {
            "mean": self.units.mean.array.tolist(),
            "std": self.units.std.array.tolist(),
            "folded": self.units.is_folded,
        }

    def restore(self, record: Mapping[str, Any]) -> None:
        mean = stored_row(record["mean"], self.classes)
        std = stored_row(record["std"], self.classes)
        self._set_units(Units(mean, std, record["folded"]))

    # As a column

    @classmethod
    def suits(cls, column: str, classes: Sequence[str], label_spec: LabelSpec) -> bool:
        return not classes

    def in_words(self) -> str:
        return "a number"


def _is_measured(targets: np.ndarray) -> np.ndarray:
    """Which columns have any known cell."""
    return ~np.isnan(targets).all(0)


def _metrics_by_column(targets: np.ndarray, values: np.ndarray) -> dict[str, np.ndarray]:
    """For each measured column. A prediction that is no number stays in.

    `values` may be a single row, which then answers for every image.
    """
    is_measured = _is_measured(targets)
    truth = targets[:, is_measured].astype(float)
    is_known = ~np.isnan(truth)
    errors = values[..., is_measured] - truth
    squared = np.square(errors).mean(0, where=is_known)
    variance = truth.var(0, where=is_known)
    # As in scikit-learn, a constant column scores 1 if it is met exactly, and otherwise 0.
    unexplained = np.divide(squared, variance, out=np.sign(squared), where=variance > 0)
    return {
        "r2": 1 - unexplained,
        "mae": np.abs(errors).mean(0, where=is_known),
        "rmse": squared**0.5,
    }


def _means(by_column: Mapping[str, np.ndarray]) -> dict[str, float]:
    return {metric: float(scores.mean()) for metric, scores in by_column.items()}


def _baseline(targets: np.ndarray) -> dict[str, float]:
    """The best constant answer is the mean for a squared error, and the median for `mae`."""
    targets = targets[:, _is_measured(targets)]
    by_mean = _means(_metrics_by_column(targets, np.nanmean(targets, 0, dtype=float)))
    by_median = _means(_metrics_by_column(targets, np.nanmedian(targets, axis=0)))
    return by_mean | {"mae": by_median["mae"]}
