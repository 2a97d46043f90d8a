"""Find the pairs of vectors that are far closer to each other than to their other neighbours.

How close two images are by chance depends on the data: parts from one factory line all look much
the same. So no distance is judged by itself, but only against those to further neighbours.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

# The distance to this neighbour counts as the distance by chance.
_REFERENCE_NEIGHBOUR = 10
_MAX_CLUSTER_SIZE = 1000
# What a link gets as its distance, at most, if it lies within a cluster.
_CLUSTER_DISTANCE = 0.5
# Past this many rows, neighbours are sought within the leaves of a few random trees.
_MAX_LEAF_ROWS = 3072
_TREES = 3
_ROWS_AT_ONCE = 256


class Links(NamedTuple):
    """Pairs of rows (M, 2). Each one's distance is from 0, for equal rows, to 1 at the limit."""

    pairs: np.ndarray = np.zeros((0, 2), np.int64)
    distances: np.ndarray = np.zeros(0, np.float32)

    def where(self, is_kept: np.ndarray) -> "Links":
        return Links(self.pairs[is_kept], self.distances[is_kept])

    def extended(self, other: "Links") -> "Links":
        return Links(
            np.concatenate([self.pairs, other.pairs]),
            np.concatenate([self.distances, other.distances]),
        )


class _Nearest(NamedTuple):
    """Each array has an item for each row."""

    neighbours: np.ndarray  # the nearest first, up to the reference neighbour
    distances: np.ndarray
    cluster_sizes: np.ndarray  # how many neighbours are in the row's cluster
    farthest: np.ndarray  # the cluster's farthest member


def close_pairs(vectors: torch.Tensor, ratio: float, cluster_ratio: float) -> Links:
    """Pairs whose cosine distance is under `ratio` times either row's to its tenth neighbour.

    In a larger cluster the tenth neighbour is a member too. Such a cluster shows as a gap: its
    members are under `cluster_ratio` times as far away as the rows that come after them.
    """
    if len(vectors) < 3:
        return Links()
    nearest = _find_nearest(functional.normalize(vectors.float()), cluster_ratio)
    neighbour_count = nearest.neighbours.shape[1]

    reference = nearest.distances[:, -1]
    limits = ratio * np.minimum(reference[:, None], reference[nearest.neighbours])
    relative = nearest.distances / limits
    in_cluster = np.arange(neighbour_count) < nearest.cluster_sizes[:, None]
    relative[in_cluster] = relative[in_cluster].clip(max=_CLUSTER_DISTANCE)

    # One more link, to the farthest member, holds a large cluster together.
    to_farthest = np.where(nearest.cluster_sizes > neighbour_count, _CLUSTER_DISTANCE, np.inf)
    neighbours = np.column_stack([nearest.neighbours, nearest.farthest])
    relative = np.column_stack([relative, to_farthest])

    rows, ranks = np.nonzero(relative < 1)
    pairs = np.stack([rows, neighbours[rows, ranks]], 1)
    return Links(pairs, relative[rows, ranks].astype(np.float32))


def _find_nearest(units: torch.Tensor, cluster_ratio: float) -> _Nearest:
    count = len(units)
    neighbour_count = min(_REFERENCE_NEIGHBOUR, count - 1)
    best = _Nearest(
        neighbours=np.zeros((count, neighbour_count), np.int64),
        distances=np.full((count, neighbour_count), np.inf),
        cluster_sizes=np.zeros(count, np.int64),
        farthest=np.zeros(count, np.int64),
    )
    random = np.random.default_rng(0)
    tree_count = _TREES if count > _MAX_LEAF_ROWS else 1
    for _ in range(tree_count):
        for leaf in _leaves(units, np.arange(count), random):
            for rows, nearest in _nearest_in_leaf(units, leaf, neighbour_count, cluster_ratio):
                # At the edge of a leaf a row misses neighbours, so it keeps those of its best leaf.
                is_better = np.log(nearest.distances).sum(1) < np.log(best.distances[rows]).sum(1)
                for kept, candidate in zip(best, nearest, strict=True):
                    kept[rows[is_better]] = candidate[is_better]
    return best


def _leaves(
    units: torch.Tensor, rows: np.ndarray, random: np.random.Generator
) -> Iterator[np.ndarray]:
    """Halve the rows across the line between two of them, until few enough are left."""
    if len(rows) <= _MAX_LEAF_ROWS:
        yield rows
        return
    first, second = units[random.choice(rows, 2, replace=False)]
    order = (units[rows] @ (first - second)).argsort(stable=True).numpy()
    for half in np.array_split(rows[order], 2):
        yield from _leaves(units, half, random)


def _nearest_in_leaf(
    units: torch.Tensor, leaf: np.ndarray, neighbour_count: int, cluster_ratio: float
) -> Iterator[tuple[np.ndarray, _Nearest]]:
    """Yields a chunk of the leaf's rows at a time, with their neighbours."""
    members = units[leaf]
    # A gap is judged by half as many neighbours again as the cluster has.
    searched_count = min(len(leaf) - 1, _MAX_CLUSTER_SIZE * 3 // 2)
    for start in range(0, len(leaf), _ROWS_AT_ONCE):
        chunk = slice(start, start + _ROWS_AT_ONCE)
        similarities = members[chunk] @ members.T
        distances = similarities.neg_().add_(1).clamp_(min=1e-6)
        distances.diagonal(start).fill_(torch.inf)  # a row is not its own neighbour
        neighbours = distances.topk(neighbour_count, largest=False).indices.numpy()
        # np.sort is many times faster than argsort, so the farthest member is found by its value.
        ascending = np.sort(distances.numpy())[:, :searched_count]
        cluster_sizes = _count_before_gap(ascending, cluster_ratio)
        radii = ascending[np.arange(len(ascending)), cluster_sizes - 1]
        farthest = (distances.numpy() == radii[:, None]).argmax(1)
        nearest = _Nearest(
            leaf[neighbours], ascending[:, :neighbour_count], cluster_sizes, leaf[farthest]
        )
        yield leaf[chunk], nearest


def _count_before_gap(ascending: np.ndarray, ratio: float) -> np.ndarray:
    """For each row, the largest n whose n-th neighbour is far nearer than the 1.5 n-th, or 0."""
    width = ascending.shape[1]
    counts = np.arange(1, width + 1)
    beyond = np.maximum(counts * 3 // 2, _REFERENCE_NEIGHBOUR - 1).clip(max=width - 1)
    is_gap = ascending < ratio * ascending.take(beyond, 1)
    last_gap = width - is_gap[:, ::-1].argmax(1)
    return np.where(is_gap.any(1), last_gap, 0)
