"""What `suggest` chooses from: the images' embeddings, and which images need no label."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress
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
from finetune_app.data.images.decode import SKETCH_SIDE, examine
from finetune_app.data.images.formats import read_file
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.data.labels.columns import is_image_name
from finetune_app.data.sources.label_file import list_label_files
from finetune_app.inference.predict import find_images, skip_unreadable
from finetune_app.inference.predictor import Predictor
from finetune_app.tasks.task import Task

OnSeen = Callable[[Path, bool, bool], None]  # see `Predictor.rows`

_ROWS_AT_ONCE = 4096
# An image is compared in full with only this many others, those with the nearest sketches.
_MAX_COMPARISONS = 3


@dataclass(frozen=True)
class Pool:
    paths: list[str]
    embeddings: np.ndarray
    uncertainty: np.ndarray  # from 0 for a certain answer to 1 for a toss-up

    def without(self, is_dropped: np.ndarray) -> "Pool":
        if not is_dropped.any():  # a copy of the embeddings may take gigabytes
            return self
        is_kept = ~is_dropped
        paths = list(compress(self.paths, is_kept))
        return Pool(paths, self.embeddings[is_kept], self.uncertainty[is_kept])


def read_pool(
    predictor: Predictor, inputs: Sequence[Path], width: int, on_seen: OnSeen
) -> tuple[Pool, int]:
    """From images, folders and files of `embed`. Also the number of images that cannot be read."""
    files = [path for path in inputs if path.suffix.lower() == ".npz" and path.is_file()]
    images = [path for path in inputs if path not in files]
    pools = [_read_embeddings(predictor, file, width) for file in files]
    unreadable = 0
    if images:
        paths, total = find_images(images)
        embedded = embed_images(predictor, paths, total, width, on_seen)
        pools.append(embedded)
        unreadable = total - len(embedded.paths)
    if len(pools) == 1:
        return pools[0], unreadable
    joined = Pool(
        [path for pool in pools for path in pool.paths],
        np.concatenate([pool.embeddings for pool in pools]),
        np.concatenate([pool.uncertainty for pool in pools]),
    )
    return joined, unreadable


def embed_images(
    predictor: Predictor,
    paths: Iterable[Path],
    total: int,
    width: int,
    on_seen: OnSeen | None = None,
) -> Pool:
    """The readable ones of `total` images. One pass gives both embedding and uncertainty."""

    def forward(decoded: torch.Tensor) -> torch.Tensor:
        logits, embeddings = predictor.logits_and_embeddings(decoded)
        uncertainty = torch.from_numpy(_uncertainty(predictor.task, logits)).float()
        return torch.column_stack([embeddings, uncertainty])

    names: list[str] = []
    rows = np.zeros((total, width + 1), np.float32)
    for path, row in skip_unreadable(predictor.rows(forward, paths, read_file, on_seen), total):
        rows[len(names)] = row
        names.append(str(path))
    rows = rows[: len(names)]
    return Pool(names, rows[:, :-1], rows[:, -1])


def _read_embeddings(predictor: Predictor, file: Path, width: int) -> Pool:
    damage = (BadZipFile, EOFError, KeyError, TypeError, ValueError)
    with as_user_error(f"{file} is no file of `embed`", *damage), np.load(file) as arrays:
        paths = arrays["paths"]
        embeddings = arrays["embeddings"].astype(np.float32, copy=False)
    if embeddings.shape != (paths.size, width) or not np.isfinite(embeddings).all():
        raise UserError(
            f"{file} does not hold this model's embeddings, which are {width} finite numbers for "
            "each image. Write it again with `finetune-app embed`."
        )
    names = [str(path) for path in paths.ravel()]
    return Pool(names, embeddings, _uncertainty_of_embeddings(predictor, embeddings))


def _uncertainty(task: Task, logits: torch.Tensor) -> np.ndarray:
    return task.doubt(task.values(logits.numpy()))


def _uncertainty_of_embeddings(predictor: Predictor, embeddings: np.ndarray) -> np.ndarray:
    """An embedding is a mean over positions, from which only a linear layer gives its logits."""
    if not isinstance(predictor.last_layer, nn.Linear | nn.Conv2d):
        terminal.say(
            "Warning: this model's doubt cannot be told from stored embeddings, so they are "
            "picked for variety alone. Name the images to let doubt count.",
            stderr=True,
        )
        return np.zeros(len(embeddings))
    parts = [_uncertainty(predictor.task, logits) for logits in _logits(predictor, embeddings)]
    return np.concatenate(parts)


def likeliest_classes(
    predictor: Predictor, embeddings: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Under a linear head, each embedding's class and its log probability."""
    parts = [logits.log_softmax(1).max(1) for logits in _logits(predictor, embeddings)]
    confidence, classes = map(np.concatenate, zip(*parts, strict=True))
    return classes, confidence


