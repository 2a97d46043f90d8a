"""Review a trained run: its labels, what its model was shown, and where that looks.

The model is already safe when this starts, so a part that fails becomes a note in the report.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from typing import Any

import numpy as np
import torch

from finetune_app.core import terminal
from finetune_app.core.deadline import HEAT_MAP_SHARE, Deadline
from finetune_app.core.errors import Interrupted, first_line
from finetune_app.core.files import read_record, write_record
from finetune_app.core.run_folder import RunFolder
from finetune_app.core.world import World
from finetune_app.data.batches import Augmenter
from finetune_app.data.dataset import Dataset
from finetune_app.data.samples import SPLITS, TRAIN
from finetune_app.extras.review import gallery, labels
from finetune_app.inference.predictor import Predictor
from finetune_app.run.assemble import Setup
from finetune_app.tasks.predictions import Predictions, concatenate
from finetune_app.training.best_model import BestModel

# Past these, the labels of a sample are checked.
_MAX_TRAINING_IMAGES = 50_000
_MAX_HELD_OUT_IMAGES = 5_000
_MAX_LOGITS = 50_000_000
_SHORT_RUN_SHARE = 0.1  # of those, for a run that may have seen only a small part of its images
_MIN_IMAGES = 100  # however short the time

_HEAT_SECONDS = (1, 30)  # the limits of their share of the time. They run on the CPU
_HEAT_MAX_MODEL_BYTES = 1.5e9

_JUDGED_BY_ITSELF = (
    "The labels were judged by the trained model, which believes most of those that it learned "
    "from. With data.folds, each is judged by a model that never saw it."
)

Review = dict[str, Any]


def review_run(
    best: BestModel, setup: Setup, folder: RunFolder, out_of_fold: Predictions | None
) -> None:
    """Writes suspects.csv and review.json. All ranks call it, once model/ is written."""
    dataset = best.dataset
    config = setup.plan.config
    head = setup.backbone.architecture.head
    is_local = bool(head and head.is_local)

    positions = _sample(best, setup)
    rows: Predictions | Exception
    try:
        rows = _predict(best, positions, is_local)
    except Interrupted:
        raise
    except Exception as error:
        _wait_for_all_to_fail(error, best.world, folder)
        rows = error
    if not best.world.is_main:
        return

    review: Review = {"notes": []}
    frozen = None
    with _optional(review, "The search for wrong labels"):
        labels.write_suspects(folder.suspects, [])
        if isinstance(rows, Exception):
            raise rows
        frozen = labels.with_frozen_logits(best.task, dataset, rows)
        judged = rows if is_local else frozen
        if out_of_fold:
            judged = _with_logits_of(judged, out_of_fold)
        elif is_local:
            review["notes"].append(_JUDGED_BY_ITSELF)
        _review_labels(review, best, judged, folder)
    with _optional(review, "Drawing look-alikes"):
        review |= gallery.look_alike_families(dataset)
    with _optional(review, "The learning curve"):
        review["learning_curve"] = None
        if frozen and not is_local:
            strata = dataset.source.strata[frozen.indices]
            review["learning_curve"] = labels.learning_curve(best.task, frozen, strata)
    with _optional(review, "Drawing training images"):
        augmenter = Augmenter(config.augment, dataset.preprocessing, config.seed)
        review["training_views"] = gallery.training_views(dataset, augmenter)
    with _optional(review, "Drawing heat maps"):
        pictures = _heat_maps(review, dataset, folder, setup.launch.deadline, is_local)
        review["spots" if is_local else "heat_maps"] = pictures
    with _optional(review, f"Writing {folder.review}"):
        write_record(folder.review, review)


@contextmanager
def _optional(review: Review, part: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        note = f"{part} failed: {first_line(error)}"
        review["notes"].append(note)
        terminal.say(f"Warning: {note}")


def _sample(best: BestModel, setup: Setup) -> dict[str, np.ndarray]:
    """The positions within each split whose labels are checked."""
    dataset = best.dataset
    config = setup.plan.config
    trunk = best.first_phase.trunk
    is_cached = trunk is not None and trunk.cached_stages > 0
    seconds_per_image = 0.0 if is_cached else dataset.images.reading_seconds
    seconds = setup.launch.deadline.review_seconds * best.world.size
    affordable = best.world.on_main(lambda: seconds / max(seconds_per_image, 1e-9))
    affordable = max(affordable, _MIN_IMAGES)

    share = _SHORT_RUN_SHARE if dataset.checks is None or config.run.max_steps else 1
    share = min(share, _MAX_LOGITS / (_MAX_TRAINING_IMAGES * len(dataset.classes)))
    total = sum(map(len, dataset.splits.values()))
    random = np.random.default_rng(config.seed)
    positions = {}
    for split in SPLITS:
        size = len(dataset.splits[split])
        if not size:
            continue
        limit = share * (_MAX_TRAINING_IMAGES if split == TRAIN else _MAX_HELD_OUT_IMAGES)
        count = int(min(size, limit, 1 + affordable * size / total))
        positions[split] = np.sort(random.choice(size, count, replace=False))
    return positions


def _predict(best: BestModel, positions: dict[str, np.ndarray], is_local: bool) -> Predictions:
    """Features that have seen no label, and under a local head the trained model's logits.

    A frozen head on mean features is blind to what a local head is for.
    """
    logits = np.empty(0)
    if is_local:
        logits = concatenate([best.logits(*sample) for sample in positions.items()]).logits
    rows = concatenate([best.pretrained_features(*sample) for sample in positions.items()])
    return replace(rows, logits=logits)


def _wait_for_all_to_fail(error: Exception, world: World, folder: RunFolder) -> None:
    """The run can go on only if no rank is left in a collective, which a timeout here shows."""
    keys = [f"{world.attempt}/review/{folder.path}/{rank}" for rank in range(world.size)]
    world.store.set(keys[world.rank], "failed")
    try:
        world.store.wait(keys, timedelta(minutes=1))
    except torch.distributed.DistError:
        raise error from None


def _with_logits_of(rows: Predictions, out_of_fold: Predictions) -> Predictions:
    """An image that is in no fold keeps its logits."""
    _, here, there = np.intersect1d(rows.indices, out_of_fold.indices, return_indices=True)
    logits = rows.logits.copy()
    logits[here] = out_of_fold.logits[there]
    return replace(rows, logits=logits)


def _review_labels(review: Review, best: BestModel, judged: Predictions, folder: RunFolder) -> None:
    review |= labels.find_suspects(best.task, best.dataset, judged, folder)
    total = sum(map(len, best.dataset.splits.values()))
    if len(judged) < total:
        review["notes"].append(f"Labels were checked in a sample of the {total:,} images.")


def _heat_maps(
    review: Review, dataset: Dataset, folder: RunFolder, deadline: Deadline, is_local: bool
) -> list[Any]:
    """As many as the time allows, and at least one, or two of a local head's cheaper maps."""
    mistakes = read_record(folder.mistakes)["mistakes"]
    if not (mistakes or is_local):
        return []
    model_bytes = sum(file.stat().st_size for file in folder.model.glob("*.safetensors"))
    if model_bytes > _HEAT_MAX_MODEL_BYTES:
        note = "This model is too large for heat maps here. Use `finetune-app explain`."
        review["notes"].append(note)
        return []

    training_seconds = max((event.get("seconds", 0) for event in folder.history()), default=0)
    seconds_left = deadline.seconds_to_end() - deadline.report_seconds
    seconds = np.clip(min(HEAT_MAP_SHARE * training_seconds, seconds_left), *_HEAT_SECONDS)
    # The run has just written this folder. Its weights stay mapped from the file, off the GPU.
    predictor = Predictor.on_cpu(folder.model, trust_code=True, mapped=True)
    draw = gallery.spots_found if is_local else gallery.heat_of_mistakes
    minimum = 2 if is_local else 1
    end = time.monotonic() + seconds
    pictures: list[Any] = []
    for picture in draw(predictor, dataset, mistakes):
        pictures.append(picture)
        if len(pictures) >= minimum and time.monotonic() > end:
            break
    return pictures
