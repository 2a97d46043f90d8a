"""Decide which columns of a table hold the files, labels, splits and groups.

The file column is the one whose cells fit the images on disk, so `Locator` is here too.
"""

import os
import posixpath
import re
from collections.abc import Callable, Container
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
    MAX_COLUMNS_NAMED,
    Column,
    NoSuchColumn,
    Table,
    TableError,
    at_most_one,
    is_bookkeeping,
    multi_output_hint,
    plain,
)
from finetune_app.data.sources.folders import split_of
from finetune_app.data.sources.walk import Walker, find_masks
from finetune_app.data.text import is_flag, spelling, visible

# The values of data.split_column that name no column.
NO_COLUMN = "none"
FROM_FOLDERS = "folders"

_SUFFIXES = sorted(suffix[1:] for suffix in EXTENSIONS | HEIC_EXTENSIONS)
EXTENSION = rf"\.(?:{'|'.join(_SUFFIXES)})"
_IMAGE_NAME = re.compile(rf"[^,;\t]+{EXTENSION}", re.I)
_ENDING = re.compile(rf"{EXTENSION}$", re.I)

_MAX_CELLS_TRIED = 200  # of each column, in the search for the file column
_IS_VALID_SPLITS = {"true": "val", "1": "val", "false": "train", "0": "train"}  # fastai's column

_Parts = tuple[str, ...]
_Splitter = Callable[[str], _Parts]


class Roles:
    """Gives out a table's columns, each for one role. Those that the user names go first.

    A role's columns are a list, which is empty if no column has that role.
    """

    def __init__(self, table: Table) -> None:
        config = table.config
        self._table = table
        self._free = table  # with the columns that have no role yet
        self._header_text = ", ".join(table.header)[:300]

        self._file = self._take_named("file", config.file_column)
        self._split: list[Column] = []
        if config.split_column not in (NO_COLUMN, FROM_FOLDERS):
            self._split = self._take_named("split", config.split_column)
        self.group = self._take_named("group", config.group_column)
        self._labels: list[Column] = []
        for name in config.label_columns:
            self._labels += self._take_named("label", name)

    def file(self, locator: "Locator") -> Column:
        if not self._file:
            self._file = self._take("file", _guess_file_columns(self._free, locator))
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
        by_name = [c for c in self._free.usual("split") if not _holds_origins(in_full(c))]
        by_cells = [c for c in self._free.columns if _holds_splits(c) and _holds_splits(in_full(c))]
        dividing = [column for column in by_cells if len(in_full(column).cells) > 1]
        return self._take("split", by_name or dividing or by_cells)

    @property
    def has_more_columns(self) -> bool:
        """Whether any column could hold labels, once the other roles are given out."""
        names = (column.name for column in self._free.columns)
        return bool(self._labels) or any(name not in ("", "index") for name in names)

    def labels(self, kind: type[Labels]) -> Table:
        """The table with just the label columns. Ask for the other roles first."""
        table = self._table
        free = [column for column in self._free.columns if not is_bookkeeping(column.name)]
        free = [column for column in free if column.is_declared] or free
        candidates = table.with_columns(free)
        if not table.has_header:  # labels follow their file
            later = [column for column in free if int(column.name) > int(self._file[0].name)]
            candidates = table.with_columns(later or free)

        chosen = (
            self._labels
            or _label_column_of_first_file(table.with_columns(free))
            or _columns_of_known_classes(candidates, kind)
        )
        is_guess = not chosen
        if is_guess:
            chosen = kind.guess_columns(candidates)
        if not chosen:
            hint = multi_output_hint([column for column in free if column.may_hold_labels])
            raise TableError(kind.no_column_message.format(self._header_text) + hint)
        has_a_column_each = len(chosen) > 1 or bool(kind.headers(table.known))
        if table.may_add_outputs and has_a_column_each and not self._labels:
            guessed = kind.guess_columns(candidates)
            passed_over = table.conventions.unread_columns  # in the model's first file
            chosen += [c for c in guessed if c not in chosen and c.name not in passed_over]

        unread = [column for column in free if column not in chosen and any(column.cells)]
        if is_guess and not table.has_header:
            _refuse_rivals(chosen, unread, self._file[0], kind)
        if table.is_addition and table.has_header and not self._labels:
            _refuse_lost_labels(candidates, kind, chosen, unread)
        table.notes.append(self._note_on_labels(kind, chosen, unread))
        if not table.known:
            table.conventions.label_column = chosen[0].name if len(chosen) == 1 else None
            table.conventions.unread_columns = [column.name for column in unread]
        return table.with_columns(chosen)

    def _note_on_labels(
        self, kind: type[Labels], chosen: list[Column], unread: list[Column]
    ) -> str:
        table = self._table
        note = f"The labels are from column(s) {_names(chosen)} (data.label_column)."
        is_one_class = len(chosen) == 1 and not (kind.are_lists or kind.has_numbers)
        if is_one_class and table.has_header and not (self._labels or table.is_addition):
            # Flags beside a class mostly repeat it.
            others = [c for c in unread if c.may_hold_labels and c.share(is_flag) < 1]
            note += multi_output_hint(chosen + others)
        if table.known and unread:
            note += f" Not read: {_names(unread)}."
        return note

    def _take_named(self, role: str, name: str | None) -> list[Column]:
        if not name:
            return []
        columns = self._table.named(name)
        if not columns:
            key = f"{role}_column"
            raise NoSuchColumn(key, f"data.{key}={name} is not one of {self._header_text}.")
        return self._take(role, columns)

    def _take(self, role: str, columns: list[Column]) -> list[Column]:
        self._free = self._free.with_columns(c for c in self._free.columns if c not in columns)
        return at_most_one(role, columns)


