"""What a phase reads: the frozen trunk's cached activations where its plan says so, or else images.

A view is one numbered draw of the augmentation over all images, and None is the plain image. The
trunk's activations for a fixed view never change, so they are computed once.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from finetune_app.core.cache import Cache, Column, Fill, key_of
from finetune_app.core.config import AugmentConfig
from finetune_app.core.hardware import cache_bytes, to_device, to_device_early
from finetune_app.core.world import World
from finetune_app.data.batches import Augmenter
from finetune_app.data.dataset import Dataset
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.data.samples import TRAIN, VALIDATION
from finetune_app.engines.engine import Engine
from finetune_app.models.network import Cut
from finetune_app.training.schedule import TrunkPlan
from finetune_app.training.trunk_plan import BYTES_PER_ELEMENT, TrunkPlanner

# From positions in a split to a batch on the device.
Reader = Callable[[np.ndarray], torch.Tensor]

# How far the features of one image may differ between two batches, as a share of their length.
_ROUNDING = {"fp32": 1e-4, "bf16": 3e-2, "fp16": 1e-2}


@dataclass(frozen=True)
class PhaseInputs:
    """Readers of the model's input at `cut`, or of images if that is None."""

    cut: Cut | None
    training: Callable[[int], Reader]  # by view
    validation: Reader
    views: int | None  # None: a new view in every epoch
    streams: bool = False  # reading decodes files
    plain: Reader | None = None  # of the training images, where they are at hand


def phase_inputs(
    plans: Sequence[TrunkPlan], planner: TrunkPlanner, trunk: "TrunkCache"
) -> PhaseInputs:
    """For `plans[0]`. The cuts of the later plans are filled on the way, where they lie below.

    Without room on the disk, the same views come as images.
    """
    plan = plans[0]
    cut = planner.cut(plan)
    if not cut:
        return image_inputs(trunk.views, plan.views)
    view_count = plan.views or 0
    keep = planner.size(cut, view_count) <= cache_bytes(trunk.world.device)

    readers = []
    for view in (None, *range(view_count)):
        split = VALIDATION if view is None else TRAIN
        via = _cuts_that_need(view, plans, planner)
        reader = trunk.reader(cut, split, view, via=via, keep=keep)
        if not reader:
            return image_inputs(trunk.views, plan.views)
        readers.append(reader)
    validation, *training = readers
    return PhaseInputs(cut, lambda view: training[view], validation, plan.views)


def image_inputs(images: "ImageViews", views: int | None) -> PhaseInputs:
    return PhaseInputs(
        cut=None,
        training=partial(images.reader, TRAIN),
        validation=images.reader(VALIDATION),
        views=views,
        streams=images.dataset.images.streams,
        plain=images.reader(TRAIN),
    )


def _cuts_that_need(
    view: int | None, plans: Sequence[TrunkPlan], planner: TrunkPlanner
) -> list[Cut]:
    """Any plan that trains on fixed views also needs the plain view, to validate."""
    cuts = []
    for plan in plans:
        if plan.views and (view is None or view < plan.views):
            cut = planner.cut(plan)
            if cut:
                cuts.append(cut)
    return cuts


