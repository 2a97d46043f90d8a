"""Measurements, each in a column of its own."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from finetune_app.data.labels.kind import Labels
from finetune_app.data.labels.table import Column, Ignored, Table, TableError, plain
from finetune_app.data.text import DECIMAL_MARKS, is_unknown, number, number_and_unit

_LARGEST = float(np.finfo(np.float32).max)


class Numbers(Labels):
    has_classes, has_numbers, ignores_images = False, True, True
    no_column = "no column holds numbers: {}. Set data.label_column."

    @classmethod
    def headers(cls, classes: Sequence[str]) -> list[str]:
        return list(classes)

    @classmethod
    def guess_columns(cls, table: Table) -> list[Column]:
        numeric = [column for column in table.columns if column.is_numeric]
        usual = replace(table, columns=numeric).usual("measurement")
        return usual if len(usual) == 1 else numeric

    @classmethod
    def _read(cls, table: Table, names: list[str]) -> Self:
        return cls(names, read_numbers(table, cls.ignores_images))

    def text(self, row: int) -> str:
        return ", ".join("unknown" if np.isnan(v) else str(v) for v in self.targets[row])


def read_numbers(table: Table, ignores_rows: bool = False) -> np.ndarray:
    """(rows, columns). NaN stands for a cell that is unknown or to be ignored."""
    ignored = Ignored(table.config.ignore_labels)
    cells: dict[str, Column] = {}  # each distinct one, with a column that holds it
    for column in table.columns:
        known = [cell for cell in column.cells if not (is_unknown(cell) or ignored.fits(cell))]
        _check_unit(column, known, table)
        cells |= dict.fromkeys(known, column)

    values = _values(cells, table)
    for cell, value in values.items():
        if abs(value or 0) > _LARGEST:
            raise TableError(f"{cells[cell].place(cell)}, which is too large a number.")
    is_ignored = table.map(lambda cell: ignored.fits(cell, values.get(cell)), bool)
    numbers = table.map(values.get, np.float32)
    numbers[is_ignored.any(1) if ignores_rows else is_ignored] = np.nan
    return numbers


def _check_unit(column: Column, cells: list[str], table: Table) -> None:
    examples = {parts[1]: cell for cell in cells if (parts := number_and_unit(cell))}
    if len(examples) > 1:
        first, second, *_ = examples.values()
        raise TableError(f"{column.place(second)}. That and '{first}' have different units.")
    for unit, cell in examples.items():
        if (
            unit
            and (earlier := table.conventions.units.setdefault(plain(column.name), unit)) != unit
        ):
            raise TableError(f"{column.place(cell)}, and the training labels are in {earlier}.")


def _values(cells: dict[str, Column], table: Table) -> dict[str, float | None]:
    """One decimal mark holds for a whole file."""
    decimal, conventions = table.config.decimal, table.conventions
    typed = {cell: float(cell) for cell in cells if cell in table.typed_numbers}
    written = [cell for cell in cells if cell not in typed]
    readings, misfits = {}, []
    for mark in DECIMAL_MARKS if decimal == "auto" else [decimal]:
        reading = {cell: number(cell, mark) for cell in written}
        if unread := [c for c in written if reading[c] is None]:
            misfits.append(unread[0])
        else:
            readings[mark] = reading
    if not readings:
        places = (cells[cell].place(cell) for cell in dict.fromkeys(misfits))
        raise TableError(
            f"{', and '.join(places)}. Write all as numbers with one decimal mark, list what is "
            "none in data.ignore_labels, or name the measurements with data.label_column."
        )
    if conventions.decimal in readings:
        return readings[conventions.decimal] | typed
    [(mark, values), *others] = readings.items()
    if not others and (mark == "comma" or any("," in cell for cell in written)):
        conventions.decimal = conventions.decimal or mark
    for _, other in others:
        for cell in written:
            # Where semicolons set the cells apart, a point is as likely to group thousands.
            is_open = "," in cell or table.delimiter == ";"
            if is_open and values[cell] != other[cell]:
                raise TableError(
                    f"{cells[cell].place(cell)}, which could be {values[cell]:g} or "
                    f"{other[cell]:g}. Set data.decimal=point or data.decimal=comma."
                )
    return values | typed
