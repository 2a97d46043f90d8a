"""Turn images from Python (Pillow images, arrays and tensors) into content that `decode` takes.

Training saves that content as a file, and prediction decodes it at once, so both see the same.
"""

import io
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
import torch
from PIL import ExifTags, Image

from finetune_app.core.errors import UserError
from finetune_app.data.images import levels
from finetune_app.data.images.decode import SIDEWAYS, turned
from finetune_app.data.images.formats import UnreadableImage, decoding, read_file
from finetune_app.data.images.preprocessing import Preprocessing

_MAX_CHANNELS = 4  # of an ordinary picture
_MAX_GUESSED_BANDS = 16  # past this, a short side could be the height as well
_STORABLE_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "CMYK")
_COLOUR_KEYS = ("icc_profile", "transparency")  # of `Image.info`
# Only for viewers, as decoding goes by content.
_EXTENSION_BY_MAGIC = {b"\x89PNG": ".png", b"\xff\xd8": ".jpg"}
_CONTROL_BYTE = re.compile(rb"[\x00-\x08]")  # which no text holds
_MAX_OVERSHOOT = 0.1  # past black and white, as bicubic resizing leaves it
_MAX_NORMALISED = 16  # standard deviations above the mean; larger floats run up to 255


def as_content(picture: Any, trained: Preprocessing) -> bytes | Image.Image:
    """An array has no tags, so it is read by the depth and bands of the training images."""
    if content := _file_content(picture):
        return content
    if isinstance(picture, Image.Image):
        if _pillow_would_lose_data(picture):
            return read_file(Path(vars(picture)["filename"]))
        try:
            with decoding():
                picture = _upright_copy(picture)
        except UnreadableImage as error:
            raise UserError(f"Cannot read {picture}: {error}") from None
        if picture.mode in _STORABLE_MODES:
            return picture
        if not levels.is_deep_grey(picture):
            return picture.convert("RGBA" if picture.has_transparency_data else "RGB")

    values = _channels_last(_as_array(picture), trained.band_count)
    _refuse_rescaled(values, trained)
    values = _in_storable_type(values, trained.is_deep)
    channels = values.shape[2]
    if values.dtype != np.uint8 or channels > _MAX_CHANNELS:
        return _as_tiff(values)
    return Image.fromarray(values[..., 0] if channels == 1 else values.copy())


def as_file(content: bytes | Image.Image) -> tuple[bytes, str]:
    """The bytes of a file that loses nothing, and its extension."""
    if isinstance(content, bytes):
        for magic, extension in _EXTENSION_BY_MAGIC.items():
            if content.startswith(magic):
                return content, extension
        return content, ".tif"
    file = io.BytesIO()
    if content.has_transparency_data:
        content.save(file, "PNG", compress_level=1)
        return file.getvalue(), ".png"
    content.save(file, "TIFF")
    return file.getvalue(), ".tif"


def is_picture(cell: Any) -> bool:
    """Whether a table's cell holds an image. A single row or column of numbers holds labels."""
    if isinstance(cell, np.ndarray | torch.Tensor):
        return sum(side > 1 for side in cell.shape) > 1
    return isinstance(cell, Image.Image) or hasattr(cell, "read") or bool(_file_content(cell))


def unstacked(array: np.ndarray | torch.Tensor, band_count: int = 0) -> list[Any]:
    """The images in an array that is one image, a stack of them, or their paths."""
    if isinstance(array, np.ndarray) and array.dtype.kind in "OUS":
        return list(array.ravel())
    if array.ndim < 3:
        return [array]
    if array.ndim > 3:
        return list(array)
    first, _, last = array.shape
    if last <= _MAX_CHANNELS or (band_count > 1 and band_count in (first, last)):
        return [array]
    if first not in (3, 4):
        return list(array)
    if isinstance(array, torch.Tensor):  # whose images have their channels first
        return [array]
    raise UserError(
        f"An array of shape {array.shape} could be one image with its channels first, or {first} "
        "grey ones. Pass [array] for one image, or list(array) for several."
    )


