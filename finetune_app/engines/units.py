"""The wrap policies: which modules become FSDP units. What is left belongs to the root."""

from collections.abc import Sequence

from torch import nn

from finetune_app.config import WrapConfig
from finetune_app.models.names import is_within
from finetune_app.models.stages import Stage


def choose_units(
    backbone: nn.Module, stages: Sequence[Stage], blocks: Sequence[str], wrap: WrapConfig
) -> dict[str, int]:
    """Each unit's own number of parameters, with inner units before the ones that hold them."""
    stage_modules = [module for stage in stages for module in stage.modules]
    candidates = {
        "root": [],
        "stages": stage_modules,
        "blocks": [*blocks, *stage_modules],
        "size": [*blocks, *stage_modules],
    }[wrap.policy]
    smallest = wrap.min_parameters if wrap.policy == "size" else 1

    unclaimed = dict(backbone.named_parameters(remove_duplicate=False))
    units = {}
    for module in dict.fromkeys(candidates):
        inside = {p for name, p in unclaimed.items() if is_within(name, module)}
        outside = {name: p for name, p in unclaimed.items() if not is_within(name, module)}
        size = sum(parameter.numel() for parameter in inside)
        # FSDP would untie a parameter that two units share.
        if size >= smallest and inside.isdisjoint(outside.values()):
            units[module], unclaimed = size, outside
    return units
