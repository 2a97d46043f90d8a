"""How many 224 px images a second one rank's host could hand to a GPU that takes no time.

python benchmarks/feed_rate.py DATA            # the images fit on the device
python benchmarks/feed_rate.py DATA --send     # they do not

It trains a model that ignores its input, on the tests' stand-in device. That leaves out all that a
GPU would do with a batch: its copy, and the arithmetic of augmenting it. The figure is the
processor time of the thread that makes the batches, the stand-in's own overhead included.
"""

import argparse
import contextlib
import io
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from support import stand_in
from support.stand_in import kernels, timeline

from finetune_app.cli.compose import compose
from finetune_app.core import hardware
from finetune_app.core.world import join_world
from finetune_app.run.train import run_training
from finetune_app.training.step import Feed

BATCH_SIZE, WARM_UP, TIMED = 256, 24, 60
LARGE = 100_000  # elements; only images are


class Blind(nn.Module):
    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.stem, self.head = nn.Linear(1, 4), nn.Linear(4, num_classes)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(self.stem(images.new_ones(len(images), 1)))


def leave_out_work_on_images() -> None:
    """Such an operator runs once for each shape, and then only allocates its result."""
    run, copy, examples = kernels.run_on_cpu, timeline.copy, {}

    def run_once(operator: Any, *arguments: Any, **options: Any) -> Any:
        tensors = [t for t in (*arguments, *options.values()) if isinstance(t, torch.Tensor)]
        if all(tensor.numel() < LARGE for tensor in tensors):
            return run(operator, *arguments, **options)
        if operator._schema.is_mutable:
            return options.get("out", arguments[0])
        key = operator, *(tensor.shape for tensor in tensors)
        if key not in examples:
            examples[key] = run(operator, *arguments, **options)
        return torch.empty_like(examples[key])

    kernels.run_on_cpu = run_once
    timeline.copy = lambda old, new, *how: copy(old, new, *how) if new.numel() < LARGE else new


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data")
    parser.add_argument("--send", action="store_true")
    options, make_batch, seconds = parser.parse_args(), Feed.batch, []

    def timed(feed: Feed, step: int) -> Any:
        started = time.thread_time()
        batch = make_batch(feed, step)
        seconds.append(time.thread_time() - started)
        return batch

    leave_out_work_on_images()
    stand_in.install()
    hardware.memory_bytes = lambda _: 0 if options.send else 80 * 10**9
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(Feed, "batch", timed),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        overrides = [
            *("data=folder", f"data.root={options.data}", "data.image_size=224", "tracker=none"),
            *("model._target_=__main__.Blind", f"data.batch_size={BATCH_SIZE}", "precision=fp32"),
            *(f"thaw.phases=[{{thaw:[all],steps:{WARM_UP + TIMED}}}]", f"run.dir={folder}"),
            "train.validate_every_epochs=1000",
        ]
        run_training(compose(overrides), join_world())
    print(f"{BATCH_SIZE * TIMED / sum(seconds[-TIMED:]):.0f} images a second")


if __name__ == "__main__":
    main()
