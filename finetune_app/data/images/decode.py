"""The one decoder, for training and prediction alike."""

import hashlib
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import product

import numpy as np
from PIL import ExifTags, Image, ImageCms
from PIL.TiffImagePlugin import TiffImageFile

from finetune_app.data.images import levels
from finetune_app.data.images import levels as bands
from finetune_app.data.images.formats import UnreadableImage, decoding, opened, read_file
from finetune_app.data.images.preprocessing import Preprocessing, Range

# Colour profiles and transparency.


_LIGHT = 230  # of 255: hardly visible on white


def as_a_viewer_shows(image: Image.Image, profile: bytes | None) -> Image.Image:
    """In sRGB and opaque, as the photos were that the backbones learnt from."""
    if image.has_transparency_data:
        image = image.convert("RGBA")
    elif profile and image.mode == "P":
        image = image.convert("RGB")
    if profile and image.mode != "L" and (transform := _to_srgb(profile, image.mode)):
        image = transform.apply(image)
    if image.mode != "RGBA":
        return image
    # The colours beneath clear pixels are arbitrary, so the ground is one that shows the rest.
    visible = image.convert("L").histogram(image.getchannel("A").point(lambda a: a > 32))
    is_light = 2 * sum(visible[_LIGHT:]) > sum(visible)
    return Image.alpha_composite(
        Image.new("RGBA", image.size, "black" if is_light else "white"), image
    )


@lru_cache(maxsize=32)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for sRGB itself, and for a profile that is damaged or of other channels."""
    try:
        stated = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if (stated.profile.profile_description or "").startswith("sRGB IEC"):
            return None
        srgb = ImageCms.createProfile("sRGB")
        # Without the cache of the last pixel, threads can share it.
        shared = ImageCms.Flags.NOCACHE
        return ImageCms.buildTransform(
            stated, srgb, mode, mode.replace("CMYK", "RGB"), flags=shared
        )
    except (OSError, ImageCms.PyCMSError):
        return None


# The one decoder, for training and prediction alike.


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
# What turning upright does: the axes change places, and then some run backwards.
SIDEWAYS, MIRRORED_ACROSS, MIRRORED_DOWN = (5, 6, 7, 8), (2, 3, 6, 7), (3, 4, 7, 8)
_STRIP_PIXELS = 1_000_000
_WHOLE = -1
SKETCH_SIDE = 12
# A JPEG's preview is made from this scale, whatever the model's, so that all runs split alike.
# Models of the usual sizes decode at the same one.
_PREVIEW_DRAFT = 448


@dataclass(frozen=True)
class Decoded:
    """An image's pixels, with what the data check wants to know about it."""

    pixels: np.ndarray
    digest: int  # of the whole image, however it is stored and whatever is cropped
    size: tuple[int, int]  # upright (width, height); a large JPEG's is scaled down
    is_deep: bool  # over 8 bits
    sketch: np.ndarray  # a few grey levels of the whole image
    preview: np.ndarray | None  # all of it as a small square in RGB, if that was asked for


@dataclass(frozen=True)
class _Loaded:
    """One picture or each band, upright and in 8 bits."""

    planes: list[Image.Image]
    is_deep: bool  # whether the file had more bits
    size: tuple[int, int]  # upright and in full
    # The planes' part that it fills. A reduced JPEG is rounded up to whole pixels.
    box: tuple[float, float, float, float]
    is_jpeg: bool = False


def decode(content: bytes | Image.Image, preprocessing: Preprocessing) -> np.ndarray:
    """The upright image as uint8 RGB or bands, in `preprocessing.decoded_shape`."""
    with _loaded(content, preprocessing) as loaded:
        return _fit(loaded, preprocessing)


def examine(
    content: bytes | Image.Image, preprocessing: Preprocessing, preview_side: int = 0
) -> Decoded:
    with _loaded(content, preprocessing) as loaded:
        preview = _preview(loaded, content, preprocessing, preview_side) if preview_side else None
        return Decoded(
            pixels=_fit(loaded, preprocessing),
            digest=_pixel_digest(loaded.planes),
            size=loaded.planes[0].size,
            is_deep=loaded.is_deep,
            sketch=_sketch(loaded),
            preview=preview,
        )


def decode_with_sketch(
    content: bytes | Image.Image, preprocessing: Preprocessing
) -> tuple[np.ndarray, np.ndarray]:
    with _loaded(content, preprocessing) as loaded:
        return _fit(loaded, preprocessing), _sketch(loaded)


