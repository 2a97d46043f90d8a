"""From a request to a plan, with every check that can come before the first step.

A key that the user left open is None or `auto` in the request, and `resolve` fills it in. A value
that the user typed is never changed.
"""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from finetune_app.auto.search import SearchResult, entries, search_model
from finetune_app.core import hardware
from finetune_app.core.cache import Cache
from finetune_app.core.config import DEFAULT_BATCH_SIZE, Config, ModelConfig
from finetune_app.core.deadline import Deadline
from finetune_app.core.errors import UserError, counted
from finetune_app.core.migrate import read_configs
from finetune_app.core.run_folder import RunFolder
from finetune_app.core.world import World
from finetune_app.data.batches import Sampler
from finetune_app.data.dataset import Dataset, decodes_lazily, load_dataset
from finetune_app.data.images.choose_preprocessing import choose_bands, choose_preprocessing
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.data.look_alikes import Earlier
from finetune_app.data.samples import TRAIN, Source
from finetune_app.data.sources import open_source
from finetune_app.data.split import pooled
from finetune_app.data.transforms import ImageTransforms
from finetune_app.engines.strategy import Strategy
from finetune_app.extras.distill.student import Distillation, prepare_distillation
from finetune_app.extras.distill.without_labels import labelled_by_teacher
from finetune_app.models.backbone import Backbone, load_start
from finetune_app.models.build import download_weights, new_backbone, resolve_head_type
from finetune_app.models.embedder import NETWORK, SmallEmbedder, embedder_side, embedder_weights
from finetune_app.models.for_updates import GoneImages
from finetune_app.models.heads.kinds import head_class
from finetune_app.models.origin import model_keys_for_weights, model_path, read_origin
from finetune_app.models.probe import updatable_norms
from finetune_app.run import parents
from finetune_app.run.update import Update, open_update
from finetune_app.tasks.registry import create_task, task_type
from finetune_app.tasks.task import Task
from finetune_app.training.head_fit import fittable_parameters
from finetune_app.training.optimizer import check_optimizer
from finetune_app.training.phases import phase_configs
from finetune_app.training.planner import Decision
from finetune_app.training.schedule import Schedule
from finetune_app.training.trunk_cache import KnownFeatures

Values = dict[str, Any]  # by their dotted keys

_NO_SEARCH = SearchResult({}, [], [])
_NO_EMBEDDER = (
    f"The weights of timm/{NETWORK} are not at hand, so only mirrored or recoloured copies are "
    "found as look-alikes. Other shots of one object may lie on both sides of the split. A run "
    f"downloads the weights where it can, as does `hf download timm/{NETWORK}`."
)


@dataclass(frozen=True)
class Plan:
    """What a run trains, and on what. It is the same on all ranks."""

    config: Config  # the request, with no key left open
    dataset: Dataset
    task: Task
    cache: Cache
    distillation: Distillation | None = None
    decisions: list[Decision] = field(default_factory=list)  # that this launch has measured
    known_features: KnownFeatures | None = None  # from its search
    update: Update | None = None
    gone: GoneImages | None = None  # the old images of an update, where it does without them

    @property
    def learned_dataset(self) -> Dataset:
        """What the steps learn: the labels, or a teacher's soft targets."""
        return self.distillation.dataset if self.distillation else self.dataset

    @property
    def sampler(self) -> Sampler:
        assert self.config.data.batch_size
        count = len(self.learned_dataset.splits[TRAIN])
        return Sampler(count, self.config.data.batch_size, self.config.seed)


class StoredPlan(NamedTuple):
    """What an earlier launch has settled, for a run that resumes."""

    folder: RunFolder
    values: Values
    has_start: bool  # whether its starting weights are in use


@dataclass(frozen=True)
class Launch:
    """The circumstances under which a request is resolved."""

    world: World
    ranks: int  # that will train. A preview runs in one process, and plans for more
    strategy: Strategy
    deadline: Deadline
    stored: StoredPlan | None = None
    is_preview: bool = False  # nothing is downloaded or measured, and few images are decoded
    update: Update | None = None


