"""What a run leaves about its best model: scores, calibration, thresholds and worst mistakes."""

import csv
import io
from typing import Any

import numpy as np
import torch

from finetune_app.data.dataset import Dataset
from finetune_app.data.samples import NUMBERS, TEST, VALIDATION
from finetune_app.review.pictures import thumbnail
from finetune_app.runtime.files import write_record, write_text
from finetune_app.runtime.run_folder import RunFolder
from finetune_app.runtime.spreadsheet import as_text
from finetune_app.runtime.world import World
from finetune_app.tasks import thresholds
from finetune_app.tasks.task import Scores, Task
from finetune_app.training.best_model import BestModel

_MISTAKES_KEPT = 24
# With more classes come more images, so all of their logits would grow with the square.
_MOST_LOGITS, _FEWEST_IMAGES = 10_000_000, 1000


def split_scores(table: np.ndarray, split: str, dataset: Dataset, task: Task) -> Scores:
    targets = dataset.targets[dataset.splits[split]]
    return task.judged_scores(table, targets) | {"left_out": len(dataset.left_out.get(split, ()))}


def score_best_model(
    best: BestModel, dataset: Dataset, task: Task, folder: RunFolder, world: World, refit: bool
) -> dict[str, Any]:
    """Fields for the summary. All ranks call it.

    It calibrates the task, so the model folder and the validation scores come after it.
    """
    logits, indices = _some_logits(best, VALIDATION, dataset, task)
    targets, samples = dataset.targets[indices], len(indices)
    calibration = task.calibrate(logits, targets)
    if task.label_kind != NUMBERS:
        table = _threshold_table(task.values(logits), targets, task)
        world.on_main(lambda: write_text(folder.thresholds, table))
    if refit:
        best.refit()
    shown, test = VALIDATION, None
    if len(dataset.splits[TEST]):
        shown, rows = TEST, best.table(TEST)
        test = split_scores(rows.numpy(), TEST, dataset, task)
        logits, indices = _some_logits(best, TEST, dataset, task, rows)

    def write_mistakes() -> None:
        mistakes = _mistakes(task.values(logits), indices, dataset, task)
        write_record(folder.mistakes, {"split": shown, "mistakes": mistakes})

    world.on_main(write_mistakes)
    return {
        "calibration": calibration and calibration | {"samples": samples},
        "test": test,
        "refit": refit,
    }


def _some_logits(
    best: BestModel, split: str, dataset: Dataset, task: Task, table: torch.Tensor | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """With the numbers of their images."""
    members = dataset.splits[split]
    most = max(_FEWEST_IMAGES, _MOST_LOGITS // len(task.classes))
    sample = np.sort(np.random.default_rng(0).permutation(len(members))[:most])
    if not task.keeps_logits:
        return best.logits(split, sample).numpy(), members[sample]
    return (best.table(split) if table is None else table)[sample].numpy(), members[sample]


def _threshold_table(probabilities: np.ndarray, targets: np.ndarray, task: Task) -> str:
    table = csv.writer(text := io.StringIO())
    table.writerow(thresholds.COLUMNS)
    names = [as_text(name) for name in task.classes]
    table.writerows(thresholds.threshold_rows(probabilities, targets, names))
    return text.getvalue()


def _mistakes(
    values: np.ndarray, indices: np.ndarray, dataset: Dataset, task: Task
) -> list[dict[str, Any]]:
    errors = task.errors(values, dataset.targets[indices])
    worst = np.argsort(-errors.max(1), kind="stable")[:_MISTAKES_KEPT]
    mistakes = []
    for row in worst[errors[worst].max(1) > 0]:
        index, output = int(indices[row]), int(errors[row].argmax())
        mistakes.append(
            {
                "name": dataset.name(index),
                "index": index,
                "output": output,
                "label": dataset.source.label(index),
                "predicted": task.describe(values[row]),
                "confidence": None if task.label_kind == NUMBERS else float(errors[row, output]),
                "thumbnail": thumbnail(dataset.original(index)),
            }
        )
    return mistakes
