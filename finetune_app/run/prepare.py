"""From a config to a job, with every check that can come before the first step."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from finetune_app.core.cache import Cache
from finetune_app.core.config import DEFAULT_BATCH_SIZE, Config, PhaseConfig, ThawConfig
from finetune_app.core.errors import UserError
from finetune_app.core.world import World
from finetune_app.data.dataset import Dataset, decodes_lazily, load_dataset
from finetune_app.data.images.fitting import choose_bands, choose_preprocessing
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.data.look_alikes import Earlier
from finetune_app.data.sampler import Sampler
from finetune_app.data.samples import TRAIN, VALIDATION, Source
from finetune_app.data.sources import open_source
from finetune_app.engines.strategy import Strategy, small_share_warnings
from finetune_app.extras.distill.student import Lesson
from finetune_app.models.backbone import Backbone
from finetune_app.models.build import head_kind
from finetune_app.models.embedder import (
    NETWORK,
    SmallEmbedder,
    Weights,
    embedder_side,
    embedder_weights,
)
from finetune_app.models.heads.kinds import is_local
from finetune_app.models.origin import backbone_of_weights, model_path, read_origin
from finetune_app.models.probe import updatable_norms
from finetune_app.tasks.registry import create_task, task_class
from finetune_app.tasks.task import Task
from finetune_app.train.head_fit import linear_head
from finetune_app.train.optimizer import check_optimizer
from finetune_app.train.phases import phase_configs
from finetune_app.train.schedule import Schedule

_NO_EMBEDDER = (
    f"The weights of timm/{NETWORK} are not at hand, so only mirrored or recoloured copies are "
    "found as look-alikes. Other shots of one object may lie on both sides of the split. A run "
    f"downloads the weights where it can, as does `hf download timm/{NETWORK}`."
)


@dataclass(frozen=True)
class Job:
    """The data of a run and what is to be learned from it. Only `run/` passes it around."""

    config: Config  # the plan
    dataset: Dataset
    task: Task
    sampler: Sampler
    cache: Cache
    lesson: Lesson | None = None  # what the steps learn, where a teacher sets it


def open_labelled_source(config: Config, world: World) -> Source:
    try:
        return open_source(config, world, task_class(config.task.name).label_kind)
    except MemoryError as error:
        named = config.data.labels or config.data.name or config.data.root
        raise UserError(
            f"The labels in {named} are too large for this machine's memory."
        ) from error


def implied_values(config: Config, classes: Sequence[str] = ()) -> dict[str, Any]:
    """The plan's values that follow from the task and from the starting weights."""
    safe = task_class(config.task.name).augmentation_for(classes)
    values = {f"augment.{k}": v for k, v in safe.items() if getattr(config.augment, k) == "auto"}
    return values | patch_values(config) | backbone_of_weights(config.model)


def patch_values(config: Config) -> dict[str, Any]:
    """A crop would cut off the very spot that the label is about."""
    whole = {"min_area": 1.0, "max_aspect": 1.0} if is_local(head_kind(config.model)) else {}
    return {f"augment.{k}": v for k, v in whole.items() if getattr(config.augment, k) == "auto"}


def band_values(config: Config, source: Source, world: World) -> dict[str, Any]:
    """The plan's values that follow from the images, and that a backbone is built for."""
    weights = config.model.weights
    known = (
        world.on_main(lambda: read_origin(model_path(weights)).preprocessing) if weights else None
    )
    bands = choose_bands(source, config, world, known)
    # A band's level is a measurement, which a change of brightness would drown.
    steady = bands and config.augment.jitter == "auto"
    return {"data.bands": bands} | ({"augment.jitter": 0.0} if steady else {})


def backbone_values(config: Config, backbone: Backbone) -> dict[str, Any]:
    """The plan's values that follow from the backbone."""
    values = {}
    if config.optim.get("lr") == "auto":
        values["optim.lr"] = backbone.learning_rate
    if config.thaw.depth_decay == "auto":
        values["thaw.depth_decay"] = backbone.depth_decay
    return values


def build_schedule(config: Config, backbone: Backbone, strategy: Strategy) -> Schedule:
    """Needs no data, so that a typo shows at once."""
    stages = backbone.layout.stages
    configs = phase_configs(config.thaw, stages)
    solves = any(phase.solve.lower() != "false" or phase.refit_head for phase in configs)
    solves |= config.thaw.planner == "auto"
    # A BatchNorm that keeps updating would move the features from under a fitted head.
    head = linear_head(backbone) if solves and config.train.update_batchnorm != "all" else []
    schedule = Schedule(config.thaw, configs, config.optim, stages, head)
    for phase in schedule.phases:
        check_optimizer(phase.optim, sharded=strategy.shards_parameters)
    return schedule


