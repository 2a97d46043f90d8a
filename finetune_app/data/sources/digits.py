"""The handwritten digits that ship with scikit-learn."""

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

from finetune_app.core.config import Config
from finetune_app.core.errors import UserError
from finetune_app.core.world import World
from finetune_app.data.labels.kind import Labels
from finetune_app.data.labels.one_class import OneClass
from finetune_app.data.samples import TRAIN, Source, split_codes


def find(config: Config, world: World, kind: type[Labels]) -> Source:
    if config.data.root:  # this is the default source, so the user forgot to choose another
        raise UserError(
            "data.root would be ignored: add +experiment=folder or data=folder to train on it."
        )
    digits = load_digits()
    pixels = (digits.images * (255 / 16)).round().astype(np.uint8)  # from levels 0 to 16
    return Source(
        name_row="digits/{}".format,
        splits=split_codes([TRAIN] * len(pixels)),
        labels=OneClass.of(str(digit) for digit in digits.target),
        load_row=lambda row: Image.fromarray(pixels[row]),
        stamp="digits",
    )
