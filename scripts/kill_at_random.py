"""Kill runs at random moments, resume them, and require the weights of an undisturbed run.

PYTHONPATH=tests python scripts/kill_at_random.py --kills 100
"""

import argparse
import csv
import os
import random
import shutil
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.connection import wait
from pathlib import Path

from support.photos import make_photos
from support.runs import Run, Runs, assert_same_weights

STATEFUL = ("+model.batchnorm=true", "+model.dropout=0.2")
PHASES = (
    "thaw.phases=[{thaw:[head],solve:auto,steps:4},{thaw:[layer3],steps:30},{thaw:[all],steps:30}]"
)
LORA = (
    *("model=vit_tiny", "model._target_=null", "model.pretrained=false", "+model.args.depth=2"),
    *("data.image_size=32", "thaw.phases=[{thaw:[head],steps:8},{thaw:[lora],steps:40}]"),
)


def write_label_files(runs: Runs) -> None:
    paths = sorted(path.relative_to(runs.photos) for path in runs.photos.rglob("*.png"))
    labels = {
        "multi_label": [f"{path.parent.name}|odd{i % 2}" for i, path in enumerate(paths)],
        "regression": [len(path.parent.name) + i / 100 for i, path in enumerate(paths)],
    }
    for task, cells in labels.items():
        with (runs.folder / f"{task}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("file", "label"), *zip(paths, cells, strict=True)])


def scenarios(runs: Runs) -> Iterator[tuple[str, int, list[str]]]:
    """Each one's name, ranks and whole command."""

    def command(*extra: str) -> list[str]:
        return runs.overrides(None, "checkpoint.every_steps=7", *extra)

    for engine in ("single", "ddp", "fsdp1", "fsdp2"):
        yield engine, 1 + (engine != "single"), command(f"engine={engine}", PHASES, *STATEFUL)
    for task, ranks in (("multi_label", 2), ("regression", 1)):
        labels = f"data.labels={runs.folder / task}.csv"
        yield task, ranks, command(f"task={task}", "data=csv", labels, PHASES, *STATEFUL)
    yield "lora", 2, command(*LORA)
    head = "thaw.phases=[{thaw:[head],solve:auto,steps:4}]"
    search = runs.train("search", "thaw=auto", head, "run.max_steps=60", "checkpoint.every_steps=7")
    yield "found", 1, ["--config-dir", str(search.path), "--config-name", "schedule"]


def launch(runs: Runs, name: str, ranks: int, command: list[str], seconds: float) -> float | None:
    """Kill all ranks that long after the run folder's first use. None if they were killed."""
    lock = runs.folder / name / ".lock"
    lock.unlink(missing_ok=True)
    processes = runs.start(name, *command, ranks=ranks, bare=True)
    while not lock.exists() and processes[0].is_alive():
        time.sleep(0.01)
    started = time.monotonic()
    while (
        alive := [p for p in processes if p.is_alive()]
    ) and time.monotonic() < started + seconds:
        wait([process.sentinel for process in alive], min(1, started + seconds - time.monotonic()))
    for process in alive:
        process.kill()
        process.join()
    if not alive and any(process.exitcode for process in processes):
        raise SystemExit(f"{name} failed:\n{runs.output[-3000:]}")
    return None if alive else time.monotonic() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    draw = random.Random(options.seed)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # GPU kernels need not be deterministic

    with tempfile.TemporaryDirectory() as folder:
        photos = make_photos(Path(folder, "photos"), {"blue": 24, "green": 20, "red": 16})
        runs = Runs(Path(folder), photos)
        write_label_files(runs)
        cases, killed = list(scenarios(runs)), 0
        for number, (name, ranks, command) in enumerate(cases, start=1):
            duration = launch(runs, f"{name}-whole", ranks, command, float("inf")) or 0
            whole, run = Run(runs.folder / f"{name}-whole"), Run(runs.folder / name)
            due, ended = options.kills * number // len(cases), False
            while killed < due or not ended:
                if ended:
                    shutil.rmtree(run.path)
                seconds = draw.uniform(0, duration * 0.6) if killed < due else float("inf")
                ended = launch(runs, name, ranks, command, seconds) is not None
                killed += not ended
                if ended:
                    assert_same_weights(run.final_weights(), whole.final_weights())
                    assert_same_weights(run.best_weights(), whole.best_weights())
                    assert (run.path / "report.html").exists()
            print(f"{name}: the same weights, after {killed} kills in all", flush=True)


if __name__ == "__main__":
    main()
