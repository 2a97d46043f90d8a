"""Where a run stands (`Progress`), and what follows from that (`Schedule`).

The schedule says when to validate, when a phase ends, and each group's learning rate. It has no
state of its own, so the progress and the tensors are all that a checkpoint needs.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from finetune_app.core.config import PhaseConfig, ThawConfig
from finetune_app.models.stages import Stage, parameter_sizes
from finetune_app.training.phases import Phase, describe, resolve_phases

# The defaults of torch's OneCycleLR.
_ONE_CYCLE_RISE = 0.3  # the share of the steps in which the rate rises
_ONE_CYCLE_START = 1 / 25  # the first rate, as a share of the peak


@dataclass(frozen=True)
class TrunkPlan:
    """Whether a phase starts from cached activations, and which views it trains on."""

    cached_stages: int  # below the cut; 0 without a cache
    views: int | None  # None: a new view in every epoch
    why: str  # "after STAGE ...", or "not used: REASON"

    @property
    def sentence(self) -> str:
        if self.cached_stages:
            return f"Frozen layers run only once: their output is cached {self.why}."
        return f"Nothing is cached, as {self.why.removeprefix('not used: ')}."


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
    plateau_best: float | None = None  # of thaw.monitor, signed so that lower is better
    stale_validations: int = 0

    def note_scores(self, scores: dict[str, Any], select: str) -> None:
        self.score = scores[select]
        self.loss = scores["loss"]
        self.accuracy = scores.get("accuracy")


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
        """Within `tie_margin` standard errors of the run's `top` goodness, the lower loss wins.

        Ties with the kept model would lead down step by step. A loss that is not finite never wins.
        """
        if not math.isfinite(self.loss):
            return False
        if other is None:
            return True
        highest = max(self.goodness, other.goodness)
        if top is not None:
            highest = max(highest, top)
        # As for a share of the images. A loss or an error is negative here, and gets no margin.
        standard_error = math.sqrt(max(0, highest * (1 - highest)) / images)
        both_tie = min(self.goodness, other.goodness) > highest - tie_margin * standard_error
        if both_tie or self.goodness == other.goodness:
            return self.loss < other.loss
        return self.goodness > other.goodness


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
    def seconds(self) -> float:
        """Spent in all phases so far."""
        return sum(phase.seconds for phase in self.phases)

    @property
    def last_gain(self) -> float:
        """The share by which the last phase cut the lowest loss that an earlier one ended on."""
        losses = []
        for record in self.phases:
            if record.loss is not None and math.isfinite(record.loss):
                losses.append(record.loss)
            else:
                losses.append(math.inf)
        lowest_before = max(min(losses[:-1]), 1e-12)
        return 1 - losses[-1] / lowest_before

    def phase_of(self, step: int) -> int:
        """The index of the phase that took this step. The first step is 1."""
        return sum(record.first_step < step for record in self.phases) - 1

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "Progress":
        phases = []
        for fields in record["phases"]:
            phase = PhaseRecord(**fields)
            if phase.trunk:
                phase.trunk = TrunkPlan(**fields["trunk"])
            phases.append(phase)
        best = Best(**record["best"]) if record["best"] else None
        return replace(cls(**record), phases=phases, best=best)


@dataclass(frozen=True)
class Schedule:
    """The phases of a run, laid out over the steps of one data set."""

    config: ThawConfig
    phase_configs: Sequence[PhaseConfig]
    optim: dict[str, Any]
    stages: Sequence[Stage]
    fittable_head: Collection[str] = ()  # the head's parameters, if it can be fitted directly
    steps_per_epoch: int = 1
    validation_epochs: float = 1.0

    @cached_property
    def phases(self) -> list[Phase]:
        return resolve_phases(
            self.phase_configs, self.optim, self.stages, self.config.depth_decay, self.fittable_head
        )

    def steps_between_validations(self, phase: Phase) -> int:
        """A phase that `min_steps` lengthens is validated no more often in all for that."""
        config = phase.config
        epoch_steps: float = self.steps_per_epoch
        if config.epochs and not (config.steps or config.patience):
            epoch_steps = max(epoch_steps, config.min_steps / config.epochs)
        return max(1, round(self.validation_epochs * epoch_steps))

    def revised(self, kept: int, following: Sequence[PhaseConfig]) -> "Schedule":
        """With other phases after the first `kept`."""
        return replace(self, phase_configs=[*self.phase_configs[:kept], *following])

    def open_record(self, phase: Phase, step: int) -> PhaseRecord:
        sizes = parameter_sizes(self.stages)
        trainable_parameters = sum(sizes[name] for name in phase.trainable)
        stages = describe(phase.trainable, self.stages)
        return PhaseRecord(phase.name, step, stages, trainable_parameters)

    def rates(self, progress: Progress) -> list[float]:
        """The rate of each of the current phase's groups, for the step about to be taken."""
        phase, record = self._current(progress)
        done = record.steps / self.length(phase, record.first_step)
        if self.config.shape_over == "run":
            # Measured on the plan, so a phase that ends early skips its part of the curve.
            spans = self.spans()
            span = spans[phase.index]
            done = (span.start + done * len(span)) / spans[-1].stop
        curve = _curve(self.config.shape, done)
        rates = []
        for group in phase.groups:
            steps_since_thaw = progress.step - progress.phases[group.thawed_in].first_step
            warmup = min(1.0, (steps_since_thaw + 1) / max(1, self.config.warmup_steps))
            rates.append(group.peak_lr * warmup * curve)
        return rates

    def validation_is_due(self, progress: Progress) -> bool:
        phase, record = self._current(progress)
        if record.validated_at >= record.steps:
            return False
        is_at_interval = record.steps % self.steps_between_validations(phase) == 0
        return is_at_interval or self.is_at_last_step(progress)

    def observe(self, record: PhaseRecord, goodness: float) -> None:
        """Count the validations since `thaw.monitor` last improved. Higher is better."""
        record.validated_at = record.steps
        badness = -goodness
        to_beat = math.inf if record.plateau_best is None else record.plateau_best
        if badness < to_beat - self.config.min_delta:
            record.plateau_best = badness
            record.stale_validations = 0
        else:
            record.stale_validations += 1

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

    def length(self, phase: Phase, first_step: int) -> int:
        """The most steps that the phase takes when it starts at `first_step`."""
        config = phase.config
        if phase.solves:
            return 1
        if config.until_epoch is not None:
            last_step = round(config.until_epoch * self.steps_per_epoch * self.config.stretch)
            if last_step <= first_step:
                return self.steps_per_epoch  # as finetuning-scheduler does
            return last_step - first_step
        steps = config.steps or (config.epochs or 0) * self.steps_per_epoch
        return max(1, round(max(steps, config.min_steps) * self.config.stretch))

    def spans(self) -> list[range]:
        """Each phase's steps, if none ends early on a plateau."""
        spans = []
        start = 0
        for phase in self.phases:
            stop = start + self.length(phase, start)
            spans.append(range(start, stop))
            start = stop
        return spans

    def steps_left(self, progress: Progress) -> int:
        """If no phase ends early on a plateau from here on."""
        phases_begun = len(progress.phases)
        end = progress.step
        if 0 < phases_begun <= len(self.phases) and not self.phase_is_over(progress):
            phase, record = self._current(progress)
            end += self.length(phase, record.first_step) - record.steps
        for phase in self.phases[phases_begun:]:
            end += self.length(phase, end)
        return end - progress.step

    def frozen_stages(self, phase: Phase) -> int:
        """How many stages lie below the lowest that the phase trains."""
        trained = {group.stage for group in phase.groups}
        return next(index for index, stage in enumerate(self.stages) if stage.name in trained)

    def never_thawed(self) -> list[str]:
        frozen = {name for stage in self.stages for name in stage.base}
        for phase in self.phases:
            frozen.difference_update(phase.trainable)
        return describe(frozen, self.stages)

    def warnings(self, max_steps: int | None) -> list[str]:
        warnings = []
        earliest_start = 0
        for phase, span in zip(self.phases, self.spans(), strict=True):
            title = f"Phase '{phase.name}'"
            if max_steps is not None and earliest_start >= max_steps:
                warnings.append(f"{title} is never reached: run.max_steps={max_steps}.")
            last_epoch = phase.config.until_epoch
            start_epoch = span.start / self.steps_per_epoch
            if last_epoch is not None and last_epoch * self.config.stretch <= start_epoch:
                warnings.append(f"{title} may start past its last epoch; it gets one.")
            earliest_start += 1 if phase.config.patience else len(span)
        return warnings

    def _current(self, progress: Progress) -> tuple[Phase, PhaseRecord]:
        return self.phases[len(progress.phases) - 1], progress.phases[-1]


def _curve(shape: str, done: float) -> float:
    """The rate as a share of its peak, once this share of the steps is done."""
    if shape == "constant":
        return 1.0
    if shape == "cosine":
        return _cosine_decay(done)
    if done < _ONE_CYCLE_RISE:
        return 1 - (1 - _ONE_CYCLE_START) * _cosine_decay(done / _ONE_CYCLE_RISE)
    return _cosine_decay((done - _ONE_CYCLE_RISE) / (1 - _ONE_CYCLE_RISE))


def _cosine_decay(done: float) -> float:
    return (1 + math.cos(math.pi * done)) / 2
