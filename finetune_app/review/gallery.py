"""The report's pictures of what the model was shown, and of where it looked when it was wrong."""

import time
from collections.abc import Sequence
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import torch

from finetune_app.data.augment import Augmenter
from finetune_app.data.dataset import Dataset
from finetune_app.data.samples import TEST, TRAIN, VALIDATION
from finetune_app.inference.predictor import Predictor
from finetune_app.inference.spots import Scanner
from finetune_app.models.model_folder import read_model
from finetune_app.review.explain import Explainer
from finetune_app.review.pictures import as_image, over_original, overlay, shrunk, thumbnail
from finetune_app.review.spot_pictures import SPOTS_SHOWN, spot_picture

_IMAGES_SHOWN, _VIEWS_SHOWN = 6, 2
_SPOTTED, _SPOTTED_SIDE = 6, 480  # images of each kind: mistakes and others


def training_views(dataset: Dataset, augmenter: Augmenter) -> list[dict[str, Any]]:
    """A few training images, each whole and in its first augmented views."""
    members = dataset.splits[TRAIN]
    positions = np.unique(
        np.linspace(0, len(members) - 1, dataset.preprocessing.at_once(_IMAGES_SHOWN)).astype(int)
    )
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


def spots_found(
    model: Path, dataset: Dataset, mistakes: Sequence[dict[str, Any]], seconds: float
) -> list[dict[str, Any]]:
    """A patch model's maps of held-out images of all kinds, in turn with its worst mistakes."""
    predictor = Predictor.on_cpu(model, trust_code=True)
    members = next(own for s in (TEST, VALIDATION, TRAIN) if len(own := dataset.splits[s]))
    _, firsts = np.unique(dataset.source.strata[members], return_index=True)
    others = [(index, None) for index in [*members[firsts], *members[-_SPOTTED:]][:_SPOTTED]]
    wrong = [(mistake["index"], mistake["output"]) for mistake in mistakes[:_SPOTTED]]
    chosen = dict(filter(None, chain(others[:1], *zip_longest(others[1:], wrong))))
    scanner, deadline, found = Scanner(predictor), time.monotonic() + seconds, []
    for index, output in chosen.items():
        scan = scanner.scan(dataset.source.load(int(index)))
        output = scan.task.likeliest(scan.row[:-1]) if output is None else output
        spots = scan.spots(SPOTS_SHOWN, output)
        picture = spot_picture(dataset.original(index), scan, output, spots, _SPOTTED_SIDE)
        found.append(
            {
                "name": dataset.name(index),
                "label": dataset.source.label(index),
                "predicted": scan.task.describe(scan.task.values(scan.row[None, :-1])[0]),
                "output": scan.task.classes[output],
                "picture": thumbnail(picture, 2 * _SPOTTED_SIDE),
            }
        )
        if len(found) > 1 and time.monotonic() > deadline:
            break
    return found
