"""Decide for each phase whether its frozen trunk is cached, and find where the model can be cut.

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

from finetune_app.core.config import Config
from finetune_app.core.errors import counted, first_line
from finetune_app.core.hardware import cache_bytes
from finetune_app.core.world import World
from finetune_app.data.dataset import Dataset
from finetune_app.data.samples import TRAIN, VALIDATION
from finetune_app.models.heads.head import HEAD, design_of
from finetune_app.models.mapped import structural_copy
from finetune_app.models.network import Cut, Network
from finetune_app.models.probe import Probe, eval_mode_modules
from finetune_app.models.stages import Stage, is_within, lineage
from finetune_app.training.phases import Phase
from finetune_app.training.schedule import PhaseRecord, Schedule, TrunkPlan

BYTES_PER_ELEMENT = 4  # even under autocast, a transformer's activations are fp32
# Past this, reading an activation back costs about as much as computing it.
_MAX_ELEMENTS_PER_INPUT_ELEMENT = 2
# A thaw fits a view after a few meetings, and later ones teach it nothing. On a tiny set it takes
# some steps all the same.
_MAX_EPOCHS_PER_VIEW = 4
_MIN_STEPS_TO_MEMORISE = 400


@dataclass(frozen=True)
class TrunkPlanner:
    """Weighs each phase's trunk cache against the disk budget and what it would save.

    It times nothing, so one command always decides the same on one kind of machine.
    """

    config: Config
    dataset: Dataset
    cuts: "CutFinder"
    gpu_bytes: float | None = None  # the room for a cache on each GPU. None on CPUs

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
        cut = self.cuts.deepest(plan.cached_stages)
        return cut if isinstance(cut, Cut) else None

    def size(self, cut: Cut, views: int) -> int:
        """The most bytes that a phase with this many views stores at the cut."""
        rows = views * len(self.dataset.splits[TRAIN]) + len(self.dataset.splits[VALIDATION])
        return rows * cut.elements * BYTES_PER_ELEMENT

    def _plan(
        self, phase: Phase, steps: int, schedule: Schedule, stored: dict[int, int]
    ) -> TrunkPlan:
        if obstacle := self._obstacle(phase):
            return self._uncached(obstacle)
        cut = self.cuts.deepest(schedule.frozen_stages(phase))
        if isinstance(cut, str):
            return self._uncached(cut)
        epochs = 1 if phase.solves else steps / schedule.steps_per_epoch
        views = phase.config.views or self.config.augment.views or self.config.cache.views
        views = min(views, math.ceil(epochs))
        # Where all phases have fixed views, a cache takes nothing away.
        is_long = steps > _MIN_STEPS_TO_MEMORISE and epochs > _MAX_EPOCHS_PER_VIEW * views
        repeats_views = is_long and not self.config.augment.views
        if objection := self._objection(cut, views, epochs, repeats_views, stored):
            return self._uncached(objection)
        why = f"after {schedule.stages[cut.frozen_stages - 1].name}"
        if not phase.solves:
            why += f", for {counted(views, 'augmented view')} of each image"
        return TrunkPlan(cut.frozen_stages, views, why)

    def _uncached(self, why: str) -> TrunkPlan:
        return TrunkPlan(0, self.config.augment.views, f"not used: {why}")

    def _obstacle(self, phase: Phase) -> str | None:
        """Why the phase can have no cache at any cut."""
        if self.config.cache.trunk == "false":
            return "cache.trunk is false"
        if self.config.train.update_batchnorm == "all":
            return "frozen BatchNorm layers keep updating"
        if self.config.train.mixup and not phase.solves:
            return "mixup blends pixels"
        return None

    def _objection(
        self, cut: Cut, views: int, epochs: float, repeats_views: bool, stored: dict[int, int]
    ) -> str | None:
        """Why a cache at this cut would not fit, or not pay."""
        size = self.size(cut, views)
        room = self.config.cache.max_gb * 1e9
        if self.dataset.images.size <= room:  # or else the images are streamed
            room -= self.dataset.images.size
        room -= sum(taken for stages, taken in stored.items() if stages != cut.frozen_stages)
        if size > room:
            return f"{size / 1e9:.1f} GB would exceed cache.max_gb"
        if self.config.cache.trunk == "true":
            return None
        if self.dataset.is_lazy:
            return "so many images would hold up the first step"
        if epochs < 1 and max(stored, default=0) < cut.frozen_stages:
            return "the phase is too short to gain"
        if cut.module == HEAD:  # it saves the whole body
            return None
        if repeats_views:
            return "so long a phase would learn its few fixed views by heart"
        image_elements = cut.image.numel()  # of one byte each, as they are stored
        if cut.frozen_stages < 2 or cut.elements > _MAX_ELEMENTS_PER_INPUT_ELEMENT * image_elements:
            return "the trunk is too shallow to gain"
        is_read_by_the_host = self.gpu_bytes is not None and size > self.gpu_bytes
        if is_read_by_the_host and cut.elements * BYTES_PER_ELEMENT > image_elements:
            return "it would not fit on the GPU, and is more for the host to read than the images"
        return None


def gpu_cache_bytes(world: World) -> float | None:
    """The bytes that a cache may take on the fullest GPU, or None on CPUs. Call on every rank."""
    if world.device.type == "cpu":
        return None
    return float(min(world.gather(cache_bytes(world.device))))


class CutFinder:
    """Finds the stage boundaries at which activations can be cached, by trying them.

    It tries a boundary only when asked for it, since each try is two forward passes.
    """

    def __init__(self, backbone: nn.Module, stages: Sequence[Stage], probe: Probe) -> None:
        self._stages = stages
        self._probe = probe
        self._network = Network(structural_copy(backbone)).requires_grad_(False)
        self._modules = dict(self._network.backbone.named_modules())
        self._two_images = torch.cat([probe.images, probe.images.flip(-1) / 2])
        self._tried: dict[int, Cut | str] = {}  # by the stages below

    def deepest(self, frozen_stages: int) -> Cut | str:
        """The deepest cut with at most that many stages below it, or why there is none."""
        if not frozen_stages:
            return "no frozen stage lies below the trainable ones"
        for count in range(frozen_stages, 0, -1):
            if count not in self._tried:
                self._tried[count] = self._find(count)
            if isinstance(self._tried[count], Cut):
                return self._tried[count]
        return f"the model cannot be cut, as {self._tried[frozen_stages]}"

    def _find(self, count: int) -> Cut | str:
        """A cut with exactly this many stages below it, or why there is none."""
        design = design_of(self._network.backbone)
        if design and count < len(self._stages) - 1:
            if design.size != design.tile:
                return "its stages take one tile at a time"
            if len(design.taps) > 2:
                return "its head also reads the first stages"

        calls = self._probe.calls
        below = _modules_of(self._stages[:count])
        last_below = max(map(calls.index, below))
        first_above = min(map(calls.index, _modules_of(self._stages[count:])))
        problems = []
        # The last module comes first: after pooling there is least to store.
        for module in reversed(calls[last_below + 1 : first_above + 1]):
            if not set(lineage(module)).isdisjoint(below):
                continue
            try:
                with torch.random.fork_rng([]):
                    outcome = self._try(count, module)
            except Exception as error:  # the user's code can fail in any way on stand-ins
                outcome = f"starting at {module} fails: {first_line(error)}"
            if isinstance(outcome, str):
                problems.append(outcome)
            elif design and design.size:
                return _for_whole_input(outcome, design.size)
            else:
                return outcome
        return problems[0] if problems else "its stages do not run one after another"

    def _try(self, count: int, module: str) -> Cut | str:
        """The cut at this module's input, or what is wrong with it."""
        below = _modules_of(self._stages[:count])
        parameters_above = [name for stage in self._stages[count:] for name in stage.parameters]
        if tied := self._tied_parameter(below, parameters_above):
            return f"{tied} is tied to a parameter above {module}"
        outputs, logits = self._reference
        skipped = {name: outputs[name] for name in below}
        cut = Cut(count, module, self._probe.images.to("meta"), skipped)

        self._network.eval()
        activations = self._run(self._two_images, stop=cut)
        if not isinstance(activations, torch.Tensor) or activations.shape[:1] != (2,):
            return f"the input of {module} is not one tensor with a row for each image"
        if not torch.allclose(self._run(activations, start=cut), logits, rtol=1e-3, atol=1e-4):
            return f"data also flows around {module}"

        self._enter_training(module, parameters_above)
        random_state = torch.get_rng_state()
        in_training = self._run(self._two_images, stop=cut)
        if not (torch.get_rng_state().equal(random_state) and in_training.equal(activations)):
            return f"what comes before {module} is random or differs in training"
        if not self._run(activations, start=cut).isfinite().all():
            return f"in training, data also flows around {module}"
        return replace(
            cut,
            elements=activations[0].numel(),
            channels_last=activations.ndim == 4 and not activations.is_contiguous(),
            signature=hashlib.sha256(activations.numpy().tobytes()).hexdigest(),
        )

    def _tied_parameter(self, below: Sequence[str], parameters_above: Sequence[str]) -> str | None:
        backbone = self._network.backbone
        ids_above = {id(backbone.get_parameter(name)) for name in parameters_above}
        for name, parameter in backbone.named_parameters(remove_duplicate=False):
            if id(parameter) in ids_above and any(is_within(name, module) for module in below):
                return name
        return None

    def _enter_training(self, module: str, trainable: list[str]) -> None:
        """Put each module in its mode for a phase that starts at `module`."""
        probe = self._probe
        self._network.train()
        for name in eval_mode_modules(self._modules, self._stages, probe, trainable, "thawed"):
            self._modules[name].training = False
        from_the_cut = probe.calls.index(module)
        for name in probe.norm_is_new:  # so that this trial leaves their statistics alone
            if name in probe.calls and probe.calls.index(name) >= from_the_cut:
                self._modules[name].training = False

    @torch.no_grad()
    def _run(
        self, inputs: torch.Tensor, start: Cut | None = None, stop: Cut | None = None
    ) -> torch.Tensor:
        self._network.start = start
        self._network.stop = stop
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
            for name in _modules_of(self._stages):
                hooks.enter_context(self._modules[name].register_forward_hook(partial(note, name)))
            self._run(self._probe.images)
        return outputs, self._run(self._two_images)


def _modules_of(stages: Sequence[Stage]) -> list[str]:
    return [module for stage in stages for module in stage.modules]


def _for_whole_input(cut: Cut, size: list[int]) -> Cut:
    """From a cut that was tried on one tile."""
    image = cut.image.new_empty(*cut.image.shape[:2], *size)
    if image.shape == cut.image.shape:
        return cut
    return replace(cut, image=image, elements=cut.elements * image.numel() // cut.image.numel())
