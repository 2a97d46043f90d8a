"""What a phase reads: cached activations where its plan says so, and otherwise images."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from functools import cached_property, partial

import numpy as np
import torch

from finetune_app.core.cache import Cache, Column, key_of
from finetune_app.core.config import AugmentConfig
from finetune_app.core.hardware import autocast, cache_bytes, to_device, to_device_early
from finetune_app.core.world import World
from finetune_app.data.augment import Augmenter
from finetune_app.data.dataset import Dataset
from finetune_app.data.samples import TRAIN, VALIDATION
from finetune_app.engines.engine import Engine
from finetune_app.models.network import Cut
from finetune_app.train.schedule import TrunkPlan
from finetune_app.train.trunk_plan import BYTES_PER_ELEMENT, TrunkPlanner

# Rows of a cache on a GPU: kept there if they fit, and otherwise sent for each batch.


class DeviceRows:
    """Images or cached activations, by index. `read(indices, out=)` gives them on the host."""

    def __init__(
        self,
        read: Callable[..., torch.Tensor],
        count: int,
        column: Column,
        device: torch.device,
        keep: bool,
    ) -> None:
        self._read, self._column, self._device = read, column, device
        self._kept: torch.Tensor | None = None
        if keep and device.type != "cpu":
            self._kept = torch.empty(count, *column.shape, dtype=column.dtype, device=device)
        # Rows arrive when first asked for, so that no step waits for all of them.
        self._arrived = np.zeros(count, bool)
        self._arriving = threading.Lock()

    def read(self, indices: np.ndarray) -> torch.Tensor:
        """A tensor on the device that the caller may overwrite."""
        if self._device.type == "cpu":
            return self._read(indices)
        if self._kept is None:
            return self._send(indices)
        with self._arriving:
            missing = np.unique(indices[~self._arrived[indices]])
            if len(missing):
                self._kept.index_copy_(0, self._on_device(missing), self._send(missing))
                self._arrived[missing] = True
        return self._kept.index_select(0, self._on_device(indices))

    def _send(self, indices: np.ndarray) -> torch.Tensor:
        shape, dtype = (len(indices), *self._column.shape), self._column.dtype
        pinned = torch.empty(shape, dtype=dtype, pin_memory=True)
        return to_device_early(self._read(indices, out=pinned), self._device)

    def _on_device(self, indices: np.ndarray) -> torch.Tensor:
        return to_device(torch.tensor(indices, dtype=torch.int64), self._device)


# Read a split's images as the model's input.


# From positions in a split to a batch on the device.
Reader = Callable[[np.ndarray], torch.Tensor]


@dataclass(frozen=True)
class ImageViews:
    """The images of a data set: plain, or under a numbered draw of the augmentation."""

    dataset: Dataset
    augment: AugmentConfig
    seed: int
    device: torch.device
    # A directly fitted head wants plain images, and later phases can then reuse that pass.
    first_is_plain: bool = False

    def reader(self, split: str, view: int | None = None) -> Reader:
        dataset, members = self.dataset, self.dataset.splits[split]
        augmenter = Augmenter(self.augment, dataset.preprocessing, self.seed)
        images, places = self._images, dataset.stored_with(split)[1]

        def read(positions: np.ndarray) -> torch.Tensor:
            if view is None or self._is_plain(view):
                return dataset.preprocessing.centre_view(images.read(members[positions]))
            return augmenter.view(images.read(members[positions]), places[positions], view)

        return read

    def key(self, split: str, view: int | None) -> tuple[object, ...]:
        """All that the pixels of `reader(split, view)` follow from."""
        draws = None if self._is_plain(view) else (self.seed, view, astuple(self.augment))
        members = self.dataset.splits[split].tolist()
        return self.dataset.images.key, self.dataset.preprocessing, members, draws

    @cached_property
    def _images(self) -> DeviceRows:
        count = len(self.dataset.targets)
        column = Column(self.dataset.preprocessing.decoded_shape, torch.uint8)
        keep = count * column.row_bytes <= cache_bytes(self.device)
        return DeviceRows(self.dataset.images.read, count, column, self.device, keep)

    def _is_plain(self, view: int | None) -> bool:
        return view is None or (view == 0 and self.first_is_plain)


# The frozen trunk's activations for fixed views of the images, computed once.


@dataclass(frozen=True)
class TrunkCache:
    """Fills through the wrapped model, so all ranks call it together and none needs a copy."""

    engine: Engine
    views: ImageViews
    cache: Cache
    architecture: object  # part of each key
    precision: str
    validation_precision: str
    world: World

    def reader(
        self,
        cut: Cut,
        split: str,
        view: int | None = None,
        via: Sequence[Cut] = (),
        keep: bool = False,
    ) -> Reader | None:
        """The activations at the cut, or None if the disk has no room for them.

        The shallower cuts in `via` are filled first and each deeper one from the last, so that no
        image passes through a stage twice. With `keep`, what has been read stays on the GPU.
        """
        split, places = self.views.dataset.stored_with(split)
        below = {other for other in via if other.frozen_stages < cut.frozen_stages}
        chain = [*sorted(below, key=lambda other: other.frozen_stages), cut]
        precision = self.precision if split == TRAIN else self.validation_precision
        keys = [self._key(link, split, view, precision) for link in chain]
        count = len(self.views.dataset.splits[split])
        size = BYTES_PER_ELEMENT * count * sum(link.elements for link in chain)
        if not self.cache.has_room(size, keys):
            return None
        read, start = self.views.reader(split, view), None
        for link, key in zip(chain, keys, strict=True):
            read = self._entry(key, count, read, start, link, precision, keep and link is cut)
            start = link
        return lambda positions: read(places[positions])

    def activations(
        self, inputs: torch.Tensor, start: Cut | None, stop: Cut, precision: str
    ) -> torch.Tensor:
        self.engine.prepare(start, training=False, stop=stop)
        with torch.no_grad(), autocast(self.world.device, precision):
            found: torch.Tensor = self.engine.model(inputs)
        return found

    def _entry(
        self,
        key: str,
        count: int,
        inputs: Reader,
        start: Cut | None,
        cut: Cut,
        precision: str,
        keep: bool,
    ) -> Reader:
        def fill(positions: np.ndarray) -> list[torch.Tensor]:
            found = self.activations(inputs(positions), start, cut, precision)
            return [found.permute(0, 2, 3, 1) if cut.channels_last else found]

        example = fill(np.arange(1))[0]
        column = Column(tuple(example.shape[1:]), example.dtype)
        (rows,) = self.cache.entry(key, count, [column], fill, "Caching the trunk", lockstep=True)
        on_device = DeviceRows(rows.read, count, column, self.world.device, keep)

        def read(positions: np.ndarray) -> torch.Tensor:
            found = on_device.read(positions)
            return found.permute(0, 3, 1, 2) if cut.channels_last else found

        return read

    def _key(self, cut: Cut, split: str, view: int | None, precision: str) -> str:
        signature = self.world.on_main(lambda: cut.signature)
        weights = self.engine.checksum_below(cut.frozen_stages)
        return "trunk-" + key_of(
            (self.architecture, weights, cut.module, signature),
            self.views.key(split, view),
            (precision, self.world.device.type, torch.__version__),
        )


# What a phase reads: cached activations where its plan says so, and otherwise images.


@dataclass(frozen=True)
class PhaseInputs:
    """Readers of the model's input at `cut`, or of images if that is None."""

    cut: Cut | None
    training: Callable[[int], Reader]  # by view
    validation: Reader
    views: int | None  # None: a new view in every epoch
    streams: bool = False  # reading decodes files
    plain: Reader | None = None  # of the training images, where they are at hand


def image_inputs(images: ImageViews, views: int | None) -> PhaseInputs:
    training, streams = partial(images.reader, TRAIN), images.dataset.images.streams
    return PhaseInputs(
        None, training, images.reader(VALIDATION), views, streams, images.reader(TRAIN)
    )


def phase_inputs(
    plans: Sequence[TrunkPlan], planner: TrunkPlanner, trunk: TrunkCache
) -> PhaseInputs:
    """For `plans[0]`. The cuts of the later plans are filled on the way, where they lie below.

    Without room on the disk, the same views come as images.
    """
    plan, cut = plans[0], planner.cut(plans[0])
    if not cut:
        return image_inputs(trunk.views, plan.views)
    readers = []
    keep = planner.size(cut, plan.views or 0) <= cache_bytes(trunk.world.device)
    for view in (None, *range(plan.views or 0)):
        wanted = (planner.cut(later) for later in plans if (view or 0) < (later.views or 0))
        split = VALIDATION if view is None else TRAIN
        read = trunk.reader(cut, split, view, via=list(filter(None, wanted)), keep=keep)
        if not read:
            return image_inputs(trunk.views, plan.views)
        readers.append(read)
    validation, *training = readers
    return PhaseInputs(cut, training.__getitem__, validation, plan.views)
