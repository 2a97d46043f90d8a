"""Choose how a model is spread over the ranks, and put it inside FSDP1, FSDP2 or DDP."""

import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from finetune_app.core.config import Config, EngineConfig, TrainConfig, WrapConfig
from finetune_app.core.errors import UserError, counted
from finetune_app.core.hardware import spare_bytes
from finetune_app.core.world import World, start_process_group
from finetune_app.models.stages import Stage, is_within

# With fewer images in a pass, BatchNorm's statistics are noisy.
_MIN_BATCHNORM_BATCH = 8
# With fewer images in a pass, a GPU may stand idle.
_MIN_GPU_BATCH = 16


@dataclass(frozen=True)
class Strategy:
    name: str  # single, ddp, fsdp1 or fsdp2
    shard_size: int  # consecutive ranks that together hold one copy of the model

    @property
    def shards_parameters(self) -> bool:
        """Whether the optimizer sees pieces of parameters, and not always whole matrices."""
        return self.name.startswith("fsdp")


def choose_strategy(config: Config, world: World) -> Strategy:
    """Resolve `engine=auto`, and refuse the combinations that cannot train correctly."""
    name = config.engine.name
    if name == "auto":
        name = "single" if world.size == 1 else "fsdp1"
    if name == "single" and world.size > 1:
        raise UserError(
            f"engine=single would train {world.size} unrelated models. Start one process, or use "
            "ddp, fsdp1 or fsdp2."
        )
    shard_size = _shard_size(name, config.engine, world)

    on_cpu = world.device.type == "cpu"
    if name == "fsdp1" and config.engine.cpu_offload:
        if on_cpu:
            raise UserError("engine.cpu_offload with fsdp1 needs a GPU to offload from.")
        if config.train.accumulate > 1:
            raise UserError(
                "FSDP1 loses accumulated gradients under engine.cpu_offload. Use engine=fsdp2, or "
                "train.accumulate=1."
            )
    if config.train.sync_batchnorm and on_cpu:
        raise UserError("train.sync_batchnorm needs GPUs.")
    return Strategy(name, shard_size)


def _shard_size(name: str, config: EngineConfig, world: World) -> int:
    is_fsdp = name.startswith("fsdp")
    if not is_fsdp and (config.sharding != "full" or config.cpu_offload):
        raise UserError(f"engine.sharding and engine.cpu_offload need fsdp1 or fsdp2, not {name}.")
    if config.sharding != "hybrid":
        if config.shard_size:
            raise UserError("engine.shard_size applies only to engine.sharding=hybrid.")
        return world.size if is_fsdp else 1

    size = config.shard_size or world.local_size
    if size == 1:
        raise UserError(
            "Hybrid sharding over groups of one rank shards nothing, and FSDP1 then silently stops "
            "syncing gradients. Raise engine.shard_size, or use engine=ddp."
        )
    if world.size % size:
        raise UserError(
            f"{world.size} ranks do not divide into shard groups of {size} (engine.shard_size)."
        )
    return size


def choose_units(
    backbone: nn.Module, stages: Sequence[Stage], blocks: Sequence[str], wrap: WrapConfig
) -> dict[str, int]:
    """The modules that become FSDP units, each with the number of parameters that it claims.

    Inner units come before the ones that hold them. What no unit claims belongs to the root.
    """
    stage_modules = [module for stage in stages for module in stage.modules]
    candidates_by_policy = {
        "root": [],
        "stages": stage_modules,
        "blocks": [*blocks, *stage_modules],
        "size": [*blocks, *stage_modules],
    }
    min_size = wrap.min_parameters if wrap.policy == "size" else 1

    unclaimed = dict(backbone.named_parameters(remove_duplicate=False))
    units = {}
    for module in dict.fromkeys(candidates_by_policy[wrap.policy]):
        inside = set()
        outside = {}
        for name, parameter in unclaimed.items():
            if is_within(name, module):
                inside.add(parameter)
            else:
                outside[name] = parameter
        size = sum(parameter.numel() for parameter in inside)
        # FSDP would untie a parameter that two units share.
        if size >= min_size and inside.isdisjoint(outside.values()):
            units[module] = size
            unclaimed = outside
    return units


