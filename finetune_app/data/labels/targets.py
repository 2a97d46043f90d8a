"""Read the label columns of a table as classes, lists of labels or measurements."""

from collections.abc import Sequence

import numpy as np

from finetune_app.config import DataConfig
from finetune_app.data.labels.columns import Columns
from finetune_app.data.labels.lists import example_of_a_list, multi_hot, read_flags, split_lists
from finetune_app.data.labels.numbers import bare_number, read_numbers
from finetune_app.data.labels.table import Table, TableError
from finetune_app.data.samples import NUMBERS, ONE, UNLABELLED, Coded, normalized, visible

_PLAIN_ADVICE = "or data.plain_labels=true if these really are the names of classes"
_MANY_NUMBERS = 20


def read_targets(
    table: Table, columns: Columns, config: DataConfig, kind: str, known: Sequence[str]
) -> tuple[list[str], np.ndarray]:
    """The classes, and each row's targets in the form that a `Listing` holds."""
    names = [visible(table.header[at]) for at in columns.labels]
    if not table.has_header:
        names = [f"column {name}" for name in names]
    if len(set(names)) < len(names):
        raise TableError(f"two label columns have one name, among {str(names)[:300]}.")
    if kind == NUMBERS:
        return names, read_numbers(table, columns.labels, config)
    if columns.are_flags:
        flags = read_flags(table, columns.labels)
        return names, _one_each(flags, table) if kind == ONE else flags
    cells = [table.cells(at) for at in columns.labels]
    if kind == ONE:
        labels = Coded.of(map(normalized, cells[0]))
        blanks = [code for code, label in enumerate(labels.values) if not label]
        return labels.values, np.where(np.isin(labels.codes, blanks), UNLABELLED, labels.codes)

    files = table.cells(columns.file)
    has_row_for_each = len(set(zip(files, *cells, strict=True))) > len(set(files))
    distinct = dict.fromkeys(cell for column in cells for cell in column)
    lists = split_lists(distinct, config.label_separator, has_row_for_each or len(cells) > 1, known)
    rows = zip(*cells, strict=True)
    return multi_hot([[label for cell in row for label in lists[cell]] for row in rows])


def _one_each(flags: np.ndarray, table: Table) -> np.ndarray:
    counts = flags.sum(1)
    if counts.max() > 1:
        raise TableError(
            f"line {table.lines[counts.argmax()]} marks several labels. Train on them with "
            "task=multi_label."
        )
    return np.where(counts, flags.argmax(1), UNLABELLED)


def check_single_labels(labels: Sequence[str], images: int) -> list[str]:
    """Refuse distinct labels that are lists or measurements. Returns warnings where unsure."""
    values = [value for label in labels if (value := bare_number(label)) is not None]
    are_numbers = len(values) > max(2, 0.9 * len(labels) - 1)
    has_fractions = any(value % 1 for value in values)
    if are_numbers and (has_fractions or len(values) > max(_MANY_NUMBERS, images / 2)):
        raise TableError(
            f"the labels look like measurements, such as {' and '.join(labels[:3])}. Train on "
            f"them with task=regression, {_PLAIN_ADVICE}."
        )
    if example := example_of_a_list(labels):
        raise TableError(
            f"a cell such as {example[:200]} holds several labels. Train on them with "
            f"task=multi_label, {_PLAIN_ADVICE}."
        )
    if are_numbers and len(values) > _MANY_NUMBERS and max(values) > len(values):
        return [
            f"The labels are {len(values)} different whole numbers, each taken as a class. If they "
            "are measurements, use task=regression."
        ]
    return []
