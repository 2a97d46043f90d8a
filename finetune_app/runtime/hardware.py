"""Settings that follow from the machine: precision, threads and the allocator."""

import ctypes
import os
import platform
import resource
import sys

import torch

from finetune_app.runtime.errors import UserError
from finetune_app.runtime.world import World

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def choose_precision(wanted: str, world: World) -> str:
    on_gpu = world.device.type == "cuda"
    if wanted == "fp16" and not on_gpu:
        raise UserError("precision=fp16 needs a GPU. On a CPU use bf16 or fp32.")
    if wanted != "auto":
        return wanted
    if all(world.gather(_has_fast_bf16(world.device))):
        return "bf16"
    return "fp16" if on_gpu else "fp32"


def _has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def autocast(device: torch.device, precision: str) -> torch.autocast:
    enabled = precision != "fp32"
    return torch.autocast(device.type, PRECISIONS[precision] if enabled else None, enabled)


def cores_per_rank(world: World) -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(1, cores // world.local_size)


def tune(world: World, threads: int | None) -> None:
    # torchrun sets one thread a rank, which leaves most cores of a CPU job idle.
    if threads or (world.local_size > 1 and torch.get_num_threads() == 1):
        torch.set_num_threads(threads or cores_per_rank(world))
    if world.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(world.device)  # of a sweep's earlier jobs
    if platform.libc_ver()[0] == "glibc":
        # By default glibc unmaps each large tensor, and every step faults the pages in again.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def peak_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
