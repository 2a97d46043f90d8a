"""The public way to use a model folder from Python."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from finetune_app.data.decode import UnreadableImage, decode, read_file
from finetune_app.data.preprocessing import Preprocessing
from finetune_app.inference.evaluate import score_labelled
from finetune_app.inference.predictor import Predictor
from finetune_app.models.model_folder import read_model
from finetune_app.runtime.errors import UserError
from finetune_app.tasks.registry import stored_task
from finetune_app.tasks.task import Question

Picture = str | Path | Image.Image


def load_model(path: str | Path, *, trust_code: bool = False) -> nn.Module:
    """The backbone in a model folder, on the CPU and in evaluation mode.

    It gives plain logits, or for regression the labels' own units. It gains two attributes.
    `classes` names its outputs in order. `preprocess(image)` turns a path or a PIL image into the
    (3, H, W) tensor that it takes. `trust_code` allows a model whose `_target_` is a function to
    call it.
    """
    found = read_model(path, trust_code)
    task = stored_task(found.task, found.classes)
    task.finish_module(found.module)
    vars(found.module).update(
        classes=found.classes,
        preprocess=partial(_preprocess, found.preprocessing),
        _finetune_app=(task, found.preprocessing),
    )
    return found.module


def predict(
    model: nn.Module,
    images: Iterable[Picture],
    *,
    top_k: int = 1,
    probabilities: bool = False,
    threshold: float | None = None,
    thresholds: Mapping[str, float] | None = None,
    batch_size: int = 32,
) -> list[dict[str, Any]]:
    """For each path or PIL image, the fields that `finetune-app predict` writes as JSON.

    `model` comes from `load_model`, and runs on the device where it is. `thresholds` goes by class
    name, and `threshold` holds for the other classes.
    """
    predictor = _predictor(model, batch_size)
    answer = predictor.task.answerer(Question(top_k, probabilities, threshold, thresholds or {}))
    rows = _rows(predictor, predictor.logits, images)
    return [answer(predictor.task.values(row[None])[0]) for row in rows]


def embed(model: nn.Module, images: Iterable[Picture], *, batch_size: int = 32) -> np.ndarray:
    """The features that the model's head takes: a float32 row for each path or PIL image."""
    predictor = _predictor(model, batch_size)
    return np.array(list(_rows(predictor, predictor.embeddings, images)), dtype=np.float32)


def evaluate(
    model: nn.Module,
    labelled: str | Path,
    *,
    split: str | None = None,
    batch_size: int = 32,
    **data: Any,
) -> dict[str, Any]:
    """What `finetune-app evaluate` prints for class folders or a label file.

    Other keywords are keys of `data` as in training, such as `root` or `label_column`.
    """
    return score_labelled(_predictor(model, batch_size), Path(labelled).expanduser(), split, data)


def _preprocess(preprocessing: Preprocessing, image: Picture) -> torch.Tensor:
    content = image.copy() if isinstance(image, Image.Image) else Path(image).read_bytes()
    return preprocessing.centre_view(torch.tensor(decode(content, preprocessing))[None])[0]


def _predictor(model: nn.Module, batch_size: int) -> Predictor:
    if not hasattr(model, "_finetune_app"):
        raise UserError("Pass the model that load_model returned.")
    if model.training:
        raise UserError("The model is in training mode. Call model.eval() first.")
    if batch_size < 1:
        raise UserError(f"batch_size must be above 0, not {batch_size}.")
    task, preprocessing = vars(model)["_finetune_app"]
    return Predictor(model, task, preprocessing, batch_size)


def _rows(
    predictor: Predictor, forward: Callable[[torch.Tensor], torch.Tensor], images: Iterable[Picture]
) -> Iterator[np.ndarray]:
    # A PIL image reads its file when first used, which threads must not do at once.
    listed = [images] if isinstance(images, Picture) else images
    copies = (image.copy() if isinstance(image, Image.Image) else Path(image) for image in listed)
    for image, row in predictor.rows(forward, copies, _content):
        if isinstance(row, UnreadableImage):
            raise UserError(f"Cannot read {image}: {row}")
        yield row


def _content(image: Path | Image.Image) -> bytes | Image.Image:
    return read_file(image) if isinstance(image, Path) else image
