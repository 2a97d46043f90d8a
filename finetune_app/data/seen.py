"""The one record of the images that a model has seen, by their content."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from finetune_app.data.copies import joined
from finetune_app.data.decode import SKETCH_SIDE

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
