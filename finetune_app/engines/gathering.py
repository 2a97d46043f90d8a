"""Two ways to cut FSDP's all-gather traffic, neither of which changes what a step computes.

Frozen units stay gathered. Their weights do not change, so one all-gather serves a whole phase.

The other units are gathered in 16 bits. Autocast rounds the weights of linear and convolution
layers anyway, so those can travel rounded. All else travels exactly, in the same message: norms,
BatchNorm's included, biases and embeddings. FSDP's own `param_dtype` would round those too, and
would rule out validating in fp32.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.utils.rnn import pad_sequence

from finetune_app.core.config import EngineConfig
from finetune_app.core.hardware import spare_bytes
from finetune_app.core.world import World
from finetune_app.engines import torch_private, trainable
from finetune_app.engines.strategy import reshards_after_forward
from finetune_app.models.lora import AdaptedConv2d, AdaptedLinear

# If more of a unit has to travel exactly, the list of those positions would cost more memory than
# the saving is worth.
_MAX_EXACT_SHARE = 0.1
# The parameter that autocast rounds in each kind of layer. The key is the `forward` method and
# not the class, because a subclass with its own `forward` may use its weight in fp32.
_ROUNDED_PARAMETER = {
    nn.Linear.forward: "weight",
    nn.Conv2d.forward: "weight",
    AdaptedLinear.forward: "weight",
    AdaptedConv2d.forward: "weight",
    nn.MultiheadAttention.forward: "in_proj_weight",
}


class Gathering:
    """Sets how each unit of a sharded model is gathered. An unsharded model has no such units."""

    def __init__(
        self, model: nn.Module, shard_size: int, config: EngineConfig, world: World
    ) -> None:
        self._model = model
        self._shard_size = shard_size
        self._config = config
        self._world = world
        self._autocast_dtype: torch.dtype | None = None  # in the last forward pass
        self._units: list[_Unit] = []
        for module in model.modules():
            if shard_size > 1 and isinstance(module, FullyShardedDataParallel | FSDPModule):
                segments = torch_private.gathered_layout(module, shard_size)
                if segments:
                    self._units.append(_Unit(module, segments))

    def keep_frozen_units(self) -> None:
        """Call on every rank after each thaw, which has sharded all units again."""
        frozen_elements = sum(unit.length for unit in self._units if unit.is_frozen)
        frozen_bytes = frozen_elements * torch.float32.itemsize
        keeps_here = keeps_frozen(self._config, frozen_bytes, self._world.device)
        # All ranks must agree, because a rank that gathered alone would hang.
        keep = all(self._world.gather(keeps_here))

        for unit in self._units:
            unit.is_kept = keep and unit.is_frozen
            if isinstance(unit.module, FSDPModule):
                reshards = reshards_after_forward(self._config, is_root=unit.module is self._model)
                unit.module.set_reshard_after_forward(reshards and not unit.is_kept, recurse=False)
                unit.module.set_reshard_after_backward(not unit.is_kept, recurse=False)
            else:
                torch_private.keep_fsdp1_gathered(unit.module, unit.is_kept)

    def use_16_bits(self, rounded: Collection[nn.Parameter]) -> None:
        """Send these parameters rounded whenever the model runs under autocast."""
        for unit in self._units:
            exact_ranges = unit.ranges_without(rounded)
            if sum(map(len, exact_ranges)) > _MAX_EXACT_SHARE * unit.length:
                continue
            shard_length = math.ceil(unit.length / self._shard_size)
            positions = _positions_by_rank(exact_ranges, shard_length, self._shard_size)
            gather: Any = _UnitAllGather(unit, positions.to(self._world.device))
            if isinstance(unit.module, FSDPModule):
                unit.module.set_custom_all_gather(gather)
            else:
                torch_private.replace_fsdp1_gather(unit.module, gather)
        # Ahead of FSDP2's own hook, which starts the first all-gather.
        self._model.register_forward_pre_hook(self._follow_autocast, prepend=True)

    def _follow_autocast(self, *_: object) -> None:
        device_type = self._world.device.type
        dtype = None
        if torch.is_autocast_enabled(device_type):
            dtype = torch.get_autocast_dtype(device_type)
        if dtype == self._autocast_dtype:
            return
        self._autocast_dtype = dtype
        for unit in self._units:
            unit.autocast_dtype = dtype
            if not unit.is_kept:  # it may still hold rounded weights from a pass with no backward
                trainable.settle_unit(unit.module)


def keeps_frozen(config: EngineConfig, frozen_bytes: int, device: torch.device) -> bool:
    """What `engine.keep_frozen` means for frozen units of this size."""
    setting = config.keep_frozen
    if setting == "auto":
        return not config.cpu_offload and frozen_bytes <= spare_bytes(device)
    return setting == "true"


def rounded_by_autocast(model: nn.Module) -> set[str]:
    """The names of the parameters that a pass under autocast uses only in 16 bits."""
    rounded = set()
    exact = set()
    for module in model.modules():
        rounded_name = _ROUNDED_PARAMETER.get(type(module).forward)
        for name, parameter in module.named_parameters(recurse=False):
            if name == rounded_name:
                rounded.add(parameter)
            else:
                exact.add(parameter)
    rounded -= exact  # a tied parameter may be in both
    return {name for name, parameter in model.named_parameters() if parameter in rounded}


class _Unit:
    """An FSDP unit, seen as the vector that its all-gather fills."""

    def __init__(self, module: nn.Module, segments: Sequence[torch_private.Segment]) -> None:
        self.module = module
        self.length = sum(length for _, length in segments)
        self.is_kept = False  # whether it stays gathered between passes
        self.autocast_dtype: torch.dtype | None = None
        self._segments = segments

    @property
    def is_frozen(self) -> bool:
        parameters = (parameter for parameter, _ in self._segments if parameter is not None)
        return not any(parameter.requires_grad for parameter in parameters)

    def ranges_without(self, parameters: Collection[nn.Parameter]) -> list[range]:
        """The positions in the vector that hold neither these parameters nor padding."""
        ranges = []
        start = 0
        for parameter, length in self._segments:
            if parameter is not None and parameter not in parameters:
                ranges.append(range(start, start + length))
            start += length
        return ranges


class _UnitAllGather:
    """Replaces the all-gather of one unit, to send 16 bits where autocast allows it.

    The methods and their argument names are those of FSDP2's `AllGather`, which is private.
    """

    def __init__(self, unit: _Unit, exact_positions: torch.Tensor) -> None:
        self._unit = unit
        # A row for each rank: the positions in its shard that must not be rounded.
        self._exact_positions = exact_positions

    def allocate(self, size: Sequence[int], **options: Any) -> torch.Tensor:
        return torch.empty(size, **options)

    def __call__(
        self,
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        group: dist.ProcessGroup,
        async_op: bool = False,
    ) -> None:
        dtype = self._unit.autocast_dtype
        # A kept unit is gathered once, for passes in every precision, so it is never rounded.
        if dtype and not self._unit.is_kept and input_tensor.dtype == torch.float32:
            self._gather_rounded(output_tensor, input_tensor, group, dtype)
        else:
            _all_gather(output_tensor, input_tensor, group)

    def _gather_rounded(
        self,
        gathered: torch.Tensor,
        shard: torch.Tensor,
        group: dist.ProcessGroup,
        dtype: torch.dtype,
    ) -> None:
        # A message starts with the bits of the exact values, which take two 16-bit elements each.
        # The whole shard follows, rounded.
        ranks, exact_count = self._exact_positions.shape
        exact_values = shard.index_select(0, self._exact_positions[group.rank()])
        message = torch.cat([exact_values.view(dtype), shard.to(dtype)])
        messages = message.new_empty(ranks, len(message))
        _all_gather(messages.view(-1), message, group)

        # Widen the rounded shards to fp32, and write the exact values over them.
        exact_bits, rounded = messages.split([2 * exact_count, len(shard)], dim=1)
        shards = gathered.view(ranks, -1)
        shards.copy_(rounded)
        shards.scatter_(1, self._exact_positions, exact_bits.contiguous().view(torch.float32))


def _positions_by_rank(ranges: Sequence[range], shard_length: int, ranks: int) -> torch.Tensor:
    """Turns positions in the gathered vector into a row of positions in each rank's shard."""
    pieces = [torch.arange(piece.start, piece.stop) for piece in ranges]
    positions = torch.cat(pieces) if pieces else torch.arange(0)
    owners = positions // shard_length
    rows = [positions[owners == rank] % shard_length for rank in range(ranks)]
    # All ranks must send equally many values, so short rows are padded with position 0, which is
    # then sent exactly too. The extra row makes the width at least 1.
    rows.append(positions.new_zeros(1))
    return pad_sequence(rows, batch_first=True)[:ranks]


def _all_gather(gathered: torch.Tensor, shard: torch.Tensor, group: dist.ProcessGroup) -> None:
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # its old name
    gather(gathered, shard, group=group)