def are_deep(pictures: Iterable[Any]) -> bool:
    """Whether these training images need over 8 bits. One dark image would not show it."""
    float_maxima = []
    for picture in pictures:
        is_plain = isinstance(picture, Image.Image) and not levels.is_deep_grey(picture)
        if is_plain or _file_content(picture):
            continue
        values = _as_array(picture)
        if values.dtype in (np.uint8, bool):
            continue
        pixels = _in_8_bits(values)
        if pixels is None:
            return True
        if values.dtype.kind == "f":
            float_maxima.append(int(pixels.max()))
    return max(float_maxima, default=255) < 128  # rounding would flatten so faint a signal


def _file_content(cell: Any) -> bytes | None:
    """An encoded image: its bytes, an open file, or Parquet's pair of bytes and path."""
    content: Any = cell.get("bytes") if isinstance(cell, dict) else cell
    if hasattr(content, "read") and not isinstance(content, io.TextIOBase):
        if getattr(content, "seekable", bool)():
            content.seek(0)  # it may have just been written, or read before
        content = content.read()
    if isinstance(content, bytes | bytearray | memoryview) and _CONTROL_BYTE.search(content):
        return bytes(content)
    return None  # labels are text


def _pillow_would_lose_data(image: Image.Image) -> bool:
    """A file that was only opened may have bands, pages or bits that loading would drop."""
    is_only_opened = getattr(image, "tile", None) and getattr(image, "filename", "")
    may_have_more = image.format == "TIFF" or levels.is_deep_colour(image)
    return bool(is_only_opened and may_have_more and image.tell() == 0)


def _upright_copy(image: Image.Image) -> Image.Image:
    """The copy drops the tags of its file, which go stale when an image is edited."""
    copy = image.copy()  # which loads the image: threads must not do that at once
    exif = image.getexif()
    orientation = exif.get(ExifTags.Base.Orientation, 1)
    copy.info = {key: image.info[key] for key in _COLOUR_KEYS if key in image.info}
    is_edited = image.format is None
    if is_edited and orientation in SIDEWAYS and _is_turned_already(image, exif):
        return copy
    return turned(copy, orientation)


def _is_turned_already(image: Image.Image, exif: Image.Exif) -> bool:
    """Whether its sides have changed places since the camera stated them."""
    camera = exif.get_ifd(ExifTags.IFD.Exif)
    width = camera.get(ExifTags.Base.ExifImageWidth) or exif.get(ExifTags.Base.ImageWidth)
    height = camera.get(ExifTags.Base.ExifImageHeight) or exif.get(ExifTags.Base.ImageLength)
    if not (isinstance(width, int) and isinstance(height, int) and width != height):
        return False
    return math.isclose(image.width * width, image.height * height, rel_tol=0.02)


def _as_array(picture: Any) -> np.ndarray:
    if isinstance(picture, torch.Tensor):
        tensor = picture.detach().cpu()
        if tensor.is_floating_point():
            tensor = tensor.float()  # NumPy has no bfloat16
        picture = tensor.numpy()
    if not isinstance(picture, np.ndarray | Image.Image):
        raise UserError(
            "An image is a path, an image file's bytes, a file opened with 'rb', a PIL image, an "
            f"array or a tensor, not {str(picture)[:60]}."
        )
    values = np.asarray(picture)
    if values.dtype.kind not in "buif" or not values.size:
        raise UserError(f"An array of {values.dtype} and shape {values.shape} is no image.")
    return values


