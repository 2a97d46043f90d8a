"""One optimizer step, which all ranks take or skip together.

On a GPU the host only queues the work. The device itself decides whether to skip the step, and
the host reads what happened some steps later.
"""

import math
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, Generic, TypeVar

import numpy as np
import torch

from finetune_app.core.config import TrainConfig
from finetune_app.core.hardware import autocast, prefetched, seed_everything, to_device
from finetune_app.core.world import World
from finetune_app.data.sampler import DROPOUT, MIXUP, Sampler
from finetune_app.engines.engine import Engine
from finetune_app.engines.shards import BufferBackup, local
from finetune_app.models.network import Cut
from finetune_app.tasks.task import Task
from finetune_app.train.optimizer import PhasedOptimizer
from finetune_app.train.schedule import Progress
from finetune_app.train.trunk_cache import PhaseInputs

# The batches of one phase: images, or the frozen trunk's activations in their place.


@dataclass(frozen=True)
class MicroBatch:
    """What one forward pass takes, on the device."""

    inputs: torch.Tensor
    targets: list[tuple[torch.Tensor, float]]  # and their share; two under mixup


@dataclass(frozen=True)
class Batch:
    """This rank's part of a step."""

    parts: list[MicroBatch]
    targets: np.ndarray  # of the whole global batch


@dataclass(frozen=True)
class Feed:
    """Makes each step's batch from its number alone."""

    inputs: PhaseInputs
    targets: np.ndarray  # of the training split
    sampler: Sampler
    first_step: int  # of the phase
    config: TrainConfig
    seed: int
    world: World

    def batches(self, step: int) -> Iterator[Batch]:
        device = self.world.device
        if device.type == "cpu" and not self.inputs.streams:
            return map(self._batch, count(step))  # no idle core would do the reading
        return prefetched(self._batch, count(step), device)

    def _batch(self, step: int) -> Batch:
        config, world = self.config, self.world
        view = step // self.sampler.steps_per_epoch
        if self.inputs.views:
            view = (step - self.first_step) // self.sampler.steps_per_epoch % self.inputs.views
        read = self.inputs.training(view)
        positions = self.sampler.batch(step)
        blend = [(positions, 1.0)]
        if config.mixup:
            random = np.random.default_rng([self.seed, MIXUP, step])
            share = float(random.beta(config.mixup, config.mixup))
            blend = [(positions, share), (np.roll(positions, 1), 1 - share)]

        parts = []
        own = np.array_split(np.arange(len(positions)), world.size)[world.rank]
        for slots in np.array_split(own, config.accumulate):
            inputs = read(positions[slots])
            for partners, share in blend[1:]:
                inputs.lerp_(read(partners[slots]), share)
            targets = [
                (to_device(torch.from_numpy(self.targets[chosen[slots]]), world.device), share)
                for chosen, share in blend
            ]
            parts.append(MicroBatch(inputs, targets))
        return Batch(parts, self.targets[positions])


# Read each step's few numbers from a GPU so late that it never runs out of queued work.


T = TypeVar("T")

_STEPS_READ_AT_ONCE = 10


class LateReader(Generic[T]):
    """What it returns follows from the number of calls alone, so all ranks learn alike."""

    def __init__(self) -> None:
        self._unread: deque[tuple[T, torch.Tensor, Any]] = deque()

    def add(self, key: T, numbers: torch.Tensor) -> None:
        copy, copied = numbers.to("cpu", non_blocking=True), None
        if not numbers.is_cpu:
            copied = torch.get_device_module(numbers.device).Event()
            copied.record()
        self._unread.append((key, copy, copied))

    def read(self, wait: bool) -> list[tuple[T, list[float]]]:
        """All entries with `wait` or on a CPU. Otherwise old ones, if enough lie behind them."""
        count = len(self._unread)
        if not wait and count and self._unread[-1][2] is not None:
            count = _STEPS_READ_AT_ONCE if count >= 2 * _STEPS_READ_AT_ONCE else 0
        entries = [self._unread.popleft() for _ in range(count)]
        if entries and (copied := entries[-1][2]) is not None:
            copied.synchronize()
        return [(key, copy.tolist()) for key, copy, _ in entries]


# fp16's loss scale, kept beside the gradients so that changing it needs no wait for a GPU.


_STEPS_BEFORE_DOUBLING = 2000


class LossScale:
    """Halves when gradients overflow, and doubles after many steps in which they did not."""

    def __init__(self, value: float, steps: int, device: torch.device) -> None:
        self.value = torch.full((), value, dtype=torch.float32, device=device)
        self.steps = torch.full_like(self.value, steps)  # taken at this value

    def update(self, loss: torch.Tensor, grad_norm: torch.Tensor) -> None:
        overflowed = loss.isfinite() & ~grad_norm.isfinite() & (self.value > 1)
        steps = self.steps + (loss.isfinite() & grad_norm.isfinite())
        doubles = steps == _STEPS_BEFORE_DOUBLING
        self.steps = steps.masked_fill(overflowed | doubles, 0)
        raised = torch.where(doubles, self.value * 2, self.value)
        self.value = torch.where(overflowed, self.value / 2, raised)


# One optimizer step, which all ranks take or skip together.
#
# On a GPU the host only queues the work. The device itself decides whether to skip the step, and
# the host reads what happened some steps later.


@dataclass
class StepResult:
    """What became of one step. It is the same on all ranks."""

    step: int  # counted from 1
    rates: Sequence[float]
    loss: float = 0.0
    grad_norm: float = 0.0
    skipped: str | None = None
    skipped_in_a_row: int = 0