@dataclass(frozen=True)
class ImageViews:
    """The images of a data set, as the model's input."""

    dataset: Dataset
    augment: AugmentConfig
    seed: int
    device: torch.device
    # A directly fitted head wants plain images, and later phases can then reuse that pass.
    first_is_plain: bool = False

    def reader(self, split: str, view: int | None = None) -> Reader:
        preprocessing = self.dataset.preprocessing
        members = self.dataset.splits[split]
        # These number an image's random draws, so that it looks the same in every fold.
        _, stored_positions = self.dataset.stored_with(split)
        augmenter = self._augmenter
        images = self._images

        def read(positions: np.ndarray) -> torch.Tensor:
            if view is None or self.is_plain(view):
                return preprocessing.centre_view(images.read(members[positions]))
            # Transforms work on the host, which would have to wait for a copy from the device.
            store = self.dataset.images if augmenter.transforms.changes(view) else images
            pixels = store.read(members[positions])
            return augmenter.view(pixels, stored_positions[positions], view, self.device)

        return read

    def key(self, split: str, view: int | None) -> tuple[object, ...]:
        """All that the pixels of `reader(split, view)` follow from."""
        draws = None
        if not self.is_plain(view):
            draws = self.seed, view, astuple(self.augment), self._augmenter.transforms.signature
        members = self.dataset.splits[split].tolist()
        return self.dataset.images.key, self.dataset.preprocessing, members, draws

    @cached_property
    def _augmenter(self) -> Augmenter:
        return Augmenter(self.augment, self.dataset.preprocessing, self.seed)

    @cached_property
    def _images(self) -> "_DeviceRows":
        count = len(self.dataset.targets)
        column = Column(self.dataset.preprocessing.decoded_shape, torch.uint8)
        keep = count * column.row_bytes <= cache_bytes(self.device)
        return _DeviceRows(self.dataset.images.read, count, column, self.device, keep)

    def is_plain(self, view: int | None) -> bool:
        return view is None or (view == 0 and self.first_is_plain)


class KnownFeatures(NamedTuple):
    """What the search has computed with the winner: the head's input, for some plain images."""

    preprocessing: Preprocessing
    indices: np.ndarray  # in the source, ascending
    features: torch.Tensor


class _Pass(NamedTuple):
    """From positions in a split to activations, in two halves, so that reading can run ahead."""

    read: Callable[[np.ndarray], Any]
    compute: Callable[[Any], torch.Tensor]

    def __call__(self, positions: np.ndarray) -> torch.Tensor:
        return self.compute(self.read(positions))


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
    known: KnownFeatures | None = None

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
        stored_split, stored_positions = self.views.dataset.stored_with(split)
        count = len(self.views.dataset.splits[stored_split])
        if not count:  # as the validation split with one label a class
            return self.views.reader(split)
        precision = self.precision if stored_split == TRAIN else self.validation_precision

        shallower = {other for other in via if other.frozen_stages < cut.frozen_stages}
        chain = [*sorted(shallower, key=lambda other: other.frozen_stages), cut]
        keys = [self._key(stop, stored_split, view, precision) for stop in chain]
        size = BYTES_PER_ELEMENT * count * sum(stop.elements for stop in chain)
        if not self.cache.has_room(size, keys):
            return None

        read = self.views.reader(stored_split, view)
        start = None
        for stop, key in zip(chain, keys, strict=True):
            through = _Pass(read, self.engine.frozen(start, precision, stop))
            if self.views.is_plain(view):
                through = self._skipping_known(through, stored_split, stop, precision)
            read = self._cached(through, key, count, stop, keep=keep and stop is cut)
            start = stop
        return lambda positions: read(stored_positions[positions])

    def _skipping_known(self, through: _Pass, split: str, cut: Cut, precision: str) -> _Pass:
        """Unless they are not what this trunk gives, as after a thaw or in another precision."""
        known = self.known
        dataset = self.views.dataset
        if not known or known.preprocessing != dataset.preprocessing:
            return through
        members = dataset.splits[split]
        is_known = np.isin(members, known.indices)
        if known.features.shape[1] != cut.elements or not is_known.any():
            return through

        def look_up(positions: np.ndarray) -> torch.Tensor:
            rows = known.features[np.searchsorted(known.indices, members[positions])]
            return to_device(rows, self.world.device)

        first = np.flatnonzero(is_known)[:1]
        example = through(first)
        difference = (example.flatten(1) - look_up(first)).norm() / look_up(first).norm()
        if example.ndim != 2 or not all(self.world.gather(bool(difference < _ROUNDING[precision]))):
            return through

        def read(positions: np.ndarray) -> tuple[np.ndarray, torch.Tensor | None]:
            unknown = positions[~is_known[positions]]
            return positions, through.read(unknown) if len(unknown) else None

        def compute(chunk: tuple[np.ndarray, torch.Tensor | None]) -> torch.Tensor:
            positions, inputs = chunk
            activations = example.new_empty(len(positions), cut.elements)
            found = np.flatnonzero(is_known[positions])
            missing = np.flatnonzero(~is_known[positions])
            activations[found] = look_up(positions[found]).to(example.dtype)
            if len(missing):
                activations[missing] = through.compute(inputs)
            elif self.world.size > 1:
                through(first)  # the other ranks wait for this one's shards
            return activations

        return _Pass(read, compute)

    def _cached(self, through: _Pass, key: str, count: int, cut: Cut, keep: bool) -> Reader:
        """Store what the pass gives, unless that is done, and read from the store instead."""

        def compute(inputs: Any) -> list[torch.Tensor]:
            activations = through.compute(inputs)
            if cut.channels_last:  # stored as they lie in memory, so reading needs no copy
                activations = activations.permute(0, 2, 3, 1)
            return [activations]

        fill = Fill(compute, through.read)
        (example,) = compute(through.read(np.arange(1)))
        column = Column(tuple(example.shape[1:]), example.dtype)
        (rows,) = self.cache.entry(
            key, count, [column], fill, "Caching frozen layers", lockstep=True
        )
        device_rows = _DeviceRows(rows.read, count, column, self.world.device, keep)

        def read(positions: np.ndarray) -> torch.Tensor:
            activations = device_rows.read(positions)
            if cut.channels_last:
                activations = activations.permute(0, 3, 1, 2)
            return activations

        return read

    def _key(self, cut: Cut, split: str, view: int | None, precision: str) -> str:
        signature = self.world.on_main(lambda: cut.signature)
        weights = self.engine.checksum_below(cut.frozen_stages)
        return "trunk-" + key_of(
            (self.architecture, weights, cut.module, signature),
            self.views.key(split, view),
            (precision, self.world.device.type, torch.__version__),
        )


