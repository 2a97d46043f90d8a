"""Frozen modules run in evaluation mode: no dropout, and BatchNorm keeps its statistics."""

from collections.abc import Collection, Mapping, Sequence

from torch import nn

from finetune_app.patterns import lineage
from finetune_app.stages import Stage


def evaluating_modules(
    modules: Mapping[str, nn.Module],
    stages: Sequence[Stage],
    trainable: Collection[str],
    update_batchnorm: str,
) -> list[str]:
    """A module without parameters follows the nearest one around it that has some."""
    with_parameters = {m for stage in stages for name in stage.parameters for m in lineage(name)}
    learning = {module for name in trainable for module in lineage(name)}
    in_stages = {module for stage in stages for module in stage.modules}
    found = []
    for name, module in modules.items():
        holders = [holder for holder in lineage(name) if holder in with_parameters]
        evaluates = not in_stages.isdisjoint(holders) and holders[-1] not in learning
        if keeps_statistics(module) and update_batchnorm != "thawed":
            evaluates = update_batchnorm == "none"
        if evaluates:
            found.append(name)
    return found


def keeps_statistics(module: nn.Module) -> bool:
    return getattr(module, "track_running_stats", False)
