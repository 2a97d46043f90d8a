"""`finetune-app plan`: what a run would do, without training."""

from dataclasses import replace

import torch

from finetune_app.config import Config
from finetune_app.engines.strategy import choose_strategy
from finetune_app.engines.units import choose_units
from finetune_app.run.prepare import check_batch, prepare_job, show_data, warnings_for
from finetune_app.runtime import terminal
from finetune_app.runtime.world import World
from finetune_app.thaw.phases import Phase
from finetune_app.training.job import Job
from finetune_app.training.optimizer_trial import state_elements

_MEGABYTES_PER_ELEMENT = 4 / 1e6


def show_plan(config: Config, ranks: int | None) -> None:
    gpus = torch.cuda.device_count()
    ranks = ranks or max(1, gpus)
    device = torch.device("cuda" if gpus else "cpu")
    strategy = choose_strategy(config, World(size=ranks, local_size=ranks, device=device))
    if not config.model.weights:  # a plan needs no download
        config = replace(config, model=replace(config.model, pretrained=False))
    job = prepare_job(config, strategy, World(device=device))
    check_batch(job, ranks)

    show_data(job.dataset)
    terminal.say(
        f"{job.backbone.architecture.name} at {job.dataset.preprocessing.image_size} px on {ranks} "
        f"rank(s) with {strategy.name} in {job.precision}; {job.sampler.steps_per_epoch} steps "
        f"of {job.sampler.batch_size} images an epoch."
    )
    terminal.show_table(
        ["Stage", "Parameters", "Modules"],
        [[s.name, f"{sum(s.parameters.values()):,}", ", ".join(s.modules)] for s in job.stages],
    )
    total = sum(sum(stage.parameters.values()) for stage in job.stages)
    for phase, span in zip(job.schedule.phases, job.schedule.spans(), strict=True):
        _show_phase(job, phase, span, total)

    units = choose_units(job.backbone.module, job.stages, job.layout.blocks, config.wrap)
    units["(root)"] = total - sum(units.values())
    unused = "" if strategy.is_fsdp else f", which {strategy.name} does not use"
    terminal.say(f"FSDP units under wrap={config.wrap.policy}{unused}:")
    terminal.show_table(["Unit", "Parameters"], [[name, f"{n:,}"] for name, n in units.items()])
    for warning in warnings_for(job):
        terminal.say(f"Warning: {warning}")


def _show_phase(job: Job, phase: Phase, span: range, total: int) -> None:
    record = job.schedule.open_record(phase, span.start)
    length = f"{len(span)} steps ({len(span) / job.sampler.steps_per_epoch:.3g} epochs)"
    if phase.config.patience:
        length = f"until {phase.config.patience} validation(s) bring no gain, at most {length}"
    per_rank = _MEGABYTES_PER_ELEMENT / job.strategy.shard_size
    gradients = record.trainable_parameters * per_rank
    states = gradients * state_elements(phase.optim)
    rates = ", ".join(f"{group.stage} {group.peak_lr:.2g}" for group in phase.groups)
    terminal.say(
        f"Phase {phase.index}, {phase.name}: {length}\n"
        f"  trains {', '.join(record.stages)}: {record.trainable_parameters:,} of {total:,} "
        "parameters\n"
        f"  peak learning rates: {rates}\n"
        f"  memory per rank, without activations: {total * per_rank:.1f} MB parameters, "
        f"{gradients:.1f} MB gradients, {states:.1f} MB optimizer\n"
        f"  trunk cache {job.trunk_plans[phase.index].why}\n"
    )
