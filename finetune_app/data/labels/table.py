"""Find the table in a label file, as a spreadsheet or a script saves it."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from finetune_app.config import DataConfig
from finetune_app.data.formats import EXTENSIONS, HEIC_EXTENSIONS
from finetune_app.data.labels.headers import named, usual
from finetune_app.data.samples import MAX_IMAGES, refuse_past

MAX_BYTES = 4_000_000_000

_HEADER_WITHIN_ROWS = 50
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_EXTENSION = rf"\.(?:{'|'.join(sorted(e[1:] for e in EXTENSIONS | HEIC_EXTENSIONS))})"
_IMAGE_NAME = re.compile(rf"[^,;\t]+{_EXTENSION}", re.I)
_SPACED_NAME = re.compile(rf"^ *([^\"\s][^\"\r\n]{{0,4096}}?{_EXTENSION})(?= |\r?$)", re.I | re.M)

Line = tuple[int, list[str]]  # its number in the file, and its cells


class TableError(Exception):
    """The message is the problem, without the file's name."""


@dataclass(frozen=True)
class Table:
    """A label file's rows as text. Without a header row, the columns are named 1, 2 and so on."""

    header: list[str]
    rows: list[Line]
    has_header: bool = True
    delimiter: str = ""

    @property
    def lines(self) -> list[int]:
        return [line for line, _ in self.rows]

    def cells(self, column: int) -> list[str]:
        return [cells[column] if column < len(cells) else "" for _, cells in self.rows]


def is_image_name(cell: str) -> bool:
    return bool(_IMAGE_NAME.fullmatch(cell))


def read_table(path: Path, config: DataConfig) -> Table:
    refuse_past(path.stat().st_size, MAX_BYTES, f"bytes in {path}")
    try:
        text = _text_of(path, config.encoding)
    except (UnicodeError, LookupError) as error:
        raise TableError(
            f"it cannot be read as {config.encoding} text ({error}). Save it as CSV UTF-8, or "
            "set data.encoding, such as cp1252."
        ) from None
    refuse_past(max(text.count("\n"), text.count("\r")), MAX_IMAGES, f"lines in {path}")
    if not text.strip():
        raise TableError("it is empty.")
    if re.match(r'\s*(\[\s*)?\{\s*"', text):
        return _from_json(text)
    delimiter, start, has_header = _find_start(text, config)
    rows = list(islice(_lines(text, delimiter), start, None))
    if not has_header:
        width = max(len(cells) for _, cells in rows)
        return Table([str(number + 1) for number in range(width)], rows, False, delimiter)
    header = rows[0][1]
    rows = [row for row in rows if row[1] != header]  # files that were joined repeat it
    # R and CelebA leave out the name of the first column, which holds files or row numbers.
    is_short = rows and all(len(cells) == len(header) + 1 for _, cells in rows)
    if is_short and is_image_name(rows[0][1][0]) != bool(usual(header, "file")):
        header = ["" if usual(header, "file") else "file", *header]
    for line, cells in rows:
        if len(cells) > len(header):
            raise TableError(
                f"line {line} has {len(cells)} cells under a header of {len(header)}. Put quotes "
                "around a cell that holds the separator."
            )
    if not rows:
        raise TableError("it has a header and no rows.")
    return Table(header, rows, True, delimiter)


def _text_of(path: Path, encoding: str) -> str:
    """A workbook gives its first sheet. A byte-order mark outranks `encoding`."""
    if path.suffix.lower() in _WORKBOOKS:
        import pandas as pd
        from python_calamine import CalamineError

        try:
            sheet = pd.read_excel(path, engine="calamine", header=None, dtype=str, na_filter=False)
        except CalamineError as error:
            raise TableError(f"it cannot be read as a workbook ({error}).") from None
        return str(sheet.to_csv(sep="\t", header=False, index=False))
    content = path.read_bytes()
    stated = json.detect_encoding(content)
    return content.decode(encoding if stated == "utf-8" else stated).removeprefix("\ufeff")


