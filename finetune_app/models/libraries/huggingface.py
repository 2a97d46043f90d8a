"""transformers' image models, by hub id or local folder. Code that comes with one never runs."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from finetune_app.core.config import ModelConfig
from finetune_app.core.errors import UserError
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.models import peft_adapters
from finetune_app.models.libraries import huggingface_config as configs
from finetune_app.models.libraries.library import Blueprint, Library, Size, building
from finetune_app.models.mapped import Weights
from finetune_app.models.matching import Mismatch, adapt_rgb_filters, first_convolution
from finetune_app.models.origin import CARD, CONFIG, Architecture, Origin, card_licence, model_path
from finetune_app.models.weights import (
    FILE_NAMES,
    HubUnreachable,
    cached_file,
    hub_file,
    optional_hub_file,
    read_weights,
    shard_names,
)
from finetune_app.tasks.registry import task_type

_POSITION_TABLE = re.compile(r"(?!text_model)(.*\.)?embeddings\.position_embedding(s|\.weight)")
# The pooler and mask token belong to one use of a model, and many checkpoints lack them.
_OPTIONAL_WEIGHT = re.compile(r"\.(pooler\.|mask_token$)")


class HuggingFace(Library):
    channels_argument = "num_channels"
    # The Trainer's own rule, with the tokens and positions that timm exempts.
    no_decay_patterns = ("*bias*", "*norm*", "*_token", "*_tokens", "*.position_embedding*")

    def describe(self, config: ModelConfig, image_size: Size | None, origin: Origin) -> Blueprint:
        name = str(config.name)
        folder = self.local_folder(config)
        file = folder / CONFIG if folder else hub_file(name, [CONFIG])
        if file is None or not file.is_file():
            raise UserError(f"{name} is not a transformers model: it has no {CONFIG}.")
        hf_config = configs.read_config(name, file, config.args)

        sources = [folder or name]
        if origin.folder:
            sources.insert(0, origin.folder)
        expected = configs.read_expected_input(sources, hf_config)
        pretrained = expected.preprocessing
        preprocessing = replace(pretrained, image_size=image_size or pretrained.image_size)
        configs.set_image_size(hf_config, preprocessing.input_size)
        return Blueprint(
            Architecture("huggingface", name, configs.to_args(hf_config)),
            preprocessing,
            pretrained_size=pretrained.input_size,
            family=hf_config.model_type,
            weights_name=name,
            warnings=expected.warnings,
            is_bgr=expected.is_bgr,
        )

    def create(self, architecture: Architecture, classes: int) -> nn.Module:
        hf_config = configs.from_args(architecture.args, classes)
        with building(architecture.name):
            model = configs.model_class(hf_config)(hf_config)
        model.register_forward_hook(_return_logits)
        return model

    def with_channels(self, args: dict[str, Any], channels: int) -> dict[str, Any]:
        if "vision_config" in args:
            return args | {"vision_config": self.with_channels(args["vision_config"], channels)}
        return super().with_channels(args, channels)

    def local_folder(self, config: ModelConfig) -> Path | None:
        path = model_path(str(config.name))
        return path if path.is_dir() else None

    def adapter(self, config: ModelConfig) -> tuple[Path, str] | None:
        name = str(config.name)
        folder = self.local_folder(config)
        if folder:
            if not peft_adapters.adapter_in(folder):
                return None
            has_base = peft_adapters.has_base_weights(folder)
        else:
            folder = _download_adapter(name)
            if folder is None:
                return None
            has_base = cached_file(name, FILE_NAMES) is not None
        base = name if has_base else peft_adapters.base_of(folder)
        return folder, base

    def current_name(self, module: nn.Module, stored: str) -> str | None:
        """transformers has renamed the layers of many models since their adapters were saved."""
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightRenaming, rename_source_key

        model: Any = module
        rules = get_model_conversion_mapping(model)
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        prefixed = [stored, f"{model.base_model_prefix}.{stored}", f"vision_model.{stored}"]
        renamed = [rename_source_key(name, renamings, [])[0] for name in prefixed]
        state = model.state_dict()
        for name in prefixed + renamed:
            if name in state:
                return name
        if _is_in_body(stored, model) or _is_in_body(renamed[0], model):
            return stored  # the model should have it, so the caller reports it
        return None

    def licence(self, config: ModelConfig) -> str | None:
        with suppress(UserError):
            return card_licence(optional_hub_file(str(config.name), CARD))
        return None

    def fetch(self, config: ModelConfig) -> Weights:
        self.licence(config)  # caches the card, which is not asked for once the weights are here
        name = str(config.name)
        file = hub_file(name, FILE_NAMES)
        if file is None:
            raise LookupError(f"it has none of {', '.join(FILE_NAMES)}.")
        for shard in shard_names(file):
            hub_file(name, [shard])
        return read_weights(file)

    def load(
        self, blueprint: Blueprint, classes: int, weights: Weights
    ) -> tuple[nn.Module, Mismatch]:
        blank: Any = self.blank(blueprint.architecture, classes)
        # The head is whatever changes its shape with the number of classes.
        larger = self.blank(blueprint.architecture, classes + 1).state_dict()
        head = {
            name
            for name, tensor in blank.state_dict().items()
            if tensor.shape != larger[name].shape
        }
        module, mismatch = _from_weights(blank.config, _adapt_weights(weights, blank, head))
        return module, Mismatch(
            missing=[name for name in mismatch.missing if not _OPTIONAL_WEIGHT.search(name)],
            unexpected=[name for name in mismatch.unexpected if _is_in_body(name, module)],
            wrong_shape=mismatch.wrong_shape,
        )

    def export_weights(self, architecture: Architecture, classes: int, weights: Weights) -> Weights:
        from transformers.core_model_loading import revert_weight_conversion

        blank: Any = self.blank(replace(architecture, adapters=None), classes)
        return revert_weight_conversion(blank, weights)

    def export_files(
        self,
        architecture: Architecture,
        preprocessing: Preprocessing,
        classes: list[str],
        task: str,
    ) -> dict[str, dict[str, Any]]:
        labels = {
            "id2label": dict(enumerate(classes)),
            "label2id": {name: index for index, name in enumerate(classes)},
            "problem_type": task_type(task).problem_type,
        }
        return {
            CONFIG: architecture.args | labels,
            configs.PROCESSOR_FILE: configs.processor_record(preprocessing),
        }

    def restore(self, architecture: Architecture, classes: int, weights: Weights) -> nn.Module:
        if architecture.head:  # such a model's weights keep the module's names
            return super().restore(architecture, classes, weights)
        module, mismatch = _from_weights(configs.from_args(architecture.args, classes), weights)
        unpaired = mismatch.missing + mismatch.wrong_shape + mismatch.unexpected
        if unpaired:
            raise RuntimeError(f"{unpaired[0]} does not fit the model.")
        return module


def _return_logits(_module: nn.Module, _inputs: object, output: Any) -> Any:
    """A forward hook, since a wrapper would change every parameter's name."""
    return getattr(output, "logits", output)  # our own heads give a tensor


