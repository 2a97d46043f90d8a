"""Spare FSDP traffic: frozen units stay gathered, and the others are gathered in 16 bits."""

from collections.abc import Collection, Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

from finetune_app.core.config import EngineConfig
from finetune_app.core.hardware import spare_bytes
from finetune_app.core.world import World
from finetune_app.engines import torch_private, trainable
from finetune_app.models.lora import AdaptedConv2d, AdaptedLinear

# Gather FSDP's shards in 16 bits, without changing what a step computes.
#
# Autocast rounds the weights of linear and convolution layers anyway, so they can travel rounded.
# All else travels exactly in the same message: norms, BatchNorm's included, biases and embeddings.
# FSDP's own `param_dtype` would round those too, and would rule out validating in fp32.


# Past this, the list of their positions would cost more memory than the saving is worth.
_MOST_EXACT_SHARE = 0.1
_ROUNDING_LAYERS = {
    nn.Linear.forward: "weight",
    nn.Conv2d.forward: "weight",
    AdaptedLinear.forward: "weight",
    AdaptedConv2d.forward: "weight",
    nn.MultiheadAttention.forward: "in_proj_weight",
}


def rounded_by_autocast(model: nn.Module) -> set[str]:
    """Parameter names. A subclass with its own `forward` may use its weight in fp32."""
    rounded, exact = set[nn.Parameter](), set[nn.Parameter]()
    for module in model.modules():
        weight = _ROUNDING_LAYERS.get(type(module).forward)
        for name, parameter in module.named_parameters(recurse=False):
            (rounded if name == weight else exact).add(parameter)
    rounded -= exact
    return {name for name, parameter in model.named_parameters() if parameter in rounded}


class HalfGather:
    """The all-gather of one FSDP unit in 16 bits."""

    def __init__(
        self, exact: Sequence[range], shard_length: int, ranks: int, device: torch.device
    ) -> None:
        """`exact` has the runs of the gathered vector that must not be rounded."""
        positions = torch.cat([torch.arange(run.start, run.stop) for run in [*exact, range(0)]])
        owners = positions // shard_length
        of_rank = [positions[owners == rank] % shard_length for rank in range(ranks)]
        # All ranks send equally many. The filler is position 0, for which exact is as good.
        self._exact = nn.utils.rnn.pad_sequence([*of_rank, positions.new_zeros(1)], True)[:ranks]
        self._exact = self._exact.to(device)

    @staticmethod
    def pays(exact: Sequence[range], length: int) -> bool:
        return sum(map(len, exact)) <= _MOST_EXACT_SHARE * length

    def __call__(
        self,
        gathered: torch.Tensor,
        shard: torch.Tensor,
        group: dist.ProcessGroup,
        dtype: torch.dtype,
    ) -> None:
        ranks, count = self._exact.shape
        exact_bits = shard.index_select(0, self._exact[group.rank()]).view(dtype)
        message = torch.cat([exact_bits, shard.to(dtype)])
        messages = message.new_empty(ranks, len(message))
        all_gather(messages.view(-1), message, group)
        exact_bits, rounded = messages.split([2 * count, len(shard)], dim=1)
        rows = gathered.view(ranks, -1).copy_(rounded)
        rows.scatter_(1, self._exact, exact_bits.contiguous().view(torch.float32))


def all_gather(gathered: torch.Tensor, shard: torch.Tensor, group: dist.ProcessGroup) -> None:
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # its old name
    gather(gathered, shard, group=group)


# Spare FSDP traffic: frozen units stay gathered, and the others are gathered in 16 bits.


def keeps_frozen(config: EngineConfig, frozen_bytes: int, device: torch.device) -> bool:
    """What `engine.keep_frozen` means for frozen units of this size."""
    if config.keep_frozen.lower() != "auto":
        return config.keep_frozen.lower() == "true"
    return not config.cpu_offload and frozen_bytes <= spare_bytes(device)


