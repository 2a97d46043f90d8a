"""Spare FSDP traffic: frozen units stay gathered, and the others are gathered in 16 bits."""

from collections.abc import Collection, Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

from finetune_app.config import EngineConfig
from finetune_app.engines import torch_private, trainable
from finetune_app.engines.half_gather import HalfGather, all_gather
from finetune_app.runtime.hardware import spare_bytes
from finetune_app.runtime.world import World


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
