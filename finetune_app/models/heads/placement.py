"""Choose where one of our heads joins a library's model: what it taps, and what it replaces."""

import math
from dataclasses import dataclass

from torch import nn

from finetune_app.core.errors import UserError
from finetune_app.models.heads.head import HeadDesign, Tap
from finetune_app.models.heads.kinds import HEADS, POOLED
from finetune_app.models.probe import Probe, Shape, head_gives_logits
from finetune_app.models.stages import Layout

_FEATURE_MAP_DIMS = (3, 4)  # a batch of token sequences, or of maps


@dataclass(frozen=True)
class _StageEnd:
    """A stage's feature map, and where it can be tapped."""

    positions: int  # tokens, or rows times columns
    next_input: Tap | None  # None if no later stage of the body takes it as a map


def design_head(kind: str, module: nn.Module, probe: Probe, layout: Layout) -> HeadDesign:
    head_class = HEADS[kind]
    ends = _stage_ends(probe, layout)
    if not any(end.next_input for end in ends):
        raise UserError(
            f"model.head_type={kind} needs a model whose stages hand maps or tokens on to each "
            f"other. Name its stages with model.stages, or use model.head_type={POOLED}."
        )
    taps = _earlier_taps(ends, head_class.earlier_stages)

    if not head_class.takes_pooled:  # it replaces everything from its last tap on
        modules = [name for stage in layout.stages for name in stage.modules]
        modules.sort(key=probe.calls.index)
        return head_class(kind, taps, dropped=modules[modules.index(taps[-1].module) :])

    if not head_gives_logits(module, probe):
        raise UserError(f"model.head_type={kind} needs a model that ends in a linear layer.")
    pooled_width = module.get_parameter(f"{probe.head[-1]}.weight").shape[1]
    return head_class(kind, taps, dropped=list(probe.head), pooled_width=pooled_width)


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
