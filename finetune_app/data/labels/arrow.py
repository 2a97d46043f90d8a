"""Labels from the typed columns of a Hugging Face data set, with no Python object for a row."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute, types

from finetune_app.config import DataConfig
from finetune_app.data.labels.columns import NO_COLUMN, Roles, read_groups, read_splits
from finetune_app.data.labels.headers import plain, usual
from finetune_app.data.labels.kind import Labels
from finetune_app.data.labels.numbers import Numbers
from finetune_app.data.labels.table import Column, Table, TableError
from finetune_app.data.layout import split_of
from finetune_app.data.samples import Coded

_BETWEEN = "\x1f"
_ROWS_TO_CHOOSE_BY = 1000


def read_arrow(
    parts: Sequence[Any],
    image_column: str,
    config: DataConfig,
    kind: type[Labels],
    is_training: np.ndarray,
) -> tuple[Labels, Coded | None, np.ndarray | None, list[str]]:
    """The labels, the groups, the splits that a column gives the training rows, and notes."""
    tables = [part.data.table.drop_columns(image_column).flatten() for part in parts]
    whole = pa.concat_tables(tables, promote_options="permissive")
    features = parts[0].features.flatten()
    classes = {name: _class_names(features.get(name)) for name in whole.column_names}

    def as_text(name: str, rows: Any = whole) -> Column:
        return Column(name, *_text(rows[name], classes[name], kind), range(len(rows)))

    head = [as_text(name, whole.slice(0, _ROWS_TO_CHOOSE_BY)) for name in classes]
    for column in head:
        if not kind.has_classes:
            column.is_declared = not classes[column.name]
        elif not kind.has_numbers and not usual(list(classes), "label"):
            column.is_declared = bool(classes[column.name])
    # A null is how a data set says "not labelled", and an empty list says "none".
    empty = "unlabelled" if config.empty_labels == "auto" else config.empty_labels
    training, splits = whole.filter(is_training), None
    split = config.split_column or _split_column(head, partial(as_text, rows=training))
    config = replace(config, file_column=None, split_column=split, empty_labels=empty)
    roles = Roles(Table(head, config))
    for column in roles.split():
        splits = read_splits(as_text(column.name, training))
    table, groups = roles.labels(kind), None
    for column in (as_text(own.name) for own in roles.group):
        column.refuse("".__eq__, "where a group is expected.")
        read = Coded.of(read_groups(replace(column, codes=np.arange(len(column.cells)))))
        groups = Coded(read.values, read.codes[column.codes])
    names = table.header
    are_floats = all(types.is_floating(whole[name].type) for name in names)
    if kind is Numbers and are_floats and not config.ignore_labels:
        targets = np.stack([whole[name].to_numpy().astype(np.float32) for name in names], 1)
        if not np.isinf(targets).any():  # else the text below names the row
            return kind(names, targets), groups, splits, table.notes
    known = [] if kind.has_numbers else classes[names[0]]
    labels = kind.read(replace(table, columns=list(map(as_text, names)), known=known))
    return labels, groups, splits, table.notes + table.warnings


def _split_column(head: list[Column], in_full: Callable[[str], Column]) -> str:
    """A usual name is not enough here, as `dataset` and `subset` often say where a row is from."""
    named = [head[at] for at in usual([own.name for own in head], "split")]
    likely = named or [own for own in head if all(map(split_of, own.cells))]
    for column in (in_full(own.name) for own in likely):
        names_splits = (any if named else all)(map(split_of, column.cells))
        if len(column.cells) > 1 and (names_splits or plain(column.name) == "isvalid"):
            return column.name
    return NO_COLUMN


def _class_names(feature: Any) -> list[str]:
    """Those of a `ClassLabel`, or of a list of them."""
    return list(getattr(getattr(feature, "feature", feature), "names", []))


def _text(column: Any, classes: list[str], kind: type[Labels]) -> tuple[list[str], np.ndarray]:
    """The cells as a label file would have them. Those that cannot be text are empty."""
    is_list = hasattr(column.type, "value_field")
    try:
        if types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        if is_list:
            column = compute.binary_join(column.cast(pa.list_(pa.string())), _BETWEEN)
        coded = compute.dictionary_encode(column, null_encoding="encode").combine_chunks()
    except pa.ArrowException:
        return [""], np.zeros(len(column), np.int64)

    def name(value: Any) -> str:
        if classes and int(value) >= len(classes):
            raise TableError(f"a label has the number {value}, which names no class.")
        return (classes[int(value)] if int(value) >= 0 else "") if classes else str(value)

    def cell(value: Any) -> str:
        if is_list or (value == "" and kind.are_lists):
            return json.dumps([name(item) for item in value.split(_BETWEEN) if item])
        return name(value)

    cells = ["" if value is None else cell(value) for value in coded.dictionary.to_pylist()]
    return cells, coded.indices.to_numpy().astype(np.int64)
