"""DICOM files, through pydicom."""

import io
import math
import warnings
from collections.abc import MutableSequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np
from PIL import Image

HEADER_BYTES = 132
READS_DICOM = find_spec("pydicom") is not None
ADVICE = "DICOM needs the dicom extra: pip install pydicom"

_FAR = 2**30  # beyond any window

# Scanners break the standard's rules on text all the time, and no pixel depends on that.
warnings.filterwarnings("ignore", category=UserWarning, module=r"pydicom\.(valuerep|charset)")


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

    from finetune_app.data.images.dicom_codecs import stored_values

    try:
        file = pydicom.dcmread(io.BytesIO(content))
        if not file.get("Rows"):
            raise ValueError("a DICOM file that holds no image")
        if (frames := _number(file, "NumberOfFrames", 1)) > 1:
            raise ValueError(f"a DICOM file of {frames:g} frames; save each as a file of its own")
        if file.Rows * file.Columns > max_pixels:
            raise ValueError(f"over the limit of {max_pixels // 10**6} megapixels")
        _complete(file)
        stored = stored_values(file)
        bits = file.BitsStored
        if file.PhotometricInterpretation == "PALETTE COLOR":
            stored = pixels.apply_color_lut(stored, file)
            bits = 8 * stored.itemsize
        if stored.ndim == 3:
            return Image.fromarray((stored >> max(0, bits - 8)).astype(np.uint8))
        return _grey(file, stored, 1 if stored.dtype.kind == "f" else 2**bits - 1)
    except MemoryError:
        raise
    except Exception as error:  # pydicom passes on whatever a damaged element causes
        raise ValueError(" ".join(str(error).split())[:300]) from error


def _complete(file: Any) -> None:
    """Give pydicom the tags that it insists on, and that anonymisers and converters leave empty."""
    from pydicom import uid

    file.add_new("NumberOfFrames", "IS", 1)
    usual = {
        "SamplesPerPixel": 1,
        "BitsStored": file.get("BitsAllocated"),
        "PixelRepresentation": 0,
        "PlanarConfiguration": 0,
    }
    for keyword, value in usual.items():
        file.add_new(keyword, "US", int(_number(file, keyword, value)))
    colours = _word(file, "PhotometricInterpretation")
    file.PhotometricInterpretation = colours or (
        "RGB" if file.SamplesPerPixel > 1 else "MONOCHROME2"
    )
    if not file.file_meta.get("TransferSyntaxUID"):
        is_little_endian = file.original_encoding[1]
        syntax = uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian
        file.file_meta.TransferSyntaxUID = syntax
    # An enhanced file keeps its rescale and its window with its frames.
    for frames in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        for group in file.get(frames) or ():
            for keyword in ("PixelValueTransformationSequence", "FrameVOILUTSequence"):
                for item in group.get(keyword) or ():
                    file.update(item)


def _grey(file: Any, stored: np.ndarray, white: int) -> Image.Image:
    from pydicom import pixels

    if _table(file, "ModalityLUTSequence"):
        values = pixels.apply_modality_lut(stored, file)
    else:
        slope = _number(file, "RescaleSlope", 1) or 1
        values = stored * float(slope) + _number(file, "RescaleIntercept", 0)
    by_depth = stored / white + (0.5 if stored.dtype.kind == "i" else 0)
    shades, window = (
        _through_table(file, values) or _through_window(file, values) or (by_depth, None)
    )
    image = Image.fromarray(np.where(_padding(file, stored), np.nan, values).astype(np.float32))
    is_inverted = (
        file.PhotometricInterpretation == "MONOCHROME1"
        or _word(file, "PresentationLUTShape") == "INVERSE"
    )
    image.info["display"] = Display(shades.clip(0, 1), window, white, is_inverted)
    return image


def _through_table(file: Any, values: np.ndarray) -> tuple[np.ndarray, tuple[float, float]] | None:
    """The shades by the file's first lookup table, and the values that it covers."""
    from pydicom import pixels

    if not (table := _table(file, "VOILUTSequence")):
        return None
    ends = pixels.apply_voi(np.array([-_FAR, _FAR]), file).astype(float)
    shown = pixels.apply_voi(values.astype(np.int64), file)
    entries, first, _ = table.LUTDescriptor
    return (shown - ends.min()) / np.ptp(ends), (first, first + (entries or 2**16) - 1)


def _through_window(file: Any, values: np.ndarray) -> tuple[np.ndarray, tuple[float, float]] | None:
    """The shades by the file's first usable window, and its ends."""
    pairs = zip(_numbers(file, "WindowCenter"), _numbers(file, "WindowWidth"), strict=False)
    usable = [
        (centre, width) for centre, width in pairs if width > 0 and math.isfinite(centre + width)
    ]
    if not usable:
        return None
    centre, width = usable[0]
    function = _word(file, "VOILUTFunction")
    low = centre - width / 2
    if function == "SIGMOID":
        return 0.5 + np.tanh(2 * (values - centre) / width) / 2, (low, low + width)
    if function != "LINEAR_EXACT" and width > 1:  # the usual function counts whole values
        width -= 1
    return (values - low) / width, (low, low + width)


def _padding(file: Any, stored: np.ndarray) -> np.ndarray:
    """Where there is no image, as outside a CT scanner's circle."""
    prefix = {"float32": "Float", "float64": "DoubleFloat"}.get(stored.dtype.name, "")
    value = _numbers(file, f"{prefix}PixelPaddingValue")[:1]
    if not value:
        return np.zeros(stored.shape, bool)
    ends = np.array(value + _numbers(file, f"{prefix}PixelPaddingRangeLimit")[:1])
    if not prefix:  # writers mix up signed and unsigned, so that -2000 is stated as 63536
        ends = ends.astype(np.int64).astype(stored.dtype)
    return (ends.min() <= stored) & (stored <= ends.max())


def _table(file: Any, keyword: str) -> Any:
    """The first lookup table of this sequence, unless it is empty."""
    tables = file.get(keyword)
    return (
        tables[0]
        if tables and tables[0].get("LUTDescriptor") and tables[0].get("LUTData")
        else None
    )


def _word(file: Any, keyword: str) -> str:
    return next(iter(_texts(file, keyword)), "").upper()


def _number(file: Any, keyword: str, default: float) -> float:
    """The first value of a tag that the pixels depend on."""
    number = next(iter(_numbers(file, keyword)), default)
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
