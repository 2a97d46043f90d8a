"""The kinds of output that give one class for each image: any class, or an ordered grade."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch.nn import functional

from finetune_app.core.config import TrainConfig
from finetune_app.data.labels.one_class import OneClass
from finetune_app.data.labels.outputs import is_ordered
from finetune_app.data.labels.spec import LabelSpec
from finetune_app.data.text import bare_number
from finetune_app.tasks.calibration import calibration_error, softmax_scale
from finetune_app.tasks.metrics import (
    Counts,
    bootstrap_variances,
    confusion,
    independent_share,
    normal_interval,
    share_interval,
    wilson,
)
from finetune_app.tasks.output import (
    Answerer,
    DeviceArray,
    LabelReview,
    Output,
    PredictOptions,
    Scores,
    listed_weights,
    named_values,
)

# The columns that `reduce` gives.
_PREDICTED = 0
_CONFIDENCE = 1
_LOSS = 2

_KAPPA = "quadratic_kappa"
_IGNORE_INDEX = -100  # the class number that PyTorch's cross-entropy passes over
_UNBALANCED_RATIO = 1.8  # of the largest class to the smallest
_MIN_CLASS_SIZE = 5  # a class with fewer training images does not by itself unbalance the data
# With fewer in its class, a head that has not seen an image disagrees whatever its label.
_MIN_JUDGED_CLASS_SIZE = 3
_NEIGHBOURS = 20
_ROWS_AT_ONCE = 256  # bounds the memory of the search for neighbours


class SingleLabel(Output):
    """Softmax and cross-entropy. A target is a class number."""

    kind = "single_label"
    label_kind = OneClass
    metrics: ClassVar[tuple[str, ...]] = ("accuracy", "balanced_accuracy", "macro_f1")
    problem_type = "single_label_classification"
    keeps_logits = False
    about_outputs = (
        "It gives one logit for each class. Divide them by `task.temperature` in `config.json` "
        "before the softmax for calibrated probabilities."
    )
    class_noun = "classes"

    def __init__(self, classes: Sequence[str], name: str = "", span: slice | None = None) -> None:
        super().__init__(classes, name, span)
        self._weights = DeviceArray(np.ones(len(classes)))
        self._smoothing = 0.0

    # Training

    def prepare(self, config: TrainConfig, targets: np.ndarray) -> list[str]:
        counts = np.bincount(targets, minlength=len(self.classes))
        notes = self._resolve_auto(config, counts)
        self._smoothing = config.label_smoothing
        if isinstance(self.class_weights, str):
            self._weights = DeviceArray(counts.sum() / (len(counts) * counts.clip(min=1)))
        elif self.class_weights is not None:
            self._weights = DeviceArray(listed_weights(self.class_weights, self.classes))
        return notes + self._smoothing_warnings()

    def _resolve_auto(self, config: TrainConfig, counts: np.ndarray) -> list[str]:
        """Unbalanced classes change what `auto` means for the class weights and for `select`."""
        self.class_weights = None if config.class_weights == "auto" else config.class_weights
        if not _is_unbalanced(counts):
            return []
        changes = []
        if config.class_weights == "auto":
            self.class_weights = "per_image"
            changes.append("all classes weigh the same in the loss (train.class_weights=per_image)")
        if config.select == "auto":
            self.select = "balanced_accuracy"
            changes.append("balanced accuracy picks the best model (train.select)")
        if not changes:
            return []
        return [
            f"The classes are unbalanced, from {counts[counts > 0].min():,} to "
            f"{counts.max():,} training images, so {' and '.join(changes)}."
        ]

    def _smoothing_warnings(self) -> list[str]:
        """Warns where the heaviest class's smoothed share outweighs half of a true label's."""
        weights = self._weights.array
        pull = self._smoothing / len(weights) * weights.max() / weights.min()
        if self.class_weights != "per_image" and pull > (1 - self._smoothing) / 2 > self._smoothing:
            return [
                "With these class weights, label smoothing pulls every image towards "
                f"'{self.classes[weights.argmax()]}'. Set train.class_weights=per_image or "
                "train.label_smoothing=0."
            ]
        return []

    def loss_sum(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        weights = self._weights.on(logits.device)
        if self.class_weights != "per_image":
            return functional.cross_entropy(
                logits.float(), targets, weights, reduction="sum", label_smoothing=self._smoothing
            )
        # PyTorch also weighs the smoothed share of each class: with 5% defects and a smoothing of
        # 0.1, the target of every good part would be half defect.
        losses = functional.cross_entropy(
            logits.float(), targets, reduction="none", label_smoothing=self._smoothing
        )
        return (losses * weights[targets.clamp(min=0)]).sum()

    def row_weights(self, targets: np.ndarray) -> np.ndarray:
        return np.asarray(self._weights.array[targets])

    def loss_weight(self, targets: np.ndarray) -> float:
        return float(self.row_weights(targets).sum())

    def as_outputs(self, targets: np.ndarray) -> torch.Tensor:
        one_hot = torch.zeros(len(targets), len(self.classes))
        return one_hot.scatter_(1, torch.tensor(targets)[:, None], 1.0)

    def link(
        self, fitted: torch.Tensor, targets: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        spread = float(fitted.std().clamp(min=1e-6))
        scale = torch.ones(len(self.classes)) * softmax_scale(fitted / spread, targets) / spread
        return scale, torch.zeros(len(self.classes))

    # Scoring

    def reduce(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        logits = logits.float()
        confidence = (logits * self.softmax_scale()).softmax(1).amax(1)
        loss = functional.cross_entropy(logits, targets, reduction="none")
        return torch.stack([logits.argmax(1).float(), confidence, loss], dim=1)

    def scores(self, reduced: np.ndarray, targets: np.ndarray) -> Scores:
        predicted = _predicted_classes(reduced)
        counts = Counts.of_classes(targets, predicted, len(self.classes))
        return {
            "loss": float(reduced[:, _LOSS].mean(dtype=float)),
            **_metrics(counts),
            "samples": len(targets),
            "per_class": counts.per_class(self.classes),
            **confusion(targets, predicted, len(self.classes)),
        }

    def baseline_and_intervals(
        self, reduced: np.ndarray, targets: np.ndarray, groups: np.ndarray | None
    ) -> Scores:
        predicted = _predicted_classes(reduced)
        counts = Counts.of_classes(targets, predicted, len(self.classes))
        scores = _metrics(counts)

        def measure(rows: np.ndarray) -> dict[str, float]:
            return _metrics(Counts.of_classes(targets[rows], predicted[rows], len(self.classes)))

        variances = bootstrap_variances(measure, len(targets), groups=groups)
        # A mean over classes is only as certain as its rare classes allow.
        sizes = counts.samples[counts.samples > 0]
        independent = independent_share(groups)
        max_trials = independent * float(len(sizes) ** 2 / (1 / sizes).sum())
        interval = {"accuracy": wilson(scores["accuracy"], independent * len(targets))}
        for metric in ("balanced_accuracy", "macro_f1"):
            interval[metric] = share_interval(scores[metric], variances[metric], max_trials)

        commonest = np.full_like(targets, counts.samples.argmax())
        return {
            "baseline": _metrics(Counts.of_classes(targets, commonest, len(self.classes))),
            "interval": interval,
            "never_right": counts.never_right(self.classes),
        }

    def errors(self, values: np.ndarray, targets: np.ndarray) -> np.ndarray:
        predicted = values.argmax(1)
        wrong = np.flatnonzero(predicted != targets)
        errors = np.zeros_like(values)
        errors[wrong, predicted[wrong]] = values[wrong, predicted[wrong]]
        return errors

    def expected_losses(self, before: np.ndarray, after: np.ndarray) -> dict[str, float]:
        # Changed answers can be right by luck. Calibrated probabilities say what they would cost.
        probabilities = self.values(before)
        of_new_answer = probabilities[np.arange(len(after)), after.argmax(1)]
        return {"expected accuracy": float((probabilities.max(1) - of_new_answer).mean())}

    def review_labels(
        self, logits: np.ndarray, features: torch.Tensor, targets: np.ndarray
    ) -> LabelReview:
        odds = np.exp(logits - logits.max(1, keepdims=True))
        trust = odds[np.arange(len(odds)), targets] / odds.sum(1, dtype=float)
        can_be_learned = np.bincount(targets)[targets] >= _MIN_JUDGED_CLASS_SIZE
        doubted = (logits.argmax(1) != targets) & can_be_learned
        trust[doubted] *= _neighbours_agreeing(features, targets, np.flatnonzero(doubted))
        return LabelReview(doubted, (1 - trust) * can_be_learned, logits.argmax(1))

    def label_text(self, target: np.ndarray) -> str:
        return self.classes[int(target)]

    # Probabilities

    def activate(self, rescaled: torch.Tensor) -> torch.Tensor:
        return rescaled.softmax(1)

    def calibrate(self, logits: np.ndarray, targets: np.ndarray) -> Scores:
        tensor = torch.from_numpy(logits)
        is_right = logits.argmax(1) == targets
        scale = softmax_scale(tensor, torch.from_numpy(targets))
        before = calibration_error(tensor.softmax(1).amax(1).numpy(), is_right)
        after = calibration_error((tensor * scale).softmax(1).amax(1).numpy(), is_right)
        if not after < before:  # also where either is NaN
            scale = 1.0
            after = before
        self.scale = np.full(len(self.classes), scale)
        return {"temperature": 1 / scale, "error_before": before, "error_after": after}

    def calibration_error(self, reduced: np.ndarray, targets: np.ndarray) -> float:
        return calibration_error(reduced[:, _CONFIDENCE], reduced[:, _PREDICTED] == targets)

    def doubt(self, values: np.ndarray) -> np.ndarray:
        second, first = np.partition(values, -2, 1)[:, -2:].T
        return np.asarray(1 - first + second)

    def evidence(self, logits: torch.Tensor, index: int) -> torch.Tensor:
        return logits[:, index] - logits.mean(1)  # adding to all logits changes no probability

    def softmax_scale(self) -> float:
        return float(self.scale[0])

    # Answers

    def answerer(self, options: PredictOptions) -> Answerer:
        thresholds = options.thresholds_for(self.classes, np.zeros(len(self.classes)))
        is_named = np.array([name in options.thresholds for name in self.classes])
        unsure = "unsure"
        while unsure in self.classes:
            unsure += "?"

        def answer(row: np.ndarray) -> dict[str, Any]:
            reached = row >= thresholds
            # A class with a threshold of its own is the answer just when it reaches it.
            preferred = reached & is_named
            if not preferred.any():
                preferred = reached
            fields: dict[str, Any] = {}
            for rank, index in enumerate(_top_classes(row, preferred, options.top_k), 1):
                suffix = f"_{rank}" if rank > 1 else ""
                fields[f"label{suffix}"] = self.classes[index]
                fields[f"confidence{suffix}"] = round(float(row[index]), 6)
            if not reached.any():
                fields["label"] = unsure
            if options.probabilities:
                fields["probabilities"] = named_values(self.classes, row)
            return fields

        return answer

    def describe(self, row: np.ndarray) -> str:
        return self.classes[row.argmax()]

    # The stored record

    def to_record(self) -> dict[str, Any]:
        return {"temperature": float(1 / self.scale[0])}

    def restore(self, record: Mapping[str, Any]) -> None:
        temperature = record["temperature"]
        if not 0 < temperature < np.inf:
            raise ValueError(f"the temperature is {temperature}")
        self.scale = np.full(len(self.classes), 1 / temperature)

    # As a column

    @classmethod
    def suits(cls, column: str, classes: Sequence[str], label_spec: LabelSpec) -> bool:
        return bool(classes)

    def from_cells(self, cells: torch.Tensor) -> torch.Tensor:
        return cells.argmax(1).masked_fill(cells[:, 0].isnan(), _IGNORE_INDEX)

    def in_words(self) -> str:
        words = f"{len(self.classes)} {self.class_noun}"
        if isinstance(self.class_weights, str):
            words += ", which weigh the same"
        return words


class Grade(SingleLabel):
    """A column such as a severity from 0 to 4: learned as a class, and scored by its distance."""

    kind = "grade"
    metrics = (_KAPPA, *SingleLabel.metrics)
    class_noun = "ordered grades"

    def __init__(self, classes: Sequence[str], name: str = "", span: slice | None = None) -> None:
        super().__init__(classes, name, span)
        self._ranks = np.arange(len(classes))
        numbers = np.array([bare_number(grade) for grade in classes], float)
        if not np.isnan(numbers).any():  # a later label file may have added a grade in between
            self._ranks = numbers.argsort().argsort()

    @classmethod
    def suits(cls, column: str, classes: Sequence[str], label_spec: LabelSpec) -> bool:
        return bool(classes) and is_ordered(column, classes, label_spec.keys)

    def prepare(self, config: TrainConfig, targets: np.ndarray) -> list[str]:
        # Kappa leads even where the grades are unbalanced.
        return super().prepare(replace(config, select=_KAPPA), targets)

    def scores(self, reduced: np.ndarray, targets: np.ndarray) -> Scores:
        return super().scores(reduced, targets) | {_KAPPA: self._kappa(reduced, targets)}

    def baseline_and_intervals(
        self, reduced: np.ndarray, targets: np.ndarray, groups: np.ndarray | None
    ) -> Scores:
        def measure(rows: np.ndarray) -> dict[str, float]:
            return {_KAPPA: self._kappa(reduced[rows], targets[rows])}

        variance = bootstrap_variances(measure, len(targets), groups=groups)[_KAPPA]
        interval = normal_interval(self._kappa(reduced, targets), variance, bounds=(-1.0, 1.0))
        context = super().baseline_and_intervals(reduced, targets, groups)
        context["baseline"] = {_KAPPA: 0.0, **context["baseline"]}
        context["interval"] = {_KAPPA: interval, **context["interval"]}
        return context

    def _kappa(self, reduced: np.ndarray, targets: np.ndarray) -> float:
        """Cohen's, with quadratic weights: the squared error against that of shuffled answers."""
        predicted = self._ranks[_predicted_classes(reduced)]
        truth = self._ranks[targets]
        by_chance = predicted.var() + truth.var() + (predicted.mean() - truth.mean()) ** 2
        if not by_chance:
            return 0.0
        return float(1 - np.square(predicted - truth).mean() / by_chance)


