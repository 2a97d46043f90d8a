"""Find files of weights on disk or on the Hugging Face hub, and read them without running code.

The hub is never asked about what its cache knows. A repository's name may end in `@revision`.
"""

import errno
import json
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from finetune_app.core.errors import UserError, first_line
from finetune_app.models.mapped import Weights

# What a model folder may hold, in order of preference.
FILE_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# Where training scripts put the weights among a checkpoint's other entries.
_WEIGHT_KEYS = (
    "state_dict",
    "model",
    "model_state_dict",
    "model_state",
    "module",
    "net",
    "teacher",
)
_DAMAGED_FILE_ERRORS = (
    OSError,
    RuntimeError,
    EOFError,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    SafetensorError,
)
_CANNOT_WRITE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.ENOENT)


class HubUnreachable(UserError):
    """A file is not in the cache, and nobody can say whether it exists."""


def read_weights(path: Path) -> Weights:
    """`path` is a file, the index of several, or a model folder. The tensors map their files."""
    if path.is_dir():
        file = first_file(path, FILE_NAMES)
        if file is None:
            raise UserError(f"{path} holds no weights: it has none of {', '.join(FILE_NAMES)}.")
        path = file
    try:
        files = [path.parent / name for name in shard_names(path)] or [path]
        checkpoints = [_load(file) for file in files]
    except pickle.UnpicklingError as error:  # torch's own text advises unsafe loading
        raise UserError(
            f"Cannot read model.weights={path}: it is no checkpoint, or loading it would run "
            "code. Save a state_dict() alone."
        ) from error
    except _DAMAGED_FILE_ERRORS as error:
        raise UserError(f"Cannot read model.weights={path}: {first_line(error)}") from error
    weights: Weights = {}
    for checkpoint in checkpoints:
        weights |= _find_state_dict(checkpoint, path)
    return weights


def first_file(folder: Path, names: Sequence[str]) -> Path | None:
    """The first of these files that the folder has."""
    for name in names:
        if (folder / name).is_file():
            return folder / name
    return None


def shard_names(path: Path) -> list[str]:
    """The files that an index lists. Any other file has none."""
    if not path.name.endswith(".index.json"):
        return []
    weight_map = json.loads(path.read_bytes())["weight_map"]
    return sorted(set(weight_map.values()))


def hub_file(repository: str, names: Sequence[str]) -> Path | None:
    """One of these files from the cache, or else the first that the hub has, if it has any."""
    if file := cached_file(repository, names):
        return file
    for name in names:
        if cache_knows(repository, name):  # so the hub does not have it
            continue
        if file := _download(repository, name):
            return file
    return None


def optional_hub_file(repository: str, name: str) -> Path | None:
    """A file that a model can do without is not asked for once its weights are in the cache."""
    if cached_file(repository, FILE_NAMES):
        return cached_file(repository, [name])
    return hub_file(repository, [name])


def cached_file(repository: str, names: Sequence[str]) -> Path | None:
    """The first of these files that the cache has."""
    for name in names:
        entry = _cache_entry(repository, name)
        if isinstance(entry, str):
            return Path(entry)
    return None


def cache_knows(repository: str, name: str) -> bool:
    """Whether the cache has this file, or remembers that the hub does not."""
    return _cache_entry(repository, name) is not None


def _cache_entry(repository: str, name: str) -> object:
    """A path, a marker for a file that the hub does not have, or None if it was never asked."""
    from huggingface_hub import try_to_load_from_cache

    hub_id, _, revision = repository.partition("@")
    try:
        return try_to_load_from_cache(hub_id, name, revision=revision or None)
    except ValueError:
        raise UserError(f"{repository} is neither a folder nor a hub id.") from None


def _download(repository: str, name: str) -> Path | None:
    """None if the repository exists and has no such file."""
    from huggingface_hub import errors, hf_hub_download

    hub_id, _, revision = repository.partition("@")
    try:
        return Path(hf_hub_download(hub_id, name, revision=revision or None))
    except Exception as error:  # the client's errors share no narrower base class
        if isinstance(error, OSError) and error.errno in _CANNOT_WRITE:
            raise UserError(
                f"Cannot save {repository} in the hub's cache: {error}. Set HF_HOME to a folder "
                "that you can write to, and cache.dir too if your home folder is read-only."
            ) from error
        if type(error) is OSError and error.errno:
            raise  # such as a full disk
        cause: BaseException = error
        if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
            cause = error.__cause__
        response = getattr(cause, "response", None)
        status = getattr(response, "status_code", None)
        no_model = isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError)
        if no_model or status in (401, 403):
            raise UserError(
                f"{repository} is no folder, and the hub has no such model or refuses it (HTTP "
                f"{status}). Check the name. A private or gated model needs `hf auth login`."
            ) from error
        if status == 404:
            return None
        raise HubUnreachable(
            f"The hub cannot be reached for {name} of {repository}, which is not in the cache: "
            f"{first_line(cause)}\nTry again later, or name local files with "
            "model.name= or model.weights=."
        ) from error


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


def _load(file: Path) -> object:
    if file.suffix == ".safetensors":
        return load_file(file)
    is_zip = zipfile.is_zipfile(file)
    if is_zip:
        class_names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    else:  # torch's format before 1.6 can be neither listed nor mapped
        class_names = ["argparse.Namespace"]
    stand_ins: list[Any] = []
    for name in class_names:
        is_dict = name.lower().endswith(("dict", "cfgnode"))
        stand_ins.append((_IgnoredDict if is_dict else _Ignored, name))
    with torch.serialization.safe_globals(stand_ins):
        return torch.load(file, map_location="cpu", weights_only=True, mmap=is_zip)


def _find_state_dict(checkpoint: object, path: Path) -> Weights:
    """The weights under one of the usual keys, or else the one largest set of tensors."""
    if not isinstance(checkpoint, Mapping):
        raise UserError(
            f"Cannot read model.weights={path}: it holds an object, such as a whole model, whose "
            "loading would run code. Save its state_dict() instead."
        )
    sections = {key: value for key, value in checkpoint.items() if isinstance(value, Mapping)}
    for key in _WEIGHT_KEYS:
        if _has_tensors(sections.get(key)):  # `model` may also be a section of stored settings
            return _find_state_dict(sections[key], path)

    top_level = _tensors(checkpoint)
    larger = [key for key, section in sections.items() if len(_tensors(section)) > len(top_level)]
    if len(larger) > 1:
        raise UserError(
            f"model.weights={path} holds several sets of weights ({', '.join(map(str, larger))}). "
            "Save the one that you want in a file of its own."
        )
    if larger:
        return _tensors(sections[larger[0]])
    if not top_level:
        raise UserError(
            f"model.weights={path} holds no weights. A whole pickled model is not read, because "
            "that would run code: save its state_dict()."
        )
    return top_level


def _tensors(section: Mapping[Any, Any]) -> Weights:
    return {
        key: value.detach()
        for key, value in section.items()
        if isinstance(key, str) and isinstance(value, torch.Tensor)
    }


def _has_tensors(entry: object) -> bool:
    if isinstance(entry, Mapping):
        return any(_has_tensors(value) for value in entry.values())
    return isinstance(entry, torch.Tensor)
