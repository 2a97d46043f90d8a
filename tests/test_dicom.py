"""DICOM files, against the standard's own formulas."""

import io
from dataclasses import replace

import imagecodecs
import numpy as np
import pytest
from support.datasets import load_folder

from finetune_app.data.images.decode import decode
from finetune_app.data.images.formats import UnreadableImage
from finetune_app.data.images.preprocessing import Preprocessing

pydicom = pytest.importorskip("pydicom")

AS_IS = Preprocessing(32, crop_pct=1.0)
RAMP = np.arange(1024, dtype=np.uint16).reshape(32, 32) * 4
CT = {"RescaleSlope": 0.5, "RescaleIntercept": -1000}
UNITS = RAMP / 2 - 1000
WINDOW = {"WindowCenter": 40, "WindowWidth": 400}
OPTIONAL = (*CT, *WINDOW, "NumberOfFrames", "PixelRepresentation", "PixelPaddingValue")
EMPTY_TABLES = {key: [pydicom.Dataset()] for key in ("VOILUTSequence", "ModalityLUTSequence")}


def scan(values, kind="MONOCHROME2", bits=12, compress=False, frame=None, **elements):
    file = pydicom.Dataset()
    file.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    file.set_pixel_data(values, kind, bits)
    for keyword, value in elements.items():
        if isinstance(value, bytes):  # as a scanner may write it, and pydicom would not
            tag = pydicom.tag.Tag(keyword)
            kind = pydicom.datadict.dictionary_VR(tag)[:2]
            raw = pydicom.dataelem.RawDataElement(tag, kind, len(value), value, 0, False, True)
            file[tag] = raw
        else:
            setattr(file, keyword, value)
    if compress:
        file.compress(pydicom.uid.RLELossless)
    if frame:
        file.file_meta.TransferSyntaxUID = getattr(pydicom.uid, frame[0])
        file.PixelData = pydicom.encaps.encapsulate([bytes(frame[1])])
    pydicom.filewriter.correct_ambiguous_vr(file, is_little_endian=True)
    file.set_original_encoding(False, True, "iso8859")  # so that raw elements stay as they are
    file.save_as(content := io.BytesIO(), enforce_file_format=True)
    return content.getvalue()


def _table():
    item = pydicom.Dataset()
    item.add_new("LUTDescriptor", "US", [256, 1000, 16])
    item.add_new("LUTData", "US", [level**2 for level in range(256)])
    return {"VOILUTSequence": [item]}


def _enhanced():
    rescale, window, group = (pydicom.Dataset() for _ in range(3))
    rescale.update(CT)
    window.update(WINDOW)
    group.update({"PixelValueTransformationSequence": [rescale], "FrameVOILUTSequence": [window]})
    return {"SharedFunctionalGroupsSequence": [group]}


@pytest.mark.parametrize("kind", ["MONOCHROME2", "MONOCHROME1"])
@pytest.mark.parametrize(
    ("elements", "value_range", "expected"),
    [
        ({"compress": True}, "depth", RAMP / 4095),
        ({"WindowCenter": 0, "WindowWidth": 0}, "depth", RAMP / 4095),
        (CT | {"WindowCenter": [40, 9], "WindowWidth": [400, 9]}, "depth", (UNITS + 160) / 399),
        (CT | {"WindowCenter": 40, "WindowWidth": 400}, (-1000, 400), (UNITS + 1000) / 1400),
        ({"WindowCenter": None, "WindowWidth": 400}, "depth", RAMP / 4095),
        ({"WindowCenter": b"n/a ", "WindowWidth": b"n/a "}, "depth", RAMP / 4095),
        (dict.fromkeys(OPTIONAL) | EMPTY_TABLES, "depth", RAMP / 4095),
        ({"RescaleSlope": None, "RescaleIntercept": -1000}, (-1000, 3095), RAMP / 4095),
        (CT | {"RescaleSlope": [0.5, 0.5]}, (-1000, 400), (UNITS + 1000) / 1400),
        (CT | {"RescaleSlope": b"0,5 "}, (-1000, 400), (UNITS + 1000) / 1400),
        (CT | WINDOW | {"VOILUTFunction": None}, "depth", (UNITS + 160) / 399),
        (CT | {"WindowCenter": [0, 40], "WindowWidth": [0, 400]}, "depth", (UNITS + 160) / 399),
        (CT | WINDOW | {"VOILUTFunction": "LINEAR_EXACT"}, "depth", (UNITS + 160) / 400),
        (CT | WINDOW | {"VOILUTFunction": "SIGMOID"}, "depth", 1 / (1 + np.exp(0.4 - UNITS / 100))),
        (WINDOW | {"RescaleSlope": -0.5, "RescaleIntercept": 1000}, "depth", (160 - UNITS) / 399),
        (_enhanced(), "depth", (UNITS + 160) / 399),
        (_table(), "depth", ((RAMP - 1000.0).clip(0) / 255) ** 2),
    ],
)
def test_rescale_window_and_inverted_greys(kind, elements, value_range, expected):
    pixels = decode(scan(RAMP, kind, **elements), replace(AS_IS, value_range=value_range))
    expected = 1 - expected.clip(0, 1) if kind == "MONOCHROME1" else expected.clip(0, 1)
    assert np.abs(pixels - 255 * expected[..., None]).max() < 0.6


