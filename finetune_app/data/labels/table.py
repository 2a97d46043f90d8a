"""A table of labels as columns of text, with what its headers and its unknown cells mean.

A column holds each distinct cell once, so that millions of rows cost only a few parses.
"""

import re
import shlex
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from finetune_app.core.config import DataConfig
from finetune_app.core.errors import counted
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

if TYPE_CHECKING:
    import pandas as pd

CellTest = Callable[[str], object]

MAX_COLUMNS_NAMED = 12  # in one message
_MAX_CELLS_SAMPLED = 1000  # distinct cells that tell what a column holds

# For each role, tiers of usual headers: a name from an earlier tier wins.
_USUAL_HEADERS = {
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
# Headers of columns that hold no labels: an index that pandas wrote, a key, a fold, a model's
# guess, and Label Studio's metadata.
_BOOKKEEPING = re.compile(
    r"|#|unnamed\W*[\d.]+|level_\d|(.*[ _.-])?(id|idx|index|no|nr|row|k?fold)|.*(?-i:[a-z]I[Dd])"
    r"|index\..+|guess|annotator|created_at|updated_at|lead_time",
    re.I,
)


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
    codes: np.ndarray  # each row's index into `cells`
    lines: Sequence[int]  # each row's line in the file
    is_declared: bool = False  # whether the format itself says that it holds labels

    def map(self, read: Callable[[str], Any] = str, dtype: Any = object) -> np.ndarray:
        """A value for each row. Each distinct cell is read once."""
        return np.array([read(cell) for cell in self.cells], dtype)[self.codes]

    def filled(self) -> np.ndarray:
        """Whether each row's cell holds anything."""
        return self.map(bool, bool)

    def share(self, test: CellTest) -> float:
        """The share of rows whose cell passes, of those whose cell is not unknown."""
        counts = np.bincount(self.codes).tolist()
        total = 0
        passed = 0
        for cell, count in zip(self.cells[:_MAX_CELLS_SAMPLED], counts, strict=False):
            if is_unknown(cell):
                continue
            total += count
            if test(cell):
                passed += count
        return passed / max(1, total)

    @property
    def is_numeric(self) -> bool:
        return self.share(number_and_unit) >= 0.5 or self.is_mostly_numbers

    @property
    def is_mostly_numbers(self) -> bool:
        """A word for a missing number may fill many rows, and is still one distinct cell."""
        cells = [cell for cell in self.cells[:_MAX_CELLS_SAMPLED] if not is_unknown(cell)]
        numbers = [cell for cell in cells if number_and_unit(cell)]
        return len(numbers) > max(2, 0.7 * len(cells)) or self.share(number_and_unit) >= 0.8

    @property
    def may_hold_labels(self) -> bool:
        """Numbers may, and text that repeats. Notes and names do not repeat."""
        distinct = sum(map(bool, self.cells))
        repeats = 2 * distinct <= self.filled().sum()
        return distinct > 1 and (self.is_declared or repeats or self.is_mostly_numbers)

    def where(self, cell: str) -> str:
        """The start of a message about this cell."""
        first_row = int(self.map(cell.__eq__, bool).argmax())
        return f"line {self.lines[first_row]} has '{cell[:200]}' in the column {self.name}"

    def refuse(self, is_wrong: CellTest, problem: str) -> None:
        for cell in self.cells:
            if is_wrong(cell):
                raise TableError(f"{self.where(cell)}, {problem}")

    def refuse_empty(self) -> None:
        self.refuse(lambda cell: not cell, "which cannot be empty. Fill it in, or delete the row.")

    def refuse_open_quote(self) -> None:
        self.refuse(lambda cell: "\n" in cell, "as a quote is left open.")


@dataclass(frozen=True)
class Table:
    """Columns, with the config, conventions and known classes by which they are read.

    Copies made by `replace` share the conventions, the warnings and the notes, and add to them.
    """

    columns: list[Column]
    config: DataConfig
    has_header: bool = True
    delimiter: str = ""
    # The cells that the format stored as floats, to which no decimal mark applies.
    typed_numbers: Collection[str] = ()
    known: Sequence[str] = ()  # a model's classes, or those of the first label file
    is_addition: bool = False  # whether its labels add to those of another file
    may_add_outputs: bool = False  # to the known ones, as in an update
    may_be_unlabelled: np.ndarray | np.bool_ = np.True_  # by row, as in a test split
    has_row_per_label: bool = False  # whether an image has a row for each of its labels
    conventions: Conventions = field(default_factory=Conventions)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, frame: "pd.DataFrame", config: DataConfig) -> "Table":
        """From a DataFrame as `readers.py` describes it."""
        lines = frame.index.tolist()
        declared = frame.attrs.get("declared", ())
        columns = []
        for name, cells in zip(frame.columns, frame.to_numpy().T, strict=True):
            coded = Coded.of(cells)
            columns.append(Column(name, coded.values, coded.codes, lines, name in declared))
        return cls(
            columns,
            config,
            has_header=frame.attrs.get("has_header", True),
            delimiter=frame.attrs.get("delimiter", ""),
            typed_numbers=frame.attrs.get("typed_numbers", ()),
        )

    def with_columns(self, columns: Iterable[Column]) -> "Table":
        return replace(self, columns=list(columns))

    @property
    def header(self) -> list[str]:
        return [column.name for column in self.columns]

    def named(self, name: str) -> list[Column]:
        return [self.columns[index] for index in named(self.header, name)]

    def usual(self, role: str) -> list[Column]:
        return [self.columns[index] for index in usual(self.header, role)]

    def flag_columns(self) -> list[Column]:
        return [column for column in self.columns if column.share(is_flag) >= 0.8]

    def map(self, read: Callable[[str], Any] = str, dtype: Any = object) -> np.ndarray:
        """(rows, columns)."""
        return np.stack([column.map(read, dtype) for column in self.columns], 1)

    def filled(self) -> np.ndarray:
        """(rows, columns): whether each cell holds anything."""
        return self.map(bool, bool)

    def refuse_unlabelled(self, rows: np.ndarray | np.bool_, other_cure: str = "") -> None:
        """Stops at these rows without a label, unless the user said to leave such rows out."""
        if self.config.empty_labels == "unlabelled" or "" in self.config.ignore_labels:
            return
        if rows.any():
            line = self.columns[0].lines[int(rows.argmax())]
            raise TableError(
                f"{counted(rows.sum(), 'row', 'have')} no label, the first on line {line}. "
                f"Set {other_cure}data.empty_labels=unlabelled to leave them out."
            )


