"""Test errors of `auto` against an earlier release's default, in the time that this one takes.

SUITE comes from suite_data.py, and RELEASE is a checkout of the release. Linux only.
"""

import argparse
import os
from pathlib import Path
from statistics import mean

from measure import Measurement, machine, measure, product

CONTENDERS = {"folder": None, "auto": 1, "auto_third": 1 / 3}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", type=Path)
    parser.add_argument("release", type=Path)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--sets", nargs="+", help="default: all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_args()

    print(f"{machine()}\n\n| Set | Release | {' | '.join(options.only)} |")
    print("|---" * (2 + len(options.only)) + "|")
    saved: dict[str, list[float]] = {name: [] for name in options.only}
    for name in options.sets or sorted(path.name for path in options.suite.iterdir()):
        common = [f"data.root={options.suite.absolute() / name}", f"seed={options.seed}"]
        common.append(f"run.threads={options.threads}")
        folder = product(*common, "data.image_size=128")
        release = measure(folder, {"PYTHONPATH": str(options.release.absolute())})
        runs: list[Measurement] = [release]
        for contender in options.only:
            command = folder
            if share := CONTENDERS[contender]:
                minutes = f"run.minutes={release.seconds * share / 60:.3f}"
                command = product(*common, minutes, experiment="auto")
            runs.append(measure(command))
            saved[contender].append(1 - (1 - runs[-1].test) / (1 - release.test))
        cells = (f"{run.test:.1%} in {run.seconds:.0f} s" for run in runs)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    print(f"| fewer errors, mean | | {' | '.join(f'{mean(s):.0%}' for s in saved.values())} |")


if __name__ == "__main__":
    main()
