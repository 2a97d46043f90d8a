"""Decide for each phase whether its frozen trunk is cached.

The choice changes what a phase trains on, so a checkpoint stores it and a resume keeps it.
"""

import hashlib
import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

from finetune_app.core.config import Config
from finetune_app.core.errors import first_line
from finetune_app.core.hardware import cache_bytes
from finetune_app.core.world import World
from finetune_app.data.dataset import Dataset
from finetune_app.data.samples import TRAIN, VALIDATION
from finetune_app.models.heads.head import HEAD, design_of
from finetune_app.models.mapped import structural_copy
from finetune_app.models.network import Cut, Network
from finetune_app.models.probe import Probe, evaluating_modules
from finetune_app.models.stages import Stage, is_within, lineage
from finetune_app.train.phases import Phase
from finetune_app.train.schedule import PhaseRecord, Schedule, TrunkPlan

# Whether a GPU gains from a trunk cache, or computes the trunk faster than its host can read.


# Round figures, not timings, so that one command always decides the same on one kind of machine.
_READ_BYTES_PER_SECOND = 3e9  # by one thread, from the page cache into pinned memory
_OPERATIONS_PER_PROCESSOR_SECOND = 1e12  # by one of a GPU's multiprocessors, in 16 bits
_PROCESSORS_IF_UNKNOWN = 100


@dataclass(frozen=True)
class GpuCosts:
    """The room and the speed of the weakest GPU among the ranks, for one model."""

    backbone: nn.Module
    cache_bytes: float
    operations_per_second: float

    def favour_computing(self, cut: Cut, size: int) -> bool:
        """Whether a phase is faster without its `size` bytes of activations at this cut."""
        if size <= self.cache_bytes:  # they stay on the GPU
            return False
        beyond_an_image = cut.elements * torch.float32.itemsize - cut.image.numel()
        reading = beyond_an_image / _READ_BYTES_PER_SECOND
        return reading > self._operations_below(cut) / self.operations_per_second

    def _operations_below(self, cut: Cut) -> int:
        trunk = Network(structural_copy(self.backbone)).requires_grad_(False).eval()
        trunk.stop = cut
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            trunk(torch.zeros_like(cut.image, device="cpu"))
        return counter.get_total_flops()


def gpu_costs(backbone: nn.Module, world: World) -> GpuCosts | None:
    """None on CPUs. Call on every rank."""
    if world.device.type == "cpu":
        return None
    processors = _PROCESSORS_IF_UNKNOWN
    if world.device.type == "cuda":
        processors = torch.cuda.get_device_properties(world.device).multi_processor_count
    speed = min(world.gather(processors)) * _OPERATIONS_PER_PROCESSOR_SECOND
    return GpuCosts(backbone, min(world.gather(cache_bytes(world.device))), speed)


# Find the stage boundaries at which a model's activations can be cached, by trying them.


