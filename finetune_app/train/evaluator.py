"""Run the model over a split with each image counted once, on any number of ranks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from finetune_app.core.errors import Interrupted
from finetune_app.core.hardware import autocast, prefetched, to_device
from finetune_app.core.world import World
from finetune_app.data.dataset import Dataset
from finetune_app.data.samples import TRAIN
from finetune_app.engines.engine import Engine
from finetune_app.models.network import Cut, head_inputs
from finetune_app.tasks.task import Task
from finetune_app.train.trunk_cache import Reader

# From a batch's logits and its positions in the split to a row for each image.
Rows = Callable[[torch.Tensor, np.ndarray], torch.Tensor]


@dataclass(frozen=True)
class Evaluator:
    """All ranks call it together, and all get the whole result. `read` gives inputs at `cut`."""

    engine: Engine
    dataset: Dataset
    task: Task
    batch_size: int  # over all ranks
    precision: str  # for scores
    training_precision: str  # for features, and for what is cached of the training split
    world: World

    def table(
        self, split: str, read: Reader, cut: Cut | None, positions: np.ndarray | None = None
    ) -> torch.Tensor:
        """The task's row for each image."""
        targets = self.dataset.targets[self.dataset.splits[split]]

        def rows(logits: torch.Tensor, at: np.ndarray) -> torch.Tensor:
            return self.task.reduce(logits, to_device(torch.from_numpy(targets[at]), logits.device))

        return self._collect(self._all(split, positions), read, cut, rows, self._scoring(split))

    def scores(
        self, split: str, table: torch.Tensor, positions: np.ndarray | None = None
    ) -> dict[str, Any]:
        members = self.dataset.splits[split][self._all(split, positions)]
        return self.task.scores(table.numpy(), self.dataset.targets[members])

    def logits(
        self, split: str, read: Reader, cut: Cut | None, positions: np.ndarray | None = None
    ) -> torch.Tensor:
        positions, precision = self._all(split, positions), self._scoring(split)
        return self._collect(positions, read, cut, lambda logits, _: logits, precision)

    def features(
        self,
        split: str,
        read: Reader,
        cut: Cut | None,
        layer: str,
        positions: np.ndarray | None = None,
    ) -> torch.Tensor:
        positions = self._all(split, positions)
        with head_inputs(self.engine.modules[layer]) as taken:
            return self._collect(positions, read, cut, lambda *_: taken(), self.training_precision)

    def outputs(
        self, split: str, read: Reader, cut: Cut | None, layer: str, positions: np.ndarray
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The logits and the features, from one pass."""
        with head_inputs(self.engine.modules[layer]) as taken:

            def rows(logits: torch.Tensor, _: np.ndarray) -> torch.Tensor:
                return torch.cat([logits, taken().reshape(len(logits), -1)], 1)

            both = self._collect(positions, read, cut, rows, self._scoring(split))
        return both[:, : len(self.task.classes)], both[:, len(self.task.classes) :]

    def _scoring(self, split: str) -> str:
        return self.training_precision if split == TRAIN else self.precision

    def _all(self, split: str, positions: np.ndarray | None) -> np.ndarray:
        return np.arange(len(self.dataset.splits[split])) if positions is None else positions

    @torch.no_grad()  # a first forward pass under inference_mode breaks FSDP for training
    def _collect(
        self, positions: np.ndarray, read: Reader, cut: Cut | None, rows: Rows, precision: str
    ) -> torch.Tensor:
        engine, world, size = self.engine, self.world, max(self.world.size, self.batch_size)
        everyone = np.split(np.arange(len(positions)), range(size, len(positions), size))
        slots = [batch[world.rank :: world.size] for batch in everyone]
        # A rank with nothing left runs a filler, or the others would wait for its shards.
        batches = [positions[own] if len(own) else positions[:1] for own in slots]
        on_cpu = world.device.type == "cpu"
        inputs = map(read, batches) if on_cpu else prefetched(read, batches, world.device)
        found = []
        engine.prepare(cut, training=False)
        with engine.buffers.shared():
            for own, batch, images in zip(slots, batches, inputs, strict=True):
                if world.sum(torch.tensor(world.stop_signal)):
                    raise Interrupted  # the rest could outlast the grace period
                with autocast(world.device, precision):
                    logits = engine.model(images)
                found.append(rows(logits.float(), batch)[: len(own)])
        own_rows = torch.cat(found).cpu()
        table = own_rows.new_zeros(len(positions), own_rows.shape[1])
        table[np.concatenate(slots)] = own_rows
        return world.sum(table)
