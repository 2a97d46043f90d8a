"""`Preprocessing`: how an image becomes the model's input, in timm's terms."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from finetune_app.core.hardware import to_device

# From timm's crop modes to the names that `data.fit` gives them.
FITS = {"center": "crop", "squash": "squash", "border": "pad"}
_MAX_PIXELS_AT_ONCE = 2**23

# For images of over 8 bits: (black, white), "depth" or "full", as in `data.value_range`.
Range = str | tuple[float, float]


@dataclass(frozen=True)
class Preprocessing:
    """The size, resizing and normalisation of a model's input.

    An image is decoded into windows. A window is the input with the margin that `crop_pct` cuts
    off, which leaves augmentation room to move.
    """

    image_size: int | tuple[int, int] = 224  # a square's side, or (height, width)
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    interpolation: str = "bilinear"
    crop_pct: float = 0.875
    crop_mode: str = "center"
    value_range: Range | tuple[tuple[float, float], ...] = "depth"  # or one for each band
    # A decoded image is this many windows along its long side, one below the other, with the
    # middle one first. More than one let training crops reach what the centre crop leaves out.
    windows: int = 1
    bands: tuple[int, ...] = ()  # counted from 1, or empty for ordinary pictures
    band_count: int = 0  # that a file must have, or 0 for any
    is_deep: bool | None = None  # whether the training images had over 8 bits, if that is known

    def __post_init__(self) -> None:
        """Brings the fields to one form, so that equal settings compare and hash as equal."""
        for name, value in vars(self).items():
            object.__setattr__(self, name, _as_tuples(value))
        object.__setattr__(self, "mean", self._for_each_channel(self.mean))
        object.__setattr__(self, "std", self._for_each_channel(self.std))
        height, width = self.input_size
        if height == width:
            object.__setattr__(self, "image_size", height)

    def _for_each_channel(self, values: tuple[float, ...]) -> tuple[float, ...]:
        """Repeats the values in turn, as a first layer's filters are repeated."""
        # Before bands are chosen, weights may state more than three channels.
        count = self.channels if self.bands else max(3, len(values))
        return tuple(np.resize(values, count).tolist())

    @property
    def input_size(self) -> tuple[int, int]:
        """(height, width)."""
        size = self.image_size
        return (size, size) if isinstance(size, int) else size

    @property
    def channels(self) -> int:
        return channels_for(self.bands)

    @property
    def input_shape(self) -> tuple[int, int, int]:
        height, width = self.input_size
        return self.channels, height, width

    @property
    def window_size(self) -> tuple[int, int]:
        """(height, width)."""
        height, width = (max(side, int(side / self.crop_pct)) for side in self.input_size)
        return height, width

    @property
    def margins(self) -> tuple[int, int]:
        """(top, left) of the input within a window."""
        window_height, window_width = self.window_size
        height, width = self.input_size
        return round((window_height - height) / 2), round((window_width - width) / 2)

    @property
    def decoded_shape(self) -> tuple[int, int, int]:
        height, width = self.window_size
        return self.windows * height, width, self.channels

    @property
    def fit(self) -> str:
        return FITS[self.crop_mode]

    @property
    def mean_colour(self) -> list[int]:
        """The pixel, from 0 to 255, that normalises to about zero."""
        return [round(255 * mean) for mean in self.mean]

    @property
    def named_bands(self) -> str:
        is_in_order = list(self.bands) == sorted(self.bands)
        if self.band_count > 1 and len(self.bands) == self.band_count and is_in_order:
            return f"all {self.band_count} bands"
        return f"bands {', '.join(map(str, self.bands))}"

    @property
    def band_ranges(self) -> list[Range]:
        """One for each band, or one for a picture."""
        value_range: Any = self.value_range
        if np.ndim(value_range) == 2:
            return list(value_range)
        return [value_range] * max(1, len(self.bands))

    def at_once(self, limit: int) -> int:
        """How many images to hold as floats at one time, up to `limit`."""
        return max(1, min(limit, _MAX_PIXELS_AT_ONCE // math.prod(self.input_size)))

    def placement(self, width: int, height: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """The (width, height) that timm resizes an image to, and the input's (left, top) in that.

        The corner is negative where the image is padded.
        """
        resized_width, resized_height = self._resized(width, height)
        input_height, input_width = self.input_size
        left = _centred_offset(resized_width, input_width)
        top = _centred_offset(resized_height, input_height)
        return (resized_width, resized_height), (left, top)

    def _resized(self, width: int, height: int) -> tuple[int, int]:
        """Each case rounds as timm's transform for it does."""
        target_height, target_width = (int(side / self.crop_pct) for side in self.input_size)
        if self.crop_mode == "squash":
            return target_width, target_height
        if self.crop_mode == "center" and target_width == target_height:
            short_side = min(width, height)
            return int(target_width * width / short_side), int(target_height * height / short_side)
        ratios = (width / target_width, height / target_height)
        ratio = max(ratios) if self.crop_mode == "border" else min(ratios)
        return max(1, round(width / ratio)), max(1, round(height / ratio))

    def seen_box(self, width: int, height: int) -> tuple[float, float, float, float]:
        """(left, top, right, bottom) of the input, in the pixels of an upright image of this size.

        It reaches past the image where that is padded.
        """
        (resized_width, resized_height), (left, top) = self.placement(width, height)
        input_height, input_width = self.input_size
        scale_x = width / resized_width
        scale_y = height / resized_height
        right = left + input_width
        bottom = top + input_height
        return left * scale_x, top * scale_y, right * scale_x, bottom * scale_y

    def kept_share(self, width: int, height: int) -> float:
        """How much of such an image's area the model sees outside training."""
        left, top, right, bottom = self.seen_box(width, height)
        return min(1, (right - left) / width) * min(1, (bottom - top) / height)

    def centre_view(self, decoded: torch.Tensor) -> torch.Tensor:
        """Decoded uint8 images (N, H, W, C) as the model sees them outside training."""
        top, left = self.margins
        height, width = self.input_size
        inputs = decoded[:, top : top + height, left : left + width]
        pixels = torch.empty(inputs.shape, dtype=torch.float32, device=inputs.device)
        return self.normalize(pixels.copy_(inputs))

    def normalize(self, pixels: torch.Tensor) -> torch.Tensor:
        """Overwrites contiguous floats (N, H, W, C) from 0 to 255. Returns them as (N, C, H, W)."""
        count, height, width, _ = pixels.shape
        # By whole rows: broadcasting over three channels at a time is several times slower.
        mean, std = _row_statistics(self.mean, self.std, width, pixels.device)
        pixels.view(count, height, len(mean)).sub_(mean).div_(std)
        return pixels.permute(0, 3, 1, 2)

    def to_record(self) -> dict[str, Any]:
        """JSON that plain timm reads as a `pretrained_cfg`."""
        record = {
            "input_size": list(self.input_shape),
            "mean": list(self.mean),
            "std": list(self.std),
            "interpolation": self.interpolation,
            "crop_pct": self.crop_pct,
            "crop_mode": self.crop_mode,
            "value_range": np.array(self.value_range).tolist(),
        }
        if self.bands:
            record["bands"] = list(self.bands)
            record["band_count"] = self.band_count
        if self.is_deep is not None:
            record["is_deep"] = self.is_deep
        return record

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "Preprocessing":
        return cls(
            image_size=record["input_size"][1:],
            mean=record["mean"],
            std=record["std"],
            interpolation=record["interpolation"],
            crop_pct=record["crop_pct"],
            crop_mode=record["crop_mode"],
            bands=record.get("bands", ()),
            band_count=record.get("band_count", 0),
            value_range=record["value_range"],
            is_deep=record.get("is_deep"),
        )


def channels_for(bands: Sequence[int]) -> int:
    """A single band is shown as a grey picture."""
    return len(bands) if len(bands) > 1 else 3


def _centred_offset(image_side: int, input_side: int) -> int:
    """A crop and a padding round differently, as in timm."""
    if image_side >= input_side:
        return round((image_side - input_side) / 2)
    return -((input_side - image_side) // 2)


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


@functools.cache
def _row_statistics(
    mean: tuple[float, ...], std: tuple[float, ...], width: int, device: torch.device
) -> tuple[torch.Tensor, ...]:
    """The mean and std, from 0 to 255, repeated along a row of pixels."""
    with torch.inference_mode(False):  # a later caller may need gradients through them
        both = torch.tensor([mean, std], dtype=torch.float32).repeat(1, width) * 255
        return to_device(both, device).unbind()
