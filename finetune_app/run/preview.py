"""What a run says about its plan: as it starts, and in full under `finetune-app plan`."""

import time
from dataclasses import astuple, dataclass

import numpy as np
import torch
from rich.filesize import decimal

from finetune_app.core import hardware, terminal
from finetune_app.core.config import Config
from finetune_app.core.deadline import Deadline
from finetune_app.core.errors import counted
from finetune_app.core.world import World
from finetune_app.data.dataset import Dataset
from finetune_app.data.samples import SPLITS
from finetune_app.engines.gathering import keeps_frozen
from finetune_app.engines.strategy import choose_strategy, choose_units, small_batch_warnings
from finetune_app.models.backbone import Backbone
from finetune_app.models.probe import updatable_norms
from finetune_app.models.stages import parameter_sizes
from finetune_app.run.plan import (
    Launch,
    Plan,
    build_schedule,
    laid_out,
    open_data,
    resolve,
)
from finetune_app.tracking.wording import describe_setup
from finetune_app.training.optimizer import state_elements
from finetune_app.training.phases import Phase
from finetune_app.training.schedule import Schedule
from finetune_app.training.trunk_plan import CutFinder, TrunkPlanner, gpu_cache_bytes

_MAX_CLASS_ROWS = 40  # a longer table would scroll everything else away
_RAREST_SHOWN = 10
_BYTES_PER_ELEMENT = 4


@dataclass(frozen=True)
class _Memory:
    """Bytes on one rank's device during a step."""

    parameters: float
    gradients: float
    optimizer: float
    gathered: float  # the FSDP units that are whole at one time, with a gradient
    activations: float


def show_plan(request: Config, ranks: int | None) -> None:
    """What a run on so many ranks would do, without training."""
    gpus = torch.cuda.device_count()
    ranks = ranks or max(1, gpus)
    world = World(device=torch.device("cuda" if gpus else "cpu"))
    planned_world = World(size=ranks, local_size=ranks, device=world.device)
    strategy = choose_strategy(request, planned_world)
    hardware.tune(world, request.run.threads)
    source, update = open_data(request, world)
    deadline = Deadline(None, time.time())
    launch = Launch(world, ranks, strategy, deadline, is_preview=True, update=update)
    plan, backbone = resolve(request, source, launch)
    assert backbone
    schedule = laid_out(build_schedule(plan.config, backbone, strategy), plan)

    show_data(plan.dataset)
    height, width = plan.dataset.preprocessing.input_size
    precision = hardware.choose_precision(plan.config.precision, world, min(height, width))
    size = height if height == width else f"{height} x {width}"
    steps = counted(plan.sampler.steps_per_epoch, "step")
    terminal.say(
        f"{backbone.architecture.name} at {size} px, on "
        f"{describe_setup(strategy.name, ranks, precision)}; "
        f"{steps} of {counted(plan.sampler.batch_size, 'image')} an epoch."
    )
    _show_stages(backbone)
    _show_phases(plan, backbone, schedule, launch, precision)
    if strategy.shards_parameters:
        _show_units(plan.config, backbone)
    if choices := _open_choices(request):
        terminal.say(f"This is a first guess. A run measures, and chooses {'; '.join(choices)}.")
    # Last, where they are seen.
    for note in notes_for(plan, backbone):
        terminal.say(note)
    for warning in warnings_for(plan, backbone, schedule, planned_world):
        terminal.say(f"Warning: {warning}")


def notes_for(plan: Plan, backbone: Backbone) -> list[str]:
    notes = [*plan.dataset.notes, *backbone.notes, *plan.task.notes]
    if folds := plan.config.data.folds:
        notes.append(
            f"{folds} models are trained, each without one fold, and then the shipped one on all."
        )
    return notes


def warnings_for(plan: Plan, backbone: Backbone, schedule: Schedule, world: World) -> list[str]:
    train = plan.config.train
    norms_update = bool(updatable_norms(backbone.probe, train.update_batchnorm))
    return [
        *plan.dataset.warnings,
        *backbone.warnings,
        *schedule.warnings(plan.config.run.max_steps),
        *small_batch_warnings(plan.sampler.batch_size, train, norms_update, world),
    ]


def show_data(dataset: Dataset) -> None:
    """A table of each class's images, or each number's range, in each split."""
    splits = [split for split in SPLITS if len(dataset.splits[split])]
    targets = [dataset.targets[dataset.splits[split]] for split in splits]
    counts = [dataset.counts(split) for split in splits]
    is_number = dataset.source.labels.numbers
    class_count = len(dataset.classes)

    heading = "Target" if is_number.any() else "Class"
    shown = np.arange(class_count)[:_MAX_CLASS_ROWS]
    if class_count > _MAX_CLASS_ROWS and not is_number.all():
        heading = "Rarest classes"
        shown = np.argsort(counts[0], kind="stable")[:_RAREST_SHOWN]

    rows = []
    for output in shown.tolist():
        if is_number[output]:
            cells = [_range_text(of_split[:, output]) for of_split in targets]
        else:
            cells = [str(int(of_split[output])) for of_split in counts]
        rows.append([dataset.classes[output], *cells])
    total = "images" if is_number.any() else f"all {class_count} classes"
    rows.append([total, *(str(len(of_split)) for of_split in targets)])
    terminal.show_table([heading, *(split.capitalize() for split in splits)], rows)
    if dataset.images.streams:
        terminal.say("The decoded images do not fit the cache, so they stream from their files.")


def _range_text(values: np.ndarray) -> str:
    values = values[~np.isnan(values)]
    return f"{values.min():.4g} to {values.max():.4g}" if len(values) else "unknown"


