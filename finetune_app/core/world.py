"""This process's place among the ranks, and the few collectives that the rest of the code needs."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from finetune_app.core.terminal import printable, show_failure

T = TypeVar("T")


@dataclass
class World:
    """The defaults describe a lone process, which needs no process group."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    # A gloo group for Python objects and host tensors, which NCCL would stage on a GPU.
    control: dist.ProcessGroup | None = None
    # Outlives the ranks when torchrun restarts them.
    store: dist.Store = field(default_factory=dist.HashStore)
    # A prefix for the keys in `store` that must not outlive such a restart.
    attempt: str = ""
    # The signal that this rank has received under `deferring_signals`, or 0.
    stop_signal: int = 0
    _first_failure: str | None = None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sum over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.control if tensor.is_cpu else None)
        return tensor

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.control)
        return values

    def gather_on_main(self, value: T) -> list[T]:
        """Every rank's value on rank 0, and an empty list elsewhere."""
        if not self.is_main:
            dist.gather_object(value, None, dst=0, group=self.control)
            return []
        values = [value] * self.size
        if self.size > 1:
            dist.gather_object(value, values, dst=0, group=self.control)
        return values

    def on_main(self, work: Callable[[], T]) -> T:
        """Do the work on rank 0 alone. Every rank waits for it and gets the result."""
        results: list[Any] = [work() if self.is_main else None]
        if self.size > 1:
            dist.broadcast_object_list(results, src=0, group=self.control)
        result: T = results[0]
        return result

    def barrier(self) -> None:
        self.sum(torch.zeros(1))

    def leave(self) -> None:
        if dist.is_initialized():
            dist.destroy_process_group()

    def remembered(self, key: str, proposal: str) -> str:
        """The first value proposed for the key in this torchrun launch, restarts included."""
        return self.on_main(lambda: self._set_if_unset(key, proposal))

    def announce_failure(self, message: str) -> str:
        """Print the message if no rank has failed before, and return the first failure's.

        Later failures are mostly the same mistake, or the echo of a lost connection.
        """
        if self._first_failure is None:
            # The rank tells apart the entries of ranks that fail with the same message.
            entry = f"{self.rank} {printable(message)}"
            try:
                first_entry = self._set_if_unset(f"{self.attempt}/failure", entry)
            except dist.DistError:  # the store's node is gone, so each rank speaks for itself
                first_entry = entry
            self._first_failure = first_entry.partition(" ")[2]
            if first_entry == entry:
                show_failure(message)
        return self._first_failure

    def has_failed(self) -> bool:
        """Whether any rank has announced a failure."""
        return self.store.check([f"{self.attempt}/failure"])

    @contextmanager
    def deferring_signals(self) -> Iterator[None]:
        """Note SIGTERM, Ctrl-C and a hang-up in `stop_signal`, so that ranks stop at one step."""

        def note(number: int, _frame: object) -> None:
            self.stop_signal = number

        numbers = [signal.SIGTERM, signal.SIGINT]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup asks to go on
            numbers.append(signal.SIGHUP)
        previous_handlers = {number: signal.signal(number, note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)

    def _set_if_unset(self, key: str, value: str) -> str:
        """Returns the value that the store then holds."""
        return self.store.compare_set(key, "", value).decode()


def main_rank_first(world: World, open_data: Callable[[bool], T]) -> T:
    """Let a library download a data set once, however many ranks ask for it.

    `open_data` is told whether it may have to download.
    """
    if world.is_main:
        rank_turn = 0
    elif world.local_rank == 0:  # another node may not share rank 0's disk
        rank_turn = 1
    else:
        rank_turn = 2
    may_download = rank_turn < 2
    for turn in range(3):
        if turn == rank_turn:
            data = open_data(may_download)
        world.barrier()
    return data
