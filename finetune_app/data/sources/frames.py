"""A user's DataFrame as a source of images.

Its cells may be anything, so it is first written as JSON lines, and then read like any label file.
For training that file stays in the run folder, where a resume finds it.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import torch

from finetune_app.core.errors import UserError
from finetune_app.core.files import write_bytes
from finetune_app.data.images.arrays import are_deep, as_content, as_file, is_picture
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.data.labels.columns import Locator, is_image_name
from finetune_app.data.labels.readers import read_json
from finetune_app.data.labels.spec import LabelSpec
from finetune_app.data.labels.table import TableError, is_bookkeeping, named, usual
from finetune_app.data.sources.files import TrainedLabels
from finetune_app.data.sources.label_file import read_images
from finetune_app.data.sources.walk import Walker, existing_folder


def save_frame(
    frame: pd.DataFrame, folder: Path, preprocessing: Preprocessing | None = None
) -> Path:
    """Writes the label file, and beside it any PIL images and arrays that the frame holds.

    Files are named by their content, so that one frame never replaces another. Arrays are read
    by a trained model's `preprocessing`, or else by what all of them show.
    """
    frame = _flattened(frame)
    if preprocessing is None:
        columns = (frame[name] for name in frame.columns if frame[name].dtype == object)
        pictures = filter(is_picture, chain.from_iterable(columns))
        preprocessing = Preprocessing(is_deep=are_deep(pictures))

    def save(content: bytes, suffix: str) -> Path:
        path = folder.absolute() / f"{hashlib.sha256(content).hexdigest()[:16]}{suffix}"
        write_bytes(path, content)
        return path

    def save_picture(picture: Any) -> str:
        content, suffix = as_file(as_content(picture, preprocessing))
        return str(save(content, suffix))

    return save(_as_json_lines(frame, save_picture).encode(), ".jsonl")


@contextmanager
def as_label_file(
    frame: pd.DataFrame, trained: TrainedLabels, preprocessing: Preprocessing
) -> Iterator[tuple[Path, dict[str, Any]]]:
    """A temporary label file to score a model on, and the keys of `data` that it needs."""
    frame = _numbered_as_in_training(frame, trained.spec)
    with TemporaryDirectory() as scratch:
        path = save_frame(frame, Path(scratch), preprocessing)
        yield path, {"root": _guess_root(frame, trained), "encoding": "utf-8"}


def images_of(
    frame: pd.DataFrame, trained: TrainedLabels, root: str | Path | None = None
) -> list[Any]:
    """Each row's image, found as in training: an absolute path, a PIL image or an array."""
    frame = _numbered_as_in_training(frame, trained.spec)
    root = Path(root or _guess_root(frame, trained)).expanduser().absolute()
    frame = _flattened(frame)
    # The frame may lack any other column that training named, and even this one.
    file_column = trained.spec.keys.get("file_column")
    keys = {}
    if file_column and named(list(frame.columns), file_column):
        keys["file_column"] = file_column
    spec = LabelSpec(keys, deepcopy(trained.spec.conventions))

    picture_column = _picture_column(frame, spec)
    if picture_column is not None:
        cells = frame[picture_column]
        return [root / cell if isinstance(cell, str | Path) else cell for cell in cells]
    locator = Locator(existing_folder(root, "root"), Walker(), lists_all=False)
    try:
        as_text = read_json(_as_json_lines(frame, name_picture=lambda _: ""))
        images = read_images(as_text, spec, locator)
    except TableError as error:
        raise UserError(f"The DataFrame: {error}") from None
    return [root / image for image in images]


def _picture_column(frame: pd.DataFrame, spec: LabelSpec) -> str | None:
    """The column whose cells are the images themselves, if there is one."""
    header = list(frame.columns)
    candidates = [name for name in header if any(map(is_picture, frame[name]))]
    file_column = spec.keys.get("file_column")
    matches = named(header, str(file_column or spec.conventions.file_column))
    as_in_training = [header[index] for index in matches]
    # Pictures beside the paths that training read may be masks. Beside ids, they are the images.
    first_cells = [frame[name].iloc[0] for name in as_in_training]
    if file_column or any(is_picture(cell) or is_image_name(str(cell)) for cell in first_cells):
        candidates = [name for name in candidates if name in as_in_training]
    candidates = [candidates[index] for index in usual(candidates, "file")] or candidates
    if len(candidates) > 1:
        raise UserError(f"Pass the column of images, of {', '.join(candidates)}.")
    return candidates[0] if candidates else None


