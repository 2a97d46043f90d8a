"""Ask the teacher about as many images as the time allows."""

import hashlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import astuple, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from finetune_app.auto.planner import refuse_short_budget
from finetune_app.core import hardware, terminal
from finetune_app.core.cache import Cache, Column, key_of
from finetune_app.core.config import AugmentConfig, Config
from finetune_app.core.deadline import Deadline, median_seconds
from finetune_app.core.errors import UserError, listing
from finetune_app.core.files import read_record
from finetune_app.core.hardware import cores_per_rank
from finetune_app.core.world import World
from finetune_app.data.augment import Augmenter
from finetune_app.data.dataset import Dataset
from finetune_app.data.fingerprint import hexdigest
from finetune_app.data.images.dicom import READS_DICOM
from finetune_app.data.images.formats import READS_HEIC, UnavailableImage
from finetune_app.data.samples import Source
from finetune_app.data.store import decoding_seconds
from finetune_app.inference.predictor import Predictor
from finetune_app.models.model_folder import WEIGHTS
from finetune_app.models.origin import CONFIG, model_path
from finetune_app.tasks.task import Scores, Task

# A trained model whose answers are computed once, and kept in the cache.


Forward = Callable[[torch.Tensor], torch.Tensor]  # from decoded images to logits

_CPU_BATCH = 8  # larger ones leave the processor's cache
_SECONDS_TO_TIME, _MOST_TIMED = 0.3, 15


class Teacher:
    """All ranks call it together, and each holds the whole model."""

    def __init__(self, config: Config, student: Task, cache: Cache, world: World) -> None:
        folder = model_path(str(config.distill.teacher))
        predictor = Predictor.on_cpu(folder, config.distill.trust_code)
        _refuse_other_outputs(predictor.task, student)
        self.task, self._student, self._cache, self._world = predictor.task, student, cache, world
        self._columns = np.array([self.task.classes.index(name) for name in student.classes])
        self.knows_its_images = bool(len(predictor.seen_images))
        self.digest = world.on_main(lambda: _digest(folder))
        hardware.tune_allocator(sum(p.numel() for p in predictor.module.parameters()))
        self._signature = world.on_main(lambda: _signature(predictor))
        self.figures = world.on_main(lambda: size_and_latency(folder, predictor))
        predictor.module.to(world.device)
        batch = _CPU_BATCH if world.device.type == "cpu" else predictor.batch_size
        precision = "fp32" if config.precision == "fp32" else "auto"
        self._predictor = replace(predictor, batch_size=batch, precision=precision)

    def has_answered(self, images: Source, rows: np.ndarray) -> bool:
        return self._cache.has(self._key(images, rows))

    def logits(self, images: Source, rows: np.ndarray) -> np.ndarray:
        """For these images. NaN for an image that the teacher cannot read."""
        return self._ask(self._key(images, rows), images, rows, lambda _: self._predictor.logits)

    def logits_of_views(
        self, images: Source, rows: np.ndarray, augment: AugmentConfig
    ) -> np.ndarray:
        """For one of the strongest views of each row. A repeated row gets another view."""
        predictor = self._predictor
        top, left = predictor.preprocessing.margins
        height, width = predictor.preprocessing.input_size
        # Views of the teacher's own crop, so that nothing but `augment` tells them from it.
        uncropped = replace(predictor.preprocessing, crop_pct=1.0, windows=1)
        augmenter = Augmenter(augment, uncropped, seed=0, strongest=True)

        def forward_for(places: np.ndarray) -> Forward:
            remaining = iter(places)

            def forward(decoded: torch.Tensor) -> torch.Tensor:
                crops = decoded[:, top : top + height, left : left + width].to(self._world.device)
                positions = np.fromiter(remaining, np.int64, len(decoded))
                return predictor.forward(augmenter.view(crops, positions, view=0))

            return forward

        key = f"{self._key(images, rows)}-{key_of(astuple(augment))}"
        return self._ask(key, images, rows, forward_for)

    def _ask(
        self,
        key: str,
        images: Source,
        rows: np.ndarray,
        forward_for: Callable[[np.ndarray], Forward],
    ) -> np.ndarray:
        width = len(self._columns)
        unavailable: list[int] = []

        def fill(places: np.ndarray) -> list[torch.Tensor]:
            forward = forward_for(places)
            found = list(self._predictor.rows(forward, rows[places].tolist(), images.load))
            unavailable.extend(row for row, r in found if isinstance(r, UnavailableImage))
            logits = [r if isinstance(r, np.ndarray) else np.full(width, np.nan) for _, r in found]
            return [torch.tensor(np.stack(logits), dtype=torch.float32)]

        column = Column((width,), torch.float32)
        [stored] = self._cache.entry(key, len(rows), [column], fill, "Asking the teacher")
        answers = stored.read(np.arange(len(rows))).numpy()
        if any(self._world.gather(unavailable)):  # the next run may be able to read those
            self._cache.discard(key)
            self._world.barrier()
        return answers

    def for_the_student(self, logits: np.ndarray) -> np.ndarray:
        """The student's logits that would give the teacher's calibrated answers."""
        answers = (logits * self.task.scale + self.task.shift)[:, self._columns]
        return ((answers - self._student.shift) / self._student.scale).astype(np.float32)

    def scores(self, logits: np.ndarray, targets: np.ndarray) -> Scores:
        """`targets` go by the student's classes."""
        own = self._columns[targets] if targets.ndim == 1 else targets[:, self._columns.argsort()]
        scores = self.task.scores(self.task.table(logits, own), own)
        return {key: scores[key] for key in ("samples", *self.task.metrics)}

    def _key(self, images: Source, rows: np.ndarray) -> str:
        device = self._world.device.type
        machine = device, torch.__version__, *[self._predictor.precision] * (device != "cpu")
        # An entry also holds which images cannot be read, and installing an extra changes that.
        asked = images.stamp, images.rows[rows].tolist(), READS_DICOM, READS_HEIC
        return "answers-" + key_of(self.digest, self._signature, asked, machine)


