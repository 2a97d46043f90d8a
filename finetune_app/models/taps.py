"""Choose where one of our heads joins a library's model."""

import math
from dataclasses import dataclass

from torch import nn

from finetune_app.heads.head import Head, Tap
from finetune_app.heads.registry import HEADS
from finetune_app.models.layout import Layout
from finetune_app.models.probe import Probe, Shape, head_gives_logits
from finetune_app.runtime.errors import UserError


@dataclass(frozen=True)
class _End:
    """A stage's map of features."""

    positions: int
    tap: Tap | None  # None if no later stage of the body takes it as a map
    output: Tap


def design_head(kind: str, module: nn.Module, probe: Probe, layout: Layout) -> Head:
    head, ends = HEADS[kind], _stage_ends(probe, layout)
    if not any(end.tap for end in ends):
        raise UserError(
            f"model.head_type={kind} needs a model whose stages hand maps or tokens on to each "
            "other. Name its stages with model.stages, or use model.head_type=pooled."
        )
    taps = _earlier(ends, head.earlier_stages)
    if not head.takes_pooled:
        pieces = sorted((m for own in layout.stages for m in own.modules), key=probe.calls.index)
        return head(kind, taps, pieces[pieces.index(taps[-1].module) :])
    if not head_gives_logits(module, probe):
        raise UserError(f"model.head_type={kind} needs a model that ends in a linear layer.")
    if head.takes_last_map:
        taps.append([end.output for end in ends if end.positions > 1][-1])
    width = module.get_parameter(f"{probe.head[-1]}.weight").shape[1]
    return head(kind, taps, list(probe.head), width)


def _earlier(ends: list[_End], most: int) -> list[Tap]:
    """The ends of so many resolutions before the last, or at one resolution the later half's."""
    last_at = {end.positions: at for at, end in enumerate(ends) if end.positions > 1}
    wanted = list(last_at.values())[-most - 1 : -1]
    if len(last_at) <= 2:
        wanted = [len(ends) * quarter // 4 for quarter in (2, 3)]
    free, chosen = {at: end.tap for at, end in enumerate(ends) if end.tap}, {}
    for place in wanted[::-1][: min(most, len(free))]:
        nearest = min(free, key=lambda at: abs(at - place))
        chosen[nearest] = free.pop(nearest)
    return [chosen[at] for at in sorted(chosen)]


def _stage_ends(probe: Probe, layout: Layout) -> list[_End]:
    body = [sorted(stage.modules, key=probe.calls.index) for stage in layout.stages[:-1]]
    image, ends = probe.images.shape[2:], []
    for names, following in zip(body, [*body[1:], None], strict=False):
        if len(given := probe.shapes[names[-1]][1]) in (3, 4):
            axis, tap = _channel_axis(given, image), following and _tap(following[0], probe)
            output = Tap(names[-1], given[axis], axis, is_output=True)
            ends.append(_End(math.prod(given[1:]) // given[axis], tap or None, output))
    return ends


def _tap(module: str, probe: Probe) -> Tap | None:
    if len(taken := probe.shapes[module][0]) not in (3, 4):
        return None
    axis = _channel_axis(taken, probe.images.shape[2:])
    return Tap(module, taken[axis], axis)


def _channel_axis(shape: Shape, image: Shape) -> int:
    """Tokens have their channels last. A map's rows and columns have the image's proportions."""

    def distortion(rows: int, columns: int) -> float:
        return abs(math.log(rows / columns * image[1] / image[0]))

    return -1 if len(shape) == 3 or distortion(*shape[1:3]) < distortion(*shape[2:]) else 1
