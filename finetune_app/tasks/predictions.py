"""A model's predictions for labelled images, and the results that follow from them."""

import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch

from finetune_app.core.files import as_text
from finetune_app.data.dataset import Dataset
from finetune_app.tasks import calibration
from finetune_app.tasks.metrics import beats_guessing
from finetune_app.tasks.multi_output import metric_name
from finetune_app.tasks.task import Scores, Task


@dataclass(frozen=True)
class Predictions:
    """Each array has a row for each image. One that was not asked for is empty."""

    indices: np.ndarray  # the images' numbers in their source
    targets: np.ndarray
    groups: np.ndarray  # images of one group count as one trial, and are held out together
    logits: np.ndarray = field(default_factory=lambda: np.empty(0))
    features: torch.Tensor = field(default_factory=lambda: torch.empty(0))  # the head's inputs
    # `Task.reduce` of the logits. With thousands of classes, it is far smaller than they are.
    reduced: np.ndarray = field(default_factory=lambda: np.empty(0))

    @classmethod
    def of(cls, dataset: Dataset, indices: np.ndarray, **arrays: Any) -> "Predictions":
        return cls(indices, dataset.targets[indices], dataset.families[indices], **arrays)

    def __len__(self) -> int:
        return len(self.indices)

    def take(self, rows: np.ndarray | slice) -> "Predictions":
        arrays = [getattr(self, each.name) for each in fields(self)]
        return Predictions(*(array[rows] if len(array) else array for array in arrays))

    def at_hand(self) -> "Predictions":
        """Without the old images of an update, of which only features are left."""
        return self.take(self.indices >= 0)


def concatenate(parts: Sequence[Predictions]) -> Predictions:
    """An array that some of the parts lack is left out."""
    joined: dict[str, Any] = {}
    for each in fields(Predictions):
        arrays = [getattr(part, each.name) for part in parts]
        if all(map(len, arrays)):
            join = torch.cat if each.name == "features" else np.concatenate
            joined[each.name] = join(arrays)
    return Predictions(**joined)


def reduced_of(task: Task, predictions: Predictions) -> np.ndarray:
    if len(predictions.reduced):
        return predictions.reduced
    return task.reduce_arrays(predictions.logits, predictions.targets)


def scores(task: Task, predictions: Predictions) -> Scores:
    """The loss, each of the task's metrics, and their details."""
    return task.scores(reduced_of(task, predictions), predictions.targets)


def judged_scores(task: Task, predictions: Predictions) -> Scores:
    """The scores with their intervals, beside those of the best constant answer."""
    reduced = reduced_of(task, predictions)
    context = task.baseline_and_intervals(reduced, predictions.targets, predictions.groups)
    beats = beats_guessing(context, task.select, task.lower_is_better)
    return task.scores(reduced, predictions.targets) | context | {"beats_guessing": beats}


def scores_of_part(task: Task, predictions: Predictions) -> Scores:
    """The loss and the metrics of some of a split's images, which may lack some of its labels."""
    result = scores(task, predictions)
    for part in task.by_output(predictions.targets):
        for metric in part.output.undefined_metrics(part.targets):
            result[metric_name(part.output, metric)] = None
    return {key: result[key] for key in ("samples", *task.metrics, "loss")}


def calibration_error(task: Task, predictions: Predictions) -> float | None:
    """The mean over the outputs that give probabilities, if there are any."""
    reduced = reduced_of(task, predictions)
    errors = []
    for part in task.by_output(predictions.targets):
        error = part.output.calibration_error(part.reduced(reduced), part.targets)
        if error is not None:
            errors.append(error)
    return fmean(errors) if errors else None


def calibrate(task: Task, held_out: Predictions) -> Scores | None:
    """Fit the task's calibration, and say what it changed. None if it gives no probabilities."""
    outcome = task.calibrate(held_out.logits, held_out.targets)
    if outcome is None:
        return None
    return outcome | {"samples": len(held_out)}


def thresholds_csv(task: Task, held_out: Predictions) -> str:
    """Precision and recall against the threshold, for each class or label."""
    targets = held_out.targets
    if task.numbers.any():
        targets = np.where(task.numbers, np.nan, targets)  # a measurement has no threshold
    names = [as_text(name) for name in task.classes]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(calibration.COLUMNS)
    writer.writerows(calibration.threshold_rows(task.values(held_out.logits), targets, names))
    return text.getvalue()


class Mistake(NamedTuple):
    image: int  # its number in the source
    output: int  # the one that is most wrong
    predicted: str
    confidence: float | None  # in the wrong answer. A number has none


def worst_mistakes(task: Task, predictions: Predictions, count: int) -> list[Mistake]:
    values = task.values(predictions.logits)
    errors = task.errors(values, predictions.targets)
    mistakes = []
    for row in np.argsort(-errors.max(1), kind="stable")[:count]:
        output = int(errors[row].argmax())
        if not errors[row, output] > 0:
            continue
        confidence = None if task.numbers[output] else float(errors[row, output])
        image = int(predictions.indices[row])
        mistakes.append(Mistake(image, output, task.describe(values[row]), confidence))
    return mistakes