def small_batch_warnings(
    batch_size: int, config: TrainConfig, batchnorm_updates: bool, world: World
) -> list[str]:
    """Warnings for a batch that the ranks and accumulation cut into passes that are too small."""
    passes = world.size * config.accumulate
    micro_batch = batch_size // passes
    batchnorm_batch = batch_size // config.accumulate if config.sync_batchnorm else micro_batch
    on_gpu = world.device.type != "cpu"

    warnings = []
    if batchnorm_updates and batchnorm_batch < _MIN_BATCHNORM_BATCH:
        can_sync = on_gpu and world.size > 1 and not config.sync_batchnorm
        setting = "train.sync_batchnorm=true" if can_sync else "train.update_batchnorm=new"
        warnings.append(
            f"BatchNorm takes its statistics from only {counted(batchnorm_batch, 'image')} at a "
            f"time, which makes them noisy. Raise data.batch_size ({batch_size} over all ranks), "
            f"or set {setting}."
        )
    if on_gpu and micro_batch < _MIN_GPU_BATCH:
        warnings.append(
            f"Each GPU gets only {counted(micro_batch, 'image')} at a time, so it may stand idle. "
            f"If memory allows, raise data.batch_size ({batch_size} over all ranks) to "
            f"{_MIN_GPU_BATCH * passes} or more."
        )
    return warnings


# Wrapping


@dataclass(frozen=True)
class _FsdpOptions:
    config: EngineConfig
    mesh: DeviceMesh
    device: torch.device
    reduce_dtype: torch.dtype | None


