"""What `suggest` gains over random picks, and how long it takes on 100,000 stored embeddings.

    python benchmarks/suggest.py SET/ [SET/ ...]

A set has train/ and test/ with class folders. For each seed the pool is a random part of train/,
and its labels are revealed as they are picked. The model is the fitted head on a frozen backbone.
"""

import argparse
import os
import subprocess
import sys
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from finetune_app.cli.compose import compose
from finetune_app.data.images.formats import read_file
from finetune_app.extras.suggest.command import most_useful, untrained
from finetune_app.tasks.registry import new_task

BACKBONE = "timm/mobilenetv3_large_100.ra_in1k"
CACHE = Path("runs/frozen-features")
ROUNDS = 4, 6, 8  # labels a class after each
POOL_SHARE, LARGEST_POOL = 0.9, 1500


def frozen_features(folder: Path, cache: Path) -> dict[str, np.ndarray]:
    if not (file := cache / f"{folder.name}.npz").exists():
        config = compose(["model=auto", f"search.models=[{BACKBONE}]"])
        predictor, arrays = untrained(config, [folder / "train"], 32, "auto"), {}
        classes = sorted(path.name for path in (folder / "train").iterdir())
        for split in ("train", "test"):
            paths = sorted(folder.glob(f"{split}/*/*"))
            rows = predictor.rows(predictor.embeddings, paths, read_file)
            arrays[split] = np.stack([row for _, row in rows])
            arrays[f"{split}_labels"] = np.array([classes.index(p.parent.name) for p in paths])
        cache.mkdir(parents=True, exist_ok=True)
        np.savez(file, **arrays)
    return dict(np.load(file))


def simulate(data: dict[str, np.ndarray], seed: int) -> list[tuple[float, float]]:
    """The test accuracy after each round, with suggested and with random picks.

    Both start a later round from the suggested labels, so that no lead is carried over.
    """
    random, classes = np.random.default_rng(seed), data["train_labels"].max() + 1
    size = min(LARGEST_POOL, int(POOL_SHARE * len(data["train"])))
    members = random.permutation(len(data["train"]))[:size]
    pool, labels = data["train"][members], data["train_labels"][members]

    def learn(rows: np.ndarray) -> tuple[float, np.ndarray]:
        known, targets = np.unique(labels[rows], return_inverse=True)
        task = new_task("single_label", list(map(str, known)))
        weight, bias, _ = task.fit_head(torch.from_numpy(pool[rows]), targets)
        test, own = (x @ weight.numpy().T + bias.numpy() for x in (data["test"], pool))
        return np.mean(known[test.argmax(1)] == data["test_labels"]), task.doubt(task.values(own))

    labelled, doubt, scores = np.zeros(0, int), np.ones(size), []
    for total in ROUNDS:
        rest, count = np.setdiff1d(range(size), labelled), total * classes - len(labelled)
        by_lot = learn(np.append(labelled, random.permutation(rest)[:count]))[0]
        picks = most_useful(pool[rest], doubt[rest], pool[labelled], count)
        labelled = np.append(labelled, [rest[row] for row, _ in islice(picks, count)])
        accuracy, doubt = learn(labelled)
        scores.append((accuracy, by_lot))
    return scores


def time_stored(real: np.ndarray, count: int = 100_000) -> None:
    """The whole command, on blends of real embeddings that have no image files."""
    random = np.random.default_rng(0)
    first, second = random.integers(len(real), size=(2, count))
    with TemporaryDirectory() as folder:
        paths = [f"{folder}/{number}.jpg" for number in range(count)]
        np.savez(f"{folder}/e.npz", paths=paths, embeddings=0.8 * real[first] + 0.2 * real[second])
        entry = "import sys; from finetune_app.cli.commands import main; sys.exit(main())"
        words = "suggest", BACKBONE, f"{folder}/e.npz", "--output", f"{folder}/next.csv"
        before = os.times()
        subprocess.run([sys.executable, "-c", entry, *words], check=True)
        *_, user, system, wall = np.subtract(os.times(), before)
    print(f"{count:,} embeddings: {user + system:.0f} s of CPU time, {wall:.0f} s on the clock")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", type=Path, nargs="+")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--cache", type=Path, default=CACHE, help="keeps the features")
    options = parser.parse_args()
    for folder in options.sets:
        data = frozen_features(folder, options.cache)
        scores = 100 * np.array([simulate(data, seed) for seed in range(options.seeds)])
        for total, (suggested, by_lot) in zip(ROUNDS, scores.transpose(1, 2, 0), strict=True):
            gains = suggested - by_lot
            print(
                f"{folder.name}, {total} labels a class: {suggested.mean():.1f}% against "
                f"{by_lot.mean():.1f}%, {gains.mean():+.1f} ± {gains.std() / len(gains) ** 0.5:.1f}"
            )
    time_stored(data["train"])


if __name__ == "__main__":
    main()
