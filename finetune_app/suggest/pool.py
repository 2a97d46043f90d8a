"""The embeddings to choose from, computed from image files or read from a file of `embed`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import torch
from torch import nn

from finetune_app.inference.predict import Files
from finetune_app.inference.predictor import Predictor
from finetune_app.runtime import terminal
from finetune_app.runtime.blame import as_user_error
from finetune_app.runtime.errors import UserError

_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class Pool:
    paths: list[str]
    embeddings: np.ndarray
    doubt: np.ndarray


def embedded(predictor: Predictor, files: Files, width: int) -> Pool:
    """The doubt comes from the same pass as the embeddings."""

    def forward(decoded: torch.Tensor) -> torch.Tensor:
        logits, embeddings = predictor.logits_and_embeddings(decoded)
        return torch.column_stack([embeddings, torch.from_numpy(_doubt(predictor, logits)).float()])

    paths, rows = [], np.zeros((files.count, width + 1), np.float32)
    for at, (path, row) in enumerate(files.rows(forward)):
        paths.append(path)
        rows[at] = row
    return Pool(paths, rows[: len(paths), :-1], rows[: len(paths), -1])


def stored(predictor: Predictor, file: Path, width: int) -> Pool:
    damage = BadZipFile, EOFError, KeyError, TypeError, ValueError
    with as_user_error(f"{file} is no file of `embed`", *damage), np.load(file) as arrays:
        paths, embeddings = arrays["paths"], arrays["embeddings"].astype(np.float32, copy=False)
    if embeddings.shape != (paths.size, width) or not np.isfinite(embeddings).all():
        raise UserError(
            f"{file} does not hold this model's embeddings, which are {width} finite numbers for "
            "each image. Write it again with `finetune-app embed`."
        )
    return Pool(list(map(str, paths.ravel())), embeddings, _stored_doubt(predictor, embeddings))


def joined(pools: Sequence[Pool]) -> Pool:
    if len(pools) == 1:
        return pools[0]
    paths = [path for pool in pools for path in pool.paths]
    arrays = zip(*((pool.embeddings, pool.doubt) for pool in pools), strict=True)
    return Pool(paths, *map(np.concatenate, arrays))


def _doubt(predictor: Predictor, logits: torch.Tensor) -> np.ndarray:
    return predictor.task.doubt(predictor.task.values(logits.numpy()))


def _stored_doubt(predictor: Predictor, embeddings: np.ndarray) -> np.ndarray:
    """Only a linear layer gives its logits from the mean of its inputs."""
    if not isinstance(last := predictor.last_layer, nn.Linear | nn.Conv2d):
        terminal.say(
            "Warning: this model's doubt cannot be told from stored embeddings, so they are "
            "picked for variety alone. Name the images to let doubt count.",
            stderr=True,
        )
        return np.zeros(len(embeddings))
    weight = last.weight.detach().reshape(*last.weight.shape[:2], -1).sum(2).float().cpu()
    bias = None if last.bias is None else last.bias.detach().float().cpu()
    parts = torch.from_numpy(embeddings).split(_ROWS_AT_ONCE)
    return np.concatenate([_doubt(predictor, nn.functional.linear(p, weight, bias)) for p in parts])
