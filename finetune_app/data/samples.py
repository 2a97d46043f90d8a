"""`Source`, the table of samples. It is held in arrays, so that millions of images stay small."""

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

TRAIN = "train"
VALIDATION = "validation"
TEST = "test"
SPLITS = (TRAIN, VALIDATION, TEST)

MAX_IMAGES = 20_000_000
MAX_CLASSES = 100_000
# Several labels an image are held as a dense table of images by labels.
MAX_LABEL_CELLS = 1_000_000_000


@dataclass(frozen=True)
class Source:
    """Images with their labels, splits and groups. None is decoded.

    An image has two numbers. Its row is where it was first listed, and never changes. Its index
    counts from 0 in this source, which may be a part of the first one (see `take`). `name_row` and
    `load_row` go by rows, and everything else by indices.
    """

    name_row: Callable[[int], str]
    splits: np.ndarray  # each image's split, as an index into SPLITS
    labels: "Labels"
    groups: "Coded | None" = None
    root: Path = Path()  # file names are relative to it
    load_row: Callable[[int], bytes | Image.Image] | None = None  # for images that are not files
    taken: np.ndarray | None = None  # the rows that `take` kept, or None for all
    stamp: str = ""  # changes whenever an image may have changed
    # Each file's size in bytes, or 0 if unknown. With lazy decoding it stands for the content.
    sizes: np.ndarray | None = None
    deliberate: frozenset[str] = frozenset()  # class names that are known not to be typos
    # Those that stored features or their names teach in an update, and that need no images.
    inherited_classes: frozenset[str] = frozenset()
    has_class_names: bool = False  # whether that model knows classes by their names
    answered: int = 0  # how many images a teacher was asked to label, where there are no labels
    # Those that a model to score does not know, with the number of their labels that are left out.
    unknown_classes: dict[str, int] = field(default_factory=dict)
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

    def is_in(self, split: str) -> np.ndarray:
        """A mask of the images that the user put in this split."""
        return np.asarray(self.splits == SPLITS.index(split))

    def name(self, index: int) -> str:
        return self.name_row(int(self.rows[index]))

    def label(self, index: int) -> str:
        return self.labels.text(index)

    def path(self, index: int) -> Path:
        return self.root / self.name(index)

    def load(self, index: int) -> bytes | Image.Image:
        """The image's content, not yet decoded. Safe to call from threads."""
        if self.load_row:
            return self.load_row(int(self.rows[index]))
        return read_file(self.path(index))

    def survey(
        self, indices: Sequence[int], measure: Callable[[Any], Any], threads: int = 1
    ) -> dict[int, Any]:
        """`measure` of each image's content, by index. Unreadable images are left out."""

        def measure_one(index: int) -> Any:
            try:
                return measure(self.load(index))
            except UnreadableImage:
                return None  # the data check reports it

        with ThreadPoolExecutor(threads) as pool:
            results = zip(indices, pool.map(measure_one, indices), strict=True)
            return {index: result for index, result in results if result is not None}

    def take(self, indices: np.ndarray | list[int]) -> "Source":
        """A source of these images, which are named by their indices or by a mask."""
        groups = self.groups
        if groups:
            groups = Coded(groups.values, groups.codes[indices])
        return replace(
            self,
            taken=self.rows[indices],
            splits=self.splits[indices],
            labels=self.labels.take(indices),
            groups=groups,
            sizes=None if self.sizes is None else self.sizes[indices],
        )

    def fixed_sample(self, count: int, split: str | None = TRAIN) -> list[int]:
        """Up to `count` random images of a split, or of all. The run's seed has no effect."""
        indices = np.flatnonzero(self.is_in(split)) if split else np.arange(len(self))
        if len(indices) > count:
            indices = np.sort(np.random.default_rng(0).choice(indices, count, replace=False))
        return indices.tolist()


@dataclass(frozen=True)
class Coded:
    """A column of text, as its distinct values and each row's index into them."""

    values: list[str]
    codes: np.ndarray

    @classmethod
    def of(cls, cells: Iterable[str]) -> "Coded":
        code_of: dict[str, int] = {}
        codes = np.fromiter((code_of.setdefault(cell, len(code_of)) for cell in cells), np.int64)
        return cls(list(code_of), codes)


class PackedNames:
    """Names in one string of bytes, which takes a third of a list's memory and pickles at once."""

    def __init__(self, names: Iterable[str]) -> None:
        encoded = [name.encode(errors="surrogatepass") for name in names]
        self._starts = np.cumsum([0, *map(len, encoded)])
        self._text = b"".join(encoded)

    def __call__(self, row: int) -> str:
        encoded = self._text[self._starts[row] : self._starts[row + 1]]
        return encoded.decode(errors="surrogatepass")


class NumberedNames:
    """`train/0`, `train/1` and so on, for the parts of a data set laid end to end."""

    def __init__(self, lengths: dict[str, int]) -> None:
        self._parts = list(lengths)
        self._starts = np.cumsum([0, *lengths.values()])

    def __call__(self, row: int) -> str:
        part, offset = self.locate(row)
        return f"{part}/{offset}"

    def locate(self, row: int) -> tuple[str, int]:
        """The part that holds this row, and the row's offset in it."""
        part = int(np.searchsorted(self._starts, row, side="right")) - 1
        return self._parts[part], int(row - self._starts[part])


def split_codes(splits: Sequence[str]) -> np.ndarray:
    """`Source.splits` from each image's split name."""
    return np.fromiter(map(SPLITS.index, splits), np.int8, len(splits))


def check_limit(count: int, limit: int, what: str, advice: str = "") -> None:
    if count > limit:
        raise UserError(f"Found {count:,} {what}, and the limit is {limit:,}. {advice}".strip())