# Splits and groups


def read_groups(column: Column) -> np.ndarray:
    """Each row's group in one spelling, as two spellings would let a patient cross the split."""
    return column.map(lambda cell: spelling(normalize("NFKC", cell)))


def read_splits(column: Column) -> np.ndarray:
    words = _IS_VALID_SPLITS if plain(column.name) == "isvalid" else {}
    splits = {cell: split_of(words.get(cell.lower(), visible(cell))) for cell in column.cells}
    problem = "not train, val or test. Set data.split_column to the right column, or to none."
    column.refuse(lambda cell: not splits[cell], problem)
    return column.map(splits.get)


def split_in(path: str) -> str:
    """The split that the outermost of its folders stands for, or "" if none does."""
    for folder in path.split("/")[:-1]:
        if split := split_of(folder):
            return split
    return ""


def _holds_splits(column: Column) -> bool:
    return all(map(split_of, column.cells))


def _holds_origins(column: Column) -> bool:
    """`dataset` and `subset` often say where a row is from."""
    is_vague = plain(column.name.rpartition(".")[2]) in ("dataset", "subset")
    return is_vague and not (column.is_numeric or any(map(split_of, column.cells)))


# The label columns


def _label_column_of_first_file(table: Table) -> list[Column]:
    name = table.conventions.label_column
    if not name or not _is_named_like_first_file(table):
        return []
    columns = at_most_one("label", table.named(name))
    # Without a header, further columns may hold further labels.
    return columns if table.has_header or table.conventions.unread_columns else []


def _is_named_like_first_file(table: Table) -> bool:
    return table.has_header == table.conventions.has_header


def _columns_of_known_classes(table: Table, kind: type[Labels]) -> list[Column]:
    """The columns that are named for the known classes, or the one that holds them."""
    if not table.has_header:
        return []
    if headers := kind.headers(table.known):
        return list(dict.fromkeys(column for name in headers for column in table.named(name)))
    classes = {visible(name) for name in table.known}
    by_name = [column for column in table.columns if visible(column.name) in classes]
    by_cells = [c for c in table.columns if c.share(lambda cell: visible(cell) in classes)]
    if len(by_name) > 1:  # as in training, a usual name outranks flags beside it
        label_columns = [c for c in table.usual("label") if c in by_cells and c not in by_name]
        return at_most_one("label", label_columns) or by_name
    return by_cells if len(by_cells) == 1 and not table.usual("label") else []


