"""TIFF files, through tifffile: ordinary pictures, and stacks of bands or pages.

`count_stacked` tells the two apart. A picture opens as a `TiffPicture`, and `read_tiff` reads any
file as bands. A file that cannot be read raises ValueError with the reason.
"""

import io
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from PIL import ExifTags, Image
from tifffile import (
    COMPRESSION,
    EXTRASAMPLE,
    PHOTOMETRIC,
    PLANARCONFIG,
    TiffFile,
    TiffPage,
    TiffPageSeries,
)

from finetune_app.data.images.dicom import is_dicom

MAX_BANDS = 512
MAX_VALUES = 2_000_000_000

_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_GREY_SPACES = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
# Stored models take one band of these types as a picture, and of any other type as a band.
_GREY_PICTURE_TYPES = ("bool", "uint8", "uint16", "int16", "uint32", "int32", "float32")
_PILLOW_MODES: dict[int, str] = {
    PHOTOMETRIC.MINISBLACK: "L",
    PHOTOMETRIC.MINISWHITE: "L",
    PHOTOMETRIC.RGB: "RGB",
    PHOTOMETRIC.PALETTE: "RGB",
    PHOTOMETRIC.YCBCR: "RGB",
    PHOTOMETRIC.SEPARATED: "CMYK",
    PHOTOMETRIC.CIELAB: "LAB",
}
_JPEG_COMPRESSIONS = (
    COMPRESSION.OJPEG,
    COMPRESSION.JPEG,
    COMPRESSION.ALT_JPEG,
    COMPRESSION.JPEG_LOSSY,
)
# The no-data value is stored as text, often with fewer digits than a float has.
_NO_DATA_TOLERANCE = 2e-6

# They would log each odd tag of each file, and without the file's name.
logging.getLogger("tifffile").setLevel(logging.CRITICAL)
logging.getLogger("imagecodecs").setLevel(logging.CRITICAL)


@dataclass(frozen=True)
class Bands:
    """An image's values as they are stored."""

    values: np.ndarray  # (height, width, bands), with NaN where the file says that it has no data
    white: float  # by its bit depth
    orientation: int = 1  # as in EXIF
    has_alpha: bool = False  # whether the file calls its last band transparency


def is_tiff(content: bytes) -> bool:
    """The free bytes that begin a DICOM file may make it a TIFF too."""
    return content.startswith(_MAGIC) and not is_dicom(content)


def count_stacked(content: bytes) -> int:
    """How many bands the file has, by its tags alone, or 0 if it is an ordinary picture."""
    with _open_arrays(content) as arrays:
        first = arrays[0]
        is_one_page = len(arrays) == 1 and first.stored.size == first.page.size
        if is_one_page and _is_picture(first.page):
            return 0
        return sum(array.band_count for array in arrays)


def read_tiff(content: bytes) -> Bands:
    """The bands of each page, one page after the other."""
    with _open_arrays(content) as arrays:
        count = sum(array.band_count for array in arrays)
        if count > MAX_BANDS:
            raise ValueError(f"has {count} bands or pages, and the limit is {MAX_BANDS}")
        if count * math.prod(arrays[0].size) > MAX_VALUES:
            raise ValueError(f"over the limit of {MAX_VALUES:,} values in all bands")
        values = np.dstack([_blank_gaps(*array.read()) for array in arrays])
        page = arrays[0].page
        has_alpha = any(extra != EXTRASAMPLE.UNSPECIFIED for extra in page.extrasamples)
        return Bands(values, _white(page), _orientation(page), has_alpha)


def white_level(bits: Any, max_sample_value: Any) -> float:
    """From the tags BitsPerSample and MaxSampleValue, which may have a value for each band."""
    stated_white = np.max(max_sample_value)
    # Some writers put the brightest pixel in that tag, so it counts only if it is a bit depth.
    if stated_white in (2**10 - 1, 2**12 - 1, 2**14 - 1):
        return float(stated_white)
    depth = min(int(np.max(bits)), 16)
    return float(2**depth - 1)


