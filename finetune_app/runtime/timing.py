"""How long a piece of work takes."""

import statistics
import time
from collections.abc import Callable


def median_seconds(work: Callable[[], object], goes_on: Callable[[list[float]], bool]) -> float:
    """The first call warms up. The work is then timed, and again while the times so far say so."""
    work()
    times: list[float] = []
    while not times or goes_on(times):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times)
