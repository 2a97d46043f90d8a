"""The earlier models that a run learns from: the one that it starts from, and its teacher."""

import shutil
from pathlib import Path

import numpy as np

from finetune_app.core.config import Config
from finetune_app.core.run_folder import RunFolder
from finetune_app.data.copies import Seen
from finetune_app.data.dataset import Dataset
from finetune_app.data.samples import TRAIN, VALIDATION
from finetune_app.models.model_folder import read_seen
from finetune_app.models.origin import model_path

BEFORE_REFIT = (
    "The model under {} was refitted on its validation images. This run takes it from before the "
    "refit, so that those images can still be scored."
)


def _named(config: Config) -> dict[str, str]:
    start = "model.weights" if config.model.weights else "model.name"
    paths = {start: config.model.weights or config.model.name}
    paths["distill.teacher"] = config.distill.teacher
    return {key: path for key, path in paths.items() if path}


def seen_by_parents(config: Config) -> Seen:
    seen = Seen()
    for path in _named(config).values():
        seen |= read_seen(path)
    return seen


def keep_before_refit(folder: RunFolder, will_refit: bool) -> None:
    """A refitted model has seen every image, which would leave a run after it none to score."""
    shutil.rmtree(folder.before_refit, ignore_errors=True)
    if will_refit:
        scratch = folder.path / f".{folder.before_refit.name}"
        shutil.copytree(folder.model, scratch, dirs_exist_ok=True)
        scratch.rename(folder.before_refit)


def before_refit(config: Config, dataset: Dataset) -> dict[str, str]:
    """The keys that name the parents as they were before a refit, if that frees enough images."""
    count = len(dataset.splits[TRAIN]) + len(dataset.splits[VALIDATION])
    usual = config.data.validation_fraction * count
    scored = dataset.scored[VALIDATION]
    if len(scored) >= usual / 2 and not dataset.relations.was_learned[scored].any():
        return {}
    values = {}
    for key, path in _named(config).items():
        model = model_path(path)
        run = RunFolder(model.parent)
        if model == run.model and run.before_refit.is_dir() and _frees(run.before_refit, dataset):
            values[key] = str(run.before_refit)
    return values


def _frees(model: Path, dataset: Dataset) -> bool:
    """Whether this model has not learned some of the images that its refit did."""
    rows = np.flatnonzero(dataset.relations.was_learned)
    sketches = dataset.checks.sketches[rows] if dataset.checks else None
    is_learned, _ = read_seen(model).roles(dataset.images.marks(rows), sketches)
    return not is_learned.all()
