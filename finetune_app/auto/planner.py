"""`thaw=auto`: choose each phase's depth, rate and length from how the earlier ones went."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from finetune_app.auto.trials import Trials
from finetune_app.core.config import Config, PhaseConfig
from finetune_app.core.errors import UserError
from finetune_app.models.network import Cut
from finetune_app.models.probe import body_uses_batch_statistics
from finetune_app.train.phases import Phase
from finetune_app.train.planner import Decision, FixedPlanner, Measurements, Planner
from finetune_app.train.schedule import PhaseRecord, Progress, Schedule

# Shorten a fixed schedule until it fits `run.minutes`.


_MARGIN = 1.25  # what a refused budget should be, against the estimate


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
        spans, question = schedule.spans(), "How long is the schedule?"
        needed, steps = self.measure.seconds_for(schedule), spans[-1].stop
        left = self.measure.seconds_left()
        evidence = [{"steps": steps, "seconds": round(needed, 1)}]
        if needed <= left:
            reason = f"It needs about {needed:.0f} s, and {left:.0f} s are left."
            return [Decision(question, f"All {steps} steps", reason, evidence)]

        def shortened(total: int) -> Schedule:
            phases = [
                phase.config
                if phase.solves
                else lasting(phase.config, len(span) * total / steps, schedule)
                for phase, span in zip(schedule.phases, spans, strict=True)
            ]
            return schedule.revised(0, phases)

        refuse_short_budget(self.minutes, self.measure.seconds_for(shortened(0)) - left)
        fitted = shortened(
            most_that_fit(steps, lambda n: self.measure.seconds_for(shortened(n)), left)
        )
        kept = fitted.spans()[-1].stop
        evidence.append({"steps": kept, "seconds": round(self.measure.seconds_for(fitted), 1)})
        reason = f"All would need about {needed:.0f} s, and {left:.0f} s are left."
        choice = f"{kept} of its {steps} steps"
        return [Decision(question, choice, reason, evidence, list(fitted.phase_configs))]


def lasting(phase: PhaseConfig, steps: float, schedule: Schedule) -> PhaseConfig:
    """The phase with a length that `thaw.stretch` turns into that many steps."""
    unstretched = max(1, math.floor(steps / schedule.config.stretch))
    return replace(phase, steps=unstretched, epochs=None, until_epoch=None, min_steps=1)


def most_that_fit(most: int, seconds_for: Callable[[int], float], seconds: float) -> int:
    """The largest count up to `most` that takes no longer, or 0."""
    low, high = 0, most
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if seconds_for(middle) <= seconds else (low, middle - 1)
    return low


def refuse_short_budget(minutes: float, seconds_missing: float) -> None:
    if seconds_missing > 0:
        enough = math.ceil((minutes + seconds_missing / 60) * _MARGIN * 10) / 10
        raise UserError(
            f"run.minutes={minutes:g} is too short for one pass over the images on this machine. "
            f"run.minutes={enough:g} would do, or a smaller data.image_size or model."
        )


# `thaw=auto`: choose each phase's depth, rate and length from how the earlier ones went.


class _Depth(NamedTuple):
    selector: str
    name: str
    lr_scale: float = 1.0


_TOP = _Depth("top:25%", "top quarter"), _Depth("top:50%", "top half")
_DEPTHS = (*_TOP, _Depth("all", "all", 0.5))
# Batch statistics keep every layer's output in scale, so the body can take a far higher Adam rate.
# The first layers stay frozen, as such a rate would undo their filters.
_BATCHNORM_DEPTHS, _BATCHNORM_RATE = (*_TOP, _Depth("top:75%", "top three quarters", 0.5)), 8
_FIRST_STEPS = range(30, 401)  # the first thaw lasts an epoch, within these
_LEAST_TO_THAW = 0.4  # of the time that the head took, for one pass over the images
_FEWEST_STEPS, _FEWEST_FOR_HALF = 8, 20
_FIRST_SHARE, _TRIALS_SHARE = 0.25, 0.08  # of the time that is left
_TRIAL_STEPS, _TRIAL_SCALES, _TRIAL_SLACK = 12, (1 / 3, 1.0, 3.0), 1.03
# A loss that falls by this share shows that the pretrained features do not suit the data.
_LARGE_GAIN, _LEAST_GAIN = 0.15, 0.03
_MOST_GROWTH, _MOST_VIEWS = 12, 4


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
            if self.minutes and not self.was_searched:
                needed = self.measure.seconds_for(schedule.revised(1, []))
                refuse_short_budget(self.minutes, needed - self.measure.seconds_left())
            return []
        # Timing a thaw takes long for a slow model, so it is ruled out first.
        free = self.measure.seconds_left() - self.measure.seconds_for(schedule.revised(begun, []))
        if begun == 1 and free < _LEAST_TO_THAW * progress.phases[0].seconds:
            reason = "The time left is too short for a thaw to pay."
            return [Decision("What trains next?", "Nothing", reason, [], [])]
        done = schedule.revised(begun, [])
        options = _Options(done, self.measure, self.uses_batch_statistics, self.may_refit)
        return self._first_thaw(options) if begun == 1 else [self._go_on(options, progress)]

    def _first_thaw(self, options: "_Options") -> list[Decision]:
        """Short enough to leave time for acting on its outcome, or else the only one."""
        per_epoch, left = options.done.steps_per_epoch, self.measure.seconds_left()
        steps = min(max(per_epoch, _FIRST_STEPS[0]), _FIRST_STEPS[-1])
        depth = 1
        reason = "One short phase shows how much thawing gains on this data."
        if options.seconds(depth, steps) > _FIRST_SHARE * left:
            steps, reason = _MOST_GROWTH * steps, "There is time for one phase."
            depth = int(options.most_steps(depth, steps) >= _FEWEST_FOR_HALF)
        steps = options.most_steps(depth, steps)
        if steps < _FEWEST_STEPS:
            return [options.stop("The time left is too short for another phase.")]

        trial = _TRIAL_STEPS * options.seconds_of_a_step(depth)
        if len(_TRIAL_SCALES) * trial > _TRIALS_SHARE * left:
            return [options.choose(depth, steps, min(1, steps / _FIRST_STEPS[0]), reason)]
        losses = {
            scale: self.measure.loss_after(options.then(depth, _TRIAL_STEPS, scale))
            for scale in _TRIAL_SCALES
        }
        # A short trial flatters low rates, so the highest that is about as good wins.
        lowest = min(filter(math.isfinite, losses.values()), default=0.0)
        good = [scale for scale, loss in losses.items() if loss <= lowest * _TRIAL_SLACK]
        scale = max(good, default=_TRIAL_SCALES[0])
        rate = Decision(
            "At what rate?",
            f"{scale:.2g} times the base rate",
            f"It is the highest that did well in a trial of {_TRIAL_STEPS} steps.",
            [{"lr_scale": round(scale, 3), "loss": loss} for scale, loss in losses.items()],
        )
        return [rate, options.choose(depth, steps, scale, reason)]

    def _go_on(self, options: "_Options", progress: Progress) -> Decision:
        *earlier, last = records = progress.phases
        config = options.done.phase_configs[-1]
        depth = [[known.selector] for known in options.depths].index(config.thaw)
        scale = config.lr_scale / options.depths[depth].lr_scale
        best = max(earlier, key=self.goodness)
        gain = progress.last_gain
        scored_higher = self.goodness(last) > self.goodness(best)
        outcome = f"The last phase changed the loss by {-gain:+.0%} in {last.seconds:.0f} s."
        if not self.minutes and gain < _LEAST_GAIN and not (scored_higher and gain > 0):
            return options.stop(f"{outcome} More time would not pay.")

        # The head was fitted under the stored BatchNorm statistics, so the first thaw begins with
        # a dip, from which a lower rate would only recover more slowly.
        is_dip = self.uses_batch_statistics and len(records) == 2
        harmed = gain < 0 and not scored_higher and not is_dip
        most = _MOST_GROWTH * sum(r.steps for r in records[1:]) if self.minutes else 2 * last.steps
        # Going deeper costs steps, which is worth more where the features do not suit the data.
        times = (5 if gain > _LARGE_GAIN else 8) if self.minutes else 0
        least, may_fit = times * last.steps, self.measure.seconds_left() > last.seconds
        deeper = range(len(options.depths) - 1, depth, -1) if may_fit and not harmed else []
        depth = next((d for d in deeper if options.most_steps(d, most) >= least), depth)
        steps = options.most_steps(depth, most)
        loses_its_head = config.refit_head and not options.phase(depth, steps or 1).refit_head
        if steps < max(_FEWEST_STEPS, last.steps // 8) or loses_its_head:
            return options.stop("The time left is too short for another phase.")
        if harmed and steps < last.steps:
            return options.stop(f"{outcome} The time left is too short to start again.")
        if harmed:
            reason = f"{outcome} So this one starts from the best weights, at a lower rate."
            return options.choose(depth, steps, scale / 3, reason, restore_best=True)
        # A short phase could not win back what a high rate undoes.
        return options.choose(depth, steps, scale * min(1, steps / last.steps), outcome)


@dataclass(frozen=True)
class _Options:
    """The phases that could follow those that are done, and what each would cost."""

    done: Schedule
    measure: Measurements
    uses_batch_statistics: bool
    may_refit: bool
    _evidence: dict[int, dict[str, Any]] = field(default_factory=dict)  # by depth

    @property
    def depths(self) -> tuple[_Depth, ...]:
        """From shallow to deep."""
        return _BATCHNORM_DEPTHS if self.uses_batch_statistics else _DEPTHS

    def phase(self, depth: int, steps: int, scale: float = 1.0) -> PhaseConfig:
        selector, name, own_scale = self.depths[depth]
        views = min(_MOST_VIEWS, round(steps / self.done.steps_per_epoch * 2 / 3))
        config = PhaseConfig(name, [selector], lr_scale=scale * own_scale, views=max(1, views))
        # Steps leave the head behind the features, by several points after a short phase. Fitting
        # it costs a third of an epoch, which a phase that is shorter still is spared.
        refits = self.may_refit and 3 * steps >= self.done.steps_per_epoch
        config, optim = replace(config, refit_head=refits), self.done.phases[-1].optim
        if self.uses_batch_statistics and "Adam" in optim["_target_"]:
            config = replace(config, lr=_BATCHNORM_RATE * optim["lr"])  # the head keeps its own
        return lasting(config, steps, self.done)

    def then(self, depth: int, steps: int, scale: float = 1.0) -> Schedule:
        return self.done.revised(len(self.done.phases), [self.phase(depth, steps, scale)])

    def seconds(self, depth: int, steps: int) -> float:
        return self.measure.seconds_for(self.then(depth, steps))

    def seconds_of_a_step(self, depth: int) -> float:
        plain = replace(self, may_refit=False)
        return plain.seconds(depth, 2) - plain.seconds(depth, 1)

    def most_steps(self, depth: int, most: int) -> int:
        left = self.measure.seconds_left()
        steps = most_that_fit(most, lambda count: self.seconds(depth, count), left)
        seconds = round(self.seconds(depth, max(1, steps)), 1)
        name = self.depths[depth].name
        self._evidence[depth] = {"thaw": name, "steps": steps, "seconds": seconds}
        return steps

    def choose(
        self, depth: int, steps: int, scale: float, reason: str, restore_best: bool = False
    ) -> Decision:
        phase = replace(self.phase(depth, steps, scale), restore_best=restore_best)
        choice = f"{str(phase.name).capitalize()}, for {steps} steps"
        return Decision("What trains next?", choice, reason, list(self._evidence.values()), [phase])

    def stop(self, reason: str) -> Decision:
        return Decision("What trains next?", "Nothing", reason, list(self._evidence.values()), [])


def choose_planner(config: Config, trials: Trials) -> Planner:
    backbone, task = trials.parts.backbone, trials.parts.evaluator.task

    def goodness(record: PhaseRecord) -> float:
        return task.goodness({task.select: record.score}, task.select)

    if config.thaw.planner == "auto":
        stages, update = backbone.layout.stages, config.train.update_batchnorm
        batch_statistics = body_uses_batch_statistics(stages, backbone.probe, update)
        searched = bool(config.search.image_sizes)
        refits = not backbone.head_has_own_fit  # whose fit takes as long as a thaw
        return AutoPlanner(trials, config.run.minutes, goodness, batch_statistics, searched, refits)
    return BudgetPlanner(trials, config.run.minutes) if config.run.minutes else FixedPlanner()
