"""One of several ordered classes, such as a severity from 0 to 4. A column of `multi_output`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from finetune_app.core.config import TrainConfig
from finetune_app.data.labels.one_class import OneClass
from finetune_app.data.text import bare_number
from finetune_app.tasks.calibration import calibration_error, softmax_scale
from finetune_app.tasks.metrics import (
    Counts,
    Z,
    bootstrap_variances,
    confusion,
    independent_share,
    share_interval,
    wilson,
)
from finetune_app.tasks.task import Question, Scores, Task, Verdicts, listed_weights

# One class for each image.


UNKNOWN = -100  # a class number that `loss_sum` passes over, as PyTorch does
_STRAY = 5  # a class with fewer training images does not by itself make the data unbalanced
# With fewer in its class, a head that has not seen an image disagrees whatever its label.
_FEWEST_JUDGED = 3
_NEIGHBOURS, _ROWS_AT_ONCE = 20, 256


class SingleLabel(Task):
    """Softmax and cross-entropy. A table's row is the class, its probability and the loss."""

    name = "single_label"
    label_kind = OneClass
    problem_type = "single_label_classification"
    metrics: tuple[str, ...] = ("accuracy", "balanced_accuracy", "macro_f1")
    keeps_logits = False
    about_outputs = (
        "It gives one logit for each class. Divide them by `task.temperature` in `config.json` "
        "before the softmax for calibrated probabilities."
    )

    def __init__(self, classes: Sequence[str]) -> None:
        super().__init__(classes)
        self._weights, self._per_image, self._smoothing = np.ones(len(classes)), False, 0.0

    def _settle(self, config: TrainConfig, targets: np.ndarray) -> None:
        counts = np.bincount(targets, minlength=len(self.classes))
        unbalanced, chosen = _clearly_unbalanced(counts), []
        self.class_weights = config.class_weights
        if self.class_weights == "auto":
            self.class_weights = "per_image" if unbalanced else None
            chosen.append("all classes weigh the same in the loss (train.class_weights=per_image)")
        if unbalanced and config.select == "auto":
            self.select = "balanced_accuracy"
            chosen.append("balanced accuracy picks the best model (train.select)")
        if unbalanced and chosen:
            self.notes.append(
                f"The classes are unbalanced, from {counts[counts > 0].min():,} to "
                f"{counts.max():,} training images, so {' and '.join(chosen)}."
            )

        self._smoothing = config.label_smoothing
        self._per_image = self.class_weights == "per_image"
        if isinstance(self.class_weights, str):
            self._weights = counts.sum() / (len(counts) * counts.clip(min=1))
        elif self.class_weights is not None:
            self._weights = listed_weights(self.class_weights, self.classes)
        spread = self._smoothing / len(counts) * self._weights.max() / self._weights.min()
        if not self._per_image and spread > (1 - self._smoothing) / 2 > self._smoothing:
            self.notes.append(
                "With these class weights, label smoothing pulls every image towards "
                f"'{self.classes[self._weights.argmax()]}'. Set train.class_weights=per_image or "
                "train.label_smoothing=0."
            )

    def _restore(self, record: Mapping[str, Any]) -> None:
        if not 0 < (temperature := record.get("temperature", 1.0)) < np.inf:
            raise ValueError(f"the temperature is {temperature}")
        self.scale = np.full(len(self.classes), 1 / temperature)

    def to_record(self) -> dict[str, Any]:
        return {**super().to_record(), "temperature": float(1 / self.scale[0])}

    def loss_sum(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        weights, smoothing = self._constant("_weights", logits.device), self._smoothing
        if not self._per_image:
            return functional.cross_entropy(
                logits.float(), targets, weights, reduction="sum", label_smoothing=smoothing
            )
        # PyTorch also weighs the smoothed share of each class: with 5% defects and a smoothing of
        # 0.1, the target of every good part would be half defect.
        losses = functional.cross_entropy(
            logits.float(), targets, reduction="none", label_smoothing=smoothing
        )
        return (losses * weights[targets.clamp(min=0)]).sum()

    def row_weights(self, targets: np.ndarray) -> np.ndarray:
        return np.asarray(self._weights[targets])

    def as_outputs(self, targets: np.ndarray) -> torch.Tensor:
        ones = torch.zeros(len(targets), len(self.classes))
        return ones.scatter_(1, torch.tensor(targets)[:, None], 1.0)

    def link(
        self, fitted: torch.Tensor, targets: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        spread = float(fitted.std().clamp(min=1e-6))
        scale, shift = super().link(fitted, targets)
        return scale * softmax_scale(fitted / spread, targets) / spread, shift

    def reduce(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        logits = logits.float()
        confidence = (logits * float(self.scale[0])).softmax(1).amax(1)
        loss = functional.cross_entropy(logits, targets, reduction="none")
        return torch.stack([logits.argmax(1).float(), confidence, loss], dim=1)

    def scores(self, table: np.ndarray, targets: np.ndarray) -> Scores:
        predicted = table[:, 0].astype(np.int64)
        counts = Counts.of_classes(targets, predicted, len(self.classes))
        return {
            "loss": float(table[:, 2].mean(dtype=float)),
            **_metrics(counts),
            "samples": len(targets),
            "per_class": counts.per_class(self.classes),
            **confusion(targets, predicted, len(self.classes)),
        }

    def context(
        self, table: np.ndarray, targets: np.ndarray, groups: np.ndarray | None = None
    ) -> Scores:
        predicted, classes = table[:, 0].astype(np.int64), len(self.classes)
        counts = Counts.of_classes(targets, predicted, classes)
        found, commonest = _metrics(counts), np.full_like(targets, counts.samples.argmax())
        variances = bootstrap_variances(
            lambda rows: _metrics(Counts.of_classes(targets[rows], predicted[rows], classes)),
            len(targets),
            groups=groups,
        )
        # A mean over classes is only as sure as its rare classes allow.
        sizes = counts.samples[counts.samples > 0]
        share = independent_share(groups)
        trials = share * float(len(sizes) ** 2 / (1 / sizes).sum())
        interval = {name: share_interval(found[name], variances[name], trials) for name in found}
        return {
            "baseline": _metrics(Counts.of_classes(targets, commonest, classes)),
            "interval": interval | {"accuracy": wilson(found["accuracy"], share * len(targets))},
            "never_right": counts.never_right(self.classes),
        }

    def errors(self, values: np.ndarray, targets: np.ndarray) -> np.ndarray:
        errors, predicted = np.zeros_like(values), values.argmax(1)
        wrong = np.flatnonzero(predicted != targets)
        errors[wrong, predicted[wrong]] = values[wrong, predicted[wrong]]
        return errors

    def calibration_error(self, table: np.ndarray, targets: np.ndarray) -> float:
        return calibration_error(table[:, 1], table[:, 0] == targets)

    def expected_losses(self, before: np.ndarray, after: np.ndarray) -> dict[str, float]:
        # Changed answers can be right by luck. Calibrated probabilities say what they would cost.
        chances = self.values(before)
        given = chances[np.arange(len(after)), after.argmax(1)]
        return {"expected accuracy": float((chances.max(1) - given).mean())}

    def verdicts(self, logits: np.ndarray, features: torch.Tensor, targets: np.ndarray) -> Verdicts:
        odds = np.exp(logits - logits.max(1, keepdims=True))
        given = odds[np.arange(len(odds)), targets] / odds.sum(1, dtype=float)
        can_be_learned = np.bincount(targets)[targets] >= _FEWEST_JUDGED
        doubted = (logits.argmax(1) != targets) & can_be_learned
        given[doubted] *= _neighbours_agreeing(features, targets, np.flatnonzero(doubted))
        return Verdicts(doubted, (1 - given) * can_be_learned, logits.argmax(1))

    def calibrate(self, logits: np.ndarray, targets: np.ndarray) -> Scores:
        scores, right = torch.from_numpy(logits), logits.argmax(1) == targets
        scale = softmax_scale(scores, torch.from_numpy(targets))
        confidences = ((scores * factor).softmax(1).amax(1).numpy() for factor in (1, scale))
        before, after = (calibration_error(confidence, right) for confidence in confidences)
        if not after < before:
            scale, after = 1.0, before
        self.scale = np.full(len(self.classes), scale)
        return {"temperature": 1 / scale, "error_before": before, "error_after": after}

    def activate(self, rescaled: torch.Tensor) -> torch.Tensor:
        return rescaled.softmax(1)

    @property
    def softmax_scale(self) -> float:
        return float(self.scale[0])

    def doubt(self, values: np.ndarray) -> np.ndarray:
        second, first = np.partition(values, -2, 1)[:, -2:].T
        return np.asarray(1 - first + second)

    def evidence(self, logits: torch.Tensor, output: int) -> torch.Tensor:
        return logits[:, output] - logits.mean(1)  # adding to all logits changes no probability

    def describe(self, row: np.ndarray) -> str:
        return self.classes[row.argmax()]

    def label_text(self, target: np.ndarray) -> str:
        return self.classes[int(target)]

    def answerer(self, question: Question) -> Callable[[np.ndarray], dict[str, Any]]:
        thresholds = self._thresholds(question, np.zeros(len(self.classes)))
        named = np.array([name in question.thresholds for name in self.classes])
        unsure = "unsure"
        while unsure in self.classes:
            unsure += "?"

        def answer(row: np.ndarray) -> dict[str, Any]:
            # A class with a threshold of its own is the answer just when it reaches it.
            reached = row >= thresholds
            allowed = reached & named if (reached & named).any() else reached
            first = int(np.where(allowed, row + 1, row).argmax())
            rest = np.argsort(-row, kind="stable")[: question.top_k] if question.top_k > 1 else ()
            fields: dict[str, Any] = {}
            for place, number in enumerate([first, *(n for n in rest if n != first)], 1):
                if place <= question.top_k:
                    suffix = f"_{place}" if place > 1 else ""
                    fields[f"label{suffix}"] = self.classes[number]
                    fields[f"confidence{suffix}"] = round(float(row[number]), 6)
            if not reached.any():
                fields["label"] = unsure
            return fields | self._probabilities(row, question)

        return answer


def _clearly_unbalanced(counts: np.ndarray) -> bool:
    """One class is about twice as large as another, which holds more than strays."""
    largest = counts.max()
    strays = _STRAY if np.count_nonzero(counts >= _STRAY) > 1 else 1
    return bool(largest >= 1.8 * counts[counts >= strays].min(initial=largest))


def _neighbours_agreeing(
    features: torch.Tensor, targets: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    """How many of each row's neighbours share its label, as a share that is never quite 0.

    An unusual image that is rightly labelled often has such neighbours, and a wrong label seldom.
    """
    units, count = functional.normalize(features - features.mean(0)), _NEIGHBOURS + 1
    parts = units[rows].split(_ROWS_AT_ONCE)
    nearest = torch.cat([(p @ units.T).topk(min(count, len(units))).indices for p in parts]).numpy()
    same = (targets[nearest] == targets[rows, None]).sum(1)  # the row itself is among them
    return np.asarray(same / np.bincount(targets)[targets[rows]].clip(max=count))


def _metrics(counts: Counts) -> dict[str, float]:
    return {
        "accuracy": float(counts.correct.sum() / counts.samples.sum()),
        "balanced_accuracy": float(counts.recall[counts.samples > 0].mean()),
        "macro_f1": float(counts.f1[counts.samples + counts.claimed > 0].mean()),
    }


# One of several ordered classes, such as a severity from 0 to 4. A column of `multi_output`.


_KAPPA = "quadratic_kappa"


class Grade(SingleLabel):
    """Learned as a class, and scored by how far off it is."""

    name = "grade"
    metrics = (_KAPPA, *SingleLabel.metrics)

    def __init__(self, classes: Sequence[str]) -> None:
        super().__init__(classes)
        values = np.array(list(map(bare_number, classes)), float)
        self._ranks = np.arange(len(classes))
        if not np.isnan(values).any():  # a later label file may have added one in between
            self._ranks = values.argsort().argsort()

    def scores(self, table: np.ndarray, targets: np.ndarray) -> Scores:
        return super().scores(table, targets) | {_KAPPA: self._kappa(table, targets)}

    def context(
        self, table: np.ndarray, targets: np.ndarray, groups: np.ndarray | None = None
    ) -> Scores:
        context, kappa = super().context(table, targets, groups), self._kappa(table, targets)
        variances = bootstrap_variances(
            lambda rows: {_KAPPA: self._kappa(table[rows], targets[rows])},
            len(targets),
            groups=groups,
        )
        reach = Z * variances[_KAPPA] ** 0.5
        interval = [max(kappa - reach, -1.0), min(kappa + reach, 1.0)]
        return context | {
            "baseline": {_KAPPA: 0.0, **context["baseline"]},
            "interval": {_KAPPA: interval, **context["interval"]},
        }

    def _kappa(self, table: np.ndarray, targets: np.ndarray) -> float:
        """Cohen's, with quadratic weights: the squared error against that of shuffled answers."""
        given, truth = self._ranks[table[:, 0].astype(np.int64)], self._ranks[targets]
        by_chance = given.var() + truth.var() + (given.mean() - truth.mean()) ** 2
        return float(1 - np.square(given - truth).mean() / by_chance) if by_chance else 0.0
