"""The one decoder, for training and prediction alike."""

import io
import struct
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from finetune_app.data.preprocessing import Preprocessing
from finetune_app.runtime.errors import first_line

FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF")
EXTENSIONS = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif"}
# Medium-format cameras reach about 410 megapixels by pixel shift.
MAX_PIXELS = 500_000_000
# Pillow's own limit would warn about ordinary 100-megapixel photos.
Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS or 0, MAX_PIXELS)

_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class UnreadableImage(Exception):
    """The message is the reason, without the file's name."""


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UnreadableImage(error.strerror) from error


def decode(content: bytes | Image.Image, preprocessing: Preprocessing) -> np.ndarray:
    """The upright image as a uint8 RGB square, `preprocessing.resize` pixels wide."""
    too_large = UnreadableImage(f"over the limit of {MAX_PIXELS // 10**6} megapixels")
    try:
        image = content
        if isinstance(image, bytes):
            image = Image.open(io.BytesIO(image), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise too_large
        # A large JPEG decodes several times faster at a fraction of its size.
        image.draft(None, (2 * preprocessing.resize,) * 2)
        image.load()  # turns a TIFF upright by itself
        # Pillow's exif_transpose also rewrites the other tags, and fails on a malformed one.
        turn = _TO_UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
        if turn is not None:
            image = image.transpose(turn)
        return np.asarray(_square(_to_rgb(image), preprocessing))
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise UnreadableImage(f"not one of {', '.join(FORMATS)}") from None
    except (OSError, ValueError, SyntaxError, EOFError, TypeError, struct.error) as error:
        raise UnreadableImage(first_line(error)) from error


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode[0] in "IF":  # Pillow's own conversion clips these at 255
        levels = np.asarray(image, dtype=np.float32)
        white = 1 if image.mode == "F" else 65535
        if not (levels.min() >= 0 and levels.max() <= white):
            raise ValueError(f"32-bit grey values outside 0 to {white}, so white is unknown")
        image = Image.fromarray((levels * (255 / white)).round().astype(np.uint8))
    if image.has_transparency_data:  # as a viewer shows it; the colours beneath are arbitrary
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _square(image: Image.Image, preprocessing: Preprocessing) -> Image.Image:
    """Resize the short side and keep the middle, on the pixel grid that torchvision would use."""
    side, resample = preprocessing.resize, Image.Resampling[preprocessing.interpolation.upper()]
    if preprocessing.crop_mode == "squash":
        return image.resize((side, side), resample)

    def window(length: int) -> tuple[float, float]:
        resized = int(side * length / min(image.size))
        start = round((resized - preprocessing.image_size) / 2) - preprocessing.margin
        return start * length / resized, (start + side) * length / resized

    (left, right), (top, bottom) = window(image.width), window(image.height)
    return image.resize((side, side), resample, box=(left, top, right, bottom))
