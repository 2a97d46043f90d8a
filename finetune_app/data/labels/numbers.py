"""Measurements as people write them: with a decimal point or comma, grouped, or with a unit."""

import re
import unicodedata

import numpy as np

from finetune_app.config import DataConfig
from finetune_app.data.labels.table import Column, Table, TableError, is_unknown
from finetune_app.data.samples import visible

_WITH_UNIT = re.compile(
    r"([+-]?)([$€£¥]?) ?([+-]?[.,]?\d(?:[\d.,' ]*[\d.,])?(?:[eE][+-]?\d+)?)"
    r" ?(%|[$€£¥]|°?[^\W\d]{0,6})"
)


def _written_with(mark: str, grouping: str) -> re.Pattern[str]:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{grouping}' ]\d{{2,3}})*[{grouping}' ]\d{{3}})"
    return re.compile(rf"[+-]?(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?")


_FORMS = {"point": _written_with(".", ","), "comma": _written_with(",", ".")}
_LARGEST = float(np.finfo(np.float32).max)


def number_and_unit(cell: str) -> tuple[str, str] | None:
    text = unicodedata.normalize("NFKC", visible(cell)).translate({0x2212: "-", 0x2019: "'"})
    match = _WITH_UNIT.fullmatch(text) if len(text) < 100 else None
    return (match[1] + match[3], match[2] + match[4]) if match else None


def _value(cell: str, mark: str) -> float | None:
    number, _ = number_and_unit(cell) or ("", "")
    grouping = "[,' ]" if mark == "point" else "[.' ]"
    is_number = _FORMS[mark].fullmatch(number)
    return float(re.sub(grouping, "", number).replace(",", ".")) if is_number else None


def bare_number(cell: str) -> float | None:
    """The cell's value under either decimal mark, if it holds a number and nothing else."""
    values = (_value(cell, mark) for mark in _FORMS if not (number_and_unit(cell) or ("", ""))[1])
    return next((value for value in values if value is not None), None)


def read_numbers(table: Table, config: DataConfig) -> np.ndarray:
    """(rows, columns). NaN stands for an unknown cell, and fills a row that is to be ignored."""
    skipped = set(map(visible, config.ignore_labels))
    cells: dict[str, Column] = {}  # each distinct one, with a column that holds it
    for column in table.columns:
        own = [c for c in column.cells if not (is_unknown(c) or visible(c) in skipped)]
        units = {parts[1]: cell for cell in own if (parts := number_and_unit(cell))}
        if len(units) > 1:
            first, second, *_ = units.values()
            raise TableError(f"{column.place(second)}. That and '{first}' have different units.")
        cells |= dict.fromkeys(own, column)

    # One decimal mark holds for a whole file.
    marks = list(_FORMS) if config.decimal == "auto" else [config.decimal]
    readings = [{cell: _value(cell, mark) for cell in cells} for mark in marks]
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
    numbers = np.stack([column.map(values.get, np.float32) for column in table.columns], 1)
    for column in table.columns if skipped else ():
        numbers[column.map(lambda cell: visible(cell) in skipped, bool)] = np.nan
    return numbers
