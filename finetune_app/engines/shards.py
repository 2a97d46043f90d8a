"""A rank's parameters and buffers, in one form for every engine.

FSDP1 and FSDP2 both leave a rank with one range of consecutive elements of each parameter, and the
other engines with all of them. Checkpoints, the audit and the best model build on that alone.

Buffers, such as BatchNorm's statistics, are whole on every rank. FSDP never syncs them, so each
rank's values differ until they are averaged here.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from finetune_app.core.hardware import to_device
from finetune_app.core.world import World

Tensors = dict[str, torch.Tensor]

_INTEGER_OF_BYTES = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Elements at a time, which bounds the memory that a checksum's int64 weights take.
_CHECKSUM_CHUNK = 1 << 20
# A large odd number, which spreads the weights of neighbouring positions over all 64 bits.
_CHECKSUM_MULTIPLIER = 0x2545F4914F6CDD1D


def local(tensor: torch.Tensor) -> torch.Tensor:
    """The elements on this rank, sharing the tensor's memory."""
    if tensor.requires_grad:  # a step asks this of every gradient, and need not pay for a view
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
        elements = local(self.parameter)
        if elements.shape == self.shape:
            return whole
        end = self.offset + elements.numel()
        return whole.reshape(-1)[self.offset : end].view(elements.shape)


class Shards:
    """This rank's shard of every parameter, by the backbone's names.

    Each `shard_size` consecutive ranks hold one copy of the model, so the first of these groups
    can speak for all.
    """

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        shapes: Mapping[str, torch.Size],
        shard_size: int,
        world: World,
    ) -> None:
        self.shard_size = shard_size
        self._world = world
        sizes = {name: local(parameters[name]).numel() for name in shapes}
        self._sizes_by_rank = world.gather(sizes)

        first_in_group = world.rank - world.rank % shard_size
        earlier_ranks = range(first_in_group, world.rank)
        self.by_name: dict[str, Shard] = {}
        for name, shape in shapes.items():
            offset = sum(self._sizes_by_rank[rank][name] for rank in earlier_ranks)
            self.by_name[name] = Shard(parameters[name], shape, offset)

    def tensors(self, names: Iterable[str]) -> Tensors:
        """This rank's elements of the named parameters. They are not copies."""
        return {name: local(self.by_name[name].parameter) for name in names}

    def gather(self, name: str, elements: torch.Tensor, whole: torch.Tensor | None) -> None:
        """Fill `whole`, which only rank 0 gives, with each rank's host copy of its elements."""
        world = self._world
        if whole is None:
            if world.rank < self.shard_size and elements.numel():
                dist.send(elements.flatten(), 0, group=world.control)
            return
        sizes = [self._sizes_by_rank[rank][name] for rank in range(self.shard_size)]
        parts = whole.view(-1).split(sizes)
        parts[0].copy_(elements.flatten())
        for rank in range(1, self.shard_size):
            if sizes[rank]:
                dist.recv(parts[rank], rank, group=world.control)

    def whole(self, name: str) -> torch.Tensor:
        """A host copy of a small parameter, on every rank."""
        shard = self.by_name[name]
        tensor = torch.zeros(shard.shape)
        shard.part_of(tensor).copy_(local(shard.parameter))
        return self.total(tensor)

    def checksums(self, names: Iterable[str]) -> dict[str, int]:
        """Of this rank's elements. Those of a parameter's shards add up to that of the whole."""
        tensors = self.tensors(names)
        if not tensors:
            return {}
        sums = [checksum(tensor, self.by_name[name].offset) for name, tensor in tensors.items()]
        values = torch.stack(sums).tolist()  # one wait for the device, not one for each tensor
        return dict(zip(tensors, values, strict=True))

    def whole_checksums(self, names: Iterable[str]) -> dict[str, int]:
        """Of whole parameters, so the same on every rank and under every engine."""
        parts = self._world.gather(self.checksums(names))[: self.shard_size]
        return {name: sum(part[name] for part in parts) % 2**64 for name in parts[0]}

    def total(self, partial_sums: torch.Tensor) -> torch.Tensor:
        """Sums over whole parameters, from each rank's sums over its own elements."""
        if self.shard_size == 1:
            return partial_sums
        replicas = self._world.size // self.shard_size
        return self._world.sum(partial_sums) / replicas


