"""Decide which columns of a table hold the files, labels, splits and groups."""

from collections.abc import Callable
from dataclasses import replace
from itertools import product
from statistics import fmean
from unicodedata import normalize

import numpy as np

from finetune_app.data.labels.cells import is_flag
from finetune_app.data.labels.headers import is_bookkeeping, plain
from finetune_app.data.labels.kind import Labels
from finetune_app.data.labels.locate import Locator, is_image_name
from finetune_app.data.labels.table import (
    MOST_NAMED,
    Column,
    NoSuchColumn,
    Table,
    TableError,
    for_each,
    only,
)
from finetune_app.data.layout import split_of
from finetune_app.data.text import spelling, visible

NO_COLUMN, FROM_FOLDERS = "none", "folders"
_CELLS_TRIED = 200
_IS_VALID = {"true": "val", "1": "val", "false": "train", "0": "train"}


class Roles:
    """Gives out a table's columns, each for one role. Those that the user names go first."""

    def __init__(self, table: Table) -> None:
        self._table, self._free, config = table, table, table.config
        self._names = ", ".join(table.header)[:300]
        is_named = config.split_column not in (NO_COLUMN, FROM_FOLDERS)
        self._file = self._given("file", config.file_column)
        self._split = self._given("split", config.split_column if is_named else None)
        self.group = self._given("group", config.group_column)
        self._labels = [c for name in config.label_columns for c in self._given("label", name)]

    def _given(self, role: str, name: str | None) -> list[Column]:
        found = self._table.named(name) if name else []
        if name and not found:
            key = f"{role}_column"
            raise NoSuchColumn(key, f"data.{key}={name} is not one of {self._names}.")
        return self._take(role, found)

    def _take(self, role: str, found: list[Column]) -> list[Column]:
        self._free = replace(self._free, columns=[c for c in self._free.columns if c not in found])
        return only(role, found)

    def file(self, locator: Locator) -> Column:
        self._file = self._file or self._take("file", _on_disk(self._free, locator))
        column = (self._file or self._table.columns)[0]
        conventions = self._table.conventions
        if conventions.file_column is None:
            conventions.file_column = column.name
            conventions.has_header = self._table.has_header
        return column

    def split(self, in_full: Callable[[Column], Column] = lambda column: column) -> list[Column]:
        """`in_full` gives all rows of a column, where the table has only the first."""
        if self._table.config.split_column:
            return self._split
        named = [column for column in self._free.usual("split") if not _is_origin(in_full(column))]
        likely = [column for column in self._free.columns if all(map(split_of, column.cells))]
        likely = [column for column in likely if all(map(split_of, in_full(column).cells))]
        dividing = [column for column in likely if len(in_full(column).cells) > 1]
        return self._take("split", named or dividing or likely)

    def labels(self, kind: type[Labels]) -> Table:
        """The table with just the label columns."""
        table = self._table
        free = [column for column in self._free.columns if not is_bookkeeping(column.name)]
        free = [column for column in free if column.is_declared] or free
        among = replace(table, columns=free)
        if not table.has_header:  # labels follow their file
            later = [column for column in free if int(column.name) > int(self._file[0].name)]
            among = replace(table, columns=later or free)
        conventions = table.conventions
        found = self._labels or _as_before(replace(table, columns=free)) or _known(among, kind)
        is_guess = not found
        if not (found := found or kind.guess_columns(among)):
            likely = [column for column in free if column.is_likely]
            raise TableError(kind.no_column.format(self._names) + for_each(likely))
        unread = [column for column in free if column not in found and any(column.cells)]
        if is_guess and not table.has_header:
            _refuse_rivals(found, unread, self._file[0], kind)
        note = f"The labels are from column(s) {_names(found)} (data.label_column)."
        if table.has_header and not self._labels:
            if table.is_addition:
                new = [c for c in unread if c.name not in conventions.unread_columns]
                _refuse_lost_labels(among, kind, found, new)
            elif len(found) == 1 and not (kind.are_lists or kind.has_numbers):
                # Flags beside a class mostly repeat it.
                others = [c for c in unread if c.is_likely and c.share(is_flag) < 1]
                note += for_each(found + others)
        table.notes.append(note + f" Not read: {_names(unread)}." * bool(table.known and unread))
        if not table.known:
            conventions.label_column = found[0].name if len(found) == 1 else None
            conventions.unread_columns = [column.name for column in unread]
        return replace(table, columns=found)


def read_groups(column: Column) -> np.ndarray:
    """Two spellings of one patient would let it cross the split."""
    return column.map(lambda cell: spelling(normalize("NFKC", cell)))


def read_splits(column: Column) -> np.ndarray:
    words = _IS_VALID if plain(column.name) == "isvalid" else {}
    splits = {cell: split_of(words.get(cell.lower(), visible(cell))) for cell in column.cells}
    problem = "not train, val or test. Set data.split_column to the right column, or to none."
    column.refuse(lambda cell: not splits[cell], problem)
    return column.map(splits.get)


