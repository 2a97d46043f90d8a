"""TIFF files, through tifffile: ordinary pictures, and stacks of bands or pages."""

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

_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_GREYS = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
# Stored models take one band of these types as a picture, and of any other type as a band.
_PICTURE_GREYS = ("bool", "uint8", "uint16", "int16", "uint32", "int32", "float32")
_MODES: dict[int, str] = {
    PHOTOMETRIC.MINISBLACK: "L",
    PHOTOMETRIC.MINISWHITE: "L",
    PHOTOMETRIC.RGB: "RGB",
    PHOTOMETRIC.PALETTE: "RGB",
    PHOTOMETRIC.YCBCR: "RGB",
    PHOTOMETRIC.SEPARATED: "CMYK",
    PHOTOMETRIC.CIELAB: "LAB",
}
_JPEG_COMPRESSIONS = (6, 7, 33007, 34892)
# The no-data value is stored as text, often with fewer digits than a float has.
_NO_DATA_TOLERANCE = 2e-6

# They would log each odd tag of each file, and without the file's name.
logging.getLogger("tifffile").setLevel(logging.CRITICAL)
logging.getLogger("imagecodecs").setLevel(logging.CRITICAL)


@dataclass(frozen=True)
class Bands:
    """An image's values as they are stored."""

    values: np.ndarray  # (height, width, bands), with NaN where the file says that it has none
    white: float  # by its bit depth
    orientation: int = 1  # as in EXIF
    has_alpha: bool = False  # whether the file calls its last band transparency


@dataclass(frozen=True)
class _Array:
    """A page, or the pages that one array was saved as."""

    stored: TiffPage | TiffPageSeries
    image_axes: tuple[int, int]  # of the rows and the columns. All others hold bands
    uses_palette: bool

    @property
    def page(self) -> TiffPage:
        return self.stored.keyframe

    @property
    def size(self) -> tuple[int, int]:
        """(height, width)."""
        rows, columns = self.image_axes
        return self.stored.shape[rows], self.stored.shape[columns]

    @property
    def band_count(self) -> int:
        samples = self.stored.size // math.prod(self.size)
        return samples + 2 if self.uses_palette else samples

    def read(self) -> tuple[np.ndarray, np.ndarray]:
        """The values as (height, width, bands), and which of them the file declares as no data."""
        page = self.page
        if page.dtype is None or page.dtype.kind not in "buif":
            raise ValueError(f"holds {page.dtype or 'an unknown type of'} values")
        no_data = _no_data(page)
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
        values = _palette_colours(values, page) if self.uses_palette else _brightness(values, page)
        if values.dtype == np.uint8:  # where 0 or 255 in one band is an ordinary colour
            gaps = np.asarray(gaps.all(2, keepdims=True))
        return values, gaps


