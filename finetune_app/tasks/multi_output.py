"""Several columns for each image, each a class, a grade or a number."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import numpy as np
import torch

from finetune_app.core.config import TrainConfig
from finetune_app.core.errors import UserError
from finetune_app.data.labels.kind import column_and_label, output_name, spans
from finetune_app.data.labels.several_columns import Columns, is_ordered
from finetune_app.tasks.regression import Regression
from finetune_app.tasks.single_label import UNKNOWN, Grade, SingleLabel
from finetune_app.tasks.task import Question, Scores, Task, Verdicts

_MEAN = "mean_score"


@dataclass(frozen=True, eq=False)
class _Part:
    """A column's own task, on its slice of the logits and of the targets."""

    name: str
    outputs: slice
    task: Task

    @property
    def is_number(self) -> bool:
        return isinstance(self.task, Regression)

    def key(self, metric: str) -> str:
        return f"{self.name}/{metric}"

    def known(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows whose cell is known, and their targets as its task takes them."""
        own = targets[:, self.outputs]
        rows = np.flatnonzero(~np.isnan(own[:, 0]))
        return rows, own[rows] if self.is_number else own[rows].argmax(1)


class MultiOutput(Task):
    """A task for each column, side by side on one matrix of logits.

    In the targets a class is one-hot, and all of an unknown cell's outputs are NaN. A column's
    metrics are named `COLUMN/METRIC`, and `mean_score` is the mean of each one's leading metric.
    """

    name = "multi_output"
    label_kind = Columns
    metrics: tuple[str, ...] = (_MEAN,)
    lower_is_better = Regression.lower_is_better
    about_outputs = (
        "Its outputs are named `COLUMN=CLASS`, or `COLUMN` for a number. With `task` from "
        "`config.json`, take `outputs * scale + shift`. That gives the numbers in their own units, "
        "and a softmax over each column's classes gives calibrated probabilities."
    )

    def __init__(self, classes: Sequence[str]) -> None:
        super().__init__(classes)
        self._parts: list[_Part] = []

    def _adopt(self, parts: Iterable[_Part]) -> None:
        self._parts = list(parts)
        self.scale = np.concatenate([part.task.scale for part in self._parts])
        self.shift = np.concatenate([part.task.shift for part in self._parts])
        self.columns = {part.name: part.outputs for part in self._parts}
        self.metrics = (_MEAN, *(p.key(metric) for p in self._parts for metric in p.task.metrics))

    def _empty_parts(self) -> Iterator[_Part]:
        for name, span in spans(self.classes).items():
            kind = Grade if is_ordered(name, span.classes, self.label_spec.keys) else SingleLabel
            task = kind(span.classes) if span.classes else Regression([name])
            yield _Part(name, span.outputs, task)

    def _settle(self, config: TrainConfig, targets: np.ndarray) -> None:
        if isinstance(config.class_weights, list):
            raise UserError("With task=multi_output, train.class_weights cannot be a list.")

        def settled(part: _Part) -> _Part:
            own, classes = part.known(targets)[1], part.task.classes
            if not part.is_number and len(np.unique(own)) < 2:
                raise UserError(
                    f"The training images have fewer than two classes in the column {part.name}, "
                    "so there is nothing to learn. Name other columns with data.label_column."
                )
            usual = replace(
                config,
                select=Grade.metrics[0] if isinstance(part.task, Grade) else "auto",
                class_weights=None if part.is_number else config.class_weights,
            )
            return replace(part, task=part.task.for_training(usual, classes, own))

        self._adopt(map(settled, self._empty_parts()))
        self.class_weights = config.class_weights
        kinds = (f"{part.name} ({_in_words(part)})" for part in self._parts)
        self.notes = [
            f"The outputs are {', '.join(kinds)}; data.column_kinds changes that.",
            f"{_MEAN} is the mean of {', '.join(self.key_metrics[2:])}.",
        ]

    def _restore(self, record: Mapping[str, Any]) -> None:
        parts = [(part, record["outputs"][part.name]) for part in self._empty_parts()]
        self._adopt(replace(p, task=p.task.from_record(own, p.task.classes)) for p, own in parts)

    def to_record(self) -> dict[str, Any]:
        return super().to_record() | {
            "columns": {name: [own.start, own.stop] for name, own in self.columns.items()},
            "scale": self.scale.tolist(),
            "shift": self.shift.tolist(),
            "outputs": {part.name: part.task.to_record() for part in self._parts},
        }

    def _with_known(
        self, targets: np.ndarray, least: int = 1
    ) -> Iterator[tuple[_Part, np.ndarray, np.ndarray]]:
        """Each column that has so many known cells, with their rows and targets."""
        found = ((part, *part.known(targets)) for part in self._parts)
        return (each for each in found if len(each[1]) >= least)

    # Training

    def loss_sum(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        losses = []
        for part in self._parts:
            own = targets[:, part.outputs]
            if not part.is_number:  # picking the known rows would make a GPU wait
                own = own.argmax(1).masked_fill(own[:, 0].isnan(), UNKNOWN)
            losses.append(part.task.loss_sum(logits[:, part.outputs], own))
        return torch.stack(losses).mean()

    def row_weights(self, targets: np.ndarray) -> np.ndarray:
        weights = np.zeros(len(targets))
        for part, rows, own in self._with_known(targets):
            weights[rows] += part.task.row_weights(own)
        return weights / len(self._parts)

    # Each column's head has its own penalty and class weights, just as in a model of its own.

    def fit_head(
        self, features: torch.Tensor, targets: np.ndarray, groups: np.ndarray | None = None
    ) -> tuple[torch.Tensor, torch.Tensor, dict[str, Any]]:
        bias, found, penalty = torch.zeros(len(self.classes)), {}, 0.0
        weight = torch.zeros(len(bias), features.shape[1])
        for part, rows, own in self._with_known(targets, 2):
            fitted = part.task.fit_head(features[rows], own, _of(groups, rows))
            weight[part.outputs], bias[part.outputs], evidence = fitted
            found[part], penalty = evidence["held_out"], max(penalty, evidence["regularisation"])
        held_out = self._joined(found, len(targets))
        return weight, bias, {"method": "ridge", "regularisation": penalty, "held_out": held_out}

    def out_of_fold(
        self, features: torch.Tensor, targets: np.ndarray, groups: np.ndarray | None = None
    ) -> torch.Tensor:
        """An unknown cell's logits are 0."""
        logits = torch.zeros(targets.shape)
        for part, rows, own in self._with_known(targets, 2):
            found = part.task.out_of_fold(features[rows], own, _of(groups, rows))
            logits[rows, part.outputs] = found
        return logits

    def as_outputs(self, targets: np.ndarray) -> torch.Tensor:
        outputs = super().as_outputs(targets)
        for part, rows, own in self._with_known(targets):
            outputs[rows, part.outputs] = part.task.as_outputs(own)
        return outputs

    # Scoring

    @property
    def key_metrics(self) -> tuple[str, ...]:
        return (*super().key_metrics, *(part.key(part.task.select) for part in self._parts))

    def _tables(
        self, logits: np.ndarray, targets: np.ndarray
    ) -> Iterator[tuple[_Part, tuple[np.ndarray, np.ndarray]]]:
        for part, rows, own in self._with_known(targets):
            yield part, (part.task.table(logits[rows, part.outputs], own), own)

    def _flat(self, found: Mapping[_Part, Scores]) -> Scores:
        """The columns' metrics under their long names, after their mean. Also for intervals."""
        leading = [own[part.task.select] for part, own in found.items()] or [np.nan]
        flat = {p.key(metric): own[metric] for p, own in found.items() for metric in p.task.metrics}
        return {_MEAN: np.mean(leading, 0).tolist(), **flat}

    def _joined(self, found: Mapping[_Part, Scores], samples: int) -> Scores:
        """A column without a known cell has no score."""
        loss = fmean([own["loss"] for own in found.values()] or [np.nan])
        return dict.fromkeys(self.metrics) | self._flat(found) | {"loss": loss, "samples": samples}

    def scores(self, table: np.ndarray, targets: np.ndarray) -> Scores:
        found = {part: part.task.scores(*own) for part, own in self._tables(table, targets)}
        per_class = {
            output_name(part.name, label): row
            for part, own in found.items()
            for label, row in own.get("per_class", {}).items()
        }
        return self._joined(found, len(targets)) | {"per_class": per_class}

    def context(
        self, table: np.ndarray, targets: np.ndarray, groups: np.ndarray | None = None
    ) -> Scores:
        """The mean's interval is the mean of the intervals, which errs on the wide side."""
        found: dict[_Part, Scores] = {}
        for part, own in self._tables(table, targets):
            task = part.task
            found[part] = {"task": task.name, "classes": task.classes, "select": task.select}
            found[part] |= task.judged_scores(*own, _of(groups, part.known(targets)[0]))
            found[part]["calibration_error"] = task.calibration_error(*own)
        return {
            "baseline": self._flat({part: own["baseline"] for part, own in found.items()}),
            "interval": self._flat({part: own["interval"] for part, own in found.items()}),
            "never_right": [
                output_name(part.name, label)
                for part, own in found.items()
                for label in own["never_right"]
            ],
            "outputs": {part.name: own for part, own in found.items()},
        }

    def errors(self, values: np.ndarray, targets: np.ndarray) -> np.ndarray:
        errors = np.zeros_like(values)
        for part, rows, own in self._with_known(targets):
            found = part.task.errors(values[rows, part.outputs], own)
            # From 0 to 1 like a confidence, or numbers would always be the worst mistakes.
            errors[rows, part.outputs] = np.tanh(found / 2) if part.is_number else found
        return errors

    def calibration_error(self, table: np.ndarray, targets: np.ndarray) -> float | None:
        found = (part.task.calibration_error(*own) for part, own in self._tables(table, targets))
        errors = [error for error in found if error is not None]
        return fmean(errors) if errors else None

    def expected_losses(self, before: np.ndarray, after: np.ndarray) -> dict[str, float]:
        return {
            f"{part.name} {name}": loss
            for part in self._parts
            for own in [part.task.expected_losses(before[:, part.outputs], after[:, part.outputs])]
            for name, loss in own.items()
        }

    def verdicts(self, logits: np.ndarray, features: torch.Tensor, targets: np.ndarray) -> Verdicts:
        doubted, scores = np.zeros(len(targets), bool), np.zeros(len(targets))
        suggested = targets.copy()
        for part, rows, own in self._with_known(targets, 2):
            found = part.task.verdicts(logits[rows, part.outputs], features[rows], own)
            doubted[rows] |= found.doubted
            scores[rows] = np.maximum(scores[rows], found.scores)
            cells = found.suggested[found.doubted]
            cells = cells if part.is_number else part.task.as_outputs(cells).numpy()
            suggested[rows[found.doubted], part.outputs] = cells
        return Verdicts(doubted, scores, suggested)

    # Prediction

    def calibrate(self, logits: np.ndarray, targets: np.ndarray) -> Scores | None:
        # A copy of this task is calibrated while training goes on with the original.
        self._adopt(replace(part, task=copy.copy(part.task)) for part in self._parts)
        found = {
            part.name: result
            for part, rows, own in self._with_known(targets)
            if (result := part.task.calibrate(logits[rows, part.outputs], own))
        }
        self._adopt(self._parts)
        if not found:
            return None
        means = {k: fmean(f[k] for f in found.values()) for k in ("error_before", "error_after")}
        return means | {"outputs": found}

    def activate(self, rescaled: torch.Tensor) -> torch.Tensor:
        return torch.cat([p.task.activate(rescaled[:, p.outputs]) for p in self._parts], 1)

    def doubt(self, values: np.ndarray) -> np.ndarray:
        parts = [part for part in self._parts if not part.is_number] or self._parts
        return np.asarray(np.mean([p.task.doubt(values[:, p.outputs]) for p in parts], 0))

    def evidence(self, logits: torch.Tensor, output: int) -> torch.Tensor:
        part = next(part for part in self._parts if output < part.outputs.stop)
        return part.task.evidence(logits[:, part.outputs], output - part.outputs.start)

    def describe(self, row: np.ndarray) -> str:
        return ", ".join(f"{p.name}={p.task.describe(row[p.outputs])}" for p in self._parts)

    def answerer(self, question: Question) -> Callable[[np.ndarray], dict[str, Any]]:
        self._thresholds(question, np.zeros(len(self.classes)))  # refuses an unknown name
        named = {column_and_label(name): value for name, value in question.thresholds.items()}
        if any(not label for _, label in named):
            raise UserError("A column of numbers takes no threshold.")

        def answerer(part: _Part) -> Callable[[np.ndarray], dict[str, Any]]:
            if not part.is_number:
                own = {label: t for (column, label), t in named.items() if column == part.name}
                return part.task.answerer(replace(question, thresholds=own))
            values = part.task.answerer(question if self.numbers.all() else Question())
            return lambda row: {"value": values(row)["values"][part.name]}

        answerers = {part: answerer(part) for part in self._parts}
        return lambda row: {
            "outputs": {part.name: answer(row[part.outputs]) for part, answer in answerers.items()}
        }


def _of(groups: np.ndarray | None, rows: np.ndarray) -> np.ndarray | None:
    return None if groups is None else groups[rows]


def _in_words(part: _Part) -> str:
    kind = "ordered grades" if isinstance(part.task, Grade) else "classes"
    weighed = ", which weigh the same" * isinstance(part.task.class_weights, str)
    return "a number" if part.is_number else f"{len(part.task.classes)} {kind}{weighed}"
