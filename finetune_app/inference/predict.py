"""`finetune-app predict`: labels for files and folders, as CSV or JSON lines."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from finetune_app.data.decode import UnreadableImage
from finetune_app.data.walk import Walker
from finetune_app.inference.classify import classify
from finetune_app.models.model_folder import Classifier
from finetune_app.runtime import terminal
from finetune_app.runtime.errors import UserError, listing

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]\d+(\.\d+)?")


def predict(
    classifier: Classifier,
    inputs: Sequence[Path],
    output: TextIO,
    as_json: bool,
    top_k: int,
    batch_size: int,
) -> int:
    """Returns how many images could not be read. Each is named on standard error."""
    if missing := [str(path) for path in inputs if not path.exists()]:
        raise UserError(f"These do not exist:{listing(missing)}")
    # Walked twice, to count and to predict, so that no list of all files is held.
    walker = Walker()
    count = sum(1 for _ in _images(inputs, walker))
    for warning in walker.warnings():
        terminal.say(f"Warning: {warning}", stderr=True)
    if not count:
        raise UserError(f"Found no images in {', '.join(map(str, inputs))}.")

    top_k = min(top_k, len(classifier.classes))
    suffixes = ["", *(f"_{place}" for place in range(2, top_k + 1))]
    columns = ["path", *(name + s for s in suffixes for name in ("label", "confidence"))]
    table = csv.writer(output)
    if not as_json:
        table.writerow(columns)
    unreadable = 0
    for path, result in classify(classifier, _images(inputs, Walker()), count, batch_size):
        if isinstance(result, UnreadableImage):
            terminal.say(f"Cannot read {path}: {result}", stderr=True)
            unreadable += 1
            continue
        row: list[Any] = [str(path)]
        for confidence, number in zip(*(part.tolist() for part in result.topk(top_k)), strict=True):
            row += [classifier.classes[number], round(confidence, 6)]
        if as_json:
            print(json.dumps(dict(zip(columns, row, strict=True))), file=output)
        else:
            table.writerow(_as_text(cell) if isinstance(cell, str) else cell for cell in row)
    return unreadable


def _images(inputs: Iterable[Path], walker: Walker) -> Iterator[Path]:
    for path in inputs:
        yield from walker.images(path) if path.is_dir() else [path]


def _as_text(cell: str) -> str:
    """A leading apostrophe stops a spreadsheet from running the cell as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell
