"""Fit a linear head directly on features, for any task."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import median_low
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from finetune_app.core.errors import TrainingError

# Ridge regression in closed form, with exact leave-one-out and leave-one-group-out outputs.
#
# One eigendecomposition serves every penalty. With H the hat matrix, the residuals of a group G that
# was left out of the fit are (I - H_GG)^-1 times its residuals in the fit.


# On the sum of squared errors, for rows whose mean squared length is 1.
_PENALTIES = (100.0, 30.0, 10.0, 3.0, 1.0, 0.3, 0.1, 0.03, 0.01, 0.001)
_ROWS_TO_CHOOSE_BY, _CELLS_AT_ONCE = 3000, 4_000_000


class Ridge:
    """Weighted least squares from features (N, D) to C outputs, with a free intercept.

    `wanted` gives the outputs for some rows, so that all are never held at once.
    """

    def __init__(
        self,
        features: torch.Tensor,
        wanted: Callable[[np.ndarray], torch.Tensor],
        weights: torch.Tensor,
        groups: np.ndarray | None,
    ) -> None:
        count, width = features.shape
        if groups is None or len(np.unique(groups)) < 2:
            groups = np.arange(count)
        self._groups, self._wanted = np.unique(groups, return_inverse=True)[1], wanted
        self._features, self._roots = features, (weights / weights.mean()).double().sqrt()[:, None]
        self._centre = (weights @ features / weights.sum()).double()
        outputs = wanted(np.arange(1)).shape[1]
        self._at_once = max(2, _CELLS_AT_ONCE // max(width, outputs))
        # Whatever the features, so that the errors of two backbones are of the same rows.
        self._to_choose_by = max(2, min(_ROWS_TO_CHOOSE_BY, _CELLS_AT_ONCE // outputs))
        parts = np.array_split(np.arange(count), math.ceil(count / self._at_once))

        if count < width:  # the smaller of the two Gram matrices has the same eigenvalues
            rows = self._centred(np.arange(count))
            values, vectors = torch.linalg.eigh(rows @ rows.T)
            vectors = rows.T @ vectors / values.clamp(min=1e-12).sqrt()
        else:
            values, vectors = torch.linalg.eigh(sum(x.T @ x for x in map(self._centred, parts)))
        kept = values > 1e-7
        self._whitening = vectors[:, kept] / values[kept].sqrt()
        self._values = values[kept]
        self._projected = sum(
            (self._basis(rows).T @ self._outputs(rows) for rows in parts), torch.zeros(())
        )

    def _centred(self, rows: np.ndarray) -> torch.Tensor:
        return (self._features[rows] - self._centre) * self._roots[rows]

    def _outputs(self, rows: np.ndarray) -> torch.Tensor:
        return self._wanted(rows) * self._roots[rows]

    def _basis(self, rows: np.ndarray) -> torch.Tensor:
        """These rows of the left singular vectors, of which the last is the intercept's."""
        intercept = self._roots[rows] / len(self._roots) ** 0.5
        return torch.cat([self._centred(rows) @ self._whitening, intercept], 1)

    def _shrinkage(self, penalty: float) -> torch.Tensor:
        return functional.pad(self._values / (self._values + penalty), (0, 1), value=1.0)

    def solve(self, penalty: float) -> tuple[torch.Tensor, torch.Tensor]:
        """The weight (C, D) and the bias."""
        shrunk = self._shrinkage(penalty)[:, None] * self._projected
        weight = (self._whitening @ shrunk[:-1]).T
        bias = shrunk[-1] / len(self._roots) ** 0.5 - weight @ self._centre
        return weight.float(), bias.float()

    def held_out(
        self, penalty: float, rows: np.ndarray, basis: torch.Tensor | None = None
    ) -> torch.Tensor:
        """The outputs for whole groups of rows, each from a fit without its group."""
        root = self._shrinkage(penalty).sqrt()
        factor = (self._basis(rows) if basis is None else basis) * root  # H is its Gram matrix
        outputs = self._outputs(rows)
        residuals = outputs - factor @ (root[:, None] * self._projected)
        order = np.argsort(self._groups[rows], kind="stable")
        sizes = np.bincount(self._groups)[self._groups[rows[order]]]
        for size in np.unique(sizes):
            members = torch.from_numpy(order[sizes == size].reshape(-1, size))
            residuals[members] = _left_out(factor[members], residuals[members])
        return ((outputs - residuals) / self._roots[rows]).float()

    def parts(self, size: int | None = None) -> list[np.ndarray]:
        """All rows, in shuffled parts of about `size` that keep the groups whole."""
        count = math.ceil(len(self._groups) / (size or self._at_once))
        part = np.random.default_rng(0).permutation(self._groups.max() + 1)[self._groups] % count
        return [np.flatnonzero(part == number) for number in np.unique(part)]

    def choose(self, any_scale: bool) -> tuple[float, np.ndarray, torch.Tensor, torch.Tensor]:
        """The penalty with the least held-out error, the rows, their outputs and their errors.

        The errors' mean is the share of the variance that is not explained. `any_scale` forgives
        outputs for being too small or large as a whole.
        """
        rows = self.parts(self._to_choose_by)[0]
        basis, roots, wanted = self._basis(rows), self._roots[rows].float(), self._wanted(rows)
        mean = (self._projected[-1] / len(self._roots) ** 0.5).float()
        asked, tried = (wanted - mean) * roots, []
        for penalty in _PENALTIES:
            found = self.held_out(penalty, rows, basis)
            given = (found - mean) * roots
            if any_scale:
                given *= ((given * asked).sum() / given.square().sum().clamp(min=1e-30)).relu()
            errors = (given - asked).square().sum(1) / asked.square().sum(1).mean().clamp(min=1e-30)
            tried.append((penalty, rows, found, errors))
            tried = [min(tried, key=lambda trial: float(trial[3].mean()))]
        return tried[0]


