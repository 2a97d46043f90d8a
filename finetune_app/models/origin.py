"""What is known about stored weights: their architecture, classes, preprocessing and licence."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from finetune_app.core.config import DEFAULT_MODEL, ModelConfig
from finetune_app.core.errors import UserError, as_user_error
from finetune_app.core.files import read_record
from finetune_app.core.imports import needs_trust
from finetune_app.core.migrate import upgraded_model_config
from finetune_app.core.secrets import hidden, restored
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.models.heads.head import HeadDesign
from finetune_app.models.heads.kinds import stored_head
from finetune_app.models.mapped import Weights
from finetune_app.models.peft_adapters import adapter_in
from finetune_app.models.weights import FILE_NAMES
from finetune_app.tasks.registry import stored_task

CONFIG = "config.json"
CARD = "README.md"
# The part of a timm `pretrained_cfg` that is about images.
TIMM_KEYS = ("input_size", "mean", "std", "interpolation", "crop_pct", "crop_mode")

_MAX_CLASSES_LISTED = 10


@dataclass(frozen=True)
class Adapters:
    """The LoRA adapters that a model has during training."""

    layers: list[str]
    rank: int
    scale: float


@dataclass(frozen=True)
class Architecture:
    """What it takes to build a model again, without its weights."""

    library: str
    name: str
    args: dict[str, Any]  # for the library's constructor
    adapters: Adapters | None = None
    licence: str | None = None  # of the starting weights, in the hub's spelling
    head: HeadDesign | None = None  # None is the library's own

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Architecture":
        """The reverse of `asdict`, with the secrets that the environment still holds."""
        adapters = record.get("adapters")
        return cls(
            library=record["library"],
            name=record["name"],
            args=restored(record["args"]),
            adapters=Adapters(**adapters) if adapters else None,
            licence=record.get("licence"),
            head=stored_head(record.get("head")),
        )

    def without_secrets(self) -> "Architecture":
        """Only the user's own constructor takes secrets. A library's `mask_token` is not one."""
        if self.library != "custom":
            return self
        return replace(self, args=hidden(self.args))


@dataclass(frozen=True)
class Origin:
    """What the config.json beside stored weights says. Of a bare file, nothing is known."""

    folder: Path | None = None
    architecture: str | None = None
    classes: list[str] = field(default_factory=list)  # only in a folder that a run wrote
    preprocessing: Preprocessing | None = None
    task: dict[str, Any] = field(default_factory=dict)
    licence: str | None = None
    head: HeadDesign | None = None


def read_origin(path: Path) -> Origin:
    folder = _folder_of(path)
    if not (folder / CONFIG).is_file():
        return Origin()
    with as_user_error(f"Cannot read {folder / CONFIG}", ValueError, KeyError, TypeError):
        config = json.loads((folder / CONFIG).read_bytes())
        if "format_version" in config:  # a run wrote it
            config = upgraded_model_config(config)
            return Origin(
                folder,
                preprocessing=Preprocessing.from_record(config["preprocessing"]),
                classes=config["classes"],
                architecture=config["architecture"],
                task=config["task"],
                licence=config["license"],
                head=stored_head(config.get("head")),
            )
        if "pretrained_cfg" in config:  # timm wrote it
            return Origin(
                folder,
                architecture=config["architecture"],
                preprocessing=timm_preprocessing(config["pretrained_cfg"]),
                licence=config["pretrained_cfg"].get("license"),
            )
    return Origin(folder)


def model_path(path: str | Path) -> Path:
    """A run folder stands for the model folder in it."""
    path = Path(path).expanduser()
    return path / "model" if (path / "model" / CONFIG).is_file() else path


def _folder_of(path: Path) -> Path:
    """A folder's config and card are about the folder's own weights, and no other file in it."""
    return path.parent if path.name in FILE_NAMES else path


def timm_preprocessing(pretrained_cfg: dict[str, Any]) -> Preprocessing:
    stated = {key: pretrained_cfg[key] for key in TIMM_KEYS if pretrained_cfg.get(key) is not None}
    return Preprocessing.from_record(Preprocessing().to_record() | stated)


def model_keys_for_weights(model: ModelConfig) -> dict[str, Any]:
    """The `model` keys that build what a run wrote to `model.weights`, unless others were given."""
    if not model.weights or model.name or model._target_:
        return {}
    default = {"model.name": DEFAULT_MODEL}
    if model.args:
        return default
    path = model_path(model.weights)
    if adapter := adapter_in(path):
        return {"model.library": "huggingface", "model.name": str(adapter)}
    origin = read_origin(path)
    if not origin.folder or not origin.classes:
        return default

    stored = read_record(origin.folder / CONFIG)
    library = stored["library"]
    name = stored["architecture"]
    args = stored["model_args"]
    if library == "huggingface":
        return {"model.library": library, "model.name": str(origin.folder)}
    if library == "custom":
        if needs_trust(name, "torch.nn.Module", [origin.folder, Path(model.weights)]):
            raise UserError(
                f"{path} is built by {name}. If you trust it, add model._target_={name}."
            )
        return {"model._target_": name, "model.args": args}
    # The image size is the run's to choose.
    args = {key: value for key, value in args.items() if key not in ("img_size", "image_size")}
    return {"model.library": library, "model.name": name, "model.args": args}


@torch.no_grad()
def keep_known_rows(
    module: nn.Module,
    head: Sequence[str],
    classes: Sequence[str],
    weights: Weights,
    origin: Origin,
) -> None:
    """Start the head's rows for the classes that `weights` knew from those, for steps to train."""
    old_row_of = {name: row for row, name in enumerate(origin.classes)}
    new_rows = [row for row, name in enumerate(classes) if name in old_row_of]
    kept = [classes[row] for row in new_rows]
    old_rows = [old_row_of[name] for name in kept]

    per_class = {}
    for layer in head:
        for name, parameter in module.get_submodule(layer).named_parameters(layer, recurse=False):
            if parameter.shape[:1] == (len(classes),):
                per_class[name] = parameter
    is_same_head = all(
        name in weights and weights[name].shape == (len(origin.classes), *parameter.shape[1:])
        for name, parameter in per_class.items()
    )
    if kept and per_class and is_same_head:
        trained = stored_task(origin.task, origin.classes).undo_export(weights, head)
        for name, parameter in per_class.items():
            parameter[new_rows] = trained[name][old_rows].to(parameter.dtype)


