"""Estimate the memory that a phase needs, and recover from running out of it."""

import gc
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Protocol

import torch

from finetune_app.core import terminal
from finetune_app.core.config import DEFAULT_BATCH_SIZE, Config
from finetune_app.core.errors import UserError
from finetune_app.core.hardware import is_out_of_memory
from finetune_app.core.run_folder import RunFolder
from finetune_app.core.world import World
from finetune_app.engines.gathering import keeps_frozen
from finetune_app.engines.strategy import choose_units
from finetune_app.models.backbone import Backbone
from finetune_app.train.optimizer import state_elements
from finetune_app.train.phases import Phase

_BYTES = 4


class Launch(Protocol):
    def __call__(self, request: Config, world: World, started: float | None = None) -> None: ...


@dataclass(frozen=True)
class MemoryEstimate:
    """Bytes on one rank's device during a step."""

    parameters: float
    gradients: float
    optimizer: float
    gathered: float  # the FSDP units that are whole at one time, with a gradient
    activations: float

    @property
    def peak(self) -> float:
        return float(sum(astuple(self)))


def estimate_memory(
    config: Config,
    backbone: Backbone,
    phase: Phase,
    frozen_stages: int,
    shard_size: int,
    images: float,
    precision: str,
    device: torch.device,
) -> MemoryEstimate:
    """`images` is the size of one forward pass on one rank."""
    layout, saved = backbone.layout, backbone.probe.activation_bytes
    sizes = {name: size for stage in layout.stages for name, size in stage.parameters.items()}
    total, trained = sum(sizes.values()), sum(sizes[name] for name in phase.trainable)
    gathered = 0
    if shard_size > 1:
        units = choose_units(backbone.module, layout.stages, layout.blocks, config.wrap).values()
        whole = config.engine.sharding == "grad_op"
        # The root, one unit and its gradient, and the next unit on its way.
        gathered = total if whole else total - sum(units) + 3 * max(units, default=0)
        if keeps_frozen(config.engine, _BYTES * (total - trained), device):
            gathered = min(total + max(units, default=0), gathered + total - trained)

    by_stage = [sum(saved.get(module, 0) for module in stage.modules) for stage in layout.stages]
    activations = float(sum(by_stage[frozen_stages:]))
    if config.engine.activation_checkpointing:
        # One block in full, and the input of each, which is about a tenth of what it saves.
        largest = max((saved.get(block, 0) for block in layout.blocks), default=0)
        activations = min(activations, largest + activations / 10)
    activations = max(activations, max(by_stage) / 4)  # frozen stages need room to run, too
    activations *= images * (1 if precision == "fp32" else 0.6)  # norms keep fp32
    share = 0 if config.engine.cpu_offload else _BYTES / shard_size
    states = trained * state_elements(phase.optim)
    return MemoryEstimate(
        total * share, trained * share, states * share, gathered * _BYTES, activations
    )


def recovering_from_out_of_memory(launch: Launch) -> Launch:
    """Resumes with each batch in twice as many passes, for as long as `can_recover`."""

    def run(request: Config, world: World, started: float | None = None) -> None:
        while True:
            try:
                return launch(request, world, started)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                # Smaller passes help only a run that has begun to train.
                has_begun = RunFolder(Path(str(request.run.dir)).expanduser()).events.exists()
                if not (has_begun and can_recover(request, world)):
                    raise UserError(out_of_memory_message(request, world.size)) from error
            gc.collect()  # here, since the error held on to the model
            passes, started = 2 * request.train.accumulate, None
            request = request.with_values({"train.accumulate": passes})
            terminal.say(f"Warning: out of memory. Going on with train.accumulate={passes}.")

    return run


def can_recover(config: Config, world: World) -> bool:
    """Other ranks would be left in a collective, and a CPU's memory runs out by a kill."""
    return world.size == 1 and world.device.type != "cpu" and _can_split(config, world.size)


def _can_split(config: Config, ranks: int) -> bool:
    """BatchNorm needs two images in a pass."""
    return (config.data.batch_size or DEFAULT_BATCH_SIZE) >= 4 * config.train.accumulate * ranks


def out_of_memory_message(config: Config, ranks: int) -> str:
    engine = config.engine
    resumable = [f"train.accumulate={2 * config.train.accumulate}"] * _can_split(config, ranks)
    if not engine.activation_checkpointing:
        resumable.append("engine.activation_checkpointing=true")
    resumable.append(f"engine=fsdp2 wrap=blocks engine.keep_frozen=false on over {ranks} rank(s)")
    if not engine.cpu_offload:
        resumable.append("on a GPU, engine=fsdp2 engine.cpu_offload=true")
    return (
        f"Out of memory. The run resumes with any of these: {'; '.join(resumable)}. A new run can "
        "also use thaw=lora, a smaller data.image_size or a smaller model. `finetune-app plan` "
        "estimates each phase's memory."
    )
