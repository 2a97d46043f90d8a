"""Let a library download a data set once, however many ranks ask for it."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from finetune_app.core.terminal import printable, show_failure

# This process's place among the ranks, and the few collectives that the rest needs.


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
    attempt: str = ""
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
        values = [value] * self.size if self.is_main else []
        if self.size > 1:
            dist.gather_object(value, values or None, dst=0, group=self.control)
        return values

    def on_main(self, work: Callable[[], T]) -> T:
        """Do the work on rank 0 alone. Every rank waits for it and gets the result."""
        box: list[Any] = [work() if self.is_main else None]
        if self.size > 1:
            dist.broadcast_object_list(box, src=0, group=self.control)
        result: T = box[0]
        return result

    def barrier(self) -> None:
        self.sum(torch.zeros(1))

    def leave(self) -> None:
        if dist.is_initialized():
            dist.destroy_process_group()

    def remembered(self, key: str, proposal: str) -> str:
        """The first value proposed for the key in this torchrun launch, restarts included."""
        return self.on_main(lambda: self.store.compare_set(key, "", proposal).decode())

    def announce_failure(self, message: str) -> str:
        """Print the message if no rank has failed before, and return the first failure's.

        Later failures are mostly the same mistake, or the echo of a lost connection.
        """
        if self._first_failure is None:
            own = f"{self.rank} {printable(message)}"
            try:
                first = self.store.compare_set(f"{self.attempt}/failure", "", own).decode()
            except dist.DistError:  # the store's node is gone, so each rank speaks for itself
                first = own
            self._first_failure = first.partition(" ")[2]
            if first == own:
                show_failure(message)
        return self._first_failure

    def has_failed(self) -> bool:
        return self.store.check([f"{self.attempt}/failure"])

    @contextmanager
    def deferring_signals(self) -> Iterator[None]:
        """Note SIGTERM, Ctrl-C and a hang-up in `stop_signal`, so that ranks stop at one step."""

        def note(number: int, _frame: object) -> None:
            self.stop_signal = number

        numbers = [signal.SIGTERM, signal.SIGINT]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup asks to go on
            numbers.append(signal.SIGHUP)
        before = {number: signal.signal(number, note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


# Let a library download a data set once, however many ranks ask for it.


def in_turns(world: World, open_data: Callable[[bool], T]) -> T:
    """Rank 0 goes first, then one rank on each node, which may not share its disk, then the rest.

    `open_data` is told whether it may have to download.
    """
    own_turn = 0 if world.is_main else 1 if world.local_rank == 0 else 2
    for turn in range(3):
        if turn == own_turn:
            opened = open_data(turn < 2)
        world.barrier()
    return opened
