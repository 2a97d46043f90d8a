"""Join the ranks that torchrun started, and end them all when one fails."""

import os
import threading
import time
import uuid
from datetime import timedelta

import torch
import torch.distributed as dist

from finetune_app.runtime.errors import UserError
from finetune_app.runtime.world import World

# One node may decode a large data set while another, which has it cached, waits.
_CONTROL_TIMEOUT = timedelta(hours=12)
# Long enough for the rank that failed to print and for rank 0 to close the run's records.
_FAILURE_GRACE_SECONDS = 10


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
    start_process_group(device, dist.PrefixStore(attempt, store), rank, size)
    control = dist.new_group(backend="gloo", timeout=_CONTROL_TIMEOUT)
    assert isinstance(control, dist.ProcessGroup)
    world = World(rank, size, local_rank, local_size, device, control, store, attempt)
    if size > 1:
        threading.Thread(target=_end_after_failure, args=(world,), daemon=True).start()
    return world


def start_process_group(device: torch.device, store: dist.Store, rank: int, size: int) -> None:
    if device.type == "cuda":
        dist.init_process_group("nccl", store=store, rank=rank, world_size=size, device_id=device)
    else:
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)


def _own_device(local_rank: int, local_size: int) -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if local_size > torch.cuda.device_count():
        raise UserError(
            f"{local_size} processes cannot share {torch.cuda.device_count()} GPU(s). Use "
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


def _end_after_failure(world: World) -> None:
    """A rank that is blocked in a collective with a failed one would otherwise wait for hours."""
    try:
        while not world.has_failed():
            time.sleep(1)
    except dist.DistError:
        return
    time.sleep(_FAILURE_GRACE_SECONDS)
    os._exit(1)
