"""One view of a rank's parameters on every engine.

FSDP1 and FSDP2 both leave a rank with one run of consecutive elements of each parameter, and the
other engines with all of them. Checkpoints, the audit and the best model build on that alone.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from finetune_app.runtime.world import World

Tensors = dict[str, torch.Tensor]


def local(tensor: torch.Tensor) -> torch.Tensor:
    """The elements on this rank, sharing the tensor's memory."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@dataclass(frozen=True)
class Shard:
    parameter: nn.Parameter
    shape: torch.Size  # of the whole parameter
    offset: int  # of this rank's first element, in row-major order


class Shards:
    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        shapes: Mapping[str, torch.Size],
        shard_size: int,
        world: World,
    ) -> None:
        self.shard_size, self._world = shard_size, world
        counts = world.gather({name: local(parameters[name]).numel() for name in shapes})
        before = counts[world.rank - world.rank % shard_size : world.rank]
        self.by_name = {
            name: Shard(parameters[name], shape, sum(count[name] for count in before))
            for name, shape in shapes.items()
        }

    def tensors(self, names: Iterable[str] | None = None) -> Tensors:
        names = self.by_name if names is None else names
        return {name: local(self.by_name[name].parameter) for name in names}

    def snapshot(self) -> Tensors:
        """A copy of this rank's elements in host memory."""
        return {name: tensor.to("cpu", copy=True) for name, tensor in self.tensors().items()}

    def assemble(self, pieces: Tensors, everywhere: bool = False) -> Tensors:
        """Whole parameters from each rank's pieces: on rank 0 alone, unless `everywhere`."""
        flat = {name: piece.cpu().flatten() for name, piece in pieces.items()}
        parts = [flat]
        if self.shard_size > 1:
            # A view would be pickled with all of the storage behind it.
            in_first_copy = self._world.rank < self.shard_size
            own = {name: piece.clone() for name, piece in flat.items() if in_first_copy}
            gather = self._world.gather if everywhere else self._world.gather_on_main
            parts = gather(own)[: self.shard_size]
        if not (everywhere or self._world.is_main):
            return {}
        return {
            name: torch.cat([part[name] for part in parts]).view(self.by_name[name].shape)
            for name in pieces
        }

    def total(self, partial_sums: torch.Tensor) -> torch.Tensor:
        """Sums over whole parameters, from each rank's sums over its own elements."""
        if self.shard_size == 1:
            return partial_sums
        return self._world.sum(partial_sums) / (self._world.size // self.shard_size)