def open_data(
    request: Config,
    world: World,
    resumed: RunFolder | None = None,
    deadline: Deadline | None = None,
) -> tuple[Source, Update | None]:
    """The images of a run. Those of an update depend on the model that it updates.

    Only a launch has a `deadline`.
    """
    if request.model.update:
        update = open_update(request, world, resumed)
        return update.source, update
    if not request.has_no_labels:
        return open_labelled_source(request, world), None
    if not deadline:
        raise UserError("Without data.root, the labels come from the teacher, which no plan runs.")
    if resumed:
        count = world.on_main(lambda: read_configs(resumed).plan.distill.images)
        request = request.with_values({"distill.images": count})
    return labelled_by_teacher(request, deadline, world), None


def open_labelled_source(request: Config, world: World) -> Source:
    try:
        return open_source(request, world, task_type(request.task.name).label_kind)
    except MemoryError as error:
        place = request.data.labels or request.data.name or request.data.root
        raise UserError(
            f"The labels in {place} are too large for this machine's memory."
        ) from error


def resolve(request: Config, source: Source, launch: Launch) -> tuple[Plan, Backbone | None]:
    """All ranks call it and get the plan. Rank 0 alone builds the backbone, and gets it."""
    world = launch.world
    searched = _NO_SEARCH
    if launch.update:
        request = request.with_values(launch.update.values)
    if launch.stored:
        config = request.with_values(launch.stored.values)
    else:
        config, searched = _choose_model(request, source, launch)

    # As for a huge model, until the size is known: the heap would keep gaps as large as it.
    hardware.tune_allocator(sys.maxsize)
    plan, backbone = _plan_for_model(config, source, launch)
    knows_its_held_out = launch.update and len(launch.update.parent.history.held_out_marks)
    if not (launch.stored or knows_its_held_out):
        earlier_parents = world.on_main(lambda: parents.before_refit(config, plan.dataset))
        if earlier_parents:
            plan, backbone = _plan_for_model(config.with_values(earlier_parents), source, launch)
            plan.dataset.notes.extend(map(parents.BEFORE_REFIT.format, earlier_parents))
    plan = replace(plan, decisions=searched.decisions, known_features=searched.features)

    if config.distill.teacher and not launch.is_preview:
        plan = _add_teacher(plan, request, launch)

    def check_on_main() -> None:
        assert backbone
        check_batch_size(plan, backbone, launch.ranks)

    world.on_main(check_on_main)
    return plan, backbone


def build_schedule(config: Config, backbone: Backbone, strategy: Strategy) -> Schedule:
    """Needs no data, so that a typo shows at once. `laid_out` then gives it its epochs."""
    thaw = config.thaw
    if config.data.folds:
        thaw = replace(thaw, least_gain=None)  # a fold's own labels must not steer its training
    stages = backbone.layout.stages
    phases = phase_configs(thaw, stages)
    fits_head = thaw.planner == "auto" or any(
        phase.solve != "false" or phase.refit_head for phase in phases
    )
    # A BatchNorm that keeps updating would move the features from under a fitted head.
    can_fit = config.train.update_batchnorm != "all"
    head = fittable_parameters(backbone) if fits_head and can_fit else ()
    schedule = Schedule(thaw, phases, config.optim, stages, head)
    for phase in schedule.phases:
        check_optimizer(phase.optim, sharded=strategy.shards_parameters)
    return schedule


def laid_out(schedule: Schedule, plan: Plan) -> Schedule:
    return replace(
        schedule,
        steps_per_epoch=plan.sampler.steps_per_epoch,
        validation_epochs=plan.config.train.validate_every_epochs,
    )


def check_batch_size(plan: Plan, backbone: Backbone, ranks: int) -> None:
    batch_size = plan.sampler.batch_size
    train = plan.config.train
    parts = ranks * train.accumulate
    minimum = 2 if updatable_norms(backbone.probe, train.update_batchnorm) else 1
    if batch_size < minimum * parts:
        raise UserError(
            f"A batch of {counted(batch_size, 'image')} is too small: this model needs {minimum} "
            f"in each of {counted(parts, 'part')}, one for every rank and train.accumulate step. "
            "data.batch_size counts all ranks, and cannot exceed the training split."
        )


