"""Label columns that each hold a class, a grade or a number."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from finetune_app.core.config import DataConfig
from finetune_app.data.labels.flags import example_of_a_list, flag_values
from finetune_app.data.labels.kind import Labels, by_column, column_and_label, output_name, spans
from finetune_app.data.labels.numbers import read_numbers
from finetune_app.data.labels.table import (
    Column,
    Table,
    TableError,
    is_bookkeeping,
    named,
    usual,
    without_unknown,
)
from finetune_app.data.samples import MAX_CLASSES, MAX_LABEL_CELLS, Coded, refuse_past
from finetune_app.data.text import bare_number, flag, is_unknown, spelling

_MOST_GRADES = 11  # as from 0 to 10

Kind = str | list[str]  # a value of data.column_kinds


class Columns(Labels):
    """The outputs are as `outputs.py` names them. A class is one-hot, or all NaN if unknown."""

    has_numbers = True

    @classmethod
    def headers(cls, classes: Sequence[str]) -> list[str]:
        return list(spans(classes))

    @classmethod
    def guess_columns(cls, table: Table) -> list[Column]:
        return [column for column in table.columns if column.is_likely]

    @classmethod
    def _read(cls, table: Table, names: list[str]) -> Self:
        """Known columns keep their kind."""
        config, before, stated = table.config, spans(table.known), table.config.column_kinds
        given = {names[at]: kind for key, kind in stated.items() for at in named(names, key)}
        if not before and (lost := [key for key in stated if not named(names, key)]):
            raise TableError(
                f"data.column_kinds names {lost[0]}, which is none of {', '.join(names)}."
            )

        classes: dict[str, tuple[list[str], np.ndarray]] = {}
        numbers: dict[str, Column] = {}
        columns = dict(zip(names, table.columns, strict=True))
        open_columns = {name: column for name, column in columns.items() if name not in given}
        columns |= _settled_flags(open_columns, table)
        for name, written in columns.items():
            kind, kept = given.get(name), before[name].classes if name in before else []
            column = without_unknown(written, table, kind if isinstance(kind, list) else kept)
            if not (before or any(column.cells)):
                raise TableError(f"the column {name} is empty. Leave it out of data.label_column.")
            if not kind and is_ordered(name, kept, {}):  # as a new class, it would end their order
                problem = "which is no grade. Correct it, or list it in data.ignore_labels."
                column.refuse(lambda cell: cell and bare_number(cell) is None, problem)
            if not kind and name in before:
                kind = "class" if kept else "number"
            if (kind := kind or _kind(column, name, config)) == "number":
                numbers[name] = written
            else:
                classes[name] = _classes(column, kind)
        try:  # together, as one decimal mark holds for a whole file
            numeric = replace(table, columns=list(numbers.values()))
            values = dict(zip(numbers, read_numbers(numeric).T, strict=True)) if numbers else {}
        except TableError as error:
            raise TableError(f"{error} If it holds classes, say so in data.column_kinds.") from None

        outputs = [
            output_name(n, c) for n in names for c in (classes[n][0] if n in classes else [""])
        ]
        refuse_past(len(outputs), MAX_CLASSES, "classes", "Is data.label_column right?")
        rows = len(table.columns[0].codes)
        refuse_past(rows * len(outputs), MAX_LABEL_CELLS, "pairs of an image and a class")
        parts = [_one_hot(*classes[n]) if n in classes else values[n][:, None] for n in names]
        return cls(outputs, np.concatenate(parts, 1, dtype=np.float32))

    @classmethod
    def numbers_among(cls, classes: Sequence[str]) -> np.ndarray:
        return np.array([not column_and_label(name)[1] for name in classes], bool)

    @property
    def unknown_cells(self) -> int:
        firsts = [span.outputs.start for span in spans(self.classes).values()]
        return int(np.isnan(self.targets[:, firsts]).sum())

    def renamed(self, names: dict[str, str], classes: list[str] | None = None) -> Self:
        """The order stays that of the columns, and of their grades."""
        kept = dict.fromkeys(names[old] for old in self.classes if old in names)
        labels = super().renamed(names, by_column(list(kept) if classes is None else classes))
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
    return len(classes) > 2 and None not in map(bare_number, classes) and not _holds_ids(column)


def _holds_ids(column: str) -> bool:
    return bool(usual([column], "label")) or is_bookkeeping(column)


def _settled_flags(columns: dict[str, Column], table: Table) -> dict[str, Column]:
    """The columns of yes and no, in which -1 and an empty cell are read as under multi_label."""
    before = spans(table.known)
    answers: dict[str, dict[float | None, str]] = {}  # how each column writes its flags
    for name, column in columns.items():
        classes = before[name].classes if name in before else []
        if name in before and set(map(flag, classes)) != {0, 1}:
            continue
        cells = [*classes, *without_unknown(column, table, classes).cells]
        # Where its only no can be -1, a column holds two classes, whatever the others write.
        values = {flag(cell) for cell in cells if not is_unknown(cell)}
        has_two_classes = values == {1, -1} and "" not in column.cells
        if _is_yes_and_no(cells) and not (has_two_classes or table.config.plain_labels):
            answers[name] = {flag(cell): cell for cell in reversed(cells)}
    if not answers:
        return {}

    flag_table = replace(table, columns=[columns[name] for name in answers])
    gaps = ~flag_table.map(bool, bool) & table.map(bool, bool).any(1, keepdims=True)
    flags = flag_values(flag_table, table.config.empty_labels, gaps)
    settled = {}
    for (name, words), values in zip(answers.items(), flags.T.tolist(), strict=True):
        if -1 in words and not table.conventions.minus_one_is_no:
            table.notes.append(
                f"-1 in the column {name} is unknown. If it is a class, set "
                f"+data.column_kinds.{name}=class."
            )
        minus_one = words.get(-1) if table.conventions.minus_one_is_no else None
        written = {0: words.get(0) or minus_one or "0", 1: words[1]}
        coded = Coded.of(written.get(value, "") for value in values)
        settled[name] = replace(columns[name], cells=coded.values, codes=coded.codes)
    return settled


def _is_yes_and_no(cells: Sequence[str]) -> bool:
    """`x` and `y` each say yes, and together are two classes."""
    yeses = {cell.casefold() if cell.isalpha() else "1" for cell in cells if flag(cell) == 1}
    are_flags = all(flag(cell) in (0, 1, -1) for cell in cells if cell)
    return len(yeses) == 1 and are_flags


def _kind(column: Column, name: str, config: DataConfig) -> str:
    cells = list(filter(None, column.cells))
    if not column.is_mostly_numbers:
        if not config.plain_labels and (example := example_of_a_list(cells)):
            raise TableError(
                f"{column.place(example)}, which holds several labels. Give each a column of 0 and "
                "1, or set data.plain_labels=true if these are the names of classes."
            )
        return "class"
    values = {bare_number(cell) for cell in cells}
    if any(value is None or value % 1 for value in values):
        return "number"
    if _holds_ids(name) and len(values) > _MOST_GRADES:
        raise TableError(
            f"the {len(values)} whole numbers in the column {name} could be classes or a "
            f"measurement. Set +data.column_kinds.{name}=class, or =number."
        )
    return "class" if len(values) <= _MOST_GRADES else "number"


def _classes(column: Column, kind: Kind) -> tuple[list[str], np.ndarray]:
    """In order, and each row's place among them, or -1."""
    column.refuse_open_quote()
    present = set(filter(None, column.cells))
    values = {cell: bare_number(cell) for cell in present}
    if isinstance(kind, list):
        order = {grade.casefold(): grade for grade in map(spelling, kind)}
        names = {cell: order.get(spelling(cell).casefold(), "") for cell in present}
        problem = f"which is none of its grades in data.column_kinds: {', '.join(kind)}."
        column.refuse(lambda cell: cell and not names[cell], problem)
        classes = list(order.values())
    elif None in values.values():
        names = {cell: spelling(cell) for cell in present}
        classes = sorted(set(names.values()))
    else:  # a spreadsheet may save the grade 2 as 2,00. The zeros of 007 are part of a name
        names = {c: c if c.isascii() and c.isdecimal() else f"{values[c]:.15g}" for c in present}
        classes = list(dict.fromkeys(names[c] for c in sorted(names, key=lambda c: (values[c], c))))
    places = {name: place for place, name in enumerate(classes)}
    return classes, column.map(lambda cell: places[names[cell]] if cell else -1, np.int64)


def _one_hot(classes: list[str], places: np.ndarray) -> np.ndarray:
    flags = (places[:, None] == np.arange(len(classes))).astype(np.float32)
    flags[places < 0] = np.nan
    return flags
