"""Any number of labels an image: as a column of yes and no for each label, or as lists in cells."""

import ast
import json
import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Self

import numpy as np

from finetune_app.core.errors import counted
from finetune_app.data.labels.kind import Labels
from finetune_app.data.labels.table import (
    Column,
    IgnoredLabels,
    Table,
    TableError,
    at_most_one,
    multi_output_command,
    unknown_marks,
    usual,
)
from finetune_app.data.samples import MAX_CLASSES, MAX_LABEL_CELLS, Coded, check_limit
from finetune_app.data.text import flag, is_flag, is_unknown, visible

# Up to this share of other cells, a column holds flags with typos, which a message then names.
_MAX_STRAY_SHARE = 0.2
_SEPARATORS = "|;,\n"  # between the labels in a cell, the surest first
_BRACKETS = ("[]", "()", "{}")
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")


class Flags(Labels):
    """1 or 0 for each label."""

    are_lists = True

    @classmethod
    def guess_columns(cls, table: Table) -> list[Column]:
        flag_columns = table.flag_columns()
        if not table.has_header and flag_columns != table.columns:
            return table.columns if _is_ragged(table) else first_column(table)
        by_name = table.usual("label")
        if len(flag_columns) > 1 and set(by_name) <= set(flag_columns):
            return flag_columns
        if by_name:
            return at_most_one("label", by_name)
        return table.columns if len(table.columns) == 1 else []

    @classmethod
    def _read(cls, table: Table, names: list[str]) -> Self:
        filled = table.filled()
        is_empty = ~filled.any(1)
        may_be_flags = len(names) > 1 or (table.has_header and not usual(names, "label"))
        if may_be_flags and are_flags(table):
            classes = names
            targets = read_flags(table, table.config.empty_labels)
            has_mark_for_none = 0 in targets[filled]
        else:
            classes, targets = _read_lists(table)
            has_mark_for_none = not targets[~is_empty].any(1).all()
            _warn_if_columns_share_no_label(table)

        # An empty row may just be unlabelled, and would then teach the model to give no labels.
        targets[is_empty] = np.nan
        is_ambiguous = is_empty
        if not (table.may_be_unlabelled & ~is_empty).any():  # a test split without any labels
            is_ambiguous = is_empty & ~table.may_be_unlabelled
        if table.config.empty_labels == "none" and "" not in table.config.ignore_labels:
            targets[is_ambiguous] = 0
        elif not has_mark_for_none:
            cure = "data.empty_labels=none if those images show none of the labels, or "
            table.refuse_unlabelled(is_ambiguous, cure)
        return cls(classes, targets)

    def doubts(self) -> list[str]:
        if len(self.classes) < 2 or (self.targets.sum(1) != 1).any():
            return []
        return [
            "Every image has exactly one label. Use task=single_label, or set "
            "data.label_separator if the cells hold lists."
        ]


def first_column(table: Table) -> list[Column]:
    """The labels of a table without a header, unless the next column may hold their next word."""
    if len(table.columns) > 1 and table.delimiter == " ":
        are_words = not any(column.is_numeric for column in table.columns[:2])
        if are_words or _is_ragged(table):
            longest = max((" ".join(row) for row in table.map()), key=len)
            raise TableError(
                f"'{longest[:200]}' could be one label or several. Put quotes around it, give "
                "data.label_column as a number, or use task=multi_label."
            )
    return table.columns[:1]


def _is_ragged(table: Table) -> bool:
    row_lengths = set(table.filled().sum(1).tolist())
    return len(row_lengths - {0}) > 1


def _warn_if_columns_share_no_label(table: Table) -> None:
    cells = [cell for column in table.columns for cell in column.cells if cell]
    if len(table.columns) > 1 and table.has_header and len(set(cells)) == len(cells):
        command = multi_output_command(table.header)
        table.warnings.append(f"The columns share no label. For one answer in each: {command}")


# A column of yes and no for each label


def are_flags(table: Table) -> bool:
    columns = _ignored_as_unknown(table).columns
    return all(column.share(_is_stray) <= _MAX_STRAY_SHARE for column in columns)


def read_flags(table: Table, empty_labels: str) -> np.ndarray:
    """(rows, columns) of 1, 0 and NaN for unknown. It asks where the file could mean either."""
    table = _ignored_as_unknown(table)
    problem = "where 0 or 1 is expected. Correct it, or name the columns in data.label_column."
    for column in table.columns:
        column.refuse(_is_stray, problem)
    filled = table.filled()
    gaps = ~filled & filled.any(1, keepdims=True)
    guesses_gaps = empty_labels == "auto" and table.conventions.empty_flag_is_no is None
    flags = flag_values(table, empty_labels, gaps)

    zeros = np.count_nonzero(flags == 0)
    if guesses_gaps and np.isnan(flags[gaps]).sum() > zeros:
        raise TableError(
            f"{zeros} flags say no and {gaps.sum()} are empty, the first on line "
            f"{table.columns[0].lines[gaps.any(1).argmax()]}. Set data.empty_labels=none if "
            "that means no, or data.empty_labels=unlabelled if nobody knows."
        )
    if np.isnan(flags[filled]).any() and not (zeros or table.known):
        raise TableError("its flags never say no, so NA could mean no or unknown. Write 0 for no.")
    return flags


