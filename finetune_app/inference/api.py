"""The public way to use a model folder from Python."""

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
from finetune_app.data.images.decode import decode
from finetune_app.data.images.formats import UnreadableImage, read_file
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.data.sources.frames import as_label_file, images_of
from finetune_app.inference.evaluate import score_labelled, trained_labels
from finetune_app.inference.predict import find_images
from finetune_app.inference.predictor import Predictor
from finetune_app.inference.spots import PredictionPass
from finetune_app.models.model_folder import read_model
from finetune_app.tasks.task import PredictOptions

Picture = str | Path | bytes | Image.Image | np.ndarray | torch.Tensor
Pictures: TypeAlias = Picture | pd.DataFrame | Iterable[Picture]


def load_model(path: str | Path, *, trust_code: bool = False) -> nn.Module:
    """The backbone in a model folder, on the CPU and in evaluation mode.

    It gives plain logits, or for regression the labels' own units. It gains two attributes.
    `classes` names its outputs in order. `preprocess(image)` turns one image, in any form, into the
    (3, H, W) tensor that it takes. `trust_code` allows a model whose `_target_` is a function to
    call it.
    """
    classifier = read_model(path, trust_code)
    module = classifier.module
    classifier.task.finish_module(module)
    vars(module).update(
        classes=classifier.task.classes,
        preprocess=partial(_preprocess, classifier.preprocessing),
        _finetune_app=(classifier.task, classifier.preprocessing, classifier.seen),
    )
    return module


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
    options = PredictOptions(top_k, probabilities, threshold, thresholds or {})
    with predictor_of(model, batch_size) as predictor:
        reading = PredictionPass(predictor, options, spots, full_resolution)
        is_folder = _is_folder(images, root)
        answers = []
        for image, fields in _run(predictor, reading.fields, images, root):
            # A caller who named a folder does not know the order of its images.
            answers.append({"path": str(image), **fields} if is_folder else fields)
    reading.warn()
    return answers


def embed(
    model: nn.Module, images: Pictures, *, root: str | Path | None = None, batch_size: int = 32
) -> np.ndarray:
    """The features that the model's head takes: a float32 row for each image."""
    with predictor_of(model, batch_size) as predictor:
        rows = _run(predictor, partial(predictor.rows, predictor.embeddings), images, root)
        return np.array([row for _, row in rows], dtype=np.float32)


def evaluate(
    model: nn.Module,
    labelled: str | Path | pd.DataFrame,
    *,
    split: str | None = None,
    output: str | Path | None = None,
    batch_size: int = 32,
    **data: Any,
) -> dict[str, Any]:
    """What `finetune-app evaluate` prints for class folders, a label file or a DataFrame.

    `output` names a CSV file for a row for each image. Other keywords are keys of `data` as in
    training, such as `root` or `label_column`.
    """
    table = Path(output).expanduser() if output else None
    with (
        predictor_of(model, batch_size) as predictor,
        as_labelled_path(labelled, predictor) as (path, keys),
    ):
        return score_labelled(predictor, path, split, keys | data, table)


@contextmanager
def as_labelled_path(
    labelled: str | Path | pd.DataFrame, predictor: Predictor
) -> Iterator[tuple[Path, dict[str, Any]]]:
    """A folder or a label file, and the keys of `data` that it needs."""
    if isinstance(labelled, pd.DataFrame):
        with as_label_file(labelled, trained_labels(predictor), predictor.preprocessing) as file:
            yield file
    else:
        yield Path(labelled).expanduser(), {}


def _preprocess(preprocessing: Preprocessing, image: Picture) -> torch.Tensor:
    try:
        pixels = decode(_load(_as_path_or_content(image, preprocessing)), preprocessing)
    except UnreadableImage as error:
        raise UserError(f"Cannot read {_describe(image)}: {error}") from None
    return preprocessing.centre_view(torch.tensor(pixels)[None])[0]


@contextmanager
def predictor_of(model: nn.Module, batch_size: int) -> Iterator[Predictor]:
    """A GPU is set up as for the commands, and the caller gets its cuDNN settings back."""
    if not hasattr(model, "_finetune_app"):
        raise UserError("Pass the model that load_model returned.")
    if model.training:
        raise UserError("The model is in training mode. Call model.eval() first.")
    if batch_size < 1:
        raise UserError(f"batch_size must be above 0, not {batch_size}.")
    task, preprocessing, seen = vars(model)["_finetune_app"]
    cudnn = torch.backends.cudnn
    allow_tf32 = cudnn.allow_tf32
    try:
        if next(model.parameters()).device.type != "cpu":
            hardware.tune_gpu()
        yield Predictor(model, task, preprocessing, seen, batch_size)
    finally:
        cudnn.allow_tf32 = allow_tf32


def _run(
    predictor: Predictor,
    compute_rows: Callable[..., Iterable[tuple[Any, Any]]],
    images: Pictures,
    root: str | Path | None,
) -> Iterator[tuple[Any, Any]]:
    """Each image with its row from `compute_rows`, which works like `Predictor.rows`."""
    inputs = (
        _as_path_or_content(image, predictor.preprocessing)
        for image in _single_images(images, root, predictor)
    )
    for image, row in compute_rows(inputs, _load):
        if isinstance(row, UnreadableImage):
            raise UserError(f"Cannot read {_describe(image)}: {row}")
        yield image, row


def _single_images(
    images: Pictures, root: str | Path | None, predictor: Predictor
) -> Iterable[Picture]:
    """One image after another, however the caller held them. Paths come with their root."""
    if isinstance(images, pd.DataFrame):
        return images_of(images, trained_labels(predictor), root)
    if isinstance(images, np.ndarray | torch.Tensor):
        return unstacked(images, predictor.preprocessing.band_count)
    if _is_folder(images, root):
        return find_images([Path(root or "", str(images))])[0]
    if isinstance(images, Picture):
        images = [images]
    return (Path(root or "", image) if isinstance(image, str | Path) else image for image in images)


def _is_folder(images: Pictures, root: str | Path | None) -> bool:
    return isinstance(images, str | Path) and Path(root or "", images).is_dir()


def _as_path_or_content(image: Picture, preprocessing: Preprocessing) -> Path | bytes | Image.Image:
    """A file is left for the decoding threads to read."""
    if isinstance(image, str | Path):
        return Path(image)
    return as_content(image, preprocessing)


def _load(image: Path | bytes | Image.Image) -> bytes | Image.Image:
    return read_file(image) if isinstance(image, Path) else image


def _describe(image: object) -> str:
    return str(image) if isinstance(image, str | Path) else "an image in memory"