def _channels_last(values: np.ndarray, band_count: int) -> np.ndarray:
    if values.ndim == 4 and len(values) == 1:  # a batch of one
        values = values[0]
    if values.ndim == 2:
        return values[..., None]
    if values.ndim == 3:
        first, middle, last = values.shape
        if last == band_count or (last <= _MAX_CHANNELS and first != band_count):
            return values
        if first == band_count or first <= _MAX_CHANNELS:
            return values.transpose(1, 2, 0)
        if last <= _MAX_GUESSED_BANDS < min(first, middle):
            return values
        if first <= _MAX_GUESSED_BANDS < min(middle, last):
            return values.transpose(1, 2, 0)
    raise UserError(
        f"Cannot tell the height, width and channels of an image of shape {values.shape}. Give "
        "(height, width), with any channels first or last, or the path of a TIFF for many bands."
    )


def _refuse_rescaled(values: np.ndarray, trained: Preprocessing) -> None:
    """In a range of many levels, floats from 0 to 1 would all be one shade."""
    ranges = [ends for ends in trained.band_ranges if not isinstance(ends, str)]
    if not (trained.is_deep and ranges and values.dtype.kind == "f"):
        return
    are_wide = all(white - black > 255 for black, white in ranges)
    if are_wide and 0 <= values.min() < values.max() <= 1:
        black, white = ranges[0]
        raise UserError(
            f"An image has floats from 0 to 1, and the model learned from values of {black:g} to "
            f"{white:g}. Give the values as they were measured, without scaling them."
        )


def _in_storable_type(values: np.ndarray, trained_deep: bool | None) -> np.ndarray:
    """In a type that files have. A wide type alone says nothing: NumPy's default is int64."""
    if values.dtype == np.uint8:
        return values
    if values.dtype == bool:
        return values.astype(np.uint8) * np.uint8(255)

    is_16_bit = values.dtype.kind == "u" and values.itemsize == 2
    is_grey_float = values.dtype.kind == "f" and values.shape[2] == 1
    may_be_deep = trained_deep
    if trained_deep is None:
        may_be_deep = is_16_bit or is_grey_float
    if not may_be_deep:
        pixels = _in_8_bits(values)
        if pixels is not None:
            return pixels

    low = values.min()
    high = values.max()
    if trained_deep is False and not is_16_bit:
        pixels = _rounded_to_8_bits(values)
        if pixels is None:
            raise UserError(
                f"An image of {values.dtype} has values from {low:g} to {high:g}, and the model "
                "learned from images of 8 bits. Give values from 0 to 255, or floats from 0 to 1, "
                "without normalising them."
            )
        return pixels

    if values.dtype.kind != "f":
        for dtype in (np.uint16, np.int32):
            if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max:
                return values.astype(dtype)
    return values.astype(np.float32)


def _in_8_bits(values: np.ndarray) -> np.ndarray | None:
    """For floats from 0 to 1, and for whole numbers from 0 to 255."""
    if not (values.min() >= 0 and values.max() <= 255):  # NaN fails both
        return None
    if values.dtype.kind == "f" and values.max() <= 1:
        return np.rint(values.astype(np.float32) * 255).astype(np.uint8)
    pixels = values.astype(np.uint8)
    return pixels if np.array_equal(pixels, values) else None


def _rounded_to_8_bits(values: np.ndarray) -> np.ndarray | None:
    """For floats that were resized or filtered, and so lie between the levels or just past them."""
    if values.dtype.kind != "f":
        return None
    white = 255 if values.max() > _MAX_NORMALISED else 1
    shades = values.astype(np.float32) / white
    is_in_range = shades.min() >= -_MAX_OVERSHOOT and shades.max() <= 1 + _MAX_OVERSHOOT
    if not is_in_range:  # as with any NaN
        return None
    return np.rint(shades.clip(0, 1) * 255).astype(np.uint8)


def _as_tiff(values: np.ndarray) -> bytes:
    file = io.BytesIO()
    channels = values.shape[2]
    if channels == 1:
        tifffile.imwrite(file, values[..., 0], photometric="minisblack", metadata=None)
    else:
        photometric = "rgb" if channels == 3 else "minisblack"
        tifffile.imwrite(
            file, values, photometric=photometric, planarconfig="contig", metadata=None
        )
    return file.getvalue()
