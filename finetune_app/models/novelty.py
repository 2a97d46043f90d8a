"""How unlike its training images a model finds an image.

Three signs go into one score. The distance of the features catches another subject or camera, and
the head's doubt a similar class. Pretraining has made both nearly blind to colour and blur, so
those are read from the pixels. The score is then ranked among those of held-out images.
"""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import nn
from torch.nn import functional

UNFAMILIAR_ABOVE = 0.95

_PREFIX = "novelty_"  # of its arrays in a model folder
_MOST_CENTRES, _MOST_AXES, _ROUNDS = 256, 64, 5
# Colour and blur count only this many deviations out. Below that they would just add noise.
_PIXELS_FROM, _PIXELS_WEIGHT = 2.5, 6.0


class Observed(NamedTuple):
    """A row for each image."""

    logits: torch.Tensor
    features: torch.Tensor
    pixels: torch.Tensor  # from `pixel_statistics`


def pixel_statistics(images: torch.Tensor) -> torch.Tensor:
    """Of inputs (N, C, H, W): each channel's level and finest detail, and the coarser detail."""

    def detail(x: torch.Tensor) -> torch.Tensor:
        around = x[..., :-2, 1:-1] + x[..., 2:, 1:-1] + x[..., 1:-1, :-2] + x[..., 1:-1, 2:]
        laplacian = x[..., 1:-1, 1:-1] - around / 4
        return ((laplacian * laplacian).mean((2, 3)) + 1e-5).log().nan_to_num()

    images = images.contiguous()  # several times faster than with the channels last
    halved = functional.avg_pool2d(images.mean(1, keepdim=True), 2, ceil_mode=True)
    return torch.cat([images.mean((2, 3)), detail(images), detail(halved)], 1)


class Novelty(nn.Module):
    """Gives the share of held-out images that look more familiar. It exports to ONNX."""

    weights: torch.Tensor  # of the features
    centres: torch.Tensor  # of clusters of training images, as unit vectors
    axes: torch.Tensor  # of the subspace that holds most of them
    pixel_mean: torch.Tensor
    whitening: torch.Tensor
    sign_mean: torch.Tensor
    sign_spread: torch.Tensor
    held_out: torch.Tensor  # their scores

    def __init__(self, layer: str, logit_scale: float, **tensors: torch.Tensor) -> None:
        """The features are the inputs of `layer`. A `logit_scale` of 0 leaves the head out."""
        super().__init__()
        self.layer, self.logit_scale = layer, logit_scale
        for name, tensor in tensors.items():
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
        spread = features.std(0, correction=0)
        weights = (spread + 0.1 * spread.mean() + 1e-12).rsqrt()
        directions = functional.normalize(features * weights)
        novelty = cls(
            layer,
            logit_scale,
            weights=weights,
            centres=_cluster(directions).half(),
            axes=_principal_axes(directions),
            pixel_mean=pixels.mean(0),
            whitening=_whitening(pixels),
        )
        novelty.rank_among(novelty.signs(held_out))
        return novelty

    def rank_among(self, signs: torch.Tensor) -> None:
        """From now on, compare each image with the held-out images that have these signs."""
        self.sign_mean = nn.Buffer(signs.mean(0))
        self.sign_spread = nn.Buffer(signs.std(0, correction=0) + 1e-6)
        self.held_out = nn.Buffer(self._score(signs).sort().values)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self | None:
        """None for a model folder that has none."""
        own = {k.removeprefix(_PREFIX): v for k, v in arrays.items() if k.startswith(_PREFIX)}
        if not own:
            return None
        layer, logit_scale = str(own.pop("layer")), float(own.pop("logit_scale"))
        return cls(layer, logit_scale, **{name: torch.tensor(own[name]) for name in own})

    def to_arrays(self) -> dict[str, np.ndarray]:
        own = {"layer": self.layer, "logit_scale": self.logit_scale, **self.state_dict()}
        return {_PREFIX + name: np.asarray(value) for name, value in own.items()}

    def forward(self, seen: Observed) -> torch.Tensor:
        return (self._score(self.signs(seen))[:, None] > self.held_out).float().mean(1)

    def _score(self, signs: torch.Tensor) -> torch.Tensor:
        distance, doubt, pixels = ((signs - self.sign_mean) / self.sign_spread).T
        return distance + doubt + _PIXELS_WEIGHT * (pixels - _PIXELS_FROM).relu()

    def signs(self, seen: Observed) -> torch.Tensor:
        direction = functional.normalize(seen.features * self.weights)
        distance = 1 - (direction @ self.centres.float().T).amax(1)
        distance = distance + 1 - (direction @ self.axes).square().sum(1)
        doubt = torch.zeros_like(distance)
        if self.logit_scale:  # the log odds against the likeliest class
            ranked = (seen.logits * self.logit_scale).sort(descending=True).values
            doubt = (ranked[:, 1:] - ranked[:, :1]).logsumexp(1)
        mahalanobis = ((seen.pixels - self.pixel_mean) @ self.whitening).square().sum(1)
        return torch.stack([distance, doubt, (mahalanobis + 1).log()], 1)


def _cluster(directions: torch.Tensor) -> torch.Tensor:
    """Spherical k-means."""
    centres = directions[: min(_MOST_CENTRES, (len(directions) + 1) // 2)]
    for _ in range(_ROUNDS):
        nearest = (directions @ centres.T).argmax(1)
        sums = torch.zeros_like(centres).index_add_(0, nearest, directions)
        centres = functional.normalize(sums[nearest.unique()])
    return centres


def _principal_axes(directions: torch.Tensor) -> torch.Tensor:
    """By subspace iteration, as a whole decomposition would take seconds."""
    axes = directions[: min(_MOST_AXES, (min(directions.shape) + 1) // 2)].T
    for _ in range(_ROUNDS):
        axes = torch.linalg.qr(directions.T @ (directions @ axes)).Q
    return axes.contiguous()


def _whitening(rows: torch.Tensor) -> torch.Tensor:
    spread = rows.double().std(0, correction=0) + 1e-3
    variances, axes = torch.linalg.eigh((rows / spread).T.cov(correction=0))
    # The floor is for grey images, whose channels never differ.
    return (axes / (variances + 1e-4).sqrt() / spread[:, None]).float()
