"""Match stored weights to a model, and say what does not fit."""

import json
import pickle
import re
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from finetune_app.core.errors import UserError, first_line
from finetune_app.models.mapped import Weights
from finetune_app.models.stages import is_within, lineage

# Files from the Hugging Face hub. The hub is never asked about what its cache knows.


def cached_file(repository: str, names: Sequence[str]) -> Path | None:
    """The first of these files that the cache has."""
    known = (_in_cache(repository, name) for name in names)
    return next((Path(found) for found in known if isinstance(found, str)), None)


def hub_file(repository: str, names: Sequence[str]) -> Path | None:
    """One of these files from the cache, or else the first that the hub has, if it has any."""
    if found := cached_file(repository, names):
        return found
    # The cache also remembers which files the hub did not have.
    unknown = (name for name in names if not is_known(repository, name))
    return next(filter(None, (_download(repository, name) for name in unknown)), None)


def file_beside(repository: str, name: str, weights: Sequence[str]) -> Path | None:
    """A file that a model can do without is not asked for once its weights are in the cache."""
    find = cached_file if cached_file(repository, weights) else hub_file
    return find(repository, [name])


def is_known(repository: str, name: str) -> bool:
    """Whether the cache has this file, or knows that the hub has not."""
    return _in_cache(repository, name) is not None


def _in_cache(repository: str, name: str) -> object:
    from huggingface_hub import try_to_load_from_cache

    plain, _, revision = repository.partition("@")
    try:
        return try_to_load_from_cache(plain, name, revision=revision or None)
    except ValueError:
        raise UserError(f"{repository} is neither a folder nor a hub id.") from None


def _download(repository: str, name: str) -> Path | None:
    from huggingface_hub import errors, hf_hub_download

    plain, _, revision = repository.partition("@")
    try:
        return Path(hf_hub_download(plain, name, revision=revision or None))
    except errors.HFValidationError:
        raise UserError(f"{repository} is neither a folder nor a hub id.") from None
    except Exception as error:  # the client's errors share no narrower base class
        if type(error) is OSError and error.errno:
            raise  # such as a full disk
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
        status = getattr(getattr(cause or error, "response", None), "status_code", None)
        is_whole = isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError)
        if status == 404 and not is_whole:
            return None
        if is_whole or status in (401, 403):
            raise UserError(
                f"{repository} is no folder, and the hub has no such model or refuses it (HTTP "
                f"{status}). Check the name. A private or gated model needs `hf auth login`."
            ) from error
        raise UserError(
            f"The hub cannot be reached for {name} of {repository}, which is not in the cache: "
            f"{first_line(cause or error)}\nTry again later, or name local files with "
            "model.name= or model.weights=."
        ) from error


# Match stored weights to a model, and say what does not fit.


# Give a model that was made for RGB another number of input channels.


def widened(weight: torch.Tensor, wanted: torch.Size) -> torch.Tensor:
    """RGB filters in the wanted shape, as timm's `in_chans` makes them. Others stay as they are."""
    if len(wanted) != 4 or wanted[1] == 3 or weight.shape != (wanted[0], 3, *wanted[2:]):
        return weight
    from timm.models import adapt_input_conv

    return adapt_input_conv(wanted[1], weight.detach())


def first_convolution(module: nn.Module) -> nn.Conv2d | None:
    return next((layer for layer in module.modules() if isinstance(layer, nn.Conv2d)), None)


def with_channels(module: nn.Module, channels: int) -> nn.Module:
    """For a model whose constructor cannot be told. One that fits already is left alone."""
    layers = (layer for layer in module.modules() if isinstance(layer, nn.Conv2d))
    first = next((layer for layer in layers if layer.in_channels in (3, channels)), None)
    if first and first.in_channels != channels:
        outputs, _, *window = first.weight.shape
        first.weight.data = widened(first.weight, torch.Size([outputs, channels, *window]))
        first.in_channels = channels
    return module


# Read weights as libraries and training scripts store them, mapped, and without running code.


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


# Match stored weights to a model, and say what does not fit.