def _refuse_rivals(
    chosen: list[Column], unread: list[Column], file: Column, kind: type[Labels]
) -> None:
    """Asks which column is meant, as without a header a class looks like the corner of a box."""

    def is_rival(column: Column) -> bool:
        repeats = len(column.cells) < len(column.codes)
        is_row_id = not repeats and int(column.name) < int(file.name)
        renames_classes = repeats and np.array_equal(column.codes, chosen[0].codes)
        if is_row_id or renames_classes or len(column.cells) == 1:
            return False
        if kind.has_classes:
            return column.may_hold_labels or chosen[0].is_numeric
        return column.is_numeric

    rivals = [column for column in unread if is_rival(column)]
    if rivals:
        columns = sorted(chosen + rivals, key=lambda column: int(column.name))[:MAX_COLUMNS_NAMED]
        examples = ", ".join(f"{column.name} ('{column.cells[0][:40]}')" for column in columns)
        raise TableError(
            f"it has no header, and the labels could be in the columns {examples}. Set "
            "data.label_column to the right number, or add a header."
        )


def _refuse_lost_labels(
    table: Table, kind: type[Labels], chosen: list[Column], unread: list[Column]
) -> None:
    """Refuses a file of `data.more_labels` whose new or misspelt label column would go unread."""
    guessed = kind.guess_columns(table)
    lacks_a_column = len(chosen) < len(kind.headers(table.known))
    classes = set(table.known)
    is_labelled = table.with_columns(chosen).filled().any(1)

    def holds_labels(column: Column) -> bool:
        if column.name in table.conventions.unread_columns:  # the first file had it too
            return False
        fills_gaps = column.share(classes.__contains__) and not column.filled()[is_labelled].any()
        return bool(lacks_a_column or column in guessed or column.name in classes or fills_gaps)

    lost = [column for column in unread if holds_labels(column)]
    if lost:
        raise TableError(
            f"the earlier labels are in {_names(chosen)}, so those in {_names(lost)} would not be "
            "used. Correct the header, add the column to the first label file too, or delete it. "
            "If it holds no labels, name the columns that do in data.label_column."
        )


def _names(columns: list[Column]) -> str:
    names = [column.name for column in columns[:MAX_COLUMNS_NAMED]]
    if len(columns) > MAX_COLUMNS_NAMED:
        names.append("...")
    return ", ".join(names)


# The file column, and the images that its cells mean


def is_image_name(cell: str) -> bool:
    return bool(_IMAGE_NAME.fullmatch(cell))


def _guess_file_columns(table: Table, locator: "Locator") -> list[Column]:
    """The column that fits the most images, or several if they disagree. Names settle a tie."""
    with_names = [column for column in table.columns if column.share(is_image_name) > 0.5]
    as_before = []
    if _is_named_like_first_file(table):
        as_before = table.named(str(table.conventions.file_column))
    likely = with_names or as_before or table.usual("file")

    # Row numbers and grades would fit 0.jpg, 1.jpg and so on by chance.
    min_distinct = max((len(column.cells) / 2 for column in likely), default=0)
    with_ids = []
    for column in table.columns:
        may_hold_ids = len(column.cells) >= min_distinct and not _numbers_the_rows(column)
        if not likely or column in likely or may_hold_ids:
            with_ids.append(column)

    for candidates, find in product((with_names, with_ids), (locator.exactly, locator.loosely)):
        matches = {}
        hits = {}
        for column in candidates:
            step = 1 + len(column.cells) // _MAX_CELLS_TRIED
            matches[column] = [find(cell) for cell in column.cells[::step]]
            hits[column] = len(column.cells) * fmean(map(bool, matches[column]))
        best = [column for column in candidates if 2 * hits[column] > max(hits.values())]
        if not best:
            continue
        best = (
            [column for column in best if column in as_before]
            or table.with_columns(best).usual("file")
            or [column for column in best if not _numbers_the_rows(column)]
            or best
        )
        agree = all(matches[column] == matches[best[0]] for column in best)
        return best[:1] if agree else best
    return (likely or table.columns)[:1]


def _numbers_the_rows(column: Column) -> bool:
    start = 1 if column.cells[0] == "1" else 0
    return all(cell == str(number) for number, cell in enumerate(column.cells, start))


