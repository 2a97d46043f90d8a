"""A DataFrame as a source of images: it is saved as a label file, which a resume can read too."""

import hashlib
import json
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from finetune_app.core.config import DataConfig
from finetune_app.core.errors import UserError
from finetune_app.core.files import replacing
from finetune_app.data.images.arrays import are_deep, as_content, as_file, is_picture
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.data.labels.columns import is_image_name
from finetune_app.data.labels.flags import without_brackets
from finetune_app.data.labels.readers import read_records
from finetune_app.data.labels.spec import Conventions
from finetune_app.data.labels.table import TableError, is_bookkeeping, named, usual
from finetune_app.data.sources.label_file import locate_images


def save_frame(frame: pd.DataFrame, folder: Path, trained: Preprocessing | None = None) -> Path:
    """Writes the label file, and beside it any PIL images and arrays that the frame holds.

    Files are named by their content, so that one frame never replaces another. Arrays are read
    for the model of `trained`, or else by what all of them show.
    """
    frame = _flat(frame)
    folder.mkdir(parents=True, exist_ok=True)
    if trained is None:
        columns = (frame[name] for name in frame.columns if frame[name].dtype == object)
        trained = Preprocessing(is_deep=are_deep(filter(is_picture, chain.from_iterable(columns))))

    def save(content: bytes, suffix: str) -> Path:
        path = folder.absolute() / f"{hashlib.sha256(content).hexdigest()[:16]}{suffix}"
        with replacing(path) as scratch:
            scratch.write_bytes(content)
        return path

    def save_picture(picture: Any) -> str:
        return str(save(*as_file(as_content(picture, trained))))

    return save(_as_records(frame, save_picture).encode(), ".jsonl")


def images_of(
    frame: pd.DataFrame, root: Path, file_column: str | None, conventions: Conventions
) -> list[Any]:
    """Each row's image, found as in training: a path, a PIL image or an array."""
    frame = _flat(frame)
    header = list(frame.columns)
    if not (file_column and named(header, file_column)):
        file_column = None
    pictures = [name for name in header if any(map(is_picture, frame[name]))]
    as_before = [header[at] for at in named(header, str(file_column or conventions.file_column))]
    # Pictures beside the paths that training read may be masks. Beside ids, they are the images.
    firsts = (frame[name].iloc[0] for name in as_before)
    if file_column or any(is_picture(cell) or is_image_name(str(cell)) for cell in firsts):
        pictures = [name for name in pictures if name in as_before]
    if pictures := [pictures[at] for at in usual(pictures, "file")] or pictures:
        if len(pictures) > 1:
            raise UserError(f"Pass the column of images, of {', '.join(pictures)}.")
        return list(frame[pictures[0]])
    try:
        table = read_records(_as_records(frame, lambda _: ""), DataConfig(file_column=file_column))
        columns = [without_brackets(column, table) for column in table.columns]
        table = replace(table, columns=columns, conventions=deepcopy(conventions))
        return list(locate_images(table, root))
    except TableError as error:
        raise UserError(f"The DataFrame: {error}") from None


def _as_records(frame: pd.DataFrame, name_picture: Callable[[Any], str]) -> str:
    """JSON lines."""

    def plain(cell: Any) -> Any:
        if is_picture(cell):
            return name_picture(cell)
        if isinstance(cell, bytes):
            return cell.decode(errors="backslashreplace")
        if isinstance(cell, torch.Tensor):
            return plain(cell.flatten().tolist() if cell.ndim else cell.item())
        if isinstance(cell, np.ndarray):
            return plain(list(cell.flat) if cell.ndim else cell[()])
        if isinstance(cell, list | tuple | set):
            items = [plain(item) for item in cell]
            is_nested = len(items) == 1 and isinstance(items[0], list)
            return items[0] if is_nested else items
        if isinstance(cell, float | np.floating) and not pd.isna(cell):
            return int(cell) if cell.is_integer() else float(str(cell))
        if pd.isna(cell):
            return None
        return cell.item() if isinstance(cell, np.generic) else cell

    records = ({key: plain(cell) for key, cell in row.items()} for row in frame.to_dict("records"))
    return "".join(f"{json.dumps(row, default=str)}\n" for row in records)


def _flat(frame: pd.DataFrame) -> pd.DataFrame:
    """With one name for each column. An index that is more than row numbers becomes columns."""
    if not isinstance(frame, pd.DataFrame):
        raise UserError(f"Pass a folder, a label file or a DataFrame, not {type(frame).__name__}.")
    if not len(frame):
        raise UserError("The DataFrame has no rows.")
    parts = (name if isinstance(name, tuple) else (name,) for name in frame.columns)
    header = [".".join(filter(None, map(str, name))) for name in parts]
    if len(set(header)) < len(header):
        raise UserError(f"The DataFrame has two columns of one name: {', '.join(header)}.")
    flat = frame.set_axis(header, axis=1).reset_index(drop=True)
    for level in reversed(range(frame.index.nlevels)):
        values = frame.index.get_level_values(level)
        name = _index_name(values, level, header)
        is_row_number = values.name is None and values.dtype.kind in "iuf"
        if not (is_row_number or str(values.name) in header or name in flat.columns):
            flat.insert(0, name, values)
    return flat


def _index_name(values: pd.Index, level: int, header: list[str]) -> str:
    """An index is a key, and no label unless its name says so. `index.age` is still `age`."""
    if values.name is None:
        return f"index.{level}" if level or "index" in header else "index"
    name = str(values.name)
    has_role = any(usual([name], role) for role in ("file", "label", "measurement", "split"))
    return name if has_role or is_bookkeeping(name) else f"index.{name}"
