"""How a run's start grows with its data: seconds to step 1 and memory, on Parquet shards.

    python benchmarks/large_set.py 100000 1000000 [--resume]

Each set is started twice: cold, when the datasets library copies its shards into Arrow files, and
warm. `--resume` also stops the last set's run on two ranks and finishes it on one.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
from measure import machine
from PIL import Image
from pyarrow import parquet

SHARD_ROWS, CLASSES, PICTURES = 50_000, 100, 5_000
SETTINGS = [
    *("data=huggingface", "data.name=shards", "cache.dir=cache", "tracker=none", "precision=fp32"),
    *("model=timm", "model.name=test_vit", "model.pretrained=false", "data.image_size=16"),
    *("thaw.phases=[{thaw:[all],steps:6}]", "train.log_every_steps=1", "optim=sgd"),
    "data.validation_fraction=0.001",
]


def write_shards(folder: Path, count: int) -> None:
    """Tiny PNGs, each of which recurs: encoding a million would take longer than the runs."""
    random, pictures = np.random.default_rng(0), []
    for pixels in random.integers(0, 256, (PICTURES, 8, 8, 3), np.uint8):
        Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
        pictures.append(file.getvalue())
    folder.mkdir()
    for start in range(0, count, SHARD_ROWS):
        chosen = random.integers(PICTURES, size=min(SHARD_ROWS, count - start))
        images = pa.StructArray.from_arrays([pa.array(pictures).take(chosen)], ["bytes"])
        table = pa.table({"image": images, "label": chosen % CLASSES})
        parquet.write_table(table, folder / f"train-{start // SHARD_ROWS:05}.parquet")


def train(folder: str, name: str, *extra: str, ranks: int = 1) -> subprocess.Popen[bytes]:
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launcher = [*launcher, f"--nproc-per-node={ranks}"] if ranks > 1 else []
    command = [
        sys.executable,
        *launcher,
        "-m",
        "finetune_app",
        *SETTINGS,
        f"run.dir={name}",
        *extra,
    ]
    with Path(folder, "log.txt").open("w") as log:
        return subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)


def finish(process: subprocess.Popen[bytes], folder: str) -> None:
    if process.wait():
        raise SystemExit(Path(folder, "log.txt").read_text())


def steps(folder: str, name: str) -> list[dict[str, float]]:
    events = map(json.loads, Path(folder, name, "events.jsonl").read_text().splitlines())
    return [event for event in events if event["event"] == "train"]


def time_the_start(folder: str, name: str) -> str:
    """Anonymous memory leaves out the mapped Arrow files, which all ranks share."""
    cpu_before = sum(os.times()[2:4])
    started, process, peaks = time.time(), train(folder, name), {"VmHWM": 0, "RssAnon": 0}
    while process.poll() is None:
        for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
            if (key := line.partition(":")[0]) in peaks:
                peaks[key] = max(peaks[key], int(line.split()[1]) // 1000)
        time.sleep(0.05)
    finish(process, folder)
    seconds = steps(folder, name)[0]["time"] - started
    return (
        f"{seconds:.1f} s to step 1, {sum(os.times()[2:4]) - cpu_before:.1f} CPU s in all, "
        f"peak {peaks['VmHWM']} MB, {peaks['RssAnon']} MB anonymous"
    )


def resume_gap(folder: str) -> float:
    finish(train(folder, "parts", "run.max_steps=3", ranks=2), folder)
    finish(train(folder, "parts"), folder)
    pairs = zip(steps(folder, "warm"), steps(folder, "parts"), strict=True)
    return max(abs(whole["loss"] - resumed["loss"]) for whole, resumed in pairs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", nargs="+", type=int)
    parser.add_argument("--resume", action="store_true")
    arguments = parser.parse_args()
    print(machine())
    for count in arguments.counts:
        with tempfile.TemporaryDirectory() as folder:
            write_shards(Path(folder, "shards"), count)
            for name in ("cold", "warm"):
                print(f"{count:,} images, {name}: {time_the_start(folder, name)}", flush=True)
            if arguments.resume and count == arguments.counts[-1]:
                print(f"From 2 ranks to 1, step losses differ by {resume_gap(folder):.1e}")
