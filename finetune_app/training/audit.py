"""Watch the weights themselves, whatever the engine claims.

`Audit` checks on one real step that a thaw took effect. `Drift` measures how far each stage has
moved since the run started.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch

from finetune_app.core.hardware import to_device
from finetune_app.core.world import World
from finetune_app.engines.engine import Engine
from finetune_app.engines.shards import local
from finetune_app.models.probe import Probe
from finetune_app.models.stages import Stage, lineage
from finetune_app.training.phases import Group, Phase

# An update this many times smaller than a weight can vanish in fp32 rounding.
_RESOLUTION = 1e-6


@dataclass(frozen=True)
class _ShardReport:
    """What the step did to one rank's part of one parameter."""

    requires_grad: bool
    has_gradient: bool
    should_move: bool
    moved: bool
    checksum: int


class Audit:
    """Compares checksums from before and after the step, so it copies no weights."""

    def __init__(
        self, engine: Engine, probe: Probe, phase: Phase, frozen_norms_update: bool, world: World
    ) -> None:
        self._engine = engine
        self._probe = probe
        self._phase = phase
        self._world = world
        self._checksums_before = engine.shards.checksums(engine.start)
        self._modules_run: set[str] = set()
        self._frozen_buffers = {}
        for name, buffer in engine.buffers.live.items():
            may_update = frozen_norms_update and name.rpartition(".")[0] in probe.norm_is_new
            if not may_update and self._is_in_frozen_module(name):
                self._frozen_buffers[name] = buffer.clone()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Note which modules run, since one that this step leaves out is owed no gradient."""

        def note(name: str, *_: object) -> None:
            self._modules_run.add(name)

        with ExitStack() as stack:
            for name, module in self._engine.modules.items():
                stack.enter_context(module.register_forward_pre_hook(partial(note, name)))
            if self._engine.compiled:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            yield

    def faults(self, rates: Sequence[float]) -> list[str]:
        """Call on all ranks after the optimizer's step, with the gradients still in place."""
        rate_of: dict[str, float] = {}
        for group, rate in zip(self._phase.groups, rates, strict=True):
            rate_of.update(dict.fromkeys(group.parameters, rate))
        local_reports = {
            name: self._examine(name, checksum, rate_of.get(name, 0.0))
            for name, checksum in self._engine.shards.checksums(self._checksums_before).items()
        }

        reports: dict[str, list[_ShardReport]] = {name: [] for name in local_reports}  # by rank
        idle_modules = set(self._probe.calls) - {""}
        changed_buffers = set()
        gathered = self._world.gather((local_reports, self._modules_run, self._changed_buffers()))
        for rank_reports, modules_run, buffers in gathered:
            for name in reports:
                reports[name].append(rank_reports[name])
            idle_modules -= modules_run
            changed_buffers.update(buffers)

        faults = [f"{name} is frozen but changed" for name in sorted(changed_buffers)]
        for name, shards in reports.items():
            is_used = name in self._probe.used_parameters and idle_modules.isdisjoint(lineage(name))
            fault = self._parameter_fault(shards, is_trainable=name in rate_of, is_used=is_used)
            if fault:
                faults.append(f"{name} {fault}")
        for group in self._phase.groups:
            fault = _group_fault(group, reports)
            if fault:
                faults.append(fault)
        return faults

    def _is_in_frozen_module(self, buffer: str) -> bool:
        """Whether the nearest module around the buffer that has parameters is wholly frozen."""
        for module in reversed(lineage(buffer)[:-1]):
            parameters = {name for name in self._checksums_before if name.startswith(f"{module}.")}
            if parameters:
                return parameters.isdisjoint(self._phase.trainable)
        return False

    def _examine(self, name: str, checksum: int, rate: float) -> _ShardReport:
        parameter = self._engine.shards.by_name[name].parameter
        moved = checksum != self._checksums_before[name]
        should_move = moved
        if parameter.grad is not None and not moved:
            update = local(parameter.grad).abs().clamp_(max=1).mul_(rate)
            should_move = bool((update > local(parameter).abs().mul_(_RESOLUTION)).any())
        has_gradient = parameter.grad is not None
        return _ShardReport(parameter.requires_grad, has_gradient, should_move, moved, checksum)

    def _changed_buffers(self) -> list[str]:
        if not self._frozen_buffers:
            return []
        live = self._engine.buffers.live
        differs = [(live[name] != before).any() for name, before in self._frozen_buffers.items()]
        flags = torch.stack(differs).tolist()  # one wait for a GPU
        return [name for name, flag in zip(self._frozen_buffers, flags, strict=True) if flag]

    def _parameter_fault(
        self, shards: list[_ShardReport], is_trainable: bool, is_used: bool
    ) -> str | None:
        if not is_trainable and any(shard.moved for shard in shards):
            return "is frozen but moved"
        if is_trainable and not all(shard.requires_grad for shard in shards):
            # FSDP2 gives a lost thaw one gradient, through the copy that was thawed instead.
            return "should be trainable but is still frozen"
        if is_trainable and is_used and not any(shard.has_gradient for shard in shards):
            return "is trainable but got no gradient"
        for rank, shard in enumerate(shards):
            in_first_replica = shards[rank % self._engine.shards.shard_size]
            if shard.checksum != in_first_replica.checksum:
                return "differs between replicas"
        return None


def _group_fault(group: Group, reports: dict[str, list[_ShardReport]]) -> str | None:
    """A single parameter may stay where it is, but not all of a group that was due to move."""
    due = []
    for name in group.parameters:
        if any(shard.moved for shard in reports[name]):
            return None
        if any(shard.should_move for shard in reports[name]):
            due.append(name)
    if not due:
        return None
    return f"{due[0]} got a gradient but nothing in {group.stage} moved"


class Drift:
    """Reads only the parameters that have been trained: the others have not moved."""

    def __init__(self, engine: Engine, stages: Sequence[Stage]) -> None:
        self._engine = engine
        self._stages = stages
        self._start_squares: dict[str, float] = {}

    def measure(self) -> dict[str, float]:
        """For each stage, the distance moved as a fraction of the norm of its starting weights."""
        distances = self._local_distances()
        # Squares can be summed over the ranks.
        squares = torch.zeros(len(self._stages), 2, dtype=torch.float64)
        for index, stage in enumerate(self._stages):
            trained = [name for name in stage.parameters if name in distances]
            if trained:
                squares[index, 0] = sum(distances[name] ** 2 for name in trained)
                squares[index, 1] = self._start_square(stage)
        moved, start_norm = self._engine.shards.total(squares).sqrt().T
        fractions = (moved / start_norm.clamp(min=1e-12)).tolist()
        names = [stage.name for stage in self._stages]
        return dict(zip(names, fractions, strict=True))

    def _local_distances(self) -> dict[str, float]:
        engine = self._engine
        distances = {}
        for name, weights in engine.shards.tensors(sorted(engine.trained)).items():
            start = to_device(engine.starting_elements(name), weights.device)
            distances[name] = torch.dist(weights, start)
        if not distances:
            return {}
        on_host = torch.stack(list(distances.values())).tolist()  # one wait for a GPU
        return dict(zip(distances, on_host, strict=True))

    def _start_square(self, stage: Stage) -> float:
        if stage.name not in self._start_squares:
            starts = (self._engine.starting_elements(name) for name in stage.parameters)
            norms = [float(start.float().norm()) for start in starts]
            self._start_squares[stage.name] = sum(norm**2 for norm in norms)
        return self._start_squares[stage.name]
