"""What ties an image to others, or to the training side, before the images are split."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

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
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.data.samples import SPLITS, Source
from finetune_app.data.store import Checks, ImageStore

# Pairs of rows that are far closer to each other than to their other neighbours.
#
# How close two images are by chance depends on the data: parts from one factory line all look much
# the same. So no distance is judged by itself, but only against those to further neighbours.


_REFERENCE = 10  # the neighbour whose distance is the usual one
_LARGEST_CLUSTER = 1000
# Past this many rows, neighbours are sought within the leaves of a few random trees.
_LEAF_ROWS, _TREES = 3072, 3
_ROWS_AT_ONCE = 256
_IN_A_CLUSTER = 0.5  # the distance of a link that only a gap shows


class Links(NamedTuple):
    """Pairs of rows (M, 2). Each one's distance is from 0, for equal rows, to 1 at the limit."""

    pairs: np.ndarray = np.zeros((0, 2), np.int64)
    distances: np.ndarray = np.zeros(0, np.float32)

    def where(self, kept: np.ndarray) -> "Links":
        return Links(self.pairs[kept], self.distances[kept])

    def extended(self, other: "Links") -> "Links":
        return Links(*map(np.concatenate, zip(self, other, strict=True)))


def close_pairs(vectors: torch.Tensor, ratio: float, cluster_ratio: float) -> Links:
    """By cosine distance: those under `ratio` times that of either row to its tenth neighbour.

    In a larger cluster the tenth neighbour is a member too. Such a cluster shows as a gap: its
    members are under `cluster_ratio` times as far away as the rows that come after them.
    """
    count = len(vectors)
    if count < 3:
        return Links()
    units = functional.normalize(vectors.float())
    width = min(_REFERENCE, count - 1)
    neighbours, distances = np.zeros((count, width), np.int64), np.full((count, width), np.inf)
    cluster_sizes, farthest = np.zeros(count, np.int64), np.zeros(count, np.int64)
    random = np.random.default_rng(0)
    for _ in range(_TREES if count > _LEAF_ROWS else 1):
        for leaf in _leaves(units, np.arange(count), random):
            for found in _nearest_in(units, leaf, width, cluster_ratio):
                # At the edge of a leaf a row misses neighbours, so it keeps those of its best leaf.
                is_better = np.log(found.distances).sum(1) < np.log(distances[found.rows]).sum(1)
                rows = found.rows[is_better]
                neighbours[rows] = found.neighbours[is_better]
                distances[rows] = found.distances[is_better]
                cluster_sizes[rows] = found.cluster_sizes[is_better]
                farthest[rows] = found.farthest[is_better]

    usual = distances[:, -1]
    relative = distances / (ratio * np.minimum(usual[:, None], usual[neighbours]))
    in_cluster = np.arange(width) < cluster_sizes[:, None]
    relative[in_cluster] = relative[in_cluster].clip(max=_IN_A_CLUSTER)
    neighbours = np.column_stack([neighbours, farthest])
    relative = np.column_stack([relative, np.where(cluster_sizes > width, _IN_A_CLUSTER, np.inf)])
    rows, ranks = np.nonzero(relative < 1)
    pairs = np.stack([rows, neighbours[rows, ranks]], 1)
    return Links(pairs, relative[rows, ranks].astype(np.float32))


def _leaves(
    units: torch.Tensor, rows: np.ndarray, random: np.random.Generator
) -> Iterator[np.ndarray]:
    """Halve the rows across the line between two of them, until few enough are left."""
    if len(rows) <= _LEAF_ROWS:
        yield rows
        return
    first, second = units[random.choice(rows, 2, replace=False)]
    order = (units[rows] @ (first - second)).argsort(stable=True).numpy()
    for half in np.array_split(rows[order], 2):
        yield from _leaves(units, half, random)


class _Nearest(NamedTuple):
    rows: np.ndarray
    neighbours: np.ndarray  # the nearest first
    distances: np.ndarray
    cluster_sizes: np.ndarray  # how many neighbours are in a row's cluster
    farthest: np.ndarray  # of those. The link to it holds a large cluster together


