"""Order images by how much of a pool each stands for that no earlier one does.

This is greedy facility location on the embeddings, with each image weighted by the model's doubt
about it. Without any doubt it picks much as k-means does, but the most useful first.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch.nn import functional

_FEWEST_COMPARED, _DIMENSIONS, _AT_ONCE = 8000, 128, 64
_SURE = 0.05  # the weight of an image that the model does not doubt at all
_ALIKE = 0.2  # the likeness at a cosine of 0.2, which unrelated images seldom reach


def most_useful(
    pool: np.ndarray, doubt: np.ndarray, labelled: np.ndarray, count: int
) -> Iterator[tuple[int, float]]:
    """Rows of `pool`, each with the number of images that it stands for. They go on past `count`.

    `pool` and `labelled` have an embedding in each row.
    """
    if not len(pool):
        return
    rows, weights = _sample(doubt + _SURE, max(_FEWEST_COMPARED, 3 * count))
    images = weights / torch.tensor(doubt[rows] + _SURE).float()  # that each row was drawn for
    points = _directions(torch.from_numpy(np.concatenate([pool[rows], labelled])).float())
    points, known = points[: len(rows)], points[len(rows) :]

    def likeness(some: torch.Tensor) -> torch.Tensor:
        return (some @ points.T).sub_(1).mul_(2).exp_()

    covered = torch.zeros(len(rows))
    for some in known.split(_AT_ONCE) if len(known) else ():
        covered = covered.maximum(likeness(some).amax(0))
    # A gain can only shrink, so an old one is a bound, and few need to be measured again.
    gains = torch.full([len(rows)], torch.inf)
    for _ in rows:
        is_stale = gains >= 0
        while is_stale[best := int(gains.argmax())]:
            some = gains.where(is_stale, -1).topk(min(_AT_ONCE, int(is_stale.sum()))).indices
            gains[some] = likeness(points[some]).sub_(covered).relu_() @ weights
            is_stale[some] = False
        own = likeness(points[best])
        yield int(rows[best]), float(images[own > covered.clamp(min=_ALIKE)].sum())
        covered, gains[best] = covered.maximum(own), -1


def _sample(weights: np.ndarray, count: int) -> tuple[np.ndarray, torch.Tensor]:
    """Priority sampling: some rows, and weights with which they stand for all."""
    priorities = weights / np.random.default_rng(0).uniform(1e-12, 1, len(weights))
    order = np.argsort(-priorities)
    rows, least = np.sort(order[:count]), priorities[order[count:]].max(initial=0)
    return rows, torch.tensor(np.maximum(weights[rows], least)).float()


def _directions(embeddings: torch.Tensor) -> torch.Tensor:
    """Unit vectors in the main axes, half whitened so that one loud axis cannot decide alone."""
    units = functional.normalize(embeddings)
    units -= units.mean(0)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        left, spreads, _ = torch.svd_lowrank(units, min(_DIMENSIONS, *units.shape))
    return functional.normalize(left * spreads.sqrt())
