"""Translate between transformers' image processors and our preprocessing."""

from typing import Any

from PIL.Image import Resampling

from finetune_app.data.preprocessing import Preprocessing
from finetune_app.models.libraries.huggingface_config import fixed_grid, pair, vision_config
from finetune_app.runtime.errors import UserError, first_line

FILE = "preprocessor_config.json"
_CONVNEXT_CROPS_BELOW = 384  # from this size on, its processor squashes


def read_preprocessing(sources: list[str], settings: Any) -> tuple[Preprocessing, tuple[str, ...]]:
    """From the first source that has an image processor, or else a guess with a warning."""
    from transformers import AutoImageProcessor
    from transformers.utils import cached_file

    for source in sources:
        try:
            missing_is_none = dict.fromkeys(
                (
                    "_raise_exceptions_for_missing_entries",
                    "_raise_exceptions_for_connection_errors",
                ),
                False,
            )
            if any(
                cached_file(source, n, **missing_is_none) for n in (FILE, "processor_config.json")
            ):
                processor = AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
                return _from_processor(processor), ()
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"Cannot read the {FILE} of {source}: {first_line(error)}") from error
    guess = _guess(settings)
    return guess, (
        f"{sources[-1]} has no {FILE}, so its normalisation is taken to be mean {guess.mean} and "
        f"std {guess.std}. If that is wrong, set data.mean and data.std.",
    )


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


def _from_processor(processor: Any) -> Preprocessing:
    stated = processor.to_dict()
    resize = dict(stated["size"])
    if resize.get("shortest_edge"):
        mode, full = "center", pair(resize["shortest_edge"])
    elif resize.get("max_height"):
        mode, full = "border", (resize["max_height"], resize["max_width"])
    else:
        mode, full = "squash", (resize["height"], resize["width"])
    size, share = full, 1.0
    if stated.get("crop_pct"):
        crops = full[0] < _CONVNEXT_CROPS_BELOW
        mode, share = ("center", stated["crop_pct"]) if crops else ("squash", 1.0)
    elif stated.get("do_center_crop"):
        size = stated["crop_size"]["height"], stated["crop_size"]["width"]
        share = size[0] / full[0]

    # Ours apply to pixels from 0 to 1, and theirs to pixels from 0 to `top`.
    top = 255 * (stated["rescale_factor"] if stated.get("do_rescale") else 1)
    normalizes = stated.get("do_normalize")
    mean, std = (
        tuple(round(value / top, 8) for value in ([v] * 3 if isinstance(v, int | float) else v))
        for v in ((stated["image_mean"], stated["image_std"]) if normalizes else (0, 1))
    )
    interpolation = Resampling(stated.get("resample", Resampling.BILINEAR)).name.lower()
    return Preprocessing(size, mean, std, interpolation, share, mode)


def to_record(preprocessing: Preprocessing) -> dict[str, Any]:
    """The settings of a stock processor that does what the run did."""
    height, width = preprocessing.input_size
    full = [int(side / preprocessing.crop_pct) for side in (height, width)]
    record = {
        "image_processor_type": "BitImageProcessor",
        "do_convert_rgb": True,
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
