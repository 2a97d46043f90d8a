"""What ties an image to others, or to the training side, before the images are split.

Look-alikes are different pictures of one specimen, such as two shots of a leaf. With copies and the
user's groups they form families. A family on both sides of a split would make its score optimistic.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from finetune_app.core.config import DataConfig
from finetune_app.data.copies import (
    Seen,
    find_byte_copies,
    find_copies,
    joined,
    linked,
    share_of_class,
)
from finetune_app.data.images.decode import SKETCH_SIDE
from finetune_app.data.neighbours import Links, close_pairs
from finetune_app.data.samples import SPLITS, TRAIN, Source
from finetune_app.data.store import Checks, ImageStore

# A ratio says how close two images must be, against their distances to other neighbours (see
# `close_pairs`). benchmarks/look_alikes.py measures what these values do to the scores.
_CLUSTER_RATIO = 0.4
_SKETCH_RATIO = 0.1
# Interpolated by the size of the pair's class. In a small class the tenth neighbour is of another,
# beside which all classmates seem close. In a large one, loose links would chain different objects.
_RATIO_BY_CLASS_SIZE = {2: 0.25, 6: 0.46, 11: 0.9, 16: 0.9, 60: 0.76}
# Interpolated by the number of images. Among few, the tenth neighbour is far from any image.
_MAX_RATIO_BY_SET_SIZE = {50: 0.5, 150: 0.58, 400: 0.68, 1000: 0.9}
# A look-alike under another label would mislead the model about one that is held out, so it joins
# too. But small classes that were joined could not each be split, so they never are.
_RATIO_ACROSS_CLASSES = 0.72
_MIN_CLASS_SIZE_TO_JOIN = 30
# A doubtful link costs little in a split that we make. About the user's split it is a false alarm.
_MAX_RATIO_IN_USERS_SPLIT = 0.55

# Among very many images, loose links chain thousands of different objects. Frames of a video and
# clusters that stand apart are held by close links. So a long chain keeps only those, step by step.
_MAX_CHAIN_SIZE = 100
_CHAIN_LIMITS = (0.9, 0.75, 0.6)
# A family with more than this share of its class, or of all images where they are not split by
# class, would leave too little to split. It is tightened in the same way, down to no link at all.
_MAX_SHARE_OF_CLASS = 0.9
_MAX_SHARE_OF_ALL = 0.5
_FAMILY_LIMITS = (0.9, 0.75, 0.6, 0.4, 0.0)

# For images that are not decoded, and so go by their order (see `in_sequences`).
_MIN_SEQUENCES_PER_CLASS = 25
_MAX_SEQUENCE_LENGTH = 200


@dataclass(frozen=True)
class Relations:
    """Each array has an item for each image. In the first three, relatives share a number."""

    copies: np.ndarray
    copies_and_groups: np.ndarray  # joined with the user's groups
    families: np.ndarray  # joined with look-alikes too: what stays on one side of a split we make
    is_fixed_scene: np.ndarray  # so much of its class looks like it that they cannot be one family
    was_learned: np.ndarray  # by an earlier model
    was_labelled: np.ndarray  # for an earlier model, which learned it or held it out
    look_alikes: Links = field(default_factory=Links)  # also those that join no family

    @classmethod
    def of_copies(cls, source: Source, copies: np.ndarray) -> "Relations":
        """With no look-alikes, and no earlier model."""
        groups = joined(copies, source.groups.codes) if source.groups else copies
        no_image = np.zeros(len(source), bool)
        return cls(
            copies=copies,
            copies_and_groups=groups,
            families=groups,
            is_fixed_scene=no_image,
            was_learned=no_image,
            was_labelled=no_image,
        )

    def with_unrelated(self, count: int) -> "Relations":
        """With that many more images, which are related to nothing."""
        new_numbers = np.arange(len(self.copies), len(self.copies) + count)
        return replace(
            self,
            copies=np.append(self.copies, new_numbers),
            copies_and_groups=np.append(self.copies_and_groups, new_numbers),
            families=np.append(self.families, new_numbers),
            is_fixed_scene=np.pad(self.is_fixed_scene, (0, count)),
            was_learned=np.pad(self.was_learned, (0, count)),
            was_labelled=np.pad(self.was_labelled, (0, count)),
        )

    def joined_by_looks(self) -> np.ndarray:
        """The numbers of the families that are more than copies and the user's groups."""
        _, one_of_each_group = np.unique(self.copies_and_groups, return_index=True)
        return np.flatnonzero(np.bincount(self.families[one_of_each_group]) > 1)

    def across(self, held_out: np.ndarray, sides: np.ndarray) -> dict[int, int]:
        """Maps each of these images that has one to its closest look-alike on another side.

        An image's side is its fold, 0 if it always trains, and below 0 if it never does.
        """
        # The closest come last, so that they are the ones that the dict keeps.
        pairs = self.look_alikes.pairs[np.argsort(-self.look_alikes.distances, kind="stable")]
        both_ways = np.stack([pairs, pairs[:, ::-1]], 1).reshape(-1, 2)
        image, other = both_ways.T
        crosses = np.isin(image, held_out) & (sides[other] >= 0) & (sides[other] != sides[image])
        closest = dict(both_ways[crosses].tolist())
        return dict(sorted(closest.items()))


