"""Find the shots of one specimen, and join them with copies and the user's groups in families."""

import numpy as np
import torch

from finetune_app.data.copies import joined, linked, share_of_class
from finetune_app.data.decode import SKETCH_SIDE
from finetune_app.data.neighbours import Links, close_pairs
from finetune_app.data.samples import SPLITS, Source

# The ratios of `close_pairs`. benchmarks/look_alikes.py measures what they do to the scores.
_CLUSTER_RATIO, _SKETCH_RATIO = 0.4, 0.1
# By the size of an image's class. In a small one the tenth neighbour is of another class, beside
# which all classmates seem close. In a large one, loose links would chain different objects.
_CLASS_SIZES, _RATIOS = (2, 6, 11, 16, 60), (0.25, 0.46, 0.9, 0.9, 0.76)
# At most, by the number of images. Among few, the tenth neighbour is far from any image.
_SET_SIZES, _SET_RATIOS = (50, 150, 400, 1000), (0.5, 0.58, 0.68, 0.9)
# A look-alike under another label would mislead the model about one that is held out, so it
# joins too. But small classes that were joined could not each be split.
_LARGE_CLASS, _RATIO_ACROSS_CLASSES = 30, 0.72
# Among very many images, loose links chain thousands of different objects. Frames of a video and
# clusters that stand apart are held by close ones.
_LONG_CHAIN = 100
# A family with more than this share of its class would leave too little to split. It keeps only
# its closer links, by these steps.
_MOST_OF_A_CLASS, _MOST_OF_ALL = 0.9, 0.5
_TIGHTER = (0.9, 0.75, 0.6, 0.4, 0.0)
_FEWEST_SEQUENCES, _LONGEST_SEQUENCE = 25, 200  # in a class


def find_look_alikes(
    source: Source,
    rows: np.ndarray,
    sketches: np.ndarray,
    stages: list[torch.Tensor],
    most: float = 1.0,
) -> Links:
    """Among these images, which are no copies of each other. Each stage has a row for each.

    `most` limits the ratio of any link.
    """
    loosest = max(_RATIOS)
    links = close_pairs(_either_way_round(sketches[rows]), _SKETCH_RATIO, _SKETCH_RATIO)
    if stages:
        features = torch.cat([_standardised(stage) for stage in stages], 1)
        links = links.extended(close_pairs(features, loosest, _CLUSTER_RATIO))
    pairs = rows[links.pairs]
    distances = links.distances * loosest / np.minimum(most, _ratios(source, rows, pairs))
    links = Links(pairs, distances.astype(np.float32)).where(distances < 1)
    for limit in _TIGHTER[:3]:
        chains = linked(len(source), links.pairs.T)
        is_long = np.bincount(chains)[chains[links.pairs[:, 0]]] > _LONG_CHAIN
        links = links.where(~is_long | (links.distances < limit))
    return links


def _ratios(source: Source, rows: np.ndarray, pairs: np.ndarray) -> np.ndarray | float:
    """How close each pair must be."""
    most = float(np.interp(len(rows), _SET_SIZES, _SET_RATIOS))
    if source.targets.ndim > 1:
        return min(most, _RATIOS[-1])
    sizes = np.bincount(source.targets[rows], minlength=len(source.classes))
    first, second = source.targets[pairs.T]
    are_large = np.minimum(sizes[first], sizes[second]) >= _LARGE_CLASS
    across = np.where(are_large, _RATIO_ACROSS_CLASSES, 1e-9)
    within = np.interp(sizes[first], _CLASS_SIZES, _RATIOS)
    return np.where(first == second, within, across).clip(max=most)


def join_look_alikes(
    source: Source, given: np.ndarray, links: Links, divided: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each image's family, and whether it was parted. `divided` are the images to be split."""
    by_class = source.targets.ndim == 1 and not source.groups
    classes = source.targets if by_class else np.zeros(len(source), np.int64)
    most = _MOST_OF_A_CLASS if by_class else _MOST_OF_ALL
    is_parted = np.zeros(len(source), bool)
    for limit in _TIGHTER:
        families = joined(given, linked(len(source), links.pairs.T))
        too_large = divided[share_of_class(families[divided], classes[divided]) > most]
        in_large = np.isin(families, families[too_large])[links.pairs[:, 0]]
        if not in_large.any():
            return families, is_parted
        is_parted[links.pairs[in_large]] = True
        links = links.where(~in_large | (links.distances < limit))
    return joined(given, linked(len(source), links.pairs.T)), is_parted


def in_sequences(source: Source, families: np.ndarray) -> np.ndarray:
    """Families of images that follow each other in their class, as the shots of one object do.

    That is all that can be known of images that are not decoded.
    """
    _, firsts, family_of = np.unique(families, return_index=True, return_inverse=True)
    classes = source.targets[firsts] if source.targets.ndim == 1 else np.zeros(len(firsts), int)
    classes = classes * len(SPLITS) + source.splits[firsts]
    order = np.lexsort((firsts, classes))
    class_starts = np.searchsorted(classes[order], classes[order])
    lengths = (np.bincount(classes) // _FEWEST_SEQUENCES).clip(1, _LONGEST_SEQUENCE)
    places = np.arange(len(order)) - class_starts
    sequences = np.empty(len(order), np.int64)
    sequences[order] = np.cumsum(places % lengths[classes[order]] == 0)
    return sequences[family_of]


def _standardised(stage: torch.Tensor) -> torch.Tensor:
    """So that each stage counts the same, and a feature that hardly varies adds no noise."""
    stage = stage.float().nan_to_num(0, 0, 0)
    spread = stage.std(0, correction=0)
    scale = (spread + 0.1 * spread.mean() + 1e-12) * stage.shape[1] ** 0.5
    return (stage - stage.mean(0)) / scale


def _either_way_round(sketches: np.ndarray) -> torch.Tensor:
    """The same for a picture and for a copy that is mirrored, darker or paler."""
    pictures = torch.from_numpy(sketches).float().view(-1, SKETCH_SIDE, SKETCH_SIDE)
    pictures = pictures - pictures.mean((1, 2), keepdim=True)
    pictures = pictures / (pictures.std((1, 2), keepdim=True) + 1e-6)
    mirrored = pictures.flip(2)
    halves = torch.cat([pictures + mirrored, (pictures - mirrored).abs()], 1).flatten(1)
    return halves - halves.mean(0)
