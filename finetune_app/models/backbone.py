"""A run's starting weights: written once, and mapped by every rank and on every resume."""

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
from finetune_app.models.heads.patches import patch_head
from finetune_app.models.libraries.registry import library_named
from finetune_app.models.mapped import assign_weights, save_weights
from finetune_app.models.origin import Architecture
from finetune_app.models.probe import Probe, head_gives_logits, probe_model
from finetune_app.models.stages import Layout, find_layout, lineage

# A model that is ready to train, with all that a run needs to know about it.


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


# A run's starting weights: written once, and mapped by every rank and on every resume.


WEIGHTS, RECORD = "model.safetensors", "start.json"
_COPIED = ("learning_rate", "depth_decay", "notes", "warnings")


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
    write_record(folder / RECORD, record | {key: getattr(backbone, key) for key in _COPIED})


def load_start(folder: Path, config: ModelConfig) -> Backbone:
    record = read_record(folder / RECORD)
    architecture, classes = Architecture.from_record(record["architecture"]), len(record["classes"])
    library = library_named(architecture.library)
    module = library.blank(architecture, classes, record["seed"])
    problem = f"Cannot load the run's starting weights, {folder / WEIGHTS}"
    advice = "The file is damaged, or the model's code has changed."
    with as_user_error(problem, OSError, RuntimeError, SafetensorError, advice=advice):
        weights, saved = load_file(folder / WEIGHTS), module.state_dict().keys()
        for name, buffer in module.named_buffers():
            if name not in saved and name in weights:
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
        **{key: record[key] for key in _COPIED},
    )
