"""Read a split's images as the model's input."""

from collections.abc import Callable
from dataclasses import astuple, dataclass
from functools import cached_property

import numpy as np
import torch

from finetune_app.config import AugmentConfig
from finetune_app.data.augment import Augmenter
from finetune_app.data.dataset import Dataset
from finetune_app.features.device_rows import DeviceRows
from finetune_app.runtime.cache import Column
from finetune_app.runtime.hardware import cache_bytes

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
