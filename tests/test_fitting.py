"""What `auto` chooses for the fit and the range of values."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from support.datasets import SMALL, load_folder


def _save(root, make, extension="png"):
    for number in range(8):
        (root / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        pixels = make(np.random.default_rng(number))
        Image.fromarray(pixels).save(root / "ab"[number % 2] / f"{number}.{extension}")
    return root


def _noise(height, width, channels=3):
    shape = (height, width, channels) if channels else (height, width)
    return lambda random: random.integers(0, 200, shape, np.uint8)


@pytest.mark.parametrize(
    ("shape", "given", "fit"),
    [
        ((40, 40), SMALL, "squash"),
        ((30, 40), replace(SMALL, crop_pct=0.875), "squash"),
        ((80, 10, None), SMALL, "squash"),
        ((80, 10), replace(SMALL, crop_mode="border", crop_pct=1.15), "pad"),
    ],
)
def test_by_default_the_whole_image_is_shown(tmp_path, shape, given, fit):
    root = _save(tmp_path / "photos", _noise(*shape))
    dataset = load_folder(root, given=given)
    assert (dataset.preprocessing.fit, dataset.preprocessing.crop_pct) == (fit, 1)
    # A resumed run is given what auto became.
    assert load_folder(root, given=given, fit=fit).preprocessing == dataset.preprocessing


def test_a_crop_that_was_asked_for_says_what_it_hides_and_trains_on_all(tmp_path):
    dataset = load_folder(_save(tmp_path / "photos", _noise(10, 40)), fit="crop")
    assert "hides over half of 8 images" in dataset.warnings[0]
    assert dataset.preprocessing.windows == 5


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        (0, 1023, np.uint16),
        (0, 4095, np.uint16),
        (29260, 29700, np.uint16),
        (0, 65535, np.uint16),
        (-1000, 400, np.int32),
        (0, 1, np.float32),
        (-0.002, 0.003, np.float32),
    ],
)
def test_deep_images_keep_their_signal_under_one_range(tmp_path, low, high, dtype):
    def make(random):
        ramp = np.tile(np.linspace(0, 1, 64), (64, 1)) * random.choice([0.5, 1])
        pixels = (low + (high - low) * ramp).astype(dtype)
        pixels[0, random.integers(64)] = 65535 if dtype == np.uint16 else high  # a hot pixel
        return pixels

    root = _save(tmp_path / "scans", make, "tif")
    dataset = load_folder(root)
    rows = np.stack([np.array(dataset.original(index))[1, :, 0] for index in range(8)])
    assert set(rows[:, 0]) == {0}
    half, whole = sorted(set(rows[:, -1].tolist()))
    assert whole >= 204
    assert half == pytest.approx(whole / 2, abs=1)
    stored = dataset.preprocessing.to_record()["value_range"]
    assert load_folder(root, value_range=stored).preprocessing == dataset.preprocessing


def test_a_range_that_flattens_the_images_is_named(tmp_path):
    root = _save(tmp_path / "scans", lambda random: random.integers(0, 999, (9, 9), np.uint16))
    assert "only 4 of 256 grey levels" in load_folder(root, value_range="full").warnings[0]


def test_mean_and_std_can_be_set(tmp_path):
    root = _save(
        tmp_path / "photos",
        lambda random: (
            np.full((9, 9), 153, np.uint8) - random.integers(2, size=(9, 9), dtype=np.uint8)
        ),
    )
    dataset = load_folder(root, mean=[0.5], std=[0.1, 0.2, 0.4])
    view = dataset.preprocessing.centre_view(dataset.images.read(np.arange(2)))
    assert view.mean((0, 2, 3)).tolist() == pytest.approx([1, 0.5, 0.25], abs=0.04)


def test_one_long_image_outside_the_first_sample_is_not_cropped(tmp_path):
    _save(tmp_path / "photos/train", _noise(20, 20))
    _save(tmp_path / "photos/val", _noise(21, 21))
    Image.new("RGB", (90, 20)).save(tmp_path / "photos/val/a/long.png")
    assert load_folder(tmp_path / "photos").preprocessing.fit == "squash"


def test_grey_images_that_were_saved_in_colour_are_not_taken_for_photos(tmp_path):
    root = _save(tmp_path / "scans", lambda random: _noise(30, 40, 1)(random).repeat(3, 2), "jpg")
    assert load_folder(root).preprocessing.fit == "squash"
