"""Read weights as libraries and training scripts store them, mapped, and without running code."""

import json
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from finetune_app.models.mapped import Weights
from finetune_app.runtime.errors import UserError, first_line

# What a model folder may hold, in order of preference.
FILE_NAMES = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
# Where training scripts put the weights among a checkpoint's other entries.
_ENTRIES = ("state_dict", "model", "model_state_dict", "model_state", "module", "net", "teacher")
_DAMAGE = (OSError, RuntimeError, EOFError, ValueError, LookupError, TypeError, AttributeError)


def read_weights(path: Path) -> Weights:
    """`path` is a file, the index of several, or a model folder."""
    if path.is_dir():
        found = [path / name for name in FILE_NAMES if (path / name).is_file()]
        if not found:
            raise UserError(f"{path} holds no weights: it has none of {', '.join(FILE_NAMES)}.")
        path = found[0]
    try:
        files = [path.parent / name for name in shard_names(path)] or [path]
        contents = [load_file(f) if f.suffix == ".safetensors" else _unpickle(f) for f in files]
    except (*_DAMAGE, pickle.UnpicklingError, SafetensorError) as error:
        raise UserError(f"Cannot read model.weights={path}: {_reason(error)}") from error
    return {k: tensor for content in contents for k, tensor in _unnest(content, path).items()}


def shard_names(path: Path) -> list[str]:
    if not path.name.endswith(".index.json"):
        return []
    return sorted(set(json.loads(path.read_bytes())["weight_map"].values()))


def _reason(error: Exception) -> str:
    if isinstance(error, pickle.UnpicklingError):  # torch's own text advises unsafe loading
        return "it is no checkpoint, or loading it would run code. Save a state_dict() alone."
    return first_line(error)


class _Ignored:
    """Takes the place of any object in a pickle that is no tensor, such as stored arguments."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


class _IgnoredDict:
    """The same for a kind of dict, because torch's unpickler fills only real ones."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


def _unpickle(path: Path) -> object:
    is_zip = zipfile.is_zipfile(path)  # torch's format before 1.6 can be neither listed nor mapped
    list_globals = torch.serialization.get_unsafe_globals_in_checkpoint
    names = list_globals(path) if is_zip else ["argparse.Namespace"]
    stand_ins: list[Any] = [
        (_IgnoredDict if name.lower().endswith(("dict", "cfgnode")) else _Ignored, name)
        for name in names
    ]
    with torch.serialization.safe_globals(stand_ins):
        return torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)


def _tensors(content: Mapping[Any, Any]) -> Weights:
    return {
        key: value.detach()
        for key, value in content.items()
        if isinstance(key, str) and isinstance(value, torch.Tensor)
    }


def _has_tensors(content: object) -> bool:
    if isinstance(content, Mapping):
        return any(map(_has_tensors, content.values()))
    return isinstance(content, torch.Tensor)


def _unnest(content: object, path: Path) -> Weights:
    if not isinstance(content, Mapping):
        raise UserError(
            f"Cannot read model.weights={path}: it holds an object, such as a whole model, whose "
            "loading would run code. Save its state_dict() instead."
        )
    inner = {key: value for key, value in content.items() if isinstance(value, Mapping)}
    for key in _ENTRIES:
        if _has_tensors(inner.get(key)):  # `model` may also be a section of stored settings
            return _unnest(inner[key], path)
    own = _tensors(content)
    larger = [key for key, value in inner.items() if len(_tensors(value)) > len(own)]
    if len(larger) > 1:
        raise UserError(
            f"model.weights={path} holds several sets of weights ({', '.join(map(str, larger))}). "
            "Save the one that you want in a file of its own."
        )
    if not larger and not own:
        raise UserError(
            f"model.weights={path} holds no weights. A whole pickled model is not read, because "
            "that would run code: save its state_dict()."
        )
    return _tensors(inner[larger[0]]) if larger else own
