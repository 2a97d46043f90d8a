"""A planner says which phases come next. A fixed list is the simplest one."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Protocol

from finetune_app.config import PhaseConfig
from finetune_app.thaw.progress import Progress
from finetune_app.thaw.schedule import Schedule


@dataclass(frozen=True)
class Decision:
    """A choice that a run made from measurements. It is stored, and a resume replays it."""

    question: str
    choice: str
    reason: str
    evidence: list[dict[str, Any]] = field(default_factory=list)  # a row for each candidate
    # The phases that now follow those that have begun, or None if they stay as they were.
    phases: list[PhaseConfig] | None = None

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "Decision":
        phases = record["phases"] and [PhaseConfig(**phase) for phase in record["phases"]]
        return replace(cls(**record), phases=phases)

    def event_fields(self) -> dict[str, Any]:
        fields = {key: value for key, value in asdict(self).items() if key != "phases"}
        return fields | {"message": f"{self.question} {self.choice}. {self.reason}"}


class Planner(Protocol):
    """Asked on all ranks before each phase and after the last, and must answer alike on all."""

    def decide(self, schedule: Schedule, progress: Progress) -> list[Decision]: ...


class Measurements(Protocol):
    """What a planner can find out about the phases of a schedule that have not begun."""

    def seconds_left(self) -> float: ...

    def seconds_for(self, schedule: Schedule) -> float:
        """For all of them, and for closing the run."""

    def loss_after(self, schedule: Schedule) -> float:
        """The validation loss after a trial of the next one."""


class FixedPlanner:
    """Follows the configured phases."""

    def decide(self, schedule: Schedule, progress: Progress) -> list[Decision]:
        return []


def ending_early(schedule: Schedule, progress: Progress) -> Decision | None:
    """Before an optional last phase that is unlikely to pay.

    It is not stored, so that a resume with a longer schedule decides again.
    """
    coming, least = schedule.phases[len(progress.phases) :], schedule.config.least_gain
    if least is None or len(progress.phases) < 2 or [p.config.optional for p in coming] != [True]:
        return None
    if (gain := progress.last_gain) >= least:
        return None
    reason = f"The last phase changed the loss by {-gain:+.0%}, short of thaw.least_gain."
    return Decision(f"Go on to '{coming[0].name}'?", "No", reason)
