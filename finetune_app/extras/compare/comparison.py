"""Score two models on the images that neither has learned, and on the classes that both know."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from finetune_app.core.errors import UserError
from finetune_app.data.labels.kind import as_in_model
from finetune_app.inference.evaluate import LabelledImages
from finetune_app.inference.predictor import Predictor
from finetune_app.tasks import paired
from finetune_app.tasks.metrics import ClassScore, scores_by_class
from finetune_app.tasks.predictions import Predictions, judged_scores, reduced_of
from finetune_app.tasks.task import Task

# Of the labels' spread. A number that moves by less has changed only in its rounding.
_ROUNDING = 1e-4


@dataclass(frozen=True)
class Comparison:
    result: dict[str, Any]  # as docs/reference/predictions.md describes it
    images: LabelledImages  # as the new model reads them
    old: paired.Scored
    new: paired.Scored  # with the same rows, whose `indices` count in `images`
    changes: np.ndarray  # for each row: above 0 if it got better, and the more so the higher


def compare_models(
    old: Predictor, new: Predictor, path: Path, split: str | None, data: Mapping[str, Any]
) -> Comparison:
    if old.task.name != new.task.name:
        raise UserError(f"One model has task={old.task.name}, and the other task={new.task.name}.")
    new_name_of = as_in_model(old.task.classes, new.task.classes)
    old_name_of = {new_name: old_name for old_name, new_name in new_name_of.items()}
    if not old_name_of:
        raise UserError("The two models have no class in common.")

    # Each model reads the labels as it did in training, so an image goes by its file.
    new_images = LabelledImages(new, path, split, data)
    old_images = LabelledImages(old, path, split, data, is_quiet=True)
    new_rows = new_images.logits()
    old_rows = old_images.logits()
    new_files = _files(new_images, new_rows)
    old_files = _files(old_images, old_rows)
    _, in_new, in_old = np.intersect1d(new_files, old_files, return_indices=True)
    new_scored = _on_shared(new.task, new_images, new_rows.take(in_new), list(old_name_of))
    old_scored = _on_shared(old.task, old_images, old_rows.take(in_old), list(old_name_of.values()))
    if not len(new_scored.predictions):
        raise UserError(
            f"{path} has no image that is new to both models, and of a class that both know."
        )

    metric = paired.shared_metric([old.task, new.task])
    # A loss is not comparable between models that choose among different classes.
    if metric == "loss" or new_scored.scores()[metric] is None:
        metric = new.task.metrics[0]
    outcome = paired.paired_test(old_scored, new_scored, metric)
    changes = _changes(old_scored, new_scored)
    old_scores = judged_scores(*old_scored)
    new_scores = judged_scores(*new_scored)
    old_by_class = scores_by_class(old_scores)
    learned = {*_learned_files(new_images), *_learned_files(old_images)}
    result = {
        "samples": len(changes),
        "groups": len(np.unique(new_scored.predictions.groups)),
        "left_out": len(learned),
        "metric": metric,
        "old": old_scores[metric],
        "new": new_scores[metric],
        "interval": list(outcome.interval),
        "better": int((changes > 0).sum()),
        "worse": int((changes < 0).sum()),
        "verdict": outcome.verdict,
        "classes": {
            name: _class_row(score, old=old_by_class[old_name_of[name]].value, new=score.value)
            for name, score in scores_by_class(new_scores).items()
        },
        "new_classes": _on_its_own(new.task, new_rows, old_name_of, "new"),
        "dropped_classes": _on_its_own(old.task, old_rows, old_name_of.values(), "old"),
    }
    return Comparison(result, new_images, old_scored, new_scored, changes)


def _files(images: LabelledImages, rows: Predictions) -> np.ndarray:
    return np.array([images.source.name(index) for index in rows.indices.tolist()])


def _learned_files(images: LabelledImages) -> list[str]:
    return [images.source.name(index) for index in images.trained_on]


def _on_shared(
    task: Task, images: LabelledImages, rows: Predictions, shared: list[str]
) -> paired.Scored:
    """With the labels of any other class unknown. An answer of such a class is still wrong."""
    names = {name: name for name in shared}
    labels = replace(images.source.labels, targets=rows.targets)
    labels = labels.renamed(names, task.classes)
    rows = replace(rows, targets=labels.targets).take(labels.labelled)
    return paired.Scored(task, replace(rows, reduced=reduced_of(task, rows)))


def _on_its_own(task: Task, rows: Predictions, shared: Iterable[str], model: str) -> dict[str, Any]:
    """The classes that only this model knows, with its score on those that have images here."""
    names = set(task.classes) - set(shared)
    by_class = scores_by_class(judged_scores(task, rows)) if names else {}
    own_classes = {}
    for name in filter(names.__contains__, task.classes):
        if score := by_class.get(name):
            own_classes[name] = _class_row(score, **{model: score.value})
        else:
            own_classes[name] = {"samples": 0, "metric": None, model: None}
    return own_classes


def _class_row(score: ClassScore, **values: float) -> dict[str, Any]:
    return {"samples": score.samples, "metric": score.metric, **values}


def _changes(old: paired.Scored, new: paired.Scored) -> np.ndarray:
    """An image goes by how many of its answers are wrong, and then by its numbers' errors."""
    old_wrong, old_confidence, old_error = _mistakes(old)
    new_wrong, new_confidence, new_error = _mistakes(new)
    by_answers = np.sign(old_wrong - new_wrong) * (1 + np.abs(old_confidence - new_confidence))
    by_numbers = np.tanh(old_error - new_error) * (np.abs(old_error - new_error) > _ROUNDING)
    return np.where(old_wrong != new_wrong, by_answers, by_numbers)


def _mistakes(model: paired.Scored) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each image: its wrong answers, the confidence in them, and the error of its numbers."""
    task, rows = model
    values = task.values(rows.logits)
    confidences = task.errors(values, rows.targets)[:, ~task.numbers]
    error = np.zeros(len(rows))
    for column in np.flatnonzero(task.numbers):
        truth = rows.targets[:, column]
        is_known = ~np.isnan(truth)
        if is_known.any():
            spread = truth[is_known].std() or 1.0
            error[is_known] += np.abs(values[is_known, column] - truth[is_known]) / spread
    return (confidences > 0).sum(1), confidences.sum(1), error
