"""Turn what happens in the loop into events. docs/reference/formats.md lists their fields."""

import math
import time
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from finetune_app.core.config import Config
from finetune_app.core.errors import TrainingError, listing
from finetune_app.tracking.recorder import Recorder
from finetune_app.training.phases import Phase
from finetune_app.training.schedule import Progress, TrunkPlan
from finetune_app.training.step import StepResult

_SMOOTHING = 0.1  # the weight of the latest timing in the moving average of seconds per step


class TrainingEvents:
    """Gives each event of the loop its fields, and times the steps."""

    def __init__(
        self, recorder: Recorder, progress: Progress, config: Config, batch_size: int
    ) -> None:
        self._recorder = recorder
        self._progress = progress
        self._config = config
        self._batch_size = batch_size
        self._seconds_per_step = 0.0  # until the phase's first timing
        self._timing_since = time.perf_counter()

    def record(self, kind: str, **fields: Any) -> None:
        self._recorder.record(kind, self._progress.step, **fields)
        if kind != "audit":  # what led up to any other event was not a step
            self._timing_since = time.perf_counter()

    def phase(self, phase: Phase, from_step: int) -> None:
        record = self._progress.phases[-1]
        self.record(
            "phase",
            index=phase.index,
            from_step=from_step,
            name=record.name,
            stages=record.stages,
            trainable_parameters=record.trainable_parameters,
        )
        self._seconds_per_step = 0.0

    def trunk(self, plan: TrunkPlan, used: bool) -> None:
        if plan.cached_stages and not used:
            self.record(
                "warning",
                message="The disk is too full to cache the frozen layers, so they run at each "
                "step. That rounds differently: the weights will be close to those of a cached "
                "run, but not the same to the last bit. Set another cache.dir.",
            )
        else:
            self.record("note", message=plan.sentence, **asdict(plan))

    def head_fit(self, evidence: dict[str, Any]) -> None:
        message = "The head was fitted to the frozen features"
        if "regularisation" in evidence:
            message += " by ridge regression"
        message += ", which counts as one step."
        if "trust_in_names" in evidence:
            message = (
                "The head was fitted to the labels and the class names. The names agree with the "
                f"labels {evidence['trust_in_names']:.0%} beyond chance, and count accordingly."
            )
        self.record("note", message=message, evidence=evidence)

    def steps(self, phase: Phase, results: Sequence[StepResult], steps_left: int) -> None:
        """Results may come late and several at once. `steps_left` counts from the present step."""
        if not results:
            return
        self._time_steps(len(results))
        record = self._progress.phases[-1]
        last_step = min(self._progress.step + steps_left, self._config.run.max_steps or math.inf)
        for result in results:
            if result.skipped:
                self._recorder.record(
                    "skipped", result.step, reason=result.skipped, in_a_row=result.skipped_in_a_row
                )
                continue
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
                lr=_rates_by_stage(phase, result.rates),
                images_per_second=self._batch_size / self._seconds_per_step,
                seconds_per_step=self._seconds_per_step,
                steps_left=last_step - result.step,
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
        self.record(
            "validation",
            phase=len(phases) - 1,
            epoch=epoch,
            **figures,
            seconds=self._progress.seconds,
            moved=moved,
        )

    def _time_steps(self, count: int) -> None:
        now = time.perf_counter()
        latest = (now - self._timing_since) / count
        self._timing_since = now
        average = self._seconds_per_step or latest
        self._seconds_per_step = average + _SMOOTHING * (latest - average)


def _rates_by_stage(phase: Phase, rates: Sequence[float]) -> dict[str, float]:
    """A stage's later groups are named by the phase that thawed them, as in `layer4@2`."""
    by_stage = {}
    for group, rate in zip(phase.groups, rates, strict=True):
        if group.stage in by_stage:
            by_stage[f"{group.stage}@{group.thawed_in}"] = rate
        else:
            by_stage[group.stage] = rate
    return by_stage
