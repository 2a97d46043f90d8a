"""Where a run stands. With the tensors, this is all that a checkpoint needs."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class PhaseRecord:
    name: str
    first_step: int
    stages: list[str]
    trainable_parameters: int
    steps: int = 0
    seconds: float = 0.0
    accuracy: float | None = None
    audited: bool = False
    validated_at: int = 0  # `steps` at the last validation
    plateau_best: float | None = None
    stale_validations: int = 0


@dataclass
class Best:
    step: int
    accuracy: float
    loss: float


@dataclass
class Progress:
    step: int = 0
    phases: list[PhaseRecord] = field(default_factory=list)
    best: Best | None = None
    skipped_in_a_row: int = 0
    loss_scale: float = 2.0**16
    steps_at_this_scale: int = 0

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "Progress":
        progress = cls(**record)
        progress.phases = [PhaseRecord(**phase) for phase in record["phases"]]
        progress.best = Best(**record["best"]) if record["best"] else None
        return progress
