"""Keep only the augmentation that leaves the teacher's answers as they are.

The teacher answers each image as it is, and the student learns that answer for every view of it.
So the teacher is shown some views first. Any view tips a close call now and then, and only one that
changes what an image means overturns the answers that the teacher is surest of.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from finetune_app.core.config import AugmentConfig
from finetune_app.core.deadline import Deadline
from finetune_app.core.world import World
from finetune_app.data.dataset import Dataset
from finetune_app.data.samples import TRAIN
from finetune_app.extras.distill.teacher import Teacher
from finetune_app.tasks.task import Task
from finetune_app.train.planner import Decision

# Each kind of view, with the values of its keys that turn it off.
_KINDS: dict[str, dict[str, Any]] = {
    "mirrors": {"flip": False},
    "crops": {"min_area": 1.0, "max_aspect": 1.0},
    "brightness and contrast": {"jitter": 0.0},
    "rotations": {"rotate": 0.0},
}
_PLAIN = AugmentConfig(**{key: value for keys in _KINDS.values() for key, value in keys.items()})
_FEWEST_VIEWS, _MOST_VIEWS, _VIEWS_PER_OUTPUT = 64, 256, 2
_MOST_CHANGED = 0.04  # of the sample
_NUMBER_TOLERANCE = 0.25  # in standard deviations of the teacher's answers
_TIME_SHARE = 0.25  # of what is left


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
    budget: Deadline,
    world: World,
) -> ViewCheck:
    """All ranks call it, and get rank 0's result. `logits` are the teacher's for `dataset`."""
    train = dataset.splits[TRAIN]
    values = teacher.task.values(logits[train])
    sample = world.on_main(lambda: _surest(teacher.task, values))
    reserved_seconds = (1 - _TIME_SHARE) * budget.seconds_left()

    def changed_share(augment: AugmentConfig) -> float | None:
        """None once the time for the check has run out."""
        if world.on_main(lambda: budget.seconds_left() < reserved_seconds):
            return None
        view_logits = teacher.logits_of_views(dataset.source, train[sample], augment)
        changed = _changed(teacher.task, values, sample, teacher.task.values(view_logits))
        return world.on_main(lambda: float(changed.mean()))

    check = ViewCheck()
    for kind, off in _KINDS.items():
        used = {key: getattr(planned, key) for key in off if getattr(planned, key) != off[key]}
        if not used:
            continue
        share = changed_share(replace(_PLAIN, **used))
        is_harmless = share is not None and share <= _MOST_CHANGED
        if share is None:
            reason = f"There is no time to see whether {kind} change the teacher's answers."
        else:
            reason = f"In {len(sample)} views, {kind} changed {share:.0%} of the teacher's answers."
        automatic = [key for key in used if getattr(requested, key) == "auto"]
        if automatic:
            choice = "Yes" if is_harmless else "No"
            check.decisions.append(Decision(f"Augment the student with {kind}?", choice, reason))
        if is_harmless:
            continue
        check.values |= {f"augment.{key}": off[key] for key in automatic}
        if typed := [key for key in used if key not in automatic]:
            advice = " ".join(f"augment.{key}={str(off[key]).lower()}" for key in typed)
            check.warnings.append(
                f"{reason} The student learns each image's answer for all its views, which may "
                f"mislead it. Your setting is kept. To turn it off: {advice}"
            )
    return check


def _answers(task: Task, values: np.ndarray) -> np.ndarray:
    """The classes in each row's answer, as text."""
    return np.array([task.describe(row) for row in np.where(task.numbers, 0, values)])


def _surest(task: Task, values: np.ndarray) -> np.ndarray:
    """Rows from the surer half of each answer, in turn, so that a rare answer is tested too.

    Rows repeat where there are few.
    """
    random = np.random.default_rng(0)
    answers = _answers(task, values)
    order = random.permutation(len(values))
    order = order[np.argsort(task.doubt(values)[order], kind="stable")]
    groups: dict[str, list[int]] = {}
    for row in order.tolist():
        groups.setdefault(answers[row], []).append(row)
    halves = [random.permutation(rows[: (len(rows) + 1) // 2]) for rows in groups.values()]
    count = int(np.clip(_VIEWS_PER_OUTPUT * len(task.classes), _FEWEST_VIEWS, _MOST_VIEWS))
    turns = np.stack([np.resize(rows, count) for rows in halves[:count]], axis=1)
    return turns.ravel()[:count]


def _changed(task: Task, values: np.ndarray, sample: np.ndarray, views: np.ndarray) -> np.ndarray:
    """For each row of `sample`, whether its view has another class or another number."""
    other_class = _answers(task, views) != _answers(task, values[sample])
    moved = np.abs(views - values[sample]) > _NUMBER_TOLERANCE * values.std(0)
    return np.asarray(other_class | moved[:, task.numbers].any(1))
