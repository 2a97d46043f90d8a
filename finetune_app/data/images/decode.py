"""The one decoder, for training and prediction alike.

An image is first loaded: upright, in 8 bits, and as a viewer would show it. Then it is resized and
cropped or padded, as its `Preprocessing` says. `content` is a file's bytes or a Pillow image.
"""

import hashlib
import io
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from PIL import ExifTags, Image, ImageCms
from PIL.TiffImagePlugin import TiffImageFile

from finetune_app.data.images import levels
from finetune_app.data.images.formats import decoding, opened
from finetune_app.data.images.preprocessing import Preprocessing, Range

# A sketch is a grey thumbnail of the whole image, from which copies are found.
SKETCH_SIDE = 12

# By EXIF orientation.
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
SIDEWAYS = (5, 6, 7, 8)
_MIRRORED_ACROSS = (2, 3, 6, 7)
_MIRRORED_DOWN = (3, 4, 7, 8)

# A large JPEG decodes several times faster at a fraction of its size, which Pillow calls a draft.
_JPEG_REDUCTIONS = (1, 2, 4, 8)
# A preview is made from this draft, whatever the model's size, so that all runs split alike.
# Models of the usual sizes decode at the same reduction.
_PREVIEW_DRAFT_SIDE = 448
_PIXELS_HASHED_AT_ONCE = 1_000_000
# Of 255: a grey that hardly shows on white, and an alpha up to which a pixel hardly shows at all.
_LIGHT_GREY = 230
_MAX_CLEAR_ALPHA = 32


@dataclass(frozen=True)
class Decoded:
    """An image's pixels, with what the data check wants to know about it."""

    pixels: np.ndarray
    digest: int  # of the whole image, however it is stored and whatever is cropped
    size: tuple[int, int]  # upright (width, height); a large JPEG's is scaled down
    is_deep: bool  # over 8 bits
    sketch: np.ndarray
    preview: np.ndarray  # the whole image as a small RGB square, or empty if not asked for


@dataclass(frozen=True)
class _Loaded:
    """An image that is upright and in 8 bits, and not yet fitted to the model."""

    planes: list[Image.Image]  # one picture, or a grey image for each band
    is_deep: bool  # whether the file had more bits
    size: tuple[int, int]  # upright (width, height), before any draft
    # The part of the planes that the image fills. A draft is rounded up to whole pixels.
    box: tuple[float, float, float, float]
    is_jpeg: bool = False


def decode(content: bytes | Image.Image, preprocessing: Preprocessing) -> np.ndarray:
    """The upright image as uint8 RGB or bands, in `preprocessing.decoded_shape`."""
    with _load_for_model(content, preprocessing) as loaded:
        return _fit(loaded, preprocessing)


def decode_with_sketch(
    content: bytes | Image.Image, preprocessing: Preprocessing
) -> tuple[np.ndarray, np.ndarray]:
    with _load_for_model(content, preprocessing) as loaded:
        return _fit(loaded, preprocessing), _sketch(loaded)


def examine(
    content: bytes | Image.Image, preprocessing: Preprocessing, preview_side: int = 0
) -> Decoded:
    with _load_for_model(content, preprocessing) as loaded:
        return Decoded(
            pixels=_fit(loaded, preprocessing),
            digest=_pixel_digest(loaded.planes),
            size=loaded.planes[0].size,
            is_deep=loaded.is_deep,
            sketch=_sketch(loaded),
            preview=_preview(loaded, content, preprocessing, preview_side),
        )


def grey_at(
    content: bytes | Image.Image, preprocessing: Preprocessing, size: tuple[int, int]
) -> np.ndarray:
    """The whole picture in grey, or each of its bands, at this (width, height)."""
    with _load_for_model(content, preprocessing) as loaded:
        return _greys(loaded, size)


def upright(content: bytes | Image.Image, preprocessing: Preprocessing) -> Image.Image:
    """The whole image in 8-bit RGB, at its own size."""
    with _load(content, preprocessing) as loaded:
        return _in_colour(loaded.planes)


@contextmanager
def windows_of(
    content: bytes | Image.Image, preprocessing: Preprocessing, resized: tuple[int, int]
) -> Iterator[Callable[[tuple[int, int]], np.ndarray]]:
    """Yields a function from a (left, top) to the window there, in the image at size `resized`."""
    with _load(content, preprocessing) as loaded:
        yield lambda corner: _window(loaded, resized, corner, preprocessing)


def size_of(content: bytes | Image.Image, preprocessing: Preprocessing) -> tuple[int, int]:
    """(width, height) of the upright image."""
    if preprocessing.bands:
        return upright(content, preprocessing).size
    with opened(content) as image:
        return upright_size(image)


def upright_size(image: Image.Image) -> tuple[int, int]:
    """(width, height) of an opened image, without decoding it."""
    if isinstance(image, TiffImageFile):  # Pillow turns it itself
        return image.size
    if image.format == "PNG" and "exif" not in image.info:  # Pillow would decode it to look further
        return image.size
    is_sideways = image.getexif().get(ExifTags.Base.Orientation) in SIDEWAYS
    return (image.height, image.width) if is_sideways else image.size


