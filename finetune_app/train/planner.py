"""The decisions of a run, stored as soon as they are made."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

from finetune_app.core.config import PhaseConfig
from finetune_app.core.files import read_record, write_record
from finetune_app.core.world import World
from finetune_app.models.network import Cut
from finetune_app.train.phases import Phase
from finetune_app.train.schedule import Progress, Schedule

# A planner says which phases come next. A fixed list is the simplest one.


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

    def reserve_time(self, phase: Phase, cut: Cut | None) -> None:
        """As a phase starts from this cut: keep back the time that closing the run will take."""


class Measurements(Protocol):
    """What a planner can find out about the phases of a schedule that have not begun."""

    def seconds_left(self) -> float: ...

    def seconds_for(self, schedule: Schedule) -> float:
        """For all of them, and for closing the run."""

    def loss_after(self, schedule: Schedule) -> float:
        """The validation loss after a trial of the next one."""

    def reserve_time_to_close(self, phase: Phase, cut: Cut | None) -> None: ...


class FixedPlanner:
    """Follows the configured phases."""

    def decide(self, schedule: Schedule, progress: Progress) -> list[Decision]:
        return []

    def reserve_time(self, phase: Phase, cut: Cut | None) -> None:
        pass  # it does not look at the clock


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


# The decisions of a run, stored as soon as they are made.


BEFORE_THE_MODEL = -1


class DecisionLog:
    """By the number of phases that had begun. Each is on disk before anything acts on it."""

    def __init__(self, path: Path, world: World) -> None:
        self._path, self._world = path, world
        record = world.on_main(lambda: read_record(path) if path.exists() else None)
        stored = record["decisions"] if record else {}
        self.made = {int(at): list(map(Decision.from_json, made)) for at, made in stored.items()}

    def add(self, phases_begun: int, decisions: Sequence[Decision]) -> None:
        if decisions:
            self.made[phases_begun] = list(decisions)
            record = {str(at): list(map(asdict, made)) for at, made in self.made.items()}
            self._world.on_main(lambda: write_record(self._path, {"decisions": record}))

    def applied_to(self, schedule: Schedule, up_to: int) -> Schedule:
        """The schedule as it stood once that many phases had begun and the next was chosen."""
        for at, decisions in sorted(self.made.items()):
            for decision in decisions:
                if at <= up_to and decision.phases is not None:
                    schedule = schedule.revised(at, decision.phases)
        return schedule
