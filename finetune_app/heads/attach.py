"""Put a head on a library's model in place, so that every other module keeps its name."""

from collections.abc import Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from finetune_app.heads.head import HEAD, Head
from finetune_app.heads.tiles import stitched

# What the taps have seen in this pass. A server's threads share one model.
_tapped: ContextVar[dict[int, torch.Tensor]] = ContextVar("tapped")


class _Enough(Exception):
    """Ends the library's forward pass where the head needs no more of it."""


class _Stop(nn.Module):
    def forward(self, *_: Any, **__: Any) -> None:
        raise _Enough


class _Headed(nn.Module):
    """Runs the library's forward pass, and then the head on what the taps saw."""

    head_design: Head

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        size, tile = images.shape[2:], self.head_design.tile or images.shape[2:]

        def joined_at(top: int, left: int) -> torch.Tensor:
            part = images[..., top : top + tile[0], left : left + tile[1]]
            if part.shape == images.shape or not (self.training and torch.is_grad_enabled()):
                return self.joined(part)
            # Computed again for the backward pass, so only one tile's activations are held.
            found: torch.Tensor = checkpoint(self.joined, part, use_reentrant=False)
            return found

        logits: torch.Tensor = getattr(self, HEAD)(stitched(joined_at, size, tile))
        return logits

    def joined(self, images: torch.Tensor) -> torch.Tensor:
        design, seen, outputs = self.head_design, dict[int, torch.Tensor](), []
        token = _tapped.set(seen)
        try:
            with suppress(_Enough):
                output = super().forward(images)
                outputs.append(getattr(output, "logits", output))
        finally:
            _tapped.reset(token)
        # A pass that starts at a cut skips the taps below it.
        found = [seen[at].movedim(design.taps[at].channel_axis, 1) for at in sorted(seen)]
        return design.join(found + outputs, images)


def attach_head(module: nn.Module, design: Head, classes: int) -> None:
    for name in design.dropped:
        module.set_submodule(name, nn.Identity() if design.takes_pooled else _Stop())
    for at, tap in enumerate(design.taps):
        own = module.get_submodule(tap.module)
        register = own.register_forward_hook if tap.is_output else own.register_forward_pre_hook
        register(partial(_keep, at))
    module.add_module(HEAD, design.create(classes))
    module.__class__ = _headed(module.__class__)  # type: ignore[arg-type]
    module.head_design = design  # type: ignore[assignment]


def design_of(module: nn.Module) -> Head | None:
    """None for a model with its library's own head."""
    return module.head_design if isinstance(module, _Headed) else None


def head_input(module: nn.Module, tiles: torch.Tensor) -> torch.Tensor:
    assert isinstance(module, _Headed)
    return module.joined(tiles)


def allow_tracing(module: nn.Module) -> None:
    """Hide the modules that `_Enough` leaves from torch's tracer, which would lose count."""
    if (design := design_of(module)) and not design.takes_pooled:
        parts = design.taps[-1].module.split(".")
        for depth in range(len(parts)):
            own = module.get_submodule(".".join(parts[: depth + 1]))
            members = {"__call__": nn.Module._call_impl}
            own.__class__ = type(type(own).__name__, (type(own),), members)


def _keep(at: int, _module: nn.Module, inputs: Any, output: Any = None) -> None:
    found = inputs if output is None else output
    _tapped.get({}).setdefault(at, found[0] if isinstance(found, tuple) else found)


@cache
def _headed(base: type[nn.Module]) -> type[nn.Module]:
    members: dict[str, Any] = {"__module__": base.__module__}
    if issubclass(base, nn.Sequential):  # it would run the head as its last layer
        members["__iter__"] = _without_head
    return type(base.__name__, (_Headed, base), members)


def _without_head(module: nn.Module) -> Iterator[nn.Module | None]:
    return (child for name, child in module._modules.items() if name != HEAD)
