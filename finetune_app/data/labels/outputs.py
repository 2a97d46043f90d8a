"""Labels with an output for each column: measurements, or a mix of classes, grades and numbers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from finetune_app.core.config import DataConfig
from finetune_app.data.labels.flags import example_of_a_list, flag_values
from finetune_app.data.labels.kind import (
    UNLABELLED,
    Labels,
    Span,
    column_and_label,
    output_name,
    spans,
)
from finetune_app.data.labels.table import (
    Column,
    IgnoredLabels,
    Table,
    TableError,
    is_bookkeeping,
    named,
    plain,
    usual,
    without_unknown,
)
from finetune_app.data.samples import MAX_CLASSES, MAX_LABEL_CELLS, Coded, check_limit
from finetune_app.data.text import (
    DECIMAL_MARKS,
    bare_number,
    flag,
    is_unknown,
    number,
    number_and_unit,
    spelling,
)

_MAX_FLOAT32 = float(np.finfo(np.float32).max)
_MAX_GRADES = 11  # as from 0 to 10

ColumnKind = str | list[str]  # as in data.column_kinds: class, number, or the grades in order


class Numbers(Labels):
    """A measurement for each column."""

    has_classes = False
    has_numbers = True
    ignores_images = True
    no_column_message = "no column holds numbers: {}. Set data.label_column."

    @classmethod
    def headers(cls, classes: Sequence[str]) -> list[str]:
        return list(classes)

    @classmethod
    def guess_columns(cls, table: Table) -> list[Column]:
        numeric = [column for column in table.columns if column.is_numeric]
        by_name = table.with_columns(numeric).usual("measurement")
        return by_name if len(by_name) == 1 else numeric

    @classmethod
    def _read(cls, table: Table, names: list[str]) -> Self:
        return cls(names, read_numbers(table, ignores_rows=True))

    def text(self, row: int) -> str:
        values = self.targets[row]
        return ", ".join("unknown" if np.isnan(value) else str(value) for value in values)


def read_numbers(table: Table, ignores_rows: bool = False) -> np.ndarray:
    """(rows, columns). NaN stands for a cell that is unknown or ignored, or for its whole row."""
    ignored = IgnoredLabels(table.config.ignore_labels)
    column_of: dict[str, Column] = {}  # for each distinct cell, one column that holds it
    for column in table.columns:
        cells = [cell for cell in column.cells if not (is_unknown(cell) or ignored.fits(cell))]
        _check_unit(column, cells, table)
        column_of |= dict.fromkeys(cells, column)

    values = {cell: float(cell) for cell in column_of if cell in table.typed_numbers}
    written = {cell: column for cell, column in column_of.items() if cell not in values}
    values = _parse_numbers(written, table) | values
    for cell, value in values.items():
        if abs(value) > _MAX_FLOAT32:
            raise TableError(f"{column_of[cell].where(cell)}, which is too large a number.")

    numbers = table.map(values.get, np.float32)
    is_ignored = table.map(lambda cell: ignored.fits(cell, values.get(cell)), bool)
    numbers[is_ignored] = np.nan
    if ignores_rows:
        numbers[is_ignored.any(1)] = np.nan
    return numbers


def _check_unit(column: Column, cells: list[str], table: Table) -> None:
    """A column has one unit, which is that of the first label file."""
    example_by_unit = {}
    for cell in cells:
        if parts := number_and_unit(cell):
            _, unit = parts
            example_by_unit[unit] = cell
    if len(example_by_unit) > 1:
        first, second, *_ = example_by_unit.values()
        raise TableError(f"{column.where(second)}. That and '{first}' have different units.")
    for unit, cell in example_by_unit.items():
        if not unit:
            continue
        first_unit = table.conventions.units.setdefault(plain(column.name), unit)
        if unit != first_unit:
            raise TableError(f"{column.where(cell)}, and the training labels are in {first_unit}.")


def _parse_numbers(column_of: dict[str, Column], table: Table) -> dict[str, float]:
    """Each cell's value. One decimal mark holds for a whole file."""
    readings = _readings_by_decimal_mark(column_of, table.config.decimal)
    conventions = table.conventions
    if conventions.decimal in readings:
        return readings[conventions.decimal]
    if len(readings) == 1:
        [(mark, values)] = readings.items()
        if mark == "comma" or any("," in cell for cell in values):
            conventions.decimal = conventions.decimal or mark
        return values

    for cell, column in column_of.items():
        with_point = readings["point"][cell]
        with_comma = readings["comma"][cell]
        # Where semicolons set the cells apart, a point is as likely to group thousands.
        is_ambiguous = "," in cell or table.delimiter == ";"
        if is_ambiguous and with_point != with_comma:
            raise TableError(
                f"{column.where(cell)}, which could be {with_point:g} or {with_comma:g}. Set "
                "data.decimal=point or data.decimal=comma."
            )
    return readings["point"]


