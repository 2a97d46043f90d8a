"""Images that hold measurements rather than colours: values of over 8 bits, and bands.

The model takes 8 bits, so this module reads such values as they are stored, chooses one range for
a data set, and scales by it. An image of over 8 bits is called deep. Where a function takes
`content`, that is what the image was opened from.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, ImageOps

from finetune_app.core.errors import counted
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

_PNG_16_BIT_COLOUR = re.compile(r"RGBA?;16B")  # Pillow's raw modes
_MAX_VALUES_SAMPLED = 250_000

# At each end of an image's values, so that a few dead or hot pixels do not set the range.
_OUTLIER_SHARE = 0.0005
# Room for those, as a share of the range: a tiny hot spot may be the very thing to find.
_HEADROOM = 0.25
# Values that span less of their range than this are stretched.
_MIN_SPAN = 0.5

# An alpha band is transparency if this share of the image is nearly opaque, or quite clear.
_CUT_OUT_SHARE = 0.25
_NEARLY_OPAQUE = 0.95


@dataclass(frozen=True)
class ValueStats:
    """The values in one deep image, or in one of its bands."""

    minimum: float
    low: float  # the minimum without outliers
    high: float  # the maximum without outliers
    maximum: float
    white: float  # by its bit depth
    is_finite: bool
    window: tuple[float, float] | None = None  # the values that a DICOM file says to show


# Reading deep pictures


def is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def is_deep_colour(image: Image.Image) -> bool:
    """Of a PNG, this is known only until the image is loaded."""
    if isinstance(image, TiffPicture):
        return image.is_deep and not is_deep_grey(image)
    tiles = getattr(image, "tile", None)
    if not tiles:
        return False
    return all(_PNG_16_BIT_COLOUR.fullmatch(str(tile.args)) for tile in tiles)


def deep_colours(image: Image.Image, content: object) -> np.ndarray | None:
    """(H, W, 3 or 4) of a 16-bit colour file, of which Pillow would keep only 8 bits."""
    if not is_deep_colour(image):
        return None
    if isinstance(image, TiffPicture):
        return image.values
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


# Reading bands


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
    # It has one band more than a picture needs, which may or may not hold data.
    bands = read_bands(content)
    values = bands.values
    if values.dtype.kind == "f":  # 16 bits, with NaN for no data
        values = np.nan_to_num(values).astype(np.uint16)
    holds_data = alpha_holds_data(values) if bands.has_alpha else np.ptp(values[..., -1]) > 0
    return values.shape[2] if holds_data else 0


def alpha_holds_data(values: np.ndarray) -> bool:
    """Whether the last band is a measurement, such as infrared, although it is called alpha."""
    pixels = _thinned(values.reshape(-1, values.shape[2]))
    colours = pixels[:, :-1]
    alpha = pixels[:, -1]
    if not np.ptp(alpha):
        return False

    # Much of a cut-out is opaque or quite clear.
    opaque = np.iinfo(pixels.dtype).max if pixels.dtype.kind == "u" else 1
    opaque_count = np.sum(alpha >= _NEARLY_OPAQUE * opaque)
    if opaque_count >= _CUT_OUT_SHARE * np.count_nonzero(alpha):
        return False
    hides_colour = (alpha == 0) & colours.any(1)
    if hides_colour.mean() >= _CUT_OUT_SHARE:
        return False

    # A drawing has one colour under its clearer half.
    in_opaque_half = alpha > np.median(alpha)
    return bool(np.ptp(colours[~in_opaque_half], axis=0).any())


def read_bands(content: bytes | Image.Image) -> Bands:
    if isinstance(content, bytes) and is_tiff(content):
        with decoding():
            return read_tiff(content)
    with opened(content) as image:
        values = deep_colours(image, content)
        if values is None:
            plain_mode = {"1": "L", "P": "RGB"}.get(image.mode)
            plain = image.convert(plain_mode) if plain_mode else image
            values = np.atleast_3d(np.asarray(plain))
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        return Bands(values, stated_white(image), orientation, has_alpha=image.mode.endswith("A"))


def pick_bands(bands: Bands, numbers: tuple[int, ...], required_count: int = 0) -> list[np.ndarray]:
    """In a file with another count of bands, a band's number may mean another wavelength."""
    count = bands.values.shape[2]
    if count < max(numbers) or required_count not in (0, count):
        raise UnreadableImage(
            f"has {counted(count, 'band')} (pages count as bands), where the model takes "
            f"files of {required_count or max(numbers)}"
        )
    return [bands.values[..., number - 1] for number in numbers]


# Choosing a range


def measure_picture(image: Image.Image, content: object) -> ValueStats | None:
    """None for an image of 8 bits."""
    if is_deep_grey(image):
        values = np.asarray(image)
    else:
        colours = deep_colours(image, content)
        if colours is None:
            return None
        values = colours[..., :3]
    display = image.info.get("display")
    return measure_values(values, stated_white(image), display.window if display else None)


