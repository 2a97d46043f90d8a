"""One optimizer step, which all ranks take or skip together."""

import math
import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from finetune_app.data.sampler import DROPOUT
from finetune_app.engines.engine import Engine
from finetune_app.engines.shards import local
from finetune_app.models.network import Cut
from finetune_app.runtime.hardware import autocast
from finetune_app.runtime.world import World
from finetune_app.tasks.task import Task
from finetune_app.thaw.progress import Progress
from finetune_app.training.feed import Batch
from finetune_app.training.optimizer import PhasedOptimizer

_STEPS_BEFORE_SCALE_DOUBLES = 2000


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


def seed_everything(seed: int, device: torch.device) -> None:
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002 - a user's module may draw from the global generator
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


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
        engine = self.engine
        self._scales_loss = self.precision == "fp16"
        self._results: list[StepResult] = []
        self._parameters = [engine.shards.by_name[name].parameter for name in self.trainable]
        self._changing_buffers = [
            name for name in engine.buffers.live if name.rpartition(".")[0] not in self.evaluating
        ]

    def run(
        self, batch: Batch, rates: Sequence[float], save: bool = False, time_is_up: bool = False
    ) -> Signals:
        """Take the step after `progress.step`. The flags are this rank's own requests."""
        engine, progress = self.engine, self.progress
        engine.prepare(self.cut, training=True, evaluating=self.evaluating)
        # Seeding each step leaves no random state to save.
        stream = np.random.SeedSequence([self.seed, DROPOUT, progress.step, self.world.rank])
        seed_everything(int(stream.generate_state(1)[0]), self.world.device)
        buffers = engine.buffers.live
        statistics = {name: buffers[name].clone() for name in self._changing_buffers}
        scale = progress.loss_scale if self._scales_loss else 1.0

        result = StepResult(progress.step + 1, rates)
        signals = self._backward(batch, scale, [self.world.stop_signal, save, time_is_up], result)
        if not result.skipped:
            self._normalize_gradients(result, scale)
        if result.skipped:
            engine.buffers.load(statistics)  # the forward pass has written NaN into them
        else:
            self.optimizer.step(rates)
        self._count(result)
        self._results.append(result)
        return signals

    def results(self, wait: bool) -> list[StepResult]:
        """Those that have come in. With `wait` that is all, and `progress` is up to date."""
        found, self._results = self._results, []
        return found

    def _backward(
        self, batch: Batch, scale: float, flags: list[int], result: StepResult
    ) -> Signals:
        # Dividing by the global total keeps ranks with unequal numbers of images exact.
        world, total = self.world, self.task.loss_weight(batch.targets)
        for part in batch.parts:
            with self.engine.accumulating(more_to_come=part is not batch.parts[-1]):
                with autocast(world.device, self.precision):
                    logits = self.engine.model(part.inputs)
                first, *rest = (
                    self.task.loss_sum(logits.float(), targets) * (blend / total)
                    for targets, blend in part.targets
                )
                share = sum(rest, start=first)
                shared = torch.tensor([share.item(), *flags], dtype=torch.float64)
                loss, *raised = world.sum(shared).tolist()
                result.loss += loss
                if not math.isfinite(loss):
                    result.skipped = "the loss is not finite"
                    break
                # The engines average over the ranks, and the shares need adding.
                (share * (world.size * scale)).backward()
        return Signals(*map(bool, raised))

    def _normalize_gradients(self, result: StepResult, scale: float) -> None:
        """Unscale and clip. One norm over all shards serves every engine alike."""
        gradients = [local(p.grad) for p in self._parameters if p.grad is not None]
        square = torch.nn.utils.get_total_norm(gradients).cpu().double().square()
        result.grad_norm = self.engine.shards.total(square).sqrt().item() / scale
        if not math.isfinite(result.grad_norm):
            result.skipped = "the gradients are not finite"
            return
        factor = min(1.0, (self.clip_norm or math.inf) / (result.grad_norm + 1e-6)) / scale
        if factor != 1:
            for gradient in gradients:
                gradient.mul_(factor)

    def _count(self, result: StepResult) -> None:
        progress = self.progress
        overflowed = self._scales_loss and not math.isfinite(result.grad_norm)
        if overflowed and progress.loss_scale > 1:
            progress.loss_scale, progress.steps_at_this_scale = progress.loss_scale / 2, 0
        elif result.skipped:
            progress.skipped_in_a_row += 1
        else:
            progress.skipped_in_a_row = 0
            progress.steps_at_this_scale += self._scales_loss
            if progress.steps_at_this_scale == _STEPS_BEFORE_SCALE_DOUBLES:
                progress.loss_scale, progress.steps_at_this_scale = progress.loss_scale * 2, 0
        result.skipped_in_a_row = progress.skipped_in_a_row
