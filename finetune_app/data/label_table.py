"""Find the table in a label file, as a spreadsheet or a script saves it."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from finetune_app.config import DataConfig
from finetune_app.runtime.errors import UserError

_DELIMITERS = ",;\t"
_HEADER_WITHIN_ROWS = 50
# For each column, tiers of usual headers: a name from an earlier tier wins.
_USUAL_HEADERS = {
    "file": (
        "file filename filepath fname path relpath image imagename imagefile imagefilename "
        "imagepath img imgname imgfile imgpath photo picture",
        "imageid imgid fileid photoid",
        "id name",
    ),
    "label": (
        "label labelname class classname classlabel category categoryname target",
        "species breed tag classid labelid categoryid y",
    ),
    "split": ("split set subset partition dataset", "isvalid"),
}


@dataclass(frozen=True)
class Row:
    line: int
    file: str
    label: str
    split: str | None


Lines = list[tuple[int, list[str]]]


def read_label_table(path: Path, config: DataConfig) -> list[Row]:
    try:
        text = path.read_bytes().decode(config.encoding).removeprefix("\ufeff")
    except (UnicodeError, LookupError) as error:
        raise UserError(
            f"{path} cannot be read as {config.encoding} text ({error}). Save it as CSV UTF-8, or "
            "set data.encoding, such as cp1252 or utf-16."
        ) from None
    given = {"file": config.file_column, "label": config.label_column, "split": config.split_column}
    tables = [_lines(text, delimiter) for delimiter in _DELIMITERS]
    widest = max(tables, key=lambda lines: sum(len(cells) > 1 for _, cells in lines))
    try:
        if not widest:
            raise ValueError("it is empty.")
        if not config.header:
            return list(_rows(widest, _numbered(given), max(len(cells) for _, cells in widest)))
        for position in range(_HEADER_WITHIN_ROWS):
            for lines in (table for table in tables if position < len(table)):
                header = lines[position][1]
                if columns := _named(header, given):
                    body = [line for line in lines[position + 1 :] if line[1] != header]
                    rows = _rows(body, columns, len(header))
                    if "split" in columns and _plain(header[columns["split"]]) == "isvalid":
                        return [replace(row, split=_from_flag(str(row.split))) for row in rows]
                    return list(rows)
        first = next((cells for _, cells in widest if len(cells) > 1), widest[0][1])
        raise ValueError(
            f"no header names both a file column and a label column; the table starts with "
            f"{first}. Set data.file_column and data.label_column to their names or, with "
            "data.header=false, to their numbers."
        )
    except ValueError as error:
        raise UserError(f"Label file {path}: {error}") from None


def _lines(text: str, delimiter: str) -> Lines:
    """The rows that hold anything, with their line numbers and without empty cells at the end."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    lines = []
    line = 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                lines.append((line, cells))
            line = reader.line_num + 1
    except csv.Error:
        return []
    return lines


def _from_flag(cell: str) -> str:
    return {"true": "val", "1": "val", "false": "train", "0": "train"}.get(cell.lower(), cell)


def _plain(header: str) -> str:
    return re.sub(r"[\s_.-]", "", header).lower()


def _named(header: list[str], given: dict[str, str | None]) -> dict[str, int]:
    """Each role's column, or nothing if this row is not the header."""
    names = [_plain(cell) for cell in header]
    taken = {_plain(name) for name in given.values() if name}
    found: dict[str, list[int]] = {}
    for role, usual in _USUAL_HEADERS.items():
        chosen = given[role]
        tiers = [{_plain(chosen)}] if chosen else [set(tier.split()) - taken for tier in usual]
        matches = ([i for i, name in enumerate(names) if name in tier] for tier in tiers)
        found[role] = next(filter(None, matches), [])
    if not found["file"] or not found["label"]:
        return {}
    if given["split"] not in (None, "none") and not found["split"]:
        raise ValueError(f"data.split_column={given['split']} is not among {header}.")
    for role, columns in found.items():
        if len(columns) > 1:
            rivals = " and ".join(f"'{header[column]}'" for column in columns)
            raise ValueError(f"{rivals} could each be the {role} column. Set data.{role}_column.")
    return {role: columns[0] for role, columns in found.items() if columns}


def _numbered(given: dict[str, str | None]) -> dict[str, int]:
    numbers = {"file": "1", "label": "2"} | {role: n for role, n in given.items() if n}
    if not all(number.isdecimal() and int(number) > 0 for number in numbers.values()):
        raise ValueError("with data.header=false, give columns by their numbers, from 1.")
    return {role: int(number) - 1 for role, number in numbers.items()}


def _rows(lines: Lines, columns: dict[str, int], width: int) -> Iterator[Row]:
    for line, cells in lines:
        if len(cells) > width:
            raise ValueError(
                f"line {line} has {len(cells)} cells under a header of {width}. Put quotes "
                "around a cell that holds the separator."
            )
        values = {role: cells[at] if at < len(cells) else "" for role, at in columns.items()}
        for role in ("file", "label"):
            if not values[role]:
                raise ValueError(f"line {line} has no {role}: {cells}. Fill it in or delete it.")
            if "\n" in values[role]:
                raise ValueError(f"line {line} opens a quote that runs on into the next lines.")
        yield Row(line, values["file"], values["label"], values.get("split"))
