"""Choose how images are fitted to the model's input, from a sample of the training images."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
from PIL import Image

from finetune_app.config import Config
from finetune_app.data import levels
from finetune_app.data.decode import upright_size
from finetune_app.data.formats import UnreadableImage, opened
from finetune_app.data.preprocessing import FITS, Preprocessing
from finetune_app.data.samples import Source
from finetune_app.runtime.hardware import cores_per_rank
from finetune_app.runtime.world import World

_SAMPLE, _SAMPLE_OF_SHAPES = 256, 4096
# An image up to this much longer than the input's shape counts as having that shape.
_SAME_SHAPE = 1.05
_MOST_WINDOWS = 7
_FEW_LEVELS = 16

T = TypeVar("T")


@dataclass(frozen=True)
class _Look:
    size: tuple[int, int]
    signal: levels.Signal | None  # of an image of over 8 bits


def choose_preprocessing(
    source: Source, given: Preprocessing, config: Config, world: World
) -> Preprocessing:
    """`given` is the weights' own."""
    data = config.data
    threads = data.workers or cores_per_rank(world)
    looks = world.on_main(lambda: _survey(source, source.spread_sample(_SAMPLE), _look, threads))
    sizes = {look.size for look in looks}
    fit, value_range = data.fit, data.value_range
    if fit == "auto":  # what matters may lie at an edge, so all of the image is shown
        fit = "pad" if given.fit == "pad" else "squash"
    if fit == "crop" and _windows(given, sizes) == 1:
        more = source.spread_sample(_SAMPLE_OF_SHAPES, None)  # a few long images would change that
        sizes |= world.on_main(lambda: set(_survey(source, more, _size, threads)))
    chosen = _fitted(given, fit)
    signals = [look.signal for look in looks if look.signal]
    if value_range == "auto":
        value_range = levels.choose_range(signals)
    chosen = replace(
        chosen,
        mean=_for_each_channel(data.mean) or given.mean,
        std=_for_each_channel(data.std) or given.std,
        value_range=value_range,
        windows=_windows(chosen, sizes) if fit == "crop" else 1,
    )
    source.notes.append(_describe_fit(chosen, sizes))
    if signals:
        _describe_range(chosen, signals, source)
    return chosen


def _survey(
    source: Source, indices: list[int], ask: Callable[[Image.Image, object], T], threads: int
) -> list[T]:
    def answer(index: int) -> T | None:
        try:
            with opened(content := source.load(index)) as image:
                return ask(image, content)
        except UnreadableImage:
            return None  # the data check names it

    with ThreadPoolExecutor(threads) as pool:
        return [found for found in pool.map(answer, indices) if found is not None]


def _size(image: Image.Image, _content: object) -> tuple[int, int]:
    return upright_size(image)


def _look(image: Image.Image, content: object) -> _Look:
    return _Look(upright_size(image), levels.measure(image, content))


def _length(preprocessing: Preprocessing, size: tuple[int, int]) -> float:
    """How many times longer than the input's shape an image is."""
    (rows, columns), (width, height) = preprocessing.input_size, size
    shape = width / height * rows / columns
    return max(shape, 1 / shape)


def _fitted(given: Preprocessing, fit: str) -> Preprocessing:
    """Squashing and padding are for showing all of an image, so they keep no margin."""
    [mode] = (mode for mode, name in FITS.items() if name == fit)
    return replace(given, crop_mode=mode, crop_pct=given.crop_pct if fit == "crop" else 1.0)


def _windows(preprocessing: Preprocessing, sizes: set[tuple[int, int]]) -> int:
    """How many cover the longest image. The number is odd, so that one lies in the middle."""
    longest = max((_length(preprocessing, size) for size in sizes), default=1)
    return 1 if longest <= _SAME_SHAPE else min(math.ceil(longest) | 1, _MOST_WINDOWS)


def _for_each_channel(values: list[float] | None) -> tuple[float, ...]:
    return tuple(values * (3 // len(values))) if values else ()


def _describe_fit(chosen: Preprocessing, sizes: set[tuple[int, int]]) -> str:
    height, width = chosen.input_size
    kept = min((chosen.kept_share(*size) for size in sizes), default=1)
    verb = {"crop": "cropped", "squash": "squashed", "pad": "padded"}[chosen.fit]
    seen = "all" if kept > 0.995 else f"{kept:.0%} or more"
    how = f"{verb} to {height} x {width} px (data.fit={chosen.fit})"
    return f"Images are {how}, keeping {seen} of each."


def _describe_range(chosen: Preprocessing, signals: list[levels.Signal], source: Source) -> None:
    if isinstance(chosen.value_range, str):
        source.notes.append(
            "Images of over 8 bits are scaled by their bit depth (data.value_range)."
        )
        shares = [(signal.high - signal.low) / signal.white for signal in signals]
    else:
        black, white = chosen.value_range
        source.notes.append(
            f"Images of over 8 bits are scaled from {black:g} to {white:g} (data.value_range)."
        )
        shares = [(signal.high - signal.low) / (white - black) for signal in signals]
    if (typical := 255 * float(np.median(shares))) < _FEW_LEVELS:
        source.warnings.append(
            f"A typical image spans only {typical:.0f} of 256 grey levels in this range. Set "
            "'data.value_range=[black,white]' to the values that matter."
        )
