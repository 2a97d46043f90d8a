"""Pairs of rows that are far closer to each other than to their other neighbours.

How close two images are by chance depends on the data: parts from one factory line all look much
the same. So no distance is judged by itself, but only against those to further neighbours.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

_REFERENCE = 10  # the neighbour whose distance is the usual one
_LARGEST_CLUSTER = 1000
# Past this many rows, neighbours are sought within the leaves of a few random trees.
_LEAF_ROWS, _TREES = 4096, 3
_ROWS_AT_ONCE = 512
_WEAKEST = 0.99


class Links(NamedTuple):
    """Pairs of rows (M, 2). Each one's distance is from 0, for equal rows, to 1 at the limit."""

    pairs: np.ndarray = np.zeros((0, 2), np.int64)
    distances: np.ndarray = np.zeros(0, np.float32)

    def where(self, kept: np.ndarray) -> "Links":
        return Links(self.pairs[kept], self.distances[kept])

    def extended(self, other: "Links") -> "Links":
        return Links(*map(np.concatenate, zip(self, other, strict=True)))


def close_pairs(vectors: torch.Tensor, ratio: float, cluster_ratio: float) -> Links:
    """By cosine distance: those under `ratio` times that to a row's tenth neighbour.

    In a larger cluster the tenth neighbour is a member too. Such a cluster shows as a gap: its
    members are under `cluster_ratio` times as far away as the rows that come after them.
    """
    count = len(vectors)
    if count < 3:
        return Links()
    units = functional.normalize(vectors.float())
    neighbours = np.zeros((count, _REFERENCE), np.int64)
    distances = np.full((count, _REFERENCE), np.inf, np.float32)
    # A row near the edge of a leaf misses neighbours, so it takes the leaf that has its nearest.
    looseness = np.full(count, np.inf)
    random = np.random.default_rng(0)
    for _ in range(_TREES if count > _LEAF_ROWS else 1):
        for leaf in _leaves(units, np.arange(count), random):
            for rows, nearest, cosine in _nearest_in(units, leaf):
                in_leaf = np.log(cosine[:, :_REFERENCE]).mean(1)
                is_better = in_leaf < looseness[rows]
                rows = rows[is_better]
                ranks, relative = _linked_ranks(cosine[is_better], ratio, cluster_ratio)
                neighbours[rows] = np.take_along_axis(nearest[is_better], ranks, 1)
                distances[rows] = relative
                looseness[rows] = in_leaf[is_better]
    rows, columns = np.nonzero(distances < 1)
    return Links(np.stack([rows, neighbours[rows, columns]], 1), distances[rows, columns])


def _leaves(
    units: torch.Tensor, rows: np.ndarray, random: np.random.Generator
) -> Iterator[np.ndarray]:
    """Halve the rows across the line between two of them, until few enough are left."""
    if len(rows) <= _LEAF_ROWS:
        yield rows
        return
    first, second = units[random.choice(rows, 2, replace=False)]
    order = (units[rows] @ (first - second)).argsort(stable=True).numpy()
    for half in np.array_split(rows[order], 2):
        yield from _leaves(units, half, random)


def _nearest_in(units: torch.Tensor, leaf: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    """Some rows at a time, with their neighbours and the distances to those, nearest first."""
    members = units[leaf]
    count = min(len(leaf) - 1, _LARGEST_CLUSTER * 3 // 2)
    for start in range(0, len(leaf), _ROWS_AT_ONCE):
        distances = 1 - members[start : start + _ROWS_AT_ONCE] @ members.T
        distances.diagonal(start).fill_(torch.inf)
        nearest = distances.topk(count, largest=False)
        rows = leaf[start : start + _ROWS_AT_ONCE]
        yield rows, leaf[nearest.indices.numpy()], nearest.values.clamp(min=1e-6).numpy()


def _linked_ranks(
    cosine: np.ndarray, ratio: float, cluster_ratio: float
) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the ranks of ten neighbours, and their distances as a share of the limit.

    They are the nine nearest and the farthest of its cluster, which holds a cluster together.
    """
    last = cosine.shape[1] - 1
    near = np.arange(_REFERENCE - 1).clip(max=last)
    relative = cosine[:, near] / (ratio * cosine[:, [min(_REFERENCE - 1, last)]])

    ranks = np.arange(last + 1)
    half_as_many_again = np.minimum((ranks + 1) * 3 // 2, last)
    is_gap = cosine < cluster_ratio * cosine[:, half_as_many_again]
    farthest = np.where(is_gap, ranks, -1).max(1, keepdims=True)
    chosen = np.hstack([np.tile(near, (len(cosine), 1)), farthest.clip(min=0)])
    relative = np.hstack([relative, np.full(farthest.shape, np.inf)])
    return chosen, np.where(chosen <= farthest, np.minimum(relative, _WEAKEST), relative)
