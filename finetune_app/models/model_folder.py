"""A model folder: weights in safetensors, and a config.json that timm can also read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import nn

from finetune_app.data.preprocessing import Preprocessing
from finetune_app.models.architecture import Architecture
from finetune_app.models.build import Backbone
from finetune_app.runtime.errors import UserError, first_line
from finetune_app.runtime.files import FORMAT_VERSION, read_record, write_bytes, write_record
from finetune_app.runtime.imports import import_target

CONFIG, WEIGHTS = "config.json", "model.safetensors"


@dataclass(frozen=True)
class Classifier:
    module: nn.Module
    classes: list[str]
    preprocessing: Preprocessing


def write_model(
    folder: Path, weights: Mapping[str, torch.Tensor], backbone: Backbone, classes: Sequence[str]
) -> None:
    # safetensors refuses tensors that share memory, as tied weights do.
    tensors = {k: w.clone(memory_format=torch.contiguous_format) for k, w in weights.items()}
    metadata = {"format": "pt", "format_version": str(FORMAT_VERSION)}
    write_bytes(folder / WEIGHTS, save(tensors, metadata))
    architecture, preprocessing = backbone.architecture, dict(vars(backbone.preprocessing))
    size = preprocessing.pop("image_size")
    config = {
        "library": architecture.library,
        "architecture": architecture.name,
        "model_args": architecture.args,
        "num_classes": len(classes),
        "classes": classes,
        "preprocessing": {"input_size": [3, size, size], **preprocessing},
    }
    if architecture.library == "timm":  # the same again, under the names that timm looks for
        config |= {"label_names": classes, "pretrained_cfg": config["preprocessing"]}
    write_record(folder / CONFIG, config)


def read_model(path: str | Path, trust_code: bool = False) -> Classifier:
    """`path` is a model folder, or the run folder that holds one."""
    folder = Path(path).expanduser()
    if (folder / "model" / CONFIG).is_file():
        folder = folder / "model"
    for name in (CONFIG, WEIGHTS):
        if not (folder / name).is_file():
            raise UserError(f"{folder} is not a model folder: it has no {name}.")
    config = read_record(folder / CONFIG)
    try:
        architecture = Architecture(config["library"], config["architecture"], config["model_args"])
        if not trust_code:
            _refuse_functions(architecture)
        settings = config["preprocessing"]
        preprocessing = Preprocessing(settings.pop("input_size")[-1], **settings)
        with torch.random.fork_rng([]):  # the discarded random start should not move the caller's
            module = architecture.create(len(config["classes"]))
        module.load_state_dict(load_file(folder / WEIGHTS))
    except (KeyError, TypeError, RuntimeError, SafetensorError) as error:
        raise UserError(f"Cannot load the model in {folder}: {first_line(error)}") from error
    return Classifier(module.eval(), config["classes"], preprocessing)


def _refuse_functions(architecture: Architecture) -> None:
    """Else a config.json from a stranger could call any function with any arguments."""
    if architecture.library not in ("timm", "torchvision"):
        target = import_target(architecture.name)
        if not (isinstance(target, type) and issubclass(target, nn.Module)):
            raise UserError(
                f"This model is built by calling {architecture.name}. If you trust the folder, "
                "pass --trust-code, or trust_code=True to load_model."
            )
