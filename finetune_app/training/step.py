"""One optimizer step, which all ranks take or skip together, and the batches that feed it.

On a GPU the host only queues the work. The device itself decides whether to skip the step, and
the host reads what happened some steps later.
"""

import itertools
import math
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from finetune_app.core.config import TrainConfig
from finetune_app.core.hardware import autocast, batches_of, seeded, to_device
from finetune_app.core.world import World
from finetune_app.data.batches import DROPOUT, MIXUP, Sampler
from finetune_app.engines.engine import Engine
from finetune_app.engines.shards import BufferBackup, local
from finetune_app.models.network import Cut
from finetune_app.tasks.task import Task
from finetune_app.training.optimizer import PhasedOptimizer
from finetune_app.training.schedule import Progress
from finetune_app.training.trunk_cache import PhaseInputs

# The host reads this many results at a time, and leaves as many steps queued on the GPU.
_STEPS_READ_AT_ONCE = 10
_STEPS_BEFORE_DOUBLING = 2000  # of fp16's loss scale, as in torch's GradScaler


@dataclass(frozen=True)
class MicroBatch:
    """What one forward pass takes, on the device."""

    inputs: torch.Tensor
    targets: list[tuple[torch.Tensor, float]]  # each with its weight; two under mixup


@dataclass(frozen=True)
class Batch:
    """This rank's part of a step."""

    micro_batches: list[MicroBatch]
    global_targets: np.ndarray  # of all ranks


@dataclass(frozen=True)
class Signals:
    """What any rank has asked for, and all act on after this step."""

    stop: bool = False
    save: bool = False
    time_is_up: bool = False


@dataclass
class StepResult:
    """What became of one step. It is the same on all ranks."""

    step: int  # counted from 1
    rates: Sequence[float]
    loss: float = 0.0
    grad_norm: float = 0.0
    skipped: str | None = None  # the reason
    skipped_in_a_row: int = 0


