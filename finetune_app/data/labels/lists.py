"""Several labels for an image: a list in a cell, or a column of flags for each label."""

import ast
import functools
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from itertools import islice

import numpy as np

from finetune_app.data.labels.numbers import bare_number
from finetune_app.data.labels.table import Table, TableError
from finetune_app.data.samples import MAX_CLASSES, MAX_LABEL_CELLS, refuse_past, visible

_SEPARATORS = "|;,\n"
_BRACKETS = ("[]", "()", "{}")
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_FLAG_WORDS = {
    **dict.fromkeys(("true", "yes", "y", "x", "t", "✓", "wahr", "vrai"), 1),
    **dict.fromkeys(("false", "no", "n", "f", "", "falsch", "faux"), 0),
}


def split_lists(
    cells: Collection[str],
    separator: str | None,
    has_row_for_each: bool = False,
    known: Collection[str] = (),
) -> dict[str, list[str]]:
    """The labels in each of these distinct cells. A `known` label is never split."""
    plain = [cell for cell in cells if not _is_bracketed(cell)]
    if len(plain) < len(cells) and (broken := [cell for cell in plain if {"[", "]"} & set(cell)]):
        raise TableError(f"the cell {broken[0][:200]} is not a whole list, as other cells are.")
    if separator is None:
        present = [mark for mark in _SEPARATORS if any(mark in cell for cell in plain)]
        if has_row_for_each:  # then "Shirt, long" is one label, unless its parts occur alone
            present = [mark for mark in present if _recombines(plain, mark)]
        # With no other mark and one row an image, spaces set labels apart if words recur.
        words = Counter(word for cell in plain for word in set(cell.split()))
        recur = len(plain) == len(cells) and max(words.values(), default=0) > 1
        spaces = [" "] if recur and not has_row_for_each else []
        marks = present[:1] + [m for m in present[1:] if _recombines(plain, m)] or spaces
        if marks == [" "]:
            _refuse_names_with_spaces([cell for cell in plain if cell not in known])
    else:
        marks = [] if separator == "none" else [separator]
    pattern = re.compile("|".join(map(re.escape, marks)) or "(?!)")
    lists = {
        cell: _bracketed(cell) if _is_bracketed(cell) else pattern.split(cell) for cell in cells
    }
    lists |= {cell: [cell] for cell in set(known) & set(cells)}
    lists = {cell: list(filter(None, map(visible, labels))) for cell, labels in lists.items()}
    lengths = {len(labels) for labels in lists.values()}
    are_flags = all(_flag(label) in (0, 1) for labels in lists.values() for label in labels)
    if len(lengths) == 1 and max(lengths) > 1 and are_flags:  # "[0, 1, 1]"
        return {
            cell: [str(at) for at, flag in enumerate(flags) if _flag(flag)]
            for cell, flags in lists.items()
        }
    return lists


def _refuse_names_with_spaces(cells: Collection[str]) -> None:
    """A label in a list also stands alone, or at another place. The "lion" of "sea lion" never."""
    later = {word for cell in cells for word in cell.split()[1:]}
    if later and later.isdisjoint(word for cell in cells for word in cell.split()[:1]):
        example = next(cell for cell in cells if cell.split()[1:])
        raise TableError(
            f"'{example[:200]}' could be one label or several. Set data.label_separator=none if it "
            "is one, or \"data.label_separator=' '\"."
        )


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
    if cell == "set()":
        return True
    return len(cell) > 1 and cell[0] + cell[-1] in _BRACKETS and cell[0] not in _bare(cell)[1:]


def _bare(cell: str) -> str:
    return _QUOTED.sub("", cell)


def _bracketed(cell: str) -> list[str]:
    """As Python, JSON or NumPy print a list. Python would join NumPy's `['a' 'b']` into one."""
    inner = "" if cell == "set()" else re.sub(r"np\.\w+\((.*?)\)", r"\1", cell[1:-1])
    if quoted := _QUOTED.findall(inner):
        return [*map(_unquoted, quoted), *re.findall(r"[^\s,;]+", _bare(inner))]
    are_numbers = re.fullmatch(r"[\d\s.]*", inner)
    return inner.split() if are_numbers else re.split(f"[{_SEPARATORS}]", inner)


def _unquoted(text: str) -> str:
    if "\\" in text:
        with suppress(ValueError, SyntaxError):
            return str(json.loads(text) if text[0] == '"' else ast.literal_eval(text))
    return text[1:-1]


def multi_hot(lists: Sequence[Iterable[str]]) -> tuple[list[str], np.ndarray]:
    """The labels that occur, and a row of bools for each list."""
    numbers: dict[str, int] = {}
    rows, columns = [], []
    for row, labels in enumerate(lists):
        for label in labels:
            rows.append(row)
            columns.append(numbers.setdefault(label, len(numbers)))
    refuse_past(len(numbers), MAX_CLASSES, "different labels", "Is data.label_column right?")
    refuse_past(len(lists) * len(numbers), MAX_LABEL_CELLS, "pairs of an image and a label")
    flags = np.zeros((len(lists), len(numbers)), bool)
    flags[rows, columns] = True
    return list(numbers), flags


@functools.lru_cache(1000)
def _flag(cell: str) -> float | None:
    return _FLAG_WORDS.get(cell.lower(), bare_number(cell))


def are_flags(cells: Sequence[str]) -> bool:
    """Mostly, so that a stray cell is named as a fault and does not hide its column."""
    filled = list(islice(filter(None, cells), 1000))
    return sum(_flag(cell) in (0, 1, -1) for cell in filled) >= 0.8 * len(filled) > 0


def read_flags(table: Table, columns: Sequence[int]) -> np.ndarray:
    """(rows, columns) of bools."""
    flags = np.stack([np.array(list(map(_flag, table.cells(at))), np.float32) for at in columns], 1)
    # Beside 0 or an empty cell, -1 means "unsure", which is neither yes nor no.
    for row, at in np.argwhere(~np.isin(flags, (1, 0 if 0 in flags else -1)))[:1]:
        raise TableError(
            f"line {table.lines[row]} has '{table.cells(columns[at])[row]}' in the column "
            f"{table.header[columns[at]]}, where 0 or 1 is expected. Correct it, or list the label "
            "columns in data.label_column."
        )
    return flags == 1