def digest(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)


def _load_for_model(
    content: bytes | Image.Image, preprocessing: Preprocessing
) -> AbstractContextManager[_Loaded]:
    return _load(content, preprocessing, draft_side=2 * max(preprocessing.window_size))


@contextmanager
def _load(
    content: bytes | Image.Image, preprocessing: Preprocessing, draft_side: int | None = None
) -> Iterator[_Loaded]:
    """A JPEG may shrink down to `draft_side`. Errors in the block become `UnreadableImage` too."""
    if preprocessing.bands:
        with decoding():
            yield _load_bands(content, preprocessing)
    else:
        with opened(content) as image:
            yield _load_picture(image, content, preprocessing.band_ranges[0], draft_side)


def _load_bands(content: bytes | Image.Image, preprocessing: Preprocessing) -> _Loaded:
    bands = levels.read_bands(content)
    planes = [turned(plane, bands.orientation) for plane in levels.as_planes(bands, preprocessing)]
    width, height = planes[0].size
    is_deep = bands.values.dtype != np.uint8
    return _Loaded(planes, is_deep, (width, height), box=(0, 0, width, height))


def _load_picture(
    image: Image.Image, content: bytes | Image.Image, value_range: Range, draft_side: int | None
) -> _Loaded:
    is_deep = levels.is_deep_grey(image) or levels.is_deep_colour(image)
    size = image.size
    draft = image.draft(None, (draft_side, draft_side)) if draft_side else None
    picture = _grey_or_rgb(image, content, value_range)
    # Read it only now: Pillow turns a TIFF upright as it loads it, and drops the tag.
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)

    if draft:
        _, (_, _, filled_width, filled_height) = draft
        filled = (filled_width, filled_height)
    else:
        size = picture.size
        filled = picture.size
    picture = turned(picture, orientation)
    if orientation in SIDEWAYS:
        size = size[::-1]
        filled = filled[::-1]
    left = picture.width - filled[0] if orientation in _MIRRORED_ACROSS else 0
    top = picture.height - filled[1] if orientation in _MIRRORED_DOWN else 0
    box = (left, top, left + filled[0], top + filled[1])
    return _Loaded([picture], is_deep, size, box, is_jpeg=bool(draft))


def turned(image: Image.Image, orientation: int) -> Image.Image:
    """Pillow's exif_transpose also rewrites the other tags, and fails on a malformed one."""
    return image.transpose(_TO_UPRIGHT[orientation]) if orientation in _TO_UPRIGHT else image


def _grey_or_rgb(
    image: Image.Image, content: bytes | Image.Image, value_range: Range
) -> Image.Image:
    """Loads the image, and gives it in 8 bits. Grey stays grey until it is small."""
    is_tiff = image.format == "TIFF"
    deep_colours = levels.deep_colours(image, content) if value_range != "full" else None
    image.load()
    profile = image.info.get("icc_profile")
    if levels.is_deep_grey(image):  # Pillow's own conversion clips these at 255
        image = levels.grey_to_8_bits(image, value_range)
    elif deep_colours is not None:
        scaled = levels.to_8_bits(deep_colours[..., :3], levels.stated_white(image), value_range)
        if image.mode == "RGBA":
            scaled.putalpha(image.getchannel("A"))
        image = scaled
    if is_tiff and image.mode == "RGBA" and levels.alpha_holds_data(np.asarray(image)):
        image = image.convert("RGB")
    image = _as_a_viewer_shows(image, profile)
    if image.mode in ("L", "RGB"):
        return image
    return image.convert("L" if image.mode == "1" else "RGB")


def _as_a_viewer_shows(image: Image.Image, profile: bytes | None) -> Image.Image:
    """In sRGB and opaque, like the photos that the backbones learned from."""
    if image.has_transparency_data:
        image = image.convert("RGBA")
    elif profile and image.mode == "P":
        image = image.convert("RGB")
    if profile and image.mode != "L":
        transform = _to_srgb(profile, image.mode)
        if transform:
            image = transform.apply(image)
    if image.mode != "RGBA":
        return image
    # The colours beneath clear pixels are arbitrary, so the background is one that shows the rest.
    is_visible = image.getchannel("A").point(lambda alpha: alpha > _MAX_CLEAR_ALPHA)
    histogram = image.convert("L").histogram(is_visible)
    is_mostly_light = sum(histogram[_LIGHT_GREY:]) > sum(histogram) / 2
    background = Image.new("RGBA", image.size, "black" if is_mostly_light else "white")
    return Image.alpha_composite(background, image)


