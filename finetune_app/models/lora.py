"""LoRA: a small trainable path beside a frozen layer, folded into it on export.

A layer keeps its own weight under its own name, so schedules and checkpoints read the same with
and without adapters.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from finetune_app.core.config.schema import LoraConfig
from finetune_app.core.errors import UserError
from finetune_app.models.mapped import Weights
from finetune_app.models.origin import Adapters
from finetune_app.models.probe import Probe
from finetune_app.models.stages import ADAPTER, Stage, is_adapter, is_within_any, select


class Adapter(nn.Module):
    """Adds `scale * up @ down` to a layer's weight, without ever forming that product."""

    def __init__(self, layer: nn.Linear | nn.Conv2d, rank: int, scale: float) -> None:
        super().__init__()
        outputs, *input_shape = layer.weight.shape
        bound = 1 / math.sqrt(math.prod(input_shape))
        self.down = nn.Parameter(torch.empty(rank, *input_shape).uniform_(-bound, bound))
        self.up = nn.Parameter(torch.zeros(outputs, rank))  # so the model starts as it was
        self.scale = scale
        self.conv_args: tuple[Any, Any, Any] | None = None
        if isinstance(layer, nn.Conv2d):
            self.conv_args = (layer.stride, layer.padding, layer.dilation)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if self.conv_args is None:
            low_rank = functional.linear(inputs, self.down)
            return functional.linear(low_rank * self.scale, self.up)
        low_rank = functional.conv2d(inputs, self.down, None, *self.conv_args)
        return functional.conv2d(low_rank * self.scale, self.up[..., None, None])


class AdaptedLinear(nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return super().forward(input) + getattr(self, ADAPTER)(input)


class AdaptedConv2d(nn.Conv2d):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return super().forward(input) + getattr(self, ADAPTER)(input)


def choose_adapters(
    model: nn.Module, stages: Sequence[Stage], probe: Probe, config: LoraConfig
) -> Adapters:
    """The layers that the config names, or else each body stage's linear layers.

    A stage that has no linear layer gets adapters on its convolutions.
    """
    candidates = _adaptable_layers(model, probe)
    if config.layers:
        try:
            selected = select(candidates, config.layers)
        except UserError as error:
            raise UserError(f"model.lora.layers: {error}") from None
        layers = [name for name in candidates if name in selected]
    else:
        layers = []
        for stage in stages[1:-1] or stages[:1]:
            in_stage = [name for name in candidates if is_within_any(name, stage.modules)]
            linear = [name for name in in_stage if isinstance(model.get_submodule(name), nn.Linear)]
            layers += linear or in_stage
    if not layers:
        raise UserError("LoRA needs plain linear or convolution layers, and this model has none.")
    return Adapters(layers, config.rank, scale=config.alpha / config.rank)


def add_adapters(model: nn.Module, adapters: Adapters) -> None:
    for name in adapters.layers:
        layer: Any = model.get_submodule(name)
        layer.add_module(ADAPTER, Adapter(layer, adapters.rank, adapters.scale))
        layer.__class__ = AdaptedLinear if isinstance(layer, nn.Linear) else AdaptedConv2d


def merge_adapters(weights: Mapping[str, torch.Tensor], adapters: Adapters) -> Weights:
    """The weights of the same model without adapters."""
    merged = {name: tensor for name, tensor in weights.items() if not is_adapter(name)}
    for layer in adapters.layers:
        up = weights[f"{layer}.{ADAPTER}.up"]
        down = weights[f"{layer}.{ADAPTER}.down"]
        base = merged[f"{layer}.weight"]
        total = torch.addmm(base.flatten(1), up, down.flatten(1), alpha=adapters.scale)
        merged[f"{layer}.weight"] = total.view(base.shape)
    return merged


def _adaptable_layers(model: nn.Module, probe: Probe) -> list[str]:
    uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    layers = []
    # Only layers that are called: a parent that just reads their weight would miss the adapter.
    for name in probe.calls:
        layer = model.get_submodule(name)
        if not _is_plain(layer) or name in probe.head:
            continue
        is_tied = uses[id(layer.weight)] != 1  # merging would change its other users too
        if not is_tied and f"{name}.weight" in probe.used_parameters:
            layers.append(name)
    return layers


def _is_plain(layer: nn.Module) -> bool:
    """Not a subclass, whose forward pass may do anything."""
    if type(layer) is nn.Conv2d:
        return layer.groups == 1 and layer.padding_mode == "zeros"
    return type(layer) is nn.Linear
