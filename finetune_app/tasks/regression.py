"""One or several numbers for each image."""

from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np
import torch

from finetune_app.core.config import TrainConfig
from finetune_app.core.errors import UserError
from finetune_app.data.labels.numbers import Numbers
from finetune_app.tasks.metrics import Z, bootstrap_variances, by_class
from finetune_app.tasks.task import Question, Scores, Task, Verdicts, Weights, known_rows

# The (true, predicted) pairs that are kept to be drawn.
_PAIRS_KEPT, _COLUMNS_PAIRED = 500, 12
# In spreads of the errors: a label that is missed by more is in doubt.
_FAR_OFF = 2.0


class Regression(Task):
    """The squared error of standardised targets, so that one rate suits labels in any unit."""

    name = "regression"
    label_kind = Numbers
    metrics = ("r2", "mae", "rmse")
    is_scale_free = False
    lower_is_better = ("loss", "mae", "rmse")
    about_outputs = (
        "It gives the labels' own units if `task.folded` in `config.json` is true. Otherwise they "
        "are `outputs * task.std + task.mean`."
    )

    def __init__(self, classes: Sequence[str]) -> None:
        super().__init__(classes)
        self._mean, self._std = np.zeros(len(classes)), np.ones(len(classes))
        self._folded = False  # whether the module itself gives the labels' units
        self._is_hooked = False  # or a hook on it does

    def _settle(self, config: TrainConfig, targets: np.ndarray) -> None:
        if config.class_weights not in ("auto", None):
            raise UserError("task=regression has no classes to weigh. Drop train.class_weights.")
        for name, column in zip(self.classes, targets.T, strict=True):
            if len(values := np.unique(column[~np.isnan(column)])) < 2:
                value = f"{values[0]:g}" if len(values) else "unknown"
                raise UserError(
                    f"'{name}' is {value} for every training image, so there is nothing to learn. "
                    "Name other columns with data.label_column."
                )
        self.shift = self._mean = np.nanmean(targets, 0, dtype=float)
        self.scale = self._std = np.nanstd(targets, 0, dtype=float)

    def _restore(self, record: Mapping[str, Any]) -> None:
        self._mean, self._std = self._stored_row(record, "mean"), self._stored_row(record, "std")
        self._folded = record["folded"]
        if not self._folded:
            self.scale, self.shift = self._std, self._mean

    def to_record(self) -> dict[str, Any]:
        scaling = {"mean": self._mean.tolist(), "std": self._std.tolist(), "folded": self._folded}
        return super().to_record() | scaling

    def export(self, weights: Weights, layers: Sequence[str]) -> tuple[Weights, dict[str, Any]]:
        """Folds the scaling into the head, so that the plain library gives the labels' units."""
        if not layers or any(f"{layer}.bias" not in weights for layer in layers):
            return weights, self.to_record()
        folded = _rescaled(weights, layers, self._std, self._mean)
        return folded, self.to_record() | {"folded": True}

    def undo_export(self, weights: Weights, layers: Sequence[str]) -> Weights:
        if not self._folded:
            return weights
        return _rescaled(weights, layers, 1 / self._std, -self._mean / self._std)

    def finish_module(self, module: torch.nn.Module) -> None:
        if not self._folded:
            module.register_forward_hook(self._in_own_units)
            self._is_hooked = True
            self.scale, self.shift = np.ones_like(self.scale), np.zeros_like(self.shift)

    def finished(self, logits: torch.Tensor) -> torch.Tensor:
        return self._in_own_units(None, None, logits) if self._is_hooked else logits

    def _in_own_units(self, _module: object, _inputs: object, logits: torch.Tensor) -> torch.Tensor:
        mean, std = (self._constant(name, logits.device) for name in ("_mean", "_std"))
        return logits * std + mean

    def loss_sum(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        mean, std = (self._constant(name, logits.device) for name in ("_mean", "_std"))
        errors = logits.float() - (targets.nan_to_num() - mean) / std
        return (errors * ~targets.isnan()).square().mean(1).sum()

    def loss_weight(self, targets: np.ndarray) -> float:
        return known_rows(targets)

    def as_outputs(self, targets: np.ndarray) -> torch.Tensor:
        return super().as_outputs((targets - self._mean) / self._std)

    def scores(self, table: np.ndarray, targets: np.ndarray) -> Scores:
        columns, counts = _by_column(targets, self.values(table)), (~np.isnan(targets)).sum(0)
        measured = counts > 0
        losses = np.square(columns["rmse"] / self._std[measured])
        return {
            "loss": float(np.average(losses, weights=counts[measured])),
            **_means(columns),
            "samples": len(targets),
            "per_target": by_class(list(compress(self.classes, measured)), **columns),
        }

    def context(
        self, table: np.ndarray, targets: np.ndarray, groups: np.ndarray | None = None
    ) -> Scores:
        values = self.values(table)
        variances = bootstrap_variances(
            lambda rows: _means(_by_column(targets[rows], values[rows])),
            len(targets),
            targets.shape[1],
            groups,
        )
        interval = {}
        for name, value in _means(_by_column(targets, values)).items():
            low, high = value - Z * variances[name] ** 0.5, value + Z * variances[name] ** 0.5
            interval[name] = [low, min(high, 1.0)] if name == "r2" else [max(low, 0.0), high]
        measured = targets[:, ~np.isnan(targets).all(0)]
        by_mean = _means(_by_column(measured, np.nanmean(measured, 0, dtype=float)))
        by_median = _means(_by_column(measured, np.nanmedian(measured, axis=0)))
        baseline = by_mean | {"mae": by_median["mae"]}
        order, pairs = np.random.default_rng(0).permutation(len(targets)), {}
        for at, name in enumerate(self.classes[:_COLUMNS_PAIRED]):
            if len(shown := order[~np.isnan(targets[order, at])][:_PAIRS_KEPT]):
                pairs[name] = np.stack([targets[shown, at], values[shown, at]], 1).tolist()
        return {"baseline": baseline, "interval": interval, "never_right": [], "pairs": pairs}

    def errors(self, values: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(targets), 0, np.abs(values - targets) / self._std)

    def verdicts(self, logits: np.ndarray, features: torch.Tensor, targets: np.ndarray) -> Verdicts:
        values = self.values(logits)
        errors = np.abs(values - targets)[:, ~np.isnan(targets).all(0)]
        # Wrong labels inflate a standard deviation. Two thirds of normal errors lie within one.
        spreads = np.nanmax(errors / np.nanquantile(errors, 0.68, axis=0).clip(min=1e-12), 1)
        scores = spreads / (spreads + _FAR_OFF)
        return Verdicts(spreads > _FAR_OFF, scores, values)

    def label_text(self, target: np.ndarray) -> str:
        return self.describe(target) if len(self.classes) == 1 else super().label_text(target)

    def describe(self, row: np.ndarray) -> str:
        return ", ".join(f"{value:.6g}" for value in row)

    def answerer(self, question: Question) -> Callable[[np.ndarray], dict[str, Any]]:
        if question != Question():
            raise UserError(
                "A regression model gives numbers, so --top-k, --probabilities and --threshold "
                "do not apply."
            )
        return lambda row: {"values": self._by_class(row)}


def _by_column(targets: np.ndarray, values: np.ndarray) -> dict[str, np.ndarray]:
    """For each column that has any known cell. A prediction that is no number stays in."""
    measured = ~np.isnan(targets).all(0)
    truth = targets[:, measured].astype(float)
    errors, known = values[..., measured] - truth, ~np.isnan(truth)
    squared, variance = np.square(errors).mean(0, where=known), truth.var(0, where=known)
    # As in scikit-learn, a constant column scores 1 if it is met exactly, and otherwise 0.
    unexplained = np.divide(squared, variance, out=np.sign(squared), where=variance > 0)
    return {"r2": 1 - unexplained, "mae": np.abs(errors).mean(0, where=known), "rmse": squared**0.5}


def _means(columns: Mapping[str, np.ndarray]) -> dict[str, float]:
    return {name: float(column.mean()) for name, column in columns.items()}


def _rescaled(
    weights: Weights, layers: Sequence[str], scale: np.ndarray, shift: np.ndarray
) -> Weights:
    """The same weights, but for layers that now give `output * scale + shift`."""
    changed, factor = dict(weights), torch.from_numpy(scale)
    for layer in layers:
        weight, bias = weights[f"{layer}.weight"], weights[f"{layer}.bias"]
        by_row = factor.view(-1, *[1] * (weight.ndim - 1))
        changed[f"{layer}.weight"] = (weight * by_row).to(weight.dtype)
        changed[f"{layer}.bias"] = (bias * factor + torch.from_numpy(shift)).to(bias.dtype)
    return changed
