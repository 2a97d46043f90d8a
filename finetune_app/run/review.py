"""Review a trained run: its labels, what its model was shown, and where that looks.

The model is already safe when this starts, so a part that fails becomes a note in the report.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch

from finetune_app.core import terminal
from finetune_app.core.config import Config
from finetune_app.core.deadline import Deadline
from finetune_app.core.errors import Interrupted, first_line
from finetune_app.core.files import read_record, write_record
from finetune_app.core.run_folder import RunFolder
from finetune_app.core.world import World
from finetune_app.data.augment import Augmenter
from finetune_app.data.dataset import Dataset
from finetune_app.data.samples import SPLITS, TRAIN
from finetune_app.extras.review.gallery import (
    heat_of_mistakes,
    look_alike_families,
    spots_found,
    training_views,
)
from finetune_app.extras.review.labels import (
    filled_in,
    learning_curve,
    review_labels,
    write_suspects,
)
from finetune_app.inference.predictor import Predictor
from finetune_app.models.heads.head import design_of
from finetune_app.tasks.task import Task
from finetune_app.train.best_model import BestModel

T = TypeVar("T")

# Past these, a sample of the images is checked.
_MOST_TRAINING, _MOST_HELD_OUT, _MOST_PREDICTIONS = 50_000, 5_000, 50_000_000
# The share of those for a run that may have seen only a small part of its images.
_SHORT_RUN, _FEWEST = 0.1, 100
# Heat maps run on the CPU, and may take this share of the training time, within these seconds.
_HEAT_SHARE, _HEAT_SECONDS, _HEAT_MOST_BYTES = 0.04, (1, 30), 1.5e9
_JUDGED_BY_ITSELF = (
    "The labels were judged by the trained model, which believes most of those that it learned "
    "from. With data.folds, each is judged by a model that never saw it."
)


def review_run(
    best: BestModel,
    dataset: Dataset,
    task: Task,
    config: Config,
    folder: RunFolder,
    budget: Deadline,
    world: World,
    out_of_fold: np.ndarray | None = None,
) -> None:
    """Writes suspects.csv and review.json. All ranks call it, once model/ is written.

    `out_of_fold` has the logits of the training split, from a run with folds.
    """
    review: dict[str, Any] = {"notes": []}

    @contextmanager
    def part(name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            review["notes"].append(note := f"{name} failed: {first_line(error)}")
            terminal.say(f"Warning: {note}")

    first = best.state.progress.phases[0].trunk
    pace = 0.0 if first and first.cached_stages else dataset.images.reading_seconds
    affordable = world.on_main(lambda: budget.review_seconds * world.size / max(pace, 1e-9))
    positions = _sample(dataset, config, max(affordable, _FEWEST))
    head = design_of(best.evaluator.engine.modules[""])
    is_local = bool(head and head.is_local)

    def measure() -> tuple[torch.Tensor, np.ndarray | None]:
        known = None if out_of_fold is None else out_of_fold[positions[TRAIN]]
        if is_local:  # a frozen head on mean features is blind to what this head is for
            own = torch.cat([best.logits(*chosen) for chosen in positions.items()]).numpy()
            known = own if known is None else filled_in(known, own)
        return torch.cat([best.features(*chosen) for chosen in positions.items()]), known

    measured = _on_all_ranks(measure, world, f"{world.attempt}/review/{folder.path}")
    if not world.is_main:
        return
    frozen = None
    with part("The search for wrong labels"):
        write_suspects(folder.suspects, [])
        if isinstance(measured, Exception):
            raise measured
        features, known = measured
        if is_local and out_of_fold is None:
            review["notes"].append(_JUDGED_BY_ITSELF)
        members = {split: dataset.splits[split][chosen] for split, chosen in positions.items()}
        found, frozen = review_labels(dataset, task, members, features, known, folder.suspects)
        review |= found
        if len(features) < (total := sum(map(len, dataset.splits.values()))):
            review["notes"].append(f"Labels were checked in a sample of the {total:,} images.")
        terminal.say(
            f"{review['suspect_count']:,} label(s) in doubt by estimate, and "
            f"{review['duplicate_count']:,} look-alike(s) across the split: {folder.suspects}"
        )
    with part("Drawing look-alikes"):
        review |= look_alike_families(dataset)
    with part("The learning curve"):
        review["learning_curve"] = learning_curve(task, frozen) if frozen and not is_local else None
    with part("Drawing training images"):
        augmenter = Augmenter(config.augment, dataset.preprocessing, config.seed)
        review["training_views"] = training_views(dataset, augmenter)
    with part("Drawing heat maps"):
        key = "spots" if is_local else "heat_maps"
        review[key] = _heat_maps(is_local, dataset, folder, budget, review["notes"])
    with part(f"Writing {folder.review}"):
        write_record(folder.review, review)


def _sample(dataset: Dataset, config: Config, affordable: float) -> dict[str, np.ndarray]:
    """The positions within each split whose labels are checked."""
    share = _SHORT_RUN if dataset.checks is None or config.run.max_steps else 1
    share = min(share, _MOST_PREDICTIONS / (_MOST_TRAINING * len(dataset.classes)))
    random, positions = np.random.default_rng(config.seed), {}
    for split in SPLITS:
        if size := len(dataset.splits[split]):
            most = int(share * (_MOST_TRAINING if split == TRAIN else _MOST_HELD_OUT))
            most = int(min(most, 1 + affordable * size / sum(map(len, dataset.splits.values()))))
            positions[split] = np.sort(random.choice(size, min(size, most), replace=False))
    return positions


def _on_all_ranks(work: Callable[[], T], world: World, key: str) -> T | Exception:
    try:
        return work()
    except Interrupted:
        raise
    except Exception as error:
        # The run can go on only if no rank is left in a collective, which a timeout here shows.
        world.store.set(f"{key}/{world.rank}", "failed")
        try:
            world.store.wait([f"{key}/{rank}" for rank in range(world.size)], timedelta(minutes=1))
        except torch.distributed.DistError:
            raise error from None
        return error


def _heat_maps(
    is_local: bool, dataset: Dataset, folder: RunFolder, budget: Deadline, notes: list[str]
) -> list[Any]:
    """As many as the time allows, and at least one, or two of a local head's cheaper maps."""
    if not (mistakes := read_record(folder.mistakes)["mistakes"]) and not is_local:
        return []
    if sum(file.stat().st_size for file in folder.model.glob("*.safetensors")) > _HEAT_MOST_BYTES:
        notes.append("This model is too large for heat maps here. Use `finetune-app explain`.")
        return []
    trained = max((event.get("seconds", 0) for event in folder.history()), default=0)
    left = budget.seconds_left() + budget.reserve - budget.report_seconds
    # The run has just written this folder. Its weights stay mapped from the file, off the GPU.
    predictor = Predictor.on_cpu(folder.model, trust_code=True, mapped=True)
    pictures = list[Any]()
    draw, fewest = (spots_found, 2) if is_local else (heat_of_mistakes, 1)
    deadline = time.monotonic() + np.clip(min(_HEAT_SHARE * trained, left), *_HEAT_SECONDS)
    for picture in draw(predictor, dataset, mistakes):
        pictures.append(picture)
        if len(pictures) >= fewest and time.monotonic() > deadline:
            break
    return pictures
