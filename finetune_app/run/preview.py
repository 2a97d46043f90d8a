"""`finetune-app plan`: what a run would do, without training."""

import torch

from finetune_app.auto.search import entries
from finetune_app.core import hardware, terminal
from finetune_app.core.config import Config
from finetune_app.core.world import World
from finetune_app.data.look_alikes import Earlier
from finetune_app.engines.strategy import choose_strategy, choose_units
from finetune_app.models.build import new_backbone
from finetune_app.run import prepare
from finetune_app.run.memory import MemoryEstimate, estimate_memory
from finetune_app.run.overview import show_data
from finetune_app.run.parents import before_refit, seen_by_parents
from finetune_app.train.phases import Phase
from finetune_app.train.schedule import Schedule
from finetune_app.train.trunk_plan import CutFinder, TrunkPlanner, gpu_costs


def show_plan(config: Config, ranks: int | None) -> None:
    gpus = torch.cuda.device_count()
    ranks = ranks or max(1, gpus)
    world = World(device=torch.device("cuda" if gpus else "cpu"))
    planned = World(size=ranks, local_size=ranks, device=world.device)
    strategy = choose_strategy(config, planned)
    hardware.tune(world, config.run.threads)
    source = prepare.open_labelled_source(config, world)
    open_choices = ["the model and the image size"] * config.needs_search
    open_choices += ["the phases after the first"] * (config.thaw.planner == "auto")
    open_choices += ["how many unlabelled images to add"] * bool(config.distill.unlabelled)
    open_choices += ["the number of steps"] * bool(config.run.minutes)
    implied = prepare.implied_values(config, source.classes)
    implied |= prepare.band_values(config, source, world)
    config = config.with_values(implied)
    config = config.with_values({"model": entries(config)[0][0]})
    backbone = new_backbone(config, source.classes, download=False)
    config = config.with_values(prepare.backbone_values(config, backbone))
    schedule = prepare.build_schedule(config, backbone, strategy)
    weights = prepare.look_alike_weights(config, source, world, download=False)
    earlier = Earlier(seen_by_parents(config))
    job = prepare.load_job(config, source, backbone.preprocessing, world, True, weights, earlier)
    if values := before_refit(config, job.dataset):
        config = config.with_values(values)
        earlier = Earlier(seen_by_parents(config))
        job = prepare.load_job(
            config, source, backbone.preprocessing, world, True, weights, earlier
        )
    prepare.check_batch(job, backbone, ranks)
    schedule, layout = prepare.laid_out(schedule, job), backbone.layout

    show_data(job.dataset)
    height, width = job.dataset.preprocessing.input_size
    precision = hardware.choose_precision(config.precision, world, min(height, width))
    size = height if height == width else f"{height} x {width}"
    terminal.say(
        f"{backbone.architecture.name} at {size} px "
        f"on {ranks} rank(s) with {strategy.name} in {precision}; {job.sampler.steps_per_epoch} "
        f"steps of {job.sampler.batch_size} images an epoch."
    )
    sizes = {stage.name: sum(stage.parameters.values()) for stage in layout.stages}
    terminal.show_table(
        ["Stage", "Parameters", "Modules"],
        [[s.name, f"{sizes[s.name]:,}", ", ".join(s.modules)] for s in layout.stages],
    )
    cuts = CutFinder(backbone.module, layout.stages, backbone.probe)
    planner = TrunkPlanner(config, job.dataset, cuts, gpu_costs(backbone.module, world))
    plans = planner.plans(schedule)
    images = job.sampler.batch_size / ranks / config.train.accumulate
    for phase, span, plan in zip(schedule.phases, schedule.spans(), plans, strict=True):
        frozen = schedule.frozen_stages(phase)
        memory = estimate_memory(
            config, backbone, phase, frozen, strategy.shard_size, images, precision, world.device
        )
        cut = planner.cut(plan)
        disk = f"; {planner.size(cut, plan.views or 0) / 1e6:,.0f} MB on disk" if cut else ""
        _show_phase(schedule, phase, span, memory, plan.why + disk)
    if never := schedule.never_thawed():
        terminal.say(f"Never thawed: {', '.join(never)}.")

    if strategy.shards_parameters:
        units = choose_units(backbone.module, layout.stages, layout.blocks, config.wrap)
        units["(root)"] = sum(sizes.values()) - sum(units.values())
        terminal.say(f"FSDP units under wrap={config.wrap.policy}:")
        terminal.show_table(["Unit", "Parameters"], [[name, f"{n:,}"] for name, n in units.items()])
    if open_choices:
        terminal.say(
            f"This is a first guess. A run measures, and chooses {'; '.join(open_choices)}."
        )
    # Last, where they are seen.
    for note in prepare.notes_for(job, backbone):
        terminal.say(note)
    for warning in prepare.warnings_for(job, backbone, schedule, planned):
        terminal.say(f"Warning: {warning}")


def _show_phase(
    schedule: Schedule, phase: Phase, span: range, memory: MemoryEstimate, trunk: str
) -> None:
    record = schedule.open_record(phase, span.start)
    length = f"{len(span)} steps ({len(span) / schedule.steps_per_epoch:.3g} epochs)"
    if phase.config.patience:
        length = f"until {phase.config.patience} validation(s) bring no gain, at most {length}"
    rates = ", ".join(f"{group.stage} {group.peak_lr:.2g}" for group in phase.groups)
    if phase.solves:
        length, rates = "fitted directly, in one step", "none"
    total = sum(sum(stage.parameters.values()) for stage in schedule.stages)
    parts = ", ".join(f"{size / 1e6:.1f} MB {name}" for name, size in vars(memory).items() if size)
    terminal.say(
        f"Phase {phase.index}, {phase.name}: {length}\n"
        f"  trains {', '.join(record.stages)}: {record.trainable_parameters:,} of {total:,} "
        "parameters\n"
        f"  peak learning rates: {rates}\n"
        f"  peak memory per rank, about {memory.peak / 1e6:,.0f} MB: {parts}\n"
        f"  trunk cache {trunk}\n"
    )
