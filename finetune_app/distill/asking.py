"""Ask the teacher about as many images as the time allows."""

import math
import time
from collections.abc import Iterator

import numpy as np

from finetune_app.data.dataset import Dataset
from finetune_app.data.samples import Source
from finetune_app.data.store import decoding_seconds
from finetune_app.distill.teacher import Teacher
from finetune_app.runtime import terminal
from finetune_app.runtime.budget import Budget
from finetune_app.runtime.errors import UserError
from finetune_app.runtime.hardware import cores_per_rank
from finetune_app.runtime.world import World
from finetune_app.thaw.fit_to_time import refuse_short_budget

_SHARE = 0.6  # of the time that is left
# A block is one entry in the cache. They grow, so that millions of images make a hundred.
_SMALLEST_BLOCK, _GROWTH = 64, 8
_SECONDS_BETWEEN_LINES = 10


class Asking:
    """Gives the teacher's logits. All ranks call it together, and go by rank 0's clock."""

    def __init__(self, teacher: Teacher, budget: Budget, world: World) -> None:
        self._teacher, self._budget, self._world = teacher, budget, world
        self._left_for_the_student = (1 - _SHARE) * budget.seconds_left()
        self._pace = 0.0  # seconds for an image, once known
        self._last_line = -math.inf

    def labelled(self, dataset: Dataset) -> np.ndarray:
        """A row for each of the source's images. Those in no split are 0."""
        source, members = dataset.source, np.sort(np.concatenate(list(dataset.splits.values())))
        logits, budget = np.zeros((len(source), len(source.classes)), np.float32), self._budget
        for block in _blocks(len(members)):
            rows = members[block]
            if budget.minutes and self._pace and not self._teacher.has_answered(source, rows):
                needed = self._pace * (len(members) - block.start)
                missing = needed - self._world.on_main(budget.seconds_left)
                refuse_short_budget(budget.minutes, missing + needed if missing > 0 else 0)
            logits[members[block]] = self._ask(source, rows)
        if len(unread := np.flatnonzero(np.isnan(logits[:, 0]))):
            raise UserError(
                f"The teacher cannot read {len(unread)} labelled image(s), such as "
                f"{dataset.name(unread[0])}. `finetune-app predict` with the teacher says why."
            )
        return logits

    def unlabelled(
        self, images: Source, rows: np.ndarray, dataset: Dataset, timed: bool
    ) -> np.ndarray:
        """For the first of `rows`. Each is also to be decoded for the student, as `dataset` is."""
        found = [np.zeros((0, len(dataset.classes)), np.float32)]
        timing = images, rows.tolist(), dataset.preprocessing, cores_per_rank(World())
        decoding = self._world.on_main(lambda: decoding_seconds(*timing))
        for block in _blocks(len(rows)):
            pace = 0.0 if self._teacher.has_answered(images, rows[block]) else self._pace
            needed = pace * len(rows[block]) + decoding * (len(dataset.source) + block.stop)
            spare = self._budget.seconds_left() - self._left_for_the_student
            if timed and self._world.gather(needed > spare)[0]:
                break
            found.append(self._ask(images, rows[block]))
            if self._world.is_main and time.monotonic() > self._last_line + _SECONDS_BETWEEN_LINES:
                self._last_line = time.monotonic()
                terminal.say(f"The teacher has answered {block.stop:,} unlabelled image(s).")
        return np.concatenate(found)

    def _ask(self, images: Source, rows: np.ndarray) -> np.ndarray:
        was_cached, started = self._teacher.has_answered(images, rows), time.perf_counter()
        logits = self._teacher.logits(images, rows)
        if not was_cached and len(rows) >= _SMALLEST_BLOCK:
            self._pace = self._world.on_main(lambda: (time.perf_counter() - started) / len(rows))
        return logits


def _blocks(count: int) -> Iterator[slice]:
    """The same for any count, but for the last, so that a later run finds an earlier one's."""
    start = 0
    while start < count:
        size = _SMALLEST_BLOCK * max(1, start // _GROWTH // _SMALLEST_BLOCK)
        yield slice(start, min(start + size, count))
        start += size