class TiffPicture(Image.Image):
    """A TIFF of one picture. As with Pillow's own formats, it is decoded when first used."""

    format = "TIFF"

    def __init__(self, content: bytes) -> None:
        super().__init__()
        self._content = content
        with _arrays(content) as [array]:
            page = array.page
            if page.photometric not in _MODES:
                raise ValueError(f"a TIFF in the colour space {page.photometric!r}")
            mode = _MODES[page.photometric]
            self._colours = Image.getmodebands(mode)
            self._is_premultiplied = EXTRASAMPLE.ASSOCALPHA in page.extrasamples
            self.has_extra_band = array.band_count > self._colours
            self.is_deep = page.bitspersample > 8
            self.white = _white(page)
            if self.has_extra_band and EXTRASAMPLE.UNSPECIFIED not in page.extrasamples:
                mode += "A"
            self._mode = "F" if self.is_deep and mode == "L" else mode
            self._size = array.size[::-1]
            self.info["icc_profile"] = page.iccprofile
            self.getexif()[ExifTags.Base.Orientation] = _orientation(page)

    @cached_property
    def levels(self) -> np.ndarray:
        """(height, width, channels) at the file's own depth, with NaN for no data."""
        with _arrays(self._content) as [array]:
            values, gaps = array.read()
        colours = values[..., : self._colours]
        alpha = values[..., self._colours : len(self.getbands())]
        if alpha.size and self._is_premultiplied:
            opaque = np.iinfo(values.dtype).max
            straight = colours.astype(np.uint32) * opaque // np.maximum(alpha, 1)
            colours = straight.clip(max=opaque).astype(values.dtype)
        colours = _without(colours, gaps[..., : self._colours])
        return np.dstack([colours, alpha]) if alpha.size else colours

    def load(self) -> Any:
        if self._im is None:
            pixels = self.levels
            if self.mode == "F":
                pixels = pixels.astype(np.float32, copy=False)
            elif self.is_deep:
                pixels = (np.nan_to_num(pixels) // 256).astype(np.uint8)
            else:
                del self.levels  # a huge picture may not fit in memory twice
            self.im = Image.frombytes(self.mode, self.size, np.ascontiguousarray(pixels).data).im
        return super().load()


def is_tiff(content: bytes) -> bool:
    """The free bytes that begin a DICOM file may make it a TIFF too."""
    return content.startswith(_STARTS) and not is_dicom(content)


def count_stacked(content: bytes) -> int:
    """How many bands the file has, by its tags alone, or 0 if it is an ordinary picture."""
    with _arrays(content) as arrays:
        first, *others = arrays
        is_one_page = not others and first.stored.size == first.page.size
        if is_one_page and _is_picture(first.page):
            return 0
        return sum(array.band_count for array in arrays)


def read_tiff(content: bytes) -> Bands:
    """The bands of each page, one page after the other."""
    with _arrays(content) as arrays:
        first = arrays[0].page
        count = sum(array.band_count for array in arrays)
        if count > MAX_BANDS:
            raise ValueError(f"has {count} bands or pages, and the limit is {MAX_BANDS}")
        if count * math.prod(arrays[0].size) > MAX_VALUES:
            raise ValueError(f"over the limit of {MAX_VALUES:,} values in all bands")
        values = np.dstack([_without(*array.read()) for array in arrays])
        has_alpha = any(extra != EXTRASAMPLE.UNSPECIFIED for extra in first.extrasamples)
        return Bands(values, _white(first), _orientation(first), has_alpha)


def white_level(bits: Any, max_sample_value: Any) -> float:
    """From the tags BitsPerSample and MaxSampleValue, which may have a value for each band."""
    largest = np.max(max_sample_value)
    # Some writers put the brightest pixel in that tag, which is no bit depth.
    is_depth = largest in (2**10 - 1, 2**12 - 1, 2**14 - 1)
    return float(largest if is_depth else 2 ** min(int(np.max(bits)), 16) - 1)


@contextmanager
def _arrays(content: bytes) -> Iterator[list[_Array]]:
    """Those of the first one's size, without thumbnails, overviews and masks."""
    # These three formats would have tifffile open the other files that their metadata names.
    with TiffFile(io.BytesIO(content), is_ome=False, is_mmstack=False, is_ndtiff=False) as file:
        pages = [page.aspage() for page in file.pages]
        if not pages:
            raise ValueError("a TIFF without a page")
        if any(_is_cut_off(page, len(content)) for page in pages):
            raise ValueError("a TIFF that is truncated")
        parts: list[Any] = _saved_arrays(file) or pages
        full = [p for p in parts if not (p.keyframe.is_reduced or p.keyframe.is_mask)] or parts
        # In a microscope's stack, a palette only tints the measurements.
        is_microscopy = file.is_imagej or file.is_lsm or pages[0].is_ome
        is_tinted = is_microscopy and len(full) > 1
        arrays = [
            _Array(part, _image_axes(part), _has_palette(part) and not is_tinted) for part in full
        ]
        yield [array for array in arrays if array.size == arrays[0].size]


def _is_cut_off(page: TiffPage, file_size: int) -> bool:
    """Some codecs would make up the rest. tifffile itself checks what is not compressed."""
    ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=False))
    return page.compression != COMPRESSION.NONE and max(ends, default=0) > file_size


def _saved_arrays(file: TiffFile) -> list[TiffPageSeries]:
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
    if series[0].is_truncated:
        return series if series[0].nbytes <= file.filehandle.size else []
    fits = sum(array.size for array in series) == sum(page.size for page in file.pages)
    return series if file.is_shaped and fits else []