def _readings_by_decimal_mark(
    column_of: dict[str, Column], decimal: str
) -> dict[str, dict[str, float]]:
    """The cells' values under each allowed mark that makes numbers of them all."""
    marks = list(DECIMAL_MARKS) if decimal == "auto" else [decimal]
    readings = {}
    misfits = []
    for mark in marks:
        values = {}
        for cell in column_of:
            value = number(cell, mark)
            if value is None:
                misfits.append(cell)
                break
            values[cell] = value
        else:
            readings[mark] = values
    if not readings:
        problems = ", and ".join(column_of[cell].where(cell) for cell in dict.fromkeys(misfits))
        raise TableError(
            f"{problems}. Write all as numbers with one decimal mark, list what is "
            "none in data.ignore_labels, or name the measurements with data.label_column."
        )
    return readings


# Label columns that each hold a class, a grade or a number


class Columns(Labels):
    """The outputs are as `output_name` names them. A class is one-hot, or all NaN if unknown."""

    has_numbers = True

    @classmethod
    def headers(cls, classes: Sequence[str]) -> list[str]:
        return list(spans(classes))

    @classmethod
    def guess_columns(cls, table: Table) -> list[Column]:
        return [column for column in table.columns if column.may_hold_labels]

    @classmethod
    def _read(cls, table: Table, names: list[str]) -> Self:
        known_spans = spans(table.known)
        stated_kinds = _stated_kinds(table, names)
        columns = dict(zip(names, table.columns, strict=True))
        unstated = {name: column for name, column in columns.items() if name not in stated_kinds}
        columns |= _settled_flag_columns(unstated, table, known_spans)

        class_columns: dict[str, Coded] = {}
        number_columns: dict[str, Column] = {}
        for name, column in columns.items():
            classes = _read_classes(column, name, table, stated_kinds.get(name), known_spans)
            if classes is None:
                number_columns[name] = column
            else:
                class_columns[name] = classes
        measurements = _read_measurements(number_columns, table)

        outputs = []
        for name in names:
            if name in class_columns:
                outputs += [output_name(name, label) for label in class_columns[name].values]
            else:
                outputs.append(output_name(name))
        row_count = len(table.columns[0].codes)
        check_limit(len(outputs), MAX_CLASSES, "classes", "Is data.label_column right?")
        check_limit(row_count * len(outputs), MAX_LABEL_CELLS, "pairs of an image and a class")

        blocks = {name: values[:, None] for name, values in measurements.items()}
        blocks |= {name: _one_hot(classes) for name, classes in class_columns.items()}
        return cls(outputs, np.concatenate([blocks[name] for name in names], 1, dtype=np.float32))

    @classmethod
    def numbers_among(cls, classes: Sequence[str]) -> np.ndarray:
        return np.array([not label for _, label in map(column_and_label, classes)], bool)

    @property
    def unknown_cells(self) -> int:
        first_outputs = [span.outputs.start for span in spans(self.classes).values()]
        return int(np.isnan(self.targets[:, first_outputs]).sum())

    def renamed(self, names: dict[str, str], classes: list[str] | None = None) -> Self:
        """The order stays that of the columns, and of their grades."""
        if classes is None:
            classes = list(dict.fromkeys(names[old] for old in self.classes if old in names))
        labels = super().renamed(names, _grouped_by_column(classes))
        for span in spans(labels.classes).values():
            if span.classes:  # a cell is one of the column's classes, or else unknown
                block = labels.targets[:, span.outputs]
                block[:] = np.where((block > 0).any(1, keepdims=True), block > 0, np.nan)
        return labels


