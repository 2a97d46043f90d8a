"""What each step trains on: which images, and how they are augmented.

A batch is a function of the seed and the step. An image's augmentation is a function of the seed,
the view's number and the image's position, so it is the same in any batch, on any rank and after a
resume. Whole batches are augmented on the device, without waiting for it.
"""

import math

import numpy as np
import torch
from torch.nn import functional

from finetune_app.core.config import AugmentConfig
from finetune_app.core.hardware import to_device
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.data.transforms import ImageTransforms

# Independent random streams under one seed.
ORDER = 0
VIEWS = 1
MIXUP = 2
DROPOUT = 3

_DRAWS_PER_IMAGE = 9
# A CPU takes a few images at a time through all steps, which is over twice as fast.
_PIXELS_IN_CPU_CACHE = 200_000

# The rows of a batch's parameters, which go to the device as one tensor.
_AFFINE = slice(0, 6)  # where x, y and 1 of the input lead in the window, each as (x, y)
_BRIGHTNESS = 6
_CONTRAST = 7
_WINDOW = 8  # counted through all windows of the batch


class Sampler:
    """Deals batches of positions in the training split, in a new random order each epoch."""

    def __init__(self, count: int, batch_size: int, seed: int) -> None:
        self.batch_size = min(batch_size, count)
        self.steps_per_epoch = math.ceil(count / self.batch_size)
        self._count = count
        self._seed = seed
        # The order of the epoch that was asked for last.
        self._epoch = -1
        self._order = np.arange(0)

    def batch(self, step: int) -> np.ndarray:
        """An epoch's last batch is filled from its first, as a small one would upset BatchNorm."""
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            self._order = self._shuffled(epoch)
            self._epoch = epoch
        start = step_in_epoch * self.batch_size
        return self._order.take(range(start, start + self.batch_size), mode="wrap")

    def drawn_in(self, steps: int) -> np.ndarray:
        """The positions that the first steps train on, up to one epoch."""
        return self._shuffled(0)[: steps * self.batch_size]

    def _shuffled(self, epoch: int) -> np.ndarray:
        return np.random.default_rng([self._seed, ORDER, epoch]).permutation(self._count)


