"""TIFFs that hold more than a picture: many bands, several pages, or any type of number."""

import io
import logging
from dataclasses import dataclass

import numpy as np
from tifffile import EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, TiffFile, TiffPage

from finetune_app.data.dicom import is_dicom

MAX_BANDS = 512
MAX_VALUES = 2_000_000_000

_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_DEEP_GREYS = ("uint16", "int16", "uint32", "int32", "float32")  # those that Pillow reads

# It would log each odd tag of each file, and without the file's name.
logging.getLogger("tifffile").setLevel(logging.CRITICAL)


@dataclass(frozen=True)
class Bands:
    """An image's values as they are stored."""

    values: np.ndarray  # (height, width, bands), with NaN where the file says that it has none
    white: float  # by its bit depth
    orientation: int = 1  # as in EXIF
    has_alpha: bool = False  # whether the file calls its last band transparency


def is_tiff(content: bytes) -> bool:
    """The free bytes that begin a DICOM file may make it a TIFF too."""
    return content.startswith(_STARTS) and not is_dicom(content)


def count_stacked(content: bytes) -> int:
    """How many bands the file has, by its tags alone, or 0 if it is a picture for Pillow."""
    with TiffFile(io.BytesIO(content)) as file:
        pages = _pages(file)
        return 0 if len(pages) == 1 and _is_picture(pages[0]) else _shape(file, pages)[2]


def read_tiff(content: bytes) -> Bands:
    """The bands of each page, one page after the other."""
    with TiffFile(io.BytesIO(content)) as file:
        first, *_ = pages = _pages(file)
        shape = _shape(file, pages)
        if shape[2] > MAX_BANDS:
            raise ValueError(f"has {shape[2]} bands or pages, and the limit is {MAX_BANDS}")
        if np.prod(shape, dtype=float) > MAX_VALUES:
            raise ValueError(f"over the limit of {MAX_VALUES:,} values in all bands")
        values = np.concatenate([_values(page) for page in pages], 2)
        if values.shape != shape:
            values = values.transpose(2, 0, 1)
        if "GDAL_NODATA" in first.tags and values.dtype != np.uint8:
            values = np.where(values == first.nodata, np.float32(np.nan), values)
        white = 1 if first.sampleformat == 3 else 2 ** min(first.bitspersample, 16) - 1
        has_alpha = any(extra != EXTRASAMPLE.UNSPECIFIED for extra in first.extrasamples)
        return Bands(values, white, int(first.tags.valueof("Orientation", 1)), has_alpha)


def _pages(file: TiffFile) -> list[TiffPage]:
    """Without thumbnails, overviews and masks."""
    pages = [page.aspage() for page in file.pages]
    if not pages:
        raise ValueError("a TIFF without a page")
    full = [page for page in pages if not (page.is_reduced or page.is_mask)] or pages
    return [page for page in full if page.shaped[2:4] == full[0].shaped[2:4]]


def _shape(file: TiffFile, pages: list[TiffPage]) -> tuple[int, int, int]:
    height, width = pages[0].shaped[2:4]
    count = sum(page.samplesperpixel * page.imagedepth for page in pages)
    # Given an array of (height, width, bands), tifffile writes a page for each row.
    is_by_rows = file.is_shaped and count == len(pages) and width < min(height, count)
    return (count, height, width) if is_by_rows else (height, width, count)


def _values(page: TiffPage) -> np.ndarray:
    values = page.asarray(squeeze=False, maxworkers=1).transpose(2, 3, 1, 0, 4)
    if values.dtype.kind not in "buif":
        raise ValueError(f"holds {values.dtype} values")
    if values.dtype.kind in "bu" and page.photometric == PHOTOMETRIC.MINISWHITE:
        values = (2**page.bitspersample - 1 - values).astype(values.dtype)
    if page.bitspersample < 8:
        values = values.astype(np.uint8) * np.uint8(255 // (2**page.bitspersample - 1))
    return values.reshape(*values.shape[:2], -1)


def _is_picture(page: TiffPage) -> bool:
    is_grey = page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
    count, kind = page.samplesperpixel, str(page.dtype)
    if is_grey and count == 1:
        return kind in ("bool", "uint8", *_DEEP_GREYS)
    if is_grey:
        return (count, kind) == (2, "uint8") and EXTRASAMPLE.UNASSALPHA in page.extrasamples
    is_plain_rgb = page.photometric == PHOTOMETRIC.RGB and page.planarconfig == PLANARCONFIG.CONTIG
    return count <= 4 and (kind in ("bool", "uint8") or (kind == "uint16" and is_plain_rgb))
