"""finetune-app's schedules and the tuned peer, side by side. Linux only."""

import argparse
from pathlib import Path
from statistics import median

from measure import BENCHMARKS, Measurement, machine, measure, peer, product

PRESETS = ("gradual", "lp_ft", "linear_probe", "full")
# The peer's own schedule file, loss, head rate and BatchNorm handling.
AS_THE_PEER = (
    *("thaw=file", f"thaw.file={BENCHMARKS.absolute() / 'peer_schedule.yaml'}", "optim.lr=3e-3"),
    *("train.label_smoothing=0", "train.update_batchnorm=thawed", "augment.jitter=0"),
)


def main() -> None:
    contenders = ("peer", "same_schedule", *PRESETS, "auto")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds train/ and validation/")
    parser.add_argument("--target", type=float, default=0.85)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--minutes", type=float, default=1.25, help="for auto")
    parser.add_argument("--only", nargs="+", choices=contenders, default=contenders)
    options = parser.parse_args()
    data = options.data.absolute()

    results: dict[str, list[Measurement]] = {name: [] for name in options.only}
    for seed in range(options.seeds):
        for name, runs in results.items():
            recipe = AS_THE_PEER if name == "same_schedule" else [f"thaw={name}"]
            ours = product(f"data.root={data}", "data.image_size=128", f"seed={seed}", *recipe)
            if name == "auto":  # with a model of its own choice
                words = f"data.root={data}", f"seed={seed}", f"run.minutes={options.minutes}"
                ours = product(*words, experiment="auto")
            runs.append(measure(peer(data, seed) if name == "peer" else ours))
            curve = " ".join(f"{accuracy:.1%}@{at:.0f}s" for at, accuracy in runs[-1].validations)
            print(f"{name}, seed {seed}: {curve}", flush=True)

    print(f"\nMedians of {options.seeds} seeds on {machine()}\n")
    print(f"| | Seconds to {options.target:.0%} | Best | Last | Seconds in all | Peak MB |")
    print("|---|---|---|---|---|---|")
    for name, runs in results.items():
        times = [run.seconds_to(options.target) for run in runs]
        print(
            f"| {name} | {median(times):.1f} ({', '.join(f'{at:.0f}' for at in times)}) "
            f"| {median(run.best for run in runs):.1%} | {median(run.last for run in runs):.1%} "
            f"| {median(run.seconds for run in runs):.0f} "
            f"| {median(run.peak_bytes for run in runs) / 1e6:.0f} |"
        )


if __name__ == "__main__":
    main()
