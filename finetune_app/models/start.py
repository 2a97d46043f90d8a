"""A run's starting weights: written once, and mapped by every rank and on every resume."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from finetune_app.config import ModelConfig
from finetune_app.data.preprocessing import Preprocessing
from finetune_app.models.architecture import Architecture
from finetune_app.models.backbone import Backbone, lay_out
from finetune_app.models.libraries.registry import library_named
from finetune_app.models.mapped import assign_weights, save_weights
from finetune_app.models.probe import probe_model
from finetune_app.runtime.blame import as_user_error
from finetune_app.runtime.files import read_record, write_record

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
