"""Several labels in one cell."""

import ast
import json
import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

from finetune_app.data.labels.cells import is_unknown
from finetune_app.data.labels.table import Column, Table, TableError
from finetune_app.data.samples import Coded
from finetune_app.data.text import visible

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
