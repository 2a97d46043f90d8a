"""Run one training command from a cold start, and read how it went from its events."""

import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

BENCHMARKS = Path(__file__).parent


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


def measure(command: list[str], environment: dict[str, str] | None = None) -> Measurement:
    """Runs in an empty folder, so that no cache of an earlier run is found."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        started = time.time()
        env = os.environ | (environment or {})
        process = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.time() - started
        if status:
            log.seek(0)
            raise SystemExit(f"{' '.join(command)} failed:\n{log.read()}")
        log_of_events = Path(folder, "run/events.jsonl")
        lines = log_of_events.read_text().splitlines() if log_of_events.exists() else []
        events = map(json.loads, lines)
        found = [(e["time"] - started, e["accuracy"]) for e in events if e["event"] == "validation"]
        summary = Path(folder, "run/summary.json")
        test = json.loads(summary.read_text())["test"] if summary.exists() else None
    return Measurement(found, seconds, usage.ru_maxrss * 1024, test or {})


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    name = next((line.partition(": ")[2] for line in lines if "model name" in line), None)
    return f"{name or platform.machine()}, {len(os.sched_getaffinity(0))} cores"
