"""What follows from the machine: the device, precision, threads, memory, and copies to a GPU."""

import ctypes
import errno
import math
import os
import platform
import random
import resource
import shutil
import sys
import sysconfig
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import joblib
import numpy as np
import torch

from finetune_app.core.errors import UserError
from finetune_app.core.world import World, require_kernels, usable_gpus

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

_GENERATORS_LOCK = threading.RLock()
# Images this small shrink to a feature map of one pixel, on which oneDNN's bf16 convolutions can
# give wrong gradients.
_MAX_SIDE_UNSAFE_IN_CPU_BF16 = 32
# ResNet-50, ConvNeXt-T and ViT-S lie below, and their memory is rarely what runs out.
_MAX_SMALL_MODEL_PARAMETERS = 30_000_000
# The parameters of glibc's `mallopt`, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4
_CONTAINER_MEMORY_LIMITS = (
    "/sys/fs/cgroup/memory.max",  # cgroup v2
    "/sys/fs/cgroup/memory/memory.limit_in_bytes",  # cgroup v1
)
_OUT_OF_MEMORY_PHRASES = (
    "out of memory",
    "can't allocate memory",
    "cannot allocate memory",
    "not enough memory",
    "bad_alloc",
    "status_alloc_failed",
)

Item = TypeVar("Item")
Result = TypeVar("Result")


# The device and its settings


def inference_device() -> torch.device:
    """A GPU that is set up, if there is one."""
    if not usable_gpus():
        return torch.device("cpu")
    require_kernels()
    avoid_missing_compiler()
    return torch.device("cuda")


def tune(world: World, threads: int | None) -> None:
    """Set up this rank's threads and GPU for a run."""
    cores = cores_per_rank(world)
    if threads:
        torch.set_num_threads(threads)
    elif world.local_size > 1 and torch.get_num_threads() == 1:
        # torchrun sets one thread a rank, which leaves most cores of a CPU job idle.
        torch.set_num_threads(cores)
    else:
        torch.set_num_threads(min(torch.get_num_threads(), cores))
    if world.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(world.device)  # of a sweep's earlier jobs
        tune_gpu()


def cores_per_rank(world: World) -> int:
    """A container sees all of the machine's cores, but joblib also reads its CPU quota."""
    return max(1, int(joblib.cpu_count()) // (world.ranks_sharing_cores or world.local_size))


def decoding_threads(workers: int | None, world: World) -> int:
    """What `data.workers` comes to on this rank."""
    return workers or cores_per_rank(world)


def tune_gpu() -> None:
    """For a process of our own. In the user's, TF32 stays as they have set it."""
    # cudnn.benchmark stays off. On an H100 it took 24 s to tune a step of MobileNetV3, for no gain.
    # Mixed precision has no use for TF32, and whatever runs in fp32 needs all of its digits.
    torch.backends.cudnn.allow_tf32 = False
    avoid_missing_compiler()


def avoid_missing_compiler() -> None:
    """torch 2.14 sends some shapes of bmm to Triton, which builds a C extension on first use."""
    python_native = getattr(torch.backends, "python_native", None)
    if python_native and not _can_build_extensions():
        python_native.triton.enabled = False


def _can_build_extensions() -> bool:
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return bool(compiler) and Path(sysconfig.get_path("include"), "Python.h").exists()


def seed_everything(seed: int, device: torch.device) -> None:
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002 - a user's module may draw from the global generator
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


@contextmanager
def seeded(key: Sequence[int], device: torch.device) -> Iterator[None]:
    """What the block draws from the global generators follows from these numbers alone.

    One thread at a time, as the feed augments the next batch while a step draws its dropout.
    """
    with _GENERATORS_LOCK:
        seed_everything(int(np.random.SeedSequence(key).generate_state(1)[0]), device)
        yield


# Precision


def choose_precision(wanted: str, world: World, side: float = math.inf) -> str:
    """Resolve `precision=auto`. `side` is the training images' shorter one, where it is known."""
    on_gpu = world.device.type != "cpu"
    if wanted == "fp16" and not on_gpu:
        raise UserError("precision=fp16 needs a GPU. On a CPU use bf16 or fp32.")
    if wanted != "auto":
        return wanted
    if not on_gpu and side <= _MAX_SIDE_UNSAFE_IN_CPU_BF16:
        return "fp32"
    if all(world.gather(_has_fast_bf16(world.device))):
        return "bf16"
    return "fp16" if on_gpu else "fp32"


def _has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def scoring_precision(precision: str, device: torch.device) -> str:
    """fp32 scores the model exactly as it ships, but is several times slower on a GPU."""
    return "fp32" if device.type == "cpu" else precision


def autocast(device: torch.device, precision: str) -> torch.autocast:
    if precision == "fp32":
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, PRECISIONS[precision])


