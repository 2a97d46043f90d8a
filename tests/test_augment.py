"""Augmentation, judged by what its output shows and not by its own arithmetic."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance
from scipy import stats
from support.photos import picture

from finetune_app.core.config import AugmentConfig
from finetune_app.data.batches import Augmenter, uniform_draws
from finetune_app.data.images.decode import decode
from finetune_app.data.images.preprocessing import Preprocessing

AS_IS = Preprocessing(32, crop_pct=1.0)
COLOURS = np.array(picture(0, size=(32, 32)))
NOTHING = AugmentConfig(min_area=1, max_aspect=1, flip=False, jitter=0)


def _views(pixels, count, preprocessing=None, **changes):
    """(N, H, W, 3), from 0 to 255."""
    preprocessing = preprocessing or Preprocessing(pixels.shape[:2], crop_pct=1.0)
    plain = replace(preprocessing, mean=(0, 0, 0), std=(1 / 255,) * 3)
    images = torch.tensor(pixels).expand(count, -1, -1, -1)
    views = Augmenter(replace(NOTHING, **changes), plain, 0).view(images, np.arange(count), 0)
    return views.permute(0, 2, 3, 1).numpy()


def _ruler(height, width):
    """Each pixel's red and green are its own x and y, times four."""
    y, x = np.mgrid[:height, :width] * 4 + 2
    return np.stack([x, y, 0 * x], -1).astype(np.uint8)


def _smooth(height, width):
    return picture(1, size=(5, 4)).resize((width, height), Image.Resampling.BICUBIC)


def _is_uniform(values, low, high):
    return stats.kstest(values, "uniform", (low, high - low)).pvalue > 0.001


def test_a_crop_is_pillows_crop_of_a_box_within_the_limits():
    options = {"min_area": 0.3, "max_aspect": 1.2}
    rulers = _views(_ruler(60, 60), 300, **options) / 4
    steps = (rulers[:, 50, 50, :2] - rulers[:, 10, 10, :2]) / 40
    corners, sides = rulers[:, 10, 10, :2] - 10.5 * steps, 60 * steps
    assert corners.min() > -0.01
    assert (corners + sides).max() < 60.01
    free = sides.max(1) < 59.9  # not cut short by the image's edge
    areas, aspects = sides.prod(1) / 3600, np.log(sides[:, 0] / sides[:, 1])
    assert _is_uniform(areas[areas < 0.8], 0.3, 0.8)
    assert _is_uniform(aspects[areas < 0.8], -np.log(1.2), np.log(1.2))
    for axis in range(2):
        assert _is_uniform(corners[free, axis] / (60 - sides[free, axis]), 0, 1)

    photo = _smooth(60, 60)
    for view, corner, side in zip(
        _views(np.array(photo), 20, **options), corners, sides, strict=False
    ):
        box = np.clip([*corner, *corner + side], 0, 60).tolist()
        assert np.abs(view - photo.resize((60, 60), Image.Resampling.BILINEAR, box)).max() < 1.6


@pytest.mark.parametrize("size", [(48, 48), (32, 60)])
def test_a_rotation_is_pillows_rotation_by_an_angle_within_the_limit(size):
    y, x = size[0] // 2, size[1] // 2
    rulers = _views(_ruler(*size), 200, rotate=40)
    along = rulers[:, y, x + 5, :2] - rulers[:, y, x - 5, :2]
    angles = np.degrees(np.arctan2(along[:, 1], along[:, 0]))
    assert _is_uniform(angles, -40, 40)
    photo, middle = _smooth(*size), np.s_[y - 10 : y + 10, x - 10 : x + 10]
    for view, angle in zip(_views(np.array(photo), 20, rotate=40), angles, strict=False):
        expected = np.array(photo.rotate(angle, Image.Resampling.BILINEAR))
        assert np.abs(view - expected)[middle].max() < 1.1


def test_jitter_is_pillows_contrast_and_brightness_by_factors_within_the_limit():
    photo = _smooth(32, 32).convert("L").convert("RGB").point(lambda value: 60 + value // 2)
    pixels = np.array(photo)
    views = _views(pixels, 200, jitter=0.3)
    brightness = views.mean((1, 2, 3)) / pixels.mean()
    contrast = views.std((1, 2, 3)) / pixels.std() / brightness
    assert _is_uniform(brightness, 0.7, 1.3)
    assert _is_uniform(contrast, 0.7, 1.3)
    assert abs(np.corrcoef(brightness, contrast)[0, 1]) < 0.2
    for view, gain, spread in zip(views[:20], brightness, contrast, strict=False):
        expected = ImageEnhance.Brightness(ImageEnhance.Contrast(photo).enhance(spread)).enhance(
            gain
        )
        assert np.abs(view - expected).max() < 2.5


@pytest.mark.parametrize("turned", [False, True])
def test_training_crops_reach_the_ends_of_a_long_image_without_distorting_it(turned):
    ruler = _ruler(16, 60).transpose(1, 0, 2) if turned else _ruler(16, 60)
    cropping = Preprocessing(16, crop_pct=1.0, windows=5)
    places = _views(decode(Image.fromarray(ruler), cropping), 60, cropping)[..., 0].round()
    assert set(np.unique(places)) == set(np.unique(ruler[..., 0]))
    assert set(np.ptp(places, axis=(1, 2))) == {15 * 4}


def test_draws_are_independent_across_columns_positions_views_and_seeds():
    positions = np.arange(4000)
    draws = [uniform_draws(seed, view, positions) for seed, view in ((0, 0), (0, 1), (1, 0))]
    columns = np.concatenate([*draws, np.roll(draws[0], 1, 0)], 1)
    assert all(_is_uniform(column, -1, 1) for column in columns.T)
    assert np.abs(np.corrcoef(columns.T) - np.eye(columns.shape[1])).max() < 0.07


def test_a_view_depends_on_the_image_and_the_view_but_not_on_its_batch():
    augmenter = Augmenter(
        AugmentConfig(min_area=0.6, max_aspect=1.3, flip=True, jitter=0.2, rotate=10), AS_IS, seed=0
    )
    images, positions = torch.tensor(COLOURS).expand(4, -1, -1, -1), np.arange(4)
    batch = augmenter.view(images, positions, 0)
    torch.testing.assert_close(augmenter.view(images[2:], positions[2:], 0), batch[2:])
    assert not batch[0].allclose(batch[1], atol=0.1)
    assert not batch.allclose(augmenter.view(images, positions, 1), atol=0.1)


def test_with_only_flips_a_view_is_the_image_or_its_mirror():
    augmenter = Augmenter(
        AugmentConfig(min_area=1, max_aspect=1, flip=True, jitter=0), AS_IS, seed=0
    )
    images = torch.tensor(COLOURS).expand(40, -1, -1, -1)
    plain, views = AS_IS.centre_view(images)[0], augmenter.view(images, np.arange(40), 0)
    kept = sum(view.allclose(plain, atol=1e-4) for view in views)
    mirrored = sum(view.allclose(plain.flip(-1), atol=1e-4) for view in views)
    assert kept + mirrored == 40
    assert 10 < mirrored < 30
