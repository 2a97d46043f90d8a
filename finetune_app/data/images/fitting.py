"""Choose how images are fitted to the model's input, from a sample of the training images."""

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
from finetune_app.core.errors import UserError
from finetune_app.core.hardware import cores_per_rank
from finetune_app.core.world import World
from finetune_app.data.images import levels
from finetune_app.data.images import levels as bands
from finetune_app.data.images.decode import decode, size_of, upright_size
from finetune_app.data.images.formats import opened
from finetune_app.data.images.preprocessing import FITS, Preprocessing, channels_for
from finetune_app.data.images.tiff import MAX_BANDS
from finetune_app.data.samples import Source

# Strengthen the few bands that tell the labels apart.
#
# A first layer that was made for RGB averages many bands into three. One band among a dozen is then
# lost in the others, for as long as that layer is frozen.


_SIDE, _IMAGES_FOR_EMPHASIS = 64, 192
# Of picking any band by luck. It is so small that the choice cannot flatter a held-out score.
_CHANCE = 1e-3


def may_emphasise(given: Preprocessing) -> bool:
    """Not for weights that were trained on bands, and come with their own normalisation."""
    return given.channels > 3 and not given.band_count and given.std[3:] == given.std[:-3]


def emphasised(given: Preprocessing, source: Source, threads: int, world: World) -> Preprocessing:
    """Such bands are standardised, and together weigh as much as all did."""
    small, some = (
        replace(given, image_size=_SIDE, windows=1),
        source.spread_sample(_IMAGES_FOR_EMPHASIS),
    )
    found = world.on_main(
        lambda: source.survey(some, lambda own: _band_statistics(decode(own, small)), threads)
    )
    statistics = np.array(list(found.values()))
    if not found or not len(bands := _telling_bands(statistics, source.strata[list(found)])):
        return given
    source.notes.append(
        f"Band(s) {', '.join(str(given.bands[at]) for at in bands)} alone plainly follow the "
        "labels, and start with more weight (data.std)."
    )
    means, spreads = statistics[:, 0, bands], statistics[:, 1, bands]
    mean, std = np.array(given.mean), np.array(given.std)
    mean[bands] = means.mean(0)
    std[bands] = np.sqrt(means.var(0) + np.square(spreads).mean(0)) * len(bands) / given.channels
    return replace(given, mean=tuple(mean.tolist()), std=tuple(std.tolist()))


def _band_statistics(pixels: np.ndarray) -> np.ndarray:
    """A row each for the bands' mean, spread, extremes, and roughness down and across."""
    values = pixels / 255
    plain = [measure(values, (0, 1)) for measure in (np.mean, np.std, np.min, np.max)]
    return np.array(plain + [np.abs(np.diff(values, axis=axis)).mean((0, 1)) for axis in (0, 1)])


