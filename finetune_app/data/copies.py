"""Find the images that are one picture: stored twice, saved again or resized.

`find_copies` looks within a data set. Sketches propose pairs, and the two images decide: distinct
images of similar things, such as digits or circuit boards, are as close as copies on average, but
not at every pixel. `Seen` is a model's record of its images, and finds their copies in new data.
"""

from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, fields, replace
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image

from finetune_app.data.images.decode import SKETCH_SIDE, grey_at
from finetune_app.data.images.formats import UnreadableImage
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.data.samples import Source
from finetune_app.data.store import Checks, file_digests

# All distances are in grey levels of 255.

# Two sketches that are nearer than this on average may be copies.
NEAR = 6.0
# They must also be within this share of the typical distance between images with their label, if
# there are enough of those to tell.
_MAX_SHARE_OF_SPREAD = 0.3
_MIN_IMAGES_FOR_SPREAD = 26
# Each sketch is compared with so many before it, in order of brightness.
_SEARCH_WINDOW = 8192
_SKETCHES_AT_ONCE = 512
# Two copies differ by less than this at any pixel, and by this share of their contrast on average.
_MAX_PIXEL_DIFFERENCE = 32
_MAX_SHARE_OF_CONTRAST = 0.3

# Near copies of one size that make up so much of a class, or of all images where those have no one
# class, are the frames of a fixed camera. Fewer than four may well be one picture.
_FRAMES_SHARE_OF_CLASS = 0.7
_FRAMES_SHARE_OF_ALL = 0.5
_MIN_FRAMES = 4

_SIGNATURE_WIDTH = 32
# A copy's signature is this near its original's, and that is at most this share of the distance to
# any other picture. The share matters under a fixed camera, where all pictures are near.
_MAX_SIGNATURE_DISTANCE = 3.0
_MAX_SHARE_OF_NEXT = 0.3
_EQUAL_SIGNATURE_DISTANCE = 0.02  # under this it is a copy, however near other pictures are
_SIGNATURE_NEIGHBOURS = 64
_SIGNATURES_AT_ONCE = 4096


def find_copies(
    source: Source, checks: Checks, preprocessing: Preprocessing, threads: int
) -> tuple[np.ndarray, np.ndarray]:
    """A number for each image, which its copies share, and whether it is a fixed camera's frame."""

    def are_copies(pair: tuple[int, int]) -> bool:
        sizes = [(int(checks.widths[index]), int(checks.heights[index])) for index in pair]
        return are_one_picture(map(source.load, pair), sizes, preprocessing)

    candidates: list[tuple[int, int]] = []
    for indices in _distinct_by_label(source, checks):
        candidates += _candidate_pairs(checks, indices)
    with ThreadPoolExecutor(threads) as pool:
        is_confirmed = list(pool.map(are_copies, candidates))
    pairs = np.array(candidates, np.int64).reshape(-1, 2)[is_confirmed]
    near_copies = linked(len(source), pairs.T)

    # Frames are different pictures after all, so each gets a number of its own.
    is_frame = _find_frames(source, checks, joined(near_copies, checks.pixel_digests))
    near_copies[is_frame] = -1 - np.flatnonzero(is_frame)
    return joined(near_copies, checks.pixel_digests), is_frame


def find_byte_copies(source: Source, threads: int) -> np.ndarray:
    """Copies without a full pass: only files that share a size and a label are read."""
    copies = -1 - np.arange(len(source))  # a number of its own for each image
    if source.sizes is not None:
        size_and_label = source.sizes * (source.strata.max() + 1) + source.strata
        _, inverse, counts = np.unique(size_and_label, return_inverse=True, return_counts=True)
        suspects = np.flatnonzero((counts[inverse] > 1) & (source.sizes > 0))
        digests = file_digests(source, suspects, threads)
        is_readable = digests != 0
        copies[suspects[is_readable]] = digests[is_readable]
    return joined(copies)


