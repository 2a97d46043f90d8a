"""A DataFrame as a source of images: it is saved as a label file, which a resume can read too."""

import hashlib
import io
import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from finetune_app.data.labels.headers import usual
from finetune_app.data.labels.locate import is_image_name
from finetune_app.runtime.errors import UserError
from finetune_app.runtime.files import replacing


def save_frame(frame: pd.DataFrame, folder: Path) -> Path:
    """Writes the label file, and beside it any PIL images and arrays that the frame holds.

    Files are named by their content, so that one frame never replaces another.
    """
    frame = _with_index(frame)

    folder.mkdir(parents=True, exist_ok=True)

    def save(content: bytes, suffix: str) -> Path:
        path = folder.absolute() / f"{hashlib.sha256(content).hexdigest()[:16]}{suffix}"
        with replacing(path) as scratch:
            scratch.write_bytes(content)
        return path

    def plain(cell: Any) -> Any:
        if _is_picture(cell):
            image, content = as_image(cell), io.BytesIO()
            image.save(content, "TIFF", exif=image.getexif())  # any mode and depth, without loss
            return str(save(content.getvalue(), ".tif"))
        if isinstance(cell, np.ndarray | list | tuple | set):
            return [plain(item) for item in cell]
        if isinstance(cell, float | np.floating) and not pd.isna(cell):
            return int(cell) if cell.is_integer() else float(str(cell))
        return None if pd.isna(cell) else cell.item() if isinstance(cell, np.generic) else cell

    records = ({key: plain(cell) for key, cell in row.items()} for row in frame.to_dict("records"))
    return save("".join(f"{json.dumps(row, default=str)}\n" for row in records).encode(), ".jsonl")


def images_of(frame: pd.DataFrame) -> list[Any]:
    """Each row's image: a path, a PIL image or an array."""
    frame = _with_index(frame)
    first = frame.iloc[0].tolist()
    found = [at for at, cell in enumerate(first) if _is_picture(cell) or is_image_name(str(cell))]
    found = [at for at in usual(list(frame.columns), "file") if at in found] or found
    if len(found) != 1:
        raise UserError(f"Pass the column of images, of {', '.join(frame.columns)}.")
    return list(frame.iloc[:, found[0]])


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


def as_image(picture: Image.Image | np.ndarray) -> Image.Image:
    try:
        return Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture
    except TypeError:
        raise UserError(
            "An image array must be (height, width), or uint8 of (height, width, 3 or 4)."
        ) from None
