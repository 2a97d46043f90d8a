"""The decoder and the sampler."""

import io
import struct
import zlib
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from support.photos import picture
from timm.data import create_transform, resolve_data_config

from finetune_app.core.migrate import upgraded_model_config
from finetune_app.data.batches import Sampler
from finetune_app.data.images.decode import decode
from finetune_app.data.images.formats import UnreadableImage
from finetune_app.data.images.preprocessing import Preprocessing

AS_IS = Preprocessing(32, crop_pct=1.0)
COLOURS = np.zeros((32, 32, 3), np.uint8)
COLOURS[:16, :16], COLOURS[:16, 16:], COLOURS[16:, :16] = (200, 30, 30), (30, 200, 30), (90, 90, 90)
RAMP = np.tile(np.arange(32, dtype=np.uint8) * 8, (32, 1))


def _saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def _error(content, expected):
    return np.abs(decode(content, AS_IS).astype(int) - expected).max()


@pytest.mark.parametrize(
    ("mode", "kind"),
    [
        *(("RGB", kind) for kind in ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF")),
        *(("RGB", kind) for kind in ("PPM", "JPEG2000", "TGA", "QOI")),
        *(("RGBA", kind) for kind in ("PNG", "WEBP", "TIFF")),
        *(("CMYK", kind) for kind in ("JPEG", "TIFF")),
        *(("P", kind) for kind in ("PNG", "GIF", "BMP")),
    ],
)
def test_every_format_gives_the_same_colours(mode, kind):
    image = Image.fromarray(COLOURS).convert(mode, palette=Image.Palette.ADAPTIVE)
    options = {"JPEG": {"quality": 100, "subsampling": 0}, "WEBP": {"lossless": True}}
    assert _error(_saved(image, kind, **options.get(kind, {})), COLOURS) <= 2


@pytest.mark.parametrize(
    ("levels", "kind"),
    [
        (RAMP, "PNG"),
        (RAMP.astype(np.uint16) * 257, "PNG"),
        (RAMP, "PPM"),
        (RAMP.astype(np.uint16) * 257, "PPM"),
        (RAMP.astype(np.uint16) * 257, "TIFF"),
        ((RAMP.astype(np.uint16) * 257).astype(">u2"), "TIFF"),
        (RAMP.astype(np.float32) / 255, "TIFF"),
    ],
)
def test_grey_keeps_its_levels_at_any_depth(levels, kind):
    assert _error(_saved(Image.fromarray(levels), kind), RAMP[..., None]) == 0


def test_avif_and_heic_are_read_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    stored, options = Image.fromarray(STORED[6](COLOURS)), {"quality": 100, "exif": exif.tobytes()}
    assert _error(_saved(stored, "AVIF", subsampling="4:4:4", **options), COLOURS) <= 3
    heif = pytest.importorskip("pillow_heif").from_bytes("RGB", stored.size, stored.tobytes())
    heif.save(file := io.BytesIO(), chroma=444, **options)
    assert _error(file.getvalue(), COLOURS) <= 3


def _tiff(content, bits, channels, order="<", deflate=False, extra=()):
    """A 32 x 32 TIFF of a kind that Pillow reads and does not write."""
    content = zlib.compress(content) if deflate else content
    tags = {256: 32, 257: 32, 258: bits, 259: 8 if deflate else 1, 262: 1 + (channels > 1), 273: 8}
    tags |= {277: channels, 278: 32, 279: len(content), **dict(extra)}
    entries = [struct.pack(f"{order}HHIHH", tag, 3, 1, tags[tag], 0) for tag in sorted(tags)]
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(content))
    return start + content + struct.pack(f"{order}H", len(tags)) + b"".join(entries) + bytes(4)


def _png_of_16_bit_colour(values):
    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    parts = b"IHDR" + struct.pack(">IIBBBBB", 32, 32, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows)
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (*parts, b"IEND")))


def test_a_stated_bit_depth_is_honoured():
    twelve = (RAMP * (4095 / 255)).round().astype(">u2")
    bits = np.unpackbits(twelve.view(np.uint8)).reshape(-1, 16)[:, 4:]
    assert _error(_tiff(np.packbits(bits).tobytes(), 12, 1), RAMP[..., None]) == 0
    assert _error(_tiff(twelve.tobytes(), 16, 1, ">", extra={281: 4095}), RAMP[..., None]) == 0


def test_ten_bits_in_a_16_bit_colour_file_keep_their_levels():
    ten = COLOURS.astype(np.uint16) * 4
    files = [_png_of_16_bit_colour(ten)] + [
        _tiff(ten.astype(f"{order}u2").tobytes(), 16, 3, order, deflate)
        for order in "<>"
        for deflate in (False, True)
    ]
    for content in files:
        assert np.array_equal(decode(content, replace(AS_IS, value_range=(0, 1020))), COLOURS)


def test_a_range_clips_what_lies_outside_it():
    values = RAMP.astype(np.float32) * 10 - 1000
    values[0, :3] = np.nan, -np.inf, 1e9
    pixels = decode(
        _saved(Image.fromarray(values), "TIFF"), replace(AS_IS, value_range=(-1000, 1550))
    )
    assert list(pixels[0, :3, 0]) == [0, 0, 255]
    assert np.array_equal(pixels[1:, :, 0], RAMP[1:])


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparent_pixels_are_white(mode):
    options = {"transparency": 0} if mode == "P" else {}
    assert _error(_saved(Image.new(mode, (32, 32)), "PNG", **options), 255) == 0


