"""Find the table in a label file, as a spreadsheet or a script saves it."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from finetune_app.core.config import DataConfig
from finetune_app.data.labels.columns import EXTENSION, is_image_name
from finetune_app.data.labels.table import (
    Line,
    Table,
    TableError,
    Test,
    columns_of,
    named,
    plain,
    usual,
)
from finetune_app.data.samples import MAX_IMAGES, refuse_past
from finetune_app.data.text import bare_number

# The CSV of `finetune-app suggest`, once somebody has typed labels into it.


REASON, GUESS = "reason", "guess"
_REASON = re.compile(r"(in doubt|typical): like \d+ image\(s\)")


def reason(is_doubted: bool, images: float) -> str:
    return f"{'in doubt' if is_doubted else 'typical'}: like {max(1, round(images))} image(s)"


def without_guesses(table: Table) -> Table:
    """Its columns for labels, and how to read them. Any other table stays as it is.

    It is known by its reasons and not by its header, so that no edit can make the guess a label.
    """
    reasons = [at for at, column in enumerate(table.columns) if column.share(_REASON.match) > 0.5]
    if not reasons:
        return table
    guesses = [at for at, name in enumerate(table.header) if plain(name) == GUESS]
    dropped = {*reasons, *(guesses or [reasons[0] + 1])}
    table = replace(table, columns=[c for at, c in enumerate(table.columns) if at not in dropped])
    # The keys that name columns may be meant for the file of earlier labels.
    config = table.config
    own = config.label_column if all(map(table.named, config.label_columns)) else None
    split = config.split_column if table.named(config.split_column or "") else None
    config = replace(config, file_column=None, label_column=own, split_column=split)
    return replace(table, config=replace(config, empty_labels="unlabelled"))


# Find the table in a label file, as a spreadsheet or a script saves it.


# Labels as JSON objects, among them Label Studio's tasks and answers.


_parse = partial(json.loads, parse_int=str, parse_float=str, parse_constant=str)
# Label Studio's kinds of answer about a whole image.
_ANSWERS = ("choices", "number", "rating")


def read_records(text: str, config: DataConfig) -> Table:
    """JSON lines, or one JSON list of the same objects. Their places stand for lines."""
    floats: set[str] = set()

    def keep_float(cell: str) -> str:
        floats.add(cell)
        return cell

    if not text.lstrip().startswith("["):  # no string holds a line break, so these lie between
        text = "[" + re.sub(r"}(?=[ \t]*[\r\n]\s*{)", "},", text) + "]"
    try:
        records = _parse(text, parse_float=keep_float)
    except (ValueError, RecursionError) as error:
        raise TableError(f"it is no list of JSON objects, nor one on each line: {error}.") from None
    rows, declared = [], dict[str, Any]()
    for line, record in enumerate(records, 1):
        try:
            is_task = {"data", "annotations"} <= record.keys()
            for answers in _annotations(record) if is_task else [{}]:
                rows.append((line, (record["data"] if is_task else record) | answers))
                declared |= answers
        except (AttributeError, KeyError, TypeError):
            raise TableError(f"item {line} is no row of labels, nor Label Studio's.") from None
    header = list(dict.fromkeys(key for _, row in rows for key in row))
    if len(header) > max(1000, 2 * min((len(row) for _, row in rows), default=0)):
        raise TableError("its objects do not have the same keys.")
    cells = [(line, [_cell(row.get(key)) for key in header]) for line, row in rows]
    columns = [replace(c, is_declared=c.name in declared) for c in columns_of(header, cells)]
    return Table(columns, config, typed_numbers=floats)


def _annotations(task: dict[str, Any]) -> list[dict[str, Any]]:
    """What each annotator answered about the whole image. The parts of a region have an `x`."""
    results = (each["result"] for each in task["annotations"] if not each.get("was_cancelled"))
    return [
        {r["from_name"]: r["value"] for r in own if r["type"] in _ANSWERS and "x" not in r["value"]}
        for own in results
    ]


def unwrapped(cell: str) -> str:
    """Label Studio's CSV holds an answer as JSON: `{"choices": ["a", "b"]}`."""
    if cell.startswith(('{"', '[{"')):
        with suppress(ValueError, RecursionError):
            return _cell(_parse(cell))
    return cell


def _cell(value: Any) -> str:
    answer = value[0] if isinstance(value, list) and len(value) == 1 else value
    if isinstance(answer, dict) and len(answer) == 1 and next(iter(answer)) in _ANSWERS:
        [value] = answer.values()
        value = value[0] if isinstance(value, list) and len(value) == 1 else value
    if value is None or isinstance(value, str):
        return (value or "").strip()
    return json.dumps(value, ensure_ascii=False)


# Find the table in a label file, as a spreadsheet or a script saves it.


MAX_BYTES = 4_000_000_000

_HEADER_WITHIN_ROWS = 50
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_SPACED_NAME = re.compile(rf"^ *([^\"\s][^\"\r\n]{{0,4096}}?{EXTENSION})(?= |\r?$)", re.I | re.M)


