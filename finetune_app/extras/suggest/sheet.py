"""Write the suggestions: a CSV to fill in, and a contact sheet beside it."""

import csv
import hashlib
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, PackageLoader

from finetune_app.core.errors import UserError
from finetune_app.core.files import as_text, require_writable, write_bytes, write_text
from finetune_app.data.labels.readers import GUESS, REASON


@dataclass(frozen=True)
class Suggestion:
    path: Path  # absolute, so that the CSV may be saved anywhere
    reason: str
    thumbnail: str  # empty if the image cannot be read
    guess: str = ""


def write_suggestions(
    table: Path, suggestions: Sequence[Suggestion], columns: Sequence[str], classes: Sequence[str]
) -> None:
    """`columns` are left empty for the labels, and `classes` are those that the model knows."""
    content = _csv_content(suggestions, columns)
    templates = Environment(loader=PackageLoader(__package__, ""), autoescape=True)
    page = templates.get_template("sheet.html").render(
        table=table, digest=_digest(content), suggestions=suggestions, classes=classes
    )
    require_replaceable(table)  # somebody may have been labelling while the images were read
    write_text(sheet_of(table), page)
    write_bytes(table, content)


def require_replaceable(table: Path) -> None:
    """A CSV that was changed in any way may hold labels. The sheet has its digest as written."""
    if table.suffix.lower() != ".csv":
        raise UserError(f"--output must end in .csv, unlike {table}.")
    sheet = sheet_of(table)
    require_writable(sheet, "contact sheet")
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


def _csv_content(suggestions: Sequence[Suggestion], columns: Sequence[str]) -> bytes:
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
