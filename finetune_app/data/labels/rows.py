"""The rows of one label file: each one's image, split, group and targets."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from finetune_app.config import DataConfig
from finetune_app.data.labels.columns import Columns, choose_columns
from finetune_app.data.labels.headers import plain
from finetune_app.data.labels.table import Table, TableError, read_table
from finetune_app.data.labels.targets import check_single_labels, read_targets
from finetune_app.data.layout import split_of
from finetune_app.data.samples import NUMBERS, ONE, SEVERAL, TEST, UNLABELLED, visible

_IS_VALID = {"true": "val", "1": "val", "false": "train", "0": "train"}


@dataclass(frozen=True)
class LabelRows:
    """A label file's columns, with an item for each row."""

    lines: list[int]
    files: list[str]
    splits: list[str] | None  # if the file says
    groups: list[str] | None
    classes: list[str]
    targets: np.ndarray
    ignored: np.ndarray  # whether `data.ignore_labels` leaves the row out
    warnings: list[str]
    notes: list[str]


def read_rows(
    path: Path, config: DataConfig, kind: str, split: str | None, known: Sequence[str] = ()
) -> LabelRows:
    """`split` is the one that the whole file stands for. `known` is as in `choose_columns`."""
    table = read_table(path, config)
    columns = choose_columns(table, config, kind, known)
    files, lines = _filled(table, columns.file, "file"), table.lines
    groups = None if columns.group is None else _groups(table, columns.group)
    splits = [split] * len(files) if split else _splits(table, columns)
    classes, targets = read_targets(table, columns, config, kind, known)

    skipped = set(map(visible, config.ignore_labels))
    ignored = np.zeros(len(files), bool)
    for column in columns.labels if kind != SEVERAL and not columns.are_flags else ():
        ignored |= [visible(cell) in skipped for cell in table.cells(column)]
    if kind == SEVERAL:
        targets = _with_unlabelled(table, columns, targets, splits, config)
    blank = np.isnan(targets).any(1) if kind == NUMBERS else targets == UNLABELLED
    for row in np.flatnonzero(blank & ~ignored) if kind != SEVERAL else ():
        if not (splits and splits[row] == TEST) and "" not in skipped:
            raise TableError(
                f"line {lines[row]} has no label: {str(table.rows[row][1])[:300]}. Fill it in, or "
                "leave such rows out with \"data.ignore_labels=['']\"."
            )

    warnings, notes = [], []
    if kind == ONE and not columns.are_flags:
        _refuse_open_quotes(table, table.cells(columns.labels[0]))
        if not (config.plain_labels or known):
            labels = [label for label in classes if label and visible(label) not in skipped]
            warnings = check_single_labels(labels, len(files))
    if not config.label_columns and (kind != ONE or not table.has_header or columns.are_flags):
        chosen = ", ".join(table.header[at] for at in columns.labels[:12])
        more = ", ..." if len(columns.labels) > 12 else ""
        notes = [
            f"The labels in {path.name} are from column(s) {chosen}{more} (data.label_column)."
        ]
    return LabelRows(lines, files, splits, groups, classes, targets, ignored, warnings, notes)


def _with_unlabelled(
    table: Table, columns: Columns, flags: np.ndarray, splits: list[str] | None, config: DataConfig
) -> np.ndarray:
    """NaN for the rows that nobody has labelled. Trained as "none", they would teach silence."""
    is_empty = np.array([list(map(bool, table.cells(at))) for at in columns.labels]).sum(0) == 0
    is_test = np.array(splits or "") == TEST
    awaits_answers = is_test & is_empty[np.broadcast_to(is_test, len(flags))].all()
    says_none = (~is_empty & ~flags.any(1)).any() or (
        columns.are_flags
        and any(
            cell and not flag
            for at, column in zip(columns.labels, flags.T, strict=True)
            for cell, flag in zip(table.cells(at), column, strict=True)
        )
    )
    meaning = "unlabelled" if "" in config.ignore_labels else config.empty_labels
    if meaning == "auto" and not says_none and (open_rows := is_empty & ~awaits_answers).any():
        raise TableError(
            f"{open_rows.sum()} row(s) have no label, the first on line "
            f"{table.lines[open_rows.argmax()]}. Set data.empty_labels=none if those images show "
            "none of the labels, or data.empty_labels=unlabelled if nobody has labelled them yet."
        )
    unlabelled = awaits_answers if meaning == "none" else is_empty
    return np.where(np.broadcast_to(unlabelled, len(flags))[:, None], np.float32("nan"), flags)


def _filled(table: Table, column: int, role: str) -> list[str]:
    cells = table.cells(column)
    if "" in cells:
        line, row = table.rows[cells.index("")]
        raise TableError(f"line {line} has no {role}: {str(row)[:300]}. Fill it in or delete it.")
    _refuse_open_quotes(table, cells)
    return cells


def _groups(table: Table, column: int) -> list[str]:
    """Two spellings of one patient would let it cross the split, and pandas writes 7 as 7.0."""
    cells = (unicodedata.normalize("NFKC", visible(c)) for c in _filled(table, column, "group"))
    return [re.sub(r"^(\d+)\.0$", r"\1", cell) for cell in cells]


def _refuse_open_quotes(table: Table, cells: list[str]) -> None:
    for line, cell in zip(table.lines, cells, strict=True):
        if "\n" in cell:
            raise TableError(f"line {line} opens a quote that runs on into the next lines.")


def _splits(table: Table, columns: Columns) -> list[str] | None:
    if columns.split is None:
        return None
    cells = table.cells(columns.split)
    words = _IS_VALID if plain(table.header[columns.split]) == "isvalid" else {}
    splits = {}
    for cell in dict.fromkeys(cells):
        if not (split := split_of(words.get(cell.lower(), visible(cell)))):
            raise TableError(
                f"the split on line {table.lines[cells.index(cell)]} is '{cell}', not train, val "
                "or test. Correct it, or set data.split_column to the right column or to none."
            )
        splits[cell] = split
    return [splits[cell] for cell in cells]
