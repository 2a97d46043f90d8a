"""What a GPU's host would spend, as measured on the tests' stand-in device.

python benchmarks/device_host.py DATA steps    # CPU time outside kernels, cached and not
python benchmarks/device_host.py DATA search   # peak memory at 448 px, the device's included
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

import numpy as np
import torch

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from support import stand_in
from support.stand_in import kernels

from finetune_app.auto.search import Search, search_model
from finetune_app.cli.compose import compose
from finetune_app.core.deadline import Deadline
from finetune_app.core.hardware import peak_memory_bytes
from finetune_app.core.world import World, join_world
from finetune_app.run.plan import open_labelled_source
from finetune_app.run.train import run_training
from finetune_app.training.step import TrainStep

# Shallow cuts, which have the least to gain.
THAWED = {"test_resnet": "layer2,layer3,layer4,head", "test_vit": "top:75%"}
SEARCHED = "timm/mobilenetv3_large_100.ra_in1k,timm/resnet18.a1_in1k"
STEPS = 30
kernel_seconds = [0.0]


class _Enough(BaseException):
    pass


def time_kernels() -> None:
    run = kernels.run_on_cpu

    def timed(*arguments: Any, **options: Any) -> Any:
        started = time.thread_time()
        result = run(*arguments, **options)
        kernel_seconds[0] += time.thread_time() - started
        return result

    kernels.run_on_cpu = timed


def host_ms(words: list[str], world: World) -> float:
    """Of the median step, with its feed."""
    take_step = TrainStep.run
    marks = []

    def marked(*arguments: Any) -> Any:
        marks.append(time.process_time() - kernel_seconds[0])
        if len(marks) > STEPS:
            raise _Enough
        return take_step(*arguments)

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(TrainStep, "run", marked),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.suppress(_Enough),
    ):
        run_training(compose([*words, f"run.dir={folder}/run", f"cache.dir={folder}/cache"]), world)
    return 1000 * float(np.median(np.diff(marks)))


def steps(data: list[str], world: World) -> None:
    for model, thawed in THAWED.items():
        words = [
            *data,
            f"model.name={model}",
            "model.pretrained=false",
            "data.image_size=32",
            "data.batch_size=4",
            "data.decode=first",
            f"thaw.phases=[{{thaw:[{thawed}],steps:99}}]",
            "precision=fp32",
            "train.validate_every_epochs=99",
        ]
        cached = host_ms([*words, "cache.trunk=true"], world)
        uncached = host_ms([*words, "cache.trunk=false"], world)
        print(f"{model}: {cached:.1f} ms from the cache, and {uncached:.1f} ms without")


def search(data: list[str], world: World) -> None:
    config = compose([*data, "model=auto", f"search.models=[{SEARCHED}]", "data.image_size=448"])
    source = open_labelled_source(config, world)

    with mock.patch.multiple(
        Search, _is_affordable=lambda *_: True, _double_the_sample=lambda _: False
    ):
        result = search_model(config, config, source, Deadline(None, time.time()), "fp32", world)
    candidates = result.decisions[0].evidence
    peak = peak_memory_bytes(torch.device("cpu")) / 1e9
    print(f"{len(candidates)} candidates: {peak:.2f} GB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data")
    parser.add_argument("what", choices=["steps", "search"])
    options = parser.parse_args()
    time_kernels()
    stand_in.install()
    measure = steps if options.what == "steps" else search
    measure(["data=folder", f"data.root={options.data}", "tracker=none"], join_world())


if __name__ == "__main__":
    main()
