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
from finetune_app.models import peft_adapters as peft
from finetune_app.models.libraries import huggingface_config as configs
from finetune_app.models.libraries import huggingface_config as images
from finetune_app.models.libraries.library import Blueprint, Library, Size, building
from finetune_app.models.mapped import Weights
from finetune_app.models.origin import CARD, CONFIG, Architecture, Origin, card_licence, model_path
from finetune_app.models.weights import (
    FILE_NAMES,
    Fit,
    file_beside,
    first_convolution,
    hub_file,
    read_weights,
    shard_names,
    widened,
)
from finetune_app.tasks.registry import task_type

_POSITIONS = re.compile(r"(?!text_model)(.*\.)?embeddings\.position_embedding(s|\.weight)")


class HuggingFace(Library):
    channels_argument = "num_channels"
    # The Trainer's own rule, with the tokens and positions that timm exempts.
    no_decay_patterns = "*bias*", "*norm*", "*_token", "*_tokens", "*.position_embedding*"

    def describe(self, config: ModelConfig, image_size: Size | None, origin: Origin) -> Blueprint:
        name = str(config.name)
        folder = self.local_folder(config)
        stored = folder / CONFIG if folder else hub_file(name, [CONFIG])
        if not (stored and stored.is_file()):
            raise UserError(f"{name} is not a transformers model: it has no {CONFIG}.")
        settings = configs.read_config(name, stored, config.args)
        sources = [source for source in (origin.folder, folder or name) if source]
        own, is_bgr, warnings = images.read_inputs(sources, settings)
        preprocessing = replace(own, image_size=image_size or own.image_size)
        configs.set_image_size(settings, preprocessing.input_size)
        architecture = Architecture("huggingface", name, configs.to_args(settings))
        family = settings.model_type
        return Blueprint(
            architecture, preprocessing, own.input_size, family, name, warnings, is_bgr
        )

    def create(self, architecture: Architecture, classes: int) -> nn.Module:
        settings = configs.from_args(architecture.args, classes)
        with building(architecture.name):
            return _giving_logits(configs.model_class(settings)(settings))

    def with_channels(self, args: dict[str, Any], channels: int) -> dict[str, Any]:
        if "vision_config" in args:
            return args | {"vision_config": self.with_channels(args["vision_config"], channels)}
        return super().with_channels(args, channels)

    def local_folder(self, config: ModelConfig) -> Path | None:
        path = model_path(str(config.name))
        return path if path.is_dir() else None

    def adapter(self, config: ModelConfig) -> tuple[Path, str] | None:
        name = str(config.name)
        if local := self.local_folder(config):
            folder = peft.adapter_in(local)
            has_base = peft.has_base_weights(local)
        elif found := file_beside(name, peft.SETTINGS, FILE_NAMES):
            folder = found.parent
            hub_file(name, peft.WEIGHT_FILES)
            hub_file(name, images.FILES)
            with suppress(UserError):  # a run can do without the licence
                hub_file(name, [CARD])
            has_base = bool(hub_file(name, FILE_NAMES))
        else:
            return None
        return (folder, name if has_base else peft.base_of(folder)) if folder else None

    def own_name(self, module: nn.Module, stored: str) -> str | None:
        """transformers has renamed the layers of many models since their adapters were saved."""
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightRenaming, rename_source_key

        model: Any = module
        own, rules = model.state_dict(), get_model_conversion_mapping(model)
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        whole = [stored, f"{model.base_model_prefix}.{stored}", f"vision_model.{stored}"]
        names = [*whole, *(rename_source_key(name, renamings, [])[0] for name in whole)]
        lost = stored if any(_is_in_body(name, model) for name in names[:: len(whole)]) else None
        return next((name for name in names if name in own), lost)

    def licence(self, config: ModelConfig) -> str | None:
        with suppress(UserError):
            return card_licence(file_beside(str(config.name), CARD, FILE_NAMES))
        return None

    def fetch(self, config: ModelConfig) -> Weights:
        self.licence(config)  # the last time that the hub is asked for it
        if not (path := hub_file(str(config.name), FILE_NAMES)):
            raise LookupError(f"it has none of {', '.join(FILE_NAMES)}.")
        for shard in shard_names(path):
            hub_file(str(config.name), [shard])
        return read_weights(path)

    def load(self, blueprint: Blueprint, classes: int, weights: Weights) -> tuple[nn.Module, Fit]:
        blank: Any = self.blank(blueprint.architecture, classes)
        wider = self.blank(blueprint.architecture, classes + 1).state_dict()
        own = blank.state_dict()
        head = {name for name in own if own[name].shape != wider[name].shape}
        if hasattr(blank, "vision_model") and not any("vision_model." in k for k in weights):
            weights = {f"vision_model.{name}": tensor for name, tensor in weights.items()}
        # transformers would cast in threads of its own, where tensors do not move to disk.
        weights = {
            name: tensor.float() if tensor.is_floating_point() else tensor
            for name, tensor in weights.items()
            if name not in head
        }
        if grid := configs.fixed_grid(blank.config):
            table = next(own[name] for name in own if _POSITIONS.fullmatch(name))
            for name in filter(_POSITIONS.fullmatch, weights):
                weights[name] = _resize_positions(weights[name], table.shape[-2], grid)
        if first := first_convolution(blank):
            weights = {name: widened(w, first.weight.shape) for name, w in weights.items()}
        module, fit = _from_weights(blank.config, weights)
        # The pooler and mask token belong to one use of a model, and many checkpoints lack them.
        missing = [n for n in fit.missing if not re.search(r"\.(pooler\.|mask_token$)", n)]
        left_over = [name for name in fit.left_over if _is_in_body(name, module)]
        return module, Fit(missing, left_over, fit.other_shape)

    def export_weights(self, architecture: Architecture, classes: int, weights: Weights) -> Weights:
        from transformers.core_model_loading import revert_weight_conversion

        blank: Any = self.blank(replace(architecture, adapters=None), classes)
        return revert_weight_conversion(blank, weights)

    def export_files(
        self,
        architecture: Architecture,
        preprocessing: Preprocessing,
        classes: list[str],
        task: str | None,
    ) -> dict[str, dict[str, Any]]:
        labels = {
            "id2label": dict(enumerate(classes)),
            "label2id": {name: index for index, name in enumerate(classes)},
            "problem_type": task_type(task or "single_label").problem_type,
        }
        return {CONFIG: architecture.args | labels, images.FILE: images.to_record(preprocessing)}

    def restore(self, architecture: Architecture, classes: int, weights: Weights) -> nn.Module:
        if architecture.head:
            return super().restore(architecture, classes, weights)
        module, fit = _from_weights(configs.from_args(architecture.args, classes), weights)
        if misfits := fit.missing + fit.other_shape + fit.left_over:
            raise RuntimeError(f"{misfits[0]} does not fit the model.")
        return module


