"""A command replaces a file only if that is an earlier output of the same kind."""

import mmap
import re
from pathlib import Path

from finetune_app.runtime.errors import UserError

HEAT_MAP_MARK = "finetune-app heat map"

# Matched from the start of the file.
_SIGNS = {
    "list of predictions": (
        rb"path,(label,confidence|labels(,[^\n]*)?\r\n[^\n]*\[|[^\n]*,novelty,unfamiliar\r)"
        rb'|\{"path": "[^\n]*"(confidence": |labels": \[|(values|outputs)": \{)'
    ),
    "file of embeddings": rb"PK.{28}paths\.npy.*embeddings\.npy",
    "ONNX export": rb"\x08.\x12\x07pytorch.*format_version",
    "report": rb"<!doctype html>.{,100000}? - finetune-app</title>",
    "contact sheet": rb'<!doctype html>.{,100}content="finetune-app suggest ',
    "heat map": rb"\x89PNG.{,200}" + HEAT_MAP_MARK.encode(),
}


def may_write(path: Path, kind: str) -> bool:
    if not path.is_file() or not path.stat().st_size:
        return True
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return bool(re.match(_SIGNS[kind], content, re.DOTALL))


def require_writable(path: Path, kind: str) -> None:
    if not may_write(path, kind):
        raise UserError(
            f"{path} exists and is not an earlier {kind}, so it is left as it is. Name another "
            "file with --output."
        )
