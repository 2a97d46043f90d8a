"""What every data source produces. It is held in arrays, so that millions of images stay small."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import numpy as np
from PIL import Image

from finetune_app.data.outputs import column_and_label
from finetune_app.runtime.errors import UserError

TRAIN, VALIDATION, TEST = SPLITS = "train", "validation", "test"

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation"), VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
}

# What an image's label is: one class, several labels, measurements, or columns that each hold a
# class or a measurement.
ONE, SEVERAL, NUMBERS, COLUMNS = "one", "several", "numbers", "columns"
UNLABELLED = -1

MAX_IMAGES = 20_000_000
MAX_CLASSES = 100_000
# Several labels are held as a table of images by labels.
MAX_LABEL_CELLS = 1_000_000_000

# Colour codes, control and zero-width characters, and joiners, which count only inside the words
# of other scripts and in emoji.
_INVISIBLE = re.compile(
    r"\x1b\[[\d;]*m|[\0-\x08\x0e-\x1b\x7f-\x84\x86-\x9f\xad\u061c\u180e\u200b\u200e\u200f"
    r"\u202a-\u202e\u2060-\u206f\ufeff]"
    r"|(?<![^\0-\u04ff])[\u200c\u200d]+|[\u200c\u200d]+(?![^\0-\u04ff])"
)


class Names(Protocol):
    """Each image's name. For a file, that is its path from `data.root`."""

    def __getitem__(self, row: int, /) -> str: ...


class PackedNames:
    """Names in one string of bytes, which takes a third of a list's memory and pickles at once."""

    def __init__(self, names: Iterable[str]) -> None:
        encoded = [name.encode(errors="surrogatepass") for name in names]
        self._starts = np.cumsum([0, *map(len, encoded)])
        self._text = b"".join(encoded)

    def __getitem__(self, row: int) -> str:
        return self._text[self._starts[row] : self._starts[row + 1]].decode(errors="surrogatepass")


class NumberedNames:
    """`train/0`, `train/1` and so on, for parts that lie end to end."""

    def __init__(self, lengths: dict[str, int]) -> None:
        self._parts, self._starts = list(lengths), np.cumsum([0, *lengths.values()])

    def place(self, row: int) -> tuple[str, int]:
        part = int(np.searchsorted(self._starts, row, side="right")) - 1
        return self._parts[part], int(row - self._starts[part])

    def __getitem__(self, row: int) -> str:
        return "{}/{}".format(*self.place(row))


@dataclass(frozen=True)
class Coded:
    """A column of text: its distinct values, and for each row the number of its value."""

    values: list[str]
    codes: np.ndarray

    @classmethod
    def of(cls, cells: Iterable[str]) -> "Coded":
        numbers: dict[str, int] = {}
        codes = np.fromiter((numbers.setdefault(cell, len(numbers)) for cell in cells), np.int64)
        return cls(list(numbers), codes)


@dataclass
class Listing:
    """A source's images with their labels, as it found them."""

    names: Names
    splits: np.ndarray  # each image's place in SPLITS
    classes: list[str]
    # ONE: a place in `classes`, or UNLABELLED. SEVERAL: 1 or 0 for each of them. NUMBERS: a value
    # for each of them. COLUMNS: either, as `outputs.py` names them. NaN is a cell that is unknown.
    targets: np.ndarray
    groups: Coded | None = None
    # Each image's bytes, or 0 if unknown. They stand for its content where it is decoded lazily.
    sizes: np.ndarray | None = None
    # Classes that are surely spelled as they were meant.
    deliberate: frozenset[str] = frozenset()
    missing: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Found:
    """What a data source returns."""

    listing: Listing
    load: Callable[[int], bytes | Image.Image]  # by row of the listing; called from threads
    stamp: str  # changes whenever an image may have


