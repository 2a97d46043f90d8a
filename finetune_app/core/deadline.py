"""The time of a run: its clock, the rates that were measured, and what work will cost at them.

The search, the planner, folds, distillation and the closing work all plan with one `Deadline`.
"""

import math
import statistics
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from finetune_app.core.errors import UserError
from finetune_app.core.run_folder import Event

# How the time is shared out, in the order in which a run spends it.
UNLIMITED_SECONDS = 600.0  # the search plans with this much in a run without run.minutes
SEARCH_SHARE = 0.2  # of run.minutes, at most
PLANNED_SHARE = 0.95  # of the time left, when the search chooses a model, as rates vary
PATCH_TRIAL_SHARE = 0.04  # of that, to try a patch head on the sample
TEACHER_SHARE = 0.6  # of the time left, for teacher inference
VIEW_CHECK_SHARE = 0.25  # of the time left, to see which augmentation suits a student
MIN_THAW_SHARE = 0.4  # of the time that the head's pass took. With less left, nothing thaws
FIRST_THAW_SHARE = 0.25  # of the time left. A first thaw that needs more is the only one
RATE_TRIALS_SHARE = 0.08  # of the time left, to try learning rates
OVERRUN_SHARE = 0.02  # of run.minutes, for the end of a phase, which gains most as it anneals
FOLD_OVERRUN_SHARE = 0.25  # of run.minutes. Past this, the folds start again on a shorter plan
NOVELTY_SECONDS = 2.0  # for the training images that novelty learns from
REVIEW_SHARE = 0.05  # of run.minutes, to read streamed images again and look for wrong labels
HEAT_MAP_SHARE = 0.04  # of the training time

# Work that is not timed, in terms of work that is.
SETUP_IMAGES = 40  # what the timings and checks before training score on each rank
THAW_TO_FORWARD = 4  # an image in a thaw, with its caches and validations, against a forward pass
PHASE_EXTRA_STEPS = 2  # the audit and the checkpoint cost about a step each
PATCH_TO_FORWARD = 1.2  # a patch head adds the overlap of tiles, the cache and itself to a pass
PATCH_EXTRA_IMAGES = 10  # on each rank, for a patch head's checks
PATCH_FITS_TO_REPORT = 5  # the two fits of a patch head, against the report
CLOSING_IMAGES = 30  # the fewest heat maps of a report cost about this many forward passes
CLOSING_READS = 400  # as much decoding as novelty and a report's pictures take
REPORT_TO_STARTUP = 1.2  # both mostly run Python
MAX_REPORT_SECONDS = 8.0

# Margins on estimates.
FOLD_MARGIN = 1.25  # trainings after the first cannot be shortened, and each is saved and scored
ADVICE_MARGIN = 1.25  # on the run.minutes that a refusal names


class ImageSeconds(NamedTuple):
    """What one image takes in a model, or in its stages from a cut on, without gradients."""

    forward: float  # in the training precision
    score: float  # a held-out image, which a CPU scores in fp32

    def times(self, factor: float) -> "ImageSeconds":
        return ImageSeconds(self.forward * factor, self.score * factor)


@dataclass
class Rates:
    """Seconds with all ranks at work, filled in by whoever measures them. 0 is not measured yet."""

    decode: float = 0.0  # to decode and check an image before training
    read: float = 0.0  # to read a streamed image, each time. A stored one costs next to nothing
    # For an image, by the cut that it starts from and the precision: training's or scoring's.
    forward: dict[Hashable, float] = field(default_factory=dict)
    # For a step, by the cut that it starts from and the parameters that it trains.
    step: dict[Hashable, float] = field(default_factory=dict)
    fit: float = 0.0  # to fit a linear head, once its features are at hand
    teacher: float = 0.0  # for teacher inference on an image


@dataclass(frozen=True)
class Workload:
    """The numbers of images that a training goes through."""

    train: float
    validation: float
    test: float
    fitted: float = 0  # the training images that a head is fitted to
    reviewed: float = 0  # those whose labels can be checked

    def pass_seconds(self, image: ImageSeconds) -> float:
        """For one pass over the training and validation images."""
        return self.train * image.forward + self.validation_seconds(image)

    def validation_seconds(self, image: ImageSeconds) -> float:
        return self.validation * image.score

    def head_fit_seconds(self, image: ImageSeconds) -> float:
        return self.fitted * image.forward


@dataclass
class Deadline:
    """Counts from the start of the process, on top of what earlier launches have used.

    A copy, such as a fold's, has a reserve of its own and shares the rates.
    """

    minutes: float | None
    started: float  # Unix time, moved on by what does not count
    used_before: float = 0.0
    reserve: float = 0.0  # seconds kept for the last validation, the results and the report
    # Rank 0's CPU time before the run, mostly imports. It shows how fast the machine runs Python.
    startup_seconds: float = math.inf
    rates: Rates = field(default_factory=Rates)

    def seconds_used(self) -> float:
        return self.used_before + time.time() - self.started

    def seconds_to_end(self) -> float:
        """By this rank's clock, until the report is due."""
        if self.minutes is None:
            return math.inf
        return self.minutes * 60 - self.seconds_used()

    def seconds_left(self) -> float:
        """By this rank's clock, until training must stop."""
        return self.seconds_to_end() - self.reserve

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Waiting does not count in here. Work still does, such as importing a library."""
        waited_before = time.time() - time.thread_time()
        try:
            yield
        finally:
            self.started += time.time() - time.thread_time() - waited_before

    @property
    def report_seconds(self) -> float:
        """For the part of closing a run that does not depend on the model."""
        return min(MAX_REPORT_SECONDS, REPORT_TO_STARTUP * self.startup_seconds)

    @property
    def review_seconds(self) -> float:
        return REVIEW_SHARE * 60 * (self.minutes or math.inf)

    def closing_seconds(self, images: Workload, whole: ImageSeconds, cached: ImageSeconds) -> float:
        """From the last validation to the end. `cached` starts from the last phase's cut."""
        testing = images.test * whole.score
        finding_duplicates = images.test * cached.forward
        calibration_and_refit = 2 * images.validation_seconds(cached)
        novelty = min(NOVELTY_SECONDS, images.head_fit_seconds(cached))
        reading = (CLOSING_READS + images.validation) * self.rates.read
        review = min(images.reviewed * self.rates.read, self.review_seconds)
        report = self.report_seconds + CLOSING_IMAGES * whole.forward
        results = testing + finding_duplicates + calibration_and_refit + novelty
        fits = 2 * self.rates.fit  # the shipped head's, and the review's
        return results + fits + reading + review + report


def refuse_short_budget(minutes: float, seconds_missing: float) -> None:
    if seconds_missing > 0:
        enough = math.ceil((minutes + seconds_missing / 60) * ADVICE_MARGIN * 10) / 10
        raise UserError(
            f"run.minutes={minutes:g} is too short for one pass over the images on this machine. "
            f"run.minutes={enough:g} would do, or a smaller data.image_size or model."
        )


def seconds_used(events: Sequence[Event]) -> float:
    """By the launches that wrote these events, each up to its last one."""
    launches = [event for event in events if event["event"] in ("start", "resume")]
    if not launches:
        return 0.0
    launch = launches[-1]
    used: float = launch.get("seconds_used", 0.0) + events[-1]["time"] - launch["time"]
    return used


def median_seconds(work: Callable[[], object], goes_on: Callable[[list[float]], bool]) -> float:
    """The first call warms up. The work is then timed, and again while the times so far say so."""
    work()
    times: list[float] = []
    while not times or goes_on(times):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times)
