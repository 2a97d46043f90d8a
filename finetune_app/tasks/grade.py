"""The kind of output that gives one of several ordered classes, such as a severity from 0 to 4."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from finetune_app.core.config import TrainConfig
from finetune_app.data.labels.outputs import is_ordered
from finetune_app.data.labels.spec import LabelSpec
from finetune_app.data.text import bare_number
from finetune_app.tasks.metrics import bootstrap_variances, normal_interval
from finetune_app.tasks.output import Scores
from finetune_app.tasks.single_label import SingleLabel, predicted_classes

_KAPPA = "quadratic_kappa"


class Grade(SingleLabel):
    """A column of `multi_output` that is learned as a class, and scored by how far off it is."""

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
        predicted = self._ranks[predicted_classes(reduced)]
        truth = self._ranks[targets]
        by_chance = predicted.var() + truth.var() + (predicted.mean() - truth.mean()) ** 2
        if not by_chance:
            return 0.0
        return float(1 - np.square(predicted - truth).mean() / by_chance)
