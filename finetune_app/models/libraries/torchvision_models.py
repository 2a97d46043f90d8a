"""torchvision's classifiers, named as in `resnet50.IMAGENET1K_V2`."""

import re
from collections import OrderedDict
from typing import Any

from torch import nn

from finetune_app.core.config import ModelConfig
from finetune_app.core.errors import UserError, suggestion
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.models.libraries.library import CHANNELS, Blueprint, Library, Size, building
from finetune_app.models.mapped import Weights
from finetune_app.models.matching import set_input_channels
from finetune_app.models.origin import Architecture, Origin

# The published DenseNets say `norm.1` for `norm1`, which torchvision mends only in its download.
_DENSENET_NUMBER = re.compile(r"(denselayer\d+\.(?:norm|conv))\.(?=[12]\.)")


class Torchvision(Library):
    # As in torchvision's own training script.
    no_decay_patterns = ("class_token", "*.pos_embedding", "*.relative_position_bias_table")

    def describe(self, config: ModelConfig, image_size: Size | None, origin: Origin) -> Blueprint:
        name, published = _look_up(str(config.name))
        transforms = published.transforms()
        side = transforms.crop_size[0]
        preprocessing = Preprocessing(
            image_size or side,
            mean=tuple(transforms.mean),
            std=tuple(transforms.std),
            interpolation=transforms.interpolation.value,
            crop_pct=side / transforms.resize_size[0],
        )
        args: dict[str, Any] = {}
        if name.startswith("vit_"):
            args = {"image_size": preprocessing.input_size[0]}
        elif name in ("googlenet", "inception_v3"):  # what torchvision sets when it loads them
            args = {"transform_input": True, "aux_logits": False, "init_weights": False}
        architecture = Architecture("torchvision", name, args | config.args)
        return Blueprint(architecture, preprocessing, pretrained_size=(side, side), family=name)

    def create(self, architecture: Architecture, classes: int) -> nn.Module:
        from torchvision.models import get_model

        args = dict(architecture.args)
        channels = args.pop(CHANNELS, 3)
        if channels != 3 and "transform_input" in args:
            args["transform_input"] = False  # it would keep only three channels
        with building(architecture.name):
            model = get_model(architecture.name, num_classes=classes, **args)
            set_input_channels(model, channels)
        return model

    def fetch(self, config: ModelConfig) -> Weights:
        _, published = _look_up(str(config.name))
        return published.get_state_dict(check_hash=True, weights_only=True)

    def convert(self, module: nn.Module, weights: Weights) -> Weights:
        from torchvision.models.vision_transformer import VisionTransformer, interpolate_embeddings

        if isinstance(module, VisionTransformer) and "encoder.pos_embedding" in weights:
            weights = interpolate_embeddings(
                module.image_size, module.patch_size, OrderedDict(weights)
            )
        return {_DENSENET_NUMBER.sub(r"\1", name): tensor for name, tensor in weights.items()}


def _look_up(full_name: str) -> tuple[str, Any]:
    """The architecture's name, and torchvision's entry for the weights."""
    from torchvision import models

    name, _, tag = full_name.partition(".")
    names = models.list_models(models)
    if name not in names:
        raise UserError(f"torchvision has no classifier '{name}'. {suggestion(name, names)}")
    versions = models.get_model_weights(name).__members__
    tag = tag or "DEFAULT"
    if tag not in versions:
        raise UserError(f"torchvision has no weights '{full_name}'. {suggestion(tag, versions)}")
    return name, versions[tag]
