"""Augment whole batches on the device, without a wait for it. A view follows from the seed."""

import math

import numpy as np
import torch
from torch.nn import functional

from finetune_app.core.config import AugmentConfig
from finetune_app.core.hardware import to_device
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.data.sampler import VIEWS

_DRAWS = 9
# A CPU takes a few images at a time through all steps, which is over twice as fast.
_PIXELS_IN_CPU_CACHE = 200_000


def uniform_draws(seed: int, view: int, positions: np.ndarray) -> np.ndarray:
    """Numbers from -1 to 1, a row for each position, whatever else is in the batch.

    This is SplitMix64, whose n-th number is a function of its key and n, with no state to carry.
    """
    [key] = np.random.SeedSequence([seed, VIEWS, view]).generate_state(1, np.uint64)
    counters = np.asarray(positions, np.int64)[:, None] * _DRAWS + np.arange(1, _DRAWS + 1)
    bits = key + counters.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return (bits >> np.uint64(11)) * 2.0**-52 - 1


class Augmenter:
    """A random crop, flip and rotation in one resampling, then brightness and contrast."""

    def __init__(
        self,
        config: AugmentConfig,
        preprocessing: Preprocessing,
        seed: int,
        strongest: bool = False,
    ) -> None:
        """With `strongest`, every view goes to the config's limits, to test what they do."""
        self._config, self._preprocessing, self._seed = config, preprocessing, seed
        self._strongest = strongest

    def view(self, decoded: torch.Tensor, positions: np.ndarray, view: int) -> torch.Tensor:
        """`positions` are the images' places in the training split."""
        preprocessing, device = self._preprocessing, decoded.device
        parameters = to_device(torch.from_numpy(self._parameters(positions, view)).float(), device)
        if preprocessing.windows > 1:
            windows = decoded.reshape(-1, *preprocessing.window_size, preprocessing.channels)
            decoded = windows.index_select(0, parameters[8].long())

        height, width = preprocessing.input_size
        shape = len(decoded), height, width, preprocessing.channels
        pixels = torch.empty(shape, dtype=torch.float32, device=device)
        count = max(1, _PIXELS_IN_CPU_CACHE // (height * width) if decoded.is_cpu else len(decoded))
        for start in range(0, len(decoded), count):
            part = slice(start, start + count)
            images = self._distort(decoded[part], parameters[:, part])
            preprocessing.normalize(pixels[part].copy_(images.permute(0, 2, 3, 1)))
        return pixels.permute(0, 3, 1, 2)

    def _distort(self, decoded: torch.Tensor, parameters: torch.Tensor) -> torch.Tensor:
        # affine_grid would do, but builds its base grid again for every image.
        down, across = (
            (torch.arange(side, device=decoded.device) * 2 + 1) / side - 1
            for side in self._preprocessing.input_size
        )
        by_x, by_y, shift = parameters[:6].unflatten(0, (3, 2)).transpose(1, 2)[..., None, None]
        grid = (by_x * across + (by_y * down[:, None] + shift)).permute(0, 2, 3, 1)
        images = decoded.permute(0, 3, 1, 2).float()
        images = functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
        if self._config.jitter:
            gain, spread = parameters[6:8, :, None, None, None]
            grey = images.mean((1, 2, 3), keepdim=True)
            images.mul_(spread * gain).add_(grey * (1 - spread) * gain).clamp_(0, 255)
        return images

    def _parameters(self, positions: np.ndarray, view: int) -> np.ndarray:
        """(9, N): the affine map from input to window, brightness, contrast, and which window."""
        config, windows = self._config, self._preprocessing.windows
        area, aspect, x, y, flip, turn, *light, window = uniform_draws(
            self._seed, view, positions
        ).T
        if self._strongest:  # not the angle: a half turn may change less than a quarter turn
            area = flip = np.full(len(positions), -1.0)
            aspect = np.sign(aspect)
            light = list(np.sign(light))

        side = np.sqrt(config.min_area + (1 - config.min_area) * (area + 1) / 2)
        stretch = config.max_aspect ** (aspect / 2)
        width, height = np.minimum(side * stretch, 1), np.minimum(side / stretch, 1)
        across = np.where(config.flip & (flip < 0), -width, width)
        angle = turn * math.radians(config.rotate)
        cos, sin = np.cos(angle), np.sin(angle)
        # The grid runs from -1 to 1 along both sides, which would shear an oblong as it turns.
        tall = self._preprocessing.window_size[0] / self._preprocessing.window_size[1]
        return np.array(
            [
                *(across * cos, across * sin / tall),
                *(-height * sin * tall, height * cos),
                *(x * (1 - width), y * (1 - height)),
                *(1 + config.jitter * change for change in light),
                np.arange(len(positions)) * windows + np.floor((window + 1) / 2 * windows),
            ]
        )
