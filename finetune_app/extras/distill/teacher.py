"""Teacher inference: a trained model's logits for as many images as the time allows.

They are computed once, and kept in the cache. Its logits for augmented views decide which
augmentation the student gets.
"""

import hashlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from finetune_app.core import hardware, terminal
from finetune_app.core.cache import Cache, Column, Fill, key_of
from finetune_app.core.config import AugmentConfig, Config
from finetune_app.core.deadline import (
    TEACHER_SHARE,
    VIEW_CHECK_SHARE,
    Deadline,
    median_seconds,
    refuse_short_budget,
)
from finetune_app.core.errors import UserError, counted, listing
from finetune_app.core.files import read_record
from finetune_app.core.world import World
from finetune_app.data.batches import Augmenter
from finetune_app.data.dataset import Dataset
from finetune_app.data.fingerprint import hexdigest
from finetune_app.data.images.dicom import READS_DICOM
from finetune_app.data.images.formats import READS_HEIC, UnavailableImage
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.data.samples import MAX_LABEL_CELLS, TRAIN, Source
from finetune_app.data.store import decoding_seconds
from finetune_app.inference.predictor import Predictor
from finetune_app.models.model_folder import WEIGHTS
from finetune_app.models.origin import CONFIG, model_path
from finetune_app.tasks.predictions import Predictions, scores
from finetune_app.tasks.task import Scores, Task
from finetune_app.training.planner import Decision

_CPU_BATCH = 8  # larger ones leave the processor's cache
# The latency is timed again, until that has taken this long or been done this often.
_SECONDS_TO_TIME = 0.3
_MAX_TIMINGS = 15
# A block of images is one entry in the cache. Blocks grow, so that millions make a hundred.
_MIN_BLOCK = 64
_BLOCK_DIVISOR = 8  # a block holds about an eighth of the images before it
_SECONDS_BETWEEN_LINES = 10

# Each kind of view, with the values of its `augment` keys that turn it off.
_VIEW_KINDS: dict[str, dict[str, Any]] = {
    "mirrors": {"flip": False},
    "crops": {"min_area": 1.0, "max_aspect": 1.0},
    "brightness and contrast": {"jitter": 0.0},
    "rotations": {"rotate": 0.0},
    "the policy's changes": {"policy": "none"},
    "the transform's changes": {"transform": {}},
}
_OFF = {key: value for values in _VIEW_KINDS.values() for key, value in values.items()}
_MIN_VIEWS = 64
_MAX_VIEWS = 256
_VIEWS_PER_OUTPUT = 2
_MAX_CHANGED_SHARE = 0.04  # of the views, for a kind to be harmless
_NUMBER_TOLERANCE = 0.25  # in standard deviations of the teacher's answers


