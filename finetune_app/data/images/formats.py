"""The image formats that are read, and opening a file of one as a Pillow image."""

import io
import struct
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from zipfile import BadZipFile, ZipFile

from PIL import Image, UnidentifiedImageError
from PIL.TiffImagePlugin import TiffImageFile

from finetune_app.core.errors import first_line
from finetune_app.data.images import dicom, tiff

FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "PPM", "JPEG2000", "TGA", "QOI")
_READ_BY_PILLOW = tuple(name for name in FORMATS if name != "TIFF")

READS_HEIC = find_spec("pillow_heif") is not None
HEIC_ADVICE = "HEIC needs the heic extra: pip install pillow-heif"
HEIC_EXTENSIONS = frozenset((".heic", ".heif", ".hif"))
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")

EXTENSIONS = frozenset({
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif",
    ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".tga", ".qoi", ".dcm", ".dicom",
})  # fmt: skip
if READS_HEIC:
    EXTENSIONS |= HEIC_EXTENSIONS

# Medium-format cameras reach about 410 megapixels by pixel shift.
MAX_PIXELS = 500_000_000

# What decoders raise on a damaged file.
_DECODING_ERRORS = (
    OSError,
    ValueError,
    SyntaxError,
    EOFError,
    TypeError,
    struct.error,
    RuntimeError,  # from the AVIF, HEIC and TIFF codecs
    LookupError,  # this and the next two from tifffile, on damaged tags
    ArithmeticError,
    zlib.error,
)

# What zipfile raises for a damaged or encrypted archive.
ZIP_ERRORS = (BadZipFile, RuntimeError, EOFError, zlib.error)


class UnreadableImage(Exception):
    """The message is the reason, without the file's name."""


class UnavailableImage(UnreadableImage):
    """The fault lies with this machine or this moment, and not with the image's content."""


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except NotADirectoryError:
        return _read_from_archive(path)
    except OSError as error:
        raise UnavailableImage(error.strerror) from error


def _read_from_archive(path: Path) -> bytes:
    """For a path such as `photos.zip/cats/1.jpg`."""
    archive = next(parent for parent in path.parents if parent.is_file())
    try:
        file, members = _open_archive(archive.resolve(), archive.stat().st_mtime_ns)
        return file.read(members[path.relative_to(archive)])
    except (OSError, KeyError, *ZIP_ERRORS) as error:
        raise UnavailableImage(f"{archive}: {first_line(error)}") from error


@lru_cache(maxsize=8)
def _open_archive(archive: Path, _modified: int) -> tuple[ZipFile, dict[Path, str]]:
    """Opening reads the whole index. Threads can share the result."""
    file = ZipFile(archive)
    return file, {Path(name.lstrip("/")): name for name in file.namelist()}  # some start with ./


@contextmanager
def opened(content: bytes | Image.Image) -> Iterator[Image.Image]:
    """An ordinary picture, not decoded yet. Errors in the block are handled as in `decoding`."""
    with decoding(), _without_pillows_limit:
        image = _open(content) if isinstance(content, bytes) else _reopen(content)
        if image.width * image.height > MAX_PIXELS:
            raise UnreadableImage(f"over the limit of {MAX_PIXELS // 10**6} megapixels")
        yield image


@contextmanager
def decoding() -> Iterator[None]:
    """Turns whatever goes wrong with an image in the block into `UnreadableImage`."""
    try:
        yield
    except MemoryError:
        raise UnavailableImage("too large to decode in the memory that is left") from None
    except UnidentifiedImageError:
        raise UnreadableImage(f"not one of {', '.join(FORMATS)}, DICOM") from None
    except _DECODING_ERRORS as error:
        raise UnreadableImage(first_line(error)) from error


def _open(content: bytes) -> Image.Image:
    if dicom.is_dicom(content):
        if not dicom.READS_DICOM:
            raise UnreadableImage(dicom.ADVICE)
        return dicom.open_dicom(content, MAX_PIXELS)
    if tiff.is_tiff(content):
        if count := tiff.count_stacked(content):
            raise UnreadableImage(
                f"has {count} bands or pages of data, where the model takes ordinary pictures. "
                "Training picks bands with data.bands"
            )
        return tiff.TiffPicture(content)
    if _is_heic(content):
        if not READS_HEIC:
            raise UnreadableImage(HEIC_ADVICE)
        from pillow_heif import HeifImageFile

        return HeifImageFile(io.BytesIO(content))
    return Image.open(io.BytesIO(content), formats=_READ_BY_PILLOW)


def _is_heic(content: bytes) -> bool:
    """AVIF has the same container, and may state one of the same brands."""
    has_brand = content[4:8] == b"ftyp" and content[8:12] in _HEIC_BRANDS
    return has_brand and b"avif" not in content[:32]


def _reopen(image: Image.Image) -> Image.Image:
    """A TIFF that the caller has opened with Pillow, but not loaded, is read as its file is."""
    if not (isinstance(image, TiffImageFile) and image.tile and image.fp and image.tell() == 0):
        return image
    image.fp.seek(0)
    content = image.fp.read()
    return image if tiff.count_stacked(content) else tiff.TiffPicture(content)


class _WithoutPillowsLimit:
    """Pillow's pixel limit refuses photos that cameras take, and is one for the whole process.

    So it is lifted only while some thread here has an image open.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open_count = 0
        self._saved_limit = Image.MAX_IMAGE_PIXELS

    def __enter__(self) -> None:
        with self._lock:
            if not self._open_count:
                self._saved_limit = Image.MAX_IMAGE_PIXELS
                Image.MAX_IMAGE_PIXELS = None
            self._open_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._open_count -= 1
            if not self._open_count:
                Image.MAX_IMAGE_PIXELS = self._saved_limit


_without_pillows_limit = _WithoutPillowsLimit()
