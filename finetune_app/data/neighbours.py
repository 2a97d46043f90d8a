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
    """By cosine distance: those under `ratio` times that of either row to its tenth neighbour.

    In a larger cluster the tenth neighbour is a member too. Such a cluster shows as a gap: its
    members are under `cluster_ratio` times as far away as the rows that come after them.
    """
    count = len(vectors)
    if count < 3:
        return Links()
    units = functional.normalize(vectors.float())
    width = min(_REFERENCE, count - 1)
    neighbours, distances = np.zeros((count, width), np.int64), np.full((count, width), np.inf)
    # How many neighbours are in a row's cluster, and the last of them, which holds it together.
    cluster_sizes, farthest = np.zeros(count, np.int64), np.zeros(count, np.int64)
    random = np.random.default_rng(0)
    for _ in range(_TREES if count > _LEAF_ROWS else 1):
        for leaf in _leaves(units, np.arange(count), random):
            for rows, nearest, cosine in _nearest_in(units, leaf):
                # At the edge of a leaf a row misses neighbours, so it keeps those of its best leaf.
                is_better = np.log(cosine[:, :width]).sum(1) < np.log(distances[rows]).sum(1)
                rows, nearest, cosine = rows[is_better], nearest[is_better], cosine[is_better]
                neighbours[rows], distances[rows] = nearest[:, :width], cosine[:, :width]
                cluster_sizes[rows] = _before_a_gap(cosine, cluster_ratio)
                farthest[rows] = nearest[np.arange(len(rows)), cluster_sizes[rows] - 1]

    usual = distances[:, -1]
    relative = distances / (ratio * np.minimum(usual[:, None], usual[neighbours]))
    in_cluster = np.arange(width) < cluster_sizes[:, None]
    relative[in_cluster] = relative[in_cluster].clip(max=_WEAKEST)
    neighbours = np.column_stack([neighbours, farthest])
    relative = np.column_stack([relative, np.where(cluster_sizes > width, _WEAKEST, np.inf)])
    rows, ranks = np.nonzero(relative < 1)
    pairs = np.stack([rows, neighbours[rows, ranks]], 1)
    return Links(pairs, relative[rows, ranks].astype(np.float32))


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


def _before_a_gap(distances: np.ndarray, ratio: float) -> np.ndarray:
    """For each row, the most neighbours that are far nearer than half as many more, or 0."""
    counts = np.arange(1, distances.shape[1] + 1)
    beyond = np.maximum(counts * 3 // 2, _REFERENCE - 1).clip(max=len(counts) - 1)
    return np.asarray(np.where(distances < ratio * distances[:, beyond], counts, 0).max(1))
