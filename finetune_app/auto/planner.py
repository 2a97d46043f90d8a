"""The planners that measure.

`BudgetPlanner` shortens a fixed schedule until it fits `run.minutes`. `AutoPlanner`, for
`thaw=auto`, chooses each phase's depth, rate and length from how the earlier ones went.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from finetune_app.auto.trials import Trials
from finetune_app.core.config import Config, PhaseConfig
from finetune_app.core.deadline import (
    FIRST_THAW_SHARE,
    MIN_THAW_SHARE,
    RATE_TRIALS_SHARE,
    refuse_short_budget,
)
from finetune_app.models.network import Cut
from finetune_app.models.probe import body_uses_batch_statistics
from finetune_app.training.phases import Phase
from finetune_app.training.planner import Decision, FixedPlanner, Measurements, Planner
from finetune_app.training.schedule import PhaseRecord, Progress, Schedule


class _Depth(NamedTuple):
    selector: str
    name: str
    lr_scale: float = 1.0


_TOP_QUARTER = _Depth("top:25%", "top quarter")
_TOP_HALF = _Depth("top:50%", "top half")
_DEPTHS = (_TOP_QUARTER, _TOP_HALF, _Depth("all", "all"))
# Batch statistics keep every layer's output in scale, so the body can take a far higher Adam rate.
# The first layers stay frozen, as such a rate would undo their filters.
_BATCHNORM_LR_FACTOR = 4
_BATCHNORM_DEPTHS = (_TOP_QUARTER, _TOP_HALF, _Depth("top:75%", "top three quarters", 0.5))

# The first thaw lasts an epoch, within these: fewer steps show nothing, and more delay the choice.
_MIN_FIRST_STEPS = 30
_MAX_FIRST_STEPS = 400
_MIN_STEPS = 8  # a shorter phase is mostly warm-up
_MIN_STEPS_FOR_HALF = 20  # with time for fewer, the top quarter's extra steps are worth more
# Of a phase's steps, against those of all thaws before it. So a wrong rate shows before much time
# is spent, and the last phase still gets nearly all of it.
_MAX_GROWTH = 12
_MAX_VIEWS = 4  # of a cached trunk. Each costs a pass over the images
_TRIAL_STEPS = 12  # enough for a rate that is too high to raise the loss
_TRIAL_LR_SCALES = (1 / 3, 1.0, 3.0)  # rates that are closer do about equally well
_TRIAL_TIE = 1.03  # a loss within this factor of the lowest is as good
# Gains are the share by which a phase lowered the validation loss.
_MIN_GAIN = 0.03  # less is within the noise of a validation split
_MAX_DIP = 0.5  # a short thaw of DINOv2 at a good rate raises the loss by up to a third
_LONG_PHASE_STEPS = 1000  # where so many gain nothing, the rest of run.minutes is given back
_LARGE_GAIN = 0.15  # it shows that the pretrained features do not suit the data
# Going deeper costs steps, which is worth more where the features do not suit the data. A deeper
# phase must have time for this many times the steps of the last.
_GROWTH_TO_DEEPEN = 8
_GROWTH_TO_DEEPEN_AFTER_LARGE_GAIN = 5

# Half of what a thaw needs, so that an estimate which is too high does not cost the thaw.
_MIN_SPARE_SHARE = MIN_THAW_SHARE / 2

_WHAT_NEXT = "What trains next?"
_NO_TIME = "The time left is too short for another phase."


def choose_planner(config: Config, trials: Trials) -> Planner:
    minutes = config.run.minutes
    if trials.parts.evaluator.gone:
        return HeadPlanner("Without the old images, a thaw would make the model forget them.")
    if trials.parts.dataset.source.inherited_classes:
        return HeadPlanner("With so few labels, a thaw would lose what the classes' names say.")
    if config.thaw.planner != "auto":
        return BudgetPlanner(trials, minutes) if minutes else FixedPlanner()
    backbone = trials.parts.backbone
    task = trials.parts.evaluator.task
    return AutoPlanner(
        trials,
        minutes,
        goodness=lambda record: task.goodness({task.select: record.score}, task.select),
        uses_batch_statistics=body_uses_batch_statistics(
            backbone.layout.stages, backbone.probe, config.train.update_batchnorm
        ),
        was_searched=bool(config.search.image_sizes),
        may_refit=not backbone.head_has_own_fit,  # whose fit takes as long as a thaw
    )


@dataclass
class HeadPlanner(FixedPlanner):
    """For an update that rests on stored features or on names, which hold for this body alone."""

    reason: str

    def decide(self, schedule: Schedule, progress: Progress) -> list[Decision]:
        if progress.phases:
            return []
        head_alone = list(schedule.phase_configs[:1])
        return [Decision(_WHAT_NEXT, "The head alone", self.reason, [], head_alone)]


@dataclass(frozen=True)
class BudgetPlanner:
    """Shrinks all phases alike before the first, so that each still anneals to its end."""

    measure: Measurements
    minutes: float

    def reserve_time(self, phase: Phase, cut: Cut | None) -> None:
        self.measure.reserve_time_to_close(phase, cut)

    def decide(self, schedule: Schedule, progress: Progress) -> list[Decision]:
        if progress.phases:
            return []
        question = "How long is the schedule?"
        steps = schedule.spans()[-1].stop
        needed = self.measure.seconds_for(schedule)
        left = self.measure.seconds_left()
        evidence = [{"steps": steps, "seconds": round(needed, 1)}]
        if needed <= left:
            reason = f"It needs about {needed:.0f} s, and {left:.0f} s are left."
            return [Decision(question, f"All {steps} steps", reason, evidence)]

        seconds_for_steps = partial(self._seconds_if_shortened, schedule)
        refuse_short_budget(self.minutes, seconds_for_steps(0) - left)
        shortened = _shortened(schedule, _max_steps_within(left, seconds_for_steps, steps))
        kept_steps = shortened.spans()[-1].stop
        seconds = self.measure.seconds_for(shortened)
        evidence.append({"steps": kept_steps, "seconds": round(seconds, 1)})
        choice = f"{kept_steps} of its {steps} steps"
        reason = f"All would need about {needed:.0f} s, and {left:.0f} s are left."
        return [Decision(question, choice, reason, evidence, list(shortened.phase_configs))]

    def _seconds_if_shortened(self, schedule: Schedule, steps: int) -> float:
        return self.measure.seconds_for(_shortened(schedule, steps))


@dataclass(frozen=True)
class AutoPlanner:
    """The head comes first, as configured. The phases after it are only a first guess."""

    measure: Measurements
    minutes: float | None
    goodness: Callable[[PhaseRecord], float]  # of train.select; higher is better
    uses_batch_statistics: bool = False  # in every stage of the body, once it thaws
    was_searched: bool = False  # the model was then chosen to fit the time
    may_refit: bool = True  # the head, to the thawed features

    def reserve_time(self, phase: Phase, cut: Cut | None) -> None:
        self.measure.reserve_time_to_close(phase, cut)

    def decide(self, schedule: Schedule, progress: Progress) -> list[Decision]:
        begun = len(progress.phases)
        if begun == 0:
            return self._before_the_head(schedule)

        done = schedule.revised(begun, [])
        options = _Options(done, self.measure, self.uses_batch_statistics, self.may_refit)
        spare_seconds = self.measure.seconds_left() - self.measure.seconds_for(done)
        if begun > 1:
            return [self._next_thaw(options, progress)]
        # Timing a thaw takes long for a slow model, so it is ruled out first.
        pass_seconds = progress.phases[0].seconds
        if len(schedule.phases) == 1:  # no trunk was cached for it
            spare_seconds -= pass_seconds
        # Timing the steps and taking them cost at least two forward passes for each.
        fewest_steps_share = 2 * _MIN_STEPS / schedule.steps_per_epoch
        if spare_seconds < max(MIN_THAW_SHARE, fewest_steps_share) * pass_seconds:
            return [options.stop("The time left is too short for a thaw to pay.")]
        return self._first_thaw(options)

    def _before_the_head(self, schedule: Schedule) -> list[Decision]:
        """Without time to thaw, the head's pass need not cache the trunks of the guessed phases."""
        if not self.minutes:
            return []
        head_alone = schedule.revised(1, [])
        head_seconds = self.measure.seconds_for(head_alone)
        spare_seconds = self.measure.seconds_left() - head_seconds
        if not self.was_searched:
            refuse_short_budget(self.minutes, -spare_seconds)
        if spare_seconds > _MIN_SPARE_SHARE * head_seconds:
            return []
        reason = f"Its pass and the report need about {head_seconds:.0f} s."
        return [Decision(_WHAT_NEXT, "The head alone", reason, [], list(head_alone.phase_configs))]

    def _first_thaw(self, options: "_Options") -> list[Decision]:
        """Short enough to leave time for acting on its outcome, or else the only one."""
        left = self.measure.seconds_left()
        steps = min(max(options.done.steps_per_epoch, _MIN_FIRST_STEPS), _MAX_FIRST_STEPS)
        depth = _TOP_HALF
        reason = "One short phase shows how much thawing gains on this data."
        if options.seconds(depth, steps) > FIRST_THAW_SHARE * left:
            steps *= _MAX_GROWTH
            reason = "There is time for one phase."
            if options.steps_that_fit(depth, steps) < _MIN_STEPS_FOR_HALF:
                depth = _TOP_QUARTER
        steps = options.steps_that_fit(depth, steps)
        if steps < _MIN_STEPS:
            return [options.stop(_NO_TIME)]

        trial_seconds = _TRIAL_STEPS * options.step_seconds(depth)
        if len(_TRIAL_LR_SCALES) * trial_seconds > RATE_TRIALS_SHARE * left:
            return [options.choose(depth, steps, min(1, steps / _MIN_FIRST_STEPS), reason)]
        lr_scale, rate_decision = self._try_rates(options, depth)
        return [rate_decision, options.choose(depth, steps, lr_scale, reason)]

    def _try_rates(self, options: "_Options", depth: _Depth) -> tuple[float, Decision]:
        losses = {}
        for scale in _TRIAL_LR_SCALES:
            losses[scale] = self.measure.loss_after(options.schedule(depth, _TRIAL_STEPS, scale))
        # A short trial favours low rates, so the highest that is about as good wins.
        lowest = min(filter(math.isfinite, losses.values()), default=0.0)
        good_scales = [scale for scale, loss in losses.items() if loss <= lowest * _TRIAL_TIE]
        chosen = max(good_scales, default=_TRIAL_LR_SCALES[0])
        decision = Decision(
            "At what rate?",
            f"{chosen:.2g} times the base rate",
            f"It is the highest that did well in a trial of {_TRIAL_STEPS} steps.",
            [{"lr_scale": round(scale, 3), "loss": loss} for scale, loss in losses.items()],
        )
        return chosen, decision

    def _next_thaw(self, options: "_Options", progress: Progress) -> Decision:
        *earlier, last = progress.phases
        gain = progress.last_gain
        scored_higher = self.goodness(last) > max(map(self.goodness, earlier))
        direction = "rose" if gain < 0 else "fell"
        outcome = f"Validation loss {direction} by {abs(gain):.0%} in {last.seconds:.0f} s."
        # The first thaw begins with a dip, as the features move from under the fitted head, and
        # most of all under new batch statistics. A lower rate would only recover more slowly.
        is_dip = len(progress.phases) == 2 and (self.uses_batch_statistics or gain > -_MAX_DIP)
        has_gained = gain >= _MIN_GAIN or (scored_higher and gain > 0)
        has_had_its_chance = last.steps >= _LONG_PHASE_STEPS if self.minutes else not is_dip
        if has_had_its_chance and not has_gained:
            return options.stop(f"{outcome} More time would not pay.")
        did_harm = gain < 0 and not scored_higher and not is_dip

        last_config = options.done.phase_configs[-1]
        depth = next(depth for depth in options.depths if [depth.selector] == last_config.thaw)
        lr_scale = last_config.lr_scale / depth.lr_scale
        if self.minutes:
            max_steps = _MAX_GROWTH * sum(record.steps for record in progress.phases[1:])
        else:
            max_steps = 2 * last.steps
        if self.measure.seconds_left() > last.seconds and not did_harm:
            depth = options.deepest_that_fits(depth, self._min_steps_to_deepen(progress), max_steps)
        steps = options.steps_that_fit(depth, max_steps)

        loses_its_head = last_config.refit_head and not options.phase(depth, steps or 1).refit_head
        if steps < max(_MIN_STEPS, last.steps // 8) or loses_its_head:
            return options.stop(_NO_TIME)
        if did_harm and steps < last.steps:
            return options.stop(f"{outcome} The time left is too short to start again.")
        if did_harm:
            reason = f"{outcome} So this phase starts from the best weights, at a lower rate."
            return options.choose(depth, steps, lr_scale / 3, reason, restore_best=True)
        # A short phase could not win back what a high rate undoes.
        return options.choose(depth, steps, lr_scale * min(1, steps / last.steps), outcome)

    def _min_steps_to_deepen(self, progress: Progress) -> int:
        if not self.minutes:
            return 0
        if progress.last_gain > _LARGE_GAIN:
            return _GROWTH_TO_DEEPEN_AFTER_LARGE_GAIN * progress.phases[-1].steps
        return _GROWTH_TO_DEEPEN * progress.phases[-1].steps


@dataclass(frozen=True)
class _Options:
    """The phases that could follow those that are done, and what each would cost."""

    done: Schedule
    measure: Measurements
    uses_batch_statistics: bool
    may_refit: bool
    _evidence: dict[_Depth, dict[str, Any]] = field(default_factory=dict)

    @property
    def depths(self) -> tuple[_Depth, ...]:
        """From shallow to deep."""
        return _BATCHNORM_DEPTHS if self.uses_batch_statistics else _DEPTHS

    def phase(self, depth: _Depth, steps: int, lr_scale: float = 1.0) -> PhaseConfig:
        steps_per_epoch = self.done.steps_per_epoch
        views = round(steps / steps_per_epoch * 2 / 3)
        config = PhaseConfig(
            depth.name,
            [depth.selector],
            lr_scale=lr_scale * depth.lr_scale,
            views=min(max(1, views), _MAX_VIEWS),
            # Steps leave the head behind the features, by several points after a short phase.
            # Fitting it costs a third of an epoch, which a phase that is shorter still is spared.
            refit_head=self.may_refit and 3 * steps >= steps_per_epoch,
        )
        optim = self.done.phases[-1].optim
        if self.uses_batch_statistics and "Adam" in optim["_target_"]:
            config = replace(config, lr=_BATCHNORM_LR_FACTOR * optim["lr"])  # not the head's rate
        return lasting(config, steps, self.done)

    def schedule(self, depth: _Depth, steps: int, lr_scale: float = 1.0) -> Schedule:
        return self.done.revised(len(self.done.phases), [self.phase(depth, steps, lr_scale)])

    def seconds(self, depth: _Depth, steps: int) -> float:
        return self.measure.seconds_for(self.schedule(depth, steps))

    def step_seconds(self, depth: _Depth) -> float:
        without_refit = replace(self, may_refit=False)
        return without_refit.seconds(depth, 2) - without_refit.seconds(depth, 1)

    def steps_that_fit(self, depth: _Depth, max_steps: int) -> int:
        """The answer also goes into the decision's evidence."""
        left = self.measure.seconds_left()
        steps = _max_steps_within(left, partial(self.seconds, depth), max_steps)
        seconds = round(self.seconds(depth, max(1, steps)), 1)
        self._evidence[depth] = {"thaw": depth.name, "steps": steps, "seconds": seconds}
        return steps

    def deepest_that_fits(self, present: _Depth, min_steps: int, max_steps: int) -> _Depth:
        deeper = self.depths[self.depths.index(present) + 1 :]
        for depth in reversed(deeper):
            if self.steps_that_fit(depth, max_steps) >= min_steps:
                return depth
        return present

    def choose(
        self, depth: _Depth, steps: int, lr_scale: float, reason: str, restore_best: bool = False
    ) -> Decision:
        phase = replace(self.phase(depth, steps, lr_scale), restore_best=restore_best)
        choice = f"{depth.name.capitalize()}, for {steps} steps"
        return Decision(_WHAT_NEXT, choice, reason, list(self._evidence.values()), [phase])

    def stop(self, reason: str) -> Decision:
        return Decision(_WHAT_NEXT, "Nothing", reason, list(self._evidence.values()), [])


def lasting(phase: PhaseConfig, steps: float, schedule: Schedule) -> PhaseConfig:
    """The phase with a length that `thaw.stretch` turns into that many steps."""
    unstretched = max(1, math.floor(steps / schedule.config.stretch))
    return replace(phase, steps=unstretched, epochs=None, until_epoch=None, min_steps=1)


def _shortened(schedule: Schedule, total_steps: int) -> Schedule:
    spans = schedule.spans()
    phases = []
    for phase, span in zip(schedule.phases, spans, strict=True):
        if phase.solves:
            phases.append(phase.config)
        else:
            phases.append(lasting(phase.config, len(span) * total_steps / spans[-1].stop, schedule))
    return schedule.revised(0, phases)


def _max_steps_within(seconds: float, seconds_for: Callable[[int], float], max_steps: int) -> int:
    """By bisection. 0 if not even one step fits."""
    low = 0
    high = max_steps
    while low < high:
        middle = (low + high + 1) // 2
        if seconds_for(middle) <= seconds:
            low = middle
        else:
            high = middle - 1
    return low
