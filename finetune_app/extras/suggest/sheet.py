"""Write the suggestions: a CSV to fill in, and a page to label in beside it."""

import csv
import hashlib
import io
from collections.abc import Sequence
from pathlib import Path

from finetune_app.core.errors import UserError
from finetune_app.core.files import as_text, require_writable, write_bytes
from finetune_app.data.labels.readers import GUESS, REASON
from finetune_app.extras.labelling.page import Field, Item, write_page

_MAX_COUNT = 10_000


def write_suggestions(
    table: Path, suggestions: Sequence[Item], fields: Sequence[Field], advice: str
) -> None:
    """The columns of `fields` are left empty for the labels."""
    content = _csv_content(suggestions, [field.name for field in fields])
    require_replaceable(table)  # somebody may have been labelling while the images were read
    mark = f"suggest {_digest(content)}"
    write_page(sheet_of(table), suggestions, fields, table.name, mark, advice)
    write_bytes(table, content)


def check_request(table: Path, count: int | None) -> None:
    """Before any image is read."""
    if count is not None and not 0 < count <= _MAX_COUNT:
        raise UserError(f"--count is {count:,}, and the limit is from 1 to {_MAX_COUNT:,}.")
    require_replaceable(table)


def require_replaceable(table: Path) -> None:
    """A CSV that was changed in any way may hold labels. The sheet has its digest as written."""
    if table.suffix.lower() != ".csv":
        raise UserError(f"--output must end in .csv, unlike {table}.")
    sheet = sheet_of(table)
    require_writable(sheet, "labelling page")
    content = table.read_bytes() if table.is_file() else b""
    if not content:
        return
    is_unchanged = sheet.is_file() and _digest(content).encode() in sheet.read_bytes()
    if not is_unchanged:
        raise UserError(
            f"{table} exists and may hold labels, so it is left as it is. Name another file with "
            "--output."
        )


def sheet_of(table: Path) -> Path:
    return table.with_suffix(".html")


def _csv_content(suggestions: Sequence[Item], columns: Sequence[str]) -> bytes:
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(["path", *map(as_text, columns), REASON, GUESS])
    blanks = [""] * len(columns)
    for suggestion in suggestions:
        writer.writerow([suggestion.path, *blanks, suggestion.reason, as_text(suggestion.guess)])
    text = buffer.getvalue()
    # Without a byte order mark, Excel takes UTF-8 for the local code page and garbles the names.
    encoding = "ascii" if text.isascii() else "utf-8-sig"
    return text.encode(encoding, "surrogateescape")


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
