"""Where a run stands. With the tensors, this is all that a checkpoint needs."""

import math
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class TrunkPlan:
    """Whether a phase starts from cached activations, and which views it trains on."""

    cached_stages: int  # below the cut; 0 without a cache
    views: int | None  # None: a new view in every epoch
    why: str


@dataclass
class PhaseRecord:
    """What has happened in a phase so far."""

    name: str
    first_step: int
    stages: list[str]
    trainable_parameters: int
    trunk: TrunkPlan | None = None
    steps: int = 0
    seconds: float = 0.0
    # From the last validation: the metric of train.select, the loss, and any accuracy.
    score: float | None = None
    loss: float | None = None
    accuracy: float | None = None
    audited: bool = False
    validated_at: int = 0  # `steps` at the last validation
    plateau_best: float | None = None
    stale_validations: int = 0

    def note_scores(self, scores: dict[str, Any], select: str) -> None:
        self.score, self.loss, self.accuracy = (
            scores[select],
            scores["loss"],
            scores.get("accuracy"),
        )


@dataclass
class Best:
    """The validation that found the best model so far."""

    step: int
    goodness: float  # the metric of train.select, signed so that higher is better
    loss: float
    has_new_head: bool = False  # fitted for this validation, in place of the trained one

    def beats(
        self, other: "Best | None", tie_margin: float = 0, images: int = 1, top: float | None = None
    ) -> bool:
        """Of the models that tie with the run's `top` goodness, the lower loss wins.

        Ties with the kept model would lead down step by step. A loss that is not finite never wins.
        """
        if not other or not math.isfinite(self.loss):
            return math.isfinite(self.loss)
        top = max(self.goodness, other.goodness, -math.inf if top is None else top)
        # As for a share of the images. A loss or an error is negative here, and gets no margin.
        floor = top - tie_margin * math.sqrt(max(0, top * (1 - top)) / images)
        if min(self.goodness, other.goodness) > floor:
            return self.loss < other.loss
        return (self.goodness, -self.loss) > (other.goodness, -other.loss)


@dataclass
class Progress:
    """The step, the phases that have begun, and the counters that outlast a phase."""

    step: int = 0
    phases: list[PhaseRecord] = field(default_factory=list)
    best: Best | None = None
    top: float | None = None  # the highest goodness of any validation
    skipped_in_a_row: int = 0
    loss_scale: float = 2.0**16
    steps_at_this_scale: int = 0

    @property
    def last_gain(self) -> float:
        """The share by which the last phase cut the lowest loss that an earlier one ended on."""
        losses = (math.inf if own.loss is None else own.loss for own in self.phases)
        *earlier, last = (loss if math.isfinite(loss) else math.inf for loss in losses)
        return 1 - last / max(min(earlier), 1e-12)

    def phase_of(self, step: int) -> int:
        """The index of the phase that took this step. The first step is 1."""
        return sum(phase.first_step < step for phase in self.phases) - 1

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "Progress":
        progress = cls(**record)
        progress.phases = [
            PhaseRecord(**phase | {"trunk": phase.get("trunk") and TrunkPlan(**phase["trunk"])})
            for phase in record["phases"]
        ]
        progress.best = Best(**record["best"]) if record["best"] else None
        return progress
