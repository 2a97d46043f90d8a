"""BatchNorm statistics and other buffers, which FSDP never syncs between ranks."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from finetune_app.core.hardware import to_device
from finetune_app.core.world import World

# One view of a rank's parameters on every engine.
#
# FSDP1 and FSDP2 both leave a rank with one run of consecutive elements of each parameter, and the
# other engines with all of them. Checkpoints, the audit and the best model build on that alone.


Tensors = dict[str, torch.Tensor]

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CHECKSUM_CHUNK, _MIXER = 1 << 20, 0x2545F4914F6CDD1D


def local(tensor: torch.Tensor) -> torch.Tensor:
    """The elements on this rank, sharing the tensor's memory."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@dataclass(frozen=True)
class Shard:
    """The part of one parameter that this rank holds."""

    parameter: nn.Parameter
    shape: torch.Size  # of the whole parameter
    offset: int  # of this rank's first element, in row-major order

    def part_of(self, whole: torch.Tensor) -> torch.Tensor:
        """The same elements of another tensor of the whole shape."""
        own = local(self.parameter)
        if own.shape == self.shape:
            return whole
        return whole.reshape(-1)[self.offset : self.offset + own.numel()].view(own.shape)


class Shards:
    """This rank's shard of every parameter, by the backbone's names."""

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        shapes: Mapping[str, torch.Size],
        shard_size: int,
        world: World,
    ) -> None:
        self.shard_size, self._world = shard_size, world
        self._counts = world.gather({name: local(parameters[name]).numel() for name in shapes})
        before = self._counts[world.rank - world.rank % shard_size : world.rank]
        self.by_name = {
            name: Shard(parameters[name], shape, sum(count[name] for count in before))
            for name, shape in shapes.items()
        }

    def tensors(self, names: Iterable[str] | None = None) -> Tensors:
        names = self.by_name if names is None else names
        return {name: local(self.by_name[name].parameter) for name in names}

    def gather(self, name: str, own: torch.Tensor, whole: torch.Tensor | None) -> None:
        """Fill `whole`, which only rank 0 gives, with each rank's host copy of its elements."""
        world, counts = self._world, [count[name] for count in self._counts[: self.shard_size]]
        if whole is not None:
            first, *others = whole.view(-1).split(counts)
            first.copy_(own.flatten())
            for rank, part in enumerate(others, start=1):
                if len(part):
                    dist.recv(part, rank, group=world.control)
        elif world.rank < self.shard_size and own.numel():
            dist.send(own.flatten(), 0, group=world.control)

    def checksums(self, names: Iterable[str]) -> dict[str, int]:
        """Of this rank's elements. Those of a parameter's shards add up to that of the whole."""
        tensors = self.tensors(names)
        found = [checksum(tensor, self.by_name[name].offset) for name, tensor in tensors.items()]
        return dict(zip(tensors, torch.stack(found).tolist() if found else [], strict=True))

    def whole_checksums(self, names: Iterable[str]) -> dict[str, int]:
        """The same on every rank, and under every engine."""
        parts = self._world.gather(self.checksums(names))[: self.shard_size]
        return {name: sum(part[name] for part in parts) % 2**64 for name in parts[0]}

    def total(self, partial_sums: torch.Tensor) -> torch.Tensor:
        """Sums over whole parameters, from each rank's sums over its own elements."""
        if self.shard_size == 1:
            return partial_sums
        return self._world.sum(partial_sums) / (self._world.size // self.shard_size)


def checksum(tensor: torch.Tensor, offset: int = 0) -> torch.Tensor:
    """Each element's bits times an odd number for its position, summed modulo 2**64."""
    bits = tensor.flatten().view(_INTEGERS[tensor.element_size()])
    total = bits.new_zeros((), dtype=torch.int64)
    for start in range(0, len(bits), _CHECKSUM_CHUNK):
        chunk, first = bits[start : start + _CHECKSUM_CHUNK], offset + start + 1
        weights = torch.arange(first, first + len(chunk), device=bits.device)
        total += weights.mul_(weights * _MIXER).bitwise_or_(1).mul_(chunk).sum()
    return total


# BatchNorm statistics and other buffers, which FSDP never syncs between ranks.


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
