"""The report's pictures of what the model was shown, and of where it looked when it was wrong."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from finetune_app.data.batches import Augmenter
from finetune_app.data.dataset import Dataset
from finetune_app.data.samples import TEST, TRAIN, VALIDATION
from finetune_app.extras.review.heat import heat_picture
from finetune_app.extras.review.pictures import THUMBNAIL_SIDE, as_image, spot_picture, thumbnail
from finetune_app.inference.predictor import Predictor
from finetune_app.inference.spots import Scanner

_IMAGES_SHOWN = 6
_VIEWS_SHOWN = 2
_FAMILIES_SHOWN = 6
_MEMBERS_SHOWN = 3
# A patch model's maps: this many of mistakes, and as many of other images.
_MAPS_SHOWN = 6
_MAP_SIDE = 480


def training_views(dataset: Dataset, augmenter: Augmenter) -> list[dict[str, Any]]:
    """A few training images, each whole and in its first augmented views."""
    preprocessing = dataset.preprocessing
    training = dataset.splits[TRAIN]
    count = preprocessing.at_once(_IMAGES_SHOWN)
    positions = np.unique(np.linspace(0, len(training) - 1, count).astype(int))
    decoded = dataset.images.read(training[positions])
    views = [augmenter.view(decoded, positions, view) for view in range(_VIEWS_SHOWN)]
    return [
        {
            "name": dataset.name(index),
            "original": thumbnail(dataset.original(index)),
            "views": [thumbnail(as_image(view[row], preprocessing)) for view in views],
        }
        for row, index in enumerate(training[positions])
    ]


def look_alike_families(dataset: Dataset) -> dict[str, Any]:
    """How many were found, and some of them, from the largest to the smallest."""
    families = dataset.relations.joined_by_looks()
    sizes = np.bincount(dataset.families)[families]
    families = families[np.argsort(-sizes, kind="stable")]
    positions = np.linspace(0, len(families) - 1, min(len(families), _FAMILIES_SHOWN)).astype(int)
    shown = []
    for family in families[positions]:
        members = np.flatnonzero(dataset.families == family)
        # One of each picture, as copies would show nothing.
        _, first_copies = np.unique(dataset.relations.copies[members], return_index=True)
        indices = members[first_copies][:_MEMBERS_SHOWN].tolist()
        shown.append(
            {
                "size": len(members),
                "names": [dataset.name(index) for index in indices],
                "thumbnails": [thumbnail(dataset.original(index)) for index in indices],
            }
        )
    return {"family_count": len(families), "families": shown}


def heat_of_mistakes(
    predictor: Predictor, dataset: Dataset, mistakes: Sequence[dict[str, Any]]
) -> Iterator[str]:
    """A thumbnail for each."""
    for mistake in mistakes:
        index, among = _image_and_output(mistake)
        decoded = dataset.images.read(np.array([index]))[0]
        image = dataset.original(index)
        yield thumbnail(heat_picture(predictor, decoded, image, among, THUMBNAIL_SIDE).picture)


def spots_found(
    predictor: Predictor, dataset: Dataset, mistakes: Sequence[dict[str, Any]]
) -> Iterator[dict[str, Any]]:
    """A patch model's maps of held-out images of all kinds, in turn with its worst mistakes."""
    task = predictor.task
    scanner = Scanner(predictor)
    for index, among in _images_to_map(dataset, mistakes).items():
        scan = scanner.scan(dataset.source.load(int(index)))
        explanation = spot_picture(scan, dataset.original(index), among, _MAP_SIDE)
        yield {
            "name": dataset.name(index),
            "label": dataset.source.label(index),
            "predicted": task.describe(task.values(scan.row[None, :-1])[0]),
            "output": task.classes[explanation.output],
            "picture": thumbnail(explanation.picture, 2 * _MAP_SIDE),
        }


def _images_to_map(dataset: Dataset, mistakes: Sequence[dict[str, Any]]) -> dict[int, slice]:
    """Each image's number, with the outputs among which its map shows the likeliest."""
    split = next(name for name in (TEST, VALIDATION, TRAIN) if len(dataset.splits[name]))
    members = dataset.splits[split]
    _, first_of_each_stratum = np.unique(dataset.source.strata[members], return_index=True)
    indices = [*members[first_of_each_stratum], *members[-_MAPS_SHOWN:]][:_MAPS_SHOWN]
    examples = [(index, slice(None)) for index in indices]
    wrong = [_image_and_output(mistake) for mistake in mistakes[:_MAPS_SHOWN]]

    # Two examples come first, and then mistakes and examples in turn.
    chosen = examples[:1]
    for pair in zip_longest(examples[1:], wrong):
        chosen += [item for item in pair if item]
    return dict(chosen)


def _image_and_output(mistake: dict[str, Any]) -> tuple[int, slice]:
    return mistake["index"], slice(mistake["output"], mistake["output"] + 1)