class CutFinder:
    """Tries a boundary only when it is asked for, since each try is two forward passes."""

    def __init__(self, backbone: nn.Module, stages: Sequence[Stage], probe: Probe) -> None:
        self._stages, self._probe = stages, probe
        self._network = Network(structural_copy(backbone)).requires_grad_(False)
        self._modules = dict(self._network.backbone.named_modules())
        self._images = torch.cat([probe.images, probe.images.flip(-1) / 2])
        self._found: dict[int, Cut | str] = {}

    def deepest(self, frozen_stages: int) -> Cut | str:
        """The deepest cut with at most that many stages below it, or why there is none."""
        if not frozen_stages:
            return "no frozen stage lies below the trainable ones"
        for count in range(frozen_stages, 0, -1):
            if count not in self._found:
                self._found[count] = self._find(count)
            if isinstance(self._found[count], Cut):
                return self._found[count]
        return f"the model cannot be cut, as {self._found[frozen_stages]}"

    def _find(self, count: int) -> Cut | str:
        calls, design = self._probe.calls, design_of(self._network.backbone)
        if design and count < len(self._stages) - 1:
            if design.size != design.tile:
                return "its stages take one tile at a time"
            if len(design.taps) > 2:
                return "its head also reads the first stages"
        below = [module for stage in self._stages[:count] for module in stage.modules]
        above = [module for stage in self._stages[count:] for module in stage.modules]
        first, last = max(map(calls.index, below)), min(map(calls.index, above))
        problems = []
        # The last place comes first: after pooling there is least to store.
        for module in reversed(calls[first + 1 : last + 1]):
            if set(lineage(module)).isdisjoint(below):
                try:
                    with torch.random.fork_rng([]):
                        found = self._try(count, module, below)
                except Exception as error:  # the user's code can fail in any way on stand-ins
                    found = f"starting at {module} fails: {first_line(error)}"
                if isinstance(found, Cut):
                    return _for_size(found, design.size) if design and design.size else found
                problems.append(found)
        return problems[0] if problems else "its stages do not run one after another"

    def _try(self, count: int, module: str, below: Sequence[str]) -> Cut | str:
        upper = [name for stage in self._stages[count:] for name in stage.parameters]
        tied = {id(self._network.backbone.get_parameter(name)) for name in upper}
        for name, parameter in self._network.backbone.named_parameters(remove_duplicate=False):
            if id(parameter) in tied and any(is_within(name, lower) for lower in below):
                return f"{name} is tied to a parameter above {module}"
        outputs, logits = self._reference
        skipped = {name: outputs[name] for name in below}
        cut = Cut(count, module, self._probe.images.to("meta"), skipped)

        self._network.eval()
        activations = self._run(self._images, None, cut)
        if not isinstance(activations, torch.Tensor) or activations.shape[:1] != (2,):
            return f"the input of {module} is not one tensor with a row for each image"
        if not torch.allclose(self._run(activations, cut, None), logits, rtol=1e-3, atol=1e-4):
            return f"data also flows around {module}"

        self._network.train()
        for name in evaluating_modules(self._modules, self._stages, self._probe, upper, "thawed"):
            self._modules[name].training = False
        for name in self._probe.norm_is_new:  # so that this trial leaves their statistics alone
            if self._probe.calls.count(name) and self._is_after(name, module):
                self._modules[name].training = False
        random_state = torch.get_rng_state()
        in_training = self._run(self._images, None, cut)
        if not (torch.get_rng_state().equal(random_state) and in_training.equal(activations)):
            return f"what comes before {module} is random or differs in training"
        if not self._run(activations, cut, None).isfinite().all():
            return f"in training, data also flows around {module}"
        return replace(
            cut,
            elements=activations[0].numel(),
            channels_last=activations.ndim == 4 and not activations.is_contiguous(),
            signature=hashlib.sha256(activations.numpy().tobytes()).hexdigest(),
        )

    def _is_after(self, name: str, module: str) -> bool:
        return self._probe.calls.index(name) >= self._probe.calls.index(module)

    @torch.no_grad()
    def _run(self, inputs: torch.Tensor, start: Cut | None, stop: Cut | None) -> torch.Tensor:
        self._network.start, self._network.stop = start, stop
        outputs: torch.Tensor = self._network(inputs.clone())
        return outputs

    @cached_property
    def _reference(self) -> tuple[dict[str, Any], torch.Tensor]:
        """The form of what each stage's modules return for one image, and the logits for two."""
        outputs: dict[str, Any] = {}

        def note(name: str, _module: nn.Module, _inputs: object, output: object) -> None:
            outputs.setdefault(name, tree_map_only(torch.Tensor, lambda t: t.to("meta"), output))

        self._network.eval()
        with ExitStack() as hooks:
            for name in (module for stage in self._stages for module in stage.modules):
                hooks.enter_context(self._modules[name].register_forward_hook(partial(note, name)))
            self._run(self._probe.images, None, None)
        return outputs, self._run(self._images, None, None)


def _for_size(cut: Cut, size: list[int]) -> Cut:
    """From a tile to the whole input."""
    image = cut.image.new_empty(*cut.image.shape[:2], *size)
    if image.shape == cut.image.shape:
        return cut
    return replace(cut, image=image, elements=cut.elements * image.numel() // cut.image.numel())


# Decide for each phase whether its frozen trunk is cached.
#
# The choice changes what a phase trains on, so a checkpoint stores it and a resume keeps it.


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
