"""BatchNorm statistics and other buffers, which FSDP never syncs between ranks."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from finetune_app.engines.shards import Tensors
from finetune_app.world import World


class Buffers:
    def __init__(self, live: Tensors, world: World) -> None:
        self.live, self._world = live, world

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
