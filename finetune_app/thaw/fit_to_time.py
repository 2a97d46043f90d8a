"""Shorten a fixed schedule until it fits `run.minutes`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from finetune_app.config import PhaseConfig
from finetune_app.runtime.errors import UserError
from finetune_app.thaw.planner import Decision, Measurements
from finetune_app.thaw.progress import Progress
from finetune_app.thaw.schedule import Schedule

_MARGIN = 1.25  # what a refused budget should be, against the estimate


@dataclass(frozen=True)
class BudgetPlanner:
    """Shrinks all phases alike before the first, so that each still anneals to its end."""

    measure: Measurements
    minutes: float

    def decide(self, schedule: Schedule, progress: Progress) -> list[Decision]:
        if progress.phases:
            return []
        spans, question = schedule.spans(), "How long is the schedule?"
        needed, steps = self.measure.seconds_for(schedule), spans[-1].stop
        left = self.measure.seconds_left()
        evidence = [{"steps": steps, "seconds": round(needed, 1)}]
        if needed <= left:
            reason = f"It needs about {needed:.0f} s, and {left:.0f} s are left."
            return [Decision(question, f"All {steps} steps", reason, evidence)]

        def shortened(total: int) -> Schedule:
            phases = [
                phase.config
                if phase.solves
                else lasting(phase.config, len(span) * total / steps, schedule)
                for phase, span in zip(schedule.phases, spans, strict=True)
            ]
            return schedule.revised(0, phases)

        refuse_short_budget(self.minutes, self.measure.seconds_for(shortened(0)) - left)
        fitted = shortened(
            most_that_fit(steps, lambda n: self.measure.seconds_for(shortened(n)), left)
        )
        kept = fitted.spans()[-1].stop
        evidence.append({"steps": kept, "seconds": round(self.measure.seconds_for(fitted), 1)})
        reason = f"All would need about {needed:.0f} s, and {left:.0f} s are left."
        choice = f"{kept} of its {steps} steps"
        return [Decision(question, choice, reason, evidence, list(fitted.phase_configs))]


def lasting(phase: PhaseConfig, steps: float, schedule: Schedule) -> PhaseConfig:
    """The phase with a length that `thaw.stretch` turns into that many steps."""
    unstretched = max(1, math.floor(steps / schedule.config.stretch))
    return replace(phase, steps=unstretched, epochs=None, until_epoch=None, min_steps=1)


def most_that_fit(most: int, seconds_for: Callable[[int], float], seconds: float) -> int:
    """The largest count up to `most` that takes no longer, or 0."""
    low, high = 0, most
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if seconds_for(middle) <= seconds else (low, middle - 1)
    return low


def refuse_short_budget(minutes: float, seconds_missing: float) -> None:
    if seconds_missing > 0:
        enough = math.ceil((minutes + seconds_missing / 60) * _MARGIN * 10) / 10
        raise UserError(
            f"run.minutes={minutes:g} is too short for one pass over the images on this machine. "
            f"run.minutes={enough:g} would do, or a smaller data.image_size or model."
        )
