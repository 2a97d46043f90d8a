"""Any number of labels for each image."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from finetune_app.core.config import TrainConfig
from finetune_app.core.errors import UserError
from finetune_app.data.labels.flags import Flags
from finetune_app.tasks.calibration import calibration_error, sigmoid_scales
from finetune_app.tasks.metrics import (
    Counts,
    average_precision,
    best_f1,
    bootstrap_variances,
    independent_share,
    share_interval,
)
from finetune_app.tasks.task import Question, Scores, Task, Verdicts, known_rows, listed_weights


class MultiLabel(Task):
    """A sigmoid, a binary cross-entropy and a threshold for each label."""

    name = "multi_label"
    label_kind = Flags
    problem_type = "multi_label_classification"
    metrics = ("mean_average_precision", "macro_f1", "micro_f1")
    about_outputs = (
        "It gives one logit for each label. With `task` from `config.json`, a label is present "
        "where `sigmoid(logits * scale + shift) >= thresholds`."
    )

    def __init__(self, classes: Sequence[str]) -> None:
        super().__init__(classes)
        self.thresholds = np.full(len(classes), 0.5)
        self._weights, self._smoothing = np.ones(len(classes)), 0.0

    def _settle(self, config: TrainConfig, targets: np.ndarray) -> None:
        self._smoothing = config.label_smoothing
        # With auto, each label's threshold makes up for its rarity.
        self.class_weights = None if config.class_weights == "auto" else config.class_weights
        if isinstance(self.class_weights, str):
            self._weights = (targets == 0).sum(0).clip(min=1) / (targets > 0).sum(0).clip(min=1)
        elif self.class_weights is not None:
            self._weights = listed_weights(self.class_weights, self.classes)

    def _restore(self, record: Mapping[str, Any]) -> None:
        self.scale, self.shift, self.thresholds = (
            self._stored_row(record, key) for key in ("scale", "shift", "thresholds")
        )

    def to_record(self) -> dict[str, Any]:
        rows = {"scale": self.scale, "shift": self.shift, "thresholds": self.thresholds}
        return super().to_record() | {key: row.tolist() for key, row in rows.items()}

    def loss_sum(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        known, targets = ~targets.isnan(), targets.nan_to_num()
        # The weight goes by the true label, or it would inflate an absent label's smoothed share.
        weights = 1 + targets * (self._constant("_weights", logits.device) - 1)
        smoothed = targets * (1 - self._smoothing) + self._smoothing / 2
        losses = functional.binary_cross_entropy_with_logits(
            logits.float(), smoothed, reduction="none"
        )
        return (losses * weights * known).mean(1).sum()

    def loss_weight(self, targets: np.ndarray) -> float:
        return known_rows(targets)

    def link(
        self, fitted: torch.Tensor, targets: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        present, count = (targets > 0).sum(0), (~targets.isnan()).sum(0)
        spread = fitted.std(0).clamp(min=1e-3)
        scale, shift = (
            torch.tensor(row).float() for row in sigmoid_scales(fitted / spread, targets)
        )
        # Where all of these rows agree on a label, only its frequency is known.
        known = (present > 0) & (present < count)
        frequency = ((present + 1) / (count + 2)).logit()
        return scale / spread * known, shift.where(known, frequency)

    def scores(self, table: np.ndarray, targets: np.ndarray) -> Scores:
        truth, known = targets > 0, ~np.isnan(targets)
        counts = Counts.of_labels(truth, (self.values(table) >= self.thresholds) & known)
        precisions = average_precision(truth, _known_first(table, targets))
        with np.errstate(invalid="ignore"):
            loss = (np.logaddexp(0, table) - targets * table).mean(dtype=float, where=known)
        return {
            "loss": float(loss),
            **_metrics(counts, precisions),
            "samples": len(targets),
            "per_class": counts.per_class(
                self.classes, average_precision=precisions, threshold=self.thresholds
            ),
        }

    def scores_of_part(self, table: np.ndarray, targets: np.ndarray) -> Scores:
        """Where none of the images has any label, a mean over labels says nothing."""
        means = () if (targets > 0).any() else ("mean_average_precision", "macro_f1")
        return super().scores_of_part(table, targets) | dict.fromkeys(means)

    def context(
        self, table: np.ndarray, targets: np.ndarray, groups: np.ndarray | None = None
    ) -> Scores:
        truth, known, ranking = targets > 0, ~np.isnan(targets), _known_first(table, targets)
        given = (self.values(table) >= self.thresholds) & known

        def measure(rows: np.ndarray) -> dict[str, float]:
            counts = Counts.of_labels(truth[rows], given[rows])
            return _metrics(counts, average_precision(truth[rows], ranking[rows]))

        variances = bootstrap_variances(measure, len(truth), truth.shape[1], groups)
        trials = max(1, independent_share(groups) * int(truth.sum()))
        # The best constant answer is every label for macro F1, and the commonest few for micro F1.
        always = Counts.of_labels(truth, known & truth.any(0))
        order = np.argsort(-always.precision)
        hits, claimed = always.correct[order].cumsum(), always.claimed[order].cumsum()
        micro_f1 = float((2 * hits / (claimed + hits[-1]).clip(min=1)).max())
        return {
            "baseline": _metrics(always, always.precision) | {"micro_f1": micro_f1},
            "interval": {
                name: share_interval(value, variances[name], trials)
                for name, value in measure(np.arange(len(truth))).items()
            },
            "never_right": Counts.of_labels(truth, given).never_right(self.classes),
        }

    def errors(self, values: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return np.where((values < self.thresholds) == targets, np.abs(values - targets), 0)

    def calibration_error(self, table: np.ndarray, targets: np.ndarray) -> float:
        known = ~np.isnan(targets)
        return calibration_error(self.values(table)[known], targets[known] > 0)

    def verdicts(self, logits: np.ndarray, features: torch.Tensor, targets: np.ndarray) -> Verdicts:
        against = np.nanmax(logits * (1 - 2 * targets), 1).astype(float)
        scores = (1 + np.tanh(against / 2)) / 2
        return Verdicts(against > 0, scores, logits > 0)

    def calibrate(self, logits: np.ndarray, targets: np.ndarray) -> Scores:
        truth, known, scores = targets > 0, ~np.isnan(targets), torch.from_numpy(logits)
        self.scale, self.shift = sigmoid_scales(scores, torch.from_numpy(targets))
        # With calibrated probabilities, F1 is highest at half its own highest value (Lipton and
        # others, 2014). That is far steadier than the cut that is best on these very images.
        highest = best_f1(truth, _known_first(logits, targets))
        self.thresholds = np.where(truth.any(0), highest / 2, 0.5)
        plain, calibrated = scores.sigmoid().numpy(), self.values(logits)
        before = calibration_error(plain[known], truth[known])
        helps = np.array(
            [
                _lowers_error(*column)
                for column in zip(plain.T, calibrated.T, targets.T, strict=True)
            ]
        )
        if not calibration_error(np.where(helps, calibrated, plain)[known], truth[known]) < before:
            helps[:] = False
        # Where the plain probabilities stay, the cuts lie at the same logits.
        cuts = (np.log(self.thresholds / (1 - self.thresholds)) - self.shift) / self.scale
        self.scale, self.shift = np.where(helps, self.scale, 1), np.where(helps, self.shift, 0)
        self.thresholds = np.where(helps, self.thresholds, self.values(cuts[None])[0])
        after = self.calibration_error(logits, targets) if helps.any() else before
        return {"error_before": before, "error_after": after}

    def activate(self, rescaled: torch.Tensor) -> torch.Tensor:
        return rescaled.sigmoid()

    def doubt(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(1 - np.abs(2 * values - 1).min(1))

    def describe(self, row: np.ndarray) -> str:
        return self.label_text(row >= self.thresholds)

    def answerer(self, question: Question) -> Callable[[np.ndarray], dict[str, Any]]:
        if question.top_k > 1:
            raise UserError(
                "A multi-label model gives every label that reaches its threshold, so --top-k "
                "does not apply. Use --probabilities or --threshold."
            )
        thresholds = self._thresholds(question, self.thresholds)

        def answer(row: np.ndarray) -> dict[str, Any]:
            given = sorted(np.flatnonzero(row >= thresholds), key=lambda number: -row[number])
            fields = {"labels": [self.classes[number] for number in given]}
            return fields | self._probabilities(row, question)

        return answer


def _known_first(logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Ranked below all others, an unknown cell changes no precision and no best F1."""
    return np.where(np.isnan(targets), -np.inf, logits)


def _lowers_error(plain: np.ndarray, calibrated: np.ndarray, flags: np.ndarray) -> bool:
    known = ~np.isnan(flags)
    if not known.any():
        return False
    before, after = (calibration_error(p[known], flags[known] > 0) for p in (plain, calibrated))
    return after < before


def _metrics(counts: Counts, precisions: np.ndarray) -> dict[str, float]:
    """A label that no image has would count as 0 in a mean, even for a perfect model."""
    claims = counts.samples + counts.claimed
    return {
        "mean_average_precision": float(
            precisions.sum(where=counts.samples > 0) / max(1, np.count_nonzero(counts.samples))
        ),
        "macro_f1": float(counts.f1.sum(where=claims > 0) / max(1, np.count_nonzero(claims))),
        "micro_f1": float(2 * counts.correct.sum() / max(1, claims.sum())),
    }
