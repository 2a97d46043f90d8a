"""From a config to a job, with every check that can come before the first step."""

from finetune_app.config import Config
from finetune_app.data.dataset import Dataset, load_dataset
from finetune_app.data.sampler import Sampler
from finetune_app.data.samples import SPLITS, TRAIN
from finetune_app.data.sources import class_names, open_source
from finetune_app.engines.strategy import Strategy
from finetune_app.models.build import build_backbone
from finetune_app.models.cuts import find_cuts
from finetune_app.models.layout import find_layout
from finetune_app.models.probe import probe_model
from finetune_app.runtime import hardware, terminal
from finetune_app.runtime.cache import Cache
from finetune_app.runtime.errors import UserError
from finetune_app.runtime.world import World
from finetune_app.thaw.phases import resolve_phases
from finetune_app.thaw.schedule import Schedule
from finetune_app.training.cache_plan import plan_trunks
from finetune_app.training.job import Job
from finetune_app.training.loss import class_weights
from finetune_app.training.modes import updatable_norms
from finetune_app.training.optimizer_trial import check_optimizer
from finetune_app.training.step import seed_everything

_MOST_CLASSES_LISTED = 40


def prepare_job(config: Config, strategy: Strategy, world: World) -> Job:
    hardware.tune(world, config.run.threads)
    precision = hardware.choose_precision(config.precision, world)
    source = open_source(config, world)
    classes = class_names(source.listing)

    # The model and the schedule come before decoding, so that a typo in them shows at once.
    seed_everything(config.seed, world.device)  # every rank must build the same new head
    backbone = build_backbone(config.model, len(classes), config.data.image_size)
    size = backbone.preprocessing.image_size
    probe = probe_model(backbone.module, size, len(classes))
    layout = find_layout(backbone.module, probe.calls, config.model.stages)
    phases = resolve_phases(config.thaw, config.optim, layout.stages)
    for phase in phases:
        check_optimizer(phase.optim, sharded=strategy.is_fsdp)

    cache = Cache(config.cache.dir, config.cache.max_gb, world)
    threads = config.data.workers or hardware.cores_per_rank(world)
    dataset = load_dataset(source, classes, backbone.preprocessing, config, cache, threads, world)
    class_weights(config.train, dataset.counts(TRAIN))
    sampler = Sampler(len(dataset.splits[TRAIN]), config.data.batch_size, config.seed)
    schedule = Schedule(
        config.thaw,
        phases,
        layout.stages,
        sampler.steps_per_epoch,
        config.train.validate_every_epochs,
    )
    cuts = find_cuts(backbone.module, layout.stages, probe)
    plans = plan_trunks(config, schedule, cuts, dataset)
    return Job(
        config=config,
        world=world,
        strategy=strategy,
        precision=precision,
        backbone=backbone,
        probe=probe,
        layout=layout,
        dataset=dataset,
        sampler=sampler,
        schedule=schedule,
        trunk_plans=plans,
        cache=cache,
    )


def check_batch(job: Job, ranks: int) -> None:
    batch_size, parts = job.sampler.batch_size, ranks * job.config.train.accumulate
    least = 2 if updatable_norms(job) else 1
    if batch_size < least * parts:
        raise UserError(
            f"A batch of {batch_size} image(s) is too small: this model needs {least} in each of "
            f"{parts} part(s), one for every rank and train.accumulate step. data.batch_size "
            "counts all ranks, and cannot exceed the training split."
        )


def warnings_for(job: Job) -> list[str]:
    return job.dataset.warnings + job.schedule.warnings(job.config.run.max_steps)


def show_data(dataset: Dataset) -> None:
    splits = [split for split in SPLITS if len(dataset.splits[split])]
    counts = [dataset.counts(split) for split in splits]
    rows = list(zip(dataset.classes, *counts, strict=True))
    rows.append((f"all {len(rows)} classes", *(column.sum() for column in counts)))
    if len(dataset.classes) > _MOST_CLASSES_LISTED:  # a table would scroll everything else away
        terminal.say(f"Images in {' / '.join(splits)}:")
        terminal.say(", ".join(f"{name} {'/'.join(map(str, found))}" for name, *found in rows))
    else:
        terminal.show_table(["Class", *(split.capitalize() for split in splits)], rows)
    if dataset.images.streams:
        terminal.say("The decoded images do not fit the cache, so they stream from their files.")
