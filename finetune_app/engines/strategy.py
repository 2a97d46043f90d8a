"""How a model and its batches are spread over the ranks: the engine, the shards and the units."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from finetune_app.core.config import Config, EngineConfig, TrainConfig, WrapConfig
from finetune_app.core.errors import UserError
from finetune_app.core.world import World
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
            f"BatchNorm takes its statistics from only {batchnorm_batch} image(s) at a time, which "
            f"makes them noisy. Raise data.batch_size ({batch_size} over all ranks), or set "
            f"{setting}."
        )
    if on_gpu and micro_batch < _MIN_GPU_BATCH:
        warnings.append(
            f"Each GPU gets only {micro_batch} image(s) at a time, so it may stand idle. If memory "
            f"allows, raise data.batch_size ({batch_size} over all ranks) to "
            f"{_MIN_GPU_BATCH * passes} or more."
        )
    return warnings
