"""The one decoder, for training and prediction alike."""

import hashlib
from dataclasses import dataclass

import numpy as np
from PIL import ExifTags, Image

from finetune_app.data import colours, levels
from finetune_app.data.formats import UnreadableImage, opened, read_file
from finetune_app.data.preprocessing import Preprocessing

__all__ = ["Decoded", "UnreadableImage", "decode", "digest", "examine", "read_file", "upright"]

_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_STRIP_PIXELS = 1_000_000
SKETCH_SIDE = 12


@dataclass(frozen=True)
class Decoded:
    """An image's pixels, with what the data check wants to know about it."""

    pixels: np.ndarray
    digest: int  # of the whole image, however it is stored and whatever is cropped
    size: tuple[int, int]  # upright (width, height); a large JPEG's is scaled down
    is_deep: bool  # over 8 bits
    sketch: np.ndarray  # a few grey levels of the whole image


def decode(content: bytes | Image.Image, preprocessing: Preprocessing) -> np.ndarray:
    """The upright image as uint8 RGB, in `preprocessing.decoded_shape`."""
    with opened(content) as image:
        return _fit(_load(image, content, preprocessing, reduced=True), preprocessing)


def examine(content: bytes | Image.Image, preprocessing: Preprocessing) -> Decoded:
    with opened(content) as image:
        is_deep = levels.is_deep_grey(image) or levels.is_deep_colour(image)
        whole = _load(image, content, preprocessing, reduced=True)
        sketch = _grey(whole, (SKETCH_SIDE, SKETCH_SIDE)).ravel()
        return Decoded(
            _fit(whole, preprocessing), _pixel_digest(whole), whole.size, is_deep, sketch
        )


def grey_at(
    content: bytes | Image.Image, preprocessing: Preprocessing, size: tuple[int, int]
) -> np.ndarray:
    """The whole image in grey, at this (width, height)."""
    with opened(content) as image:
        return _grey(_load(image, content, preprocessing, reduced=True), size)


def _grey(image: Image.Image, size: tuple[int, int]) -> np.ndarray:
    return np.asarray(image.convert("L").resize(size, Image.Resampling.BILINEAR))


def upright(content: bytes | Image.Image, preprocessing: Preprocessing) -> Image.Image:
    """The whole image in 8-bit RGB, at its own size."""
    with opened(content) as image:
        return _load(image, content, preprocessing, reduced=False).convert("RGB")


def upright_size(image: Image.Image) -> tuple[int, int]:
    """(width, height) of an opened image, without decoding it."""
    if image.format == "TIFF" or (image.format == "PNG" and "exif" not in image.info):
        return image.size  # a TIFF's is upright already, and a PNG would decode to look further
    is_turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return (image.height, image.width) if is_turned else image.size


def digest(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)


def _load(
    image: Image.Image, content: bytes | Image.Image, preprocessing: Preprocessing, reduced: bool
) -> Image.Image:
    """Upright, in 8-bit grey or RGB. Grey stays grey until it is small."""
    if reduced:  # a large JPEG decodes several times faster at a fraction of its size
        image.draft(None, (2 * max(preprocessing.window_size),) * 2)
    value_range = preprocessing.value_range
    is_deep_colour = levels.is_deep_colour(image)
    image.load()  # turns a TIFF upright by itself
    # Pillow's exif_transpose also rewrites the other tags, and fails on a malformed one.
    turn = _TO_UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    profile = image.info.get("icc_profile")
    if levels.is_deep_grey(image):  # Pillow's own conversion clips these at 255
        image = levels.to_8_bits(np.asarray(image), image, value_range)
    elif is_deep_colour and isinstance(content, bytes) and value_range != "full":
        scaled = levels.to_8_bits(levels.colour_levels(image, content), image, value_range)
        if image.mode == "RGBA":
            scaled.putalpha(image.getchannel("A"))
        image = scaled
    image = colours.as_a_viewer_shows(image, profile)
    if image.mode not in ("L", "RGB"):
        image = image.convert("L" if image.mode == "1" else "RGB")
    return image if turn is None else image.transpose(turn)


def _pixel_digest(image: Image.Image) -> int:
    """By strips, as a copy of a huge image may not fit in memory."""
    width, height = image.size
    found, rows = hashlib.sha256(f"{width} {height}".encode()), max(1, _STRIP_PIXELS // width)
    for top in range(0, height, rows):
        found.update(image.crop((0, top, width, min(top + rows, height))).convert("RGB").tobytes())
    return digest(found.digest())


def _fit(image: Image.Image, preprocessing: Preprocessing) -> np.ndarray:
    """Resize, then crop or pad, on the pixel grid that timm would use."""
    resized, (left, top) = preprocessing.placement(*image.size)
    corners = [(left - preprocessing.margins[1], top - preprocessing.margins[0])]
    height, width = preprocessing.window_size
    for share in np.linspace(0, 1, preprocessing.windows):
        if preprocessing.windows > 1 and share != 0.5:
            spare = max(0, resized[0] - width), max(0, resized[1] - height)
            x, y = (round(share * s) if s else c for s, c in zip(spare, corners[0], strict=True))
            corners.append((x, y))
    return np.concatenate([_window(image, resized, corner, preprocessing) for corner in corners])


def _window(
    image: Image.Image,
    resized: tuple[int, int],
    corner: tuple[int, int],
    preprocessing: Preprocessing,
) -> np.ndarray:
    """The window at `corner` of the resized image, made without resizing all of it."""
    (x, y), (across, down), (height, width) = corner, resized, preprocessing.window_size
    left, top, right, bottom = max(x, 0), max(y, 0), min(x + width, across), min(y + height, down)
    box = (
        *(left * image.width / across, top * image.height / down),
        *(right * image.width / across, bottom * image.height / down),
    )
    resample = Image.Resampling[preprocessing.interpolation.upper()]
    part = image.resize((right - left, bottom - top), resample, box).convert("RGB")
    if part.size == (width, height):
        return np.asarray(part)
    window = np.zeros((height, width, 3), np.uint8)
    if preprocessing.crop_mode == "border":
        window[:] = [round(255 * mean) for mean in preprocessing.mean]
    window[top - y : bottom - y, left - x : right - x] = np.asarray(part)
    return window
