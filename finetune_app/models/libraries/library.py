"""What finetune-app asks of a library of models."""

import re
import statistics
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from torch import nn

from finetune_app.core.config import ModelConfig
from finetune_app.core.errors import as_user_error
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.models.heads.head import attach_head
from finetune_app.models.lora import add_adapters
from finetune_app.models.mapped import Weights, assign_weights, blank_weights
from finetune_app.models.origin import Architecture, Origin
from finetune_app.models.probe import probe_model
from finetune_app.models.weights import Fit, load_below_head

# The AdamW rate that suits each family of weights, which `optim.lr=auto` stands for.


DEPTH_DECAY = 1.0  # `thaw.depth_decay=auto`, for every family

_USUAL, _DINOV2 = 1e-4, 5e-5
# Before a BatchNorm only a weight's direction counts, so larger weights need larger steps. The
# ResNets of timm's a1 training, which microsoft/resnet-50 is a copy of, barely move at 1e-4.
_LARGE_RESNET = 1.5e-3
_MOBILE = 3e-4  # their weights lie between the two
_LARGE_FILTER_NORM = 2.5
_KNOWN_LARGE = re.compile(r"resnet\w+\.a1_in1k|microsoft/resnet-50")


def choose_rate(family: str, name: str, loaded: nn.Module | None) -> float:
    """`loaded` is the model if it has its pretrained weights. Otherwise their name must do."""
    if "dinov2" in family:
        return _DINOV2
    if family.startswith(("mobilenet", "efficientnet")):
        return _MOBILE
    if family.startswith("resnet"):
        is_large = _has_large_filters(loaded) if loaded else _KNOWN_LARGE.fullmatch(name)
        return _LARGE_RESNET if is_large else _USUAL
    return _USUAL


def _has_large_filters(model: nn.Module) -> bool:
    filters = [p.detach().flatten(1) for p in model.parameters() if p.shape[2:] == (3, 3)]
    norms = [float(weight.norm(dim=1).mean()) for weight in filters]
    return bool(norms) and statistics.median(norms) > _LARGE_FILTER_NORM


# What finetune-app asks of a library of models.


Size = int | tuple[int, int]
# Our own argument for the input's channels, where a library's constructors have none.
CHANNELS = "_channels_"


@dataclass(frozen=True)
class Blueprint:
    """What a library knows about a model before any weights are read."""

    architecture: Architecture
    preprocessing: Preprocessing  # the weights' own, at the run's image size
    own_size: tuple[int, int]  # the image size that the weights were trained at
    family: str = ""  # picks the recipe
    weights: str = ""  # the published weights' name, in one spelling
    warnings: tuple[str, ...] = ()
    is_bgr: bool = False  # the weights expect blue first, and are turned to RGB as they load


class Library(ABC):
    """A source of models. Only `describe` and `create` have no default."""

    publishes_weights = True
    channels_argument = CHANNELS
    no_decay_patterns: tuple[str, ...] = ()  # globs, where the models do not name their own

    @abstractmethod
    def describe(self, config: ModelConfig, image_size: Size | None, origin: Origin) -> Blueprint:
        """Look the model up. With no `image_size`, it gets its own."""

    @abstractmethod
    def create(self, architecture: Architecture, classes: int) -> nn.Module:
        """The model with random weights. Calling it on images gives a tensor of logits."""

    def blank(self, architecture: Architecture, classes: int, seed: int | None = None) -> nn.Module:
        """The model with its head and adapters, for weights to be assigned to."""
        with blank_weights():
            if seed is not None:  # what else a constructor draws must agree between ranks
                torch.default_generator.manual_seed(seed)
            module = self.create(architecture, classes)
            if architecture.head:
                attach_head(module, architecture.head, classes)
            if architecture.adapters:
                add_adapters(module, architecture.adapters)
        return module

    def with_channels(self, args: dict[str, Any], channels: int) -> dict[str, Any]:
        """The arguments for a model with this many input channels."""
        key = self.channels_argument
        return args | {key: channels} if channels != args.get(key, 3) else args

    def local_folder(self, config: ModelConfig) -> Path | None:
        """The folder of weights that `model.name` names, if it names one."""
        return None

    def adapter(self, config: ModelConfig) -> tuple[Path, str] | None:
        """The folder of a peft adapter that `model.name` names, and the name of its base model."""
        return None

    def own_name(self, module: nn.Module, stored: str) -> str | None:
        """The module's name for a weight of an adapter's base, or None for a part that it drops."""
        return stored

    def licence(self, config: ModelConfig) -> str | None:
        """That of the published weights, where the library knows it."""
        return None

    def fetch(self, config: ModelConfig) -> Weights:
        """The published weights, through the library's download cache."""
        raise NotImplementedError

    def load(self, blueprint: Blueprint, classes: int, weights: Weights) -> tuple[nn.Module, Fit]:
        """The model with these weights under a new head."""
        module = self.create(blueprint.architecture, classes)
        head = probe_model(module, blueprint.preprocessing.input_shape, classes).head
        return module, load_below_head(module, self.convert(module, weights), head)

    def convert(self, module: nn.Module, weights: Weights) -> Weights:
        """Stored weights under the names and shapes that this module has."""
        return weights

    def no_decay(self, module: nn.Module) -> frozenset[str]:
        """The parameters that are exempt from weight decay, besides norms and biases."""
        patterns: Any = self.no_decay_patterns or getattr(module, "no_weight_decay", list)()
        names = (name for name, _ in module.named_parameters())
        return frozenset(n for n in names if any(fnmatchcase(n, glob) for glob in patterns))

    def export_weights(self, architecture: Architecture, classes: int, weights: Weights) -> Weights:
        """The module's weights under the names that the library's files use."""
        return weights

    def export_files(
        self,
        architecture: Architecture,
        preprocessing: Preprocessing,
        classes: list[str],
        task: str | None,
    ) -> dict[str, dict[str, Any]]:
        """The JSON files, by name, that let the library itself load a model folder."""
        return {}

    def restore(self, architecture: Architecture, classes: int, weights: Weights) -> nn.Module:
        """The model on exported weights, without a copy of them."""
        module = self.blank(architecture, classes)
        assign_weights(module, weights)
        return module

    def refuse_code(self, architecture: Architecture, folder: Path) -> None:  # noqa: B027
        """Raise if building this from a stranger's model folder could run any code."""


def building(name: str) -> AbstractContextManager[None]:
    """A constructor that refuses its arguments is the user's to mend."""
    advice = "Check model.args and data.image_size."
    refusals = TypeError, ValueError, AssertionError
    return as_user_error(f"Cannot build {name}", *refusals, advice=advice)
