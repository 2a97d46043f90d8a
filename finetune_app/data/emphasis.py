"""Strengthen the few bands that tell the labels apart.

A first layer that was made for RGB averages many bands into three. One band among a dozen is then
lost in the others, for as long as that layer is frozen.
"""

import warnings
from dataclasses import replace

import numpy as np

from finetune_app.data.decode import decode
from finetune_app.data.preprocessing import Preprocessing
from finetune_app.data.samples import Source
from finetune_app.runtime.world import World

_SIDE, _SAMPLE = 64, 192
# Of picking any band by luck. It is so small that the choice cannot flatter a held-out score.
_CHANCE = 1e-3


def may_emphasise(given: Preprocessing) -> bool:
    """Not for weights that were trained on bands, and come with their own normalisation."""
    return given.channels > 3 and not given.band_count and given.std[3:] == given.std[:-3]


def emphasised(given: Preprocessing, source: Source, threads: int, world: World) -> Preprocessing:
    """Such bands are standardised, and together weigh as much as all did."""
    small, some = replace(given, image_size=_SIDE, windows=1), source.spread_sample(_SAMPLE)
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
