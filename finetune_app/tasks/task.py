"""A task is a list of outputs, side by side on one matrix of logits. One label is a list of one.

`Task` has no rule for any kind of output. It hands each output its slice of the logits and its
known targets, and joins the results. One label's results keep their form, and `multi_output.py`
gives those of columns their names.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from finetune_app.core.config import TrainConfig
from finetune_app.core.errors import UserError
from finetune_app.data.labels.kind import Labels
from finetune_app.data.labels.outputs import Columns
from finetune_app.data.labels.spec import LabelSpec
from finetune_app.tasks import multi_output, ridge
from finetune_app.tasks.metrics import goodness, is_error
from finetune_app.tasks.names import fit_with_names
from finetune_app.tasks.output import (
    Answerer,
    LabelReview,
    Output,
    PredictOptions,
    Scores,
    Units,
    Weights,
    cells_text,
)


@dataclass(frozen=True)
class OutputRows:
    """The rows that have a label for one output, and their targets as it takes them."""

    output: Output
    rows: np.ndarray | slice
    targets: np.ndarray

    def cells(self, matrix: np.ndarray) -> np.ndarray:
        return matrix[self.rows, self.output.span]

    def reduced(self, task_reduced: np.ndarray) -> np.ndarray:
        """The output's reduced logits, from the task's. A task with columns keeps them whole."""
        if not self.output.is_column:
            return task_reduced
        logits = torch.from_numpy(self.cells(task_reduced))
        return self.output.reduce(logits, torch.tensor(self.targets)).numpy()

    def groups(self, groups: np.ndarray | None) -> np.ndarray | None:
        return None if groups is None else groups[self.rows]


class Task:
    """The loss, the metrics and the answers of a model.

    `logits` are always the module's outputs, (N, C), and `targets` are as `label_kind` holds them.
    A method that `Output` also has is described there.
    """

    def __init__(
        self, classes: Sequence[str], outputs: Sequence[Output], label_spec: LabelSpec | None = None
    ) -> None:
        self.classes = list(classes)  # a name for each logit
        self.outputs = list(outputs)
        self.label_spec = label_spec or LabelSpec()  # how training read its labels
        first = self.outputs[0]
        self.label_kind: type[Labels]
        self.has_columns = first.is_column
        if self.has_columns:
            self.name = multi_output.NAME
            self.label_kind = Columns
            self.metrics = multi_output.metric_names(self.outputs)
        else:
            self.name = first.kind
            self.label_kind = first.label_kind
            self.metrics = first.metrics
        self.lower_is_better = [name for output in outputs for name in output.lower_is_better]
        self.keeps_logits = self.has_columns or first.keeps_logits
        self.numbers = self.label_kind.numbers_among(classes)  # which logits are measurements
        self.columns = {output.name: output.span for output in self.outputs}
        self.select = self.metrics[0]  # the metric that picks the best model
        self.class_weights: Any = None  # what train.class_weights came to
        self.notes: list[str] = []
        self._hooked_units: Units | None = None

    def __copy__(self) -> "Task":
        """A copy can be calibrated while training goes on with the original."""
        task = object.__new__(type(self))
        vars(task).update(vars(self))
        task.outputs = [copy.copy(output) for output in self.outputs]
        return task

    def by_output(self, targets: np.ndarray, min_rows: int = 1) -> Iterator[OutputRows]:
        """Each output with its labelled rows. Leaves out a column with too few of them."""
        for output in self.outputs:
            if not output.is_column:
                yield OutputRows(output, slice(None), targets)
                continue
            cells = targets[:, output.span]
            rows = np.flatnonzero(~np.isnan(cells[:, 0]))
            if len(rows) >= min_rows:
                column_targets = output.from_cells(torch.from_numpy(cells[rows]))
                yield OutputRows(output, rows, column_targets.numpy())

    # Training

    def prepare(self, config: TrainConfig, targets: np.ndarray) -> None:
        """Set up the loss for these training targets, and choose `select`."""
        if self.has_columns:
            known = {part.output: part.targets for part in self.by_output(targets, min_rows=0)}
            self.notes = multi_output.prepare(config, known)
            self.class_weights = config.class_weights
        else:
            [output] = self.outputs
            self.notes = output.prepare(config, targets)
            self.class_weights = output.class_weights
            self.select = output.select
        if config.select != "auto":
            self.check_metric("train.select", config.select)
            self.select = config.select

    def loss_sum(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """Every output counts the same."""
        if not self.has_columns:
            return self.outputs[0].loss_sum(logits, targets)
        losses = []
        for output in self.outputs:
            # Unknown cells stay in, because picking the known rows would make a GPU wait.
            column_targets = output.from_cells(targets[:, output.span])
            losses.append(output.loss_sum(logits[:, output.span], column_targets))
        return torch.stack(losses).mean()

    def loss_weight(self, targets: np.ndarray) -> float:
        total = sum(part.output.loss_weight(part.targets) for part in self.by_output(targets))
        return total / len(self.outputs)

    # Fitting a head on features (N, D). Rows of one group are held out together, and each output
    # has its own penalty and class weights, just as in a model of its own.

    def fit_head(
        self,
        features: torch.Tensor,
        targets: np.ndarray,
        groups: np.ndarray | None = None,
        validation: ridge.Validation | None = None,
        names: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor, dict[str, Any]]:
        """The weight (C, D), the bias, and the regularisation with its held-out scores.

        `names` is the head that a zero-shot model has from the names of its classes.
        """
        if names is not None:
            head, trust = fit_with_names(self.outputs[0], features, targets, groups, names)
            evidence = {"regularisation": head.penalty, "held_out": head.held_out_scores}
            return head.weight, head.bias, {"method": "ridge", **evidence, "trust_in_names": trust}

        weight = torch.zeros(len(self.classes), features.shape[1])
        bias = torch.zeros(len(self.classes))
        penalty = 0.0
        scores = {}
        validations = {}
        if validation:
            for part in self.by_output(validation.targets):
                rows = validation.features[part.rows]
                validations[part.output] = ridge.Validation(rows, part.targets)
        for part in self.by_output(targets, min_rows=2):
            head = ridge.fit(
                part.output,
                features[part.rows],
                part.targets,
                part.groups(groups),
                validations.get(part.output),
            )
            weight[part.output.span] = head.weight
            bias[part.output.span] = head.bias
            penalty = max(penalty, head.penalty)
            scores[part.output] = head.held_out_scores
        held_out = self._joined_scores(scores, len(targets))
        return weight, bias, {"method": "ridge", "regularisation": penalty, "held_out": held_out}

    def seconds_to_fit(self, targets: np.ndarray, width: int) -> float:
        """An estimate for `fit_head` or `out_of_fold`, on so many features."""
        parts = self.by_output(targets, min_rows=2)
        return sum(ridge.seconds_to_fit(part.output, part.targets, width) for part in parts)

    def out_of_fold(
        self, features: torch.Tensor, targets: np.ndarray, groups: np.ndarray | None = None
    ) -> torch.Tensor:
        """Each row's logits from a head that did not see its label, or 0 in an empty cell."""
        logits = torch.zeros(len(targets), len(self.classes))
        for part in self.by_output(targets, min_rows=2):
            logits[part.rows, part.output.span] = ridge.out_of_fold(
                part.output, features[part.rows], part.targets, part.groups(groups)
            )
        return logits

    def as_outputs(self, targets: np.ndarray) -> torch.Tensor:
        desired = torch.full((len(targets), len(self.classes)), torch.nan)
        for part in self.by_output(targets):
            desired[part.rows, part.output.span] = part.output.as_outputs(part.targets)
        return desired

    def row_weights(self, targets: np.ndarray) -> np.ndarray:
        weights = np.zeros(len(targets))
        for part in self.by_output(targets):
            weights[part.rows] += part.output.row_weights(part.targets)
        return weights / len(self.outputs)

    @property
    def is_number(self) -> bool:
        """Whether the task is one output of measurements."""
        return not self.has_columns and self.outputs[0].is_number

    # Scoring

    def reduce(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        if self.has_columns:
            return logits.float()
        return self.outputs[0].reduce(logits, targets)

    def reduce_arrays(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """`reduce`, for arrays."""
        return self.reduce(torch.from_numpy(logits), torch.tensor(targets)).numpy()

    def scores(self, reduced: np.ndarray, targets: np.ndarray) -> Scores:
        scores = {}
        for part in self.by_output(targets):
            scores[part.output] = part.output.scores(part.reduced(reduced), part.targets)
        joined = self._joined_scores(scores, len(targets))
        if self.has_columns:
            joined["per_class"] = multi_output.per_class(scores)
        return joined

    def _joined_scores(self, scores: Mapping[Output, Scores], samples: int) -> Scores:
        if self.has_columns:
            return multi_output.joined_scores(self.metrics, scores, samples)
        return scores[self.outputs[0]]

    def baseline_and_intervals(
        self, reduced: np.ndarray, targets: np.ndarray, groups: np.ndarray | None = None
    ) -> Scores:
        if not self.has_columns:
            return self.outputs[0].baseline_and_intervals(reduced, targets, groups)
        reports = {}
        for part in self.by_output(targets):
            reports[part.output] = multi_output.column_report(
                part.output, part.reduced(reduced), part.targets, part.groups(groups)
            )
        return multi_output.joined_context(reports)

    def errors(self, values: np.ndarray, targets: np.ndarray) -> np.ndarray:
        errors = np.zeros_like(values)
        for part in self.by_output(targets):
            cells = part.cells(values)
            errors[part.rows, part.output.span] = part.output.errors(cells, part.targets)
        return errors

    def review_labels(
        self, logits: np.ndarray, features: torch.Tensor, targets: np.ndarray
    ) -> LabelReview:
        """Among columns, an image has its worst score, and only a doubted cell is changed."""
        if not self.has_columns:
            return self.outputs[0].review_labels(logits, features, targets)
        doubted = np.zeros(len(targets), bool)
        scores = np.zeros(len(targets))
        suggested = targets.copy()
        for part in self.by_output(targets, min_rows=2):
            column = part.output.review_labels(
                part.cells(logits), features[part.rows], part.targets
            )
            doubted[part.rows] |= column.doubted
            scores[part.rows] = np.maximum(scores[part.rows], column.scores)
            cells = column.suggested[column.doubted]
            if not part.output.is_number:
                cells = part.output.as_outputs(cells).numpy()
            doubted_rows = np.arange(len(targets))[part.rows][column.doubted]
            suggested[doubted_rows, part.output.span] = cells
        return LabelReview(doubted, scores, suggested)

    # Metrics by name

    @property
    def key_metrics(self) -> tuple[str, ...]:
        """Those that an export must not lose."""
        return self.metrics[0], self.select, *multi_output.leading_metrics(self.outputs)

    def is_error(self, metric: str) -> bool:
        return is_error(metric, self.lower_is_better)

    def goodness(self, scores: Scores, metric: str) -> float:
        """Higher is better, and a score that is no number is the worst."""
        return goodness(scores[metric], self.is_error(metric))

    def check_metric(self, key: str, metric: str) -> None:
        allowed = (*self.metrics, "loss")
        if metric not in allowed:
            raise UserError(
                f"With task={self.name}, {key} must be one of {', '.join(allowed)}, not {metric}."
            )

    # Prediction. `logits * scale + shift` is calibrated, or in the labels' units.

    @property
    def scale(self) -> np.ndarray:
        return _side_by_side([output.scale for output in self.outputs])

    @scale.setter
    def scale(self, scale: np.ndarray) -> None:
        for output in self.outputs:
            output.scale = scale[output.span]

    @property
    def shift(self) -> np.ndarray:
        return _side_by_side([output.shift for output in self.outputs])

    @property
    def softmax_scale(self) -> float:
        """The calibration's factor if all logits compete in one softmax, and else 0."""
        return 0.0 if self.has_columns else self.outputs[0].softmax_scale()

    def calibrate(self, logits: np.ndarray, targets: np.ndarray) -> Scores | None:
        """Says what that changed, or None if no output gives probabilities."""
        outcomes = {}
        for part in self.by_output(targets):
            outcome = part.output.calibrate(part.cells(logits), part.targets)
            if outcome is not None:
                outcomes[part.output] = outcome
        if outcomes and self.has_columns:
            return multi_output.joined_calibration(outcomes)
        return outcomes.get(self.outputs[0])

    def values(self, logits: np.ndarray) -> np.ndarray:
        return self.activate(torch.from_numpy(logits * self.scale + self.shift)).numpy()

    def activate(self, rescaled: torch.Tensor) -> torch.Tensor:
        if not self.has_columns:
            return self.outputs[0].activate(rescaled)
        return torch.cat([output.activate(rescaled[:, output.span]) for output in self.outputs], 1)

    def doubt(self, values: np.ndarray) -> np.ndarray:
        """The mean over the outputs. A number shows no doubt, and so takes no part."""
        outputs = [output for output in self.outputs if not output.is_number] or self.outputs
        doubts = [output.doubt(values[:, output.span]) for output in outputs]
        return np.asarray(np.mean(doubts, 0))

    def likeliest(self, logits: np.ndarray, among: slice = slice(None)) -> int:
        """Among these logits of one image, the likeliest class, or else the first number."""
        probabilities = self.values(logits[None])[0] * ~self.numbers
        indices = np.arange(len(probabilities))[among]
        return int(indices[probabilities[among].argmax()])

    def answerer(self, options: PredictOptions) -> Answerer:
        if self.has_columns:
            options.check_names(self.classes)
            return multi_output.answerer(self.outputs, options)
        return self.outputs[0].answerer(options)

    def describe(self, row: np.ndarray) -> str:
        texts = []
        for output in self.outputs:
            prefix = f"{output.name}=" if output.is_column else ""
            texts.append(prefix + output.describe(row[output.span]))
        return ", ".join(texts)

    def label_text(self, target: np.ndarray) -> str:
        if self.has_columns:
            return cells_text(self.classes, self.numbers, target)
        return self.outputs[0].label_text(target)

    # The model folder. `layers` names the linear layers whose mean output is the logits, if any.

    def to_record(self) -> dict[str, Any]:
        record = {"name": self.name, "select": self.select, **self.label_spec.to_record()}
        if self.has_columns:
            return record | multi_output.to_record(self.outputs)
        return record | self.outputs[0].to_record()

    def restore(self, record: Mapping[str, Any]) -> None:
        self.select = record["select"]
        for output in self.outputs:
            output_record = record["outputs"][output.name] if output.is_column else record
            output.select = output_record["select"]
            output.restore(output_record)

    @property
    def _units(self) -> Units | None:
        """Those that the module itself should give. Columns keep theirs in `scale` and `shift`."""
        return None if self.has_columns else self.outputs[0].units

    def export(self, weights: Weights, layers: Sequence[str]) -> tuple[Weights, dict[str, Any]]:
        """The weights and the record. With units in its head, the plain library gives them too."""
        can_fold = layers and all(f"{layer}.bias" in weights for layer in layers)
        if self._units and can_fold:
            return self._units.fold(weights, layers), self.to_record() | {"folded": True}
        return weights, self.to_record()

    def undo_export(self, weights: Weights, layers: Sequence[str]) -> Weights:
        """A model folder's weights as training had them."""
        if self._units and self._units.is_folded:
            return self._units.unfold(weights, layers)
        return weights

    def finish_module(self, module: torch.nn.Module) -> None:
        """Add to a loaded module the units that `export` could not fold into its weights."""
        if self._units and not self._units.is_folded:
            module.register_forward_hook(self._units.forward_hook)
            self._hooked_units = self._units
            [output] = self.outputs
            output.scale = np.ones_like(output.scale)
            output.shift = np.zeros_like(output.shift)

    def finished(self, logits: torch.Tensor) -> torch.Tensor:
        """What `finish_module` has added, for logits that did not pass through the module."""
        return self._hooked_units.apply(logits) if self._hooked_units else logits


def _side_by_side(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """One output's array is not copied, since this runs for every image that is predicted."""
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