def flag_values(table: Table, empty_labels: str, gaps: np.ndarray) -> np.ndarray:
    """The flags, with -1 and the `gaps` settled. Those are the empty cells of labelled rows.

    Under `auto`, an empty cell means what the file has no other mark for: no, or else unknown.
    """
    table = _ignored_as_unknown(table)
    conventions = table.conventions
    flags = table.map(flag, np.float32)

    # CelebA writes -1 for no. Beside another mark for no, as in CheXpert, it means unsure.
    empty_is_no = empty_labels == "none" or (
        empty_labels == "auto" and conventions.empty_flag_is_no
    )
    has_other_no = 0 in flags or bool(empty_is_no and gaps.any())
    minus_one_is_no = not has_other_no and conventions.minus_one_is_no is not False
    if conventions.minus_one_is_no is None and -1 in flags:
        conventions.minus_one_is_no = minus_one_is_no
    flags[flags == -1] = 0 if minus_one_is_no else np.nan

    if empty_labels == "auto" and gaps.any():
        if conventions.empty_flag_is_no is None:
            has_mark_for_unknown = bool(np.isnan(flags[table.filled()]).any())
            conventions.empty_flag_is_no = has_mark_for_unknown or 0 not in flags
        empty_is_no = conventions.empty_flag_is_no
        if empty_is_no and 0 in flags[~gaps]:
            table.notes.append(
                f"{counted(gaps.sum(), 'empty flag', 'mean')} no, as the file has another mark for "
                "unknown (data.empty_labels)."
            )
    flags[gaps] = 0 if empty_is_no else np.nan
    return flags


def _is_stray(cell: str) -> bool:
    return not is_flag(cell)


def _ignored_as_unknown(table: Table) -> Table:
    """With `?` for each ignored cell but yes and no: an ignored `x` or 1 is a label's name."""
    ignored = IgnoredLabels(table.config.ignore_labels)

    def marked(cell: str) -> str:
        return "?" if cell and ignored.fits(cell) and flag(cell) not in (0, 1) else cell

    return table.with_columns(
        replace(column, cells=[marked(cell) for cell in column.cells]) for column in table.columns
    )


# Several labels in one cell


def _read_lists(table: Table) -> tuple[list[str], np.ndarray]:
    """The classes and the targets."""
    cells = dict.fromkeys(cell for column in table.columns for cell in column.cells)
    unknown = unknown_marks(cells, table, table.known)
    lists = _split_cells([cell for cell in cells if cell not in unknown], table)
    labels = list(dict.fromkeys(label for items in lists.values() for label in items))
    lengths = {len(items) for cell, items in lists.items() if cell}
    lists |= {mark: [] for mark in unknown}

    have_one_length = len(table.columns) == 1 and len(lengths) == 1
    if have_one_length and max(lengths) > 1 and all(map(is_flag, labels)):
        return _read_flag_vectors(table, lists, max(lengths))

    classes = list(dict.fromkeys([*labels, *map(visible, table.known)]))
    row_count = len(table.columns[0].codes)
    check_limit(len(classes), MAX_CLASSES, "different labels", "Is data.label_column right?")
    check_limit(row_count * len(classes), MAX_LABEL_CELLS, "pairs of an image and a label")
    index_of = {name: index for index, name in enumerate(classes)}
    targets = np.zeros((row_count, len(classes)), np.float32)
    for column in table.columns:
        for row, cell in enumerate(column.map()):
            targets[row, [index_of[label] for label in lists[cell]]] = 1
    # An unknown cell could have held any label that the row does not name.
    has_unknown_cell = table.map(unknown.__contains__, bool).any(1, keepdims=True)
    targets[has_unknown_cell & (targets == 0)] = np.nan
    return classes, targets


def _read_flag_vectors(
    table: Table, lists: dict[str, list[str]], length: int
) -> tuple[list[str], np.ndarray]:
    """`[0, 1, 1]` has a flag for each of the classes 0, 1 and 2."""
    [column] = table.columns
    vectors = [lists[cell] or [cell] * length for cell in column.cells]
    flag_columns = [replace(column, cells=list(cells)) for cells in zip(*vectors, strict=True)]
    classes = [str(position) for position in range(length)]
    return classes, read_flags(table.with_columns(flag_columns), empty_labels="auto")


def _split_cells(cells: list[str], table: Table) -> dict[str, list[str]]:
    """The labels in each of these distinct cells. A known class is never split."""
    lists = {cell: _bracketed_items(cell) for cell in cells if _is_bracketed(cell)}
    bare_cells = [cell for cell in cells if cell not in lists]
    for cell in bare_cells:
        if lists and ("[" in cell or "]" in cell):
            raise TableError(f"the cell {cell[:200]} is not a whole list, as other cells are.")

    separator = table.config.label_separator
    if separator is None:
        has_other_way = table.has_row_per_label or len(table.columns) > 1 or any(lists.values())
        separators = _guess_separators(bare_cells, has_other_way, table.known)
    elif separator == "none":
        separators = []
    else:
        separators = [str(separator)]
    pattern = "|".join(map(re.escape, separators))
    for cell in bare_cells:
        lists[cell] = re.split(pattern, cell) if pattern else [cell]
    for cell in set(table.known) & set(cells):
        lists[cell] = [cell]
    return {cell: list(filter(None, map(visible, items))) for cell, items in lists.items()}


