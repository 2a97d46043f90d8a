"""A model that is ready to train, and a run's `start/` folder that holds its starting weights.

Rank 0 writes that folder once. Every rank maps it, at the start and on every resume.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from finetune_app.core.config import ModelConfig
from finetune_app.core.errors import as_user_error
from finetune_app.core.files import read_record, write_record
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.models.heads.head import HEAD, design_of
from finetune_app.models.libraries import library_named
from finetune_app.models.mapped import assign_weights, save_weights
from finetune_app.models.origin import Architecture
from finetune_app.models.probe import Probe, head_gives_logits, probe_model
from finetune_app.models.stages import Layout, find_layout, lineage

WEIGHTS = "model.safetensors"
RECORD = "start.json"
# The fields of a backbone that its record holds as they are.
_PLAIN_FIELDS = ("learning_rate", "depth_decay", "notes", "warnings")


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
    augment_policy: str = "auto"  # not stored, as a run's plan has it

    @cached_property
    def output_layers(self) -> tuple[str, ...]:
        """The classifiers if their mean output is the logits, and else none."""
        return self.probe.head if head_gives_logits(self.module, self.probe) else ()

    @property
    def head_has_own_fit(self) -> bool:
        """Such a fit takes about as long as a thaw, where a linear head's is nearly free."""
        head = self.architecture.head
        return bool(head and head.has_own_fit)

    @property
    def feature_widths(self) -> tuple[int, ...]:
        """Of the blocks in the last layer's input. The library's own features come last."""
        if head := self.architecture.head:
            return head.widths
        weight = getattr(self.module.get_submodule(self.probe.head[-1]), "weight", None)
        if isinstance(weight, torch.Tensor) and weight.ndim > 1:
            return (weight.shape[1],)
        return (0,)  # a user's own head may have any form


def lay_out(module: nn.Module, probe: Probe, config: ModelConfig) -> Layout:
    fixed = []
    for name, parameter in module.named_parameters():
        can_thaw = parameter.is_floating_point() if config.thaw_fixed else parameter.requires_grad
        if not can_thaw:
            fixed.append(name)
    stages = config.stages
    if stages and design_of(module):
        stages = _stages_under_our_head(stages, module)
    return find_layout(module, probe.calls, stages, probe.head, fixed)


def _stages_under_our_head(stages: dict[str, list[str]], module: nn.Module) -> dict[str, list[str]]:
    """The user's stages are those of the library's model, of which a head drops a part."""
    remaining = {holder for name, _ in module.named_parameters() for holder in lineage(name)}
    remaining.discard(HEAD)
    kept = {stage: [name for name in names if name in remaining] for stage, names in stages.items()}
    head_stage, rest_of_old_head = kept.popitem()
    body = {stage: names for stage, names in kept.items() if names}
    body[list(body)[-1]] += rest_of_old_head
    return body | {head_stage: [HEAD]}


def has_start(folder: Path) -> bool:
    return (folder / RECORD).is_file()


def save_start(folder: Path, backbone: Backbone, classes: Sequence[str]) -> None:
    # Buffers that the state dict leaves out may be random too.
    tensors = dict(backbone.module.named_buffers()) | backbone.module.state_dict()
    save_weights(folder / WEIGHTS, tensors)
    record = {
        "architecture": asdict(backbone.architecture.without_secrets()),
        "classes": list(classes),
        "preprocessing": backbone.preprocessing.to_record(),
        "seed": torch.initial_seed(),
    }
    # Written last, so it marks a complete folder.
    write_record(folder / RECORD, record | {key: getattr(backbone, key) for key in _PLAIN_FIELDS})


def load_start(folder: Path, config: ModelConfig) -> Backbone:
    record = read_record(folder / RECORD)
    architecture = Architecture.from_record(record["architecture"])
    classes = len(record["classes"])
    library = library_named(architecture.library)
    module = library.blank(architecture, classes, record["seed"])
    problem = f"Cannot load the run's starting weights, {folder / WEIGHTS}"
    advice = "The file is damaged, or the model's code has changed."
    with as_user_error(problem, OSError, RuntimeError, SafetensorError, advice=advice):
        weights = load_file(folder / WEIGHTS)
        in_state_dict = module.state_dict().keys()
        for name, buffer in module.named_buffers():
            if name not in in_state_dict and name in weights:
                buffer.data = weights.pop(name).clone()
        assign_weights(module, weights)
    preprocessing = Preprocessing.from_record(record["preprocessing"])
    probe = probe_model(module.eval(), preprocessing.input_shape, classes)
    return Backbone(
        module=module,
        architecture=architecture,
        preprocessing=preprocessing,
        probe=probe,
        layout=lay_out(module, probe, config),
        no_decay=library.no_decay(module),
        **{key: record[key] for key in _PLAIN_FIELDS},
    )
