"""The licence of stored weights: what lies beside them says it, and never their architecture."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from finetune_app.core.config import ModelConfig
from finetune_app.core.errors import UserError, as_user_error
from finetune_app.core.files import read_record
from finetune_app.core.imports import needs_trust
from finetune_app.core.secrets import hidden, restored
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.models.heads.head import Head
from finetune_app.models.heads.kinds import stored_head
from finetune_app.models.mapped import Weights
from finetune_app.models.peft_adapters import adapter_in
from finetune_app.models.weights import FILE_NAMES
from finetune_app.tasks.registry import stored_task

# What it takes to build a model again, without its weights.


@dataclass(frozen=True)
class Adapters:
    """The LoRA adapters that a model has during training."""

    layers: list[str]
    rank: int
    scale: float


@dataclass(frozen=True)
class Architecture:
    """A library's name for a network, with its constructor's arguments."""

    library: str
    name: str
    args: dict[str, Any]
    adapters: Adapters | None = None
    licence: str | None = None  # of the starting weights, in the hub's spelling
    head: Head | None = None  # None is the library's own

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Architecture":
        """The reverse of `asdict`, with the secrets that the environment still holds."""
        adapters = record.get("adapters") and Adapters(**record["adapters"])
        args, head = restored(record["args"]), stored_head(record.get("head"))
        return cls(record["library"], record["name"], args, adapters, record.get("licence"), head)

    def without_secrets(self) -> "Architecture":
        """Only the user's own constructor takes any. A library's `mask_token` is none."""
        return replace(self, args=hidden(self.args)) if self.library == "custom" else self


# What a model folder says about the weights that a run starts from.


CONFIG = "config.json"
TIMM_KEYS = ("input_size", "mean", "std", "interpolation", "crop_pct", "crop_mode")
_MOST_NAMED = 10
_UNNAMED = (None, "auto", "resnet18.a1_in1k")  # what the configs give when no model is typed


@dataclass(frozen=True)
class Origin:
    """What is known about stored weights. Of a bare file, nothing is."""

    folder: Path | None = None
    architecture: str | None = None
    classes: list[str] = field(default_factory=list)  # only in a folder that a run wrote
    preprocessing: Preprocessing | None = None
    task: dict[str, Any] = field(default_factory=dict)
    licence: str | None = None  # by config.json
    head: Head | None = None


def model_path(path: str | Path) -> Path:
    """A run folder stands for the model folder in it."""
    path = Path(path).expanduser()
    return path / "model" if (path / "model" / CONFIG).is_file() else path


def read_origin(path: Path) -> Origin:
    folder = path.parent if path.name in FILE_NAMES else path
    if not (folder / CONFIG).is_file():
        return Origin()
    with as_user_error(f"Cannot read {folder / CONFIG}", ValueError, KeyError, TypeError):
        config = json.loads((folder / CONFIG).read_bytes())
        if "format_version" in config:
            preprocessing = Preprocessing.from_record(config["preprocessing"])
            kept = config["classes"], preprocessing, config.get("task", {}), config.get("license")
            return Origin(folder, config["architecture"], *kept, stored_head(config.get("head")))
        if "pretrained_cfg" in config:
            published = config["pretrained_cfg"]
            licence = published.get("license")
            return Origin(folder, config["architecture"], [], from_timm(published), licence=licence)
    return Origin(folder)


def backbone_of_weights(model: ModelConfig) -> dict[str, Any]:
    """The `model` keys that build what a run wrote to `model.weights`, unless others were given."""
    path = model_path(model.weights or "")
    if not model.weights or model._target_ or model.args or model.name not in _UNNAMED:
        return {}
    if adapter := adapter_in(path):
        return {"model.library": "huggingface", "model.name": str(adapter)}
    if not (origin := read_origin(path)).folder or not origin.classes:
        return {}
    stored = read_record(origin.folder / CONFIG)
    library, name = stored["library"], stored["architecture"]
    # The image size is the run's to choose.
    args = {k: v for k, v in stored["model_args"].items() if k not in ("img_size", "image_size")}
    if library == "huggingface":
        return {"model.library": library, "model.name": str(origin.folder)}
    if library != "custom":
        return {"model.library": library, "model.name": name, "model.args": args}
    if needs_trust(name, "torch.nn.Module", [origin.folder, Path(model.weights)]):
        raise UserError(f"{path} is built by {name}. If you trust it, add model._target_={name}.")
    return {"model._target_": name, "model.args": stored["model_args"]}


def from_timm(record: dict[str, Any]) -> Preprocessing:
    """The part of a timm `pretrained_cfg` that is about images."""
    stated = {key: record[key] for key in TIMM_KEYS if record.get(key) is not None}
    return Preprocessing.from_record(Preprocessing().to_record() | stated)


@torch.no_grad()
def keep_known_rows(
    module: nn.Module,
    head: Sequence[str],
    classes: Sequence[str],
    weights: Weights,
    origin: Origin,
) -> list[str]:
    """Copy the head's rows for the classes that `weights` knew. Returns a note on what it did."""
    known = origin.classes
    old_row = {name: row for row, name in enumerate(known)}
    kept = [row for row, name in enumerate(classes) if name in old_row]
    own = {
        name: parameter
        for layer in head
        for name, parameter in module.get_submodule(layer).named_parameters(layer, recurse=False)
        if parameter.shape[:1] == (len(classes),)
    }
    fits = (k in weights and weights[k].shape == (len(known), *p.shape[1:]) for k, p in own.items())
    if not (kept and own and all(fits)):
        return [f"The head is new, and the model folder's classes are dropped: {_named(known)}."]
    trained = stored_task(origin.task, known).undo_export(weights, head)
    rows = [old_row[classes[row]] for row in kept]
    for name, parameter in own.items():
        parameter[kept] = trained[name][rows].to(parameter.dtype)
    new, dropped = [c for c in classes if c not in old_row], sorted(set(known) - set(classes))
    return [
        f"The head keeps its rows for {len(kept)} known class(es): "
        f"{_named([classes[row] for row in kept])}. New: {_named(new)}. Dropped: {_named(dropped)}."
    ]


def _named(classes: Sequence[str]) -> str:
    more = f" and {len(classes) - _MOST_NAMED} more" if len(classes) > _MOST_NAMED else ""
    return (", ".join(classes[:_MOST_NAMED]) or "none") + more


# The licence of stored weights: what lies beside them says it, and never their architecture.


CARD = "README.md"


def card_licence(card: Path | None) -> str | None:
    from huggingface_hub import metadata_load

    with suppress(Exception):  # many have no card, or one that cannot be read
        licence = (metadata_load(card) or {}).get("license") if card else None
        return licence if isinstance(licence, str) else None
    return None


def local_licence(path: Path) -> str | None:
    """A folder's card is about the folder's own weights, and not any other file in it.

    It comes before config.json, into which timm copies the licence of the default weights.
    """
    folder = path.parent if path.name in FILE_NAMES else path
    return card_licence(folder / CARD) or read_origin(path).licence


def merged_licence(base: str | None, adapter: Path) -> str | None:
    """Weights under two licences have no single one."""
    return base if card_licence(adapter / CARD) in (None, base) else None
