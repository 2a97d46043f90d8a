"""Decide which columns of a table hold the files, labels, splits and groups."""

from collections.abc import Sequence
from itertools import product
from statistics import fmean

from finetune_app.config import DataConfig
from finetune_app.data.labels import headers
from finetune_app.data.labels.flags import is_flag
from finetune_app.data.labels.locate import Locator, is_image_name
from finetune_app.data.labels.numbers import number_and_unit
from finetune_app.data.labels.table import Column, Table, TableError
from finetune_app.data.layout import split_of
from finetune_app.data.outputs import spans
from finetune_app.data.samples import COLUMNS, NUMBERS, ONE, SEVERAL, visible

NO_COLUMN, FROM_FOLDERS = "none", "folders"
_CELLS_TRIED, _MOST_NAMED = 200, 12


class Roles:
    """Gives out a table's columns, each for one role. Those that the user names go first."""

    def __init__(self, table: Table, config: DataConfig) -> None:
        self._table, self._config, self._free = table, config, table.columns
        self._names = ", ".join(column.name for column in table.columns)[:300]
        self.notes: list[str] = []
        is_named = config.split_column not in (NO_COLUMN, FROM_FOLDERS)
        self._file = self._given("file", config.file_column)
        self._split = self._given("split", config.split_column if is_named else None)
        self.group = self._given("group", config.group_column)
        self._labels = [c for name in config.label_columns for c in self._given("label", name)]

    def _given(self, role: str, name: str | None) -> list[Column]:
        found = headers.named([column.name for column in self._table.columns], name) if name else []
        if name and not found:
            raise TableError(f"data.{role}_column={name} is not one of {self._names}.")
        return self._take(role, [self._table.columns[at] for at in found])

    def _take(self, role: str, found: list[Column]) -> list[Column]:
        if len(found) > 1:
            rivals = " and ".join(f"'{column.name}'" for column in found)
            both = _for_each(found) if role == "label" else ""
            raise TableError(
                f"{rivals} could each be the {role} column. Set data.{role}_column.{both}"
            )
        self._free = [column for column in self._free if column not in found]
        return found

    def file(self, locator: Locator) -> Column:
        self._file = self._file or self._take("file", _on_disk(self._free, locator))
        return (self._file or self._table.columns)[0]

    def split(self) -> list[Column]:
        if self._config.split_column:
            return self._split
        found = [column for column in self._free if all(map(split_of, column.cells))]
        return self._take("split", _usual("split", self._free) or found)

    def labels(self, kind: str, known: Sequence[str] = ()) -> list[Column]:
        """`known` are a model's classes, or the training file's. They tell which are meant."""
        free = [column for column in self._free if not headers.is_bookkeeping(column.name)]
        free = [column for column in free if column.is_declared] or free
        found = self._labels or _known(free, kind, known if self._table.has_header else ())
        if not (found := found or self._guessed(free, kind)):
            wanted = "holds numbers" if kind == NUMBERS else "has a usual name for labels"
            advice = ", or use task=regression for measurements" if kind == ONE else ""
            raise TableError(
                f"no column {wanted}: {self._names}. Set data.label_column{advice}."
                + _for_each(_likely(free))
            )
        names = ", ".join(column.name for column in found[:_MOST_NAMED])
        names += ", ..." * (len(found) > _MOST_NAMED)
        is_open = kind == ONE and len(found) == 1 and not self._labels and self._table.has_header
        # Flags beside a class mostly repeat it.
        others = [c for c in _likely(free) if is_open and c not in found and c.share(is_flag) < 1]
        # A new flag or a misspelt name would otherwise vanish.
        unread = [c.name for c in free if known and kind != ONE and c not in found and any(c.cells)]
        self.notes.append(
            f"The labels are from column(s) {names} (data.label_column)."
            + f" Not read: {', '.join(unread[:_MOST_NAMED])}." * bool(unread)
            + _for_each(others and found + others)
        )
        return found

    def _guessed(self, free: list[Column], kind: str) -> list[Column]:
        if not self._table.has_header:
            free = [column for column in free if int(column.name) > int(self._file[0].name)] or free
        if kind == COLUMNS:
            return _likely(free)
        numeric = [column for column in free if column.share(number_and_unit) >= 0.5]
        if kind == NUMBERS:
            return usual if len(usual := _usual("measurement", numeric)) == 1 else numeric
        flags, usual = [c for c in free if c.share(is_flag) >= 0.8], _usual("label", free)
        if self._table.has_header or (flags == free and kind == SEVERAL):
            if len(flags) > 1 and (not usual or (kind == SEVERAL and set(usual) <= set(flags))):
                return flags
            is_only = len(free) == 1 and (kind == SEVERAL or free[0].is_declared or not numeric)
            return self._take("label", usual) or (free if is_only else [])
        # Without a header it is the first column, and rows of different lengths are lists.
        rows = list(zip(*(column.map() for column in free), strict=True))
        is_ragged = len({sum(map(bool, row)) for row in rows} - {0}) > 1
        if is_ragged and kind == SEVERAL:
            return free
        are_words = is_ragged or not set(free[:2]) & set(numeric)
        if len(free) > 1 and self._table.delimiter == " " and are_words:
            raise TableError(
                f"'{max(map(' '.join, rows), key=len)[:200]}' could be one label or several. Put "
                "quotes around it, give data.label_column as a number, or use task=multi_label."
            )
        return free[:1]


