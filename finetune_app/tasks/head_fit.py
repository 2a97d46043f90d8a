"""Fit a linear head directly on features, for any task."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from finetune_app.runtime.errors import TrainingError
from finetune_app.tasks.logistic import fit_logistic
from finetune_app.tasks.ridge import Ridge, make_folds

if TYPE_CHECKING:
    from finetune_app.tasks.task import Task

# Rows x features x classes. Past this, a hundred passes cost minutes, and ridge needs one.
_LOGISTIC_UP_TO = 2e9


def fit_head(
    task: "Task", features: torch.Tensor, targets: np.ndarray, groups: np.ndarray | None
) -> tuple[torch.Tensor, torch.Tensor, dict[str, Any]]:
    inputs, mean, spread = _standardised(features)
    folds, outputs, truth = make_folds(targets, groups), len(task.classes), torch.tensor(targets)
    if task.label_kind != "numbers" and inputs.numel() * outputs <= _LOGISTIC_UP_TO:
        # The penalty means the same for any class weights and any number of labels.
        unit = len(targets) / task.loss_weight(targets) * (outputs if targets.ndim > 1 else 1)
        method = "logistic"
        weight, bias, penalty, rows, logits = fit_logistic(
            inputs, lambda found, rows: unit * task.loss_sum(found, truth[rows]), outputs, folds
        )
    else:
        method, ridge = "ridge", _ridge(task, inputs, targets, folds)
        penalty, rows, found = ridge.choose(any_scale=task.label_kind != "numbers")
        scale, shift = task.link(found, truth[rows])
        weight, bias = ridge.solve(penalty)
        weight, bias, logits = weight * scale[:, None], bias * scale + shift, found * scale + shift
    scores = task.scores(task.reduce(logits, truth[rows]).numpy(), targets[rows])
    held_out = {key: scores[key] for key in ("loss", *task.metrics, "samples")}
    weight = (weight / spread).contiguous()
    evidence = {"method": method, "regularisation": penalty, "held_out": held_out}
    return weight, bias - weight @ mean, evidence


def out_of_fold(
    task: "Task", features: torch.Tensor, targets: np.ndarray, groups: np.ndarray | None
) -> torch.Tensor:
    folds = make_folds(targets, groups)
    ridge = _ridge(task, _standardised(features)[0], targets, folds)
    penalty, rows, found = ridge.choose(any_scale=task.label_kind != "numbers")
    scale, shift = task.link(found, torch.tensor(targets[rows]))
    logits = torch.empty(len(targets), len(task.classes))
    for number, fold in enumerate(folds):
        logits[fold] = ridge.predict(penalty, number, fold) * scale + shift
    return logits


def _standardised(features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, float]:
    """One factor for all features: a nearly dead one, scaled up alone, would get a weight that
    wrecks the model as soon as a thaw wakes it."""
    features = features.detach().cpu().float()
    mean = features.mean(0)
    if len(features) < 2 or not mean.isfinite().all():
        raise TrainingError("Fitting the head needs finite features of at least two images.")
    centred = features - mean
    spread = float(centred.var()) ** 0.5
    if spread <= 1e-6 * float(mean.abs().max()):  # all rows are alike, but for rounding
        return centred.zero_(), mean, 1.0
    return centred.div_(spread), mean, spread


def _ridge(
    task: "Task", inputs: torch.Tensor, targets: np.ndarray, folds: list[np.ndarray]
) -> Ridge:
    weights = torch.tensor(task.row_weights(targets), dtype=torch.float32)
    return Ridge(
        inputs, lambda rows: task.as_outputs(targets[rows]), weights / weights.mean(), folds
    )
