"""Check on one real step that a thaw took effect, whatever the engine claims."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch

from finetune_app.engines.engine import Engine
from finetune_app.engines.shards import local
from finetune_app.models.names import lineage
from finetune_app.thaw.phases import Phase
from finetune_app.training.job import Job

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
    def __init__(self, job: Job, engine: Engine, phase: Phase) -> None:
        self._job, self._engine, self._phase = job, engine, phase
        self._before = engine.shards.snapshot()
        self._ran: set[str] = set()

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
        own = {name: self._examine(name, rate_of.get(name, 0.0)) for name in self._before}
        ranks, ran = zip(*self._job.world.gather((own, self._ran)), strict=True)
        left_out = set(self._job.probe.calls).difference([""], *ran)
        shard_size = self._engine.shards.shard_size

        faults = []
        for name in own:
            parts = [findings[name] for findings in ranks]
            owed = name in self._job.probe.used_parameters and left_out.isdisjoint(lineage(name))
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

    def _examine(self, name: str, rate: float) -> _Finding:
        parameter, before = self._engine.shards.by_name[name].parameter, self._before[name]
        after = local(parameter).cpu()
        should_move = False
        if parameter.grad is not None:
            update = local(parameter.grad).cpu().abs().clamp_(max=1).mul_(rate)
            should_move = bool((update > before.abs().mul_(_RESOLUTION)).any())
        replicated = self._job.world.size > self._engine.shards.shard_size
        checksum = zlib.crc32(after.flatten().view(torch.uint8).numpy().data) if replicated else 0
        has_gradient, moved = parameter.grad is not None, not after.equal(before)
        return _Finding(parameter.requires_grad, has_gradient, should_move, moved, checksum)
