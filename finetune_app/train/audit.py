"""How far each stage's weights have moved from where the run started."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import compress

import torch

from finetune_app.core.hardware import to_device
from finetune_app.core.world import World
from finetune_app.engines.engine import Engine
from finetune_app.engines.shards import local
from finetune_app.models.probe import Probe
from finetune_app.models.stages import Stage, lineage
from finetune_app.train.phases import Phase

# Check on one real step that a thaw took effect, whatever the engine claims.


# An update this many times smaller than a weight can vanish in fp32 rounding.
_RESOLUTION = 1e-6


@dataclass(frozen=True)
class _Finding:
    """About one rank's part of one parameter."""

    thawed: bool
    has_gradient: bool
    should_move: bool
    moved: bool
    checksum: int


class Audit:
    """Compares checksums from before and after the step, so it copies no weights."""

    def __init__(
        self, engine: Engine, probe: Probe, phase: Phase, frozen_norms_update: bool, world: World
    ) -> None:
        self._engine, self._probe, self._phase, self._world = engine, probe, phase, world
        self._before = engine.shards.checksums(engine.start)
        self._ran: set[str] = set()
        self._buffers = {
            name: buffer.clone()
            for name, buffer in engine.buffers.live.items()
            if self._must_stay(name, frozen_norms_update)
        }

    def _must_stay(self, buffer: str, frozen_norms_update: bool) -> bool:
        """Whether the nearest module around the buffer that has parameters is wholly frozen."""
        if frozen_norms_update and buffer.rpartition(".")[0] in self._probe.norm_is_new:
            return False
        for holder in reversed(lineage(buffer)[:-1]):
            if inside := {name for name in self._before if name.startswith(f"{holder}.")}:
                return inside.isdisjoint(self._phase.trainable)
        return False

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Note which modules run, since one that this step leaves out is owed no gradient."""

        def note(name: str, *_: object) -> None:
            self._ran.add(name)

        with ExitStack() as stack:
            for name, module in self._engine.modules.items():
                stack.enter_context(module.register_forward_pre_hook(partial(note, name)))
            if self._engine.compiled:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            yield

    def faults(self, rates: Sequence[float]) -> list[str]:
        """Call after the optimizer's step, with the gradients still in place."""
        groups = list(zip(self._phase.groups, rates, strict=True))
        rate_of = {name: rate for group, rate in groups for name in group.parameters}
        after = self._engine.shards.checksums(self._before)
        own = {name: self._examine(name, after[name], rate_of.get(name, 0.0)) for name in after}
        live = self._engine.buffers.live
        differs = [(live[name] != before).any() for name, before in self._buffers.items()]
        changed = list(compress(self._buffers, torch.stack(differs).tolist())) if differs else []
        ranks, ran, buffers = zip(*self._world.gather((own, self._ran, changed)), strict=True)
        left_out = set(self._probe.calls).difference([""], *ran)
        shard_size = self._engine.shards.shard_size

        faults = [f"{name} is frozen but changed" for name in sorted(set().union(*buffers))]
        for name in own:
            parts = [findings[name] for findings in ranks]
            owed = name in self._probe.used_parameters and left_out.isdisjoint(lineage(name))
            if name not in rate_of and any(part.moved for part in parts):
                faults.append(f"{name} is frozen but moved")
            elif name in rate_of and not all(part.thawed for part in parts):
                # FSDP2 gives a lost thaw one gradient, through the copy that was thawed instead.
                faults.append(f"{name} should be trainable but is still frozen")
            elif name in rate_of and owed and not any(part.has_gradient for part in parts):
                faults.append(f"{name} is trainable but got no gradient")
            elif any(
                part.checksum != parts[r % shard_size].checksum for r, part in enumerate(parts)
            ):
                faults.append(f"{name} differs between replicas")
        for group in self._phase.groups:
            found = [(name, findings[name]) for name in group.parameters for findings in ranks]
            due = [name for name, part in found if part.should_move]
            if due and not any(part.moved for _, part in found):
                faults.append(f"{due[0]} got a gradient but nothing in {group.stage} moved")
        return faults

    def _examine(self, name: str, checksum: int, rate: float) -> _Finding:
        parameter = self._engine.shards.by_name[name].parameter
        should_move = moved = checksum != self._before[name]
        if parameter.grad is not None and not moved:
            update = local(parameter.grad).abs().clamp_(max=1).mul_(rate)
            should_move = bool((update > local(parameter).abs().mul_(_RESOLUTION)).any())
        has_gradient = parameter.grad is not None
        return _Finding(parameter.requires_grad, has_gradient, should_move, moved, checksum)


# How far each stage's weights have moved from where the run started.


class Drift:
    """Reads only the parameters that have been trained: the others have not moved."""

    def __init__(self, engine: Engine, stages: Sequence[Stage]) -> None:
        self._engine, self._stages = engine, stages
        self._start_squares: dict[str, float] = {}

    def measure(self) -> dict[str, float]:
        """The distance moved, as a fraction of the length of the starting weights."""
        engine = self._engine
        distances = {
            name: torch.dist(now, to_device(engine.starting_elements(name), now.device))
            for name, now in engine.shards.tensors(sorted(engine.trained)).items()
        }
        on_host = torch.stack(list(distances.values())).tolist() if distances else []  # one wait
        distance = dict(zip(distances, on_host, strict=True))
        squares = torch.zeros(len(self._stages), 2, dtype=torch.float64)
        for row, stage in zip(squares, self._stages, strict=True):
            if trained := [name for name in stage.parameters if name in distance]:
                row[0] = sum(distance[name] ** 2 for name in trained)
                row[1] = self._start_square(stage)
        moved, length = engine.shards.total(squares).sqrt().T
        fractions = (moved / length.clamp(min=1e-12)).tolist()
        return dict(zip((stage.name for stage in self._stages), fractions, strict=True))

    def _start_square(self, stage: Stage) -> float:
        if stage.name not in self._start_squares:
            starts = map(self._engine.starting_elements, stage.parameters)
            self._start_squares[stage.name] = sum(float(s.float().norm()) ** 2 for s in starts)
        return self._start_squares[stage.name]