# How a camera stores an upright picture under each EXIF orientation.
STORED = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.transpose(1, 0, 2),
    6: np.rot90,
    7: lambda a: np.rot90(a, 2).transpose(1, 0, 2),
    8: lambda a: np.rot90(a, -1),
}


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("orientation", STORED)
def test_exif_rotation_is_undone(orientation, kind):
    exif = Image.Exif()
    exif[0x0112] = orientation
    options = {"quality": 100, "subsampling": 0} if kind == "JPEG" else {}
    content = _saved(Image.fromarray(STORED[orientation](COLOURS)), kind, exif=exif, **options)
    assert _error(content, COLOURS) <= 2


def test_a_malformed_exif_tag_does_not_stop_the_rotation():
    orientation = struct.pack("<HHIHH", 0x0112, 3, 1, 6, 0)
    resolution_as_text = struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0\x08\0\0\0\x02\0" + orientation + resolution_as_text + bytes(4)
    content = _saved(Image.fromarray(STORED[6](COLOURS)), "PNG", exif=exif)
    assert _error(content, COLOURS) == 0


def _png_claiming(width, height):
    content = bytearray(_saved(Image.new("1", (1, 1)), "PNG"))
    content[16:24] = struct.pack(">II", width, height)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    return bytes(content)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "not one of JPEG"),
        (b"\0\0\0\x18ftypcrx " + bytes(50), "not one of JPEG"),
        (_saved(picture(0, size=(200, 200)), "JPEG")[:3000], "truncated"),
        (_png_claiming(25_000, 25_000), "500 megapixels"),
        (_png_claiming(100_000, 100_000), "500 megapixels"),
        (_saved(Image.fromarray(RAMP.astype(np.float32)), "TIFF"), "white is unknown"),
    ],
    ids=range(6),
)
def test_an_unreadable_image_gives_its_reason(content, reason):
    with pytest.raises(UnreadableImage, match=reason):
        decode(content, AS_IS)


@pytest.mark.filterwarnings("error")
def test_a_200_megapixel_photo_is_read():
    assert _error(_saved(Image.new("L", (16_320, 12_240), 77), "JPEG"), 77) <= 1
    assert Image.MAX_IMAGE_PIXELS == 2**30 // 12  # Pillow's own, for the rest of the process


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_jpeg_that_is_decoded_reduced_lies_where_the_whole_one_does(orientation, crop_mode):
    """At an eighth, these sides are rounded up by most of a pixel."""
    (exif := Image.Exif())[0x0112] = orientation
    blotches = picture(0, size=(20, 14)).resize((777, 521), Image.Resampling.BICUBIC)
    content = _saved(blotches, "JPEG", quality=98, subsampling=0, exif=exif)
    preprocessing = Preprocessing(32, crop_pct=1.0, crop_mode=crop_mode)
    whole = decode(ImageOps.exif_transpose(Image.open(io.BytesIO(content))), preprocessing)
    assert np.abs(decode(content, preprocessing).astype(int) - whole).mean() < 1


@given(
    st.tuples(st.integers(9, 90), st.integers(9, 90)),
    st.sampled_from([32, (24, 40), (33, 16)]),
    st.sampled_from([0.875, 0.9, 0.95, 1.0, 1.15]),
    st.sampled_from(["bilinear", "bicubic"]),
    st.sampled_from(["center", "squash", "border"]),
    st.sampled_from([1, 3]),
)
def test_the_centre_view_is_timms_own(shape, size, crop_pct, interpolation, crop_mode, windows):
    image = picture(0, size=shape)
    options = {"crop_pct": crop_pct, "interpolation": interpolation, "crop_mode": crop_mode}
    preprocessing = Preprocessing(size, **options, windows=windows if crop_mode == "center" else 1)
    ours = preprocessing.centre_view(torch.tensor(decode(image, preprocessing))[None])[0]
    record = preprocessing.to_record()
    assert Preprocessing.from_record(record) == replace(preprocessing, windows=1)
    theirs = create_transform(**resolve_data_config(pretrained_cfg=record))(image)
    # Two grey levels: the resampling weights are rounded at other places.
    torch.testing.assert_close(ours, theirs, atol=0.036, rtol=0)


def test_a_model_of_format_1_still_crops_where_it_names_a_border():
    record = Preprocessing(32, crop_pct=1.15, crop_mode="border").to_record()
    del record["value_range"]
    image = picture(0, size=(70, 40))
    stored = Preprocessing.from_record(
        upgraded_model_config({"preprocessing": record})["preprocessing"]
    )
    assert np.array_equal(decode(image, stored), decode(image, AS_IS))


@given(st.integers(2, 60), st.integers(1, 70), st.integers(0, 3))
def test_an_epoch_has_full_batches_and_every_image(count, batch_size, epoch):
    sampler = Sampler(count, batch_size, seed=1)
    steps = range(epoch * sampler.steps_per_epoch, (epoch + 1) * sampler.steps_per_epoch)
    batches = [sampler.batch(step) for step in steps]
    assert {len(set(batch)) for batch in batches} == {min(count, batch_size)}
    assert set(np.concatenate(batches)) == set(range(count))
    assert list(Sampler(count, batch_size, seed=1).batch(steps[-1])) == list(batches[-1])
