"""What finetune-app asks of a library of models."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from torch import nn

from finetune_app.config import ModelConfig
from finetune_app.data.preprocessing import Preprocessing
from finetune_app.heads.attach import attach_head
from finetune_app.models.architecture import Architecture
from finetune_app.models.mapped import Weights, assign_weights, blank_weights
from finetune_app.models.origin import Origin
from finetune_app.models.probe import probe_model
from finetune_app.models.weight_fit import Fit, load_below_head
from finetune_app.runtime.errors import UserError, first_line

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

    @abstractmethod
    def describe(self, config: ModelConfig, image_size: Size | None, origin: Origin) -> Blueprint:
        """Look the model up. With no `image_size`, it gets its own."""

    @abstractmethod
    def create(self, architecture: Architecture, classes: int) -> nn.Module:
        """The model with random weights. Calling it on images gives a tensor of logits."""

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
        patterns = self.no_decay_patterns(module)
        names = (name for name, _ in module.named_parameters())
        return frozenset(n for n in names if any(fnmatchcase(n, glob) for glob in patterns))

    def no_decay_patterns(self, module: nn.Module) -> list[str]:
        """Globs for what is exempt from weight decay besides norms and biases."""
        return list(getattr(module, "no_weight_decay", list)())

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
        with blank_weights():
            module = self.create(architecture, classes)
            if architecture.head:
                attach_head(module, architecture.head, classes)
        assign_weights(module, weights)
        return module

    def refuse_code(self, architecture: Architecture, folder: Path) -> None:  # noqa: B027
        """Raise if building this from a stranger's model folder could run any code."""


@contextmanager
def building(name: str) -> Iterator[None]:
    """A constructor that refuses its arguments is the user's to mend."""
    try:
        yield
    except UserError:
        raise
    except (TypeError, ValueError, AssertionError) as error:
        raise UserError(
            f"Cannot build {name}: {first_line(error)}\nCheck model.args and data.image_size."
        ) from error
