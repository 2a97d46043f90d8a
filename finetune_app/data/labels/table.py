"""Which cells of a column of labels say nothing, under any task."""

import re
import shlex
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from finetune_app.core.config import DataConfig
from finetune_app.data.labels.spec import Conventions
from finetune_app.data.samples import Coded
from finetune_app.data.text import (
    bare_number,
    is_flag,
    is_unknown,
    is_unknown_name,
    number_and_unit,
    spelling,
    visible,
)

# The names that people give to the columns of a table of labels.


# For each role, tiers of usual headers: a name from an earlier tier wins.
_USUAL = {
    "file": (
        "file filename filepath fname path relpath image imagename imagefile imagefilename "
        "imagepath img imgname imgfile imgpath photo picture",
        "imageid imgid fileid photoid",
        "id name",
    ),
    "label": (
        "label labelname class classname classlabel category categoryname target choice",
        "species breed tag classid labelid categoryid y",
        "labels classes categories tags targets genre genres findinglabels attributes cls",
    ),
    "measurement": ("label target value score",),
    "split": ("split set subset partition dataset", "isvalid"),
}
# No labels: an index that pandas wrote, a key, a fold, a model's guess, and what Label
# Studio notes of its own.
_BOOKKEEPING = re.compile(
    r"|#|unnamed\W*[\d.]+|level_\d|(.*[ _.-])?(id|idx|index|no|nr|row|k?fold)|.*(?-i:[a-z]I[Dd])"
    r"|index\..+|guess|annotator|created_at|updated_at|lead_time",
    re.I,
)


def plain(header: str) -> str:
    return re.sub(r"[\s_.-]", "", visible(header)).lower().removeprefix("#")


def _spellings(header: str) -> set[str]:
    """A field of a WebDataset's JSON is the column `json.label`."""
    return {plain(header), plain(header.rpartition(".")[2])}


def named(header: Sequence[str], name: str) -> list[int]:
    """The columns of this name: spelled just so, or else in any case and with any spacing."""
    exact = [at for at, cell in enumerate(header) if cell == name]
    return exact or [at for at, cell in enumerate(header) if plain(name) in _spellings(cell)]


def usual(header: Sequence[str], role: str) -> list[int]:
    """The columns whose names are the likeliest for the role."""
    names = list(enumerate(map(_spellings, header)))
    if any("x" in spellings for _, spellings in names):  # then `y` is a coordinate
        names = [(at, spellings - {"y"}) for at, spellings in names]
    tiers = ([at for at, own in names if own & set(tier.split())] for tier in _USUAL[role])
    return next(filter(None, tiers), [])


def multi_output_command(columns: Sequence[str]) -> str:
    """The overrides that learn each of these columns, as a shell and Hydra take them."""
    escaped = (name.replace('"', '\\"').replace("${", "\\${") for name in columns)
    names = (name if re.fullmatch(r"[A-Za-z_]\w*", name, re.A) else f'"{name}"' for name in escaped)
    return "task=multi_output " + shlex.quote(f"data.label_column=[{','.join(names)}]")


def is_bookkeeping(header: str) -> bool:
    return bool(_BOOKKEEPING.fullmatch(visible(header))) and not usual([header], "label")


# Labels as columns of text, whichever file or library they came from.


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
        return [self.columns[at] for at in named(self.header, name)]

    def usual(self, role: str) -> list[Column]:
        return [self.columns[at] for at in usual(self.header, role)]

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
    command = multi_output_command([column.name for column in columns[:MOST_NAMED]])
    return f" To learn several columns in one model: {command}" if len(columns) > 1 else ""


# Which cells of a column of labels say nothing, under any task.


class Ignored:
    """`data.ignore_labels`. A number goes by its value, as -999 may be saved as -999.00."""

    def __init__(self, labels: Iterable[str]) -> None:
        self._names = set(map(spelling, labels))
        values = (_value_of(name) for name in self._names)
        self._values = {_rounded(value) for value in values if value is not None}

    def fits(self, cell: str, value: float | None = None) -> bool:
        """`value` is what the cell comes to as a measurement, with its file's decimal mark."""
        if not self._names:
            return False
        value = _value_of(cell) if value is None else value
        is_value = value is not None and _rounded(value) in self._values
        return is_value or spelling(cell) in self._names


def _value_of(name: str) -> float | None:
    """The zeros of 007 are part of a name."""
    is_padded = name.isdecimal() and len(name) > 1 and name.startswith("0")
    return None if is_padded else bare_number(name)


def _rounded(value: float) -> float:
    """A data set may hold -999.9 in 32 bits. Whole numbers may be long ids, and stay exact."""
    return value if value.is_integer() else float(np.float32(value))


def without_unknown(column: Column, table: Table, classes: Collection[str]) -> Column:
    """With an empty cell for each that is unknown or ignored. `classes` are surely names."""
    ignored = Ignored(table.config.ignore_labels)
    cells = ["" if ignored.fits(cell) else cell for cell in column.cells]
    marks = unknown_marks(cells, table, classes)
    return replace(column, cells=["" if cell in marks else cell for cell in cells])


def unknown_marks(cells: Collection[str], table: Table, classes: Collection[str]) -> set[str]:
    """The cells that say that nobody knows. Among names, `None` and `-` are names too."""
    if table.config.plain_labels:
        return set()
    are_names = not _are_values([*cells, *classes])
    test = is_unknown_name if are_names else is_unknown
    marks = {cell for cell in cells if cell and test(cell) and cell not in classes}
    may_be_name = are_names and not classes and not Ignored(table.config.ignore_labels).fits("NA")
    # Beside EU or APAC, it is North America as often as R's mark.
    codes = (cell for cell in cells if cell.isupper() and len(cell) > 1 and cell not in marks)
    if may_be_name and "NA" in marks and (code := next(codes, None)):
        raise TableError(
            f"NA beside {code} could be a label, or mean unknown. Set data.plain_labels=true if "
            "it is a label, or else 'data.ignore_labels=[NA]'."
        )
    return marks


def _are_values(cells: Collection[str]) -> bool:
    """Whether all that say something are numbers or flags, and no names."""
    known = [cell for cell in cells if not is_unknown(cell)]
    are_numbers = all(map(number_and_unit, known))
    are_flags = len(known) > 1 and all(map(is_flag, known))  # `x` and `-` are two classes
    return bool(known) and (are_numbers or are_flags)
