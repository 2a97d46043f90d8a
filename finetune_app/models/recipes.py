"""The AdamW rate that suits each family of weights, which `optim.lr=auto` stands for."""

import re
import statistics

from torch import nn

DEPTH_DECAY = 1.0  # `thaw.depth_decay=auto`, for every family

_USUAL, _DINOV2 = 1e-4, 5e-5
# Before a BatchNorm only a weight's direction counts, so larger weights need larger steps. The
# ResNets of timm's a1 training, which microsoft/resnet-50 is a copy of, barely move at 1e-4.
_LARGE_RESNET = 1.5e-3
_MOBILE = 3e-4  # their weights lie between the two
_LARGE_FILTER_NORM = 2.5
_KNOWN_LARGE = re.compile(r"resnet\w+\.a1_in1k|microsoft/resnet-50")


def choose_rate(family: str, name: str, loaded: nn.Module | None) -> float:
    """`loaded` is the model if it has its pretrained weights. Otherwise their name must do."""
    if "dinov2" in family:
        return _DINOV2
    if family.startswith(("mobilenet", "efficientnet")):
        return _MOBILE
    if family.startswith("resnet"):
        is_large = _has_large_filters(loaded) if loaded else _KNOWN_LARGE.fullmatch(name)
        return _LARGE_RESNET if is_large else _USUAL
    return _USUAL


def _has_large_filters(model: nn.Module) -> bool:
    filters = [p.detach().flatten(1) for p in model.parameters() if p.shape[2:] == (3, 3)]
    norms = [float(weight.norm(dim=1).mean()) for weight in filters]
    return bool(norms) and statistics.median(norms) > _LARGE_FILTER_NORM
