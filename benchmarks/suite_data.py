"""Lay out the suite's data sets as train/ and test/, so that no choice sees the test part."""

import argparse
import gzip
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from sklearn.datasets import load_digits

PHOTO_SETS = ("clothing", "signs", "cells")
FASHION = {"train": ("train", 1500), "test": ("t10k", 1000)}
TRAINING_DIGITS = 1200


def read_idx(path: Path, header_bytes: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)


def write_images(folder: Path, images: np.ndarray, labels: np.ndarray) -> None:
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / str(label) / f"{index}.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "photos", type=Path, help=f"holds {', '.join(PHOTO_SETS)}, grocery and leaves"
    )
    parser.add_argument("fashion", type=Path, help="holds train-images-idx3-ubyte.gz and the rest")
    parser.add_argument("output", type=Path)
    options = parser.parse_args()

    for name in PHOTO_SETS:  # the published validation part becomes the test part
        (options.output / name).mkdir(parents=True)
        for split, published in (("train", "train"), ("test", "validation")):
            (options.output / name / split).symlink_to(options.photos.absolute() / name / published)
    (options.output / "grocery").symlink_to(options.photos.absolute() / "grocery")
    leaves = options.photos.absolute() / "leaves"
    for row in pd.read_csv(leaves / "labels.csv").itertuples():
        (folder := options.output / "leaves" / row.split / row.label).mkdir(
            parents=True, exist_ok=True
        )
        (folder / Path(row.file).name).symlink_to(leaves / row.file)
    for split, (prefix, count) in FASHION.items():
        images = read_idx(options.fashion / f"{prefix}-images-idx3-ubyte.gz", 16)
        labels = read_idx(options.fashion / f"{prefix}-labels-idx1-ubyte.gz", 8)
        folder = options.output / "fashion" / split
        write_images(folder, images.reshape(-1, 28, 28)[:count], labels[:count])
    digits = load_digits()
    pixels = (digits.images * (255 / 16)).round().astype(np.uint8)
    for split, part in (("train", slice(TRAINING_DIGITS)), ("test", slice(TRAINING_DIGITS, None))):
        write_images(options.output / "digits" / split, pixels[part], digits.target[part])


if __name__ == "__main__":
    main()
