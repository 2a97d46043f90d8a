"""Choose where one of our heads joins a library's model."""

import math
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from finetune_app.heads.head import HeadDesign, Tap
from finetune_app.models.layout import Layout
from finetune_app.models.mapped import structural_copy
from finetune_app.models.probe import Probe, head_gives_logits
from finetune_app.runtime.errors import UserError


@dataclass(frozen=True)
class _End:
    """A stage's map of features."""

    positions: int
    tap: Tap | None  # None if no later stage of the body takes it as a map


def design_head(kind: str, module: nn.Module, probe: Probe, layout: Layout) -> HeadDesign:
    ends = _stage_ends(module, probe, layout)
    if not any(end.tap for end in ends):
        raise UserError(
            f"model.head_type={kind} needs a model whose stages hand maps or tokens on to each "
            "other. Name its stages with model.stages, or use model.head_type=pooled."
        )
    if kind == "patches":
        taps = _earlier(ends, 4)
        pieces = sorted(
            (m for stage in layout.stages for m in stage.modules), key=probe.calls.index
        )
        return HeadDesign(kind, taps, pieces[pieces.index(taps[-1].module) :])
    if not head_gives_logits(module, probe):
        raise UserError("model.head_type=depths needs a model that ends in a linear layer.")
    width = module.get_parameter(f"{probe.head[-1]}.weight").shape[1]
    return HeadDesign(kind, _earlier(ends, 2), list(probe.head), width)


def _earlier(ends: list[_End], most: int) -> list[Tap]:
    """The ends of so many resolutions before the last, or at one resolution the later half's."""
    last_at = {end.positions: at for at, end in enumerate(ends) if end.positions > 1}
    wanted = [len(ends) * quarter // 4 for quarter in (2, 3)]
    return _nearest_taps(
        ends, list(last_at.values())[-most - 1 : -1] if len(last_at) > 2 else wanted
    )


def _nearest_taps(ends: list[_End], wanted: list[int]) -> list[Tap]:
    free, chosen = {at: end.tap for at, end in enumerate(ends) if end.tap}, {}
    for place in reversed(wanted[-len(free) :]):
        nearest = min(free, key=lambda at: abs(at - place))
        chosen[nearest] = free.pop(nearest)
    return [chosen[at] for at in sorted(chosen)]


def _stage_ends(module: nn.Module, probe: Probe, layout: Layout) -> list[_End]:
    body = [sorted(stage.modules, key=probe.calls.index) for stage in layout.stages[:-1]]
    module, image = structural_copy(module).eval(), probe.images.shape[2:]
    seen: dict[str, tuple[Any, Any]] = {}

    def note(name: str, _module: nn.Module, inputs: Any, output: Any) -> None:
        seen.setdefault(name, (_as_map(inputs, image), _as_map(output, image)))

    with ExitStack() as hooks, torch.no_grad():
        for name in (name for names in body for name in names):
            hooks.enter_context(
                module.get_submodule(name).register_forward_hook(partial(note, name))
            )
        module(probe.images.clone())
    ends = []
    for names, following in zip(body, [*body[1:], None], strict=False):
        if given := seen[names[-1]][1]:
            taken = following and seen[following[0]][0]
            ends.append(
                _End(given[0], Tap(following[0], *taken[1:]) if following and taken else None)
            )
    return ends


def _as_map(values: Any, image: torch.Size) -> tuple[int, int, int] | None:
    """The number of positions, the width and the channels' axis, if there are positions."""
    found = values[0] if isinstance(values, tuple) and values else values
    if not isinstance(found, torch.Tensor) or found.ndim not in (3, 4):
        return None

    def distortion(rows: int, columns: int) -> float:
        return abs(math.log(rows / columns * image[1] / image[0]))

    is_last = found.ndim == 3 or distortion(*found.shape[1:3]) < distortion(*found.shape[2:])
    axis = -1 if is_last else 1
    return found[0].numel() // found.shape[axis], found.shape[axis], axis
