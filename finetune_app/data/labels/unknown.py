"""Which cells of a column of labels say nothing, under any task."""

from collections.abc import Collection, Iterable
from dataclasses import replace

import numpy as np

from finetune_app.data.labels.cells import (
    bare_number,
    is_flag,
    is_unknown,
    is_unknown_name,
    number_and_unit,
)
from finetune_app.data.labels.table import Column, Table
from finetune_app.data.text import spelling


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
    test = is_unknown if are_values([*cells, *classes]) else is_unknown_name
    return {cell for cell in cells if cell and test(cell) and cell not in classes}


def are_values(cells: Collection[str]) -> bool:
    """Whether all that say something are numbers or flags, and no names."""
    known = [cell for cell in cells if not is_unknown(cell)]
    are_numbers = all(map(number_and_unit, known))
    are_flags = len(known) > 1 and all(map(is_flag, known))  # `x` and `-` are two classes
    return bool(known) and (are_numbers or are_flags)
