"""Warn when the ranks and accumulation cut a batch into passes that are too small."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from finetune_app.core.config import Config, EngineConfig, TrainConfig, WrapConfig
from finetune_app.core.errors import UserError
from finetune_app.core.world import World
from finetune_app.models.stages import Stage, is_within

# Settle which engine runs and how it shards, and refuse what cannot be right.


@dataclass(frozen=True)
class Strategy:
    """The engine that runs, and how many ranks share one copy of the model."""

    name: str
    shard_size: int  # consecutive ranks that together hold one copy of the model

    @property
    def shards_parameters(self) -> bool:
        """Whether the optimizer sees pieces of parameters, and not always whole matrices."""
        return self.name.startswith("fsdp")


def choose_strategy(config: Config, world: World) -> Strategy:
    name = config.engine.name
    if name == "auto":
        name = "single" if world.size == 1 else "fsdp1"
    if name == "single" and world.size > 1:
        raise UserError(
            f"engine=single would train {world.size} unrelated models. Start one process, or use "
            "ddp, fsdp1 or fsdp2."
        )
    strategy = Strategy(name, _shard_size(name, config.engine, world))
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
    return strategy


def _shard_size(name: str, engine: EngineConfig, world: World) -> int:
    is_fsdp = name.startswith("fsdp")
    if not is_fsdp and (engine.sharding != "full" or engine.cpu_offload):
        raise UserError(f"engine.sharding and engine.cpu_offload need fsdp1 or fsdp2, not {name}.")
    if engine.sharding != "hybrid":
        if engine.shard_size:
            raise UserError("engine.shard_size applies only to engine.sharding=hybrid.")
        return world.size if is_fsdp else 1
    size = engine.shard_size or world.local_size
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


# The wrap policies: which modules become FSDP units. What is left belongs to the root.


def choose_units(
    backbone: nn.Module, stages: Sequence[Stage], blocks: Sequence[str], wrap: WrapConfig
) -> dict[str, int]:
    """Each unit's own number of parameters, with inner units before the ones that hold them."""
    stage_modules = [module for stage in stages for module in stage.modules]
    candidates = {
        "root": [],
        "stages": stage_modules,
        "blocks": [*blocks, *stage_modules],
        "size": [*blocks, *stage_modules],
    }[wrap.policy]
    smallest = wrap.min_parameters if wrap.policy == "size" else 1

    unclaimed = dict(backbone.named_parameters(remove_duplicate=False))
    units = {}
    for module in dict.fromkeys(candidates):
        inside = {p for name, p in unclaimed.items() if is_within(name, module)}
        outside = {name: p for name, p in unclaimed.items() if not is_within(name, module)}
        size = sum(parameter.numel() for parameter in inside)
        # FSDP would untie a parameter that two units share.
        if size >= smallest and inside.isdisjoint(outside.values()):
            units[module], unclaimed = size, outside
    return units


# Warn when the ranks and accumulation cut a batch into passes that are too small.


_FEWEST_FOR_BATCHNORM = 8
_FEWEST_FOR_A_GPU = 16


def small_share_warnings(
    batch_size: int, config: TrainConfig, batchnorm_updates: bool, world: World
) -> list[str]:
    passes = world.size * config.accumulate
    share, warnings = batch_size // passes, []
    normalised = batch_size // config.accumulate if config.sync_batchnorm else share
    on_gpu = world.device.type != "cpu"
    if batchnorm_updates and normalised < _FEWEST_FOR_BATCHNORM:
        can_sync = on_gpu and world.size > 1 and not config.sync_batchnorm
        warnings.append(
            f"BatchNorm takes its statistics from only {normalised} image(s) at a time, which "
            f"makes them noisy. Raise data.batch_size ({batch_size} over all ranks), or set "
            f"{'train.sync_batchnorm=true' if can_sync else 'train.update_batchnorm=new'}."
        )
    if on_gpu and share < _FEWEST_FOR_A_GPU:
        warnings.append(
            f"Each GPU gets only {share} image(s) at a time, so it may stand idle. If memory "
            f"allows, raise data.batch_size ({batch_size} over all ranks) to "
            f"{_FEWEST_FOR_A_GPU * passes} or more."
        )
    return warnings
