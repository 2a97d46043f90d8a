"""Choose how images are fitted to the model's input, from a sample of the training images."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from finetune_app.config import Config, DataConfig
from finetune_app.data import levels
from finetune_app.data.decode import upright_size
from finetune_app.data.formats import UnreadableImage, opened
from finetune_app.data.preprocessing import FITS, Preprocessing
from finetune_app.data.samples import Source
from finetune_app.runtime.hardware import cores_per_rank
from finetune_app.runtime.world import World

# `auto` shows the model at least this share of each image.
LEAST_KEPT = 0.8

_SAMPLE = 256
# An image up to this much longer than the input's shape counts as having that shape.
_SAME_SHAPE = 1.05
_MOST_WINDOWS = 7
# Of each image's values, so that a few dead or hot pixels do not set the range.
_OUTLYING_SHARE = 0.0005
# A signal that spans less of its bit depth than this is stretched.
_LEAST_SPAN = 0.5
_FEW_LEVELS = 16


@dataclass(frozen=True)
class _Look:
    size: tuple[int, int]
    # For an image of over 8 bits: its darkest and brightest values, outliers aside.
    span: tuple[float, float] | None = None
    white: float = 255  # by its bit depth
    fits_depth: bool = True


def choose_preprocessing(
    source: Source, given: Preprocessing, config: Config, world: World
) -> Preprocessing:
    """`given` is the weights' own. What `auto` became is written back into `config.data`."""
    data = config.data
    if data.is_format_1:
        return given.as_in_format_1()
    looks = world.on_main(lambda: _look_at_sample(source, data, world))
    sizes = {look.size for look in looks}

    if data.fit == "auto":
        crop = _fitted(given, "crop")
        kept = min((crop.kept_share(*size) for size in sizes), default=1)
        if given.crop_mode != "center":
            data.fit = given.fit
        else:
            data.fit = "crop" if kept >= LEAST_KEPT and _windows(crop, sizes) == 1 else "squash"
    chosen = _fitted(given, data.fit)
    if data.value_range == "auto":
        data.value_range = _value_range(looks)
    chosen = replace(
        chosen,
        mean=_for_each_channel(data.mean) or given.mean,
        std=_for_each_channel(data.std) or given.std,
        value_range=data.value_range,
        windows=_windows(chosen, sizes) if data.fit == "crop" else 1,
    )
    source.notes.append(_describe_fit(chosen, sizes))
    _describe_range(chosen, looks, source)
    return chosen


def _look_at_sample(source: Source, data: DataConfig, world: World) -> list[_Look]:
    def look(index: int) -> _Look | None:
        try:
            with opened(content := source.load(index)) as image:
                size = upright_size(image)
                if levels.is_deep_grey(image):
                    values = np.asarray(image)
                elif levels.is_deep_colour(image) and isinstance(content, bytes):
                    values = levels.colour_levels(image, content)
                else:
                    return _Look(size)
                white, finite = levels.stated_white(image), values[np.isfinite(values)]
                fits = finite.size == values.size and finite.min() >= 0 and finite.max() <= white
                some = finite[:: max(1, finite.size // 250_000) | 1]
                if not some.size:
                    return None
                low, high = np.quantile(
                    some, [_OUTLYING_SHARE, 1 - _OUTLYING_SHARE], method="nearest"
                )
                return _Look(size, (float(low), float(high)), white, bool(fits))
        except UnreadableImage:
            return None  # the data check names it

    with ThreadPoolExecutor(data.workers or cores_per_rank(world)) as pool:
        return list(filter(None, pool.map(look, source.spread_sample(_SAMPLE))))


def _fitted(given: Preprocessing, fit: str) -> Preprocessing:
    """Squashing and padding are for showing all of an image, so they keep no wide margin."""
    [mode] = (mode for mode, name in FITS.items() if name == fit)
    keeps_margin = fit == "crop" or (given.crop_mode == mode and given.crop_pct**2 >= LEAST_KEPT)
    return replace(given, crop_mode=mode, crop_pct=given.crop_pct if keeps_margin else 1.0)


def _windows(preprocessing: Preprocessing, sizes: set[tuple[int, int]]) -> int:
    """How many cover the longest image. The number is odd, so that one lies in the middle."""
    rows, columns = preprocessing.input_size
    shapes = [width / height * rows / columns for width, height in sizes]
    longest = max((max(shape, 1 / shape) for shape in shapes), default=1)
    return 1 if longest <= _SAME_SHAPE else min(math.ceil(longest) | 1, _MOST_WINDOWS)


def _value_range(looks: list[_Look]) -> str | list[float]:
    deep = [(look, *look.span) for look in looks if look.span]
    if not deep:
        return "depth"
    span = max(high / look.white for look, _, high in deep)
    span -= min(low / look.white for look, low, _ in deep)
    if span >= _LEAST_SPAN and all(look.fits_depth for look, *_ in deep):
        return "depth"
    black, white = min(low for _, low, _ in deep), max(high for *_, high in deep)
    return [black, white if white > black else black + 1]


def _for_each_channel(values: list[float] | None) -> tuple[float, ...]:
    return tuple(values * (3 // len(values))) if values else ()


def _describe_fit(chosen: Preprocessing, sizes: set[tuple[int, int]]) -> str:
    height, width = chosen.input_size
    kept = min((chosen.kept_share(*size) for size in sizes), default=1)
    verb = {"crop": "cropped", "squash": "squashed", "pad": "padded"}[chosen.fit]
    seen = "all" if kept > 0.995 else f"{kept:.0%} or more"
    how = f"{verb} to {height} x {width} px (data.fit={chosen.fit})"
    return f"Images are {how}, keeping {seen} of each."


def _describe_range(chosen: Preprocessing, looks: list[_Look], source: Source) -> None:
    spans = [(look.span[1] - look.span[0], look.white) for look in looks if look.span]
    if not spans:
        return
    if isinstance(chosen.value_range, str):
        source.notes.append(
            "Images of over 8 bits are scaled by their bit depth (data.value_range)."
        )
        shares = [span / white for span, white in spans]
    else:
        black, white = chosen.value_range
        source.notes.append(
            f"Images of over 8 bits are scaled from {black:g} to {white:g} (data.value_range)."
        )
        shares = [span / (white - black) for span, _ in spans]
    if (typical := 255 * float(np.median(shares))) < _FEW_LEVELS:
        source.warnings.append(
            f"A typical image spans only {typical:.0f} of 256 grey levels in this range. Set "
            "'data.value_range=[black,white]' to the values that matter."
        )
