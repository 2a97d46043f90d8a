"""Images as bands of measurements, in place of colours to look at."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, ImageOps

from finetune_app.data.images.formats import UnreadableImage, decoding, opened
from finetune_app.data.images.preprocessing import Preprocessing, Range
from finetune_app.data.images.tiff import (
    Bands,
    TiffPicture,
    count_stacked,
    is_tiff,
    read_tiff,
    white_level,
)

# Images of over 8 bits: their values as stored, and those values brought to 8 bits.


_COLOUR_16 = re.compile(r"RGBA?;16B")  # as in PNG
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
    window: tuple[float, float] | None = None  # the values that the file says to show


def is_deep_grey(image: Image.Image) -> bool:
    return image.mode[0] in "IF"


def is_deep_colour(image: Image.Image) -> bool:
    """Of a PNG, this is known only until the image is loaded."""
    if isinstance(image, TiffPicture):
        return image.is_deep and not is_deep_grey(image)
    tiles = getattr(image, "tile", None) or ()
    return bool(tiles) and all(_COLOUR_16.fullmatch(str(tile.args)) for tile in tiles)


def colour_levels(image: Image.Image, content: object) -> np.ndarray | None:
    """(H, W, 3 or 4) of a 16-bit colour file. `content` is what the image was opened from."""
    if not is_deep_colour(image):
        return None
    if isinstance(image, TiffPicture):
        return image.levels
    if not isinstance(content, bytes):
        return None
    return imagecodecs.png_decode(content)[..., : len(image.getbands())]


def stated_white(image: Image.Image) -> float:
    """White by the file's bit depth. Only TIFF and DICOM state one other than 16."""
    if display := image.info.get("display"):
        return float(display.white)
    if isinstance(image, TiffPicture):
        return image.white
    if image.mode == "F":
        return 1
    tags = getattr(image, "tag_v2", {})  # of a TIFF that the caller has loaded with Pillow
    bits = tags.get(ExifTags.Base.BitsPerSample, 16)
    return white_level(bits, tags.get(ExifTags.Base.MaxSampleValue, 0))


def measure(image: Image.Image, content: object) -> Signal | None:
    """None for an image of 8 bits. `content` is what the image was opened from."""
    if is_deep_grey(image):
        values = np.asarray(image)
    elif (colours := colour_levels(image, content)) is not None:
        values = colours[..., :3]
    else:
        return None
    display = image.info.get("display")
    return signal_of(values, stated_white(image), display.window if display else None)


