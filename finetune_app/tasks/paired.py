"""Whether one model is better than another, by a paired test on the same images.

Both are scored on each resample of those images, so whatever makes an image hard for both cancels.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from finetune_app.core.files import replacing
from finetune_app.data.copies import joined
from finetune_app.tasks.metrics import bootstrap_variances
from finetune_app.tasks.predictions import Predictions, reduced_of
from finetune_app.tasks.registry import stored_task
from finetune_app.tasks.task import Scores, Task

BETTER = "better"
WORSE = "worse"
TIE = "tie"

_RESAMPLES = 1000  # so that chance moves the interval's width by about 2%
_STORED_FIELDS = ("indices", "targets", "groups", "reduced")


class Scored(NamedTuple):
    """A model's predictions, with the task that gives them their meaning."""

    task: Task
    predictions: Predictions  # with `reduced`

    def scores(self, rows: np.ndarray | slice = slice(None)) -> Scores:
        return self.task.scores(self.predictions.reduced[rows], self.predictions.targets[rows])


class Outcome(NamedTuple):
    gain: float  # of the new model. Above 0 is better, for an error too
    interval: tuple[float, float]  # 95%
    verdict: str


def shared_metric(tasks: Sequence[Task]) -> str:
    """The one that chose all of these models, or else their task's usual one."""
    selects = {task.select for task in tasks}
    return selects.pop() if len(selects) == 1 else tasks[0].metrics[0]


def paired_test(old: Scored, new: Scored, metric: str) -> Outcome:
    """Their rows are of the same images. Those of a group, in either, are resampled together."""
    from scipy.special import stdtrit  # slow to import

    def gain_on(rows: np.ndarray) -> dict[str, float]:
        goodness = [model.task.goodness(model.scores(rows), metric) for model in (old, new)]
        return {"gain": goodness[1] - goodness[0]}

    count = len(new.predictions)
    gain = gain_on(np.arange(count))["gain"]
    groups = joined(old.predictions.groups, new.predictions.groups)
    group_count = int(groups.max()) + 1
    if group_count < 2 or not np.isfinite(gain):
        return Outcome(gain, (-np.inf, np.inf), TIE)

    columns = new.predictions.reduced.shape[1]
    variance = bootstrap_variances(gain_on, count, columns, groups, _RESAMPLES)["gain"]
    variance *= group_count / (group_count - 1)
    if not new.task.numbers.any() and metric != "loss":
        # As if one more image had changed (Agresti and Min, 2005). Resamples cannot show that the
        # few which did might as well have gone the other way.
        variance += 1 / count**2
    half_width = float(stdtrit(group_count - 1, 0.975)) * variance**0.5
    low = gain - half_width
    high = gain + half_width
    if low > 0:
        return Outcome(gain, (low, high), BETTER)
    return Outcome(gain, (low, high), WORSE if high < 0 else TIE)


# A run's held-out predictions, for tests against other runs. Their `indices` are files' digests.


def write_held_out(path: Path, task: Task, by_split: Mapping[str, Predictions]) -> None:
    arrays: dict[str, Any] = {"task": json.dumps([task.to_record(), task.classes])}
    for split, rows in by_split.items():
        rows = replace(rows, reduced=reduced_of(task, rows))
        order = np.argsort(rows.indices, kind="stable")
        arrays |= {f"{split}_{name}": getattr(rows, name)[order] for name in _STORED_FIELDS}
    with replacing(path) as scratch:
        np.savez(scratch, **arrays)


def read_held_out(path: Path, split: str) -> Scored | None:
    """None if the run has kept no predictions of that split."""
    if not path.exists():
        return None
    with np.load(path) as arrays:
        if f"{split}_indices" not in arrays:
            return None
        rows = Predictions(**{name: arrays[f"{split}_{name}"] for name in _STORED_FIELDS})
        return Scored(stored_task(*json.loads(str(arrays["task"]))), rows)


def are_of_the_same_images(models: Sequence[Scored | None]) -> bool:
    """With the same labels, and of models with the same classes."""
    first = models[0]
    for model in models:
        if first is None or model is None:
            return False
        if (model.task.name, model.task.classes) != (first.task.name, first.task.classes):
            return False
        for name in ("indices", "targets"):
            arrays = getattr(model.predictions, name), getattr(first.predictions, name)
            if not np.array_equal(*arrays, equal_nan=True):
                return False
    return True
