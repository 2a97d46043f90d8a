"""Connect a job, its backbone and its engine into a Trainer."""

import copy
import functools
from dataclasses import dataclass, field, replace

import numpy as np

from finetune_app.auto.planner import choose_planner
from finetune_app.auto.trials import TrialHistory, Trials
from finetune_app.core.deadline import Deadline
from finetune_app.core.hardware import scoring_precision
from finetune_app.core.run_folder import RunFolder
from finetune_app.core.world import World
from finetune_app.data.copies import Seen
from finetune_app.data.dataset import Dataset
from finetune_app.data.samples import SPLITS, TRAIN, VALIDATION
from finetune_app.data.sources.label_file import images_root
from finetune_app.data.split import FOLD
from finetune_app.engines.engine import Engine
from finetune_app.engines.shards import Tensors
from finetune_app.models.backbone import Backbone
from finetune_app.models.model_folder import write_model
from finetune_app.models.origin import CONFIG, read_origin
from finetune_app.run.prepare import Job
from finetune_app.run.results import PixelStatistics
from finetune_app.tasks.registry import stored_task
from finetune_app.tracking.recorder import Recorder
from finetune_app.train.checkpoint import Checkpointer, RunState
from finetune_app.train.evaluator import Evaluator
from finetune_app.train.events import TrainingEvents
from finetune_app.train.head_fit import rows_to_fit
from finetune_app.train.parts import PhaseParts
from finetune_app.train.planner import DecisionLog
from finetune_app.train.schedule import Schedule
from finetune_app.train.trainer import Trainer
from finetune_app.train.trunk_cache import ImageViews, TrunkCache
from finetune_app.train.trunk_plan import CutFinder, TrunkPlanner, gpu_costs


@dataclass(frozen=True)
class Setup:
    """A job with its model on an engine. A run's folds share all but the job and the schedule."""

    job: Job
    backbone: Backbone
    schedule: Schedule
    engine: Engine
    precision: str
    cuts: CutFinder
    pixels: PixelStatistics
    history: TrialHistory = field(default_factory=TrialHistory)


def assemble_trainer(
    setup: Setup,
    state: RunState,
    folder: RunFolder,
    recorder: Recorder,
    decisions: DecisionLog,
    budget: Deadline,
    world: World,
    repeats: float = 0.0,
) -> Trainer:
    """`repeats` counts the trainings like this one that `budget` must also cover."""
    job, backbone, schedule = setup.job, setup.backbone, setup.schedule
    engine, precision, cuts = setup.engine, setup.precision, setup.cuts
    config, dataset, task, batch_size = job.config, job.dataset, job.task, job.sampler.batch_size
    learned, loss = (job.lesson.dataset, job.lesson.loss) if job.lesson else (dataset, task)
    # A fold is scored on the activations that the other folds train on.
    is_fold = FOLD in dataset.splits
    scoring = precision if is_fold else scoring_precision(precision, world.device)
    # Folds score every image as it is, so one pass serves that and the first view.
    plain = schedule.phases[0].solves or bool(config.data.folds)
    views = ImageViews(learned, config.augment, config.seed, world.device, plain)

    @functools.lru_cache(1)
    def seen_after(steps: int | None, refitted: bool) -> Seen:
        rows = learned.splits[TRAIN]
        if steps is not None:
            fitted = rows_to_fit(len(rows)) if _fits_head(schedule) or refitted else rows[:0]
            rows = rows[np.union1d(job.sampler.drawn_in(steps), fitted)]
        if refitted:
            rows = np.concatenate([rows, dataset.splits[VALIDATION]])
        return learned.seen(rows, np.concatenate([dataset.splits[split] for split in SPLITS]))

    def seen_so_far() -> Seen:
        """A run without a full pass over its images may end before it has met them all."""
        steps = state.progress.step
        has_met_all = steps >= job.sampler.steps_per_epoch or backbone.has_patch_head
        return seen_after(steps if learned.is_lazy and not has_met_all else None, state.refitted)

    def publish(weights: Tensors, final: bool) -> None:
        # A run may stop at any time, so every model is calibrated as well as is known by then.
        fitted = task if final else copy.copy(task)
        if not final and task.keeps_logits and state.best_table is not None:
            fitted.calibrate(state.best_table.numpy(), dataset.targets[dataset.splits[VALIDATION]])
        elif not final and (folder.model / CONFIG).exists():
            fitted.scale = stored_task(read_origin(folder.model).task, dataset.classes).scale
        exported, record = fitted.export(weights, backbone.output_layers)
        seen = {**seen_so_far().to_arrays(), "root": config.data.root or ".", **state.novelty}
        seen["absolute_root"] = images_root(config.data)
        architecture, preprocessing = backbone.architecture, dataset.preprocessing
        write_model(
            folder.model, exported, architecture, preprocessing, dataset.classes, record, seen
        )

    trunk_planner = TrunkPlanner(
        config, _as_cached(learned), cuts, gpu_costs(backbone.module, world)
    )
    trunk = TrunkCache(engine, views, job.cache, backbone.architecture, precision, scoring, world)
    evaluator = Evaluator(
        engine, dataset, task, batch_size // config.train.accumulate, scoring, precision, world
    )
    parts = PhaseParts(
        engine,
        backbone,
        learned,
        job.sampler,
        loss,
        config.train,
        precision,
        config.seed,
        world,
        trunk_planner,
        trunk,
        evaluator,
    )
    trials = Trials(parts, state.progress, budget, setup.history, repeats)
    return Trainer(
        config=config,
        parts=parts,
        state=state,
        schedule=schedule,
        planner=choose_planner(config, trials),
        decisions=decisions,
        trunk_planner=trunk_planner,
        trunk=trunk,
        evaluator=evaluator,
        events=TrainingEvents(recorder, state.progress, config, batch_size),
        checkpointer=Checkpointer(
            config.checkpoint, folder, engine, state, recorder, None if is_fold else publish, world
        ),
        budget=budget,
    )


def _fits_head(schedule: Schedule) -> bool:
    return any(phase.solves or phase.refits_head for phase in schedule.phases)


def _as_cached(dataset: Dataset) -> Dataset:
    """With folds, every image is cached in each view, and none apart for validation."""
    if not dataset.folds.any():
        return dataset
    pool = dataset.splits[dataset.stored_with(TRAIN)[0]]
    return replace(dataset, splits=dataset.splits | {TRAIN: pool, VALIDATION: pool[:0]})
