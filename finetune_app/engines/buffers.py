"""BatchNorm statistics and other buffers, which FSDP never syncs between ranks."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import nn

from finetune_app.engines.shards import Tensors
from finetune_app.runtime.transfer import to_device
from finetune_app.runtime.world import World


class Buffers:
    """A model's buffers on this rank, by the backbone's names."""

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
        """This rank's values in one host vector. Doubles hold them, and sums of them, exactly."""
        return self._packed_in_place().cpu()

    def _packed_in_place(self) -> torch.Tensor:
        values = [buffer.flatten().double() for buffer in self.live.values()]
        return torch.cat(values) if values else torch.zeros(0, dtype=torch.float64)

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
                buffer.copy_(to_device(values[name], buffer.device))

    @contextmanager
    def shared(self) -> Iterator[None]:
        """All ranks hold the average inside the block, and their own values again after it."""
        own = self._packed_in_place()
        self.load(self.unpack(self._world.sum(own.clone()) / self._world.size))
        try:
            yield
        finally:
            self.load(self.unpack(own))


class BufferBackup:
    """Undoes what a skipped step wrote into these buffers, with a fixed few calls."""

    def __init__(self, buffers: Buffers, names: Sequence[str]) -> None:
        self._buffers, live = buffers, buffers.live
        by_dtype: dict[torch.dtype, Tensors] = {}
        for name in names:
            by_dtype.setdefault(live[name].dtype, {})[name] = live[name]
        self._copies = [(_Copy(alike), _Copy(alike)) for alike in by_dtype.values()]

    def take(self) -> None:
        live = self._buffers.live
        for before, _ in self._copies:
            before.read(live)

    def restore_if(self, skipped: torch.Tensor) -> None:
        if skipped.is_cpu and not skipped:
            return
        live = self._buffers.live
        for before, after in self._copies:
            after.read(live)
            condition = to_device(skipped, after.vector.device)
            torch.where(condition, before.vector, after.vector, out=after.vector)
            after.write(live)


class _Copy:
    """Tensors of one type, end to end in one vector."""

    def __init__(self, tensors: Tensors) -> None:
        self._names = list(tensors)
        self.vector = torch.cat([tensor.flatten() for tensor in tensors.values()])
        parts = self.vector.split([tensor.numel() for tensor in tensors.values()])
        self._parts = [
            part.view_as(like) for part, like in zip(parts, tensors.values(), strict=True)
        ]

    def read(self, tensors: Tensors) -> None:
        torch._foreach_copy_(self._parts, [tensors[name].detach() for name in self._names])

    def write(self, tensors: Tensors) -> None:
        torch._foreach_copy_([tensors[name].detach() for name in self._names], self._parts)
