"""Write a subset of Fashion-MNIST as class folders, from its idx files."""

import argparse
import gzip
from pathlib import Path

import numpy as np
from PIL import Image

SUBSET = {"train": ("train", 3000), "validation": ("t10k", 1000)}


def read_idx(path: Path, header_bytes: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="holds train-images-idx3-ubyte.gz and the rest")
    parser.add_argument("output", type=Path)
    options = parser.parse_args()
    for split, (prefix, count) in SUBSET.items():
        images = read_idx(options.source / f"{prefix}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
        labels = read_idx(options.source / f"{prefix}-labels-idx1-ubyte.gz", 8)
        for index in range(count):
            folder = options.output / split / str(labels[index])
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(images[index]).save(folder / f"{index}.png")


if __name__ == "__main__":
    main()
