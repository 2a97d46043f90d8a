"""Match stored weights to a model, and say what does not fit."""

import re
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from finetune_app.models.channels import widened
from finetune_app.models.mapped import Weights
from finetune_app.models.names import is_within, lineage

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
