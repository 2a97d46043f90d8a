"""Labels as columns of text, whichever file or library they came from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from finetune_app.data.samples import Coded

Line = tuple[int, list[str]]  # its number in the file, and its cells
Test = Callable[[str], object]

# How R, pandas, spreadsheets and people write that nobody knows a flag or a number.
_UNKNOWN = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "?"}


class TableError(Exception):
    """The message is the problem, without the file's name."""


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

    def place(self, cell: str) -> str:
        line = self.lines[int(self.map(cell.__eq__, bool).argmax())]
        return f"line {line} has '{cell[:200]}' in the column {self.name}"

    def refuse(self, is_wrong: Test, problem: str) -> None:
        for cell in filter(is_wrong, self.cells):
            raise TableError(f"{self.place(cell)}, {problem}")


@dataclass(frozen=True)
class Table:
    columns: list[Column]
    has_header: bool = True
    delimiter: str = ""


def columns_of(header: list[str], rows: Sequence[Line]) -> list[Column]:
    if not rows:
        raise TableError("it has no rows with labels.")
    lines = [line for line, _ in rows]
    coded = (Coded.of("".join(row[at : at + 1]) for _, row in rows) for at in range(len(header)))
    return [Column(n, c.values, c.codes, lines) for n, c in zip(header, coded, strict=True)]


def is_unknown(cell: str) -> bool:
    return cell.lower() in _UNKNOWN
