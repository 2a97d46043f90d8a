"""`data.folds`: train a model for each fold, before the one that learns from them all.

The first fold settles the schedule: it alone looks at the clock, and if the schedule follows
scores, at a validation split from the other folds. The other folds and the shipped model repeat its
steps, so that the score is that of the model that ships.
"""

import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace

import numpy as np
import torch

from finetune_app.auto.planner import lasting
from finetune_app.core import terminal
from finetune_app.core.config import PhaseConfig
from finetune_app.core.deadline import FOLD_MARGIN, FOLD_OVERRUN_SHARE
from finetune_app.core.errors import Interrupted, UserError
from finetune_app.core.files import FORMAT_VERSION, replacing, write_record
from finetune_app.core.migrate import read_fold_summary
from finetune_app.core.run_folder import Event, RunFolder
from finetune_app.data.samples import TRAIN, VALIDATION
from finetune_app.data.split import FOLD
from finetune_app.models.network import Cut
from finetune_app.models.novelty import Observed
from finetune_app.run import results
from finetune_app.run.assemble import Setup, Trackers, assemble_trainer
from finetune_app.run.plan import Plan, check_batch_size, laid_out
from finetune_app.run.results import OutOfFold, Summary
from finetune_app.tasks.predictions import Predictions, scores_of_part
from finetune_app.tasks.registry import create_task
from finetune_app.tasks.task import Scores
from finetune_app.tracking.recorder import Recorder
from finetune_app.training.best_model import BestModel
from finetune_app.training.checkpoint import CheckpointStore, load_checkpoint, set_aside
from finetune_app.training.parts import restoring_weights
from finetune_app.training.phases import Phase
from finetune_app.training.planner import Decision, DecisionLog, FixedPlanner, Planner
from finetune_app.training.schedule import Progress, Schedule, TrunkPlan
from finetune_app.training.trainer import Trainer

_PREDICTIONS = "predictions.npz"
_MAX_SIGNS = 1000  # held-out images that the shipped model's novelty is ranked among
_NOVELTY_BATCH_SIZE = 256
_CURVE_POINTS = 8  # validations that steer nothing only draw a curve, and could cost a third

_STARTING_AGAIN = (
    "The time left is far too short for the first fold's plan. All folds start again on a shorter "
    "one, which the shipped model will share."
)


