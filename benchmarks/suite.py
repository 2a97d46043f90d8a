"""Mean recall on test images: `auto`, two frozen baselines, an earlier release and AutoGluon.

SUITE comes from suite_data.py. Every run is cold, and has the cores of this process. Linux only.
"""

import argparse
import json
import os
import sys
from pathlib import Path
from statistics import mean

from measure import BENCHMARKS, machine, measure, product

TUNED_ON = ("cells", "clothing", "digits", "grocery", "signs")
FROZEN = {
    "MobileNetV3": ("mobilenetv3_large_100.ra_in1k", "224"),
    "ConvNeXt": ("convnext_tiny.fb_in22k_ft_in1k", "160"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", type=Path)
    parser.add_argument("--release", type=Path, help="a checkout of it")
    parser.add_argument("--autogluon", help="the Python of its environment: peer_autogluon.py")
    parser.add_argument("--sets", nargs="+", help="default: all")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--minutes", type=float, default=3)
    parser.add_argument("--keep", type=Path, required=True, help="results in here are not rerun")
    options = parser.parse_args()
    names = ["auto", *FROZEN, *(name for name in ("release", "autogluon") if vars(options)[name])]

    print(f"{machine()}\n\n| Set | {' | '.join(names)} |\n|{'---|' * (1 + len(names))}")
    for data in options.sets or sorted(path.name for path in options.suite.iterdir()):
        cells = []
        for name in names:
            seeds = range(1 if name in FROZEN else options.seeds)  # they draw nothing at random
            runs = [result(name, data, seed, options) for seed in seeds]
            recall, seconds = (mean(column) for column in zip(*runs, strict=True))
            cells.append(f"{100 * recall:.1f} ({seconds:.0f} s)")
        print(f"| {data}{' (tuned on)' * (data in TUNED_ON)} | {' | '.join(cells)} |", flush=True)


def result(name: str, data: str, seed: int, options: argparse.Namespace) -> list[float]:
    kept = options.keep / f"{data}-{name}-{options.minutes:g}-{seed}.json"
    if not kept.exists():
        source = {"PYTHONPATH": str(options.release.absolute())} if name == "release" else None
        run = measure(command(name, options.suite.absolute() / data, seed, options), source)
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_text(json.dumps([run.test["balanced_accuracy"], run.seconds]))
    return json.loads(kept.read_text())


def command(name: str, data: Path, seed: int, options: argparse.Namespace) -> list[str]:
    if name in FROZEN:
        return [sys.executable, str(BENCHMARKS.absolute() / "frozen.py"), str(data), *FROZEN[name]]
    if name == "autogluon":
        script, threads = BENCHMARKS.absolute() / "peer_autogluon.py", len(os.sched_getaffinity(0))
        flags = f"--seconds={60 * options.minutes}", f"--seed={seed}", f"--threads={threads}"
        return [options.autogluon, str(script), str(data), "run", *flags]
    words = f"data.root={data}", f"seed={seed}", f"run.minutes={options.minutes}", "tracker=none"
    return product(*words, experiment="auto")


if __name__ == "__main__":
    main()
