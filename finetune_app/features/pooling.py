"""An image's features: the input of the head's layer."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import nn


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
