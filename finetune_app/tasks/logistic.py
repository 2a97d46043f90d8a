"""Minimise a convex loss of a linear head by L-BFGS, with its penalty chosen on folds."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from finetune_app.tasks.ridge import folds_to_score

# On the summed loss, for features whose mean variance is 1: scikit-learn's 1 / C.
_PENALTIES = (4096.0, 1024.0, 256.0, 64.0, 16.0, 4.0, 1.0, 0.25)
_BIAS_PENALTY = 0.01  # keeps a class that no row has from sinking without end
_CURVATURE = 0.05  # typical of cross-entropy near its minimum
_TRIAL_STEPS, _FINAL_STEPS = 12, 40

# The summed loss of logits for these rows.
Loss = Callable[[torch.Tensor, np.ndarray], torch.Tensor]


def fit_logistic(
    features: torch.Tensor, loss: Loss, outputs: int, folds: list[np.ndarray]
) -> tuple[torch.Tensor, torch.Tensor, float, np.ndarray, torch.Tensor]:
    """The weight, the bias, the penalty, the rows that were held out, and their logits.

    The features must be centred.
    """
    # Along the features' principal axes one factor each evens out the curvature, and L-BFGS
    # needs a dozen steps in place of hundreds.
    spread, axes = _principal_axes(features)
    inputs = torch.nn.functional.pad(features @ axes, (0, 1), value=1.0)
    spread = torch.nn.functional.pad(spread, (0, 1), value=len(inputs))

    every, held = np.arange(len(inputs)), folds_to_score(folds)
    seen, rows = [np.setdiff1d(every, fold) for fold in held], np.concatenate(held)
    heads = torch.zeros(len(held), outputs, inputs.shape[1])
    trials = []
    for penalty in _PENALTIES:  # each starts from the one before
        heads = _minimise(heads, inputs, spread, loss, seen, penalty, _TRIAL_STEPS)
        logits = torch.cat([inputs[fold] @ head.T for fold, head in zip(held, heads, strict=True)])
        trials.append((float(loss(logits, rows)), penalty, heads.mean(0, keepdim=True), logits))
        # Under the first, strong penalties the loss hardly moves, and may rise by chance.
        if trials[-1][0] > 1.01 * min(trial[0] for trial in trials):
            break
    _, penalty, start, logits = min(trials, key=lambda trial: trial[0])
    [head] = _minimise(start, inputs, spread, loss, [every], penalty, _FINAL_STEPS)
    return head[:, :-1] @ axes.T, head[:, -1], penalty, rows, logits


def _principal_axes(features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The sum of squares along each axis, and the axes as columns."""
    # With few images or dead features most eigenvalues are 0, and LAPACK may not converge on
    # them. Adding the identity moves those to 1 and keeps the axes.
    square = (features.T @ features).double() + torch.eye(features.shape[1])
    spread, axes = torch.linalg.eigh(square)
    return (spread - 1).clamp(min=0).float(), axes.float()


@torch.enable_grad()
def _minimise(
    heads: torch.Tensor,
    inputs: torch.Tensor,
    spread: torch.Tensor,
    loss: Loss,
    seen: Sequence[np.ndarray],
    penalty: float,
    steps: int,
) -> torch.Tensor:
    """Improves several heads, each on its own rows, with one product for all of them."""
    penalties = torch.full_like(spread, penalty)
    penalties[-1] = _BIAS_PENALTY
    factors = ((_CURVATURE * spread + penalties) / len(inputs)).rsqrt()
    scaled = (heads / factors).requires_grad_()
    optimizer = torch.optim.LBFGS(
        [scaled], max_iter=steps, tolerance_change=1e-6, line_search_fn="strong_wolfe"
    )

    def objective() -> torch.Tensor:
        optimizer.zero_grad()
        weights = scaled * factors
        logits = (inputs @ weights.flatten(0, 1).T).chunk(len(seen), dim=1)
        fit = sum(loss(own[rows], rows) for own, rows in zip(logits, seen, strict=True))
        total = (fit + (weights.square() * penalties).sum() / 2) / len(inputs)
        total.backward()
        return total.detach()

    optimizer.step(objective)
    return scaled.detach() * factors
