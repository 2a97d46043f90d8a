"""The kind of output that gives any number of labels for each image."""

from collections.abc import Mapping, Sequence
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
from finetune_app.tasks.output import (
    Answerer,
    DeviceArray,
    LabelReview,
    Output,
    PredictOptions,
    Scores,
    listed_weights,
    named_values,
    stored_row,
)


class MultiLabel(Output):
    """A sigmoid, a binary cross-entropy and a threshold for each label. A target is 0 or 1."""

    kind = "multi_label"
    label_kind = Flags
    metrics = ("mean_average_precision", "macro_f1", "micro_f1")
    problem_type = "multi_label_classification"
    about_outputs = (
        "It gives one logit for each label. With `task` from `config.json`, a label is present "
        "where `sigmoid(logits * scale + shift) >= thresholds`."
    )

    def __init__(self, classes: Sequence[str], name: str = "", span: slice | None = None) -> None:
        super().__init__(classes, name, span)
        self.thresholds = np.full(len(classes), 0.5)
        self._weights = DeviceArray(np.ones(len(classes)))  # of the images that have the label
        self._smoothing = 0.0

    # Training

    def prepare(self, config: TrainConfig, targets: np.ndarray) -> list[str]:
        self._smoothing = config.label_smoothing
        # With auto, each label's threshold makes up for its rarity.
        self.class_weights = None if config.class_weights == "auto" else config.class_weights
        if isinstance(self.class_weights, str):
            negatives = (targets == 0).sum(0).clip(min=1)
            positives = (targets > 0).sum(0).clip(min=1)
            self._weights = DeviceArray(negatives / positives)
        elif self.class_weights is not None:
            self._weights = DeviceArray(listed_weights(self.class_weights, self.classes))
        return []

    def loss_sum(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        is_known = ~targets.isnan()
        targets = targets.nan_to_num()
        # The weight goes by the true label, or it would inflate an absent label's smoothed share.
        weights = 1 + targets * (self._weights.on(logits.device) - 1)
        smoothed = targets * (1 - self._smoothing) + self._smoothing / 2
        losses = functional.binary_cross_entropy_with_logits(
            logits.float(), smoothed, reduction="none"
        )
        return (losses * weights * is_known).mean(1).sum()

    def link(
        self, fitted: torch.Tensor, targets: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        spread = fitted.std(0).clamp(min=1e-3)
        scales, shifts = sigmoid_scales(fitted / spread, targets)
        scale = torch.tensor(scales).float() / spread
        shift = torch.tensor(shifts).float()
        # Where all of these rows agree on a label, only its frequency is known.
        positives = (targets > 0).sum(0)
        labelled = (~targets.isnan()).sum(0)
        varies = (positives > 0) & (positives < labelled)
        prior_logit = ((positives + 1) / (labelled + 2)).logit()
        return scale * varies, shift.where(varies, prior_logit)

    # Scoring. `reduce` keeps the logits whole.

    def scores(self, reduced: np.ndarray, targets: np.ndarray) -> Scores:
        truth = targets > 0
        counts = Counts.of_labels(truth, self._predicted(reduced, targets))
        precisions = average_precision(truth, _unknown_last(reduced, targets))
        with np.errstate(invalid="ignore"):
            losses = np.logaddexp(0, reduced) - targets * reduced
            loss = losses.mean(dtype=float, where=~np.isnan(targets))
        return {
            "loss": float(loss),
            **_metrics(counts, precisions),
            "samples": len(targets),
            "per_class": counts.per_class(
                self.classes, average_precision=precisions, threshold=self.thresholds
            ),
        }

    def baseline_and_intervals(
        self, reduced: np.ndarray, targets: np.ndarray, groups: np.ndarray | None
    ) -> Scores:
        truth = targets > 0
        predicted = self._predicted(reduced, targets)
        ranking = _unknown_last(reduced, targets)

        def measure(rows: np.ndarray) -> dict[str, float]:
            counts = Counts.of_labels(truth[rows], predicted[rows])
            return _metrics(counts, average_precision(truth[rows], ranking[rows]))

        variances = bootstrap_variances(measure, len(truth), truth.shape[1], groups)
        max_trials = max(1, independent_share(groups) * int(truth.sum()))
        interval = {}
        for metric, score in measure(np.arange(len(truth))).items():
            interval[metric] = share_interval(score, variances[metric], max_trials)
        return {
            "baseline": _baseline(targets),
            "interval": interval,
            "never_right": Counts.of_labels(truth, predicted).never_right(self.classes),
        }

    def _predicted(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """The labels that reach their thresholds, among the known cells."""
        return np.asarray((self.values(logits) >= self.thresholds) & ~np.isnan(targets))

    def undefined_metrics(self, targets: np.ndarray) -> tuple[str, ...]:
        """Where none of the images has any label, a mean over labels says nothing."""
        return () if (targets > 0).any() else ("mean_average_precision", "macro_f1")

    def errors(self, values: np.ndarray, targets: np.ndarray) -> np.ndarray:
        is_wrong = (values < self.thresholds) == targets  # never for an unknown cell
        return np.where(is_wrong, np.abs(values - targets), 0)

    def review_labels(
        self, logits: np.ndarray, features: torch.Tensor, targets: np.ndarray
    ) -> LabelReview:
        # An image is judged by the logit that contradicts its label most.
        against = np.nanmax(logits * (1 - 2 * targets), 1).astype(float)
        scores = (1 + np.tanh(against / 2)) / 2  # the sigmoid, without an overflow
        return LabelReview(against > 0, scores, logits > 0)

    # Probabilities

    def activate(self, rescaled: torch.Tensor) -> torch.Tensor:
        return rescaled.sigmoid()

    def calibrate(self, logits: np.ndarray, targets: np.ndarray) -> Scores:
        tensor = torch.from_numpy(logits)
        self.scale, self.shift = sigmoid_scales(tensor, torch.from_numpy(targets))
        # With calibrated probabilities, F1 is highest at half its own highest value (Lipton and
        # others, 2014). That is far steadier than the cut that is best on these very images.
        truth = targets > 0
        highest_f1 = best_f1(truth, _unknown_last(logits, targets))
        thresholds = np.where(truth.any(0), highest_f1 / 2, 0.5)

        # A label that calibration does not help keeps its plain probabilities, and its threshold
        # moves to stay at the same logit.
        plain = tensor.sigmoid().numpy()
        helps = _where_calibration_helps(plain, self.values(logits), targets)
        threshold_logits = (np.log(thresholds / (1 - thresholds)) - self.shift) / self.scale
        self.scale = np.where(helps, self.scale, 1)
        self.shift = np.where(helps, self.shift, 0)
        self.thresholds = np.where(helps, thresholds, self.values(threshold_logits[None])[0])

        before = _error_on_known_cells(plain, targets)
        after = self.calibration_error(logits, targets) if helps.any() else before
        return {"error_before": before, "error_after": after}

    def calibration_error(self, reduced: np.ndarray, targets: np.ndarray) -> float:
        return _error_on_known_cells(self.values(reduced), targets)

    def doubt(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(1 - np.abs(2 * values - 1).min(1))

    # Answers

    def answerer(self, options: PredictOptions) -> Answerer:
        if options.top_k > 1:
            raise UserError(
                "A multi-label model gives every label that reaches its threshold, so --top-k "
                "does not apply. Use --probabilities or --threshold."
            )
        thresholds = options.thresholds_for(self.classes, self.thresholds)

        def answer(row: np.ndarray) -> dict[str, Any]:
            present = sorted(np.flatnonzero(row >= thresholds), key=lambda index: -row[index])
            fields: dict[str, Any] = {"labels": [self.classes[index] for index in present]}
            if options.probabilities:
                fields["probabilities"] = named_values(self.classes, row)
            return fields

        return answer

    def describe(self, row: np.ndarray) -> str:
        return self.label_text(row >= self.thresholds)

    # The stored record

    def to_record(self) -> dict[str, Any]:
        return {
            "scale": self.scale.tolist(),
            "shift": self.shift.tolist(),
            "thresholds": self.thresholds.tolist(),
        }

    def restore(self, record: Mapping[str, Any]) -> None:
        self.scale = stored_row(record["scale"], self.classes)
        self.shift = stored_row(record["shift"], self.classes)
        self.thresholds = stored_row(record["thresholds"], self.classes)


def _metrics(counts: Counts, precisions: np.ndarray) -> dict[str, float]:
    """The means leave out a label that does not occur. It would count as 0 for a perfect model."""
    occurrences = counts.samples + counts.predicted
    return {
        "mean_average_precision": _mean_where(precisions, counts.samples > 0),
        "macro_f1": _mean_where(counts.f1, occurrences > 0),
        "micro_f1": float(2 * counts.correct.sum() / max(1, occurrences.sum())),
    }


def _mean_where(scores: np.ndarray, included: np.ndarray) -> float:
    return float(scores.sum(where=included) / max(1, np.count_nonzero(included)))


def _baseline(targets: np.ndarray) -> dict[str, float]:
    """The best constant answer is every label for macro F1, and the commonest few for micro F1."""
    truth = targets > 0
    always = Counts.of_labels(truth, ~np.isnan(targets) & truth.any(0))
    commonest_first = np.argsort(-always.precision)
    hits = always.correct[commonest_first].cumsum()
    predicted = always.predicted[commonest_first].cumsum()
    micro_f1 = float((2 * hits / (predicted + hits[-1]).clip(min=1)).max())
    return _metrics(always, always.precision) | {"micro_f1": micro_f1}


def _unknown_last(logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Ranked below all others, an unknown cell changes no precision and no best F1."""
    return np.where(np.isnan(targets), -np.inf, logits)


def _error_on_known_cells(probabilities: np.ndarray, targets: np.ndarray) -> float:
    is_known = ~np.isnan(targets)
    return calibration_error(probabilities[is_known], targets[is_known] > 0)


def _where_calibration_helps(
    plain: np.ndarray, calibrated: np.ndarray, targets: np.ndarray
) -> np.ndarray:
    """The labels whose error it lowers, provided that it also lowers the error of all together."""
    helps = np.zeros(targets.shape[1], bool)
    for label, flags in enumerate(targets.T):
        if not np.isnan(flags).all():
            before = _error_on_known_cells(plain[:, label], flags)
            helps[label] = _error_on_known_cells(calibrated[:, label], flags) < before
    mixed = np.where(helps, calibrated, plain)
    if _error_on_known_cells(mixed, targets) < _error_on_known_cells(plain, targets):
        return helps
    return np.zeros_like(helps)
