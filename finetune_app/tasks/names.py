"""Fit a head to a few labels, starting from the head that the classes' names give.

The head is w times the names' head, plus a ridge regression on what that leaves unexplained. Ridge
is linear in its targets, so one fit to the labels and the names' logits serves every w.
"""

import numpy as np
import torch
from torch.nn import functional

from finetune_app.tasks.output import Output
from finetune_app.tasks.ridge import RidgeSolution, standardised
from finetune_app.tasks.ridge_solver import PENALTIES, Ridge

# With one label a class, leaving it out leaves nothing of its class, which says nothing of this.
_PENALTY_FOR_ONE_LABEL = 1.0


def fit_with_names(
    output: Output,
    features: torch.Tensor,
    targets: np.ndarray,
    groups: np.ndarray | None,
    names: torch.Tensor,
) -> tuple[RidgeSolution, float]:
    """Also how far the names are trusted, from 0 to 1.

    `names` has the weights of the first classes. Any class may be without a label.
    """
    inputs, mean, divisors = standardised(features)
    class_count = len(output.classes)
    counts = np.bincount(targets, minlength=class_count)
    has_labels = torch.from_numpy(counts > 0)
    names = functional.pad(names, (0, 0, 0, class_count - len(names)))
    trust = _agreement((features @ names.T).argmax(1).numpy(), targets, class_count)
    names = names - names[has_labels].mean(0)  # which changes no answer
    prior = (features - mean) @ names.T

    labels = output.as_outputs(targets)
    both = torch.cat([labels, prior], 1)
    row_weights = torch.tensor(output.row_weights(targets), dtype=torch.float32).clamp(min=1e-6)
    ridge = Ridge(inputs, both.__getitem__, row_weights, groups)
    trials = []
    for penalty in PENALTIES if counts.max() > 1 else [_PENALTY_FOR_ONE_LABEL]:
        choice = ridge.choose(any_scale=False, penalties=[penalty])
        rows = choice.rows
        root_weights = row_weights[rows, None].sqrt()
        of_labels, of_prior = (both[rows] - choice.outputs).chunk(2, 1)  # left-out residuals
        weight = trust * _slope(of_prior * root_weights * has_labels, of_labels * root_weights)
        residuals = of_labels - weight * of_prior
        error = float((residuals * root_weights * has_labels).square().sum())
        trials.append((error, penalty, weight, labels[rows] - residuals))
    _, penalty, weight, held_out = min(trials, key=lambda trial: trial[0])

    slopes, intercepts = (part.chunk(2) for part in ridge.solve(penalty))
    head = (slopes[0] - weight * slopes[1]) / divisors + weight * names
    bias = intercepts[0] - weight * intercepts[1] - head @ mean

    # A class without labels lies as far from the others' mean as its name alone says.
    alone = trust * _slope(prior * has_labels, labels - labels.mean(0))
    head[~has_labels] = head[has_labels].mean(0) + alone * names[~has_labels]
    bias[~has_labels] = bias[has_labels].mean()

    truth = torch.tensor(targets[rows])
    scale, _ = output.link(held_out, truth)
    scores = output.scores(output.reduce(held_out * scale, truth).numpy(), truth.numpy())
    held_out_scores = {key: scores[key] for key in ("loss", *output.metrics, "samples")}
    return RidgeSolution(head * scale[:, None], bias * scale, penalty, held_out_scores), trust


def _agreement(answers: np.ndarray, targets: np.ndarray, class_count: int) -> float:
    """Cohen's kappa, with each class counting the same. No label has gone into the answers.

    On a few images, useless names often correlate with the labels by luck. But they seldom give
    the right answers, as they tend to give one answer for all.
    """
    weights = 1 / np.bincount(targets)[targets]
    weights /= weights.sum()
    shares = [np.bincount(column, weights, class_count) for column in (answers, targets)]
    by_chance = shares[0] @ shares[1]
    return max(0.0, float((weights @ (answers == targets) - by_chance) / max(1 - by_chance, 1e-9)))


def _slope(x: torch.Tensor, y: torch.Tensor) -> float:
    """Of least squares through the origin, and never below 0."""
    return float(((x * y).sum() / x.square().sum().clamp(min=1e-30)).relu())
