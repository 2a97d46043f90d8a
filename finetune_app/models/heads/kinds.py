"""The kinds of head, and where each joins a library's model.

A new kind is a subclass of `HeadDesign`, and a line in `HEADS`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from finetune_app.core.errors import UserError
from finetune_app.models.heads.head import HeadDesign, Tap
from finetune_app.models.heads.patches import Patches, as_map
from finetune_app.models.probe import Probe, Shape, head_gives_logits
from finetune_app.models.stages import Layout

POOLED = "pooled"  # the library's own head, for which there is no `HeadDesign`
_FEATURE_MAP_DIMS = (3, 4)  # a batch of token sequences, or of maps


class Depths(HeadDesign):
    """One linear layer on the means of earlier stages and on the library's own features."""

    earlier_stages = 2
    takes_pooled = True

    def create(self, classes: int) -> nn.Module:
        return nn.Linear(sum(self.widths), classes)

    def join(self, tapped: Sequence[torch.Tensor], images: torch.Tensor) -> torch.Tensor:
        *maps, pooled = tapped
        means = [feature_map.float().flatten(2).mean(2) for feature_map in maps]
        return torch.cat([*means, pooled.float()], 1)


class Grid(Depths):
    """As `Depths`, and the mean of each quarter of the finer map, to tell where things are."""

    @property
    def widths(self) -> tuple[int, ...]:
        return 4 * self.taps[0].width, *super().widths

    def join(self, tapped: Sequence[torch.Tensor], images: torch.Tensor) -> torch.Tensor:
        finer = as_map(tapped[0], *images.shape[2:]).float()
        quarters = []
        # By slices, as ONNX has no adaptive pooling for a side of odd length.
        for rows in _halves(finer.shape[2]):
            for columns in _halves(finer.shape[3]):
                quarters.append(finer[:, :, rows, columns].mean((2, 3)))
        return torch.cat([*quarters, super().join(tapped, images)], 1)


# By the names that `model.head_type` and model folders give them.
HEADS: dict[str, type[HeadDesign]] = {"depths": Depths, "grid": Grid, "patches": Patches}


def head_class(kind: str) -> type[HeadDesign]:
    """For the library's own head, it is `HeadDesign` itself with its defaults."""
    if kind == POOLED:
        return HeadDesign
    if kind not in HEADS:
        choices = ", ".join(["auto", POOLED, *HEADS])
        raise UserError(f"model.head_type must be one of {choices}, not the text {kind!r}.")
    return HEADS[kind]


def stored_head(record: dict[str, Any] | None) -> HeadDesign | None:
    if not record:
        return None
    head = HEADS[record["kind"]](**record)
    taps = [Tap(tap["module"], tap["width"], tap["channel_axis"]) for tap in record["taps"]]
    return replace(head, taps=taps)


def _halves(side: int) -> tuple[slice, slice]:
    """They share the middle of an odd side."""
    return slice((side + 1) // 2), slice(side // 2, None)


# Placing a head: which stages it taps, and which modules it replaces.


@dataclass(frozen=True)
class _StageEnd:
    """A stage's feature map, and where it can be tapped."""

    positions: int  # tokens, or rows times columns
    next_input: Tap | None  # None if no later stage of the body takes it as a map


def design_head(kind: str, module: nn.Module, probe: Probe, layout: Layout) -> HeadDesign:
    design = HEADS[kind]
    ends = _stage_ends(probe, layout)
    if not any(end.next_input for end in ends):
        raise UserError(
            f"model.head_type={kind} needs a model whose stages hand maps or tokens on to each "
            f"other. Name its stages with model.stages, or use model.head_type={POOLED}."
        )
    taps = _earlier_taps(ends, design.earlier_stages)

    if not design.takes_pooled:  # it replaces everything from its last tap on
        modules = [name for stage in layout.stages for name in stage.modules]
        modules.sort(key=probe.calls.index)
        return design(kind, taps, dropped=modules[modules.index(taps[-1].module) :])

    if not head_gives_logits(module, probe):
        raise UserError(f"model.head_type={kind} needs a model that ends in a linear layer.")
    pooled_width = module.get_parameter(f"{probe.head[-1]}.weight").shape[1]
    return design(kind, taps, dropped=list(probe.head), pooled_width=pooled_width)


def _stage_ends(probe: Probe, layout: Layout) -> list[_StageEnd]:
    """Of each stage below the head that gives a map or tokens."""
    body = [sorted(stage.modules, key=probe.calls.index) for stage in layout.stages[:-1]]
    ends = []
    for modules, next_modules in zip(body, [*body[1:], []], strict=False):
        _, shape = probe.shapes[modules[-1]]
        if len(shape) not in _FEATURE_MAP_DIMS:
            continue
        axis = _channel_axis(shape, probe)
        end = _StageEnd(
            positions=math.prod(shape[1:]) // shape[axis],
            next_input=_input_tap(next_modules[0], probe) if next_modules else None,
        )
        ends.append(end)
    return ends


def _input_tap(module: str, probe: Probe) -> Tap | None:
    shape, _ = probe.shapes[module]
    if len(shape) not in _FEATURE_MAP_DIMS:
        return None
    axis = _channel_axis(shape, probe)
    return Tap(module, shape[axis], axis)


def _channel_axis(shape: Shape, probe: Probe) -> int:
    """Tokens have their channels last. A map's rows and columns have the image's proportions."""
    if len(shape) == 3:
        return -1
    height, width = probe.images.shape[2:]

    def distortion(rows: int, columns: int) -> float:
        return abs(math.log(rows / columns * width / height))

    is_channels_last = distortion(shape[1], shape[2]) < distortion(shape[2], shape[3])
    return -1 if is_channels_last else 1


def _earlier_taps(ends: list[_StageEnd], max_taps: int) -> list[Tap]:
    """Tap the last stage of each resolution before the final one.

    A transformer keeps one resolution, so it is tapped at half and three quarters of its depth.
    """
    last_by_resolution = {end.positions: i for i, end in enumerate(ends) if end.positions > 1}
    if len(last_by_resolution) > 2:
        targets = list(last_by_resolution.values())[-max_taps - 1 : -1]
    else:
        targets = [len(ends) // 2, len(ends) * 3 // 4]

    # Not every stage can be tapped. The deepest target has the first pick of those that can.
    available = {i: end.next_input for i, end in enumerate(ends) if end.next_input}
    count = min(max_taps, len(available))
    chosen = {}
    for target in targets[::-1][:count]:
        nearest = min(available, key=lambda i: abs(i - target))
        chosen[nearest] = available.pop(nearest)
    return [chosen[i] for i in sorted(chosen)]
