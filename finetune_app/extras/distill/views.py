"""Keep only the augmentation that leaves the teacher's answers as they are.

The teacher answers each image as it is, and the student learns that answer for every view of it.
So the teacher is shown some views first. Any view tips a close call now and then, and only one that
changes what an image means overturns the answers in which the teacher has most confidence.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from finetune_app.core.config import AugmentConfig
from finetune_app.core.deadline import VIEW_CHECK_SHARE, Deadline
from finetune_app.core.world import World
from finetune_app.data.dataset import Dataset
from finetune_app.data.samples import TRAIN
from finetune_app.extras.distill.teacher import Teacher
from finetune_app.tasks.task import Task
from finetune_app.training.planner import Decision

# Each kind of view, with the values of its `augment` keys that turn it off.
_KINDS: dict[str, dict[str, Any]] = {
    "mirrors": {"flip": False},
    "crops": {"min_area": 1.0, "max_aspect": 1.0},
    "brightness and contrast": {"jitter": 0.0},
    "rotations": {"rotate": 0.0},
}
_OFF = {key: value for values in _KINDS.values() for key, value in values.items()}
_MIN_VIEWS = 64
_MAX_VIEWS = 256
_VIEWS_PER_OUTPUT = 2
_MAX_CHANGED_SHARE = 0.04  # of the views, for a kind to be harmless
_NUMBER_TOLERANCE = 0.25  # in standard deviations of the teacher's answers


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
    for kind, keys in _KINDS.items():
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
            advice = " ".join(f"augment.{key}={str(_OFF[key]).lower()}" for key in typed_keys)
            check.warnings.append(
                f"{reason} The student learns each image's answer for all its views, which may "
                f"mislead it. Your setting is kept. To turn it off: {advice}"
            )
    return check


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
