"""The training images that candidates are compared on, each decoded once."""

import math
import time

import numpy as np
import torch
from PIL import Image

from finetune_app.data.decode import decode_with_sketch, examine
from finetune_app.data.preprocessing import Preprocessing
from finetune_app.data.samples import Source
from finetune_app.data.seen import Seen
from finetune_app.data.store import content_digest
from finetune_app.runtime.errors import UserError
from finetune_app.runtime.hardware import spare_bytes

_DRAWN_FROM, _MOST, _MOST_BYTES = 20_000, 3072, 1e9
_FEWEST = 16
OF_A_CLASS = 4  # with fewer, a head learns too little for backbones to differ


class Sample:
    """Grows at its end, so that features of its first images stay valid."""

    def __init__(self, source: Source, preprocessing: Preprocessing, threads: int) -> None:
        self.preprocessing, self._source, self._threads = preprocessing, source, threads
        room = min(_MOST_BYTES, spare_bytes(torch.device("cpu")))
        most = np.clip(room // math.prod(preprocessing.decoded_shape), _FEWEST, _MOST)
        self._waiting = _in_order(source)[: int(most)].tolist()
        self.members: list[int] = []
        self.pixels: list[np.ndarray] = []
        self._sketches: list[np.ndarray] = []
        self._marks: list[int] = []
        self.pace = 0.0

    @property
    def most(self) -> int:
        return len(self.members) + len(self._waiting)

    def labels(self, count: int) -> tuple[np.ndarray, np.ndarray | None]:
        """The targets and the groups of its first images."""
        groups, members = self._source.groups, self.members[:count]
        return self._source.targets[members], groups.codes[members] if groups else None

    def seen(self, count: int) -> Seen:
        """The record of a model that has learned its first images."""
        return Seen.of(np.array(self._marks[:count]), np.stack(self._sketches[:count]))

    def grow_to(self, count: int) -> None:
        if not (taken := self._waiting[: max(0, count - len(self.members))]):
            return
        started, self._waiting = time.perf_counter(), self._waiting[len(taken) :]
        for index, found in self._source.survey(taken, self._decode, self._threads).items():
            self.members.append(index)
            self.pixels.append(found[0])
            self._sketches.append(found[1])
            self._marks.append(found[2])
        self.pace = (time.perf_counter() - started) / len(taken)
        if len(self.members) < 2:
            raise UserError("Fewer than two of the training images can be read.")

    def _decode(self, content: bytes | Image.Image) -> tuple[np.ndarray, np.ndarray, int]:
        return *decode_with_sketch(content, self.preprocessing), content_digest(content)


def longest_side(source: Source, preprocessing: Preprocessing) -> int:
    """Of a few images. A large JPEG's counts up to twice the size of `preprocessing`."""
    some = source.spread_sample(_FEWEST // 2)
    sizes = source.survey(some, lambda content: examine(content, preprocessing).size)
    return max(map(max, sizes.values()), default=0)


def _in_order(source: Source) -> np.ndarray:
    """Shuffled. Classes come a handful of images at a time, so a short sample has few classes."""
    random = np.random.default_rng(0)
    indices = random.permutation(source.spread_sample(_DRAWN_FROM))
    if source.targets.ndim > 1:
        return indices
    classes = random.permutation(len(source.classes))[source.targets[indices]]
    by_class = np.argsort(classes, kind="stable")
    place = np.arange(len(indices)) - np.searchsorted(classes[by_class], classes[by_class])
    ordered: np.ndarray = indices[by_class[np.argsort(place // OF_A_CLASS, kind="stable")]]
    return ordered
