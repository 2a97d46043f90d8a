"""How the trainings of a run with folds get their schedules."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from finetune_app.config import PhaseConfig
from finetune_app.runtime.errors import UserError
from finetune_app.runtime.run_folder import Event
from finetune_app.thaw.fit_to_time import lasting
from finetune_app.thaw.planner import Decision, Planner
from finetune_app.thaw.progress import Progress
from finetune_app.thaw.schedule import Schedule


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


@dataclass(frozen=True)
class Committed:
    """Never refuses the budget. Once most of it is spent, ending late beats ending with nothing."""

    planner: Planner

    def decide(self, schedule: Schedule, progress: Progress) -> list[Decision]:
        try:
            return self.planner.decide(schedule, progress)
        except UserError:
            if progress.phases:
                raise
            reason = "The time left is too short for more."
            first = [schedule.phase_configs[0]]
            return [Decision("How long is the schedule?", "One phase", reason, [], first)]
