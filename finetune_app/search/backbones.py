"""The backbones that `model=auto` tries."""

from dataclasses import replace
from typing import NamedTuple

from finetune_app.config import Config, ModelConfig


class Entry(NamedTuple):
    name: str
    size: int  # where it is tried first, on a CPU
    cost: float = 0  # of an image at 224 px, against MobileNetV3. 0 is unknown
    patch: int | None = None  # its sizes are multiples of this
    is_broad: bool = False  # pretrained on far more than ImageNet-1k
    follows: str | None = None  # it is not tried once this cheaper relative has lost


_MOBILENET, _DINOV2 = "timm/mobilenetv3_large_100.ra_in1k", "facebook/dinov2-small"
# In the order of trying: the best cheap network, the quickest to thaw, then by worth for the cost.
_KNOWN = (
    Entry(_MOBILENET, 224, 1, 1),
    Entry("timm/resnet18.a1_in1k", 64, 3, 1),
    Entry("timm/convnext_tiny.fb_in22k_ft_in1k", 160, 9, 1, True),
    Entry(_DINOV2, 168, 11, 14, True),
    Entry("facebook/dinov2-base", 168, 38, 14, True, _DINOV2),
    Entry("google/siglip-base-patch16-224", 224, 33, 16, True, _DINOV2),
    Entry("timm/efficientnet_b0.ra_in1k", 224, 2, 1, False, _MOBILENET),
)
_OTHER_SIZE = 128


def entries(config: Config) -> list[tuple[ModelConfig, Entry]]:
    known = {entry.name: entry for entry in _KNOWN}
    models = [_named(config.model, name) for name in config.search.models or known]
    return [
        (model, known.get(str(model.name), Entry(str(model._target_ or model.name), _OTHER_SIZE)))
        for model in (models if config.model.name == "auto" else [config.model])
    ]


def _named(base: ModelConfig, name: str) -> ModelConfig:
    """A name is timm's, unless it is a hub id under another owner or a folder."""
    is_timms = "/" not in name or name.startswith(("timm/", "hf-hub:"))
    return replace(base, library="timm" if is_timms else "huggingface", name=name)
