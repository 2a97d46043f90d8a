"""A model that is ready to train, with all that a run needs to know about it."""

from dataclasses import dataclass
from functools import cached_property

from torch import nn

from finetune_app.config import ModelConfig
from finetune_app.data.preprocessing import Preprocessing
from finetune_app.heads.attach import design_of
from finetune_app.heads.head import HEAD
from finetune_app.heads.patches import patch_head
from finetune_app.models.architecture import Architecture
from finetune_app.models.layout import Layout, find_layout
from finetune_app.models.names import lineage
from finetune_app.models.probe import Probe, head_gives_logits


@dataclass(frozen=True)
class Backbone:
    """A network with its starting weights and a new head, on the CPU."""

    module: nn.Module  # takes images and gives logits
    architecture: Architecture
    preprocessing: Preprocessing  # what the weights expect
    probe: Probe
    layout: Layout
    no_decay: frozenset[str]  # the parameters that the library exempts from weight decay
    learning_rate: float  # for AdamW
    depth_decay: float
    notes: list[str]
    warnings: list[str]

    @cached_property
    def output_layers(self) -> tuple[str, ...]:
        """The classifiers if their mean output is the logits, and else none."""
        return self.probe.head if head_gives_logits(self.module, self.probe) else ()

    @property
    def has_patch_head(self) -> bool:
        return patch_head(self.module) is not None

    @property
    def feature_widths(self) -> tuple[int, ...]:
        """Of the blocks in the last layer's input. The library's own features come last."""
        if head := self.architecture.head:
            return head.widths
        return (self.module.get_parameter(f"{self.probe.head[-1]}.weight").shape[1],)


def lay_out(module: nn.Module, probe: Probe, config: ModelConfig) -> Layout:
    fixed = [
        name
        for name, parameter in module.named_parameters()
        if not (parameter.is_floating_point() if config.thaw_fixed else parameter.requires_grad)
    ]
    given = _with_our_head(config.stages, module) if config.stages else {}
    return find_layout(module, probe.calls, given, probe.head, fixed)


def _with_our_head(given: dict[str, list[str]], module: nn.Module) -> dict[str, list[str]]:
    """The user's stages are those of the library's model, of which a head drops a part."""
    if not design_of(module):
        return given
    left = {holder for name, _ in module.named_parameters() for holder in lineage(name)} - {HEAD}
    *body, (head, rest) = (
        (stage, [n for n in names if n in left]) for stage, names in given.items()
    )
    stages = {stage: names for stage, names in body if names}
    stages[list(stages)[-1]] += rest
    return stages | {head: [HEAD]}
