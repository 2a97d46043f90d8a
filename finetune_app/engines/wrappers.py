"""Put a network inside FSDP1, FSDP2 or DDP."""

import warnings
from collections.abc import Sequence
from functools import cache

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp.wrap import CustomPolicy
from torch.nn.parallel import DistributedDataParallel

from finetune_app.config import EngineConfig
from finetune_app.engines.strategy import Strategy
from finetune_app.runtime.launch import start_process_group
from finetune_app.runtime.world import World


def wrap(
    network: nn.Module,
    units: Sequence[nn.Module],
    strategy: Strategy,
    config: EngineConfig,
    world: World,
) -> nn.Module:
    if strategy.name != "single" and not dist.is_initialized():  # `python train.py engine=fsdp1`
        start_process_group(world.device, dist.HashStore(), rank=0, size=1)
    if strategy.is_fsdp:
        mesh = _mesh(world.device.type, world.size // strategy.shard_size, strategy.shard_size)
        shard = _fsdp1 if strategy.name == "fsdp1" else _fsdp2
        return shard(network, units, mesh, config, world.device)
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
) -> nn.Module:
    if mesh.size() == 1:
        sharding = fsdp.ShardingStrategy.NO_SHARD
    elif mesh.ndim == 2:
        sharding = fsdp.ShardingStrategy.HYBRID_SHARD
    elif config.sharding == "grad_op":
        sharding = fsdp.ShardingStrategy.SHARD_GRAD_OP
    else:
        sharding = fsdp.ShardingStrategy.FULL_SHARD
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # about NO_SHARD
        return fsdp.FullyShardedDataParallel(
            network,
            auto_wrap_policy=CustomPolicy(lambda module: module in units),
            sharding_strategy=sharding,
            cpu_offload=fsdp.CPUOffload(config.cpu_offload),
            device_id=device,
            device_mesh=mesh,
            use_orig_params=True,  # lets a phase cut through a unit
        )


def _fsdp2(
    network: nn.Module,
    units: Sequence[nn.Module],
    mesh: DeviceMesh,
    config: EngineConfig,
    device: torch.device,
) -> nn.Module:
    offload = fsdp.OffloadPolicy()
    if config.cpu_offload:
        offload = fsdp.CPUOffloadPolicy(pin_memory=device.type == "cuda")
    for unit in (*units, network):
        # The root's backward pass follows at once, so resharding it would gain nothing.
        reshard = config.sharding != "grad_op" and unit is not network
        fsdp.fully_shard(unit, mesh=mesh, reshard_after_forward=reshard, offload_policy=offload)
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
        )
