import numpy as np
from PIL import Image

TINTS = {"red": 0, "green": 1, "blue": 2}


def picture(seed, tint=0, size=(24, 20)):
    """Noise with a slight tint: learnable, but not at once."""
    random = np.random.default_rng(seed)
    pixels = random.integers(0, 160, (size[1], size[0], 3)) + random.integers(0, 50, 3)
    pixels[..., tint] += 40
    return Image.fromarray(pixels.astype(np.uint8))


def make_photos(root, counts, seed=0):
    for number, (label, count) in enumerate(counts.items()):
        (root / label).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            image = picture([seed, number, index], TINTS.get(label, number % 3))
            image.save(root / label / f"{seed}-{number}-{index:02}.png")
    return root
