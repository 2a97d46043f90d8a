"""Images of over 8 bits: their values as stored, and those values brought to 8 bits."""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import ExifTags, Image, ImageOps

from finetune_app.data.formats import opened
from finetune_app.data.preprocessing import Range

_COLOUR_16 = re.compile(r"(RGB[AX]?;16)([BLN])")
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
# Of each image's values, so that a few dead or hot pixels do not set the range.
_OUTLYING_SHARE = 0.0005
# Room for those, as a share of the range: a tiny hot spot may be the very thing to find.
_HEADROOM = 0.25
# A signal that spans less of its bit depth than this is stretched.
_LEAST_SPAN = 0.5


@dataclass(frozen=True)
class Signal:
    """The values in one image: its extremes, and between them its ends without the outliers."""

    least: float
    low: float
    high: float
    most: float
    white: float  # by its bit depth
    is_finite: bool
    has_window: bool = False  # whether the file says which values to show


def is_deep_grey(image: Image.Image) -> bool:
    return image.mode[0] in "IF"


def is_deep_colour(image: Image.Image) -> bool:
    """Known only until the image is loaded."""
    tiles = getattr(image, "tile", None) or ()
    return bool(tiles) and all(_COLOUR_16.fullmatch(_raw_mode(tile.args)) for tile in tiles)


def colour_levels(high: Image.Image, content: bytes) -> np.ndarray:
    """(H, W, 3 or 4) of a 16-bit colour file.

    Pillow keeps the high byte of each value. Told the other byte order, it keeps the low one.
    """
    with opened(content) as low:
        tiles = vars(low)["tile"]
        for index, tile in enumerate(tiles):
            mode = _raw_mode(tile.args)
            swapped = mode[:-1] + _OTHER_BYTE[mode[-1]]
            args = swapped if isinstance(tile.args, str) else (swapped, *tile.args[1:])
            tiles[index] = tile._replace(args=args)
        return np.asarray(high, np.uint16) << 8 | np.asarray(low)


def stated_white(image: Image.Image) -> float:
    """White by the file's bit depth. Only TIFF and DICOM state one other than 16."""
    if display := image.info.get("display"):
        return float(display.white)
    if image.mode == "F":
        return 1
    tags = getattr(image, "tag_v2", {})
    bits = np.max(tags.get(ExifTags.Base.BitsPerSample, 16))
    largest = np.max(tags.get(ExifTags.Base.MaxSampleValue, 0))
    # Some writers put the brightest pixel in that tag, which is no bit depth.
    is_depth = largest in (2**10 - 1, 2**12 - 1, 2**14 - 1)
    return float(largest if is_depth else 2 ** min(int(bits), 16) - 1)


def measure(image: Image.Image, content: object) -> Signal | None:
    """None for an image of 8 bits. `content` is what the image was opened from."""
    if is_deep_grey(image):
        values = np.asarray(image)
    elif is_deep_colour(image) and isinstance(content, bytes):
        values = colour_levels(image, content)[..., :3]
    else:
        return None
    display = image.info.get("display")
    return signal_of(values, stated_white(image), bool(display and display.has_window))


def signal_of(values: np.ndarray, white: float, has_window: bool = False) -> Signal | None:
    if values.dtype == np.uint8:
        return None
    finite = values[np.isfinite(values)]
    if not finite.size:
        return None
    some = finite[:: finite.size // 250_000 | 1]
    low, high = np.quantile(some, [_OUTLYING_SHARE, 1 - _OUTLYING_SHARE], method="nearest").tolist()
    least, most = float(finite.min()), float(finite.max())
    return Signal(least, low, high, most, white, finite.size == values.size, has_window)


def choose_range(signals: Sequence[Signal]) -> str | list[float]:
    """One `data.value_range` for a whole data set."""
    if 2 * sum(s.has_window for s in signals) >= len(signals):
        return "depth"
    span = max(s.high / s.white for s in signals) - min(s.low / s.white for s in signals)
    if span >= _LEAST_SPAN and all(
        s.is_finite and 0 <= s.least <= s.most <= s.white for s in signals
    ):
        return "depth"
    low, high = min(s.low for s in signals), max(s.high for s in signals)
    room = _HEADROOM * (high - low) or np.inf
    black = max(low - room, min(s.least for s in signals))
    white = min(high + room, max(s.most for s in signals))
    return [float(black), float(white if white > black else black + 1)]


def choose_band_ranges(bands: Sequence[Sequence[Signal]]) -> str | list[list[float]]:
    """Each band has its own range, as one may be far fainter than the next."""
    if not any(bands):
        return "depth"
    white = max(signal.white for signals in bands for signal in signals)
    return [[0.0, float(white)] if isinstance(r, str) else r for r in map(choose_range, bands)]


def grey_to_8_bits(image: Image.Image, value_range: Range) -> Image.Image:
    display = image.info.get("display")
    if display and isinstance(value_range, str):
        grey = to_8_bits(display.shades, 1, "depth")
    else:
        grey = to_8_bits(np.asarray(image), stated_white(image), value_range)
    return ImageOps.invert(grey) if display and display.is_inverted else grey


def to_8_bits(levels: np.ndarray, stated: float, value_range: Range) -> Image.Image:
    """`stated` is white by the bit depth, and 1 for floats."""
    levels = levels.astype(np.float32)
    if isinstance(value_range, str):
        black, white = 0.0, stated if value_range == "depth" or stated == 1 else 65535
        if not (levels.min() >= 0 and levels.max() <= white):
            raise ValueError(
                f"values outside 0 to {white:g}, so white is unknown; train with data.value_range"
            )
    else:
        black, white = value_range
        levels = np.nan_to_num(levels, copy=False, nan=black).clip(black, white, out=levels)
    levels -= black
    levels *= 255 / (white - black)
    return Image.fromarray(levels.round(out=levels).astype(np.uint8))


def _raw_mode(args: object) -> str:
    return str(args[0] if isinstance(args, tuple) and args else args)