# Memory


def tune_allocator(parameters: int) -> None:
    """Trade memory for speed with a small model, and speed for memory with a large one."""
    if platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    if parameters <= _MAX_SMALL_MODEL_PARAMETERS:
        # By default glibc unmaps each large tensor, and every step faults the pages in again.
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)
    else:
        # By default it also learns to keep blocks of up to 32 MB, and shards then pin the gaps.
        mallopt(_M_MMAP_MAX, 1 << 16)
        mallopt(_M_MMAP_THRESHOLD, 1 << 20)
        mallopt(_M_TRIM_THRESHOLD, 1 << 24)


def count_parameters(module: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def memory_bytes(device: torch.device) -> int:
    """All of a GPU's memory, or this rank's share of its node's or container's."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for limit_file in _CONTAINER_MEMORY_LIMITS:
        with suppress(OSError, ValueError):  # no such file, or "max"
            total = min(total, int(Path(limit_file).read_text()))
    return total // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return memory_bytes(device)
    free, _ = torch.cuda.mem_get_info(device)
    reserved_but_unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return free + reserved_but_unused


def spare_bytes(device: torch.device) -> float:
    """What one optimisation may take for speed. The model's activations need most of the rest."""
    return memory_bytes(device) / 8


def cache_bytes(device: torch.device) -> float:
    """What a cache may take now, beside the model and other programs. Ranks may differ in it."""
    return min(spare_bytes(device), free_bytes(device) / 4)


def peak_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024  # Linux counts in KiB


def is_out_of_memory(error: BaseException) -> bool:
    """Only torch's CUDA allocator has an error type for it; other sources just say so."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    if isinstance(error, RuntimeError):
        message = str(error).lower()
        if any(phrase in message for phrase in _OUT_OF_MEMORY_PHRASES):
            return True
    return error.__cause__ is not None and is_out_of_memory(error.__cause__)


# Copies to and from a GPU, for which the host waits as seldom as it can
#
# torch keeps freed pinned memory, and hands a block out again once its last copy has ended. So the
# same few buffers go round, and nobody has to wait for one.


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Never waits. Do not change a pinned tensor afterwards: its copy may still be under way."""
    if not tensor.is_cpu or device.type == "cpu":
        return tensor.to(device)
    return tensor.pin_memory().to(device, non_blocking=True)


def to_device_early(pinned: torch.Tensor, device: torch.device) -> torch.Tensor:
    """As `to_device`, but the copy starts at once, beside the work that is already queued."""
    device_module = torch.get_device_module(device)
    copy_stream = _copy_stream(device)
    with device_module.stream(copy_stream):
        copy = pinned.to(device, non_blocking=True)
    compute_stream = device_module.current_stream(device)
    compute_stream.wait_stream(copy_stream)
    copy.record_stream(compute_stream)  # or its memory could be handed out while still in use
    return copy


@cache
def _copy_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream(device)


def to_host(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Copies in host memory, for one wait however many there are."""
    copies = {
        name: tensor.to("cpu", non_blocking=True, copy=True) for name, tensor in tensors.items()
    }
    devices = {tensor.device for tensor in tensors.values() if not tensor.is_cpu}
    for device in devices:
        torch.get_device_module(device).current_stream(device).synchronize()
    return copies


def batches_of(
    read: Callable[[Item], Result], items: Iterable[Item], device: torch.device, decodes: bool
) -> Iterator[Result]:
    """Read ahead of the model, unless a CPU only copies stored rows, which needs no idle core."""
    if device.type == "cpu" and not decodes:
        return map(read, items)
    return prefetched(read, items, device)


def prefetched(
    make: Callable[[Item], Result], items: Iterable[Item], device: torch.device
) -> Generator[Result, None, None]:
    """As `map`, with a thread that makes the next result while the caller uses this one."""

    def enter_device() -> None:
        # A new thread starts on GPU 0, where pinning memory would open a context for each rank.
        if device.type != "cpu":
            torch.get_device_module(device).set_device(device)

    with ThreadPoolExecutor(1, initializer=enter_device) as executor:
        current = None
        for item in items:
            upcoming = executor.submit(make, item)
            if current is not None:
                yield current.result()
            current = upcoming
        if current is not None:
            yield current.result()
