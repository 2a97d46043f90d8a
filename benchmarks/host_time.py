"""What a run and a prediction cost beside the model, as ratios of CPU seconds. Use one core.

taskset -c 0 python benchmarks/host_time.py PHOTOS [--auto DATA]

PHOTOS has class folders with at least 560 photos. DATA is a set for three minutes of `auto`.
"""

import argparse
import atexit
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from commands import APP
from measure import BENCHMARKS, fitted_head, machine, product, usage_of
from PIL import Image

IMPORT = [sys.executable, "-c", "import torch, timm"]
ROUNDS = 3


def train_and_print_the_time_in_the_model() -> None:
    """`finetune-app train`, which ends by printing what its frozen passes and its steps took."""
    from finetune_app.core.imports import loading_libraries

    with loading_libraries():
        import timm  # noqa: F401

        from finetune_app.cli.train import train
        from finetune_app.models.frozen import FrozenNetwork
        from finetune_app.training.step import TrainStep

    spent = []

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            started = time.thread_time()  # without the threads that decode meanwhile
            result = method(*arguments)
            spent.append(time.thread_time() - started)
            return result

        return run

    FrozenNetwork._run = timed(FrozenNetwork._run)
    TrainStep.run = timed(TrainStep.run)
    atexit.register(lambda: print(sum(spent)))
    train()


def compare(title: str, ours: list[Any], baseline: list[Any]) -> None:
    """The two take turns, so that a machine's changing speed meets both alike."""
    pairs = [(usage_of(ours).cpu_seconds, usage_of(baseline).cpu_seconds) for _ in range(ROUNDS)]
    show(title, *(median(seconds) for seconds in zip(*pairs, strict=True)))


def show(title: str, seconds: float, baseline: float) -> None:
    print(f"| {title} | {seconds:.1f} | {baseline:.1f} | {seconds / baseline:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("photos", type=Path)
    parser.add_argument("--auto", type=Path, metavar="DATA")
    options = parser.parse_args()
    print(f"CPU seconds on {machine()}\n\n| | Ours | Baseline | Ratio |\n|---|---|---|---|")

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        files = sorted(options.photos.glob("*/*"))
        files = [files[index] for index in np.linspace(0, len(files) - 1, 560).astype(int)]
        for number, file in enumerate(files):
            (folder / "photos" / file.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copy(file, folder / "photos" / file.parent.name)
            if number < 36:
                (folder / f"tiny/{number % 3}").mkdir(parents=True, exist_ok=True)
                Image.open(file).resize((32, 32)).save(folder / f"tiny/{number % 3}/{number}.png")
        usage_of([*APP, "train", *fitted_head(folder / "photos", 224)], folder)
        model = folder / "run/model"

        head = [*APP, "train", *fitted_head(folder / "tiny", 32)]
        compare("A fitted head on 36 images of 32 px", head, IMPORT)
        probe = ["thaw=linear_probe" if word.startswith("thaw.") else word for word in head]
        compare("`thaw=linear_probe` on them", probe, IMPORT)
        compare("`predict` of one image", [*APP, "predict", model, files[0].absolute()], IMPORT)
        plain = [sys.executable, BENCHMARKS.absolute() / "plain.py", "predict", model]
        photos = folder / "photos"
        compare("`predict` of 560 photos", [*APP, "predict", model, photos], [*plain, photos])

    if options.auto:
        words = f"data.root={options.auto.absolute()}", "run.minutes=3", "tracker=none"
        overrides = product(*words, experiment="auto")[3:]
        usage = usage_of([sys.executable, __file__, "--train", *overrides])
        outside = usage.cpu_seconds - float(usage.output.split()[-1])
        show("`auto`, outside passes and steps", outside, usage_of(IMPORT).cpu_seconds)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--train"]:
        del sys.argv[1]
        train_and_print_the_time_in_the_model()
    else:
        main()
