"""What ties an image to others, or to the training side, before the images are split."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from finetune_app.config import DataConfig
from finetune_app.data.copies import find_byte_copies, find_copies, joined
from finetune_app.data.look_alikes import find_look_alikes, join_look_alikes
from finetune_app.data.neighbours import Links
from finetune_app.data.preprocessing import Preprocessing
from finetune_app.data.samples import Source
from finetune_app.data.seen import Seen
from finetune_app.data.store import Checks, ImageStore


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