def _open_choices(request: Config) -> list[str]:
    choices = []
    if request.needs_search:
        choices.append("the model and the image size")
    if request.thaw.planner == "auto":
        choices.append("the phases after the first")
    if request.distill.unlabelled:
        choices.append("how many unlabelled images to add")
    if request.run.minutes:
        choices.append("the number of steps")
    return choices


def _show_stages(backbone: Backbone) -> None:
    rows = [
        [stage.name, f"{sum(stage.parameters.values()):,}", ", ".join(stage.modules)]
        for stage in backbone.layout.stages
    ]
    terminal.show_table(["Stage", "Parameters", "Modules"], rows)


def _show_units(config: Config, backbone: Backbone) -> None:
    layout = backbone.layout
    units = choose_units(backbone.module, layout.stages, layout.blocks, config.wrap)
    units["(root)"] = sum(parameter_sizes(backbone.layout.stages).values()) - sum(units.values())
    terminal.say(f"FSDP units under wrap={config.wrap.policy}:")
    terminal.show_table(["Unit", "Parameters"], [[name, f"{n:,}"] for name, n in units.items()])


def _show_phases(
    plan: Plan, backbone: Backbone, schedule: Schedule, launch: Launch, precision: str
) -> None:
    cuts = CutFinder(backbone.module, backbone.layout.stages, backbone.probe)
    gpu = gpu_cache_bytes(launch.world)
    trunk_planner = TrunkPlanner(plan.config, plan.dataset, cuts, gpu)
    trunk_plans = trunk_planner.plans(schedule)
    images_per_pass = plan.sampler.batch_size / launch.ranks / plan.config.train.accumulate
    total = sum(parameter_sizes(backbone.layout.stages).values())

    for phase, span, trunk in zip(schedule.phases, schedule.spans(), trunk_plans, strict=True):
        epochs = f"{len(span) / schedule.steps_per_epoch:.3g}"
        length = f"{counted(len(span), 'step')} ({epochs} {'epoch' if epochs == '1' else 'epochs'})"
        rates = ", ".join(f"{group.stage} {group.peak_lr:.2g}" for group in phase.groups)
        if phase.solves:
            length = "fitted directly, in one step"
            rates = "none, as it takes no gradient steps"
        elif phase.config.patience:
            validations = counted(phase.config.patience, "validation", "bring")
            length = f"until {validations} no gain, at most {length}"

        per_image = _activation_bytes(plan.config, backbone, schedule.frozen_stages(phase))
        share = 1 if precision == "fp32" else 0.6  # norms keep fp32
        memory = _memory(plan.config, backbone, phase, launch, per_image * images_per_pass * share)
        shares = [f"{size / 1e6:.1f} MB {name}" for name, size in vars(memory).items() if size]
        cache = trunk.sentence
        if cut := trunk_planner.cut(trunk):
            cache += f" That takes {decimal(trunk_planner.size(cut, trunk.views or 0))}."

        record = schedule.open_record(phase, span.start)
        terminal.say(
            f"Phase {phase.index} ({phase.name}): {length}\n"
            f"  trains {', '.join(record.stages)}: {record.trainable_parameters:,} of {total:,} "
            "parameters\n"
            f"  peak learning rates: {rates}\n"
            "  peak memory per rank for the model and its step, about "
            f"{sum(astuple(memory)) / 1e6:,.0f} MB: {', '.join(shares)}\n"
            f"  {cache}\n"
        )
    if never_thawed := schedule.never_thawed():
        terminal.say(f"Never thawed: {', '.join(never_thawed)}.")


def _activation_bytes(config: Config, backbone: Backbone, frozen_stages: int) -> float:
    """What one image holds for the backward pass, in fp32."""
    layout = backbone.layout
    saved = backbone.probe.activation_bytes
    by_stage = [sum(saved.get(module, 0) for module in stage.modules) for stage in layout.stages]
    total = float(sum(by_stage[frozen_stages:]))
    if config.engine.activation_checkpointing:
        # One block in full, and the input of each, which is about a tenth of what it saves.
        largest_block = max((saved.get(block, 0) for block in layout.blocks), default=0)
        total = min(total, largest_block + total / 10)
    return max(total, max(by_stage) / 4)  # frozen stages need room to run, too


def _memory(
    config: Config, backbone: Backbone, phase: Phase, launch: Launch, activations: float
) -> _Memory:
    counts = parameter_sizes(backbone.layout.stages)
    total = sum(counts.values())
    trainable = sum(counts[name] for name in phase.trainable)
    frozen = total - trainable
    shard_size = launch.strategy.shard_size

    gathered = 0
    if shard_size > 1:
        layout = backbone.layout
        units = choose_units(backbone.module, layout.stages, layout.blocks, config.wrap).values()
        largest_unit = max(units, default=0)
        # The root, one unit and its gradient, and the next unit on its way.
        gathered = total - sum(units) + 3 * largest_unit
        if config.engine.sharding == "grad_op":
            gathered = total
        if keeps_frozen(config.engine, _BYTES_PER_ELEMENT * frozen, launch.world.device):
            gathered = min(total + largest_unit, gathered + frozen)

    bytes_on_device = 0 if config.engine.cpu_offload else _BYTES_PER_ELEMENT / shard_size
    return _Memory(
        parameters=total * bytes_on_device,
        gradients=trainable * bytes_on_device,
        optimizer=trainable * state_elements(phase.optim) * bytes_on_device,
        gathered=gathered * _BYTES_PER_ELEMENT,
        activations=activations,
    )
