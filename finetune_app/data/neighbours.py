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
_LEAF_ROWS, _TREES = 3072, 3
_ROWS_AT_ONCE = 256
_IN_A_CLUSTER = 0.5  # the distance of a link that only a gap shows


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
    cluster_sizes, farthest = np.zeros(count, np.int64), np.zeros(count, np.int64)
    random = np.random.default_rng(0)
    for _ in range(_TREES if count > _LEAF_ROWS else 1):
        for leaf in _leaves(units, np.arange(count), random):
            for found in _nearest_in(units, leaf, width, cluster_ratio):
                # At the edge of a leaf a row misses neighbours, so it keeps those of its best leaf.
                is_better = np.log(found.distances).sum(1) < np.log(distances[found.rows]).sum(1)
                rows = found.rows[is_better]
                neighbours[rows] = found.neighbours[is_better]
                distances[rows] = found.distances[is_better]
                cluster_sizes[rows] = found.cluster_sizes[is_better]
                farthest[rows] = found.farthest[is_better]

    usual = distances[:, -1]
    relative = distances / (ratio * np.minimum(usual[:, None], usual[neighbours]))
    in_cluster = np.arange(width) < cluster_sizes[:, None]
    relative[in_cluster] = relative[in_cluster].clip(max=_IN_A_CLUSTER)
    neighbours = np.column_stack([neighbours, farthest])
    relative = np.column_stack([relative, np.where(cluster_sizes > width, _IN_A_CLUSTER, np.inf)])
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


class _Nearest(NamedTuple):
    rows: np.ndarray
    neighbours: np.ndarray  # the nearest first
    distances: np.ndarray
    cluster_sizes: np.ndarray  # how many neighbours are in a row's cluster
    farthest: np.ndarray  # of those. The link to it holds a large cluster together


def _nearest_in(
    units: torch.Tensor, leaf: np.ndarray, width: int, cluster_ratio: float
) -> Iterator[_Nearest]:
    """Some rows at a time."""
    members = units[leaf]
    for start in range(0, len(leaf), _ROWS_AT_ONCE):
        similarities = members[start : start + _ROWS_AT_ONCE] @ members.T
        distances = similarities.neg_().add_(1).clamp_(min=1e-6)
        distances.diagonal(start).fill_(torch.inf)
        nearest = distances.topk(width, largest=False).indices.numpy()
        # NumPy sorts values many times faster than their places can be had.
        in_order = np.sort(distances.numpy())[:, : min(len(leaf) - 1, _LARGEST_CLUSTER * 3 // 2)]
        sizes = _before_a_gap(in_order, cluster_ratio)
        radii = in_order[np.arange(len(sizes)), sizes - 1]
        farthest = (distances.numpy() == radii[:, None]).argmax(1)
        rows = leaf[start : start + _ROWS_AT_ONCE]
        yield _Nearest(rows, leaf[nearest], in_order[:, :width], sizes, leaf[farthest])


def _before_a_gap(distances: np.ndarray, ratio: float) -> np.ndarray:
    """For each row, the most neighbours that are far nearer than half as many more, or 0."""
    counts = np.arange(1, distances.shape[1] + 1)
    beyond = np.maximum(counts * 3 // 2, _REFERENCE - 1).clip(max=len(counts) - 1)
    is_gap = distances < ratio * distances.take(beyond, 1)
    return np.asarray(is_gap.any(1) * (len(counts) - is_gap[:, ::-1].argmax(1)))
