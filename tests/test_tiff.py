"""TIFFs, against the values that were written, and against Pillow where that reads them rightly."""

import io
from dataclasses import replace

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms
from support.datasets import load_folder
from support.photos import picture

from finetune_app.data.images.decode import decode, size_of, upright
from finetune_app.data.images.formats import UnreadableImage
from finetune_app.data.images.levels import count_bands, read_bands
from finetune_app.data.images.preprocessing import Preprocessing

AS_IS = Preprocessing(32, crop_pct=1.0)
COLOURS = np.random.default_rng(0).integers(1, 127, (24, 40, 3), np.uint8)
GREYS = COLOURS[..., 0]


def tiff(values, no_data=None, **options):
    tags = [(42113, "s", 0, no_data, True)] if no_data else []
    tifffile.imwrite(file := io.BytesIO(), values, extratags=tags, **options)
    return file.getvalue()


def saved(image, kind="TIFF", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def shown(content, value_range="depth"):
    """With the bands that training would choose."""
    bands = tuple(range(1, count_bands(content) + 1))
    return np.asarray(upright(content, replace(AS_IS, value_range=value_range, bands=bands)))


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        *((mode, {"compression": "tiff_lzw"}) for mode in ("1", "L", "LA", "P", "PA", "RGBA")),
        *((mode, {"compression": "packbits"}) for mode in ("CMYK", "LAB", "YCbCr")),
        *((mode, {"compression": "jpeg"}) for mode in ("L", "RGB", "CMYK", "YCbCr")),
        *(("1", {"compression": fax, "tiffinfo": {262: 0}}) for fax in ("group3", "group4")),
        ("L", {"tiffinfo": {262: 0}}),
        ("RGB", {"tiffinfo": {274: 6}}),
        ("RGB", {"compression": "tiff_lzw", "tiffinfo": {530: (2, 2)}}),
    ],
)
def test_an_ordinary_picture_is_as_pillow_shows_it(mode, options):
    image = picture(0, size=(7, 5)).resize((45, 37)).convert(mode)
    if mode in ("LA", "PA", "RGBA"):
        image.putalpha(Image.linear_gradient("L").resize(image.size).point(lambda a: 3 * a))
    content = saved(image, **options)
    (reference := Image.open(io.BytesIO(content))).load()
    assert size_of(content, AS_IS) == reference.size
    assert np.abs(shown(content).astype(int) - upright(reference, AS_IS)).max() <= (mode == "YCbCr")


def test_a_colour_profile_is_applied():
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    red, blue = profile.index(b"rXYZ"), profile.index(b"bXYZ")
    profile[red], profile[blue] = profile[blue], profile[red]
    pixels = shown(tiff(COLOURS, iccprofile=bytes(profile)))
    assert np.abs(pixels.astype(int) - COLOURS[..., ::-1]).max() <= 1


@pytest.mark.parametrize("compression", [None, "lzw"])
@pytest.mark.parametrize("kind", ["i1", "u2", "i2", "u4", "i4", "f2", "f4", "f8"])
def test_big_endian_values_are_read_as_written(kind, compression):
    content = tiff(GREYS.astype(kind), byteorder=">", compression=compression)
    assert np.array_equal(shown(content, (0, 255))[..., 0], GREYS)


def test_a_tiff_that_pillow_has_only_opened_is_read_as_its_file():
    content = tiff(GREYS.astype(np.int16), byteorder=">", compression="lzw")
    image = upright(Image.open(io.BytesIO(content)), replace(AS_IS, value_range=(0, 255)))
    assert np.array_equal(np.asarray(image)[..., 0], GREYS)


