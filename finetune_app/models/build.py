"""A pretrained backbone with a new head, and the preprocessing that its weights expect."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from finetune_app.config import ModelConfig
from finetune_app.data.preprocessing import Preprocessing
from finetune_app.models.architecture import Architecture
from finetune_app.models.names import is_within
from finetune_app.models.probe import probe_model
from finetune_app.runtime.errors import UserError, first_line, listing, suggestion

Weights = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Backbone:
    module: nn.Module
    architecture: Architecture
    preprocessing: Preprocessing


def build_backbone(config: ModelConfig, classes: int, image_size: int | None) -> Backbone:
    local = _read_weights(Path(config.weights).expanduser()) if config.weights else None
    if config._target_:
        architecture = Architecture("custom", config._target_, config.args)
        module = architecture.create(classes)
        preprocessing = Preprocessing(image_size or 224)
        if local is not None:
            _load_below_head(module, local, preprocessing.image_size, classes)
        return Backbone(module, architecture, preprocessing)
    build = _from_timm if config.library == "timm" else _from_torchvision
    return build(config, classes, image_size, local)


def _from_timm(
    config: ModelConfig, classes: int, image_size: int | None, local: Weights | None
) -> Backbone:
    import timm

    name = str(config.name)
    try:
        known = timm.models.get_pretrained_cfg(name)
    except RuntimeError:
        known = None
    if known is None:
        names = timm.list_models() + timm.list_pretrained()
        raise UserError(f"timm has no model '{name}'. {suggestion(name, names)}")
    size = image_size or known.input_size[-1]
    args: dict[str, Any] = ({"img_size": size} if known.fixed_input_size else {}) | config.args
    architecture = Architecture("timm", name, args)
    if config.pretrained:
        # timm keeps the old head when the class counts happen to agree; -1 never does.
        source = {"num_classes": -1} | ({} if local is None else {"state_dict": dict(local)})
        with _loading(config):
            module = timm.create_model(
                name, pretrained=True, num_classes=classes, pretrained_cfg_overlay=source, **args
            )
        if local is not None:
            heads = [known.classifier] if isinstance(known.classifier, str) else known.classifier
            _require_complete(module, set(local), list(heads or ()))
    else:
        module = architecture.create(classes)
    preprocessing = Preprocessing(
        size, known.mean, known.std, known.interpolation, known.crop_pct, known.crop_mode
    )
    return Backbone(module, architecture, preprocessing)


def _from_torchvision(
    config: ModelConfig, classes: int, image_size: int | None, local: Weights | None
) -> Backbone:
    from torchvision import models

    name, _, tag = str(config.name).partition(".")
    names = models.list_models(models)
    if name not in names:
        raise UserError(f"torchvision has no classifier '{name}'. {suggestion(name, names)}")
    versions = models.get_model_weights(name).__members__
    if (tag or "DEFAULT") not in versions:
        raise UserError(f"torchvision has no weights '{config.name}'. {suggestion(tag, versions)}")
    version = versions[tag or "DEFAULT"]
    recipe = version.transforms()
    size = image_size or recipe.crop_size[0]
    is_vit = name.startswith("vit_")
    args = {"image_size": size} if is_vit else {}
    if name in ("googlenet", "inception_v3"):  # what torchvision sets when it loads their weights
        args = {"transform_input": True, "aux_logits": False, "init_weights": False}
    architecture = Architecture("torchvision", name, args | config.args)
    module = architecture.create(classes)
    if config.pretrained:
        with _loading(config):
            weights = local or version.get_state_dict(check_hash=True, weights_only=True)
            if is_vit:
                resize_positions = models.vision_transformer.interpolate_embeddings
                weights = resize_positions(size, module.patch_size, weights)
        _load_below_head(module, weights, size, classes)
    crop_pct = recipe.crop_size[0] / recipe.resize_size[0]
    preprocessing = Preprocessing(
        size, tuple(recipe.mean), tuple(recipe.std), recipe.interpolation.value, crop_pct
    )
    return Backbone(module, architecture, preprocessing)


@contextmanager
def _loading(config: ModelConfig) -> Iterator[None]:
    try:
        yield
    except TypeError as error:
        raise UserError(f"Cannot build {config.name}: {first_line(error)}") from error
    except Exception as error:  # the hub clients' errors share no narrower base class
        if config.weights:
            detail = " ".join(str(error).split())[:300]
            raise UserError(f"{config.weights} does not fit {config.name}: {detail}") from error
        raise UserError(
            f"Cannot get the pretrained weights of {config.name}: {first_line(error)}\n"
            "Check the network, or name a local file with model.weights=, or ask for a random "
            "start with model.pretrained=false."
        ) from error


def _read_weights(path: Path) -> Weights:
    if path.is_dir():
        path = path / "model.safetensors"
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        stored = torch.load(path, map_location="cpu", weights_only=True)
        weights: Weights = stored.get("state_dict", stored)
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError, SafetensorError) as error:
        raise UserError(f"Cannot read model.weights={path}: {first_line(error)}") from error
    if not weights:
        raise UserError(f"model.weights={path} holds no weights.")
    return weights


def _load_below_head(module: nn.Module, weights: Weights, image_size: int, classes: int) -> None:
    """Load all but the layer that runs last, which stays new."""
    own = module.state_dict()
    owners = {name.rpartition(".")[0] for name, _ in module.named_parameters()}
    head = [name for name in probe_model(module, image_size, classes).calls if name in owners][-1]
    fitting = {
        name: weights[name]
        for name in own
        if name in weights and weights[name].shape == own[name].shape and not is_within(name, head)
    }
    _require_complete(module, set(fitting), [head])
    module.load_state_dict(fitting, strict=False)


def _require_complete(module: nn.Module, loaded: set[str], heads: list[str]) -> None:
    missing = [
        name
        for name in module.state_dict()
        if name not in loaded
        and not name.endswith("num_batches_tracked")
        and not any(is_within(name, head) for head in heads)
    ]
    if missing:
        raise UserError(
            "The weights do not fit the model. These are missing or have another shape, and "
            f"would start at random:{listing(missing, 5)}"
        )
