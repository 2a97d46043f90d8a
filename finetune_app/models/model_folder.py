"""A model folder: weights in safetensors, and a config.json that the model's library also reads."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from finetune_app.core.errors import UserError, as_user_error
from finetune_app.core.files import read_record, replacing, to_json, write_record, write_text
from finetune_app.core.migrate import upgraded_model_config
from finetune_app.data.copies import Seen
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.models.for_updates import FEATURES
from finetune_app.models.libraries import library_named
from finetune_app.models.lora import merge_adapters
from finetune_app.models.mapped import OnDisk, save_weights
from finetune_app.models.origin import CONFIG, Architecture, model_path
from finetune_app.tasks.registry import stored_task
from finetune_app.tasks.task import Task

WEIGHTS = "model.safetensors"
SEEN = "seen.npz"  # what the model knows of its training set. No image can be rebuilt from it
_DAMAGED_FOLDER_ERRORS = (KeyError, TypeError, RuntimeError, SafetensorError, BadZipFile)


@dataclass(frozen=True)
class Classifier:
    """A trained model in evaluation mode, with the meaning of its input and output."""

    module: nn.Module
    task: Task
    preprocessing: Preprocessing
    seen: Mapping[str, np.ndarray] = field(default_factory=dict)


def write_model(
    folder: Path,
    weights: Mapping[str, torch.Tensor],
    architecture: Architecture,
    preprocessing: Preprocessing,
    classes: Sequence[str],
    task: dict[str, Any],
    seen: Mapping[str, Any] | None = None,
) -> None:
    """`weights` is the state dict of the run's module. Each file is replaced in one step."""
    library = library_named(architecture.library)
    with OnDisk(folder), torch.no_grad():
        if architecture.adapters:
            weights = merge_adapters(weights, architecture.adapters)
        if not architecture.head:
            weights = library.export_weights(architecture, len(classes), dict(weights))
    (folder / FEATURES).unlink(missing_ok=True)  # they are those of the weights before
    save_weights(folder / WEIGHTS, weights)
    with replacing(folder / SEEN) as scratch:
        np.savez(scratch, **(seen or {}))

    if architecture.head:  # the library alone cannot build this model, so nothing may invite it to
        files = {CONFIG: {"head": asdict(architecture.head)}}
    else:
        files = library.export_files(architecture, preprocessing, list(classes), task["name"])
    config = files.pop(CONFIG, {}) | {
        "library": architecture.library,
        "architecture": architecture.name,
        "model_args": architecture.without_secrets().args,
        "license": architecture.licence,
        "num_classes": len(classes),
        "classes": list(classes),
        "preprocessing": preprocessing.to_record(),
        "task": task,
    }
    for name, content in files.items():
        write_text(folder / name, to_json(content, indent=1) + "\n")
    write_record(folder / CONFIG, config)


def read_model(path: str | Path, trust_code: bool = False, mapped: bool = False) -> Classifier:
    """`path` is a model folder, or the run folder that holds one.

    `mapped` weights cost no memory, but change with their file. That suits only a run's own folder.
    """
    folder = model_path(path)
    for name in (CONFIG, WEIGHTS):
        if not (folder / name).is_file():
            raise UserError(f"{folder} is not a model folder: it has no {name}.")
    config = read_record(folder / CONFIG)
    with as_user_error(f"Cannot load the model in {folder}", *_DAMAGED_FOLDER_ERRORS):
        config = upgraded_model_config(config)
        architecture = Architecture.from_record(
            {
                "name": config["architecture"],
                "args": config["model_args"],
                "library": config["library"],
                "head": config.get("head"),
            }
        )
        library = library_named(architecture.library)
        classes = config["classes"]
        if not trust_code:
            library.refuse_code(architecture, folder)
        preprocessing = Preprocessing.from_record(config["preprocessing"])
        weights = load_file(folder / WEIGHTS, backend="mmap" if mapped else "pread")
        module = library.restore(architecture, len(classes), weights)
        seen = dict(np.load(folder / SEEN)) if (folder / SEEN).exists() else {}
    task = stored_task(config["task"], classes)
    return Classifier(module.eval(), task, preprocessing, seen)


def read_seen(path: str | Path) -> Seen:
    """What the model with this folder or file has seen. Nothing is known of others' models."""
    path = model_path(path)
    folder = path.parent if path.name == WEIGHTS else path
    if not (folder / SEEN).is_file():
        return Seen()
    with as_user_error(f"Cannot read {folder / SEEN}", BadZipFile, ValueError):
        return Seen.from_arrays(np.load(folder / SEEN))
