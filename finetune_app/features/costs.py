"""Whether a GPU gains from a trunk cache, or computes the trunk faster than its host can read."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from finetune_app.models.mapped import structural_copy
from finetune_app.models.network import Cut, Network
from finetune_app.runtime.hardware import cache_bytes
from finetune_app.runtime.world import World

# Round figures, not timings, so that one command always decides the same on one kind of machine.
_READ_BYTES_PER_SECOND = 3e9  # by one thread, from the page cache into pinned memory
_OPERATIONS_PER_PROCESSOR_SECOND = 1e12  # by one of a GPU's multiprocessors, in 16 bits
_PROCESSORS_IF_UNKNOWN = 100


@dataclass(frozen=True)
class GpuCosts:
    """The room and the speed of the weakest GPU among the ranks, for one model."""

    backbone: nn.Module
    cache_bytes: float
    operations_per_second: float

    def favour_computing(self, cut: Cut, size: int) -> bool:
        """Whether a phase is faster without its `size` bytes of activations at this cut."""
        if size <= self.cache_bytes:  # they stay on the GPU
            return False
        beyond_an_image = cut.elements * torch.float32.itemsize - cut.image.numel()
        reading = beyond_an_image / _READ_BYTES_PER_SECOND
        return reading > self._operations_below(cut) / self.operations_per_second

    def _operations_below(self, cut: Cut) -> int:
        trunk = Network(structural_copy(self.backbone)).requires_grad_(False).eval()
        trunk.stop = cut
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            trunk(torch.zeros_like(cut.image, device="cpu"))
        return counter.get_total_flops()


def gpu_costs(backbone: nn.Module, world: World) -> GpuCosts | None:
    """None on CPUs. Call on every rank."""
    if world.device.type == "cpu":
        return None
    processors = _PROCESSORS_IF_UNKNOWN
    if world.device.type == "cuda":
        processors = torch.cuda.get_device_properties(world.device).multi_processor_count
    speed = min(world.gather(processors)) * _OPERATIONS_PER_PROCESSOR_SECOND
    return GpuCosts(backbone, min(world.gather(cache_bytes(world.device))), speed)
