"""Put a network inside FSDP1, FSDP2 or DDP."""

import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from finetune_app.core.config import EngineConfig
from finetune_app.core.hardware import spare_bytes
from finetune_app.core.launch import start_process_group
from finetune_app.core.world import World
from finetune_app.engines.strategy import Strategy

# Activation checkpointing that is right behind a frozen trunk and around BatchNorm.


def recompute_activations(block: nn.Module) -> None:
    # The reentrant kind trains nothing when the block's input needs no gradient.
    block.forward = partial(
        checkpoint,
        block.forward,
        use_reentrant=False,
        context_fn=lambda: (nullcontext(), _keeping_buffers(block)),
    )


@contextmanager
def _keeping_buffers(block: nn.Module) -> Iterator[None]:
    """Without this, the second pass would update BatchNorm's statistics again."""
    before = [(buffer, buffer.clone()) for buffer in block.buffers()]
    try:
        yield
    finally:
        for buffer, value in before:
            buffer.data.copy_(value)


# Put a network inside FSDP1, FSDP2 or DDP.


def wrap(
    network: nn.Module,
    units: Sequence[nn.Module],
    strategy: Strategy,
    config: EngineConfig,
    world: World,
    adapters: Collection[nn.Parameter] = (),
    reduce_dtype: torch.dtype | None = None,
) -> nn.Module:
    """FSDP copies and shards one unit at a time, so no rank ever holds the whole model.

    `units` has inner units before the ones that hold them.
    """
    if strategy.name != "single" and not dist.is_initialized():  # `python train.py engine=fsdp1`
        start_process_group(world.device, dist.HashStore(), rank=0, size=1)
    if strategy.shards_parameters:
        mesh = _mesh(world.device.type, world.size // strategy.shard_size, strategy.shard_size)
        if strategy.name == "fsdp1":
            return _fsdp1(network, units, mesh, config, world.device, adapters, reduce_dtype)
        units = [*_adapter_modules(network, set(adapters)), *units]
        return _fsdp2(network, units, mesh, config, world.device, reduce_dtype)
    # Convolutions would otherwise convert their weights at every step. FSDP2 refuses this layout.
    network.to(world.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return network if strategy.name == "single" else _ddp(network)


@cache  # a mesh opens process groups, which the jobs of a multirun can share
def _mesh(device_type: str, replicas: int, shard_size: int) -> DeviceMesh:
    if replicas == 1:
        return init_device_mesh(device_type, (shard_size,))
    shape, names = (replicas, shard_size), ("replicate", "shard")
    return init_device_mesh(device_type, shape, mesh_dim_names=names)


def _fsdp1(
    network: nn.Module,
    units: Sequence[nn.Module],
    mesh: DeviceMesh,
    config: EngineConfig,
    device: torch.device,
    adapters: Collection[nn.Parameter],
    reduce_dtype: torch.dtype | None,
) -> nn.Module:
    if mesh.size() == 1:
        sharding = fsdp.ShardingStrategy.NO_SHARD
    elif mesh.ndim == 2:
        sharding = fsdp.ShardingStrategy.HYBRID_SHARD
    elif config.sharding == "grad_op":
        sharding = fsdp.ShardingStrategy.SHARD_GRAD_OP
    else:
        sharding = fsdp.ShardingStrategy.FULL_SHARD
    model_bytes = sum(parameter.nbytes for parameter in network.parameters())
    as_unit = partial(
        fsdp.FullyShardedDataParallel,
        sharding_strategy=sharding,
        cpu_offload=fsdp.CPUOffload(config.cpu_offload),
        mixed_precision=fsdp.MixedPrecision(reduce_dtype=reduce_dtype),
        device_id=device,
        device_mesh=mesh,
        use_orig_params=True,  # lets a phase cut through a unit
        # The limit makes the host wait at each unit, so that it cannot gather all ahead of time.
        limit_all_gathers=mesh.size() > 1 and model_bytes > spare_bytes(device),
    )
    places = {
        child: (parent, name)
        for parent in network.modules()
        for name, child in parent.named_children()
    }
    unclaimed = set(adapters)

    def shard(module: nn.Module) -> nn.Module:
        """FSDP1 gives a whole unit gradients or none, so adapters get one around their base's."""
        own = unclaimed.intersection(module.parameters())
        unclaimed.difference_update(own)
        with _hidden(module, own):
            wrapped = as_unit(module)
        for adapter in own:  # the outer unit moves nothing that lies within another
            adapter.data = adapter.to(device)
        return as_unit(wrapped) if own else wrapped

    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # about NO_SHARD
        for unit in units:
            setattr(*places[unit], shard(unit))
        return shard(network)


@contextmanager
def _hidden(module: nn.Module, parameters: set[nn.Parameter]) -> Iterator[None]:
    places = [
        (owner, name, parameter)
        for owner in module.modules()
        for name, parameter in owner.named_parameters(recurse=False)
        if parameter in parameters
    ]
    for owner, name, _ in places:
        setattr(owner, name, None)
    yield
    for owner, name, parameter in places:
        setattr(owner, name, parameter)


def _adapter_modules(network: nn.Module, adapters: set[nn.Parameter]) -> list[nn.Module]:
    """As units of their own, they let the frozen units around them stay gathered."""
    leaves = (module for module in network.modules() if not list(module.children()))
    return [leaf for leaf in leaves if (own := set(leaf.parameters())) and own <= adapters]


def _fsdp2(
    network: nn.Module,
    units: Sequence[nn.Module],
    mesh: DeviceMesh,
    config: EngineConfig,
    device: torch.device,
    reduce_dtype: torch.dtype | None,
) -> nn.Module:
    dtypes = fsdp.MixedPrecisionPolicy(reduce_dtype=reduce_dtype)
    offload = fsdp.OffloadPolicy()
    if config.cpu_offload:
        offload = fsdp.CPUOffloadPolicy(pin_memory=device.type != "cpu")
    for unit in dict.fromkeys((*units, network)):
        # The root's backward pass follows at once, so resharding it would gain nothing.
        reshard = config.sharding != "grad_op" and unit is not network
        fsdp.fully_shard(
            unit, mesh=mesh, reshard_after_forward=reshard, offload_policy=offload, mp_policy=dtypes
        )
    return network


def _ddp(network: nn.Module) -> nn.Module:
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # a renamed argument
        return DistributedDataParallel(
            network,
            # As under FSDP, each rank keeps its own BatchNorm statistics until they are averaged.
            broadcast_buffers=False,
            # Also stops DDP from reordering its buckets after a step, which would change the
            # rounding of a resumed run.
            find_unused_parameters=True,
            gradient_as_bucket_view=True,
            # All ranks start from the same weights, and a broadcast would write to mapped ones.
            init_sync=False,
        )
