"""From the `model` keys to a backbone: pretrained weights under a new head."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

from finetune_app.core.config import Config, ModelConfig
from finetune_app.core.errors import UserError, as_user_error, counted, listing
from finetune_app.core.hardware import seed_everything
from finetune_app.data.images.preprocessing import channels_for
from finetune_app.models.backbone import Backbone, lay_out
from finetune_app.models.heads.head import attach_head, tile_side
from finetune_app.models.heads.kinds import POOLED, design_head, head_class
from finetune_app.models.libraries import library_for
from finetune_app.models.libraries.library import Blueprint, Library, Size
from finetune_app.models.lora import add_adapters, choose_adapters
from finetune_app.models.mapped import OnDisk, Weights, unmapped
from finetune_app.models.matching import Mismatch, first_convolution, strip_prefix
from finetune_app.models.origin import (
    CARD,
    Origin,
    card_licence,
    dropped_classes,
    keep_known_rows,
    local_licence,
    model_path,
    read_origin,
)
from finetune_app.models.peft_adapters import adapter_in, has_base_weights, merge_adapter, pinned
from finetune_app.models.probe import probe_model
from finetune_app.models.recipes import recipe_for
from finetune_app.models.stages import Stage
from finetune_app.models.weights import read_weights

# A tile's longest side by default, and what its sides are multiples of. A transformer gets smaller
# tiles, as its cost grows with the square of the area.
_CONVNET_MAX_TILE = 768
_CONVNET_TILE_STEP = 16
_TRANSFORMER_MAX_TILE = 448
_TRANSFORMER_TILE_STEP = 112  # suits patches of 14 and of 16 pixels


@dataclass(frozen=True)
class _WeightSource:
    """Where a model's starting weights come from."""

    config: ModelConfig  # names the base model, also if the user named an adapter
    library: Library
    path: Path | None  # a local file or folder
    peft_adapter: Path | None  # the folder of an adapter to merge into the weights

    @property
    def is_published(self) -> bool:
        """Whether the library has to fetch the weights."""
        return self.config.pretrained and self.library.publishes_weights and not self.path

    @cached_property
    def origin(self) -> Origin:
        return read_origin(self.path) if self.path else Origin()


def new_backbone(config: Config, classes: Sequence[str], download: bool = True) -> Backbone:
    """The backbone that a run with this config starts from."""
    seed_everything(config.seed, torch.device("cpu"))  # for the new head
    return build_backbone(
        config.model,
        classes,
        config.data.image_size,
        scratch=Path(config.cache.dir).expanduser(),
        bands=config.data.bands or (),
        adapters=config.thaw.uses_adapters,
        download=download,
    )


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
    source = _find_source(config)
    config = source.config
    library = source.library
    origin = source.origin
    num_classes = len(classes)
    head_type = resolve_head_type(config)
    stored_head = origin.head if origin.head and origin.head.kind == head_type else None

    # 1. Look the model up, and adapt it to the run's images.
    blueprint = _describe(source, image_size)
    full_size = blueprint.preprocessing.input_size
    if head_class(head_type).is_local:
        blueprint = _for_one_tile(blueprint, source)
    blueprint = _for_bands(blueprint, library, bands)
    input_shape = blueprint.preprocessing.input_shape
    architecture = replace(blueprint.architecture, licence=_licence(source, download))
    notes = []
    warnings = list(blueprint.warnings)

    # 2. Build it with its starting weights, under a new classifier of the library's own.
    with OnDisk(scratch):
        weights = None
        if source.path:
            model_names = library.blank(architecture, num_classes).state_dict().keys()
            weights, unused = strip_prefix(unmapped(read_weights(source.path)), model_names)
            if unused:
                warnings.append(
                    f"These weights lie beside the model's, unused:{listing(unused, 3)}"
                )
        elif source.is_published and download:
            weights = _fetch(source)
        module, mismatch = _instantiate(source, blueprint, num_classes, weights)
    probe = probe_model(module.eval(), input_shape, num_classes)
    replaced_layers = list(probe.head)
    if stored_head:
        replaced_layers += stored_head.dropped
    mismatch = mismatch.excluding(replaced_layers, config.ignore_weights)
    warnings += _check_mismatch(mismatch, source, blueprint)
    if weights is not None and source.peft_adapter:
        with OnDisk(scratch):
            rename = partial(library.current_name, module)
            merge_adapter(module, source.peft_adapter, probe.head, rename)
        notes.append(f"The adapter in {source.peft_adapter} is merged into {config.name}.")
    if weights and blueprint.is_bgr:
        warnings.append(_convert_to_rgb(module))

    # 3. Put one of our heads in its place, if asked, and keep what an earlier run's head learned.
    if head_type != POOLED:
        head = stored_head or design_head(head_type, module, probe, lay_out(module, probe, config))
        if head.is_local:
            head = replace(head, size=list(full_size), tile=list(input_shape[1:]))
        attach_head(module, head, num_classes)
        if stored_head and weights:
            head.inherit(module, weights)
        architecture = replace(architecture, head=head)
        probe = probe_model(module.eval(), input_shape, num_classes)
    if weights and origin.classes:
        keep_known_rows(module, probe.head, classes, weights, origin)
        warnings += dropped_classes(classes, origin)
    has_weights = weights is not None or source.is_published
    recipe = recipe_for(blueprint, None if weights is None else module)

    # 4. Add LoRA adapters.
    if adapters:
        lora = choose_adapters(module, lay_out(module, probe, config).stages, probe, config.lora)
        add_adapters(module, lora)
        architecture = replace(architecture, adapters=lora)
        notes.append(f"LoRA adapters of rank {lora.rank} on {len(lora.layers)} layers.")

    # 5. Divide the finished model into stages, by a probe that has seen every change to it.
    if adapters or origin.classes or source.peft_adapter or blueprint.is_bgr:
        probe = probe_model(module.eval(), input_shape, num_classes)
    if source.is_published and not download:  # the real weights will bring their statistics
        probe = replace(probe, norm_is_new=dict.fromkeys(probe.norm_is_new, False))
    layout = lay_out(module, probe, config)
    return Backbone(
        module=module,
        architecture=architecture,
        preprocessing=replace(blueprint.preprocessing, image_size=full_size),
        probe=probe,
        layout=layout,
        no_decay=library.no_decay(module),
        learning_rate=recipe.learning_rate,
        depth_decay=recipe.depth_decay if has_weights else 1.0,  # random layers need no sparing
        augment_policy=recipe.augment_policy,
        notes=notes,
        warnings=warnings + _fixed_layer_warnings(layout.stages),
    )