def _names(columns: list[Column]) -> str:
    return ", ".join(c.name for c in columns[:MOST_NAMED]) + ", ..." * (len(columns) > MOST_NAMED)


def _is_origin(column: Column) -> bool:
    """`dataset` and `subset` often say where a row is from."""
    is_vague = plain(column.name.rpartition(".")[2]) in ("dataset", "subset")
    return is_vague and not (column.is_numeric or any(map(split_of, column.cells)))


def _refuse_rivals(
    found: list[Column], unread: list[Column], file: Column, kind: type[Labels]
) -> None:
    """Without a header, nothing tells a class from the corner of a box."""
    first = found[0]

    def fits(column: Column) -> bool:
        repeats = len(column.cells) < len(column.codes)
        is_row_id = not repeats and int(column.name) < int(file.name)
        is_other_name = repeats and np.array_equal(column.codes, first.codes)
        if is_row_id or is_other_name or len(column.cells) == 1:
            return False
        return (column.is_likely or first.is_numeric) if kind.has_classes else column.is_numeric

    if rivals := list(filter(fits, unread)):
        columns = sorted([*found, *rivals], key=lambda column: int(column.name))[:MOST_NAMED]
        examples = ", ".join(f"{column.name} ('{column.cells[0][:40]}')" for column in columns)
        raise TableError(
            f"it has no header, and the labels could be in the columns {examples}. Set "
            "data.label_column to the right number, or add a header."
        )


def _refuse_lost_labels(
    table: Table, kind: type[Labels], found: list[Column], unread: list[Column]
) -> None:
    """Going by the earlier labels would pass over a new column of labels, or a misspelt one."""
    alone, lacks_some = kind.guess_columns(table), len(found) < len(kind.headers(table.known))
    known, labelled = set(table.known), replace(table, columns=found).map(bool, bool).any(1)

    def holds_labels(column: Column) -> bool:
        fills_gaps = column.share(known.__contains__) and not column.map(bool, bool)[labelled].any()
        return bool(lacks_some or column in alone or column.name in known or fills_gaps)

    if lost := list(filter(holds_labels, unread)):
        raise TableError(
            f"the earlier labels are in {_names(found)}, so those in {_names(lost)} would not be "
            "used. Correct the header, add the column to the first label file too, or delete it. "
            "If it holds no labels, name the columns that do in data.label_column."
        )


def _on_disk(table: Table, locator: Locator) -> list[Column]:
    """The columns that fit the most images. Their names only settle a tie."""
    free = table.columns
    names = [column for column in free if column.share(is_image_name) > 0.5]
    before = table.named(str(table.conventions.file_column)) if _is_alike(table) else []
    likely = names or before or table.usual("file")
    # Row numbers and grades would fit 0.jpg, 1.jpg and so on by chance.
    least = max((len(column.cells) / 2 for column in likely), default=0)
    ids = [c for c in free if c in (likely or free) or (len(c.cells) >= least and not _counts(c))]
    for among, find in product((names, ids), (locator.exactly, locator.loosely)):
        tried = {c: c.cells[:: 1 + len(c.cells) // _CELLS_TRIED] for c in among}
        hits = {c: len(c.cells) * fmean(bool(find(cell)) for cell in tried[c]) for c in among}
        if best := [column for column in among if 2 * hits[column] > max(hits.values())]:
            usual = replace(table, columns=best).usual("file")
            usual = [column for column in best if column in before] or usual
            best = usual or [column for column in best if not _counts(column)] or best
            answers = {str([find(cell) for cell in tried[column]]) for column in best}
            return best if len(answers) > 1 else best[:1]
    return (likely or free)[:1]


def _counts(column: Column) -> bool:
    """Whether it just numbers the rows."""
    return all(c == str(n) for n, c in enumerate(column.cells, int(column.cells[0] == "1")))


def _is_alike(table: Table) -> bool:
    """Whether its columns are named in the same way as those of the first label file."""
    return table.has_header == table.conventions.has_header


def _as_before(table: Table) -> list[Column]:
    """The column that held the labels of the first label file."""
    name = table.conventions.label_column
    columns = only("label", table.named(name)) if name and _is_alike(table) else []
    # Without a header, further columns may hold further labels.
    return columns if table.has_header or table.conventions.unread_columns else []


def _known(table: Table, kind: type[Labels]) -> list[Column]:
    """The columns that are named for the known classes, or the one that holds them."""
    if not table.has_header:
        return []
    if headers := kind.headers(table.known):
        return list(dict.fromkeys(column for name in headers for column in table.named(name)))
    classes = set(map(visible, table.known))
    by_name = [column for column in table.columns if visible(column.name) in classes]
    holding = [c for c in table.columns if c.share(lambda cell: visible(cell) in classes)]
    if len(by_name) > 1:  # as in training, a usual name outranks flags beside it
        usual = [c for c in table.usual("label") if c in holding and c not in by_name]
        return only("label", usual) or by_name
    return holding if len(holding) == 1 and not table.usual("label") else []
