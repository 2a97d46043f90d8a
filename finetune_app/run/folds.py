"""`data.folds`: train a model for each fold, before the one that learns from them all.

The first fold settles the plan: it alone looks at the clock, and if the schedule follows scores,
at a validation split from the other folds. The other folds and the shipped model repeat its steps,
so that the score is that of the model that ships.
"""

import io
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch

from finetune_app.auto.planner import lasting
from finetune_app.core import terminal
from finetune_app.core.config import PhaseConfig
from finetune_app.core.deadline import Deadline
from finetune_app.core.errors import Interrupted, UserError
from finetune_app.core.files import FORMAT_VERSION, read_record, replacing, write_record, write_text
from finetune_app.core.run_folder import Event, RunFolder
from finetune_app.core.world import World
from finetune_app.data.dataset import Dataset
from finetune_app.data.sampler import Sampler
from finetune_app.data.samples import TEST, TRAIN, VALIDATION
from finetune_app.data.split import FOLD
from finetune_app.engines.engine import Engine
from finetune_app.inference.predict import write_table
from finetune_app.models.network import Cut
from finetune_app.models.novelty import UNFAMILIAR_ABOVE, Observed
from finetune_app.run import prepare, results
from finetune_app.run.assemble import Setup, assemble_trainer
from finetune_app.run.prepare import Job
from finetune_app.run.results import best_model
from finetune_app.tasks.registry import create_task
from finetune_app.tasks.task import Question, Scores, Task
from finetune_app.tracking.recorder import Recorder
from finetune_app.train.best_model import BestModel
from finetune_app.train.checkpoint import CheckpointStore, RunState, load_checkpoint, set_aside
from finetune_app.train.phases import Phase
from finetune_app.train.planner import Decision, DecisionLog, Planner
from finetune_app.train.schedule import Progress, Schedule, TrunkPlan
from finetune_app.train.trainer import Trainer

# How the trainings of a run with folds get their schedules.


def follows_scores(schedule: Schedule) -> bool:
    """Whether validation scores steer it, so that it needs images to make its choices on."""
    steered = any(phase.patience or phase.restore_best for phase in schedule.phase_configs)
    return steered or schedule.config.planner == "auto"


def path_to_best(
    schedule: Schedule, progress: Progress, history: Sequence[Event], stretch: float
) -> list[PhaseConfig]:
    """Phases that need no scores, and that take the steps behind the best model `stretch` times."""
    assert progress.best
    starts = [event["from_step"] for event in history if event["event"] == "phase"]
    step, phases = progress.best.step, list[PhaseConfig]()
    for index in range(progress.phase_of(step), -1, -1):
        config = replace(schedule.phase_configs[index], patience=None, restore_best=False)
        if not phases:  # the shipped model gets the kind of head that was scored
            config = replace(config, refit_head=progress.best.has_new_head)
        if (steps := step - progress.phases[index].first_step) <= 0:
            # A later phase undid this one, but still relies on what it thawed.
            phases.append(replace(lasting(config, 1, schedule), lr_scale=0.0))
            continue
        phases.append(lasting(config, round(steps * stretch), schedule))
        step = starts[index]
    return phases[::-1]


def scaled(phases: Sequence[PhaseConfig], factor: float) -> list[PhaseConfig]:
    """The phases of `path_to_best`, for `factor` times as many images."""
    return [replace(phase, steps=max(1, round((phase.steps or 1) * factor))) for phase in phases]


@dataclass(frozen=True)
class Replay:
    """Follows one decision, whatever the scores and the clock say."""

    decision: Decision | None

    def decide(self, schedule: Schedule, progress: Progress) -> list[Decision]:
        return [self.decision] if self.decision and not progress.phases else []

    def reserve_time(self, phase: Phase, cut: Cut | None) -> None:
        pass


@dataclass(frozen=True)
class Committed:
    """Never refuses the budget. Once most of it is spent, ending late beats ending with nothing."""

    planner: Planner

    def reserve_time(self, phase: Phase, cut: Cut | None) -> None:
        self.planner.reserve_time(phase, cut)

    def decide(self, schedule: Schedule, progress: Progress) -> list[Decision]:
        try:
            return self.planner.decide(schedule, progress)
        except UserError:
            if progress.phases:
                raise
            reason = "The time left is too short for more."
            first = [schedule.phase_configs[0]]
            return [Decision("How long is the schedule?", "One phase", reason, [], first)]


# Each image's prediction by the model that never saw it, and the results that follow from them.


_PREDICTIONS = "predictions.npz"
_MOST_SIGNS = 1000


def predict_fold(
    best: BestModel, setup: Setup, clustered: int | None, folder: RunFolder
) -> tuple[Scores, int]:
    """Store the fold's predictions. Returns its scores, and how many images novelty clustered."""
    dataset, task, world = best.evaluator.dataset, setup.job.task, best.evaluator.world
    members, started = dataset.splits[FOLD], time.perf_counter()
    logits, features = best.outputs(FOLD, np.arange(len(members)))
    # From this fold's scale of a measurement to the shipped model's, on which all folds are pooled.
    own = best.evaluator.task
    in_units = logits.numpy() * own.scale + own.shift
    logits = torch.tensor((in_units - task.shift) / task.scale, dtype=logits.dtype)
    # Every fold clusters, and so does the shipped model.
    pace = (time.perf_counter() - started) / len(members) * (1 + dataset.folds.max())
    count = clustered or world.on_main(
        lambda: results.images_to_cluster(setup.job.config.run, pace)
    )
    count = min(count, len(dataset.splits[TRAIN]))
    novelty = results.fit_novelty(best, count, members, (logits, features), setup.pixels)

    def store() -> None:
        seen = Observed(logits, features, setup.pixels(members))
        shares = torch.cat(
            [novelty(Observed(*p)) for p in zip(*(t.split(256) for t in seen), strict=True)]
        )
        with replacing(folder.path / _PREDICTIONS) as scratch:
            np.savez(scratch, logits=logits, novelty=shares, signs=novelty.signs(seen))

    world.on_main(store)
    return _scores_of_part(task, logits.numpy(), dataset.targets[members]), count


