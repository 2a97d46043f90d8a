"""When a phase ends, and what each group's learning rate is at each step."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from finetune_app.core.config import PhaseConfig, ThawConfig
from finetune_app.models.stages import Stage
from finetune_app.train.phases import Phase, describe, resolve_phases

# Where a run stands. With the tensors, this is all that a checkpoint needs.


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


# When a phase ends, and what each group's learning rate is at each step.


_ONE_CYCLE_RISE, _ONE_CYCLE_START = 0.3, 1 / 25


@dataclass(frozen=True)
class Schedule:
    """The phases of a run, laid out over the steps of one data set."""

    config: ThawConfig
    phase_configs: Sequence[PhaseConfig]
    optim: dict[str, Any]
    stages: Sequence[Stage]
    linear_head: Collection[str] = ()  # the head's parameters, if it can be fitted directly
    steps_per_epoch: int = 1
    validation_epochs: float = 1.0

    @cached_property
    def phases(self) -> list[Phase]:
        decay = self.config.depth_decay
        return resolve_phases(self.phase_configs, self.optim, self.stages, decay, self.linear_head)

    def revised(self, kept: int, following: Sequence[PhaseConfig]) -> "Schedule":
        return replace(self, phase_configs=[*self.phase_configs[:kept], *following])

    def length(self, phase: Phase, first_step: int) -> int:
        """The most steps that the phase takes when it starts at `first_step`."""
        config, per_epoch = phase.config, self.steps_per_epoch
        if phase.solves:
            return 1
        if config.until_epoch is not None:
            left = round(config.until_epoch * per_epoch * self.config.stretch) - first_step
            return left if left > 0 else per_epoch  # as finetuning-scheduler does
        steps = config.steps or (config.epochs or 0) * per_epoch
        return max(1, round(max(steps, config.min_steps) * self.config.stretch))

    def spans(self) -> list[range]:
        """Each phase's steps, if none ends early on a plateau."""
        spans: list[range] = []
        for phase in self.phases:
            first = spans[-1].stop if spans else 0
            spans.append(range(first, first + self.length(phase, first)))
        return spans

    def steps_left(self, progress: Progress) -> int:
        end = progress.step
        for phase in self.phases[max(0, len(progress.phases) - 1) :]:
            if phase.index >= len(progress.phases):
                end += self.length(phase, end)
            elif not self.phase_is_over(progress):
                record = progress.phases[-1]
                end += self.length(phase, record.first_step) - record.steps
        return end - progress.step

    def frozen_stages(self, phase: Phase) -> int:
        """How many stages lie below the lowest that the phase trains."""
        trained = {group.stage for group in phase.groups}
        return next(i for i, stage in enumerate(self.stages) if stage.name in trained)

    def open_record(self, phase: Phase, step: int) -> PhaseRecord:
        sizes = {name: size for stage in self.stages for name, size in stage.parameters.items()}
        count = sum(sizes[name] for name in phase.trainable)
        return PhaseRecord(phase.name, step, describe(phase.trainable, self.stages), count)

    def _current(self, progress: Progress) -> tuple[Phase, PhaseRecord]:
        return self.phases[len(progress.phases) - 1], progress.phases[-1]

    @property
    def steps_between_validations(self) -> int:
        return max(1, round(self.validation_epochs * self.steps_per_epoch))

    def validation_is_due(self, progress: Progress) -> bool:
        record = progress.phases[-1]
        is_due = self.is_at_last_step(progress) or not record.steps % self.steps_between_validations
        return record.validated_at < record.steps and is_due

    def is_at_last_step(self, progress: Progress) -> bool:
        phase, record = self._current(progress)
        return record.steps >= self.length(phase, record.first_step)

    def phase_is_over(self, progress: Progress) -> bool:
        """A phase ends only on a validation."""
        phase, record = self._current(progress)
        if record.validated_at < record.steps:
            return False
        patience = phase.config.patience or math.inf
        if record.stale_validations >= patience and record.steps >= phase.config.min_steps:
            return True
        return self.is_at_last_step(progress)

    def observe(self, record: PhaseRecord, goodness: float) -> None:
        """Count the validations since `thaw.monitor` last improved. Higher is better."""
        record.validated_at, value = record.steps, -goodness
        to_beat = math.inf if record.plateau_best is None else record.plateau_best
        if value < to_beat - self.config.min_delta:
            record.plateau_best, record.stale_validations = value, 0
        else:
            record.stale_validations += 1

    def rates(self, progress: Progress) -> list[float]:
        """The rate of each of the current phase's groups, for the step about to be taken."""
        phase, record = self._current(progress)
        done = record.steps / self.length(phase, record.first_step)
        if self.config.shape_over == "run":
            # Measured on the plan, so a phase that ends early skips its part of the curve.
            spans = self.spans()
            done = (spans[phase.index].start + done * len(spans[phase.index])) / spans[-1].stop
        shape = _shape(self.config.shape, done)
        rates = []
        for group in phase.groups:
            age = progress.step - progress.phases[group.thawed_in].first_step
            warmup = min(1.0, (age + 1) / max(1, self.config.warmup_steps))
            rates.append(group.peak_lr * warmup * shape)
        return rates

    def warnings(self, max_steps: int | None) -> list[str]:
        found = []
        earliest = 0
        for phase, span in zip(self.phases, self.spans(), strict=True):
            if max_steps is not None and earliest >= max_steps:
                found.append(f"Phase '{phase.name}' is never reached: run.max_steps={max_steps}.")
            deadline = phase.config.until_epoch
            epoch = span.start / self.steps_per_epoch
            if deadline is not None and deadline * self.config.stretch <= epoch:
                found.append(f"Phase '{phase.name}' may start past its last epoch; it gets one.")
            earliest += 1 if phase.config.patience else len(span)
        return found

    def never_thawed(self) -> list[str]:
        never = {name for stage in self.stages for name in stage.base}
        never.difference_update(*(phase.trainable for phase in self.phases))
        return describe(never, self.stages)


def _shape(name: str, done: float) -> float:
    def falling(fraction: float) -> float:
        return (1 + math.cos(math.pi * fraction)) / 2

    if name == "constant":
        return 1.0
    if name == "cosine":
        return falling(done)
    if done < _ONE_CYCLE_RISE:
        return 1 - (1 - _ONE_CYCLE_START) * falling(done / _ONE_CYCLE_RISE)
    return falling((done - _ONE_CYCLE_RISE) / (1 - _ONE_CYCLE_RISE))
