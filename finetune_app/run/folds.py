"""`data.folds`: train a model for each fold, before the one that learns from them all.

The first fold settles the plan: it alone looks at the clock, and if the schedule follows scores,
at a validation split from the other folds. The other folds and the shipped model repeat its steps,
so that the score is that of the model that ships.
"""

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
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
from finetune_app.run.out_of_fold import OutOfFold, predict_fold
from finetune_app.run.recipe import Committed, Replay, follows_scores, path_to_best, scaled
from finetune_app.run.results import best_model
from finetune_app.runtime import terminal
from finetune_app.runtime.budget import Budget
from finetune_app.runtime.errors import Interrupted, UserError
from finetune_app.runtime.files import FORMAT_VERSION, read_record, write_record
from finetune_app.runtime.run_folder import RunFolder
from finetune_app.runtime.world import World
from finetune_app.tasks.registry import create_task
from finetune_app.thaw.planner import Decision
from finetune_app.thaw.progress import TrunkPlan
from finetune_app.tracking.recorder import Recorder
from finetune_app.training.trainer import Trainer

# The trainings after the first cannot be shortened, and each is also saved and scored.
_REPEAT_MARGIN = 1.25
# Past this share of run.minutes, finishing the plan is worse than starting again on a shorter one.
_MOST_OVERRUN = 0.25
_CURVE_POINTS = 8  # validations that steer nothing only draw a curve, and could cost a third

_STARTING_AGAIN = (
    "The time left is far too short for the first fold's plan. All folds start again on a shorter "
    "one, which the shipped model will share."
)

Record = dict[str, Any]


