"""Check and time all of finetune-app on this machine's GPUs, in about 8 minutes at most.

python benchmarks/device_check.py              # on up to two GPUs
python benchmarks/device_check.py --stand-in   # on a stand-in for a GPU, whose timings mean nothing

It runs from a checkout, on generated images, and needs no network. It prints one JSON object, and
exits with 1 if any part failed or did not run. device_parts.py lists the parts.
"""

import argparse
import json
import math
import os
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import TextIO

STARTED = time.monotonic()
SECONDS_IN_ALL = 460
REPOSITORY = Path(__file__).resolve().parents[1]

sys.path[:0] = [str(REPOSITORY), str(REPOSITORY / "tests")]

NEEDED = {"pytest": "pytest", "hypothesis": "hypothesis", "hydra": "hydra-core"}
if missing := [package for module, package in NEEDED.items() if not find_spec(module)]:
    sys.exit(f"Cannot check without {', '.join(missing)}.")

import torch  # noqa: E402
from device_bench import Bench  # noqa: E402
from device_parts import GPU_PARTS, PARTS  # noqa: E402
from support import devices  # noqa: E402


def main(arguments: list[str], output: TextIO) -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--stand-in", action="store_true", help="check without a GPU")
    parser.add_argument("--only", nargs="+", metavar="PART", help="the others count as not run")
    parser.add_argument(
        "--weights", nargs="+", type=Path, default=[], help="Hugging Face folders for the search"
    )
    options = parser.parse_args(arguments)
    kind = devices.STAND_IN if options.stand_in else devices.GPU
    if reason := devices.why_missing(kind):
        hint = " Without one, use --stand-in." if kind == devices.GPU else ""
        sys.exit(f"Cannot check: {reason}.{hint}")
    parts = PARTS | (GPU_PARTS if kind == devices.GPU else {})
    if unknown := sorted(set(options.only or ()) - parts.keys()):
        parser.error(f"there is no part '{unknown[0]}'. The parts: {', '.join(parts)}")

    deadline = STARTED + SECONDS_IN_ALL if kind == devices.GPU else math.inf
    with tempfile.TemporaryDirectory() as folder:
        ranks = devices.DeviceRanks(kind, folder)
        weights = [path.resolve() for path in options.weights]
        try:
            bench = Bench(ranks, Path(folder), weights, deadline)
            result = bench.check(parts, options.only or parts)
        finally:
            ranks.stop()
    name = torch.cuda.get_device_name() if kind == devices.GPU else kind
    machine = {"device": name, "ranks": ranks.all.size, "torch": torch.__version__}
    result = machine | result | {"seconds": round(time.monotonic() - STARTED)}
    print(json.dumps(result, indent=2), file=output, flush=True)
    return int(not result["passed"])


if __name__ == "__main__":
    # The runs talk on stdout, in other processes too.
    real_stdout = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    sys.exit(main(sys.argv[1:], real_stdout))
