"""How honest and how steady a cross-validated score is.

    python benchmarks/folds.py draws DATA
    python benchmarks/folds.py lot DATA [OVERRIDE ...]

DATA has class folders under train/, and for `draws` under test/.
"""

import argparse
import csv
import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from suggest import CACHE, frozen_features

from finetune_app.cli.compose import compose
from finetune_app.core.config import TrainConfig
from finetune_app.core.world import World
from finetune_app.data.split import deal
from finetune_app.run.train import run_training
from finetune_app.tasks.registry import new_task
from finetune_app.tasks.task import Task

IMAGES, FOLDS, DRAWS, SEEDS = 200, 5, 40, 10


def draws(data: Path, cache: Path) -> None:
    """The run's own folds and head fit, on features that are computed once."""
    stored = frozen_features(data, cache)
    features, new = torch.from_numpy(stored["train"]), torch.from_numpy(stored["test"])
    labels, truth = stored["train_labels"], stored["test_labels"]
    classes, gaps = list(map(str, range(labels.max() + 1))), []

    def answers(task: Task, rows: np.ndarray, asked: torch.Tensor) -> np.ndarray:
        weight, bias, _ = task.fit_head(features[rows], labels[rows])
        return (asked @ weight.T + bias).argmax(1).numpy()

    for seed in range(DRAWS):
        rows = np.random.default_rng(seed).choice(len(labels), IMAGES, replace=False)
        task = new_task("single_label", classes)
        task.prepare(TrainConfig(), labels[rows])
        folds, right = deal(labels[rows], rows, FOLDS, seed), np.zeros(IMAGES, bool)
        for own in (folds == fold for fold in range(FOLDS)):
            right[own] = answers(task, rows[~own], features[rows[own]]) == labels[rows[own]]
        rest = np.setdiff1d(range(len(labels)), rows)
        shipped = np.array(
            [
                np.mean(answers(task, rows, new) == truth),
                np.mean(answers(task, rows, features[rest]) == labels[rest]),
            ]
        )
        # Any one fold is a stratified hold-out of a fifth, so all five are counted as such.
        alone = np.array([[right[folds == fold].mean()] for fold in range(FOLDS)])
        gaps.append([shipped, abs(right.mean() - shipped), abs(alone - shipped).mean(0)])
    means = 100 * np.mean(gaps, 0).T
    for where, (score, by_folds, by_one) in zip(
        ("test/", "the rest of train/"), means, strict=True
    ):
        print(
            f"The shipped model has {score:.1f}% on {where}. Folds miss that by {by_folds:.2f} "
            f"points, and one hold-out by {by_one:.2f}: {1 - by_folds / by_one:.0%} closer."
        )


def lot(data: Path, overrides: list[str]) -> None:
    """Whole runs of `auto`, on four labels that are drawn by lot. Chance is 25%."""
    files, scores = sorted(path.absolute() for path in (data / "train").glob("*/*")), []
    for seed in range(SEEDS):
        random = np.random.default_rng(seed)
        chosen = (files[at] for at in random.choice(len(files), IMAGES, replace=False))
        rows = zip(chosen, random.permutation(list("abcd") * (IMAGES // 4)), strict=True)
        with tempfile.TemporaryDirectory() as scratch:
            with open(f"{scratch}/labels.csv", "w", newline="") as file:
                csv.writer(file).writerows([("file", "label"), *rows])
            words = ["+experiment=auto", "data=csv", f"data.labels={scratch}/labels.csv"]
            words += [f"data.folds={FOLDS}", f"seed={seed}", "tracker=none"]
            words += [f"run.dir={scratch}/run", f"cache.dir={scratch}/cache"]
            run_training(compose([*words, *overrides]), World())
            summary = json.loads(Path(scratch, "run/summary.json").read_text())
        scores.append(summary["cross_validation"]["accuracy"])
    print(f"Scores: {scores}")
    print(f"Mean: {np.mean(scores):.1%} ± {np.std(scores, ddof=1) / SEEDS**0.5:.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=["draws", "lot"])
    parser.add_argument("data", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--cache", type=Path, default=CACHE, help="keeps the features")
    options = parser.parse_args()
    if options.experiment == "draws":
        draws(options.data, options.cache)
    else:
        lot(options.data, options.overrides)
