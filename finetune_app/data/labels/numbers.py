"""Measurements as people write them: with a decimal point or comma, grouped, or with a unit."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from finetune_app.config import DataConfig
from finetune_app.data.labels.table import Table, TableError
from finetune_app.data.samples import visible

_WITH_UNIT = re.compile(
    r"([+-]?)([$€£¥]?) ?([+-]?[.,]?\d(?:[\d.,' ]*[\d.,])?(?:[eE][+-]?\d+)?)"
    r" ?(%|[$€£¥]|°?[^\W\d]{0,6})"
)


def _written_with(mark: str, grouping: str) -> re.Pattern[str]:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{grouping}' ]\d{{2,3}})*[{grouping}' ]\d{{3}})"
    return re.compile(rf"[+-]?(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?")


_FORMS = {"point": _written_with(".", ","), "comma": _written_with(",", ".")}


def _parts(cell: str) -> tuple[str, str] | None:
    """The number and its unit."""
    text = (
        unicodedata.normalize("NFKC", visible(cell)).replace("\u2212", "-").replace("\u2019", "'")
    )
    match = _WITH_UNIT.fullmatch(text) if len(text) < 100 else None
    return (match[1] + match[3], match[2] + match[4]) if match else None


def _value(number: str, mark: str) -> float | None:
    if not _FORMS[mark].fullmatch(number):
        return None
    grouping = "[,' ]" if mark == "point" else "[.' ]"
    return float(re.sub(grouping, "", number).replace(",", "."))


def bare_number(cell: str) -> float | None:
    """The cell's value under either decimal mark, if it holds a number and nothing else."""
    number, unit = _parts(cell) or ("", "")
    values = (_value(number, mark) for mark in _FORMS if not unit)
    return next((value for value in values if value is not None), None)


def is_numeric(cells: Sequence[str]) -> bool:
    """Mostly, so that a stray cell is named as a fault and does not hide its column."""
    filled = [cell for cell in cells[:1000] if cell]
    return 2 * sum(_parts(cell) is not None for cell in filled) >= len(filled) > 0


def read_numbers(table: Table, columns: Sequence[int], config: DataConfig) -> np.ndarray:
    """(rows, columns). NaN stands for a cell that is empty or among `data.ignore_labels`."""
    skipped = {"", *map(visible, config.ignore_labels)}
    numbers: dict[str, tuple[str, int]] = {}  # each distinct cell's number, and its first line
    for column in columns:
        units: dict[str, str] = {}
        for line, cell in zip(table.lines, table.cells(column), strict=True):
            if cell not in numbers and visible(cell) in skipped:
                continue
            if not (parts := _parts(cell)):
                raise TableError(
                    f"line {line} has '{cell}' in the column {table.header[column]}, which is not "
                    f"a number. Correct it, leave such rows out with data.ignore_labels, or name "
                    "the measurements with data.label_column."
                )
            numbers.setdefault(cell, (parts[0], line))
            units.setdefault(parts[1], f"'{cell}' on line {line}")
        if len(units) > 1:
            first, second, *_ = units.values()
            raise TableError(f"{first} and {second} have different units. Write all in one.")
    values = _values(numbers, config.decimal, table.delimiter)
    cells = [[values.get(cell, np.nan) for cell in table.cells(column)] for column in columns]
    return np.array(cells, np.float32).T


def _values(numbers: dict[str, tuple[str, int]], decimal: str, delimiter: str) -> dict[str, float]:
    """One decimal mark holds for a whole file."""
    marks = list(_FORMS) if decimal == "auto" else [decimal]
    readings, misfits = [], []
    for mark in marks:
        reading = {cell: _value(number, mark) for cell, (number, _) in numbers.items()}
        values = {cell: value for cell, value in reading.items() if value is not None}
        if misfit := next((cell for cell in reading if cell not in values), None):
            misfits.append(f"'{misfit}' on line {numbers[misfit][1]} with a decimal {mark}")
        else:
            readings.append(values)
    if not readings:
        raise TableError(f"cannot read {', nor '.join(misfits)}. Write all numbers in one way.")
    for cell, value in readings[0].items():
        # Where semicolons set the cells apart, a point is as likely to group thousands.
        if value != readings[-1][cell] and ("," in cell or delimiter == ";"):
            raise TableError(
                f"'{cell}' on line {numbers[cell][1]} could be {value:g} or "
                f"{readings[-1][cell]:g}. Set data.decimal=point or data.decimal=comma."
            )
        if abs(value) > float(np.finfo(np.float32).max):
            raise TableError(f"'{cell}' on line {numbers[cell][1]} is too large a number.")
    return readings[0]
