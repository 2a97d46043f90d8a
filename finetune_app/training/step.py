"""One optimizer step, which all ranks take or skip together."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from finetune_app.data.sampler import DROPOUT
from finetune_app.data.samples import TRAIN
from finetune_app.engines.engine import Engine
from finetune_app.engines.shards import local
from finetune_app.models.network import Cut
from finetune_app.runtime.hardware import autocast
from finetune_app.thaw.phases import Phase
from finetune_app.thaw.progress import Progress
from finetune_app.training.feed import Batch
from finetune_app.training.job import Job
from finetune_app.training.loss import Loss
from finetune_app.training.modes import evaluating_modules
from finetune_app.training.optimizer import PhasedOptimizer

_STEPS_BEFORE_SCALE_DOUBLES = 2000


@dataclass
class Outcome:
    loss: float = 0.0
    grad_norm: float = 0.0
    skipped: str | None = None
    # Raised on any rank, seen on all. They travel with the loss to save a collective.
    stop: bool = False
    save: bool = False


def seed_everything(seed: int, device: torch.device) -> None:
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002 - a user's module may draw from the global generator
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


class Stepper:
    """Steps for one phase. Gradients stay in place after a step, for the audit to read."""

    def __init__(
        self, job: Job, engine: Engine, optimizer: PhasedOptimizer, phase: Phase, cut: Cut | None
    ) -> None:
        self._job, self._engine, self._optimizer, self._cut = job, engine, optimizer, cut
        self._loss = Loss(job.config.train, job.dataset.counts(TRAIN), job.world.device)
        self._scales_loss = job.precision == "fp16"
        self._parameters = [engine.shards.by_name[name].parameter for name in phase.trainable]
        self._evaluating = evaluating_modules(job, engine.modules, phase.trainable)
        self._changing_buffers = [
            name for name in engine.buffers.live if name.rpartition(".")[0] not in self._evaluating
        ]

    def step(self, batch: Batch, rates: Sequence[float], progress: Progress, save: bool) -> Outcome:
        job = self._job
        self._engine.prepare(self._cut, training=True, evaluating=self._evaluating)
        # Seeding each step leaves no random state to save.
        stream = np.random.SeedSequence([job.config.seed, DROPOUT, progress.step, job.world.rank])
        seed_everything(int(stream.generate_state(1)[0]), job.world.device)
        buffers = self._engine.buffers.live
        statistics = {name: buffers[name].clone() for name in self._changing_buffers}
        scale = progress.loss_scale if self._scales_loss else 1.0

        outcome = self._backward(batch, scale, save)
        if not outcome.skipped:
            self._normalize_gradients(outcome, scale)
        if outcome.skipped:
            self._engine.buffers.load(statistics)  # the forward pass has written NaN into them
        else:
            self._optimizer.step(rates)
        self._count(outcome, progress)
        return outcome

    def _backward(self, batch: Batch, scale: float, save: bool) -> Outcome:
        job, world = self._job, self._job.world
        outcome = Outcome()
        for part in batch.parts:
            with self._engine.accumulating(more_to_come=part is not batch.parts[-1]):
                with autocast(world.device, job.precision):
                    logits = self._engine.model(part.inputs)
                share = self._loss.share(logits, part, batch.labels)
                shared = torch.tensor([share.item(), world.stop_signal, save], dtype=torch.float64)
                loss, stops, saves = world.sum(shared).tolist()
                outcome = Outcome(outcome.loss + loss, stop=stops > 0, save=saves > 0)
                if not math.isfinite(loss):
                    outcome.skipped = "the loss is not finite"
                    break
                # The engines average over the ranks, and the shares need adding.
                (share * (world.size * scale)).backward()
        return outcome

    def _normalize_gradients(self, outcome: Outcome, scale: float) -> None:
        """Unscale and clip. One norm over all shards serves every engine alike."""
        gradients = [local(p.grad) for p in self._parameters if p.grad is not None]
        square = torch.nn.utils.get_total_norm(gradients).cpu().double().square()
        outcome.grad_norm = self._engine.shards.total(square).sqrt().item() / scale
        if not math.isfinite(outcome.grad_norm):
            outcome.skipped = "the gradients are not finite"
            return
        limit = self._job.config.train.clip_norm or math.inf
        factor = min(1.0, limit / (outcome.grad_norm + 1e-6)) / scale
        if factor != 1:
            for gradient in gradients:
                gradient.mul_(factor)

    def _count(self, outcome: Outcome, progress: Progress) -> None:
        overflowed = self._scales_loss and not math.isfinite(outcome.grad_norm)
        if overflowed and progress.loss_scale > 1:
            progress.loss_scale, progress.steps_at_this_scale = progress.loss_scale / 2, 0
        elif outcome.skipped:
            progress.skipped_in_a_row += 1
        else:
            progress.skipped_in_a_row = 0
            progress.steps_at_this_scale += self._scales_loss
            if progress.steps_at_this_scale == _STEPS_BEFORE_SCALE_DOUBLES:
                progress.loss_scale, progress.steps_at_this_scale = progress.loss_scale * 2, 0
