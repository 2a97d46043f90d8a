"""The earlier models that a run learns from: the one that it starts from, and its teacher.

No image that they have learned may be scored, so the split depends on what they have seen.
"""

import shutil
from pathlib import Path

import numpy as np

from finetune_app.core.config import Config
from finetune_app.core.migrate import earlier_sides
from finetune_app.core.run_folder import RunFolder
from finetune_app.data.copies import Seen
from finetune_app.data.dataset import Dataset
from finetune_app.data.look_alikes import Earlier
from finetune_app.data.neighbours import Links
from finetune_app.data.samples import TRAIN, VALIDATION, Source
from finetune_app.models.model_folder import read_seen
from finetune_app.models.origin import model_path

BEFORE_REFIT = (
    "The model under {} was refitted on its validation images. This run takes it from before the "
    "refit, so that those images can still be scored."
)


def seen_by_parents(config: Config) -> Seen:
    seen = Seen()
    for path in _parent_paths(config).values():
        seen |= read_seen(path)
    return seen


def read_earlier(folder: RunFolder, config: Config, source: Source) -> Earlier:
    """What the split of a run that resumes was made from. Its parents may have changed since."""
    if folder.relations.exists():
        arrays = np.load(folder.relations)
        return Earlier(Seen.from_arrays(arrays), Links(arrays["pairs"], arrays["distances"]))
    training_names = map(source.name, np.flatnonzero(source.splits == 0).tolist())
    return Earlier(seen_by_parents(config), sides=earlier_sides(folder, training_names))


def keep_before_refit(folder: RunFolder, will_refit: bool) -> None:
    """A refitted model has seen every image, which would leave a run after it none to score."""
    shutil.rmtree(folder.before_refit, ignore_errors=True)
    if will_refit:
        scratch = folder.path / f".{folder.before_refit.name}"
        shutil.copytree(folder.model, scratch, dirs_exist_ok=True)
        scratch.rename(folder.before_refit)


def before_refit(config: Config, dataset: Dataset) -> dict[str, str]:
    """Keys that name the parents as they were before a refit, if too few images can be scored."""
    images = len(dataset.splits[TRAIN]) + len(dataset.splits[VALIDATION])
    scored = dataset.scored[VALIDATION]
    are_enough = len(scored) >= config.data.validation_fraction * images / 2
    if are_enough and not dataset.relations.was_learned[scored].any():
        return {}
    values = {}
    for key, path in _parent_paths(config).items():
        model = model_path(path)
        run = RunFolder(model.parent)
        was_refitted = model == run.model and run.before_refit.is_dir()
        if was_refitted and _frees_images(run.before_refit, dataset):
            values[key] = str(run.before_refit)
    return values


def _parent_paths(config: Config) -> dict[str, str]:
    """By their keys. A name that is no model folder has seen nothing that we know of."""
    paths = {}
    if config.model.weights:
        paths["model.weights"] = config.model.weights
    elif config.model.name:
        paths["model.name"] = config.model.name
    if config.distill.teacher:
        paths["distill.teacher"] = config.distill.teacher
    return paths


def _frees_images(model: Path, dataset: Dataset) -> bool:
    """Whether this model has not learned some of the images that its refit did."""
    rows = np.flatnonzero(dataset.relations.was_learned)
    sketches = dataset.checks.sketches[rows] if dataset.checks else None
    is_learned, _ = read_seen(model).roles(dataset.images.marks(rows), sketches)
    return not is_learned.all()
