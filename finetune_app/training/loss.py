"""Cross-entropy, cut into shares that add up to the mean over the global batch."""

import numpy as np
import torch
from torch.nn import functional

from finetune_app.config import TrainConfig
from finetune_app.runtime.errors import UserError
from finetune_app.training.feed import MicroBatch


def class_weights(config: TrainConfig, counts: np.ndarray) -> np.ndarray:
    if config.class_weights is None:
        return np.ones(len(counts))
    if config.class_weights == "balanced":
        weights: np.ndarray = counts.sum() / (len(counts) * counts.clip(min=1))
        return weights
    if len(config.class_weights) != len(counts):
        raise UserError(
            f"train.class_weights has {len(config.class_weights)} values for {len(counts)} classes."
        )
    return np.array(config.class_weights, dtype=float)


class Loss:
    def __init__(self, config: TrainConfig, counts: np.ndarray, device: torch.device) -> None:
        self._smoothing = config.label_smoothing
        self._weights = class_weights(config, counts)
        self._on_device = torch.tensor(self._weights, dtype=torch.float32, device=device)

    def share(self, logits: torch.Tensor, part: MicroBatch, all_labels: np.ndarray) -> torch.Tensor:
        """Dividing by the global total keeps ranks with unequal numbers of images exact."""
        total = float(self._weights[all_labels].sum())
        terms = [
            functional.cross_entropy(
                logits.float(),
                labels,
                self._on_device,
                reduction="sum",
                label_smoothing=self._smoothing,
            )
            * (blend / total)
            for labels, blend in part.targets
        ]
        return sum(terms[1:], start=terms[0])