def _image_axes(part: TiffPage | TiffPageSeries) -> tuple[int, int]:
    """By the names that the file gives its axes. tifffile calls an unnamed one Q."""
    names = part.axes.upper()
    long_axes = [axis for axis, length in enumerate(part.shape) if length > 1]
    if [names[axis] for axis in long_axes] == ["Q", "Y", "X"]:
        # Given an array of (height, width, bands), tifffile writes a page for each row.
        first, middle, last = (part.shape[axis] for axis in long_axes)
        if last < min(first, middle) or first == middle != last:
            return long_axes[0], long_axes[1]
    for rows, columns in ("YX", "HW"):
        if rows in names and columns in names:
            return names.index(rows), names.index(columns)
    raise ValueError(f"names its axes {part.axes}, without Y and X for the rows and columns")


def _has_palette(part: TiffPage | TiffPageSeries) -> bool:
    page = part.keyframe
    is_indexed = page.photometric == PHOTOMETRIC.PALETTE and page.bitspersample <= 8
    return is_indexed and page.colormap is not None and part.size == page.size


def _palette_colours(values: np.ndarray, page: TiffPage) -> np.ndarray:
    palette = np.transpose(np.asarray(page.colormap))
    if palette.max() > 255:  # some writers store 8 bits, where the standard asks for 16
        palette = palette >> 8
    colours = palette.astype(np.uint8)[values[..., 0].astype(np.uint8)]
    return np.dstack([colours, values[..., 1:]])


def _brightness(values: np.ndarray, page: TiffPage) -> np.ndarray:
    """With black at 0, in 8 bits or more, and as RGB in place of YCbCr."""
    if page.bitspersample < 8:
        shades = np.linspace(0, 255, 2**page.bitspersample).round().astype(np.uint8)
        values = shades[values.astype(np.uint8)]
    # tifffile reports white at 0 for a missing tag too, which only a fax means.
    is_stated = "PhotometricInterpretation" in page.tags or page.bitspersample == 1
    if page.photometric == PHOTOMETRIC.MINISWHITE and is_stated and values.dtype.kind == "u":
        white = 2 ** max(8, page.bitspersample) - 1
        greys = slice(-len(page.extrasamples) or None)
        values[..., greys] = white - values[..., greys]
    is_converted = page.compression in _JPEG_COMPRESSIONS and page.planarconfig == 1
    is_ycbcr = page.photometric == PHOTOMETRIC.YCBCR and not is_converted
    if is_ycbcr and values.dtype == np.uint8 and values.shape[2] == 3:
        picture = Image.frombytes("YCbCr", values.shape[1::-1], values.tobytes())
        return np.asarray(picture.convert("RGB"))
    return values


def _no_data(page: TiffPage) -> float | None:
    """GDAL's tag, if the values can hold it. tifffile makes 0 of many that it should not."""
    try:
        value = float(str(page.tags.valueof("GDAL_NODATA")).replace(",", "."))
    except ValueError:
        return None
    with np.errstate(invalid="ignore", over="ignore"):
        held: float = np.array(value).astype(page.dtype).item()
    return held if isinstance(held, float) or held == value else None


def _without(values: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    """NaN in the gaps, or black in 8 bits."""
    if not gaps.any():
        return values
    return np.where(gaps, np.uint8(0) if values.dtype == np.uint8 else np.float32("nan"), values)


def _white(page: TiffPage) -> float:
    if page.dtype is not None and page.dtype.kind == "f":
        return 1
    return white_level(page.bitspersample, page.tags.valueof("MaxSampleValue", 0))


def _orientation(page: TiffPage) -> int:
    return int(page.tags.valueof("Orientation", 1))


def _is_picture(page: TiffPage) -> bool:
    count = page.samplesperpixel * page.imagedepth
    kind = str(page.dtype)
    if page.photometric in _GREYS and count == 1:
        return kind in _PICTURE_GREYS
    if page.photometric in _GREYS:
        return (count, kind) == (2, "uint8") and EXTRASAMPLE.UNASSALPHA in page.extrasamples
    is_plain_rgb = page.photometric == PHOTOMETRIC.RGB and page.planarconfig == PLANARCONFIG.CONTIG
    return count <= 4 and (kind in ("bool", "uint8") or (kind == "uint16" and is_plain_rgb))
