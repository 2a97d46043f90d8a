"""Augment whole batches on the device. A view of an image follows from the seed alone."""

import math

import numpy as np
import torch
from torch.nn import functional

from finetune_app.config import AugmentConfig
from finetune_app.data.preprocessing import Preprocessing
from finetune_app.data.sampler import VIEWS

_DRAWS = 8


class Augmenter:
    """A random crop, flip and rotation in one resampling, then brightness and contrast."""

    def __init__(self, config: AugmentConfig, preprocessing: Preprocessing, seed: int) -> None:
        self._config, self._preprocessing, self._seed = config, preprocessing, seed

    def view(self, decoded: torch.Tensor, positions: np.ndarray, view: int) -> torch.Tensor:
        """`positions` are the images' places in the training split."""
        config, size = self._config, self._preprocessing.image_size
        streams = (np.random.default_rng([self._seed, VIEWS, view, at]) for at in positions)
        draws = np.stack([stream.uniform(-1, 1, _DRAWS) for stream in streams])
        area, aspect, x, y, flip, turn, brightness, contrast = draws.T

        side = np.sqrt(config.min_area + (1 - config.min_area) * (area + 1) / 2)
        stretch = config.max_aspect ** (aspect / 2)
        width, height = np.minimum(side * stretch, 1), np.minimum(side / stretch, 1)
        across = np.where(config.flip & (flip < 0), -width, width)
        angle = turn * math.radians(config.rotate)
        cos, sin = np.cos(angle), np.sin(angle)
        windows = [
            [across * cos, -height * sin, x * (1 - width)],
            [across * sin, height * cos, y * (1 - height)],
        ]

        def on_device(values: np.ndarray) -> torch.Tensor:
            return torch.from_numpy(values).float().to(decoded.device, non_blocking=True)

        # affine_grid would do, but builds its base grid again for every image.
        steps = (torch.arange(size, device=decoded.device) * 2 + 1) / size - 1
        by_x, by_y, shift = on_device(np.array(windows).transpose(1, 2, 0))[..., None, None]
        grid = (by_x * steps + (by_y * steps[:, None] + shift)).permute(0, 2, 3, 1)
        images = decoded.permute(0, 3, 1, 2).float()
        images = functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
        if config.jitter:
            factors = 1 + config.jitter * np.array([brightness, contrast])
            gain, spread = on_device(factors).view(2, -1, 1, 1, 1)
            grey = images.mean((1, 2, 3), keepdim=True)
            images.mul_(spread * gain).add_(grey * (1 - spread) * gain).clamp_(0, 255)
        return self._preprocessing.normalize(images)
