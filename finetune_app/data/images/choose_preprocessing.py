"""Choose a run's `Preprocessing`, from the weights' own and a sample of the training images."""

import math
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from finetune_app.core.config import Config
from finetune_app.core.errors import UserError, counted
from finetune_app.core.hardware import decoding_threads
from finetune_app.core.world import World
from finetune_app.data.images import levels
from finetune_app.data.images.decode import SIDEWAYS, decode, size_of, upright_size
from finetune_app.data.images.formats import opened
from finetune_app.data.images.levels import ValueStats
from finetune_app.data.images.preprocessing import FITS, Preprocessing, Range, channels_for
from finetune_app.data.images.tiff import MAX_BANDS
from finetune_app.data.samples import Source

# How many images each choice goes by.
_SAMPLE_FOR_PREPROCESSING = 256
_SAMPLE_FOR_BAND_COUNT = 48
_SAMPLE_FOR_SHAPES = 4096
_SAMPLE_FOR_TYPICAL_SIZE = 15
_SAMPLE_FOR_EMPHASIS = 192

# An image up to this much longer than the input's shape counts as having that shape.
_SAME_SHAPE = 1.05
_MAX_WINDOWS = 7
# A typical image that spans fewer of the 256 grey levels gets a warning.
_MIN_GREY_LEVELS = 16

_EMPHASIS_IMAGE_SIZE = 64
# The chance of emphasising any band by luck. It is too small to make a held-out score optimistic.
_EMPHASIS_SIGNIFICANCE = 1e-3


@dataclass(frozen=True)
class _Probe:
    """What one image of the sample showed."""

    size: tuple[int, int]  # upright (width, height)
    stats: list[ValueStats | None]  # of the picture or of each band; None for 8 bits
    band_count: int = 0


def choose_preprocessing(
    source: Source, pretrained: Preprocessing, config: Config, world: World
) -> Preprocessing:
    """Adapt the weights' preprocessing to the images, and say how in the source's notes."""
    data = config.data
    bands = tuple(data.bands or ())
    probes = _probe_sample(source, _SAMPLE_FOR_PREPROCESSING, config, world)
    if bands:
        max_band_count = max((probe.band_count for probe in probes), default=MAX_BANDS)
        if max(bands) > max_band_count:
            raise UserError(
                f"data.bands names band {max(bands)}, and the images have {max_band_count}."
            )

    fit = data.fit
    if fit == "auto":  # what matters may lie at an edge, so all of the image is shown
        fit = "pad" if pretrained.fit == "pad" else "squash"
    sizes = {probe.size for probe in probes}
    if fit == "crop" and not bands and _count_windows(pretrained, sizes) == 1:
        # A few long images would change that, and the size alone is cheap to read.
        larger_sample = source.fixed_sample(_SAMPLE_FOR_SHAPES, split=None)
        read_size = partial(size_of, preprocessing=Preprocessing())
        sizes.update(_survey(source, larger_sample, read_size, config, world).values())

    stats_by_band = _stats_by_band(probes)
    crop_mode_of = {name: crop_mode for crop_mode, name in FITS.items()}
    chosen = replace(
        pretrained,
        crop_mode=crop_mode_of[fit],
        # Squashing and padding are for showing all of an image, so they keep no margin.
        crop_pct=pretrained.crop_pct if fit == "crop" else 1.0,
        windows=_count_windows(pretrained, sizes) if fit == "crop" else 1,
        mean=_typed_statistic("mean", data.mean, bands) or pretrained.mean,
        std=_typed_statistic("std", data.std, bands) or pretrained.std,
        value_range=_choose_value_range(data.value_range, stats_by_band, bands),
        bands=bands,
        band_count=_required_band_count(bands, probes),
        is_deep=any(stats_by_band),
    )

    source.notes.append(_describe_fit(chosen, sizes))
    if bands:
        source.notes.append(f"The model sees {chosen.named_bands} of each image (data.bands).")
    if chosen.is_deep:
        source.notes.append(_describe_range(chosen))
        source.warnings.extend(_warn_of_few_levels(chosen, stats_by_band))
    if not (data.mean or data.std) and _may_emphasise(pretrained):
        return _emphasise_bands(chosen, source, config, world)
    return chosen


