"""Give a model that was made for RGB another number of input channels."""

import torch
from torch import nn


def widened(weight: torch.Tensor, wanted: torch.Size) -> torch.Tensor:
    """RGB filters in the wanted shape, as timm's `in_chans` makes them. Others stay as they are."""
    if len(wanted) != 4 or wanted[1] == 3 or weight.shape != (wanted[0], 3, *wanted[2:]):
        return weight
    from timm.models import adapt_input_conv

    return adapt_input_conv(wanted[1], weight.detach())


def first_convolution(module: nn.Module) -> nn.Conv2d | None:
    return next((layer for layer in module.modules() if isinstance(layer, nn.Conv2d)), None)


def with_channels(module: nn.Module, channels: int) -> nn.Module:
    """For a model whose constructor cannot be told. One that fits already is left alone."""
    layers = (layer for layer in module.modules() if isinstance(layer, nn.Conv2d))
    first = next((layer for layer in layers if layer.in_channels in (3, channels)), None)
    if first and first.in_channels != channels:
        outputs, _, *window = first.weight.shape
        first.weight.data = widened(first.weight, torch.Size([outputs, channels, *window]))
        first.in_channels = channels
    return module
