"""Measurements, each in a column of its own."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from finetune_app.data.labels.cells import (
    DECIMAL_MARKS,
    bare_number,
    is_unknown,
    number,
    number_and_unit,
)
from finetune_app.data.labels.kind import Labels
from finetune_app.data.labels.table import Column, Table, TableError
from finetune_app.data.text import visible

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
    decimal, skipped = table.config.decimal, set(map(visible, table.config.ignore_labels))
    cells: dict[str, Column] = {}  # each distinct one, with a column that holds it
    for column in table.columns:
        own = [c for c in column.cells if not (is_unknown(c) or visible(c) in skipped)]
        units = {parts[1]: cell for cell in own if (parts := number_and_unit(cell))}
        if len(units) > 1:
            first, second, *_ = units.values()
            raise TableError(f"{column.place(second)}. That and '{first}' have different units.")
        cells |= dict.fromkeys(own, column)

    # One decimal mark holds for a whole file.
    marks = list(DECIMAL_MARKS) if decimal == "auto" else [decimal]
    readings = [{cell: number(cell, mark) for cell in cells} for mark in marks]
    misfits = [next((c for c, value in own.items() if value is None), "") for own in readings]
    if all(misfits):
        places = (cells[cell].place(cell) for cell in dict.fromkeys(misfits))
        raise TableError(
            f"{', and '.join(places)}. Write all as numbers with one decimal mark, list what is "
            "none in data.ignore_labels, or name the measurements with data.label_column."
        )
    values, *others = (own for own, misfit in zip(readings, misfits, strict=True) if not misfit)
    for cell, value in values.items():
        # Where semicolons set the cells apart, a point is as likely to group thousands.
        if others and value != others[0][cell] and ("," in cell or table.delimiter == ";"):
            raise TableError(
                f"{cells[cell].place(cell)}, which could be {value:g} or "
                f"{others[0][cell]:g}. Set data.decimal=point or data.decimal=comma."
            )
        if abs(value or 0) > _LARGEST:
            raise TableError(f"{cells[cell].place(cell)}, which is too large a number.")
    numbers = table.map(values.get, np.float32)
    if skipped:
        # By value too, as a spreadsheet or pandas may have written -999 as -999.0.
        ignored = np.isin(numbers, np.array(list(map(bare_number, skipped)), np.float32))
        ignored |= table.map(lambda cell: visible(cell) in skipped, bool)
        numbers[ignored.any(1) if ignores_rows else ignored] = np.nan
    return numbers
