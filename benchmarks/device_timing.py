"""Time finetune-app's steps against a bare loop's on one GPU, for device_check.py."""

import gc
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import timm
import torch
from bare_loop import CLASSES, bare_step
from PIL import Image
from torch import nn

from finetune_app.config import Config, ModelConfig, PhaseConfig
from finetune_app.run.train import run_training
from finetune_app.runtime import hardware
from finetune_app.runtime.launch import join_world
from finetune_app.runtime.world import World
from finetune_app.training.step import TrainStep

# timm's name, what a cached phase trains, and the shape of one image's activations below that.
MODELS = {
    "resnet50": ("resnet50", ["layer4", "head"], (1024, 14, 14)),
    "vit_base": ("vit_base_patch16_224", ["blocks.9", "blocks.1?", "norm", "head"], (197, 768)),
}
IMAGES, WARM_UP, TIMED = 640, 15, 40


class _Timed(BaseException):
    """Leaves a run whose validation and saving would only cost time."""


def plain_config(
    photos: Path, folder: Path, model: ModelConfig, phase: PhaseConfig, size: int, batch: int
) -> Config:
    """Made without Hydra, which a machine that is only borrowed may lack."""
    config = Config(model=model, optim={"_target_": "torch.optim.AdamW", "lr": 1e-4})
    return config.with_values(
        {"run.dir": str(folder), "cache.dir": str(folder.parent / "cache"), "tracker.name": "none"}
        | {"data.source": "folder", "data.root": str(photos), "thaw.phases": [phase]}
        | {"data.image_size": size, "data.batch_size": batch}
    )


def time_against_bare_loop(model: str, cached: bool, folder: Path) -> dict[str, float]:
    """Milliseconds a step. Ours includes reading and augmenting each batch."""
    world, (name, top, activations) = join_world(), MODELS[model]
    batch = 128 if hardware.memory_bytes(world.device) > 30e9 else 32
    phase = PhaseConfig(thaw=top if cached else ["all"], steps=10 * (WARM_UP + TIMED))
    run, start = folder / f"{model}-{cached}", ModelConfig(name=name, pretrained=False)
    config = plain_config(_noise_photos(folder / "noise"), run, start, phase, 224, batch)
    config = config.with_values({"cache.trunk": str(cached), "train.validate_every_epochs": 1000})
    ours = _seconds_a_step(world.device, lambda tick: _train(config, world, tick))

    network = timm.create_model(name, num_classes=CLASSES)
    shape = (batch, *(activations if cached else (3, 224, 224)))
    step = bare_step(_top_of(network) if cached else network, shape, "single", world)

    def loop(tick: Callable[[], None]) -> None:
        while True:
            tick()
            step()

    bare = _seconds_a_step(world.device, loop)
    figures = {"ms": ours * 1000, "bare_ms": bare * 1000, "ratio": ours / bare}
    return {"batch": batch} | {key: round(value, 3) for key, value in figures.items()}


def _seconds_a_step(device: torch.device, loop: Callable[[Callable[[], None]], None]) -> float:
    """The loop calls its argument before each step. Only the two ends wait for the GPU."""
    steps, times = 0, []

    def tick() -> None:
        nonlocal steps
        if steps in (WARM_UP, WARM_UP + TIMED):
            torch.get_device_module(device).synchronize()
            times.append(time.perf_counter())
        if len(times) == 2:
            raise _Timed
        steps += 1

    gc.collect()  # the model before this one
    with suppress(_Timed):
        loop(tick)
    return (times[1] - times[0]) / TIMED


def _train(config: Config, world: World, tick: Callable[[], None]) -> None:
    take_step = TrainStep.run

    def ticking(*arguments: object) -> object:
        tick()
        return take_step(*arguments)

    with mock.patch.object(TrainStep, "run", ticking):
        run_training(config, world)


def _top_of(network: nn.Module) -> nn.Module:
    if hasattr(network, "layer4"):
        return nn.Sequential(network.layer4, network.global_pool, network.fc)
    return nn.Sequential(network.blocks[9:], network.norm, _ClassToken(), network.head)


class _ClassToken(nn.Module):
    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return tokens[:, 0]


def _noise_photos(root: Path) -> Path:
    random = np.random.default_rng(0)
    for index in range(0 if root.exists() else IMAGES):
        path = root / f"class{index % CLASSES}" / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 256, (256, 256, 3), np.uint8)).save(path)
    return root