def choose_bands(
    source: Source, config: Config, world: World, pretrained: Preprocessing | None = None
) -> list[int] | None:
    """Resolve `data.bands`, on which the model's first layer depends.

    The majority of the images decides, and the data check names those that differ.
    """
    if config.data.bands:
        return config.data.bands
    sample = source.fixed_sample(_SAMPLE_FOR_BAND_COUNT)
    counts = _survey(source, sample, levels.count_bands, config, world)
    count = _most_common(Counter(counts.values()))
    if not count:
        return None
    if pretrained and pretrained.band_count == count:
        return list(pretrained.bands)
    if count > MAX_BANDS:
        raise UserError(f"The images have {count} bands or pages, and the limit is {MAX_BANDS}.")
    return list(range(1, count + 1))


def typical_size(source: Source, config: Config) -> tuple[int, int]:
    """The (height, width) that most training images fit into, upright or lying."""
    probes = _probe_sample(source, _SAMPLE_FOR_TYPICAL_SIZE, config, World())
    sizes = [probe.size for probe in probes] or [(1, 1)]
    width, height = np.quantile(sizes, 0.75, axis=0).astype(int).tolist()
    return height, width


def _survey(
    source: Source, indices: list[int], measure: Callable[[Any], Any], config: Config, world: World
) -> dict[int, Any]:
    threads = decoding_threads(config.data.workers, world)
    return world.on_main(lambda: source.survey(indices, measure, threads))


def _probe_sample(source: Source, count: int, config: Config, world: World) -> list[_Probe]:
    probe = partial(_probe, bands=tuple(config.data.bands or ()))
    return list(_survey(source, source.fixed_sample(count), probe, config, world).values())


def _probe(content: bytes | Image.Image, bands: tuple[int, ...]) -> _Probe:
    if not bands:
        with opened(content) as image:
            return _Probe(upright_size(image), [levels.measure_picture(image, content)])
    stored = levels.read_bands(content)
    height, width, band_count = stored.values.shape
    size = (height, width) if stored.orientation >= min(SIDEWAYS) else (width, height)
    planes = levels.pick_bands(stored, bands) if band_count >= max(bands) else []
    stats = [levels.measure_values(plane, stored.white) for plane in planes]
    return _Probe(size, stats, band_count)


def _stats_by_band(probes: list[_Probe]) -> list[list[ValueStats]]:
    """For each band, or for the one picture, the stats of the images that have over 8 bits."""
    by_image = [probe.stats for probe in probes if probe.stats]
    return [list(filter(None, band)) for band in zip(*by_image, strict=True)]


def _most_common(counts: Counter[int]) -> int:
    """The larger of two that tie, and 0 if there is none."""
    return max(counts, key=lambda value: (counts[value], value), default=0)


def _required_band_count(bands: tuple[int, ...], probes: list[_Probe]) -> int:
    """How many bands a file must have, or 0 for any number."""
    if bands == (1,):  # the first page of any file
        return 0
    counts = Counter(probe.band_count for probe in probes)
    most_common = _most_common(counts)
    if len(counts) > 1 and len(bands) != most_common:  # some bands, from files that differ
        return 0
    return most_common


def _count_windows(preprocessing: Preprocessing, sizes: set[tuple[int, int]]) -> int:
    """How many cover the longest image. The number is odd, so that one lies in the middle."""
    input_height, input_width = preprocessing.input_size
    aspects = [width / height * input_height / input_width for width, height in sizes]
    longest = max((max(aspect, 1 / aspect) for aspect in aspects), default=1)
    if longest <= _SAME_SHAPE:
        return 1
    odd_count = math.ceil(longest) | 1
    return min(odd_count, _MAX_WINDOWS)


def _typed_statistic(
    key: str, values: list[float] | None, bands: tuple[int, ...]
) -> tuple[float, ...] | None:
    if not values:
        return None
    channels = channels_for(bands)
    if len(values) not in (1, channels):
        raise UserError(f"data.{key} needs one number, or one for each of {channels} channels.")
    return tuple(values)


def _choose_value_range(
    typed: Any, stats_by_band: list[list[ValueStats]], bands: tuple[int, ...]
) -> Any:
    if np.ndim(typed) == 2 and len(typed) != len(bands):
        raise UserError(
            f"data.value_range has {len(typed)} pairs, and data.bands has "
            f"{counted(len(bands), 'band')}."
        )
    if typed != "auto":
        return typed
    if not any(stats_by_band):
        return "depth"
    if bands:
        return levels.choose_band_ranges(stats_by_band)
    return levels.choose_range(stats_by_band[0])


def _describe_fit(chosen: Preprocessing, sizes: set[tuple[int, int]]) -> str:
    height, width = chosen.input_size
    verb = {"crop": "cropped", "squash": "resized", "pad": "padded"}[chosen.fit]
    kept_share = min((chosen.kept_share(*size) for size in sizes), default=1)
    kept = "the whole" if kept_share > 0.995 else f"at least {kept_share:.0%} of each"
    return (
        f"Images are {verb} to {height} x {width} px, and the model sees {kept} image "
        f"(data.fit={chosen.fit})."
    )