def _left_out(factor: torch.Tensor, residuals: torch.Tensor) -> torch.Tensor:
    """(I - F F')^-1 r for a batch of groups, by way of the smaller of F F' and F' F."""
    size, rank = factor.shape[1:]
    identity = torch.eye(min(size, rank), dtype=factor.dtype) * (1 + 1e-9)
    if size <= rank:
        solved: torch.Tensor = torch.linalg.solve(identity - factor @ factor.mT, residuals)
        return solved
    inner: torch.Tensor = torch.linalg.solve(identity - factor.mT @ factor, factor.mT @ residuals)
    return residuals + factor @ inner


# Fit a linear head directly on features, for any task.


if TYPE_CHECKING:
    from finetune_app.tasks.task import Task

_SURENESS = (0.9 ** np.arange(20)).tolist()


class _Fit(NamedTuple):
    """The head for some outputs, from the rows on which just those are known."""

    rows: np.ndarray
    columns: np.ndarray
    ridge: Ridge
    penalty: float
    tried: np.ndarray  # the rows that chose the penalty
    found: torch.Tensor  # their held-out outputs
    errors: torch.Tensor


def fit_head(
    task: "Task", features: torch.Tensor, targets: np.ndarray, groups: np.ndarray | None
) -> tuple[torch.Tensor, torch.Tensor, dict[str, Any]]:
    inputs, mean, spread = standardised(features)
    weight, bias = torch.zeros(len(task.classes), inputs.shape[1]), torch.zeros(len(task.classes))
    trials, penalties = [], []
    for fit in _fits(task, inputs, targets, groups):
        weight[fit.columns], bias[fit.columns] = fit.ridge.solve(fit.penalty)
        trials.append((fit.tried, fit.columns, fit.found))
        penalties.append(fit.penalty)
    found, truth = _joined(trials, targets, len(task.classes))
    scale, shift = task.link(found, truth)
    if task.is_scale_free:
        # As sure as the task's loss wants, so that a fitted and a trained model's losses compare.
        logits = found * scale + shift
        sureness = min(_SURENESS, key=lambda own: task.loss_sum(own * logits, truth))
        scale, shift = scale * sureness, shift * sureness
    weight = (weight * scale[:, None] / spread).contiguous()
    scores = task.scores(task.reduce(found * scale + shift, truth).numpy(), truth.numpy())
    held_out = {key: scores[key] for key in ("loss", *task.metrics, "samples")}
    evidence = {"method": "ridge", "regularisation": median_low(penalties), "held_out": held_out}
    return weight, bias * scale + shift - weight @ mean, evidence


