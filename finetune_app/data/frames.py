"""A DataFrame as a source of images: it is saved as a label file, which a resume can read too."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from finetune_app.data.labels.headers import usual
from finetune_app.data.labels.table import is_image_name
from finetune_app.runtime.errors import UserError
from finetune_app.runtime.files import write_text


def save_frame(frame: pd.DataFrame, folder: Path) -> Path:
    """Writes the label file, and beside it any PIL images and arrays that the frame holds."""
    frame = _with_index(frame)

    def plain(cell: Any, name: str) -> Any:
        if _is_picture(cell):
            return _save_picture(cell, folder.absolute() / "images" / name)
        if isinstance(cell, np.ndarray | list | tuple | set):
            return [plain(item, name) for item in cell]
        if isinstance(cell, float | np.floating) and not pd.isna(cell):
            return int(cell) if cell.is_integer() else float(str(cell))
        return None if pd.isna(cell) else cell.item() if isinstance(cell, np.generic) else cell

    lines = (
        json.dumps(
            {key: plain(cell, f"{row}-{at}") for at, (key, cell) in enumerate(record.items())},
            default=str,
        )
        for row, record in enumerate(frame.to_dict("records"))
    )
    folder.mkdir(parents=True, exist_ok=True)
    write_text(path := folder / "labels.jsonl", "\n".join(lines) + "\n")
    return path


def images_of(frame: pd.DataFrame, root: str | Path | None = None) -> list[Any]:
    """Each row's image: a Path, a PIL image or an array. Relative paths start at `root`."""
    frame = _with_index(frame)
    first = frame.iloc[0].tolist()
    found = [at for at, cell in enumerate(first) if _is_picture(cell) or is_image_name(str(cell))]
    found = [at for at in usual(list(frame.columns), "file") if at in found] or found
    if len(found) != 1:
        raise UserError(f"Pass the column of images, of {', '.join(frame.columns)}.")
    cells = frame.iloc[:, found[0]]
    return [Path(root or "", c) if isinstance(c, str | os.PathLike) else c for c in cells]


def _with_index(frame: pd.DataFrame) -> pd.DataFrame:
    """An index that is more than row numbers becomes a column."""
    if frame.empty:
        raise UserError("The DataFrame has no rows.")
    is_plain = frame.index.name is None and frame.index.dtype.kind in "iu"
    is_column = frame.index.name in frame.columns
    frame = frame.reset_index(drop=is_plain or is_column).rename(columns=str)
    if frame.columns.has_duplicates:
        raise UserError(f"The DataFrame has two columns of one name: {', '.join(frame.columns)}.")
    return frame


def _is_picture(cell: Any) -> bool:
    return isinstance(cell, Image.Image) or (isinstance(cell, np.ndarray) and cell.ndim > 1)


def _save_picture(picture: Image.Image | np.ndarray, stem: Path) -> str:
    """As TIFF, which holds any mode and depth without loss."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    try:
        image = Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture
    except TypeError:
        raise UserError(
            "An image array must be (height, width), or uint8 of (height, width, 3 or 4)."
        ) from None
    image.save(path := stem.with_suffix(".tif"), exif=image.getexif())
    return str(path)
