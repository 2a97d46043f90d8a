"""What changes while a run trains, and so what a checkpoint holds."""

import math
from dataclasses import dataclass, field
from typing import Any

from finetune_app.engines.engine import Engine
from finetune_app.engines.shards import Tensors
from finetune_app.thaw.progress import Best, Progress
from finetune_app.training.optimizer import PhasedOptimizer
from finetune_app.training.validation import Predictions


@dataclass
class State:
    engine: Engine
    optimizer: PhasedOptimizer
    progress: Progress = field(default_factory=Progress)
    # This rank's shards and the averaged buffers, in host memory.
    best_weights: Tensors = field(default_factory=dict)
    best_predictions: Predictions | None = None

    def keep_if_best(self, scores: dict[str, Any], predictions: Predictions) -> None:
        """The best model has the highest accuracy and, among equals, the lowest loss."""
        best, accuracy, loss = self.progress.best, scores["accuracy"], scores["loss"]
        if math.isfinite(loss) and (not best or (accuracy, -loss) > (best.accuracy, -best.loss)):
            self.progress.best = Best(self.progress.step, accuracy, loss)
            self.best_weights = self.engine.shards.snapshot() | self.engine.buffers.averaged()
            self.best_predictions = predictions
