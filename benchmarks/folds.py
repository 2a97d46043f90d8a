"""How honest and how steady a cross-validated score is.

    python benchmarks/folds.py draws DATA [--features FILE]
    python benchmarks/folds.py lot DATA [OVERRIDE ...]

DATA has class folders under train/, and for `draws` under validation/ or test/.
"""

import argparse
import csv
import json
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from finetune_app.cli.composing import compose
from finetune_app.config import TrainConfig
from finetune_app.data.folds import deal
from finetune_app.run.train import run_training
from finetune_app.runtime.world import World
from finetune_app.tasks.single_label import SingleLabel

BACKBONE, IMAGES, FOLDS, DRAWS, SEEDS = "mobilenetv3_large_100.ra_in1k", 200, 5, 40, 10


@torch.no_grad()
def frozen_features(data: Path) -> list[tuple[torch.Tensor, np.ndarray]]:
    model = timm.create_model(BACKBONE, pretrained=True, num_classes=0).eval()
    squash = {"crop_pct": 1.0, "crop_mode": "squash"}
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model) | squash)
    held_out = next(path for name in ("validation", "test") if (path := data / name).exists())
    folders = (ImageFolder(path, transform) for path in (data / "train", held_out))
    return [
        (torch.cat([model(x) for x, _ in DataLoader(images, 16)]), np.array(images.targets))
        for images in folders
    ]


def draws(data: Path, stored: Path | None) -> None:
    """The run's own folds and head fit, on features that are computed once."""
    if stored and stored.exists():
        splits = torch.load(stored, weights_only=False)
    else:
        splits = frozen_features(data)
        if stored:
            torch.save(splits, stored)
    (features, labels), (new, truth) = splits
    classes, gaps = list(map(str, range(labels.max() + 1))), []

    def answers(task: SingleLabel, rows: np.ndarray, asked: torch.Tensor) -> np.ndarray:
        weight, bias, _ = task.fit_head(features[rows], labels[rows])
        return (asked @ weight.T + bias).argmax(1).numpy()

    for seed in range(DRAWS):
        rows = np.random.default_rng(seed).choice(len(labels), IMAGES, replace=False)
        task = SingleLabel.for_training(TrainConfig(), classes, labels[rows])
        folds, right = deal(labels[rows], rows, FOLDS, seed), np.zeros(IMAGES, bool)
        for own in (folds == fold for fold in range(FOLDS)):
            right[own] = answers(task, rows[~own], features[rows[own]]) == labels[rows[own]]
        shipped = np.mean(answers(task, rows, new) == truth)
        # Any one fold is a stratified hold-out of a fifth, so all five are counted as such.
        alone = np.array([right[folds == fold].mean() for fold in range(FOLDS)])
        gaps.append(
            [shipped, right.mean(), abs(right.mean() - shipped), abs(alone - shipped).mean()]
        )
    shipped, pooled, by_folds, by_one = 100 * np.mean(gaps, 0)
    print(f"Accuracy: {shipped:.1f}% for the shipped model, {pooled:.1f}% by cross-validation.")
    print(f"Mean gap: {by_folds:.2f} points with folds, {by_one:.2f} with one hold-out.")
    print(f"Folds are closer by {1 - by_folds / by_one:.0%}.")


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
    parser.add_argument("--features", type=Path, help="keeps the features for the next time")
    options = parser.parse_args()
    if options.experiment == "draws":
        draws(options.data, options.features)
    else:
        lot(options.data, options.overrides)
