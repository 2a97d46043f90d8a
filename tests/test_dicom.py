"""DICOM files, against the standard's own formulas."""

import io
from dataclasses import replace

import numpy as np
import pytest
from support.datasets import load_folder

from finetune_app.data.decode import UnreadableImage, decode
from finetune_app.data.preprocessing import Preprocessing

pydicom = pytest.importorskip("pydicom")

AS_IS = Preprocessing(32, crop_pct=1.0)
RAMP = np.arange(1024, dtype=np.uint16).reshape(32, 32) * 4
CT = {"RescaleSlope": 0.5, "RescaleIntercept": -1000}
UNITS = RAMP / 2 - 1000


def scan(values, kind="MONOCHROME2", bits=12, compress=False, **elements):
    file = pydicom.Dataset()
    file.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    file.set_pixel_data(values, kind, bits)
    file.update(elements)
    if compress:
        file.compress(pydicom.uid.RLELossless)
    file.save_as(content := io.BytesIO(), enforce_file_format=True)
    return content.getvalue()


def _table():
    item = pydicom.Dataset()
    item.add_new("LUTDescriptor", "US", [256, 1000, 16])
    item.add_new("LUTData", "US", [level**2 for level in range(256)])
    return {"VOILUTSequence": [item]}


@pytest.mark.parametrize("kind", ["MONOCHROME2", "MONOCHROME1"])
@pytest.mark.parametrize(
    ("elements", "value_range", "expected"),
    [
        ({"compress": True}, "depth", RAMP / 4095),
        ({"WindowCenter": 0, "WindowWidth": 0}, "depth", RAMP / 4095),
        (CT | {"WindowCenter": [40, 9], "WindowWidth": [400, 9]}, "depth", (UNITS + 160) / 399),
        (CT | {"WindowCenter": 40, "WindowWidth": 400}, (-1000, 400), (UNITS + 1000) / 1400),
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
