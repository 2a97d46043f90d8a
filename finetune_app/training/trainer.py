"""The training loop: ask the planner, enter the phase, step, validate and save."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace

from finetune_app.core.config import Config
from finetune_app.core.deadline import Deadline
from finetune_app.core.errors import Interrupted, TrainingError
from finetune_app.data.samples import VALIDATION
from finetune_app.tasks import predictions
from finetune_app.training.audit import Drift
from finetune_app.training.checkpoint import Checkpointer, OptimizerState, RunState
from finetune_app.training.evaluator import SplitInputs
from finetune_app.training.events import TrainingEvents
from finetune_app.training.head_fit import FittedHead, NotFinite
from finetune_app.training.parts import PhaseParts, live_weights
from finetune_app.training.phases import Phase
from finetune_app.training.planner import Decision, DecisionLog, Planner, ending_early
from finetune_app.training.schedule import Best, PhaseRecord, Schedule
from finetune_app.training.step import Batch, Signals, StepResult, TrainStep
from finetune_app.training.trunk_cache import PhaseInputs, phase_inputs


@dataclass
class Trainer:
    """Trains from where `state` stands to the end of the schedule, the steps or the time.

    All ranks run it together, and take the same branches.
    """

    config: Config
    parts: PhaseParts
    state: RunState
    schedule: Schedule
    planner: Planner
    decisions: DecisionLog
    events: TrainingEvents
    checkpointer: Checkpointer
    deadline: Deadline

    def __post_init__(self) -> None:
        self.engine = self.parts.engine
        self.progress = self.state.progress
        self.schedule = self.decisions.applied_to(self.schedule, len(self.progress.phases) - 1)
        self.optimizer = self.parts.optimizer()
        self.time_is_up = False
        self._solved_features: predictions.Predictions | None = None  # of the current phase
        self._drift = Drift(self.engine, self.schedule.stages)

    def train(self, resumed: OptimizerState | None = None) -> Iterator[int]:
        """Yields the step of each checkpoint, where the caller may write out the best model."""
        if resumed:
            phase = self.schedule.phases[len(self.progress.phases) - 1]
            self.optimizer.enter(phase)
            self.optimizer.load(resumed)
            if not self.schedule.phase_is_over(self.progress):
                self._check_deadline()
                yield from self._train_phase(phase)

        while upcoming := self._next_phase():
            self._begin_phase(upcoming)
            yield from self._train_phase(upcoming)

        steps_left = self.schedule.steps_left(self.progress)
        if self.time_is_up and steps_left:
            reason = f"run.minutes is used up, with {steps_left} of the planned steps to go."
            self._announce(Decision("Go on?", "No", reason))

    @property
    def _record(self) -> PhaseRecord:
        """What has happened in the current phase so far."""
        return self.progress.phases[-1]

    def _next_phase(self) -> Phase | None:
        begun = len(self.progress.phases)
        if self._must_end() or (begun and not self.schedule.phase_is_over(self.progress)):
            return None

        # A resumed run finds the decision stored, and does not measure again.
        if begun not in self.decisions.made:
            self.decisions.add(begun, self.planner.decide(self.schedule, self.progress))
        for decision in self.decisions.made.get(begun, []):
            self._announce(decision)
        self.schedule = self.decisions.applied_to(self.schedule, begun)
        if early_end := ending_early(self.schedule, self.progress):
            self._announce(early_end)
            self.schedule = self.schedule.revised(begun, [])

        if begun == len(self.schedule.phases):
            return None
        self._check_deadline()
        return None if self.time_is_up else self.schedule.phases[begun]

    def _begin_phase(self, phase: Phase) -> None:
        """What happens once in a phase, and not again when a run resumes inside it."""
        progress = self.progress
        self._solved_features = None
        from_step = progress.step
        head_is_fitted = False
        if phase.config.restore_best and progress.best:
            self.engine.load(self.state.best_weights)
            from_step = progress.best.step
            head_is_fitted = progress.best.has_new_head
        if from_step and self.schedule.phases[progress.phase_of(from_step)].solves:
            head_is_fitted = True
        if head_is_fitted:
            self.parts.leave_fitted_head(phase)

        # A stage that freezes again must have the same statistics on all ranks.
        self.engine.buffers.load(self.engine.buffers.averaged())
        progress.phases.append(self.schedule.open_record(phase, progress.step))
        self.events.phase(phase, from_step)

    def _train_phase(self, phase: Phase) -> Iterator[int]:
        schedule = self.schedule
        progress = self.progress
        record = self._record
        started = time.perf_counter() - record.seconds

        self.engine.set_trainable(phase.trainable)
        self.optimizer.enter(phase)
        inputs = self._inputs(phase)
        step = self.parts.step(phase, inputs.cut, self.optimizer, progress)
        batches = self.parts.feed(inputs, record.first_step).batches(progress.step)

        try:
            while not schedule.phase_is_over(progress):
                signals = Signals()
                if not schedule.validation_is_due(progress):  # a resumed run may still owe one
                    if self._must_end():
                        break
                    if phase.solves:  # it fits the head directly, as the first does by default
                        self._solve(phase, inputs)
                    else:
                        signals = self._step(phase, step, batches)
                record.seconds = time.perf_counter() - started
                if signals.stop:
                    raise Interrupted
                if schedule.validation_is_due(progress):
                    refit_head = phase.refits_head and schedule.is_at_last_step(progress)
                    schedule.observe(record, self._validate(inputs, refit_head))
                if signals.save or self.checkpointer.is_due_at(progress.step):
                    yield from self._save()
        except Interrupted:
            yield from self._save()
            raise
        yield from self._save()
        self._validate_if_cut_short(phase, inputs)

    def _validate_if_cut_short(self, phase: Phase, inputs: PhaseInputs) -> None:
        """Score the last steps of a phase that run.max_steps or the deadline has ended.

        This comes after the checkpoint and is hidden from the schedule, so that a run which is
        resumed later ends with the same weights as one that never stopped.
        """
        record = self._record
        has_unscored_steps = record.validated_at < record.steps
        # Only a phase's last validation refits the head, and this phase has not got there.
        missed_refit = phase.refits_head and not self.schedule.phase_is_over(self.progress)
        if has_unscored_steps or (record.steps and missed_refit):
            self._validate(inputs, phase.refits_head)

    def _inputs(self, phase: Phase) -> PhaseInputs:
        """Images, or the frozen trunk's cached activations."""
        trunk_planner = self.parts.trunk_planner
        plans = trunk_planner.plans(self.schedule, self.progress.phases)[phase.index :]
        self._record.trunk = plans[0]
        inputs = phase_inputs(plans, trunk_planner, self.parts.trunk)
        self.events.trunk(plans[0], used=inputs.cut is not None)
        self.planner.reserve_time(phase, inputs.cut)
        return inputs

    def _step(self, phase: Phase, step: TrainStep, batches: Iterator[Batch]) -> Signals:
        """One optimizer step. The first of a phase is audited."""
        progress = self.progress
        rates = self.schedule.rates(progress)
        audit = None
        if self.config.thaw.audit and not self._record.audited:
            audit = self.parts.audit(phase)
        with audit.watching() if audit else nullcontext():
            wants_save = self.checkpointer.is_overdue()
            is_late = self.deadline.seconds_left() <= 0
            signals = step.run(next(batches), rates, wants_save, is_late)
        progress.step += 1
        self._record.steps += 1
        self.time_is_up = signals.time_is_up

        # A GPU may run ahead of its results, until something other than a step comes next.
        must_wait = (
            audit is not None
            or signals != Signals()
            or self.schedule.validation_is_due(progress)
            or self.checkpointer.is_due_at(progress.step)
            or self._must_end()
        )
        results = step.results(wait=must_wait)
        if audit and not results[-1].skipped:
            self.events.audit(phase, audit.faults(rates))
            self._record.audited = True
        self.optimizer.zero_grad()
        self.events.steps(phase, results, self.schedule.steps_left(progress))
        self._refuse_divergence(results)
        return signals

    def _refuse_divergence(self, results: Sequence[StepResult]) -> None:
        for result in results:
            if result.skipped_in_a_row >= self.config.train.max_skipped:
                raise TrainingError(
                    f"Stopped after {result.skipped_in_a_row} skipped batches in a row: "
                    f"{result.skipped}. Training has diverged; lower optim.lr or set "
                    "train.clip_norm."
                )

    def _solve(self, phase: Phase, inputs: PhaseInputs) -> None:
        """Fit the head to the frozen features, as by ridge regression. It counts as one step."""
        fitted = self.parts.fit_head(inputs)
        self._solved_features = fitted.features
        self.progress.step += 1
        self._record.steps += 1
        self.events.head_fit(fitted.evidence)
        faults = [] if fitted.took_effect else ["the model ignores its fitted head"]
        self.events.audit(phase, faults)
        self._record.audited = True

    def _validate(self, inputs: PhaseInputs, refit_head: bool) -> float:
        """Keep the model if it is the best so far. Returns the goodness of `thaw.monitor`."""
        if not refit_head:
            return self._score(inputs, None)
        trained_weights = live_weights(self.engine)
        try:
            new_head = None
            with suppress(NotFinite):  # a body that has diverged is scored as it is
                new_head = self.parts.fit_head(inputs)
            return self._score(inputs, new_head)
        finally:  # also before the checkpoint of a run that is told to stop
            self.engine.load(trained_weights)

    def _score(self, inputs: PhaseInputs, new_head: FittedHead | None) -> float:
        evaluator = self.parts.evaluator
        task = evaluator.task
        progress = self.progress
        has_new_head = new_head is not None
        if not len(evaluator.dataset.splits[VALIDATION]):  # then the latest model is the best
            progress.best = Best(progress.step, 0, 0, has_new_head)
            self.state.best_weights = self.engine.snapshot()
            self.events.record("drift", phase=len(progress.phases) - 1, moved=self._drift.measure())
            return 0.0

        validation = evaluator.validate(SplitInputs(VALIDATION, inputs.validation, inputs.cut))
        scores = predictions.scores(task, validation)
        self._record.note_scores(scores, task.select)
        goodness = task.goodness(scores, task.select)
        candidate = Best(progress.step, goodness, scores["loss"], has_new_head)
        if math.isfinite(candidate.loss) and (progress.top is None or goodness > progress.top):
            progress.top = goodness
        if self._is_best(candidate, len(validation)):
            progress.best = candidate
            self.state.best_weights = self.engine.snapshot()
            self.state.best_validation = validation.reduced
            self.state.best_features = new_head.features if new_head else self._solved_features

        figures = {key: scores[key] for key in (*task.metrics, "loss", "samples")}
        epoch = progress.step / self.schedule.steps_per_epoch
        self.events.validation(figures | {"select": task.select}, epoch, self._drift.measure())
        monitor = self.config.thaw.monitor
        return task.goodness(scores, task.select if monitor == "select" else monitor)

    def _is_best(self, candidate: Best, images: int) -> bool:
        # Where validation scores must not choose, the latest model wins.
        rival = self.progress.best if self.parts.evaluator.dataset.may_choose else None
        if rival and candidate.has_new_head and rival.step > self._record.first_step:
            # A refitted head at the end of a phase wins a tie with that phase's earlier models.
            # Their loss may be lower only because their heads are more confident.
            rival = replace(rival, loss=math.inf)
        return candidate.beats(rival, self.config.train.tie_margin, images, self.progress.top)

    def _save(self) -> Iterator[int]:
        self.checkpointer.save(self.optimizer.state())
        yield self.progress.step

    def _announce(self, decision: Decision) -> None:
        self.events.record("decision", **decision.event_fields())

    def _must_end(self) -> bool:
        max_steps = self.config.run.max_steps
        return self.time_is_up or (max_steps is not None and self.progress.step >= max_steps)

    def _check_deadline(self) -> None:
        seconds_left = self.parts.world.on_main(self.deadline.seconds_left)
        self.time_is_up = seconds_left <= 0 and self.progress.step > 0