def _predicted_classes(reduced: np.ndarray) -> np.ndarray:
    return reduced[:, _PREDICTED].astype(np.int64)


def _metrics(counts: Counts) -> dict[str, float]:
    return {
        "accuracy": float(counts.correct.sum() / counts.samples.sum()),
        "balanced_accuracy": float(counts.recall[counts.samples > 0].mean()),
        "macro_f1": float(counts.f1[counts.samples + counts.predicted > 0].mean()),
    }


def _is_unbalanced(counts: np.ndarray) -> bool:
    """Tiny classes count only where fewer than two classes are larger."""
    sizes = counts[counts >= _MIN_CLASS_SIZE]
    if len(sizes) < 2:
        sizes = counts[counts > 0]
    largest = counts.max()
    return bool(largest >= _UNBALANCED_RATIO * sizes.min(initial=largest))


def _top_classes(probabilities: np.ndarray, preferred: np.ndarray, count: int) -> list[int]:
    """The likeliest of the preferred classes, if there are any, and then the likeliest others."""
    first = int(np.where(preferred, probabilities + 1, probabilities).argmax())
    if count == 1:
        return [first]
    likeliest = np.argsort(-probabilities, kind="stable")[:count].tolist()
    others = [index for index in likeliest if index != first]
    return [first, *others][:count]


def _neighbours_agreeing(
    features: torch.Tensor, targets: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    """How many of each row's neighbours share its label, as a share that is never quite 0.

    An unusual image that is rightly labelled often has such neighbours, and a wrong label seldom.
    """
    directions = functional.normalize(features - features.mean(0))
    count = min(_NEIGHBOURS + 1, len(directions))  # the row itself is among them
    nearest = []
    for chunk in directions[rows].split(_ROWS_AT_ONCE):
        nearest.append((chunk @ directions.T).topk(count).indices)
    agreeing = (targets[torch.cat(nearest).numpy()] == targets[rows, None]).sum(1)
    class_sizes = np.bincount(targets)[targets[rows]]
    return np.asarray(agreeing / class_sizes.clip(max=count))
