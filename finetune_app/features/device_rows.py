"""Rows of a cache on a GPU: kept there if they fit, and otherwise sent for each batch."""

import threading
from collections.abc import Callable

import numpy as np
import torch

from finetune_app.runtime.cache import Column
from finetune_app.runtime.transfer import to_device, to_device_early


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