def look_alike_weights(
    config: Config, source: Source, world: World, download: bool = True
) -> Weights | None:
    """Those of the embedder, if the run has a use for them."""
    if not config.data.group_look_alikes or decodes_lazily(source, config):
        return None
    return world.on_main(lambda: embedder_weights(download))


def load_job(
    config: Config,
    source: Source,
    given: Preprocessing,
    world: World,
    quick: bool = False,
    weights: Weights | None = None,
    earlier: Earlier | None = None,
) -> Job:
    """Complete the plan with the values that follow from the data.

    `given` is the preprocessing that the backbone expects, and `quick` is for `finetune-app plan`.
    `weights` are from `look_alike_weights`.
    """
    cache = Cache(config.cache.dir, config.cache.max_gb, world)
    preprocessing = choose_preprocessing(source, given, config, world)
    embedder = None
    if weights:
        side = world.on_main(lambda: embedder_side(source, preprocessing))
        embedder = SmallEmbedder(weights, side, world.device)
    dataset = load_dataset(source, preprocessing, config, cache, world, quick, embedder, earlier)
    is_stored = earlier and earlier.look_alikes is not None
    if config.data.group_look_alikes and dataset.checks and not (weights or is_stored):
        dataset.warnings.append(_NO_EMBEDDER)
    task = create_task(
        config, dataset.classes, dataset.targets[dataset.splits[TRAIN]], source.conventions
    )
    if config.thaw.monitor != "select":
        task.check_metric("thaw.monitor", config.thaw.monitor)
    batch_size = config.data.batch_size or DEFAULT_BATCH_SIZE
    if not config.data.batch_size and is_local(head_kind(config.model)):
        batch_size = min(batch_size, world.size * max(2, preprocessing.at_once(batch_size) // 4))
    sampler = Sampler(len(dataset.splits[TRAIN]), batch_size, config.seed)
    values = {
        "data.batch_size": batch_size,
        "train.update_batchnorm": config.train.update_batchnorm or "thawed",
        "data.fit": preprocessing.fit,
        "data.value_range": preprocessing.to_record()["value_range"],
        "train.select": task.select,
        "train.class_weights": task.class_weights,
    }
    return Job(config.with_values(values), dataset, task, sampler, cache)


def laid_out(schedule: Schedule, job: Job) -> Schedule:
    epochs = job.config.train.validate_every_epochs
    return replace(schedule, steps_per_epoch=job.sampler.steps_per_epoch, validation_epochs=epochs)


def file_phases(thaw: ThawConfig, backbone: Backbone) -> list[PhaseConfig]:
    return phase_configs(thaw, backbone.layout.stages) if thaw.file else []


def check_batch(job: Job, backbone: Backbone, ranks: int) -> None:
    batch_size, train = job.sampler.batch_size, job.config.train
    parts = ranks * train.accumulate
    least = 2 if updatable_norms(backbone.probe, train.update_batchnorm) else 1
    if batch_size < least * parts:
        raise UserError(
            f"A batch of {batch_size} image(s) is too small: this model needs {least} in each of "
            f"{parts} part(s), one for every rank and train.accumulate step. data.batch_size "
            "counts all ranks, and cannot exceed the training split."
        )


def notes_for(job: Job, backbone: Backbone) -> list[str]:
    folds = job.config.data.folds
    turns = f"{folds} models are trained, each without one fold, and then the shipped one on all."
    return [*job.dataset.notes, *backbone.notes, *job.task.notes, *[turns] * bool(folds)]


def warnings_for(job: Job, backbone: Backbone, schedule: Schedule, world: World) -> list[str]:
    train = job.config.train
    norms_update = bool(updatable_norms(backbone.probe, train.update_batchnorm))
    return [
        *job.dataset.warnings,
        *backbone.warnings,
        *schedule.warnings(job.config.run.max_steps),
        *small_share_warnings(job.sampler.batch_size, train, norms_update, world),
    ]


def wants_refit(job: Job, backbone: Backbone, has_fitted_head: bool) -> bool:
    """Only from images that the run itself held out."""
    dataset, asked = job.dataset, job.config.train.refit.lower()
    held_out_here = not (
        dataset.source.splits[dataset.splits[VALIDATION]].any() or dataset.folds.any()
    )
    by_default = has_fitted_head and job.config.thaw.planner == "auto"
    wanted = asked == "true" or (asked == "auto" and by_default)
    return wanted and held_out_here and bool(linear_head(backbone))
