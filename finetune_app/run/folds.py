"""`data.folds`: train a model for each fold, before the one that learns from them all.

No fold's labels steer the model that scores it. A schedule that follows scores gets a validation
split from the other folds. Any other runs to its end, and its last weights count.
"""

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

from finetune_app.checkpoint.contents import load_checkpoint
from finetune_app.checkpoint.decisions import DecisionLog
from finetune_app.checkpoint.state import RunState
from finetune_app.checkpoint.store import CheckpointStore, set_aside
from finetune_app.config import PhaseConfig
from finetune_app.data.sampler import Sampler
from finetune_app.data.samples import TRAIN
from finetune_app.engines.engine import Engine
from finetune_app.run import prepare
from finetune_app.run.assemble import Setup, assemble_trainer
from finetune_app.run.fold_search import larger_side
from finetune_app.run.out_of_fold import OutOfFold, predict_fold
from finetune_app.run.recipe import Committed, Replay, follows_scores, path_to_best
from finetune_app.run.results import best_model
from finetune_app.runtime import terminal
from finetune_app.runtime.budget import Budget
from finetune_app.runtime.errors import Interrupted, UserError
from finetune_app.runtime.files import FORMAT_VERSION, read_record, write_record
from finetune_app.runtime.run_folder import RunFolder
from finetune_app.runtime.world import World
from finetune_app.tasks.registry import create_task
from finetune_app.thaw.fit_to_time import BudgetPlanner
from finetune_app.thaw.planner import Decision, FixedPlanner
from finetune_app.thaw.progress import TrunkPlan
from finetune_app.tracking.recorder import Recorder
from finetune_app.training.trainer import Trainer

# The shipped model comes last, so it would pay for every estimate that was too low.
_SHIPPED_MARGIN = 1.1
_CURVE_POINTS = 8  # validations that steer nothing only draw a curve, and could cost a third

Record = dict[str, Any]


