"""What a kind of label answers: how a table gives it, and how it is counted and renamed."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import ClassVar, Self

import numpy as np

from finetune_app.data.labels.table import Column, Table, TableError, named
from finetune_app.data.text import visible

# Several label columns in one list of outputs.
#
# A column of classes has an output for each, named `COLUMN=CLASS`, and a column of numbers has one,
# named `COLUMN`. So the names alone say which outputs belong together.


_NAME = re.compile(r"((?:\\.|[^=\\])*)=?(.*)", re.DOTALL)


@dataclass(frozen=True)
class Span:
    """One column's outputs."""

    outputs: slice
    classes: list[str]  # none for a number


def output_name(column: str, label: str = "") -> str:
    return re.sub(r"[=\\]", r"\\\g<0>", column) + (label and f"={label}")


def column_and_label(output: str) -> tuple[str, str]:
    [(column, label), *_] = _NAME.findall(output)
    return re.sub(r"\\(.)", r"\1", column), label


def spans(outputs: Sequence[str]) -> dict[str, Span]:
    """By column. A column's outputs must be neighbours."""
    found, start = {}, 0
    for column, pairs in groupby(map(column_and_label, outputs), key=lambda pair: pair[0]):
        labels = [label for _, label in pairs]
        found[column] = Span(slice(start, start := start + len(labels)), list(filter(None, labels)))
    return found


def by_column(outputs: Sequence[str]) -> list[str]:
    """The same outputs, with those of one column as neighbours."""
    order = list(dict.fromkeys(column_and_label(output)[0] for output in outputs))
    return sorted(outputs, key=lambda output: order.index(column_and_label(output)[0]))


# What a kind of label answers: how a table gives it, and how it is counted and renamed.


UNLABELLED = -1

Rows = np.ndarray | list[int] | slice

_OBJECT = re.compile(r"""\[?\s*\{\s*["'][^"']*["']\s*:""")


@dataclass(frozen=True)
class Labels(ABC):
    """Each image's targets. A task names the subclass that it learns from as its `label_kind`.

    Unless a subclass says otherwise, they are float32 (images, classes), with NaN where unknown.
    """

    classes: list[str]  # the model's outputs
    targets: np.ndarray

    has_classes: ClassVar[bool] = True
    has_numbers: ClassVar[bool] = False
    fewest_classes: ClassVar[int] = 0  # that the training images must have
    # Whether an image has a list of labels, which may be empty and which each of its rows adds to.
    are_lists: ClassVar[bool] = False
    # Whether data.ignore_labels leaves out whole images, or single labels.
    ignores_images: ClassVar[bool] = False
    no_column: ClassVar[str] = "no column has a usual name for labels: {}. Set data.label_column."

    # Reading

    @classmethod
    def headers(cls, classes: Sequence[str]) -> list[str]:
        """The columns that any file must have these outputs in. None where cells can name them."""
        return []

    @classmethod
    @abstractmethod
    def guess_columns(cls, table: Table) -> list[Column]:
        """Which of these hold the labels, where nothing says so."""

    @classmethod
    def read(cls, table: Table) -> Self:
        """From a table of just the label columns."""
        names = [("" if table.has_header else "column ") + visible(name) for name in table.header]
        # A column of outputs stays the same one under another spelling of its header.
        before = cls.headers(table.known)
        names = [next((before[at] for at in named(before, name)), name) for name in names]
        if len(set(names)) < len(names):
            raise TableError(f"two label columns have one name, among {str(names)[:300]}.")
        for column in () if table.config.plain_labels else table.columns:
            column.refuse(_OBJECT.match, "which is an object. Write only the labels there.")
        return cls._read(table, names)

    @classmethod
    @abstractmethod
    def _read(cls, table: Table, names: list[str]) -> Self: ...

    # Counting

    @classmethod
    def numbers_among(cls, classes: Sequence[str]) -> np.ndarray:
        """Which outputs are measurements."""
        return np.full(len(classes), cls.has_numbers)

    @cached_property
    def numbers(self) -> np.ndarray:
        return self.numbers_among(self.classes)

    @property
    def labelled(self) -> np.ndarray:
        """Whether each image has any target. Having none of several labels is one."""
        return ~np.isnan(self.targets).all(1)

    @property
    def unknown_cells(self) -> int:
        return int(np.isnan(self.targets).sum())

    def _occurring(self, rows: Rows | int) -> np.ndarray:
        """The flags that say yes, and the measurements that are known."""
        targets = self.targets[rows]
        return np.where(self.numbers, ~np.isnan(targets), targets > 0)

    def counts(self, rows: Rows = slice(None)) -> np.ndarray:
        """How many of these images have each class, label or measurement."""
        return np.asarray(self._occurring(rows).sum(0))

    def present(self, rows: Rows = slice(None)) -> dict[str, int]:
        """The counts of the classes that occur."""
        pairs = zip(self.classes, self.counts(rows).tolist(), strict=True)
        return {name: count for name, count in pairs if count}

    @property
    def strata(self) -> np.ndarray:
        """A number from 0 up for each image. A fair split takes a share of each number."""
        if self.numbers.all():  # the fifth of the first column that it lies in, or 5 where unknown
            first = self.targets[:, 0]
            known = first[~np.isnan(first)]
            edges = np.quantile(known, np.arange(1, 5) / 5) if len(known) else []
            return np.where(np.isnan(first), 5, np.searchsorted(edges, first))
        flags = (self.targets > 0) & ~self.numbers
        rarity = flags / flags.sum(0).clip(min=1)
        return np.where(rarity.any(1), rarity.argmax(1), len(self.classes))

    def text(self, row: int) -> str:
        """Runs store it, to notice that an image was relabelled."""
        target = self.targets[row]
        return ", ".join(
            f"{self.classes[at]}={target[at]!s}" if self.numbers[at] else self.classes[at]
            for at in np.flatnonzero(self._occurring(row)).tolist()
        )

    def agree(self, first: int, second: int) -> bool:
        """Whether two rows say the same wherever both say something."""
        return not (np.abs(self.targets[first] - self.targets[second]) > 0).any()

    def doubts(self) -> list[str]:
        """Warnings that these may be labels of another kind."""
        return []

    # Changing

    def take(self, rows: Rows) -> Self:
        return replace(self, targets=self.targets[rows])

    def merge(self, first: int, second: int) -> None:
        """Gives the first row the labels that only the second has."""
        self.targets[first] = np.fmax(self.targets[first], self.targets[second])

    def renamed(self, names: dict[str, str], classes: list[str] | None = None) -> Self:
        """Merges classes that get one name, drops those that get none, adds unknown ones."""
        classes = sorted(set(names.values())) if classes is None else classes
        numbers = {name: number for number, name in enumerate(classes)}
        places = [numbers[names[old]] if old in names else UNLABELLED for old in self.classes]
        return type(self)(classes, self._moved(places, len(classes)))

    def _moved(self, places: list[int], count: int) -> np.ndarray:
        targets = np.full((len(self.targets), count), np.nan, np.float32)
        for old, new in enumerate(places):
            if new != UNLABELLED:
                targets[:, new] = np.fmax(targets[:, new], self.targets[:, old])
        return targets


def stacked(parts: Sequence[Labels]) -> Labels:
    """One below the other, with the classes of all."""
    names = {name: name for part in parts for name in part.classes}
    parts = [part.renamed(names, list(names)) for part in parts]
    return replace(parts[0], targets=np.concatenate([part.targets for part in parts]))
