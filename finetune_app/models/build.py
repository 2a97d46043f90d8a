"""From the `model` keys to a backbone: pretrained weights under a new head."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

from finetune_app.config import ModelConfig
from finetune_app.data.preprocessing import channels_for
from finetune_app.heads.attach import attach_head
from finetune_app.heads.registry import POOLED, is_local
from finetune_app.heads.tiles import tile_side
from finetune_app.models.backbone import Backbone, lay_out
from finetune_app.models.channels import first_convolution
from finetune_app.models.libraries.library import Blueprint, Library, Size
from finetune_app.models.libraries.registry import library_for
from finetune_app.models.licences import local_licence, merged_licence
from finetune_app.models.lora import add_adapters, choose_adapters
from finetune_app.models.mapped import OnDisk, Weights, unmapped
from finetune_app.models.misfits import check_fit, converting
from finetune_app.models.origin import Origin, keep_known_rows, model_path, read_origin
from finetune_app.models.peft_adapters import adapter_in, has_base_weights, merge_adapter, pinned
from finetune_app.models.probe import probe_model
from finetune_app.models.recipes import DEPTH_DECAY, choose_rate
from finetune_app.models.stages import Stage
from finetune_app.models.taps import design_head
from finetune_app.models.weight_files import read_weights
from finetune_app.models.weight_fit import Fit, strip_prefix
from finetune_app.runtime.blame import as_user_error
from finetune_app.runtime.errors import UserError, listing

# A tile's longest side, and what its sides are multiples of. 112 suits patches of 14 and of 16.
_FREE_TILE, _FIXED_TILE = (768, 16), (448, 112)


def download_weights(config: ModelConfig) -> None:
    """Fill the library's download cache, so that building the model fetches nothing large."""
    library = library_for(config)
    config, _ = _without_adapter(config, library)
    if config.pretrained and library.publishes_weights and not _local_weights(config, library):
        library.describe(config, None, Origin())
        _fetch(config, library)


def head_kind(config: ModelConfig) -> str:
    """`model.head_type`, or for `auto` that of the starting weights."""
    if config.head_type != "auto":
        return config.head_type
    path = _local_weights(config, library_for(config))
    head = read_origin(path).head if path else None
    return head.kind if head else POOLED


def build_backbone(
    config: ModelConfig,
    classes: Sequence[str],
    image_size: Size | None,
    scratch: Path,
    *,
    bands: Sequence[int] = (),
    adapters: bool = False,
    download: bool = True,
) -> Backbone:
    """Large weights live in nameless files in `scratch`, a folder on disk.

    Without `download`, random weights stand in for those that are not local, as in a plan.
    """
    library = library_for(config)
    config, adapter = _without_adapter(config, library)
    path = _local_weights(config, library)
    origin = read_origin(path) if path else Origin()
    nearest = replace(origin, folder=adapter or origin.folder)  # whose image processor counts
    kind = head_kind(config)
    inherited = origin.head if origin.head and origin.head.kind == kind else None
    describe = partial(_describe, config, library, origin=nearest)
    blueprint = describe(image_size)
    whole = blueprint.preprocessing.input_size
    if is_local(kind):
        blueprint = _for_a_tile(blueprint, describe, config.tile_size)
    blueprint = _for_bands(blueprint, library, bands)
    architecture, size = blueprint.architecture, blueprint.preprocessing.input_shape
    is_published = config.pretrained and library.publishes_weights and not path
    if path:
        licence = local_licence(path)
    else:
        licence = library.licence(config) if is_published and download else None
    if adapter:
        licence = merged_licence(licence, adapter)
    architecture = replace(architecture, licence=licence)
    notes, warnings = [], list(blueprint.warnings)

    weights: Weights | None = None
    with OnDisk(scratch):
        if path:
            names = library.blank(architecture, len(classes)).state_dict().keys()
            weights, outside = strip_prefix(unmapped(read_weights(path)), names)
            if outside:
                warnings.append(
                    f"These weights lie beside the model's, unused:{listing(outside, 3)}"
                )
        elif is_published and download:
            weights = _fetch(config, library)
        if weights is None:
            module, fit = library.create(architecture, len(classes)), Fit()
        else:
            with converting(config, blueprint):
                module, fit = library.load(blueprint, len(classes), dict(weights))

    probe = probe_model(module.eval(), size, len(classes))
    replaced = [*probe.head, *(inherited.dropped if inherited else ())]
    fit = fit.beyond(replaced, config.ignore_weights)
    warnings += check_fit(fit, config, blueprint, origin)
    if weights is not None and adapter:
        with OnDisk(scratch):
            merge_adapter(module, adapter, probe.head, partial(library.own_name, module))
        notes.append(f"The adapter in {adapter} is merged into {config.name}.")
    if weights and blueprint.is_bgr:
        warnings.append(_turn_to_rgb(module))
    if kind != POOLED:
        head = inherited or design_head(kind, module, probe, lay_out(module, probe, config))
        if head.is_local:
            head = replace(head, size=list(whole), tile=list(size[1:]))
        attach_head(module, head, len(classes))
        if inherited and weights:
            head.inherit(module, weights)
        architecture = replace(architecture, head=head)
        probe = probe_model(module.eval(), size, len(classes))
    if weights and origin.classes:
        notes += keep_known_rows(module, probe.head, classes, weights, origin)
    rate = choose_rate(blueprint.family, blueprint.weights, None if weights is None else module)
    if adapters:
        chosen = choose_adapters(module, lay_out(module, probe, config).stages, probe, config.lora)
        add_adapters(module, chosen)
        architecture = replace(architecture, adapters=chosen)
        notes.append(f"LoRA adapters of rank {chosen.rank} on {len(chosen.layers)} layers.")
    if adapters or origin.classes or adapter or blueprint.is_bgr:
        probe = probe_model(module.eval(), size, len(classes))
    if is_published and not download:
        probe = replace(probe, norm_is_new=dict.fromkeys(probe.norm_is_new, False))
    layout = lay_out(module, probe, config)
    return Backbone(
        module=module,
        architecture=architecture,
        preprocessing=replace(blueprint.preprocessing, image_size=whole),
        probe=probe,
        layout=layout,
        no_decay=library.no_decay(module),
        learning_rate=rate,
        depth_decay=DEPTH_DECAY,
        notes=notes,
        warnings=warnings + _fixed_warnings(layout.stages),
    )


