"""What a run leaves about its best model: scores, calibration, thresholds and worst mistakes."""

import csv
import io
import time
from typing import Any

import numpy as np
import torch

from finetune_app.core.config import RunConfig
from finetune_app.core.deadline import NOVELTY_SECONDS
from finetune_app.core.errors import TrainingError
from finetune_app.core.files import as_text, write_record, write_text
from finetune_app.core.run_folder import RunFolder
from finetune_app.data.dataset import Dataset
from finetune_app.data.samples import TEST, TRAIN, VALIDATION
from finetune_app.extras.review.pictures import thumbnail
from finetune_app.models.novelty import Novelty, Observed, pixel_statistics
from finetune_app.tasks import calibration as thresholds
from finetune_app.tasks.task import Scores, Task
from finetune_app.train.best_model import BestModel
from finetune_app.train.trainer import Trainer

_MISTAKES_KEPT = 24
# With more classes come more images, so all of their logits would grow with the square.
_MOST_LOGITS, _FEWEST_IMAGES = 10_000_000, 1000
_FEWEST_CLUSTERED, _MOST_CLUSTERED = 64, 2048  # training images that novelty learns from
_PIXELS_SAMPLED = 256


class PixelStatistics:
    """What novelty reads from the pixels of the images with these numbers, computed once each."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset, self._known = dataset, dict[int, torch.Tensor]()

    def __call__(self, indices: np.ndarray) -> torch.Tensor:
        images, view = self._dataset.images, self._dataset.preprocessing.centre_view
        new = np.setdiff1d(indices, list(self._known))
        step = self._dataset.preprocessing.at_once(16)
        for part in (new[start : start + step] for start in range(0, len(new), step)):
            rows = pixel_statistics(view(images.read(part)))
            self._known.update(zip(part.tolist(), rows, strict=True))
        return torch.stack([self._known[index] for index in indices.tolist()])


def best_model(trainer: Trainer) -> BestModel:
    if not trainer.progress.best:
        raise TrainingError("No validation had a finite loss, so there is no model to keep.")
    cuts, head = trainer.trunk_planner.cuts, trainer.parts.backbone.probe.head[-1]
    phase = trainer.schedule.phases[trainer.progress.phase_of(trainer.progress.best.step)]
    is_fitted = phase.solves or trainer.progress.best.has_new_head
    return BestModel(trainer.state, trainer.evaluator, trainer.trunk, cuts, head, is_fitted)


def split_scores(table: np.ndarray, split: str, dataset: Dataset, task: Task) -> Scores:
    """`table` has a row for each of the split's `scored` images."""
    members = dataset.scored[split]
    families = dataset.families[members]
    return task.judged_scores(table, dataset.targets[members], families) | {
        "left_out": len(dataset.left_out.get(split, ())),
        "groups": len(np.unique(families)),
        "look_alikes": len(dataset.look_alikes_across(split)),
        "learned_before": int(dataset.relations.was_learned[members].sum()),
    }


def score_best_model(
    best: BestModel, limits: RunConfig, folder: RunFolder, refit: bool
) -> dict[str, Any]:
    """Fields for the summary. All ranks call it.

    It calibrates the task and fits novelty, so the model folder and the validation scores come
    after it.
    """
    dataset, world = best.evaluator.dataset, best.evaluator.world
    if refit and not best.has_fitted_head:  # what is scored must be of the kind that ships
        best.replace_head()
    # The pass that calibration needs also gives novelty the features of its first images.
    first, rest = np.split(sample_of(dataset, VALIDATION), [_FEWEST_IMAGES])
    started = time.perf_counter()
    outputs = best.outputs(VALIDATION, first)
    pace = (time.perf_counter() - started) / len(first)
    logits = outputs[0].numpy()
    if len(rest):
        keeps = best.evaluator.task.keeps_logits
        more = best.table(VALIDATION)[rest] if keeps else best.logits(VALIDATION, rest)
        logits = np.concatenate([logits, more.numpy()])
    indices = dataset.splits[VALIDATION][np.concatenate([first, rest])]
    calibration = calibrate(best, logits, indices, folder)
    count = world.on_main(lambda: images_to_cluster(limits, pace))
    novelty = fit_novelty(best, count, indices[: len(first)], outputs, PixelStatistics(dataset))
    best.state.novelty = novelty.to_arrays()
    if refit:
        best.refit()
    test = score_test(best, VALIDATION, logits, indices, folder)
    return {"calibration": calibration, "test": test, "refit": refit}


