"""Test errors of `auto` against an earlier release's default, in the time that this one takes.

SUITE comes from suite_data.py, and RELEASE is a checkout of the release. Linux only.
"""

import argparse
import json
import os
from pathlib import Path
from statistics import mean

from measure import BENCHMARKS, machine, measure, product

SHARES = {"auto": 1, "auto_third": 1 / 3}  # of the release's time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", type=Path)
    parser.add_argument("release", type=Path)
    parser.add_argument("--autogluon", help="the Python of its environment: peer_autogluon.py")
    parser.add_argument("--only", nargs="*", choices=["folder", *SHARES], default=list(SHARES))
    parser.add_argument("--sets", nargs="+", help="default: all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--keep", type=Path, required=True, help="results in here are not rerun")
    options = parser.parse_args()
    names = [*options.only, *["autogluon"] * bool(options.autogluon)]

    print(f"{machine()}\n\n| Set | Release | {' | '.join(names)} |")
    print("|---" * (2 + len(names)) + "|")
    saved: dict[str, list[float]] = {name: [] for name in names}
    for name in options.sets or sorted(path.name for path in options.suite.iterdir()):
        data = options.suite.absolute() / name
        runs = [release := result("release", data, 0, options)]
        for contender in names:
            runs.append(result(contender, data, release["seconds"], options))
            saved[contender].append(1 - (1 - runs[-1]["test"]) / (1 - release["test"]))
        cells = (
            "{test:.1%} ({balanced:.1%} balanced) in {seconds:.0f} s".format(**r) for r in runs
        )
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    print(f"| fewer errors, mean | | {' | '.join(f'{mean(s):.0%}' for s in saved.values())} |")


def result(
    contender: str, data: Path, seconds: float, options: argparse.Namespace
) -> dict[str, float]:
    kept = options.keep / f"{data.name}-{contender}-{options.seed}.json"
    if not kept.exists():
        source = {"PYTHONPATH": str(options.release.absolute())} if contender == "release" else None
        run = measure(command(contender, data, seconds, options), source)
        kept.parent.mkdir(parents=True, exist_ok=True)
        scores = {"test": run.test["accuracy"], "balanced": run.test["balanced_accuracy"]}
        kept.write_text(json.dumps(scores | {"seconds": run.seconds}))
    return json.loads(kept.read_text())


def command(contender: str, data: Path, seconds: float, options: argparse.Namespace) -> list[str]:
    if contender == "autogluon":
        script = str(BENCHMARKS.absolute() / "peer_autogluon.py")
        flags = f"--seconds={seconds}", f"--seed={options.seed}", f"--threads={options.threads}"
        return [options.autogluon, script, str(data), "run", *flags]
    common = f"data.root={data}", f"seed={options.seed}", f"run.threads={options.threads}"
    if contender in ("release", "folder"):
        return product(*common, "data.image_size=128")
    minutes = seconds * SHARES[contender] / 60
    return product(*common, f"run.minutes={minutes:.3f}", experiment="auto")


if __name__ == "__main__":
    main()
