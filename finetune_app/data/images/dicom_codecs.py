"""A pydicom plugin that decompresses with imagecodecs, which TIFF needs anyway.

pydicom's own plugin for lossless JPEG is under the GPL. This module needs pydicom to be imported,
and pydicom finds a plugin by its module, so it stands apart from dicom.py.
"""

from typing import Any

import imagecodecs
import numpy as np
from pydicom import uid
from pydicom.pixels import as_pixel_options, pixel_array
from pydicom.pixels.decoders.base import Decoder, DecodeRunner

_JPEG = (uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1)
_JPEG_LS = (uid.JPEGLSLossless, uid.JPEGLSNearLossless)
_JPEG_2000 = (
    uid.JPEG2000Lossless,
    uid.JPEG2000,
    uid.HTJ2KLossless,
    uid.HTJ2KLosslessRPCL,
    uid.HTJ2K,
)


def stored_values(file: Any) -> np.ndarray:
    """A DICOM data set's pixels, with colours as RGB."""
    syntax = file.file_meta.TransferSyntaxUID
    if not is_available(syntax):
        return pixel_array(file)
    decoder = Decoder(syntax)  # our own, so that other users of pydicom are not affected
    decoder.add_plugin("imagecodecs", (__name__, decode_frame.__name__))
    values, _ = decoder.as_array(file, **as_pixel_options(file))
    return values


def is_available(syntax: str) -> bool:
    """pydicom asks this of a plugin."""
    return syntax in _JPEG + _JPEG_LS + _JPEG_2000


def decode_frame(frame: bytes, runner: DecodeRunner) -> bytes:
    if runner.transfer_syntax in _JPEG_LS:
        values = imagecodecs.jpegls_decode(frame)
    elif runner.transfer_syntax in _JPEG_2000:
        values = imagecodecs.jpeg2k_decode(frame)
    else:
        # The same space in and out converts nothing: pydicom does that, by the file's own tag.
        space = "RGB" if runner.samples_per_pixel == 3 else None
        values = imagecodecs.jpeg_decode(frame, colorspace=space, outcolorspace=space)
    if values.shape[:2] != (runner.rows, runner.columns):
        raise ValueError("the compressed image has another size than the file states")
    runner.set_option("planar_configuration", 0)
    values = values.astype(runner.pixel_dtype)
    if runner.transfer_syntax not in _JPEG_2000:
        # The others store no sign. Shifting up and back extends it from the top stored bit.
        unused_bits = 8 * values.itemsize - runner.bits_stored
        values = (values << unused_bits) >> unused_bits
    return values.tobytes()
