"""One of several ordered classes, such as a severity from 0 to 4. A column of `multi_output`."""

from collections.abc import Sequence

import numpy as np

from finetune_app.data.labels.cells import bare_number
from finetune_app.tasks.intervals import Z, bootstrap_variances
from finetune_app.tasks.single_label import SingleLabel
from finetune_app.tasks.task import Scores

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
