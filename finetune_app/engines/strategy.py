"""Settle which engine runs and how it shards, and refuse what cannot be right."""

from dataclasses import dataclass

from finetune_app.config import Config
from finetune_app.runtime.errors import UserError
from finetune_app.runtime.world import World


@dataclass(frozen=True)
class Strategy:
    name: str
    shard_size: int  # consecutive ranks that together hold one copy of the model

    @property
    def is_fsdp(self) -> bool:
        return self.name.startswith("fsdp")


def choose_strategy(config: Config, world: World) -> Strategy:
    engine = config.engine
    name = engine.name if engine.name != "auto" else "single" if world.size == 1 else "fsdp1"
    is_fsdp, hybrid = name.startswith("fsdp"), engine.sharding == "hybrid"
    shard_size = (engine.shard_size or world.local_size) if hybrid else world.size
    on_cpu = world.device.type == "cpu"
    fsdp1_offload = name == "fsdp1" and engine.cpu_offload
    refusals = {
        f"engine=single would train {world.size} unrelated models. Start one process, or use "
        "ddp, fsdp1 or fsdp2.": name == "single" and world.size > 1,
        f"engine.sharding and engine.cpu_offload need fsdp1 or fsdp2, not {name}.": (
            not is_fsdp and (engine.sharding != "full" or engine.cpu_offload)
        ),
        "engine.shard_size applies only to engine.sharding=hybrid.": (
            engine.shard_size and not hybrid
        ),
        "Hybrid sharding over groups of one rank shards nothing, and FSDP1 then silently stops "
        "syncing gradients. Raise engine.shard_size, or use engine=ddp.": (
            hybrid and shard_size == 1
        ),
        f"{world.size} ranks do not divide into shard groups of {shard_size} "
        "(engine.shard_size).": world.size % shard_size,
        "engine.cpu_offload with fsdp1 needs a GPU to offload from.": fsdp1_offload and on_cpu,
        "FSDP1 loses accumulated gradients under engine.cpu_offload. Use engine=fsdp2, or "
        "train.accumulate=1.": fsdp1_offload and config.train.accumulate > 1,
        "train.sync_batchnorm needs GPUs.": config.train.sync_batchnorm and on_cpu,
    }
    for message, applies in refusals.items():
        if applies:
            raise UserError(message)
    return Strategy(name, shard_size if is_fsdp else 1)