def read_table(path: Path, config: DataConfig, on_disk: Sequence[Test]) -> Table:
    """`on_disk` tell, from strict to loose, whether a cell is the id of an image."""
    refuse_past(path.stat().st_size, MAX_BYTES, f"bytes in {path}")
    if path.suffix.lower() in _WORKBOOKS:
        text, floats = _first_sheet(path)
    else:
        text = _text_of(path, config.encoding)
        floats = set()
    refuse_past(max(text.count("\n"), text.count("\r")), MAX_IMAGES, f"lines in {path}")
    if not text.strip():
        raise TableError("it is empty.")
    if re.match(r'\s*(\[\s*)?\{\s*"', text):
        return read_records(text, config)

    heads = {delimiter: _head(text, delimiter) for delimiter in "\t;,| "}
    seen = {cell for head in heads.values() for row in head if row[1:] for cell in row}
    is_image = next((t for t in (is_image_name, *on_disk) if any(map(t, seen))), is_image_name)

    def evidence(delimiter: str) -> tuple[float, float]:
        """Rows that fall into an image and more. Titles and cells hold spaces too."""
        rows, weight = [row for row in heads[delimiter] if row[1:]], 0.5 if delimiter == " " else 1
        return weight * sum(any(map(is_image, row)) for row in rows), weight * len(rows)

    delimiter = max(heads, key=evidence)
    start, has_header = _start(heads[delimiter], is_image, config) if config.header else (0, False)
    rows = list(islice(_lines(text, delimiter), start, None))
    width = max((len(cells) for _, cells in rows), default=0)
    header = rows[0][1] if has_header else [str(number + 1) for number in range(width)]
    rows = [row for row in rows if row[1] != header]  # files that were joined repeat it
    # R and CelebA leave out the name of the first column, which holds files or row numbers.
    is_short = rows and all(len(cells) == len(header) + 1 for _, cells in rows)
    if is_short and all(is_image(rows[0][1][at + 1]) for at in usual(header, "file")):
        header = ["", *header]
    for line, cells in rows:
        if len(cells) > len(header):
            raise TableError(
                f"line {line} has {len(cells)} cells under a header of {len(header)}. Put quotes "
                "around a cell that holds the separator."
            )
    return Table(columns_of(header, rows), config, has_header, delimiter, typed_numbers=floats)


def _first_sheet(path: Path) -> tuple[str, set[str]]:
    """As text, and those of its cells that are stored as floats."""
    import pandas as pd
    from python_calamine import CalamineError

    try:
        sheet = pd.read_excel(path, engine="calamine", header=None, dtype=object, na_filter=False)
    except CalamineError as error:
        raise TableError(f"it cannot be read as a workbook ({error}).") from None
    floats = {str(cell) for cell in sheet.to_numpy().flat if isinstance(cell, float)}
    return sheet.map(str).to_csv(sep="\t", header=False, index=False), floats


def _text_of(path: Path, encoding: str) -> str:
    """A byte-order mark outranks `encoding`."""
    stated = json.detect_encoding(content := path.read_bytes())
    try:
        return content.decode(encoding if stated == "utf-8" else stated).removeprefix("\ufeff")
    except (UnicodeError, LookupError) as error:
        raise TableError(
            f"it cannot be read as {encoding} text ({error}). Save it as CSV UTF-8, or set "
            "data.encoding, such as cp1252."
        ) from None


def _start(rows: list[list[str]], is_image: Test, config: DataConfig) -> tuple[int, bool]:
    """How many rows come before the table, and whether it starts with a header."""

    def roles(row: list[str]) -> int:
        given = {"file": config.file_column, "label": next(iter(config.label_columns), None)}
        return sum(bool(named(row, name) if name else usual(row, r)) for r, name in given.items())

    def is_data(row: list[str]) -> bool:
        """An id can be any word or number, also one in a header or the count above it."""
        return any(map(is_image_name if roles(row) or len(row) < 2 else is_image, row))

    first = next((at for at, row in enumerate(rows) if is_data(row)), None)
    width = 2 if first is None else max(2, len(rows[first]) - 1)
    # A header names columns, or is at least a whole row without numbers.
    ranks = {
        at: (roles(row), -at if first is None else at)
        for at, row in enumerate(rows[:first])
        if (roles(row) and row[1:])
        or (len(row) >= width and all(bare_number(cell) is None for cell in row))
    }
    return (max(ranks, key=ranks.__getitem__), True) if ranks else (first or 0, False)


def _head(text: str, delimiter: str) -> list[list[str]]:
    try:
        return [row for _, row in islice(_lines(text[:1_000_000], delimiter), _HEADER_WITHIN_ROWS)]
    except TableError:
        return []


def _lines(text: str, delimiter: str) -> Iterator[Line]:
    """The rows that hold anything, without empty cells at the end."""
    if delimiter == " ":  # a file's name may hold spaces, and ends at its extension
        text = _SPACED_NAME.sub(_quoted_if_first, text.replace("\t", " "))
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for row in reader:
            cells = [unwrapped(cell.replace("\0", "").strip()) for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise TableError(f"line {line} cannot be read: {error}. Is a quote left open?") from None


def _quoted_if_first(name: re.Match[str]) -> str:
    """Two spaces in a row, or a number first, rather mean that other columns come before it."""
    return name[0] if re.search(r"  |^[\d.,-]+ ", name[1]) else f'"{name[1]}"'
