"""Images as bands of measurements, in place of colours to look at."""

import numpy as np
from PIL import ExifTags, Image

from finetune_app.data import levels
from finetune_app.data.formats import UnreadableImage, decoding, opened
from finetune_app.data.preprocessing import Preprocessing
from finetune_app.data.tiff import Bands, TiffPicture, count_stacked, is_tiff, read_tiff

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
        values = levels.colour_levels(image, content)
        if values is None:
            plain = {"1": "L", "P": "RGB"}.get(image.mode)
            values = np.atleast_3d(np.asarray(image.convert(plain) if plain else image))
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        return Bands(values, levels.stated_white(image), orientation, image.mode[-1] == "A")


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
            else levels.to_8_bits(plane, found.white, value_range)
            for plane, value_range in zip(planes, preprocessing.band_ranges, strict=True)
        ]
