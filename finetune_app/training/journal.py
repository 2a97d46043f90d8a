"""Turn what happens in the loop into events. docs/formats.md lists their fields."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from finetune_app.runtime.errors import TrainingError, listing
from finetune_app.thaw.phases import Phase
from finetune_app.tracking.recorder import Recorder
from finetune_app.training.drift import Drift
from finetune_app.training.job import Job
from finetune_app.training.state import State
from finetune_app.training.step import Outcome

_PACE_SMOOTHING = 0.1


class Journal:
    def __init__(self, job: Job, state: State, recorder: Recorder, drift: Drift) -> None:
        self._job, self._state, self._recorder, self._drift = job, state, recorder, drift
        self._seconds_per_step = 0.0

    def _record(self, kind: str, **fields: Any) -> None:
        self._recorder.record(kind, self._state.progress.step, **fields)

    def phase(self, phase: Phase) -> None:
        record = asdict(self._state.progress.phases[-1])
        fields = {key: record[key] for key in ("name", "stages", "trainable_parameters")}
        self._record("phase", index=phase.index, **fields)
        self._seconds_per_step = 0.0

    def trunk(self, why: str) -> None:
        self._record("note", message=f"Trunk cache {why}.")

    def step(self, phase: Phase, outcome: Outcome, rates: Sequence[float], seconds: float) -> None:
        job, progress = self._job, self._state.progress
        record = progress.phases[-1]
        if outcome.skipped:
            self._record("skipped", reason=outcome.skipped, in_a_row=progress.skipped_in_a_row)
            return
        pace = self._seconds_per_step or seconds
        self._seconds_per_step = pace + _PACE_SMOOTHING * (seconds - pace)
        lr: dict[str, float] = {}
        for group, rate in zip(phase.groups, rates, strict=True):
            lr[f"{group.stage}@{group.thawed_in}" if group.stage in lr else group.stage] = rate
        left = job.schedule.steps_left(progress)
        if job.config.run.max_steps:
            left = min(left, job.config.run.max_steps - progress.step)
        self._record(
            "train",
            keep=record.steps == 1 or progress.step % job.config.train.log_every_steps == 0,
            phase=phase.index,
            phase_name=phase.name,
            trainable_parameters=record.trainable_parameters,
            loss=outcome.loss,
            grad_norm=outcome.grad_norm,
            lr=lr,
            images_per_second=job.sampler.batch_size / self._seconds_per_step,
            seconds_per_step=self._seconds_per_step,
            steps_left=left,
        )

    def audit(self, phase: Phase, faults: Sequence[str]) -> None:
        """Raises when the audit found a fault."""
        verdict = f"failed: {faults[0]}" if faults else "passed"
        self._record("audit", phase=phase.index, passed=not faults, verdict=verdict)
        if faults:
            raise TrainingError(
                f"The thaw audit failed in phase '{phase.name}', so training would be wrong:"
                f"{listing(faults, 5)}"
            )

    def validation(self, scores: dict[str, Any]) -> None:
        progress = self._state.progress
        self._record(
            "validation",
            phase=len(progress.phases) - 1,
            epoch=progress.step / self._job.sampler.steps_per_epoch,
            **{key: scores[key] for key in ("accuracy", "balanced_accuracy", "loss", "samples")},
            seconds=sum(record.seconds for record in progress.phases),
            moved=self._drift.measure(),
        )
