"""The handwritten digits that ship with scikit-learn."""

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

from finetune_app.config import Config
from finetune_app.data.samples import TRAIN, Found, Listing, NumberedNames, split_codes
from finetune_app.runtime.world import World


def find(config: Config, world: World, label_kind: str) -> Found:
    digits = load_digits()
    pixels = (digits.images * (255 / 16)).round().astype(np.uint8)
    names, splits = NumberedNames({"digits": len(pixels)}), split_codes([TRAIN] * len(pixels))
    listing = Listing(names, splits, list(map(str, digits.target_names)), digits.target)
    return Found(listing, lambda row: Image.fromarray(pixels[row]), "digits")
