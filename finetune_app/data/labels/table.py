"""Labels as columns of text, whichever file or library they came from."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from finetune_app.config import DataConfig
from finetune_app.data.conventions import Conventions
from finetune_app.data.labels import headers
from finetune_app.data.labels.cells import is_flag, is_unknown, number_and_unit
from finetune_app.data.samples import Coded

Line = tuple[int, list[str]]  # its number in the file, and its cells
Test = Callable[[str], object]

MOST_NAMED = 12


class TableError(Exception):
    """The message is the problem, without the file's name."""


class NoSuchColumn(TableError):
    """The table lacks the column that this key of `data` names."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(problem)
        self.key = key


@dataclass(eq=False)
class Column:
    name: str  # without a header row, its number from 1
    cells: list[str]  # the distinct ones
    codes: np.ndarray  # each row's place in those
    lines: Sequence[int]
    is_declared: bool = False  # whether the format itself says that it holds labels

    def map(self, read: Callable[[str], Any] = str, dtype: Any = object) -> np.ndarray:
        """A value for each row. Each distinct cell is read once."""
        return np.array(list(map(read, self.cells)), dtype)[self.codes]

    def share(self, test: Test) -> float:
        """Of the cells that say something. A stray one must not hide what its column is."""
        counts = zip(self.cells[:1000], np.bincount(self.codes).tolist(), strict=False)
        known = [(cell, count) for cell, count in counts if not is_unknown(cell)]
        return sum(n for cell, n in known if test(cell)) / max(1, sum(n for _, n in known))

    @property
    def is_numeric(self) -> bool:
        return self.share(number_and_unit) >= 0.5 or self.is_mostly_numbers

    @property
    def is_mostly_numbers(self) -> bool:
        """A word for a missing number may fill many rows, and is still one distinct cell."""
        cells = [cell for cell in self.cells[:1000] if not is_unknown(cell)]
        numbers = sum(bool(number_and_unit(cell)) for cell in cells)
        return numbers > max(2, 0.7 * len(cells)) or self.share(number_and_unit) >= 0.8

    @property
    def is_likely(self) -> bool:
        """To hold labels, as numbers do and text that repeats. Notes and names do not."""
        distinct = sum(map(bool, self.cells))
        repeats = 2 * distinct <= self.map(bool, bool).sum()
        return distinct > 1 and (self.is_declared or repeats or self.is_mostly_numbers)

    def place(self, cell: str) -> str:
        line = self.lines[int(self.map(cell.__eq__, bool).argmax())]
        return f"line {line} has '{cell[:200]}' in the column {self.name}"

    def refuse(self, is_wrong: Test, problem: str) -> None:
        for cell in filter(is_wrong, self.cells):
            raise TableError(f"{self.place(cell)}, {problem}")

    def refuse_open_quote(self) -> None:
        self.refuse(lambda cell: "\n" in cell, "as a quote is left open.")


@dataclass(frozen=True)
class Table:
    """Columns, with all that bears on how they are read."""

    columns: list[Column]
    config: DataConfig
    has_header: bool = True
    delimiter: str = ""
    known: Sequence[str] = ()  # a model's classes, or those of the first label file
    is_addition: bool = False  # whether its labels add to those of another file
    may_await: np.ndarray | np.bool_ = np.True_  # the rows whose labels may be still to come
    has_row_for_each: bool = False  # whether an image has a row for each of its labels
    # The cells that the format stored as floats, to which no decimal mark applies.
    typed_numbers: Collection[str] = ()
    conventions: Conventions = field(default_factory=Conventions)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def header(self) -> list[str]:
        return [column.name for column in self.columns]

    def named(self, name: str) -> list[Column]:
        return [self.columns[at] for at in headers.named(self.header, name)]

    def usual(self, role: str) -> list[Column]:
        return [self.columns[at] for at in headers.usual(self.header, role)]

    @property
    def flags(self) -> list[Column]:
        return [column for column in self.columns if column.share(is_flag) >= 0.8]

    def map(self, read: Callable[[str], Any] = str, dtype: Any = object) -> np.ndarray:
        """(rows, columns)."""
        return np.stack([column.map(read, dtype) for column in self.columns], 1)

    def refuse_unlabelled(self, rows: np.ndarray | np.bool_, advice: str = "") -> None:
        config = self.config
        if rows.any() and config.empty_labels != "unlabelled" and "" not in config.ignore_labels:
            line = self.columns[0].lines[int(rows.argmax())]
            raise TableError(
                f"{rows.sum()} row(s) have no label, the first on line {line}. "
                f"Set {advice}data.empty_labels=unlabelled to leave them out."
            )


def columns_of(header: list[str], rows: Sequence[Line]) -> list[Column]:
    if not rows:
        raise TableError("it has no rows with labels.")
    lines = [line for line, _ in rows]
    coded = (Coded.of("".join(row[at : at + 1]) for _, row in rows) for at in range(len(header)))
    return [Column(n, c.values, c.codes, lines) for n, c in zip(header, coded, strict=True)]


def only(role: str, found: list[Column]) -> list[Column]:
    """At most one column has a role."""
    if len(found) > 1:
        rivals = " and ".join(f"'{column.name}'" for column in found)
        both = for_each(found) if role == "label" else ""
        raise TableError(f"{rivals} could each be the {role} column. Set data.{role}_column.{both}")
    return found


def for_each(columns: list[Column]) -> str:
    command = headers.multi_output_command([column.name for column in columns[:MOST_NAMED]])
    return f" To learn several columns in one model: {command}" if len(columns) > 1 else ""
