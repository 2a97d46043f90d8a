"""Labels from the typed columns of a Hugging Face data set, with no Python object for a row."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute, types

from finetune_app.config import DataConfig
from finetune_app.data.labels.columns import Roles, read_groups, read_splits
from finetune_app.data.labels.headers import usual
from finetune_app.data.labels.kind import Labels
from finetune_app.data.labels.lists import without_brackets
from finetune_app.data.labels.numbers import Numbers
from finetune_app.data.labels.table import Column, Table, TableError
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

    blank = Table([], config)

    def as_text(name: str, rows: Any = whole) -> Column:
        column = Column(name, *_text(rows[name], classes[name], kind), range(len(rows)))
        return column if kind.are_lists else without_brackets(column, blank)

    head = [as_text(name, whole.slice(0, _ROWS_TO_CHOOSE_BY)) for name in classes]
    for column in head:
        if not kind.has_classes:
            column.is_declared = not classes[column.name]
        elif not kind.has_numbers and not usual(list(classes), "label"):
            column.is_declared = bool(classes[column.name])
    # A null is how a data set says "not labelled", and an empty list says "none".
    empty = "unlabelled" if config.empty_labels == "auto" else config.empty_labels
    training, splits = whole.filter(is_training), None
    config = replace(config, file_column=None, empty_labels=empty)
    roles = Roles(Table(head, config))
    in_full = cache(lambda column: as_text(column.name, training))
    for column in map(in_full, roles.split(in_full)):
        # One value divides nothing. It tells which part of a larger set this once was.
        if len(column.cells) > 1 or config.split_column:
            splits = read_splits(column)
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
    columns = list(map(as_text, names))
    floats = {cell for c in columns if types.is_floating(whole[c.name].type) for cell in c.cells}
    labels = kind.read(replace(table, columns=columns, known=known, typed_numbers=floats))
    return labels, groups, splits, table.notes + table.warnings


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
