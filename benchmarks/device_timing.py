"""Time finetune-app's steps on one GPU beside a bare loop's, a CUDA graph's and timm's."""

import gc
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import timm
import torch
from bare_loop import CLASSES, as_cuda_graph, bare_step
from PIL import Image
from timm.data import ImageDataset, create_loader
from timm.loss import LabelSmoothingCrossEntropy
from timm.optim import create_optimizer_v2
from torch import nn

from finetune_app.cli.compose import compose
from finetune_app.core import hardware
from finetune_app.core.config import Config
from finetune_app.core.world import World
from finetune_app.run.train import run_training
from finetune_app.training.step import TrainStep

Tick = Callable[[], None]


class Model(NamedTuple):
    name: str  # timm's
    top: str  # what a cached phase trains
    activations: tuple[int, ...]  # of one image, below that
    side: int = 224
    batch: int = 128  # a quarter of that on a GPU with less than 30 GB
    warm_up: int = 15
    timed: int = 40


MODELS = {
    "resnet": Model("resnet50", "layer4", (1024, 14, 14)),
    "vit": Model("vit_base_patch16_224", "blocks.9,blocks.10,blocks.11,norm", (197, 768)),
    "small": Model("resnet18", "layer4", (256, 8, 8), side=128, batch=32),  # bound by the host
}
SMALL_MODELS = {
    "resnet": Model("test_resnet", "layer4", (192, 2, 2), 32, 16, 1, 1),
    "vit": Model("test_vit", "blocks.3,blocks.4,blocks.5,norm", (5, 64), 32, 16, 1, 1),
    "small": Model("test_resnet", "layer4", (192, 2, 2), 32, 8, 1, 1),
}


class _Timed(BaseException):
    """Leaves a run whose validation and saving would only cost time."""


def time_against_other_loops(
    world: World, model: Model, cached: bool, folder: Path, photos: Path
) -> dict[str, float]:
    """Milliseconds a step. Only the bare loop has its batch ready. timm's has no cached form."""
    batch = model.batch // (1 if hardware.memory_bytes(world.device) > 30e9 else 4)
    _make_noise(photos, 5 * model.batch, model.side)
    thaw = f"{model.top},head" if cached else "all"
    words = [
        "data=folder",
        f"data.root={photos}",
        f"data.image_size={model.side}",
        f"data.batch_size={batch}",
        f"model.name={model.name}",
        "model.pretrained=false",
        f"thaw.phases=[{{thaw:[{thaw}],steps:1000}}]",
        f"cache.trunk={cached}",
        f"cache.dir={folder / 'cache'}",
        f"run.dir={folder / 'run'}",
        "train.validate_every_epochs=1000",
        "tracker=none",
    ]
    loops = {
        "ms": partial(_ours, compose(words), world),
        "bare_ms": partial(_bare, model, batch, cached, world),
    }
    if world.device.type == "cuda":
        loops["graph_ms"] = partial(_bare, model, batch, cached, world, graph=True)
    if not cached:
        loops["timm_ms"] = partial(_timms, model, batch, photos, world)
    figures = {name: 1000 * _seconds_a_step(model, world.device, loops[name]) for name in loops}
    figures["ratio"] = figures["ms"] / figures["bare_ms"]
    return {"batch": batch} | {key: round(value, 3) for key, value in figures.items()}


def _seconds_a_step(model: Model, device: torch.device, loop: Callable[[Tick], None]) -> float:
    """The loop calls its argument before each step. Only the two ends wait for the GPU."""
    steps = 0
    times = []

    def tick() -> None:
        nonlocal steps
        if steps in (model.warm_up, model.warm_up + model.timed):
            torch.get_device_module(device).synchronize()
            times.append(time.perf_counter())
        if len(times) == 2:
            raise _Timed
        steps += 1

    gc.collect()  # the model before this one
    with suppress(_Timed):
        loop(tick)
    return (times[1] - times[0]) / model.timed


def _ours(config: Config, world: World, tick: Tick) -> None:
    take_step = TrainStep.run

    def ticking(*arguments: object) -> object:
        tick()
        return take_step(*arguments)

    with mock.patch.object(TrainStep, "run", ticking):
        run_training(config, world)


def _bare(
    model: Model, batch: int, cached: bool, world: World, tick: Tick, graph: bool = False
) -> None:
    network = _network(model)
    shape = batch, *(model.activations if cached else (3, model.side, model.side))
    step = bare_step(_top_of(network) if cached else network, shape, "single", world, graph)
    take_step = as_cuda_graph(step) if graph else step
    while True:
        tick()
        take_step()


def _timms(model: Model, batch: int, photos: Path, world: World, tick: Tick) -> None:
    """Its loader decodes and augments in worker processes, as its train.py does."""
    network = _network(model).to(world.device, memory_format=torch.channels_last)
    optimizer = create_optimizer_v2(network, "adamw", 1e-4)
    criterion = LabelSmoothingCrossEntropy()
    loader = create_loader(
        ImageDataset(str(photos)),
        input_size=(3, model.side, model.side),
        batch_size=batch,
        is_training=True,
        device=world.device,
        num_workers=min(8, hardware.cores_per_rank(world) - 1),
        persistent_workers=hardware.cores_per_rank(world) > 1,
    )
    precision = hardware.choose_precision("auto", world)
    while True:
        for images, labels in loader:
            tick()
            with hardware.autocast(world.device, precision):
                logits = network(images.contiguous(memory_format=torch.channels_last))
                loss = criterion(logits, labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()


def _network(model: Model) -> nn.Module:
    size = {"img_size": model.side} if "vit" in model.name else {}
    return timm.create_model(model.name, num_classes=CLASSES, **size)


def _top_of(network: nn.Module) -> nn.Module:
    if hasattr(network, "layer4"):
        return nn.Sequential(network.layer4, network.global_pool, network.fc)
    return nn.Sequential(network.blocks[-3:], network.norm, _ClassToken(), network.head)


class _ClassToken(nn.Module):
    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return tokens[:, 0]


def _make_noise(root: Path, count: int, side: int) -> None:
    if root.exists():
        return
    random = np.random.default_rng(0)
    shape = (side * 8 // 7, side * 8 // 7, 3)
    for index in range(count):
        path = root / f"class{index % CLASSES}" / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 256, shape, np.uint8)).save(path)
