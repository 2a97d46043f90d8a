"""What finetune-app asks of a library of models."""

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
from finetune_app.models.matching import Mismatch, load_below_head
from finetune_app.models.origin import Architecture, Origin
from finetune_app.models.probe import probe_model

Size = int | tuple[int, int]  # a square's side, or (height, width)

# Our own argument for the input's channels, where a library's constructors have none.
CHANNELS = "_channels_"


@dataclass(frozen=True)
class Blueprint:
    """What a library knows about a model before any weights are read."""

    architecture: Architecture
    preprocessing: Preprocessing  # what the weights expect, at the run's image size
    pretrained_size: tuple[int, int]  # the image size that the weights were trained at
    family: str = ""  # picks the recipe
    weights_name: str = ""  # of the published weights, in one spelling
    warnings: tuple[str, ...] = ()
    is_bgr: bool = False  # the weights expect blue first, and are turned to RGB as they load


class Library(ABC):
    """A source of models. Only `describe` and `create` have no default."""

    publishes_weights = True
    channels_argument = CHANNELS
    no_decay_patterns: tuple[str, ...] = ()  # globs, where the models do not name their own

    # Build a model.

    @abstractmethod
    def describe(self, config: ModelConfig, image_size: Size | None, origin: Origin) -> Blueprint:
        """Look the model up. With no `image_size`, it gets the one that it was trained at."""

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
        if channels == args.get(self.channels_argument, 3):
            return args
        return args | {self.channels_argument: channels}

    def no_decay(self, module: nn.Module) -> frozenset[str]:
        """The parameters that are exempt from weight decay, besides norms and biases."""
        patterns = self.no_decay_patterns
        list_patterns = getattr(module, "no_weight_decay", None)  # timm's convention
        if not patterns and list_patterns:
            patterns = list_patterns()
        return frozenset(
            name
            for name, _ in module.named_parameters()
            if any(fnmatchcase(name, pattern) for pattern in patterns)
        )

    # Find and load its pretrained weights.

    def local_folder(self, config: ModelConfig) -> Path | None:
        """The folder of weights that `model.name` names, if it names one."""
        return None

    def adapter(self, config: ModelConfig) -> tuple[Path, str] | None:
        """The folder of a peft adapter that `model.name` names, and the name of its base model."""
        return None

    def current_name(self, module: nn.Module, stored: str) -> str | None:
        """The module's name for a weight of an adapter's base, or None for a part that it drops."""
        return stored

    def licence(self, config: ModelConfig) -> str | None:
        """That of the published weights, where the library knows it."""
        return None

    def fetch(self, config: ModelConfig) -> Weights:
        """The published weights, through the library's download cache."""
        raise NotImplementedError

    def load(
        self, blueprint: Blueprint, classes: int, weights: Weights
    ) -> tuple[nn.Module, Mismatch]:
        """The model with these weights under a new head."""
        module = self.create(blueprint.architecture, classes)
        head = probe_model(module, blueprint.preprocessing.input_shape, classes).head
        return module, load_below_head(module, self.convert(module, weights), head)

    def convert(self, module: nn.Module, weights: Weights) -> Weights:
        """Stored weights under the names and shapes that this module has."""
        return weights

    # Write and read a model folder.

    def export_weights(self, architecture: Architecture, classes: int, weights: Weights) -> Weights:
        """The module's weights under the names that the library's files use."""
        return weights

    def export_files(
        self,
        architecture: Architecture,
        preprocessing: Preprocessing,
        classes: list[str],
        task: str,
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
    return as_user_error(
        f"Cannot build {name}",
        TypeError,
        ValueError,
        AssertionError,
        advice="Check model.args and data.image_size.",
    )
