"""Turn a job on labelled images into one that learns from a teacher."""

from dataclasses import replace

import numpy as np

from finetune_app.core.config import Config
from finetune_app.core.deadline import Deadline
from finetune_app.core.errors import listing
from finetune_app.core.hardware import cores_per_rank
from finetune_app.core.world import World
from finetune_app.data.dataset import Dataset
from finetune_app.data.fingerprint import hexdigest
from finetune_app.data.sampler import Sampler
from finetune_app.data.samples import MAX_LABEL_CELLS, TEST, TRAIN, VALIDATION, Source
from finetune_app.data.sources.files import find_unlabelled
from finetune_app.data.store import Checks, ImageStore
from finetune_app.extras.distill import student
from finetune_app.extras.distill.student import Imitation, Lesson, joint_source, towards_labels
from finetune_app.extras.distill.teacher import Asking, Teacher
from finetune_app.extras.distill.views import check_views
from finetune_app.run.prepare import Job
from finetune_app.train.planner import Decision


def with_teacher(
    job: Job, budget: Deadline, world: World, decisions: list[Decision], request: Config | None
) -> Job:
    """Adds to `decisions` what it measured. A job without a teacher stays as it is.

    A resume gives no `request`, as its plan is settled.
    """
    config, task, count = job.config, job.task, len(job.dataset.source)
    if not config.distill.teacher:
        return job
    unlabelled = find_unlabelled(config, world) if config.distill.unlabelled else None
    teacher = Teacher(config, task, job.cache, world)
    asking, rows = Asking(teacher, budget, world), np.arange(0)
    logits = asking.labelled(job.dataset)
    if request:
        augment = request.augment, config.augment
        views = check_views(teacher, job.dataset, logits, *augment, budget, world)
        config = config.with_values(views.values)
        decisions.extend(views.decisions)
        job.dataset.warnings.extend(views.warnings)
    if unlabelled:
        total, wanted = len(unlabelled), config.distill.images
        rows = np.random.default_rng(0).permutation(total)[:wanted]
        rows = rows[: MAX_LABEL_CELLS // len(task.classes)]
        timed = bool(budget.minutes) and wanted is None
        logits = np.concatenate([logits, asking.unlabelled(unlabelled, rows, job.dataset, timed)])
        rows = rows[: len(logits) - count]
        if wanted is None:
            decisions.append(_how_many(len(rows), total))
            config = config.with_values({"distill.images": len(rows)})

    joint = joint_source(job.dataset.source, unlabelled, rows)
    threads = config.data.workers or cores_per_rank(world)
    images = ImageStore(joint, job.dataset.preprocessing, config.data, threads)
    checks = images.decode_all(job.cache, images.plan_storage(job.cache))
    dataset = job.dataset
    flattered = [
        s for s, rows in dataset.scored.items() if dataset.relations.was_learned[rows].any()
    ]
    if not teacher.knows_its_images:
        dataset.warnings.append(
            "The teacher's folder does not say which images it was trained on. If any of them are "
            "held out here, the scores flatter both models."
        )
    added = np.arange(0)
    if unlabelled:
        copies = world.on_main(lambda: student.copies_of_labelled(dataset, joint, checks, threads))
        unread = (checks.content_digests == 0) | np.isnan(logits[:, 0])
        added = _learnable(dataset, unlabelled, joint, copies, unread, config)

    train, targets = dataset.splits[TRAIN], teacher.for_the_student(logits)
    weight = config.distill.label_weight
    targets[train] = towards_labels(targets[train], dataset.targets[train], task, weight)
    scores = {
        split: teacher.scores(logits[members], dataset.targets[members]) if len(members) else None
        for split in (VALIDATION, TEST)
        for members in [dataset.splits[split]]
    }
    joint = replace(joint, labels=replace(joint.labels, targets=targets))
    lesson = Lesson(
        _extended(dataset, joint, added, images, checks),
        Imitation(task, targets[train]),
        {"teacher": teacher.digest, "unlabelled": hexdigest([checks.content_digests[added]])},
        {"teacher": teacher.figures | scores, "unlabelled": len(added), "flattered": flattered},
    )
    sampler = Sampler(len(train) + len(added), job.sampler.batch_size, config.seed)
    plan = config.with_values({"train.refit": "false"})
    return replace(job, config=plan, sampler=sampler, lesson=lesson)


def _how_many(count: int, total: int) -> Decision:
    question = "How many unlabelled images?"
    if count == total:
        return Decision(question, f"All {total:,}", "The teacher has answered them.")
    reason = "More would take the student's time. A later run finds these answers in the cache."
    return Decision(question, f"{count:,} of {total:,}", reason)


def _learnable(
    dataset: Dataset,
    unlabelled: Source,
    joint: Source,
    copies: np.ndarray,
    unread: np.ndarray,
    config: Config,
) -> np.ndarray:
    """The numbers of the unlabelled images to learn from. `dataset` notes why others are not."""
    kept = np.arange(len(dataset.source), len(joint))
    dataset.warnings.extend(unlabelled.warnings)
    if names := list(map(joint.name, kept[unread[kept]])):
        dataset.warnings.append(f"{len(names)} unlabelled image(s) cannot be read:{listing(names)}")
    kept = kept[~unread[kept]]
    if found := int(copies[kept].sum()):
        dataset.notes.append(f"Left out {found:,} unlabelled image(s) that copy labelled ones.")
    kept = kept[~copies[kept]]
    related = student.in_held_out_groups(dataset, list(map(joint.name, kept)), config.data)
    if found := int(related.sum()):
        dataset.notes.append(f"Left out {found:,} unlabelled image(s) of held-out groups.")
    if config.data.group_column:
        dataset.warnings.append(
            "The unlabelled images have no data.group_column. Any of a held-out group would "
            "flatter the student: keep those out of the folder, or use data.group_pattern."
        )
    return kept[~related]


def _extended(
    dataset: Dataset, joint: Source, added: np.ndarray, images: ImageStore, checks: Checks
) -> Dataset:
    splits = dataset.splits | {TRAIN: np.concatenate([dataset.splits[TRAIN], added])}
    return replace(
        dataset,
        source=joint,
        splits=splits,
        assigned=splits,
        relations=dataset.relations.with_strangers(len(joint) - len(dataset.source)),
        images=images,
        is_lazy=False,
        checks=checks,
    )