def are_one_picture(
    contents: Iterable[bytes | Image.Image],
    sizes: Iterable[tuple[int, int]],
    preprocessing: Preprocessing,
) -> bool:
    """Compares two images, whose (width, height) are `sizes`, pixel by pixel."""
    widths, heights = zip(*sizes, strict=True)
    size = (_compared_side(min(widths)), _compared_side(min(heights)))
    try:
        first, second = (grey_at(content, preprocessing, size) for content in contents)
    except UnreadableImage:
        return False
    difference = np.abs(first.astype(float) - second)
    contrast = np.sqrt(first.var((1, 2)).mean())  # within each band
    is_close = np.sqrt(np.square(difference).mean()) < _MAX_SHARE_OF_CONTRAST * contrast
    return bool(is_close and difference.max() < _MAX_PIXEL_DIFFERENCE)


def joined(*groupings: np.ndarray) -> np.ndarray:
    """One group for the images that share a value in any grouping, numbered in their order."""
    count = len(groupings[0])
    pairs = []
    for grouping in groupings:
        _, firsts, inverse = np.unique(grouping, return_index=True, return_inverse=True)
        pairs.append(np.stack([np.arange(count), firsts[inverse]]))
    return linked(count, np.concatenate(pairs, 1))


def linked(count: int, pairs: np.ndarray) -> np.ndarray:
    """One group for the images that a chain of these pairs (2, M) links."""
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(pairs.shape[1], bool), tuple(pairs)), (count, count))
    _, groups = csgraph.connected_components(graph, directed=False)
    return np.asarray(groups)