@lru_cache(maxsize=32)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for sRGB itself, and for a profile that is damaged or of other channels."""
    try:
        stated = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if (stated.profile.profile_description or "").startswith("sRGB IEC"):
            return None
        return ImageCms.buildTransform(
            stated,
            ImageCms.createProfile("sRGB"),
            mode,
            mode.replace("CMYK", "RGB"),
            flags=ImageCms.Flags.NOCACHE,  # without its cache of the last pixel, threads can share
        )
    except (OSError, ImageCms.PyCMSError):
        return None


def _fit(loaded: _Loaded, preprocessing: Preprocessing) -> np.ndarray:
    """Resize, then crop or pad, on the pixel grid that timm would use."""
    resized, (left, top) = preprocessing.placement(*loaded.size)
    margin_top, margin_left = preprocessing.margins
    middle_left = left - margin_left
    middle_top = top - margin_top
    corners = [(middle_left, middle_top)]
    if preprocessing.windows > 1:
        # The other windows are spread evenly from end to end.
        height, width = preprocessing.window_size
        spare_width = resized[0] - width
        spare_height = resized[1] - height
        for share in np.linspace(0, 1, preprocessing.windows):
            if share != 0.5:
                x = round(share * spare_width) if spare_width > 0 else middle_left
                y = round(share * spare_height) if spare_height > 0 else middle_top
                corners.append((x, y))
    return np.concatenate([_window(loaded, resized, corner, preprocessing) for corner in corners])


def _window(
    loaded: _Loaded,
    resized: tuple[int, int],
    corner: tuple[int, int],
    preprocessing: Preprocessing,
) -> np.ndarray:
    """The window at `corner` of the resized image, made without resizing all of it."""
    x, y = corner
    resized_width, resized_height = resized
    height, width = preprocessing.window_size

    # The part of the window that the resized image covers, and where that lies in the planes.
    left = max(x, 0)
    top = max(y, 0)
    right = min(x + width, resized_width)
    bottom = min(y + height, resized_height)
    x0, y0, x1, y1 = loaded.box
    box = (
        x0 + left * (x1 - x0) / resized_width,
        y0 + top * (y1 - y0) / resized_height,
        x0 + right * (x1 - x0) / resized_width,
        y0 + bottom * (y1 - y0) / resized_height,
    )

    resample = Image.Resampling[preprocessing.interpolation.upper()]
    planes = [plane.resize((right - left, bottom - top), resample, box) for plane in loaded.planes]
    if len(planes) > 1:
        covered = np.dstack([np.asarray(plane) for plane in planes])
    else:
        covered = np.asarray(planes[0].convert("RGB"))
    if covered.shape[:2] == (height, width):
        return covered

    window = np.zeros((height, width, preprocessing.channels), np.uint8)
    if preprocessing.crop_mode == "border":
        window[:] = preprocessing.mean_colour
    window[top - y : bottom - y, left - x : right - x] = covered
    return window


def _sketch(loaded: _Loaded) -> np.ndarray:
    greys = _greys(loaded, (SKETCH_SIDE, SKETCH_SIDE))
    return np.asarray(greys.mean(0), np.uint8).ravel()


def _greys(loaded: _Loaded, size: tuple[int, int]) -> np.ndarray:
    greys = []
    for plane in loaded.planes:
        grey = plane.convert("L").resize(size, Image.Resampling.BILINEAR, loaded.box)
        greys.append(np.asarray(grey))
    return np.stack(greys)


def _preview(
    loaded: _Loaded, content: bytes | Image.Image, preprocessing: Preprocessing, side: int
) -> np.ndarray:
    """Decodes a JPEG again if the model's draft is not the preview's."""
    if not side:
        return np.zeros((0, 0, 3), np.uint8)
    left, _, right, _ = loaded.box
    reduction = round(loaded.size[0] / (right - left))
    max_reduction = max(1, min(loaded.size) // _PREVIEW_DRAFT_SIDE)
    wanted_reduction = max(factor for factor in _JPEG_REDUCTIONS if factor <= max_reduction)
    if not loaded.is_jpeg or reduction == wanted_reduction:
        return _squashed(loaded, side)
    with _load(content, preprocessing, _PREVIEW_DRAFT_SIDE) as reloaded:
        return _squashed(reloaded, side)


def _squashed(loaded: _Loaded, side: int) -> np.ndarray:
    planes = [
        plane.resize((side, side), Image.Resampling.BILINEAR, loaded.box, reducing_gap=2)
        for plane in loaded.planes[:3]
    ]
    return np.asarray(_in_colour(planes))


def _in_colour(planes: list[Image.Image]) -> Image.Image:
    """The first three bands stand for colours. Of two, the first is used again."""
    if len(planes) == 1:
        return planes[0].convert("RGB")
    return Image.merge("RGB", [planes[channel % len(planes)] for channel in range(3)])


def _pixel_digest(planes: list[Image.Image]) -> int:
    """By strips, as a copy of a huge image may not fit in memory."""
    width, height = planes[0].size
    strip_height = max(1, _PIXELS_HASHED_AT_ONCE // width)
    hasher = hashlib.sha256(f"{width} {height}".encode())
    for plane in planes:
        for top in range(0, height, strip_height):
            strip = plane.crop((0, top, width, min(top + strip_height, height)))
            hasher.update(strip.convert("RGB").tobytes())
    return digest(hasher.digest())
