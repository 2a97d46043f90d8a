"""Put a plan's model on an engine, and connect the parts of a Trainer."""

import time
from dataclasses import asdict, dataclass, field, replace

import torch

from finetune_app.auto.planner import choose_planner
from finetune_app.auto.trials import Trials
from finetune_app.core import hardware
from finetune_app.core.config import Config
from finetune_app.core.files import read_record
from finetune_app.core.run_folder import RunFolder
from finetune_app.core.secrets import hidden
from finetune_app.core.world import World
from finetune_app.data.dataset import Dataset
from finetune_app.data.samples import TRAIN, VALIDATION
from finetune_app.data.split import FOLD
from finetune_app.engines.engine import Engine
from finetune_app.models.backbone import Backbone, load_start
from finetune_app.models.stages import parameter_sizes
from finetune_app.run.plan import Launch, Plan, build_schedule, laid_out
from finetune_app.tracking.console import ConsoleSink, FoldConsoleSink
from finetune_app.tracking.recorder import Recorder, Sink
from finetune_app.tracking.wandb_sink import WandbSink, run_id_or
from finetune_app.training.checkpoint import Checkpointer, RunState
from finetune_app.training.evaluator import Evaluator
from finetune_app.training.events import TrainingEvents
from finetune_app.training.parts import PhaseParts
from finetune_app.training.planner import DecisionLog
from finetune_app.training.schedule import Schedule, TrunkPlan
from finetune_app.training.trainer import Trainer
from finetune_app.training.trunk_cache import ImageViews, TrunkCache
from finetune_app.training.trunk_plan import CutFinder, TrunkPlanner, gpu_cache_bytes


@dataclass(frozen=True)
class Setup:
    """A plan with its model on an engine. A fold has its own plan, schedule and deadline."""

    plan: Plan
    launch: Launch
    backbone: Backbone
    schedule: Schedule
    engine: Engine
    precision: str
    cuts: CutFinder
    cached_by_folds: list[TrunkPlan] = field(default_factory=list)
    # What novelty has read from each image's pixels, so that folds need not read it again.
    pixel_statistics: dict[int, torch.Tensor] = field(default_factory=dict)


def set_up(plan: Plan, folder: RunFolder, launch: Launch) -> Setup:
    """Every rank maps the stored starting weights, and wraps the model for the engine."""
    config = plan.config
    world = launch.world
    # Rank 0 did the downloads, which do not count, and the nodes' clocks need not agree.
    elapsed = world.on_main(lambda: time.time() - launch.deadline.started)
    launch.deadline.started = time.time() - elapsed

    backbone = load_start(folder.start, config.model)
    schedule = laid_out(build_schedule(config, backbone, launch.strategy), plan)
    hardware.tune_allocator(sum(parameter_sizes(schedule.stages).values()))
    shorter_side = min(plan.dataset.preprocessing.input_size)
    precision = hardware.choose_precision(config.precision, world, shorter_side)
    engine = Engine(backbone.module, backbone.layout, launch.strategy, config, world, precision)
    cuts = CutFinder(backbone.module, backbone.layout.stages, backbone.probe)
    return Setup(plan, launch, backbone, schedule, engine, precision, cuts)


def assemble_trainer(
    setup: Setup,
    state: RunState,
    folder: RunFolder,
    recorder: Recorder,
    decisions: DecisionLog,
    repeats: float = 0.0,
) -> Trainer:
    """`repeats` counts the later trainings like this one that the deadline must also cover."""
    config = setup.plan.config
    launch = setup.launch
    parts = _phase_parts(setup)
    trials = Trials(parts, state.progress, launch.deadline, setup.cached_by_folds, repeats)
    return Trainer(
        config=config,
        parts=parts,
        state=state,
        schedule=setup.schedule,
        planner=choose_planner(config, trials),
        decisions=decisions,
        events=TrainingEvents(recorder, state.progress, config, parts.sampler.batch_size),
        checkpointer=Checkpointer(
            config.checkpoint, folder.checkpoints, setup.engine, state, recorder, launch.world
        ),
        deadline=launch.deadline,
    )


def _phase_parts(setup: Setup) -> PhaseParts:
    plan = setup.plan
    config = plan.config
    world = setup.launch.world
    sampler = plan.sampler
    learned = plan.learned_dataset

    scoring_precision = hardware.scoring_precision(setup.precision, world.device)
    if FOLD in plan.dataset.splits:  # it is scored on the activations that other folds train on
        scoring_precision = setup.precision
    evaluator = Evaluator(
        engine=setup.engine,
        dataset=plan.dataset,
        task=plan.task,
        batch_size=sampler.batch_size // config.train.accumulate,
        precision=scoring_precision,
        training_precision=setup.precision,
        world=world,
        head_layer=setup.backbone.probe.head[-1],
        gone=plan.gone,
        names=plan.update.names if plan.update else None,
    )

    # A fitted head and folds both need every image as it is, so that pass is also the first view.
    first_phase = setup.schedule.phases[0]
    first_is_plain = first_phase.solves or first_phase.refits_head or bool(config.data.folds)
    views = ImageViews(learned, config.augment, config.seed, world.device, first_is_plain)
    trunk = TrunkCache(
        engine=setup.engine,
        views=views,
        cache=plan.cache,
        architecture=setup.backbone.architecture,
        precision=setup.precision,
        validation_precision=scoring_precision,
        world=world,
        known=plan.known_features,
    )
    gpu = gpu_cache_bytes(world)
    return PhaseParts(
        engine=setup.engine,
        backbone=setup.backbone,
        dataset=learned,
        sampler=sampler,
        task=plan.distillation.loss if plan.distillation else plan.task,
        evaluator=evaluator,
        trunk=trunk,
        trunk_planner=TrunkPlanner(config, _as_cached(learned), setup.cuts, gpu),
        config=config.train,
        precision=setup.precision,
        seed=config.seed,
        world=world,
    )


def _as_cached(dataset: Dataset) -> Dataset:
    """With folds, every image is cached in each view, and none apart for validation."""
    if not dataset.folds.any():
        return dataset
    pool_name, _ = dataset.stored_with(TRAIN)
    pool = dataset.splits[pool_name]
    return replace(dataset, splits=dataset.splits | {TRAIN: pool, VALIDATION: pool[:0]})


class Trackers:
    """Where the events of a run and of its folds go. Only rank 0 records any."""

    def __init__(self, config: Config, folder: RunFolder, world: World) -> None:
        self._config = config
        self._folder = folder
        self._world = world
        self._wandb: WandbSink | None = None

    def run_recorder(self) -> Recorder:
        if not self._world.is_main:
            return Recorder()
        config = self._config
        sinks: list[Sink] = []
        if config.tracker.name == "wandb":
            run_id = run_id_or(read_record(self._folder.identity)["id"])
            settings = hidden(asdict(config))
            has_folds = bool(config.data.folds)
            self._wandb = WandbSink(config.tracker, self._folder, run_id, settings, has_folds)
            sinks.append(self._wandb)
        return Recorder(self._folder, [*sinks, ConsoleSink(self._folder)])

    def fold_recorder(self, number: int) -> Recorder:
        if not self._world.is_main:
            return Recorder()
        folder = self._folder.fold(number)
        folder.path.mkdir(parents=True, exist_ok=True)
        sinks = self._wandb.fold(number) if self._wandb else []
        console = FoldConsoleSink(folder, f"Fold {number} of {self._config.data.folds}")
        return Recorder(folder, [*sinks, console])