class CrossValidation:
    """All ranks call it."""

    def __init__(
        self,
        setup: Setup,
        folder: RunFolder,
        open_recorder: Callable[[int], Recorder],
        budget: Budget,
        world: World,
    ) -> None:
        self._setup, self._folder, self._open_recorder = setup, folder, open_recorder
        self._budget, self._world = budget, world
        self._numbers = range(1, (setup.job.config.data.folds or 0) + 1)
        self._steered = follows_scores(setup.schedule)
        self._records: dict[int, Record] = {}
        self._is_second_try = False
        for number in self._numbers:  # for its checks
            self._job(number)

    def run(self, shipped: Trainer) -> OutOfFold:
        """Train the folds that are not done, and tell `shipped` how to train after them."""
        has_begun = bool(shipped.progress.phases)
        while len(self._records) < len(self._numbers):
            number = len(self._records) + 1
            self._records[number] = record = self._fold(number)
            self._setup.filled.extend(TrunkPlan(**plan) for plan in record["trunk_plans"])
            if not has_begun and self._world.on_main(self._is_far_too_late):
                shipped.events.record("warning", message=_STARTING_AGAIN)
                self._start_again()

        if not has_begun:
            shipped.decisions.made.pop(0, None)  # it may be of a plan that was given up
        _follow(shipped, self._plan("the shipped model", 1.0))
        found = OutOfFold.read(self._folder, self._setup.job, self._records, self._world)
        shipped.events.record("cross_validation", folds=list(map(_scores, self._records.values())))
        if self._world.is_main:
            count = len(self._setup.job.dataset.splits[TRAIN])
            terminal.say(f"The shipped model learns from all {count:,} images.")
        return found

    def _plan(self, who: str, share: float) -> Decision | None:
        """For a model with this share of all images. None if the schedule stands as given."""
        first = self._records[1]
        if not (self._steered or first.get("is_shortened", bool(self._budget.minutes))):
            return None
        phases = scaled([PhaseConfig(**phase) for phase in first["recipe"]], share)
        reason = "All folds and the shipped model share one plan, so that the score is its own."
        evidence = [{"fold": 1, "steps": first["steps"], "best_step": first["step"]}]
        return Decision(f"How does {who} train?", "As fold 1 did", reason, evidence, phases)

    def _is_far_too_late(self) -> bool:
        """As after a long stop. Only if the shortest plan would end much sooner than this one."""
        minutes, last = self._budget.minutes, self._records[len(self._records)]
        done = sum(self._folder.fold(number).summary.exists() for number in self._numbers)
        if not minutes or self._is_second_try or done > len(self._records):
            return False
        # The first fold's own seconds also hold its trials and the filling of caches.
        if len(self._records) == 1 or last["is_fitted_head"]:
            return False
        needed = (len(self._numbers) - done + 1) * (last["seconds"] + last["unplanned_seconds"])
        shortest = (len(self._numbers) + 1) * last["unplanned_seconds"]
        overrun = needed - self._budget.seconds_left()
        return bool(overrun > _MOST_OVERRUN * 60 * minutes and 2 * shortest < needed)

    def _start_again(self) -> None:
        def forget() -> None:
            for number in reversed(self._numbers):  # the plan goes last, should a kill come between
                self._folder.fold(number).forget_training()

        self._world.on_main(forget)
        self._records.clear()
        self._is_second_try = True

    def _job(self, number: int) -> prepare.Job:
        setup = self._setup
        config, seed = setup.job.config, setup.job.config.seed
        fraction = config.data.validation_fraction if self._steered and number == 1 else 0.0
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
                with _from_the_start(self._setup.engine):
                    record = self._train(number, recorder)
                world.on_main(lambda: write_record(folder.summary, record))
            ended = record
        except Interrupted:
            ended["status"] = "interrupted"
            raise
        finally:
            recorder.close(ended)
        world.on_main(lambda: shutil.rmtree(folder.checkpoints, ignore_errors=True))
        return record

    def _train(self, number: int, recorder: Recorder) -> Record:
        setup, folder, world = self._setup, self._folder.fold(number), self._world
        job = self._job(number)
        growth = len(setup.job.dataset.splits[TRAIN]) / len(job.dataset.splits[TRAIN])
        plan = self._plan(f"fold {number}", 1 / growth) if number > 1 else None
        if plan and DecisionLog(folder.decisions, world).made.get(0) != [plan]:
            world.on_main(folder.forget_training)  # under any other plan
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
        schedule = prepare.laid_out(setup.schedule, job)
        if not job.dataset.may_choose:
            planned = schedule.revised(0, plan.phases) if plan and plan.phases else schedule
            epochs = planned.spans()[-1].stop / schedule.steps_per_epoch / _CURVE_POINTS
            schedule = replace(schedule, validation_epochs=max(schedule.validation_epochs, epochs))
        # The other folds and the shipped model, in shares of all images.
        later = (len(self._numbers) - 1) ** 2 / len(self._numbers) + 1
        trainer = assemble_trainer(
            replace(setup, job=job, schedule=schedule),
            state,
            folder,
            recorder,
            DecisionLog(folder.decisions, world),
            replace(self._budget),
            world,
            repeats=_REPEAT_MARGIN * growth * later,
        )
        if number > 1:
            _follow(trainer, plan)
        elif self._is_second_try:
            trainer.planner = Committed(trainer.planner)
        trainer.run(optimizer)
        return self._score(number, trainer, growth)

    def _score(self, number: int, trainer: Trainer, growth: float) -> Record:
        """`growth` is the shipped model's images for each of this fold's."""
        setup, folder = self._setup, self._folder.fold(number)
        started, progress, task = time.perf_counter(), trainer.progress, trainer.evaluator.task
        best = best_model(trainer)
        if trainer.evaluator.dataset.may_choose and best.has_fitted_head:
            best.refit()
        # Distances fall as more images are clustered, so all folds take as many as the first.
        clustered = self._records[1]["clustered"] if number > 1 else None
        scores, clustered = predict_fold(best, setup, clustered, folder)
        is_revised = list(trainer.schedule.phase_configs) != list(setup.schedule.phase_configs)
        was_stopped = trainer.time_is_up and trainer.schedule.steps_left(progress) > 0

        def describe() -> Record:
            assert progress.best
            recipe = path_to_best(trainer.schedule, progress, folder.history(), growth)
            return {
                "status": "finished",
                "fold": number,
                "model": setup.backbone.architecture.name,
                "select": task.select,
                "metrics": list(task.metrics),
                "classes": [],
                "validation": scores,
                "test": None,
                "step": progress.best.step,
                "steps": progress.step,
                "seconds": sum(phase.seconds for phase in progress.phases),
                "unplanned_seconds": time.perf_counter() - started,
                "is_fitted_head": best.is_fitted_head,
                "is_shortened": is_revised or was_stopped,
                "clustered": clustered,
                "trunk_plans": [asdict(phase.trunk) for phase in progress.phases if phase.trunk],
                "recipe": list(map(asdict, recipe)),  # for the shipped model
            }

        return self._world.on_main(describe)


def _follow(trainer: Trainer, plan: Decision | None) -> None:
    """To its end, whatever the clock says. A model that stopped early would be another."""
    trainer.planner = Replay(plan)
    trainer.budget = replace(trainer.budget, minutes=None)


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
