"""How an image becomes the model's input, in timm's terms."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from finetune_app.core.hardware import to_device

# timm's crop modes under the names that `data.fit` gives them.
FITS = {"center": "crop", "squash": "squash", "border": "pad"}
_PIXELS_AT_ONCE = 2**23

# (black, white) in images of over 8 bits, or "depth" or "full", as for `data.value_range`.
Range = str | tuple[float, float]


def channels_for(bands: Sequence[int]) -> int:
    """A single band is shown as a grey picture."""
    return len(bands) if len(bands) > 1 else 3


@dataclass(frozen=True)
class Preprocessing:
    """The size, resizing and normalisation of a model's input."""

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
    bands: tuple[int, ...] = ()  # counted from 1. None of them for ordinary pictures
    band_count: int = 0  # that a file must have, or 0 for any
    is_deep: bool | None = None  # whether the training images had over 8 bits, if that is known

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            object.__setattr__(self, name, _as_tuples(value))
        for name in ("mean", "std"):  # in turn, as a first layer's filters are repeated
            own = getattr(self, name)
            count = self.channels if self.bands else max(3, len(own))  # weights may state more
            object.__setattr__(self, name, tuple(np.resize(own, count).tolist()))
        height, width = self.input_size
        if height == width:
            object.__setattr__(self, "image_size", height)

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
        return self.channels, *self.input_size

    def at_once(self, most: int) -> int:
        """How many images to hold as floats at one time."""
        return max(1, min(most, _PIXELS_AT_ONCE // math.prod(self.input_size)))

    @property
    def named_bands(self) -> str:
        if len(self.bands) == self.band_count > 1 and list(self.bands) == sorted(self.bands):
            return f"all {self.band_count} bands"
        return f"band(s) {', '.join(map(str, self.bands))}"

    @property
    def band_ranges(self) -> list[Range]:
        """One for each band, or one for a picture."""
        stated: Any = self.value_range
        return list(stated) if np.ndim(stated) == 2 else [stated] * max(1, len(self.bands))

    @property
    def fit(self) -> str:
        return FITS[self.crop_mode]

    @property
    def window_size(self) -> tuple[int, int]:
        """(height, width) of the input together with the margin that `crop_pct` cuts off."""
        height, width = (max(side, int(side / self.crop_pct)) for side in self.input_size)
        return height, width

    @property
    def margins(self) -> tuple[int, int]:
        """(top, left) of the input within a window."""
        sides = zip(self.window_size, self.input_size, strict=True)
        top, left = (round((outer - inner) / 2) for outer, inner in sides)
        return top, left

    @property
    def decoded_shape(self) -> tuple[int, int, int]:
        height, width = self.window_size
        return self.windows * height, width, self.channels

    def placement(self, width: int, height: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """The (width, height) that timm resizes an image to, and the input's (left, top) in that.

        The corner is negative where the image is padded.
        """
        wanted = self.input_size[::-1]
        across, down = (int(side / self.crop_pct) for side in wanted)
        if self.crop_mode == "center" and across == down:
            short = min(width, height)
            across, down = int(across * width / short), int(down * height / short)
        elif self.crop_mode != "squash":
            ratio = (max if self.crop_mode == "border" else min)(width / across, height / down)
            across, down = max(1, round(width / ratio)), max(1, round(height / ratio))
        left, top = (
            round((have - want) / 2) if have >= want else -((want - have) // 2)
            for have, want in zip((across, down), wanted, strict=True)
        )
        return (across, down), (left, top)

    def seen_box(self, width: int, height: int) -> tuple[float, float, float, float]:
        """(left, top, right, bottom) of the input, in the pixels of an upright image of this size.

        It reaches past the image where that is padded.
        """
        (across, down), (left, top) = self.placement(width, height)
        x, y = width / across, height / down
        return left * x, top * y, (left + self.input_size[1]) * x, (top + self.input_size[0]) * y

    def kept_share(self, width: int, height: int) -> float:
        """How much of such an image's area the model sees outside training."""
        left, top, right, bottom = self.seen_box(width, height)
        return min(1, (right - left) / width) * min(1, (bottom - top) / height)

    def centre_view(self, decoded: torch.Tensor) -> torch.Tensor:
        """Decoded uint8 images (N, H, W, C) as the model sees them outside training."""
        (top, left), (height, width) = self.margins, self.input_size
        inputs = decoded[:, top : top + height, left : left + width]
        pixels = torch.empty(inputs.shape, dtype=torch.float32, device=inputs.device)
        return self.normalize(pixels.copy_(inputs))

    def normalize(self, pixels: torch.Tensor) -> torch.Tensor:
        """Overwrites contiguous floats (N, H, W, C) from 0 to 255. Returns them as (N, C, H, W)."""
        # By whole rows: broadcasting over three channels at a time is several times slower.
        mean, std = _statistics(self.mean, self.std, pixels.shape[2], pixels.device)
        pixels.view(*pixels.shape[:2], len(mean)).sub_(mean).div_(std)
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
        } | ({"bands": list(self.bands), "band_count": self.band_count} if self.bands else {})
        return record if self.is_deep is None else record | {"is_deep": self.is_deep}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "Preprocessing":
        keys = ("mean", "std", "interpolation", "crop_pct", "crop_mode")
        bands = {key: record[key] for key in ("bands", "band_count") if key in record}
        read = cls(record["input_size"][1:], **{key: record[key] for key in keys}, **bands)
        if "value_range" in record:
            return replace(read, value_range=record["value_range"], is_deep=record.get("is_deep"))
        # Format 1 never padded, and scaled by all 16 bits.
        mode = "squash" if read.crop_mode == "squash" else "center"
        return replace(read, crop_pct=min(read.crop_pct, 1.0), crop_mode=mode, value_range="full")


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


@functools.cache
def _statistics(
    mean: tuple[float, ...], std: tuple[float, ...], width: int, device: torch.device
) -> tuple[torch.Tensor, ...]:
    with torch.inference_mode(False):  # a later caller may need gradients through them
        both = torch.tensor([mean, std], dtype=torch.float32).repeat(1, width) * 255
        return to_device(both, device).unbind()