def is_ordered(column: str, classes: Sequence[str], reading: Mapping[str, Any]) -> bool:
    """Whether these classes are grades. `reading` has the keys of `data` that were set."""
    for key, kind in reading.get("column_kinds", {}).items():
        if named([column], str(key)):
            return isinstance(kind, list)
    are_numbers = all(bare_number(name) is not None for name in classes)
    return len(classes) > 2 and are_numbers and not _is_named_for_ids(column)


def _is_named_for_ids(column: str) -> bool:
    return bool(usual([column], "label")) or is_bookkeeping(column)


def _grouped_by_column(outputs: Sequence[str]) -> list[str]:
    """The same outputs, with those of one column as neighbours."""
    by_column: dict[str, list[str]] = {}
    for output in outputs:
        column, _ = column_and_label(output)
        by_column.setdefault(column, []).append(output)
    return [output for group in by_column.values() for output in group]


def _stated_kinds(table: Table, names: list[str]) -> dict[str, ColumnKind]:
    """`data.column_kinds`, by these names. Only a later file may lack one of its columns."""
    kinds = {}
    for key, kind in table.config.column_kinds.items():
        matches = named(names, key)
        if not (matches or table.known):
            raise TableError(f"data.column_kinds names {key}, which is none of {', '.join(names)}.")
        for index in matches:
            kinds[names[index]] = kind
    return kinds


def _settled_flag_columns(
    columns: dict[str, Column], table: Table, known_spans: dict[str, Span]
) -> dict[str, Column]:
    """The columns of yes and no, in which -1 and an empty cell are read as under multi_label."""
    words_by_column: dict[str, dict[float | None, str]] = {}  # how each writes 1, 0 and -1
    for name, column in columns.items():
        classes = known_spans[name].classes if name in known_spans else []
        if name in known_spans and set(map(flag, classes)) != {0, 1}:
            continue
        cells = [*classes, *without_unknown(column, table, classes).cells]
        # Where its only no can be -1, a column holds two classes, whatever the others write.
        values = {flag(cell) for cell in cells if not is_unknown(cell)}
        has_two_classes = values == {1, -1} and "" not in column.cells
        if _is_yes_and_no(cells) and not (has_two_classes or table.config.plain_labels):
            words_by_column[name] = {flag(cell): cell for cell in reversed(cells)}
    if not words_by_column:
        return {}

    flag_table = table.with_columns(columns[name] for name in words_by_column)
    gaps = ~flag_table.filled() & table.filled().any(1, keepdims=True)
    flags = flag_values(flag_table, table.config.empty_labels, gaps)
    settled = {}
    for (name, words), row_flags in zip(words_by_column.items(), flags.T.tolist(), strict=True):
        word_for_no = words.get(0)
        if table.conventions.minus_one_is_no:
            word_for_no = word_for_no or words.get(-1)
        elif -1 in words:
            table.notes.append(
                f"-1 in the column {name} is unknown. If it is a class, set "
                f"+data.column_kinds.{name}=class."
            )
        class_of = {0: word_for_no or "0", 1: words[1]}
        coded = Coded.of(class_of.get(value, "") for value in row_flags)
        settled[name] = replace(columns[name], cells=coded.values, codes=coded.codes)
    return settled


