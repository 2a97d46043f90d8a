"""The report's pictures of what the model was shown, and of where it looked when it was wrong."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from finetune_app.data.augment import Augmenter
from finetune_app.data.dataset import Dataset
from finetune_app.data.samples import TRAIN
from finetune_app.models.model_folder import read_model
from finetune_app.review.explain import Explainer
from finetune_app.review.pictures import as_image, over_original, overlay, shrunk, thumbnail

_IMAGES_SHOWN, _VIEWS_SHOWN = 6, 2


def training_views(dataset: Dataset, augmenter: Augmenter) -> list[dict[str, Any]]:
    """A few training images, each whole and in its first augmented views."""
    members = dataset.splits[TRAIN]
    positions = np.unique(np.linspace(0, len(members) - 1, _IMAGES_SHOWN).astype(int))
    decoded = dataset.images.read(members[positions])
    views = [augmenter.view(decoded, positions, view) for view in range(_VIEWS_SHOWN)]
    return [
        {
            "name": dataset.name(index),
            "original": thumbnail(dataset.original(index)),
            "views": [thumbnail(as_image(view[row], dataset.preprocessing)) for view in views],
        }
        for row, index in enumerate(members[positions])
    ]


def heat_of_mistakes(
    model: Path, dataset: Dataset, mistakes: Sequence[dict[str, Any]], seconds: float
) -> list[str]:
    """Thumbnails for the first mistakes, as many as `seconds` allow, and at least one."""
    # The run has just written this folder. Its weights stay mapped from the file, off the GPU.
    explainer = Explainer(read_model(model, trust_code=True), torch.device("cpu"))
    deadline, pictures = time.monotonic() + seconds, []
    for mistake in mistakes:
        decoded = dataset.images.read(np.array([mistake["index"]]))[0]
        heat, _ = explainer.heat(decoded, mistake["output"])
        image = shrunk(dataset.original(mistake["index"]))
        placed = over_original(heat, image.size, dataset.preprocessing)
        pictures.append(thumbnail(overlay(image, placed)))
        if time.monotonic() > deadline:
            break
    return pictures
