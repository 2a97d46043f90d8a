"""Run one command from a cold start, and read how a training went from its events."""

import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

BENCHMARKS = Path(__file__).parent


class Usage(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    output: str


@dataclass(frozen=True)
class Measurement:
    validations: list[tuple[float, float]]  # seconds from process start, and accuracy
    seconds: float
    peak_bytes: int
    test: dict[str, Any]  # the scores on the test split, if there is one

    def seconds_to(self, accuracy: float) -> float:
        return next((at for at, found in self.validations if found >= accuracy), float("inf"))

    @property
    def best(self) -> float:
        return max(accuracy for _, accuracy in self.validations)

    @property
    def last(self) -> float:
        return self.validations[-1][1]


def product(*overrides: str, experiment: str = "folder") -> list[str]:
    defaults = [
        f"+experiment={experiment}",
        "run.dir=run",
        "cache.dir=cache",
        *["tracker.offline=true"] * ("tracker=none" not in overrides),
    ]
    return [sys.executable, "-m", "finetune_app", *defaults, *overrides]


def peer(data: Path, seed: int) -> list[str]:
    return [
        sys.executable,
        str(BENCHMARKS.absolute() / "peer.py"),
        str(data),
        "run",
        f"--seed={seed}",
    ]


def fitted_head(images: Path, size: int) -> list[str]:
    """The overrides for a head on a frozen MobileNetV3-large."""
    return [
        "+experiment=folder",
        f"data.root={images}",
        f"data.image_size={size}",
        "model.name=mobilenetv3_large_100.ra_in1k",
        "thaw.phases=[{thaw:[head],solve:true,steps:1}]",
        "run.dir=run",
        "cache.dir=cache",
        "tracker=none",
    ]


def usage_of(
    command: Sequence[object],
    folder: str | Path | None = None,
    environment: dict[str, str] | None = None,
) -> Usage:
    """By default it runs in an empty folder, so that no cache of an earlier run is found."""
    words = list(map(str, command))
    with tempfile.TemporaryDirectory() as empty, tempfile.TemporaryFile("w+") as log:
        started = time.time()
        env = os.environ | (environment or {})
        process = subprocess.Popen(words, cwd=folder or empty, env=env, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.time() - started
        log.seek(0)
        output = log.read()
    if status:
        raise SystemExit(f"{' '.join(words)} failed:\n{output}")
    return Usage(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024, output)


def measure(command: list[str], environment: dict[str, str] | None = None) -> Measurement:
    with tempfile.TemporaryDirectory() as folder:
        started = time.time()
        usage = usage_of(command, folder, environment)
        log_of_events = Path(folder, "run/events.jsonl")
        lines = log_of_events.read_text().splitlines() if log_of_events.exists() else []
        events = map(json.loads, lines)
        found = [(e["time"] - started, e["accuracy"]) for e in events if e["event"] == "validation"]
        summary = Path(folder, "run/summary.json")
        test = json.loads(summary.read_text())["test"] if summary.exists() else None
    return Measurement(found, usage.seconds, usage.peak_bytes, test or {})


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    name = next((line.partition(": ")[2] for line in lines if "model name" in line), None)
    return f"{name or platform.machine()}, {len(os.sched_getaffinity(0))} cores"
