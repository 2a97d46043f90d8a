"""A planner says which phases come next, and its decisions are stored for a resume to replay.

A fixed list is the simplest planner. Those that measure are in auto/.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

from finetune_app.core.config import PhaseConfig
from finetune_app.core.files import read_record, write_record
from finetune_app.core.world import World
from finetune_app.models.network import Cut
from finetune_app.training.phases import Phase
from finetune_app.training.schedule import Progress, Schedule

# The log's key for decisions that come before there is a model, such as a search's.
BEFORE_THE_MODEL = -1


@dataclass(frozen=True)
class Decision:
    """A choice that a run made from measurements."""

    question: str
    choice: str
    reason: str
    evidence: list[dict[str, Any]] = field(default_factory=list)  # a row for each candidate
    # The phases that now follow those that have begun, or None if they stay as they were.
    phases: list[PhaseConfig] | None = None

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "Decision":
        decision = cls(**record)
        if record["phases"] is None:
            return decision
        return replace(decision, phases=[PhaseConfig(**phase) for phase in record["phases"]])

    def event_fields(self) -> dict[str, Any]:
        fields = asdict(self)
        del fields["phases"]
        fields["message"] = f"{self.question} {self.choice}. {self.reason}"
        return fields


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
    """The decision to skip an optional last phase that is unlikely to pay.

    It is not stored, so that a resume with a longer schedule decides again.
    """
    min_gain = schedule.config.least_gain
    upcoming = schedule.phases[len(progress.phases) :]
    is_optional_last = len(upcoming) == 1 and upcoming[0].config.optional
    if min_gain is None or len(progress.phases) < 2 or not is_optional_last:
        return None
    gain = progress.last_gain
    if gain >= min_gain:
        return None

    needed = f"{100 * min_gain:.3g}%"
    if gain >= 0:
        # Rounded down, or a near miss would read as if it had been enough.
        change = f"fell by {math.floor(100 * gain)}%"
    else:
        change = f"rose by {-gain:.0%}" if math.isfinite(gain) else "is not finite"
        needed = f"a fall of {needed}"
    reason = (
        f"Validation loss {change}, and the last phase needs {needed} (thaw.least_gain), "
        "so it is skipped."
    )
    return Decision(f"Go on to '{upcoming[0].name}'?", "No", reason)


class DecisionLog:
    """Each decision is on disk before anything acts on it."""

    def __init__(self, path: Path, world: World) -> None:
        self._path = path
        self._world = world
        self.made: dict[int, list[Decision]] = {}  # by the number of phases that had begun
        record = world.on_main(lambda: read_record(path) if path.exists() else None)
        if record:
            for phases_begun, entries in record["decisions"].items():
                self.made[int(phases_begun)] = [Decision.from_json(entry) for entry in entries]

    def add(self, phases_begun: int, decisions: Sequence[Decision]) -> None:
        if not decisions:
            return
        self.made[phases_begun] = list(decisions)
        entries = {}
        for key, made in self.made.items():
            entries[str(key)] = [asdict(decision) for decision in made]
        self._world.on_main(lambda: write_record(self._path, {"decisions": entries}))

    def applied_to(self, schedule: Schedule, up_to: int) -> Schedule:
        """The schedule as it stood once that many phases had begun and the next was chosen."""
        for phases_begun, decisions in sorted(self.made.items()):
            for decision in decisions:
                if phases_begun <= up_to and decision.phases is not None:
                    schedule = schedule.revised(phases_begun, decision.phases)
        return schedule
