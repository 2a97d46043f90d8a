"""Read the label columns of a table as classes, lists of labels or measurements."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from finetune_app.config import DataConfig
from finetune_app.data.classes import Labels, spelling
from finetune_app.data.labels.flags import is_flag, read_flags
from finetune_app.data.labels.headers import multi_output_command, named, usual
from finetune_app.data.labels.lists import example_of_a_list, split_lists
from finetune_app.data.labels.numbers import bare_number, read_numbers
from finetune_app.data.labels.several_columns import read_columns
from finetune_app.data.labels.table import Column, Table, TableError, is_unknown
from finetune_app.data.outputs import spans
from finetune_app.data.samples import (
    COLUMNS,
    MAX_CLASSES,
    MAX_LABEL_CELLS,
    NUMBERS,
    ONE,
    SEVERAL,
    UNLABELLED,
    normalized,
    refuse_past,
    visible,
)

_MANY_NUMBERS = 20
_OBJECT = re.compile(r"""\[?\s*\{\s*["'][^"']*["']\s*:""")


def read_targets(
    table: Table,
    config: DataConfig,
    kind: str,
    known: Sequence[str],
    is_test: np.ndarray,
    one_a_cell: bool = False,
) -> Labels:
    """`known` are a model's classes, or the training file's. Test rows may await their labels."""
    columns, lines = table.columns, table.columns[0].lines
    names = [("" if table.has_header else "column ") + visible(column.name) for column in columns]
    # A column of outputs stays the same one under another spelling of its header.
    before = list(spans(known) if kind == COLUMNS else known if kind == NUMBERS else ())
    names = [next((before[at] for at in named(before, name)), name) for name in names]
    if len(set(names)) < len(names):
        raise TableError(f"two label columns have one name, among {str(names)[:300]}.")
    if kind == NUMBERS:
        return Labels(kind, names, read_numbers(table, config))
    for column in () if config.plain_labels else columns:
        column.refuse(_OBJECT.match, "which is an object. Write only the labels there.")
    if kind == COLUMNS:
        return read_columns(table, names, config, known)
    command = multi_output_command([column.name for column in columns])

    filled = np.stack([column.map(bool, bool) for column in columns], 1)
    is_empty, says_none = ~filled.any(1), False
    are_flags = all(column.share(lambda cell: not is_flag(cell)) <= 0.2 for column in columns)
    if kind == ONE and len(columns) == 1:
        labels = _classes(columns[0], config, known)
    elif kind == ONE:
        if not are_flags or (flags := read_flags(columns, "none") == 1).sum(1).max() > 1:
            raise TableError(
                "it has several labels an image: use task=multi_label or regression, or for an "
                f"answer in each column, {command}"
            )
        is_empty = ~flags.any(1)
        labels = Labels(ONE, names, np.where(is_empty, UNLABELLED, flags.argmax(1)))
    elif are_flags and (len(columns) > 1 or (table.has_header and not usual(names, "label"))):
        labels = Labels(SEVERAL, names, read_flags(columns, config.empty_labels))
        says_none = 0 in labels.targets[filled]
    else:
        labels = _lists(columns, config, known, one_a_cell or len(columns) > 1)
        says_none = not labels.targets[~is_empty].any(1).all()
        cells = [cell for column in columns for cell in column.cells if cell]
        if len(columns) > 1 and table.has_header and len(set(cells)) == len(cells):
            labels.warnings.append(f"The columns share no label. For one answer in each: {command}")

    # Trained as "none of the labels", the rows that nobody has labelled would teach silence.
    empty = "unlabelled" if "" in config.ignore_labels else config.empty_labels
    is_open = is_empty & ~(is_test & (kind == ONE or (is_empty | ~is_test).all()))
    if empty == "none" and kind == SEVERAL:
        labels.targets[is_open], is_empty = 0, is_empty & ~is_open
    elif empty != "unlabelled" and not says_none and is_open.any():
        none = "data.empty_labels=none if those images show none of the labels, or "
        raise TableError(
            f"{is_open.sum()} row(s) have no label, the first on line {lines[is_open.argmax()]}. "
            f"Set {none * (kind == SEVERAL)}data.empty_labels=unlabelled to leave them out."
        )
    labels.targets[is_empty] = UNLABELLED if kind == ONE else np.nan
    return labels


def _lists(
    columns: list[Column], config: DataConfig, known: Sequence[str], one_a_cell: bool
) -> Labels:
    cells, first = dict.fromkeys(cell for column in columns for cell in column.cells), columns[0]
    lists = split_lists(cells, config.label_separator, one_a_cell, known)
    found = dict.fromkeys(label for own in lists.values() for label in own)
    lengths = {len(own) for cell, own in lists.items() if cell}
    if len(lengths) == len(columns) == 1 < max(lengths) and all(map(is_flag, found)):  # [0, 1, 1]
        places = range(max(lengths))
        flags = [replace(first, cells=[c and lists[c][at] for c in first.cells]) for at in places]
        return Labels(SEVERAL, list(map(str, places)), read_flags(flags, "auto"))

    numbers = {label: at for at, label in enumerate(found | dict.fromkeys(map(visible, known)))}
    refuse_past(len(numbers), MAX_CLASSES, "different labels", "Is data.label_column right?")
    refuse_past(len(first.codes) * len(numbers), MAX_LABEL_CELLS, "pairs of an image and a label")
    targets = np.zeros((len(first.codes), len(numbers)), np.float32)
    for column in columns:
        for row, code in enumerate(column.codes.tolist()):
            targets[row, [numbers[label] for label in lists[column.cells[code]]]] = 1
    return Labels(SEVERAL, list(numbers), targets)


def _classes(column: Column, config: DataConfig, known: Sequence[str]) -> Labels:
    column.refuse(lambda cell: "\n" in cell, "as a quote is left open.")
    skipped = {"", *map(spelling, config.ignore_labels)}
    names = [name for name in column.cells if spelling(name) not in skipped]
    # NA is a name like any other, but not among numbers.
    said = [name for name in names if not is_unknown(name) or name in {"none", "None", *known}]
    if said and None not in map(bare_number, said) and not config.plain_labels:
        names = said
    targets = np.where(column.map(set(names).__contains__, bool), column.codes, UNLABELLED)
    warnings = [] if known or config.plain_labels else _check_classes(names, len(targets))
    return Labels(ONE, list(map(normalized, column.cells)), targets, warnings)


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
