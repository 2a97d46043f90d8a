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
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from finetune_app.core.errors import UserError
from finetune_app.core.hardware import usable_gpus
from finetune_app.core.world import World

# Choose the network interface on which gloo listens when the ranks span several nodes.


_SIOCGIFADDR = 0x8915  # Linux's request for an interface's IPv4 address


def choose_gloo_interface(store: dist.Store, rank: int, size: int) -> None:
    """Gloo listens on what the host name resolves to, which on many machines is loopback.

    Such a node takes the interface that leads to the rendezvous instead. Call on every rank.
    """
    rendezvous = _outside_address(os.environ["MASTER_ADDR"])
    store.set(f"rendezvous/{rank}", rendezvous)
    if "GLOO_SOCKET_IFNAME" in os.environ or sys.platform != "linux":
        return
    if _outside_address(socket.gethostname()):
        return
    # On its own node the rendezvous resolves to loopback too, so ask how the others reach it.
    as_others_see_it = (store.get(f"rendezvous/{other}").decode() for other in range(size))
    rendezvous = rendezvous or next(filter(None, as_others_see_it), "")
    if rendezvous and (interface := interface_towards(rendezvous)):
        os.environ["GLOO_SOCKET_IFNAME"] = interface


def _outside_address(host: str) -> str:
    """The host's IPv4 address, or an empty string if it has none that another node could use."""
    try:
        address = socket.gethostbyname(host)
    except OSError:
        return ""
    return "" if ipaddress.ip_address(address).is_loopback else address


def interface_towards(address: str) -> str | None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address, int(os.environ["MASTER_PORT"])))  # finds the route, sends nothing
        own = socket.inet_aton(probe.getsockname()[0])
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # an interface without an address
                if (
                    fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", name.encode()))[20:24]
                    == own
                ):
                    return name
    return None


# Join the ranks that torchrun started, and end them all when one fails.


# One node may decode a large data set while another, which has it cached, waits.
_CONTROL_TIMEOUT = timedelta(hours=12)
# Long enough for the rank that failed to print and for rank 0 to close the run's records.
_FAILURE_GRACE_SECONDS = 10
_POLL_SECONDS = 1.0


def join_world() -> World:
    """Call once per process: making the process group a second time hangs."""
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    device = _own_device(local_rank, local_size)
    if "RANK" not in os.environ:
        return World(device=device)

    shared, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(f"finetune-app/{os.environ.get('TORCHELASTIC_RUN_ID')}", shared)
    attempt = _agree_on_attempt(store, rank, size)
    own_keys = dist.PrefixStore(attempt, store)
    if size > local_size:
        choose_gloo_interface(own_keys, rank, size)
    start_process_group(device, own_keys, rank, size)
    control = dist.new_group(backend="gloo", timeout=_CONTROL_TIMEOUT)
    assert isinstance(control, dist.ProcessGroup)
    world = World(rank, size, local_rank, local_size, device, control, store, attempt)
    if size > 1:
        _watch_for_failure(world)
    return world


def start_process_group(device: torch.device, store: dist.Store, rank: int, size: int) -> None:
    backend = dist.Backend.default_device_backend_map.get(device.type, "gloo")
    bound = device if backend == "nccl" else None
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, device_id=bound)


def _own_device(local_rank: int, local_size: int) -> torch.device:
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
    """A key prefix that only this start of the ranks uses.

    After a restart the store still holds the dead ranks' addresses. TORCHELASTIC_RESTART_COUNT
    cannot set the attempts apart, because each node counts only its own failures.
    """
    token = uuid.uuid4().hex
    if rank > 0:
        store.set(f"hello/{rank}", token)
        attempt = store.get(f"reply/{token}").decode()
        store.add(f"joined/{attempt}", 1)
        return attempt
    while store.add(f"joined/{token}", 0) < size - 1:
        for other in range(1, size):
            store.set(f"reply/{store.get(f'hello/{other}').decode()}", token)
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
