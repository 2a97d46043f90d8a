"""Read each step's few numbers from a GPU so late that it never runs out of queued work."""

from collections import deque
from typing import Any, Generic, TypeVar

import torch

T = TypeVar("T")

_STEPS_READ_AT_ONCE = 10


class LateReader(Generic[T]):
    """What it returns follows from the number of calls alone, so all ranks learn alike."""

    def __init__(self) -> None:
        self._unread: deque[tuple[T, torch.Tensor, Any]] = deque()

    def add(self, key: T, numbers: torch.Tensor) -> None:
        copy, copied = numbers.to("cpu", non_blocking=True), None
        if not numbers.is_cpu:
            copied = torch.get_device_module(numbers.device).Event()
            copied.record()
        self._unread.append((key, copy, copied))

    def read(self, wait: bool) -> list[tuple[T, list[float]]]:
        """All entries with `wait` or on a CPU. Otherwise old ones, if enough lie behind them."""
        count = len(self._unread)
        if not wait and count and self._unread[-1][2] is not None:
            count = _STEPS_READ_AT_ONCE if count >= 2 * _STEPS_READ_AT_ONCE else 0
        entries = [self._unread.popleft() for _ in range(count)]
        if entries and (copied := entries[-1][2]) is not None:
            copied.synchronize()
        return [(key, copy.tolist()) for key, copy, _ in entries]
