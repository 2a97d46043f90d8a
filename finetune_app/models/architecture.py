"""What it takes to build a model again, without its weights."""

import inspect
from dataclasses import dataclass
from typing import Any

from torch import nn

from finetune_app.runtime.errors import UserError, first_line
from finetune_app.runtime.imports import import_target


@dataclass(frozen=True)
class Architecture:
    library: str  # timm, torchvision or custom
    name: str
    args: dict[str, Any]

    def create(self, classes: int) -> nn.Module:
        """The model with random weights."""
        try:
            model = self._create(classes)
        except TypeError as error:
            raise UserError(f"Cannot build {self.name}: {first_line(error)}") from error
        if not isinstance(model, nn.Module):
            raise UserError(f"{self.name} gave a {type(model).__name__}, not a torch module.")
        return model

    def _create(self, classes: int) -> object:
        if self.library == "timm":
            import timm

            return timm.create_model(self.name, num_classes=classes, **self.args)
        if self.library == "torchvision":
            import torchvision

            return torchvision.models.get_model(self.name, num_classes=classes, **self.args)
        target = import_target(self.name)
        takes_classes = "num_classes" in inspect.signature(target).parameters
        return target(**self.args | ({"num_classes": classes} if takes_classes else {}))
