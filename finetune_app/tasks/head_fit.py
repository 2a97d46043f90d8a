"""Fit a linear head directly on features, for any task."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from finetune_app.runtime.errors import TrainingError
from finetune_app.tasks.ridge import Ridge

if TYPE_CHECKING:
    from finetune_app.tasks.task import Task


def fit_head(
    task: "Task", features: torch.Tensor, targets: np.ndarray, groups: np.ndarray | None
) -> tuple[torch.Tensor, torch.Tensor, dict[str, Any]]:
    inputs, mean, spread = standardised(features)
    ridge = _ridge(task, inputs, targets, groups)
    penalty, rows, found, _ = ridge.choose(task.is_scale_free)
    truth = torch.tensor(targets[rows])
    scale, shift = task.link(found, truth)
    weight, bias = ridge.solve(penalty)
    weight = (weight * scale[:, None] / spread).contiguous()
    scores = task.scores(task.reduce(found * scale + shift, truth).numpy(), targets[rows])
    held_out = {key: scores[key] for key in ("loss", *task.metrics, "samples")}
    evidence = {"method": "ridge", "regularisation": penalty, "held_out": held_out}
    return weight, bias * scale + shift - weight @ mean, evidence


def out_of_fold(
    task: "Task", features: torch.Tensor, targets: np.ndarray, groups: np.ndarray | None
) -> torch.Tensor:
    ridge = _ridge(task, standardised(features)[0], targets, groups)
    penalty, rows, found, _ = ridge.choose(task.is_scale_free)
    scale, shift = task.link(found, torch.tensor(targets[rows]))
    logits = torch.empty(len(targets), len(task.classes))
    for part in ridge.parts():
        logits[part] = ridge.held_out(penalty, part) * scale + shift
    return logits


def held_out_errors(
    task: "Task", blocks: Sequence[torch.Tensor], targets: np.ndarray, groups: np.ndarray | None
) -> np.ndarray:
    """Each row's squared error under a head on these blocks of features, which count equally.

    Their mean is 1 for guessing, and 0 for a head that is always right.
    """
    inputs = torch.cat([standardised(block)[0] for block in blocks], 1) / len(blocks) ** 0.5
    return _ridge(task, inputs, targets, groups).choose(task.is_scale_free)[3].numpy()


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


def _ridge(
    task: "Task", inputs: torch.Tensor, targets: np.ndarray, groups: np.ndarray | None
) -> Ridge:
    weights = torch.tensor(task.row_weights(targets), dtype=torch.float32).clamp(min=1e-6)
    return Ridge(inputs, lambda rows: task.as_outputs(targets[rows]), weights, groups)
