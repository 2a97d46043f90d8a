"""What a run leaves for people and scripts: its scores and its worst mistakes."""

import base64
import io
from typing import Any

import numpy as np

from finetune_app.data.dataset import Dataset
from finetune_app.data.samples import TEST, VALIDATION
from finetune_app.runtime.files import write_record
from finetune_app.runtime.run_folder import RunFolder
from finetune_app.runtime.world import World
from finetune_app.tasks.task import Scores, Task
from finetune_app.training.best_model import BestModel

_MISTAKES_KEPT, _THUMBNAIL_SIDE = 24, 128


def split_scores(table: np.ndarray, split: str, dataset: Dataset, task: Task) -> Scores:
    targets = dataset.targets[dataset.splits[split]]
    return task.scores(table, targets) | task.context(table, targets)


def score_best_model(
    best: BestModel, dataset: Dataset, task: Task, folder: RunFolder, world: World
) -> dict[str, Any]:
    """Fields for the summary. All ranks call it, and the model folder is written again after it."""
    test = None
    if len(dataset.splits[TEST]):
        test = split_scores(best.table(TEST).numpy(), TEST, dataset, task)
    if world.is_main and task.label_kind == "one":
        mistakes = _confident_mistakes(best.table(VALIDATION).numpy(), dataset)
        write_record(folder.mistakes, {"mistakes": mistakes})
    return {"test": test}


def _confident_mistakes(table: np.ndarray, dataset: Dataset) -> list[dict[str, Any]]:
    """With thumbnails, so that a report needs nothing but the run folder."""
    members, (predicted, confidences, _) = dataset.splits[VALIDATION], table.T
    wrong = np.flatnonzero(predicted != dataset.targets[members])
    mistakes = []
    for position in sorted(wrong, key=lambda at: -confidences[at])[:_MISTAKES_KEPT]:
        index = members[position]
        image = dataset.original(index)
        image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
        image.save(jpeg := io.BytesIO(), "JPEG", quality=85)
        mistakes.append(
            {
                "name": dataset.name(index),
                "label": dataset.classes[dataset.targets[index]],
                "predicted": dataset.classes[int(predicted[position])],
                "confidence": float(confidences[position]),
                "thumbnail": base64.b64encode(jpeg.getvalue()).decode(),
            }
        )
    return mistakes