def _download_adapter(repository: str) -> Path | None:
    """The adapter's folder in the cache, if this repository holds one."""
    settings = optional_hub_file(repository, peft_adapters.SETTINGS)
    if settings is None:
        return None
    hub_file(repository, peft_adapters.WEIGHT_FILES)
    with suppress(HubUnreachable):  # peft caches the adapter alone, and most have nothing else
        for names in (configs.PROCESSOR_FILES, FILE_NAMES, [CARD]):
            hub_file(repository, names)
    return settings.parent


def _adapt_weights(weights: Weights, blank: Any, head: set[str]) -> Weights:
    """A checkpoint without its head, in fp32, and for the image size and channels of `blank`."""
    if hasattr(blank, "vision_model") and not any("vision_model." in name for name in weights):
        weights = {f"vision_model.{name}": tensor for name, tensor in weights.items()}
    # transformers would cast in threads of its own, where tensors do not move to disk.
    weights = {
        name: tensor.float() if tensor.is_floating_point() else tensor
        for name, tensor in weights.items()
        if name not in head
    }
    grid = configs.fixed_grid(blank.config)
    if grid:
        state = blank.state_dict()
        table = next(state[name] for name in state if _POSITION_TABLE.fullmatch(name))
        for name in weights:
            if _POSITION_TABLE.fullmatch(name):
                weights[name] = _resize_positions(weights[name], table.shape[-2], grid)
    convolution = first_convolution(blank)
    if convolution is not None:
        shape = convolution.weight.shape
        weights = {name: adapt_rgb_filters(tensor, shape) for name, tensor in weights.items()}
    return weights


def _resize_positions(table: torch.Tensor, length: int, grid: tuple[int, int]) -> torch.Tensor:
    """Do once what `interpolate_pos_encoding` does in each pass, so plain loading needs no flag."""
    stored_length, width = table.shape[-2:]
    extra_tokens = length - math.prod(grid)  # class and distillation tokens, which come first
    side = math.isqrt(max(0, stored_length - extra_tokens))
    is_square = stored_length == extra_tokens + side * side
    if stored_length == length or not is_square:
        return table
    rows = table.reshape(-1, width)
    square = rows[extra_tokens:].T.reshape(1, -1, side, side)
    resized = nn.functional.interpolate(square, grid, mode="bicubic", align_corners=False)
    rows = torch.cat([rows[:extra_tokens], resized.flatten(2)[0].T])
    return rows.reshape(*table.shape[:-2], length, -1)


def _from_weights(hf_config: Any, weights: Weights) -> tuple[nn.Module, Mismatch]:
    with quiet():
        model, report = configs.model_class(hf_config).from_pretrained(
            None,
            config=hf_config,
            state_dict=weights,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            use_kernels=False,  # these are code from the hub
        )
    model.register_forward_hook(_return_logits)
    return model, Mismatch(
        missing=sorted(report["missing_keys"]),
        unexpected=sorted(report["unexpected_keys"]),
        wrong_shape=sorted(name for name, *_ in report["mismatched_keys"]),
    )


def _is_in_body(name: str, model: Any) -> bool:
    """As against a text tower, a decoder or a pooling head, which a classifier has no use for."""
    body = getattr(model, "vision_model", model.base_model)
    name_in_body = name.removeprefix(f"{model.base_model_prefix}.").removeprefix("vision_model.")
    child = name_in_body.partition(".")[0]
    return child in dict(body.named_children()) and "mask_token" not in name


@contextmanager
def quiet() -> Iterator[None]:
    """transformers would draw a progress bar, and log the mismatches that we report ourselves."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    had_progress_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bars:
            logging.enable_progress_bar()
