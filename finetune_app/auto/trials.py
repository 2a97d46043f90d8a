"""Measure what phases would cost and bring, from where the model stands, leaving no trace."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch

from finetune_app.core.deadline import NOVELTY_SECONDS, Deadline, median_seconds
from finetune_app.core.errors import Interrupted
from finetune_app.core.hardware import autocast
from finetune_app.data.samples import TEST, TRAIN, VALIDATION
from finetune_app.models.network import Cut
from finetune_app.tasks.predictions import scores
from finetune_app.train.evaluator import SplitInputs
from finetune_app.train.head_fit import MAX_FIT_IMAGES
from finetune_app.train.parts import PhaseParts
from finetune_app.train.phases import Phase
from finetune_app.train.schedule import Progress, Schedule, TrunkPlan
from finetune_app.train.trunk_cache import PhaseInputs, Reader, phase_inputs

_SECONDS_TO_TIME, _MOST_REPEATS = 0.2, 8
_STEPS_TIMED = 2  # at least, as the length of a whole phase follows from them
_IMAGES_SCORED = 192
_IMAGES_TIMED = 8  # on a CPU, which is no faster with more
_OVERRUN = 0.02  # of the budget
_CLOSING_IMAGES = 30  # the fewest heat maps of a report cost about this many forward passes
_CLOSING_READS = 400  # as much decoding as novelty and a report's pictures take


@dataclass
class TrialHistory:
    """What the earlier trainings of a run, such as its folds, have timed and cached."""

    timings: dict[object, float] = field(default_factory=dict)
    cached: list[TrunkPlan] = field(default_factory=list)


@dataclass
class Trials:
    """All ranks call it together, and all get rank 0's timings."""

    parts: PhaseParts
    progress: Progress
    budget: Deadline
    history: TrialHistory = field(default_factory=TrialHistory)
    # Under data.folds: how many trainings like this one the time must also cover.
    repeats: float = 0.0

    def seconds_left(self) -> float:
        return self.parts.world.on_main(lambda: self.budget.seconds_left() + self.budget.reserve)

    def seconds_for(self, schedule: Schedule) -> float:
        """For the phases that have not begun, their caches, and closing the run after them."""
        begun = len(self.progress.phases)
        plans = self.parts.trunk_planner.plans(schedule, self.progress.phases)
        cuts = list(map(self.parts.trunk_planner.cut, plans))
        seconds, step = 0.0, self.progress.step
        for phase, plan, cut in zip(schedule.phases, plans, cuts, strict=True):
            if not (times := self.repeats + (phase.index >= begun)):
                continue
            if phase.index < begun:
                length = self.progress.phases[phase.index].steps
            else:
                step += (length := schedule.length(phase, step))
                if cut and (
                    rows := self._rows_to_fill(plan, [*self.history.cached, *plans[: phase.index]])
                ):
                    seconds += rows * max(0.0, self._forward_pace(None) - self._forward_pace(cut))
            if not phase.solves:
                # The audit and the checkpoint cost about a step each.
                seconds += times * (length + 2) * self._step_pace(phase, cut)
            validations = math.ceil(length / schedule.steps_between_validations)
            fitting = self._fitting_seconds(cut) if phase.solves or phase.refits_head else 0
            seconds += times * (validations * self._validation_seconds(cut) + fitting)
        return seconds + self._closing_seconds(cuts[-1])

    def reserve_time_to_close(self, phase: Phase, cut: Cut | None) -> None:
        """A phase that is nearly done may run a little over, since it gains most as it anneals."""
        if self.budget.minutes:
            closing = self._validation_seconds(cut) + self._closing_seconds(cut)
            closing += self._fitting_seconds(cut) if phase.refits_head else 0
            self.budget.reserve = closing - _OVERRUN * 60 * self.budget.minutes

    def _closing_seconds(self, cut: Cut | None) -> float:
        """After the last validation of a phase that starts at this cut."""
        tested = len(self.parts.dataset.splits[TEST])
        whole = (tested * self._scoring_cost + _CLOSING_IMAGES) * self._forward_pace(None)
        duplicates = tested * self._forward_pace(cut)  # the search for them
        sizes = {
            split: len(members) for split, members in self.parts.evaluator.dataset.splits.items()
        }
        reading = (_CLOSING_READS + sizes[VALIDATION]) * self._reading_pace
        reading += min(sum(sizes.values()) * self._reading_pace, self.budget.review_seconds)
        fixed = self.budget.report_seconds + reading
        novelty = min(NOVELTY_SECONDS, self._fitting_seconds(cut))
        held_out = 2 * self._validation_seconds(cut)  # for the calibration, and for a refit
        return fixed + whole + duplicates + novelty + held_out

    @cached_property
    def _reading_pace(self) -> float:
        world = self.parts.world
        return world.on_main(lambda: self.parts.dataset.images.reading_seconds) / world.size

    def _validation_seconds(self, cut: Cut | None) -> float:
        images = len(self.parts.dataset.splits[VALIDATION])
        return images * self._scoring_cost * self._forward_pace(cut)

    def _fitting_seconds(self, cut: Cut | None) -> float:
        return min(MAX_FIT_IMAGES, len(self.parts.dataset.splits[TRAIN])) * self._forward_pace(cut)

    @cached_property
    def _scoring_cost(self) -> float:
        """Of an image that is scored, against one in the training precision."""
        if self.parts.evaluator.precision == self.parts.precision:
            return 1.0
        return self._time_forward(None, self.parts.evaluator.precision) / self._forward_pace(None)

    def loss_after(self, schedule: Schedule) -> float:
        """The loss on part of the validation split after the schedule's next phase."""
        begun, count = len(self.progress.phases), len(self.parts.dataset.splits[VALIDATION])
        plans = self.parts.trunk_planner.plans(schedule, self.progress.phases)[begun:]
        phase, inputs = (
            schedule.phases[begun],
            phase_inputs(plans, self.parts.trunk_planner, self.parts.trunk),
        )
        record = schedule.open_record(phase, self.progress.step)
        progress = replace(self.progress, phases=[*self.progress.phases, record])
        with self._trying(phase, inputs, progress) as take_step:
            if schedule.phases[begun - 1].solves:
                self.parts.leave_fitted_head(phase)
            for _ in range(schedule.length(phase, progress.step)):
                take_step(schedule.rates(progress))
                record.steps += 1
            positions = np.sort(np.random.default_rng(0).permutation(count)[:_IMAGES_SCORED])
            rows = self.parts.evaluator.reduced(
                SplitInputs(VALIDATION, inputs.validation, inputs.cut), positions
            )
        loss: float = scores(self.parts.evaluator.task, rows)["loss"]
        return loss

    def _rows_to_fill(self, plan: TrunkPlan, earlier: list[TrunkPlan]) -> float:
        """An earlier phase with a deeper cut fills this one on its way."""
        splits, deeper = self.parts.trunk_planner.dataset.splits, plan.cached_stages
        done = max((p.views or 0 for p in earlier if p.cached_stages >= deeper), default=0)
        views = max(0, (plan.views or 0) - done)
        scored = 0 if done else len(splits[VALIDATION]) * self._scoring_cost
        return views * len(splits[TRAIN]) + scored

    def _forward_pace(self, cut: Cut | None) -> float:
        """Seconds for each image from the cut on, without gradients and with all ranks at work."""
        if cut not in self.history.timings:
            self.history.timings[cut] = self._time_forward(cut, self.parts.precision)
        return self.history.timings[cut]

    def _time_forward(self, cut: Cut | None, precision: str) -> float:
        engine, world = self.parts.engine, self.parts.world
        inputs = self._one_batch(cut, _IMAGES_TIMED if world.device.type == "cpu" else None)
        engine.prepare(cut, training=False)
        with torch.no_grad(), autocast(world.device, precision):
            seconds = self._time(lambda: engine.model(inputs.clone()).sum().item())
        return seconds / (len(inputs) * world.size) + (0 if cut else self._reading_pace)

    def _step_pace(self, phase: Phase, cut: Cut | None) -> float:
        key = cut, frozenset(phase.trainable)
        if key not in self.history.timings:
            read = self._repeating(cut) if cut else self.parts.trunk.views.reader(TRAIN, 1)
            inputs = PhaseInputs(cut, lambda _: read, read, None)
            with self._trying(phase, inputs, Progress()) as take_step:
                rates = [0.0] * len(phase.groups)
                self.history.timings[key] = self._time(lambda: take_step(rates), _STEPS_TIMED)
        return self.history.timings[key]

    def _repeating(self, cut: Cut) -> Reader:
        batch = self._one_batch(cut)
        return lambda positions: batch[: len(positions)].clone()

    def _one_batch(self, cut: Cut | None, most: int | None = None) -> torch.Tensor:
        """As much as one rank takes in one pass."""
        passes = self.parts.world.size * self.parts.config.accumulate
        size = math.ceil(self.parts.sampler.batch_size / passes)
        images = self.parts.trunk.views.reader(TRAIN)(np.arange(size)[:most])
        return (
            self.parts.trunk.activations(images, None, cut, self.parts.precision) if cut else images
        )

    def _time(self, work: Callable[[], object], repeats: int = 1) -> float:
        """The first call warms up. Quick work is repeated, and its median counts."""
        world = self.parts.world

        def goes_on(times: list[float]) -> bool:
            is_quick = sum(times) < _SECONDS_TO_TIME and len(times) < _MOST_REPEATS
            return len(times) < repeats or world.on_main(lambda: is_quick)

        seconds = median_seconds(work, goes_on)
        return world.on_main(lambda: seconds)

    @contextmanager
    def _trying(
        self, phase: Phase, inputs: PhaseInputs, progress: Progress
    ) -> Iterator[Callable[[list[float]], None]]:
        """Steps under an optimizer of their own, after which the weights are as they were."""
        engine, optimizer = self.parts.engine, self.parts.optimizer()
        trained, weights = set(engine.trained), engine.snapshot()
        own_buffers = engine.buffers.unpack(engine.buffers.packed())
        engine.set_trainable(phase.trainable)
        optimizer.enter(phase)
        step = self.parts.step(phase, inputs.cut, optimizer, progress)
        batches = self.parts.feed(inputs, progress.step).batches(progress.step)

        def take_step(rates: list[float]) -> None:
            if step.run(next(batches), rates).stop:
                raise Interrupted
            progress.step += 1
            step.results(wait=True)
            optimizer.zero_grad()

        yield take_step
        engine.load(weights | own_buffers)
        engine.trained = trained
