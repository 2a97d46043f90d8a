"""The training loop: ask the planner, enter the phase, step, validate and save."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace

import torch

from finetune_app.core.config import Config
from finetune_app.core.deadline import Deadline
from finetune_app.core.errors import Interrupted, TrainingError
from finetune_app.data.samples import VALIDATION
from finetune_app.train.audit import Drift
from finetune_app.train.checkpoint import Checkpointer, OptimizerState, RunState
from finetune_app.train.evaluator import Evaluator
from finetune_app.train.events import TrainingEvents
from finetune_app.train.head_fit import FittedHead, NotFinite, fit_head
from finetune_app.train.parts import PhaseParts
from finetune_app.train.phases import Phase
from finetune_app.train.planner import Decision, DecisionLog, Planner, ending_early
from finetune_app.train.schedule import Best, Schedule
from finetune_app.train.step import Batch, Signals, StepResult, TrainStep
from finetune_app.train.trunk_cache import PhaseInputs, TrunkCache, phase_inputs
from finetune_app.train.trunk_plan import TrunkPlanner


@dataclass
class Trainer:
    """Trains from where `state` stands to the end of the schedule, the steps or the time."""

    config: Config
    parts: PhaseParts
    state: RunState
    schedule: Schedule
    planner: Planner
    decisions: DecisionLog
    trunk_planner: TrunkPlanner
    trunk: TrunkCache
    evaluator: Evaluator
    events: TrainingEvents
    checkpointer: Checkpointer
    budget: Deadline

    def __post_init__(self) -> None:
        self.engine, self.progress = self.parts.engine, self.state.progress
        self.schedule = self.decisions.applied_to(self.schedule, len(self.progress.phases) - 1)
        self.optimizer = self.parts.optimizer()
        self.time_is_up = False
        self._drift = Drift(self.engine, self.schedule.stages)

    def run(self, resumed: OptimizerState | None = None) -> None:
        if resumed:
            phase = self.schedule.phases[len(self.progress.phases) - 1]
            self.optimizer.enter(phase)
            self.optimizer.load(resumed)
            if not self.schedule.phase_is_over(self.progress):
                self._look_at_the_clock()
                self._train(phase)
        while upcoming := self._next_phase():
            self._begin(upcoming)
            self._train(upcoming)
        if self.time_is_up and (left := self.schedule.steps_left(self.progress)):
            reason = f"run.minutes is used up, with {left} of the planned steps to go."
            self.events.record("decision", **Decision("Go on?", "No", reason).event_fields())

    def _next_phase(self) -> Phase | None:
        progress, begun = self.progress, len(self.progress.phases)
        if self._must_end() or (begun and not self.schedule.phase_is_over(progress)):
            return None
        if begun not in self.decisions.made:
            self.decisions.add(begun, self.planner.decide(self.schedule, progress))
        for decision in self.decisions.made.get(begun, []):
            self.events.record("decision", **decision.event_fields())
        self.schedule = self.decisions.applied_to(self.schedule, begun)
        # A fold's own labels must not steer its training.
        if not self.config.data.folds and (early := ending_early(self.schedule, progress)):
            self.events.record("decision", **early.event_fields())
            self.schedule = self.schedule.revised(begun, [])
        if begun == len(self.schedule.phases):
            return None
        self._look_at_the_clock()
        return None if self.time_is_up else self.schedule.phases[begun]

    def _must_end(self) -> bool:
        limit = self.config.run.max_steps
        return self.time_is_up or (limit is not None and self.progress.step >= limit)

    def _look_at_the_clock(self) -> None:
        left = self.parts.world.on_main(self.budget.seconds_left)
        self.time_is_up = left <= 0 and self.progress.step > 0

    def _begin(self, phase: Phase) -> None:
        """What happens once in a phase, and not again when a run resumes inside it."""
        engine, progress = self.engine, self.progress
        step, has_new_head = progress.step, False
        if phase.config.restore_best and progress.best:
            engine.load(self.state.best_weights)
            step, has_new_head = progress.best.step, progress.best.has_new_head
        if has_new_head or (step and self.schedule.phases[progress.phase_of(step)].solves):
            self.parts.leave_fitted_head(phase)
        engine.buffers.load(engine.buffers.averaged())  # a refrozen stage is then the same on all
        progress.phases.append(self.schedule.open_record(phase, progress.step))
        self.events.phase(phase, step)

    def _train(self, phase: Phase) -> None:
        schedule, progress, record = self.schedule, self.progress, self.progress.phases[-1]
        clock = time.perf_counter() - record.seconds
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
                    if phase.solves:
                        self._solve(phase, inputs)
                    else:
                        signals = self._step(phase, step, batches)
                record.seconds = time.perf_counter() - clock
                if signals.stop:
                    raise Interrupted
                if schedule.validation_is_due(progress):
                    refits = phase.refits_head and schedule.is_at_last_step(progress)
                    schedule.observe(record, self._validate(inputs, refits))
                if signals.save or self.checkpointer.is_due_at(progress.step):
                    self.checkpointer.save(self.optimizer.state())
        except Interrupted:
            self.checkpointer.save(self.optimizer.state())
            raise
        self.checkpointer.save(self.optimizer.state())
        owes_head = phase.refits_head and record.steps and not schedule.phase_is_over(progress)
        if record.validated_at < record.steps or owes_head:
            # Cut short. After the checkpoint and unseen by the schedule, this cannot change
            # the course of a longer run.
            self._validate(inputs, phase.refits_head)

    def _inputs(self, phase: Phase) -> PhaseInputs:
        plans = self.trunk_planner.plans(self.schedule, self.progress.phases)[phase.index :]
        plan = self.progress.phases[-1].trunk = plans[0]
        inputs = phase_inputs(plans, self.trunk_planner, self.trunk)
        self.events.trunk(plan, used=inputs.cut is not None)
        self.planner.reserve_time(phase, inputs.cut)
        return inputs

    def _step(self, phase: Phase, step: TrainStep, batches: Iterator[Batch]) -> Signals:
        progress, record = self.progress, self.progress.phases[-1]
        rates = self.schedule.rates(progress)
        audit = self.parts.audit(phase) if self.config.thaw.audit and not record.audited else None
        with audit.watching() if audit else nullcontext():
            save, late = self.checkpointer.is_overdue(), self.budget.seconds_left() <= 0
            signals = step.run(next(batches), rates, save, late)
        progress.step += 1
        record.steps += 1
        self.time_is_up = signals.time_is_up
        # A device may run ahead of its results, until something other than a step comes next.
        due = self.schedule.validation_is_due(progress) or self.checkpointer.is_due_at(
            progress.step
        )
        results = step.results(wait=bool(audit or due or signals != Signals() or self._must_end()))
        if audit and not results[-1].skipped:
            self.events.audit(phase, audit.faults(rates))
            record.audited = True
        self.optimizer.zero_grad()
        self._take_in(phase, results)
        return signals

    def _take_in(self, phase: Phase, results: Sequence[StepResult]) -> None:
        self.events.steps(phase, results, self.schedule.steps_left(self.progress))
        for result in results:
            if result.skipped_in_a_row >= self.config.train.max_skipped:
                raise TrainingError(
                    f"Stopped after {result.skipped_in_a_row} skipped batches in a row: "
                    f"{result.skipped}. Training has diverged; lower optim.lr or set "
                    "train.clip_norm."
                )

    def _solve(self, phase: Phase, inputs: PhaseInputs) -> None:
        progress, record = self.progress, self.progress.phases[-1]
        evidence, took_effect, _ = self._fit_head(inputs)
        progress.step += 1
        record.steps += 1
        self.events.head_fit(phase, evidence)
        self.events.audit(phase, [] if took_effect else ["the model ignores its fitted head"])
        record.audited = True

    def _fit_head(self, inputs: PhaseInputs) -> FittedHead:
        evaluator = replace(self.evaluator, dataset=self.parts.dataset, task=self.parts.task)
        return fit_head(evaluator, inputs, self.parts.backbone.probe.head[-1])

    def _validate(self, inputs: PhaseInputs, refits_head: bool) -> float:
        """Keep the model if it is the best so far. Returns the goodness of `thaw.monitor`."""
        if not refits_head:
            return self._score(inputs, None)
        live = self.engine.snapshot() | self.engine.buffers.unpack(self.engine.buffers.packed())
        try:
            features = None
            with suppress(NotFinite):  # a body that has diverged is scored as it is
                features = self._fit_head(inputs).features
            return self._score(inputs, features)
        finally:  # also before the checkpoint of a run that is told to stop
            self.engine.load(live)

    def _score(self, inputs: PhaseInputs, features: torch.Tensor | None) -> float:
        """`features` are those that a new head was fitted to."""
        is_new = features is not None
        task, progress, record = self.evaluator.task, self.progress, self.progress.phases[-1]
        if not len(self.evaluator.dataset.splits[VALIDATION]):  # it learns from all folds
            progress.best, self.state.best_weights = (
                Best(progress.step, 0, 0, is_new),
                self.engine.snapshot(),
            )
            self.events.record("drift", phase=len(progress.phases) - 1, moved=self._drift.measure())
            return 0.0
        table = self.evaluator.table(VALIDATION, inputs.validation, inputs.cut)
        scores = self.evaluator.scores(VALIDATION, table)
        record.note_scores(scores, task.select)
        found = Best(progress.step, task.goodness(scores, task.select), scores["loss"], is_new)
        if math.isfinite(found.loss) and (progress.top is None or found.goodness > progress.top):
            progress.top = found.goodness
        to_beat = progress.best if self.evaluator.dataset.may_choose else None
        if is_new and to_beat and to_beat.step > record.first_step:
            # It has annealed, so it wins a tie with its own phase, whose heads are merely surer.
            to_beat = replace(to_beat, loss=math.inf)
        if found.beats(to_beat, self.config.train.tie_margin, scores["samples"], progress.top):
            progress.best, self.state.best_features = found, features
            self.state.best_weights, self.state.best_table = self.engine.snapshot(), table
        figures = {key: scores[key] for key in (*task.metrics, "loss", "samples")}
        epoch = progress.step / self.schedule.steps_per_epoch
        self.events.validation(figures | {"select": task.select}, epoch, self._drift.measure())
        monitor = self.config.thaw.monitor
        return task.goodness(scores, task.select if monitor == "select" else monitor)