def _scores_of_part(task: Task, logits: np.ndarray, targets: np.ndarray) -> Scores:
    table = task.table(logits, targets)
    return task.scores_of_part(table, targets) | {"loss": task.scores(table, targets)["loss"]}


@dataclass(frozen=True)
class OutOfFold:
    """A row for each image that is in a fold, in the order of their numbers."""

    indices: np.ndarray
    logits: np.ndarray
    novelty: np.ndarray  # among the images of its own fold
    records: Mapping[int, dict[str, Any]]  # each fold's
    # What the shipped model's novelty is ranked among, and how many images each fold clustered.
    signs: np.ndarray
    clustered: int

    @classmethod
    def read(
        cls,
        folder: RunFolder,
        job: Job,
        records: Mapping[int, dict[str, Any]],
        world: World,
    ) -> "OutOfFold":
        def load() -> dict[int, dict[str, np.ndarray]]:
            return {n: dict(np.load(folder.fold(n).path / _PREDICTIONS)) for n in records}

        stored, indices = world.on_main(load), job.dataset.scored[VALIDATION]
        order = np.argsort(np.argsort(job.dataset.folds[indices], kind="stable"))
        logits, novelty = (
            np.concatenate([own[key] for own in stored.values()])[order]
            for key in ("logits", "novelty")
        )
        signs = np.concatenate([stored[number]["signs"] for number in records])
        signs = np.random.default_rng(0).permutation(signs)[:_MOST_SIGNS]
        return cls(indices, logits, novelty, records, signs, records[1]["clustered"])

    def score(self, best: BestModel, setup: Setup, folder: RunFolder) -> dict[str, Any]:
        """What `score_best_model` does, for a model that has no validation images of its own."""
        dataset, task, world = best.evaluator.dataset, best.evaluator.task, best.evaluator.world
        self._fit_novelty(best, setup)  # before calibration, as in the folds
        sample = results.sample_of(dataset, VALIDATION)
        logits, indices = self.logits[sample], self.indices[sample]
        calibration = results.calibrate(best, logits, indices, folder)
        test = results.score_test(best, "out-of-fold", logits, indices, folder)
        world.on_main(lambda: write_text(folder.out_of_fold, self._as_csv(setup.job)))

        targets, folds = dataset.targets[self.indices], dataset.folds[self.indices]
        pooled = results.split_scores(task.table(self.logits, targets), VALIDATION, dataset, task)
        each = [
            {key: record[key] for key in ("fold", "model", "step", "seconds")}
            | _scores_of_part(task, self.logits[folds == number], targets[folds == number])
            for number, record in self.records.items()
        ]
        progress = best.state.progress
        assert progress.best
        return {
            "calibration": calibration,
            TEST: test,
            "refit": False,
            "searched": False,
            "seconds": sum(p.seconds for p in progress.phases) + sum(f["seconds"] for f in each),
            "validation": {"step": progress.best.step, **pooled},
            "cross_validation": pooled | {"folds": each},
        }

    def of_training_split(self, dataset: Dataset) -> np.ndarray:
        """The logits, with a row of NaN for each training image that is in no fold."""
        train = dataset.splits[TRAIN]
        logits = np.full((len(train), self.logits.shape[1]), np.nan, self.logits.dtype)
        logits[dataset.folds[train] > 0] = self.logits
        return logits

    def _fit_novelty(self, best: BestModel, setup: Setup) -> None:
        # Two training images stand in for held-out ones, until the folds' take their place.
        two, outputs = setup.job.dataset.splits[TRAIN][:2], best.outputs(TRAIN, np.arange(2))
        novelty = results.fit_novelty(best, self.clustered, two, outputs, setup.pixels)
        novelty.rank_among(torch.from_numpy(self.signs))
        best.state.novelty = novelty.to_arrays()

    def _as_csv(self, job: Job) -> str:
        dataset, answer = job.dataset, job.task.answerer(Question())
        shares = self.novelty.astype(float).round(6).tolist()
        rows = (
            {"path": dataset.name(index), "fold": int(dataset.folds[index])}
            | {"truth": dataset.source.label(index), **answer(values)}
            | {"novelty": share, "unfamiliar": share > UNFAMILIAR_ABOVE}
            for index, values, share in zip(
                self.indices.tolist(), job.task.values(self.logits), shares, strict=True
            )
        )
        write_table(rows, text := io.StringIO())
        return text.getvalue()


# `data.folds`: train a model for each fold, before the one that learns from them all.
#
# The first fold settles the plan: it alone looks at the clock, and if the schedule follows scores,
# at a validation split from the other folds. The other folds and the shipped model repeat its steps,
# so that the score is that of the model that ships.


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
        budget: Deadline,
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
            self._setup.history.cached.extend(TrunkPlan(**plan) for plan in record["trunk_plans"])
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
        sampler = Sampler(len(dataset.splits[TRAIN]), setup.job.sampler.batch_size, seed)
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
