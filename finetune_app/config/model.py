"""The `model` keys."""

from dataclasses import field
from typing import Any

from finetune_app.config.fields import POSITIVE, between, one_of, section, setting
from finetune_app.runtime.errors import UserError


@section
class LoraConfig:
    """The adapters that a model gets when its schedule thaws `lora`."""

    # The width of an adapter's bottleneck.
    rank: int = setting(8, between(1, 1024))
    # An adapter's output is multiplied by alpha / rank.
    alpha: float = setting(16.0, POSITIVE)
    # Names or globs of the layers to adapt. Default: in each stage between the stem and the head,
    # the linear layers, or the convolutions where it has none.
    layers: list[str] = field(default_factory=list)


@section
class ModelConfig:
    """Which network to fine-tune, and where its weights come from."""

    # The library that builds the model: timm, torchvision or huggingface.
    library: str = "timm"
    # The library's name for it, such as resnet50.a1_in1k, a hub id or a local folder.
    name: str | None = None
    # Your own class or function, in place of a library's model.
    _target_: str | None = None
    # False asks for a random start.
    pretrained: bool = True
    # A local file of weights, or a model folder.
    weights: str | None = None
    # Arguments for the model's constructor.
    args: dict[str, Any] = field(default_factory=dict)
    # pooled is the library's own head, depths one head on several pooled stages, grid the same with
    # an image's quarters apart, and patches a head on every position. auto is pooled, unless a
    # search or the folder in `weights` differs.
    head_type: str = setting("auto", one_of("auto", "pooled", "depths", "grid", "patches"))
    # Under patches, larger images go through in tiles. Default: 768, or 448 for a transformer.
    tile_size: int | None = setting(None, between(16, 4096))
    # Your own division into stages: each stage's modules, from the stem to the head.
    stages: dict[str, list[str]] = field(default_factory=dict)
    # Names or globs of stored weights that may be left over, such as a pretraining decoder's.
    ignore_weights: list[str] = field(default_factory=list)
    # Let stages and `all` thaw the parameters on which the model set requires_grad=False.
    thaw_fixed: bool = False
    lora: LoraConfig = field(default_factory=LoraConfig)

    def check(self) -> None:
        if not self.name and not self._target_:
            raise UserError(
                "Name the model with model.name=, or your own class with model._target_=."
            )
        if self.weights and not self.pretrained:
            raise UserError("model.weights would be ignored, because model.pretrained is false.")
