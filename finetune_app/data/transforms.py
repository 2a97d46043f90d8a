"""Augmentation that takes one image at a time: `augment.policy`, and the user's own transform.

Such callables draw from the global generators. These are seeded for each image, so that a view
still follows from the seed, the view's number and the image's position alone.
"""

import zlib
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch

from finetune_app.core.config import AugmentConfig
from finetune_app.core.config.fields import literal
from finetune_app.core.errors import UserError, as_user_error
from finetune_app.core.hardware import seeded
from finetune_app.core.imports import import_target
from finetune_app.data.images.preprocessing import Preprocessing

Transform = Callable[[torch.Tensor], torch.Tensor]

# `policy=auto` is TrivialAugment from this view on. Strong changes slow learning down, and pay only
# once a model has met each image often enough to learn it by heart.
FIRST_STRONG_VIEW = 8
_STREAM = 4  # of random numbers under one seed, beside those in batches.py
_IMAGES_TRIED = 8


class ImageTransforms:
    """Works on the CPU, on decoded images (N, H, W, C) before they are cropped and mirrored."""

    def __init__(self, config: AugmentConfig, preprocessing: Preprocessing, seed: int) -> None:
        self._config = config
        self._preprocessing = preprocessing
        self._seed = seed

    def changes(self, view: int) -> bool:
        return bool(self._config.transform) or self._has_policy(view)

    def apply(self, decoded: torch.Tensor, positions: np.ndarray, view: int) -> torch.Tensor:
        transforms: list[Transform] = []
        if self._config.transform:
            transforms.append(self._users_transform)
        if self._has_policy(view):
            transforms.append(self._policy)

        shape = (len(decoded), -1, *self._preprocessing.window_size, self._preprocessing.channels)
        changed = decoded.reshape(shape).clone()
        for windows, position in zip(changed, positions.tolist(), strict=True):
            with seeded([self._seed, _STREAM, view, position], torch.device("cpu")):
                for window in windows.permute(0, 3, 1, 2):
                    for transform in transforms:
                        window.copy_(transform(window.contiguous()))
        return changed.view(decoded.shape)

    def check(self) -> None:
        """Try them before a run depends on them."""
        if self._config.policy in ("trivial", "rand") and self._preprocessing.channels != 3:
            raise UserError(
                f"augment.policy={self._config.policy} changes colours, and these images have "
                f"{self._preprocessing.channels} bands. Use augment.transform instead."
            )
        self.signature  # noqa: B018

    @cached_property
    def signature(self) -> int:
        """Of what the user's transform does to fixed images, so that it follows their code."""
        if not self._config.transform:
            return 0
        random = np.random.default_rng(0)
        noise = random.integers(256, size=(1, *self._preprocessing.decoded_shape), dtype=np.uint8)
        checksum = 0
        for position in np.arange(_IMAGES_TRIED)[:, None]:
            changed = self.apply(torch.from_numpy(noise), position, view=0)
            checksum = zlib.crc32(changed.numpy().tobytes(), checksum)
        return checksum

    def _has_policy(self, view: int) -> bool:
        if self._config.policy == "auto":
            return view >= FIRST_STRONG_VIEW
        return self._config.policy != "none"

    @cached_property
    def _policy(self) -> Transform:
        from torchvision.transforms import v2

        kind = v2.RandAugment if self._config.policy == "rand" else v2.TrivialAugmentWide
        fill = self._preprocessing.mean_colour
        policy: Transform = kind(interpolation=v2.InterpolationMode.BILINEAR, fill=fill)
        return policy

    def _users_transform(self, image: torch.Tensor) -> torch.Tensor:
        shape = image.shape
        with as_user_error("augment.transform fails on an image", Exception):
            changed = self._built(image)
        if not isinstance(changed, torch.Tensor):
            result = f"a {type(changed).__name__}"
        elif (changed.dtype, changed.shape) != (torch.uint8, shape):
            result = f"{changed.dtype} of shape {list(changed.shape)}"
        else:
            return changed
        raise UserError(
            f"augment.transform must return a uint8 tensor of the image's shape, {list(shape)}, "
            f"and returned {result}. The run itself resizes and normalises."
        )

    @cached_property
    def _built(self) -> Any:
        from hydra.utils import instantiate

        import_target(self._config.transform["_target_"])  # it may lie in the current folder
        try:
            return instantiate(literal(self._config.transform), _convert_="all")
        except Exception as error:
            raise UserError(
                f"Cannot build augment.transform: {error.__cause__ or error}"
            ) from error
