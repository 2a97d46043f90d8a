"""What a student learns: its teacher's logits, for labelled and unlabelled images alike.

The loss is their squared error, which suits every task, and to which a head can be fitted directly.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from finetune_app.core.cache import Cache
from finetune_app.core.config import AugmentConfig, Config, DataConfig
from finetune_app.core.deadline import Deadline
from finetune_app.core.errors import counted, listing
from finetune_app.core.hardware import decoding_threads
from finetune_app.core.world import World
from finetune_app.data.copies import find_copies
from finetune_app.data.dataset import Dataset
from finetune_app.data.fingerprint import hexdigest
from finetune_app.data.labels.kind import group_of
from finetune_app.data.labels.outputs import Numbers
from finetune_app.data.samples import TEST, TRAIN, VALIDATION, PackedNames, Source
from finetune_app.data.sources.files import find_unlabelled
from finetune_app.data.store import Checks, ImageStore
from finetune_app.extras.distill.teacher import (
    Teacher,
    TeacherInference,
    check_views,
    rows_to_answer,
    size_and_latency,
)
from finetune_app.inference.predictor import Predictor
from finetune_app.tasks.output import DeviceArray
from finetune_app.tasks.predictions import Predictions
from finetune_app.tasks.regression import Regression
from finetune_app.tasks.task import Task
from finetune_app.training.planner import Decision

_LABEL_STEPS = 60  # of the search for each image's soft target


class _Imitation(Regression):
    """The squared error against a teacher's logits. As in `task`, each column counts the same.

    A column's error is a share of its variance, or a class's wide logits would drown a number.
    """

    def __init__(self, task: Task, logits: np.ndarray) -> None:
        super().__init__(task.classes)
        variances = logits.var(0)
        weights = np.ones(len(task.classes))
        for outputs in task.columns.values():
            column = variances[outputs]
            weights[outputs] /= len(task.columns) * max(column.sum(), len(column))
        self._weights = DeviceArray(weights)

    def loss_sum(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        errors = (logits.float() - targets).square()
        return (errors * self._weights.on(logits.device)).sum()


def imitation_task(task: Task, logits: np.ndarray) -> Task:
    return Task(task.classes, [_Imitation(task, logits)])


@dataclass(frozen=True)
class Distillation:
    """Its data set goes on from the labelled one, in its image numbers and its training split."""

    dataset: Dataset  # with soft targets
    loss: Task
    digests: dict[str, str]  # of what the keys of `distill` name, for a resume
    facts: dict[str, Any]  # for the summary
    values: dict[str, Any]  # for the plan
    decisions: list[Decision]

    def summary(self, student: Path) -> dict[str, Any]:
        # This run has just written the folder.
        predictor = Predictor.on_cpu(student, trust_code=True, mapped=True)
        return self.facts | {"student": size_and_latency(student, predictor)}


def prepare_distillation(
    config: Config,
    dataset: Dataset,
    task: Task,
    cache: Cache,
    deadline: Deadline,
    world: World,
    requested_augment: AugmentConfig | None,
) -> Distillation:
    """Run the teacher over the images. A resume has its augmentation settled, and passes None.

    All ranks call it. `dataset` gets notes on the images that are left out.
    """
    values: dict[str, Any] = {}
    decisions: list[Decision] = []
    unlabelled = None
    if config.distill.unlabelled and not config.has_no_labels:
        unlabelled = find_unlabelled(config, world)
    teacher = Teacher(config, task, cache, world)
    inference = TeacherInference(teacher, deadline, world)
    logits = inference.labelled(dataset)
    if requested_augment:
        views = check_views(
            teacher, dataset, logits, requested_augment, config.augment, deadline, world
        )
        values |= views.values
        decisions += views.decisions
        dataset.warnings.extend(views.warnings)
    if not teacher.knows_its_images:
        dataset.warnings.append(
            "The teacher's folder does not say which images it was trained on. If any of them are "
            "held out here, the scores of both models are optimistic."
        )

    facts = _teacher_facts(teacher, dataset, logits) | {"has_no_labels": config.has_no_labels}
    if config.has_no_labels:
        # It learns the answers that are its labels. The logits of a zero-shot teacher vary with
        # much that is not the class, and a student of those agreed with it less.
        values["distill.images"] = dataset.source.answered
        digests = {"teacher": teacher.digest}
        return Distillation(dataset, task, digests, facts | {"unlabelled": 0}, values, decisions)

    rows = np.arange(0)  # of the unlabelled images that the teacher has answered
    if unlabelled:
        wanted = config.distill.images
        rows = rows_to_answer(unlabelled, wanted, len(task.classes))
        is_timed = bool(deadline.minutes) and wanted is None
        answers = inference.unlabelled(
            unlabelled, rows, dataset.preprocessing, len(dataset.source), is_timed
        )
        rows = rows[: len(answers)]
        logits = np.concatenate([logits, answers])
        if wanted is None:
            values["distill.images"] = len(rows)
            decisions.append(_how_many(len(rows), len(unlabelled)))

    joint = joint_source(dataset.source, unlabelled, rows)
    threads = decoding_threads(config.data.workers, world)
    images = ImageStore(joint, dataset.preprocessing, config.data, threads)
    checks = images.decode_all(cache, images.plan_storage(cache))
    added = np.arange(0)
    if unlabelled:
        dataset.warnings.extend(unlabelled.warnings)
        is_unreadable = (checks.content_digests == 0) | np.isnan(logits[:, 0])
        is_copy = world.on_main(lambda: _copies_of_labelled(dataset, joint, checks, threads))
        added = _safe_to_learn(dataset, joint, is_unreadable, is_copy, config.data)

    train = dataset.splits[TRAIN]
    targets = teacher.for_the_student(logits)
    label_weight = config.distill.label_weight
    targets[train] = towards_labels(targets[train], dataset.targets[train], task, label_weight)
    splits = dataset.splits | {TRAIN: np.concatenate([train, added])}
    student_dataset = replace(
        dataset,
        source=replace(joint, labels=replace(joint.labels, targets=targets)),
        splits=splits,
        assigned=splits,
        relations=dataset.relations.with_unrelated(len(rows)),
        images=images,
        is_lazy=False,
        checks=checks,
    )
    return Distillation(
        dataset=student_dataset,
        loss=imitation_task(task, targets[train]),
        digests={
            "teacher": teacher.digest,
            "unlabelled": hexdigest([checks.content_digests[added]]),
        },
        facts=facts | {"unlabelled": len(added)},
        values=values,
        decisions=decisions,
    )


def joint_source(labelled: Source, unlabelled: Source | None, rows: np.ndarray) -> Source:
    """The labelled images, then these rows of the unlabelled. The targets are still all 0."""
    count = len(labelled)
    labels = Numbers(labelled.classes, np.zeros((count + len(rows), 1), np.float32))
    if not unlabelled:
        return replace(labelled, labels=labels)

    def load(index: int) -> Any:
        return labelled.load(index) if index < count else unlabelled.load(int(rows[index - count]))

    names = [*map(labelled.name, range(count)), *map(unlabelled.name, rows)]
    splits = np.pad(labelled.splits, (0, len(rows)))
    # Without the counts, a row could pass from one source to the other unnoticed.
    rows_digest = hexdigest([count, labelled.rows, len(rows), unlabelled.rows[rows]])
    stamp = f"{labelled.stamp} {rows_digest} {unlabelled.stamp}"
    return Source(PackedNames(names), splits, labels, load_row=load, stamp=stamp)


def towards_labels(logits: np.ndarray, labels: np.ndarray, task: Task, weight: float) -> np.ndarray:
    """For each image, the logits with the least sum of the task's loss and of the squared error.

    So a label pulls at a teacher that is wrong, and changes little where it is right.
    """
    teacher_logits = torch.from_numpy(logits)
    targets = torch.from_numpy(labels)
    imitation = imitation_task(task, logits)
    soft_targets = teacher_logits.clone().requires_grad_()
    optimizer = torch.optim.Rprop([soft_targets], lr=0.1)  # goes by signs, and so needs no scale
    for _ in range(_LABEL_STEPS):
        optimizer.zero_grad()
        to_teacher = imitation.loss_sum(soft_targets, teacher_logits)
        to_labels = task.loss_sum(soft_targets, targets)
        (to_teacher + weight * to_labels).backward()
        optimizer.step()
    return soft_targets.detach().numpy()


def _how_many(count: int, total: int) -> Decision:
    question = "How many unlabelled images?"
    if count == total:
        return Decision(question, f"All {total:,}", "The teacher has answered them.")
    reason = "More would take the student's time. A later run finds these answers in the cache."
    return Decision(question, f"{count:,} of {total:,}", reason)


def _teacher_facts(teacher: Teacher, dataset: Dataset, logits: np.ndarray) -> dict[str, Any]:
    figures = dict(teacher.figures)
    for split in (VALIDATION, TEST):
        members = dataset.splits[split]
        figures[split] = None
        if len(members):
            predictions = Predictions.of(dataset, members, logits=logits[members])
            figures[split] = teacher.scores(predictions)
    was_learned = dataset.relations.was_learned
    optimistic = [split for split, members in dataset.scored.items() if was_learned[members].any()]
    return {"teacher": figures, "flattered": optimistic}


def _safe_to_learn(
    dataset: Dataset,
    joint: Source,
    is_unreadable: np.ndarray,
    is_copy: np.ndarray,
    config: DataConfig,
) -> np.ndarray:
    """The numbers of the unlabelled images that show a student nothing that is held out."""
    kept = np.arange(len(dataset.source), len(joint))
    names = [joint.name(index) for index in kept[is_unreadable[kept]]]
    if names:
        dataset.warnings.append(
            f"{counted(len(names), 'unlabelled image')} cannot be read:{listing(names)}"
        )
    kept = kept[~is_unreadable[kept]]

    if count := int(is_copy[kept].sum()):
        dataset.notes.append(
            f"Left out {counted(count, 'unlabelled image')} as copies of labelled ones."
        )
    kept = kept[~is_copy[kept]]

    is_held_out = _in_held_out_groups(dataset, [joint.name(index) for index in kept], config)
    if count := int(is_held_out.sum()):
        dataset.notes.append(f"Left out {counted(count, 'unlabelled image')} of held-out groups.")
    if config.group_column:
        dataset.warnings.append(
            "The unlabelled images have no data.group_column. Any of a held-out group would make "
            "the student's scores optimistic: keep those out of the folder, or use "
            "data.group_pattern."
        )
    return kept[~is_held_out]


def _copies_of_labelled(
    dataset: Dataset, joint: Source, checks: Checks, threads: int
) -> np.ndarray:
    """For each of `joint`'s images. The labelled come first, and all targets are alike."""
    families, _ = find_copies(joint, checks, dataset.preprocessing, threads)
    return np.isin(families, families[: len(dataset.source)])


def _in_held_out_groups(dataset: Dataset, names: list[str], config: DataConfig) -> np.ndarray:
    """For each unlabelled image. Only a path can tell its group."""
    groups = dataset.source.groups
    if not (groups and config.group_pattern):
        return np.zeros(len(names), bool)
    members = np.concatenate([dataset.splits[VALIDATION], dataset.splits[TEST]])
    held_out = {groups.values[code] for code in groups.codes[members].tolist()}
    return np.array([group_of(name, config.group_pattern) in held_out for name in names], bool)
