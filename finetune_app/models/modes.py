"""Frozen modules run in evaluation mode: no dropout, and BatchNorm keeps its statistics."""

from collections.abc import Collection, Iterable, Sequence

from finetune_app.models.names import is_within, lineage
from finetune_app.models.probe import Probe
from finetune_app.models.stages import Stage


def evaluating_modules(
    modules: Iterable[str],
    stages: Sequence[Stage],
    probe: Probe,
    trainable: Collection[str],
    update_batchnorm: str,
) -> set[str]:
    """A module without parameters follows the nearest one around it that has some."""
    with_parameters = {m for stage in stages for name in stage.parameters for m in lineage(name)}
    learning = {module for name in trainable for module in lineage(name)}
    in_stages = {module for stage in stages for module in stage.modules}
    # What lies loose in these, such as dropout before the head, belongs to no stage and trains.
    around_stages = {holder for module in in_stages for holder in lineage(module)[:-1]}
    holding = with_parameters - around_stages
    frozen, loose = set(), set()
    for name in modules:
        holders = [holder for holder in lineage(name) if holder in holding]
        if not holders:
            loose.add(name)
        elif holders[-1] not in learning:
            frozen.add(name)

    norms = probe.norm_is_new.keys()
    if update_batchnorm == "all":
        return frozen - norms
    # Pretrained statistics describe what comes before them, so they stay while that is frozen.
    for name in probe.calls:
        if name in holding and name in learning:
            break
        if name in loose and name in norms and not probe.norm_is_new[name]:
            frozen.add(name)
    return frozen | (norms - updatable_norms(probe, update_batchnorm))


def updatable_norms(probe: Probe, update_batchnorm: str) -> set[str]:
    """The BatchNorm layers that use batch statistics once they are thawed."""
    only_new = update_batchnorm == "new"
    return {name for name, is_new in probe.norm_is_new.items() if is_new or not only_new}


def body_uses_batch_statistics(
    stages: Sequence[Stage], probe: Probe, update_batchnorm: str
) -> bool:
    """Whether each stage between the stem and the head does, once it is thawed."""
    norms, body = updatable_norms(probe, update_batchnorm), stages[1:-1]
    return bool(body) and all(
        any(is_within(norm, module) for norm in norms for module in stage.modules) for stage in body
    )
