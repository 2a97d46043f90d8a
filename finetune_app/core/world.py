"""The ranks: joining them, the few collectives that we need, and ending all when one fails."""

import atexit
import fcntl
import ipaddress
import json
import os
import signal
import socket
import struct
import sys
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from finetune_app.core.errors import UserError, as_user_error, counted, first_line
from finetune_app.core.launchers import LaunchedTask, launched_task
from finetune_app.core.terminal import printable, show_failure

T = TypeVar("T")

# One node may decode a large data set while another, which has it cached, waits.
_CONTROL_TIMEOUT = timedelta(hours=12)
# Long enough for the rank that failed to print and for rank 0 to close the run's records.
_FAILURE_GRACE_SECONDS = 10
_POLL_SECONDS = 1.0
# Linux's request for an interface's IPv4 address, and where its `struct ifreq` has the answer.
_SIOCGIFADDR = 0x8915
_IFREQ_ADDRESS = slice(20, 24)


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
    # Where a launcher has bound tasks to cores. Default: all of the node's ranks.
    ranks_sharing_cores: int | None = None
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


def join_world(gpu: int = 0) -> World:
    """Call once per process: making the process group a second time hangs.

    `gpu` is for a lone process, and wraps around, so that jobs side by side spread over the GPUs.
    """
    if task := launched_task():
        return _join_tasks(task)
    if "RANK" not in os.environ:
        return World(device=_device_of_rank(gpu % max(1, usable_gpus()), 1))

    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    device = _device_of_rank(local_rank, local_size)
    torchrun_store, rank, size = next(dist.rendezvous("env://"))
    run_id = os.environ.get("TORCHELASTIC_RUN_ID")
    store = dist.PrefixStore(f"finetune-app/{run_id}", torchrun_store)
    return _connected(World(rank, size, local_rank, local_size, device, store=store))


def _join_tasks(task: LaunchedTask) -> World:
    """Tasks of srun or mpirun first tell each other their node, GPUs and cores.

    Launchers number tasks in several orders, and may give each task its own GPUs and cores.
    """
    os.environ.update(task.meeting_point())
    address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
    advice = "Set MASTER_ADDR and MASTER_PORT, or start the ranks with torchrun."
    with as_user_error(f"The tasks cannot meet at {address}", dist.DistError, advice=advice):
        tcp_store, _, _ = next(dist.rendezvous("env://", task.number, task.count))
    store = dist.PrefixStore(f"finetune-app/{task.job}", tcp_store)

    gpus = [str(torch.cuda.get_device_properties(index).uuid) for index in range(usable_gpus())]
    cores = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []
    place = {"node": socket.gethostname(), "gpus": gpus, "cores": cores}
    store.set(f"place/{task.number}", json.dumps(place))
    places = [json.loads(store.get(f"place/{number}")) for number in range(task.count)]

    def sharing(resource: str) -> list[int]:
        """The tasks on this node that have the same."""
        return [
            number
            for number, other in enumerate(places)
            if other["node"] == place["node"] and other[resource] == place[resource]
        ]

    nodes = [other["node"] for other in places]
    by_node = sorted(range(task.count), key=lambda number: nodes.index(nodes[number]))
    neighbours = sharing("node")
    os.environ["LOCAL_WORLD_SIZE"] = str(len(neighbours))  # for each rank's share of the memory
    world = World(
        rank=by_node.index(task.number),  # a node's ranks must be consecutive
        size=task.count,
        local_rank=neighbours.index(task.number),
        local_size=len(neighbours),
        device=_device_of_rank(sharing("gpus").index(task.number), len(sharing("gpus"))),
        store=store,
        ranks_sharing_cores=len(sharing("cores")),
    )
    return _connected(world)


def _connected(world: World) -> World:
    """With its process groups."""
    store = world.store
    rank = world.rank
    size = world.size
    attempt = _agree_on_attempt(store, rank, size)
    attempt_store = dist.PrefixStore(attempt, store)
    if size > world.local_size:
        choose_gloo_interface(attempt_store, rank, size)
    start_process_group(world.device, attempt_store, rank, size)
    control = dist.new_group(backend="gloo", timeout=_CONTROL_TIMEOUT)
    assert isinstance(control, dist.ProcessGroup)

    world = replace(world, control=control, attempt=attempt)
    if size > 1:
        _watch_for_failure(world)
    return world


def start_process_group(device: torch.device, store: dist.Store, rank: int, size: int) -> None:
    backend = dist.Backend.default_device_backend_map.get(device.type, "gloo")
    device_id = device if backend == "nccl" else None
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, device_id=device_id)


