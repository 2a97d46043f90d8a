"""Enter the phase; step; when due, validate and ask the schedule; when due, checkpoint."""

import time
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass

from finetune_app.data.samples import VALIDATION
from finetune_app.models.trunk import TrunkFactory
from finetune_app.runtime.errors import Interrupted, TrainingError
from finetune_app.thaw.phases import Phase
from finetune_app.training.audit import Audit
from finetune_app.training.feed import Batch, Feed
from finetune_app.training.job import Job
from finetune_app.training.journal import Journal
from finetune_app.training.saver import Saver
from finetune_app.training.state import State
from finetune_app.training.step import Outcome, Stepper
from finetune_app.training.validation import predict_split


@dataclass
class Loop:
    job: Job
    state: State
    trunks: TrunkFactory
    journal: Journal
    saver: Saver

    def run(self) -> None:
        """Train from where the state stands to the end of the schedule, or `run.max_steps`."""
        schedule, progress = self.job.schedule, self.state.progress
        for phase in schedule.phases[max(0, len(progress.phases) - 1) :]:
            if phase.index == len(progress.phases):
                if self._at_max_steps():
                    return
                self._begin(phase)
            if not schedule.phase_is_over(progress):
                self._train(phase)

    def _at_max_steps(self) -> bool:
        limit = self.job.config.run.max_steps
        return limit is not None and self.state.progress.step >= limit

    def _begin(self, phase: Phase) -> None:
        """What happens once in a phase, and not again when a run resumes inside it."""
        engine, progress = self.state.engine, self.state.progress
        if phase.config.restore_best and progress.best:
            engine.load(self.state.best_weights)
        engine.buffers.load(engine.buffers.averaged())  # a refrozen stage is then the same on all
        progress.phases.append(self.job.schedule.open_record(phase, progress.step))
        self.journal.phase(phase)

    def _train(self, phase: Phase) -> None:
        job, state, schedule = self.job, self.state, self.job.schedule
        progress, record = state.progress, state.progress.phases[-1]
        clock = time.perf_counter() - record.seconds
        state.engine.set_trainable(phase.trainable)
        state.optimizer.enter(phase)
        feed = Feed(job, state.engine, self.trunks, phase, record.first_step)
        self.journal.trunk(feed.why)
        stepper = Stepper(job, state.engine, state.optimizer, phase, feed.training_cut)
        batches = feed.batches(progress.step)

        try:
            while not schedule.phase_is_over(progress):
                outcome = Outcome()
                if not schedule.validation_is_due(progress):  # a resumed run may still owe one
                    if self._at_max_steps():
                        break
                    outcome = self._step(phase, stepper, batches)
                record.seconds = time.perf_counter() - clock
                if outcome.stop:
                    raise Interrupted
                if schedule.validation_is_due(progress):
                    schedule.observe(record, *self._validate(feed))
                if outcome.save or progress.step % job.config.checkpoint.every_steps == 0:
                    self.saver.save()
        except Interrupted:
            self.saver.save()
            raise
        self.saver.save()
        if record.validated_at < record.steps:
            # Cut short. After the checkpoint and unseen by the schedule, this cannot change
            # the course of a longer run.
            record.accuracy, _ = self._validate(feed)

    def _step(self, phase: Phase, stepper: Stepper, batches: Iterator[Batch]) -> Outcome:
        job, progress, record = self.job, self.state.progress, self.state.progress.phases[-1]
        started = time.perf_counter()
        rates = job.schedule.rates(progress)
        audit_is_due = job.config.thaw.audit and not record.audited
        audit = Audit(job, self.state.engine, phase) if audit_is_due else None
        with audit.watching() if audit else nullcontext():
            outcome = stepper.step(next(batches), rates, progress, self.saver.is_overdue())
        progress.step += 1
        record.steps += 1
        if audit and not outcome.skipped:
            self.journal.audit(phase, audit.faults(rates))
            record.audited = True
        self.state.optimizer.zero_grad()
        self.journal.step(phase, outcome, rates, time.perf_counter() - started)
        if progress.skipped_in_a_row >= job.config.train.max_skipped:
            raise TrainingError(
                f"Stopped after {progress.skipped_in_a_row} skipped batches in a row: "
                f"{outcome.skipped}. Training has diverged; lower optim.lr or set train.clip_norm."
            )
        return outcome

    def _validate(self, feed: Feed) -> tuple[float, float]:
        engine = self.state.engine
        found = predict_split(self.job, engine, VALIDATION, feed.validation, feed.validation_cut)
        scores = found.scores(self.job, VALIDATION)
        self.state.keep_if_best(scores, found)
        self.journal.validation(scores)
        return scores["accuracy"], scores["loss"]
