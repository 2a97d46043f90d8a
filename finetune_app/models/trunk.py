"""A copy of the frozen stages that runs at inference speed."""

import copy
from collections.abc import Mapping, Sequence

import torch
from torch import fx, nn
from torch.nn.utils import fuse_conv_bn_eval

from finetune_app.models.names import is_within
from finetune_app.models.network import Cut, Network, segment
from finetune_app.models.probe import Probe
from finetune_app.models.stages import Stage
from finetune_app.runtime.hardware import PRECISIONS, autocast


class Trunk:
    """Evaluation mode, BatchNorm folded into the convolutions, and weights cast once."""

    def __init__(self, backbone: nn.Module, device: torch.device, precision: str) -> None:
        self._device, self._precision = device, precision
        self._network = Network(backbone).eval().requires_grad_(False)
        self._network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        for module in backbone.modules():
            if type(module) in (nn.Conv2d, nn.Linear):
                module.to(PRECISIONS[precision])
        self._segments: dict[tuple[Cut | None, Cut], fx.Interpreter] = {}

    @torch.no_grad()
    def run(self, inputs: torch.Tensor, start: Cut | None, stop: Cut) -> torch.Tensor:
        if (start, stop) not in self._segments:
            graph = segment(stop.graphs[False], start, stop)
            self._segments[start, stop] = fx.Interpreter(self._network, graph=graph)
        with autocast(self._device, self._precision):
            activations: torch.Tensor = self._segments[start, stop].run(inputs)
        return activations


class TrunkFactory:
    """Keeps the model's shape, without weights, from before an engine wraps and shards it."""

    def __init__(self, backbone: nn.Module, stages: Sequence[Stage], probe: Probe) -> None:
        self._foldable = {
            norm: conv
            for norm, conv in probe.conv_before_norm.items()
            if _stage_of(norm, stages) is _stage_of(conv, stages)
        }
        trial = copy.deepcopy(backbone).eval()
        _fold(trial, self._foldable)
        with torch.no_grad():
            # Folding is wrong where a convolution's output is also used elsewhere.
            if not torch.allclose(trial(probe.images.clone()), probe.logits, rtol=1e-3, atol=1e-4):
                self._foldable = {}
        self._skeleton = copy.deepcopy(backbone).eval()
        for parameter in self._skeleton.parameters():
            parameter.data = parameter.new_empty(0)

    def build(
        self, weights: Mapping[str, torch.Tensor], device: torch.device, precision: str
    ) -> Trunk:
        """`weights` holds the parameters and buffers of the frozen stages."""
        backbone = copy.deepcopy(self._skeleton)
        for name, tensor in (*backbone.named_parameters(), *backbone.named_buffers()):
            if name in weights:
                tensor.data = weights[name].clone()
        pairs = self._foldable.items()
        _fold(backbone, {norm: conv for norm, conv in pairs if f"{conv}.weight" in weights})
        return Trunk(backbone, device, precision)


def _stage_of(module: str, stages: Sequence[Stage]) -> Stage | None:
    return next((s for s in stages if any(is_within(module, m) for m in s.modules)), None)


def _fold(backbone: nn.Module, conv_before_norm: Mapping[str, str]) -> None:
    for norm_name, conv_name in conv_before_norm.items():
        conv, norm = backbone.get_submodule(conv_name), backbone.get_submodule(norm_name)
        if type(conv) is nn.Conv2d and isinstance(norm, nn.BatchNorm2d):
            if norm.running_mean is None:
                continue
            backbone.set_submodule(conv_name, fuse_conv_bn_eval(conv, norm))
            # timm's BatchNormAct2d applies its activation as a child module.
            backbone.set_submodule(norm_name, nn.Sequential(*norm.children()))
