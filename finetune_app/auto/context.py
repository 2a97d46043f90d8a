"""What the search and its rules go by: the run, the candidates, and the time that they need."""

from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

from finetune_app.auto.candidate import Candidate
from finetune_app.auto.sample import FIRST_IMAGES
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
# A pass fits if there is time for this share of the images, or for so many. The rest would lower
# the error by about a tenth, which is less than backbones and sizes differ by.
_ENOUGH_SHARE = 2 / 3
_ENOUGH_IMAGES = 5000
_MAX_PASSES = 100  # over the images. Training has no use for more time than that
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
    patch_choice: Choice | None = None  # where a patch head has beaten the leader

    def is_open(self, key: str) -> bool:
        """Whether the user has left this dotted key to the run."""
        return attrgetter(key)(self.request) in (None, "auto")

    def must_leave_out_images(self, share: float) -> bool:
        """Whether `data.fraction` has to fall, if there is time for this share of the images."""
        return self.is_open("data.fraction") and bool(self.costs.deadline.minutes) and share < 1


@dataclass
class Costs:
    """What a frozen backbone can do in the time that is left.

    Every `image` is a backbone's seconds per image on one rank.
    """

    deadline: Deadline
    workload: Workload
    ranks: int
    trainings: int = 1  # that share the time, as the folds and the shipped model do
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

    def fits(self, image: ImageSeconds) -> bool:
        enough = self.typed_share or min(_ENOUGH_SHARE, _ENOUGH_IMAGES / self.images)
        return self.passes(image) >= enough

    def thaw_steps(self, image: ImageSeconds, batch_size: int) -> float:
        """For each training, in the time that fitting the head leaves."""
        seconds = self.planned_seconds() - self._fixed_seconds(image) - self._pass_seconds(image)
        step_seconds = THAW_TO_FORWARD * image.forward * batch_size / self.ranks
        return seconds / (step_seconds * self.trainings)

    def can_spare(self, seconds: float, image: ImageSeconds) -> bool:
        """Whether this backbone would have no use for them, as on a small set."""
        return self.passes(image, seconds) >= _MAX_PASSES

    def _pass_seconds(self, image: ImageSeconds) -> float:
        return self.workload.pass_seconds(image) / self.ranks

    def _fixed_seconds(self, image: ImageSeconds) -> float:
        """What a run takes beside its training."""
        whole = image.times(1 / self.ranks)
        closing = self.deadline.closing_seconds(self.workload, whole, _HEAD_ALONE)
        setup = self.decoding_seconds() + SETUP_IMAGES * image.score
        return setup + self.trainings * self.deadline.rates.fit + closing
