"""`Labels`: how a kind of label is read from a table, counted and renamed."""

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

UNLABELLED = -1

Rows = np.ndarray | list[int] | slice

_QUANTILE_STRATA = 5  # a split of measurements is stratified by fifths
_JSON_OBJECT = re.compile(r"""\[?\s*\{\s*["'][^"']*["']\s*:""")
_COLUMN_AND_LABEL = re.compile(r"((?:\\.|[^=\\])*)=?(.*)", re.DOTALL)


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
    no_column_message: ClassVar[str] = (
        "no column has a usual name for labels: {}. Set data.label_column."
    )

    # Reading

    @classmethod
    def headers(cls, classes: Sequence[str]) -> list[str]:
        """The columns that any file must have these outputs in. Empty if cells can name them."""
        return []

    @classmethod
    @abstractmethod
    def guess_columns(cls, table: Table) -> list[Column]:
        """Which of its columns hold the labels, where nothing says so."""

    @classmethod
    def read(cls, table: Table) -> Self:
        """From a table of just the label columns."""
        known_headers = cls.headers(table.known)
        names = []
        for header in table.header:
            name = visible(header) if table.has_header else f"column {visible(header)}"
            # A column of outputs stays the same one under another spelling of its header.
            matches = named(known_headers, name)
            names.append(known_headers[matches[0]] if matches else name)
        if len(set(names)) < len(names):
            raise TableError(f"two label columns have one name, among {str(names)[:300]}.")
        if not table.config.plain_labels:
            problem = "which is an object. Write only the labels there."
            for column in table.columns:
                column.refuse(_JSON_OBJECT.match, problem)
        return cls._read(table, names)

    @classmethod
    @abstractmethod
    def _read(cls, table: Table, names: list[str]) -> Self:
        """`names` has the name by which each column's outputs go."""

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

    def counts(self, rows: Rows = slice(None)) -> np.ndarray:
        """How many of these images have each class, label or measurement."""
        return np.asarray(self._occurring(rows).sum(0))

    def present(self, rows: Rows = slice(None)) -> dict[str, int]:
        """The counts of the classes that occur."""
        counts = self.counts(rows).tolist()
        return {name: count for name, count in zip(self.classes, counts, strict=True) if count}

    @property
    def strata(self) -> np.ndarray:
        """A number from 0 up for each image. A stratified split takes a share of each number."""
        if self.numbers.all():
            return _quantile_strata(self.targets[:, 0])
        # An image goes by its rarest label.
        flags = (self.targets > 0) & ~self.numbers
        rarity = flags / flags.sum(0).clip(min=1)
        return np.where(rarity.any(1), rarity.argmax(1), len(self.classes))

    def text(self, row: int) -> str:
        """Runs store it, to notice that an image was relabelled."""
        parts = []
        for output in np.flatnonzero(self._occurring(row)).tolist():
            name = self.classes[output]
            parts.append(f"{name}={self.targets[row, output]!s}" if self.numbers[output] else name)
        return ", ".join(parts)

    def agree(self, first: int, second: int) -> bool:
        """Whether two rows say the same wherever both say something."""
        return not (np.abs(self.targets[first] - self.targets[second]) > 0).any()

    def doubts(self) -> list[str]:
        """Warnings that these may be labels of another kind."""
        return []

    def _occurring(self, rows: Rows | int) -> np.ndarray:
        """The flags that say yes, and the measurements that are known."""
        targets = self.targets[rows]
        return np.where(self.numbers, ~np.isnan(targets), targets > 0)

    # Changing

    def take(self, rows: Rows) -> Self:
        return replace(self, targets=self.targets[rows])

    def merge(self, first: int, second: int) -> None:
        """Gives the first row the labels that only the second has."""
        self.targets[first] = np.fmax(self.targets[first], self.targets[second])

    def renamed(self, names: dict[str, str], classes: list[str] | None = None) -> Self:
        """Merges classes that get one name, and drops those that get none.

        `classes` is the new order, sorted by default. Those that no class becomes are unknown.
        """
        if classes is None:
            classes = sorted(set(names.values()))
        index_of = {name: index for index, name in enumerate(classes)}
        new_indices = [index_of[names[old]] if old in names else UNLABELLED for old in self.classes]
        return type(self)(classes, self._moved_targets(new_indices, len(classes)))

    def _moved_targets(self, new_indices: list[int], class_count: int) -> np.ndarray:
        targets = np.full((len(self.targets), class_count), np.nan, np.float32)
        for old, new in enumerate(new_indices):
            if new != UNLABELLED:
                targets[:, new] = np.fmax(targets[:, new], self.targets[:, old])
        return targets


def stacked(parts: Sequence[Labels]) -> Labels:
    """One below the other, with the classes of all."""
    names = {name: name for part in parts for name in part.classes}
    parts = [part.renamed(names, list(names)) for part in parts]
    return replace(parts[0], targets=np.concatenate([part.targets for part in parts]))


def _quantile_strata(values: np.ndarray) -> np.ndarray:
    """Unknown values are a stratum of their own."""
    is_unknown = np.isnan(values)
    if is_unknown.all():
        return np.full(len(values), _QUANTILE_STRATA)
    edges = np.quantile(values[~is_unknown], np.arange(1, _QUANTILE_STRATA) / _QUANTILE_STRATA)
    return np.where(is_unknown, _QUANTILE_STRATA, np.searchsorted(edges, values))


# The outputs of several label columns. A column of classes has an output for each, named
# `COLUMN=CLASS`, and a column of numbers has one, named `COLUMN`. So the names alone say which
# outputs belong together.


@dataclass(frozen=True)
class Span:
    """One column's outputs."""

    outputs: slice
    classes: list[str]  # empty for a number


def output_name(column: str, label: str = "") -> str:
    escaped = re.sub(r"[=\\]", r"\\\g<0>", column)
    return f"{escaped}={label}" if label else escaped


def column_and_label(output: str) -> tuple[str, str]:
    escaped, label = _COLUMN_AND_LABEL.findall(output)[0]
    return re.sub(r"\\(.)", r"\1", escaped), label


def spans(outputs: Sequence[str]) -> dict[str, Span]:
    """By column. A column's outputs must be neighbours."""
    by_column = {}
    start = 0
    for column, pairs in groupby(map(column_and_label, outputs), key=lambda pair: pair[0]):
        labels = [label for _, label in pairs]
        stop = start + len(labels)
        by_column[column] = Span(slice(start, stop), [label for label in labels if label])
        start = stop
    return by_column