class Teacher:
    """All ranks call it together, and each holds the whole model."""

    def __init__(self, config: Config, student: Task | None, cache: Cache, world: World) -> None:
        """Without a `student` task, the student is to have the teacher's."""
        folder = model_path(str(config.distill.teacher))
        predictor = Predictor.on_cpu(folder, config.distill.trust_code)
        student = student or predictor.task
        _refuse_other_outputs(predictor.task, student)
        self.task = predictor.task
        self.preprocessing = predictor.preprocessing
        self.knows_its_images = len(predictor.seen_images) > 0 or predictor.has_class_names
        self._student = student
        self._cache = cache
        self._world = world
        # The teacher's column for each of the student's outputs.
        self._columns = np.array([self.task.classes.index(name) for name in student.classes])

        self.digest = world.on_main(lambda: _digest(folder))
        hardware.tune_allocator(hardware.count_parameters(predictor.module))
        self._signature = world.on_main(lambda: _signature(predictor))
        self.figures = world.on_main(lambda: size_and_latency(folder, predictor))

        predictor.module.to(world.device)
        batch_size = _CPU_BATCH if world.device.type == "cpu" else predictor.batch_size
        precision = "fp32" if config.precision == "fp32" else "auto"
        self._predictor = replace(predictor, batch_size=batch_size, precision=precision)

    def is_cached(self, images: Source, rows: np.ndarray) -> bool:
        return self._cache.has(self._key(images, rows))

    def logits(self, images: Source, rows: np.ndarray) -> np.ndarray:
        """NaN for an image that the teacher cannot read."""
        return self._cached_logits(self._key(images, rows), images, rows)

    def logits_of_views(
        self, images: Source, rows: np.ndarray, augment: AugmentConfig
    ) -> np.ndarray:
        """For one of the strongest views of each row. A repeated row gets another view."""
        # Views of the teacher's own crop, so that nothing but `augment` tells them from it.
        uncropped = replace(self._predictor.preprocessing, crop_pct=1.0, windows=1)
        augmenter = Augmenter(augment, uncropped, seed=0, strongest=True)
        key = (
            f"{self._key(images, rows)}-{key_of(astuple(augment), augmenter.transforms.signature)}"
        )
        return self._cached_logits(key, images, rows, augmenter)

    def for_the_student(self, logits: np.ndarray) -> np.ndarray:
        """The student's logits that would give the teacher's calibrated answers."""
        calibrated = (logits * self.task.scale + self.task.shift)[:, self._columns]
        return ((calibrated - self._student.shift) / self._student.scale).astype(np.float32)

    def scores(self, predictions: Predictions) -> Scores:
        """`predictions` have the teacher's logits, and targets in the student's order."""
        if predictions.targets.ndim == 1:
            targets = self._columns[predictions.targets]
        else:
            targets = predictions.targets[:, self._columns.argsort()]
        result = scores(self.task, replace(predictions, targets=targets))
        return {key: result[key] for key in ("samples", *self.task.metrics)}

    def _cached_logits(
        self, key: str, images: Source, rows: np.ndarray, augmenter: Augmenter | None = None
    ) -> np.ndarray:
        width = len(self._columns)
        unavailable: list[int] = []

        def compute(positions: np.ndarray) -> list[torch.Tensor]:
            forward: Callable[[torch.Tensor], torch.Tensor] = self._predictor.logits
            if augmenter:
                forward = partial(self._forward_views, augmenter, iter(positions))
            logits = []
            for row, result in self._predictor.rows(forward, rows[positions].tolist(), images.load):
                if isinstance(result, UnavailableImage):
                    unavailable.append(row)
                logits.append(result if isinstance(result, np.ndarray) else np.full(width, np.nan))
            return [torch.tensor(np.stack(logits), dtype=torch.float32)]

        column = Column((width,), torch.float32)
        [stored] = self._cache.entry(key, len(rows), [column], Fill(compute), "Running the teacher")
        logits = stored.read(np.arange(len(rows))).numpy()
        if any(self._world.gather(unavailable)):  # the next run may be able to read those
            self._cache.discard(key)
            self._world.barrier()
        return logits

    def _forward_views(
        self, augmenter: Augmenter, positions: Iterator[int], decoded: torch.Tensor
    ) -> torch.Tensor:
        """Each image takes the next of `positions`, which decides its view."""
        top, left = self._predictor.preprocessing.margins
        height, width = self._predictor.preprocessing.input_size
        crops = decoded[:, top : top + height, left : left + width].to(self._world.device)
        batch_positions = np.fromiter(positions, np.int64, len(decoded))
        return self._predictor.forward(augmenter.view(crops, batch_positions, view=0))

    def _key(self, images: Source, rows: np.ndarray) -> str:
        device = self._world.device.type
        machine: tuple[str, ...] = (device, torch.__version__)
        if device != "cpu":
            machine += (self._predictor.precision,)
        # An entry also holds which images cannot be read, and installing an extra changes that.
        inputs = (images.stamp, images.rows[rows].tolist(), READS_DICOM, READS_HEIC)
        return "answers-" + key_of(self.digest, self._signature, inputs, machine)


