"""Join the ranks that torchrun started, and end them all when one fails."""

import atexit
import fcntl
import ipaddress
import os
import socket
import struct
import sys
import threading
import time
import uuid
from datetime import timedelta

import torch
import torch.distributed as dist

from finetune_app.core.errors import UserError
from finetune_app.core.hardware import usable_gpus
from finetune_app.core.world import World

# One node may decode a large data set while another, which has it cached, waits.
_CONTROL_TIMEOUT = timedelta(hours=12)
# Long enough for the rank that failed to print and for rank 0 to close the run's records.
_FAILURE_GRACE_SECONDS = 10
_POLL_SECONDS = 1.0
# Linux's request for an interface's IPv4 address, and where its `struct ifreq` has the answer.
_SIOCGIFADDR = 0x8915
_IFREQ_ADDRESS = slice(20, 24)


def join_world() -> World:
    """Call once per process: making the process group a second time hangs."""
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    device = _device_of_rank(local_rank, local_size)
    if "RANK" not in os.environ:
        return World(device=device)

    torchrun_store, rank, size = next(dist.rendezvous("env://"))
    run_id = os.environ.get("TORCHELASTIC_RUN_ID")
    store = dist.PrefixStore(f"finetune-app/{run_id}", torchrun_store)
    attempt = _agree_on_attempt(store, rank, size)
    attempt_store = dist.PrefixStore(attempt, store)
    if size > local_size:
        choose_gloo_interface(attempt_store, rank, size)
    start_process_group(device, attempt_store, rank, size)
    control = dist.new_group(backend="gloo", timeout=_CONTROL_TIMEOUT)
    assert isinstance(control, dist.ProcessGroup)

    world = World(rank, size, local_rank, local_size, device, control, store, attempt)
    if size > 1:
        _watch_for_failure(world)
    return world


def start_process_group(device: torch.device, store: dist.Store, rank: int, size: int) -> None:
    backend = dist.Backend.default_device_backend_map.get(device.type, "gloo")
    device_id = device if backend == "nccl" else None
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, device_id=device_id)


def _device_of_rank(local_rank: int, local_size: int) -> torch.device:
    gpus = usable_gpus()
    if not gpus:
        return torch.device("cpu")
    if local_size > gpus:
        raise UserError(
            f"{local_size} processes cannot share {gpus} GPU(s). Use "
            "--nproc-per-node gpu, or set CUDA_VISIBLE_DEVICES= to train on the CPU."
        )
    torch.cuda.set_device(local_rank)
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