# First the model and the image size, from the request or from a search.


def _choose_model(request: Config, source: Source, launch: Launch) -> tuple[Config, SearchResult]:
    world = launch.world
    precision = hardware.choose_precision(request.precision, world)
    # Where two of these set one key, the later one wins.
    task_augmentation = task_type(request.task.name).augmentation_for(source.classes)
    config = request.with_values(_open_augment_keys(request, task_augmentation))
    config = config.with_values(_head_augmentation(request, request.model))
    if request.distill.teacher:  # a student learns the answer for the plain image from every view
        config = config.with_values(_open_augment_keys(request, {"policy": "none"}))
    if request.has_no_labels and request.train.select == "loss":
        # The experiment's choice suits soft targets. On hard ones the loss rises as a model gains.
        config = config.with_values({"train.select": "auto"})
    config = config.with_values(model_keys_for_weights(request.model))
    config = config.with_values(_band_values(request, source, world))
    if not config.needs_search:
        return config.with_values({"search.image_sizes": []}), _NO_SEARCH  # as the plan then shows
    if launch.is_preview:
        first_candidate = entries(config)[0].model
        return config.with_values({"model": first_candidate}), _NO_SEARCH

    images = pooled(source) if config.data.folds else source
    searched = world.on_main(
        lambda: search_model(request, config, images, launch.deadline, precision, world)
    )
    source.warnings.extend(searched.warnings)
    config = config.with_values(searched.values)
    return config.with_values(_head_augmentation(request, config.model)), searched


def _open_augment_keys(request: Config, values: Mapping[str, Any]) -> Values:
    return {
        f"augment.{key}": value
        for key, value in values.items()
        if getattr(request.augment, key) == "auto"
    }


def _head_augmentation(request: Config, model: ModelConfig) -> Values:
    return _open_augment_keys(request, head_class(resolve_head_type(model)).augmentation)


def _band_values(request: Config, source: Source, world: World) -> Values:
    """The bands of the images that the backbone is built for."""
    weights = request.model.weights
    of_weights = None
    if weights:
        of_weights = world.on_main(lambda: read_origin(model_path(weights)).preprocessing)
    bands = choose_bands(source, request, world, of_weights)
    values: Values = {"data.bands": bands}
    if bands:  # a band's level is a measurement, which a change of brightness would drown
        values |= _open_augment_keys(request, {"jitter": 0.0, "policy": "none"})
    return values


# Then what follows from that model, and from the images as it takes them.


def _plan_for_model(config: Config, source: Source, launch: Launch) -> tuple[Plan, Backbone | None]:
    world = launch.world
    backbone = None

    def build_on_main() -> tuple[Config, Preprocessing, int]:
        nonlocal backbone  # it is too large to send to the other ranks
        backbone = _open_backbone(config, source, launch)
        resolved = config.with_values(_backbone_values(config, backbone))
        schedule = build_schedule(resolved, backbone, launch.strategy)  # for its checks
        if source.inherited_classes and not schedule.phases[0].solves:
            raise UserError(
                "Some of the model's classes have few images here or none, so an update can only "
                "fit its head directly. Drop the settings of thaw, model and "
                "train.update_batchnorm."
            )
        ImageTransforms(config.augment, backbone.preprocessing, config.seed).check()
        size = hardware.count_parameters(backbone.module)
        return resolved, backbone.preprocessing, size

    config, expected, parameter_count = world.on_main(build_on_main)
    hardware.tune_allocator(parameter_count)

    cache = Cache(config.cache.dir, config.cache.max_gb, world)
    dataset = _load_dataset(config, source, expected, cache, launch)
    train_targets = dataset.targets[dataset.splits[TRAIN]]
    gone = None
    if update := launch.update:
        update.check_preprocessing(dataset.preprocessing)
        gone = world.on_main(lambda: update.gone_images(dataset.source))
    if gone:
        train_targets = np.concatenate([train_targets, gone.train.targets])
    task_config = config
    conventions = source.conventions
    if update and source.labels.headers(source.classes):
        # Later files are read by the names of all of its outputs, not of this file's alone.
        task_config = config.with_values({"data.label_column": None})
        conventions = replace(conventions, label_column=None)
    task = create_task(task_config, dataset.classes, train_targets, conventions)
    if config.thaw.monitor != "select":
        task.check_metric("thaw.monitor", config.thaw.monitor)

    preprocessing = dataset.preprocessing
    head = head_class(resolve_head_type(config.model))
    default_batch_size = head.batch_size(DEFAULT_BATCH_SIZE, preprocessing, launch.ranks)
    values = {
        "data.batch_size": config.data.batch_size or default_batch_size,
        "data.fraction": config.data.fraction or 1.0,
        "data.fit": preprocessing.fit,
        "data.value_range": preprocessing.to_record()["value_range"],
        "train.update_batchnorm": config.train.update_batchnorm or "thawed",
        "train.select": task.select,
        "train.class_weights": task.class_weights,
    }
    plan = Plan(config.with_values(values), dataset, task, cache, update=update, gone=gone)
    return plan, backbone