class CrossValidation:
    """A loop of ordinary trainings, on one engine. All ranks call it."""

    def __init__(self, setup: Setup, folder: RunFolder, trackers: Trackers) -> None:
        self._setup = setup
        self._folder = folder
        self._trackers = trackers
        self._world = setup.launch.world
        self._deadline = setup.launch.deadline
        self._numbers = range(1, (setup.plan.config.data.folds or 0) + 1)
        self._is_steered = _follows_scores(setup.schedule)
        self._summaries: dict[int, Summary] = {}
        self._is_second_try = False
        for number in self._numbers:
            check_batch_size(self._plan(number), setup.backbone, self._world.size)

    def run(self, shipped: Trainer) -> OutOfFold:
        """Train the folds that are not done, and tell `shipped` how to train after them."""
        has_begun = bool(shipped.progress.phases)
        while len(self._summaries) < len(self._numbers):
            number = len(self._summaries) + 1
            summary = self._summaries[number] = self._complete(number)
            self._setup.cached_by_folds.extend(TrunkPlan(**plan) for plan in summary["trunk_plans"])
            if not has_begun and self._world.on_main(self._is_far_too_late):
                shipped.events.record("warning", message=_STARTING_AGAIN)
                self._world.on_main(self._forget_folds)
                self._summaries.clear()
                self._is_second_try = True

        if not has_begun:
            shipped.decisions.made.pop(0, None)  # it may be of a schedule that was given up
        _replay(shipped, self._as_first_fold("the shipped model", 1.0))
        out_of_fold = self._read_predictions()
        scores = [{"fold": n, **summary["validation"]} for n, summary in self._summaries.items()]
        shipped.events.record("cross_validation", folds=scores)
        if self._world.is_main:
            count = len(self._setup.plan.dataset.splits[TRAIN])
            terminal.say(f"The shipped model learns from all {count:,} images.")
        return out_of_fold

    def _plan(self, number: int) -> Plan:
        whole = self._setup.plan
        config = whole.config
        needs_validation = self._is_steered and number == 1
        fraction = config.data.validation_fraction if needs_validation else 0.0
        dataset = whole.dataset.fold(number, fraction, config.seed)
        # Class weights and a measurement's scale must not come from the labels that it holds out.
        task = whole.task
        with suppress(UserError):  # unless a column has just one value without them
            task = create_task(config, dataset.classes, dataset.targets[dataset.splits[TRAIN]])
        return replace(whole, dataset=dataset, task=task)

    def _as_first_fold(self, who: str, share: float) -> Decision | None:
        """For a model with this share of all images. None if the schedule stands as given."""
        first = self._summaries[1]
        if not (self._is_steered or first["is_shortened"]):
            return None
        phases = [
            PhaseConfig(**phase | {"steps": max(1, round(phase["steps"] * share))})
            for phase in first["recipe"]
        ]
        reason = "All folds and the shipped model share one plan, so that the score is its own."
        evidence = [{"fold": 1, "steps": first["steps"], "best_step": first["step"]}]
        return Decision(f"How does {who} train?", "As fold 1 did", reason, evidence, phases)

    def _complete(self, number: int) -> Summary:
        """Train and score the fold, unless an earlier launch has."""
        folder = self._folder.fold(number)
        world = self._world
        summary = world.on_main(lambda: read_fold_summary(folder, bool(self._deadline.minutes)))
        recorder = self._trackers.fold_recorder(number)
        outcome: Summary = {"status": "failed", "steps": 0, "seconds": 0.0, "validation": None}
        try:
            if summary is None:
                engine = self._setup.engine
                with restoring_weights(engine):  # those of a shipped model that resumes
                    engine.load({})
                    engine.trained = set()
                    summary = self._train(number, recorder)
                world.on_main(lambda: write_record(folder.summary, summary))
            outcome = summary
        except Interrupted:
            outcome["status"] = "interrupted"
            raise
        finally:
            recorder.close(outcome)
        world.on_main(lambda: shutil.rmtree(folder.checkpoints, ignore_errors=True))
        return summary

    def _train(self, number: int, recorder: Recorder) -> Summary:
        setup = self._setup
        world = self._world
        folder = self._folder.fold(number)
        plan = self._plan(number)
        # The shipped model's images for each of this fold's.
        growth = len(setup.plan.dataset.splits[TRAIN]) / len(plan.dataset.splits[TRAIN])
        decision = self._as_first_fold(f"fold {number}", 1 / growth) if number > 1 else None
        if decision and DecisionLog(folder.decisions, world).made.get(0) != [decision]:
            world.on_main(folder.forget_training)  # under any other schedule

        checkpoint, damaged = world.on_main(CheckpointStore(folder.checkpoints).newest_sound)
        start = load_checkpoint(checkpoint, setup.engine, world)
        world.on_main(lambda: list(map(set_aside, damaged)))
        recorder.record(
            "resume" if checkpoint else "start",
            start.state.progress.step,
            format_version=FORMAT_VERSION,
            checkpoint_events=start.events,
            seconds_used=self._deadline.seconds_used(),
        )

        fold_setup = replace(
            setup,
            plan=plan,
            schedule=self._schedule(plan, decision),
            launch=replace(setup.launch, deadline=replace(self._deadline)),
        )
        # The other folds and the shipped model, in shares of all images.
        count = len(self._numbers)
        later_trainings = (count - 1) ** 2 / count + 1
        repeats = FOLD_MARGIN * growth * later_trainings
        decisions = DecisionLog(folder.decisions, world)
        trainer = assemble_trainer(fold_setup, start.state, folder, recorder, decisions, repeats)
        if number > 1:
            _replay(trainer, decision)
        elif self._is_second_try:
            trainer.planner = _NeverRefusing(trainer.planner)
        for _checkpoint in trainer.train(start.optimizer):
            pass  # a fold ships no model
        return self._score(number, trainer, growth)

    def _schedule(self, plan: Plan, decision: Decision | None) -> Schedule:
        schedule = laid_out(self._setup.schedule, plan)
        if plan.dataset.may_choose:
            return schedule
        final = schedule.revised(0, decision.phases) if decision and decision.phases else schedule
        epochs_per_point = final.spans()[-1].stop / schedule.steps_per_epoch / _CURVE_POINTS
        return replace(
            schedule, validation_epochs=max(schedule.validation_epochs, epochs_per_point)
        )

    def _score(self, number: int, trainer: Trainer, growth: float) -> Summary:
        started = time.perf_counter()
        progress = trainer.progress
        best = BestModel(trainer)
        if best.dataset.may_choose and best.has_fitted_head:
            best.refit()
        scores, clustered = self._store_predictions(number, best)
        is_revised = list(trainer.schedule.phase_configs) != list(
            self._setup.schedule.phase_configs
        )
        was_stopped = trainer.time_is_up and trainer.schedule.steps_left(progress) > 0

        def summarize() -> Summary:
            history = self._folder.fold(number).history()
            recipe = path_to_best(trainer.schedule, progress, history, growth)
            return {
                "status": "finished",
                "fold": number,
                "model": self._setup.backbone.architecture.name,
                "select": best.task.select,
                "metrics": list(best.task.metrics),
                "classes": [],
                "validation": scores,
                "test": None,
                "step": best.step,
                "steps": progress.step,
                "seconds": progress.seconds,
                "unplanned_seconds": time.perf_counter() - started,
                "is_fitted_head": best.is_only_a_fitted_head,
                "is_shortened": is_revised or was_stopped,
                "clustered": clustered,
                "trunk_plans": [asdict(phase.trunk) for phase in progress.phases if phase.trunk],
                "recipe": list(map(asdict, recipe)),  # for the shipped model
            }

        return self._world.on_main(summarize)

    def _store_predictions(self, number: int, best: BestModel) -> tuple[Scores, int]:
        """Returns the fold's scores, and how many images its novelty has clustered."""
        setup = self._setup
        started = time.perf_counter()
        held_out = best.logits_and_features(FOLD, np.arange(len(best.dataset.splits[FOLD])))
        seconds_per_image = (time.perf_counter() - started) / len(held_out)

        # From this fold's scale of a measurement to the shipped model's, on which all are pooled.
        task = setup.plan.task
        in_label_units = held_out.logits * best.task.scale + best.task.shift
        logits = (in_label_units - task.shift) / task.scale
        held_out = replace(held_out, logits=logits.astype(np.float32))

        # Distances fall as more images are clustered, so all models take as many as the first.
        if number == 1:
            for_all_models = seconds_per_image * (1 + len(self._numbers))
            limits = setup.plan.config.run
            count = self._world.on_main(lambda: results.images_to_cluster(limits, for_all_models))
        else:
            count = self._summaries[1]["clustered"]
        count = min(count, len(best.dataset.splits[TRAIN]))
        novelty = results.fit_novelty(best, count, held_out, setup)

        def store() -> None:
            observed = results.observed(held_out, setup)
            batches = zip(*(rows.split(_NOVELTY_BATCH_SIZE) for rows in observed), strict=True)
            shares = torch.cat([novelty(Observed(*batch)) for batch in batches])
            signs = novelty.signs(observed)
            with replacing(self._folder.fold(number).path / _PREDICTIONS) as scratch:
                np.savez(scratch, logits=held_out.logits, novelty=shares, signs=signs)

        self._world.on_main(store)
        return scores_of_part(task, held_out), count

    def _read_predictions(self) -> OutOfFold:
        def read() -> dict[str, np.ndarray]:
            files = [np.load(self._folder.fold(n).path / _PREDICTIONS) for n in self._numbers]
            keys = ("logits", "novelty", "signs")
            return {key: np.concatenate([file[key] for file in files]) for key in keys}

        stored = self._world.on_main(read)
        dataset = self._setup.plan.dataset
        indices = dataset.scored[VALIDATION]
        # The stored rows go fold by fold.
        rows = np.argsort(np.argsort(dataset.folds[indices], kind="stable"))
        return OutOfFold(
            predictions=Predictions.of(dataset, indices, logits=stored["logits"][rows]),
            novelty=stored["novelty"][rows],
            signs=np.random.default_rng(0).permutation(stored["signs"])[:_MAX_SIGNS],
            summaries=self._summaries,
        )

    def _is_far_too_late(self) -> bool:
        """As after a long stop. Only if the shortest schedule would end much sooner than this."""
        minutes = self._deadline.minutes
        done = sum(self._folder.fold(number).summary.exists() for number in self._numbers)
        if not minutes or self._is_second_try or done > len(self._summaries):
            return False
        last = self._summaries[len(self._summaries)]
        # The first fold's own seconds also hold its trials and the filling of caches.
        if len(self._summaries) == 1 or last["is_fitted_head"]:
            return False
        trainings = len(self._numbers) + 1
        needed = (trainings - done) * (last["seconds"] + last["unplanned_seconds"])
        shortest = trainings * last["unplanned_seconds"]
        overrun = needed - self._deadline.seconds_left()
        return bool(overrun > FOLD_OVERRUN_SHARE * 60 * minutes and 2 * shortest < needed)

    def _forget_folds(self) -> None:
        for number in reversed(self._numbers):  # the first goes last, should a kill come between
            self._folder.fold(number).forget_training()


