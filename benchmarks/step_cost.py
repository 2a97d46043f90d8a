"""A fully thawed step of finetune-app against a bare PyTorch loop's, on the same engine.

python benchmarks/step_cost.py DATA single
torchrun --standalone --nproc-per-node 2 benchmarks/step_cost.py DATA ddp fsdp1 fsdp2

The two take turns step by step, so that a machine's changing speed meets both alike. The bare
loop has its batch ready; finetune-app's step includes reading and augmenting one.
"""

import argparse
import contextlib
import io
import itertools
import tempfile
import time
from collections.abc import Callable
from statistics import median
from unittest import mock

import timm
import torch
from finetune_app.training.journal import Journal
from torch.distributed import fsdp
from torch.distributed.fsdp.wrap import CustomPolicy
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from finetune_app.cli.composing import compose
from finetune_app.run.train import run_training
from finetune_app.runtime import hardware
from finetune_app.runtime.launch import join_world
from finetune_app.runtime.world import World

IMAGE_SIZE, BATCH_SIZE, WARM_UP = 128, 32, 4


def bare_step(engine: str, world: World) -> Callable[[], None]:
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10).to(world.device)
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
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    images = torch.randn(BATCH_SIZE // world.size, 3, IMAGE_SIZE, IMAGE_SIZE, device=world.device)
    images = images.contiguous(memory_format=torch.channels_last)
    labels = torch.randint(10, (len(images),), device=world.device)
    precision = hardware.choose_precision("auto", world)

    def step() -> None:
        with hardware.autocast(world.device, precision):
            loss = functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def step_seconds(
    data: str, engine: str, seed: int, steps: int, world: World
) -> tuple[float, float]:
    """The median step of finetune-app, and of the bare loop."""
    bare, record_step, marks = bare_step(engine, world), Journal.step, []

    def mark() -> None:
        if world.device.type == "cuda":
            torch.cuda.synchronize()
        marks.append(time.perf_counter())

    def then_a_bare_step(*arguments: object) -> None:
        record_step(*arguments)
        mark()
        bare()
        mark()

    with (
        tempfile.TemporaryDirectory() as own,
        mock.patch.object(Journal, "step", then_a_bare_step),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        overrides = [
            *("+experiment=folder", f"data.root={data}", f"data.image_size={IMAGE_SIZE}"),
            *(f"engine={engine}", f"seed={seed}", f"data.batch_size={BATCH_SIZE}", "tracker=none"),
            *(f"thaw.phases=[{{thaw:[all],steps:{steps}}}]", "train.update_batchnorm=thawed"),
            f"run.dir={world.on_main(lambda: own)}",
        ]
        run_training(compose(overrides), world)
    turns = [later - earlier for earlier, later in itertools.pairwise(marks)][2 * WARM_UP :]
    return median(turns[1::2]), median(turns[::2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("engines", nargs="+", choices=["single", "ddp", "fsdp1", "fsdp2"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    world = join_world()
    for engine in options.engines:
        seeds = range(options.seeds)
        pairs = [step_seconds(options.data, engine, seed, options.steps, world) for seed in seeds]
        ours, bare = (median(seconds) * 1000 for seconds in zip(*pairs, strict=True))
        ratio = median(first / second for first, second in pairs)
        if world.is_main:
            print(
                f"{engine} x {world.size}: {ours:.0f} ms against {bare:.0f} ms, ratio {ratio:.3f}"
            )
    world.leave()


if __name__ == "__main__":
    main()