def _describe_range(chosen: Preprocessing) -> str:
    ranges = chosen.band_ranges
    if isinstance(ranges[0], str):
        how = "by their bit depth, or a DICOM file's window"
    elif len(set(ranges)) == 1:
        black, white = ranges[0]
        how = f"from {black:g} to {white:g}"
    else:
        how = "by each band's own range"
    return f"Images of over 8 bits are scaled {how} (data.value_range)."


def _warn_of_few_levels(chosen: Preprocessing, stats_by_band: list[list[ValueStats]]) -> list[str]:
    shares = []
    for band, value_range in zip(stats_by_band, chosen.band_ranges, strict=True):
        shares += [_share_of_range(stats, value_range) for stats in band]
    typical_levels = 255 * float(np.median(shares))
    if typical_levels < _MIN_GREY_LEVELS:
        return [
            f"A typical image spans only {typical_levels:.0f} of 256 grey levels in this range. "
            "Set 'data.value_range=[black,white]' to the values that matter."
        ]
    return []


def _share_of_range(stats: ValueStats, value_range: Range) -> float:
    if not isinstance(value_range, str):
        black, white = value_range
        return (stats.high - stats.low) / (white - black)
    if stats.window:  # the file is shown through its own window
        return 1
    return (stats.high - stats.low) / stats.white


def _may_emphasise(pretrained: Preprocessing) -> bool:
    """Not for weights that were trained on bands, and come with their own normalisation."""
    repeats_rgb = pretrained.std[3:] == pretrained.std[:-3]
    return pretrained.channels > 3 and not pretrained.band_count and repeats_rgb


def _emphasise_bands(
    chosen: Preprocessing, source: Source, config: Config, world: World
) -> Preprocessing:
    """Standardise the few bands that tell the labels apart, to weigh as much as all bands did.

    A first layer that was made for RGB averages many bands into three. One band among a dozen is
    then lost in the others, for as long as that layer is frozen.
    """
    small = replace(chosen, image_size=_EMPHASIS_IMAGE_SIZE, windows=1)

    def measure(content: bytes | Image.Image) -> np.ndarray:
        return _band_features(decode(content, small))

    sample = source.fixed_sample(_SAMPLE_FOR_EMPHASIS)
    features_of = _survey(source, sample, measure, config, world)
    if not features_of:
        return chosen
    features = np.array(list(features_of.values()))
    channels = _informative_channels(features, source.strata[list(features_of)])
    if not len(channels):
        return chosen

    numbers = ", ".join(str(chosen.bands[channel]) for channel in channels)
    source.notes.append(
        f"The bands that plainly follow the labels start with more weight (data.std): {numbers}."
    )
    image_means = features[:, 0, channels]
    image_stds = features[:, 1, channels]
    overall_std = np.sqrt(image_means.var(0) + np.square(image_stds).mean(0))
    mean = np.array(chosen.mean)
    std = np.array(chosen.std)
    mean[channels] = image_means.mean(0)
    std[channels] = overall_std * len(channels) / chosen.channels
    return replace(chosen, mean=tuple(mean.tolist()), std=tuple(std.tolist()))


def _band_features(pixels: np.ndarray) -> np.ndarray:
    """(features, channels) of one image."""
    values = pixels / 255
    return np.array(
        [
            values.mean((0, 1)),
            values.std((0, 1)),
            values.min((0, 1)),
            values.max((0, 1)),
            np.abs(np.diff(values, axis=0)).mean((0, 1)),  # roughness down
            np.abs(np.diff(values, axis=1)).mean((0, 1)),  # and across
        ]
    )


def _informative_channels(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Those with a feature that follows the labels. Empty if most have one, as in most data."""
    from scipy.stats import rankdata
    from sklearn.feature_selection import f_classif

    image_count, feature_count, channel_count = features.shape
    with warnings.catch_warnings(action="ignore"):  # about flat bands, whose p-value is NaN
        _, p_values = f_classif(rankdata(features.reshape(image_count, -1), axis=0), labels)
    is_significant = p_values < _EMPHASIS_SIGNIFICANCE / p_values.size  # Bonferroni's correction
    channels = np.flatnonzero(is_significant.reshape(feature_count, channel_count).any(0))
    return channels if len(channels) <= channel_count / 2 else channels[:0]
