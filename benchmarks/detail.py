"""Make textured images of which half have one small flaw, or check a model's spots on them.

python benchmarks/detail.py make flaws/
finetune-app predict MODEL flaws/test --spots 1 --output found.jsonl
python benchmarks/detail.py check flaws/ found.jsonl
"""

import argparse
import json
import math
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage

FLAW, NEAR = 12, 16  # pixels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["make", "check"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("predictions", type=Path, nargs="?")
    parser.add_argument("--count", type=int, default=200, help="a fifth of them are for the test")
    parser.add_argument("--side", type=int, default=2048)
    options = parser.parse_args()
    if options.action == "make":
        make(options.folder, options.count, options.side)
    else:
        check(options.folder, options.predictions)


def make(folder: Path, count: int, side: int) -> None:
    """A flaw is a square of one grey, which is also a common one in the texture."""
    random, places = np.random.default_rng(0), {}
    for number in range(count):
        texture = ndimage.gaussian_filter(random.standard_normal((side, side), np.float32), 1.5)
        texture /= texture.std()
        if has_flaw := number % 2:
            y, x = random.integers(0, side - FLAW, 2).tolist()
            texture[y : y + FLAW, x : x + FLAW] = random.uniform(-1, 1)
            places[f"{number}.png"] = [x + FLAW / 2, y + FLAW / 2]
        split = "test" if number // 2 % 5 == 0 else "train"
        path = folder / split / ("flawed" if has_flaw else "good") / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = (128 + 30 * texture).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(path, compress_level=1)
    (folder / "places.json").write_text(json.dumps(places))


def check(folder: Path, predictions: Path) -> None:
    places, misses = json.loads((folder / "places.json").read_text()), []
    for row in map(json.loads, predictions.read_text().splitlines()):
        if place := places.get(Path(row["path"]).name):
            spots = [(s["x"], s["y"]) for s in row["spots"] if s["label"] == "flawed"]
            misses.append(math.dist(place, spots[0]) if spots else math.inf)
    near = sum(miss <= NEAR for miss in misses)
    print(f"{near} of {len(misses)} within {NEAR} px; the median is {np.median(misses):.1f} px")


if __name__ == "__main__":
    main()
