"""A fully thawed step of finetune-app against a bare PyTorch loop's, on the same engine.

python benchmarks/step_cost.py DATA single
torchrun --standalone --nproc-per-node 2 benchmarks/step_cost.py DATA ddp fsdp1 fsdp2

The two take turns step by step, so that a machine's changing speed meets both alike. The bare
loop has its batch ready; finetune-app's step includes reading and augmenting one. This is for
CPUs: on a GPU, use device_check.py.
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
from bare_loop import CLASSES, bare_step

from finetune_app.cli.compose import compose
from finetune_app.core.world import World, join_world
from finetune_app.run.train import run_training
from finetune_app.training.events import TrainingEvents

IMAGE_SIZE, BATCH_SIZE, WARM_UP = 128, 32, 4


def step_seconds(
    data: str, engine: str, seed: int, steps: int, clock: Callable[[], float], world: World
) -> tuple[float, float]:
    """The median step of finetune-app, and of the bare loop."""
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=CLASSES)
    bare = bare_step(model, (BATCH_SIZE // world.size, 3, IMAGE_SIZE, IMAGE_SIZE), engine, world)
    record_step, marks = TrainingEvents.steps, []

    def then_a_bare_step(*arguments: object) -> None:
        record_step(*arguments)
        marks.append(clock())
        bare()
        marks.append(clock())

    with (
        tempfile.TemporaryDirectory() as own,
        mock.patch.object(TrainingEvents, "steps", then_a_bare_step),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        overrides = [
            *("+experiment=folder", f"data.root={data}", f"data.image_size={IMAGE_SIZE}"),
            "model=resnet18",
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
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    world = join_world()
    for engine in options.engines:
        seeds = range(options.seeds)
        pairs = [
            step_seconds(options.data, engine, seed, options.steps, clock, world) for seed in seeds
        ]
        ours, bare = (median(seconds) * 1000 for seconds in zip(*pairs, strict=True))
        ratio = median(first / second for first, second in pairs)
        if world.is_main:
            print(
                f"{engine} x {world.size}: {ours:.0f} ms against {bare:.0f} ms, ratio {ratio:.3f}"
            )
    world.leave()


if __name__ == "__main__":
    main()
