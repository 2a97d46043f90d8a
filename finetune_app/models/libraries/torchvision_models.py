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
from finetune_app.models.origin import Architecture, Origin
from finetune_app.models.weights import with_channels

# The published DenseNets say `norm.1` for `norm1`, which torchvision mends only in its download.
_DENSENET_NUMBER = re.compile(r"(denselayer\d+\.(?:norm|conv))\.(?=[12]\.)")


class Torchvision(Library):
    # As in torchvision's own training script.
    no_decay_patterns = "class_token", "*.pos_embedding", "*.relative_position_bias_table"

    def describe(self, config: ModelConfig, image_size: Size | None, origin: Origin) -> Blueprint:
        name, version = _look_up(str(config.name))
        recipe = version.transforms()
        own = recipe.crop_size[0]
        preprocessing = Preprocessing(
            image_size or own,
            tuple(recipe.mean),
            tuple(recipe.std),
            recipe.interpolation.value,
            own / recipe.resize_size[0],
        )
        args: dict[str, Any] = {}
        if name.startswith("vit_"):
            args = {"image_size": preprocessing.input_size[0]}
        if name in ("googlenet", "inception_v3"):  # what torchvision sets when it loads them
            args = {"transform_input": True, "aux_logits": False, "init_weights": False}
        architecture = Architecture("torchvision", name, args | config.args)
        return Blueprint(architecture, preprocessing, (own, own), family=name)

    def create(self, architecture: Architecture, classes: int) -> nn.Module:
        from torchvision.models import get_model

        args = dict(architecture.args)
        if (channels := args.pop(CHANNELS, 3)) != 3 and "transform_input" in args:
            args["transform_input"] = False  # it would keep three of them
        with building(architecture.name):
            return with_channels(
                get_model(architecture.name, num_classes=classes, **args), channels
            )

    def fetch(self, config: ModelConfig) -> Weights:
        _, version = _look_up(str(config.name))
        weights: Weights = version.get_state_dict(check_hash=True, weights_only=True)
        return weights

    def convert(self, module: nn.Module, weights: Weights) -> Weights:
        from torchvision.models import vision_transformer as vit

        if isinstance(module, vit.VisionTransformer) and "encoder.pos_embedding" in weights:
            size = module.image_size
            weights = vit.interpolate_embeddings(size, module.patch_size, OrderedDict(weights))
        return {_DENSENET_NUMBER.sub(r"\1", name): tensor for name, tensor in weights.items()}


def _look_up(full_name: str) -> tuple[str, Any]:
    from torchvision import models

    name, _, tag = full_name.partition(".")
    names = models.list_models(models)
    if name not in names:
        raise UserError(f"torchvision has no classifier '{name}'. {suggestion(name, names)}")
    versions = models.get_model_weights(name).__members__
    if (tag or "DEFAULT") not in versions:
        raise UserError(f"torchvision has no weights '{full_name}'. {suggestion(tag, versions)}")
    return name, versions[tag or "DEFAULT"]
