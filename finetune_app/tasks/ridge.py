"""Ridge regression in closed form, with its penalty chosen on folds of the training rows."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch.nn import functional

_FOLDS = 5
# On the sum of squared errors, for features whose mean variance is 1.
_PENALTIES = (1e5, 1e4, 3e3, 1e3, 300.0, 100.0, 30.0, 10.0, 1.0, 0.1)
_ENOUGH_HELD_OUT, _CELLS_AT_ONCE = 1500, 4_000_000


def make_folds(targets: np.ndarray, groups: np.ndarray | None) -> list[np.ndarray]:
    """The rows of each fold, shuffled. Groups stay whole; else each class is dealt out evenly."""
    random = np.random.default_rng(0)
    if groups is not None and (count := min(_FOLDS, len(np.unique(groups)))) > 1:
        from sklearn.model_selection import GroupKFold

        folds = [held for _, held in GroupKFold(count).split(targets, groups=groups)]
    else:
        order = random.permutation(len(targets))
        if targets.ndim == 1:
            order = order[np.argsort(targets[order], kind="stable")]
        folds = [order[start::_FOLDS] for start in range(min(_FOLDS, len(order)))]
    return [random.permutation(fold) for fold in folds]


def folds_to_score(folds: list[np.ndarray]) -> list[np.ndarray]:
    """As few folds as hold enough rows to choose a penalty by."""
    return folds[: math.ceil(_ENOUGH_HELD_OUT / len(folds[0]))]


class Ridge:
    """Weighted least squares from features (N, D) to C outputs.

    `wanted` gives the outputs for some rows, so that all are never held at once.
    """

    def __init__(
        self,
        features: torch.Tensor,
        wanted: Callable[[np.ndarray], torch.Tensor],
        weights: torch.Tensor,
        folds: list[np.ndarray],
    ) -> None:
        self._features, self._wanted, self._weights, self._folds = features, wanted, weights, folds
        self._at_once = max(1, _CELLS_AT_ONCE // wanted(folds[0][:1]).shape[1])
        self._sums = [self._products(rows) for rows in folds]
        self._total = sum(self._sums[1:], start=self._sums[0])

    def _products(self, rows: np.ndarray) -> torch.Tensor:
        """X'X beside X'Y, where X has a last column of ones."""
        total = torch.zeros((), dtype=torch.float64)
        for part in np.array_split(rows, math.ceil(len(rows) / self._at_once)):
            inputs = functional.pad(self._features[part], (0, 1), value=1.0)
            weighted = inputs * self._weights[part, None]
            total = total + (weighted.T @ torch.cat([inputs, self._wanted(part)], 1)).double()
        return total

    def solve(
        self, penalty: float, without: int | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The weight (C, D) and the bias, from all rows or without one fold."""
        sums = self._total if without is None else self._total - self._sums[without]
        square, right = sums[:, : len(sums)].clone(), sums[:, len(sums) :]
        square.diagonal()[:-1] += penalty
        solution = torch.linalg.solve(square, right).float()
        return solution[:-1].T, solution[-1]

    def predict(self, penalty: float, fold: int, rows: np.ndarray) -> torch.Tensor:
        """For rows of a fold, from the other folds."""
        return functional.linear(self._features[rows], *self.solve(penalty, without=fold))

    def choose(self, any_scale: bool) -> tuple[float, np.ndarray, torch.Tensor]:
        """The penalty with the least held-out error, the rows held out, and their predictions.

        `any_scale` forgives predictions for being too small or large as a whole.
        """
        parts = [rows[: self._at_once] for rows in folds_to_score(self._folds)]
        rows = np.concatenate(parts)
        wanted, weights = self._wanted(rows), self._weights[rows, None]
        mean = (wanted * weights).sum(0) / weights.sum()
        best: tuple[float, float, torch.Tensor] | None = None
        for penalty in _PENALTIES:
            found = torch.cat([self.predict(penalty, *part) for part in enumerate(parts)])
            given, asked = found - mean, wanted - mean
            if any_scale:
                size = (given.square() * weights).sum().clamp(min=1e-30)
                given = given * ((given * asked * weights).sum() / size).clamp(min=0)
            error = float(((given - asked).square() * weights).sum())
            if best is None or error < best[0]:
                best = error, penalty, found
            elif error > 1.02 * best[0]:
                break
        assert best is not None
        return best[1], rows, best[2]
