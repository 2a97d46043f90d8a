"""Decide for each phase whether its frozen trunk is cached.

The choice changes what a phase trains on, so it follows from the config, the model and the data,
and never from the machine: a resumed run must choose the same.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from finetune_app.config import Config
from finetune_app.data.dataset import Dataset
from finetune_app.data.samples import TRAIN, VALIDATION
from finetune_app.models.network import Cut
from finetune_app.thaw.phases import Phase
from finetune_app.thaw.schedule import Schedule

# Past this, reading an activation back costs about as much as computing it.
_MOST_ELEMENTS_PER_INPUT_ELEMENT = 2
_BYTES_PER_ELEMENT = 4  # even under autocast, a transformer's activations are fp32


@dataclass(frozen=True)
class TrunkPlan:
    cut: Cut | None  # the top of the frozen trunk
    cached: bool
    views: int | None  # None: a new view in every epoch
    why: str


def plan_trunks(
    config: Config,
    schedule: Schedule,
    cuts: Sequence[Cut],
    dataset: Dataset,
) -> list[TrunkPlan]:
    image_size, budget = dataset.preprocessing.image_size, config.cache.max_gb * 1e9
    train_count, validation_count = (len(dataset.splits[split]) for split in (TRAIN, VALIDATION))
    if dataset.images.size <= budget:
        budget -= dataset.images.size
    plans = []
    stored: dict[Cut, int] = {}  # bytes, for each cut that an earlier phase caches
    for phase, span in zip(schedule.phases, schedule.spans(), strict=True):
        cut = _deepest_frozen_cut(phase, schedule, cuts, config)
        epochs = len(span) / schedule.steps_per_epoch
        views = phase.config.views or config.augment.views or config.cache.views
        views = min(views, math.ceil(epochs))
        size = (views * train_count + validation_count) * _BYTES_PER_ELEMENT
        size *= cut.elements if cut else 0
        others = sum(taken for other, taken in stored.items() if other is not cut)
        filled_anyway = cut and any(other.frozen_stages >= cut.frozen_stages for other in stored)
        choosing = config.cache.trunk == "auto"
        objections = {
            "cache.trunk is false": config.cache.trunk == "false",
            "the model cannot be cut": not cuts,
            "frozen BatchNorm layers keep updating": config.train.update_batchnorm == "all",
            "mixup blends pixels": config.train.mixup,
            "no frozen stage lies below the trainable ones": not cut,
            f"{size / 1e9:.1f} GB would exceed cache.max_gb": (others + size > budget),
            "the phase is too short to gain": choosing and epochs < 1 and not filled_anyway,
            "the trunk is too shallow to gain": choosing
            and cut
            and (
                cut.frozen_stages < 2
                or cut.elements > _MOST_ELEMENTS_PER_INPUT_ELEMENT * 3 * image_size**2
            ),
        }
        objection = next((reason for reason, applies in objections.items() if applies), None)
        if objection or not cut:
            plans.append(TrunkPlan(cut, False, config.augment.views, f"not used: {objection}"))
            continue
        stored[cut] = max(size, stored.get(cut, 0))
        top = schedule.stages[cut.frozen_stages - 1].name
        why = f"after {top}, which narrows augmentation to {views} fixed view(s) of each image"
        plans.append(TrunkPlan(cut, True, views, why))
    return plans


def _deepest_frozen_cut(
    phase: Phase, schedule: Schedule, cuts: Sequence[Cut], config: Config
) -> Cut | None:
    if config.train.update_batchnorm == "all":
        return None
    trained = {group.stage for group in phase.groups}
    frozen = next(i for i, stage in enumerate(schedule.stages) if stage.name in trained)
    return next((cut for cut in reversed(cuts) if cut.frozen_stages <= frozen), None)
