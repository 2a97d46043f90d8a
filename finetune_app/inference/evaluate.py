"""`finetune-app evaluate`: score a model on class folders or a label file."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from finetune_app.core import terminal
from finetune_app.core.config import DataConfig
from finetune_app.core.errors import UserError, first_line, listing
from finetune_app.data.images.decode import UnreadableImage, read_file
from finetune_app.data.labels.table import NoSuchColumn
from finetune_app.data.samples import SPLITS, TRAIN, Source
from finetune_app.data.sources.files import list_labelled
from finetune_app.data.sources.label_file import NoPhotos
from finetune_app.inference.predictor import Answers, Predictor, scores_by_familiarity
from finetune_app.tasks.task import Question, Scores

# The keys of `data` that say where labels are and how they are read. The model fixes the others.
DATA_KEYS = (
    *("root", "file_column", "label_column", "split_column", "header", "encoding", "decimal"),
    *("label_separator", "plain_labels", "ignore_labels", "empty_labels"),
    *("exclude", "skip_unreadable"),
)


def score_labelled(
    predictor: Predictor, path: Path, split: str | None, data: Mapping[str, Any]
) -> Scores:
    task, table, targets, fields = predictor.task, [], [], []
    answers = Answers(task, predictor.novelty, Question())

    def keep(_: Path, target: np.ndarray, row: np.ndarray) -> None:
        table.append(task.table(row[None, :-1], target[None]))
        targets.append(target)
        fields.append(answers.of(row))

    left_out = predict_labelled(predictor, path, split, data, keep)
    answers.warn_if_unusual()
    both = np.concatenate(table), np.stack(targets)
    scores = {"task": task.name, "classes": task.classes, **task.judged_scores(*both)}
    scores |= {"left_out": left_out, **scores_by_familiarity(task, *both, fields)}
    error = task.calibration_error(*both)
    return scores if error is None else scores | {"calibration_error": error}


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
    found = _find_labelled(predictor, path, data)
    for warning in found.warnings:
        terminal.say(f"Warning: {warning}", stderr=True)
    rows, scored, unreadable = _rows_of(found, path, split), 0, list(found.missing)
    trained = set()

    def load(row: int) -> bytes:
        return read_file(found.path(row))

    def note(row: int, is_learned: bool, _: bool) -> None:
        if is_learned and split != TRAIN:
            trained.add(row)

    with terminal.progress_bar() as bar:
        results = predictor.rows(predictor.logits_and_novelty, rows, load, note)
        for row, outputs in bar.track(results, total=len(rows), description="Predicting"):
            if isinstance(outputs, UnreadableImage):
                unreadable.append(f"{found.name(row)}: {outputs}")
            elif row not in trained:
                scored += 1
                keep(found.path(row), found.targets[row], outputs)
    if unreadable:
        problem = f"{len(unreadable)} image(s) cannot be read:{listing(unreadable, 50)}"
        if not data.get("skip_unreadable"):
            raise UserError(f"{problem}\nPass --skip-unreadable to score the rest.")
        terminal.say(f"Warning: {problem}", stderr=True)
    if trained and not scored:
        raise UserError(
            f"The model was trained on all of these {len(trained)} images, so their score says "
            "nothing about new ones. Pass --split train to see it all the same."
        )
    if trained:
        terminal.say(
            f"Left out {len(trained)} image(s) that the model was trained on.", stderr=True
        )
    if not scored:
        raise UserError(
            f"Found no labelled images: {path} should name some, or hold class folders."
        )
    return len(trained)


def training_root(predictor: Predictor) -> Path | None:
    """Where training found its images, if that folder is at hand. A project may have moved."""
    stored = (predictor.seen.get(key) for key in ("absolute_root", "root"))
    roots = (Path(str(root)).expanduser() for root in stored if root is not None)
    # Earlier releases stored "." for no root.
    return next((root for root in roots if root.is_dir() and root != Path()), None)


def _find_labelled(predictor: Predictor, path: Path, data: Mapping[str, Any]) -> Source:
    if unknown := sorted(data.keys() - set(DATA_KEYS)):
        raise UserError(f"evaluate takes no {unknown[0]}. Its data keys: {', '.join(DATA_KEYS)}.")
    if not path.exists():
        raise UserError(f"The folder or label file to score does not exist: {path.absolute()}")
    if path.is_dir() and "root" in data:
        raise UserError(f"data.root goes with a label file, and {path} is a folder.")
    where = (
        {"source": "folder", "root": path} if path.is_dir() else {"source": "csv", "labels": path}
    )
    given = {key: str(v) if isinstance(v, Path) else v for key, v in {**where, **data}.items()}

    if "ignore_labels" in given:
        given["ignore_labels"] = list(map(str, given["ignore_labels"]))
    task, root = predictor.task, training_root(predictor)
    settings: dict[str, Any] = {**task.label_spec.keys, **given}
    # This file may have other headers. One column of numbers could be taken for another.
    optional = {"file_column", "split_column"}
    if not task.numbers.all():
        optional.add("label_column")
    warnings: list[str] = []
    while True:
        try:
            config = DataConfig(**settings)
            source = list_labelled(
                config, task.label_kind, task.classes, task.label_spec.conventions
            )
        except NoPhotos:
            if "root" in settings or not root:
                raise
            settings["root"] = str(root)
            warnings.append(
                f"{path} has no photos beside it. Using those in {root}, as in training."
            )
        except UserError as error:
            cause = error.__cause__
            if not (isinstance(cause, NoSuchColumn) and cause.key in optional - given.keys()):
                raise
            del settings[cause.key]
            warnings.append(f"Using other columns than training did. {first_line(error)}")
        else:
            source.warnings.extend(warnings)
            return source


def _rows_of(found: Source, path: Path, split: str | None) -> list[int]:
    """Training images among those scored would flatter the model."""
    splits = [SPLITS[code] for code in found.splits]
    present = sorted(set(splits))
    if split is None and len(present) > 1:
        raise UserError(
            f"{path} holds several splits: {', '.join(present)}. Pick one with --split."
        )
    if split is not None and present and split not in present:
        raise UserError(
            f"{path} has no {split} split. Name the folder of that split, or drop --split."
        )
    return [row for row, own in enumerate(splits) if split in (None, own)]