def _likely(free: list[Column]) -> list[Column]:
    """Those that could hold labels: numbers, or text that repeats. Notes and names do not."""

    def repeats(column: Column) -> bool:
        return 2 * sum(map(bool, column.cells)) <= column.map(bool, bool).sum()

    varied = (column for column in free if sum(map(bool, column.cells)) > 1)
    return [c for c in varied if c.is_declared or repeats(c) or c.share(number_and_unit) >= 0.8]


def _for_each(columns: list[Column]) -> str:
    command = headers.multi_output_command([column.name for column in columns[:_MOST_NAMED]])
    return f" To learn several columns in one model: {command}" if len(columns) > 1 else ""


def _usual(role: str, among: list[Column]) -> list[Column]:
    return [among[at] for at in headers.usual([column.name for column in among], role)]


def _on_disk(free: list[Column], locator: Locator) -> list[Column]:
    """The columns that fit the most images. Their names only settle a tie."""
    names = [column for column in free if column.share(is_image_name) > 0.5]
    likely = names or _usual("file", free)
    # Row numbers and grades would fit 0.jpg, 1.jpg and so on by chance.
    least = max((len(column.cells) / 2 for column in likely), default=0)
    ids = [c for c in free if c in (likely or free) or (len(c.cells) >= least and not _counts(c))]
    for among, find in product((names, ids), (locator.exactly, locator.loosely)):
        tried = {c: c.cells[:: 1 + len(c.cells) // _CELLS_TRIED] for c in among}
        hits = {c: len(c.cells) * fmean(bool(find(cell)) for cell in tried[c]) for c in among}
        if best := [column for column in among if 2 * hits[column] > max(hits.values())]:
            best = _usual("file", best) or [c for c in best if not _counts(c)] or best
            answers = {str([find(cell) for cell in tried[column]]) for column in best}
            return best if len(answers) > 1 else best[:1]
    return (likely or free)[:1]


def _counts(column: Column) -> bool:
    """Whether it just numbers the rows."""
    return all(c == str(n) for n, c in enumerate(column.cells, int(column.cells[0] == "1")))


def _known(free: list[Column], kind: str, known: Sequence[str]) -> list[Column]:
    if kind == COLUMNS:
        names = [column.name for column in free]
        return [free[at] for name in spans(known) for at in headers.named(names, name)]
    classes = set(map(visible, known))
    by_name = [column for column in free if visible(column.name) in classes]
    if len(by_name) > (kind != NUMBERS):
        return by_name
    holding = [column for column in free if column.share(lambda cell: visible(cell) in classes)]
    return holding if len(holding) == 1 and not _usual("label", free) else []