def path_to_best(
    schedule: Schedule, progress: Progress, history: Sequence[Event], stretch: float
) -> list[PhaseConfig]:
    """Phases that need no scores, and that take the steps behind the best model `stretch` times."""
    assert progress.best
    started_from = [event["from_step"] for event in history if event["event"] == "phase"]
    step = progress.best.step
    phases: list[PhaseConfig] = []
    for index in range(progress.phase_of(step), -1, -1):
        config = replace(schedule.phase_configs[index], patience=None, restore_best=False)
        if not phases:  # the shipped model gets the kind of head that was scored
            config = replace(config, refit_head=progress.best.has_new_head)
        steps = step - progress.phases[index].first_step
        if steps > 0:
            phases.append(lasting(config, round(steps * stretch), schedule))
            step = started_from[index]
        else:  # a later phase undid this one, but still relies on what it thawed
            phases.append(replace(lasting(config, 1, schedule), lr_scale=0.0))
    return phases[::-1]


def _follows_scores(schedule: Schedule) -> bool:
    """Whether validation scores steer it, so that it needs images to make its choices on."""
    if schedule.config.planner == "auto":
        return True
    return any(phase.patience or phase.restore_best for phase in schedule.phase_configs)


def _replay(trainer: Trainer, decision: Decision | None) -> None:
    """To its end, whatever the clock says. A model that stopped early would be another model."""
    trainer.planner = _Replay(decision) if decision else FixedPlanner()
    trainer.deadline = replace(trainer.deadline, minutes=None)


@dataclass(frozen=True)
class _Replay(FixedPlanner):
    """Follows one decision, whatever the scores say."""

    decision: Decision

    def decide(self, schedule: Schedule, progress: Progress) -> list[Decision]:
        return [] if progress.phases else [self.decision]


@dataclass(frozen=True)
class _NeverRefusing:
    """Once most of the time is spent, ending late beats ending with nothing."""

    planner: Planner

    def decide(self, schedule: Schedule, progress: Progress) -> list[Decision]:
        try:
            return self.planner.decide(schedule, progress)
        except UserError:
            if progress.phases:
                raise
            reason = "The time left is too short for more."
            first_phase = [schedule.phase_configs[0]]
            return [Decision("How long is the schedule?", "One phase", reason, [], first_phase)]

    def reserve_time(self, phase: Phase, cut: Cut | None) -> None:
        self.planner.reserve_time(phase, cut)
