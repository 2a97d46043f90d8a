"""Join the ranks that torchrun started, and end them all when one fails."""

import atexit
import os
import threading
import time
import uuid
from datetime import timedelta

import torch
import torch.distributed as dist

from finetune_app.runtime.errors import UserError
from finetune_app.runtime.hardware import usable_gpus
from finetune_app.runtime.network import choose_gloo_interface
from finetune_app.runtime.world import World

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