def download_weights(config: ModelConfig) -> None:
    """Fill the library's download cache, so that building the model fetches nothing large."""
    source = _find_source(config)
    if source.is_published:
        source.library.describe(source.config, None, Origin())
        _fetch(source)


def resolve_head_type(config: ModelConfig) -> str:
    """`model.head_type`, or for `auto` that of the starting weights."""
    if config.head_type != "auto":
        return config.head_type
    path = _local_weights(config, library_for(config))
    head = read_origin(path).head if path else None
    return head.kind if head else POOLED


def _find_source(config: ModelConfig) -> _WeightSource:
    """`model.name` or `model.weights` may give a peft adapter, which leads to a base model."""
    library = library_for(config)
    adapter = None
    if config.pretrained and (not config.weights or library.local_folder(config)):
        adapter, base_name = library.adapter(config) or (None, config.name)
        config = replace(config, name=base_name)
    if config.weights:
        adapter = adapter_in(model_path(config.weights))
        if adapter and has_base_weights(adapter):
            config = replace(config, weights=str(adapter))
        elif adapter:
            base_name = config.name and pinned(config.name, adapter)
            config = replace(config, name=base_name, weights=None)
    return _WeightSource(config, library, _local_weights(config, library), adapter)


def _local_weights(config: ModelConfig, library: Library) -> Path | None:
    if config.weights:
        return model_path(config.weights)
    return library.local_folder(config) if config.pretrained else None


def _describe(source: _WeightSource, image_size: Size | None) -> Blueprint:
    """The library's description, with the preprocessing that a model folder states instead."""
    origin = source.origin
    if source.peft_adapter:  # its image processor counts, and not the base model's
        origin = replace(origin, folder=source.peft_adapter)
    stored = origin.preprocessing
    if stored is None:
        return source.library.describe(source.config, image_size, origin)
    blueprint = source.library.describe(source.config, image_size or stored.image_size, origin)
    return replace(
        blueprint,
        preprocessing=replace(stored, image_size=blueprint.preprocessing.image_size),
        pretrained_size=stored.input_size,
        warnings=(),
    )


def _for_one_tile(blueprint: Blueprint, source: _WeightSource) -> Blueprint:
    """A large image goes through in tiles, so the model is built for the size of one."""
    height, width = blueprint.preprocessing.input_size
    max_side = source.config.tile_size or _TRANSFORMER_MAX_TILE
    if max(height, width) <= max_side:
        return blueprint
    # Most transformers are built for one size. Some take any, but only in whole patches.
    depends_on_size = _describe(source, max_side).architecture != blueprint.architecture
    patch_size = np.max(blueprint.architecture.args.get("patch_size") or 0)
    if depends_on_size or patch_size > 8:
        step = _TRANSFORMER_TILE_STEP
    else:
        step = _CONVNET_TILE_STEP
        max_side = source.config.tile_size or _CONVNET_MAX_TILE
    return _describe(source, (tile_side(height, max_side, step), tile_side(width, max_side, step)))


