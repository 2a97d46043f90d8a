"""How unlike its training images a model finds an image.

Three signs go into one score. The distance of the features catches another subject or camera, and
the head's uncertainty a similar class. Pretraining has made both nearly blind to colour and blur,
so those are read from the pixels. The score is then ranked among those of held-out images.
"""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from finetune_app.tasks.clusters import spherical_kmeans

UNFAMILIAR_ABOVE = 0.95

_PREFIX = "novelty_"  # of its arrays in a model folder
_MAX_CLUSTERS = 256
_MAX_AXES = 64
_ITERATIONS = 5  # of the search for the axes
# Colour and blur count only this many standard deviations out. Below that they would add noise.
_PIXEL_THRESHOLD = 2.5
_PIXEL_WEIGHT = 6.0
# Of a score, so that a held-out image never outranks itself in another batch or on another device.
_ROUNDING = 1e-3


class Observed(NamedTuple):
    """What novelty is computed from, with a row for each image."""

    logits: torch.Tensor
    features: torch.Tensor
    pixels: torch.Tensor  # from `pixel_statistics`


class Novelty(nn.Module):
    """Gives the share of held-out images that look more familiar. It exports to ONNX."""

    # Model folders store the buffers under these names.
    weights: torch.Tensor  # of the features
    centres: torch.Tensor  # of clusters of training images, as unit vectors
    axes: torch.Tensor  # of the subspace that holds most of them
    pixel_mean: torch.Tensor
    whitening: torch.Tensor  # of the pixel statistics
    sign_mean: torch.Tensor
    sign_spread: torch.Tensor
    held_out: torch.Tensor  # the scores of the held-out images, sorted

    def __init__(self, layer: str, logit_scale: float, **buffers: torch.Tensor) -> None:
        """The features are the inputs of `layer`. A `logit_scale` of 0 leaves the head out."""
        super().__init__()
        self.layer = layer
        self.logit_scale = logit_scale
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)

    @classmethod
    def fit(
        cls,
        features: torch.Tensor,
        pixels: torch.Tensor,
        held_out: Observed,
        layer: str,
        logit_scale: float,
    ) -> Self:
        """`features` and `pixels` are of training images, in a random order."""
        # Standardising them in full would drown the features that matter in nearly dead ones.
        std = features.std(0, correction=0)
        weights = (std + 0.1 * std.mean() + 1e-12).rsqrt()
        directions = functional.normalize(features * weights)
        clusters = min(_MAX_CLUSTERS, (len(directions) + 1) // 2)
        novelty = cls(
            layer,
            logit_scale,
            weights=weights,
            centres=spherical_kmeans(directions, clusters).half(),
            axes=_principal_axes(directions),
            pixel_mean=pixels.mean(0),
            whitening=_whitening(pixels),
        )
        novelty.rank_among(novelty.signs(held_out))
        return novelty

    def forward(self, observed: Observed) -> torch.Tensor:
        scores = self._score(self.signs(observed))
        return (scores[:, None] > self.held_out + _ROUNDING).float().mean(1)

    def signs(self, observed: Observed) -> torch.Tensor:
        """(N, 3): the features' distance, the head's uncertainty, and the pixels' distance."""
        direction = functional.normalize(observed.features * self.weights)
        from_nearest_centre = 1 - (direction @ self.centres.float().T).amax(1)
        share_in_subspace = (direction @ self.axes).square().sum(1)
        distance = from_nearest_centre + 1 - share_in_subspace

        uncertainty = torch.zeros_like(distance)
        if self.logit_scale:  # the log odds against the likeliest class
            ranked = (observed.logits * self.logit_scale).sort(descending=True).values
            uncertainty = (ranked[:, 1:] - ranked[:, :1]).logsumexp(1)

        mahalanobis = ((observed.pixels - self.pixel_mean) @ self.whitening).square().sum(1)
        return torch.stack([distance, uncertainty, (mahalanobis + 1).log()], 1)

    def rank_among(self, signs: torch.Tensor) -> None:
        """From now on, compare each image with the held-out images that have these signs."""
        self.sign_mean = nn.Buffer(signs.mean(0))
        self.sign_spread = nn.Buffer(signs.std(0, correction=0) + 1e-6)
        self.held_out = nn.Buffer(self._score(signs).sort().values)

    def _score(self, signs: torch.Tensor) -> torch.Tensor:
        distance, uncertainty, pixels = ((signs - self.sign_mean) / self.sign_spread).T
        return distance + uncertainty + _PIXEL_WEIGHT * (pixels - _PIXEL_THRESHOLD).relu()

    def to_arrays(self) -> dict[str, np.ndarray]:
        values = {"layer": self.layer, "logit_scale": self.logit_scale, **self.state_dict()}
        return {_PREFIX + name: np.asarray(value) for name, value in values.items()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self | None:
        """None for a model folder that has none."""
        values = {
            name.removeprefix(_PREFIX): array
            for name, array in arrays.items()
            if name.startswith(_PREFIX)
        }
        if not values:
            return None
        layer = str(values.pop("layer"))
        logit_scale = float(values.pop("logit_scale"))
        buffers = {name: torch.tensor(array) for name, array in values.items()}
        return cls(layer, logit_scale, **buffers)


def pixel_statistics(images: torch.Tensor) -> torch.Tensor:
    """Of inputs (N, C, H, W): each channel's level and finest detail, and the coarser detail."""
    images = images.contiguous()  # several times faster than with the channels last
    halved = functional.avg_pool2d(images.mean(1, keepdim=True), 2, ceil_mode=True)
    return torch.cat([images.mean((2, 3)), _detail(images), _detail(halved)], 1)


def _detail(x: torch.Tensor) -> torch.Tensor:
    """The log energy of each channel's Laplacian, which blur lowers."""
    neighbours = x[..., :-2, 1:-1] + x[..., 2:, 1:-1] + x[..., 1:-1, :-2] + x[..., 1:-1, 2:]
    laplacian = x[..., 1:-1, 1:-1] - neighbours / 4
    return ((laplacian * laplacian).mean((2, 3)) + 1e-5).log().nan_to_num()


def _principal_axes(directions: torch.Tensor) -> torch.Tensor:
    """By subspace iteration, as a whole decomposition would take seconds."""
    count = min(_MAX_AXES, (min(directions.shape) + 1) // 2)
    axes = directions[:count].T
    for _ in range(_ITERATIONS):
        axes = torch.linalg.qr(directions.T @ (directions @ axes)).Q
    return axes.contiguous()


def _whitening(rows: torch.Tensor) -> torch.Tensor:
    std = rows.double().std(0, correction=0) + 1e-3
    variances, axes = torch.linalg.eigh((rows / std).T.cov(correction=0))
    # The floor is for grey images, whose channels never differ.
    return (axes / (variances + 1e-4).sqrt() / std[:, None]).float()
