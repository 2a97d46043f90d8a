"""Ridge regression in closed form, with exact outputs for rows that are left out.

One eigendecomposition serves every penalty. With H the hat matrix, the residuals of a group G that
is left out of the fit are (I - H_GG)^-1 times its residuals in the fit.
"""

import copy
import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple, Self

import numpy as np
import torch
from torch.nn import functional

# On the sum of squared errors, for rows whose mean squared length is 1.
PENALTIES = (100.0, 30.0, 10.0, 3.0, 1.0, 0.3, 0.1, 0.03, 0.01, 0.001)
_MAX_CHOOSING_ROWS = 3000  # the held-out rows that choose the penalty
_CELLS_AT_ONCE = 4_000_000  # bounds the memory, for features and for outputs
_TIMED_SIDE = 384
_FIXED_MULTIPLICATIONS = 4e8  # take as long as the Python of a fit of any size


class Choice(NamedTuple):
    """A penalty, and how it did on the rows that chose it."""

    penalty: float
    rows: np.ndarray
    outputs: torch.Tensor  # held out
    errors: torch.Tensor  # their mean is the share of the variance that is not explained


class Ridge:
    """Weighted least squares from features (N, D) to C outputs, with a free intercept.

    `targets_of` gives the targets of some rows, so that all are never held at once.
    """

    def __init__(
        self,
        features: torch.Tensor,
        targets_of: Callable[[np.ndarray], torch.Tensor],
        weights: torch.Tensor,
        groups: np.ndarray | None,
    ) -> None:
        count, width = features.shape
        self._groups = _numbered(groups, count)
        self._features = features
        self._targets_of = targets_of
        self._root_weights = (weights / weights.mean()).double().sqrt()[:, None]
        self._root_count = count**0.5
        self._centre = (weights @ features / weights.sum()).double()
        outputs = targets_of(np.arange(1)).shape[1]
        self._chunk_size = max(2, _CELLS_AT_ONCE // max(width, outputs))
        # Whatever the features, so that the errors of two backbones are of the same rows.
        self._choosing_size = max(2, min(_MAX_CHOOSING_ROWS, _CELLS_AT_ONCE // outputs))

        chunks = np.array_split(np.arange(count), math.ceil(count / self._chunk_size))
        is_wide = count < width  # the smaller of the two Gram matrices has the same eigenvalues
        if is_wide:
            rows = self._weighted_features(np.arange(count))
            gram = rows @ rows.T
        else:
            gram = torch.zeros(width, width, dtype=torch.float64)
            for rows in map(self._weighted_features, chunks):
                gram += rows.T @ rows
        values, vectors = torch.linalg.eigh(gram)
        is_kept = values > 1e-7
        self._eigenvalues = values[is_kept]
        # The features' left singular vectors if there are `_wide_rows`, and else the right ones.
        self._vectors = vectors[:, is_kept]
        self._wide_rows = rows if is_wide else None
        self._projected = torch.zeros(())  # the targets in the coordinates of `_basis`
        for chunk in chunks:
            self._projected = self._projected + self._basis(chunk).T @ self._weighted_targets(chunk)

    def choose(self, any_scale: bool, penalties: Sequence[float] = PENALTIES) -> Choice:
        """The penalty with the least error, with each group left out in turn.

        `any_scale` forgives the outputs for being too small or too large as a whole.
        """
        rows = self.chunks(self._choosing_size)[0]
        targets = self._targets_of(rows)
        root_weights = self._root_weights[rows].float()
        choices = []
        for penalty, outputs in zip(penalties, self._held_out_under(penalties, rows), strict=True):
            errors = self._errors(outputs, targets, root_weights, any_scale)
            choices.append(Choice(penalty, rows, outputs, errors))
        return _lowest(choices)

    def choose_on(
        self,
        any_scale: bool,
        features: torch.Tensor,
        targets_of: Callable[[np.ndarray], torch.Tensor],
        weights: torch.Tensor,
    ) -> Choice:
        """The penalty with the least error on other rows, whose targets may have gaps."""
        rows = np.sort(np.random.default_rng(0).permutation(len(features))[: self._choosing_size])
        targets = targets_of(rows)
        root_weights = weights[rows, None].sqrt()
        choices = []
        for penalty in PENALTIES:
            outputs = functional.linear(features[rows], *self.solve(penalty))
            errors = self._errors(outputs, targets, root_weights, any_scale)
            choices.append(Choice(penalty, rows, outputs, errors))
        return _lowest(choices)

    def regrouped(self, groups: np.ndarray) -> Self:
        """The same fit, from which other groups are left out."""
        other = copy.copy(self)
        other._groups = _numbered(groups, len(groups))
        return other

    def solve(self, penalty: float) -> tuple[torch.Tensor, torch.Tensor]:
        """The weight (C, D) and the bias."""
        shrunk = self._shrinkage(penalty)[:, None] * self._projected
        if self._wide_rows is None:
            weight = (self._vectors @ (shrunk[:-1] / self._eigenvalues.sqrt()[:, None])).T
        else:
            row_weights = self._vectors @ (shrunk[:-1] / self._eigenvalues[:, None])
            weight = row_weights.T @ self._wide_rows
        bias = shrunk[-1] / self._root_count - weight @ self._centre
        return weight.float(), bias.float()

    def held_out(self, penalty: float, rows: np.ndarray) -> torch.Tensor:
        """The outputs for whole groups of rows, each from a fit without its group."""
        return next(self._held_out_under([penalty], rows))

    def chunks(self, size: int | None = None) -> list[np.ndarray]:
        """All rows, in shuffled chunks of about `size` that keep the groups whole."""
        count = math.ceil(len(self._groups) / (size or self._chunk_size))
        chunk_of_group = np.random.default_rng(0).permutation(self._groups.max() + 1) % count
        chunk_of_row = chunk_of_group[self._groups]
        return [np.flatnonzero(chunk_of_row == chunk) for chunk in np.unique(chunk_of_row)]

    def _held_out_under(
        self, penalties: Sequence[float], rows: np.ndarray
    ) -> Iterator[torch.Tensor]:
        # In this order, the groups of each size lie side by side, and are solved as one batch.
        groups = self._groups[rows]
        sizes = np.bincount(groups)[groups]
        order = np.lexsort((groups, sizes))
        group_sizes, row_counts = np.unique(sizes, return_counts=True)
        rows = rows[order]
        basis = self._basis(rows)
        targets = self._weighted_targets(rows)

        for penalty in penalties:
            root_shrinkage = self._shrinkage(penalty).sqrt()
            factor = basis * root_shrinkage  # the hat matrix is its Gram matrix
            residuals = targets - factor @ (root_shrinkage[:, None] * self._projected)
            factors = factor.split(row_counts.tolist())
            parts = residuals.split(row_counts.tolist())
            for size, part_factor, part in zip(group_sizes.tolist(), factors, parts, strict=True):
                by_group = part.unflatten(0, (-1, size))
                by_group.copy_(_left_out_residuals(part_factor.unflatten(0, (-1, size)), by_group))
            outputs = (targets - residuals) / self._root_weights[rows]
            yield outputs.float()[np.argsort(order)]

    def _errors(
        self,
        outputs: torch.Tensor,
        targets: torch.Tensor,
        root_weights: torch.Tensor,
        any_scale: bool,
    ) -> torch.Tensor:
        mean = (self._projected[-1] / self._root_count).float()
        truth = ((targets - mean) * root_weights).nan_to_num()
        predicted = (outputs - mean) * root_weights * ~targets.isnan()
        if any_scale:
            best_scale = (predicted * truth).sum() / predicted.square().sum().clamp(min=1e-30)
            predicted *= best_scale.relu()
        variance = truth.square().sum(1).mean().clamp(min=1e-30)
        return (predicted - truth).square().sum(1) / variance

    def _weighted_features(self, rows: np.ndarray) -> torch.Tensor:
        return (self._features[rows] - self._centre) * self._root_weights[rows]

    def _weighted_targets(self, rows: np.ndarray) -> torch.Tensor:
        return self._targets_of(rows) * self._root_weights[rows]

    def _basis(self, rows: np.ndarray) -> torch.Tensor:
        """These rows of the left singular vectors, of which the last is the intercept's."""
        intercept = self._root_weights[rows] / self._root_count
        if self._wide_rows is None:
            vectors = self._weighted_features(rows) @ self._vectors / self._eigenvalues.sqrt()
        else:
            vectors = self._vectors[rows]
        return torch.cat([vectors, intercept], 1)

    def _shrinkage(self, penalty: float) -> torch.Tensor:
        """For each vector of the basis. The intercept has no penalty."""
        shrinkage = self._eigenvalues / (self._eigenvalues + penalty)
        return functional.pad(shrinkage, (0, 1), value=1.0)


def _numbered(groups: np.ndarray | None, count: int) -> np.ndarray:
    """A single group could not be left out, so then each row is one."""
    if groups is None or len(np.unique(groups)) < 2:
        return np.arange(count)
    return np.unique(groups, return_inverse=True)[1]


def _lowest(choices: Sequence[Choice]) -> Choice:
    return min(choices, key=lambda choice: float(choice.errors.mean()))


def _left_out_residuals(factor: torch.Tensor, residuals: torch.Tensor) -> torch.Tensor:
    """(I - F F')^-1 r for a batch of groups, by way of the smaller of F F' and F' F."""
    size, rank = factor.shape[1:]
    identity = torch.eye(min(size, rank), dtype=factor.dtype) * (1 + 1e-9)
    if size <= rank:
        solved: torch.Tensor = torch.linalg.solve(identity - factor @ factor.mT, residuals)
        return solved
    inner: torch.Tensor = torch.linalg.solve(identity - factor.mT @ factor, factor.mT @ residuals)
    return residuals + factor @ inner


def seconds_to_solve(rows: int, width: int, outputs: int) -> float:
    """Roughly, on this machine. The factors count passes, in terms of a product of matrices."""
    rank = min(rows, width)
    decomposition = (1 if rows < width else 4) * rows * width * rank + 8 * rank**3
    choosing_rows = min(rows, _MAX_CHOOSING_ROWS, _CELLS_AT_ONCE // outputs)
    # Elementwise work is bound by memory, and costs as much as hundreds of multiplications.
    choosing = len(PENALTIES) * choosing_rows * (rank * outputs + 200 * (rank + outputs))
    multiplications = decomposition + rows * rank * outputs + choosing + _FIXED_MULTIPLICATIONS
    return multiplications * _seconds_per_multiplication()


@cache
def _seconds_per_multiplication() -> float:
    matrix = torch.ones(_TIMED_SIDE, _TIMED_SIDE, dtype=torch.float64)
    times = []
    for _ in range(3):
        started = time.perf_counter()
        matrix.mm(matrix)
        times.append(time.perf_counter() - started)
    return min(times) / _TIMED_SIDE**3