# Headers


def plain(header: str) -> str:
    """In lower case and without separators, so that `Image_ID` equals `image id`."""
    return re.sub(r"[\s_.-]", "", visible(header)).lower().removeprefix("#")


def named(header: Sequence[str], name: str) -> list[int]:
    """The columns of this name: spelled just so, or else in any case and with any spacing."""
    exact = [index for index, cell in enumerate(header) if cell == name]
    return exact or [index for index, cell in enumerate(header) if plain(name) in _spellings(cell)]


def usual(header: Sequence[str], role: str) -> list[int]:
    """The columns whose names are the likeliest for the role."""
    spellings = [_spellings(cell) for cell in header]
    if any("x" in names for names in spellings):  # then `y` is a coordinate
        spellings = [names - {"y"} for names in spellings]
    for tier in _USUAL_HEADERS[role]:
        tier_names = set(tier.split())
        matches = [index for index, names in enumerate(spellings) if names & tier_names]
        if matches:
            return matches
    return []


def is_bookkeeping(header: str) -> bool:
    return bool(_BOOKKEEPING.fullmatch(visible(header))) and not usual([header], "label")


def _spellings(header: str) -> set[str]:
    """A field of a WebDataset's JSON is the column `json.label`."""
    return {plain(header), plain(header.rpartition(".")[2])}