def _is_yes_and_no(cells: Sequence[str]) -> bool:
    """Whether these are flags with one word for yes. `x` beside `y` makes two classes."""
    yes_words = {cell.casefold() if cell.isalpha() else "1" for cell in cells if flag(cell) == 1}
    return len(yes_words) == 1 and all(flag(cell) in (0, 1, -1) for cell in cells if cell)


def _read_classes(
    column: Column, name: str, table: Table, kind: ColumnKind | None, known_spans: dict[str, Span]
) -> Coded | None:
    """The column's classes, or None if it holds a measurement. A known column keeps its kind."""
    known_classes = known_spans[name].classes if name in known_spans else []
    column = without_unknown(column, table, kind if isinstance(kind, list) else known_classes)
    if not (known_spans or any(column.cells)):
        raise TableError(f"the column {name} is empty. Leave it out of data.label_column.")
    if not kind and name in known_spans:
        kind = "class" if known_classes else "number"
        if is_ordered(name, known_classes, {}):  # a word, as a new class, would end their order
            problem = "which is no grade. Correct it, or list it in data.ignore_labels."
            column.refuse(lambda cell: cell and bare_number(cell) is None, problem)
    kind = kind or _guess_kind(column, name, table.config)
    return None if kind == "number" else _coded_classes(column, kind)


def _guess_kind(column: Column, name: str, config: DataConfig) -> str:
    cells = [cell for cell in column.cells if cell]
    if not column.is_mostly_numbers:
        example = None if config.plain_labels else example_of_a_list(cells)
        if example:
            raise TableError(
                f"{column.where(example)}, which holds several labels. Give each a column of 0 and "
                "1, or set data.plain_labels=true if these are the names of classes."
            )
        return "class"
    values = {bare_number(cell) for cell in cells}
    if any(value is None or value % 1 for value in values):
        return "number"
    if len(values) <= _MAX_GRADES:
        return "class"
    if _is_named_for_ids(name):
        raise TableError(
            f"the {len(values)} whole numbers in the column {name} could be classes or a "
            f"measurement. Set +data.column_kinds.{name}=class, or =number."
        )
    return "number"


def _coded_classes(column: Column, kind: ColumnKind) -> Coded:
    """The classes in order, and each row's index into them, or UNLABELLED."""
    column.refuse_open_quote()
    values = {cell: bare_number(cell) for cell in column.cells if cell}
    if isinstance(kind, list):
        grades = {grade.casefold(): grade for grade in map(spelling, kind)}
        class_of = {cell: grades.get(spelling(cell).casefold(), "") for cell in values}
        problem = f"which is none of its grades in data.column_kinds: {', '.join(kind)}."
        column.refuse(lambda cell: cell and not class_of[cell], problem)
        classes = list(grades.values())
    elif None in values.values():
        class_of = {cell: spelling(cell) for cell in values}
        classes = sorted(set(class_of.values()))
    else:
        # A spreadsheet may save the grade 2 as 2,00. The zeros of 007 are part of a name.
        class_of = {}
        for cell in sorted(values, key=lambda cell: (values[cell], cell)):
            class_of[cell] = cell if cell.isascii() and cell.isdecimal() else f"{values[cell]:.15g}"
        classes = list(dict.fromkeys(class_of.values()))
    index_of = {name: index for index, name in enumerate(classes)}
    codes = column.map(lambda cell: index_of[class_of[cell]] if cell else UNLABELLED, np.int64)
    return Coded(classes, codes)


def _read_measurements(columns: dict[str, Column], table: Table) -> dict[str, np.ndarray]:
    """All at once, as one decimal mark holds for a whole file."""
    if not columns:
        return {}
    try:
        numbers = read_numbers(table.with_columns(columns.values()))
    except TableError as error:
        raise TableError(f"{error} If it holds classes, say so in data.column_kinds.") from None
    return dict(zip(columns, numbers.T, strict=True))


def _one_hot(classes: Coded) -> np.ndarray:
    flags = (classes.codes[:, None] == np.arange(len(classes.values))).astype(np.float32)
    flags[classes.codes == UNLABELLED] = np.nan
    return flags
