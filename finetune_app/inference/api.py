"""The public way to use a model folder from Python."""

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import nn
from torch.utils.data import Dataset

from finetune_app.core import hardware
from finetune_app.core.errors import UserError
from finetune_app.data.images.arrays import as_content, is_picture, unstacked
from finetune_app.data.images.decode import decode
from finetune_app.data.images.formats import UnreadableImage, read_file
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.data.labels.one_class import OneClass
from finetune_app.data.labels.spec import LabelSpec
from finetune_app.data.sources.archives import is_archive
from finetune_app.data.sources.files import TrainedLabels
from finetune_app.data.sources.frames import as_label_file, images_of
from finetune_app.data.sources.in_memory import as_frame, is_table
from finetune_app.inference.evaluate import score_labelled, trained_labels
from finetune_app.inference.predict import find_images
from finetune_app.inference.predictor import Predictor
from finetune_app.inference.spots import PredictionPass
from finetune_app.models.model_folder import read_model
from finetune_app.models.origin import model_path
from finetune_app.tasks.task import PredictOptions

Model: TypeAlias = nn.Module | str | os.PathLike[str]  # from `load_model`, or its folder
Picture: TypeAlias = str | Path | bytes | IO[bytes] | Image.Image | np.ndarray | torch.Tensor
Pictures: TypeAlias = Picture | pd.DataFrame | Dataset[Any] | Iterable[Picture]
Labelled: TypeAlias = str | Path | pd.DataFrame | Dataset[Any] | tuple[Any, Any]
Content: TypeAlias = bytes | Image.Image


def load_model(path: str | os.PathLike[str], *, trust_code: bool = False) -> nn.Module:
    """The backbone in a model folder, on the CPU and in evaluation mode. It can be pickled.

    It is a plain module that gives uncalibrated logits, or for regression the labels' own units.
    It holds its weights in memory, so its folder may be overwritten. It gains two attributes.
    `classes` names its outputs in order. `preprocess(image)` turns one image, in any form, into the
    (3, H, W) tensor that it takes. `trust_code` allows a model whose `_target_` is a function to
    call it.
    """
    classifier = read_model(Path(path), trust_code)
    module = classifier.module
    classifier.task.finish_module(module)
    vars(module).update(
        classes=classifier.task.classes,
        preprocess=partial(_preprocess, classifier.preprocessing),
        _finetune_app=(classifier.task, classifier.preprocessing, classifier.seen),
        _finetune_app_folder=model_path(Path(path)).resolve(),
    )
    return module