def size_and_latency(folder: Path, predictor: Predictor) -> dict[str, Any]:
    """The latency is PyTorch's, on the CPU, for one image that is already decoded."""
    seconds = median_seconds(
        partial(predictor.logits, predictor.blank),
        lambda times: sum(times) < _SECONDS_TO_TIME and len(times) < _MOST_TIMED,
    )
    return {
        "model": read_record(folder / CONFIG)["architecture"],
        "image_size": list(predictor.preprocessing.input_size),
        "parameters": sum(p.numel() for p in predictor.module.parameters()),
        "bytes": (folder / WEIGHTS).stat().st_size,
        "latency_ms": 1000 * seconds,
    }


def _digest(folder: Path) -> str:
    with open(folder / WEIGHTS, "rb") as weights:
        found = hashlib.file_digest(weights, "sha256")
    found.update((folder / CONFIG).read_bytes())
    return found.hexdigest()


def _signature(predictor: Predictor) -> str:
    """Of the logits for a fixed image, so it follows the model's code, which no folder holds."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.randint(256, predictor.blank.shape, generator=generator, dtype=torch.uint8)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # or the last bits would depend on the number of ranks
    try:
        return hexdigest([predictor.logits(noise).numpy()])
    finally:
        torch.set_num_threads(threads)


def _refuse_other_outputs(teacher: Task, student: Task) -> None:
    if teacher.name != student.name:
        raise UserError(f"The teacher has task={teacher.name}, and this run task={student.name}.")
    theirs, ours = set(teacher.classes), set(student.classes)
    if theirs != ours:
        odd = [f"{name}: only the teacher has it" for name in sorted(theirs - ours)]
        odd += [f"{name}: only the labels have it" for name in sorted(ours - theirs)]
        raise UserError(f"The teacher and the labels must have the same outputs:{listing(odd)}")


# Ask the teacher about as many images as the time allows.


_SHARE = 0.6  # of the time that is left
# A block is one entry in the cache. They grow, so that millions of images make a hundred.
_SMALLEST_BLOCK, _GROWTH = 64, 8
_SECONDS_BETWEEN_LINES = 10


class Asking:
    """Gives the teacher's logits. All ranks call it together, and go by rank 0's clock."""

    def __init__(self, teacher: Teacher, budget: Deadline, world: World) -> None:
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
