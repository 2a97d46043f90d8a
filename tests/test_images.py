"""The decoder, the sampler and augmentation."""

import io
import struct
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support.photos import picture
from timm.data import create_transform

from finetune_app.config import AugmentConfig
from finetune_app.data.augment import Augmenter
from finetune_app.data.decode import UnreadableImage, decode
from finetune_app.data.preprocessing import Preprocessing
from finetune_app.data.sampler import Sampler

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
        (RAMP.astype(np.uint16) * 257, "TIFF"),
        ((RAMP.astype(np.uint16) * 257).astype(">u2"), "TIFF"),
        (RAMP.astype(np.float32) / 255, "TIFF"),
    ],
)
def test_grey_keeps_its_levels_at_any_depth(levels, kind):
    assert _error(_saved(Image.fromarray(levels), kind), RAMP[..., None]) == 0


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


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "not one of JPEG"),
        (b"\0\0\0\x18ftypheic" + bytes(50), "not one of JPEG"),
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


@given(
    st.integers(9, 90),
    st.integers(9, 90),
    st.sampled_from([0.875, 0.9, 0.95, 1.0]),
    st.sampled_from(["bilinear", "bicubic"]),
    st.sampled_from(["center", "squash"]),
)
def test_the_centre_view_is_timms_own(width, height, crop_pct, interpolation, crop_mode):
    image = picture(0, size=(width, height))
    options = {"crop_pct": crop_pct, "interpolation": interpolation, "crop_mode": crop_mode}
    preprocessing = Preprocessing(32, **options)
    ours = preprocessing.centre_view(torch.tensor(decode(image, preprocessing))[None])[0]
    # Two grey levels: the resampling weights are rounded at other places.
    torch.testing.assert_close(ours, create_transform(32, **options)(image), atol=0.036, rtol=0)


@given(st.integers(2, 60), st.integers(1, 70), st.integers(0, 3))
def test_an_epoch_has_full_batches_and_every_image(count, batch_size, epoch):
    sampler = Sampler(count, batch_size, seed=1)
    steps = range(epoch * sampler.steps_per_epoch, (epoch + 1) * sampler.steps_per_epoch)
    batches = [sampler.batch(step) for step in steps]
    assert {len(set(batch)) for batch in batches} == {min(count, batch_size)}
    assert set(np.concatenate(batches)) == set(range(count))
    assert list(Sampler(count, batch_size, seed=1).batch(steps[-1])) == list(batches[-1])


def test_a_view_depends_on_the_image_and_the_view_but_not_on_its_batch():
    augmenter = Augmenter(AugmentConfig(rotate=10), AS_IS, seed=0)
    images, positions = torch.tensor(COLOURS).expand(4, -1, -1, -1), np.arange(4)
    batch = augmenter.view(images, positions, 0)
    torch.testing.assert_close(augmenter.view(images[2:], positions[2:], 0), batch[2:])
    assert not batch[0].allclose(batch[1], atol=0.1)
    assert not batch.allclose(augmenter.view(images, positions, 1), atol=0.1)


def test_with_only_flips_a_view_is_the_image_or_its_mirror():
    augmenter = Augmenter(AugmentConfig(min_area=1, max_aspect=1, jitter=0), AS_IS, seed=0)
    images = torch.tensor(COLOURS).expand(40, -1, -1, -1)
    plain, views = AS_IS.centre_view(images)[0], augmenter.view(images, np.arange(40), 0)
    kept = sum(view.allclose(plain, atol=1e-4) for view in views)
    mirrored = sum(view.allclose(plain.flip(-1), atol=1e-4) for view in views)
    assert kept + mirrored == 40
    assert 10 < mirrored < 30
