"""What a kind of head provides, and how one is put on a library's model.

A head reads the ends of some stages through hooks, so every other module keeps its name.
`kinds.py` lists the heads themselves.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, ClassVar, Protocol, SupportsIndex

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from finetune_app.data.dataset import Dataset
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.tasks.task import Task

HEAD = "new_head"  # the attribute under which a model holds it
_TILE_OVERLAP = 48  # pixels, so that what lies on a seam is whole in one tile

# What each tap has seen in this forward pass. A server's threads share one model.
_tapped: ContextVar[dict[int, torch.Tensor]] = ContextVar("tapped")


@dataclass(frozen=True)
class Tap:
    """The end of a stage: the input of the next one's first module."""

    module: str
    width: int
    channel_axis: int  # 1, or -1 for tokens and for maps with their channels last


class HeadFit(Protocol):
    """One fit of a head to a frozen body, for a head that least squares cannot fit."""

    def add(self, inputs: torch.Tensor) -> None:
        """Take in what `HeadDesign.join` gave for the next batch of images."""

    def finish(self, targets: np.ndarray) -> tuple[nn.Module, dict[str, Any]]:
        """The fitted head on the CPU, and how it was fitted."""


@dataclass(frozen=True)
class HeadDesign(ABC):
    """How to build a head's module, and where it joins the library's model. Subclassed by kind."""

    earlier_stages: ClassVar[int]  # how many it taps, at most
    # Whether it also takes what the library's classifier would. If not, the last tap ends the pass.
    takes_pooled: ClassVar[bool]
    # Whether it scores every position. Then a large image goes in tiles, and the head's own map
    # explains its answers.
    is_local: ClassVar[bool] = False
    # What `auto` stands for under `augment`, where that differs from the task's choice.
    augmentation: ClassVar[Mapping[str, Any]] = {}
    max_fit_images: ClassVar[int] = 10_000  # for `start_fit`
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
        """Of the blocks of features in the head's input."""
        widths = [tap.width for tap in self.taps]
        if self.pooled_width:
            widths.append(self.pooled_width)
        return tuple(widths)

    @abstractmethod
    def create(self, classes: int) -> nn.Module:
        """The module from `join`'s result to the logits."""

    @abstractmethod
    def join(self, tapped: Sequence[torch.Tensor], images: torch.Tensor) -> torch.Tensor:
        """One tensor from the taps, with their channels first, and the pooled features if taken.

        It has no parameters, so the trunk's cache can hold what it gives.
        """

    @classmethod
    def batch_size(cls, default: int, preprocessing: Preprocessing, ranks: int) -> int:
        """For a request that leaves `data.batch_size` unset."""
        return default

    def inherit(self, module: nn.Module, weights: Mapping[str, torch.Tensor]) -> None:  # noqa: B027
        """Give the model what an earlier head of this kind learned for all classes alike."""

    def prepare(self, module: nn.Module, dataset: Dataset, task: Task) -> None:  # noqa: B027
        """Adapt a new head to the training data, before the starting weights are stored."""

    def start_fit(self, weights: Mapping[str, torch.Tensor], task: Task, images: int) -> HeadFit:
        """Override it to bring a fit. `weights` are the whole model's starting weights.

        Otherwise one linear layer is fitted by ridge regression, and any other head by steps.
        """
        raise NotImplementedError

    @property
    def has_own_fit(self) -> bool:
        return type(self).start_fit is not HeadDesign.start_fit


def attach_head(module: nn.Module, design: HeadDesign, classes: int) -> None:
    """Change the library's model in place."""
    for name in design.dropped:
        module.set_submodule(name, nn.Identity() if design.takes_pooled else _Stop())
    for index, tap in enumerate(design.taps):
        module.get_submodule(tap.module).register_forward_pre_hook(partial(_record_tap, index))
    module.add_module(HEAD, design.create(classes))
    module.__class__ = _class_with_head(module.__class__)  # type: ignore[arg-type]
    module.head_design = design  # type: ignore[assignment]


def design_of(module: nn.Module) -> HeadDesign | None:
    """None for a model with its library's own head."""
    return module.head_design if isinstance(module, _WithHead) else None


def head_input(module: nn.Module, tiles: torch.Tensor) -> torch.Tensor:
    assert isinstance(module, _WithHead)
    return module.joined(tiles)


def allow_tracing(module: nn.Module) -> None:
    """Hide the modules that `_StopForward` leaves from torch's tracer, which would lose count."""
    design = design_of(module)
    if design is None or design.takes_pooled:
        return
    path = design.taps[-1].module.split(".")
    for depth in range(len(path)):
        layer = module.get_submodule(".".join(path[: depth + 1]))
        members = {"__call__": nn.Module._call_impl}
        layer.__class__ = type(type(layer).__name__, (type(layer),), members)


