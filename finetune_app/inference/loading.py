"""The public way to open a model folder from Python."""

from functools import partial
from pathlib import Path

import torch
from PIL import Image
from torch import nn

from finetune_app.data.decode import decode
from finetune_app.data.preprocessing import Preprocessing
from finetune_app.models.model_folder import read_model


def load_model(path: str | Path, *, trust_code: bool = False) -> nn.Module:
    """The backbone in a model folder, on the CPU and in evaluation mode.

    It gains two attributes. `classes` names its outputs in order. `preprocess(image)` turns a
    path or a PIL image into the (3, H, W) tensor that it takes. `trust_code` allows a model whose
    `_target_` is a function to call it.
    """
    classifier = read_model(path, trust_code)
    preprocess = partial(_preprocess, classifier.preprocessing)
    vars(classifier.module).update(classes=classifier.classes, preprocess=preprocess)
    return classifier.module


def _preprocess(preprocessing: Preprocessing, image: str | Path | Image.Image) -> torch.Tensor:
    content = image.copy() if isinstance(image, Image.Image) else Path(image).read_bytes()
    return preprocessing.centre_view(torch.tensor(decode(content, preprocessing))[None])[0]
