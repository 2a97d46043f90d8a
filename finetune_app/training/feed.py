"""The inputs of one phase: images, or the frozen trunk's activations in their place."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import count

import numpy as np
import torch

from finetune_app.data.sampler import MIXUP
from finetune_app.data.samples import TRAIN, VALIDATION
from finetune_app.engines.engine import Engine
from finetune_app.models.network import Cut
from finetune_app.models.trunk import Trunk, TrunkFactory
from finetune_app.thaw.phases import Phase
from finetune_app.training.job import Job
from finetune_app.training.trunk_cache import TrunkCache
from finetune_app.training.views import image_reader, to_device


@dataclass(frozen=True)
class MicroBatch:
    inputs: torch.Tensor
    targets: list[tuple[torch.Tensor, float]]  # labels and their share; two under mixup


@dataclass(frozen=True)
class Batch:
    parts: list[MicroBatch]  # this rank's
    labels: np.ndarray  # of the whole global batch


class Feed:
    def __init__(
        self, job: Job, engine: Engine, factory: TrunkFactory, phase: Phase, first_step: int
    ) -> None:
        self._job, self._first_step = job, first_step
        plan = job.trunk_plans[phase.index]
        self._views, self.why = plan.views, plan.why
        self._labels = job.dataset.labels[job.dataset.splits[TRAIN]]
        self._view_reader = partial(image_reader, job, TRAIN)
        self._through_trunk: Callable[[torch.Tensor], torch.Tensor] = lambda inputs: inputs
        self.validation = image_reader(job, VALIDATION)
        self.training_cut: Cut | None = None
        self.validation_cut: Cut | None = None

        # A folded copy beside the model would undo sharding, and would round fp32 otherwise.
        runs_folded = job.strategy.shard_size == 1 and job.precision != "fp32"
        if plan.cut is None or not (plan.cached or runs_folded):
            return
        trunks = TrunkCache(job, engine, factory, plan.cut)
        readers = trunks.fill(job.trunk_plans[phase.index :], job.cache) if plan.cached else None
        if readers:
            self.validation, *views = readers
            self._view_reader = partial(views.__getitem__)
            self.training_cut = self.validation_cut = plan.cut
        elif plan.cached:
            self.why = "not used: the disk is too full, so the same views are computed each time"
        if runs_folded and not readers:
            trunk: Trunk = trunks.trunk(job.precision)
            self._through_trunk = partial(trunk.run, start=None, stop=plan.cut)
            self.training_cut = plan.cut

    def batches(self, step: int) -> Iterator[Batch]:
        job = self._job
        if job.world.device.type == "cpu" and not job.dataset.images.streams:
            yield from map(self._batch, count(step))  # no idle core would do the reading
            return
        # A new thread starts on GPU 0, where pinning memory would open a context for each rank.
        own_gpu = job.world.device if job.world.device.type == "cuda" else -1
        with ThreadPoolExecutor(1, initializer=lambda: torch.cuda.set_device(own_gpu)) as reader:
            coming = reader.submit(self._batch, step)
            for following in count(step + 1):
                batch, coming = coming.result(), reader.submit(self._batch, following)
                yield batch

    def _batch(self, step: int) -> Batch:
        job, config = self._job, self._job.config
        view = step // job.sampler.steps_per_epoch
        if self._views:
            view = (step - self._first_step) // job.sampler.steps_per_epoch % self._views
        read = self._view_reader(view)
        positions = job.sampler.batch(step)
        blend = [(positions, 1.0)]
        if config.train.mixup:
            random = np.random.default_rng([config.seed, MIXUP, step])
            share = float(random.beta(config.train.mixup, config.train.mixup))
            blend = [(positions, share), (np.roll(positions, 1), 1 - share)]

        parts = []
        own = np.array_split(np.arange(len(positions)), job.world.size)[job.world.rank]
        for slots in np.array_split(own, config.train.accumulate):
            inputs = read(positions[slots])
            for partners, share in blend[1:]:
                inputs.lerp_(read(partners[slots]), share)
            targets = [
                (to_device(torch.from_numpy(self._labels[chosen[slots]]), job.world.device), share)
                for chosen, share in blend
            ]
            parts.append(MicroBatch(self._through_trunk(inputs), targets))
        return Batch(parts, self._labels[positions])