@dataclass(frozen=True)
class Signals:
    """What any rank has asked for, and all act on after this step."""

    stop: bool = False
    save: bool = False
    time_is_up: bool = False


@dataclass
class TrainStep:
    """Takes the steps of one phase. Gradients stay in place after each, for the audit to read."""

    engine: Engine
    optimizer: PhasedOptimizer
    task: Task
    progress: Progress  # its loss scale and count of skipped batches are kept here
    trainable: Sequence[str]
    evaluating: Collection[str]  # the modules that stay in evaluation mode
    cut: Cut | None
    precision: str
    clip_norm: float | None
    seed: int
    world: World

    def __post_init__(self) -> None:
        engine, progress = self.engine, self.progress
        self._parameters = [engine.shards.by_name[name].parameter for name in self.trainable]
        self._device = self._parameters[0].device  # the CPU under engine.cpu_offload
        self._scale: LossScale | None = None
        if self.precision == "fp16":
            self._scale = LossScale(progress.loss_scale, progress.steps_at_this_scale, self._device)
        changing = [n for n in engine.buffers.live if n.rpartition(".")[0] not in self.evaluating]
        self._backup = BufferBackup(engine.buffers, changing)
        self._reader = LateReader[StepResult]()

    def run(
        self, batch: Batch, rates: Sequence[float], save: bool = False, time_is_up: bool = False
    ) -> Signals:
        """Take the step after `progress.step`. The flags are this rank's own requests."""
        progress, world = self.progress, self.world
        self.engine.prepare(self.cut, training=True, evaluating=self.evaluating)
        # Seeding each step leaves no random state to save.
        stream = np.random.SeedSequence([self.seed, DROPOUT, progress.step, world.rank])
        seed_everything(int(stream.generate_state(1)[0]), world.device)
        self._reader.add(StepResult(progress.step + 1, rates), self._update(batch, rates))
        # The hosts agree among themselves, so a signal is heeded at once and no GPU waits.
        asked = world.sum(torch.tensor([world.stop_signal, save, time_is_up]))
        return Signals(*map(bool, asked.tolist()))

    def results(self, wait: bool) -> list[StepResult]:
        """Those that have come in. With `wait` that is all, and `progress` is up to date."""
        return [self._complete(*entry) for entry in self._reader.read(wait)]

    def _update(self, batch: Batch, rates: Sequence[float]) -> torch.Tensor:
        """Returns the loss and the gradients' norm, then under fp16 the next scale and its age."""
        self._backup.take()
        scale = self._scale.value if self._scale else 1.0
        own_loss = self._backward(batch, scale)
        gradients = [local(p.grad) for p in self._parameters if p.grad is not None]
        loss, scaled_norm = self._over_all_ranks(own_loss, gradients)
        norm = scaled_norm / scale
        if gradients and (self._scale or self.clip_norm):
            factor = ((self.clip_norm or math.inf) / (norm + 1e-6)).clamp(max=1) / scale
            if not (factor.is_cpu and factor == 1):
                torch._foreach_mul_(gradients, factor.float())

        skip = ~(loss.isfinite() & norm.isfinite())
        self.optimizer.step(rates, skip)
        self._backup.restore_if(skip)  # the forward pass has written NaN into the statistics
        if not self._scale:
            return torch.stack([loss, norm])
        self._scale.update(loss, norm)
        return torch.stack([loss, norm, self._scale.value.double(), self._scale.steps.double()])

    def _backward(self, batch: Batch, scale: torch.Tensor | float) -> torch.Tensor:
        """Even a loss that is not finite gets its backward pass, so no engine is left mid-step."""
        # Dividing by the global total keeps ranks with unequal numbers of images exact.
        world, total, shares = self.world, self.task.loss_weight(batch.targets), []
        for part in batch.parts:
            with self.engine.accumulating(more_to_come=part is not batch.parts[-1]):
                with autocast(world.device, self.precision):
                    logits = self.engine.model(part.inputs)
                first, *rest = (
                    self.task.loss_sum(logits.float(), targets) * (blend / total)
                    for targets, blend in part.targets
                )
                share = sum(rest, start=first)
                # The engines average over the ranks, and the shares need adding.
                (share * (world.size * scale)).backward()
            shares.append(share.detach())
        return torch.stack(shares).sum(dtype=torch.float64)

    def _over_all_ranks(
        self, loss: torch.Tensor, gradients: list[torch.Tensor]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The loss and the gradients' norm. One norm over all shards serves every engine alike."""
        square = torch.nn.utils.get_total_norm(gradients).double().square()
        own = torch.stack([to_device(number, self._device) for number in (loss, square)])
        loss, square = self.world.sum(own)
        copies = self.world.size // self.engine.shards.shard_size
        return loss, (square / copies).sqrt()

    def _complete(self, result: StepResult, numbers: list[float]) -> StepResult:
        progress, old_scale = self.progress, self.progress.loss_scale
        result.loss, result.grad_norm, *scale = numbers
        if scale:
            progress.loss_scale, progress.steps_at_this_scale = scale[0], int(scale[1])
        if not math.isfinite(result.loss):
            result.skipped = "the loss is not finite"
        elif not math.isfinite(result.grad_norm):
            result.skipped = "the gradients are not finite"
        if not result.skipped:
            progress.skipped_in_a_row = 0
        elif progress.loss_scale == old_scale:  # a scale that was too large is no sign of trouble
            progress.skipped_in_a_row += 1
        result.skipped_in_a_row = progress.skipped_in_a_row
        return result