class TeacherInference:
    """Runs the teacher in its share of the time. All ranks call it, and go by rank 0's clock."""

    def __init__(self, teacher: Teacher, deadline: Deadline, world: World) -> None:
        self._teacher = teacher
        self._deadline = deadline
        self._world = world
        self._student_seconds = (1 - TEACHER_SHARE) * self._seconds_left()
        self._last_line_time = -math.inf

    def labelled(self, dataset: Dataset) -> np.ndarray:
        """Logits for each of the source's images. Those in no split are 0."""
        source = dataset.source
        members = np.sort(np.concatenate(list(dataset.splits.values())))
        logits = np.zeros((len(source), len(source.classes)), np.float32)
        for block in _blocks(len(members)):
            rows = members[block]
            if self._deadline.rates.teacher and not self._teacher.is_cached(source, rows):
                self._refuse_without_time_for(len(members) - block.start)
            logits[rows] = self._timed_logits(source, rows)
        unread = np.flatnonzero(np.isnan(logits[:, 0]))
        if len(unread):
            raise UserError(
                f"The teacher cannot read {counted(len(unread), 'labelled image')}, such as "
                f"{dataset.name(unread[0])}. `finetune-app predict` with the teacher says why."
            )
        return logits

    def unlabelled(
        self,
        images: Source,
        rows: np.ndarray,
        preprocessing: Preprocessing,
        labelled_count: int,
        timed: bool,
    ) -> np.ndarray:
        """Logits for all of `rows` or, if `timed`, for the first that fit the teacher's time.

        That time also covers decoding them and the labelled images, by `preprocessing`.
        """
        rates = self._deadline.rates
        all_cores = hardware.cores_per_rank(World())
        rates.decode = self._world.on_main(
            lambda: decoding_seconds(images, rows.tolist(), preprocessing, all_cores)
        )
        logits = [np.zeros((0, len(self._teacher.task.classes)), np.float32)]
        for block in _blocks(len(rows)):
            needed = rates.decode * (labelled_count + block.stop)
            if not self._teacher.is_cached(images, rows[block]):
                needed += rates.teacher * len(rows[block])
            if timed and needed > self._seconds_left() - self._student_seconds:
                break
            logits.append(self._timed_logits(images, rows[block]))
            self._show_progress(block.stop)
        return np.concatenate(logits)

    def _seconds_left(self) -> float:
        return self._world.on_main(self._deadline.seconds_left)

    def _refuse_without_time_for(self, images: int) -> None:
        if not self._deadline.minutes:
            return
        needed = self._deadline.rates.teacher * images
        missing = needed - self._seconds_left()
        if missing > 0:  # the advice leaves the student as much time again
            refuse_short_budget(self._deadline.minutes, missing + needed)

    def _timed_logits(self, images: Source, rows: np.ndarray) -> np.ndarray:
        was_cached = self._teacher.is_cached(images, rows)
        started = time.perf_counter()
        logits = self._teacher.logits(images, rows)
        if not was_cached and len(rows) >= _MIN_BLOCK:
            seconds = time.perf_counter() - started
            self._deadline.rates.teacher = self._world.on_main(lambda: seconds / len(rows))
        return logits

    def _show_progress(self, count: int) -> None:
        if self._world.is_main and time.monotonic() > self._last_line_time + _SECONDS_BETWEEN_LINES:
            self._last_line_time = time.monotonic()
            terminal.say(f"The teacher has answered {counted(count, 'unlabelled image')}.")


