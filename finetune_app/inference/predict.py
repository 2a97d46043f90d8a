"""`finetune-app predict` and `embed`: a row for each image file."""

import csv
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO, TypeVar

import numpy as np
import torch

from finetune_app.core import terminal
from finetune_app.core.errors import UserError, listing
from finetune_app.core.files import as_text, replacing
from finetune_app.data.images.decode import UnreadableImage, read_file
from finetune_app.data.sources.folders import list_images
from finetune_app.inference.predictor import Answers, Predictor
from finetune_app.inference.spots import Reading
from finetune_app.tasks.task import Question

# The image files behind the paths that a command was given.


def find_images(inputs: Sequence[Path]) -> tuple[Iterator[Path], int]:
    """The files and their number. A folder's masks are left out, as in training."""
    if missing := [str(path) for path in inputs if not path.exists()]:
        raise UserError(f"These do not exist:{listing(missing)}")
    found = list(map(list_images, inputs))
    for source in found:
        for warning in source.warnings:
            terminal.say(f"Warning: {warning}", stderr=True)
    if not (total := sum(map(len, found))):
        raise UserError(f"Found no images in {', '.join(map(str, inputs))}.")
    return (source.path(index) for source in found for index in range(len(source))), total


# `finetune-app predict` and `embed`: a row for each image file.


T = TypeVar("T")


@dataclass
class Files:
    """Goes through the readable files with a progress bar, and names the others."""

    predictor: Predictor
    paths: Iterable[Path]
    count: int
    load: Callable[[Path], bytes] = read_file
    on_seen: Callable[[Path, bool, bool], None] | None = None  # see `Predictor.rows`
    unreadable: int = 0

    def rows(
        self, forward: Callable[[torch.Tensor], torch.Tensor]
    ) -> Iterator[tuple[str, np.ndarray]]:
        return self.readable(self.predictor.rows(forward, self.paths, self.load, self.on_seen))

    def readable(
        self, results: Iterable[tuple[Path, T | UnreadableImage]]
    ) -> Iterator[tuple[str, T]]:
        with terminal.progress_bar() as bar:
            for path, row in bar.track(results, total=self.count, description="Predicting"):
                if isinstance(row, UnreadableImage):
                    terminal.say(f"Cannot read {path}: {row}", stderr=True)
                    self.unreadable += 1
                else:
                    yield str(path), row


def write_predictions(
    predictor: Predictor,
    inputs: Sequence[Path],
    question: Question,
    output: TextIO,
    as_json: bool,
    spots: int = 0,
    full_resolution: bool = False,
) -> int:
    """Returns how many images could not be read."""
    task, table = predictor.task, csv.writer(output)
    reading = Reading(predictor, question, spots, full_resolution)
    files = Files(predictor, *find_images(inputs))
    if not as_json:
        example = Answers(task, None, question).of(np.zeros(len(task.classes) + 1))
        table.writerow(_header({"path": "", **example}) + ["spots"] * bool(spots))
    for path, answer in files.readable(reading.fields(files.paths, files.load)):
        fields = {"path": path, **answer}
        if as_json:
            print(json.dumps(fields), file=output)
        else:
            table.writerow(_cells(fields))
    reading.warn()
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
    files = Files(predictor, *find_images(inputs))
    with replacing(output) as scratch, scratch.open("wb") as file:
        if not (found := list(files.rows(predictor.embeddings))):
            raise UserError("None of the images can be read.")
        paths, rows = zip(*found, strict=True)
        np.savez(file, paths=np.array(paths), embeddings=np.stack(rows))
    return files.unreadable


def _header(fields: dict[str, Any]) -> list[str]:
    """An object gets a column for each key. A class called `label` gets `probabilities.label`."""
    columns = []
    for (name, *keys), _ in _leaves(fields):
        if keys[1:] in (["label"], ["value"]):  # an output's answer goes under its own name
            keys.pop()
        is_taken = not keys or keys[0] in fields
        columns.append(as_text(".".join([name, *keys] if is_taken else keys)))
    return columns


def _cells(fields: dict[str, Any]) -> Iterator[Any]:
    for _, value in _leaves(fields):
        if isinstance(value, list | bool):  # any other separator could be part of a label
            yield json.dumps(value, ensure_ascii=False)
        else:
            yield as_text(value) if isinstance(value, str) else value


def _leaves(fields: dict[str, Any], *above: str) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in fields.items():
        if isinstance(value, dict):
            yield from _leaves(value, *above, key)
        else:
            yield (*above, key), value
