"""Put a head on a library's model in place, so that every other module keeps its name."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

# What a kind of head answers, and what it takes to build one again.


HEAD = "new_head"  # the attribute under which a model holds it


@dataclass(frozen=True)
class Tap:
    """The end of a stage: the input of the next one's first module, or its own last output."""

    module: str
    width: int
    channel_axis: int  # 1, or -1 for tokens and for maps with their channels last
    is_output: bool = False


@dataclass(frozen=True)
class Head(ABC):
    """A head, and where it joins the library's model. Each kind is a subclass."""

    earlier_stages: ClassVar[int]  # how many it taps, at most
    # Whether it also takes what the library's classifier would. If not, the last tap ends the pass.
    takes_pooled: ClassVar[bool]
    takes_last_map: ClassVar[bool] = False  # as one more tap, beside the pooled features
    # Whether it scores every position, as a `PatchHead` does. Then no image is cropped, a large one
    # goes in tiles, and the head's own map explains its answers.
    is_local: ClassVar[bool] = False
    about: ClassVar[str] = ""  # for the model card

    kind: str
    taps: list[Tap]
    dropped: list[str]  # the library's modules that it replaces
    pooled_width: int = 0
    # For a local head: the (height, width) of an input, and of what one pass takes.
    size: list[int] | None = None
    tile: list[int] | None = None

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(filter(None, [*(tap.width for tap in self.taps), self.pooled_width]))

    @abstractmethod
    def create(self, classes: int) -> nn.Module:
        """The module from `join`'s result to the logits."""

    @abstractmethod
    def join(self, found: Sequence[torch.Tensor], images: torch.Tensor) -> torch.Tensor:
        """One tensor from the taps, with their channels first, and the pooled features if taken.

        It has no parameters, so the trunk's cache can hold what it gives.
        """

    def inherit(self, module: nn.Module, weights: Mapping[str, torch.Tensor]) -> None:  # noqa: B027
        """Give the model what an earlier head of this kind learned for all classes alike."""


# Cut an image into overlapping tiles of one size, and join their maps.


_OVERLAP = 48  # pixels, so that what lies on a seam is whole in one tile


def tile_side(side: int, most: int, step: int) -> int:
    """The least multiple of `step` that takes no more tiles than `most` does."""
    if side <= most:
        return side
    count = _count(side, most)
    return min(most, math.ceil((side + (count - 1) * _overlap(most)) / count / step) * step)


def stitched(
    map_at: Callable[[int, int], torch.Tensor], size: Sequence[int], tile: Sequence[int]
) -> torch.Tensor:
    """`map_at(top, left)` gives (N, C, rows, columns) for the tile with that corner."""
    first = map_at(0, 0)
    if tuple(size) == tuple(tile):
        return first
    rows, columns = map(_spans, size, tile, first.shape[2:])

    def part(top: int, down: slice, left: int, across: slice) -> torch.Tensor:
        return (map_at(top, left) if top or left else first)[..., down, across]

    return torch.cat([torch.cat([part(*row, *own) for own in columns], 3) for row in rows], 2)


def _overlap(tile: int) -> int:
    return min(_OVERLAP, tile // 4)


def _count(side: int, tile: int) -> int:
    return math.ceil((side - _overlap(tile)) / (tile - _overlap(tile)))


def _spans(side: int, tile: int, cells: int) -> list[tuple[int, slice]]:
    """Each tile's first pixel, and the cells that it gives. All lie on the whole image's grid."""
    stride = tile / cells
    total = round(side / stride)
    starts = np.unique(np.linspace(0, total - cells, _count(side, tile)).round()).astype(int)
    seams = [0, *((starts[:-1] + cells + starts[1:]) // 2).tolist(), total]
    return [
        (min(round(start * stride), side - tile), slice(seams[at] - start, seams[at + 1] - start))
        for at, start in enumerate(starts.tolist())
    ]


# Put a head on a library's model in place, so that every other module keeps its name.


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
