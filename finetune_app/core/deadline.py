"""How long a piece of work takes."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from finetune_app.core.run_folder import Event

# The wall-clock budget of a run.


_REPORT_TO_STARTUP, _MOST_REPORT_SECONDS = 1.2, 8.0
_REVIEW_SHARE = 0.05
NOVELTY_SECONDS = 2.0  # for the training images that novelty learns from


@dataclass
class Deadline:
    """Counts from the start of the process, on top of what earlier launches have used."""

    minutes: float | None
    started: float  # Unix time, moved on by what does not count
    used_before: float = 0.0
    reserve: float = 0.0  # seconds kept for the last validation, the results and the report
    # Rank 0's CPU time before the run, mostly imports. It shows how fast the machine runs Python.
    startup_seconds: float = math.inf

    def seconds_used(self) -> float:
        return self.used_before + time.time() - self.started

    def seconds_left(self) -> float:
        """For training, by this rank's clock."""
        if self.minutes is None:
            return math.inf
        return self.minutes * 60 - self.seconds_used() - self.reserve

    @property
    def report_seconds(self) -> float:
        """For the part of closing a run that does not depend on the model."""
        return min(_MOST_REPORT_SECONDS, _REPORT_TO_STARTUP * self.startup_seconds)

    @property
    def review_seconds(self) -> float:
        """For reading streamed images again, to look for wrong labels."""
        return _REVIEW_SHARE * 60 * (self.minutes or math.inf)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Waiting does not count in here. Work still does, such as importing a library."""
        before = time.time() - time.thread_time()
        try:
            yield
        finally:
            self.started += time.time() - time.thread_time() - before


def seconds_used(events: Sequence[Event]) -> float:
    """By the launches that wrote these events, each up to its last one."""
    launches = [event for event in events if event["event"] in ("start", "resume")]
    if not launches:
        return 0.0
    used: float = launches[-1].get("seconds_used", 0.0) + events[-1]["time"] - launches[-1]["time"]
    return used


# How long a piece of work takes.


def median_seconds(work: Callable[[], object], goes_on: Callable[[list[float]], bool]) -> float:
    """The first call warms up. The work is then timed, and again while the times so far say so."""
    work()
    times: list[float] = []
    while not times or goes_on(times):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times)
