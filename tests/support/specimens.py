"""Pictures of made-up objects, and other shots and copies of them."""

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance


def specimen(seed, side=64):
    """A few coloured shapes."""
    random = np.random.default_rng(seed)
    image = Image.new("RGB", (4 * side, 4 * side), tuple(random.integers(40, 200, 3).tolist()))
    pen = ImageDraw.Draw(image)
    for _ in range(9):
        corner = random.uniform(0, 3 * side, 2)
        box = (*corner, *(corner + random.uniform(0.3 * side, 1.5 * side, 2)))
        draw = pen.ellipse if random.random() < 0.5 else pen.rectangle
        draw(box, fill=tuple(random.integers(0, 200, 3).tolist()))
    return image.resize((side, side), Image.Resampling.LANCZOS)


def shot(image, seed):
    """A little to one side, and at another exposure."""
    random = np.random.default_rng(seed)
    size = np.array(image.size)
    corner = random.uniform(0, 0.04, 2) * size
    shifted = image.resize(image.size, box=(*corner, *(corner + 0.96 * size)))
    return ImageEnhance.Brightness(shifted).enhance(random.uniform(0.75, 1.25))


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def specimen_of(name):
    """Files are named SPECIMEN_ANYTHING."""
    return int(name.rpartition("/")[2].partition("_")[0])
