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
    at_most_one,
    multi_output_command,
    plain,
    without_unknown,
)
from finetune_app.data.samples import Coded
from finetune_app.data.text import bare_number, normalized, spelling

_MAX_NUMBERED_CLASSES = 20  # more different numbers than this may be a measurement


class OneClass(Labels):
    """The targets are int64 (images,): an index into `classes`, or UNLABELLED."""

    min_classes = 2
    ignores_images = True
    no_column_message = (
        "no column has a usual name for labels: {}. Set data.label_column, or use "
        "task=regression for measurements."
    )

    @classmethod
    def of(cls, names: Iterable[str]) -> Self:
        """From each image's class name."""
        coded = Coded.of(names)
        return cls(coded.values, coded.codes)

    @classmethod
    def guess_columns(cls, table: Table) -> list[Column]:
        if not table.has_header:
            return first_column(table)
        if by_name := table.usual("label"):
            return at_most_one("label", by_name)
        flag_columns = table.flag_columns()
        if len(flag_columns) > 1:
            _refuse_classes_beside(flag_columns, table)
            return flag_columns
        if len(table.columns) == 1:
            [column] = table.columns
            if column.is_declared or not column.is_numeric:
                return [column]
        return []

    @classmethod
    def _read(cls, table: Table, names: list[str]) -> Self:
        if len(table.columns) == 1:
            [column] = table.columns
            classes = [normalized(cell) for cell in column.cells]
            targets = _read_class_names(column, table)
            is_empty = ~column.filled()
        else:
            classes = names
            targets = _read_one_hot(table)
            is_empty = targets == UNLABELLED
        table.refuse_unlabelled(is_empty & ~table.may_be_unlabelled)
        return cls(classes, targets)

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
        labels = {spelling(self.text(first)), spelling(self.text(second))}
        return len(labels - {""}) < 2

    def _moved_targets(self, new_indices: list[int], class_count: int) -> np.ndarray:
        lookup = np.array([*new_indices, UNLABELLED])  # as an index, UNLABELLED takes the last
        return np.asarray(lookup[self.targets])


def _refuse_classes_beside(flag_columns: list[Column], table: Table) -> None:
    """A column of text may hold the labels just as well, unless it repeats the flags."""
    flag_names = {plain(column.name) for column in flag_columns}
    for column in table.columns:
        is_text = column.may_hold_labels and not column.is_numeric and column not in flag_columns
        if is_text and column.share(lambda cell: plain(cell) in flag_names) < 1:
            raise TableError(
                f"the labels could be in '{column.name}', or in the flags from "
                f"'{flag_columns[0].name}' to '{flag_columns[-1].name}'. Set data.label_column to "
                "one column, or to a list."
            )


def _read_one_hot(table: Table) -> np.ndarray:
    if are_flags(table):
        is_yes = read_flags(table, empty_labels="none") == 1
        if is_yes.sum(1).max() <= 1:
            return np.where(is_yes.any(1), is_yes.argmax(1), UNLABELLED)
    raise TableError(
        "it has several labels an image: use task=multi_label or regression, or for an "
        f"answer in each column, {multi_output_command(table.header)}"
    )


def _read_class_names(column: Column, table: Table) -> np.ndarray:
    """Each row's index into the column's cells, or UNLABELLED if its cell names no class."""
    column.refuse_open_quote()
    column = without_unknown(column, table, table.known)
    if not (table.known or table.config.plain_labels):
        names = [cell for cell in column.cells if cell]
        table.warnings.extend(_check_class_names(names, len(column.codes)))
    return np.where(column.filled(), column.codes, UNLABELLED)


def _check_class_names(names: list[str], image_count: int) -> list[str]:
    """Refuses classes that look like something else. Returns warnings where unsure."""
    numbers = {}
    for name in names:
        value = bare_number(name)
        if value is not None:
            numbers[value] = name
    are_numbers = len(numbers) > max(2, 0.9 * len(names) - 1)
    rarely_repeat = len(numbers) > max(_MAX_NUMBERED_CLASSES, image_count / 2)
    have_fractions = any(value % 1 for value in numbers)

    if numbers.keys() == {-1, 0, 1}:
        doubt = f"-1 beside 0 and 1 may mean unsure. Set 'data.ignore_labels=[{numbers[-1]}]'"
    elif are_numbers and (rarely_repeat or have_fractions):
        doubt = f"labels such as {', '.join(names[:3])} look like measurements. Use task=regression"
    elif example := example_of_a_list(names):
        doubt = f"a cell such as {example[:200]} holds several labels. Use task=multi_label"
    elif are_numbers and _MAX_NUMBERED_CLASSES < len(numbers) < max(numbers):  # ids have no gaps
        return [f"{len(numbers)} numbers are taken as classes. Measurements need task=regression."]
    else:
        return []
    raise TableError(f"{doubt}, or data.plain_labels=true if these are the names of classes.")