def _nearest_in(
    units: torch.Tensor, leaf: np.ndarray, width: int, cluster_ratio: float
) -> Iterator[_Nearest]:
    """Some rows at a time."""
    members = units[leaf]
    for start in range(0, len(leaf), _ROWS_AT_ONCE):
        similarities = members[start : start + _ROWS_AT_ONCE] @ members.T
        distances = similarities.neg_().add_(1).clamp_(min=1e-6)
        distances.diagonal(start).fill_(torch.inf)
        nearest = distances.topk(width, largest=False).indices.numpy()
        # NumPy sorts values many times faster than their places can be had.
        in_order = np.sort(distances.numpy())[:, : min(len(leaf) - 1, _LARGEST_CLUSTER * 3 // 2)]
        sizes = _before_a_gap(in_order, cluster_ratio)
        radii = in_order[np.arange(len(sizes)), sizes - 1]
        farthest = (distances.numpy() == radii[:, None]).argmax(1)
        rows = leaf[start : start + _ROWS_AT_ONCE]
        yield _Nearest(rows, leaf[nearest], in_order[:, :width], sizes, leaf[farthest])


def _before_a_gap(distances: np.ndarray, ratio: float) -> np.ndarray:
    """For each row, the most neighbours that are far nearer than half as many more, or 0."""
    counts = np.arange(1, distances.shape[1] + 1)
    beyond = np.maximum(counts * 3 // 2, _REFERENCE - 1).clip(max=len(counts) - 1)
    is_gap = distances < ratio * distances.take(beyond, 1)
    return np.asarray(is_gap.any(1) * (len(counts) - is_gap[:, ::-1].argmax(1)))


# Find the shots of one specimen, and join them with copies and the user's groups in families.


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


# What ties an image to others, or to the training side, before the images are split.


# A doubtful link costs little in a split that we make. About the user's, it is a false alarm.
_SURE_RATIO = 0.55


@dataclass(frozen=True)
class Earlier:
    """What earlier models, and earlier launches of this run, have settled."""

    seen: Seen = field(default_factory=Seen)  # by the model that it starts from, and its teacher
    look_alikes: Links | None = None
    # Of a run that was split by other rules: each image's split or fold by its name. A large set
    # has none, and was drawn without regard to `seen`.
    sides: Mapping[str, str] | None = None


@dataclass(frozen=True)
class Relations:
    """Each array has an item for each image. In the first three, relatives share a number."""

    copies: np.ndarray
    given: np.ndarray  # copies, and the user's groups
    families: np.ndarray  # those, and look-alikes: what stays on one side of a split that we make
    is_parted: np.ndarray  # so much of its class looks like it that they are no one family
    was_learned: np.ndarray  # by an earlier model
    was_labelled: np.ndarray  # for an earlier model, which learned it or held it out
    look_alikes: Links = field(default_factory=Links)  # also those that join no family

    @classmethod
    def of_copies(cls, source: Source, copies: np.ndarray) -> "Relations":
        given = joined(copies, source.groups.codes) if source.groups else copies
        none = np.zeros(len(source), bool)
        return cls(copies, given, given, none, none, none)

    def with_strangers(self, count: int) -> "Relations":
        """With that many more images, which are related to nothing."""
        new = np.arange(len(self.copies), len(self.copies) + count)
        return replace(
            self,
            copies=np.append(self.copies, new),
            given=np.append(self.given, new),
            families=np.append(self.families, new),
            is_parted=np.pad(self.is_parted, (0, count)),
            was_learned=np.pad(self.was_learned, (0, count)),
            was_labelled=np.pad(self.was_labelled, (0, count)),
        )

    def joined_by_looks(self) -> np.ndarray:
        """The numbers of the families that are more than copies and the user's groups."""
        firsts = np.unique(self.given, return_index=True)[1]
        return np.flatnonzero(np.bincount(self.families[firsts]) > 1)

    def across(self, held_out: np.ndarray, sides: np.ndarray) -> dict[int, int]:
        """For those of these images that have one, the closest look-alike on another side.

        `sides` is 0 for an image that always trains, and below 0 for one that never does.
        """
        pairs = self.look_alikes.pairs[np.argsort(-self.look_alikes.distances, kind="stable")]
        image, other = np.stack([pairs, pairs[:, ::-1]], 1).reshape(-1, 2).T
        crosses = np.isin(image, held_out) & (sides[other] >= 0) & (sides[other] != sides[image])
        closest = dict(zip(image[crosses].tolist(), other[crosses].tolist(), strict=True))
        return dict(sorted(closest.items()))


def relate(
    source: Source,
    images: ImageStore,
    checks: Checks,
    preprocessing: Preprocessing,
    config: DataConfig,
    earlier: Earlier,
) -> Relations:
    """After a full pass over the images."""
    copies, is_frame = find_copies(source, checks, preprocessing, images.threads)
    relations = replace(Relations.of_copies(source, copies), is_parted=is_frame)
    is_readable = checks.content_digests != 0
    links = earlier.look_alikes
    if links is None or links.pairs.max(initial=0) >= len(source):  # or a resume will be refused
        links = _look_alikes(source, images, checks, copies)
    relations = replace(relations, look_alikes=links)

    if config.group_look_alikes:
        divided = np.flatnonzero(is_readable & (source.splits == 0))
        first, second = source.splits[links.pairs.T]
        within = links.where(first == second)
        families, is_parted = join_look_alikes(source, relations.given, within, divided)
        if len(np.unique(families[divided])) >= (config.folds or 2):
            relations = replace(relations, families=families, is_parted=is_frame | is_parted)
    was_learned, was_labelled = earlier.seen.roles(checks.content_digests, checks.sketches)
    return replace(relations, was_learned=was_learned, was_labelled=was_labelled)


def _look_alikes(source: Source, images: ImageStore, checks: Checks, copies: np.ndarray) -> Links:
    """The images that the user held out have no say in which training images look alike."""

    def among(rows: np.ndarray, most: float = 1.0) -> Links:
        return find_look_alikes(source, rows, checks.sketches, images.embeddings(rows), most)

    # Copies would crowd out an image's other neighbours, so one stands for them.
    readable = np.flatnonzero(checks.content_digests)
    training_first = readable[np.argsort(source.splits[readable], kind="stable")]
    rows = np.sort(training_first[np.unique(copies[training_first], return_index=True)[1]])
    links = among(rows[source.splits[rows] == 0])
    if not source.splits[rows].any():
        return links
    others = among(rows, _SURE_RATIO)
    return links.extended(others.where(source.splits[others.pairs].any(1)))


def relate_files(source: Source, images: ImageStore, earlier: Earlier) -> Relations:
    """Without decoding any. All files are read only if an earlier model may have seen them."""
    relations = Relations.of_copies(source, find_byte_copies(source, images.threads))
    if not len(earlier.seen):
        return relations
    was_learned, was_labelled = earlier.seen.roles(images.marks(np.arange(len(source))), None)
    return replace(relations, was_learned=was_learned, was_labelled=was_labelled)
