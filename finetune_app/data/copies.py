"""The one record of the images that a model has seen, by their content."""

from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image

from finetune_app.data.images.decode import SKETCH_SIDE, grey_at
from finetune_app.data.images.formats import UnreadableImage
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.data.samples import Source
from finetune_app.data.store import Checks, content_digest

# Find the images that are one picture: stored twice, saved again or resized.
#
# Sketches propose pairs, and the two images decide. Distinct images of look-alike things, such as
# digits or circuit boards, are as close as copies on average, but not at every place.


# In grey levels of 255: between two sketches on average, and between two images at any place.
NEAR, _LARGEST_DIFFERENCE = 6.0, 32
_SHARE_OF_SPREAD = 0.3  # of the usual distance between images with that label
_SHARE_OF_CONTRAST = 0.3
_FEWEST_FOR_SPREAD = 26
# Near copies of one size that make up so much of a class, or of all images where those have no one
# class, are the frames of a fixed camera. Fewer than four may well be one picture.
_MOST_OF_A_CLASS, _MOST_OF_ALL, _FEWEST_FRAMES = 0.7, 0.5, 4
_BLOCK, _WINDOW = 512, 8192


def find_copies(
    source: Source, checks: Checks, preprocessing: Preprocessing, threads: int
) -> tuple[np.ndarray, np.ndarray]:
    """A number for each image, which its copies share, and whether it is a fixed camera's frame."""

    def is_copy(pair: tuple[int, int]) -> bool:
        sizes = [(int(checks.widths[i]), int(checks.heights[i])) for i in pair]
        return are_one_picture(map(source.load, pair), sizes, preprocessing)

    pairs = [pair for rows in _by_label(source, checks) for pair in _candidates(checks, rows)]
    with ThreadPoolExecutor(threads) as pool:
        agree = list(pool.map(is_copy, pairs))
    near = linked(len(source), np.array(pairs, np.int64).reshape(-1, 2)[agree].T)
    is_frame = _frames(source, checks, joined(near, checks.pixel_digests))
    near[is_frame] = -1 - np.flatnonzero(is_frame)
    return joined(near, checks.pixel_digests), is_frame


def _frames(source: Source, checks: Checks, copies: np.ndarray) -> np.ndarray:
    """Whether each image is one of so many near copies that little else is left of its class."""
    rows = _distinct(checks)
    by_class = source.targets.ndim == 1
    classes = source.targets[rows] if by_class else np.zeros(len(rows), np.int64)
    most = _MOST_OF_A_CLASS if by_class else _MOST_OF_ALL
    kinds = np.stack([copies, checks.widths, checks.heights], 1)[rows]
    frames = np.unique(kinds, axis=0, return_inverse=True)[1].ravel()
    is_large = np.bincount(frames)[frames] >= _FEWEST_FRAMES
    is_frame = is_large & (share_of_class(frames, classes) >= most)
    if (share_of_class(copies[rows], classes) == 1).all():  # nothing else could be held out
        is_frame = np.bincount(copies[rows])[copies[rows]] > 1
    return np.isin(copies, copies[rows[is_frame]])


