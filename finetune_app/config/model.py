"""The `model` keys."""

from dataclasses import dataclass, field
from typing import Any

from finetune_app.config.fields import one_of, setting
from finetune_app.runtime.errors import UserError


@dataclass
class ModelConfig:
    """Which network to fine-tune, and where its weights come from."""

    # The library that builds the model.
    library: str = setting("timm", one_of("timm", "torchvision"))
    # The library's name for it, such as resnet50.a1_in1k.
    name: str | None = None
    # Your own class or function, in place of a library's model.
    _target_: str | None = None
    # False asks for a random start.
    pretrained: bool = True
    # A local file of weights, or a model folder.
    weights: str | None = None
    # Arguments for the model's constructor.
    args: dict[str, Any] = field(default_factory=dict)
    # Your own division into stages: each stage's modules, from the stem to the head.
    stages: dict[str, list[str]] = field(default_factory=dict)

    def check(self) -> None:
        if not self.name and not self._target_:
            raise UserError(
                "Name the model with model.name=, or your own class with model._target_=."
            )
        if self.weights and not self.pretrained:
            raise UserError("model.weights would be ignored, because model.pretrained is false.")
