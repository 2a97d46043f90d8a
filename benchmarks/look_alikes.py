"""What keeping look-alikes together does to a run's split and to its score.

    python benchmarks/look_alikes.py gap TRAIN/ TEST/ [--per-class 6]
    python benchmarks/look_alikes.py shots IMAGES/

`gap` fits a head on MobileNetV3 to the class folders in TRAIN, and scores it on those in TEST.
`shots` makes five shots of each of 200 images, under a label drawn at random. Chance is 25%.
"""

import argparse
import contextlib
import io
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance

import finetune_app

FITTED_HEAD = [
    "+experiment=folder",
    "model=timm",
    "model.name=mobilenetv3_large_100.ra_in1k",
    "thaw.phases=[{thaw:[head],steps:1,solve:true}]",
    "tracker=none",
]
SPECIMENS, SHOTS, LARGEST_SHIFT = 200, 5, 0.06


def trained(images: Path, folder: Path, *overrides: str) -> dict[str, Any]:
    with contextlib.redirect_stdout(io.StringIO()):
        run = finetune_app.train(images, folder=folder, overrides=[*FITTED_HEAD, *overrides])
    return dict(run.summary)


def gap(train: Path, test: Path, per_class: int | None, seeds: int, scratch: Path) -> None:
    shutil.copytree(test, scratch / "data/test")
    random = np.random.default_rng(0)
    for folder in sorted(train.iterdir()):
        copied = scratch / "data/train" / folder.name
        copied.mkdir(parents=True)
        for file in random.permutation(sorted(map(str, folder.iterdir())))[:per_class]:
            shutil.copy(file, copied)
    for grouped in ("false", "true"):
        rows = []
        for seed in range(seeds):
            overrides = f"data.group_look_alikes={grouped}", f"seed={seed}"
            summary = trained(scratch / "data", scratch / f"{grouped}-{seed}", *overrides)
            validation, tested = summary["validation"], summary["test"]
            rows.append([validation["samples"], validation["accuracy"], tested["accuracy"]])
        images, validation_score, test_score = np.mean(rows, 0)
        print(
            f"group_look_alikes={grouped}: {validation_score:.1%} on {images:.0f} validation "
            f"images, and {test_score:.1%} on the test images"
        )


def shots(images: Path, seeds: int, scratch: Path) -> None:
    random = np.random.default_rng(0)
    files = random.permutation(sorted(map(str, images.glob("**/*.jpg"))))[:SPECIMENS]
    for number, file in enumerate(files):
        folder = scratch / "data" / "abcd"[number % 4]
        folder.mkdir(parents=True, exist_ok=True)
        image = Image.open(file).convert("RGB")
        size = np.array(image.size)
        for shot in range(SHOTS):
            corner = random.uniform(0, LARGEST_SHIFT, 2) * size
            shifted = image.crop((*corner, *(corner + (1 - LARGEST_SHIFT) * size)))
            exposed = ImageEnhance.Brightness(shifted).enhance(random.uniform(0.7, 1.3))
            exposed.save(folder / f"{number}-{shot}.jpg", quality=90)
    for grouped in ("false", "true"):
        for folds in ("null", "5"):
            scores = []
            for seed in range(seeds):
                overrides = f"data.group_look_alikes={grouped}", f"data.folds={folds}"
                folder = scratch / f"{grouped}-{folds}-{seed}"
                summary = trained(scratch / "data", folder, *overrides, f"seed={seed}")
                scores.append(f"{summary['validation']['accuracy']:.1%}")
            print(f"group_look_alikes={grouped}, folds={folds}: {', '.join(scores)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("measure", choices=["gap", "shots"])
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--per-class", type=int)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        if arguments.measure == "gap":
            train, test = arguments.folders
            gap(train, test, arguments.per_class, arguments.seeds, Path(temporary))
        else:
            shots(arguments.folders[0], arguments.seeds, Path(temporary))