def share_of_class(families: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """For each image, the share of its class that is in its family."""
    family_and_class = families * (int(classes.max(initial=0)) + 1) + classes
    _, inverse, counts = np.unique(family_and_class, return_inverse=True, return_counts=True)
    return np.asarray(counts[inverse] / np.bincount(classes)[classes])


def _compared_side(side: int) -> int:
    """At half the size, compression and the kind of resizing no longer show."""
    if side <= 16:
        return side
    return min(max(16, side // 2), 256)


def _distinct(checks: Checks) -> np.ndarray:
    """Of the readable images that have the same pixels, the first."""
    _, firsts = np.unique(checks.pixel_digests, return_index=True)
    return firsts[checks.content_digests[firsts] != 0]


def _distinct_by_label(source: Source, checks: Checks) -> list[np.ndarray]:
    """Under another label a near copy inflates no score, and may differ in just what matters."""
    indices = _distinct(checks)
    targets = np.nan_to_num(source.targets[indices], nan=np.inf)  # unknown cells must compare equal
    _, labels = np.unique(targets, axis=0, return_inverse=True)
    labels = labels.ravel()
    label_ends = np.cumsum(np.bincount(labels))
    return np.split(indices[np.argsort(labels, kind="stable")], label_ends[:-1])


def _candidate_pairs(checks: Checks, indices: np.ndarray) -> Iterator[tuple[int, int]]:
    """Each image with its two nearest earlier ones. In order of brightness, copies lie close."""
    if len(indices) < 2:
        return
    indices = indices[np.argsort(checks.sketches[indices].mean(1), kind="stable")]
    sketches = torch.from_numpy(checks.sketches[indices]).float()
    # Scaled so that a Euclidean distance is the root mean square difference.
    sketches = (sketches - sketches.mean(0)) / sketches.shape[1] ** 0.5
    limit = NEAR
    if len(indices) >= _MIN_IMAGES_FOR_SPREAD:
        spread = float(2 * sketches.square().sum(1).mean()) ** 0.5
        limit = min(NEAR, _MAX_SHARE_OF_SPREAD * spread)

    for start in range(0, len(indices), _SKETCHES_AT_ONCE):
        end = start + _SKETCHES_AT_ONCE
        window_start = max(0, start - _SEARCH_WINDOW)
        distances = torch.cdist(sketches[start:end], sketches[window_start:end])
        # Rule out each image itself, and those after it.
        distances += torch.full_like(distances, torch.inf).triu(start - window_start)
        nearest = distances.topk(2, largest=False)
        for row, rank in (nearest.values < limit).nonzero().tolist():
            other = window_start + nearest.indices[row, rank]
            yield int(indices[start + row]), int(indices[other])


def _find_frames(source: Source, checks: Checks, copies: np.ndarray) -> np.ndarray:
    """Whether each image is one of so many near copies that little else is left of its class."""
    indices = _distinct(checks)
    pictures = copies[indices]
    if source.targets.ndim == 1:
        classes = source.targets[indices]
        min_share = _FRAMES_SHARE_OF_CLASS
    else:
        classes = np.zeros(len(indices), np.int64)
        min_share = _FRAMES_SHARE_OF_ALL

    if (share_of_class(pictures, classes) == 1).all():
        # Each class is one picture, so nothing else could be held out.
        is_frame = np.bincount(pictures)[pictures] > 1
    else:
        picture_and_size = np.stack([pictures, checks.widths[indices], checks.heights[indices]], 1)
        _, series = np.unique(picture_and_size, axis=0, return_inverse=True)
        series = series.ravel()
        is_long = np.bincount(series)[series] >= _MIN_FRAMES
        is_frame = is_long & (share_of_class(series, classes) >= min_share)
    return np.isin(copies, pictures[is_frame])


@dataclass(frozen=True)
class Seen:
    """The images that a model has seen, a row for each file. No picture can be rebuilt from it.

    An image that is labelled and not learned was held out. One that is learned and not labelled
    got its targets from a teacher.
    """

    marks: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # digests of the files
    # Shortened sketches, or NaN for an image that was never decoded.
    signatures: np.ndarray = field(default_factory=lambda: np.zeros((0, _SIGNATURE_WIDTH)))
    # The copies of one picture share a number.
    copies: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    is_learned: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))
    is_labelled: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))

    @classmethod
    def of(
        cls,
        marks: np.ndarray,
        sketches: np.ndarray | None = None,
        copies: np.ndarray | None = None,
        is_learned: np.ndarray | bool = True,
        is_labelled: np.ndarray | bool = True,
    ) -> "Seen":
        count = len(marks)
        if sketches is None:
            signatures = np.full((count, _SIGNATURE_WIDTH), np.nan, np.float16)
        else:
            signatures = _signatures(sketches)
        return cls(
            marks=marks,
            signatures=signatures,
            copies=joined(marks if copies is None else copies),
            is_learned=np.full(count, is_learned),
            is_labelled=np.full(count, is_labelled),
        )

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "Seen":
        """Only `marks` is needed. Alone, it lists labelled images that were learned."""
        defaults = cls.of(arrays.get("marks", np.zeros(0, np.int64)))
        stored = {name: arrays[name] for name in defaults.to_arrays() if name in arrays}
        return replace(defaults, **stored)

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {column.name: getattr(self, column.name) for column in fields(self)}

    def __len__(self) -> int:
        return len(self.marks)

    def __or__(self, other: "Seen") -> "Seen":
        """Both records in one. Pictures that are in both become copies of each other."""
        if not len(self):
            return other
        if not len(other):
            return self
        # Each of the other's images points to its original here, or else to itself.
        originals = self._find_rows(other.marks, other.signatures)
        other_rows = np.where(originals >= 0, originals, len(self) + np.arange(len(other)))
        copies = joined(
            np.concatenate([self.copies, other.copies + self.copies.max() + 1]),
            np.concatenate([np.arange(len(self)), other_rows]),
        )

        # One row for each file, or the record would grow with each model that continues another.
        all_marks = np.concatenate([self.marks, other.marks])
        marks, firsts, files = np.unique(all_marks, return_index=True, return_inverse=True)
        is_learned = np.concatenate([self.is_learned, other.is_learned])
        is_labelled = np.concatenate([self.is_labelled, other.is_labelled])
        return Seen(
            marks=marks,
            signatures=np.concatenate([self.signatures, other.signatures])[firsts],
            copies=copies[firsts],
            is_learned=np.bincount(files, is_learned) > 0,
            is_labelled=np.bincount(files, is_labelled) > 0,
        )

    def roles(
        self, marks: np.ndarray, sketches: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each image, whether it or a copy of it was learned, and whether one had a label."""
        # Most runs have no earlier model, and so nothing to compare signatures with.
        signatures = None if sketches is None or not len(self) else _signatures(sketches)
        rows = self._find_rows(marks, signatures)
        is_learned, is_labelled = self._roles_by_row
        return is_learned[rows], is_labelled[rows]

    def role(self, mark: int, sketch: np.ndarray) -> tuple[bool, bool]:
        """`roles` for one image."""
        is_learned, is_labelled = self.roles(np.array([mark]), sketch[None])
        return bool(is_learned[0]), bool(is_labelled[0])

    @cached_property
    def _roles_by_row(self) -> tuple[np.ndarray, np.ndarray]:
        """Copies share their roles. A last item of False answers for row -1, an unseen image."""
        is_learned = np.isin(self.copies, self.copies[self.is_learned])
        is_labelled = np.isin(self.copies, self.copies[self.is_labelled])
        return np.append(is_learned, False), np.append(is_labelled, False)

    @cached_property
    def _row_of_mark(self) -> dict[int, int]:
        return {mark: row for row, mark in enumerate(self.marks.tolist())}

    @cached_property
    def _decoded_rows(self) -> np.ndarray:
        return np.flatnonzero(~np.isnan(self.signatures[:, 0]))

    @cached_property
    def _signature_tree(self) -> Any:
        from scipy.spatial import KDTree

        return KDTree(self.signatures[self._decoded_rows])

    def _find_rows(self, marks: np.ndarray, signatures: np.ndarray | None) -> np.ndarray:
        """For each image the row of its file, or else of a picture that it copies, or -1."""
        rows = np.array([self._row_of_mark.get(mark, -1) for mark in marks.tolist()], np.int64)
        if signatures is None or not len(self._decoded_rows):
            return rows
        unmatched = np.flatnonzero((rows < 0) & ~np.isnan(signatures[:, 0]))
        for start in range(0, len(unmatched), _SIGNATURES_AT_ONCE):
            chunk = unmatched[start : start + _SIGNATURES_AT_ONCE]
            rows[chunk] = self._find_originals(signatures[chunk])
        return rows

    def _find_originals(self, signatures: np.ndarray) -> np.ndarray:
        reach = _MAX_SIGNATURE_DISTANCE / _MAX_SHARE_OF_NEXT
        distances, positions = self._signature_tree.query(
            signatures, _SIGNATURE_NEIGHBOURS, distance_upper_bound=reach
        )
        # For a neighbour that is out of reach, the tree gives a position past its end.
        neighbours = self._decoded_rows[positions.clip(max=len(self._decoded_rows) - 1)]
        is_other_picture = self.copies[neighbours] != self.copies[neighbours[:, :1]]
        to_next_picture = np.where(is_other_picture, distances, reach).min(1).clip(max=reach)
        limits = np.maximum(_MAX_SHARE_OF_NEXT * to_next_picture, _EQUAL_SIGNATURE_DISTANCE)
        return np.where(distances[:, 0] < limits, neighbours[:, 0], -1)


def _signatures(sketches: np.ndarray) -> np.ndarray:
    """Fewer numbers, whose distances are about the mean differences between the sketches."""
    return np.asarray((sketches - 128.0) @ _projection(), np.float16)


@cache
def _projection() -> np.ndarray:
    """Stored signatures depend on it. NumPy promises never to change RandomState's numbers."""
    size = SKETCH_SIDE**2
    signs = np.random.RandomState(0).choice([-1.0, 1.0], (size, _SIGNATURE_WIDTH))
    return np.asarray(signs / (size * _SIGNATURE_WIDTH) ** 0.5)
