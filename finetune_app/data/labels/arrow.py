"""Labels from the typed columns of a Hugging Face data set, with no Python object for a row."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute, types

from finetune_app.config import DataConfig
from finetune_app.data.labels import headers
from finetune_app.data.labels.lists import multi_hot, split_lists
from finetune_app.data.labels.table import TableError
from finetune_app.data.labels.targets import check_single_labels
from finetune_app.data.samples import (
    MAX_LABEL_CELLS,
    NUMBERS,
    ONE,
    UNLABELLED,
    Coded,
    refuse_past,
)


class ArrowTable:
    """The parts' columns end to end. A field of a struct is a column too, as in `json.label`."""

    def __init__(self, parts: Sequence[Any], image_column: str) -> None:
        tables = [part.data.table.drop_columns(image_column).flatten() for part in parts]
        self._table = pa.concat_tables(tables, promote_options="permissive")
        self._features = parts[0].features.flatten()
        self._names: list[str] = self._table.column_names

    def targets(self, config: DataConfig, kind: str) -> tuple[list[str], np.ndarray, list[str]]:
        """The classes and targets as a `Listing` holds them, and notes."""
        names = [self._named(name, "label") for name in config.label_columns] or self._guess(kind)
        notes = [] if config.label_columns else [f"The labels are from {', '.join(names)}."]
        columns = [self._table[name] for name in names]
        if kind == NUMBERS:
            return names, np.stack([self._numbers(name) for name in names], 1), notes
        if kind == ONE:
            if len(names) > 1 or _is_list(columns[0].type):
                raise TableError("it has several labels an image. Train with task=multi_label.")
            labels = self.text(names[0], "label")
            if not (config.plain_labels or self._class_names(names[0])):
                notes += check_single_labels(labels.values, len(labels.codes))
            return labels.values, labels.codes, notes
        if len(names) > 1 or types.is_boolean(columns[0].type):
            flags = np.nan_to_num(np.stack([self._numbers(name) for name in names], 1))
            if not np.isin(flags, (0, 1)).all():
                raise TableError(f"the columns {', '.join(names)} hold other values than 0 and 1.")
            classes, flags = names, flags == 1
        else:
            classes, flags = self._lists(names[0], config.label_separator)
        # A null is how a data set says "not labelled", and an empty list says "none".
        is_null = np.all([column.is_null().to_numpy(False) for column in columns], 0)
        is_unlabelled = is_null[:, None] & (config.empty_labels != "none")
        return classes, np.where(is_unlabelled, np.float32("nan"), flags), notes

    def text(self, name: str, role: str) -> Coded:
        name = self._named(name, role)
        coded = self._coded(self._table[name], name)
        if role == "group" and UNLABELLED in coded.codes:
            raise TableError(f"row {coded.codes.argmin()} has no group in the column {name}.")
        return coded

    def _named(self, name: str, role: str) -> str:
        found = headers.named(self._names, name) or headers.named(self._last_words(), name)
        if len(found) != 1:
            raise TableError(f"data.{role}_column={name} is not one of {', '.join(self._names)}.")
        return self._names[found[0]]

    def _last_words(self) -> list[str]:
        return [name.rpartition(".")[2] for name in self._names]

    def _guess(self, kind: str) -> list[str]:
        words = self._last_words()
        classes = [at for at, name in enumerate(self._names) if self._class_names(name)]
        if kind == NUMBERS:
            numeric = [
                at
                for at, column in enumerate(self._table.columns)
                if types.is_floating(column.type) or types.is_integer(column.type)
                if at not in classes and not headers.is_bookkeeping(words[at])
            ]
            found = [at for at in headers.usual(words, "measurement") if at in numeric] or numeric
        else:
            found = headers.usual(words, "label") or classes
        if len(found) != 1:
            raise TableError(
                f"name its labels with data.label_column, from {', '.join(self._names)}."
            )
        return [self._names[found[0]]]

    def _class_names(self, name: str) -> list[str]:
        """Those of a `ClassLabel`, or of a list of them."""
        feature = self._features.get(name)
        return list(getattr(getattr(feature, "feature", feature), "names", []))

    def _coded(self, values: Any, name: str) -> Coded:
        if classes := self._class_names(name):
            codes = values.fill_null(UNLABELLED).to_numpy().astype(np.int64)
            if codes.max(initial=0) >= len(classes):
                raise TableError(f"{name} holds the number {codes.max()}, which names no class.")
            return Coded(classes, codes.clip(UNLABELLED))
        if types.is_nested(values.type):
            raise TableError(f"the column {name} holds {values.type}, not text or numbers.")
        if types.is_dictionary(values.type):
            values = values.cast(values.type.value_type)
        distinct = compute.unique(values).drop_null()
        codes = compute.index_in(values, distinct).fill_null(UNLABELLED).to_numpy()
        return Coded(list(map(str, distinct.to_pylist())), codes.astype(np.int64))

    def _numbers(self, name: str) -> np.ndarray:
        try:
            numbers: np.ndarray = self._table[name].cast(pa.float32(), safe=False).to_numpy()
        except pa.ArrowException:
            raise TableError(f"the column {name} does not hold numbers.") from None
        if np.isinf(numbers).any():
            raise TableError(f"row {np.isinf(numbers).argmax()} of {name} is too large a number.")
        return numbers

    def _lists(self, name: str, separator: str | None) -> tuple[list[str], np.ndarray]:
        column = self._table[name]
        if not _is_list(column.type):
            cells = self._coded(column, name)
            lists = split_lists(cells.values, separator, bool(self._class_names(name)))
            classes, flags = multi_hot([*map(lists.__getitem__, cells.values), []])
            return classes, flags[cells.codes]
        labels = self._coded(compute.list_flatten(column), name)
        lengths = compute.list_value_length(column).fill_null(0).to_numpy()
        are_flags = {"0", "1", "0.0", "1.0", "True", "False"}.issuperset(labels.values)
        if are_flags and lengths.min() == lengths.max() > 1:  # a vector with a flag for each label
            is_set = np.array([value in ("1", "1.0", "True") for value in (*labels.values, "")])
            return list(map(str, range(lengths[0]))), is_set[labels.codes].reshape(len(lengths), -1)
        refuse_past(
            len(lengths) * len(labels.values), MAX_LABEL_CELLS, "pairs of an image and a label"
        )
        flags = np.zeros((len(lengths), len(labels.values) + 1), bool)
        flags[np.repeat(np.arange(len(lengths)), lengths), labels.codes] = True
        return labels.values, flags[:, :-1]  # the last column took the nulls


def _is_list(kind: Any) -> bool:
    return types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