def _without_adapter(config: ModelConfig, library: Library) -> tuple[ModelConfig, Path | None]:
    """The base model's keys, and the folder of a peft adapter that the name or weights give."""
    folder = None
    if config.pretrained and (not config.weights or library.local_folder(config)):
        folder, base = library.adapter(config) or (None, config.name)
        config = replace(config, name=base)
    if not config.weights:
        return config, folder
    if folder := adapter_in(model_path(config.weights)):
        if has_base_weights(folder):
            return replace(config, weights=str(folder)), folder
        config = replace(config, name=config.name and pinned(config.name, folder), weights=None)
    return config, folder


def _local_weights(config: ModelConfig, library: Library) -> Path | None:
    if config.weights:
        return model_path(config.weights)
    return library.local_folder(config) if config.pretrained else None


def _describe(
    config: ModelConfig, library: Library, size: Size | None, origin: Origin
) -> Blueprint:
    stated = origin.preprocessing
    if stated is None:
        return library.describe(config, size, origin)
    blueprint = library.describe(config, size or stated.image_size, origin)
    preprocessing = replace(stated, image_size=blueprint.preprocessing.image_size)
    return replace(blueprint, preprocessing=preprocessing, own_size=stated.input_size, warnings=())


def _for_a_tile(
    blueprint: Blueprint, describe: Callable[[Size], Blueprint], most: int | None
) -> Blueprint:
    """A transformer is built for one size, and its cost grows with the square of the area."""
    height, width = blueprint.preprocessing.input_size
    if max(height, width) <= (most or _FIXED_TILE[0]):
        return blueprint
    is_fixed = describe(most or _FIXED_TILE[0]).architecture != blueprint.architecture
    # Some take any size, but only in whole patches.
    is_fixed |= bool(np.max(blueprint.architecture.args.get("patch_size") or 0) > 8)
    usual, step = _FIXED_TILE if is_fixed else _FREE_TILE
    return describe((tile_side(height, most or usual, step), tile_side(width, most or usual, step)))


def _for_bands(blueprint: Blueprint, library: Library, bands: Sequence[int]) -> Blueprint:
    own, channels = blueprint.preprocessing, channels_for(bands)
    preprocessing = replace(
        own, bands=tuple(bands), mean=own.mean[:channels], std=own.std[:channels]
    )
    args = library.with_channels(blueprint.architecture.args, channels)
    architecture = replace(blueprint.architecture, args=args)
    return replace(blueprint, architecture=architecture, preprocessing=preprocessing)


def _turn_to_rgb(module: nn.Module) -> str:
    if not (first := first_convolution(module)):
        raise UserError("The weights expect BGR, and the model has no first convolution to turn.")
    weight = first.weight.data
    first.weight.data = torch.cat([weight[:, :3].flip(1), weight[:, 3:]], 1)
    return (
        "The checkpoint's channel order is BGR, and this model is turned to take RGB. Serve it "
        "with the image processor in its own folder, as the checkpoint's would swap its colours."
    )


def _fetch(config: ModelConfig, library: Library) -> Weights:
    problem = f"Cannot get the pretrained weights of {config.name}"
    advice = (
        "Check the network, or name a local file with model.weights=, or ask for a random start "
        "with model.pretrained=false."
    )
    # The hub clients' errors share no narrower base class.
    with as_user_error(problem, Exception, advice=advice):
        return library.fetch(config)


def _fixed_warnings(stages: Sequence[Stage]) -> list[str]:
    """A fixed table is the model's design. A fixed layer may be a habit that defeats thawing."""
    fixed = [name for stage in stages for name in stage.parameters if name in stage.fixed]
    if not any(name.endswith(".weight") for name in fixed):
        return []
    return [
        f"The model sets requires_grad=False on {len(fixed)} parameter(s), so these stay frozen "
        "when their stage or `all` thaws. To train them, set model.thaw_fixed=true, or thaw them "
        f"by name or glob:{listing(fixed, 3)}"
    ]
