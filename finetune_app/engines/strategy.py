"""Settle which engine runs and how it shards, and refuse what cannot be right."""

from dataclasses import dataclass

from finetune_app.config import Config, EngineConfig
from finetune_app.runtime.errors import UserError
from finetune_app.runtime.world import World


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
