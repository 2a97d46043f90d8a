"""The embeddings to choose from, computed from image files or read from a file of `embed`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import torch
from torch import nn

from finetune_app.inference.predict import Files
from finetune_app.inference.predictor import Predictor
from finetune_app.runtime.errors import UserError, first_line

_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class Pool:
    paths: list[str]
    embeddings: np.ndarray
    doubt: np.ndarray


def embedded(predictor: Predictor, files: Files, width: int) -> Pool:
    """The doubt comes from the same pass as the embeddings."""
    logits: list[torch.Tensor] = []

    def forward(decoded: torch.Tensor) -> torch.Tensor:
        embeddings = predictor.embeddings(decoded)
        doubt = _doubt(predictor, logits.pop().float().cpu())
        return torch.column_stack([embeddings, torch.from_numpy(doubt).float()])

    paths, rows = [], np.zeros((files.count, width + 1), np.float32)
    with predictor.module.register_forward_hook(lambda *call: logits.append(call[-1])):
        for at, (path, row) in enumerate(files.rows(forward)):
            paths.append(path)
            rows[at] = row
    return Pool(paths, rows[: len(paths), :-1], rows[: len(paths), -1])


def stored(predictor: Predictor, file: Path, width: int) -> Pool:
    """The doubt is that of the head's last layer on each embedding."""
    try:
        with np.load(file) as arrays:
            paths, embeddings = arrays["paths"], arrays["embeddings"].astype(np.float32, copy=False)
    except (BadZipFile, EOFError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{file} is no file of `embed`: {first_line(error)}") from None
    if embeddings.shape != (paths.size, width) or not np.isfinite(embeddings).all():
        raise UserError(
            f"{file} does not hold this model's embeddings, which are {width} finite numbers for "
            "each image. Write it again with `finetune-app embed`."
        )
    head = _head(predictor, width)
    parts = torch.from_numpy(embeddings).split(_ROWS_AT_ONCE)
    doubt = np.concatenate([_doubt(predictor, head(part)) for part in parts])
    return Pool(list(map(str, paths.ravel())), embeddings, doubt)


def joined(pools: Sequence[Pool]) -> Pool:
    if len(pools) == 1:
        return pools[0]
    paths = [path for pool in pools for path in pool.paths]
    arrays = zip(*((pool.embeddings, pool.doubt) for pool in pools), strict=True)
    return Pool(paths, *map(np.concatenate, arrays))


def _doubt(predictor: Predictor, logits: torch.Tensor) -> np.ndarray:
    return predictor.task.doubt(predictor.task.values(logits.numpy()))


def _head(predictor: Predictor, width: int) -> Callable[[torch.Tensor], torch.Tensor]:
    layers = (m for m in predictor.module.modules() if isinstance(m, nn.Linear | nn.Conv2d))
    shape = len(predictor.task.classes), width
    *_, last = (layer for layer in layers if layer.weight.shape[:2] == shape)
    weight = last.weight.detach().reshape(*shape, -1).sum(2).float().cpu()
    bias = None if last.bias is None else last.bias.detach().float().cpu()
    return lambda embeddings: nn.functional.linear(embeddings, weight, bias)