@dataclass(frozen=True)
class Earlier:
    """What earlier models, and earlier launches of this run, have settled."""

    seen: Seen = field(default_factory=Seen)  # by the model that it starts from, and its teacher
    look_alikes: Links | None = None
    # Only for a run of an older format, which was split by other rules: each image's split or
    # fold, by its name.
    sides: Mapping[str, str] | None = None

    @property
    def has_unlisted_sides(self) -> bool:
        """Such a run of a large set lists no images. Its split took no account of `seen`."""
        return self.sides == {}


def relate(
    source: Source, images: ImageStore, checks: Checks, config: DataConfig, earlier: Earlier
) -> Relations:
    """The relations of images that have had a full pass."""
    copies, is_frame = find_copies(source, checks, images.preprocessing, images.threads)
    links = earlier.look_alikes
    # Stored links past the last image mean that the data has changed, which a resume refuses later.
    if links is None or links.pairs.max(initial=0) >= len(source):
        links = _find_look_alikes(source, images, checks, copies)
    was_learned, was_labelled = earlier.seen.roles(checks.content_digests, checks.sketches)
    relations = replace(
        Relations.of_copies(source, copies),
        is_fixed_scene=is_frame,
        was_learned=was_learned,
        was_labelled=was_labelled,
        look_alikes=links,
    )
    if not config.group_look_alikes:
        return relations

    to_split = np.flatnonzero((checks.content_digests != 0) & source.is_in(TRAIN))
    families, was_too_large = _join_families(source, relations, to_split)
    if len(np.unique(families[to_split])) < (config.folds or 2):
        return relations  # too few families to split
    return replace(relations, families=families, is_fixed_scene=is_frame | was_too_large)


def relate_files(source: Source, images: ImageStore, earlier: Earlier) -> Relations:
    """Without decoding any image. All files are read only if an earlier model has seen any."""
    relations = Relations.of_copies(source, find_byte_copies(source, images.threads))
    if not len(earlier.seen):
        return relations
    marks = images.marks(np.arange(len(source)))
    was_learned, was_labelled = earlier.seen.roles(marks, None)
    return replace(relations, was_learned=was_learned, was_labelled=was_labelled)


