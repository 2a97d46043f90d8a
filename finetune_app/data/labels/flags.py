"""Any number of labels an image: as lists, or as a column of yes and no for each label."""

import ast
import json
import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Self

import numpy as np

from finetune_app.data.labels.kind import Labels
from finetune_app.data.labels.table import (
    Column,
    Ignored,
    Table,
    TableError,
    multi_output_command,
    only,
    unknown_marks,
    usual,
)
from finetune_app.data.samples import MAX_CLASSES, MAX_LABEL_CELLS, Coded, refuse_past
from finetune_app.data.text import flag, is_flag, is_unknown, visible

# Several labels in one cell.


_SEPARATORS = "|;,\n"
_BRACKETS = ("[]", "()", "{}")
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")


def split_lists(
    cells: Collection[str], separator: str | None, one_a_cell: bool, known: Collection[str]
) -> dict[str, list[str]]:
    """The labels in each of these distinct cells. A `known` label is never split.

    `one_a_cell` says that the table has another way to give an image several labels.
    """
    lists = {cell: _bracketed(cell) for cell in cells if _is_bracketed(cell)}
    plain = [cell for cell in cells if cell not in lists]
    if lists and (broken := [cell for cell in plain if {"[", "]"} & set(cell)]):
        raise TableError(f"the cell {broken[0][:200]} is not a whole list, as other cells are.")
    marks = [] if separator in (None, "none") else [str(separator)]
    if separator is None:
        marks = _marks(plain, one_a_cell or any(lists.values()), known)
    pattern = re.compile("|".join(map(re.escape, marks)) or "(?!)")
    lists |= {cell: pattern.split(cell) for cell in plain}
    lists |= {cell: [cell] for cell in set(known) & set(cells)}
    return {cell: list(filter(None, map(visible, labels))) for cell, labels in lists.items()}


def without_brackets(column: Column, table: Table) -> Column:
    """Labels that were a column vector have a list of one in each cell, such as `[3]`."""
    lists = [cell for cell in column.cells if not is_unknown(cell)]
    are_lists = all(cell.startswith("[") and _is_bracketed(cell) for cell in lists)
    if not are_lists or table.config.plain_labels or not set(table.known).isdisjoint(lists):
        return column
    items = {cell: _bracketed(cell) for cell in lists}
    if any(len(labels) > 1 for labels in items.values()):
        return column
    coded = Coded.of("".join(items.get(cell, [cell])).strip() for cell in column.cells)
    return replace(column, cells=coded.values, codes=coded.codes[column.codes])


def _marks(cells: list[str], one_a_cell: bool, known: Collection[str]) -> list[str]:
    """Past the first mark, "Shirt, long" is one label unless its parts also occur alone."""
    present = [mark for mark in _SEPARATORS if any(mark in cell for cell in cells)]
    if present or one_a_cell:
        return [m for m in present if (m == present[0] and not one_a_cell) or _recombines(cells, m)]
    if max(Counter(word for cell in cells for word in set(cell.split())).values(), default=0) < 2:
        return []
    # A label in a list also stands alone, or at another place. The "lion" of "sea lion" never.
    lists = [cell.split() for cell in cells if cell.strip() and cell not in known]
    later = {word for words in lists for word in words[1:]}
    if later and later.isdisjoint(words[0] for words in lists):
        raise TableError(
            f"'{max(map(' '.join, lists), key=len)[:200]}' could be one label or several. Set "
            "data.label_separator=none if it is one, or \"data.label_separator=' '\"."
        )
    return [" "]


def example_of_a_list(cells: Collection[str]) -> str | None:
    """A cell that surely holds several labels, unlike "tench, Tinca tinca" or "hot dog"."""
    for cell in cells:
        is_printed = _is_bracketed(cell) and (cell[0] == "[" or _QUOTED.search(cell))
        if is_printed and len(_bracketed(cell)) > 1:
            return cell
    for mark in (*_SEPARATORS, " "):
        parts = {cell: [part.strip() for part in cell.split(mark)] for cell in cells}
        lists = [cell for cell in cells if mark in cell]
        # Most such cells are made of labels that also stand alone,
        whole = len(_recombines(cells, mark))
        are_made_of_labels = whole > (mark == " ") and 2 * whole >= len(lists)
        # or most parts turn up now at one place and now at another.
        placed = {(part, at) for own in parts.values() for at, part in enumerate(own)}
        places = Counter(part for part, _ in placed)
        wandering = sum(count > 1 for count in places.values())
        if mark in "|;":  # which hardly any name holds
            are_shuffled = wandering > 0
        else:
            are_shuffled = 2 * wandering > len(places) and len(places) < len(cells)
        if lists and (are_made_of_labels or are_shuffled):
            return lists[0]
    return None


