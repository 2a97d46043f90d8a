"""Match stored weights to a model: by name, by input channels, and with a record of what failed."""

import re
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from finetune_app.models.mapped import Weights
from finetune_app.models.stages import is_within_any, lineage

# What torch.compile, FSDP and activation checkpointing add to a name, at any depth.
_WRAPPER = re.compile(
    r"(?:^|(?<=\.))(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)
# The attributes under which DDP and training scripts usually hold a model.
_COMMON_PREFIXES = ("module.", "model.", "net.", "network.", "backbone.")
# What served the weights' earlier task, or is computed again by the model: no loss if left over.
_DISPOSABLE = re.compile(
    r"(fc|(\w+_)?heads?|head_dist|classifier|aux\d|AuxLogits|decoder\w*|criterion|loss\w*)(\..*)?"
    r"|mask_token"
    r"|(.*\.)?(num_batches_tracked|relative_position_index|attn_mask|position_ids)"
)


@dataclass
class Mismatch:
    """The names that a load could not pair up."""

    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    wrong_shape: list[str] = field(default_factory=list)

    def excluding(self, head: Sequence[str], ignored: Sequence[str] = ()) -> "Mismatch":
        """Without what is expected not to fit: the old and the new head, and `ignored` globs."""

        def below_head(names: list[str]) -> list[str]:
            return [name for name in names if not is_within_any(name, head)]

        def may_be_dropped(name: str) -> bool:
            if _DISPOSABLE.fullmatch(name):
                return True
            return any(fnmatchcase(part, glob) for part in lineage(name) for glob in ignored)

        unexpected = [name for name in below_head(self.unexpected) if not may_be_dropped(name)]
        return Mismatch(below_head(self.missing), unexpected, below_head(self.wrong_shape))


def load_below_head(module: nn.Module, weights: Weights, head: Sequence[str]) -> Mismatch:
    """Load every weight that fits, except those of the `head` layers."""
    state: Any = OrderedDict(
        (name, tensor) for name, tensor in weights.items() if not is_within_any(name, head)
    )
    # Inner modules convert old names when they see no version. MNASNet, a root, demands one.
    state._metadata = {"": {"version": module._version}}
    mismatch = Mismatch()
    with module.register_load_state_dict_pre_hook(partial(_before_loading, mismatch)):
        module.load_state_dict(state, strict=False)
    return mismatch


@contextmanager
def recording_mismatch() -> Iterator[Mismatch]:
    """For a model that a library builds and loads in one call, and does not report on."""
    mismatch = Mismatch()
    hook = partial(_before_loading, mismatch)
    hooked = set()
    with ExitStack() as handles:
        # The root cannot be told from other parents while it is built, so all get the hook.
        def add_hook(parent: nn.Module, _name: str, _child: nn.Module) -> None:
            if parent not in hooked:
                hooked.add(parent)
                handles.enter_context(parent.register_load_state_dict_pre_hook(hook))

        handles.enter_context(register_module_module_registration_hook(add_hook))
        yield mismatch


def _before_loading(
    mismatch: Mismatch, module: nn.Module, weights: Weights, prefix: str, *rest: Any
) -> None:
    """A hook of `load_state_dict`. It fills in `mismatch`, and skips what has another shape."""
    if prefix:  # not the root
        return
    # torch appends to these two lists as it goes through the modules.
    _metadata, _strict, missing, unexpected, _errors = rest
    mismatch.missing = missing
    mismatch.unexpected = unexpected

    current = module.state_dict()
    for name in list(weights):
        if name not in current:
            continue
        weights[name] = adapt_rgb_filters(weights[name], current[name].shape)
        if weights[name].shape != current[name].shape:
            mismatch.wrong_shape.append(name)
            weights[name] = current[name]
    for name, _ in module.named_buffers():
        if name not in current:  # the model computes this buffer itself
            weights.pop(name, None)


def strip_prefix(weights: Weights, model_names: Collection[str]) -> tuple[Weights, list[str]]:
    """The weights without the attribute that held the model, and the names that lay outside it."""
    weights = {_WRAPPER.sub("", name): tensor for name, tensor in weights.items()}
    prefix = _model_prefix(weights, model_names)
    inside = {}
    outside = []
    for name, tensor in weights.items():
        if name.startswith(prefix):
            inside[name.removeprefix(prefix)] = tensor
        elif not _DISPOSABLE.fullmatch(name):
            outside.append(name)
    return inside, outside


def _model_prefix(stored_names: Collection[str], model_names: Collection[str]) -> str:
    """The shortest prefix under which most of the model's names are stored."""
    matches: Counter[str] = Counter()
    for name in stored_names:
        prefixes = [""] + [f"{parent}." for parent in lineage(name)]
        matches.update(prefix for prefix in prefixes if name.removeprefix(prefix) in model_names)
    best = max(matches, key=lambda prefix: (matches[prefix], -len(prefix)), default="")
    if matches[best] * 2 >= len(model_names):
        return best
    # Weights that a library has yet to convert share few names with the model.
    return _common_prefix(stored_names)


def _common_prefix(names: Collection[str], prefix: str = "") -> str:
    for attribute in _COMMON_PREFIXES:
        longer = prefix + attribute
        if sum(name.startswith(longer) for name in names) > 0.9 * len(names):
            return _common_prefix(names, longer)
    return prefix


def adapt_rgb_filters(weight: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """RGB filters in this shape, as timm's `in_chans` makes them. Others stay as they are."""
    if len(shape) != 4 or shape[1] == 3 or weight.shape != (shape[0], 3, *shape[2:]):
        return weight
    from timm.models import adapt_input_conv

    return adapt_input_conv(shape[1], weight.detach())


def set_input_channels(module: nn.Module, channels: int) -> None:
    """For a model whose constructor cannot be told. One that fits already is left alone."""
    for layer in module.modules():
        if not isinstance(layer, nn.Conv2d):
            continue
        if layer.in_channels == channels:
            return
        if layer.in_channels == 3:
            outputs, _, *kernel = layer.weight.shape
            shape = torch.Size([outputs, channels, *kernel])
            layer.weight.data = adapt_rgb_filters(layer.weight, shape)
            layer.in_channels = channels
            return


def first_convolution(module: nn.Module) -> nn.Conv2d | None:
    return next((layer for layer in module.modules() if isinstance(layer, nn.Conv2d)), None)