def _find_start(text: str, config: DataConfig) -> tuple[str, int, bool]:
    """The delimiter, how many rows come before the table, and whether it starts with a header."""
    heads = {delimiter: _head(text, delimiter) for delimiter in "\t;,| "}
    widest = max(
        ",;\t| ", key=lambda d: sum(len(cells) > 1 for cells in heads[d]) / (1 + (d == " "))
    )

    def names_file(cells: list[str]) -> bool:
        given = config.file_column
        return len(cells) > 1 and bool(named(cells, given) if given else usual(cells, "file"))

    def names_both(cells: list[str]) -> bool:
        given = config.label_columns
        return names_file(cells) and bool(
            named(cells, given[0]) if given else usual(cells, "label")
        )

    # Spaces come last, because titles and cells hold them too.
    for delimiters in ("\t;,|", " "):
        rows = [(at, d, cells) for d in delimiters for at, cells in enumerate(heads[d])]
        rows.sort(key=lambda row: row[0])
        for at, delimiter, cells in rows:
            if config.header and names_both(cells):
                return delimiter, at, True
        for at, delimiter, cells in rows:
            if len(cells) > 1 and any(map(is_image_name, cells)):
                header = _header_above(heads[delimiter][:at], len(cells), names_file)
                if config.header and header is not None:
                    return delimiter, header, True
                while at and any(map(is_image_name, heads[delimiter][at - 1])):
                    at -= 1  # the first rows may lack their labels
                return delimiter, at if config.header else 0, False
        # Rows that name their images without an extension.
        for at, delimiter, cells in rows:
            below = heads[delimiter][at + 1 :]
            if config.header and names_file(cells) and all(len(c) <= len(cells) for c in below):
                return delimiter, at, True
    if not config.header and heads[widest]:
        return widest, 0, False
    first = next((cells for cells in heads[widest] if len(cells) > 1), heads[widest][:1])
    raise TableError(
        f"no header names both a file column and a label column; the table starts with "
        f"{str(first)[:300]}. Set data.file_column and data.label_column to their names or, with "
        "data.header=false, to their numbers."
    )


def _header_above(
    rows: list[list[str]], width: int, names_file: Callable[[list[str]], bool]
) -> int | None:
    """The nearest row that names a file column, or else the last one if it is wide enough."""
    naming = [at for at, cells in enumerate(rows) if names_file(cells)]
    is_wide = bool(rows) and len(rows[-1]) >= max(2, width - 1)
    if naming and (len(rows[naming[-1]]) >= width or not is_wide):
        return naming[-1]
    return len(rows) - 1 if is_wide else None


def _head(text: str, delimiter: str) -> list[list[str]]:
    try:
        lines = islice(_lines(text[:1_000_000], delimiter), _HEADER_WITHIN_ROWS)
        return [cells for _, cells in lines]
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
            cells = [cell.replace("\0", "").strip() for cell in row]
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


def _from_json(text: str) -> Table:
    """JSON lines, or one JSON list of the same objects."""
    records: list[tuple[int, Any]] = []
    is_list = text.lstrip().startswith("[")
    for line, part in enumerate([text] if is_list else re.split(r"\r\n?|\n", text), 1):
        try:
            if part.strip():
                value = json.loads(part, parse_int=str, parse_float=str, parse_constant=str)
                records += enumerate(value, 1) if is_list else [(line, value)]
        except (ValueError, RecursionError) as error:
            line = error.lineno if is_list and isinstance(error, json.JSONDecodeError) else line
            raise TableError(
                f"line {line} is not valid JSON, or too deeply nested. Write one object on each "
                "line, with a key for the file and one for the label."
            ) from None
    for line, record in records:
        if not isinstance(record, dict):
            raise TableError(f"line {line} is not a JSON object.")
    header = list(dict.fromkeys(key for _, record in records for key in record))
    if len(header) > max(1000, 2 * min(len(record) for _, record in records)):
        raise TableError("its objects do not have the same keys.")
    return Table(header, [(n, [_cell(record.get(k)) for k in header]) for n, record in records])


def _cell(value: Any) -> str:
    if value is None or isinstance(value, str):
        return (value or "").strip()
    return json.dumps(value, ensure_ascii=False)