class Gathering:
    """How the units of a sharded model are gathered."""

    def __init__(
        self, model: nn.Module, shard_size: int, config: EngineConfig, world: World
    ) -> None:
        self._model, self._config, self._world = model, config, world
        self._shard_size = shard_size
        kinds = (FullyShardedDataParallel, FSDPModule) if shard_size > 1 else ()
        units = (module for module in model.modules() if isinstance(module, kinds))
        self._units = [
            _Unit(module, layout)
            for module in units
            if (layout := torch_private.gathered_layout(module, shard_size))
        ]
        self._dtype: torch.dtype | None = None  # autocast's, in the last forward pass

    def keep_frozen_units(self) -> None:
        """Call on every rank after each thaw, which has sharded all units again."""
        frozen = [unit for unit in self._units if unit.is_frozen]
        size = sum(unit.length for unit in frozen) * torch.float32.itemsize
        # A rank that gathered alone would hang.
        keep = all(self._world.gather(keeps_frozen(self._config, size, self._world.device)))
        for unit in self._units:
            reshards = self._config.sharding != "grad_op" and unit.module is not self._model
            unit.keep(keep and unit.is_frozen, reshards)

    def use_16_bits(self, rounded: Collection[nn.Parameter]) -> None:
        """Send these parameters rounded whenever the model runs under autocast."""
        for unit in self._units:
            exact = unit.runs_outside(rounded)
            if HalfGather.pays(exact, unit.length):
                shard_length = -(-unit.length // self._shard_size)
                unit.gather_by(
                    HalfGather(exact, shard_length, self._shard_size, self._world.device)
                )
        self._model.register_forward_pre_hook(self._follow_autocast, prepend=True)

    def _follow_autocast(self, *_: object) -> None:
        kind = self._world.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        if dtype == self._dtype:
            return
        self._dtype = dtype
        for unit in self._units:
            unit.dtype = dtype
            if not unit.kept:  # it may still hold rounded weights from a pass with no backward
                trainable.settle_unit(unit.module)


class _Unit:
    def __init__(
        self, module: nn.Module, layout: Sequence[tuple[nn.Parameter | None, int]]
    ) -> None:
        self.module, self._layout = module, layout
        self.length = sum(length for _, length in layout)
        self.kept = False
        self.dtype: torch.dtype | None = None
        self._half_gather: HalfGather

    @property
    def is_frozen(self) -> bool:
        return not any(owner is not None and owner.requires_grad for owner, _ in self._layout)

    def runs_outside(self, parameters: Collection[nn.Parameter]) -> list[range]:
        ends = accumulate(length for _, length in self._layout)
        return [
            range(end - length, end)
            for (owner, length), end in zip(self._layout, ends, strict=True)
            if owner is not None and owner not in parameters
        ]

    def keep(self, keep: bool, otherwise_reshards_after_forward: bool) -> None:
        self.kept = keep
        if isinstance(self.module, FSDPModule):
            after_forward = otherwise_reshards_after_forward and not keep
            self.module.set_reshard_after_forward(after_forward, recurse=False)
            self.module.set_reshard_after_backward(not keep, recurse=False)
        else:
            torch_private.keep_fsdp1_gathered(self.module, keep)

    def gather_by(self, half_gather: HalfGather) -> None:
        self._half_gather = half_gather
        if isinstance(self.module, FSDPModule):
            gather: Any = self  # FSDP2 needs `allocate` and a call; their base class is private
            self.module.set_custom_all_gather(gather)
        else:
            torch_private.replace_fsdp1_gather(self.module, self)

    def allocate(self, size: Sequence[int], **options: Any) -> torch.Tensor:
        return torch.empty(size, **options)

    def __call__(
        self,
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        group: dist.ProcessGroup,
        async_op: bool = False,
    ) -> None:
        # A kept unit is gathered once, for passes in every precision.
        if self.dtype and not self.kept and input_tensor.dtype == torch.float32:
            self._half_gather(output_tensor, input_tensor, group, self.dtype)
        else:
            all_gather(output_tensor, input_tensor, group)
