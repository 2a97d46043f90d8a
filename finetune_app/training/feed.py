"""The batches of one phase: images, or the frozen trunk's activations in their place."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

import numpy as np
import torch

from finetune_app.config import TrainConfig
from finetune_app.data.sampler import MIXUP, Sampler
from finetune_app.features.inputs import PhaseInputs
from finetune_app.runtime.transfer import prefetched, to_device
from finetune_app.runtime.world import World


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