def _telling_bands(statistics: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Their places among the channels. None if most bands tell, as they do in most data."""
    from scipy.stats import rankdata
    from sklearn.feature_selection import f_classif

    count, kinds, channels = statistics.shape
    with warnings.catch_warnings(action="ignore"):  # of flat bands, whose chance is NaN
        chances = f_classif(rankdata(statistics.reshape(count, -1), axis=0), labels)[1]
    found = np.flatnonzero((chances < _CHANCE / chances.size).reshape(kinds, channels).any(0))
    return found if 2 * len(found) <= channels else found[:0]


# Choose how images are fitted to the model's input, from a sample of the training images.


_SAMPLE, _SAMPLE_OF_BANDS, _SAMPLE_OF_SHAPES, _SAMPLE_OF_SIZES = 256, 48, 4096, 15
# An image up to this much longer than the input's shape counts as having that shape.
_SAME_SHAPE = 1.05
_MOST_WINDOWS = 7
_FEW_LEVELS = 16


@dataclass(frozen=True)
class _Look:
    size: tuple[int, int]
    signals: list[levels.Signal | None]  # of the picture or each band, where it has over 8 bits
    band_count: int = 0


def choose_bands(
    source: Source, config: Config, world: World, known: Preprocessing | None = None
) -> list[int] | None:
    """`data.bands`, which the model's first layer depends on. `known` is its starting weights'.

    Most of the images decide, and the data check names those that differ.
    """
    if config.data.bands:
        return config.data.bands
    some = source.spread_sample(_SAMPLE_OF_BANDS)
    counts = Counter(_survey(source, some, bands.count_bands, config, world))
    count = _commonest(counts)
    if count and known and known.band_count == count:
        return list(known.bands)
    if count > MAX_BANDS:
        raise UserError(f"The images have {count} bands or pages, and the limit is {MAX_BANDS}.")
    return list(range(1, count + 1)) or None


def choose_preprocessing(
    source: Source, given: Preprocessing, config: Config, world: World
) -> Preprocessing:
    """`given` is the weights' own."""
    data, used = config.data, tuple(config.data.bands or ())
    looks = _survey(source, source.spread_sample(_SAMPLE), partial(_look, used), config, world)
    sizes, counts = {look.size for look in looks}, {look.band_count for look in looks}
    if used and max(used) > max(counts, default=MAX_BANDS):
        raise UserError(f"data.bands names band {max(used)}, and the images have {max(counts)}.")
    fit = data.fit
    if fit == "auto":  # what matters may lie at an edge, so all of the image is shown
        fit = "pad" if given.fit == "pad" else "squash"
    if fit == "crop" and not used and _windows(given, sizes) == 1:
        more = source.spread_sample(_SAMPLE_OF_SHAPES, None)  # a few long images would change that
        sizes |= set(
            _survey(source, more, lambda own: size_of(own, Preprocessing()), config, world)
        )
    # Squashing and padding are for showing all of an image, so they keep no margin.
    [mode] = (mode for mode, name in FITS.items() if name == fit)
    by_band = zip(*(look.signals for look in looks if look.signals), strict=True)
    signals = [[signal for signal in band if signal] for band in by_band]
    chosen = replace(
        given,
        crop_mode=mode,
        crop_pct=given.crop_pct if fit == "crop" else 1.0,
        mean=_for_each_channel("mean", data.mean, used) or given.mean,
        std=_for_each_channel("std", data.std, used) or given.std,
        value_range=_value_range(data.value_range, signals, used),
        windows=_windows(given, sizes) if fit == "crop" else 1,
        bands=used,
        band_count=_required_count(used, looks),
        is_deep=any(signals),
    )
    source.notes.append(_describe_fit(chosen, sizes))
    if used:
        source.notes.append(f"The model sees {chosen.named_bands} of each image (data.bands).")
    if any(signals):
        _describe_range(chosen, signals, source)
    if not (data.mean or data.std) and may_emphasise(given):
        return emphasised(chosen, source, data.workers or cores_per_rank(world), world)
    return chosen


def usual_size(source: Source, config: Config) -> tuple[int, int]:
    """The (height, width) that most training images fit into, upright or lying."""
    look = partial(_look, tuple(config.data.bands or ()))
    looks = _survey(source, source.spread_sample(_SAMPLE_OF_SIZES), look, config, World())
    sizes = [look.size for look in looks] or [(1, 1)]
    width, height = np.quantile(sizes, 0.75, 0).astype(int).tolist()
    return height, width


def _survey(
    source: Source, indices: list[int], ask: Callable[[Any], Any], config: Config, world: World
) -> list[Any]:
    threads = config.data.workers or cores_per_rank(world)
    return world.on_main(lambda: list(source.survey(indices, ask, threads).values()))


def _look(used: tuple[int, ...], content: bytes | Image.Image) -> _Look:
    if not used:
        with opened(content) as image:
            return _Look(upright_size(image), [levels.measure(image, content)])
    found = bands.read_bands(content)
    height, width, count = found.values.shape
    planes = bands.picked(found, used) if count >= max(used) else []
    size = (height, width) if found.orientation > 4 else (width, height)
    return _Look(size, [levels.signal_of(plane, found.white) for plane in planes], count)


def _commonest(counts: Counter[int]) -> int:
    """The larger of two that tie, and 0 if there is none."""
    return max(counts, key=lambda count: (counts[count], count), default=0)


def _required_count(used: tuple[int, ...], looks: list[_Look]) -> int:
    """Any will do where some bands were picked from files that differ, or the first page."""
    counts = Counter(look.band_count for look in looks)
    usual = _commonest(counts)
    return usual if used != (1,) and (len(counts) == 1 or len(used) == usual) else 0


def _value_range(typed: Any, signals: list[list[levels.Signal]], used: tuple[int, ...]) -> Any:
    if np.ndim(typed) == 2 and len(typed) != len(used):
        raise UserError(
            f"data.value_range has {len(typed)} pairs, and data.bands has {len(used)} band(s)."
        )
    if typed != "auto":
        return typed
    return levels.choose_band_ranges(signals) if used else levels.choose_range(*signals or [[]])


def _windows(preprocessing: Preprocessing, sizes: set[tuple[int, int]]) -> int:
    """How many cover the longest image. The number is odd, so that one lies in the middle."""
    rows, columns = preprocessing.input_size
    shapes = [width / height * rows / columns for width, height in sizes]
    longest = max((max(shape, 1 / shape) for shape in shapes), default=1)
    return 1 if longest <= _SAME_SHAPE else min(math.ceil(longest) | 1, _MOST_WINDOWS)


def _for_each_channel(
    key: str, values: list[float] | None, used: tuple[int, ...]
) -> tuple[float, ...]:
    if values and len(values) not in (1, channels := channels_for(used)):
        raise UserError(f"data.{key} needs one number, or one for each of {channels} channels.")
    return tuple(values or ())


def _describe_fit(chosen: Preprocessing, sizes: set[tuple[int, int]]) -> str:
    height, width = chosen.input_size
    kept = min((chosen.kept_share(*size) for size in sizes), default=1)
    verb = {"crop": "cropped", "squash": "squashed", "pad": "padded"}[chosen.fit]
    seen = "all" if kept > 0.995 else f"{kept:.0%} or more"
    how = f"{verb} to {height} x {width} px (data.fit={chosen.fit})"
    return f"Images are {how}, keeping {seen} of each."


def _describe_range(
    chosen: Preprocessing, signals: list[list[levels.Signal]], source: Source
) -> None:
    how = "by their bit depth, or a DICOM file's window"
    if not isinstance(first := chosen.band_ranges[0], str):
        is_one = len(set(chosen.band_ranges)) == 1
        how = "from {:g} to {:g}".format(*first) if is_one else "by each band's own range"
    source.notes.append(f"Images of over 8 bits are scaled {how} (data.value_range).")
    shares = [
        1
        if s.window and isinstance(ends, str)
        else (s.high - s.low) / (s.white if isinstance(ends, str) else ends[1] - ends[0])
        for band, ends in zip(signals, chosen.band_ranges, strict=True)
        for s in band
    ]
    if (typical := 255 * float(np.median(shares))) < _FEW_LEVELS:
        source.warnings.append(
            f"A typical image spans only {typical:.0f} of 256 grey levels in this range. Set "
            "'data.value_range=[black,white]' to the values that matter."
        )
