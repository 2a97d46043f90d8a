"""Copies between the host and the stand-in, its streams and events, and the count of waits."""

import threading
import traceback
from collections import Counter, deque
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch

# CUDA sets a copy this small aside at once, even from memory that is not pinned.
_SMALL_COPY_BYTES = 64 * 1024

waits = Counter()  # by what waited, and where in the product
uploaded = Counter()  # bytes, by whether they came from "pinned" or "pageable" memory
_unfinished = deque()  # (ticket, what finishes that copy)
_tickets = iter(range(2**62))
_lock = threading.RLock()


def is_on_device(value):
    return isinstance(value, torch.Tensor) and not value.is_cpu


def on_host(tensor):
    """The same memory as a CPU tensor. Only the stand-in itself may look at it this way."""
    if not is_on_device(tensor):
        return tensor.detach()
    with torch.no_grad():
        return torch.ops.stand_in.host_view.default(tensor)


def wait(what, until=float("inf")):
    """The host stands still until the device has caught up."""
    ours = (
        f"{Path(frame.f_code.co_filename).name}:{line}"
        for frame, line in traceback.walk_stack(None)
        if "finetune_app" in Path(frame.f_code.co_filename).parts
    )
    with _lock:
        waits[f"{what} at {next(ours, 'the backward pass')}"] += 1
        while _unfinished and _unfinished[0][0] < until:
            _unfinished.popleft()[1]()


def _later(finish):
    with _lock:
        _unfinished.append((next(_tickets), finish))


def copy(source, target, non_blocking=False):
    here, there = on_host(source), on_host(target)
    if not source.numel():
        return target
    if is_on_device(source) and not is_on_device(target):
        if non_blocking and target.is_pinned():
            _later(partial(there.copy_, here.clone()))
            there.fill_(torch.nan if there.is_floating_point() else 1)  # for one who reads early
            return target
        wait("a copy to the host")
    elif not is_on_device(source):
        uploaded["pinned" if source.is_pinned() else "pageable"] += source.nbytes
        if non_blocking and source.is_pinned():
            _later(partial(_check_unchanged, here, here.clone()))
        elif not non_blocking or source.nbytes > _SMALL_COPY_BYTES:
            wait("a copy to the device")
    there.copy_(here)
    return target


def _check_unchanged(now, before):
    if not ((now == before) | (before != before)).all():
        raise RuntimeError("Pinned memory was overwritten while the device was still copying it.")


class Event:
    def __init__(self, **_options):
        self._ticket = 0

    def record(self, _stream=None):
        self._ticket = next(_tickets)

    def wait(self, _stream=None):
        """A stream waits, and not the host."""

    def synchronize(self):
        wait("an event", until=self._ticket)


class Stream:
    def __init__(self, *_device, **_options):
        pass

    def wait_stream(self, _other):
        """A stream waits, and not the host."""

    wait_event = wait_stream

    def record_event(self, event=None):
        event = event or Event()
        event.record()
        return event

    def synchronize(self):
        wait("a stream")


class DeviceModule:
    """What `torch.cuda` is to a GPU. Its random numbers are the CPU's."""

    Event, Stream = Event, Stream
    _current = Stream()

    is_available = is_initialized = staticmethod(lambda: True)
    _is_in_bad_fork = staticmethod(lambda: False)
    device_count = staticmethod(lambda: 1)
    current_device = staticmethod(lambda: 0)
    set_device = manual_seed = manual_seed_all = staticmethod(lambda _: None)
    device = stream = staticmethod(lambda _: nullcontext())
    current_stream = staticmethod(lambda *_: DeviceModule._current)
    synchronize = staticmethod(lambda *_: wait("the device"))
    get_amp_supported_dtype = staticmethod(lambda: [torch.bfloat16, torch.float16])
    get_rng_state = staticmethod(lambda *_: torch.get_rng_state())
    set_rng_state = staticmethod(lambda state, *_: torch.set_rng_state(state))


def replace_native_streams():
    """These take or give torch's C++ streams, which ours are not."""
    torch.Tensor.record_stream = lambda _tensor, _stream: None
    torch.accelerator.current_stream = DeviceModule.current_stream
    torch.accelerator.synchronize = DeviceModule.synchronize
