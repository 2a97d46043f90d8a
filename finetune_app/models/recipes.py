"""How each family of pretrained weights thaws best: what `auto` stands for in its keys."""

import re
import statistics
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import nn

from finetune_app.models.libraries.library import Blueprint


class Recipe(NamedTuple):
    learning_rate: float  # optim.lr, for AdamW
    depth_decay: float = 1.0  # thaw.depth_decay
    augment_policy: str = "none"  # augment.policy. A small network has no capacity to spare for it


# By the family's name. The first match counts. The evidence is in docs/reference/performance.md.
_RECIPES = {
    # A transformer's first blocks lose their general features at the rate that its last ones need.
    # Over twelve blocks, this is the usual 0.75 for each.
    "*dinov2*": Recipe(1e-4, depth_decay=0.03, augment_policy="auto"),
    "convnext*": Recipe(3e-4, depth_decay=0.1),
    # Their weights are larger than usual, though not as large as those below.
    "mobilenet*": Recipe(3e-4),
    "efficientnet*": Recipe(3e-4),
    "*": Recipe(1e-4),
}
# Before a BatchNorm only a weight's direction counts, so larger weights need larger steps. The
# ResNets of timm's a1 training, which microsoft/resnet-50 is a copy of, barely move at 1e-4.
_LARGE_RESNET = Recipe(1.5e-3)
_LARGE_RESNET_NAMES = re.compile(r"resnet\w+\.a1_in1k|microsoft/resnet-50")
_LARGE_FILTER_NORM = 2.5


def recipe_for(blueprint: Blueprint, pretrained: nn.Module | None) -> Recipe:
    """`pretrained` is the model if it has its weights. Otherwise their name must do."""
    if blueprint.family.startswith("resnet") and _has_large_filters(blueprint, pretrained):
        return _LARGE_RESNET
    pattern = next(pattern for pattern in _RECIPES if fnmatchcase(blueprint.family, pattern))
    return _RECIPES[pattern]


def _has_large_filters(blueprint: Blueprint, pretrained: nn.Module | None) -> bool:
    if pretrained is None:
        return bool(_LARGE_RESNET_NAMES.fullmatch(blueprint.weights_name))
    norms = []
    for weight in pretrained.parameters():
        if weight.shape[2:] == (3, 3):
            norms.append(float(weight.detach().flatten(1).norm(dim=1).mean()))
    return bool(norms) and statistics.median(norms) > _LARGE_FILTER_NORM