class TiffPicture(Image.Image):
    """A TIFF of one picture. As with Pillow's own formats, it is decoded when first used."""

    format = "TIFF"

    def __init__(self, content: bytes) -> None:
        super().__init__()
        self._content = content
        with _open_arrays(content) as [array]:
            page = array.page
            if page.photometric not in _PILLOW_MODES:
                raise ValueError(f"a TIFF in the colour space {page.photometric!r}")
            mode = _PILLOW_MODES[page.photometric]
            self._colour_count = Image.getmodebands(mode)
            self._is_premultiplied = EXTRASAMPLE.ASSOCALPHA in page.extrasamples
            self.has_extra_band = array.band_count > self._colour_count
            self.is_deep = page.bitspersample > 8
            self.white = _white(page)
            if self.has_extra_band and EXTRASAMPLE.UNSPECIFIED not in page.extrasamples:
                mode += "A"
            self._mode = "F" if self.is_deep and mode == "L" else mode
            height, width = array.size
            self._size = (width, height)
            self.info["icc_profile"] = page.iccprofile
            self.getexif()[ExifTags.Base.Orientation] = _orientation(page)

    @cached_property
    def values(self) -> np.ndarray:
        """(height, width, channels) at the file's own depth, with NaN for no data."""
        with _open_arrays(self._content) as [array]:
            stored, gaps = array.read()
        colours = stored[..., : self._colour_count]
        alpha = stored[..., self._colour_count : len(self.getbands())]
        if alpha.size and self._is_premultiplied:
            opaque = np.iinfo(stored.dtype).max
            straight = colours.astype(np.uint32) * opaque // np.maximum(alpha, 1)
            colours = straight.clip(max=opaque).astype(stored.dtype)
        colours = _blank_gaps(colours, gaps[..., : self._colour_count])
        return np.dstack([colours, alpha]) if alpha.size else colours

    def load(self) -> Any:
        if self._im is None:
            pixels = self.values
            if self.mode == "F":
                pixels = pixels.astype(np.float32, copy=False)
            elif self.is_deep:
                pixels = (np.nan_to_num(pixels) // 256).astype(np.uint8)
            else:
                del self.values  # a huge picture may not fit in memory twice
            self.im = Image.frombytes(self.mode, self.size, np.ascontiguousarray(pixels).data).im
        return super().load()


@dataclass(frozen=True)
class _Array:
    """A page, or the pages that one array was saved as."""

    stored: TiffPage | TiffPageSeries
    image_axes: tuple[int, int]  # of the rows and the columns. All other axes hold bands
    uses_palette: bool

    @property
    def page(self) -> TiffPage:
        return self.stored.keyframe

    @property
    def size(self) -> tuple[int, int]:
        """(height, width)."""
        row_axis, column_axis = self.image_axes
        return self.stored.shape[row_axis], self.stored.shape[column_axis]

    @property
    def band_count(self) -> int:
        samples = self.stored.size // math.prod(self.size)
        return samples + 2 if self.uses_palette else samples  # an index becomes three colours

    def read(self) -> tuple[np.ndarray, np.ndarray]:
        """The values as (height, width, bands), and a mask of the gaps that have no data."""
        page = self.page
        if page.dtype is None or page.dtype.kind not in "buif":
            raise ValueError(f"holds {page.dtype or 'an unknown type of'} values")
        no_data = _no_data_value(page)
        page.nodata = no_data or 0  # fills the tiles that a sparse file leaves out
        if page.photometric != PHOTOMETRIC.YCBCR:
            page.subsampling = None  # a tag that converters copy from a JPEG
        values = self.stored.asarray(maxworkers=1).reshape(self.stored.shape)
        values = np.moveaxis(values, self.image_axes, (0, 1)).reshape(*self.size, -1)

        if no_data is None:
            gaps = np.atleast_3d(False)
        elif values.dtype.kind == "f":
            gaps = np.isclose(values, no_data, rtol=_NO_DATA_TOLERANCE, atol=0)
        else:
            gaps = values == no_data
        values = _apply_palette(values, page) if self.uses_palette else _standardise(values, page)
        if values.dtype == np.uint8:  # where 0 or 255 in one band is an ordinary colour
            gaps = np.asarray(gaps.all(2, keepdims=True))
        return values, gaps


@contextmanager
def _open_arrays(content: bytes) -> Iterator[list[_Array]]:
    """The arrays of the first one's size, without thumbnails, overviews and masks."""
    # These three formats would have tifffile open the other files that their metadata names.
    with TiffFile(io.BytesIO(content), is_ome=False, is_mmstack=False, is_ndtiff=False) as file:
        pages = [page.aspage() for page in file.pages]
        if not pages:
            raise ValueError("a TIFF without a page")
        if any(_is_truncated(page, len(content)) for page in pages):
            raise ValueError("a TIFF that is truncated")
        parts: list[Any] = _described_series(file) or pages
        images = [part for part in parts if not (part.keyframe.is_reduced or part.keyframe.is_mask)]
        if not images:
            images = parts

        # In a microscope's stack, a palette only tints the measurements.
        is_microscopy = file.is_imagej or file.is_lsm or pages[0].is_ome
        is_tinted = is_microscopy and len(images) > 1
        arrays = []
        for image in images:
            uses_palette = _has_palette(image) and not is_tinted
            arrays.append(_Array(image, _image_axes(image), uses_palette))
        yield [array for array in arrays if array.size == arrays[0].size]


def _is_truncated(page: TiffPage, file_size: int) -> bool:
    """Some codecs would make up the rest. tifffile itself checks what is not compressed."""
    if page.compression == COMPRESSION.NONE:
        return False
    segments = zip(page.dataoffsets, page.databytecounts, strict=False)
    return any(offset + length > file_size for offset, length in segments)


def _described_series(file: TiffFile) -> list[TiffPageSeries]:
    """The arrays that the file describes, where its pages alone would not tell their shapes.

    tifffile stores an array's shape and axes. ImageJ and MetaMorph may store a whole stack under
    one page. Other programs copy such a description into files that it no longer fits.
    """
    if not (file.is_shaped or file.is_imagej or file.is_stk):
        return []
    try:
        series = file.series
    except (ValueError, TypeError):
        return []
    if series[0].is_truncated:  # tifffile's word for a stack under one page
        return series if series[0].nbytes <= file.filehandle.size else []
    fits_pages = sum(array.size for array in series) == sum(page.size for page in file.pages)
    return series if file.is_shaped and fits_pages else []


def _image_axes(part: TiffPage | TiffPageSeries) -> tuple[int, int]:
    """By the names that the file gives its axes. tifffile calls an unnamed one Q."""
    names = part.axes.upper()
    long_axes = [axis for axis, length in enumerate(part.shape) if length > 1]
    if [names[axis] for axis in long_axes] == ["Q", "Y", "X"]:
        # Given an array of (height, width, bands), tifffile writes a page for each row.
        first, middle, last = (part.shape[axis] for axis in long_axes)
        if last < min(first, middle) or (first == middle and last != first):
            return long_axes[0], long_axes[1]
    for row_name, column_name in (("Y", "X"), ("H", "W")):
        if row_name in names and column_name in names:
            return names.index(row_name), names.index(column_name)
    raise ValueError(f"names its axes {part.axes}, without Y and X for the rows and columns")


def _is_picture(page: TiffPage) -> bool:
    samples = page.samplesperpixel * page.imagedepth
    dtype = str(page.dtype)
    if page.photometric in _GREY_SPACES:
        if samples == 1:
            return dtype in _GREY_PICTURE_TYPES
        return samples == 2 and dtype == "uint8" and EXTRASAMPLE.UNASSALPHA in page.extrasamples
    if samples > 4:
        return False
    if dtype == "uint16":
        return page.photometric == PHOTOMETRIC.RGB and page.planarconfig == PLANARCONFIG.CONTIG
    return dtype in ("bool", "uint8")


def _has_palette(part: TiffPage | TiffPageSeries) -> bool:
    page = part.keyframe
    is_indexed = page.photometric == PHOTOMETRIC.PALETTE and page.bitspersample <= 8
    return is_indexed and page.colormap is not None and part.size == page.size


def _apply_palette(values: np.ndarray, page: TiffPage) -> np.ndarray:
    palette = np.transpose(np.asarray(page.colormap))
    if palette.max() > 255:  # some writers store 8 bits, where the standard asks for 16
        palette = palette >> 8
    colours = palette.astype(np.uint8)[values[..., 0].astype(np.uint8)]
    return np.dstack([colours, values[..., 1:]])


def _standardise(values: np.ndarray, page: TiffPage) -> np.ndarray:
    """In 8 bits or more, with black at 0, and as RGB in place of YCbCr."""
    if page.bitspersample < 8:
        shades = np.linspace(0, 255, 2**page.bitspersample).round().astype(np.uint8)
        values = shades[values.astype(np.uint8)]

    # tifffile reports white at 0 for a missing tag too, which only a fax means.
    is_stated = "PhotometricInterpretation" in page.tags or page.bitspersample == 1
    if page.photometric == PHOTOMETRIC.MINISWHITE and is_stated and values.dtype.kind == "u":
        white = 2 ** max(8, page.bitspersample) - 1
        greys = slice(-len(page.extrasamples)) if page.extrasamples else slice(None)
        values[..., greys] = white - values[..., greys]

    # The JPEG codec converts to RGB itself.
    is_jpeg = page.compression in _JPEG_COMPRESSIONS and page.planarconfig == PLANARCONFIG.CONTIG
    height, width, band_count = values.shape
    is_ycbcr = page.photometric == PHOTOMETRIC.YCBCR and not is_jpeg
    if is_ycbcr and values.dtype == np.uint8 and band_count == 3:
        picture = Image.frombytes("YCbCr", (width, height), values.tobytes())
        return np.asarray(picture.convert("RGB"))
    return values


def _no_data_value(page: TiffPage) -> float | None:
    """GDAL's tag, if the values can hold it. tifffile makes 0 of many that it should not."""
    try:
        stated = float(str(page.tags.valueof("GDAL_NODATA")).replace(",", "."))
    except ValueError:
        return None
    with np.errstate(invalid="ignore", over="ignore"):
        converted: float = np.array(stated).astype(page.dtype).item()
    return converted if isinstance(converted, float) or converted == stated else None


def _blank_gaps(values: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    """NaN in the gaps, or black in 8 bits."""
    if not gaps.any():
        return values
    blank = np.uint8(0) if values.dtype == np.uint8 else np.float32("nan")
    return np.where(gaps, blank, values)


def _white(page: TiffPage) -> float:
    if page.dtype is not None and page.dtype.kind == "f":
        return 1
    return white_level(page.bitspersample, page.tags.valueof("MaxSampleValue", 0))


def _orientation(page: TiffPage) -> int:
    return int(page.tags.valueof("Orientation", 1))
