"""A fully thawed step of finetune-app against a bare PyTorch loop's, on the same engine.

python benchmarks/step_cost.py DATA single
torchrun --standalone --nproc-per-node 2 benchmarks/step_cost.py DATA ddp fsdp1 fsdp2

The two take turns step by step, so that a machine's changing speed meets both alike. The bare
loop has its batch ready; finetune-app's step includes reading and augmenting one. This is for
CPUs: on a GPU, use device_check.py. With --tiny, the kernels have next to nothing to do, so the
time is the host's.
"""

import argparse
import contextlib
import io
import itertools
import tempfile
import time
from statistics import median
from typing import NamedTuple
from unittest import mock

import timm
from bare_loop import CLASSES, bare_step

from finetune_app.cli.compose import compose
from finetune_app.core.world import World, join_world
from finetune_app.run.train import run_training
from finetune_app.training.events import TrainingEvents

WARM_UP = 4


class Load(NamedTuple):
    image_size: int
    batch_size: int
    channels: list[int]  # of ResNet-18's four stages


USUAL = Load(128, 32, [64, 128, 256, 512])
TINY = Load(16, 2, [8, 8, 8, 8])


def step_seconds(
    options: argparse.Namespace, engine: str, seed: int, world: World
) -> tuple[float, float]:
    """The median step of finetune-app, and of the bare loop."""
    clock = time.process_time if options.cpu_time else time.perf_counter
    side, batch_size, channels = TINY if options.tiny else USUAL
    model = timm.create_model("resnet18", num_classes=CLASSES, channels=channels)
    bare = bare_step(model, (batch_size // world.size, 3, side, side), engine, world)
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
            *("+experiment=folder", f"data.root={options.data}", f"data.image_size={side}"),
            *("model=resnet18", "model.pretrained=false", f"+model.args.channels={channels}"),
            *(f"engine={engine}", f"seed={seed}", f"data.batch_size={batch_size}", "tracker=none"),
            f"thaw.phases=[{{thaw:[all],steps:{options.steps}}}]",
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
    parser.add_argument("--tiny", action="store_true", help="for the host's time alone")
    options = parser.parse_args()
    world = join_world()
    for engine in options.engines:
        pairs = [step_seconds(options, engine, seed, world) for seed in range(options.seeds)]
        ours, bare = (median(seconds) * 1000 for seconds in zip(*pairs, strict=True))
        ratio = median(first / second for first, second in pairs)
        if world.is_main:
            print(
                f"{engine} x {world.size}: {ours:.1f} ms against {bare:.1f} ms, ratio {ratio:.3f}"
            )
    world.leave()


if __name__ == "__main__":
    main()
