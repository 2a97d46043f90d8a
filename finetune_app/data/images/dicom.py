"""DICOM files, through pydicom. That is an optional extra, so it is imported only where needed."""

import io
import math
import warnings
from collections.abc import MutableSequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import imagecodecs
import numpy as np
from PIL import Image

HEADER_BYTES = 132
READS_DICOM = find_spec("pydicom") is not None
ADVICE = "DICOM needs the dicom extra: pip install pydicom"

_BEYOND_ANY_WINDOW = 2**30
_MAX_REASON_LENGTH = 300
# The transfer syntaxes that `decode_frame` takes, by their keywords in the standard.
_JPEG = ("JPEGExtended12Bit", "JPEGLossless", "JPEGLosslessSV1")
_JPEG_LS = ("JPEGLSLossless", "JPEGLSNearLossless")
_JPEG_2000 = ("JPEG2000Lossless", "JPEG2000", "HTJ2KLossless", "HTJ2KLosslessRPCL", "HTJ2K")

# Scanners break the standard's rules on text all the time, and no pixel depends on that.
warnings.filterwarnings("ignore", category=UserWarning, module=r"pydicom\.(valuerep|charset)")

# The pixels from 0 to 1, and the lowest and highest value of the window that made them.
_Windowed = tuple[np.ndarray, tuple[float, float]]


@dataclass(frozen=True)
class Display:
    """How a grey DICOM file asks to be shown. It is `info["display"]` of the opened image."""

    shades: np.ndarray  # from 0 to 1, by the file's window or else by its bit depth
    window: tuple[float, float] | None  # its lowest and highest value
    white: float
    is_inverted: bool  # whether low values are bright


def is_dicom(content: bytes) -> bool:
    return content[128:HEADER_BYTES] == b"DICM"


def open_dicom(content: bytes, max_pixels: int) -> Image.Image:
    """In RGB, or as floats in the file's own units, such as Hounsfield's, with NaN for padding."""
    import pydicom
    from pydicom import pixels

    try:
        file = pydicom.dcmread(io.BytesIO(content))
        _refuse_unsupported(file, max_pixels)
        _fill_missing_tags(file)
        _lift_frame_tags(file)
        stored = _stored_values(file)
        bits = file.BitsStored
        if file.PhotometricInterpretation == "PALETTE COLOR":
            stored = pixels.apply_color_lut(stored, file)
            bits = 8 * stored.itemsize
        if stored.ndim == 3:
            return Image.fromarray((stored >> max(0, bits - 8)).astype(np.uint8))
        white = 1 if stored.dtype.kind == "f" else 2**bits - 1
        return _grey_image(file, stored, white)
    except MemoryError:
        raise
    except Exception as error:  # pydicom passes on whatever a damaged element causes
        reason = " ".join(str(error).split())
        raise ValueError(reason[:_MAX_REASON_LENGTH]) from error


def _refuse_unsupported(file: Any, max_pixels: int) -> None:
    if not file.get("Rows"):
        raise ValueError("a DICOM file that holds no image")
    frames = _number(file, "NumberOfFrames", 1)
    if frames > 1:
        raise ValueError(f"a DICOM file of {frames:g} frames; save each as a file of its own")
    if file.Rows * file.Columns > max_pixels:
        raise ValueError(f"over the limit of {max_pixels // 10**6} megapixels")


def _fill_missing_tags(file: Any) -> None:
    """Give pydicom the tags that it insists on, and that anonymisers and converters leave empty."""
    from pydicom import uid

    file.add_new("NumberOfFrames", "IS", 1)
    defaults = {
        "SamplesPerPixel": 1,
        "BitsStored": file.get("BitsAllocated"),
        "PixelRepresentation": 0,
        "PlanarConfiguration": 0,
    }
    for keyword, default in defaults.items():
        file.add_new(keyword, "US", int(_number(file, keyword, default)))
    default_space = "RGB" if file.SamplesPerPixel > 1 else "MONOCHROME2"
    file.PhotometricInterpretation = _word(file, "PhotometricInterpretation") or default_space
    if not file.file_meta.get("TransferSyntaxUID"):
        _, is_little_endian = file.original_encoding
        syntax = uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian
        file.file_meta.TransferSyntaxUID = syntax


def _lift_frame_tags(file: Any) -> None:
    """An enhanced file keeps its rescale and its window with its frames, not at the top level."""
    for frames in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        for group in file.get(frames) or ():
            for keyword in ("PixelValueTransformationSequence", "FrameVOILUTSequence"):
                for item in group.get(keyword) or ():
                    file.update(item)


def _stored_values(file: Any) -> np.ndarray:
    """With colours as RGB.

    pydicom's plugin for lossless JPEG is under the GPL. So this module is a plugin itself, which
    decompresses with imagecodecs: TIFF needs that anyway.
    """
    from pydicom import pixels
    from pydicom.pixels.decoders.base import Decoder

    syntax = file.file_meta.TransferSyntaxUID
    if not is_available(syntax):
        return pixels.pixel_array(file)
    decoder = Decoder(syntax)  # our own, so that other users of pydicom are not affected
    decoder.add_plugin("imagecodecs", (__name__, decode_frame.__name__))
    values, _ = decoder.as_array(file, **pixels.as_pixel_options(file))
    return values


def is_available(syntax: Any) -> bool:
    """pydicom asks this of a plugin's module."""
    return syntax.keyword in _JPEG + _JPEG_LS + _JPEG_2000