def rows_to_answer(images: Source, wanted: int | None, outputs: int) -> np.ndarray:
    """In a fixed order, so that a later run finds an earlier one's answers in the cache."""
    rows = np.random.default_rng(0).permutation(len(images))[:wanted]
    return rows[: MAX_LABEL_CELLS // outputs]


def size_and_latency(folder: Path, predictor: Predictor) -> dict[str, Any]:
    """The latency is PyTorch's, on the CPU, for one image that is already decoded."""
    seconds = median_seconds(
        partial(predictor.logits, predictor.blank),
        lambda times: sum(times) < _SECONDS_TO_TIME and len(times) < _MAX_TIMINGS,
    )
    return {
        "model": read_record(folder / CONFIG)["architecture"],
        "image_size": list(predictor.preprocessing.input_size),
        "parameters": hardware.count_parameters(predictor.module),
        "bytes": (folder / WEIGHTS).stat().st_size,
        "latency_ms": 1000 * seconds,
    }


def _digest(folder: Path) -> str:
    with open(folder / WEIGHTS, "rb") as weights:
        digest = hashlib.file_digest(weights, "sha256")
    digest.update((folder / CONFIG).read_bytes())
    return digest.hexdigest()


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
    only_the_teachers = sorted(set(teacher.classes) - set(student.classes))
    only_the_labels = sorted(set(student.classes) - set(teacher.classes))
    lines = [f"{name}: only the teacher has it" for name in only_the_teachers]
    lines += [f"{name}: only the labels have it" for name in only_the_labels]
    if lines:
        raise UserError(f"The teacher and the labels must have the same outputs:{listing(lines)}")


def _blocks(count: int) -> Iterator[slice]:
    """The same for any count, but for the last, so that a later run finds an earlier one's."""
    start = 0
    while start < count:
        size = _MIN_BLOCK * max(1, start // _BLOCK_DIVISOR // _MIN_BLOCK)
        yield slice(start, min(start + size, count))
        start += size


# Keep only the augmentation that leaves the teacher's answers as they are.
#
# The teacher answers each image as it is, and the student learns that answer for every view of it.
# So the teacher is shown some views first. Any view tips a close call now and then, and only one
# that changes what an image means overturns the answers in which the teacher has most confidence.


@dataclass
class ViewCheck:
    """What the check changes in the plan, and what it has to say."""

    values: dict[str, Any] = field(default_factory=dict)
    decisions: list[Decision] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def check_views(
    teacher: Teacher,
    dataset: Dataset,
    logits: np.ndarray,
    requested: AugmentConfig,
    planned: AugmentConfig,
    deadline: Deadline,
    world: World,
) -> ViewCheck:
    """All ranks call it, and get rank 0's result. `logits` are the teacher's for `dataset`.

    Only keys that are `auto` in `requested` are turned off. A typed one gets a warning.
    """
    task = teacher.task
    train = dataset.splits[TRAIN]
    answers = task.values(logits[train])
    sample = world.on_main(lambda: _confident_rows(task, answers))
    reserved_seconds = (1 - VIEW_CHECK_SHARE) * deadline.seconds_left()

    check = ViewCheck()
    for kind, keys in _VIEW_KINDS.items():
        used = {key: getattr(planned, key) for key in keys if getattr(planned, key) != _OFF[key]}
        if not used:
            continue
        if world.on_main(lambda: deadline.seconds_left() < reserved_seconds):
            is_harmless = False
            reason = f"There is no time to see whether {kind} change the teacher's answers."
        else:
            this_kind_alone = replace(AugmentConfig(**_OFF), **used)
            view_logits = teacher.logits_of_views(dataset.source, train[sample], this_kind_alone)
            changed = _changed(task, answers, sample, task.values(view_logits))
            share = world.gather(float(changed.mean()))[0]
            is_harmless = share <= _MAX_CHANGED_SHARE
            reason = f"In {len(sample)} views, {kind} changed {share:.0%} of the teacher's answers."

        open_keys = [key for key in used if getattr(requested, key) == "auto"]
        typed_keys = [key for key in used if key not in open_keys]
        if open_keys:
            choice = "Yes" if is_harmless else "No"
            check.decisions.append(Decision(f"Augment the student with {kind}?", choice, reason))
        if is_harmless:
            continue
        for key in open_keys:
            check.values[f"augment.{key}"] = _OFF[key]
        if typed_keys:
            advice = " ".join(map(_override_to_turn_off, typed_keys))
            check.warnings.append(
                f"{reason} The student learns each image's answer for all its views, which may "
                f"mislead it. Your setting is kept. To turn it off: {advice}"
            )
    return check


def _override_to_turn_off(key: str) -> str:
    if key == "transform":  # an empty one would be merged into it
        return "leave out augment.transform"
    return f"augment.{key}={str(_OFF[key]).lower()}"


def _confident_rows(task: Task, answers: np.ndarray) -> np.ndarray:
    """Rows from the more confident half of each answer, in turn, so that a rare one is tested too.

    Rows repeat where there are few.
    """
    random = np.random.default_rng(0)
    classes = _classes_as_text(task, answers)
    shuffled = random.permutation(len(answers))
    by_confidence = shuffled[np.argsort(task.doubt(answers)[shuffled], kind="stable")]
    rows_by_answer: dict[str, list[int]] = {}
    for row in by_confidence.tolist():
        rows_by_answer.setdefault(classes[row], []).append(row)
    halves = [random.permutation(rows[: (len(rows) + 1) // 2]) for rows in rows_by_answer.values()]
    count = int(np.clip(_VIEWS_PER_OUTPUT * len(task.classes), _MIN_VIEWS, _MAX_VIEWS))
    turns = np.stack([np.resize(rows, count) for rows in halves[:count]], axis=1)
    return turns.ravel()[:count]


def _changed(
    task: Task, answers: np.ndarray, sample: np.ndarray, view_answers: np.ndarray
) -> np.ndarray:
    """For each row of `sample`, whether its view has another class or another number."""
    other_class = _classes_as_text(task, view_answers) != _classes_as_text(task, answers[sample])
    moved = np.abs(view_answers - answers[sample]) > _NUMBER_TOLERANCE * answers.std(0)
    return np.asarray(other_class | moved[:, task.numbers].any(1))


def _classes_as_text(task: Task, answers: np.ndarray) -> np.ndarray:
    """Each row's answer without its numbers."""
    return np.array([task.describe(row) for row in np.where(task.numbers, 0, answers)])
