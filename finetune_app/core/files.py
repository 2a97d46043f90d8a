"""Write files safely: never half-written, never over a foreign file, and with a format version."""

import json
import math
import mmap
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from finetune_app.core.errors import UserError

FORMAT_VERSION = 4
# A file name that is not UTF-8 comes out as the bytes that it has on disk.
TEXT_OPTIONS: dict[str, Any] = {"encoding": "utf-8", "errors": "surrogateescape", "newline": ""}
HEAT_MAP_MARK = "finetune-app heat map"

# How each kind of output is recognised. The patterns match from the start of the file.
_SIGNATURES = {
    "list of predictions": (
        # As CSV
        rb"path,(label,confidence|labels(,[^\n]*)?\r\n[^\n]*\[|[^\n]*,novelty,unfamiliar\r)"
        # As JSON lines
        rb'|\{"path": "[^\n]*"(confidence": |labels": \[|(values|outputs)": \{)'
    ),
    "file of embeddings": rb"PK.{28}paths\.npy.*embeddings\.npy",
    "ONNX export": rb"\x08.\x12\x07pytorch.*format_version",
    "report": rb"<!doctype html>.{,100000}? - finetune-app</title>",
    "labelling page": rb'<!doctype html>.{,100}content="finetune-app suggest ',
    "comparison": rb'<!doctype html>.{,100}content="finetune-app compare"',
    "list of scored images": rb"path,truth,[^\n]*novelty,unfamiliar,is_right\r",
    "heat map": rb"\x89PNG.{,200}" + HEAT_MAP_MARK.encode(),
}
_FORMULA_START = re.compile(r"'*(\s*[=+\-@]|[\t\r])")  # with apostrophes, so that it can be undone
_SIGNED_NUMBER = re.compile(r"[+-]\d+(\.\d+)?")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` once the block has succeeded.

    So neither a kill nor a full disk leaves `path` half-written.
    """
    if path.exists() and not path.is_file():  # renaming onto /dev/null would replace the device
        raise UserError(f"Cannot write {path}: it is not a regular file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".partial-{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield scratch
        flush_to_disk(scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def writing_text(path: Path) -> Iterator[TextIO]:
    """As `replacing`, for rows that come one by one."""
    with replacing(path) as scratch, scratch.open("w", **TEXT_OPTIONS) as file:
        yield file


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))  # file names need not be UTF-8


def write_record(path: Path, record: dict[str, Any]) -> None:
    """Write a JSON file that carries the format version."""
    text = to_json({"format_version": FORMAT_VERSION, **record}, indent=1)
    write_text(path, text + "\n")


def read_record(path: Path) -> dict[str, Any]:
    try:
        record: dict[str, Any] = json.loads(path.read_bytes())
        is_newer = record["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged, or was not written by finetune-app.") from error
    if is_newer:
        raise UserError(
            f"{path} has format version {record['format_version']}, and this finetune-app reads "
            f"up to {FORMAT_VERSION}. Upgrade finetune-app."
        )
    return record


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: NaN and infinity, which most parsers refuse, become null."""
    return json.dumps(_without_non_finite(value), indent=indent)


def _without_non_finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_non_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def may_write(path: Path, kind: str) -> bool:
    """A command replaces a file only if that is empty or an earlier output of the same kind."""
    if not path.is_file() or path.stat().st_size == 0:
        return True
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return bool(re.match(_SIGNATURES[kind], content, re.DOTALL))


def require_writable(path: Path, kind: str) -> None:
    if not may_write(path, kind):
        raise UserError(
            f"{path} exists and is not an earlier {kind}, so it is left as it is. Name another "
            "file with --output."
        )


def as_text(cell: str) -> str:
    """A CSV cell, with a leading apostrophe if a spreadsheet would run it as a formula."""
    if _FORMULA_START.match(cell) and not _SIGNED_NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell


def from_text(cell: str) -> str:
    """The reverse of `as_text`."""
    return cell.removeprefix("'") if _FORMULA_START.match(cell) else cell
