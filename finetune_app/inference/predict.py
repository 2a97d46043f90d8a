"""`finetune-app predict` and `embed`: a row for each image file."""

import csv
import json
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO, TypeVar

import numpy as np

from finetune_app.core import terminal
from finetune_app.core.errors import UserError, listing
from finetune_app.core.files import as_text, replacing
from finetune_app.data.images.formats import UnreadableImage, read_file
from finetune_app.data.sources.archives import listed
from finetune_app.data.sources.folders import list_images
from finetune_app.inference.predictor import Answers, Predictor
from finetune_app.inference.spots import PredictionPass
from finetune_app.tasks.task import PredictOptions

T = TypeVar("T")


def write_predictions(
    predictor: Predictor,
    inputs: Sequence[Path],
    options: PredictOptions,
    output: TextIO,
    as_json: bool,
    spots: int = 0,
    full_resolution: bool = False,
) -> int:
    """Write a CSV row or a JSON line for each image. Returns how many could not be read."""
    reading = PredictionPass(predictor, options, spots, full_resolution)
    paths, total = find_images(inputs)
    writer = csv.writer(output)
    if not as_json:
        # From a made-up answer, so that there is a header even if no image can be read.
        blank_row = np.zeros(len(predictor.task.classes) + 1)
        example = Answers(predictor.task, None, options).of(blank_row)
        header = _header({"path": "", **example})
        if spots:
            header.append("spots")
        writer.writerow(header)

    written = 0
    shows_bar = not output.isatty()  # where the rows themselves show the progress
    for path, answer in skip_unreadable(reading.fields(paths, read_file), total, shows_bar):
        fields = {"path": str(path), **answer}
        if as_json:
            print(json.dumps(fields), file=output)
        else:
            writer.writerow(_cells(fields))
        written += 1
    reading.warn()
    return total - written


def write_embeddings(predictor: Predictor, inputs: Sequence[Path], output: Path) -> int:
    """Write an .npz file of paths and embeddings. Returns how many images could not be read."""
    paths, total = find_images(inputs)
    names = []
    # The rows wait on disk, since the file must begin with their number.
    with replacing(output) as scratch, tempfile.TemporaryFile(dir=scratch.parent) as rows:
        results = predictor.rows(predictor.embeddings, paths, read_file)
        for path, embedding in skip_unreadable(results, total):
            names.append(str(path))
            rows.write(embedding.tobytes())
        if not names:
            raise UserError("None of the images can be read.")

        header = np.lib.format.header_data_from_array_1_0(embedding)
        header["shape"] = (len(names), *embedding.shape)
        rows.seek(0)
        with zipfile.ZipFile(scratch, "w") as archive:
            with archive.open("paths.npy", "w", force_zip64=True) as member:
                np.save(member, np.array(names))
            with archive.open("embeddings.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array_header_1_0(member, header)
                shutil.copyfileobj(rows, member)
    return total - len(names)


def write_table(rows: Iterable[dict[str, Any]], output: TextIO) -> None:
    """Write rows that have the same fields, in the CSV form of `predict`."""
    writer = csv.writer(output)
    for number, fields in enumerate(rows):
        if number == 0:
            writer.writerow(_header(fields))
        writer.writerow(_cells(fields))


def find_images(inputs: Sequence[Path]) -> tuple[Iterator[Path], int]:
    """The image files in these files, folders and archives, without masks, and their number."""
    missing = [str(path) for path in inputs if not path.exists()]
    if missing:
        raise UserError(f"These do not exist:{listing(missing)}")
    sources = [listed(path, list_images) for path in inputs]
    for source in sources:
        for warning in source.warnings:
            terminal.say(f"Warning: {warning}", stderr=True)
    total = sum(len(source) for source in sources)
    if not total:
        raise UserError(f"Found no images in {', '.join(map(str, inputs))}.")
    paths = (source.path(index) for source in sources for index in range(len(source)))
    return paths, total


def skip_unreadable(
    results: Iterable[tuple[Path, T | UnreadableImage]], total: int, shows_bar: bool = True
) -> Iterator[tuple[Path, T]]:
    """Go through the results with a progress bar, and name the files that could not be read."""
    with terminal.progress_bar(shows_bar) as bar:
        for path, result in bar.track(results, total=total, description="Predicting"):
            if isinstance(result, UnreadableImage):
                terminal.say(f"Cannot read {path}: {result}", stderr=True)
            else:
                yield path, result


def _header(fields: dict[str, Any]) -> list[str]:
    """A nested field gets a column for each of its keys, named without the field's own name.

    The name stays where a column would clash: a class called `label` gets `probabilities.label`.
    """
    columns = []
    for (name, *keys), _ in _flattened(fields):
        if keys[1:] in (["label"], ["value"]):  # an output's answer goes under the output's name
            keys.pop()
        if not keys or keys[0] in fields:
            keys.insert(0, name)
        columns.append(as_text(".".join(keys)))
    return columns


def _cells(fields: dict[str, Any]) -> Iterator[Any]:
    for _, value in _flattened(fields):
        if isinstance(value, list | bool):  # as JSON, since any separator could be in a label
            yield json.dumps(value, ensure_ascii=False)
        elif isinstance(value, str):
            yield as_text(value)
        else:
            yield value


def _flattened(fields: dict[str, Any], *parents: str) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each value that is no dict, with the keys that lead to it."""
    for key, value in fields.items():
        if isinstance(value, dict):
            yield from _flattened(value, *parents, key)
        else:
            yield (*parents, key), value