class CrossValidation:
    """All ranks call it. `set_up_rival` is given where the search chose two models."""

    def __init__(
        self,
        setup: Setup,
        set_up_rival: Callable[[], Setup] | None,
        folder: RunFolder,
        open_recorder: Callable[[int], Recorder],
        budget: Budget,
        world: World,
    ) -> None:
        self._setup, self._set_up_rival, self._folder = setup, set_up_rival, folder
        self._open_recorder, self._budget, self._world = open_recorder, budget, world
        count = setup.job.config.data.folds or 0
        self._numbers = range(1, count + 1)
        self._rivals = larger_side(count) if set_up_rival else range(0)
        self._steered = follows_scores(setup.schedule)
        self._records: dict[int, Record] = {}
        for number in self._numbers:  # for its checks
            self._job(setup, number)

    def run(self, shipped: Trainer) -> OutOfFold:
        """Train the folds that are not done, and tell `shipped` how to train after them."""
        for number in self._numbers:
            self._records[number] = record = self._fold(number)
            if number not in self._rivals:
                self._setup.filled.extend(TrunkPlan(**plan) for plan in record["trunk_plans"])
            elif number == self._rivals[-1]:
                vars(self).pop("_rival", None)  # its memory

        own = [number for number in self._numbers if number not in self._rivals]
        typical = sorted(own, key=lambda number: self._records[number]["step"])[len(own) // 2]
        minutes, record = self._budget.minutes, self._records[typical]
        planner = Committed(BudgetPlanner(shipped.trials, minutes)) if minutes else FixedPlanner()
        shipped.planner = Replay(self._recipe(typical), planner) if self._steered else planner
        # A body that has thawed gives other distances than a frozen one.
        alike = [n for n in own if self._records[n]["is_fitted_head"] == record["is_fitted_head"]]
        found = OutOfFold.read(self._folder, self._setup.job, self._records, alike, self._world)
        shipped.events.record("cross_validation", folds=list(map(_scores, self._records.values())))
        if self._world.is_main:
            terminal.say(f"The shipped model learns from all {len(found.indices):,} images.")
        return found

    def _recipe(self, number: int) -> Decision:
        evidence = [
            {"fold": n, "steps": record["steps"], "best_step": record["step"]}
            for n, record in self._records.items()
        ]
        reason = "It has no images to validate on, and that fold's best step is the median."
        phases = [PhaseConfig(**phase) for phase in self._records[number]["recipe"]]
        question = "How does the shipped model train?"
        return Decision(question, f"As fold {number} did", reason, evidence, phases)

    @cached_property
    def _rival(self) -> Setup:
        assert self._set_up_rival
        rival = self._set_up_rival()
        for record in self._records.values():
            rival.filled.extend(TrunkPlan(**plan) for plan in record["trunk_plans"])
        return rival

    def _job(self, setup: Setup, number: int) -> prepare.Job:
        config, seed = setup.job.config, setup.job.config.seed
        fraction = config.data.validation_fraction if self._steered else 0.0
        dataset = setup.job.dataset.fold(number, fraction, seed)
        sampler = Sampler(len(dataset.splits[TRAIN]), config.data.batch_size, seed)
        job = replace(setup.job, dataset=dataset, sampler=sampler)
        # Class weights and a measurement's scale must not come from the labels that it holds out.
        with suppress(UserError):  # unless a column has just one value without them
            targets = dataset.targets[dataset.splits[TRAIN]]
            job = replace(job, task=create_task(config, dataset.classes, targets))
        prepare.check_batch(job, setup.backbone, self._world.size)
        return job

    def _fold(self, number: int) -> Record:
        folder, world = self._folder.fold(number), self._world
        record = world.on_main(lambda: folder.summary.exists() and read_record(folder.summary))
        recorder = self._open_recorder(number)
        ended: Record = {"status": "failed", "steps": 0, "seconds": 0.0, "validation": None}
        try:
            if not record:
                setup = self._rival if number in self._rivals else self._setup
                with _from_the_start(setup.engine):
                    record = self._train(setup, number, recorder)
                world.on_main(lambda: write_record(folder.summary, record))
            ended = record
        except Interrupted:
            ended["status"] = "interrupted"
            raise
        finally:
            recorder.close(ended)
        world.on_main(lambda: shutil.rmtree(folder.checkpoints, ignore_errors=True))
        return record

    def _train(self, setup: Setup, number: int, recorder: Recorder) -> Record:
        folder, world, job = self._folder.fold(number), self._world, self._job(setup, number)
        checkpoint, damaged = world.on_main(CheckpointStore(folder.checkpoints).newest_sound)
        state, optimizer, events = RunState(), None, 0
        if checkpoint:
            state, optimizer, events = load_checkpoint(checkpoint, setup.engine, world)
        world.on_main(lambda: list(map(set_aside, damaged)))
        recorder.record(
            "resume" if checkpoint else "start",
            state.progress.step,
            format_version=FORMAT_VERSION,
            checkpoint_events=events,
            seconds_used=self._budget.seconds_used(),
        )
        growth = len(setup.job.dataset.splits[TRAIN]) / len(job.dataset.splits[TRAIN])
        repeats, budget = self._share_of_time(number, growth)
        schedule = prepare.laid_out(setup.schedule, job)
        if not self._steered:
            epochs = schedule.spans()[-1].stop / schedule.steps_per_epoch / _CURVE_POINTS
            schedule = replace(schedule, validation_epochs=max(schedule.validation_epochs, epochs))
        trainer = assemble_trainer(
            replace(setup, job=job, schedule=schedule),
            *(state, folder, recorder, DecisionLog(folder.decisions, world), budget, world),
            repeats=repeats,
        )
        if self._records or self._rivals:
            trainer.planner = Committed(trainer.planner)
        trainer.run(optimizer)

        started, progress = time.perf_counter(), trainer.progress
        best = best_model(trainer)
        assert progress.best
        solves = trainer.schedule.phases[0].solves
        if self._steered and best.has_fitted_head:
            best.refit()
        # Distances fall as more images are clustered, so all folds take as many as the first.
        alike = [
            r for n, r in self._records.items() if (n in self._rivals) == (number in self._rivals)
        ]
        clustered = alike[0]["clustered"] if alike else None
        scores, clustered = predict_fold(best, setup, clustered, folder)
        # The first fit also fills the cache.
        fitting = progress.phases[0].seconds if solves and alike else 0.0

        def describe() -> Record:
            assert progress.best
            recipe = path_to_best(trainer.schedule, progress, folder.history(), growth)
            return {
                "status": "finished",
                "fold": number,
                "model": setup.backbone.architecture.name,
                "select": job.task.select,
                "metrics": list(job.task.metrics),
                "classes": [],
                "validation": scores,
                "test": None,
                "step": progress.best.step,
                "steps": progress.step,
                "seconds": sum(phase.seconds for phase in progress.phases),
                "unplanned_seconds": time.perf_counter() - started + fitting,
                "is_fitted_head": best.is_fitted_head,
                "clustered": clustered,
                "trunk_plans": [asdict(phase.trunk) for phase in progress.phases if phase.trunk],
                "recipe": list(map(asdict, recipe)),
            }

        return world.on_main(describe)

    def _share_of_time(self, number: int, growth: float) -> tuple[float, Budget]:
        """The trainings that follow this fold's on its backbone, and the budget for all of them."""
        later = len(self._numbers) - number + growth * _SHIPPED_MARGIN
        repeats = len(self._rivals) - number if number in self._rivals else later
        if not self._budget.minutes:
            return repeats, replace(self._budget)
        unplanned = self._records[number - 1]["unplanned_seconds"] if self._records else 0.0
        kept_back = unplanned * (later + 1)
        left = self._world.on_main(self._budget.seconds_left) - kept_back
        kept_back += max(0.0, left) * (later - repeats) / (later + 1)
        return repeats, replace(self._budget, used_before=self._budget.used_before + kept_back)


def _scores(record: Record) -> Record:
    return {"fold": record["fold"], **record["validation"]}


@contextmanager
def _from_the_start(engine: Engine) -> Iterator[None]:
    """The engine holds the starting weights as the block begins, and after it what it held."""
    trained, weights = engine.trained.copy(), engine.snapshot()
    weights |= engine.buffers.unpack(engine.buffers.packed())
    engine.load({})
    engine.trained = set()
    yield
    engine.load(weights)
    engine.trained = trained
