"""The tasks by name."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from finetune_app.core.config import Config
from finetune_app.core.errors import UserError, first_line
from finetune_app.data.labels.spec import Conventions, LabelSpec
from finetune_app.tasks.multi_label import MultiLabel
from finetune_app.tasks.multi_output import MultiOutput
from finetune_app.tasks.regression import Regression
from finetune_app.tasks.single_label import SingleLabel
from finetune_app.tasks.task import Task

_TASKS: tuple[type[Task], ...] = (SingleLabel, MultiLabel, Regression, MultiOutput)


def task_class(name: str) -> type[Task]:
    for task in _TASKS:
        if task.name == name:
            return task
    raise UserError(f"The task must be one of {', '.join(t.name for t in _TASKS)}, not {name}.")


def create_task(
    config: Config,
    classes: Sequence[str],
    train_targets: np.ndarray,
    conventions: Conventions | None = None,
) -> Task:
    """`conventions` are those of the label file, if there is one."""
    label_spec = LabelSpec.of(config.data, conventions)
    kind = task_class(config.task.name)
    return kind.for_training(config.train, classes, train_targets, label_spec)


def stored_task(record: Mapping[str, Any], classes: Sequence[str]) -> Task:
    """The task of a model folder. Format 1 has an empty record, and single labels."""
    kind = task_class(record.get("name", SingleLabel.name))
    try:
        task = kind.from_record(record, classes)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"The model's `task` record is damaged: {first_line(error)}") from error
    return task
