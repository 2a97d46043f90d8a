"""Measure what phases would cost and bring, from where the model stands, leaving no trace."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch

from finetune_app.core.deadline import (
    OVERRUN_SHARE,
    PHASE_EXTRA_STEPS,
    Deadline,
    ImageSeconds,
    Rates,
    Workload,
    median_seconds,
)
from finetune_app.core.errors import Interrupted
from finetune_app.data.samples import TEST, TRAIN, VALIDATION
from finetune_app.models.frozen import cpu_batch_size
from finetune_app.models.network import Cut
from finetune_app.tasks.predictions import scores
from finetune_app.training.evaluator import SplitInputs
from finetune_app.training.head_fit import MAX_FIT_IMAGES, sample_positions
from finetune_app.training.parts import PhaseParts, restoring_weights
from finetune_app.training.phases import Phase
from finetune_app.training.schedule import Progress, Schedule, TrunkPlan
from finetune_app.training.trunk_cache import PhaseInputs, Reader, phase_inputs

# Quick work is timed again, until it has taken this long or been timed this often.
_SECONDS_TO_TIME = 0.2
_MAX_TIMINGS = 8
_MIN_STEPS_TIMED = 2  # as the length of a whole phase follows from them
_CPU_IMAGES_TIMED = 8  # a CPU is no faster with more
_IMAGES_SCORED = 192  # after a trial, to cost about as much as its steps


@dataclass
class Trials:
    """The planner's `Measurements`. All ranks call it together, and all get rank 0's timings."""

    parts: PhaseParts
    progress: Progress
    deadline: Deadline
    # Under data.folds: what earlier trainings have cached, and how many like this one will follow.
    cached_before: list[TrunkPlan] = field(default_factory=list)
    repeats: float = 0.0

    def seconds_left(self) -> float:
        return self.parts.world.on_main(self.deadline.seconds_to_end)

    def seconds_for(self, schedule: Schedule) -> float:
        """For the phases that have not begun, their caches, the repeats, and closing the run."""
        begun = self.progress.phases
        plans = self.parts.trunk_planner.plans(schedule, begun)
        cuts = [self.parts.trunk_planner.cut(plan) for plan in plans]
        seconds = 0.0
        first_step = self.progress.step
        for phase, plan, cut in zip(schedule.phases, plans, cuts, strict=True):
            if phase.index < len(begun):
                steps = begun[phase.index].steps
                times = self.repeats
            else:
                steps = schedule.length(phase, first_step)
                first_step += steps
                times = self.repeats + 1
                seconds += self._caching_seconds(plan, cut, plans[: phase.index])
            if times:
                seconds += times * self._phase_seconds(schedule, phase, cut, steps)
        return seconds + self._closing_seconds(schedule.phases[-1], cuts[-1])

    def reserve_time_to_close(self, phase: Phase, cut: Cut | None) -> None:
        if not self.deadline.minutes:
            return
        image = self._image_seconds(cut)
        seconds = self._workload.validation_seconds(image) + self._closing_seconds(phase, cut)
        if phase.refits_head:
            seconds += self._head_fit_seconds(image)
        self.deadline.reserve = seconds - OVERRUN_SHARE * 60 * self.deadline.minutes

    def loss_after(self, schedule: Schedule) -> float:
        """The loss on part of the validation split after the schedule's next phase."""
        parts = self.parts
        begun = len(self.progress.phases)
        phase = schedule.phases[begun]
        plans = parts.trunk_planner.plans(schedule, self.progress.phases)
        inputs = phase_inputs(plans[begun:], parts.trunk_planner, parts.trunk)
        record = schedule.open_record(phase, self.progress.step)
        progress = replace(self.progress, phases=[*self.progress.phases, record])
        positions = sample_positions(len(parts.dataset.splits[VALIDATION]), _IMAGES_SCORED)

        with self._trial(phase, inputs, progress) as take_step:
            if schedule.phases[begun - 1].solves:
                parts.leave_fitted_head(phase)
            for _ in range(schedule.length(phase, progress.step)):
                take_step(schedule.rates(progress))
                record.steps += 1
            validation = SplitInputs(VALIDATION, inputs.validation, inputs.cut)
            predictions = parts.evaluator.reduced(validation, positions)
        loss: float = scores(parts.evaluator.task, predictions)["loss"]
        return loss

    @cached_property
    def _workload(self) -> Workload:
        splits = self.parts.dataset.splits
        labelled = self.parts.evaluator.dataset.splits  # without a student's unlabelled images
        return Workload(
            train=len(splits[TRAIN]),
            validation=len(splits[VALIDATION]),
            test=len(splits[TEST]),
            fitted=min(MAX_FIT_IMAGES, len(splits[TRAIN])),
            reviewed=sum(len(members) for members in labelled.values()),
        )

    def _phase_seconds(
        self, schedule: Schedule, phase: Phase, cut: Cut | None, steps: int
    ) -> float:
        seconds = 0.0
        if not phase.solves:
            seconds += (steps + PHASE_EXTRA_STEPS) * self._step_seconds(phase, cut)
        image = self._image_seconds(cut)
        validations = math.ceil(steps / schedule.steps_between_validations(phase))
        seconds += validations * self._workload.validation_seconds(image)
        if phase.solves or phase.refits_head:
            seconds += self._head_fit_seconds(image)
        return seconds

    def _head_fit_seconds(self, image: ImageSeconds) -> float:
        seconds = self._workload.head_fit_seconds(image) + self._rates.fit
        if self.parts.validation_chooses_penalty:
            seconds += self._workload.validation_seconds(image)
        return seconds

    def _caching_seconds(self, plan: TrunkPlan, cut: Cut | None, earlier: list[TrunkPlan]) -> float:
        """An earlier phase or training with a cut as deep has filled this cache on its way."""
        if not cut:
            return 0.0
        cached_views = 0
        for other in self.cached_before + earlier:
            if other.cached_stages >= plan.cached_stages:
                cached_views = max(cached_views, other.views or 0)
        splits = self.parts.trunk_planner.dataset.splits
        missing = Workload(
            train=max(0, (plan.views or 0) - cached_views) * len(splits[TRAIN]),
            validation=0 if cached_views else len(splits[VALIDATION]),
            test=0,
        )
        whole = missing.pass_seconds(self._image_seconds(None))
        above_the_cut = missing.pass_seconds(self._image_seconds(cut))
        return max(0.0, whole - above_the_cut)

    def _closing_seconds(self, phase: Phase, cut: Cut | None) -> float:
        whole = self._image_seconds(None)
        cached = self._image_seconds(cut)
        seconds = self.deadline.closing_seconds(self._workload, whole, cached)
        # The model folder stores the training images' features, which only a fit leaves behind.
        if not (phase.solves or phase.refits_head or self.parts.backbone.head_has_own_fit):
            seconds += self._workload.head_fit_seconds(cached)
        return seconds

    @cached_property
    def _rates(self) -> Rates:
        """The deadline's, with reading and fitting. Passes and steps are timed when needed."""
        world = self.parts.world
        seconds = world.on_main(lambda: self.parts.dataset.images.reading_seconds)
        self.deadline.rates.read = seconds / world.size
        self.deadline.rates.fit = world.on_main(self._fit_seconds)
        return self.deadline.rates

    def _fit_seconds(self) -> float:
        dataset = self.parts.dataset
        train = dataset.splits[TRAIN]
        targets = dataset.targets[train[sample_positions(len(train))]]
        return self.parts.task.seconds_to_fit(targets, sum(self.parts.backbone.feature_widths))

    def _image_seconds(self, cut: Cut | None) -> ImageSeconds:
        """Scoring is timed on the whole model only, and taken to slow all stages alike."""
        whole_forward = self._forward_seconds(None, self.parts.precision)
        whole_score = self._forward_seconds(None, self.parts.evaluator.precision)
        forward = self._forward_seconds(cut, self.parts.precision)
        return ImageSeconds(forward, forward * whole_score / whole_forward)

    def _forward_seconds(self, cut: Cut | None, precision: str) -> float:
        key = (cut, precision)
        if key not in self._rates.forward:
            world = self.parts.world
            max_images = None
            if world.device.type == "cpu":
                values = math.prod(self.parts.dataset.preprocessing.input_shape)
                max_images = min(_CPU_IMAGES_TIMED, world.on_main(lambda: cpu_batch_size(values)))
            inputs = self._one_batch(cut, max_images)
            model = self.parts.engine.frozen(cut, precision)
            model.fold(inputs)
            seconds = self._time(lambda: model(inputs.clone()).sum().item())
            reading = 0.0 if cut else self._rates.read
            self._rates.forward[key] = seconds / (len(inputs) * world.size) + reading
        return self._rates.forward[key]

    def _step_seconds(self, phase: Phase, cut: Cut | None) -> float:
        key = (cut, frozenset(phase.trainable))
        if key not in self._rates.step:
            read = self._repeating_reader(cut) if cut else self.parts.trunk.views.reader(TRAIN, 1)
            inputs = PhaseInputs(cut, lambda _view: read, read, None)
            zero_rates = [0.0] * len(phase.groups)
            with self._trial(phase, inputs, Progress()) as take_step:
                self._rates.step[key] = self._time(lambda: take_step(zero_rates), _MIN_STEPS_TIMED)
        return self._rates.step[key]

    def _repeating_reader(self, cut: Cut) -> Reader:
        """Stands in for a cache that is not filled yet."""
        batch = self._one_batch(cut)
        return lambda positions: batch[: len(positions)].clone()

    def _one_batch(self, cut: Cut | None, max_images: int | None = None) -> torch.Tensor:
        """As much as one rank takes in one pass."""
        parts = self.parts
        size = math.ceil(parts.sampler.batch_size / (parts.world.size * parts.config.accumulate))
        images = parts.trunk.views.reader(TRAIN)(np.arange(size)[:max_images])
        if cut:
            return parts.engine.frozen(None, parts.precision, stop=cut)(images)
        return images

    def _time(self, work: Callable[[], object], min_timings: int = 1) -> float:
        world = self.parts.world

        def goes_on(times: list[float]) -> bool:
            is_quick = sum(times) < _SECONDS_TO_TIME and len(times) < _MAX_TIMINGS
            return len(times) < min_timings or world.on_main(lambda: is_quick)

        seconds = median_seconds(work, goes_on)
        return world.on_main(lambda: seconds)

    @contextmanager
    def _trial(
        self, phase: Phase, inputs: PhaseInputs, progress: Progress
    ) -> Iterator[Callable[[list[float]], None]]:
        """Steps under an optimizer of their own, after which the weights are as they were."""
        engine = self.parts.engine
        optimizer = self.parts.optimizer()
        with restoring_weights(engine):
            engine.set_trainable(phase.trainable)
            optimizer.enter(phase)
            step = self.parts.step(phase, inputs.cut, optimizer, progress)
            batches = self.parts.feed(inputs, progress.step).batches(progress.step)

            def take_step(learning_rates: list[float]) -> None:
                if step.run(next(batches), learning_rates).stop:
                    raise Interrupted
                progress.step += 1
                step.results(wait=True)
                optimizer.zero_grad()

            yield take_step