class _WithHead(nn.Module):
    """Runs the library's forward pass, and then the head on what the taps saw."""

    head_design: HeadDesign
    library_class: ClassVar[type[nn.Module]]

    def __reduce_ex__(self, _protocol: SupportsIndex) -> tuple[Any, ...]:
        """Its class is made at run time, so a pickle names the library's and makes it again."""
        return _empty_with_head, (self.library_class,), self.__getstate__()

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        size = images.shape[2:]
        tile = self.head_design.tile or size

        def joined_at(top: int, left: int) -> torch.Tensor:
            part = images[..., top : top + tile[0], left : left + tile[1]]
            is_training = self.training and torch.is_grad_enabled()
            if part.shape == images.shape or not is_training:
                return self.joined(part)
            # Computed again for the backward pass, so only one tile's activations are held.
            joined: torch.Tensor = checkpoint(self.joined, part, use_reentrant=False)
            return joined

        logits: torch.Tensor = getattr(self, HEAD)(stitched(joined_at, size, tile))
        return logits

    def joined(self, images: torch.Tensor) -> torch.Tensor:
        design = self.head_design
        tapped: dict[int, torch.Tensor] = {}
        pooled = []
        token = _tapped.set(tapped)
        try:
            with suppress(_StopForward):
                output = super().forward(images)
                pooled.append(getattr(output, "logits", output))
        finally:
            _tapped.reset(token)
        # A pass that starts at a cut skips the taps below it.
        maps = [tapped[i].movedim(design.taps[i].channel_axis, 1) for i in sorted(tapped)]
        return design.join(maps + pooled, images)


class _StopForward(Exception):
    """Ends the library's forward pass where the head needs no more of it."""


class _Stop(nn.Module):
    def forward(self, *_: Any, **__: Any) -> None:
        raise _StopForward


def _record_tap(index: int, _module: nn.Module, inputs: tuple[Any, ...]) -> None:
    _tapped.get({}).setdefault(index, inputs[0])


@cache
def _class_with_head(base: type[nn.Module]) -> type[nn.Module]:
    members: dict[str, Any] = {"__module__": base.__module__, "library_class": base}
    if issubclass(base, nn.Sequential):  # it would run the head as its last layer
        members["__iter__"] = _children_without_head
    return type(base.__name__, (_WithHead, base), members)


def _empty_with_head(base: type[nn.Module]) -> nn.Module:
    return object.__new__(_class_with_head(base))  # type: ignore[arg-type]


def _children_without_head(module: nn.Module) -> Iterator[nn.Module | None]:
    return (child for name, child in module._modules.items() if name != HEAD)


# Tiles: a large image goes through the body in overlapping parts of one size.


def tile_side(side: int, max_side: int, step: int) -> int:
    """The least multiple of `step` that takes no more tiles than `max_side` does."""
    if side <= max_side:
        return side
    count = _tile_count(side, max_side)
    covered = side + (count - 1) * _overlap(max_side)
    return min(max_side, math.ceil(covered / count / step) * step)


def stitched(
    map_at: Callable[[int, int], torch.Tensor], size: Sequence[int], tile: Sequence[int]
) -> torch.Tensor:
    """The whole image's map. `map_at(top, left)` gives (N, C, rows, columns) for one tile."""
    first = map_at(0, 0)
    if tuple(size) == tuple(tile):
        return first
    strips = []
    for top, rows in _tile_spans(size[0], tile[0], first.shape[2]):
        parts = []
        for left, columns in _tile_spans(size[1], tile[1], first.shape[3]):
            tile_map = map_at(top, left) if top or left else first
            parts.append(tile_map[..., rows, columns])
        strips.append(torch.cat(parts, 3))
    return torch.cat(strips, 2)


def _overlap(tile: int) -> int:
    return min(_TILE_OVERLAP, tile // 4)


def _tile_count(side: int, tile: int) -> int:
    return math.ceil((side - _overlap(tile)) / (tile - _overlap(tile)))


def _tile_spans(side: int, tile: int, cells: int) -> list[tuple[int, slice]]:
    """Each tile's first pixel, and the cells that it gives. All lie on the whole image's grid."""
    stride = tile / cells
    total_cells = round(side / stride)
    starts = np.linspace(0, total_cells - cells, _tile_count(side, tile))
    starts = np.unique(starts.round()).astype(int)
    middles_of_overlaps = (starts[:-1] + cells + starts[1:]) // 2
    seams = [0, *middles_of_overlaps.tolist(), total_cells]
    spans = []
    for index, start in enumerate(starts.tolist()):
        first_pixel = min(round(start * stride), side - tile)
        spans.append((first_pixel, slice(seams[index] - start, seams[index + 1] - start)))
    return spans