def signal_of(
    values: np.ndarray, white: float, window: tuple[float, float] | None = None
) -> Signal | None:
    if values.dtype == np.uint8:
        return None
    finite = values[np.isfinite(values)]
    if not finite.size:
        return None
    some = finite[:: finite.size // 250_000 | 1]
    low, high = np.quantile(some, [_OUTLYING_SHARE, 1 - _OUTLYING_SHARE], method="nearest").tolist()
    least, most = float(finite.min()), float(finite.max())
    return Signal(least, low, high, most, white, finite.size == values.size, window)


def choose_range(signals: Sequence[Signal]) -> str | list[float]:
    """One `data.value_range` for a whole data set."""
    windows = [s.window for s in signals if s.window]
    if len(windows) == len(signals):
        return "depth"
    if 2 * len(windows) >= len(signals):
        return _shared_window(windows) or "depth"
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


def _shared_window(windows: Sequence[tuple[float, float]]) -> list[float] | None:
    """One that covers them all, if they are alike. It also suits the files that state none."""
    lows, highs = np.transpose(windows)
    is_alike = np.median(highs - lows) >= _LEAST_SPAN * (highs.max() - lows.min())
    return [float(lows.min()), float(highs.max())] if is_alike else None


def choose_band_ranges(bands: Sequence[Sequence[Signal]]) -> str | list[list[float]]:
    """Each band has its own range, as one may be far fainter than the next."""
    if not any(bands):
        return "depth"
    white = max(signal.white for signals in bands for signal in signals)
    return [[0.0, float(white)] if isinstance(r, str) else r for r in map(choose_range, bands)]


def grey_to_8_bits(image: Image.Image, value_range: Range) -> Image.Image:
    values = np.asarray(image)
    if not (display := image.info.get("display")):
        return to_8_bits(values, stated_white(image), value_range)
    if isinstance(value_range, str):
        grey = to_8_bits(display.shades, 1, "depth")
    else:
        grey = to_8_bits(values, display.white, value_range)
    if display.is_inverted:
        grey = ImageOps.invert(grey)
    grey.paste(0, mask=Image.fromarray(np.isnan(values)))  # padding is black either way
    return grey


def to_8_bits(levels: np.ndarray, stated: float, value_range: Range) -> Image.Image:
    """`stated` is white by the bit depth, and 1 for floats. NaN is black."""
    levels = levels.astype(np.float32)
    if isinstance(value_range, str):
        black, white = 0.0, stated if value_range == "depth" or stated == 1 else 65535
        levels[np.isnan(levels)] = black
        if levels.min() < 0 or levels.max() > white:
            raise ValueError(
                f"values outside 0 to {white:g}, so white is unknown; train with data.value_range"
            )
    else:
        black, white = value_range
        levels = np.nan_to_num(levels, copy=False, nan=black).clip(black, white, out=levels)
    levels -= black
    levels *= 255 / (white - black)
    return Image.fromarray(levels.round(out=levels).astype(np.uint8))


# Images as bands of measurements, in place of colours to look at.


_PIXELS_LOOKED_AT = 250_000
_MUCH, _NEARLY = 0.25, 0.95


def count_bands(content: bytes | Image.Image) -> int:
    """0 for an ordinary picture."""
    if isinstance(content, bytes) and is_tiff(content):
        with decoding():
            if count := count_stacked(content):
                return count
    with opened(content) as image:
        has_extra_band = isinstance(image, TiffPicture) and image.has_extra_band
        if image.mode not in ("RGBA", "LA") and not has_extra_band:
            return 0
    found = read_bands(content)
    values = found.values
    if values.dtype.kind == "f":  # 16 bits, with NaN for no data
        values = np.nan_to_num(values).astype(np.uint16)
    is_data = holds_data(values) if found.has_alpha else np.ptp(values[..., -1]) > 0
    return values.shape[2] if is_data else 0


def holds_data(values: np.ndarray) -> bool:
    """Whether the last band is a measurement, such as infrared, although it is called alpha.

    Much of a cut-out is opaque or quite clear, and a drawing has one colour under its clear half.
    """
    pixels = values.reshape(-1, values.shape[2])
    pixels = pixels[:: len(pixels) // _PIXELS_LOOKED_AT | 1]
    last, opaque = pixels[:, -1], np.iinfo(pixels.dtype).max if pixels.dtype.kind == "u" else 1
    is_opaque = np.sum(last >= _NEARLY * opaque) >= _MUCH * np.count_nonzero(last)
    hides_colour = np.mean((last == 0) & pixels[:, :-1].any(1)) >= _MUCH
    if not np.ptp(last) or is_opaque or hides_colour:
        return False
    return bool(np.ptp(pixels[~(last > np.median(last)), :-1], axis=0).any())


def read_bands(content: bytes | Image.Image) -> Bands:
    if isinstance(content, bytes) and is_tiff(content):
        with decoding():
            return read_tiff(content)
    with opened(content) as image:
        values = colour_levels(image, content)
        if values is None:
            plain = {"1": "L", "P": "RGB"}.get(image.mode)
            values = np.atleast_3d(np.asarray(image.convert(plain) if plain else image))
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        return Bands(values, stated_white(image), orientation, image.mode[-1] == "A")


def picked(found: Bands, bands: tuple[int, ...], count: int = 0) -> list[np.ndarray]:
    """In a file with another `count` of bands, a band's number may mean another wavelength."""
    has = found.values.shape[2]
    if has < max(bands) or count not in (0, has):
        raise UnreadableImage(
            f"has {has} band(s) or page(s), where the model takes files of {count or max(bands)}"
        )
    return [found.values[..., band - 1] for band in bands]


def as_planes(found: Bands, preprocessing: Preprocessing) -> list[Image.Image]:
    """A grey image of 8 bits for each of the model's bands."""
    planes = picked(found, preprocessing.bands, preprocessing.band_count)
    with decoding():
        return [
            Image.fromarray(plane)
            if plane.dtype == np.uint8
            else to_8_bits(plane, found.white, value_range)
            for plane, value_range in zip(planes, preprocessing.band_ranges, strict=True)
        ]