# What DDP, torch.compile, FSDP and activation checkpointing add, at any depth.
_WRAPPER = re.compile(
    r"(?:^|(?<=\.))(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)
_HOLDERS = ("module.", "model.", "net.", "network.", "backbone.")
# What served the weights' earlier task, or is computed again by the model: no loss if left over.
_EARLIER_TASK = re.compile(
    r"(fc|(\w+_)?heads?|head_dist|classifier|aux\d|AuxLogits|decoder\w*|criterion|loss\w*)(\..*)?"
    r"|mask_token"
    r"|(.*\.)?(num_batches_tracked|relative_position_index|attn_mask|position_ids)"
)


@dataclass
class Fit:
    """The names that a load could not pair up."""

    missing: list[str] = field(default_factory=list)
    left_over: list[str] = field(default_factory=list)
    other_shape: list[str] = field(default_factory=list)

    def beyond(self, head: Sequence[str], ignored: Sequence[str]) -> "Fit":
        """Without what is expected not to fit: the old and the new head, and `ignored` names."""

        def outside(names: list[str]) -> list[str]:
            return [name for name in names if not any(is_within(name, layer) for layer in head)]

        left_over = [
            name
            for name in outside(self.left_over)
            if not _EARLIER_TASK.fullmatch(name)
            and not any(fnmatchcase(part, glob) for part in lineage(name) for glob in ignored)
        ]
        return Fit(outside(self.missing), left_over, outside(self.other_shape))


def strip_prefix(weights: Weights, own: Collection[str]) -> tuple[Weights, list[str]]:
    """The weights without the attribute that held the model, and the names that lay outside it.

    `own` are the model's names. Weights that a library has yet to convert share few of those.
    """
    weights = {_WRAPPER.sub("", name): tensor for name, tensor in weights.items()}
    matches = Counter(
        prefix
        for name in weights
        for prefix in ("", *(f"{holder}." for holder in lineage(name)))
        if name.removeprefix(prefix) in own
    )
    prefix = max(matches, key=lambda found: (matches[found], -len(found)), default="")
    if matches[prefix] * 2 < len(own):
        prefix = _holder_prefix(weights)
    inside = {k.removeprefix(prefix): w for k, w in weights.items() if k.startswith(prefix)}
    outside = [name for name in weights if not name.startswith(prefix)]
    return inside, [name for name in outside if not _EARLIER_TASK.fullmatch(name)]


def _holder_prefix(names: Collection[str], prefix: str = "") -> str:
    for holder in _HOLDERS:
        if sum(name.startswith(prefix + holder) for name in names) > 0.9 * len(names):
            return _holder_prefix(names, prefix + holder)
    return prefix


class _Watcher:
    """A hook before `load_state_dict` that fills in a Fit, and skips what has another shape."""

    def __init__(self) -> None:
        self.fit = Fit()

    def __call__(self, module: nn.Module, weights: Weights, prefix: str, *rest: Any) -> None:
        if prefix:
            return
        # torch appends to these two lists as it goes through the modules.
        _metadata, _strict, self.fit.missing, self.fit.left_over, _errors = rest
        own = module.state_dict()
        for name in filter(own.__contains__, list(weights)):
            weights[name] = widened(weights[name], own[name].shape)
            if weights[name].shape != own[name].shape:
                self.fit.other_shape.append(name)
                weights[name] = own[name]
        for name, _ in module.named_buffers():
            if name not in own:
                weights.pop(name, None)


def load_below_head(module: nn.Module, weights: Weights, head: Sequence[str]) -> Fit:
    kept: Any = OrderedDict(
        (name, tensor)
        for name, tensor in weights.items()
        if not any(is_within(name, layer) for layer in head)
    )
    # Inner modules convert old names when they see no version. MNASNet, a root, demands one.
    kept._metadata = {"": {"version": module._version}}
    with module.register_load_state_dict_pre_hook(watcher := _Watcher()):
        module.load_state_dict(kept, strict=False)
    return watcher.fit


@contextmanager
def watching_loads() -> Iterator[Fit]:
    """The Fit of a model that a library builds and loads in one call, and does not report on."""
    watcher, watched = _Watcher(), set()
    with ExitStack() as hooks:

        def watch(parent: nn.Module, _name: str, _child: nn.Module) -> None:
            if parent not in watched:
                watched.add(parent)
                hooks.enter_context(parent.register_load_state_dict_pre_hook(watcher))

        hooks.enter_context(register_module_module_registration_hook(watch))
        yield watcher.fit