def _guess_separators(cells: list[str], has_other_way: bool, classes: Collection[str]) -> list[str]:
    """`has_other_way` says that the table has another way to give an image several labels."""
    present = [mark for mark in _SEPARATORS if any(mark in cell for cell in cells)]
    # Past the first mark, "Shirt, long" is one label unless its parts also occur alone.
    if has_other_way:
        return [mark for mark in present if _made_of_other_cells(cells, mark)]
    if present:
        return present[:1] + [mark for mark in present[1:] if _made_of_other_cells(cells, mark)]

    word_counts = Counter(word for cell in cells for word in set(cell.split()))
    if max(word_counts.values(), default=0) < 2:
        return []
    # A label in a list also stands alone, or at another position. The "lion" of "sea lion" never.
    phrases = [cell.split() for cell in cells if cell.strip() and cell not in classes]
    first_words = {words[0] for words in phrases}
    later_words = {word for words in phrases for word in words[1:]}
    if later_words and later_words.isdisjoint(first_words):
        longest = max((" ".join(words) for words in phrases), key=len)
        raise TableError(
            f"'{longest[:200]}' could be one label or several. Set "
            "data.label_separator=none if it is one, or \"data.label_separator=' '\"."
        )
    return [" "]


def example_of_a_list(cells: Collection[str]) -> str | None:
    """A cell that surely holds several labels, unlike "tench, Tinca tinca" or "hot dog"."""
    for cell in cells:
        is_printed_list = _is_bracketed(cell) and (cell[0] == "[" or _QUOTED.search(cell))
        if is_printed_list and len(_bracketed_items(cell)) > 1:
            return cell
    for mark in _SEPARATORS + " ":
        with_mark = [cell for cell in cells if mark in cell]
        if not with_mark:
            continue
        # Most lists are made of labels that also stand alone. One "bull dog" is chance.
        composed = len(_made_of_other_cells(cells, mark))
        min_composed = 2 if mark == " " else 1
        if composed >= max(min_composed, len(with_mark) / 2) or _parts_move(cells, mark):
            return with_mark[0]
    return None


def _made_of_other_cells(cells: Collection[str], mark: str) -> list[str]:
    """The cells whose parts all occur as cells of their own."""
    distinct = set(cells)
    with_mark = [cell for cell in cells if mark in cell]
    return [cell for cell in with_mark if all(p.strip() in distinct for p in cell.split(mark))]


def _parts_move(cells: Collection[str], mark: str) -> bool:
    """Whether the parts turn up now at one position and now at another, as labels in lists do."""
    positions: dict[str, set[int]] = {}
    for cell in cells:
        for position, part in enumerate(cell.split(mark)):
            positions.setdefault(part.strip(), set()).add(position)
    moving = sum(len(seen) > 1 for seen in positions.values())
    if mark in "|;":  # which hardly any name holds
        return moving > 0
    return 2 * moving > len(positions) and len(positions) < len(cells)


def without_brackets(column: Column, table: Table) -> Column:
    """Labels that were a column vector have a list of one in each cell, such as `[3]`."""
    cells = [cell for cell in column.cells if not is_unknown(cell)]
    are_lists = all(cell.startswith("[") and _is_bracketed(cell) for cell in cells)
    if not are_lists or table.config.plain_labels or not set(table.known).isdisjoint(cells):
        return column
    lists = {cell: _bracketed_items(cell) for cell in cells}
    if any(len(items) > 1 for items in lists.values()):
        return column
    coded = Coded.of("".join(lists.get(cell, [cell])).strip() for cell in column.cells)
    return replace(column, cells=coded.values, codes=coded.codes[column.codes])


def _is_bracketed(cell: str) -> bool:
    if cell == "set()":
        return True
    is_enclosed = len(cell) > 1 and cell[0] + cell[-1] in _BRACKETS
    return is_enclosed and cell[0] not in _QUOTED.sub("", cell)[1:]


def _bracketed_items(cell: str) -> list[str]:
    """As Python, JSON or NumPy print a list. Python would join NumPy's `['a' 'b']` into one."""
    if cell == "set()":
        return []
    inner = re.sub(r"np\.\w+\((.*?)\)", r"\1", cell[1:-1])
    if quoted := _QUOTED.findall(inner):
        unquoted = re.findall(r"[^\s,;]+", _QUOTED.sub("", inner))
        return [_without_quotes(item) for item in quoted] + unquoted
    if re.fullmatch(r"[\d\s.]*", inner):
        return inner.split()
    return re.split(f"[{_SEPARATORS}]", inner)


def _without_quotes(text: str) -> str:
    if "\\" in text:
        with suppress(ValueError, SyntaxError):
            return str(json.loads(text) if text[0] == '"' else ast.literal_eval(text))
    return text[1:-1]
