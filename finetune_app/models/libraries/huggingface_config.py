"""A transformers config: read from a checkpoint, adapted to a run, and stored as plain values."""

import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL.Image import Resampling, fromarray

from finetune_app.core.errors import UserError, as_user_error, suggestion
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.models.weights import hub_file

# Translate between transformers' image processors and our preprocessing.


FILE = "preprocessor_config.json"
FILES = (FILE, "processor_config.json")
_CONVNEXT_CROPS_BELOW = 384  # from this size on, its processor squashes


class Inputs(NamedTuple):
    """What a checkpoint expects."""

    preprocessing: Preprocessing
    is_bgr: bool = False
    warnings: tuple[str, ...] = ()


def read_inputs(sources: list[Path | str], settings: Any) -> Inputs:
    """From the first folder or hub id with an image processor, or else a guess with a warning."""
    from transformers import AutoImageProcessor

    for source in sources:
        if isinstance(source, str):
            file = hub_file(source, FILES)
        else:
            file = next((source / name for name in FILES if (source / name).is_file()), None)
        if file:
            damage = OSError, ValueError, KeyError, TypeError
            with as_user_error(f"Cannot read the {FILE} of {source}", *damage):
                processor = AutoImageProcessor.from_pretrained(file.parent, trust_remote_code=False)
                return _from_processor(processor)
    guess = _guess(settings)
    warning = (
        f"{sources[-1]} has no {FILE}, so its normalisation is taken to be mean {guess.mean} and "
        f"std {guess.std}. If that is wrong, set data.mean and data.std."
    )
    return Inputs(guess, warnings=(warning,))


def _guess(settings: Any) -> Preprocessing:
    from transformers.utils import constants

    size = pair(getattr(vision_config(settings), "image_size", 224))
    if not fixed_grid(settings):
        size = min(size, (224, 224))
    mean, std = constants.IMAGENET_DEFAULT_MEAN, constants.IMAGENET_DEFAULT_STD
    if settings.model_type in ("vit", "beit", "siglip"):
        mean, std = constants.IMAGENET_STANDARD_MEAN, constants.IMAGENET_STANDARD_STD
    if settings.model_type == "clip":
        mean, std = constants.OPENAI_CLIP_MEAN, constants.OPENAI_CLIP_STD
    return Preprocessing(size, tuple(mean), tuple(std), "bicubic")


def _from_processor(processor: Any) -> Inputs:
    """Its colours and crop are measured, as some processors do more than their settings say."""
    stated = processor.to_dict()
    resize = dict(stated["size"])
    if resize.get("shortest_edge"):
        mode, full = "center", pair(resize["shortest_edge"])
    elif resize.get("max_height"):
        mode, full = "border", (resize["max_height"], resize["max_width"])
    else:
        mode, full = "squash", (resize["height"], resize["width"])
    size = full
    if stated.get("crop_pct"):
        mode = "center" if full[0] < _CONVNEXT_CROPS_BELOW else "squash"
    elif stated.get("do_center_crop"):
        size = stated["crop_size"]["height"], stated["crop_size"]["width"]

    interpolation = Resampling(stated.get("resample", Resampling.BILINEAR)).name.lower()
    if np.size(stated.get("image_mean")) not in (1, 3):  # made for bands, so it takes no picture
        normalisation = stated["image_mean"], stated["image_std"]
        return Inputs(Preprocessing(size, *normalisation, interpolation, size[0] / full[0], mode))

    y, x = np.mgrid[:256, :256]
    ramps = np.dstack([x, y, np.full_like(x, 64)]).astype(np.uint8)
    probes = [fromarray(p) for p in (0 * ramps, 0 * ramps + 255, ramps)]
    black, white, seen = processor(probes, return_tensors="pt").pixel_values.double().numpy()
    black, white = (np.median(flat, (1, 2), keepdims=True) for flat in (black, white))
    levels = 255 * (seen - black) / (white - black)
    order = slice(None, None, -1 if abs(np.median(levels[0]) - 64) < 1 else 1)
    across, down, plain = levels[order]
    if abs(np.median(plain) - 64) > 1:
        raise ValueError("it changes colours in a way that cannot be matched.")
    share = max(_share_seen(across[len(across) // 2]), _share_seen(down.T[len(down.T) // 2]))
    mean, std = (
        tuple(float(f"{value + 0:.6g}") for value in values.ravel()[order])
        for values in (black / (black - white), 1 / (white - black))
    )
    return Inputs(Preprocessing(size, mean, std, interpolation, share, mode), order.step < 0)


def _share_seen(ramp: np.ndarray) -> float:
    """How much of a ramp of 256 levels is left, by its slope away from the edges."""
    middle = ramp[len(ramp) // 8 : -len(ramp) // 8]
    slope = np.polyfit(np.arange(len(middle)), middle, 1)[0]
    return len(ramp) / round(float(256 / slope))


def to_record(preprocessing: Preprocessing) -> dict[str, Any]:
    """The settings of a stock processor that does what the run did."""
    height, width = preprocessing.input_size
    full = [int(side / preprocessing.crop_pct) for side in (height, width)]
    record = {
        "image_processor_type": "BitImageProcessor",
        "do_convert_rgb": preprocessing.channels == 3,
        "do_resize": True,
        "size": {"shortest_edge": max(full)},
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
        record["size"] = {"height": full[0], "width": full[1]}
    elif preprocessing.crop_mode == "border" and height == width:
        # The one stock processor that pads to a square with the mean colour.
        record |= {"image_processor_type": "LlavaImageProcessor", "do_pad": True}
    elif preprocessing.crop_mode == "border":
        record["size"] = {"max_height": full[0], "max_width": full[1]}
    return record


# A transformers config: read from a checkpoint, adapted to a run, and stored as plain values.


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
