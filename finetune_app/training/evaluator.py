"""Run the model over a split with each image counted once, on any number of ranks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from finetune_app.core.errors import Interrupted
from finetune_app.core.hardware import batches_of, to_device
from finetune_app.core.world import World
from finetune_app.data.dataset import Dataset
from finetune_app.data.samples import TRAIN, VALIDATION
from finetune_app.engines.engine import Engine
from finetune_app.models.for_updates import GoneImages
from finetune_app.models.frozen import FrozenNetwork
from finetune_app.models.network import Cut
from finetune_app.tasks.predictions import Predictions, concatenate
from finetune_app.tasks.task import Task
from finetune_app.training.trunk_cache import Reader

# From the model, a batch and its positions in the split to a row for each image.
_RowMaker = Callable[[FrozenNetwork, torch.Tensor, np.ndarray], torch.Tensor]


class SplitInputs(NamedTuple):
    """A split as the model's input at `cut`, or as images if that is None."""

    split: str
    read: Reader
    cut: Cut | None


@dataclass(frozen=True)
class Evaluator:
    """All ranks call it together, and all get the whole result.

    `positions` count within the split. `layer` is the one whose inputs are the features.
    """

    engine: Engine
    dataset: Dataset
    task: Task
    batch_size: int  # over all ranks
    precision: str  # for scores
    training_precision: str  # for features, and for what is cached of the training split
    world: World
    head_layer: str  # the last one
    gone: GoneImages | None = None  # in an update without the old images
    names: torch.Tensor | None = None  # in an update of a zero-shot model, the head that it had

    def validate(self, inputs: SplitInputs) -> Predictions:
        """`reduced`, for all validation images: those at hand, and then those that are gone."""
        return concatenate([self.reduced(inputs), *self.gone_validation()])

    def validation_with(self, **arrays: np.ndarray) -> Predictions:
        """The same images, with arrays that were kept from `validate`."""
        at_hand = Predictions.of(self.dataset, self.dataset.splits[VALIDATION])
        images = concatenate([at_hand, self.gone.validation]) if self.gone else at_hand
        return replace(images, **arrays)  # type: ignore[arg-type]

    def gone_validation(self) -> list[Predictions]:
        """What the head now makes of their stored features, if there are any."""
        if not self.gone or not len(self.gone.validation):
            return []
        images = self.gone.validation
        weight = self.engine.shards.whole(f"{self.head_layer}.weight")
        bias = self.engine.shards.whole(f"{self.head_layer}.bias")
        logits = torch.nn.functional.linear(images.features, weight, bias).numpy()
        reduced = self.task.reduce_arrays(logits, images.targets)
        return [replace(images, logits=logits, reduced=reduced)]

    def reduced(self, inputs: SplitInputs, positions: np.ndarray | None = None) -> Predictions:
        """Only what scores need, for the whole split unless `positions` are given."""
        members = self.dataset.splits[inputs.split]
        if positions is None:
            positions = np.arange(len(members))

        def reduce(model: FrozenNetwork, batch: torch.Tensor, chosen: np.ndarray) -> torch.Tensor:
            targets = torch.from_numpy(self.dataset.targets[members[chosen]])
            return self.task.reduce(model(batch).float(), to_device(targets, batch.device))

        rows = self._collect(inputs, positions, reduce, self._scoring_precision(inputs))
        return Predictions.of(self.dataset, members[positions], reduced=rows.numpy())

    def logits(self, inputs: SplitInputs, positions: np.ndarray) -> Predictions:
        def run(model: FrozenNetwork, batch: torch.Tensor, _: np.ndarray) -> torch.Tensor:
            return model(batch).float()

        logits = self._collect(inputs, positions, run, self._scoring_precision(inputs))
        indices = self.dataset.splits[inputs.split][positions]
        return Predictions.of(self.dataset, indices, logits=logits.numpy())

    def features(self, inputs: SplitInputs, positions: np.ndarray, layer: str) -> Predictions:
        def run(model: FrozenNetwork, batch: torch.Tensor, _: np.ndarray) -> torch.Tensor:
            return model.with_features(self.engine.modules[layer], batch)[1]

        features = self._collect(inputs, positions, run, self.training_precision)
        indices = self.dataset.splits[inputs.split][positions]
        return Predictions.of(self.dataset, indices, features=features)

    def logits_and_features(
        self, inputs: SplitInputs, positions: np.ndarray, layer: str
    ) -> Predictions:
        """From one pass."""

        def join(model: FrozenNetwork, batch: torch.Tensor, _: np.ndarray) -> torch.Tensor:
            logits, features = model.with_features(self.engine.modules[layer], batch)
            return torch.cat([logits.float(), features.reshape(len(logits), -1)], 1)

        rows = self._collect(inputs, positions, join, self._scoring_precision(inputs))
        logits, features = rows.tensor_split([len(self.task.classes)], dim=1)
        indices = self.dataset.splits[inputs.split][positions]
        return Predictions.of(self.dataset, indices, logits=logits.numpy(), features=features)

    def _scoring_precision(self, inputs: SplitInputs) -> str:
        return self.training_precision if inputs.split == TRAIN else self.precision

    def _collect(
        self, inputs: SplitInputs, positions: np.ndarray, make_rows: _RowMaker, precision: str
    ) -> torch.Tensor:
        engine = self.engine
        world = self.world
        batch_size = max(world.size, self.batch_size)
        boundaries = range(batch_size, len(positions), batch_size)
        global_batches = np.split(np.arange(len(positions)), boundaries)
        shares = [batch[world.rank :: world.size] for batch in global_batches]
        # A rank with nothing left runs a filler, or the others would wait for its shards.
        batches = [positions[share] if len(share) else positions[:1] for share in shares]
        decodes = self.dataset.images.streams and not inputs.cut
        tensors = batches_of(inputs.read, batches, world.device, decodes)

        parts = []
        with engine.buffers.shared():
            model = engine.frozen(inputs.cut, precision)
            for share, batch, tensor in zip(shares, batches, tensors, strict=True):
                raise_if_stopped(world)  # the rest could outlast the grace period
                parts.append(make_rows(model, tensor, batch)[: len(share)])

        # Each rank fills in its rows, so the sum over the ranks has them all.
        local_rows = torch.cat(parts).cpu()
        rows = local_rows.new_zeros(len(positions), local_rows.shape[1])
        rows[np.concatenate(shares)] = local_rows
        return world.sum(rows)


def raise_if_stopped(world: World) -> None:
    """On all ranks together, if any has been told to stop."""
    if world.sum(torch.tensor(world.stop_signal)):
        raise Interrupted
