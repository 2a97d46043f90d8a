"""A transformers config: read from a checkpoint, adapted to a run, and stored as plain values."""

import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from finetune_app.runtime.blame import as_user_error
from finetune_app.runtime.errors import UserError, suggestion

# These hold one learnt position for each patch of `image_size`.
_FIXED_GRID = ("vit", "deit", "vit_msn", "ijepa", "clip", "siglip", "metaclip_2")
_TOWERS = {"clip_vision_model": "clip", "siglip_vision_model": "siglip"}
_DROPPED = (
    # These can name code on the hub.
    *("auto_map", "custom_pipelines", "attn_implementation", "experts_implementation"),
    # These describe the earlier task or file.
    *("id2label", "label2id", "num_labels", "problem_type", "dtype", "torch_dtype", "return_dict"),
    *("output_hidden_states", "output_attentions", "transformers_weights"),
    # A run wrote these.
    *("format_version", "library", "architecture", "model_args", "num_classes", "classes"),
    *("preprocessing", "task", "is_first_model"),
)


def _transformers() -> Any:
    if not find_spec("transformers"):
        raise UserError("This model needs the huggingface extra: pip install 'transformers>=5'")
    import transformers

    return transformers


def read_config(source: str, file: Path, changes: dict[str, Any]) -> Any:
    transformers = _transformers()
    with as_user_error(f"Cannot read the config.json of {source}", OSError, ValueError):
        stored, _ = transformers.PreTrainedConfig.get_config_dict(file.parent)
    if "format_version" in stored and "head" in stored:  # a run's, under one of our heads
        stored = stored["model_args"]
    if "pretrained_cfg" in stored or stored.get("model_type") == "timm_wrapper":
        raise UserError(f"{source} is a timm model: use model=timm.")
    if "quantization_config" in stored:
        raise UserError(f"{source} is quantized. Name its full-precision weights instead.")
    if stored.get("model_type") in _TOWERS:
        stored = {"model_type": _TOWERS[stored["model_type"]], "vision_config": stored}
    _require_classifier(source, stored)
    settings = from_args(stored, 2)
    vision = vision_config(settings)
    for key, value in changes.items():
        if not hasattr(vision, key):
            raise UserError(f"model.args: {source} has no '{key}'. {suggestion(key, vars(vision))}")
        setattr(vision, key, value)
    if settings.model_type == "siglip":  # the classifier averages the tokens and ignores this head
        vision.vision_use_head = False
    settings.architectures = [model_class(settings).__name__]
    return settings


def _require_classifier(source: str, stored: dict[str, Any]) -> None:
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES

    kind = stored.get("model_type")
    if kind is None:
        raise UserError(f"{source} is not a transformers model: no config.json gives its type.")
    if kind not in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES:
        remote = " Its own remote code is never run." if "auto_map" in stored else ""
        raise UserError(
            f"transformers has no image classifier for {source}, a '{kind}' model.{remote} To "
            "use it all the same, wrap it in a class of your own and name that in model._target_."
        )


def _cleaned(stored: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _cleaned(value) if isinstance(value, dict) and key.endswith("_config") else value
        for key, value in stored.items()
        if key not in _DROPPED and not key.startswith("_")
    }


def to_args(settings: Any) -> dict[str, Any]:
    return _cleaned(json.loads(settings.to_json_string(use_diff=False)))


def from_args(args: dict[str, Any], classes: int) -> Any:
    settings = _transformers().AutoConfig.for_model(**_cleaned(args))
    settings.num_labels = classes
    return settings


def model_class(settings: Any) -> Any:
    found = _transformers().MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING[type(settings)]
    choices = found if isinstance(found, tuple | list) else [found]  # DeiT, with two heads or one
    return next((c for c in choices if c.__name__ in (settings.architectures or ())), choices[0])


def vision_config(settings: Any) -> Any:
    return getattr(settings, "vision_config", settings)


def pair(value: Any) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (value[0], value[1])


def set_image_size(settings: Any, size: tuple[int, int]) -> None:
    if settings.model_type not in _FIXED_GRID:
        return
    height, width = size
    vision = vision_config(settings)
    if height != width and vision is not settings:
        raise UserError(f"A {settings.model_type} model needs a square data.image_size.")
    vision.image_size = height if height == width else [height, width]


def fixed_grid(settings: Any) -> tuple[int, int] | None:
    """The patches down and across, for a model that takes one size only."""
    if settings.model_type not in _FIXED_GRID:
        return None
    vision = vision_config(settings)
    (height, width), (down, across) = pair(vision.image_size), pair(vision.patch_size)
    return height // down, width // across
