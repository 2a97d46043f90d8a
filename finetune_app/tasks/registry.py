"""The kinds of output, and how a task is made of them by name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from finetune_app.core.config import Config
from finetune_app.core.errors import UserError, first_line
from finetune_app.data.labels.kind import Labels, spans
from finetune_app.data.labels.outputs import Columns
from finetune_app.data.labels.spec import Conventions, LabelSpec
from finetune_app.tasks import multi_output
from finetune_app.tasks.metrics import is_error
from finetune_app.tasks.multi_label import MultiLabel
from finetune_app.tasks.output import Output
from finetune_app.tasks.regression import Regression
from finetune_app.tasks.single_label import Grade, SingleLabel
from finetune_app.tasks.task import Task

# Each of these is a task of one output, under the name of its kind.
_TASK_KINDS: tuple[type[Output], ...] = (SingleLabel, MultiLabel, Regression)
# A column of `multi_output` is of the first of these kinds that suits it.
_COLUMN_KINDS: tuple[type[Output], ...] = (Grade, SingleLabel, Regression)


def create_task(
    config: Config,
    classes: Sequence[str],
    train_targets: np.ndarray,
    conventions: Conventions | None = None,
) -> Task:
    """The task of a run. `conventions` are those of the label file, if there is one."""
    task = new_task(config.task.name, classes, LabelSpec.of(config.data, conventions))
    task.prepare(config.train, train_targets)
    return task


def stored_task(record: Mapping[str, Any], classes: Sequence[str]) -> Task:
    """The task of a model folder."""
    try:
        task = new_task(record["name"], classes, LabelSpec.from_record(record))
        task.restore(record)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"The model's `task` record is damaged: {first_line(error)}") from error
    return task


def new_task(name: str, classes: Sequence[str], label_spec: LabelSpec | None = None) -> Task:
    """A task without class weights, calibration or units, until it is prepared or restored."""
    label_spec = label_spec or LabelSpec()
    output_class = task_type(name).output_class
    outputs = [output_class(classes)] if output_class else _columns(classes, label_spec)
    return Task(classes, outputs, label_spec)


def _columns(classes: Sequence[str], label_spec: LabelSpec) -> list[Output]:
    outputs = []
    for name, span in spans(classes).items():
        kind = next(kind for kind in _COLUMN_KINDS if kind.suits(name, span.classes, label_spec))
        outputs.append(kind(span.classes or [name], name, span.outputs))
    return outputs


@dataclass(frozen=True)
class TaskType:
    """What a task's name says before its classes are known. `Output` describes the fields."""

    output_class: type[Output] | None  # of its only output. None if it has columns
    label_kind: type[Labels]
    metrics: tuple[str, ...]
    lower_is_better: tuple[str, ...]
    about_outputs: str
    problem_type: str

    def is_error(self, metric: str) -> bool:
        return is_error(metric, self.lower_is_better)

    def augmentation_for(self, classes: Sequence[str]) -> Mapping[str, Any]:
        """What `auto` stands for under `augment`."""
        if self.label_kind.numbers_among(classes).any():  # a size or a shade changes with the image
            no_crop = {"min_area": 1.0, "max_aspect": 1.0}
            return no_crop | {"flip": False, "jitter": 0.0, "policy": "none"}
        return {"min_area": 0.6, "max_aspect": 1.33, "flip": True, "jitter": 0.2}


def task_type(name: str) -> TaskType:
    for output_class in _TASK_KINDS:
        if output_class.kind == name:
            return TaskType(
                output_class=output_class,
                label_kind=output_class.label_kind,
                metrics=output_class.metrics,
                lower_is_better=output_class.lower_is_better,
                about_outputs=output_class.about_outputs,
                problem_type=output_class.problem_type,
            )
    if name != multi_output.NAME:
        names = [output_class.kind for output_class in _TASK_KINDS] + [multi_output.NAME]
        raise UserError(f"The task must be one of {', '.join(names)}, not {name}.")
    lower_is_better: tuple[str, ...] = ()
    for output_class in _COLUMN_KINDS:
        lower_is_better += output_class.lower_is_better
    return TaskType(
        output_class=None,
        label_kind=Columns,
        metrics=(multi_output.MEAN_SCORE,),
        lower_is_better=lower_is_better,
        about_outputs=multi_output.ABOUT_OUTPUTS,
        problem_type=Output.problem_type,
    )
