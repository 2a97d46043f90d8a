"""Fit a linear head directly on features, by ridge regression.

The penalty is chosen on a validation split that the user gave, or else with whole clusters of
similar images left out.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import median_low
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch.nn import functional

from finetune_app.core.errors import TrainingError
from finetune_app.tasks.clusters import clusters_of
from finetune_app.tasks.output import Output, Scores
from finetune_app.tasks.ridge_solver import Choice, Ridge, seconds_to_solve

# With fewer, a validation split would choose by luck, and the training images choose instead.
MIN_VALIDATION_IMAGES = 48
# Past so many blocks, the columns that are known on at least this share of the rows have one fit.
_MAX_EXACT_BLOCKS = 8
_MIN_KNOWN_TO_SHARE = 0.8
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


class Validation(NamedTuple):
    """Images that the user held out."""

    features: torch.Tensor
    targets: np.ndarray

    def known_rows(self, columns: np.ndarray) -> int:
        """How many have a label in any of these columns."""
        if self.targets.ndim == 1:
            return len(self.targets)
        return int((~np.isnan(self.targets[:, columns])).any(1).sum())


def fit(
    output: Output,
    features: torch.Tensor,
    targets: np.ndarray,
    groups: np.ndarray | None,
    validation: Validation | None = None,
) -> RidgeSolution:
    inputs, mean, divisors = standardised(features)
    if validation:
        validation = Validation((validation.features - mean) / divisors, validation.targets)
    clusters = None

    weight = torch.zeros(len(output.classes), inputs.shape[1])
    bias = torch.zeros(len(output.classes))
    blocks = []
    for ridge, rows, columns in _solved_blocks(output, inputs, targets, groups):
        if validation and validation.known_rows(columns) >= MIN_VALIDATION_IMAGES:
            penalty = _choose_on(ridge, output, columns, validation).penalty
        else:
            if clusters is None:
                clusters = clusters_of(inputs, targets, groups)
            penalty = ridge.regrouped(clusters[rows]).choose(_any_scale(output)).penalty
        weight[columns], bias[columns] = ridge.solve(penalty)
        # Whole clusters are harder than new images, and would leave the head too unsure.
        blocks.append(_Block(rows, columns, ridge.choose(_any_scale(output), [penalty])))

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


def validation_errors(
    problem: Problem, features: torch.Tensor, targets: np.ndarray, validation: Validation
) -> np.ndarray:
    """As `held_out_errors`, but of the validation images, under a head fitted to the others."""
    inputs, mean, divisors = standardised(features)
    validation = Validation((validation.features - mean) / divisors, validation.targets)
    errors = []
    weights = []
    for ridge, _, columns in _solved_blocks(problem, inputs, targets, None):
        errors.append(_choose_on(ridge, problem, columns, validation).errors.numpy())
        weights.append(len(columns) * max(validation.known_rows(columns), 1e-6))
    count = min(map(len, errors))
    return np.asarray(np.average([part[:count] for part in errors], 0, weights))


def seconds_to_fit(output: Output, targets: np.ndarray, width: int) -> float:
    blocks = _known_blocks(targets, len(output.classes))
    return sum(seconds_to_solve(len(rows), width, len(columns)) for rows, columns in blocks)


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
    choice: Choice

    @property
    def held_out_rows(self) -> np.ndarray:
        """Those that chose the penalty, numbered among all rows."""
        return np.asarray(self.rows[self.choice.rows])


def _fit_blocks(
    problem: Problem, inputs: torch.Tensor, targets: np.ndarray, groups: np.ndarray | None
) -> Iterator[tuple[Ridge, _Block]]:
    """Each with the penalty that leaving out the groups chooses."""
    for ridge, rows, columns in _solved_blocks(problem, inputs, targets, groups):
        yield ridge, _Block(rows, columns, ridge.choose(_any_scale(problem)))


def _solved_blocks(
    problem: Problem, inputs: torch.Tensor, targets: np.ndarray, groups: np.ndarray | None
) -> Iterator[tuple[Ridge, np.ndarray, np.ndarray]]:
    """With their rows and columns. One at a time, because each may hold a copy of the inputs."""
    for rows, columns in _known_blocks(targets, len(problem.classes)):
        block_targets = targets[rows]
        targets_of: Callable[[np.ndarray], torch.Tensor]
        targets_of = partial(_least_squares_targets, problem, block_targets, columns)
        if targets.ndim > 1 and np.isnan(block_targets[:, columns]).any():
            targets_of = _without_gaps(targets_of(np.arange(len(rows)))).__getitem__
        ridge = Ridge(
            features=inputs if len(rows) == len(inputs) else inputs[rows],
            targets_of=targets_of,
            weights=_weights(problem, block_targets),
            groups=None if groups is None else groups[rows],
        )
        yield ridge, rows, columns


def _choose_on(
    ridge: Ridge, problem: Problem, columns: np.ndarray, validation: Validation
) -> Choice:
    targets_of = partial(_least_squares_targets, problem, validation.targets, columns)
    weights = _weights(problem, validation.targets)
    return ridge.choose_on(_any_scale(problem), validation.features, targets_of, weights)


def _any_scale(problem: Problem) -> bool:
    """The link rescales a fit that gives probabilities."""
    return not problem.is_number


def _weights(problem: Problem, targets: np.ndarray) -> torch.Tensor:
    return torch.tensor(problem.row_weights(targets), dtype=torch.float32).clamp(min=1e-6)


def _known_blocks(targets: np.ndarray, width: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """The rows and the columns of each block that has at least two rows."""
    is_unknown = np.isnan(targets)
    if not is_unknown.any():
        return [(np.arange(len(targets)), np.arange(width))]
    columns_by_gaps: dict[bytes, list[int]] = {}
    for column, gaps in enumerate(is_unknown.T):
        columns_by_gaps.setdefault(gaps.tobytes(), []).append(column)
    must_share = len(columns_by_gaps) > _MAX_EXACT_BLOCKS
    shared_columns: list[int] = []
    blocks = []
    for columns in columns_by_gaps.values():
        rows = np.flatnonzero(~is_unknown[:, columns[0]])
        if must_share and len(rows) >= _MIN_KNOWN_TO_SHARE * len(targets):
            shared_columns += columns
        elif len(rows) > 1:
            blocks.append((rows, np.array(columns)))
    if shared_columns:
        blocks.append((np.arange(len(targets)), np.sort(shared_columns)))
    if not blocks:
        raise TrainingError("Fitting the head needs a label that is known for two images.")
    return blocks


def _least_squares_targets(
    problem: Problem, targets: np.ndarray, columns: np.ndarray, rows: np.ndarray
) -> torch.Tensor:
    desired = problem.as_outputs(targets[rows])
    return desired if len(columns) == desired.shape[1] else desired[:, columns]


def _without_gaps(desired: torch.Tensor) -> torch.Tensor:
    """The mean stands in for an unknown cell, and the known ones are stretched to make up for it.

    Least squares then has the same expected solution as on the known cells alone.
    """
    mean = desired.nanmean(0)
    known_share = 1 - desired.isnan().float().mean(0)
    return mean + (desired - mean).nan_to_num() / known_share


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
