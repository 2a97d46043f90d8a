"""What changes while a run trains, besides the model's own weights."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from finetune_app.engines.shards import Tensors
from finetune_app.thaw.progress import Progress


@dataclass
class OptimizerState:
    """An optimizer's state by parameter name, and the running values of each of its groups."""

    parameters: dict[str, dict[str, Any]] = field(default_factory=dict)
    groups: list[dict[str, float]] = field(default_factory=list)


@dataclass
class RunState:
    """A run's progress, and the best model that it has found."""

    progress: Progress = field(default_factory=Progress)
    # As `Engine.snapshot` gives them.
    best_weights: Tensors = field(default_factory=dict)
    # The task's row for each validation image.
    best_table: torch.Tensor | None = None
    # The training images' features, if the head was fitted to them. Never in a checkpoint.
    best_features: torch.Tensor | None = None
    # Whether those weights have since learned from the validation images. Never in a checkpoint.
    refitted: bool = False
    # What scores novelty under those weights, once the run closes. Never in a checkpoint.
    novelty: dict[str, np.ndarray] = field(default_factory=dict)
