"""Frozen modules run in evaluation mode: no dropout, and BatchNorm keeps its statistics."""

from collections.abc import Collection, Mapping

from torch import nn

from finetune_app.models.names import lineage
from finetune_app.training.job import Job


def evaluating_modules(
    job: Job, modules: Mapping[str, nn.Module], trainable: Collection[str]
) -> set[str]:
    """A module without parameters follows the nearest one around it that has some."""
    stages = job.stages
    with_parameters = {m for stage in stages for name in stage.parameters for m in lineage(name)}
    learning = {module for name in trainable for module in lineage(name)}
    in_stages = {module for stage in stages for module in stage.modules}
    frozen = set()
    for name in modules:
        holders = [holder for holder in lineage(name) if holder in with_parameters]
        if not in_stages.isdisjoint(holders) and holders[-1] not in learning:
            frozen.add(name)
    norms = job.probe.norm_is_new.keys()
    if job.config.train.update_batchnorm == "all":
        return frozen - norms
    return frozen | (norms - updatable_norms(job))


def updatable_norms(job: Job) -> set[str]:
    """The BatchNorm layers that use batch statistics once they are thawed."""
    only_new = job.config.train.update_batchnorm == "new"
    return {name for name, is_new in job.probe.norm_is_new.items() if is_new or not only_new}