def _for_bands(blueprint: Blueprint, library: Library, bands: Sequence[int]) -> Blueprint:
    channels = channels_for(bands)
    preprocessing = replace(
        blueprint.preprocessing,
        bands=tuple(bands),
        mean=blueprint.preprocessing.mean[:channels],
        std=blueprint.preprocessing.std[:channels],
    )
    args = library.with_channels(blueprint.architecture.args, channels)
    architecture = replace(blueprint.architecture, args=args)
    return replace(blueprint, architecture=architecture, preprocessing=preprocessing)


def _licence(source: _WeightSource, download: bool) -> str | None:
    licence = None
    if source.path:
        licence = local_licence(source.path)
    elif source.is_published and download:
        licence = source.library.licence(source.config)
    if source.peft_adapter and card_licence(source.peft_adapter / CARD) not in (None, licence):
        return None  # weights under two licences have no single one
    return licence


def _fetch(source: _WeightSource) -> Weights:
    problem = f"Cannot get the pretrained weights of {source.config.name}"
    advice = (
        "Check the network, or name a local file with model.weights=, or ask for a random start "
        "with model.pretrained=false."
    )
    # The hub clients' errors share no narrower base class.
    with as_user_error(problem, Exception, advice=advice):
        return source.library.fetch(source.config)


def _instantiate(
    source: _WeightSource, blueprint: Blueprint, num_classes: int, weights: Weights | None
) -> tuple[nn.Module, Mismatch]:
    if weights is None:
        return source.library.create(blueprint.architecture, num_classes), Mismatch()
    file = source.config.weights or "The published file"
    # A library's conversion can fail in any way on foreign weights.
    with as_user_error(
        f"{file} does not fit {blueprint.architecture.name}",
        Exception,
        advice=_size_advice(blueprint),
        unless=(OSError, MemoryError, torch.OutOfMemoryError),
    ):
        return source.library.load(blueprint, num_classes, dict(weights))


def _check_mismatch(mismatch: Mismatch, source: _WeightSource, blueprint: Blueprint) -> list[str]:
    """Returns warnings for a mismatch that is intended, and raises for any other."""
    problems = []
    unloaded = mismatch.missing + mismatch.wrong_shape
    if unloaded:
        problems.append(
            "These are missing or have another shape, and would start at random:"
            + listing(unloaded, 5)
        )
    if mismatch.unexpected:
        problems.append(
            f"The model has no place for these weights:{listing(mismatch.unexpected, 5)}\n"
            "If they may be dropped, name them in model.ignore_weights."
        )
    if not problems:
        return []

    # Arguments that change a named model, such as its depth, ask for the difference. And some
    # published models leave out a part of their file by design.
    is_intended = source.config.args or not (source.origin.folder or mismatch.missing)
    if is_intended and not source.config.weights and not mismatch.wrong_shape:
        return [f"Not all of the pretrained weights fit. {problem}" for problem in problems]

    name = blueprint.architecture.name
    advice = _size_advice(blueprint)
    if mismatch.wrong_shape and advice:
        problems.append(advice)
    stored_name = source.origin.architecture
    if stored_name not in (None, name):
        problems.append(f"The model folder holds a {stored_name}; name it with model.name=.")
    raise UserError(f"The weights do not fit {name}. " + "\n".join(problems))


def _size_advice(blueprint: Blueprint) -> str:
    if blueprint.preprocessing.input_size == blueprint.pretrained_size:
        return ""
    height, width = blueprint.pretrained_size
    size = height if height == width else f"[{height},{width}]"
    return f"Some models take only the size that they were trained at: try data.image_size={size}."


def _convert_to_rgb(module: nn.Module) -> str:
    """Reverse the colour channels of the first filters. Returns a warning that says so."""
    convolution = first_convolution(module)
    if convolution is None:
        raise UserError("The weights expect BGR, and the model has no first convolution to turn.")
    weight = convolution.weight.data
    convolution.weight.data = torch.cat([weight[:, :3].flip(1), weight[:, 3:]], 1)
    return (
        "The checkpoint's channel order is BGR, and this model is turned to take RGB. Serve it "
        "with the image processor in its own folder, as the checkpoint's would swap its colours."
    )


def _fixed_layer_warnings(stages: Sequence[Stage]) -> list[str]:
    """A fixed table is the model's design. A fixed layer may be a habit that defeats thawing."""
    fixed = [name for stage in stages for name in stage.parameters if name in stage.fixed]
    if not any(name.endswith(".weight") for name in fixed):
        return []
    return [
        f"The model sets requires_grad=False on {counted(len(fixed), 'parameter')}, so these stay "
        "frozen when their stage or `all` thaws. To train them, set model.thaw_fixed=true, or thaw "
        f"them by name or glob:{listing(fixed, 3)}"
    ]
