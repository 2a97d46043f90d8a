"""Decide for each phase whether its frozen trunk is cached.

The choice changes what a phase trains on, so a checkpoint stores it and a resume keeps it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from finetune_app.config import Config
from finetune_app.data.dataset import Dataset
from finetune_app.data.samples import TRAIN, VALIDATION
from finetune_app.features.costs import GpuCosts
from finetune_app.features.cuts import CutFinder
from finetune_app.heads.head import HEAD
from finetune_app.models.network import Cut
from finetune_app.thaw.phases import Phase
from finetune_app.thaw.progress import PhaseRecord, TrunkPlan
from finetune_app.thaw.schedule import Schedule

# Past this, reading an activation back costs about as much as computing it.
_MOST_ELEMENTS_PER_INPUT_ELEMENT = 2
BYTES_PER_ELEMENT = 4  # even under autocast, a transformer's activations are fp32


@dataclass(frozen=True)
class TrunkPlanner:
    """Weighs each phase's trunk cache against the disk budget and what it would save."""

    config: Config
    dataset: Dataset
    cuts: CutFinder
    gpu: GpuCosts | None = None

    def plans(self, schedule: Schedule, begun: Sequence[PhaseRecord] = ()) -> list[TrunkPlan]:
        """A plan for each phase. It depends on no later phase, so a schedule may still grow."""
        plans = []
        stored: dict[int, int] = {}  # bytes, by the stages below each cut that is cached
        for phase, span in zip(schedule.phases, schedule.spans(), strict=True):
            kept = begun[phase.index].trunk if phase.index < len(begun) else None
            plan = kept or self._plan(phase, len(span), schedule, stored)
            if cut := self.cut(plan):
                size = self.size(cut, plan.views or 0)
                stored[cut.frozen_stages] = max(size, stored.get(cut.frozen_stages, 0))
            plans.append(plan)
        return plans

    def cut(self, plan: TrunkPlan) -> Cut | None:
        found = self.cuts.deepest(plan.cached_stages)
        return found if isinstance(found, Cut) else None

    def _plan(
        self, phase: Phase, steps: int, schedule: Schedule, stored: dict[int, int]
    ) -> TrunkPlan:
        config, epochs = self.config, 1 if phase.solves else steps / schedule.steps_per_epoch
        views = phase.config.views or config.augment.views or config.cache.views
        views = min(views, math.ceil(epochs))
        cut = self._obstacle(phase) or self.cuts.deepest(schedule.frozen_stages(phase))
        objection = cut if isinstance(cut, str) else self._objection(cut, views, epochs, stored)
        if objection or isinstance(cut, str):
            return TrunkPlan(0, config.augment.views, f"not used: {objection}")
        why = f"after {schedule.stages[cut.frozen_stages - 1].name}"
        if not phase.solves:
            why += f", which narrows augmentation to {views} fixed view(s) of each image"
        return TrunkPlan(cut.frozen_stages, views, why)

    def _obstacle(self, phase: Phase) -> str | None:
        if self.config.cache.trunk == "false":
            return "cache.trunk is false"
        if self.config.train.update_batchnorm == "all":
            return "frozen BatchNorm layers keep updating"
        return "mixup blends pixels" if self.config.train.mixup and not phase.solves else None

    def _objection(self, cut: Cut, views: int, epochs: float, stored: dict[int, int]) -> str | None:
        budget, size = self.config.cache.max_gb * 1e9, self.size(cut, views)
        if self.dataset.images.size <= budget:
            budget -= self.dataset.images.size
        if size + sum(n for stages, n in stored.items() if stages != cut.frozen_stages) > budget:
            return f"{size / 1e9:.1f} GB would exceed cache.max_gb"
        if self.config.cache.trunk == "true":
            return None
        if self.dataset.is_lazy:
            return "so many images would hold up the first step"
        if epochs < 1 and max(stored, default=0) < cut.frozen_stages:
            return "the phase is too short to gain"
        too_large = cut.elements > _MOST_ELEMENTS_PER_INPUT_ELEMENT * cut.image.numel()
        if cut.module != HEAD and (cut.frozen_stages < 2 or too_large):
            return "the trunk is too shallow to gain"
        if self.gpu and self.gpu.favour_computing(cut, size):
            return "it would not fit on the GPU, which computes it faster than the host reads it"
        return None

    def size(self, cut: Cut, views: int) -> int:
        """The most bytes that a phase with this many views stores at the cut."""
        rows = views * len(self.dataset.splits[TRAIN]) + len(self.dataset.splits[VALIDATION])
        return rows * cut.elements * BYTES_PER_ELEMENT