def measure_values(
    values: np.ndarray, white: float, window: tuple[float, float] | None = None
) -> ValueStats | None:
    """None for 8 bits, and where no value is finite."""
    if values.dtype == np.uint8:
        return None
    finite = values[np.isfinite(values)]
    if not finite.size:
        return None
    ends = [_OUTLIER_SHARE, 1 - _OUTLIER_SHARE]
    low, high = np.quantile(_thinned(finite), ends, method="nearest").tolist()
    return ValueStats(
        minimum=float(finite.min()),
        low=low,
        high=high,
        maximum=float(finite.max()),
        white=white,
        is_finite=finite.size == values.size,
        window=window,
    )


def choose_range(images: Sequence[ValueStats]) -> str | list[float]:
    """One `data.value_range` for a whole data set."""
    windows = [image.window for image in images if image.window]
    if len(windows) == len(images):
        return "depth"
    if len(windows) >= len(images) / 2:
        return _shared_window(windows) or "depth"
    if _fill_their_depth(images):
        return "depth"
    low = min(image.low for image in images)
    high = max(image.high for image in images)
    headroom = _HEADROOM * (high - low) or np.inf  # in flat images, the outliers are all there is
    black = max(low - headroom, min(image.minimum for image in images))
    white = min(high + headroom, max(image.maximum for image in images))
    if white <= black:
        white = black + 1
    return [float(black), float(white)]


def choose_band_ranges(stats_by_band: Sequence[Sequence[ValueStats]]) -> list[list[float]]:
    """Each band has its own range, as one may be far fainter than the next."""
    white = max(image.white for images in stats_by_band for image in images)
    ranges = []
    for images in stats_by_band:
        band_range = choose_range(images)
        ranges.append([0.0, float(white)] if isinstance(band_range, str) else band_range)
    return ranges


def _fill_their_depth(images: Sequence[ValueStats]) -> bool:
    """Whether the values lie within their bit depth, and span enough of it."""
    for image in images:
        if not image.is_finite or image.minimum < 0 or image.maximum > image.white:
            return False
    low = min(image.low / image.white for image in images)
    high = max(image.high / image.white for image in images)
    return high - low >= _MIN_SPAN


def _shared_window(windows: Sequence[tuple[float, float]]) -> list[float] | None:
    """One that covers them all, if they are alike. It also suits the files that state none."""
    lows, highs = np.transpose(windows)
    are_alike = np.median(highs - lows) >= _MIN_SPAN * (highs.max() - lows.min())
    return [float(lows.min()), float(highs.max())] if are_alike else None


def _thinned(values: np.ndarray) -> np.ndarray:
    """Evenly spaced rows. The step is odd, so as not to fall in with an image's even width."""
    step = (len(values) // _MAX_VALUES_SAMPLED) | 1
    return values[::step]


# Scaling to 8 bits


def as_planes(bands: Bands, preprocessing: Preprocessing) -> list[Image.Image]:
    """A grey image of 8 bits for each of the model's bands."""
    picked = pick_bands(bands, preprocessing.bands, preprocessing.band_count)
    planes = []
    for values, value_range in zip(picked, preprocessing.band_ranges, strict=True):
        if values.dtype == np.uint8:
            planes.append(Image.fromarray(values))
        else:
            planes.append(to_8_bits(values, bands.white, value_range))
    return planes


def grey_to_8_bits(image: Image.Image, value_range: Range) -> Image.Image:
    values = np.asarray(image)
    display = image.info.get("display")  # only DICOM has one
    if not display:
        return to_8_bits(values, stated_white(image), value_range)
    if isinstance(value_range, str):
        grey = to_8_bits(display.shades, 1, "depth")
    else:
        grey = to_8_bits(values, display.white, value_range)
    if display.is_inverted:
        grey = ImageOps.invert(grey)
    grey.paste(0, mask=Image.fromarray(np.isnan(values)))  # padding is black either way
    return grey


def to_8_bits(values: np.ndarray, depth_white: float, value_range: Range) -> Image.Image:
    """`depth_white` is white by the bit depth, and 1 for floats. NaN becomes black."""
    values = values.astype(np.float32)  # the one copy, on which the rest works in place
    if isinstance(value_range, str):
        black = 0.0
        white = depth_white if value_range == "depth" or depth_white == 1 else 65535
        values[np.isnan(values)] = black
        if values.min() < 0 or values.max() > white:
            raise ValueError(
                f"values outside 0 to {white:g}, so white is unknown; train with data.value_range"
            )
    else:
        black, white = value_range
        np.nan_to_num(values, copy=False, nan=black)
        values.clip(black, white, out=values)
    values -= black
    values *= 255 / (white - black)
    values.round(out=values)
    return Image.fromarray(values.astype(np.uint8))
