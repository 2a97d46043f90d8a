"""BatchNorm statistics and other buffers, which FSDP never syncs between ranks."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import nn

from finetune_app.engines.shards import Tensors
from finetune_app.runtime.world import World


class Buffers:
    def __init__(
        self, modules: Mapping[str, nn.Module], names: Iterable[str], world: World
    ) -> None:
        self._modules, self._world = modules, world
        self._places = {name: name.rpartition(".") for name in names}

    @property
    def live(self) -> Tensors:
        """Looked up each time, because a module may replace a buffer instead of updating it."""
        places = self._places.items()
        return {name: getattr(self._modules[owner], leaf) for name, (owner, _, leaf) in places}

    def packed(self) -> torch.Tensor:
        """This rank's values in one vector. Doubles hold them, and sums of them, exactly."""
        values = [buffer.flatten().double() for buffer in self.live.values()]
        return torch.cat(values).cpu() if values else torch.zeros(0, dtype=torch.float64)

    def unpack(self, packed: torch.Tensor) -> Tensors:
        parts = packed.split([buffer.numel() for buffer in self.live.values()])
        return {
            name: part.view(buffer.shape).to(buffer.dtype)
            for (name, buffer), part in zip(self.live.items(), parts, strict=True)
        }

    def averaged(self) -> Tensors:
        return self.unpack(self._world.sum(self.packed()) / self._world.size)

    def load(self, values: Tensors) -> None:
        for name, buffer in self.live.items():
            if name in values:
                buffer.copy_(values[name])

    @contextmanager
    def shared(self) -> Iterator[None]:
        """All ranks hold the average inside the block, and their own values again after it."""
        own = self.unpack(self.packed())
        self.load(self.averaged())
        try:
            yield
        finally:
            self.load(own)
