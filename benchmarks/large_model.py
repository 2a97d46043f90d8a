"""Each rank's peak anonymous memory over whole runs of ViTs that differ only in width. Linux only.

    python benchmarks/large_model.py                           # memory for each byte of weights
    python benchmarks/large_model.py --widths 1536 --depth 36  # a billion parameters

A run trains the head, thaws the top block, stops, resumes, and writes its model folder. Mapped
files do not count: the system can drop their pages, and all ranks share them.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image


def write_images(root: Path) -> None:
    generator = np.random.default_rng(0)
    for split in ("train", "val"):
        for number in range(8):
            path = root / split / "ab"[number % 2] / f"{number}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(generator.integers(0, 256, (16, 16, 3), dtype=np.uint8)).save(path)


def anonymous_bytes(pid: str) -> int:
    fields = dict(
        line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines()
    )
    return sum(int(fields.get(key, "0").split()[0]) for key in ("RssAnon", "RssShmem")) * 1024


def peak_of_ranks(command: list[str], folder: Path) -> int:
    """The largest that any child of torchrun was, looking 50 times a second."""
    with open(folder / "output.txt", "w+") as log:
        process, peak = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log), 0
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children")
        while process.poll() is None:
            with suppress(OSError):  # a rank has just ended
                peak = max([peak, *map(anonymous_bytes, children.read_text().split())])
            time.sleep(0.02)
        if process.returncode:
            log.seek(0)
            raise SystemExit(f"{' '.join(command)} failed:\n{log.read()}")
    return peak


def measure(width: int, options: argparse.Namespace) -> tuple[int, int]:
    """The size of the weights, and the peak."""
    top = f"blocks.{options.depth - 1}"
    command = [
        *(sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"),
        *(f"--nproc-per-node={options.ranks}", "-m", "finetune_app", "+experiment=folder"),
        *("data.root=images", "data.image_size=16", "data.batch_size=8", "cache.views=1"),
        *("model=vit_base", "model.pretrained=false", f"+model.args.depth={options.depth}"),
        *(f"+model.args.embed_dim={width}", "+model.args.num_heads=8", "precision=fp32"),
        *("engine.keep_frozen=false", "run.dir=run", "cache.dir=cache", "cache.trunk=true"),
        f"thaw.phases=[{{thaw:[head],steps:1}},{{thaw:[{top}],steps:2}}]",
        *("tracker=none", "run.threads=1", *options.overrides),
    ]
    with tempfile.TemporaryDirectory(dir=options.scratch) as name:
        folder = Path(name)
        write_images(folder / "images")
        launches = [["run.max_steps=2"], []] if options.resume else [[]]
        peaks = [peak_of_ranks(command + extra, folder) for extra in launches]
        assert json.loads((folder / "run/summary.json").read_text())["steps"] == 3
        weights = (folder / "run/model/model.safetensors").stat().st_size
        saved = max((folder / "run/checkpoints").glob("step-*"))
        checkpoint = sum(path.stat().st_size for path in saved.iterdir())
    print(
        f"width {width}: {weights / 4e6:,.0f}M parameters, {weights / 1e6:,.0f} MB; a checkpoint "
        f"{checkpoint / 1e6:,.0f} MB; peak of a rank in each launch "
        f"{', '.join(f'{peak / 1e6:,.0f}' for peak in peaks)} MB",
        flush=True,
    )
    return weights, max(peaks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--widths", type=int, nargs="+", default=[128, 768])
    parser.add_argument("--depth", type=int, default=36)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--resume", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--scratch", help="a folder on disk, for three times the weights")
    parser.add_argument("--overrides", nargs="+", default=[], help="such as engine=fsdp2")
    options = parser.parse_args()
    sizes, peaks = zip(*(measure(width, options) for width in options.widths), strict=True)
    if len(sizes) > 1:
        print(f"Each byte of weights adds {np.polyfit(sizes, peaks, 1)[0]:.2f} bytes to the peak.")


if __name__ == "__main__":
    main()
