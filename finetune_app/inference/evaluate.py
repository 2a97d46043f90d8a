"""`finetune-app evaluate`: score a model on class folders or a label file."""

import io
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from finetune_app.core import terminal
from finetune_app.core.errors import UserError, counted, listing
from finetune_app.core.files import require_writable, writing_text
from finetune_app.data.images.formats import UnreadableImage
from finetune_app.data.samples import SPLITS, TRAIN, Source
from finetune_app.data.sources.files import TrainedLabels, find_labelled
from finetune_app.inference.predict import write_table
from finetune_app.inference.predictor import Answers, Predictor
from finetune_app.models.for_updates import History
from finetune_app.tasks.metrics import scores_by_class
from finetune_app.tasks.predictions import (
    Predictions,
    calibration_error,
    judged_scores,
    scores_of_part,
)
from finetune_app.tasks.task import PredictOptions, Scores, Task
from finetune_app.tracking import wording

_MAX_UNREADABLE_LISTED = 50
_WEAKEST_SHOWN = 10
_FAMILIARITY_FIELDS = ("novelty", "unfamiliar", "confidence")
# The shares of the images that go to a person, at the points of `evaluate`'s `hand_over` curve.
_HAND_OVER_SHARES = (0.05, 0.1, 0.2, 0.3, 0.5)


class LabelledImages:
    """One split of class folders or a label file. `data` has the keys of `data` that were set."""

    def __init__(
        self,
        predictor: Predictor,
        path: Path,
        split: str | None,
        data: Mapping[str, Any],
        is_quiet: bool = False,
    ) -> None:
        self.source = find_labelled(path, trained_labels(predictor), data)
        self._is_quiet = is_quiet
        for warning in self.source.warnings:
            self._say(f"Warning: {warning}")
        self.trained_on: set[int] = set()  # the images that `rows` has left out
        self.predictor = predictor
        self._path = path
        self._split = split
        self._data = data

    def rows(self) -> Iterator[tuple[int, np.ndarray]]:
        """Each image's number, with its row of `Predictor.logits_and_novelty`."""
        source = self.source
        predictor = self.predictor
        indices = _indices_of_split(source, self._path, self._split)
        unreadable = list(source.missing)
        scored = 0
        results = predictor.rows(predictor.logits_and_novelty, indices, source.load, self._on_seen)
        with terminal.progress_bar() as bar:
            for index, row in bar.track(results, total=len(indices), description="Predicting"):
                if isinstance(row, UnreadableImage):
                    unreadable.append(f"{source.name(index)}: {row}")
                elif index not in self.trained_on:
                    scored += 1
                    yield index, row
        self._report_left_out(unreadable, scored)

    def logits(self) -> Predictions:
        indices, rows = zip(*self.rows(), strict=True)
        return self.predictions(np.array(indices), logits=np.stack(rows)[:, :-1])

    def predictions(self, indices: np.ndarray, **arrays: Any) -> Predictions:
        groups = self.source.groups.codes[indices] if self.source.groups else indices
        return Predictions(indices, self.source.targets[indices], groups, **arrays)

    def _say(self, text: str) -> None:
        if not self._is_quiet:
            terminal.say(text, stderr=True)

    def _on_seen(self, index: int, is_learned: bool, _is_labelled: bool) -> None:
        if is_learned and self._split != TRAIN:
            self.trained_on.add(index)

    def _report_left_out(self, unreadable: list[str], scored: int) -> None:
        trained_on = self.trained_on
        if unreadable:
            names = listing(unreadable, _MAX_UNREADABLE_LISTED)
            problem = f"{counted(len(unreadable), 'image')} cannot be read:{names}"
            if not self._data.get("skip_unreadable"):
                raise UserError(f"{problem}\nPass --skip-unreadable to score the rest.")
            self._say(f"Warning: {problem}")
        if trained_on and not scored:
            raise UserError(
                f"The model was trained on all of these {len(trained_on)} images, so their score "
                "says nothing about new ones. Pass --split train to see it all the same."
            )
        if not scored:
            raise UserError(
                f"Found no labelled images: {self._path} should name some, or hold class folders."
            )
        if trained_on:
            self._say(
                f"Left out {counted(len(trained_on), 'image')} that the model was trained on."
            )