def in_sequences(source: Source, families: np.ndarray) -> np.ndarray:
    """Join families that follow each other in their class, as the shots of one object do.

    That is all that can be known of images that are not decoded.
    """
    _, firsts, family_of = np.unique(families, return_index=True, return_inverse=True)
    classes = source.targets[firsts] if source.targets.ndim == 1 else np.zeros(len(firsts), int)
    # Each class of each split is cut into sequences of its own length.
    buckets = classes * len(SPLITS) + source.splits[firsts]
    lengths = (np.bincount(buckets) // _MIN_SEQUENCES_PER_CLASS).clip(1, _MAX_SEQUENCE_LENGTH)
    order = np.lexsort((firsts, buckets))
    buckets = buckets[order]
    rank_in_bucket = np.arange(len(order)) - np.searchsorted(buckets, buckets)
    starts_sequence = rank_in_bucket % lengths[buckets] == 0
    sequences = np.empty(len(order), np.int64)
    sequences[order] = np.cumsum(starts_sequence)
    return sequences[family_of]


def _find_look_alikes(
    source: Source, images: ImageStore, checks: Checks, copies: np.ndarray
) -> Links:
    # Copies would crowd out an image's other neighbours, so one stands for them all.
    readable = checks.readable
    training_first = readable[np.argsort(source.splits[readable], kind="stable")]
    _, firsts = np.unique(copies[training_first], return_index=True)
    indices = np.sort(training_first[firsts])

    # The images that the user held out have no say in which training images look alike.
    is_train = source.is_in(TRAIN)
    links = _links_among(source, images, checks, indices[is_train[indices]])
    if is_train[indices].all():
        return links
    among_all = _links_among(source, images, checks, indices, _MAX_RATIO_IN_USERS_SPLIT)
    has_held_out_end = ~is_train[among_all.pairs].all(1)
    return links.extended(among_all.where(has_held_out_end))


def _links_among(
    source: Source, images: ImageStore, checks: Checks, indices: np.ndarray, max_ratio: float = 1.0
) -> Links:
    """The look-alikes among these images, which are no copies of each other."""
    loosest = max(_RATIO_BY_CLASS_SIZE.values())
    sketches = _invariant_sketches(checks.sketches[indices])
    candidates = close_pairs(sketches, _SKETCH_RATIO, _SKETCH_RATIO)
    stages = images.embeddings(indices)
    if stages:
        features = torch.cat([_standardised(stage) for stage in stages], 1)
        candidates = candidates.extended(close_pairs(features, loosest, _CLUSTER_RATIO))

    # The search used the loosest ratio. Now hold each pair to its own.
    pairs = indices[candidates.pairs]
    ratios = np.minimum(max_ratio, _pair_ratios(source, indices, pairs))
    distances = candidates.distances * loosest / ratios
    links = Links(pairs, distances.astype(np.float32)).where(distances < 1)

    for limit in _CHAIN_LIMITS:
        chains = linked(len(source), links.pairs.T)
        in_long_chain = np.bincount(chains)[chains[links.pairs[:, 0]]] > _MAX_CHAIN_SIZE
        links = links.where(~in_long_chain | (links.distances < limit))
    return links


def _pair_ratios(source: Source, indices: np.ndarray, pairs: np.ndarray) -> np.ndarray | float:
    """How close each pair must be."""
    max_ratio = float(_interpolate(_MAX_RATIO_BY_SET_SIZE, len(indices)))
    if source.targets.ndim > 1:  # all images count as one large class
        return min(max_ratio, float(_interpolate(_RATIO_BY_CLASS_SIZE, np.inf)))
    class_sizes = np.bincount(source.targets[indices], minlength=len(source.classes))
    first, second = source.targets[pairs.T]
    within_class = _interpolate(_RATIO_BY_CLASS_SIZE, class_sizes[first])
    may_join = np.minimum(class_sizes[first], class_sizes[second]) >= _MIN_CLASS_SIZE_TO_JOIN
    across_classes = np.where(may_join, _RATIO_ACROSS_CLASSES, 1e-9)
    return np.where(first == second, within_class, across_classes).clip(max=max_ratio)


def _interpolate(table: dict[int, float], sizes: np.ndarray | float) -> np.ndarray:
    return np.asarray(np.interp(sizes, list(table), list(table.values())))


def _join_families(
    source: Source, relations: Relations, to_split: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each image's family, and whether it was in one that was too large to keep."""
    first, second = source.splits[relations.look_alikes.pairs.T]
    links = relations.look_alikes.where(first == second)  # the user's splits stay as they are
    if source.targets.ndim == 1 and not source.groups:
        classes = source.targets
        max_share = _MAX_SHARE_OF_CLASS
    else:
        classes = np.zeros(len(source), np.int64)
        max_share = _MAX_SHARE_OF_ALL

    def families_by(links: Links) -> np.ndarray:
        return joined(relations.copies_and_groups, linked(len(source), links.pairs.T))

    families = families_by(links)
    was_too_large = np.zeros(len(source), bool)
    for limit in _FAMILY_LIMITS:
        shares = share_of_class(families[to_split], classes[to_split])
        large_families = families[to_split[shares > max_share]]
        in_large_family = np.isin(families[links.pairs[:, 0]], large_families)
        if not in_large_family.any():
            break
        was_too_large[links.pairs[in_large_family]] = True
        links = links.where(~in_large_family | (links.distances < limit))
        families = families_by(links)
    return families, was_too_large


def _standardised(stage: torch.Tensor) -> torch.Tensor:
    """So that each stage counts the same, and a feature that hardly varies adds no noise."""
    stage = stage.float().nan_to_num(0, 0, 0)
    spread = stage.std(0, correction=0)
    scale = (spread + 0.1 * spread.mean() + 1e-12) * stage.shape[1] ** 0.5
    return (stage - stage.mean(0)) / scale


def _invariant_sketches(sketches: np.ndarray) -> torch.Tensor:
    """Vectors that are the same for a picture and for a copy that is mirrored, darker or paler."""
    pictures = torch.from_numpy(sketches).float().view(-1, SKETCH_SIDE, SKETCH_SIDE)
    pictures = pictures - pictures.mean((1, 2), keepdim=True)
    pictures = pictures / (pictures.std((1, 2), keepdim=True) + 1e-6)
    mirrored = pictures.flip(2)
    vectors = torch.cat([pictures + mirrored, (pictures - mirrored).abs()], 1).flatten(1)
    return vectors - vectors.mean(0)
