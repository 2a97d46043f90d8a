"""Predict a split with each image counted once, on any number of ranks."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from finetune_app.engines.engine import Engine
from finetune_app.models.network import Cut
from finetune_app.runtime.errors import Interrupted
from finetune_app.runtime.hardware import autocast
from finetune_app.tasks.metrics import score
from finetune_app.training.job import Job
from finetune_app.training.views import Reader


@dataclass(frozen=True)
class Predictions:
    table: torch.Tensor  # a row per image: predicted class, its probability, the loss

    @property
    def classes(self) -> np.ndarray:
        return self.table[:, 0].long().numpy()

    @property
    def confidences(self) -> np.ndarray:
        return self.table[:, 1].numpy()

    def scores(self, job: Job, split: str) -> dict[str, Any]:
        truth = job.dataset.labels[job.dataset.splits[split]]
        loss = self.table[:, 2].double().mean().item()
        return {"loss": loss, **score(truth, self.classes, job.dataset.classes)}


@torch.no_grad()  # a first forward pass under inference_mode breaks FSDP for training
def predict_split(
    job: Job, engine: Engine, split: str, read: Reader, cut: Cut | None = None
) -> Predictions:
    world = job.world
    labels = torch.from_numpy(job.dataset.labels[job.dataset.splits[split]])
    table = torch.zeros(len(labels), 3)
    size = max(world.size, job.sampler.batch_size // job.config.train.accumulate)
    engine.prepare(cut, training=False)
    with engine.buffers.shared():
        for start in range(0, len(labels), size):
            if world.sum(torch.tensor(world.stop_signal)):
                raise Interrupted  # the rest could outlast the grace period
            own = np.arange(start, min(start + size, len(labels)))[world.rank :: world.size]
            # A rank with nothing left runs a filler, or the others would wait for its shards.
            inputs = read(own if len(own) else np.arange(1))
            with autocast(world.device, job.validation_precision):
                logits = engine.model(inputs)[: len(own)].float().cpu()
            confidence, predicted = logits.softmax(1).max(1)
            loss = functional.cross_entropy(logits, labels[own], reduction="none")
            table[own] = torch.stack([predicted, confidence, loss], dim=1)
    return Predictions(world.sum(table))
