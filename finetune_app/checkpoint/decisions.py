"""The decisions of a run, stored as soon as they are made."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from finetune_app.runtime.files import read_record, write_record
from finetune_app.runtime.world import World
from finetune_app.thaw.planner import Decision
from finetune_app.thaw.schedule import Schedule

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
