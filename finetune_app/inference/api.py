"""The public way to use a model folder from Python."""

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

from finetune_app.data.decode import UnreadableImage, decode, read_file
from finetune_app.data.frames import as_image, images_of, save_frame
from finetune_app.data.preprocessing import Preprocessing
from finetune_app.inference.evaluate import score_labelled
from finetune_app.inference.inputs import find_images
from finetune_app.inference.predictor import Predictor
from finetune_app.inference.spots import Reading
from finetune_app.models.model_folder import read_model
from finetune_app.runtime import hardware
from finetune_app.runtime.errors import UserError
from finetune_app.tasks.task import Question

Picture = str | Path | Image.Image | np.ndarray
Pictures: TypeAlias = Picture | pd.DataFrame | Iterable[Picture]


def load_model(path: str | Path, *, trust_code: bool = False) -> nn.Module:
    """The backbone in a model folder, on the CPU and in evaluation mode.

    It gives plain logits, or for regression the labels' own units. It gains two attributes.
    `classes` names its outputs in order. `preprocess(image)` turns a path or a PIL image into the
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
        plain = {"root": _root_of(predictor), "encoding": "utf-8", "header": "auto"}
        return score_labelled(predictor, save_frame(labelled, Path(scratch)), split, plain | data)


def _preprocess(preprocessing: Preprocessing, image: Picture) -> torch.Tensor:
    content = _content(_own(image))
    return preprocessing.centre_view(torch.tensor(decode(content, preprocessing))[None])[0]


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


def _root_of(predictor: Predictor) -> Path:
    """Where training found its images, if that folder is at hand."""
    stored = Path(str(predictor.seen.get("root", ".")))
    return stored if stored.is_dir() else Path()


def _rows(
    predictor: Predictor,
    read: Callable[..., Iterable[tuple[Any, Any]]],
    images: Pictures,
    root: str | Path | None,
) -> Iterator[tuple[dict[str, str], Any]]:
    """Each row comes with its `path` where the caller named a folder, and so knows no order."""
    is_folder = isinstance(images, str | Path) and Path(root or "", images).is_dir()
    if isinstance(images, pd.DataFrame):
        images, root = images_of(images), root or _root_of(predictor)
    elif isinstance(images, np.ndarray):  # one image, a stack of them, or paths
        is_one = images.ndim == 2 or (images.ndim == 3 and images.shape[2] in (3, 4))
        images = [images] if is_one else list(images)
    elif isinstance(images, str | Path) and is_folder:
        images, root = find_images([Path(root or "", images)])[0], None
    elif isinstance(images, Picture):
        images = [images]
    for image, row in read((_own(image, root) for image in images), _content):
        if isinstance(row, UnreadableImage):
            raise UserError(f"Cannot read {image}: {row}")
        yield {"path": str(image)} if is_folder else {}, row


def _own(image: Picture, root: str | Path | None = None) -> Path | Image.Image:
    # A PIL image reads its file when first used, which threads must not do at once.
    return Path(root or "", image) if isinstance(image, str | Path) else as_image(image).copy()


def _content(image: Path | Image.Image) -> bytes | Image.Image:
    return read_file(image) if isinstance(image, Path) else image