def wrap(
    network: nn.Module,
    units: Sequence[nn.Module],
    strategy: Strategy,
    config: EngineConfig,
    world: World,
    adapters: Collection[nn.Parameter] = (),
    reduce_dtype: torch.dtype | None = None,
) -> nn.Module:
    """Move the network to this rank's device, inside the strategy's wrapper.

    FSDP copies and shards one unit at a time, so no rank ever holds the whole model. `units` has
    inner units before the ones that hold them.
    """
    if strategy.name != "single" and not dist.is_initialized():  # `python train.py engine=fsdp1`
        start_process_group(world.device, dist.HashStore(), rank=0, size=1)

    if strategy.shards_parameters:
        replicas = world.size // strategy.shard_size
        mesh = _device_mesh(world.device.type, replicas, strategy.shard_size)
        options = _FsdpOptions(config, mesh, world.device, reduce_dtype)
        if strategy.name == "fsdp1":
            return _wrap_fsdp1(network, units, set(adapters), options)
        return _wrap_fsdp2(network, units, set(adapters), options)

    # Convolutions would otherwise convert their weights at every step. FSDP2 refuses this layout.
    network.to(world.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    if strategy.name == "single":
        return network
    return _wrap_ddp(network)


def reshards_after_forward(config: EngineConfig, is_root: bool) -> bool:
    # The root's backward pass follows at once, so resharding it would gain nothing.
    return config.sharding != "grad_op" and not is_root


def recompute_activations(block: nn.Module) -> None:
    """Activation checkpointing that is correct above a frozen trunk and around BatchNorm."""
    block.forward = partial(
        checkpoint,
        block.forward,
        # The reentrant kind trains nothing when the block's input needs no gradient.
        use_reentrant=False,
        # The first context surrounds the forward pass, and the second its recomputation.
        context_fn=lambda: (nullcontext(), _preserving_buffers(block)),
    )


@contextmanager
def _preserving_buffers(block: nn.Module) -> Iterator[None]:
    """Without this, the recomputation would update BatchNorm's statistics a second time."""
    saved = [(buffer, buffer.clone()) for buffer in block.buffers()]
    try:
        yield
    finally:
        for buffer, value in saved:
            buffer.data.copy_(value)


@cache  # a mesh opens process groups, which the jobs of a multirun can share
def _device_mesh(device_type: str, replicas: int, shard_size: int) -> DeviceMesh:
    if replicas == 1:
        return init_device_mesh(device_type, (shard_size,))
    return init_device_mesh(
        device_type, (replicas, shard_size), mesh_dim_names=("replicate", "shard")
    )


def _wrap_fsdp1(
    network: nn.Module,
    units: Sequence[nn.Module],
    adapters: set[nn.Parameter],
    options: _FsdpOptions,
) -> nn.Module:
    model_bytes = sum(parameter.nbytes for parameter in network.parameters())
    make_unit = partial(
        fsdp.FullyShardedDataParallel,
        sharding_strategy=_fsdp1_sharding(options),
        cpu_offload=fsdp.CPUOffload(options.config.cpu_offload),
        mixed_precision=fsdp.MixedPrecision(reduce_dtype=options.reduce_dtype),
        device_id=options.device,
        device_mesh=options.mesh,
        use_orig_params=True,  # lets a phase thaw part of a unit
        # The limit makes the host wait at each unit, so that it cannot gather all ahead of time.
        limit_all_gathers=options.mesh.size() > 1 and model_bytes > spare_bytes(options.device),
    )
    unwrapped_adapters = set(adapters)

    def shard(module: nn.Module) -> nn.Module:
        inner_adapters = unwrapped_adapters.intersection(module.parameters())
        if not inner_adapters:
            return make_unit(module)
        # FSDP1 computes gradients for a whole unit or for none of it. So the frozen base weights
        # get a unit without the adapters, and the adapters get a second unit around that one.
        unwrapped_adapters.difference_update(inner_adapters)
        with _without_parameters(module, inner_adapters):
            base_unit = make_unit(module)
        for adapter in inner_adapters:  # the outer unit moves nothing that lies within another
            adapter.data = adapter.to(options.device)
        return make_unit(base_unit)

    # Unlike FSDP2, FSDP1 returns a new module, which has to replace the old one in its parent.
    parents = {}
    for parent in network.modules():
        for name, child in parent.named_children():
            parents[child] = (parent, name)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # about NO_SHARD
        for unit in units:
            parent, name = parents[unit]
            setattr(parent, name, shard(unit))
        return shard(network)


def _fsdp1_sharding(options: _FsdpOptions) -> fsdp.ShardingStrategy:
    if options.mesh.size() == 1:
        return fsdp.ShardingStrategy.NO_SHARD
    if options.mesh.ndim == 2:
        return fsdp.ShardingStrategy.HYBRID_SHARD
    if options.config.sharding == "grad_op":
        return fsdp.ShardingStrategy.SHARD_GRAD_OP
    return fsdp.ShardingStrategy.FULL_SHARD


@contextmanager
def _without_parameters(module: nn.Module, parameters: set[nn.Parameter]) -> Iterator[None]:
    removed = []
    for owner in module.modules():
        for name, parameter in owner.named_parameters(recurse=False):
            if parameter in parameters:
                removed.append((owner, name, parameter))
    for owner, name, _ in removed:
        setattr(owner, name, None)
    yield
    for owner, name, parameter in removed:
        setattr(owner, name, parameter)


def _wrap_fsdp2(
    network: nn.Module,
    units: Sequence[nn.Module],
    adapters: set[nn.Parameter],
    options: _FsdpOptions,
) -> nn.Module:
    # As units of their own, adapters let the frozen units around them stay gathered.
    adapter_units = []
    for module in network.modules():
        if not list(module.children()):
            parameters = set(module.parameters())
            if parameters and parameters <= adapters:
                adapter_units.append(module)

    mixed_precision = fsdp.MixedPrecisionPolicy(reduce_dtype=options.reduce_dtype)
    offload = fsdp.OffloadPolicy()
    if options.config.cpu_offload:
        offload = fsdp.CPUOffloadPolicy(pin_memory=options.device.type != "cpu")
    for unit in dict.fromkeys([*adapter_units, *units, network]):
        fsdp.fully_shard(
            unit,
            mesh=options.mesh,
            reshard_after_forward=reshards_after_forward(options.config, is_root=unit is network),
            offload_policy=offload,
            mp_policy=mixed_precision,
        )
    return network


def _wrap_ddp(network: nn.Module) -> nn.Module:
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # a renamed argument
        return DistributedDataParallel(
            network,
            # As under FSDP, each rank keeps its own BatchNorm statistics until they are averaged.
            broadcast_buffers=False,
            # Also stops DDP from reordering its buckets after a step, which would change the
            # rounding of a resumed run.
            find_unused_parameters=True,
            gradient_as_bucket_view=True,
            # All ranks start from the same weights, and a broadcast would write to those that
            # are memory-mapped.
            init_sync=False,
        )
