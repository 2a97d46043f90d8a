"""A student that has no labelled image takes its teacher's answers for labels."""

from dataclasses import replace

import numpy as np

from finetune_app.core.cache import Cache
from finetune_app.core.config import Config
from finetune_app.core.deadline import Deadline
from finetune_app.core.errors import UserError, counted, listing
from finetune_app.core.world import World
from finetune_app.data.labels.kind import for_training
from finetune_app.data.labels.one_class import OneClass
from finetune_app.data.samples import Source
from finetune_app.data.sources.files import find_unlabelled
from finetune_app.extras.distill.teacher import Teacher, TeacherInference, rows_to_answer


def labelled_by_teacher(config: Config, deadline: Deadline, world: World) -> Source:
    """`distill.images` of `distill.unlabelled`, or else as many as the teacher has time for.

    Its answers stay in the cache, where the run then finds them.
    """
    images = find_unlabelled(config, world)
    teacher = Teacher(config, None, Cache(config.cache.dir, config.cache.max_gb, world), world)
    classes = teacher.task.classes
    if teacher.task.label_kind is not OneClass:
        raise UserError(
            f"A student of task={teacher.task.name} needs labelled images to be scored on. Name "
            "them with data=csv data.labels=."
        )

    wanted = config.distill.images
    rows = rows_to_answer(images, wanted, len(classes))
    is_timed = bool(deadline.minutes) and wanted is None
    inference = TeacherInference(teacher, deadline, world)
    logits = inference.unlabelled(images, rows, teacher.preprocessing, 0, is_timed)
    if not len(logits):
        raise UserError("The teacher has no time to answer any image. Raise run.minutes.")

    source = replace(images.take(rows[: len(logits)]), labels=OneClass(classes, logits.argmax(1)))
    is_unread = np.isnan(logits[:, 0])
    if unread := [source.name(index) for index in np.flatnonzero(is_unread).tolist()]:
        source.warnings.append(
            f"{counted(len(unread), 'unlabelled image')} cannot be read:{listing(unread)}"
        )
    source.notes.append(
        f"There are no labels, so the teacher's answers for {len(logits):,} of the {len(images):,} "
        "images stand in for them. Scores say how often the student agrees with the teacher, and "
        "not how often it is right."
    )
    source = for_training(source.take(~is_unread), config.data, classes)
    return replace(source, answered=len(logits))