@dataclass(frozen=True)
class Source:
    """The images that a run uses, numbered from 0, with the classes settled. None is decoded."""

    found: Found
    label_kind: str
    rows: np.ndarray  # each image's row in the listing
    splits: np.ndarray
    classes: list[str]  # the model's outputs
    targets: np.ndarray
    groups: Coded | None
    warnings: list[str]
    notes: list[str]

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def stamp(self) -> str:
        """Changes whenever an image may have."""
        return self.found.stamp

    @property
    def sizes(self) -> np.ndarray | None:
        """The bytes of each row of the listing, if they are known. `rows` picks the images'."""
        return self.found.listing.sizes

    @cached_property
    def numbers(self) -> np.ndarray:
        return number_outputs(self.label_kind, self.classes)

    @property
    def strata(self) -> np.ndarray:
        """A number from 0 up for each image. A fair split takes a share of each number."""
        if self.label_kind == ONE:
            return self.targets
        if self.numbers.all():
            return bands(self.targets)
        flags = (self.targets > 0) & ~self.numbers
        rarity = flags / flags.sum(0).clip(min=1)
        return np.where(rarity.any(1), rarity.argmax(1), len(self.classes))

    def name(self, index: int) -> str:
        return self.found.listing.names[int(self.rows[index])]

    def load(self, index: int) -> bytes | Image.Image:
        return self.found.load(int(self.rows[index]))

    def label(self, index: int) -> str:
        """An image's target as text."""
        target = self.targets[index]
        if self.label_kind == ONE:
            return self.classes[target]
        if self.label_kind == NUMBERS:
            return ", ".join("unknown" if np.isnan(value) else str(value) for value in target)
        return ", ".join(
            f"{self.classes[at]}={target[at]!s}" if self.numbers[at] else self.classes[at]
            for at in np.flatnonzero(occurring(target, self.numbers)).tolist()
        )

    def counts(self, indices: np.ndarray) -> np.ndarray:
        """How many of these images have each class, label or measurement."""
        if self.label_kind == ONE:
            return np.bincount(self.targets[indices], minlength=len(self.classes))
        return np.count_nonzero(occurring(self.targets[indices], self.numbers), axis=0)

    def spread_sample(self, count: int, split: str | None = TRAIN) -> list[int]:
        """Up to `count` images, the same ones for the same data under any seed."""
        indices = np.flatnonzero(self.splits == SPLITS.index(split) if split else self.splits >= 0)
        if len(indices) > count:
            indices = np.sort(np.random.default_rng(0).choice(indices, count, replace=False))
        return indices.tolist()


def number_outputs(kind: str, classes: Sequence[str]) -> np.ndarray:
    """Which outputs are measurements."""
    if kind == COLUMNS:
        return np.array([not column_and_label(name)[1] for name in classes], bool)
    return np.full(len(classes), kind == NUMBERS)


def occurring(targets: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """The flags that say yes, and the measurements that are known."""
    return np.where(numbers, ~np.isnan(targets), targets > 0)


def bands(measurements: np.ndarray) -> np.ndarray:
    """For each row, the fifth of the first column that it lies in, or 5 where that is unknown."""
    first = measurements[:, 0]
    known = first[~np.isnan(first)]
    edges = np.quantile(known, np.arange(1, 5) / 5) if len(known) else []
    return np.where(np.isnan(first), 5, np.searchsorted(edges, first))


def split_codes(splits: Sequence[str]) -> np.ndarray:
    return np.fromiter(map(SPLITS.index, splits), np.int8, len(splits))


def refuse_past(count: int, limit: int, what: str, advice: str = "") -> None:
    if count > limit:
        raise UserError(f"Found {count:,} {what}, and the limit is {limit:,}. {advice}".strip())


def normalized(name: str) -> str:
    """macOS spells accented letters in two code points, and other systems in one."""
    return unicodedata.normalize("NFC", name)


def visible(text: str) -> str:
    """The text as it looks: without what takes no room, and with single plain spaces."""
    if not text.isprintable():
        text = _INVISIBLE.sub("", text)
    return " ".join(normalized(text).split())