def _logits(_module: nn.Module, _inputs: object, output: Any) -> Any:
    return getattr(output, "logits", output)  # our own heads give a tensor


def _giving_logits(model: nn.Module) -> nn.Module:
    """A hook, where a wrapper would change every parameter's name."""
    model.register_forward_hook(_logits)
    return model


def _from_weights(settings: Any, weights: Weights) -> tuple[nn.Module, Fit]:
    with _quiet():
        model, report = configs.model_class(settings).from_pretrained(
            None,
            config=settings,
            state_dict=weights,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            use_kernels=False,  # these are code from the hub
        )
    other_shape = sorted(name for name, *_ in report["mismatched_keys"])
    fit = Fit(sorted(report["missing_keys"]), sorted(report["unexpected_keys"]), other_shape)
    return _giving_logits(model), fit


def _is_in_body(name: str, model: Any) -> bool:
    """As against a text tower, a decoder or a pooling head, which a classifier has no use for."""
    body = getattr(model, "vision_model", model.base_model)
    inner = name.removeprefix(f"{model.base_model_prefix}.").removeprefix("vision_model.")
    return inner.partition(".")[0] in dict(body.named_children()) and "mask_token" not in name


def _resize_positions(table: torch.Tensor, length: int, grid: tuple[int, int]) -> torch.Tensor:
    """Do once what `interpolate_pos_encoding` does in each pass, so plain loading needs no flag."""
    tokens = length - math.prod(grid)  # class and distillation tokens come first
    side = math.isqrt(max(0, table.shape[-2] - tokens))
    if table.shape[-2] == length or table.shape[-2] != tokens + side * side:
        return table
    rows = table.reshape(-1, table.shape[-1])
    square = rows[tokens:].T.reshape(1, -1, side, side)
    resized = nn.functional.interpolate(square, grid, mode="bicubic", align_corners=False)
    return torch.cat([rows[:tokens], resized.flatten(2)[0].T]).reshape(
        *table.shape[:-2], length, -1
    )


@contextmanager
def _quiet() -> Iterator[None]:
    """transformers would draw a progress bar, and report the misfits that we report ourselves."""
    from transformers.utils import logging

    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
