"""Fit a linear head directly on features, by ridge regression in closed form.

One eigendecomposition serves every penalty, and gives exact held-out outputs: with H the hat
matrix, the residuals of a group G that is left out of the fit are (I - H_GG)^-1 times its
residuals in the fit.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import median_low
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch.nn import functional

from finetune_app.core.errors import TrainingError
from finetune_app.tasks.output import Output, Scores

# On the sum of squared errors, for rows whose mean squared length is 1.
_PENALTIES = (100.0, 30.0, 10.0, 3.0, 1.0, 0.3, 0.1, 0.03, 0.01, 0.001)
_MAX_CHOOSING_ROWS = 3000  # the held-out rows that choose the penalty
_CELLS_AT_ONCE = 4_000_000  # bounds the memory, for features and for outputs
# What a fitted head's logits may be multiplied by, to make it less confident.
_CONFIDENCE_FACTORS = (0.9 ** np.arange(20)).tolist()


class Problem(Protocol):
    """What least squares needs to know. An `Output` has it, and so has a whole `Task`."""

    classes: list[str]

    @property
    def is_number(self) -> bool: ...

    def as_outputs(self, targets: np.ndarray) -> torch.Tensor: ...

    def row_weights(self, targets: np.ndarray) -> np.ndarray: ...


class RidgeSolution(NamedTuple):
    weight: torch.Tensor  # (C, D), on the features as they came
    bias: torch.Tensor
    penalty: float
    held_out_scores: Scores


def fit(
    output: Output, features: torch.Tensor, targets: np.ndarray, groups: np.ndarray | None
) -> RidgeSolution:
    inputs, mean, divisors = standardised(features)
    weight = torch.zeros(len(output.classes), inputs.shape[1])
    bias = torch.zeros(len(output.classes))
    blocks = []
    for ridge, block in _fit_blocks(output, inputs, targets, groups):
        weight[block.columns], bias[block.columns] = ridge.solve(block.choice.penalty)
        blocks.append(block)

    held_out, truth = _joined_held_out(blocks, targets, len(output.classes))
    scale, shift = output.link(held_out, truth)
    if not output.is_number:
        # As confident as the training loss wants, so that the losses of a fitted and a trained
        # model compare.
        logits = held_out * scale + shift
        factor = min(_CONFIDENCE_FACTORS, key=lambda f: output.loss_sum(f * logits, truth))
        scale = scale * factor
        shift = shift * factor

    table = output.reduce(held_out * scale + shift, truth)
    scores = output.scores(table.numpy(), truth.numpy())
    weight = (weight * scale[:, None] / divisors).contiguous()
    return RidgeSolution(
        weight=weight,
        bias=bias * scale + shift - weight @ mean,
        penalty=median_low(block.choice.penalty for block in blocks),
        held_out_scores={key: scores[key] for key in ("loss", *output.metrics, "samples")},
    )


def out_of_fold(
    output: Output, features: torch.Tensor, targets: np.ndarray, groups: np.ndarray | None
) -> torch.Tensor:
    """Each row's logits from a head that did not see its label."""
    inputs, _, _ = standardised(features)
    outputs = torch.zeros(len(targets), len(output.classes))
    blocks = []
    for ridge, block in _fit_blocks(output, inputs, targets, groups):
        penalty = block.choice.penalty
        if len(block.rows) < len(targets):  # the other rows have no label to hide from the fit
            outputs[:, block.columns] = functional.linear(inputs, *ridge.solve(penalty))
        for chunk in ridge.chunks():
            outputs[block.rows[chunk, None], block.columns] = ridge.held_out(penalty, chunk)
        blocks.append(block)
    held_out, truth = _joined_held_out(blocks, targets, len(output.classes))
    scale, shift = output.link(held_out, truth)
    return outputs.mul_(scale).add_(shift)


def held_out_errors(
    problem: Problem, features: torch.Tensor, targets: np.ndarray, groups: np.ndarray | None
) -> np.ndarray:
    """The squared errors of a fixed sample of rows, each under a head that did not see it.

    Their mean is 1 for guessing, and 0 for a head that is always right.
    """
    inputs, _, _ = standardised(features)
    sums = np.zeros(len(targets))
    cells = np.zeros(len(targets))
    is_fitted = np.zeros(len(targets), bool)
    for _, block in _fit_blocks(problem, inputs, targets, groups):
        sums[block.held_out_rows] += len(block.columns) * block.choice.errors.numpy()
        cells[block.held_out_rows] += len(block.columns)
        is_fitted[block.rows] = True
    # A row whose labels no other row has can only be guessed.
    errors = np.where(is_fitted, sums / cells.clip(min=1), 1)
    return errors[(cells > 0) | ~is_fitted]