class Augmenter:
    """Any transforms, a crop, flip and rotation in one resampling, then brightness and contrast."""

    def __init__(
        self,
        config: AugmentConfig,
        preprocessing: Preprocessing,
        seed: int,
        strongest: bool = False,
    ) -> None:
        """With `strongest`, every view goes to the config's limits, to test what they do."""
        self._config = config
        self._preprocessing = preprocessing
        self._seed = seed
        self._strongest = strongest
        self.transforms = ImageTransforms(config, preprocessing, seed)

    def view(
        self,
        decoded: torch.Tensor,
        positions: np.ndarray,
        view: int,
        device: torch.device | None = None,
    ) -> torch.Tensor:
        """From uint8 images (N, H, W, C) to the model's input (N, C, H, W).

        `positions` are those of the images in the training split. The result is on `device`, or
        else where `decoded` is.
        """
        device = device or decoded.device
        if self.transforms.changes(view):
            decoded = self.transforms.apply(decoded.cpu(), positions, view)
        decoded = to_device(decoded, device)
        preprocessing = self._preprocessing
        parameters = torch.from_numpy(self._parameters(positions, view)).float()
        parameters = to_device(parameters, decoded.device)
        if preprocessing.windows > 1:
            windows = decoded.reshape(-1, *preprocessing.window_size, preprocessing.channels)
            decoded = windows.index_select(0, parameters[_WINDOW].long())

        height, width = preprocessing.input_size
        shape = (len(decoded), height, width, preprocessing.channels)
        pixels = torch.empty(shape, dtype=torch.float32, device=decoded.device)
        chunk_size = _PIXELS_IN_CPU_CACHE // (height * width) if decoded.is_cpu else len(decoded)
        chunk_size = max(1, chunk_size)
        for start in range(0, len(decoded), chunk_size):
            chunk = slice(start, start + chunk_size)
            images = self._distort(decoded[chunk], parameters[:, chunk])
            pixels[chunk].copy_(images.permute(0, 2, 3, 1))
            preprocessing.normalize(pixels[chunk])
        return pixels.permute(0, 3, 1, 2)

    def _parameters(self, positions: np.ndarray, view: int) -> np.ndarray:
        """A column for each image."""
        config = self._config
        draws = uniform_draws(self._seed, view, positions).T
        area, aspect, shift_x, shift_y, flip, turn, brightness, contrast, window = draws
        if self._strongest:  # but not the angle: a half turn may change less than a quarter turn
            area = np.full(len(positions), -1.0)
            flip = np.full(len(positions), -1.0)
            aspect = np.sign(aspect)
            brightness = np.sign(brightness)
            contrast = np.sign(contrast)

        # The crop's sides, as shares of the window's.
        side = np.sqrt(config.min_area + (1 - config.min_area) * (area + 1) / 2)
        stretch = config.max_aspect ** (aspect / 2)
        width = np.minimum(side * stretch, 1)
        height = np.minimum(side / stretch, 1)
        signed_width = np.where(config.flip & (flip < 0), -width, width)

        angle = turn * math.radians(config.rotate)
        cos = np.cos(angle)
        sin = np.sin(angle)
        # The grid runs from -1 to 1 along both sides, which would shear an oblong as it turns.
        window_height, window_width = self._preprocessing.window_size
        tallness = window_height / window_width

        windows = self._preprocessing.windows
        first_window = np.arange(len(positions)) * windows
        return np.array(
            [
                signed_width * cos,
                signed_width * sin / tallness,
                -height * sin * tallness,
                height * cos,
                shift_x * (1 - width),
                shift_y * (1 - height),
                1 + config.jitter * brightness,
                1 + config.jitter * contrast,
                first_window + np.floor((window + 1) / 2 * windows),
            ]
        )

    def _distort(self, decoded: torch.Tensor, parameters: torch.Tensor) -> torch.Tensor:
        """Floats (N, C, H, W) from 0 to 255."""
        # affine_grid would do, but builds its base grid again for every image.
        height, width = self._preprocessing.input_size
        xs = _pixel_centres(width, decoded.device)
        ys = _pixel_centres(height, decoded.device)[:, None]
        affine = parameters[_AFFINE].unflatten(0, (3, 2)).transpose(1, 2)
        per_x, per_y, shift = affine[..., None, None]  # each (N, 2, 1, 1)
        grid = (per_x * xs + (per_y * ys + shift)).permute(0, 2, 3, 1)

        images = decoded.permute(0, 3, 1, 2).float()
        images = functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
        if self._config.jitter:
            brightness = parameters[_BRIGHTNESS, :, None, None, None]
            contrast = parameters[_CONTRAST, :, None, None, None]
            grey = images.mean((1, 2, 3), keepdim=True)
            images.mul_(contrast * brightness)
            images.add_(grey * (1 - contrast) * brightness)
            images.clamp_(0, 255)
        return images


def uniform_draws(seed: int, view: int, positions: np.ndarray) -> np.ndarray:
    """Numbers from -1 to 1, a row for each position, whatever else is in the batch.

    This is SplitMix64, whose n-th number is a function of its key and n, with no state to carry.
    """
    [key] = np.random.SeedSequence([seed, VIEWS, view]).generate_state(1, np.uint64)
    starts = np.asarray(positions, np.int64) * _DRAWS_PER_IMAGE
    counters = starts[:, None] + np.arange(1, _DRAWS_PER_IMAGE + 1)
    bits = key + counters.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    bits = bits ^ (bits >> np.uint64(31))
    return (bits >> np.uint64(11)) * 2.0**-52 - 1  # the top 53 bits, which a float holds exactly


def _pixel_centres(side: int, device: torch.device) -> torch.Tensor:
    """Along a side that runs from -1 to 1."""
    return (torch.arange(side, device=device) * 2 + 1) / side - 1
