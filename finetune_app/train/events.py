"""Turn what happens in the loop into events. docs/formats.md lists their fields."""

import time
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from finetune_app.core.config import Config
from finetune_app.core.errors import TrainingError, listing
from finetune_app.tracking.recorder import Recorder
from finetune_app.train.phases import Phase
from finetune_app.train.schedule import Progress, TrunkPlan
from finetune_app.train.step import StepResult

_PACE_SMOOTHING = 0.1


class TrainingEvents:
    """Gives each event of the loop its fields."""

    def __init__(
        self, recorder: Recorder, progress: Progress, config: Config, batch_size: int
    ) -> None:
        self._recorder, self._progress = recorder, progress
        self._config, self._batch_size = config, batch_size
        self._seconds_per_step, self._last_step_at = 0.0, time.perf_counter()

    def record(self, kind: str, **fields: Any) -> None:
        self._recorder.record(kind, self._progress.step, **fields)
        if kind != "audit":  # what led up to any other event was not a step
            self._last_step_at = time.perf_counter()

    def phase(self, phase: Phase, from_step: int) -> None:
        record = vars(self._progress.phases[-1])
        fields = {key: record[key] for key in ("name", "stages", "trainable_parameters")}
        self.record("phase", index=phase.index, from_step=from_step, **fields)
        self._seconds_per_step = 0.0

    def trunk(self, plan: TrunkPlan, used: bool) -> None:
        if plan.cached_stages and not used:
            self.record(
                "warning",
                message="The disk is too full for the trunk cache, so this phase computes the same "
                "views at each step. That rounds differently: the weights will be close to those "
                "of a cached run, but not the same to the last bit. Set another cache.dir.",
            )
        else:
            self.record("note", message=f"Trunk cache {plan.why}.", **asdict(plan))

    def head_fit(self, phase: Phase, evidence: dict[str, Any]) -> None:
        how = ", with its regularisation chosen on the training split" * (
            "regularisation" in evidence
        )
        message = (
            f"Fitted the head directly{how}. To train it by steps, set "
            f"thaw.phases.{phase.index}.solve=false."
        )
        self.record("note", message=message, evidence=evidence)

    def steps(self, phase: Phase, results: Sequence[StepResult], steps_left: int) -> None:
        """Results may come late and several at once. `steps_left` counts from the present step."""
        if not results:
            return
        now, record = time.perf_counter(), self._progress.phases[-1]
        seconds, self._last_step_at = (now - self._last_step_at) / len(results), now
        pace = self._seconds_per_step or seconds
        self._seconds_per_step = pace + _PACE_SMOOTHING * (seconds - pace)
        end = min(self._progress.step + steps_left, self._config.run.max_steps or float("inf"))
        for result in results:
            if result.skipped:
                in_a_row = result.skipped_in_a_row
                self._recorder.record(
                    "skipped", result.step, reason=result.skipped, in_a_row=in_a_row
                )
                continue
            lr: dict[str, float] = {}
            for group, rate in zip(phase.groups, result.rates, strict=True):
                lr[f"{group.stage}@{group.thawed_in}" if group.stage in lr else group.stage] = rate
            is_first = result.step == record.first_step + 1
            self._recorder.record(
                "train",
                result.step,
                keep=is_first or result.step % self._config.train.log_every_steps == 0,
                phase=phase.index,
                phase_name=phase.name,
                trainable_parameters=record.trainable_parameters,
                loss=result.loss,
                grad_norm=result.grad_norm,
                lr=lr,
                images_per_second=self._batch_size / self._seconds_per_step,
                seconds_per_step=self._seconds_per_step,
                steps_left=end - result.step,
            )

    def audit(self, phase: Phase, faults: Sequence[str]) -> None:
        """Raises when the audit found a fault."""
        verdict = f"failed: {faults[0]}" if faults else "passed"
        self.record("audit", phase=phase.index, passed=not faults, verdict=verdict)
        if faults:
            raise TrainingError(
                f"The thaw audit failed in phase '{phase.name}', so training would be wrong:"
                f"{listing(faults, 5)}"
            )

    def validation(self, figures: dict[str, Any], epoch: float, moved: dict[str, float]) -> None:
        phases = self._progress.phases
        seconds = sum(record.seconds for record in phases)
        self.record(
            "validation",
            phase=len(phases) - 1,
            epoch=epoch,
            **figures,
            seconds=seconds,
            moved=moved,
        )