def decode_frame(frame: bytes, runner: Any) -> bytes:
    syntax = runner.transfer_syntax.keyword
    if syntax in _JPEG_LS:
        values = imagecodecs.jpegls_decode(frame)
    elif syntax in _JPEG_2000:
        values = imagecodecs.jpeg2k_decode(frame)
    else:
        # The same space in and out converts nothing: pydicom does that, by the file's own tag.
        space = "RGB" if runner.samples_per_pixel == 3 else None
        values = imagecodecs.jpeg_decode(frame, colorspace=space, outcolorspace=space)
    if values.shape[:2] != (runner.rows, runner.columns):
        raise ValueError("the compressed image has another size than the file states")
    runner.set_option("planar_configuration", 0)
    values = values.astype(runner.pixel_dtype)
    if syntax not in _JPEG_2000:
        # The others store no sign. Shifting up and back extends it from the top stored bit.
        unused_bits = 8 * values.itemsize - runner.bits_stored
        values = (values << unused_bits) >> unused_bits
    return values.tobytes()


def _grey_image(file: Any, stored: np.ndarray, white: int) -> Image.Image:
    from pydicom import pixels

    if _table(file, "ModalityLUTSequence"):
        values = pixels.apply_modality_lut(stored, file)
    else:
        slope = _number(file, "RescaleSlope", 1) or 1
        values = stored * float(slope) + _number(file, "RescaleIntercept", 0)

    window = None
    windowed = _through_table(file, values) or _through_window(file, values)
    if windowed:
        shades, window = windowed
    elif stored.dtype.kind == "i":  # signed, so that 0 is mid-grey
        shades = stored / white + 0.5
    else:
        shades = stored / white

    is_inverted = (
        file.PhotometricInterpretation == "MONOCHROME1"
        or _word(file, "PresentationLUTShape") == "INVERSE"
    )
    image = Image.fromarray(np.where(_is_padding(file, stored), np.nan, values).astype(np.float32))
    image.info["display"] = Display(shades.clip(0, 1), window, white, is_inverted)
    return image


def _through_table(file: Any, values: np.ndarray) -> _Windowed | None:
    """By the file's first lookup table."""
    from pydicom import pixels

    table = _table(file, "VOILUTSequence")
    if not table:
        return None
    extremes = np.array([-_BEYOND_ANY_WINDOW, _BEYOND_ANY_WINDOW])
    ends = pixels.apply_voi(extremes, file).astype(float)
    shown = pixels.apply_voi(values.astype(np.int64), file)
    entry_count, first_value, _ = table.LUTDescriptor
    last_value = first_value + (entry_count or 2**16) - 1  # the standard writes 65,536 as 0
    return (shown - ends.min()) / np.ptp(ends), (first_value, last_value)


def _through_window(file: Any, values: np.ndarray) -> _Windowed | None:
    """By the file's first usable window."""
    windows = zip(_numbers(file, "WindowCenter"), _numbers(file, "WindowWidth"), strict=False)
    usable = [
        (centre, width) for centre, width in windows if width > 0 and math.isfinite(centre + width)
    ]
    if not usable:
        return None
    centre, width = usable[0]
    low = centre - width / 2
    function = _word(file, "VOILUTFunction")
    if function == "SIGMOID":
        return 0.5 + np.tanh(2 * (values - centre) / width) / 2, (low, low + width)
    if function != "LINEAR_EXACT" and width > 1:  # the default function counts whole values
        width -= 1
    return (values - low) / width, (low, low + width)


def _is_padding(file: Any, stored: np.ndarray) -> np.ndarray:
    """Where there is no image, as outside a CT scanner's circle."""
    float_prefix = {"float32": "Float", "float64": "DoubleFloat"}.get(stored.dtype.name, "")
    padding_value = _numbers(file, f"{float_prefix}PixelPaddingValue")[:1]
    if not padding_value:
        return np.zeros(stored.shape, bool)
    range_limit = _numbers(file, f"{float_prefix}PixelPaddingRangeLimit")[:1]
    ends = np.array(padding_value + range_limit)
    if not float_prefix:  # writers mix up signed and unsigned, so that -2000 is stated as 63536
        ends = ends.astype(np.int64).astype(stored.dtype)
    return (ends.min() <= stored) & (stored <= ends.max())


def _table(file: Any, keyword: str) -> Any:
    """The first lookup table of this sequence, or None if that is missing or empty."""
    tables = file.get(keyword)
    if tables and tables[0].get("LUTDescriptor") and tables[0].get("LUTData"):
        return tables[0]
    return None


def _word(file: Any, keyword: str) -> str:
    texts = _texts(file, keyword)
    return texts[0].upper() if texts else ""


def _number(file: Any, keyword: str, default: float) -> float:
    """The first value of a tag that the pixels depend on."""
    numbers = _numbers(file, keyword)
    number = numbers[0] if numbers else default
    if not math.isfinite(number):
        raise ValueError(f"its {keyword} is '{file.get(keyword)}', which is no number")
    return number


def _numbers(file: Any, keyword: str) -> list[float]:
    """With NaN for a value that is no number."""
    numbers = []
    for text in _texts(file, keyword):
        try:
            numbers.append(float(text.replace(",", ".")))
        except ValueError:
            numbers.append(math.nan)
    return numbers


def _texts(file: Any, keyword: str) -> list[str]:
    """A tag's values, which may be several or none. Empty ones are left out."""
    value = file.get(keyword)
    values = value if isinstance(value, MutableSequence) else [value]
    texts = (str(item).strip(" \0") for item in values if item is not None)
    return [text for text in texts if text]