def out_of_fold(
    task: "Task", features: torch.Tensor, targets: np.ndarray, groups: np.ndarray | None
) -> torch.Tensor:
    inputs, trials = standardised(features)[0], []
    outputs = torch.zeros(len(targets), len(task.classes))
    for fit in _fits(task, inputs, targets, groups):
        if len(fit.rows) < len(targets):  # the other rows have no label to hide from the fit
            outputs[:, fit.columns] = functional.linear(inputs, *fit.ridge.solve(fit.penalty))
        for part in fit.ridge.parts():
            outputs[fit.rows[part, None], fit.columns] = fit.ridge.held_out(fit.penalty, part)
        trials.append((fit.tried, fit.columns, fit.found))
    scale, shift = task.link(*_joined(trials, targets, len(task.classes)))
    return outputs.mul_(scale).add_(shift)


def held_out_errors(
    task: "Task", features: torch.Tensor, targets: np.ndarray, groups: np.ndarray | None
) -> np.ndarray:
    """Each row's squared error under a head that did not see it.

    Their mean is 1 for guessing, and 0 for a head that is always right.
    """
    inputs = standardised(features)[0]
    sums, cells, fits = np.zeros((3, len(targets)))
    for fit in _fits(task, inputs, targets, groups):
        sums[fit.tried] += len(fit.columns) * fit.errors.numpy()
        cells[fit.tried] += len(fit.columns)
        fits[fit.rows] += 1
    # A row whose labels no other row has can only be guessed.
    return np.where(fits, sums / cells.clip(min=1), 1)[(cells > 0) | (fits == 0)]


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


def _fits(
    task: "Task", inputs: torch.Tensor, targets: np.ndarray, groups: np.ndarray | None
) -> Iterator[_Fit]:
    """One fit for all outputs, or one for each set of them that is unknown on the same rows."""
    alike: dict[bytes, list[int]] = {}
    gaps = np.isnan(targets.reshape(len(targets), -1))
    if gaps.any():
        for column, own in enumerate(gaps.T):
            alike.setdefault(own.tobytes(), []).append(column)
    sets = [(np.flatnonzero(~gaps[:, c[0]]), np.array(c)) for c in alike.values()]
    sets = sets or [(np.arange(len(targets)), np.arange(len(task.classes)))]
    if not (sets := [(rows, columns) for rows, columns in sets if len(rows) > 1]):
        raise TrainingError("Fitting the head needs a label that is known for two images.")
    for rows, columns in sets:
        own_inputs = inputs if len(rows) == len(inputs) else inputs[rows]
        weights = torch.tensor(task.row_weights(targets[rows]), dtype=torch.float32).clamp(min=1e-6)
        wanted = partial(_wanted, task, targets[rows], columns)
        ridge = Ridge(own_inputs, wanted, weights, None if groups is None else groups[rows])
        penalty, tried, found, errors = ridge.choose(task.is_scale_free)
        yield _Fit(rows, columns, ridge, penalty, rows[tried], found, errors)


def _wanted(
    task: "Task", targets: np.ndarray, columns: np.ndarray, rows: np.ndarray
) -> torch.Tensor:
    outputs = task.as_outputs(targets[rows])
    return outputs if len(columns) == outputs.shape[1] else outputs[:, columns]


def _joined(
    trials: Sequence[tuple[np.ndarray, np.ndarray, torch.Tensor]], targets: np.ndarray, width: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The held-out outputs of all fits, and their targets: unknown where there is no output."""
    rows = np.unique(np.concatenate([tried for tried, _, _ in trials]))
    found = torch.full((len(rows), width), torch.nan)
    for tried, columns, outputs in trials:
        found[np.searchsorted(rows, tried)[:, None], columns] = outputs
    truth = torch.tensor(targets[rows])
    return found.nan_to_num(), truth if truth.ndim == 1 else truth.where(~found.isnan(), torch.nan)
