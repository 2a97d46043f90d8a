"""What the search and its rules go by: the run, the candidates, and their time and error."""

from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from finetune_app.auto.candidate import FIRST_IMAGES, Candidate, area
from finetune_app.core.config import Config
from finetune_app.core.deadline import (
    PLANNED_SHARE,
    SETUP_IMAGES,
    THAW_TO_FORWARD,
    UNLIMITED_SECONDS,
    Deadline,
    ImageSeconds,
    Workload,
)
from finetune_app.core.world import World
from finetune_app.data.samples import Source
from finetune_app.tasks.task import Task
from finetune_app.training.planner import Decision

PRETRAINED_SIZE = 224  # that the backbones were trained at
# Errors fall as a power of the images, and as a far smaller power of the passes over them. The
# latter grows with what earlier stages add to the last, which is what thawing brings out.
_IMAGES_POWER = 0.2
_MIN_PASSES_POWER = 0.05
_MAX_PASSES_POWER = 0.15
_MAX_PASSES = 30  # more gain nothing
# A small sample understates what broad pretraining and a full-sized image gain on many new images.
_BROAD_DISCOUNT = 0.9
_SIZE_POWER = 0.1
_HEAD_ALONE = ImageSeconds(0.0, 0.0)  # on cached features


class Choice(NamedTuple):
    """What a rule returns."""

    values: dict[str, Any]  # for the plan, by their dotted keys
    decision: Decision


@dataclass(frozen=True)
class SearchContext:
    """What a rule is given, on rank 0 alone."""

    request: Config  # as typed
    config: Config  # with what needs no measurement filled in
    source: Source
    task: Task
    precision: str
    world: World
    costs: "Costs"
    leader: Candidate  # the best so far, which still has its backbone
    candidates: list[Candidate]  # all that were measured, in that order
    early_choice: Choice | None = None  # of a model other than the leader, by an early rule

    def is_open(self, key: str) -> bool:
        """Whether the user has left this dotted key to the run."""
        return attrgetter(key)(self.request) in (None, "auto")

    def must_leave_out_images(self, share: float) -> bool:
        """Whether `data.fraction` has to fall, if there is time for this share of the images."""
        return self.is_open("data.fraction") and bool(self.costs.deadline.minutes) and share < 1


@dataclass
class Costs:
    """What a frozen backbone can do in the time that is left, and the error to expect of it.

    Every `image` is a backbone's seconds per image on one rank.
    """

    deadline: Deadline
    workload: Workload
    ranks: int
    trainings: int = 1  # that share the time, as the folds and the shipped model do
    full_size: int = PRETRAINED_SIZE  # or that of the images, if they are smaller
    typed_share: float | None = None  # data.fraction

    @property
    def images(self) -> int:
        """For training and validation."""
        return round(self.workload.train + self.workload.validation)

    @property
    def min_share(self) -> float:
        """Of the images, that a run must have time for."""
        return self.typed_share or min(1, 2 * FIRST_IMAGES / self.images)

    def planned_seconds(self) -> float:
        if self.deadline.minutes:
            return PLANNED_SHARE * self.deadline.seconds_left()
        return PLANNED_SHARE * UNLIMITED_SECONDS

    def decoding_seconds(self) -> float:
        return self.deadline.rates.decode * (self.images + self.workload.test)

    def seconds_missing(self, image: ImageSeconds) -> float:
        """For the shortest run that is worth having. Negative if that fits."""
        needed = self._fixed_seconds(image) + self.min_share * self._pass_seconds(image)
        return needed - self.deadline.seconds_left()

    def passes(self, image: ImageSeconds, after_seconds: float = 0) -> float:
        """How often the images can go through the backbone."""
        seconds = self.planned_seconds() - after_seconds - self._fixed_seconds(image)
        return seconds / self._pass_seconds(image)

    def thaw_steps(self, image: ImageSeconds, batch_size: int) -> float:
        """For each training, in the time that fitting the head leaves."""
        seconds = self.planned_seconds() - self._fixed_seconds(image) - self._pass_seconds(image)
        step_seconds = THAW_TO_FORWARD * image.forward * batch_size / self.ranks
        return seconds / (step_seconds * self.trainings)

    def can_spare(self, seconds: float, image: ImageSeconds) -> bool:
        """Whether this backbone would have no use for them, as on a small set."""
        return self.passes(image, seconds) >= _MAX_PASSES

    def expected_error(self, candidate: Candidate) -> float:
        """On new images, at the end of a run with this candidate."""
        error = candidate.errors.mean()
        if candidate.entry.profile.is_broad:
            error *= _BROAD_DISCOUNT
        shrinkage = self.full_size / area(candidate.size) ** 0.5
        error *= max(1, shrinkage) ** _SIZE_POWER
        return self.error_after_training(error, candidate.gain_from_depths, candidate.image_seconds)

    def error_after_training(self, frozen_error: float, gain: float, image: ImageSeconds) -> float:
        """`gain` is the share of the frozen error that earlier stages take off."""
        passes = float(np.clip(self.passes(image), 1e-9, _MAX_PASSES))
        if passes > 1:
            power = min(_MIN_PASSES_POWER + max(0, gain) / 2, _MAX_PASSES_POWER)
        else:
            power = _IMAGES_POWER
        return float(frozen_error * passes**-power)

    def _pass_seconds(self, image: ImageSeconds) -> float:
        return self.workload.pass_seconds(image) / self.ranks

    def _fixed_seconds(self, image: ImageSeconds) -> float:
        """What a run takes beside its training."""
        whole = image.times(1 / self.ranks)
        closing = self.deadline.closing_seconds(self.workload, whole, _HEAD_ALONE)
        return self.decoding_seconds() + SETUP_IMAGES * image.score + closing
