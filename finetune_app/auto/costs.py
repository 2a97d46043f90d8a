"""What a candidate can do in the time that is left, and the error to expect of it then."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from finetune_app.core.deadline import Deadline

_SPARE = 0.95  # of the time is planned, as paces vary
_FIXED_IMAGES = 70  # what timing, checks and the report send through a model
_STEP_COST = 4  # of an image in a thaw, with its caches and scores, against one frozen pass
UNLIMITED_SECONDS = 600.0  # what a run without run.minutes is taken to have
# Errors fall as a power of the images, and as a far smaller power of the passes over them. The
# latter grows with what earlier stages add to the last, which is what thawing brings out.
_IMAGES_POWER, _PASSES_POWERS, _MOST_PASSES = 0.2, (0.05, 0.15), 30


class Pace(NamedTuple):
    """The seconds that one image takes on one rank."""

    training: float
    scoring: float  # of a held-out image, which a CPU scores in fp32

    def times(self, factor: float) -> "Pace":
        return Pace(self.training * factor, self.scoring * factor)


@dataclass
class Costs:
    """The one model of a run's time and error before its backbone is chosen."""

    budget: Deadline
    images: int  # for training and validation
    validation_share: float  # of those
    test_images: int
    ranks: int
    trainings: int = 1  # that share the time, as the folds and the shipped model do
    decode_pace: float = 0.0

    def seconds(self, pace: Pace, share: float) -> float:
        """For a run that only fits the head, on this share of the images."""
        scored = share * self.images * self.validation_share
        passing = pace.training * (share * self.images - scored)
        passing += pace.scoring * (scored + self.test_images)
        decoding = self.decode_pace * (self.images + self.test_images)
        fixed = pace.scoring * _FIXED_IMAGES + self.budget.report_seconds
        return (decoding + passing) / self.ranks + fixed

    @property
    def seconds_left(self) -> float:
        return _SPARE * (self.budget.seconds_left() if self.budget.minutes else UNLIMITED_SECONDS)

    def passes(self, pace: Pace, after: float = 0) -> float:
        """How often the images can go through the model, `after` so many more seconds."""
        fixed = self.seconds(pace, 0)
        return (self.seconds_left - after - fixed) / (self.seconds(pace, 1) - fixed)

    def steps(self, pace: Pace, batch_size: int) -> float:
        """Of a thaw in the time that the head leaves."""
        spare = self.seconds_left - self.seconds(pace, 1)
        return spare * self.ranks / (_STEP_COST * pace.training * batch_size * self.trainings)

    def can_spare(self, seconds: float, pace: Pace) -> bool:
        """Whether this model would have no use for them, as on a small set."""
        return self.passes(pace, seconds) >= _MOST_PASSES

    def expected_error(self, frozen: float, gain: float, pace: Pace) -> float:
        """From a frozen model's error, and the share of it that earlier stages take off."""
        passes = float(np.clip(self.passes(pace), 1e-9, _MOST_PASSES))
        thawing = float(np.clip(_PASSES_POWERS[0] + gain / 2, *_PASSES_POWERS))
        return float(frozen * passes ** -(thawing if passes > 1 else _IMAGES_POWER))
