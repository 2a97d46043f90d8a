"""Fit a linear head directly on features, for any task."""

from collections.abc import Iterator, Sequence
from functools import partial
from statistics import median_low
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from finetune_app.runtime.errors import TrainingError
from finetune_app.tasks.ridge import Ridge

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