def _sketch(loaded: _Loaded) -> np.ndarray:
    greys = _greys(loaded, (SKETCH_SIDE, SKETCH_SIDE))
    return np.asarray(greys.mean(0), np.uint8).ravel()


def _preview(
    loaded: _Loaded, content: bytes | Image.Image, preprocessing: Preprocessing, side: int
) -> np.ndarray:
    def squashed(image: _Loaded) -> np.ndarray:
        planes = [
            plane.resize((side, side), Image.Resampling.BILINEAR, image.box, reducing_gap=2)
            for plane in image.planes[:3]
        ]
        return np.asarray(_in_colour(planes))

    reduction = round(loaded.size[0] / (loaded.box[2] - loaded.box[0]))
    wanted = max(
        scale for scale in (1, 2, 4, 8) if scale <= max(1, min(loaded.size) // _PREVIEW_DRAFT)
    )
    if not loaded.is_jpeg or reduction == wanted:
        return squashed(loaded)
    with _loaded(content, preprocessing, _PREVIEW_DRAFT) as again:
        return squashed(again)


def _in_colour(planes: list[Image.Image]) -> Image.Image:
    """The first three bands stand for colours."""
    return Image.merge("RGB", (planes * 2)[:3]) if planes[1:] else planes[0].convert("RGB")


def grey_at(
    content: bytes | Image.Image, preprocessing: Preprocessing, size: tuple[int, int]
) -> np.ndarray:
    """The whole picture in grey, or each of its bands, at this (width, height)."""
    with _loaded(content, preprocessing) as loaded:
        return _greys(loaded, size)


def _greys(loaded: _Loaded, size: tuple[int, int]) -> np.ndarray:
    greys = (plane.convert("L") for plane in loaded.planes)
    resized = (grey.resize(size, Image.Resampling.BILINEAR, loaded.box) for grey in greys)
    return np.stack(list(map(np.asarray, resized)))


def upright(content: bytes | Image.Image, preprocessing: Preprocessing) -> Image.Image:
    """The whole image in 8-bit RGB, at its own size."""
    with _loaded(content, preprocessing, _WHOLE) as loaded:
        return _in_colour(loaded.planes)


def size_of(content: bytes | Image.Image, preprocessing: Preprocessing) -> tuple[int, int]:
    """(width, height) of the upright image."""
    if preprocessing.bands:
        return upright(content, preprocessing).size
    with opened(content) as image:
        return upright_size(image)


@contextmanager
def windows_of(
    content: bytes | Image.Image, preprocessing: Preprocessing, resized: tuple[int, int]
) -> Iterator[Callable[[tuple[int, int]], np.ndarray]]:
    """Yields what gives the window at a (left, top) of the image at that (width, height)."""
    with _loaded(content, preprocessing, _WHOLE) as loaded:
        yield lambda corner: _window(loaded, resized, corner, preprocessing)


def upright_size(image: Image.Image) -> tuple[int, int]:
    """(width, height) of an opened image, without decoding it."""
    if isinstance(image, TiffImageFile) or (image.format == "PNG" and "exif" not in image.info):
        return image.size  # Pillow turns a TIFF itself, and would decode a PNG to look further
    is_turned = image.getexif().get(ExifTags.Base.Orientation) in SIDEWAYS
    return (image.height, image.width) if is_turned else image.size


def digest(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)


@contextmanager
def _loaded(
    content: bytes | Image.Image, preprocessing: Preprocessing, least: int = 0
) -> Iterator[_Loaded]:
    """`least` is the side that a JPEG may shrink to, by default twice the model's."""
    if preprocessing.bands:
        with decoding():
            found = bands.read_bands(content)
            planes = [_turned(p, found.orientation) for p in bands.as_planes(found, preprocessing)]
            size = planes[0].size
            yield _Loaded(planes, found.values.dtype != np.uint8, size, (0, 0, *size))
        return
    with opened(content) as image:
        is_deep = levels.is_deep_grey(image) or levels.is_deep_colour(image)
        # A large JPEG decodes several times faster at a fraction of its size.
        size, least = image.size, least or 2 * max(preprocessing.window_size)
        drafted = None if least == _WHOLE else image.draft(None, (least, least))
        picture, orientation = _picture(image, content, preprocessing.band_ranges[0])
        size, filled = (size, drafted[1][2:]) if drafted else (picture.size, picture.size)
        picture = _turned(picture, orientation)
        if orientation in SIDEWAYS:
            size, filled = size[::-1], filled[::-1]
        left = picture.width - filled[0] if orientation in MIRRORED_ACROSS else 0
        top = picture.height - filled[1] if orientation in MIRRORED_DOWN else 0
        box = left, top, left + filled[0], top + filled[1]
        yield _Loaded([picture], is_deep, size, box, is_jpeg=bool(drafted))


def _picture(
    image: Image.Image, content: bytes | Image.Image, value_range: Range
) -> tuple[Image.Image, int]:
    """In grey or RGB, and its orientation. Grey stays grey until it is small."""
    is_tiff = image.format == "TIFF"
    deep_colours = levels.colour_levels(image, content) if value_range != "full" else None
    image.load()  # Pillow turns a TIFF of its own upright here
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    profile = image.info.get("icc_profile")
    if levels.is_deep_grey(image):  # Pillow's own conversion clips these at 255
        image = levels.grey_to_8_bits(image, value_range)
    elif deep_colours is not None:
        scaled = levels.to_8_bits(deep_colours[..., :3], levels.stated_white(image), value_range)
        if image.mode == "RGBA":
            scaled.putalpha(image.getchannel("A"))
        image = scaled
    if is_tiff and image.mode == "RGBA" and bands.holds_data(np.asarray(image)):
        image = image.convert("RGB")
    image = as_a_viewer_shows(image, profile)
    if image.mode not in ("L", "RGB"):
        image = image.convert("L" if image.mode == "1" else "RGB")
    return image, orientation


def _turned(image: Image.Image, orientation: int) -> Image.Image:
    """Pillow's exif_transpose also rewrites the other tags, and fails on a malformed one."""
    return image.transpose(_TO_UPRIGHT[orientation]) if orientation in _TO_UPRIGHT else image


def _pixel_digest(planes: list[Image.Image]) -> int:
    """By strips, as a copy of a huge image may not fit in memory."""
    width, height = planes[0].size
    found, rows = hashlib.sha256(f"{width} {height}".encode()), max(1, _STRIP_PIXELS // width)
    for plane, top in product(planes, range(0, height, rows)):
        found.update(plane.crop((0, top, width, min(top + rows, height))).convert("RGB").tobytes())
    return digest(found.digest())


def _fit(loaded: _Loaded, preprocessing: Preprocessing) -> np.ndarray:
    """Resize, then crop or pad, on the pixel grid that timm would use."""
    resized, (left, top) = preprocessing.placement(*loaded.size)
    corners = [(left - preprocessing.margins[1], top - preprocessing.margins[0])]
    height, width = preprocessing.window_size
    for share in np.linspace(0, 1, preprocessing.windows):
        if preprocessing.windows > 1 and share != 0.5:
            spare = max(0, resized[0] - width), max(0, resized[1] - height)
            x, y = (round(share * s) if s else c for s, c in zip(spare, corners[0], strict=True))
            corners.append((x, y))
    return np.concatenate([_window(loaded, resized, corner, preprocessing) for corner in corners])


def _window(
    loaded: _Loaded,
    resized: tuple[int, int],
    corner: tuple[int, int],
    preprocessing: Preprocessing,
) -> np.ndarray:
    """The window at `corner` of the resized image, made without resizing all of it."""
    (x, y), (across, down), (height, width) = corner, resized, preprocessing.window_size
    left, top, right, bottom = max(x, 0), max(y, 0), min(x + width, across), min(y + height, down)
    x0, y0, x1, y1 = loaded.box
    box = (
        *(x0 + left * (x1 - x0) / across, y0 + top * (y1 - y0) / down),
        *(x0 + right * (x1 - x0) / across, y0 + bottom * (y1 - y0) / down),
    )
    resample = Image.Resampling[preprocessing.interpolation.upper()]
    parts = [plane.resize((right - left, bottom - top), resample, box) for plane in loaded.planes]
    part = (
        np.dstack(list(map(np.asarray, parts)))
        if parts[1:]
        else np.asarray(parts[0].convert("RGB"))
    )
    if part.shape[:2] == (height, width):
        return part
    window = np.zeros((height, width, preprocessing.channels), np.uint8)
    if preprocessing.crop_mode == "border":
        window[:] = [round(255 * mean) for mean in preprocessing.mean]
    window[top - y : bottom - y, left - x : right - x] = part
    return window
