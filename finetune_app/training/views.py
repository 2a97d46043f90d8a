"""Read a split's images as the model's input."""

from collections.abc import Callable

import numpy as np
import torch

from finetune_app.data.augment import Augmenter
from finetune_app.training.job import Job

# From positions in a split to a batch on the device.
Reader = Callable[[np.ndarray], torch.Tensor]


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True)


def image_reader(job: Job, split: str, view: int | None = None) -> Reader:
    """One augmented view of each image, or without a view the plain centre crop."""
    dataset = job.dataset
    augmenter = Augmenter(job.config.augment, dataset.preprocessing, job.config.seed)

    def read(positions: np.ndarray) -> torch.Tensor:
        decoded = to_device(dataset.images.read(dataset.splits[split][positions]), job.world.device)
        if view is None:
            return dataset.preprocessing.centre_view(decoded)
        return augmenter.view(decoded, positions, view)

    return read