def dropped_classes(classes: Sequence[str], origin: Origin) -> list[str]:
    """A warning, if the model that a run starts from knows classes that the new one will not."""
    kept = set(classes)
    dropped = [name for name in origin.classes if name not in kept]
    if not dropped:
        return []
    return [
        f"The new model will not know {len(dropped):,} of the {len(origin.classes):,} classes of "
        f"the model that it starts from: {_listed(dropped)}. To keep them, use +experiment=update."
    ]


def _listed(classes: Sequence[str]) -> str:
    text = ", ".join(classes[:_MAX_CLASSES_LISTED])
    if len(classes) > _MAX_CLASSES_LISTED:
        text += f" and {len(classes) - _MAX_CLASSES_LISTED} more"
    return text


def local_licence(path: Path) -> str | None:
    """What lies beside the weights gives their licence, and their architecture never does.

    The card comes before config.json, into which timm copies the licence of the default weights.
    """
    return card_licence(_folder_of(path) / CARD) or read_origin(path).licence


def card_licence(card: Path | None) -> str | None:
    from huggingface_hub import metadata_load

    if card is None:
        return None
    try:
        metadata = metadata_load(card) or {}
    except Exception:  # many models have no card, or one that cannot be read
        return None
    licence = metadata.get("license")
    return licence if isinstance(licence, str) else None
