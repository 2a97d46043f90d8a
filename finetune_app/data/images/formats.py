"""The image formats that are read, and opening a file of one as a Pillow image."""

import io
import struct
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from PIL import Image, UnidentifiedImageError
from PIL.TiffImagePlugin import TiffImageFile

from finetune_app.core.errors import first_line
from finetune_app.data.images import dicom, tiff

FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "PPM", "JPEG2000", "TGA", "QOI")
HEIC_EXTENSIONS = frozenset((".heic", ".heif", ".hif"))
HEIC_ADVICE = "HEIC needs the heic extra: pip install pillow-heif"
READS_HEIC = find_spec("pillow_heif") is not None
EXTENSIONS = frozenset(
    (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif")
).union(
    (".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".tga", ".qoi", ".dcm", ".dicom"),
    HEIC_EXTENSIONS if READS_HEIC else (),
)
# Medium-format cameras reach about 410 megapixels by pixel shift.
MAX_PIXELS = 500_000_000

_READ_BY_PILLOW = tuple(name for name in FORMATS if name != "TIFF")
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")


class UnreadableImage(Exception):
    """The message is the reason, without the file's name."""


class UnavailableImage(UnreadableImage):
    """The fault lies with this machine or this moment, and not with the image's content."""


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UnavailableImage(error.strerror) from error


class _LiftedLimit:
    """Pillow's pixel limit is one for the process, and refuses photos that cameras take.

    So it is lifted only while some thread here has an image open.
    """

    def __init__(self) -> None:
        self._lock, self._users, self._limit = threading.Lock(), 0, Image.MAX_IMAGE_PIXELS

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                Image.MAX_IMAGE_PIXELS = self._limit


_lifted_limit = _LiftedLimit()


@contextmanager
def decoding() -> Iterator[None]:
    """Whatever goes wrong with an image in the block is `UnreadableImage`."""
    try:
        yield
    except MemoryError:
        raise UnavailableImage("too large to decode in the memory that is left") from None
    except UnidentifiedImageError:
        raise UnreadableImage(f"not one of {', '.join(FORMATS)}, DICOM") from None
    except (
        *(OSError, ValueError, SyntaxError, EOFError, TypeError, struct.error),
        RuntimeError,  # from the AVIF, HEIC and TIFF codecs
        *(LookupError, ArithmeticError, zlib.error),  # from tifffile, on damaged tags
    ) as error:
        raise UnreadableImage(first_line(error)) from error


@contextmanager
def opened(content: bytes | Image.Image) -> Iterator[Image.Image]:
    """An ordinary picture, not decoded yet. The block is one of `decoding`."""
    with decoding(), _lifted_limit:
        image = _open(content) if isinstance(content, bytes) else _reopened(content)
        if image.width * image.height > MAX_PIXELS:
            raise UnreadableImage(f"over the limit of {MAX_PIXELS // 10**6} megapixels")
        yield image


def _reopened(image: Image.Image) -> Image.Image:
    """A TIFF that the caller has only opened with Pillow is read as its file would be."""
    if not (isinstance(image, TiffImageFile) and image.tile and image.fp and image.tell() == 0):
        return image
    image.fp.seek(0)
    content = image.fp.read()
    return image if tiff.count_stacked(content) else tiff.TiffPicture(content)


def _open(content: bytes) -> Image.Image:
    if dicom.is_dicom(content):
        if not dicom.READS_DICOM:
            raise UnreadableImage(dicom.ADVICE)
        return dicom.open_dicom(content, MAX_PIXELS)
    if tiff.is_tiff(content):
        if count := tiff.count_stacked(content):
            raise UnreadableImage(
                f"has {count} band(s) or page(s) of data, where the model takes ordinary pictures. "
                "Training picks bands with data.bands"
            )
        return tiff.TiffPicture(content)
    is_heic = content[4:8] == b"ftyp" and content[8:12] in _HEIC_BRANDS
    if not is_heic or b"avif" in content[:32]:
        return Image.open(io.BytesIO(content), formats=_READ_BY_PILLOW)
    if not READS_HEIC:
        raise UnreadableImage(HEIC_ADVICE)
    from pillow_heif import HeifImageFile

    return HeifImageFile(io.BytesIO(content))