def standardised(features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Rows of mean squared length 1, with the mean and the divisors that give them."""
    features = features.detach().cpu().float()
    mean = features.mean(0)
    if len(features) < 2 or not mean.isfinite().all():
        raise TrainingError("Fitting the head needs finite features of at least two images.")
    centred = features - mean
    spread = centred.std(0)
    if spread.mean() <= 1e-6 * mean.abs().max():  # all rows are alike, but for rounding
        return centred.zero_(), mean, torch.ones_like(mean)
    # A nearly dead feature, scaled up alone, would wreck the model as soon as a thaw wakes it.
    divisors = spread + 0.1 * spread.mean()
    divisors *= (spread / divisors).norm()
    return centred.div_(divisors), mean, divisors


# Unknown cells. The columns that are known on the same rows form a block, which has its own fit.


class _Block(NamedTuple):
    rows: np.ndarray
    columns: np.ndarray
    choice: "Choice"

    @property
    def held_out_rows(self) -> np.ndarray:
        """Those that chose the penalty, numbered among all rows."""
        return np.asarray(self.rows[self.choice.rows])


def _fit_blocks(
    problem: Problem, inputs: torch.Tensor, targets: np.ndarray, groups: np.ndarray | None
) -> Iterator[tuple["Ridge", _Block]]:
    """One at a time, because each `Ridge` may hold a copy of the inputs."""
    for rows, columns in _known_blocks(targets, len(problem.classes)):
        block_targets = targets[rows]
        weights = torch.tensor(problem.row_weights(block_targets), dtype=torch.float32)
        ridge = Ridge(
            features=inputs if len(rows) == len(inputs) else inputs[rows],
            targets_of=partial(_least_squares_targets, problem, block_targets, columns),
            weights=weights.clamp(min=1e-6),
            groups=None if groups is None else groups[rows],
        )
        # The link rescales a fit that gives probabilities.
        choice = ridge.choose(any_scale=not problem.is_number)
        yield ridge, _Block(rows, columns, choice)


def _known_blocks(targets: np.ndarray, width: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """The rows and the columns of each block that has at least two rows."""
    is_unknown = np.isnan(targets)
    if not is_unknown.any():
        return [(np.arange(len(targets)), np.arange(width))]
    columns_by_gaps: dict[bytes, list[int]] = {}
    for column, gaps in enumerate(is_unknown.T):
        columns_by_gaps.setdefault(gaps.tobytes(), []).append(column)
    blocks = []
    for columns in columns_by_gaps.values():
        rows = np.flatnonzero(~is_unknown[:, columns[0]])
        if len(rows) > 1:
            blocks.append((rows, np.array(columns)))
    if not blocks:
        raise TrainingError("Fitting the head needs a label that is known for two images.")
    return blocks


def _least_squares_targets(
    problem: Problem, targets: np.ndarray, columns: np.ndarray, rows: np.ndarray
) -> torch.Tensor:
    desired = problem.as_outputs(targets[rows])
    return desired if len(columns) == desired.shape[1] else desired[:, columns]


def _joined_held_out(
    blocks: Sequence[_Block], targets: np.ndarray, width: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The held-out outputs of all blocks, and their targets: unknown where there is no output."""
    rows = np.unique(np.concatenate([block.held_out_rows for block in blocks]))
    outputs = torch.full((len(rows), width), torch.nan)
    for block in blocks:
        positions = np.searchsorted(rows, block.held_out_rows)
        outputs[positions[:, None], block.columns] = block.choice.outputs
    truth = torch.tensor(targets[rows])
    if truth.ndim > 1:
        truth = truth.where(~outputs.isnan(), torch.nan)
    return outputs.nan_to_num(), truth


# The solver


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
        if groups is None or len(np.unique(groups)) < 2:
            groups = np.arange(count)
        _, self._groups = np.unique(groups, return_inverse=True)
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
        if count < width:  # the smaller of the two Gram matrices has the same eigenvalues
            rows = self._weighted_features(np.arange(count))
            values, vectors = torch.linalg.eigh(rows @ rows.T)
            vectors = rows.T @ vectors / values.clamp(min=1e-12).sqrt()
        else:
            gram = sum(rows.T @ rows for rows in map(self._weighted_features, chunks))
            values, vectors = torch.linalg.eigh(gram)
        is_kept = values > 1e-7
        self._eigenvalues = values[is_kept]
        self._whitening = vectors[:, is_kept] / self._eigenvalues.sqrt()
        self._projected = torch.zeros(())  # the targets in the coordinates of `_basis`
        for chunk in chunks:
            self._projected = self._projected + self._basis(chunk).T @ self._weighted_targets(chunk)

    def choose(self, any_scale: bool) -> Choice:
        """The penalty with the least held-out error.

        `any_scale` forgives the outputs for being too small or too large as a whole.
        """
        return min(self._choices(any_scale), key=lambda choice: float(choice.errors.mean()))

    def solve(self, penalty: float) -> tuple[torch.Tensor, torch.Tensor]:
        """The weight (C, D) and the bias."""
        shrunk = self._shrinkage(penalty)[:, None] * self._projected
        weight = (self._whitening @ shrunk[:-1]).T
        bias = shrunk[-1] / self._root_count - weight @ self._centre
        return weight.float(), bias.float()

    def held_out(
        self, penalty: float, rows: np.ndarray, basis: torch.Tensor | None = None
    ) -> torch.Tensor:
        """The outputs for whole groups of rows, each from a fit without its group."""
        if basis is None:
            basis = self._basis(rows)
        root_shrinkage = self._shrinkage(penalty).sqrt()
        factor = basis * root_shrinkage  # the hat matrix is its Gram matrix
        targets = self._weighted_targets(rows)
        residuals = targets - factor @ (root_shrinkage[:, None] * self._projected)
        # Groups of one size are solved as one batch.
        by_group = np.argsort(self._groups[rows], kind="stable")
        sizes = np.bincount(self._groups)[self._groups[rows[by_group]]]
        for size in np.unique(sizes):
            members = torch.from_numpy(by_group[sizes == size].reshape(-1, size))
            residuals[members] = _left_out_residuals(factor[members], residuals[members])
        return ((targets - residuals) / self._root_weights[rows]).float()

    def chunks(self, size: int | None = None) -> list[np.ndarray]:
        """All rows, in shuffled chunks of about `size` that keep the groups whole."""
        count = math.ceil(len(self._groups) / (size or self._chunk_size))
        chunk_of_group = np.random.default_rng(0).permutation(self._groups.max() + 1) % count
        chunk_of_row = chunk_of_group[self._groups]
        return [np.flatnonzero(chunk_of_row == chunk) for chunk in np.unique(chunk_of_row)]

    def _choices(self, any_scale: bool) -> Iterator[Choice]:
        rows = self.chunks(self._choosing_size)[0]
        basis = self._basis(rows)
        root_weights = self._root_weights[rows].float()
        mean = (self._projected[-1] / self._root_count).float()
        truth = (self._targets_of(rows) - mean) * root_weights
        variance = truth.square().sum(1).mean().clamp(min=1e-30)
        for penalty in _PENALTIES:
            outputs = self.held_out(penalty, rows, basis)
            predicted = (outputs - mean) * root_weights
            if any_scale:
                best_scale = (predicted * truth).sum() / predicted.square().sum().clamp(min=1e-30)
                predicted *= best_scale.relu()
            errors = (predicted - truth).square().sum(1) / variance
            yield Choice(penalty, rows, outputs, errors)

    def _weighted_features(self, rows: np.ndarray) -> torch.Tensor:
        return (self._features[rows] - self._centre) * self._root_weights[rows]

    def _weighted_targets(self, rows: np.ndarray) -> torch.Tensor:
        return self._targets_of(rows) * self._root_weights[rows]

    def _basis(self, rows: np.ndarray) -> torch.Tensor:
        """These rows of the left singular vectors, of which the last is the intercept's."""
        intercept = self._root_weights[rows] / self._root_count
        return torch.cat([self._weighted_features(rows) @ self._whitening, intercept], 1)

    def _shrinkage(self, penalty: float) -> torch.Tensor:
        """For each vector of the basis. The intercept has no penalty."""
        shrinkage = self._eigenvalues / (self._eigenvalues + penalty)
        return functional.pad(shrinkage, (0, 1), value=1.0)


def _left_out_residuals(factor: torch.Tensor, residuals: torch.Tensor) -> torch.Tensor:
    """(I - F F')^-1 r for a batch of groups, by way of the smaller of F F' and F' F."""
    size, rank = factor.shape[1:]
    identity = torch.eye(min(size, rank), dtype=factor.dtype) * (1 + 1e-9)
    if size <= rank:
        solved: torch.Tensor = torch.linalg.solve(identity - factor @ factor.mT, residuals)
        return solved
    inner: torch.Tensor = torch.linalg.solve(identity - factor.mT @ factor, factor.mT @ residuals)
    return residuals + factor @ inner
