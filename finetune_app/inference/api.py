"""The public way to use a model folder from Python."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import nn

from finetune_app.core import hardware
from finetune_app.core.errors import UserError
from finetune_app.data.images.arrays import as_content, unstacked
from finetune_app.data.images.decode import UnreadableImage, decode, read_file
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.data.labels.frames import images_of, save_frame
from finetune_app.inference.evaluate import score_labelled, training_root
from finetune_app.inference.predict import find_images
from finetune_app.inference.predictor import Predictor
from finetune_app.inference.spots import Reading
from finetune_app.models.model_folder import read_model
from finetune_app.tasks.task import Question

Picture = str | Path | bytes | Image.Image | np.ndarray | torch.Tensor
Pictures: TypeAlias = Picture | pd.DataFrame | Iterable[Picture]


def load_model(path: str | Path, *, trust_code: bool = False) -> nn.Module:
    """The backbone in a model folder, on the CPU and in evaluation mode.

    It gives plain logits, or for regression the labels' own units. It gains two attributes.
    `classes` names its outputs in order. `preprocess(image)` turns one image, in any form, into the
    (3, H, W) tensor that it takes. `trust_code` allows a model whose `_target_` is a function to
    call it.
    """
    found = read_model(path, trust_code)
    found.task.finish_module(found.module)
    vars(found.module).update(
        classes=found.task.classes,
        preprocess=partial(_preprocess, found.preprocessing),
        _finetune_app=(found.task, found.preprocessing, found.seen),
    )
    return found.module


def predict(
    model: nn.Module,
    images: Pictures,
    *,
    top_k: int = 1,
    probabilities: bool = False,
    threshold: float | None = None,
    thresholds: Mapping[str, float] | None = None,
    spots: int = 0,
    full_resolution: bool = False,
    root: str | Path | None = None,
    batch_size: int = 32,
) -> list[dict[str, Any]]:
    """For each image, the fields that `finetune-app predict` writes as JSON.

    `model` comes from `load_model`, and runs on the device where it is. `thresholds` goes by class
    name, and `threshold` holds for the other classes. Relative paths start at `root`, by default
    the working folder, or for a DataFrame that of training. `spots` and `full_resolution` are for
    a model with a patch head.
    """
    question = Question(top_k, probabilities, threshold, thresholds or {})
    with _predictor(model, batch_size) as predictor:
        reading = Reading(predictor, question, spots, full_resolution)
        fields = [where | own for where, own in _rows(predictor, reading.fields, images, root)]
    reading.warn()
    return fields


def embed(
    model: nn.Module, images: Pictures, *, root: str | Path | None = None, batch_size: int = 32
) -> np.ndarray:
    """The features that the model's head takes: a float32 row for each image."""
    with _predictor(model, batch_size) as predictor:
        rows = _rows(predictor, partial(predictor.rows, predictor.embeddings), images, root)
        return np.array([row for _, row in rows], dtype=np.float32)


def evaluate(
    model: nn.Module,
    labelled: str | Path | pd.DataFrame,
    *,
    split: str | None = None,
    batch_size: int = 32,
    **data: Any,
) -> dict[str, Any]:
    """What `finetune-app evaluate` prints for class folders, a label file or a DataFrame.

    Other keywords are keys of `data` as in training, such as `root` or `label_column`.
    """
    with _predictor(model, batch_size) as predictor, tempfile.TemporaryDirectory() as scratch:
        if not isinstance(labelled, pd.DataFrame):
            return score_labelled(predictor, Path(labelled).expanduser(), split, data)
        frame = _as_in_training(labelled, predictor)
        path = save_frame(frame, Path(scratch), predictor.preprocessing)
        saved = {"root": _root_of(frame, predictor), "encoding": "utf-8"}
        return score_labelled(predictor, path, split, saved | data)


def _preprocess(preprocessing: Preprocessing, image: Picture) -> torch.Tensor:
    try:
        pixels = decode(_content(_prepared(image, preprocessing)), preprocessing)
    except UnreadableImage as error:
        raise UserError(f"Cannot read {_name(image)}: {error}") from None
    return preprocessing.centre_view(torch.tensor(pixels)[None])[0]


@contextmanager
def _predictor(model: nn.Module, batch_size: int) -> Iterator[Predictor]:
    """A GPU is set up as for the commands, and the caller gets its cuDNN settings back."""
    if not hasattr(model, "_finetune_app"):
        raise UserError("Pass the model that load_model returned.")
    if model.training:
        raise UserError("The model is in training mode. Call model.eval() first.")
    if batch_size < 1:
        raise UserError(f"batch_size must be above 0, not {batch_size}.")
    task, preprocessing, seen = vars(model)["_finetune_app"]
    cudnn = torch.backends.cudnn
    before = cudnn.benchmark, cudnn.allow_tf32
    try:
        if next(model.parameters()).device.type != "cpu":
            hardware.tune_gpu()
        yield Predictor(model, task, preprocessing, seen, batch_size)
    finally:
        cudnn.benchmark, cudnn.allow_tf32 = before


def _as_in_training(frame: pd.DataFrame, predictor: Predictor) -> pd.DataFrame:
    """pandas counts the columns of a file without a header from 0, and training did from 1."""
    if (
        predictor.task.label_spec.conventions.has_header is False
        and frame.columns.dtype.kind == "i"
    ):
        return frame.rename(columns=lambda number: number + 1)
    return frame


def _root_of(frame: pd.DataFrame, predictor: Predictor) -> Path:
    """That of training, unless the frame's paths start at the working folder."""
    root = training_root(predictor) or Path()
    cells = frame.head(1).reset_index(allow_duplicates=True).to_numpy().flat
    paths = [cell for cell in cells if isinstance(cell, str | Path)]
    if any(os.path.isfile(root / path) for path in paths):
        return root
    return Path() if any(map(os.path.isfile, paths)) else root


def _rows(
    predictor: Predictor,
    read: Callable[..., Iterable[tuple[Any, Any]]],
    images: Pictures,
    root: str | Path | None,
) -> Iterator[tuple[dict[str, str], Any]]:
    """Each row comes with its `path` where the caller named a folder, and so knows no order."""
    task, preprocessing = predictor.task, predictor.preprocessing
    is_folder = isinstance(images, str | Path) and Path(root or "", images).is_dir()
    if isinstance(images, pd.DataFrame):
        frame = _as_in_training(images, predictor)
        root = Path(root or _root_of(frame, predictor)).expanduser().absolute()
        images = images_of(
            frame, root, task.label_spec.keys.get("file_column"), task.label_spec.conventions
        )
    elif isinstance(images, np.ndarray | torch.Tensor):
        images = unstacked(images, preprocessing.band_count)
    elif isinstance(images, str | Path) and is_folder:
        images, root = find_images([Path(root or "", images)])[0], None
    elif isinstance(images, Picture):
        images = [images]
    for image, row in read((_prepared(image, preprocessing, root) for image in images), _content):
        if isinstance(row, UnreadableImage):
            raise UserError(f"Cannot read {_name(image)}: {row}")
        yield {"path": str(image)} if is_folder else {}, row


def _prepared(
    image: Picture, preprocessing: Preprocessing, root: str | Path | None = None
) -> Path | bytes | Image.Image:
    if isinstance(image, str | Path):
        return Path(root or "", image)
    return as_content(image, preprocessing)


def _content(image: Path | bytes | Image.Image) -> bytes | Image.Image:
    return read_file(image) if isinstance(image, Path) else image


def _name(image: object) -> str:
    return str(image) if isinstance(image, str | Path) else "an image in memory"
