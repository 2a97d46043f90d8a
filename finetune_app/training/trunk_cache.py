"""The frozen trunk's activations for fixed views of the images, computed once."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import astuple
from functools import cache

import numpy as np
import torch

from finetune_app.data.samples import TRAIN, VALIDATION
from finetune_app.engines.engine import Engine
from finetune_app.engines.shards import Tensors
from finetune_app.models.names import is_within
from finetune_app.models.network import Cut
from finetune_app.models.trunk import Trunk, TrunkFactory
from finetune_app.runtime.cache import Cache, Column, Rows, key_of
from finetune_app.training.cache_plan import TrunkPlan
from finetune_app.training.job import Job
from finetune_app.training.views import Reader, image_reader, to_device


class TrunkCache:
    """For one phase. It holds a whole copy of the trunk, so let it go when the phase is set up."""

    def __init__(self, job: Job, engine: Engine, factory: TrunkFactory, cut: Cut) -> None:
        self._job, self._cut = job, cut
        self._buffers = engine.buffers.averaged()
        names = [name for stage in job.stages[: cut.frozen_stages] for name in stage.parameters]
        self._parameters = engine.shards.assemble(engine.shards.tensors(names), everywhere=True)
        weights = self._weights(cut)
        self.trunk: Callable[[str], Trunk] = cache(
            lambda precision: factory.build(weights, job.world.device, precision)
        )
        self._digests: dict[Cut, str] = {}

    def fill(self, plans: Sequence[TrunkPlan], store: Cache) -> list[Reader] | None:
        """Readers for the validation images and each view of `plans[0]`, if the disk has room.

        `plans` go on to the later phases. A shallower cut that one of them will need is filled
        now, and the deeper one from it, so no image passes through a stage twice.
        """
        chains = {}
        for view in (None, *range(plans[0].views or 0)):
            needed = {p.cut for p in plans if p.cut and p.cached and (view or 0) < (p.views or 0)}
            below = (cut for cut in needed if cut.frozen_stages <= self._cut.frozen_stages)
            chains[view] = sorted(below, key=lambda cut: cut.frozen_stages)
        entries = [(cut, view) for view, chain in chains.items() for cut in chain]
        size = sum(4 * cut.elements * len(self._members(view)) for cut, view in entries)
        if not store.has_room(size, [self._key(cut, view) for cut, view in entries]):
            return None
        readers = []
        for view, chain in chains.items():
            reader, start = (
                image_reader(self._job, VALIDATION if view is None else TRAIN, view),
                None,
            )
            for cut in chain:
                reader, start = self._entry(store, reader, start, cut, view), cut
            readers.append(reader)
        return readers

    def _entry(
        self, store: Cache, inputs: Reader, start: Cut | None, cut: Cut, view: int | None
    ) -> Reader:
        trunk = self.trunk(self._precision(view))
        device = self._job.world.device

        def activations(positions: np.ndarray) -> list[torch.Tensor]:
            found = trunk.run(inputs(positions), start, cut)
            # Stored channels last, the layout in which convolutions take them.
            return [found.permute(0, 2, 3, 1) if found.ndim == 4 else found]

        example = activations(np.arange(1))[0]
        column = Column(tuple(example.shape[1:]), example.dtype)
        key, count = self._key(cut, view), len(self._members(view))
        (rows,) = store.entry(key, count, [column], activations, "Caching the trunk")
        return _activation_reader(rows, device)

    def _members(self, view: int | None) -> np.ndarray:
        return self._job.dataset.splits[VALIDATION if view is None else TRAIN]

    def _precision(self, view: int | None) -> str:
        return self._job.validation_precision if view is None else self._job.precision

    def _weights(self, cut: Cut) -> Tensors:
        stages = self._job.stages
        above = [module for stage in stages[cut.frozen_stages :] for module in stage.modules]
        return {
            name: tensor
            for name, tensor in (self._parameters | self._buffers).items()
            if not any(is_within(name, module) for module in above)
        }

    def _key(self, cut: Cut, view: int | None) -> str:
        job = self._job
        if cut not in self._digests:
            digest = hashlib.sha256(job.world.on_main(lambda: cut.signature).encode())
            for tensor in self._weights(cut).values():
                digest.update(tensor.flatten().view(torch.uint8).numpy().data)
            self._digests[cut] = digest.hexdigest()
        augmentation = (
            None if view is None else (job.config.seed, view, astuple(job.config.augment))
        )
        return "trunk-" + key_of(
            (job.backbone.architecture, self._digests[cut], cut.node),
            (job.dataset.images.key, self._members(view).tolist(), augmentation),
            (self._precision(view), job.world.device.type, torch.__version__),
        )


def _activation_reader(rows: Rows, device: torch.device) -> Reader:
    def read(positions: np.ndarray) -> torch.Tensor:
        found = to_device(rows.read(positions), device)
        return found.permute(0, 3, 1, 2) if found.ndim == 4 else found

    return read