class _DeviceRows:
    """Images or cached activations, by index: kept on a GPU, or else sent for each batch."""

    def __init__(
        self,
        read_on_host: Callable[..., torch.Tensor],  # takes the indices and an optional `out`
        count: int,
        column: Column,
        device: torch.device,
        keep: bool,
    ) -> None:
        self._read_on_host = read_on_host
        self._column = column
        self._device = device
        self._kept: torch.Tensor | None = None
        if keep and device.type != "cpu":
            self._kept = torch.empty(count, *column.shape, dtype=column.dtype, device=device)
        # Rows arrive when first asked for, so that no step waits for all of them.
        self._has_arrived = np.zeros(count, bool)
        self._lock = threading.Lock()  # the feed reads from a thread of its own

    def read(self, indices: np.ndarray) -> torch.Tensor:
        """A tensor on the device that the caller may overwrite."""
        if self._device.type == "cpu":
            return self._read_on_host(indices)
        if self._kept is None:
            return self._send_rows(indices)
        with self._lock:
            missing = np.unique(indices[~self._has_arrived[indices]])
            if len(missing):
                self._kept.index_copy_(0, self._send_indices(missing), self._send_rows(missing))
                self._has_arrived[missing] = True
        return self._kept.index_select(0, self._send_indices(indices))

    def _send_rows(self, indices: np.ndarray) -> torch.Tensor:
        shape = (len(indices), *self._column.shape)
        pinned = torch.empty(shape, dtype=self._column.dtype, pin_memory=True)
        return to_device_early(self._read_on_host(indices, out=pinned), self._device)

    def _send_indices(self, indices: np.ndarray) -> torch.Tensor:
        return to_device(torch.tensor(indices, dtype=torch.int64), self._device)
