"""A training step as a careful PyTorch user would write it, with its batch ready on the device."""

from collections.abc import Callable

import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.fsdp.wrap import CustomPolicy
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from finetune_app.core import hardware
from finetune_app.core.world import World

CLASSES = 10


def bare_step(
    model: nn.Module,
    input_shape: tuple[int, ...],
    engine: str,
    world: World,
    capturable: bool = False,
) -> Callable[[], None]:
    """With autocast, channels-last tensors and fused AdamW."""
    model = model.to(world.device)
    units = [child for child in model.children() if list(child.parameters())]
    if engine == "fsdp1":
        policy = CustomPolicy(lambda module: module in units)
        model = fsdp.FullyShardedDataParallel(
            model, auto_wrap_policy=policy, device_id=world.device, use_orig_params=True
        )
    elif engine == "fsdp2":
        for unit in (*units, model):
            fsdp.fully_shard(unit)
    else:
        model = model.to(memory_format=torch.channels_last)
        if engine == "ddp":
            model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True, capturable=capturable)
    inputs = torch.randn(input_shape, device=world.device)
    if inputs.ndim == 4:
        inputs = inputs.contiguous(memory_format=torch.channels_last)
    labels = torch.randint(CLASSES, (len(inputs),), device=world.device)
    precision = hardware.choose_precision("auto", world)

    def step() -> None:
        with hardware.autocast(world.device, precision):
            loss = functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def as_cuda_graph(step: Callable[[], None]) -> Callable[[], None]:
    """The step's kernels, recorded once and launched by one call: what the GPU alone needs."""
    side_stream = torch.cuda.Stream()
    side_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side_stream):
        for _ in range(3):  # cuDNN's tuning and the optimizer's state cannot be recorded
            step()
    torch.cuda.current_stream().wait_stream(side_stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay
