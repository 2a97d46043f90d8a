"""`finetune-app evaluate`: score a model on class folders or a label file."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from finetune_app.core import terminal
from finetune_app.core.errors import UserError, listing
from finetune_app.data.images.formats import UnreadableImage
from finetune_app.data.samples import SPLITS, TRAIN, Source
from finetune_app.data.sources.files import TrainedLabels, find_labelled
from finetune_app.inference.predictor import Answers, Predictor, scores_by_familiarity
from finetune_app.tasks.predictions import Predictions, judged_scores
from finetune_app.tasks.task import Question, Scores

_MAX_UNREADABLE_LISTED = 50


def score_labelled(
    predictor: Predictor, path: Path, split: str | None, data: Mapping[str, Any]
) -> Scores:
    """`data` has the keys of `data` that the user set."""
    task = predictor.task
    answers = Answers(task, predictor.novelty, Question())
    targets = []
    reduced = []  # in place of the logits, which with thousands of classes would be too many
    fields = []

    def keep(_: Path, target: np.ndarray, outputs: np.ndarray) -> None:
        logits = outputs[:-1]
        targets.append(target)
        reduced.append(task.reduce_arrays(logits[None], target[None]))
        fields.append(answers.of(outputs))

    left_out = predict_labelled(predictor, path, split, data, keep)
    answers.warn_if_unusual()
    indices = np.arange(len(targets))
    # Nothing groups these images, so each counts as one trial.
    predictions = Predictions(
        indices, np.stack(targets), groups=indices, reduced=np.concatenate(reduced)
    )

    scores = {"task": task.name, "classes": task.classes, **judged_scores(task, predictions)}
    scores["left_out"] = left_out
    scores |= scores_by_familiarity(task, predictions.reduced, predictions.targets, fields)
    calibration_error = task.calibration_error(predictions.reduced, predictions.targets)
    if calibration_error is not None:
        scores["calibration_error"] = calibration_error
    return scores


def predict_labelled(
    predictor: Predictor,
    path: Path,
    split: str | None,
    data: Mapping[str, Any],
    keep: Callable[[Path, np.ndarray, np.ndarray], None],
) -> int:
    """Hands `keep` each image's file, its target, and its logits and novelty.

    Returns how many it left out because the model was trained on them.
    """
    source = find_labelled(path, trained_labels(predictor), data)
    for warning in source.warnings:
        terminal.say(f"Warning: {warning}", stderr=True)
    indices = _indices_of_split(source, path, split)
    unreadable = list(source.missing)
    trained_on = set()
    scored = 0

    def note_if_trained_on(index: int, is_learned: bool, _: bool) -> None:
        if is_learned and split != TRAIN:
            trained_on.add(index)

    results = predictor.rows(predictor.logits_and_novelty, indices, source.load, note_if_trained_on)
    with terminal.progress_bar() as bar:
        for index, outputs in bar.track(results, total=len(indices), description="Predicting"):
            if isinstance(outputs, UnreadableImage):
                unreadable.append(f"{source.name(index)}: {outputs}")
            elif index not in trained_on:
                scored += 1
                keep(source.path(index), source.targets[index], outputs)

    if unreadable:
        names = listing(unreadable, _MAX_UNREADABLE_LISTED)
        problem = f"{len(unreadable)} image(s) cannot be read:{names}"
        if not data.get("skip_unreadable"):
            raise UserError(f"{problem}\nPass --skip-unreadable to score the rest.")
        terminal.say(f"Warning: {problem}", stderr=True)
    if trained_on and not scored:
        raise UserError(
            f"The model was trained on all of these {len(trained_on)} images, so their score says "
            "nothing about new ones. Pass --split train to see it all the same."
        )
    if not scored:
        raise UserError(
            f"Found no labelled images: {path} should name some, or hold class folders."
        )
    if trained_on:
        note = f"Left out {len(trained_on)} image(s) that the model was trained on."
        terminal.say(note, stderr=True)
    return len(trained_on)


def trained_labels(predictor: Predictor) -> TrainedLabels:
    task = predictor.task
    return TrainedLabels(task.label_kind, task.classes, task.label_spec, _training_root(predictor))


def _training_root(predictor: Predictor) -> Path | None:
    """Where training found its images, if that folder is at hand. A project may have moved."""
    for key in ("absolute_root", "root"):
        stored = predictor.seen.get(key)
        if stored is None:
            continue
        root = Path(str(stored)).expanduser()
        if root.is_dir() and root != Path():  # "." stands for no root
            return root
    return None


def _indices_of_split(source: Source, path: Path, split: str | None) -> list[int]:
    """One split only, as training images among those scored would make the score optimistic."""
    splits = [SPLITS[code] for code in source.splits]
    present = sorted(set(splits))
    if split is None and len(present) > 1:
        raise UserError(
            f"{path} holds several splits: {', '.join(present)}. Pick one with --split."
        )
    if split is not None and present and split not in present:
        raise UserError(
            f"{path} has no {split} split. Name the folder of that split, or drop --split."
        )
    return [index for index, name in enumerate(splits) if split in (None, name)]
