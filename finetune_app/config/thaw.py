"""The `thaw` keys."""

from dataclasses import field
from typing import Any

from finetune_app.config.fields import (
    NOT_NEGATIVE,
    POSITIVE,
    SWITCH,
    auto_or,
    one_of,
    section,
    setting,
)
from finetune_app.runtime.errors import UserError


@section
class PhaseConfig:
    """A stretch of training during which the same parameters are trainable."""

    name: str | None = None
    # What to add to the trainable parameters of the phase before, and then what to take away.
    thaw: list[str] = field(default_factory=list)
    freeze: list[str] = field(default_factory=list)
    # The length: exactly one of these. until_epoch counts from the start of the run.
    steps: int | None = setting(None, POSITIVE)
    epochs: float | None = setting(None, POSITIVE)
    until_epoch: int | None = setting(None, POSITIVE)
    # A lower bound on the length, for small data sets.
    min_steps: int = setting(1, POSITIVE)
    # End after this many validations without a gain in thaw.monitor.
    patience: int | None = setting(None, POSITIVE)
    # The rate of what this phase thaws, now and later. Default: the optimizer's. Where it thaws
    # nothing new, the rate of what it names, or of everything trainable.
    lr: float | None = setting(None, NOT_NEGATIVE)
    # Multiplies every rate during this phase.
    lr_scale: float = setting(1.0, NOT_NEGATIVE)
    # As the last phase, it is left out unless the one before has reached thaw.least_gain.
    optional: bool = False
    # First go back to the best weights so far.
    restore_best: bool = False
    # Switch to this optimizer, with fresh state, from this phase on.
    optim: dict[str, Any] | None = None
    # Replaces cache.views in this phase.
    views: int | None = setting(None, POSITIVE)
    # Fit the head directly to the frozen features, in one step. With auto, the length above
    # applies only where that cannot be done.
    solve: str = setting("false", SWITCH)
    # Score and keep the phase's last model under a head that is fitted directly to its features.
    # A later phase goes on with the head that the steps trained.
    refit_head: bool = False


@section
class ThawConfig:
    """The schedule: its phases, and the curve of their learning rates."""

    phases: list[PhaseConfig] = field(default_factory=list)
    # auto keeps the first phase, and chooses the others as the run goes.
    planner: str = setting("fixed", one_of("fixed", "auto"))
    # The share of the validation loss that a phase must take off for an optional one to follow.
    least_gain: float | None = setting(None, NOT_NEGATIVE)
    # A finetuning-scheduler file, in place of the phases.
    file: str | None = None
    # Multiplies the length of every phase.
    stretch: float = setting(1.0, POSITIVE)
    # The learning-rate curve, and whether it spans the run or each phase.
    shape: str = setting("constant", one_of("cosine", "one_cycle", "constant"))
    shape_over: str = setting("run", one_of("run", "phase"))
    # The steps over which a newly thawed group's rate rises.
    warmup_steps: int = setting(0, NOT_NEGATIVE)
    # The stem's rate as a share of the head's. auto takes the model family's.
    depth_decay: Any = setting(1.0, auto_or(POSITIVE))
    # What a plateau watches: loss, a metric of the task, or select for that of train.select.
    monitor: str = "loss"
    # The least gain that counts.
    min_delta: float = setting(0.0, NOT_NEGATIVE)
    # The cap on a phase from thaw.file that only a plateau would end.
    max_epochs: int = setting(10, POSITIVE)
    # Check each thaw on its first step.
    audit: bool = True

    def check(self) -> None:
        if self.file and self.phases:
            raise UserError("thaw.file needs thaw=file, so that no preset's phases apply.")
        if not self.file and not self.phases:
            raise UserError("The schedule is empty: set thaw.phases or thaw.file.")
