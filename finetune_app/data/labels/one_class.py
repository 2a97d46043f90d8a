"""One class an image: by its name, or as a column of yes and no for each class."""

from collections.abc import Iterable
from typing import Self

import numpy as np

from finetune_app.data.labels.flags import are_flags, example_of_a_list, first_column, read_flags
from finetune_app.data.labels.kind import UNLABELLED, Labels, Rows
from finetune_app.data.labels.table import (
    Column,
    Table,
    TableError,
    multi_output_command,
    only,
    plain,
    without_unknown,
)
from finetune_app.data.samples import Coded
from finetune_app.data.text import bare_number, normalized, spelling

_MANY_NUMBERS = 20


class OneClass(Labels):
    """The targets are int64 (images,): a place in `classes`, or UNLABELLED."""

    fewest_classes, ignores_images = 2, True
    no_column = Labels.no_column.removesuffix(".") + ", or use task=regression for measurements."

    @classmethod
    def of(cls, names: Iterable[str]) -> Self:
        coded = Coded.of(names)
        return cls(coded.values, coded.codes)

    @classmethod
    def guess_columns(cls, table: Table) -> list[Column]:
        if not table.has_header:
            return first_column(table)
        columns, flags, named = table.columns, table.flags, table.usual("label")
        if named:
            return only("label", named)
        if len(flags) > 1:
            _refuse_classes_beside(flags, table)
            return flags
        is_only = len(columns) == 1 and (columns[0].is_declared or not columns[0].is_numeric)
        return columns if is_only else []

    @classmethod
    def _read(cls, table: Table, names: list[str]) -> Self:
        if len(names) == 1:
            [column] = table.columns
            is_empty, targets = ~column.map(bool, bool), _places(column, table)
            names = list(map(normalized, column.cells))
        elif are_flags(table) and (flags := read_flags(table, "none") == 1).sum(1).max() <= 1:
            is_empty = ~flags.any(1)
            targets = np.where(is_empty, UNLABELLED, flags.argmax(1))
        else:
            raise TableError(
                "it has several labels an image: use task=multi_label or regression, or for an "
                f"answer in each column, {multi_output_command(table.header)}"
            )
        table.refuse_unlabelled(is_empty & ~table.may_await)
        return cls(names, targets)

    @property
    def labelled(self) -> np.ndarray:
        return np.asarray(self.targets != UNLABELLED)

    def counts(self, rows: Rows = slice(None)) -> np.ndarray:
        targets = self.targets[rows]
        return np.bincount(targets[targets != UNLABELLED], minlength=len(self.classes))

    @property
    def strata(self) -> np.ndarray:
        return self.targets

    def text(self, row: int) -> str:
        return "" if self.targets[row] == UNLABELLED else self.classes[self.targets[row]]

    def agree(self, first: int, second: int) -> bool:
        return len({spelling(self.text(row)) for row in (first, second)} - {""}) < 2

    def _moved(self, places: list[int], count: int) -> np.ndarray:
        return np.asarray(np.array([*places, UNLABELLED])[self.targets])


def _refuse_classes_beside(flags: list[Column], table: Table) -> None:
    """A column of text may hold the labels just as well, unless it repeats the flags."""
    names = {plain(column.name) for column in flags}
    for column in table.columns:
        is_text = column.is_likely and not column.is_numeric and column not in flags
        if is_text and column.share(lambda cell: plain(cell) in names) < 1:
            raise TableError(
                f"the labels could be in '{column.name}', or in the flags from '{flags[0].name}' "
                f"to '{flags[-1].name}'. Set data.label_column to one column, or to a list."
            )


def _places(column: Column, table: Table) -> np.ndarray:
    """Each row's place among the cells, if it names a class."""
    column.refuse_open_quote()
    column = without_unknown(column, table, table.known)
    if not (table.known or table.config.plain_labels):
        table.warnings.extend(_check_classes(list(filter(None, column.cells)), len(column.codes)))
    return np.where(column.map(bool, bool), column.codes, UNLABELLED)


def _check_classes(names: list[str], images: int) -> list[str]:
    """Refuse classes that look like something else. Returns warnings where unsure."""
    values = {value: name for name in names if (value := bare_number(name)) is not None}
    are_numbers = len(values) > max(2, 0.9 * len(names) - 1)
    are_many = len(values) > max(_MANY_NUMBERS, images / 2)
    if values.keys() == {-1, 0, 1}:
        doubt = f"-1 beside 0 and 1 may mean unsure. Set 'data.ignore_labels=[{values[-1]}]'"
    elif are_numbers and (are_many or any(value % 1 for value in values)):
        doubt = f"labels such as {', '.join(names[:3])} look like measurements. Use task=regression"
    elif example := example_of_a_list(names):
        doubt = f"a cell such as {example[:200]} holds several labels. Use task=multi_label"
    else:
        warning = f"{len(values)} numbers are taken as classes. Measurements need task=regression."
        return [warning] if are_numbers and _MANY_NUMBERS < len(values) < max(values) else []
    raise TableError(f"{doubt}, or data.plain_labels=true if these are the names of classes.")
