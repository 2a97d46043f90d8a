"""Measurements, each in a column of its own."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from finetune_app.data.labels.kind import Labels
from finetune_app.data.labels.table import Column, IgnoredLabels, Table, TableError, plain
from finetune_app.data.text import DECIMAL_MARKS, is_unknown, number, number_and_unit

_MAX_FLOAT32 = float(np.finfo(np.float32).max)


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
        if len(values) == len(column_of):
            readings[mark] = values
    if not readings:
        problems = ", and ".join(column_of[cell].where(cell) for cell in dict.fromkeys(misfits))
        raise TableError(
            f"{problems}. Write all as numbers with one decimal mark, list what is "
            "none in data.ignore_labels, or name the measurements with data.label_column."
        )
    return readings
