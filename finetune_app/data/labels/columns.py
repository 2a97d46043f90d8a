"""Decide which columns of a table hold the files, labels, splits and groups."""

from collections.abc import Sequence
from dataclasses import dataclass

from finetune_app.config import DataConfig
from finetune_app.data.labels import headers
from finetune_app.data.labels.lists import are_flags
from finetune_app.data.labels.numbers import is_numeric
from finetune_app.data.labels.table import Table, TableError, is_image_name
from finetune_app.data.layout import split_of
from finetune_app.data.samples import NUMBERS, ONE, SEVERAL, visible

NO_COLUMN, FROM_FOLDERS = "none", "folders"


@dataclass(frozen=True)
class Columns:
    """Places in a table's header."""

    file: int
    labels: list[int]
    are_flags: bool  # each label column is named after a label, and holds yes or no
    split: int | None
    group: int | None


def choose_columns(table: Table, config: DataConfig, kind: str, known: Sequence[str]) -> Columns:
    """`known` are a model's classes, or the training file's. They tell which column is meant."""
    split_name = None if config.split_column in (NO_COLUMN, FROM_FOLDERS) else config.split_column
    file, split, group = (
        _given(table, name, role) if name else None
        for role, name in (
            ("file", config.file_column),
            ("split", split_name),
            ("group", config.group_column),
        )
    )
    labels = [_given(table, name, "label") for name in config.label_columns]

    def taken() -> list[int]:
        return [at for at in (file, split, group, *labels) if at is not None]

    if file is None:
        file = _file_column(table, taken())
    if not config.split_column:
        split = _only(table, headers.usual(table.header, "split", taken()), "split")
    if not (config.split_column or table.has_header):
        others = (at for at in range(len(table.header)) if at not in taken())
        splits = [at for at in others if all(map(split_of, table.cells(at)))]
        split = _only(table, splits, "split") if len(table.header) > 2 else None
    free = [at for at in range(len(table.header)) if at not in taken()]
    if not labels and table.has_header:
        labels = _known_columns(table, free, kind, known) or _named_labels(table, free, kind)
    elif not labels:
        labels = _unnamed_labels(table, [at for at in free if at > file] or free, kind)
    if not labels:
        wanted = "holds numbers" if kind == NUMBERS else "has a usual name for labels"
        raise TableError(
            f"no column {wanted} among {str(table.header)[:300]}. Name it with data.label_column."
        )
    flags = kind != NUMBERS and all(are_flags(["0", *table.cells(at)]) for at in labels)
    is_one_flag = kind == SEVERAL and not headers.usual([table.header[labels[0]]], "label")
    flags = flags and (len(labels) > 1 or (is_one_flag and table.has_header))
    if kind == ONE and len(labels) > 1 and not flags:
        raise TableError("several label columns call for task=multi_label or task=regression.")
    return Columns(file, labels, flags, split, group)


def _given(table: Table, name: str, role: str) -> int:
    found = _only(table, headers.named(table.header, name), role)
    if found is not None:
        return found
    if not table.has_header:
        raise TableError(
            f"it has no header, so give data.{role}_column as a number from 1 to "
            f"{len(table.header)}, not as {name}."
        )
    raise TableError(f"data.{role}_column={name} is not among {str(table.header)[:300]}.")


def _only(table: Table, columns: list[int], role: str) -> int | None:
    if len(columns) > 1:
        rivals = " and ".join(f"'{table.header[column]}'" for column in columns)
        raise TableError(f"{rivals} could each be the {role} column. Set data.{role}_column.")
    return columns[0] if columns else None


def _file_column(table: Table, taken: list[int]) -> int:
    first_row = table.rows[0][1]
    images = [at for at, cell in enumerate(first_row) if is_image_name(cell) and at not in taken]
    if not table.has_header:
        return images[0] if images else 0
    by_name = headers.usual(table.header, "file", taken)
    # An `id` beside a column of file names is a row number.
    is_vague = len(by_name) == 1 and headers.plain(table.header[by_name[0]]) == "id"
    found = _only(table, (images if is_vague and len(images) == 1 else by_name) or images, "file")
    if found is None:
        raise TableError(
            f"no column of {str(table.header)[:300]} names files. Set data.file_column."
        )
    return found


def _known_columns(table: Table, free: list[int], kind: str, known: Sequence[str]) -> list[int]:
    classes = set(map(visible, known))
    by_name = [at for at in free if visible(table.header[at]) in classes]
    if len(by_name) > (kind != NUMBERS):
        return by_name
    if kind == NUMBERS or not known or headers.usual(table.header, "label"):
        return []
    holding = [at for at in free if classes & set(map(visible, table.cells(at)[:1000]))]
    return holding if len(holding) == 1 else []


def _named_labels(table: Table, free: list[int], kind: str) -> list[int]:
    others = [at for at in range(len(table.header)) if at not in free]
    content = [at for at in free if not headers.is_bookkeeping(table.header[at])]
    numeric = [at for at in content if is_numeric(table.cells(at))]
    if kind == NUMBERS:
        usual = [at for at in headers.usual(table.header, "measurement", others) if at in numeric]
        return usual if len(usual) == 1 else numeric

    usual = headers.usual(table.header, "label", others)
    flags = [at for at in content if are_flags(table.cells(at))]
    if len(flags) > 1 and (not usual or (kind == SEVERAL and set(usual) <= set(flags))):
        return flags
    if (label := _only(table, usual, "label")) is not None:
        return [label]
    if kind == SEVERAL:
        return content if len(content) == 1 else []
    if numeric and len(numeric) == len(content):
        raise TableError(
            f"no column has a usual name for labels, and '{table.header[numeric[0]]}' holds "
            "numbers. For measurements use task=regression; for classes, set data.label_column."
        )
    return []


def _unnamed_labels(table: Table, free: list[int], kind: str) -> list[int]:
    if kind == NUMBERS:
        return [at for at in free if is_numeric(table.cells(at))]
    is_ragged = len({len(cells) for _, cells in table.rows if len(cells) > 1}) > 1
    if len(free) > 1 and all(are_flags(table.cells(at)) for at in free) and kind == SEVERAL:
        return free
    if is_ragged and kind == ONE and table.delimiter == " ":
        raise TableError(
            "its lines hold different numbers of words. For several labels an image use "
            "task=multi_label; else put quotes around labels that hold spaces."
        )
    are_words = len(free) > 1 and not any(is_numeric(table.cells(at)) for at in free[:2])
    if are_words and table.delimiter == " " and not is_ragged:
        words = " ".join(table.cells(at)[0] for at in free)
        raise TableError(
            f"'{words}' could be one label or several columns. Put quotes around labels that hold "
            "spaces, or give data.label_column as a number."
        )
    return free if is_ragged and kind == SEVERAL else free[:1]
