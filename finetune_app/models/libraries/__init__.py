"""The libraries that build models. Each has a file, which imports it only when it is used."""

from finetune_app.core.config import ModelConfig
from finetune_app.core.errors import UserError
from finetune_app.models.libraries.custom import Custom
from finetune_app.models.libraries.huggingface import HuggingFace
from finetune_app.models.libraries.library import Library
from finetune_app.models.libraries.timm_models import Timm
from finetune_app.models.libraries.torchvision_models import Torchvision

_LIBRARIES: dict[str, Library] = {
    "timm": Timm(),
    "torchvision": Torchvision(),
    "huggingface": HuggingFace(),
    "custom": Custom(),
}


def library_named(name: str) -> Library:
    if name not in _LIBRARIES:
        raise UserError(f"model.library must be one of {', '.join(_LIBRARIES)}, not '{name}'.")
    return _LIBRARIES[name]


def library_for(config: ModelConfig) -> Library:
    return library_named("custom" if config._target_ else config.library)