def share_of_class(families: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """For each image, the share of its class that is in its family."""
    both = families * (int(classes.max(initial=0)) + 1) + classes
    _, part, sizes = np.unique(both, return_inverse=True, return_counts=True)
    return np.asarray(sizes[part] / np.bincount(classes)[classes])


def find_byte_copies(source: Source, threads: int) -> np.ndarray:
    """Copies without a pass: only files that share a size and a label are read."""
    copies = -1 - np.arange(len(source))
    if source.sizes is None:
        return joined(copies)
    sizes = source.sizes
    _, kind, counts = np.unique(
        sizes * (source.strata.max() + 1) + source.strata, return_inverse=True, return_counts=True
    )
    suspects = np.flatnonzero((counts[kind] > 1) & (sizes > 0)).tolist()

    for start in range(0, len(suspects), _WINDOW):
        digests = source.survey(suspects[start : start + _WINDOW], content_digest, threads)
        copies[list(digests)] = list(digests.values())
    return joined(copies)


def joined(*columns: np.ndarray) -> np.ndarray:
    """One group for the images that any column links, numbered in the order of the images."""
    count = len(columns[0])
    uniques = (np.unique(column, return_index=True, return_inverse=True) for column in columns)
    firsts = np.concatenate([first[inverse] for _, first, inverse in uniques])
    return linked(count, np.stack([np.tile(np.arange(count), len(columns)), firsts]))


def linked(count: int, pairs: np.ndarray) -> np.ndarray:
    """One group for the images that a chain of these pairs (2, M) links."""
    from scipy.sparse import coo_array, csgraph

    links = coo_array((np.ones(pairs.shape[1], bool), tuple(pairs)), (count, count))
    groups: np.ndarray = csgraph.connected_components(links, directed=False)[1]
    return groups


def _distinct(checks: Checks) -> np.ndarray:
    """The first of the readable images that have the same pixels."""
    rows = np.unique(checks.pixel_digests, return_index=True)[1]
    return rows[checks.content_digests[rows] != 0]


def _by_label(source: Source, checks: Checks) -> list[np.ndarray]:
    """Under another label a near copy flatters nothing, and may differ in just what matters."""
    rows = _distinct(checks)
    targets = np.nan_to_num(source.targets[rows], nan=np.inf)  # unknown cells must compare equal
    labels = np.unique(targets, axis=0, return_inverse=True)[1].ravel()
    return np.split(rows[np.argsort(labels, kind="stable")], np.cumsum(np.bincount(labels))[:-1])


def _candidates(checks: Checks, rows: np.ndarray) -> Iterator[tuple[int, int]]:
    """Each image with its two nearest earlier ones. In order of brightness, copies lie close."""
    if len(rows) < 2:
        return
    rows = rows[np.argsort(checks.sketches[rows].mean(1), kind="stable")]
    sketches = torch.from_numpy(checks.sketches[rows]).float()
    sketches = (sketches - sketches.mean(0)) / sketches.shape[1] ** 0.5
    spread = float(2 * sketches.square().sum(1).mean()) ** 0.5
    limit = min(NEAR, _SHARE_OF_SPREAD * spread) if len(rows) >= _FEWEST_FOR_SPREAD else NEAR
    for start in range(0, len(rows), _BLOCK):
        first = max(0, start - _WINDOW)
        distances = torch.cdist(sketches[start : start + _BLOCK], sketches[first : start + _BLOCK])
        distances += torch.full_like(distances, torch.inf).triu(start - first)
        nearest = distances.topk(2, largest=False)
        for row, place in (nearest.values < limit).nonzero().tolist():
            yield int(rows[start + row]), int(rows[first + nearest.indices[row, place]])


def are_one_picture(
    contents: Iterable[bytes | Image.Image],
    sizes: Iterable[tuple[int, int]],
    preprocessing: Preprocessing,
) -> bool:
    # At half the smaller size, compression and the kind of resizing no longer show.
    sides = map(min, *sizes)
    width, height = (min(max(min(side, 16), side // 2), 256) for side in sides)
    try:
        first, second = (grey_at(own, preprocessing, (width, height)) for own in contents)
    except UnreadableImage:
        return False
    difference = np.abs(first.astype(float) - second)
    contrast = np.sqrt(first.var((1, 2)).mean())  # within each band
    is_close = np.sqrt(np.square(difference).mean()) < _SHARE_OF_CONTRAST * contrast
    return bool(is_close and difference.max() < _LARGEST_DIFFERENCE)


# The one record of the images that a model has seen, by their content.


_SIGNATURE_WIDTH = 32
# A copy's sketch is this near its original's, in grey levels of 255 on average, and that is at most
# this share of the distance to any other picture. Under a fixed camera all pictures are near.
_NEAR, _SHARE_OF_NEXT = 3.0, 0.3
_SAME = 0.02
_NEIGHBOURS, _ROWS_AT_ONCE = 64, 4096
_ARRAYS = ("marks", "signatures", "copies", "is_learned", "is_labelled")


@dataclass(frozen=True)
class Seen:
    """A row for each image. No picture can be made again from it.

    `marks` are digests of the files, and `signatures` are NaN for an image that was never decoded.
    The copies of one picture share a number in `copies`. An image that is labelled and not learned
    was held out, and one that is learned and not labelled was answered by a teacher.
    """

    marks: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    signatures: np.ndarray = field(default_factory=lambda: np.zeros((0, _SIGNATURE_WIDTH)))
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
        unknown = np.full((count, _SIGNATURE_WIDTH), np.nan, np.float16)
        return cls(
            marks,
            unknown if sketches is None else _signatures(sketches),
            joined(marks if copies is None else copies),
            np.full(count, is_learned),
            np.full(count, is_labelled),
        )

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "Seen":
        """Only `marks` is needed. Alone, it lists labelled images that were learned."""
        marks = arrays.get("marks", np.zeros(0, np.int64))
        return replace(cls.of(marks), **{name: arrays[name] for name in _ARRAYS if name in arrays})

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {name: getattr(self, name) for name in _ARRAYS}

    def __len__(self) -> int:
        return len(self.marks)

    def __or__(self, other: "Seen") -> "Seen":
        if not len(self) or not len(other):
            return self if len(self) else other
        arrays = {n: np.concatenate([getattr(self, n), getattr(other, n)]) for n in _ARRAYS}
        twins = self._rows_of(other.marks, other.signatures)
        rows = np.arange(len(self) + len(other))
        rows[len(self) :][twins >= 0] = twins[twins >= 0]
        copies = np.concatenate([self.copies, other.copies + self.copies.max() + 1])
        arrays["copies"] = joined(copies, rows)
        # One row for each file, or the record would grow with each model that continues another.
        _, firsts, files = np.unique(arrays["marks"], return_index=True, return_inverse=True)
        merged = {name: array[firsts] for name, array in arrays.items()}
        for role in ("is_learned", "is_labelled"):
            merged[role] = np.bincount(files, arrays[role]) > 0
        return Seen(**merged)

    def roles(self, marks: np.ndarray, sketches: np.ndarray | None) -> tuple[np.ndarray, ...]:
        """For each image, whether it or a copy of it was learned, and whether one had a label."""
        rows = self._rows_of(marks, None if sketches is None else _signatures(sketches))
        return tuple(role[rows] for role in self._roles_of_copies)

    def role(self, mark: int, sketch: np.ndarray) -> tuple[bool, bool]:
        """The same for one image."""
        is_learned, is_labelled = self.roles(np.array([mark]), sketch[None])
        return bool(is_learned[0]), bool(is_labelled[0])

    @cached_property
    def _roles_of_copies(self) -> list[np.ndarray]:
        """With one more item, which row -1 finds."""
        roles = self.is_learned, self.is_labelled
        return [np.append(np.isin(self.copies, self.copies[role]), False) for role in roles]

    @cached_property
    def _row_of_mark(self) -> dict[int, int]:
        return {mark: row for row, mark in enumerate(self.marks.tolist())}

    @cached_property
    def _index(self) -> tuple[np.ndarray, Any]:
        """The rows that have a signature, and a tree of those."""
        from scipy.spatial import KDTree

        rows = np.flatnonzero(~np.isnan(self.signatures[:, 0]))
        return rows, KDTree(self.signatures[rows])

    def _rows_of(self, marks: np.ndarray, signatures: np.ndarray | None) -> np.ndarray:
        """For each image the row of its file, or else of a picture that it copies, or -1."""
        rows = np.array([self._row_of_mark.get(mark, -1) for mark in marks.tolist()], np.int64)
        if signatures is None or not len(self) or not len(self._index[0]):
            return rows
        missing = np.flatnonzero((rows < 0) & ~np.isnan(signatures[:, 0]))
        for start in range(0, len(missing), _ROWS_AT_ONCE):
            part = missing[start : start + _ROWS_AT_ONCE]
            rows[part] = self._originals(signatures[part])
        return rows

    def _originals(self, signatures: np.ndarray) -> np.ndarray:
        rows, tree = self._index
        reach = _NEAR / _SHARE_OF_NEXT
        distances, found = tree.query(signatures, _NEIGHBOURS, distance_upper_bound=reach)
        found = rows[found.clip(max=len(rows) - 1)]  # one that is out of reach has no number
        is_other = self.copies[found] != self.copies[found[:, :1]]
        to_next = np.where(is_other, distances, reach).min(1).clip(max=reach)
        is_copy = distances[:, 0] < np.maximum(_SHARE_OF_NEXT * to_next, _SAME)
        return np.where(is_copy, found[:, 0], -1)


def _signatures(sketches: np.ndarray) -> np.ndarray:
    """Fewer numbers, whose distances are about the mean differences between the sketches."""
    return np.asarray((sketches - 128.0) @ _projection(), np.float16)


@cache
def _projection() -> np.ndarray:
    """Stored signatures depend on it. NumPy promises never to change RandomState's numbers."""
    size = SKETCH_SIDE**2
    signs = np.random.RandomState(0).choice([-1.0, 1.0], (size, _SIGNATURE_WIDTH))
    return np.asarray(signs / (size * _SIGNATURE_WIDTH) ** 0.5)
