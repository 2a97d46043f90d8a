"""The frozen trunk's activations for fixed views of the images, computed once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from finetune_app.data.samples import TRAIN
from finetune_app.engines.engine import Engine
from finetune_app.features.device_rows import DeviceRows
from finetune_app.features.plan import BYTES_PER_ELEMENT
from finetune_app.features.views import ImageViews, Reader
from finetune_app.models.network import Cut
from finetune_app.runtime.cache import Cache, Column, key_of
from finetune_app.runtime.hardware import autocast
from finetune_app.runtime.world import World


@dataclass(frozen=True)
class TrunkCache:
    """Fills through the wrapped model, so all ranks call it together and none needs a copy."""

    engine: Engine
    views: ImageViews
    cache: Cache
    architecture: object  # part of each key
    precision: str
    validation_precision: str
    world: World

    def reader(
        self,
        cut: Cut,
        split: str,
        view: int | None = None,
        via: Sequence[Cut] = (),
        keep: bool = False,
    ) -> Reader | None:
        """The activations at the cut, or None if the disk has no room for them.

        The shallower cuts in `via` are filled first and each deeper one from the last, so that no
        image passes through a stage twice. With `keep`, what has been read stays on the GPU.
        """
        split, places = self.views.dataset.stored_with(split)
        below = {other for other in via if other.frozen_stages < cut.frozen_stages}
        chain = [*sorted(below, key=lambda other: other.frozen_stages), cut]
        precision = self.precision if split == TRAIN else self.validation_precision
        keys = [self._key(link, split, view, precision) for link in chain]
        count = len(self.views.dataset.splits[split])
        size = BYTES_PER_ELEMENT * count * sum(link.elements for link in chain)
        if not self.cache.has_room(size, keys):
            return None
        read, start = self.views.reader(split, view), None
        for link, key in zip(chain, keys, strict=True):
            read = self._entry(key, count, read, start, link, precision, keep and link is cut)
            start = link
        return lambda positions: read(places[positions])

    def activations(
        self, inputs: torch.Tensor, start: Cut | None, stop: Cut, precision: str
    ) -> torch.Tensor:
        self.engine.prepare(start, training=False, stop=stop)
        with torch.no_grad(), autocast(self.world.device, precision):
            found: torch.Tensor = self.engine.model(inputs)
        return found

    def _entry(
        self,
        key: str,
        count: int,
        inputs: Reader,
        start: Cut | None,
        cut: Cut,
        precision: str,
        keep: bool,
    ) -> Reader:
        def fill(positions: np.ndarray) -> list[torch.Tensor]:
            found = self.activations(inputs(positions), start, cut, precision)
            return [found.permute(0, 2, 3, 1) if cut.channels_last else found]

        example = fill(np.arange(1))[0]
        column = Column(tuple(example.shape[1:]), example.dtype)
        (rows,) = self.cache.entry(key, count, [column], fill, "Caching the trunk", lockstep=True)
        on_device = DeviceRows(rows.read, count, column, self.world.device, keep)

        def read(positions: np.ndarray) -> torch.Tensor:
            found = on_device.read(positions)
            return found.permute(0, 3, 1, 2) if cut.channels_last else found

        return read

    def _key(self, cut: Cut, split: str, view: int | None, precision: str) -> str:
        signature = self.world.on_main(lambda: cut.signature)
        weights = self.engine.checksum_below(cut.frozen_stages)
        return "trunk-" + key_of(
            (self.architecture, weights, cut.module, signature),
            self.views.key(split, view),
            (precision, self.world.device.type, torch.__version__),
        )
