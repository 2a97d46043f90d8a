"""The images on which all candidates of a search are measured."""

import time
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from finetune_app.core.errors import UserError
from finetune_app.data.images.decode import decode, examine
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.data.samples import TRAIN, VALIDATION, Source
from finetune_app.tasks.ridge import MIN_VALIDATION_IMAGES

FIRST_IMAGES = 96  # on eleven sets, so many chose as well as all images did
_MAX_IMAGES = 8 * FIRST_IMAGES  # candidates that still tie then are as good as each other
_VALIDATION_TO_TRAIN = 2 / 3  # the head needs more images than its score does
_DRAWN_FROM = 20_000  # bounds the time that ordering takes
_IMAGES_PER_CLASS = 4  # with fewer, a head learns too little for backbones to differ


class Sample:
    """Readable images, by their indices in the source. It only grows, so features stay valid.

    It has validation images where the user gave enough of them.
    """

    def __init__(self, source: Source, preprocessing: Preprocessing, threads: int) -> None:
        self.source = source
        self.preprocessing = preprocessing  # the run's, for the first candidate
        self.train: list[int] = []
        self.validation: list[int] = []
        self.clusters = np.arange(0)  # of the training images, as the search last found them
        self.decode_seconds = 0.0  # per image, on one rank
        self._threads = threads
        self._waiting = {split: _drawing_order(source, split) for split in (TRAIN, VALIDATION)}
        self.grow_to(FIRST_IMAGES)
        if len(self.validation) < MIN_VALIDATION_IMAGES:
            self.validation = []
            self._waiting[VALIDATION] = []
        if len(self.train) < 2:
            raise UserError("Fewer than two of the training images can be read.")

    def __len__(self) -> int:
        return len(self.train) + len(self.validation)

    @property
    def can_grow(self) -> bool:
        return bool(self._waiting[TRAIN])

    @property
    def targets(self) -> np.ndarray:
        return np.asarray(self.source.targets[self.train])

    @property
    def groups(self) -> np.ndarray | None:
        """The user's, of the training images."""
        return self.source.groups.codes[self.train] if self.source.groups else None

    def grow_to(self, count: int) -> None:
        """To so many training images, less those that cannot be read."""
        self.train += self._draw(TRAIN, count - len(self.train))
        validation_count = round(_VALIDATION_TO_TRAIN * count)
        self.validation += self._draw(VALIDATION, validation_count - len(self.validation))

    def inputs(self, indices: Sequence[int], preprocessing: Preprocessing) -> torch.Tensor:
        """Exactly what a run would give its model, so that the run can reuse the features."""
        read = partial(decode, preprocessing=preprocessing)
        pixels = self.source.survey(list(indices), read, self._threads)
        if len(pixels) < len(indices):
            raise UserError("An image that could be read a moment ago no longer can.")
        return preprocessing.centre_view(torch.from_numpy(np.stack([pixels[i] for i in indices])))

    def _draw(self, split: str, count: int) -> list[int]:
        waiting = np.array(self._waiting[split], int)
        eligible = waiting
        if split == VALIDATION and self.source.targets.ndim == 1:
            # Every candidate would fail alike on a class that its head has not seen.
            eligible = waiting[np.isin(self.source.targets[waiting], self.targets)]
        drawn = eligible[:count].tolist()
        self._waiting[split] = waiting[~np.isin(waiting, drawn)].tolist()
        if not drawn:
            return []
        started = time.perf_counter()
        # A run examines each image before training, so this times the same work.
        readable = self.source.survey(
            drawn, lambda content: examine(content, self.preprocessing).size, self._threads
        )
        self.decode_seconds = (time.perf_counter() - started) / len(drawn)
        return list(readable)


def _drawing_order(source: Source, split: str) -> list[int]:
    """Shuffled. Classes come a handful of images at a time, so a short sample has few classes."""
    indices = np.array(source.fixed_sample(_DRAWN_FROM, split), int)
    indices = np.random.default_rng(0).permutation(indices)
    if source.targets.ndim == 1:
        class_order = np.random.default_rng(0).permutation(len(source.classes))  # in both splits
        classes = class_order[source.targets[indices]]
        by_class = np.argsort(classes, kind="stable")
        sorted_classes = classes[by_class]
        rank_in_class = np.arange(len(indices)) - np.searchsorted(sorted_classes, sorted_classes)
        by_turn = np.argsort(rank_in_class // _IMAGES_PER_CLASS, kind="stable")
        indices = indices[by_class[by_turn]]
    return list(map(int, indices[:_MAX_IMAGES]))