def _recombines(cells: Collection[str], mark: str) -> list[str]:
    """The cells whose parts all occur as cells of their own."""
    known = set(cells)
    return [c for c in cells if mark in c and all(p.strip() in known for p in c.split(mark))]


def _is_bracketed(cell: str) -> bool:
    is_enclosed = cell[:1] + cell[1:][-1:] in _BRACKETS
    return cell == "set()" or (is_enclosed and cell[0] not in _QUOTED.sub("", cell)[1:])


def _bracketed(cell: str) -> list[str]:
    """As Python, JSON or NumPy print a list. Python would join NumPy's `['a' 'b']` into one."""
    inner = "" if cell == "set()" else re.sub(r"np\.\w+\((.*?)\)", r"\1", cell[1:-1])
    if quoted := _QUOTED.findall(inner):
        return [*map(_unquoted, quoted), *re.findall(r"[^\s,;]+", _QUOTED.sub("", inner))]
    are_numbers = re.fullmatch(r"[\d\s.]*", inner)
    return inner.split() if are_numbers else re.split(f"[{_SEPARATORS}]", inner)


def _unquoted(text: str) -> str:
    if "\\" in text:
        with suppress(ValueError, SyntaxError):
            return str(json.loads(text) if text[0] == '"' else ast.literal_eval(text))
    return text[1:-1]


# Any number of labels an image: as lists, or as a column of yes and no for each label.


class Flags(Labels):
    """1 or 0 for each label."""

    are_lists = True

    @classmethod
    def guess_columns(cls, table: Table) -> list[Column]:
        columns, flags, named = table.columns, table.flags, table.usual("label")
        if not table.has_header and flags != columns:
            return columns if _is_ragged(table) else first_column(table)
        if len(flags) > 1 and set(named) <= set(flags):
            return flags
        return only("label", named) or (columns if len(columns) == 1 else [])

    @classmethod
    def _read(cls, table: Table, names: list[str]) -> Self:
        config, filled = table.config, table.map(bool, bool)
        is_empty, is_several = ~filled.any(1), len(names) > 1
        may_be_flags = is_several or (table.has_header and not usual(names, "label"))
        if may_be_flags and are_flags(table):
            targets = read_flags(table, config.empty_labels)
            says_none = 0 in targets[filled]
        else:
            names, targets = _read_lists(table)
            says_none = not targets[~is_empty].any(1).all()
            cells = [cell for column in table.columns for cell in column.cells if cell]
            if is_several and table.has_header and len(set(cells)) == len(cells):
                command = multi_output_command(table.header)
                table.warnings.append(
                    f"The columns share no label. For one answer in each: {command}"
                )

        # Trained as "none of the labels", the rows that nobody has labelled would teach silence.
        targets[is_empty] = np.nan
        is_open = is_empty & ~(table.may_await & (is_empty | ~table.may_await).all())
        if config.empty_labels == "none" and "" not in config.ignore_labels:
            targets[is_open] = 0
        elif not says_none:
            advice = "data.empty_labels=none if those images show none of the labels, or "
            table.refuse_unlabelled(is_open, advice)
        return cls(names, targets)

    def doubts(self) -> list[str]:
        if len(self.classes) < 2 or (self.targets.sum(1) != 1).any():
            return []
        return [
            "Every image has exactly one label. Use task=single_label, or set "
            "data.label_separator if the cells hold lists."
        ]


def first_column(table: Table) -> list[Column]:
    """The labels of a table without a header, unless the next column may hold their next word."""
    columns = table.columns
    is_spaced = len(columns) > 1 and table.delimiter == " "
    if is_spaced and (_is_ragged(table) or not any(column.is_numeric for column in columns[:2])):
        longest = max(map(" ".join, table.map()), key=len)
        raise TableError(
            f"'{longest[:200]}' could be one label or several. Put quotes around it, give "
            "data.label_column as a number, or use task=multi_label."
        )
    return columns[:1]


def _is_ragged(table: Table) -> bool:
    return len(set(table.map(bool, bool).sum(1).tolist()) - {0}) > 1


def are_flags(table: Table) -> bool:
    columns = _ignored_as_unknown(table).columns
    return all(column.share(lambda cell: not is_flag(cell)) <= 0.2 for column in columns)


def _ignored_as_unknown(table: Table) -> Table:
    """Yes and no stay, as `x` or 1 in `data.ignore_labels` is the name of a label."""
    ignored = Ignored(table.config.ignore_labels)

    def marked(cell: str) -> str:
        return "?" if cell and ignored.fits(cell) and flag(cell) not in (0, 1) else cell

    columns = [replace(column, cells=list(map(marked, column.cells))) for column in table.columns]
    return replace(table, columns=columns)


