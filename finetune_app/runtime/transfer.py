"""Move tensors to and from a GPU, with the host waiting for it as seldom as it can.

torch keeps freed pinned memory, and hands a block out again once its last copy has ended. So the
same few buffers go round, and nobody has to wait for one.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

import torch

T = TypeVar("T")
U = TypeVar("U")


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Never waits. Do not change a pinned tensor afterwards: its copy may still be under way."""
    if not tensor.is_cpu or device.type == "cpu":
        return tensor.to(device)
    return tensor.pin_memory().to(device, non_blocking=True)


def to_device_early(pinned: torch.Tensor, device: torch.device) -> torch.Tensor:
    """As `to_device`, but the copy starts at once, beside the work that is already queued."""
    module, copying = torch.get_device_module(device), _copy_stream(device)
    with module.stream(copying):
        copy = pinned.to(device, non_blocking=True)
    computing = module.current_stream(device)
    computing.wait_stream(copying)
    copy.record_stream(computing)  # or its memory could be handed out while still in use
    return copy


@cache
def _copy_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream(device)


def to_host(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Copies in host memory, for one wait however many there are."""
    copies = {
        name: tensor.to("cpu", non_blocking=True, copy=True) for name, tensor in tensors.items()
    }
    for device in {tensor.device for tensor in tensors.values() if not tensor.is_cpu}:
        torch.get_device_module(device).current_stream(device).synchronize()
    return copies


def prefetched(make: Callable[[T], U], items: Iterable[T], device: torch.device) -> Iterator[U]:
    """As `map`, with a thread that makes the next result while the caller uses this one."""

    def enter_device() -> None:
        # A new thread starts on GPU 0, where pinning memory would open a context for each rank.
        if device.type != "cpu":
            torch.get_device_module(device).set_device(device)

    with ThreadPoolExecutor(1, initializer=enter_device) as thread:
        ready = None
        for item in items:
            coming = thread.submit(make, item)
            if ready:
                yield ready.result()
            ready = coming
        if ready:
            yield ready.result()
