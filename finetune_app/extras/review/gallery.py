"""The report's pictures of what the model was shown, and of where it looked when it was wrong."""

from collections.abc import Iterator, Sequence
from itertools import chain, zip_longest
from typing import Any

import numpy as np

from finetune_app.data.augment import Augmenter
from finetune_app.data.dataset import Dataset
from finetune_app.data.samples import TEST, TRAIN, VALIDATION
from finetune_app.extras.review.heat import heat_picture
from finetune_app.extras.review.pictures import THUMBNAIL_SIDE, as_image, spot_picture, thumbnail
from finetune_app.inference.predictor import Predictor
from finetune_app.inference.spots import Scanner

_IMAGES_SHOWN, _VIEWS_SHOWN = 6, 2
_FAMILIES_SHOWN, _MEMBERS_SHOWN = 6, 3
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


def look_alike_families(dataset: Dataset) -> dict[str, Any]:
    """How many were found, and some of them, from the largest to the smallest."""
    found = dataset.relations.joined_by_looks()
    found = found[np.argsort(-np.bincount(dataset.families)[found], kind="stable")]
    places = np.linspace(0, len(found) - 1, min(len(found), _FAMILIES_SHOWN)).astype(int)
    shown = []
    for family in found[places]:
        members = np.flatnonzero(dataset.families == family)
        # One of each picture, as copies would show nothing.
        firsts = np.unique(dataset.relations.copies[members], return_index=True)[1]
        some = members[firsts][:_MEMBERS_SHOWN].tolist()
        shown.append(
            {
                "size": len(members),
                "names": list(map(dataset.name, some)),
                "thumbnails": [thumbnail(dataset.original(index)) for index in some],
            }
        )
    return {"family_count": len(found), "families": shown}


def heat_of_mistakes(
    predictor: Predictor, dataset: Dataset, mistakes: Sequence[dict[str, Any]]
) -> Iterator[str]:
    """A thumbnail for each."""
    for index, output in map(_place, mistakes):
        decoded, image = dataset.images.read(np.array([index]))[0], dataset.original(index)
        yield thumbnail(heat_picture(predictor, decoded, image, output, THUMBNAIL_SIDE).picture)


def spots_found(
    predictor: Predictor, dataset: Dataset, mistakes: Sequence[dict[str, Any]]
) -> Iterator[dict[str, Any]]:
    """A patch model's maps of held-out images of all kinds, in turn with its worst mistakes."""
    members = next(own for s in (TEST, VALIDATION, TRAIN) if len(own := dataset.splits[s]))
    _, firsts = np.unique(dataset.source.strata[members], return_index=True)
    others = [(index, slice(None)) for index in [*members[firsts], *members[-_SPOTTED:]][:_SPOTTED]]
    wrong = map(_place, mistakes[:_SPOTTED])
    chosen = dict(filter(None, chain(others[:1], *zip_longest(others[1:], wrong))))
    task, scanner = predictor.task, Scanner(predictor)
    for index, among in chosen.items():
        scan = scanner.scan(dataset.source.load(int(index)))
        picture, output, _ = spot_picture(scan, dataset.original(index), among, _SPOTTED_SIDE)
        yield {
            "name": dataset.name(index),
            "label": dataset.source.label(index),
            "predicted": task.describe(task.values(scan.row[None, :-1])[0]),
            "output": task.classes[output],
            "picture": thumbnail(picture, 2 * _SPOTTED_SIDE),
        }


def _place(mistake: dict[str, Any]) -> tuple[int, slice]:
    """Its image's number, and the output that is wrong."""
    return mistake["index"], slice(mistake["output"], mistake["output"] + 1)