def checksum(tensor: torch.Tensor, offset: int = 0) -> torch.Tensor:
    """Each element's bits times an odd weight for its position, summed modulo 2**64.

    `offset` is the position of the first element, where the tensor is a shard of a larger one.
    """
    bits = tensor.flatten().view(_INTEGER_OF_BYTES[tensor.element_size()])
    total = bits.new_zeros((), dtype=torch.int64)
    for start in range(0, len(bits), _CHECKSUM_CHUNK):
        chunk = bits[start : start + _CHECKSUM_CHUNK]
        first_position = offset + start + 1
        weights = torch.arange(first_position, first_position + len(chunk), device=bits.device)
        weights.mul_(weights * _CHECKSUM_MULTIPLIER)
        weights.bitwise_or_(1)  # with an odd weight, no change to one element can cancel out
        total += weights.mul_(chunk).sum()
    return total


class Buffers:
    """A model's buffers on this rank, by the backbone's names."""

    def __init__(
        self, modules: Mapping[str, nn.Module], names: Iterable[str], world: World
    ) -> None:
        self._world = world
        self._owners: dict[str, tuple[nn.Module, str]] = {}
        for name in names:
            module_name, _, attribute = name.rpartition(".")
            self._owners[name] = (modules[module_name], attribute)

    @property
    def live(self) -> Tensors:
        return dict(zip(self._owners, self.named(self._owners), strict=True))

    def named(self, names: Iterable[str]) -> list[Any]:
        """Looked up each time, because a module may replace a buffer instead of updating it."""
        owners = (self._owners[name] for name in names)
        return [module._buffers[attribute] for module, attribute in owners]

    def packed(self) -> torch.Tensor:
        """This rank's values in one host vector. Doubles hold them, and sums of them, exactly."""
        return self._packed_on_device().cpu()

    def unpack(self, packed: torch.Tensor) -> Tensors:
        live = self.live
        parts = packed.split([buffer.numel() for buffer in live.values()])
        values = {}
        for (name, buffer), part in zip(live.items(), parts, strict=True):
            values[name] = part.view(buffer.shape).to(buffer.dtype)
        return values

    def averaged(self) -> Tensors:
        """Host copies of the mean over all ranks."""
        return self._mean_over_ranks(self.packed())

    def load(self, values: Tensors) -> None:
        for name, buffer in self.live.items():
            if name in values:
                buffer.copy_(to_device(values[name], buffer.device))

    @contextmanager
    def shared(self) -> Iterator[None]:
        """All ranks hold the average inside the block, and their own values again after it."""
        if self._world.size == 1:
            yield
            return
        before = self._packed_on_device()
        self.load(self._mean_over_ranks(before.clone()))
        try:
            yield
        finally:
            self.load(self.unpack(before))

    def _packed_on_device(self) -> torch.Tensor:
        values = [buffer.flatten().double() for buffer in self.live.values()]
        return torch.cat(values) if values else torch.zeros(0, dtype=torch.float64)

    def _mean_over_ranks(self, packed: torch.Tensor) -> Tensors:
        """Overwrites `packed`."""
        return self.unpack(self._world.sum(packed) / self._world.size)


class BufferBackup:
    """Undoes what a skipped step wrote into these buffers.

    It runs at every step, so it takes a fixed few calls and never waits for a GPU.
    """

    def __init__(self, buffers: Buffers, names: Sequence[str]) -> None:
        self._buffers = buffers
        live = buffers.live
        by_dtype: dict[torch.dtype, Tensors] = {}
        for name in names:
            by_dtype.setdefault(live[name].dtype, {})[name] = live[name]
        self._before = [_FlatCopy(tensors) for tensors in by_dtype.values()]
        self._after = [_FlatCopy(tensors) for tensors in by_dtype.values()]

    def take(self) -> None:
        for before in self._before:
            before.copy_from(self._buffers)

    def restore_if(self, skipped: torch.Tensor) -> None:
        if skipped.is_cpu and not skipped:
            return
        # Reading `skipped` on a GPU would make the host wait, so the device picks the values.
        for before, after in zip(self._before, self._after, strict=True):
            after.copy_from(self._buffers)
            condition = to_device(skipped, after.vector.device)
            torch.where(condition, before.vector, after.vector, out=after.vector)
            after.copy_to(self._buffers)


class _FlatCopy:
    """A copy of tensors of one dtype, end to end in one vector."""

    def __init__(self, tensors: Tensors) -> None:
        self.vector = torch.cat([tensor.flatten() for tensor in tensors.values()])
        self._names = list(tensors)
        parts = self.vector.split([tensor.numel() for tensor in tensors.values()])
        self._views = [
            part.view_as(tensor) for part, tensor in zip(parts, tensors.values(), strict=True)
        ]

    @torch.no_grad()
    def copy_from(self, buffers: Buffers) -> None:
        torch._foreach_copy_(self._views, buffers.named(self._names))

    @torch.no_grad()
    def copy_to(self, buffers: Buffers) -> None:
        torch._foreach_copy_(buffers.named(self._names), self._views)