def _numbered_as_in_training(frame: pd.DataFrame, spec: LabelSpec) -> pd.DataFrame:
    """pandas counts the columns of a file without a header from 0, and training did from 1."""
    if spec.conventions.has_header is False and frame.columns.dtype.kind == "i":
        return frame.rename(columns=lambda number: number + 1)
    return frame


def _guess_root(frame: pd.DataFrame, trained: TrainedLabels) -> Path:
    """That of training, unless the frame's paths start at the working folder."""
    working_folder = Path()
    training_root = trained.root or working_folder
    first_row = frame.head(1).reset_index(allow_duplicates=True).to_numpy().flat
    paths = [cell for cell in first_row if isinstance(cell, str | Path)]
    for root in (training_root, working_folder):
        if any(os.path.isfile(root / path) for path in paths):
            return root
    return training_root


def _flattened(frame: pd.DataFrame) -> pd.DataFrame:
    """With one name for each column. An index that is more than row numbers becomes columns."""
    if not len(frame):
        raise UserError("The DataFrame has no rows.")
    header = []
    for name in frame.columns:
        levels = name if isinstance(name, tuple) else (name,)
        header.append(".".join(filter(None, map(str, levels))))
    if len(set(header)) < len(header):
        raise UserError(f"The DataFrame has two columns of one name: {', '.join(header)}.")

    flat = frame.set_axis(header, axis=1).reset_index(drop=True)
    for name in flat.columns[flat.dtypes == np.dtype(object)]:
        flat[name] = pd.Series(map(_path_if_linked, flat[name]), dtype=object)
    for level in reversed(range(frame.index.nlevels)):
        values = frame.index.get_level_values(level)
        name = _index_name(values, level, header)
        is_row_number = values.name is None and values.dtype.kind in "iuf"
        is_a_column = str(values.name) in header or name in flat.columns
        if not (is_row_number or is_a_column):
            flat.insert(0, name, values)
    return flat


def _path_if_linked(cell: Any) -> Any:
    """Parquet keeps an image as its bytes and its path, of which either may be missing."""
    is_link = isinstance(cell, dict) and cell.keys() == {"bytes", "path"} and not cell["bytes"]
    return cell["path"] if is_link else cell


def _index_name(values: pd.Index, level: int, header: list[str]) -> str:
    """An index is a key, and no label unless its name says so. `index.age` is still `age`."""
    if values.name is None:
        return f"index.{level}" if level or "index" in header else "index"
    name = str(values.name)
    has_role = any(usual([name], role) for role in ("file", "label", "measurement", "split"))
    return name if has_role or is_bookkeeping(name) else f"index.{name}"


def _as_json_lines(frame: pd.DataFrame, name_picture: Callable[[Any], str]) -> str:
    lines = []
    for row in frame.to_dict("records"):
        record = {name: _as_json(cell, name_picture) for name, cell in row.items()}
        lines.append(json.dumps(record, default=str) + "\n")
    return "".join(lines)


def _as_json(cell: Any, name_picture: Callable[[Any], str]) -> Any:
    if is_picture(cell):
        return name_picture(cell)
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    if isinstance(cell, torch.Tensor):
        return _as_json(cell.flatten().tolist() if cell.ndim else cell.item(), name_picture)
    if isinstance(cell, np.ndarray):
        return _as_json(list(cell.flat) if cell.ndim else cell[()], name_picture)
    if isinstance(cell, list | tuple | set):
        items = [_as_json(item, name_picture) for item in cell]
        is_nested = len(items) == 1 and isinstance(items[0], list)
        return items[0] if is_nested else items
    if pd.isna(cell):
        return None
    if isinstance(cell, float | np.floating):
        # Through its text, so that a float32 of 0.1 stays 0.1.
        return int(cell) if cell.is_integer() else float(str(cell))
    return cell.item() if isinstance(cell, np.generic) else cell