class Locator:
    """Finds the images that a cell names: its path ends in the image's, or the other way round."""

    def __init__(self, root: Path, walker: Walker, lists_all: bool = True) -> None:
        """Without `lists_all`, the root is walked only for a cell that is no file's path."""
        self.root = root
        self._walker = walker
        self._lists_all = lists_all
        self._has_walked = False
        self._indexes: dict[tuple[_Splitter, bool, int], dict[_Parts, list[str]]] = {}

    def exactly(self, cell: str, folder: str = "") -> list[str]:
        """The paths from the root that the cell could mean. `folder` is tried first."""
        path = _as_path(cell)
        for candidate in (posixpath.join(folder, path), path):
            if self._lists_all and not os.path.isabs(candidate) and candidate in self.images:
                return [candidate]
        root = self.root.absolute()
        file = os.path.join(root, path)
        if os.path.isfile(file):
            if not Path(file).is_relative_to(root):  # `..` leaves a linked root through its target
                root = self.root.resolve()
            return [Path(os.path.relpath(file, root)).as_posix()]
        return self._matches(path, _parts) or self._matches(path, _unpadded_parts)

    def loosely(self, cell: str) -> list[str]:
        """The images that the cell could mean under another extension, folder or prefix.

        Only for a column of which no cell fits exactly: one odd row rather means a lost file.
        """
        path = _ENDING.sub("", _as_path(cell))
        images = self._matches(path, _parts) or self._matches(path, _words_of_name)
        split = split_in(path)  # train/1.jpg is never test/1.jpg
        return [image for image in images if not split or split_in(image) in ("", split)]

    def excludes(self, cell: str) -> bool:
        """Whether `data.exclude` takes a row's image, which the row may name by an id alone."""
        globs = self._walker.excluded
        is_unlisted = bool(globs.patterns) and cell not in self.images
        if globs.fit(_as_path(cell)):
            return True
        return is_unlisted and any(map(globs.fit, self._without_exclusions.exactly(cell)))

    def unlisted(self, listed: Container[str]) -> list[str]:
        """The other images, unless all rows gave absolute paths: the root may then be huge."""
        if not self._has_walked:
            return []
        return [image for image in self.images if image not in listed]

    @cached_property
    def masks(self) -> set[str]:
        masks, _ = find_masks(self.root, list(self.images))
        return masks

    @cached_property
    def images(self) -> dict[str, None]:
        """In order. Walked at the first use, so that a fault in the table shows at once."""
        names = list(self._walker.names(self.root))
        self._has_walked = True
        return dict.fromkeys(name for name in names if name not in self._walker.broken_links)

    @cached_property
    def _without_exclusions(self) -> "Locator":
        return Locator(self.root, Walker())

    def _matches(self, path: str, splitter: _Splitter) -> list[str]:
        """The images that equal the path, or else end in it, or else are its longest ending."""
        parts = splitter(path)
        has_extension = bool(_ENDING.search(path))
        by_whole_path = self._index(splitter, has_extension, 0)
        if not parts:
            return []
        if parts in by_whole_path:
            return by_whole_path[parts]
        by_ending = self._index(splitter, has_extension, len(parts))
        if parts in by_ending:
            return by_ending[parts]
        for start in range(1, len(parts)):
            if parts[start:] in by_whole_path:
                return by_whole_path[parts[start:]]
        return []

    def _index(self, splitter: _Splitter, extension: bool, length: int) -> dict[_Parts, list[str]]:
        """The images by their last `length` parts, or with 0 by all."""
        index = self._indexes.setdefault((splitter, extension, length), {})
        if not index:
            for image in self.images:
                parts = splitter(image if extension else _ENDING.sub("", image))
                index.setdefault(parts[-length:], []).append(image)
        return index


def _as_path(cell: str) -> str:
    """Label Studio names a file by an address, such as /data/local-files/?d=photos/a%20b.jpg."""
    if "://" in cell or "/?d=" in cell or cell.startswith("/data/upload/"):
        cell = unquote(re.sub(r"^.*/\?d=|\?.*", "", cell))
    return cell.replace("\\", "/")


def _parts(path: str) -> _Parts:
    return tuple(part for part in visible(path).casefold().split("/") if part not in ("", "."))


def _unpadded_parts(path: str) -> _Parts:
    """A spreadsheet turns the id 007 into 7, and pandas into 7.0."""
    return _parts(re.sub(r"(^|/)0+(?=\d+(\.\w+)?$)", r"\1", path.removesuffix(".0")))


def _words_of_name(path: str) -> _Parts:
    parts = _unpadded_parts(path)
    if not parts:
        return ()
    name = re.sub(r"^([^\W\d]+)(\d+)$", r"\1 \2", parts[-1])  # img007 is two words
    return tuple(word.lstrip("0") for word in re.findall(r"[^\W_]+", name))