def test_colour_is_kept_and_what_is_no_single_image_is_named():
    colours = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    assert np.array_equal(decode(scan(colours, "RGB", 8), AS_IS), colours)
    with pytest.raises(UnreadableImage, match="2 frames"):
        decode(scan(np.stack([RAMP, RAMP])), AS_IS)
    with pytest.raises(UnreadableImage, match="less than expected"):
        decode(scan(RAMP)[:-500], AS_IS)
    with pytest.raises(UnreadableImage, match="RescaleSlope is 'half'"):
        decode(scan(RAMP, RescaleSlope=b"half"), AS_IS)


def _lossless_jpeg(values, bits):
    space = "RGB" if values.ndim == 3 else None
    options = {"colorspace": space, "outcolorspace": space, "bitspersample": bits}
    return imagecodecs.jpeg8_encode(values, lossless=True, **options)


@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        ("JPEGLosslessSV1", _lossless_jpeg),
        ("JPEGLossless", _lossless_jpeg),
        ("JPEGLSLossless", lambda values, bits: imagecodecs.jpegls_encode(values)),
        ("JPEG2000Lossless", lambda v, bits: imagecodecs.jpeg2k_encode(v, bitspersample=bits)),
    ],
)
@pytest.mark.parametrize(
    ("values", "kind", "bits"),
    [
        (RAMP, "MONOCHROME2", 12),
        (RAMP.astype(np.int16) - 2048, "MONOCHROME2", 12),
        (RAMP.astype(np.int16) - 2048, "MONOCHROME1", 16),
        (np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8), "RGB", 8),
    ],
)
def test_lossless_compression_changes_nothing(syntax, encode, values, kind, bits):
    unsigned = values.view(f"u{values.itemsize}") & (2**bits - 1)
    content = scan(values, kind, bits, frame=(syntax, encode(unsigned, bits)))
    wide = replace(AS_IS, value_range=(-2048, 4095))
    assert np.array_equal(decode(content, wide), decode(scan(values, kind, bits), wide))


@pytest.mark.parametrize("kind", ["MONOCHROME2", "MONOCHROME1"])
@pytest.mark.parametrize(
    ("outside", "padding"),
    [
        (-2000, {"PixelPaddingValue": -2000}),
        (-2000, {"PixelPaddingValue": (63536).to_bytes(2, "little")}),
        (30000, {"PixelPaddingValue": 32000, "PixelPaddingRangeLimit": 29000}),
    ],
)
def test_padding_is_black_and_sets_no_range(tmp_path, kind, outside, padding):
    random = np.random.default_rng(0)
    for name in ("a/1", "a/2", "b/1", "b/2"):
        values = random.integers(100, 200, (32, 32), np.int16)
        values[:8] = outside
        (path := tmp_path / f"scans/{name}.dcm").parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(scan(values, kind, 16, **padding))
    dataset = load_folder(tmp_path / "scans")
    assert dataset.preprocessing.value_range == (100, 199)
    expected = 255 * np.abs((values[8:] - 100) / 99 - (kind == "MONOCHROME1"))
    pixels = np.asarray(dataset.original(3))[..., 0]
    assert not pixels[:8].any()
    assert np.abs(pixels[8:] - expected).max() < 0.6


def test_a_scan_with_an_empty_window_looks_like_the_others(tmp_path):
    for shift, name in enumerate(("a/1", "a/2", "b/1", "b/2")):
        (path := tmp_path / f"scans/{name}.dcm").parent.mkdir(parents=True, exist_ok=True)
        window = WINDOW if shift else dict.fromkeys(WINDOW)
        path.write_bytes(scan(np.roll(RAMP, 8 * shift, 0), **CT, **window))
    pixels = np.asarray(load_folder(tmp_path / "scans").original(0))[..., 0]
    assert np.abs(pixels - 255 * ((UNITS + 160) / 399).clip(0, 1)).max() < 0.6


@pytest.mark.parametrize(
    ("window", "value_range"),
    [({}, (-1000, -901)), ({"WindowCenter": -950, "WindowWidth": 100}, "depth")],
)
def test_a_folder_of_scans_is_found_and_keeps_its_signal(tmp_path, window, value_range):
    random = np.random.default_rng(0)
    for label in "ab":
        (folder := tmp_path / "scans" / label).mkdir(parents=True)
        for name in ("one.DCM", "IM0002", "1.2.840.3", "DICOMDIR"):
            values = random.integers(0, 100, (32, 32), np.uint16) * 2
            (folder / name).write_bytes(scan(values, **CT, **window))
    dataset = load_folder(tmp_path / "scans")
    assert (len(dataset.source), dataset.warnings) == (6, [])
    assert dataset.preprocessing.value_range == value_range
    assert dataset.original(0).getextrema()[0] == (0, 255)
