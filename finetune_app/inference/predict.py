"""`finetune-app predict` and `embed`: a row for each image file."""

import csv
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import torch

from finetune_app.data.decode import UnreadableImage, read_file
from finetune_app.inference.inputs import find_images
from finetune_app.inference.predictor import Predictor
from finetune_app.inference.unfamiliar import Tally
from finetune_app.runtime import terminal
from finetune_app.runtime.errors import UserError
from finetune_app.runtime.files import replacing
from finetune_app.runtime.spreadsheet import as_text
from finetune_app.tasks.task import Question


class _Files:
    """Goes through the readable files with a progress bar, and names the others."""

    def __init__(self, predictor: Predictor, inputs: Sequence[Path]) -> None:
        self._predictor, self.unreadable = predictor, 0
        self._paths, self._count = find_images(inputs)

    def rows(
        self, forward: Callable[[torch.Tensor], torch.Tensor]
    ) -> Iterator[tuple[str, np.ndarray]]:
        with terminal.progress_bar() as bar:
            results = self._predictor.rows(forward, self._paths, read_file)
            for path, row in bar.track(results, total=self._count, description="Predicting"):
                if isinstance(row, UnreadableImage):
                    terminal.say(f"Cannot read {path}: {row}", stderr=True)
                    self.unreadable += 1
                else:
                    yield str(path), row


def write_predictions(
    predictor: Predictor, inputs: Sequence[Path], question: Question, output: TextIO, as_json: bool
) -> int:
    """Returns how many images could not be read."""
    task = predictor.task
    answer, files, table = task.answerer(question), _Files(predictor, inputs), csv.writer(output)
    tally = Tally(predictor.novelty)
    if not as_json:
        example = answer(np.zeros(len(task.classes))) | Tally(None).add(0)
        table.writerow(_header({"path": "", **example}))
    for path, row in files.rows(predictor.logits_and_novelty):
        fields = {"path": path, **answer(task.values(row[None, :-1])[0]), **tally.add(row[-1])}
        if as_json:
            print(json.dumps(fields), file=output)
        else:
            table.writerow(_cells(fields))
    tally.warn_if_unusual()
    return files.unreadable


def write_table(rows: Iterable[dict[str, Any]], output: TextIO) -> None:
    """Rows that have the same fields, in the CSV form of `predict`."""
    table = csv.writer(output)
    for number, fields in enumerate(rows):
        if not number:
            table.writerow(_header(fields))
        table.writerow(_cells(fields))


def write_embeddings(predictor: Predictor, inputs: Sequence[Path], output: Path) -> int:
    """Returns how many images could not be read."""
    files = _Files(predictor, inputs)
    with replacing(output) as scratch, scratch.open("wb") as file:
        if not (found := list(files.rows(predictor.embeddings))):
            raise UserError("None of the images can be read.")
        paths, rows = zip(*found, strict=True)
        np.savez(file, paths=np.array(paths), embeddings=np.stack(rows))
    return files.unreadable


def _header(fields: dict[str, Any]) -> list[str]:
    """An object gets a column for each key. A class called `label` gets `probabilities.label`."""
    columns = []
    for name, value in fields.items():
        keys = value if isinstance(value, dict) else ()
        columns += [f"{name}.{key}" if key in fields else as_text(key) for key in keys] or [name]
    return columns


def _cells(fields: dict[str, Any]) -> Iterator[Any]:
    for value in fields.values():
        if isinstance(value, dict):
            yield from value.values()
        elif isinstance(value, list | bool):  # any other separator could be part of a label
            yield json.dumps(value, ensure_ascii=False)
        else:
            yield as_text(value) if isinstance(value, str) else value