def predict(
    model: Model,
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

    `model` is a model folder, or comes from `load_model` and runs on the device where it is.
    `images` is a folder, a zip, a DataFrame, a data set, a column, or one or several images: paths,
    bytes, open files, Pillow images, arrays or tensors. Relative paths start at `root`, by default
    the working folder, or for a table that of training. `thresholds` goes by class name, and
    `threshold` holds for the other classes. `spots` and `full_resolution` are for a patch head.
    Answers for a folder or a zip have a `path`. torch's TF32 settings stay as you have set them.
    """
    options = PredictOptions(top_k, probabilities, threshold, thresholds or {})
    predictor = predictor_of(model, batch_size)
    reading = PredictionPass(predictor, options, spots, full_resolution)
    is_folder = _is_folder(images, root)
    answers = []
    for image, fields in _run(predictor, reading.fields, images, root):
        # A caller who named a folder does not know the order of its images.
        answers.append({"path": str(image), **fields} if is_folder else fields)
    reading.warn()
    return answers


def embed(
    model: Model, images: Pictures, *, root: str | Path | None = None, batch_size: int = 32
) -> np.ndarray:
    """The features that the model's head takes: a float32 row for each image, as for `predict`."""
    predictor = predictor_of(model, batch_size)
    rows = _run(predictor, partial(predictor.rows, predictor.embeddings), images, root)
    return np.array([row for _, row in rows], dtype=np.float32)


def evaluate(
    model: Model,
    labelled: Labelled,
    *,
    split: str | None = None,
    output: str | Path | None = None,
    batch_size: int = 32,
    **data: Any,
) -> dict[str, Any]:
    """What `finetune-app evaluate` prints, for labelled images in any form that `train` takes.

    `output` names a CSV file for a row for each image. Other keywords are keys of `data` as in
    training, such as `root` or `label_column`.
    """
    table = Path(output).expanduser() if output else None
    predictor = predictor_of(model, batch_size)
    with as_labelled_path(labelled, predictor) as (path, keys):
        return score_labelled(predictor, path, split, keys | data, table)


# The model, however the caller named it


def loaded(model: Model) -> nn.Module:
    """A folder's model goes onto a GPU, if there is one."""
    if isinstance(model, str | os.PathLike):
        return load_model(model).to(hardware.inference_device())
    if not hasattr(model, "_finetune_app"):
        raise UserError("Pass a model folder, or the model that load_model returned.")
    return model


def copy_on_cpu(model: Model) -> nn.Module:
    if isinstance(model, str | os.PathLike):
        return load_model(model)
    return copy.deepcopy(loaded(model)).cpu()


def folder_of(module: nn.Module) -> Path:
    return Path(vars(module)["_finetune_app_folder"])


def predictor_of(model: Model, batch_size: int = 32) -> Predictor:
    module = loaded(model)
    if module.training:
        raise UserError("The model is in training mode. Call model.eval() first.")
    if batch_size < 1:
        raise UserError(f"batch_size must be above 0, not {batch_size}.")
    if next(module.parameters()).device.type != "cpu":
        hardware.avoid_missing_compiler()
    task, preprocessing, seen = vars(module)["_finetune_app"]
    return Predictor(module, task, preprocessing, seen, batch_size)


# The images, however the caller held them


@contextmanager
def as_labelled_path(
    labelled: Labelled, predictor: Predictor
) -> Iterator[tuple[Path, dict[str, Any]]]:
    """A folder, a zip or a label file, and the keys of `data` that it needs."""
    if isinstance(labelled, str | os.PathLike):
        yield Path(labelled).expanduser(), {}
        return
    frame = as_frame(labelled)
    with as_label_file(frame, trained_labels(predictor), predictor.preprocessing) as file:
        yield file


def single_images(
    images: Any, root: str | Path | None, predictor: Predictor | None
) -> Iterable[Any]:
    """One image after another. Paths come with their root."""
    if is_table(images):
        trained = (
            trained_labels(predictor) if predictor else TrainedLabels(OneClass, [], LabelSpec())
        )
        return images_of(as_frame(images), trained, root)
    if isinstance(images, np.ndarray | torch.Tensor):
        images = unstacked(images, predictor.preprocessing.band_count if predictor else 0)
    elif _is_folder(images, root):
        return find_images([Path(root or "", images).expanduser()])[0]
    elif isinstance(images, str | bytes) or is_picture(images) or not isinstance(images, Iterable):
        images = [images]  # one image, or else something that `as_content` refuses
    return (_with_root(image, root) for image in images)


def paths_or_contents(
    images: Pictures, root: str | Path | None, predictor: Predictor
) -> Iterator[Path | Content]:
    """A file is left for the decoding threads to read, with `content_of`."""
    for image in single_images(images, root, predictor):
        yield image if isinstance(image, Path) else as_content(image, predictor.preprocessing)


def content_of(image: Path | Content) -> Content:
    return read_file(image) if isinstance(image, Path) else image


def describe(image: object) -> str:
    return str(image) if isinstance(image, str | Path) else "an image in memory"


def _with_root(image: Any, root: str | Path | None) -> Any:
    return Path(root or "", image).expanduser() if isinstance(image, str | os.PathLike) else image


def _is_folder(images: Pictures, root: str | Path | None) -> bool:
    path = _with_root(images, root)
    return isinstance(path, Path) and (os.path.isdir(path) or is_archive(path))


def _preprocess(preprocessing: Preprocessing, image: Picture) -> torch.Tensor:
    try:
        is_path = isinstance(image, str | Path)
        content = read_file(Path(str(image))) if is_path else as_content(image, preprocessing)
        pixels = decode(content, preprocessing)
    except UnreadableImage as error:
        raise UserError(f"Cannot read {describe(image)}: {error}") from None
    return preprocessing.centre_view(torch.tensor(pixels)[None])[0]


def _run(
    predictor: Predictor,
    compute_rows: Callable[..., Iterable[tuple[Any, Any]]],
    images: Pictures,
    root: str | Path | None,
) -> Iterator[tuple[Any, Any]]:
    """Each image with its row from `compute_rows`, which works like `Predictor.rows`."""
    for image, row in compute_rows(paths_or_contents(images, root, predictor), content_of):
        if isinstance(row, UnreadableImage):
            raise UserError(f"Cannot read {describe(image)}: {row}")
        yield image, row
