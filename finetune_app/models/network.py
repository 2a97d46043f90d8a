"""An image's features: the input of the head's layer."""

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

# The module that the engines wrap: a backbone that can also start and stop at a cut.


PREFIX = "backbone."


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


class _Reached(Exception):
    """Carries the activations at the cut out of the forward pass."""


class _StandIn:
    """Takes a module's place for one forward pass, so that none of its FSDP hooks fire."""

    def __init__(self, module: nn.Module, call: Callable[..., Any]) -> None:
        self._module, self._call = module, call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._module, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class Network(nn.Module):
    """Runs the backbone's own forward pass from `start` to `stop`. None is the image or the logits.

    Below `start`, modules are skipped and return NaN for one image, so whatever joins them costs
    next to nothing, and a value that got around the cut could not pass unnoticed.
    """

    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        self.backbone = backbone
        self.start: Cut | None = None
        self.stop: Cut | None = None
        self._originals = dict(backbone.named_modules())  # FSDP1 changes the paths to them
        self._unknowns: dict[tuple[Cut, torch.device], tuple[torch.Tensor, dict[str, Any]]] = {}

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if self.start and self.start.module == HEAD:  # nothing else would run but stand-ins
            logits: torch.Tensor = getattr(self.backbone, HEAD)(inputs)
            return logits
        calls: dict[str, Callable[..., Any]] = {}
        if self.start:
            image, skipped = self._unknown(self.start, inputs.device)
            calls, inputs = _calls_from(self.start.module, skipped, inputs), image.detach()
        if self.stop:
            calls[self.stop.module] = _leave
        replaced = []
        try:
            for name, call in calls.items():
                parent, _, child = name.rpartition(".")
                children: dict[str, Any] = self._originals[parent]._modules
                replaced.append((children, child, children[child]))
                children[child] = _StandIn(children[child], call)
            outputs: torch.Tensor = self.backbone(inputs)
        except _Reached as reached:
            activations: torch.Tensor = reached.args[0]
            return activations
        finally:
            for children, child, module in replaced:
                children[child] = module
        if self.stop:
            raise RuntimeError(f"the forward pass left out {self.stop.module}")
        return outputs

    def _unknown(self, cut: Cut, device: torch.device) -> tuple[torch.Tensor, dict[str, Any]]:
        """The image and the skipped outputs, made once, as each would cost a step a kernel."""

        def fill(like: torch.Tensor) -> torch.Tensor:
            return torch.full_like(
                like, torch.nan if like.is_floating_point() else 0, device=device
            )

        if (cut, device) not in self._unknowns:
            made = tree_map_only(torch.Tensor, fill, (cut.image, dict(cut.skipped)))
            self._unknowns = {(cut, device): made}
        return self._unknowns[cut, device]


def _leave(_module: nn.Module, activations: torch.Tensor, *_: Any, **__: Any) -> None:
    raise _Reached(activations)


def _calls_from(
    start: str, skipped: Mapping[str, Any], activations: torch.Tensor
) -> dict[str, Callable[..., Any]]:
    """A module that runs again above the cut runs as usual there."""
    below = True

    def skip(outputs: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not below:
            return module(*args, **kwargs)
        if isinstance(outputs, torch.Tensor):  # far quicker than the general way
            return outputs.detach()  # a new view, which the model may reshape in place
        return tree_map_only(torch.Tensor, torch.Tensor.detach, outputs)

    def enter(module: nn.Module, first: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        nonlocal below
        first, below = activations if below else first, False
        return module(first, *args, **kwargs)

    return {name: partial(skip, found) for name, found in skipped.items()} | {start: enter}


# An image's features: the input of the head's layer.


@contextmanager
def layer_inputs(layer: nn.Module) -> Iterator[list[torch.Tensor]]:
    """Yields a list that holds the layer's input in this thread's last pass."""
    seen: list[torch.Tensor] = []
    thread = threading.get_ident()

    def keep(_: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        if threading.get_ident() == thread:  # a server's threads share one model
            seen[:] = inputs[:1]

    with layer.register_forward_pre_hook(keep):
        yield seen


@contextmanager
def head_inputs(layer: nn.Module) -> Iterator[Callable[[], torch.Tensor]]:
    """Yields what gives the last pass's (N, D) features, averaged over any positions or tokens."""

    def taken() -> torch.Tensor:
        found = seen.pop().float()
        if isinstance(layer, nn.Linear):  # channels come last
            found = found.movedim(-1, 1)
        return found.reshape(*found.shape[:2], -1).mean(2)

    with layer_inputs(layer) as seen:
        yield taken
