"""DICOM files, through pydicom."""

import io
import warnings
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
    has_window: bool
    white: float
    is_inverted: bool  # whether low values are bright


def is_dicom(content: bytes) -> bool:
    return content[128:HEADER_BYTES] == b"DICM"


def open_dicom(content: bytes, max_pixels: int) -> Image.Image:
    """In RGB, or as floats in the file's own units, such as Hounsfield's."""
    import pydicom
    from pydicom import pixels

    try:
        file = pydicom.dcmread(io.BytesIO(content))
        if "Rows" not in file:
            raise ValueError("a DICOM file that holds no image")
        if (frames := int(file.get("NumberOfFrames") or 1)) > 1:
            raise ValueError(f"a DICOM file of {frames} frames; save each as a file of its own")
        if file.Rows * file.Columns > max_pixels:
            raise ValueError(f"over the limit of {max_pixels // 10**6} megapixels")
        stored, bits = file.pixel_array, int(file.get("BitsStored", 1))
        if file.PhotometricInterpretation == "PALETTE COLOR":
            stored = pixels.apply_color_lut(stored, file)
            bits = 8 * stored.itemsize
        if stored.ndim == 3:
            return Image.fromarray((stored >> max(0, bits - 8)).astype(np.uint8))
        return _grey(file, stored, 2**bits - 1)
    except MemoryError:
        raise
    except Exception as error:  # pydicom passes on whatever a damaged element causes
        raise ValueError(" ".join(str(error).split())[:300]) from error


def _grey(file: Any, stored: np.ndarray, white: int) -> Image.Image:
    from pydicom import pixels

    values = pixels.apply_modality_lut(stored, file)
    has_table = bool(file.get("VOILUTSequence"))
    has_window = has_table or np.ravel(file.get("WindowWidth") or 0)[0] > 0
    if has_window:
        with np.errstate(over="ignore"):
            ends = pixels.apply_voi_lut(np.array([-_FAR, _FAR]), file).astype(float)
            shown = pixels.apply_voi_lut(values.astype(np.int64) if has_table else values, file)
        shades = (shown - ends.min()) / np.ptp(ends)
    else:
        shades = stored / white + (0.5 if file.get("PixelRepresentation") else 0)
    image = Image.fromarray(values.astype(np.float32))
    is_inverted = file.PhotometricInterpretation == "MONOCHROME1"
    image.info["display"] = Display(shades.clip(0, 1), bool(has_window), white, is_inverted)
    return image
