"""The table of samples. It is held in arrays, so that millions of images stay small."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from finetune_app.core.errors import UserError
from finetune_app.data.images.formats import UnreadableImage, read_file
from finetune_app.data.labels.spec import Conventions

if TYPE_CHECKING:
    from finetune_app.data.labels.kind import Labels

TRAIN, VALIDATION, TEST = SPLITS = "train", "validation", "test"

MAX_IMAGES = 20_000_000
MAX_CLASSES = 100_000
# Several labels are held as a table of images by labels.
MAX_LABEL_CELLS = 1_000_000_000


class PackedNames:
    """Names in one string of bytes, which takes a third of a list's memory and pickles at once."""

    def __init__(self, names: Iterable[str]) -> None:
        encoded = [name.encode(errors="surrogatepass") for name in names]
        self._starts = np.cumsum([0, *map(len, encoded)])
        self._text = b"".join(encoded)

    def __call__(self, row: int) -> str:
        return self._text[self._starts[row] : self._starts[row + 1]].decode(errors="surrogatepass")


class NumberedNames:
    """`train/0`, `train/1` and so on, for parts that lie end to end."""

    def __init__(self, lengths: dict[str, int]) -> None:
        self._parts, self._starts = list(lengths), np.cumsum([0, *lengths.values()])

    def place(self, row: int) -> tuple[str, int]:
        part = int(np.searchsorted(self._starts, row, side="right")) - 1
        return self._parts[part], int(row - self._starts[part])

    def __call__(self, row: int) -> str:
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


@dataclass(frozen=True)
class Source:
    """Images with their labels, splits and groups, numbered from 0. None is decoded.

    `name_row` and `load_row` go by the rows as they were first listed, which `take` keeps track of.
    """

    name_row: Callable[[int], str]
    splits: np.ndarray  # each image's place in SPLITS
    labels: "Labels"
    groups: Coded | None = None
    root: Path = Path()  # where the names of files start
    load_row: Callable[[int], bytes | Image.Image] | None = None  # for images that are no files
    taken: np.ndarray | None = None
    stamp: str = ""  # changes whenever an image may have
    # Each image's bytes, or 0 if unknown. They stand for its content where it is decoded lazily.
    sizes: np.ndarray | None = None
    # Classes that are surely spelled as they were meant.
    deliberate: frozenset[str] = frozenset()
    conventions: Conventions = field(default_factory=Conventions)  # of its label file
    missing: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.splits)

    @cached_property
    def rows(self) -> np.ndarray:
        return np.arange(len(self)) if self.taken is None else self.taken

    @property
    def classes(self) -> list[str]:
        return self.labels.classes

    @property
    def targets(self) -> np.ndarray:
        return self.labels.targets

    @property
    def strata(self) -> np.ndarray:
        return self.labels.strata

    def name(self, index: int) -> str:
        return self.name_row(int(self.rows[index]))

    def path(self, index: int) -> Path:
        return self.root / self.name(index)

    def load(self, index: int) -> bytes | Image.Image:
        """Threads may call it."""
        if self.load_row:
            return self.load_row(int(self.rows[index]))
        return read_file(self.path(index))

    def survey(
        self, indices: Sequence[int], ask: Callable[[Any], Any], threads: int = 1
    ) -> dict[int, Any]:
        """What `ask` says of each of these images that can be read."""

        def answer(index: int) -> Any:
            try:
                return ask(self.load(index))
            except UnreadableImage:
                return None  # the data check names it

        with ThreadPoolExecutor(threads) as pool:
            answers = zip(indices, pool.map(answer, indices), strict=True)
            return {index: found for index, found in answers if found is not None}

    def label(self, index: int) -> str:
        return self.labels.text(index)

    def take(self, indices: np.ndarray | list[int]) -> "Source":
        """These images, by their numbers or by a mask."""
        return replace(
            self,
            taken=self.rows[indices],
            splits=self.splits[indices],
            labels=self.labels.take(indices),
            groups=self.groups and Coded(self.groups.values, self.groups.codes[indices]),
            sizes=None if self.sizes is None else self.sizes[indices],
        )

    def spread_sample(self, count: int, split: str | None = TRAIN) -> list[int]:
        """Up to `count` images, the same ones for the same data under any seed."""
        indices = np.flatnonzero(self.splits == SPLITS.index(split) if split else self.splits >= 0)
        if len(indices) > count:
            indices = np.sort(np.random.default_rng(0).choice(indices, count, replace=False))
        return indices.tolist()


def split_codes(splits: Sequence[str]) -> np.ndarray:
    return np.fromiter(map(SPLITS.index, splits), np.int8, len(splits))


def refuse_past(count: int, limit: int, what: str, advice: str = "") -> None:
    if count > limit:
        raise UserError(f"Found {count:,} {what}, and the limit is {limit:,}. {advice}".strip())