def at_most_one(role: str, columns: list[Column]) -> list[Column]:
    """The same columns, or a question if several could have the role."""
    if len(columns) > 1:
        rivals = " and ".join(f"'{column.name}'" for column in columns)
        hint = multi_output_hint(columns) if role == "label" else ""
        raise TableError(f"{rivals} could each be the {role} column. Set data.{role}_column.{hint}")
    return columns


def multi_output_hint(columns: list[Column]) -> str:
    """A sentence to append to a message, if there are several columns."""
    if len(columns) < 2:
        return ""
    command = multi_output_command([column.name for column in columns[:MAX_COLUMNS_NAMED]])
    return f" To learn several columns in one model: {command}"


def multi_output_command(columns: Sequence[str]) -> str:
    """The overrides that learn each of these columns, as a shell and Hydra take them."""
    names = []
    for column in columns:
        escaped = column.replace('"', '\\"').replace("${", "\\${")
        is_word = re.fullmatch(r"[A-Za-z_]\w*", escaped, re.A)
        names.append(escaped if is_word else f'"{escaped}"')
    return "task=multi_output " + shlex.quote(f"data.label_column=[{','.join(names)}]")


# Cells that give no label, under any task


class IgnoredLabels:
    """`data.ignore_labels`. A number goes by its value, as -999 may be saved as -999.00."""

    def __init__(self, labels: Iterable[str]) -> None:
        self._names = {spelling(label) for label in labels}
        values = [_value_of(name) for name in self._names]
        self._values = {_rounded(value) for value in values if value is not None}

    def fits(self, cell: str, value: float | None = None) -> bool:
        """`value` is what the cell comes to as a measurement, with its file's decimal mark."""
        if not self._names:
            return False
        if value is None:
            value = _value_of(cell)
        if value is not None and _rounded(value) in self._values:
            return True
        return spelling(cell) in self._names


def _value_of(name: str) -> float | None:
    """The zeros of 007 are part of a name."""
    is_padded = name.isdecimal() and len(name) > 1 and name.startswith("0")
    return None if is_padded else bare_number(name)


def _rounded(value: float) -> float:
    """A data set may hold -999.9 in 32 bits. Whole numbers may be long ids, and stay exact."""
    return value if value.is_integer() else float(np.float32(value))


def without_unknown(column: Column, table: Table, classes: Collection[str]) -> Column:
    """With an empty cell for each that is unknown or ignored. `classes` are surely names."""
    ignored = IgnoredLabels(table.config.ignore_labels)
    cells = ["" if ignored.fits(cell) else cell for cell in column.cells]
    marks = unknown_marks(cells, table, classes)
    return replace(column, cells=["" if cell in marks else cell for cell in cells])


def unknown_marks(cells: Collection[str], table: Table, classes: Collection[str]) -> set[str]:
    """The cells that mean unknown. Among names, `None` and `-` are names too."""
    if table.config.plain_labels:
        return set()
    are_names = not _are_values([*cells, *classes])
    means_unknown = is_unknown_name if are_names else is_unknown
    marks = {cell for cell in cells if cell and means_unknown(cell) and cell not in classes}

    is_settled = classes or IgnoredLabels(table.config.ignore_labels).fits("NA")
    if "NA" in marks and are_names and not is_settled:
        # Beside EU or APAC, it is North America as often as R's mark.
        for cell in cells:
            if cell.isupper() and len(cell) > 1 and cell not in marks:
                raise TableError(
                    f"NA beside {cell} could be a label, or mean unknown. Set "
                    "data.plain_labels=true if it is a label, or else 'data.ignore_labels=[NA]'."
                )
    return marks


def _are_values(cells: Collection[str]) -> bool:
    """Whether the known cells are all numbers or all flags, and so no names."""
    values = [cell for cell in cells if not is_unknown(cell)]
    if not values:
        return False
    are_flags = len(values) > 1 and all(map(is_flag, values))  # `x` and `-` are two classes
    return are_flags or all(map(number_and_unit, values))