def _open_backbone(config: Config, source: Source, launch: Launch) -> Backbone:
    if launch.stored and launch.stored.has_start:
        return load_start(launch.stored.folder.start, config.model)
    if launch.deadline.minutes:
        with launch.deadline.paused():
            download_weights(config.model)
    return new_backbone(config, source.classes, download=not launch.is_preview)


def _backbone_values(config: Config, backbone: Backbone) -> Values:
    depth_decay = config.thaw.depth_decay
    if depth_decay == "auto":
        depth_decay = backbone.depth_decay
    values = {"thaw.depth_decay": depth_decay}
    if config.optim.get("lr") == "auto":
        # Under less decay than the recipe's, this keeps the rate of the middle stages.
        scale = min(1, backbone.depth_decay / depth_decay) ** 0.5
        values["optim.lr"] = backbone.learning_rate * scale
    return values | _open_augment_keys(config, {"policy": backbone.augment_policy})


def _load_dataset(
    config: Config, source: Source, expected: Preprocessing, cache: Cache, launch: Launch
) -> Dataset:
    """`expected` is the preprocessing that the backbone was trained with."""
    world = launch.world
    stored = launch.stored
    # A copy, as this may run twice and adds to its notes.
    source = replace(source, notes=list(source.notes), warnings=list(source.warnings))
    weights = None
    if config.data.group_look_alikes and not decodes_lazily(source, config):
        with launch.deadline.paused():
            weights = world.on_main(lambda: embedder_weights(not launch.is_preview))
    if stored:
        earlier = world.on_main(lambda: parents.read_earlier(stored.folder, config, source))
    else:
        seen = world.on_main(lambda: parents.seen_by_parents(config))
        earlier = Earlier(launch.update.without_held_out(seen) if launch.update else seen)

    preprocessing = choose_preprocessing(source, expected, config, world)
    embedder = None
    if weights:
        side = world.on_main(lambda: embedder_side(source, preprocessing))
        embedder = SmallEmbedder(weights, side, world.device)
    dataset = load_dataset(
        source, preprocessing, config, cache, world, launch.is_preview, embedder, earlier
    )
    has_look_alikes = embedder is not None or earlier.look_alikes is not None
    if config.data.group_look_alikes and dataset.checks and not has_look_alikes:
        dataset.warnings.append(_NO_EMBEDDER)
    return dataset


def _add_teacher(plan: Plan, request: Config, launch: Launch) -> Plan:
    distillation = prepare_distillation(
        plan.config,
        plan.dataset,
        plan.task,
        plan.cache,
        launch.deadline,
        launch.world,
        requested_augment=None if launch.stored else request.augment,
    )
    return replace(
        plan,
        config=plan.config.with_values(distillation.values | {"train.refit": "false"}),
        distillation=distillation,
        decisions=plan.decisions + distillation.decisions,
    )