def calibrate(
    best: BestModel, logits: np.ndarray, indices: np.ndarray, folder: RunFolder
) -> Scores | None:
    """On the logits of held-out images, from which the thresholds also come."""
    task, world = best.evaluator.task, best.evaluator.world
    targets = best.evaluator.dataset.targets[indices]
    calibration = task.calibrate(logits, targets)
    if not task.numbers.all():
        table = _threshold_table(task.values(logits), targets, task)
        world.on_main(lambda: write_text(folder.thresholds, table))
    return calibration and calibration | {"samples": len(indices)}


def score_test(
    best: BestModel, shown: str, logits: np.ndarray, indices: np.ndarray, folder: RunFolder
) -> Scores | None:
    """Writes the test split's worst mistakes, or without one those of these held-out images."""
    dataset, task, world = best.evaluator.dataset, best.evaluator.task, best.evaluator.world
    test = None
    if len(dataset.splits[TEST]):
        shown, sample = TEST, np.sort(sample_of(dataset, TEST))
        logits, indices = best.logits(TEST, sample).numpy(), dataset.splits[TEST][sample]
        is_whole = len(sample) == len(dataset.splits[TEST])
        rows = (
            task.table(logits, dataset.targets[indices]) if is_whole else best.table(TEST).numpy()
        )
        test = split_scores(rows, TEST, dataset, task)

    def write_mistakes() -> None:
        mistakes = _mistakes(task.values(logits), indices, dataset, task)
        write_record(folder.mistakes, {"split": shown, "mistakes": mistakes})

    world.on_main(write_mistakes)
    return test


def sample_of(dataset: Dataset, split: str) -> np.ndarray:
    """Positions among the `scored` images, in a random order, of those whose logits are kept."""
    positions = np.random.default_rng(0).permutation(len(dataset.scored[split]))
    return positions[: max(_FEWEST_IMAGES, _MOST_LOGITS // len(dataset.classes))]


def images_to_cluster(limits: RunConfig, pace: float) -> int:
    """`pace` is the seconds for one. They are nearly free where the trunk is cached."""
    if limits.minutes:
        return int(np.clip(NOVELTY_SECONDS / pace, _FEWEST_CLUSTERED, _MOST_CLUSTERED))
    return _MOST_CLUSTERED // 8 if limits.max_steps else _MOST_CLUSTERED


def fit_novelty(
    best: BestModel,
    count: int,
    held_out: np.ndarray,
    outputs: tuple[torch.Tensor, torch.Tensor],
    pixels: PixelStatistics,
) -> Novelty:
    """From `count` training images, scaled on the `outputs` of the images `held_out`."""
    dataset, task = best.evaluator.dataset, best.evaluator.task
    positions = np.random.default_rng(0).permutation(len(dataset.splits[TRAIN]))
    features = best.outputs(TRAIN, positions[:count])[1]

    def fit() -> Novelty:
        sampled = 16 * dataset.preprocessing.at_once(_PIXELS_SAMPLED // 16)
        usual = pixels(dataset.splits[TRAIN][positions[:sampled]])
        seen = Observed(*outputs, pixels(held_out))
        return Novelty.fit(features.nan_to_num(0, 0, 0), usual, seen, best.head, task.softmax_scale)

    return best.evaluator.world.on_main(fit)


def _threshold_table(probabilities: np.ndarray, targets: np.ndarray, task: Task) -> str:
    table = csv.writer(text := io.StringIO())
    table.writerow(thresholds.COLUMNS)
    names = [as_text(name) for name in task.classes]
    targets = np.where(task.numbers, np.nan, targets) if task.numbers.any() else targets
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
                "confidence": None if task.numbers[output] else float(errors[row, output]),
                "thumbnail": thumbnail(dataset.original(index)),
            }
        )
    return mistakes
