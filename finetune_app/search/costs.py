"""What a candidate can do in the time that is left, and the error to expect of it then."""

from dataclasses import dataclass

import numpy as np

from finetune_app.runtime.budget import Budget

_SPARE = 0.9  # of the time is planned, as paces vary
_FIXED_IMAGES = 150  # what timing, checks and the report send through a model
_UNLIMITED_SECONDS = 600.0  # what a run without run.minutes is taken to have
# Errors fall as a power of the images, and as a far smaller power of the passes over them. The
# latter grows with what earlier stages add to the last, which is what thawing brings out.
_IMAGES_POWER, _PASSES_POWERS, _MOST_PASSES = 0.2, (0.01, 0.12), 30
_PASSES_TO_THAW = 10  # after so many, the last stage holds what the earlier ones did


@dataclass
class Costs:
    """A pace is the seconds that one image takes on one rank."""

    budget: Budget
    images: int  # for training and validation
    test_images: int
    ranks: int
    decode_pace: float = 0.0

    def seconds(self, pace: float, share: float) -> float:
        """For a run that only fits the head, on this share of the images."""
        decoding = self.decode_pace * (self.images + self.test_images)
        passing = pace * (share * self.images + self.test_images)
        return (decoding + passing) / self.ranks + pace * _FIXED_IMAGES + self.budget.report_seconds

    def passes(self, pace: float) -> float:
        """How often the images can go through the model."""
        left = self.budget.seconds_left() if self.budget.minutes else _UNLIMITED_SECONDS
        return (_SPARE * left - self.seconds(pace, 0)) / (pace * self.images / self.ranks)

    def expected_error(self, pooled: float, depths: float, pace: float) -> float:
        """From a frozen head's errors on the last stage, and on several."""
        passes = float(np.clip(self.passes(pace), 1e-9, _MOST_PASSES))
        if passes <= 1:
            return float(pooled * passes**-_IMAGES_POWER)
        gain = max(0.0, 1 - depths / max(pooled, 1e-9))
        power = min(_PASSES_POWERS[0] + gain / 2, _PASSES_POWERS[1])
        return float(pooled * (1 - gain * min(1, (passes - 1) / _PASSES_TO_THAW)) * passes**-power)