def read_flags(table: Table, empty: str) -> np.ndarray:
    """(rows, columns) of 1, 0 and NaN for unknown. `empty` is `data.empty_labels`."""
    table = _ignored_as_unknown(table)
    for column in table.columns:
        problem = "where 0 or 1 is expected. Correct it, or name the columns in data.label_column."
        column.refuse(lambda cell: not is_flag(cell), problem)
    filled = table.map(bool, bool)
    gaps = ~filled & filled.any(1, keepdims=True)
    is_open = empty == "auto" and table.conventions.empty_flag_is_no is None
    flags = flag_values(table, empty, gaps)
    noes = np.count_nonzero(flags == 0)
    if is_open and np.isnan(flags[gaps]).sum() > noes:
        raise TableError(
            f"{noes} flags say no and {gaps.sum()} are empty, the first on line "
            f"{table.columns[0].lines[gaps.any(1).argmax()]}. Set data.empty_labels=none if "
            "that means no, or data.empty_labels=unlabelled if nobody knows."
        )
    if np.isnan(flags[filled]).any() and not (noes or table.known):
        raise TableError("its flags never say no, so NA could mean no or unknown. Write 0 for no.")
    return flags


def flag_values(table: Table, empty: str, gaps: np.ndarray) -> np.ndarray:
    """`gaps` are the empty cells of labelled rows.

    Left to itself, an empty cell means what the file has no other mark for: no, or else unknown.
    """
    table = _ignored_as_unknown(table)
    flags, conventions = table.map(flag, np.float32), table.conventions
    # CelebA writes -1 for no. Beside another mark for no, as in CheXpert, it means unsure.
    empty_is_no = empty == "none" or (empty == "auto" and conventions.empty_flag_is_no)
    has_other_no = 0 in flags or bool(empty_is_no and gaps.any())
    minus_one_is_no = not has_other_no and conventions.minus_one_is_no is not False
    if conventions.minus_one_is_no is None and -1 in flags:
        conventions.minus_one_is_no = minus_one_is_no
    flags[flags == -1] = 0 if minus_one_is_no else np.nan

    if empty != "auto" or not gaps.any():
        flags[gaps] = 0 if empty == "none" else np.nan
        return flags
    has_unknown = bool(np.isnan(flags[table.map(bool, bool)]).any())
    if conventions.empty_flag_is_no is None:
        conventions.empty_flag_is_no = has_unknown or 0 not in flags
    if conventions.empty_flag_is_no and 0 in flags[~gaps]:
        table.notes.append(
            f"{gaps.sum():,} empty flag(s) mean no, as the file has another mark for unknown "
            "(data.empty_labels)."
        )
    flags[gaps] = 0 if conventions.empty_flag_is_no else np.nan
    return flags


def _read_lists(table: Table) -> tuple[list[str], np.ndarray]:
    columns, known = table.columns, table.known
    cells, first = dict.fromkeys(cell for column in columns for cell in column.cells), columns[0]
    one_a_cell = table.has_row_for_each or len(columns) > 1
    marks = unknown_marks(cells, table, known)
    cells = {cell: None for cell in cells if cell not in marks}
    lists = split_lists(cells, table.config.label_separator, one_a_cell, known)
    lists |= {mark: [] for mark in marks}
    found = dict.fromkeys(label for own in lists.values() for label in own)
    lengths = {len(own) for cell, own in lists.items() if cell and cell not in marks}
    if len(lengths) == len(columns) == 1 < max(lengths) and all(map(is_flag, found)):  # [0, 1, 1]
        places = range(max(lengths))
        vectors = [lists[cell] or [cell] * len(places) for cell in first.cells]
        flags = [replace(first, cells=[vector[at] for vector in vectors]) for at in places]
        return list(map(str, places)), read_flags(replace(table, columns=flags), "auto")

    numbers = {label: at for at, label in enumerate(found | dict.fromkeys(map(visible, known)))}
    refuse_past(len(numbers), MAX_CLASSES, "different labels", "Is data.label_column right?")
    refuse_past(len(first.codes) * len(numbers), MAX_LABEL_CELLS, "pairs of an image and a label")
    targets = np.zeros((len(first.codes), len(numbers)), np.float32)
    for column in columns:
        for row, code in enumerate(column.codes.tolist()):
            targets[row, [numbers[label] for label in lists[column.cells[code]]]] = 1
    # An unknown cell could have held any label that the row does not name.
    targets[table.map(marks.__contains__, bool).any(1, keepdims=True) & (targets == 0)] = np.nan
    return list(numbers), targets
