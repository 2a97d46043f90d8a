"""A model that is ready to train, with all that a run needs to know about it."""

from dataclasses import dataclass
from functools import cached_property

from torch import nn

from finetune_app.config import ModelConfig
from finetune_app.data.preprocessing import Preprocessing
from finetune_app.models.architecture import Architecture
from finetune_app.models.layout import Layout, find_layout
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


def lay_out(module: nn.Module, probe: Probe, config: ModelConfig) -> Layout:
    fixed = [
        name
        for name, parameter in module.named_parameters()
        if not (parameter.is_floating_point() if config.thaw_fixed else parameter.requires_grad)
    ]
    return find_layout(module, probe.calls, config.stages, probe.head, fixed)
