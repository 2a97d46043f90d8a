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
from finetune_app.models.stages import ADAPTER, Stage, is_adapter, is_within, select


class Adapter(nn.Module):
    """Adds `scale * up @ down` to a layer's weight, without ever forming that product."""

    def __init__(self, layer: nn.Linear | nn.Conv2d, rank: int, scale: float) -> None:
        super().__init__()
        outputs, *inputs = layer.weight.shape
        bound = 1 / math.sqrt(math.prod(inputs))
        self.down = nn.Parameter(torch.empty(rank, *inputs).uniform_(-bound, bound))
        self.up = nn.Parameter(torch.zeros(outputs, rank))  # so the model starts as it was
        self.scale = scale
        self.window: Any = None
        if isinstance(layer, nn.Conv2d):
            self.window = layer.stride, layer.padding, layer.dilation

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if self.window is None:
            return functional.linear(functional.linear(inputs, self.down) * self.scale, self.up)
        narrow = functional.conv2d(inputs, self.down, None, *self.window)
        return functional.conv2d(narrow * self.scale, self.up[..., None, None])


class AdaptedLinear(nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return super().forward(input) + getattr(self, ADAPTER)(input)


class AdaptedConv2d(nn.Conv2d):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return super().forward(input) + getattr(self, ADAPTER)(input)


def choose_adapters(
    model: nn.Module, stages: Sequence[Stage], probe: Probe, config: LoraConfig
) -> Adapters:
    layers = _adaptable(model, probe)
    if config.layers:
        try:
            named = select(layers, config.layers)
        except UserError as error:
            raise UserError(f"model.lora.layers: {error}") from None
        chosen = [name for name in layers if name in named]
    else:
        chosen = []
        for stage in stages[1:-1] or stages[:1]:
            inside = [name for name in layers if any(is_within(name, m) for m in stage.modules)]
            linear = [name for name in inside if isinstance(model.get_submodule(name), nn.Linear)]
            chosen += linear or inside
    if not chosen:
        raise UserError("LoRA needs plain linear or convolution layers, and this model has none.")
    return Adapters(chosen, config.rank, config.alpha / config.rank)


def _adaptable(model: nn.Module, probe: Probe) -> list[str]:
    """Layers that are called, since a parent that only reads their weight would miss the adapter.

    Merging into a tied weight would change its other users too.
    """
    uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    found = []
    for name in probe.calls:
        layer: Any = model.get_submodule(name)
        is_conv = type(layer) is nn.Conv2d and (layer.groups, layer.padding_mode) == (1, "zeros")
        is_plain = (is_conv or type(layer) is nn.Linear) and uses[id(layer.weight)] == 1
        if is_plain and f"{name}.weight" in probe.used_parameters and name not in probe.head:
            found.append(name)
    return found


def add_adapters(model: nn.Module, adapters: Adapters) -> None:
    for name in adapters.layers:
        layer: Any = model.get_submodule(name)
        layer.add_module(ADAPTER, Adapter(layer, adapters.rank, adapters.scale))
        layer.__class__ = AdaptedLinear if isinstance(layer, nn.Linear) else AdaptedConv2d


def merge_adapters(weights: Mapping[str, torch.Tensor], adapters: Adapters) -> Weights:
    """The weights of the same model without adapters."""
    merged = {name: tensor for name, tensor in weights.items() if not is_adapter(name)}
    for layer in adapters.layers:
        up, down = (weights[f"{layer}.{ADAPTER}.{part}"] for part in ("up", "down"))
        base = merged[f"{layer}.weight"]
        total = torch.addmm(base.flatten(1), up, down.flatten(1), alpha=adapters.scale)
        merged[f"{layer}.weight"] = total.view(base.shape)
    return merged
