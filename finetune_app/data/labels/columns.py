"""Decide which columns of a table hold the files, labels, splits and groups."""

import os
import posixpath
import re
from collections.abc import Callable, Container
from dataclasses import replace
from functools import cached_property
from itertools import product
from pathlib import Path
from statistics import fmean
from unicodedata import normalize
from urllib.parse import unquote

import numpy as np

from finetune_app.data.images.formats import EXTENSIONS, HEIC_EXTENSIONS
from finetune_app.data.labels.kind import Labels
from finetune_app.data.labels.table import (
    MOST_NAMED,
    Column,
    NoSuchColumn,
    Table,
    TableError,
    for_each,
    is_bookkeeping,
    only,
    plain,
)
from finetune_app.data.sources.folders import split_of
from finetune_app.data.sources.walk import Walker, find_masks
from finetune_app.data.text import is_flag, spelling, visible

# Find the images that the cells of a label file mean.


EXTENSION = rf"\.(?:{'|'.join(sorted(e[1:] for e in EXTENSIONS | HEIC_EXTENSIONS))})"
_IMAGE_NAME = re.compile(rf"[^,;\t]+{EXTENSION}", re.I)
_ENDING = re.compile(rf"{EXTENSION}$", re.I)

_Parts = tuple[str, ...]
_Spelling = Callable[[str], _Parts]


def is_image_name(cell: str) -> bool:
    return bool(_IMAGE_NAME.fullmatch(cell))


def split_in(path: str) -> str:
    """The split that one of its folders stands for, if any does."""
    return next(filter(None, map(split_of, path.split("/")[:-1])), "")


class Locator:
    """A cell fits an image if, in some spelling, the one is the end of the other."""

    def __init__(self, root: Path, walker: Walker, lists_all: bool = True) -> None:
        """Without `lists_all`, the root is walked only for a cell that is no file's path."""
        self._root, self._walker, self._lists_all = root, walker, lists_all
        self._indexes: dict[tuple[_Spelling, bool, int], dict[_Parts, list[str]]] = {}

    @cached_property
    def _images(self) -> dict[str, None]:
        """In order. Walked at the first use, so that a fault in the table shows at once."""
        names = list(self._walker.names(self._root))
        return dict.fromkeys(name for name in names if name not in self._walker.broken_links)

    @cached_property
    def masks(self) -> set[str]:
        return find_masks(self._root, list(self._images))[0]

    def unlisted(self, listed: Container[str]) -> list[str]:
        """None where all rows gave absolute paths: the root may then be any folder, and huge."""
        return [image for image in vars(self).get("_images", ()) if image not in listed]

    def exactly(self, cell: str, folder: str = "") -> list[str]:
        """The paths from the root that the cell could mean. `folder` is tried first."""
        path = _path(cell)
        for candidate in (posixpath.join(folder, path), path):
            if self._lists_all and not os.path.isabs(candidate) and candidate in self._images:
                return [candidate]
        if os.path.isfile(whole := os.path.join(self._root.absolute(), path)):
            base = self._root.absolute()
            if not Path(whole).is_relative_to(base):  # `..` leaves a linked root through its target
                base = self._root.resolve()
            return [Path(os.path.relpath(whole, base)).as_posix()]
        return self._fitting(path, _parts) or self._fitting(path, _unpadded)

    def loosely(self, cell: str) -> list[str]:
        """After a tool changed extensions or folders, or put a prefix before the names.

        Only for a column of which no cell fits exactly: one odd row rather means a lost file.
        """
        path = _ENDING.sub("", _path(cell))
        found = self._fitting(path, _parts) or self._fitting(path, _words)
        # train/1.jpg is never test/1.jpg.
        return [image for image in found if len({"", split_in(path), split_in(image)}) < 3]

    def excludes(self, cell: str) -> bool:
        """Whether `data.exclude` takes a row's image, which the row may name by an id alone."""
        globs = self._walker.excluded
        is_lost = bool(globs.patterns) and cell not in self._images
        return globs.fit(_path(cell)) or (is_lost and any(map(globs.fit, self._all.exactly(cell))))

    @cached_property
    def _all(self) -> "Locator":
        return Locator(self._root, Walker())

    def _fitting(self, path: str, spelling: _Spelling) -> list[str]:
        parts, has_extension = spelling(path), bool(_ENDING.search(path))
        whole = self._index(spelling, has_extension, 0)
        found = whole.get(parts) or self._index(spelling, has_extension, len(parts)).get(parts)
        endings = (whole.get(parts[start:]) for start in range(1, len(parts)))
        return (found or next(filter(None, endings), [])) if parts else []

    def _index(self, spelling: _Spelling, extension: bool, length: int) -> dict[_Parts, list[str]]:
        """The images by their last `length` parts, or with 0 by all."""
        if not (index := self._indexes.setdefault((spelling, extension, length), {})):
            for image in self._images:
                parts = spelling(image if extension else _ENDING.sub("", image))
                index.setdefault(parts[-length:], []).append(image)
        return index


def _path(cell: str) -> str:
    """Label Studio names a file by an address, such as /data/local-files/?d=photos/a%20b.jpg."""
    is_address = "://" in cell or "/?d=" in cell or cell.startswith("/data/upload/")
    return (unquote(re.sub(r"^.*/\?d=|\?.*", "", cell)) if is_address else cell).replace("\\", "/")


def _parts(path: str) -> _Parts:
    return tuple(part for part in visible(path).casefold().split("/") if part not in ("", "."))


def _unpadded(path: str) -> _Parts:
    """A spreadsheet turns the id 007 into 7, and pandas into 7.0."""
    return _parts(re.sub(r"(^|/)0+(?=\d+(\.\w+)?$)", r"\1", path.removesuffix(".0")))


def _words(path: str) -> _Parts:
    name = re.sub(r"^([^\W\d]+)(\d+)$", r"\1 \2", "".join(_unpadded(path)[-1:]))  # img007
    return tuple(word.lstrip("0") for word in re.findall(r"[^\W_]+", name))


# Decide which columns of a table hold the files, labels, splits and groups.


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
