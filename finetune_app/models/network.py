"""Run a part of a model: from or up to a cut between its stages, or for its head's inputs."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from finetune_app.models.heads.head import HEAD

PREFIX = "backbone."  # of a parameter's name in a `Network`


@dataclass(frozen=True, eq=False)
class Cut:
    """The input of a module that all data flows through, with whole stages below it."""

    frozen_stages: int
    module: str
    # On the meta device and for one image: the model's input, and what each module below returns.
    image: torch.Tensor
    skipped: Mapping[str, Any]
    elements: int = 0  # in one image's activations
    channels_last: bool = False
    signature: str = ""  # of the activations for a fixed image, so it follows the trunk's code


class Network(nn.Module):
    """The module that the engines wrap. It runs the backbone's own forward pass between two cuts.

    With no `start` it takes images, and with no `stop` it gives logits. Below `start`, modules are
    skipped and return NaN for one image. So whatever joins them costs next to nothing, and a value
    that got around the cut could not pass unnoticed.
    """

    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        self.backbone = backbone
        self.start: Cut | None = None
        self.stop: Cut | None = None
        self._originals = dict(backbone.named_modules())  # FSDP1 changes the paths to them
        self._placeholder_cache: dict[tuple[Cut, torch.device], Any] = {}

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if self.start and self.start.module == HEAD:  # nothing else would run but stand-ins
            return getattr(self.backbone, HEAD)(inputs)

        overrides: dict[str, Callable[..., Any]] = {}
        if self.start:
            image, skipped = self._placeholders(self.start, inputs.device)
            overrides = _skip_until(self.start.module, skipped, activations=inputs)
            inputs = image.detach()
        if self.stop:
            overrides[self.stop.module] = _stop

        replaced = []
        try:
            for name, override in overrides.items():
                parent, _, child = name.rpartition(".")
                children: dict[str, Any] = self._originals[parent]._modules
                replaced.append((children, child, children[child]))
                children[child] = _StandIn(children[child], override)
            logits = self.backbone(inputs)
        except _ReachedCut as reached:
            return reached.args[0]
        finally:
            for children, child, module in replaced:
                children[child] = module
        if self.stop:
            raise RuntimeError(f"the forward pass left out {self.stop.module}")
        return logits

    def _placeholders(self, cut: Cut, device: torch.device) -> tuple[torch.Tensor, dict[str, Any]]:
        """NaN for the image and the skipped outputs. Made once, as each would cost a kernel."""

        def fill(like: torch.Tensor) -> torch.Tensor:
            value = torch.nan if like.is_floating_point() else 0
            return torch.full_like(like, value, device=device)

        if (cut, device) not in self._placeholder_cache:
            filled = tree_map_only(torch.Tensor, fill, (cut.image, dict(cut.skipped)))
            self._placeholder_cache = {(cut, device): filled}
        return self._placeholder_cache[cut, device]


class _StandIn:
    """Takes a module's place for one forward pass, so that none of its FSDP hooks fire."""

    def __init__(self, module: nn.Module, override: Callable[..., Any]) -> None:
        self._module = module
        self._override = override

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._override(self._module, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class _ReachedCut(Exception):
    """Carries the activations at the cut out of the forward pass."""


def _stop(_module: nn.Module, activations: torch.Tensor, *_: Any, **__: Any) -> None:
    raise _ReachedCut(activations)


def _skip_until(
    start: str, skipped: Mapping[str, Any], activations: torch.Tensor
) -> dict[str, Callable[..., Any]]:
    """Overrides that skip the modules below `start`, and hand that one the activations.

    A module that runs again above the cut runs as usual there.
    """
    is_below_cut = True

    def skip(placeholder: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not is_below_cut:
            return module(*args, **kwargs)
        if isinstance(placeholder, torch.Tensor):  # far quicker than the general way
            return placeholder.detach()  # a new view, which the model may reshape in place
        return tree_map_only(torch.Tensor, torch.Tensor.detach, placeholder)

    def enter(module: nn.Module, first: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_below_cut
        if is_below_cut:
            first = activations
            is_below_cut = False
        return module(first, *args, **kwargs)

    return {name: partial(skip, output) for name, output in skipped.items()} | {start: enter}


@contextmanager
def capture_features(layer: nn.Module) -> Iterator[Callable[[], torch.Tensor]]:
    """Yields a function for the last pass's (N, D) features, averaged over positions or tokens."""

    with layer_inputs(layer) as captured:
        yield lambda: pooled(captured.pop(), layer)


def pooled(inputs: torch.Tensor, layer: nn.Module) -> torch.Tensor:
    """The layer's inputs as (N, D) features in fp32, averaged over any positions or tokens."""
    features = inputs.float()
    if isinstance(layer, nn.Linear):  # channels come last
        features = features.movedim(-1, 1)
    return features.reshape(*features.shape[:2], -1).mean(2)


@contextmanager
def layer_inputs(layer: nn.Module) -> Iterator[list[torch.Tensor]]:
    """Yields a list that holds the layer's input in this thread's last pass."""
    captured: list[torch.Tensor] = []
    thread = threading.get_ident()

    def capture(_: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        if threading.get_ident() == thread:  # a server's threads share one model
            captured[:] = inputs[:1]

    with layer.register_forward_pre_hook(capture):
        yield captured
