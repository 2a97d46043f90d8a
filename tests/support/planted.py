"""A small labelled set for each task, with known wrong labels and copies."""

import csv
import json

import numpy as np
from PIL import Image, ImageOps

NAMES = ["=red", "green", "blue"]


def _picture(random, colour):
    """Blotches of its own, over a colour that tells the label."""
    blotches = random.normal(0, 25, (6, 6, 3))
    pixels = (np.asarray(colour) + blotches - blotches.mean((0, 1))).clip(0, 255)
    return Image.fromarray(pixels.astype(np.uint8)).resize((48, 48), Image.Resampling.BICUBIC)


def _labelled(task, random):
    """A colour, its label, and a wrong label."""
    if task == "regression":
        level = random.uniform(0, 1)
        return [60 + 130 * level] * 3, f"{100 * level:.1f}", f"{100 * (level + 0.5) % 100:.1f}"
    on = np.eye(3)[random.integers(3)] if task == "single_label" else random.integers(2, size=3)
    wrong = np.roll(on, 1) if task == "single_label" else 1 - on
    texts = [[name for name, has in zip(NAMES, row, strict=True) if has] for row in (on, wrong)]
    return 70 + 110 * on, *(
        text[0] if task == "single_label" else json.dumps(text) for text in texts
    )


def planted_set(folder, task):
    """The first 4 of 100 training labels are wrong, and two validation images are copies."""
    folder.mkdir()
    random, rows = np.random.default_rng(0), [("file", "label", "split")]
    for number in range(130):
        colour, label, wrong = _labelled(task, random)
        _picture(random, colour).save(folder / f"{number}.png")
        rows.append(
            (f"{number}.png", wrong if number < 4 else label, "val" if number >= 100 else "train")
        )
    Image.open(folder / "50.png").resize((36, 36)).save(folder / "smaller.jpg", quality=90)
    ImageOps.mirror(Image.open(folder / "51.png")).save(folder / "mirrored.png")
    rows += [("smaller.jpg", rows[51][1], "val"), ("mirrored.png", rows[52][1], "val")]
    with (folder / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return "data=csv", f"data.root={folder}", f"data.labels={folder / 'labels.csv'}", f"task={task}"