def _logits(predictor: Predictor, embeddings: np.ndarray) -> Iterator[torch.Tensor]:
    layer = predictor.last_layer
    assert isinstance(layer, nn.Linear | nn.Conv2d)
    weight = layer.weight.detach().reshape(*layer.weight.shape[:2], -1).sum(2).float().cpu()
    bias = None if layer.bias is None else layer.bias.detach().float().cpu()
    for batch in torch.from_numpy(embeddings).split(_ROWS_AT_ONCE):
        yield nn.functional.linear(batch, weight, bias)


def run_data_config(model: Path | None) -> DataConfig:
    """The `data` keys of the run that holds this model folder, or else the defaults."""
    run = _run_of(model)
    if run and run.config.is_file():
        return read_configs(run).plan.data
    return DataConfig()


def images_of_run(model: Path | None, data: DataConfig) -> list[Path]:
    """The files at hand, of all splits of the run that holds this model folder."""
    run = _run_of(model)
    if not run or not run.dataset.is_file():
        return []
    # An image's entry has three items. A large set has a longer entry for each split instead.
    entries = read_record(run.dataset)["images"]
    names = [name for name, entry in entries.items() if len(entry) == 3]
    root = Path(data.root or Path(data.labels or "").parent).expanduser()
    working_folder = Path(read_record(run.identity).get("cwd") or ".")
    if (working_folder / root).is_dir():
        root = working_folder / root
    return [root / name for name in names if (root / name).is_file()]


def _run_of(model: Path | None) -> RunFolder | None:
    if model is None:
        return None
    run = RunFolder(model.parent)
    return run if run.model == model else None


def labelled_images(paths: Sequence[Path], task: Task) -> list[Path]:
    """What `--labelled` names: images, folders, and the rows of label files that have a label."""
    images: list[Path] = []
    for path in paths:
        if path.is_file() and not is_image_name(path.name):
            config = DataConfig("csv", labels=str(path), **task.label_spec.keys)
            source = list_label_files(replace(config, empty_labels="unlabelled"), task.label_kind)
            indices = np.flatnonzero(source.labels.labelled).tolist()
            images += [source.path(index) for index in indices]
        else:
            files, _ = find_images([path])
            images += files
    return images


class DistinctImages:
    """A set that knows an image again after it was resized or saved anew, like the data check."""

    def __init__(self, preprocessing: Preprocessing, capacity: int) -> None:
        self._preprocessing = replace(preprocessing, image_size=64, windows=1)
        self._sketches = np.zeros((capacity, SKETCH_SIDE**2), np.float32)
        self._files: list[tuple[Path, tuple[int, int]]] = []  # each with its image's size
        self._digests: set[int] = set()

    def add(self, path: Path, content: bytes) -> bool:
        """Returns whether the image is new."""
        image = examine(content, self._preprocessing)
        if image.digest in self._digests:
            return False
        count = len(self._files)
        distances = np.square(self._sketches[:count] - image.sketch).mean(1) ** 0.5
        for index in distances.argsort()[:_MAX_COMPARISONS]:
            if distances[index] >= NEAR:
                break
            other_path, other_size = self._files[index]
            # Read lazily, so that a file that cannot be read counts as another image.
            contents = map(read_file, (path, other_path))
            if are_one_picture(contents, (image.size, other_size), self._preprocessing):
                return False
        self._sketches[count] = image.sketch
        self._files.append((path, image.size))
        self._digests.add(image.digest)
        return True
