"""Translate the settings of a transformers checkpoint to ours, and back.

The model's config is read, adapted to a run, and stored as plain values. The image processor
becomes a `Preprocessing`.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL.Image import Resampling, fromarray

from finetune_app.core.errors import UserError, as_user_error, suggestion
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.models.weights import (
    FILE_NAMES,
    HubUnreachable,
    cached_file,
    first_file,
    hub_file,
)

PROCESSOR_FILE = "preprocessor_config.json"
PROCESSOR_FILES = (PROCESSOR_FILE, "processor_config.json")

# These hold one learnt position for each patch of `image_size`.
_FIXED_GRID_TYPES = ("vit", "deit", "vit_msn", "ijepa", "clip", "siglip", "metaclip_2")
# A vision tower that was saved alone -> the type that has a classifier for it.
_TYPE_OF_TOWER = {"clip_vision_model": "clip", "siglip_vision_model": "siglip"}
_DROPPED_KEYS = (
    # These can name code on the hub.
    "auto_map",
    "custom_pipelines",
    "attn_implementation",
    "experts_implementation",
    # These describe the earlier task or file.
    "id2label",
    "label2id",
    "num_labels",
    "problem_type",
    "dtype",
    "torch_dtype",
    "return_dict",
    "output_hidden_states",
    "output_attentions",
    "transformers_weights",
    # A run wrote these.
    "format_version",
    "library",
    "architecture",
    "model_args",
    "num_classes",
    "classes",
    "preprocessing",
    "task",
)
_CONVNEXT_CROPS_BELOW = 384  # from this size on, its processor squashes
_PROBE_BLUE = 64  # the level of the flat channel in the picture that measures a processor


class ExpectedInput(NamedTuple):
    """The images that a checkpoint expects."""

    preprocessing: Preprocessing
    is_bgr: bool = False
    warnings: tuple[str, ...] = ()


def read_config(source: str, file: Path, overrides: dict[str, Any]) -> Any:
    """The config of a classifier on this checkpoint, with `model.args` as the overrides."""
    transformers = _import_transformers()
    with as_user_error(f"Cannot read the config.json of {source}", OSError, ValueError):
        stored, _ = transformers.PreTrainedConfig.get_config_dict(file.parent)
    if "format_version" in stored and "head" in stored:  # a run's, under one of our heads
        stored = stored["model_args"]
    if "pretrained_cfg" in stored or stored.get("model_type") == "timm_wrapper":
        raise UserError(f"{source} is a timm model: use model=timm.")
    if "quantization_config" in stored:
        raise UserError(f"{source} is quantized. Name its full-precision weights instead.")
    if stored.get("model_type") in _TYPE_OF_TOWER:
        stored = {"model_type": _TYPE_OF_TOWER[stored["model_type"]], "vision_config": stored}
    _require_classifier(source, stored)

    hf_config = from_args(stored, classes=2)  # `to_args` drops the labels again
    vision = _vision_config(hf_config)
    for key, value in overrides.items():
        if not hasattr(vision, key):
            raise UserError(f"model.args: {source} has no '{key}'. {suggestion(key, vars(vision))}")
        setattr(vision, key, value)
    if hf_config.model_type == "siglip":  # the classifier averages the tokens and ignores this head
        vision.vision_use_head = False
    hf_config.architectures = [model_class(hf_config).__name__]
    return hf_config


def to_args(hf_config: Any) -> dict[str, Any]:
    return _without_dropped_keys(json.loads(hf_config.to_json_string(use_diff=False)))


def from_args(args: dict[str, Any], classes: int) -> Any:
    hf_config = _import_transformers().AutoConfig.for_model(**_without_dropped_keys(args))
    hf_config.num_labels = classes
    return hf_config


def model_class(hf_config: Any) -> Any:
    choices = _import_transformers().MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING[type(hf_config)]
    if not isinstance(choices, tuple | list):
        return choices
    for choice in choices:  # DeiT, with two heads or one
        if choice.__name__ in (hf_config.architectures or ()):
            return choice
    return choices[0]


def set_image_size(hf_config: Any, size: tuple[int, int]) -> None:
    if hf_config.model_type not in _FIXED_GRID_TYPES:
        return
    height, width = size
    vision = _vision_config(hf_config)
    if height != width and vision is not hf_config:
        raise UserError(f"A {hf_config.model_type} model needs a square data.image_size.")
    vision.image_size = height if height == width else [height, width]


def fixed_grid(hf_config: Any) -> tuple[int, int] | None:
    """The patches down and across, for a model that takes one size only."""
    if hf_config.model_type not in _FIXED_GRID_TYPES:
        return None
    vision = _vision_config(hf_config)
    height, width = _pair(vision.image_size)
    patch_height, patch_width = _pair(vision.patch_size)
    return height // patch_height, width // patch_width


def _import_transformers() -> Any:
    if not find_spec("transformers"):
        raise UserError("This model needs the huggingface extra: pip install 'transformers>=5'")
    import transformers

    return transformers


def _require_classifier(source: str, stored: dict[str, Any]) -> None:
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES

    model_type = stored.get("model_type")
    if model_type is None:
        raise UserError(f"{source} is not a transformers model: no config.json gives its type.")
    if model_type not in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES:
        remote = " Its own remote code is never run." if "auto_map" in stored else ""
        raise UserError(
            f"transformers has no image classifier for {source}, a '{model_type}' model.{remote} "
            "To use it all the same, wrap it in a class of your own and name that in "
            "model._target_."
        )


def _without_dropped_keys(stored: dict[str, Any]) -> dict[str, Any]:
    kept = {}
    for key, value in stored.items():
        if key in _DROPPED_KEYS or key.startswith("_"):
            continue
        if key.endswith("_config") and isinstance(value, dict):
            value = _without_dropped_keys(value)
        kept[key] = value
    return kept


def _vision_config(hf_config: Any) -> Any:
    return getattr(hf_config, "vision_config", hf_config)


def _pair(value: Any) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (value[0], value[1])


def read_expected_input(sources: Sequence[Path | str], hf_config: Any) -> ExpectedInput:
    """From the first folder or hub id with an image processor, or else a guess with a warning."""
    from transformers import AutoImageProcessor

    for source in sources:
        if isinstance(source, str):
            file = _processor_on_hub(source)
        else:
            file = first_file(source, PROCESSOR_FILES)
        if file is None:
            continue
        problem = f"Cannot read the {PROCESSOR_FILE} of {source}"
        with as_user_error(problem, OSError, ValueError, KeyError, TypeError):
            processor = AutoImageProcessor.from_pretrained(file.parent, trust_remote_code=False)
            return _from_processor(processor)
    guess = _guess_preprocessing(hf_config)
    warning = (
        f"Found no {PROCESSOR_FILE} for {sources[-1]}, so its normalisation is taken to be mean "
        f"{guess.mean} and std {guess.std}. If that is wrong, set data.mean and data.std."
    )
    return ExpectedInput(guess, warnings=(warning,))


def _processor_on_hub(repository: str) -> Path | None:
    """Weights that are in the cache work offline, also if they came without their processor."""
    try:
        return hub_file(repository, PROCESSOR_FILES)
    except HubUnreachable:
        if cached_file(repository, FILE_NAMES):
            return None
        raise


def processor_record(preprocessing: Preprocessing) -> dict[str, Any]:
    """The settings of a stock processor that does what the run did."""
    height, width = preprocessing.input_size
    resized_height = int(height / preprocessing.crop_pct)
    resized_width = int(width / preprocessing.crop_pct)
    record = {
        "image_processor_type": "BitImageProcessor",
        "do_convert_rgb": preprocessing.channels == 3,
        "do_resize": True,
        "size": {"shortest_edge": max(resized_height, resized_width)},
        "resample": int(Resampling[preprocessing.interpolation.upper()]),
        "do_center_crop": True,
        "crop_size": {"height": height, "width": width},
        "do_rescale": True,
        "rescale_factor": 1 / 255,
        "do_normalize": True,
        "image_mean": preprocessing.mean,
        "image_std": preprocessing.std,
    }
    if preprocessing.crop_mode == "squash":
        record["size"] = {"height": resized_height, "width": resized_width}
    elif preprocessing.crop_mode == "border" and height == width:
        # The one stock processor that pads to a square with the mean colour.
        record |= {"image_processor_type": "LlavaImageProcessor", "do_pad": True}
    elif preprocessing.crop_mode == "border":
        record["size"] = {"max_height": resized_height, "max_width": resized_width}
    return record


def _guess_preprocessing(hf_config: Any) -> Preprocessing:
    from transformers.utils import constants

    size = _pair(getattr(_vision_config(hf_config), "image_size", 224))
    if not fixed_grid(hf_config):
        size = min(size, (224, 224))
    if hf_config.model_type in ("vit", "beit", "siglip"):
        mean = constants.IMAGENET_STANDARD_MEAN
        std = constants.IMAGENET_STANDARD_STD
    elif hf_config.model_type == "clip":
        mean = constants.OPENAI_CLIP_MEAN
        std = constants.OPENAI_CLIP_STD
    else:
        mean = constants.IMAGENET_DEFAULT_MEAN
        std = constants.IMAGENET_DEFAULT_STD
    return Preprocessing(size, tuple(mean), tuple(std), "bicubic")


def _from_processor(processor: Any) -> ExpectedInput:
    settings = processor.to_dict()
    resize = dict(settings["size"])
    if resize.get("shortest_edge"):
        crop_mode = "center"
        resized = _pair(resize["shortest_edge"])
    elif resize.get("max_height"):
        crop_mode = "border"
        resized = (resize["max_height"], resize["max_width"])
    else:
        crop_mode = "squash"
        resized = (resize["height"], resize["width"])

    size = resized
    if settings.get("crop_pct"):  # as for ConvNeXt, where `size` is that after the crop
        crop_mode = "center" if resized[0] < _CONVNEXT_CROPS_BELOW else "squash"
    elif settings.get("do_center_crop"):
        size = (settings["crop_size"]["height"], settings["crop_size"]["width"])
    interpolation = Resampling(settings.get("resample", Resampling.BILINEAR)).name.lower()
    geometry = Preprocessing(size, interpolation=interpolation, crop_mode=crop_mode)

    if np.size(settings.get("image_mean")) in (1, 3):
        return _measure_processor(processor, geometry)
    # It was made for bands and takes no picture, so its settings must do.
    preprocessing = replace(
        geometry,
        mean=settings["image_mean"],
        std=settings["image_std"],
        crop_pct=size[0] / resized[0],
    )
    return ExpectedInput(preprocessing)


def _measure_processor(processor: Any, geometry: Preprocessing) -> ExpectedInput:
    """Its colours and crop are measured, as some processors do more than their settings say.

    A black and a white picture show the normalisation. In a third, red rises to the right, green
    rises downwards and blue is flat. That shows the crop and the order of the channels.
    """
    y, x = np.mgrid[:256, :256]
    ramps = np.dstack([x, y, np.full_like(x, _PROBE_BLUE)]).astype(np.uint8)
    pictures = [np.zeros_like(ramps), np.full_like(ramps, 255), ramps]
    outputs = processor([fromarray(picture) for picture in pictures], return_tensors="pt")
    black, white, processed = outputs.pixel_values.double().numpy()
    black = np.median(black, (1, 2), keepdims=True)
    white = np.median(white, (1, 2), keepdims=True)

    levels = 255 * (processed - black) / (white - black)
    mean = (black / (black - white)).ravel()
    std = (1 / (white - black)).ravel()
    is_bgr = bool(abs(np.median(levels[0]) - _PROBE_BLUE) < 1)
    if is_bgr:
        levels = levels[::-1]
        mean = mean[::-1]
        std = std[::-1]
    red, green, blue = levels
    if abs(np.median(blue) - _PROBE_BLUE) > 1:
        raise ValueError("it changes colours in a way that cannot be matched.")

    height, width = red.shape
    crop_pct = max(_share_kept(red[height // 2]), _share_kept(green[:, width // 2]))
    preprocessing = replace(geometry, mean=_rounded(mean), std=_rounded(std), crop_pct=crop_pct)
    return ExpectedInput(preprocessing, is_bgr)


def _share_kept(ramp: np.ndarray) -> float:
    """How much of a ramp of 256 levels is left, by its slope away from the edges."""
    middle = ramp[len(ramp) // 8 : -len(ramp) // 8]
    slope = np.polyfit(np.arange(len(middle)), middle, 1)[0]
    return len(ramp) / round(float(256 / slope))


def _rounded(values: np.ndarray) -> tuple[float, ...]:
    """To six digits. Adding 0 turns -0.0 into 0.0."""
    return tuple(float(f"{value + 0:.6g}") for value in values)
