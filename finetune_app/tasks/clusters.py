"""Clusters of similar images, to leave out together when a head or a backbone is chosen.

A set often has several shots of each specimen. Leaving out one image at a time then rewards what
recognises the specimen, which is of no use on new images.
"""

import numpy as np
import torch
from torch.nn import functional

_IMAGES_PER_CLUSTER = 10
_MIN_CLUSTERS = 24  # so that leaving one out takes little from a small set
_MAX_IMAGES = 5000  # the time grows with their square, and among more a penalty hardly matters
_ITERATIONS = 5


def clusters_of(inputs: torch.Tensor, targets: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """A number for each row of standardised features. A cluster is made of whole groups."""
    if groups is None or len(np.unique(groups)) < 2:
        groups = np.arange(len(inputs))
    _, group_of_row = np.unique(groups, return_inverse=True)
    count = max(_MIN_CLUSTERS, len(inputs) // _IMAGES_PER_CLUSTER)
    if len(inputs) > _MAX_IMAGES or group_of_row.max() < count:
        return groups

    # By what sets an image apart from its class. Clusters within each class would take one kind of
    # scene from one class and leave it in the others, which misleads a head on every such image.
    if targets.ndim == 1:
        _, class_of_row = np.unique(targets, return_inverse=True)
        inputs = inputs - _means(inputs, class_of_row)[class_of_row]
    directions = functional.normalize(_means(inputs, group_of_row))
    shuffled = directions[np.random.default_rng(0).permutation(len(directions))]
    centres = spherical_kmeans(shuffled, count)
    if len(centres) < 2:  # all rows are alike
        return groups
    cluster_of_group: np.ndarray = (directions @ centres.T).argmax(1).numpy()
    return cluster_of_group[group_of_row]


def _means(inputs: torch.Tensor, numbers: np.ndarray) -> torch.Tensor:
    """The mean of the rows that have each number."""
    counts = torch.from_numpy(np.bincount(numbers))
    sums = inputs.new_zeros(len(counts), inputs.shape[1])
    return sums.index_add_(0, torch.from_numpy(numbers), inputs) / counts[:, None]


def spherical_kmeans(directions: torch.Tensor, count: int) -> torch.Tensor:
    """Up to `count` centres of rows of length 1, starting from the first rows."""
    centres = directions[:count]
    for _ in range(_ITERATIONS):
        nearest = (directions @ centres.T).argmax(1)
        sums = torch.zeros_like(centres).index_add_(0, nearest, directions)
        centres = functional.normalize(sums[nearest.unique()])  # without empty clusters
    return centres
