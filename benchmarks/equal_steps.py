"""The default thaw against timm's recipe (peer_timm.py), at the same steps, batch and size.

Each DATA folder has train/ and validation/. Ours is the error of the last weights, and its pass to
fit the head counts as a third of an epoch. The peer's is the lowest of three rates, each with its
last and its averaged weights.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from measure import BENCHMARKS, machine, measure, product

from finetune_app.cli.compose import compose


class Model(NamedTuple):
    peer_name: str
    size: int
    batch: int
    peer_rates: tuple[str, ...]


MODELS = {
    "mobilenetv3_small": Model("mobilenetv3_small_100.lamb_in1k", 64, 16, ("3e-4", "1e-3", "3e-3")),
    "dinov2_small": Model("facebook/dinov2-small", 28, 8, ("3e-5", "1e-4", "3e-4")),
}


def our_error(data: Path, name: str, steps: int, overrides: list[str]) -> float:
    model = MODELS[name]
    steps_per_epoch = len(list(data.glob("train/*/*"))) // model.batch
    _head, *thaws = compose([f"model={name}", *overrides]).thaw.phases
    usual_steps = sum(max(phase.epochs * steps_per_epoch, phase.min_steps) for phase in thaws)
    command = product(
        f"data.root={data.absolute()}",
        f"model={name}",
        f"data.image_size={model.size}",
        f"data.batch_size={model.batch}",
        f"thaw.stretch={(steps - steps_per_epoch / 3) / usual_steps}",
        "train.validate_every_epochs=1000",
        "tracker=none",
        *overrides,
    )
    return 1 - measure(command).last


def peer_error(data: Path, name: str, steps: int, rate: str) -> float:
    model = MODELS[name]
    command = [sys.executable, str(BENCHMARKS / "peer_timm.py"), str(data), model.peer_name]
    command += [
        f"--size={model.size}",
        f"--batch={model.batch}",
        f"--steps={steps}",
        f"--lr={rate}",
    ]
    done = subprocess.run(command, check=True, capture_output=True, text=True)
    return min(json.loads(done.stdout.splitlines()[-1]).values())


def kept(path: Path, compute: Callable[[], float]) -> float:
    if not path.exists():
        path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--steps", type=int, nargs="+", default=[300, 2000])
    parser.add_argument("--overrides", nargs="+", default=[], help="for our runs")
    parser.add_argument("--keep", type=Path, required=True, help="results in here are not rerun")
    options = parser.parse_args()
    options.keep.mkdir(parents=True, exist_ok=True)

    print(f"{machine()}\n\n| Model | Set | Steps | Ours | timm's recipe |\n|---|---|---|---|---|")
    for name in options.models:
        for data in options.data:
            for steps in options.steps:
                case = f"{name}-{data.name}-{steps}"
                train = partial(our_error, data, name, steps, options.overrides)
                ours = kept(options.keep / "-".join([case, "ours", *options.overrides]), train)
                peer = min(
                    kept(
                        options.keep / f"{case}-{rate}",
                        partial(peer_error, data, name, steps, rate),
                    )
                    for rate in MODELS[name].peer_rates
                )
                print(f"| {name} | {data.name} | {steps} | {ours:.1%} | {peer:.1%} |", flush=True)


if __name__ == "__main__":
    main()
