"""Check and time finetune-app on this machine's GPUs, in at most 8 minutes.

python benchmarks/device_check.py              # counts, timings and the GPU tests
python benchmarks/device_check.py --stand-in   # only the counts, on a stand-in for a GPU

It runs from a checkout, on generated images and random weights. It prints one JSON object, and
exits with 1 if any part failed or did not run.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
from importlib.util import find_spec
from pathlib import Path
from typing import Any

STARTED = time.monotonic()
REPOSITORY = Path(__file__).resolve().parents[1]
SECONDS_IN_ALL, SECONDS_FOR_TIMINGS = 460, 220

sys.path[:0] = [str(REPOSITORY), str(REPOSITORY / "tests")]

NEEDED = {"pytest": "pytest", "hypothesis": "hypothesis", "hydra": "hydra-core"}
if missing := [package for module, package in NEEDED.items() if not find_spec(module)]:
    sys.exit(f"Cannot check without {', '.join(missing)}.")

import torch  # noqa: E402
from device_timing import MODELS, plain_config, time_against_bare_loop  # noqa: E402
from support import devices  # noqa: E402
from support.photos import make_photos  # noqa: E402

from finetune_app.config import ModelConfig, PhaseConfig  # noqa: E402


def count_waits(kind: str, folder: Path) -> dict[str, Any]:
    """For a small, fully thawed model with BatchNorm and clipping, validated every 24 steps."""
    photos = make_photos(folder / "photos", {"red": 20, "green": 20, "blue": 20})
    model = ModelConfig(_target_="support.nets.Net", args={"batchnorm": True})
    ranks, found = devices.DeviceRanks(kind, folder), {}
    try:
        for engine in devices.ENGINES:
            phase = PhaseConfig(thaw=["all"], steps=48)
            config = plain_config(photos, folder / engine, model, phase, size=16, batch=12)
            config = config.with_values(
                {"engine.name": engine, "precision": "bf16" if kind != devices.GPU else "auto"}
                | {"train.clip_norm": 1.0, "train.validate_every_epochs": 6}
            )
            found[engine] = ranks.of(engine).call(devices.count_waits, config)[0]
    finally:
        ranks.stop()
    return {
        "ranks": ranks.all.size,
        "waits_per_step": {e: round(sum(step.values()), 3) for e, (step, _) in found.items()},
        "waits_per_validation": {e: sum(places.values()) for e, (_, places) in found.items()},
        "waits_in_steps": {engine: sorted(step) for engine, (step, _) in found.items()},
    }


def time_models(folder: Path) -> dict[str, Any]:
    """On the first GPU, with the `single` engine."""
    timings: dict[str, Any] = {}
    for model in MODELS:
        for phase in ("thawed", "cached"):
            if time.monotonic() - STARTED > SECONDS_FOR_TIMINGS:
                raise TimeoutError(f"No time was left for {model} {phase}, after {timings}")
            timings[f"{model} {phase}"] = time_against_bare_loop(model, phase == "cached", folder)
    return timings


def run_gpu_tests() -> dict[str, Any]:
    command = [sys.executable, "-m", "pytest", "-q", "tests/test_gpu.py", "-k", "not stand"]
    command += ["-m", "not slow", "-p", "no:cacheprovider"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(
        command, cwd=REPOSITORY, env=environment, stdout=subprocess.PIPE, text=True
    ) as tests:
        try:
            output, _ = tests.communicate(timeout=SECONDS_IN_ALL - (time.monotonic() - STARTED))
        except subprocess.TimeoutExpired:
            tests.kill()  # its ranks end when their pipes close
            return {"passed": False, "summary": "stopped: out of time"}
    print(output, file=sys.stderr)
    return {"passed": tests.returncode == 0, "summary": output.strip().rpartition("\n")[2]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--stand-in", action="store_true", help="count waits without a GPU")
    kind = devices.STAND_IN if parser.parse_args().stand_in else devices.GPU
    if reason := devices.why_missing(kind):
        hint = " Without one, --stand-in gives the counts." if kind == devices.GPU else ""
        sys.exit(f"Cannot check: {reason}.{hint}")
    # The runs talk on stdout, in other processes too.
    result_file = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    name = torch.cuda.get_device_name() if kind == devices.GPU else kind
    result: dict[str, Any] = {"device": name, "torch": torch.__version__, "errors": []}
    with tempfile.TemporaryDirectory() as folder:
        parts = [lambda: count_waits(kind, Path(folder))]
        if kind == devices.GPU:
            parts += [lambda: {"timings": time_models(Path(folder))}]
            parts += [lambda: {"tests": run_gpu_tests()}]
        for part in parts:
            try:
                result |= part()
            except Exception:  # the other parts are still worth having
                result["errors"].append(traceback.format_exc())
    result["seconds"] = round(time.monotonic() - STARTED)
    print(json.dumps(result, indent=2), file=result_file, flush=True)
    sys.exit(bool(result["errors"]) or result.get("tests", {}).get("passed") is False)


if __name__ == "__main__":
    main()