def test_white_at_zero_is_inverted_at_any_depth():
    content = tiff(65535 - GREYS.astype(np.uint16) * 257, photometric="miniswhite")
    assert np.array_equal(shown(content)[..., 0], GREYS)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("kind", "value", "text"),
    [
        ("u1", 255, "255"),
        ("u2", 65535, "65535"),
        ("i2", 32767, "32767"),
        ("i2", -9999, "-9999.0"),
        ("f4", np.finfo("f4").min, "-3.402823e+38"),
        ("f4", np.nan, "nan"),
        ("f8", np.finfo("f8").min, "-1.7976931348623157e+308"),
    ],
)
def test_no_data_is_black_and_sets_no_range(tmp_path, kind, value, text, channels):
    for shift, name in enumerate(("a/1", "a/2", "b/1", "b/2")):
        values = np.roll(COLOURS[..., :channels], 9 * shift, 1).astype(kind)
        values[:4] = value
        (path := tmp_path / f"maps/{name}.tif").parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(tiff(values.squeeze(), text, photometric="rgb" if channels > 1 else None))
    bands = list(range(1, count_bands(path.read_bytes()) + 1))
    dataset = load_folder(tmp_path / "maps", bands=bands or None)
    assert set(dataset.preprocessing.band_ranges) == {"depth" if kind == "u1" else (1, 126)}
    pixels = np.asarray(dataset.original(0))
    expected = COLOURS[4:, :, :channels] if kind == "u1" else (COLOURS[4:, :, :channels] - 1) * 2.04
    assert not pixels[:4].any()
    assert np.abs(pixels[4:] - expected).max() < 0.6


def test_no_data_spares_other_values():
    assert np.array_equal(shown(tiff(GREYS.astype("u2") - 1, "-9999"), (-1, 254))[..., 0], GREYS)
    saturated = COLOURS | np.uint8([255, 0, 0])
    assert np.array_equal(shown(tiff(saturated, "255")), saturated)
    infrared = np.dstack([COLOURS, GREYS]).astype(np.uint16)
    infrared[0] = 0
    for extra in ("unspecified", "unassalpha"):
        assert count_bands(tiff(infrared, "0", photometric="rgb", extrasamples=[extra])) == 4


@pytest.mark.parametrize(
    ("axes", "shape"),
    [("YXC", (9, 12, 30)), ("CYX", (20, 40, 8)), ("HWC", (9, 12, 30)), (None, (9, 9, 30))],
)
def test_axes_go_by_their_names_and_not_by_their_lengths(axes, shape):
    values = np.random.default_rng(0).random(shape, np.float32)
    content = tiff(values, photometric="minisblack", metadata={"axes": axes} if axes else {})
    expected = values.transpose(1, 2, 0) if axes == "CYX" else values
    assert np.array_equal(read_bands(content).values, expected)


@pytest.mark.parametrize(
    "description", ['{"shape": [5, 24, 40]}', '{"shape": "round"}', "ImageJ=1.5\nimages=5\n"]
)
@pytest.mark.parametrize("compression", [None, "lzw"])
def test_a_description_that_does_not_fit_is_passed_over(description, compression):
    content = tiff(GREYS, description=description, metadata=None, compression=compression)
    assert np.array_equal(shown(content)[..., 0], GREYS)


def test_a_pyramid_is_its_largest_level():
    with tifffile.TiffWriter(file := io.BytesIO(), ome=True) as writer:
        writer.write(COLOURS, subifds=1, tile=(16, 16))
        writer.write(COLOURS[::2, ::2], subfiletype=1, tile=(16, 16))
    assert np.array_equal(shown(file.getvalue()), COLOURS)


def test_a_palette_gives_a_documents_colours_and_only_tints_a_microscopes_stack():
    page = Image.fromarray(COLOURS).quantize()
    document = saved(page, save_all=True, append_images=[page])
    assert np.array_equal(shown(document), page.convert("RGB"))
    tint = np.arange(256, dtype=np.uint16) * np.uint16([[0], [257], [0]])
    stack = tiff(COLOURS.transpose(2, 0, 1), imagej=True, colormap=tint)
    assert np.array_equal(shown(stack), COLOURS)


@pytest.mark.parametrize("compression", [None, "lzw", "jpeg"])
def test_a_truncated_picture_is_refused(compression):
    with pytest.raises(UnreadableImage):
        decode(tiff(COLOURS, compression=compression)[:-100], AS_IS)