def usable_gpus() -> int:
    """GPUs that are visible but do not work are an error: the CPU would be far too slow."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        is_available = torch.cuda.is_available()
        visible = torch.cuda.device_count()
    if visible and not is_available:
        reason = f" {first_line(Warning(caught[0].message))}" if caught else ""
        raise UserError(
            f"{counted(visible, 'GPU', 'are')} visible, but torch cannot use them.{reason}\n"
            f"Update the NVIDIA driver to one for CUDA {torch.version.cuda}, install a torch that "
            "is built for your driver, or set CUDA_VISIBLE_DEVICES= to run on the CPU."
        )
    return visible


def require_kernels() -> None:
    """A GPU that is too old or too new for this torch fails at its first kernel."""
    try:
        with warnings.catch_warnings(action="ignore"):  # torch's own, which says the same at length
            torch.ones(1, device="cuda").item()
    except RuntimeError as error:
        if "out of memory" in str(error):
            raise
        major, minor = torch.cuda.get_device_capability()
        raise UserError(
            f"torch {torch.__version__} cannot run on this {torch.cuda.get_device_name()} "
            f"(sm_{major}{minor}): {first_line(error)}\n"
            f"It has kernels for {', '.join(torch.cuda.get_arch_list())}. Install a torch that is "
            "built for this GPU, or set CUDA_VISIBLE_DEVICES= to run on the CPU."
        ) from error


def _device_of_rank(local_rank: int, local_size: int) -> torch.device:
    gpus = usable_gpus()
    if not gpus:
        return torch.device("cpu")
    if local_size > gpus:
        raise UserError(
            f"{local_size} processes cannot share {counted(gpus, 'GPU')}. Start one for each GPU, "
            "as with --nproc-per-node gpu, or set CUDA_VISIBLE_DEVICES= to train on the CPU."
        )
    torch.cuda.set_device(local_rank)
    require_kernels()
    return torch.device("cuda", local_rank)


def _agree_on_attempt(store: dist.Store, rank: int, size: int) -> str:
    """A key prefix that only this start of the ranks uses: a fresh token of rank 0's.

    After a restart the store still holds the dead ranks' addresses. TORCHELASTIC_RESTART_COUNT
    cannot set the attempts apart, because each node counts only its own failures.
    """
    token = uuid.uuid4().hex
    if rank > 0:
        # The reply's key holds this process's own token, so it cannot be an earlier attempt's.
        store.set(f"hello/{rank}", token)
        attempt = store.get(f"reply/{token}").decode()
        store.add(f"joined/{attempt}", 1)
        return attempt
    # A greeting may still be a dead rank's, so rank 0 keeps replying until all have joined.
    while store.add(f"joined/{token}", 0) < size - 1:
        for other_rank in range(1, size):
            other_token = store.get(f"hello/{other_rank}").decode()
            store.set(f"reply/{other_token}", token)
        time.sleep(0.01)
    return token


def _watch_for_failure(world: World) -> None:
    """A rank that is blocked in a collective with a failed one would otherwise wait for hours."""
    polling = threading.Lock()

    def has_failed() -> bool:
        with polling:
            return world.has_failed()

    def watch() -> None:
        try:
            while not has_failed():
                time.sleep(_POLL_SECONDS)
        except dist.DistError:
            return
        time.sleep(_FAILURE_GRACE_SECONDS)
        os._exit(1)

    # A thread that is inside torch's C++ when the interpreter exits aborts the process.
    atexit.register(polling.acquire, timeout=_FAILURE_GRACE_SECONDS)
    threading.Thread(target=watch, daemon=True).start()


def choose_gloo_interface(store: dist.Store, rank: int, size: int) -> None:
    """Make gloo listen where the other nodes can reach it. Call on every rank.

    Gloo listens on what the host name resolves to, which on many machines is loopback. Such a
    node takes the interface that leads to the rendezvous instead.
    """
    rendezvous = _external_address(os.environ["MASTER_ADDR"])
    store.set(f"rendezvous/{rank}", rendezvous)
    if "GLOO_SOCKET_IFNAME" in os.environ or sys.platform != "linux":
        return
    if _external_address(socket.gethostname()):
        return
    # On its own node the rendezvous resolves to loopback too, so ask how the others reach it.
    for other_rank in range(size):
        if not rendezvous:
            rendezvous = store.get(f"rendezvous/{other_rank}").decode()
    if not rendezvous:
        return
    if interface := interface_towards(rendezvous):
        os.environ["GLOO_SOCKET_IFNAME"] = interface


def _external_address(host: str) -> str:
    """The host's IPv4 address, or an empty string if it has none that another node could use."""
    try:
        address = socket.gethostbyname(host)
    except OSError:
        return ""
    return "" if ipaddress.ip_address(address).is_loopback else address


def interface_towards(address: str) -> str | None:
    """The name of the network interface through which this node reaches the address."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address, int(os.environ["MASTER_PORT"])))  # finds the route, sends nothing
        source_address = socket.inet_aton(probe.getsockname()[0])
        for _, name in socket.if_nameindex():
            try:
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", name.encode()))
            except OSError:  # an interface without an address
                continue
            if reply[_IFREQ_ADDRESS] == source_address:
                return name
    return None
