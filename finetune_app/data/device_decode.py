"""Decode ordinary JPEGs with torchvision, a batch at a time, which on a GPU is nvJPEG.

The pixels are close to those of `decode.py`, but not the same.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from PIL import ExifTags, Image
from torch.nn import functional

from finetune_app.data import colours
from finetune_app.data.decode import MIRRORED_ACROSS, MIRRORED_DOWN, SIDEWAYS
from finetune_app.data.formats import opened
from finetune_app.data.preprocessing import Preprocessing
from finetune_app.runtime.transfer import to_device

_MOST_PIXELS = 25_000_000  # as the device holds several at their full size
_END_OF_IMAGE = b"\xff\xd9"
_DOT = Image.new("RGB", (1, 1))


@dataclass(frozen=True)
class Jpeg:
    """A file that needs nothing but decoding, turning and resizing."""

    content: bytearray
    orientation: int


def ordinary_jpeg(content: bytes | Image.Image, preprocessing: Preprocessing) -> Jpeg | None:
    is_whole = isinstance(content, bytes) and content.endswith(_END_OF_IMAGE)
    if not is_whole or preprocessing.bands or preprocessing.windows > 1:
        return None
    assert isinstance(content, bytes)
    with opened(content) as image:
        profile, is_small = image.info.get("icc_profile"), image.width * image.height < _MOST_PIXELS
        if (image.format, image.mode) not in (("JPEG", "RGB"), ("JPEG", "L")) or not is_small:
            return None
        if colours.as_a_viewer_shows(_DOT, profile) is not _DOT:  # another profile than sRGB
            return None
        return Jpeg(bytearray(content), image.getexif().get(ExifTags.Base.Orientation, 1))


def decode_on(
    device: torch.device, jpegs: Sequence[Jpeg], preprocessing: Preprocessing
) -> list[torch.Tensor]:
    """Each as uint8 in `preprocessing.decoded_shape`."""
    from torchvision.io import ImageReadMode, decode_jpeg

    contents = [torch.frombuffer(jpeg.content, dtype=torch.uint8) for jpeg in jpegs]
    decoded = decode_jpeg(contents, ImageReadMode.RGB, device)
    return [
        _fit(to_device(pixels, device), jpeg.orientation, preprocessing)
        for pixels, jpeg in zip(decoded, jpegs, strict=True)
    ]


def _fit(pixels: torch.Tensor, orientation: int, preprocessing: Preprocessing) -> torch.Tensor:
    pixels = pixels.mT if orientation in SIDEWAYS else pixels
    (across, down), (left, top) = preprocessing.placement(pixels.shape[2], pixels.shape[1])
    mode = "bilinear" if preprocessing.interpolation == "bilinear" else "bicubic"
    image = functional.interpolate(pixels[None].float(), (down, across), mode=mode, antialias=True)
    mirrored = {2: MIRRORED_DOWN, 3: MIRRORED_ACROSS}
    image = image.flip([axis for axis, turns in mirrored.items() if orientation in turns])[0]

    top, left = top - preprocessing.margins[0], left - preprocessing.margins[1]
    height, width = preprocessing.window_size
    edges = -left, left + width - across, -top, top + height - down  # a negative one crops
    ground = preprocessing.mean if preprocessing.crop_mode == "border" else (0, 0, 0)
    planes = [functional.pad(image[at], edges, value=255 * ground[at]) for at in range(3)]
    return torch.stack(planes, 2).round_().clamp_(0, 255).byte()