def score_labelled(
    predictor: Predictor,
    path: Path,
    split: str | None,
    data: Mapping[str, Any],
    table: Path | None = None,
) -> Scores:
    """`table` names a CSV file for a row for each image."""
    task = predictor.task
    if table:
        require_writable(table, "list of scored images")
    images = LabelledImages(predictor, path, split, data)
    answers = Answers(task, predictor.novelty, PredictOptions())
    indices = []
    reduced = []  # in place of the logits, which with thousands of classes would be too many
    familiarity = []

    def table_rows() -> Iterator[dict[str, Any]]:
        source = images.source
        for index, row in images.rows():
            logits = row[None, :-1]
            targets = source.targets[[index]]
            fields = answers.of(row)
            indices.append(index)
            reduced.append(task.reduce_arrays(logits, targets))
            familiarity.append({key: fields[key] for key in _FAMILIARITY_FIELDS if key in fields})
            if table:
                errors = task.errors(task.values(logits), targets)[0, ~task.numbers]
                is_right = not errors.any() if len(errors) else None  # numbers are never exact
                image = {"path": str(source.path(index)), "truth": source.label(index)}
                yield image | fields | {"is_right": is_right}

    with writing_text(table) if table else io.StringIO() as file:
        write_table(table_rows(), file)
    answers.warn_if_unusual()
    predictions = images.predictions(np.array(indices), reduced=np.concatenate(reduced))

    scores = {"task": task.name, "classes": task.classes, **judged_scores(task, predictions)}
    scores["left_out"] = len(images.trained_on)
    scores["unknown_classes"] = images.source.unknown_classes
    scores |= _scores_by_familiarity(task, predictions, familiarity)
    error = calibration_error(task, predictions)
    if error is not None:
        scores["calibration_error"] = error
    return scores


def show_scores(scores: Scores) -> None:
    """For a terminal: the metrics, the weakest classes, and the gain from asking a person."""
    rows = wording.score_rows("labelled", scores)
    terminal.show_table(wording.SCORE_HEADER, rows)
    weakest = sorted(scores_by_class(scores).items(), key=lambda item: item[1].value)
    rows = []
    for name, (metric, value, samples) in weakest[:_WEAKEST_SHOWN]:
        score = f"{wording.metric_title(metric)} {wording.metric_text(metric, value)}"
        rows.append([name, f"{samples:,}", score])
    terminal.show_table(["Weakest first", "Images", "Score"], rows)
    if scores["hand_over"]:
        _show_hand_over(scores)
    for warning in wording.score_warnings("labelled", scores):
        terminal.say(warning)
    terminal.say("Into a pipe or a file, this command prints all of its figures as JSON.")


def _show_hand_over(scores: Scores) -> None:
    metric = next(iter(scores["interval"]))
    has_confidence = "confidence" in scores["hand_over"][0]
    field = "confidence" if has_confidence else "novelty"
    rows = [
        [f"{row['share']:.0%}", f"{row[field]:.6f}", wording.metric_text(metric, row[metric])]
        for row in scores["hand_over"]
    ]
    limit = "Lowest confidence kept" if has_confidence else "Highest novelty kept"
    terminal.show_table(
        ["Sent to a person", limit, f"The rest's {wording.metric_title(metric)}"], rows
    )
    unfamiliar = scores["unfamiliar"]["samples"] if scores["unfamiliar"] else 0
    terminal.say(
        f"{unfamiliar / scores['samples']:.0%} of the images are unfamiliar to the model. Every "
        "row but the first sends those to a person."
    )


def trained_labels(predictor: Predictor) -> TrainedLabels:
    task = predictor.task
    grouping = History.from_arrays(predictor.seen).grouping
    root = _training_root(predictor)
    return TrainedLabels(task.label_kind, task.classes, task.label_spec, root, grouping)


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


def _scores_by_familiarity(
    task: Task, predictions: Predictions, answers: list[dict[str, Any]]
) -> Scores:
    """Scores on the familiar images, the unfamiliar ones, and those left as more go to a person.

    `answers` has each image's `novelty`, `unfamiliar` and, for a class, `confidence`.
    """
    if answers[0]["novelty"] is None:
        return {"familiar": None, "unfamiliar": None, "hand_over": None}

    def scores_of(rows: np.ndarray) -> Scores | None:
        if not len(rows):
            return None
        scores = scores_of_part(task, predictions.take(rows))
        del scores["loss"]
        return scores

    is_unfamiliar = np.array([answer["unfamiliar"] for answer in answers])
    familiar = np.flatnonzero(~is_unfamiliar)
    # Once any go to a person, all the unfamiliar do. Then the least confident, or the most novel.
    field = "confidence" if "confidence" in answers[0] else "novelty"
    sign = -1 if field == "confidence" else 1
    uncertainty = sign * np.array([answer[field] for answer in answers])

    selections = [np.arange(len(answers))]
    if len(familiar):
        for share in _HAND_OVER_SHARES:
            max_kept = len(answers) - int(share * len(answers))
            limit = np.sort(uncertainty[familiar])[:max_kept][-1]
            kept = familiar[uncertainty[familiar] <= limit]  # with its ties, as a user's rule would
            if len(kept) < len(selections[-1]):
                selections.append(kept)
    curve = [
        {
            "share": round(1 - len(kept) / len(answers), 6),
            field: sign * float(uncertainty[kept].max()),
            **(scores_of(kept) or {}),
        }
        for kept in selections
    ]
    return {
        "familiar": scores_of(familiar),
        "unfamiliar": scores_of(np.flatnonzero(is_unfamiliar)),
        "hand_over": curve,
    }
