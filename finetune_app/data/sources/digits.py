"""The handwritten digits that ship with scikit-learn."""

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

from finetune_app.core.config import Config
from finetune_app.core.world import World
from finetune_app.data.labels.kind import Labels
from finetune_app.data.labels.one_class import OneClass
from finetune_app.data.samples import TRAIN, Source, split_codes


def find(config: Config, world: World, kind: type[Labels]) -> Source:
    digits = load_digits()
    pixels = (digits.images * (255 / 16)).round().astype(np.uint8)
    return Source(
        "digits/{}".format,
        split_codes([TRAIN] * len(pixels)),
        OneClass.of(map(str, digits.target)),
        load_row=lambda row: Image.fromarray(pixels[row]),
        stamp="digits",
    )