@dataclass
class TrainStep:
    """Takes the steps of one phase. Gradients stay in place after each, for the audit to read."""

    engine: Engine
    optimizer: PhasedOptimizer
    task: Task
    progress: Progress  # the loss scale and the count of skipped batches are kept here
    trainable: Sequence[str]
    evaluating: Collection[str]  # the modules that stay in evaluation mode
    cut: Cut | None  # where cached activations enter the model; None for images
    precision: str
    clip_norm: float | None
    seed: int
    world: World

    def __post_init__(self) -> None:
        shards = self.engine.shards.by_name
        self._parameters = [shards[name].parameter for name in self.trainable]
        self._device = self._parameters[0].device  # the CPU under engine.cpu_offload
        self._loss_scale: _LossScale | None = None
        if self.precision == "fp16":
            self._loss_scale = _LossScale(self.progress, self._device)
        buffers = self.engine.buffers
        changing = [name for name in buffers.live if name.rpartition(".")[0] not in self.evaluating]
        self._buffer_backup = BufferBackup(buffers, changing)
        self._pending = _PendingResults()

    def run(
        self, batch: Batch, rates: Sequence[float], save: bool = False, time_is_up: bool = False
    ) -> Signals:
        """Take the step after `progress.step`. The flags are this rank's own requests."""
        world = self.world
        self.engine.prepare(self.cut, training=True, evaluating=self.evaluating)
        self._buffer_backup.take()

        scale = self._loss_scale.value if self._loss_scale else 1.0
        # Seeding each step leaves no random state to save.
        with seeded([self.seed, DROPOUT, self.progress.step, world.rank], world.device):
            local_loss = self._forward_backward(batch, scale)
        gradients = [local(p.grad) for p in self._parameters if p.grad is not None]
        loss, scaled_norm = self._global_loss_and_norm(local_loss, gradients)
        grad_norm = scaled_norm / scale
        self._unscale_and_clip(gradients, grad_norm, scale)

        skip = ~(loss.isfinite() & grad_norm.isfinite())
        self.optimizer.step(rates, skip)
        self._buffer_backup.restore_if(skip)  # the forward pass has written NaN into the statistics

        numbers = [loss, grad_norm]
        if self._loss_scale:
            self._loss_scale.update(loss, grad_norm)
            numbers += [self._loss_scale.value.double(), self._loss_scale.steps.double()]
        self._pending.add(StepResult(self.progress.step + 1, rates), torch.stack(numbers))

        # The hosts agree among themselves, so a signal is heeded at once and no GPU waits.
        votes = world.sum(torch.tensor([world.stop_signal, save, time_is_up]))
        return Signals(*votes.bool().tolist())

    def _forward_backward(self, batch: Batch, scale: torch.Tensor | float) -> torch.Tensor:
        """Returns this rank's share of the loss.

        Even a loss that is not finite gets its backward pass, so no engine is left mid-step.
        """
        # Dividing by the global total keeps ranks with unequal numbers of images exact.
        total_weight = self.task.loss_weight(batch.global_targets)
        losses = []
        for micro_batch in batch.micro_batches:
            is_last = micro_batch is batch.micro_batches[-1]
            with self.engine.accumulating(more_to_come=not is_last):
                with autocast(self.world.device, self.precision):
                    logits = self.engine.model(micro_batch.inputs)
                terms = [
                    self.task.loss_sum(logits.float(), targets) * (weight / total_weight)
                    for targets, weight in micro_batch.targets
                ]
                loss = sum(terms[1:], start=terms[0])
                # The engines average the ranks' gradients, and these shares need adding.
                (loss * (self.world.size * scale)).backward()
            losses.append(loss.detach())
        return torch.stack(losses).sum(dtype=torch.float64)

    def _global_loss_and_norm(
        self, local_loss: torch.Tensor, gradients: list[torch.Tensor]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """In one all-reduce. One norm over all shards serves every engine alike."""
        # As nn.utils.get_total_norm, without its Python for each tensor.
        norms = torch._foreach_norm(gradients) if gradients else [torch.zeros(())]
        local_square = torch.stack(norms).norm().double().square()
        pair = [to_device(local_loss, self._device), to_device(local_square, self._device)]
        loss, square = self.world.sum(torch.stack(pair))
        replicas = self.world.size // self.engine.shards.shard_size  # each added the same gradients
        return loss, (square / replicas).sqrt()

    def _unscale_and_clip(
        self, gradients: list[torch.Tensor], grad_norm: torch.Tensor, scale: torch.Tensor | float
    ) -> None:
        if not gradients or not (self._loss_scale or self.clip_norm):
            return
        max_norm = self.clip_norm or math.inf
        factor = (max_norm / (grad_norm + 1e-6)).clamp(max=1) / scale
        if factor.is_cpu and factor == 1:  # on a GPU, the host would have to wait to see this
            return
        torch._foreach_mul_(gradients, factor.float())

    def results(self, wait: bool) -> list[StepResult]:
        """Those that have come in. With `wait` that is all, and `progress` is up to date."""
        progress = self.progress
        results = []
        for result, numbers in self._pending.read(wait):
            result.loss = numbers[0]
            result.grad_norm = numbers[1]
            previous_scale = progress.loss_scale
            if self._loss_scale:
                progress.loss_scale = numbers[2]
                progress.steps_at_this_scale = int(numbers[3])

            if not math.isfinite(result.loss):
                result.skipped = "the loss is not finite"
            elif not math.isfinite(result.grad_norm):
                result.skipped = "the gradients are not finite"
            if not result.skipped:
                progress.skipped_in_a_row = 0
            elif progress.loss_scale == previous_scale:  # too large a scale is no sign of trouble
                progress.skipped_in_a_row += 1
            result.skipped_in_a_row = progress.skipped_in_a_row
            results.append(result)
        return results


@dataclass(frozen=True)
class Feed:
    """Makes each step's batch from its number alone: images, or the trunk's cached activations."""

    inputs: PhaseInputs
    targets: np.ndarray  # of the training split
    sampler: Sampler
    first_step: int  # of the phase
    config: TrainConfig
    seed: int
    world: World

    def batches(self, step: int) -> Iterator[Batch]:
        """From this step on, without end."""
        steps = itertools.count(step)
        return batches_of(self.batch, steps, self.world.device, decodes=self.inputs.streams)

    def batch(self, step: int) -> Batch:
        read = self.inputs.training(self._view(step))
        positions = self.sampler.batch(step)  # in the training split, for all ranks
        partners = None
        weight = 1.0
        if self.config.mixup:
            generator = np.random.default_rng([self.seed, MIXUP, step])
            weight = float(generator.beta(self.config.mixup, self.config.mixup))
            partners = np.roll(positions, 1)

        micro_batches = []
        rank_slots = np.array_split(np.arange(len(positions)), self.world.size)[self.world.rank]
        for slots in np.array_split(rank_slots, self.config.accumulate):
            inputs = read(positions[slots])
            targets = [(self._targets_on_device(positions[slots]), weight)]
            if partners is not None:
                inputs.lerp_(read(partners[slots]), 1 - weight)
                targets.append((self._targets_on_device(partners[slots]), 1 - weight))
            micro_batches.append(MicroBatch(inputs, targets))
        return Batch(micro_batches, self.targets[positions])

    def _view(self, step: int) -> int:
        """Which draw of the augmentation: a new one in each epoch, or a fixed few in turn."""
        if not self.inputs.views:
            return step // self.sampler.steps_per_epoch
        epoch_of_phase = (step - self.first_step) // self.sampler.steps_per_epoch
        return epoch_of_phase % self.inputs.views

    def _targets_on_device(self, positions: np.ndarray) -> torch.Tensor:
        return to_device(torch.from_numpy(self.targets[positions]), self.world.device)


class _LossScale:
    """Halves when fp16 gradients overflow, and doubles after many steps in which they did not.

    It lives beside the gradients, so that changing it needs no wait for a GPU.
    """

    def __init__(self, progress: Progress, device: torch.device) -> None:
        self.value = torch.full((), progress.loss_scale, dtype=torch.float32, device=device)
        self.steps = torch.full_like(self.value, progress.steps_at_this_scale)

    def update(self, loss: torch.Tensor, grad_norm: torch.Tensor) -> None:
        overflowed = loss.isfinite() & ~grad_norm.isfinite() & (self.value > 1)
        steps = self.steps + (loss.isfinite() & grad_norm.isfinite())
        doubles = steps == _STEPS_BEFORE_DOUBLING
        self.steps = steps.masked_fill(overflowed | doubles, 0)
        raised = torch.where(doubles, self.value * 2, self.value)
        self.value = torch.where(overflowed, self.value / 2, raised)


class _PendingResults:
    """Reads each step's few numbers from a GPU so late that it never runs out of queued work.

    What it returns follows from the number of calls alone, so all ranks learn of a step together.
    """

    def __init__(self) -> None:
        self._unread: deque[tuple[StepResult, torch.Tensor, Any]] = deque()
        self._is_on_gpu = False

    def add(self, result: StepResult, numbers: torch.Tensor) -> None:
        self._is_on_gpu = not numbers.is_cpu
        on_host = numbers.to("cpu", non_blocking=True)
        copied = None
        if self._is_on_gpu:
            copied = torch.get_device_module(numbers.device).Event()
            copied.record()
        self._unread.append((result, on_host, copied))

    def read(self, wait: bool) -> list[tuple[StepResult, list[float]]]:
        """All entries with `wait` or on a CPU. Otherwise old ones, if enough lie behind them."""
        if wait or not self._is_on_gpu:
            count = len(self._unread)
        elif len(self._unread) >= 2 * _STEPS_READ_AT_ONCE:
            count = _STEPS_READ_AT_ONCE
        else:
            count = 0
        entries = [self._unread.popleft() for _ in range(count)]
        if entries and self._is_on_gpu:
            _, _, last_copied = entries[-1]
            last_copied.synchronize()  # the earlier copies were queued before it
        return [(result, on_host.tolist()) for result, on_host, _ in entries]
