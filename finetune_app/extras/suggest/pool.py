"""The images that need no label: those that have one, and copies of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import torch
from torch import nn

from finetune_app.core import terminal
from finetune_app.core.config import DataConfig
from finetune_app.core.errors import UserError, as_user_error
from finetune_app.core.files import read_record
from finetune_app.core.migrate import read_configs
from finetune_app.core.run_folder import RunFolder
from finetune_app.data.copies import NEAR, are_one_picture
from finetune_app.data.images.decode import SKETCH_SIDE, examine, read_file
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.data.labels.columns import is_image_name
from finetune_app.data.sources.label_file import list_label_files
from finetune_app.inference.predict import Files, find_images
from finetune_app.inference.predictor import Predictor
from finetune_app.tasks.task import Task

# The embeddings to choose from, computed from image files or read from a file of `embed`.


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


# The images that need no label: those that have one, and copies of them.


_NEAREST_TRIED = 3


def _run_of(model: Path | None) -> RunFolder | None:
    return run if model and model == (run := RunFolder(model.parent)).model else None


def data_of_run(model: Path | None) -> DataConfig:
    run = _run_of(model)
    return read_configs(run).plan.data if run and run.config.is_file() else DataConfig()


def images_of_run(model: Path | None, data: DataConfig) -> list[Path]:
    """The files at hand, of all splits of the run that holds this model folder."""
    if not (run := _run_of(model)) or not run.dataset.is_file():
        return []
    # A large set has an entry for each split, which is longer.
    images = {n: own for n, own in read_record(run.dataset)["images"].items() if len(own) == 3}
    start = Path(read_record(run.identity).get("cwd") or ".")  # of its relative paths
    root = Path(data.root or Path(data.labels or "").parent).expanduser()
    root = start / root if (start / root).is_dir() else root
    return [root / name for name in images if (root / name).is_file()]


def images_named(places: Sequence[Path], task: Task) -> list[Path]:
    """Images, folders of them, and the rows of label files that have a label."""
    found: list[Path] = []
    for place in places:
        if not place.is_file() or is_image_name(place.name):
            found += find_images([place])[0]
            continue
        config = DataConfig("csv", labels=str(place), **task.label_spec.keys)
        config = replace(config, empty_labels="unlabelled")
        listed = list_label_files(config, task.label_kind)
        found += map(listed.path, np.flatnonzero(listed.labels.labelled).tolist())
    return found


class Pictures:
    """Knows a picture again after it was saved anew or resized, by the data check's rule."""

    def __init__(self, preprocessing: Preprocessing, most: int) -> None:
        self._preprocessing = replace(preprocessing, image_size=64, windows=1)
        self._sketches = np.zeros((most, SKETCH_SIDE**2), np.float32)
        self._files: list[tuple[Path, tuple[int, int]]] = []
        self._digests: set[int] = set()

    def add(self, path: Path, content: bytes) -> bool:
        """Returns whether it is new."""
        own = examine(content, self._preprocessing)
        distances = np.square(self._sketches[: len(self._files)] - own.sketch).mean(1) ** 0.5
        near = (
            self._files[at] for at in distances.argsort()[:_NEAREST_TRIED] if distances[at] < NEAR
        )
        if own.digest in self._digests or any(
            are_one_picture(map(read_file, (path, other)), (own.size, size), self._preprocessing)
            for other, size in near
        ):
            return False
        self._sketches[len(self._files)] = own.sketch
        self._files.append((path, own.size))
        self._digests.add(own.digest)
        return True
