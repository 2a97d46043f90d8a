"""From the `model` keys to a backbone: pretrained weights under a new head."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

from finetune_app.core.config import Config, ModelConfig
from finetune_app.core.errors import UserError, as_user_error, listing
from finetune_app.core.hardware import seed_everything
from finetune_app.data.images.preprocessing import channels_for
from finetune_app.models.backbone import Backbone, lay_out
from finetune_app.models.heads.head import Head, Tap, attach_head, tile_side
from finetune_app.models.heads.kinds import HEADS, POOLED, is_local
from finetune_app.models.libraries.library import DEPTH_DECAY, Blueprint, Library, Size, choose_rate
from finetune_app.models.libraries.registry import library_for
from finetune_app.models.lora import add_adapters, choose_adapters
from finetune_app.models.mapped import OnDisk, Weights, unmapped
from finetune_app.models.origin import (
    Origin,
    keep_known_rows,
    local_licence,
    merged_licence,
    model_path,
    read_origin,
)
from finetune_app.models.peft_adapters import adapter_in, has_base_weights, merge_adapter, pinned
from finetune_app.models.probe import Probe, Shape, head_gives_logits, probe_model
from finetune_app.models.stages import Layout, Stage
from finetune_app.models.weights import Fit, first_convolution, read_weights, strip_prefix

# Choose where one of our heads joins a library's model.


@dataclass(frozen=True)
class _End:
    """A stage's map of features."""

    positions: int
    tap: Tap | None  # None if no later stage of the body takes it as a map
    output: Tap


def design_head(kind: str, module: nn.Module, probe: Probe, layout: Layout) -> Head:
    head, ends = HEADS[kind], _stage_ends(probe, layout)
    if not any(end.tap for end in ends):
        raise UserError(
            f"model.head_type={kind} needs a model whose stages hand maps or tokens on to each "
            "other. Name its stages with model.stages, or use model.head_type=pooled."
        )
    taps = _earlier(ends, head.earlier_stages)
    if not head.takes_pooled:
        pieces = sorted((m for own in layout.stages for m in own.modules), key=probe.calls.index)
        return head(kind, taps, pieces[pieces.index(taps[-1].module) :])
    if not head_gives_logits(module, probe):
        raise UserError(f"model.head_type={kind} needs a model that ends in a linear layer.")
    if head.takes_last_map:
        taps.append([end.output for end in ends if end.positions > 1][-1])
    width = module.get_parameter(f"{probe.head[-1]}.weight").shape[1]
    return head(kind, taps, list(probe.head), width)


def _earlier(ends: list[_End], most: int) -> list[Tap]:
    """The ends of so many resolutions before the last, or at one resolution the later half's."""
    last_at = {end.positions: at for at, end in enumerate(ends) if end.positions > 1}
    wanted = list(last_at.values())[-most - 1 : -1]
    if len(last_at) <= 2:
        wanted = [len(ends) * quarter // 4 for quarter in (2, 3)]
    free, chosen = {at: end.tap for at, end in enumerate(ends) if end.tap}, {}
    for place in wanted[::-1][: min(most, len(free))]:
        nearest = min(free, key=lambda at: abs(at - place))
        chosen[nearest] = free.pop(nearest)
    return [chosen[at] for at in sorted(chosen)]


def _stage_ends(probe: Probe, layout: Layout) -> list[_End]:
    body = [sorted(stage.modules, key=probe.calls.index) for stage in layout.stages[:-1]]
    image, ends = probe.images.shape[2:], []
    for names, following in zip(body, [*body[1:], None], strict=False):
        if len(given := probe.shapes[names[-1]][1]) in (3, 4):
            axis, tap = _channel_axis(given, image), following and _tap(following[0], probe)
            output = Tap(names[-1], given[axis], axis, is_output=True)
            ends.append(_End(math.prod(given[1:]) // given[axis], tap or None, output))
    return ends


def _tap(module: str, probe: Probe) -> Tap | None:
    if len(taken := probe.shapes[module][0]) not in (3, 4):
        return None
    axis = _channel_axis(taken, probe.images.shape[2:])
    return Tap(module, taken[axis], axis)


def _channel_axis(shape: Shape, image: Shape) -> int:
    """Tokens have their channels last. A map's rows and columns have the image's proportions."""

    def distortion(rows: int, columns: int) -> float:
        return abs(math.log(rows / columns * image[1] / image[0]))

    return -1 if len(shape) == 3 or distortion(*shape[1:3]) < distortion(*shape[2:]) else 1


# Tell the user why stored weights do not fit a model.


def converting(config: ModelConfig, blueprint: Blueprint) -> AbstractContextManager[None]:
    """A library's conversion can fail in any way on foreign weights."""
    problem = f"{config.weights or 'The published file'} does not fit {blueprint.architecture.name}"
    machine = OSError, MemoryError, torch.OutOfMemoryError
    return as_user_error(problem, Exception, advice=_size_advice(blueprint), unless=machine)


def _size_advice(blueprint: Blueprint) -> str:
    height, width = blueprint.own_size
    if blueprint.preprocessing.input_size == (height, width):
        return ""
    size = height if height == width else f"[{height},{width}]"
    return f"Some models take only the size that they were trained at: try data.image_size={size}."


def check_fit(fit: Fit, config: ModelConfig, blueprint: Blueprint, origin: Origin) -> list[str]:
    """Raises, or returns warnings."""
    problems = []
    if absent := fit.missing + fit.other_shape:
        problems.append(
            "These are missing or have another shape, and would start at random:"
            + listing(absent, 5)
        )
    if fit.left_over:
        problems.append(
            f"The model has no place for these weights:{listing(fit.left_over, 5)}\n"
            "If they may be dropped, name them in model.ignore_weights."
        )
    # Arguments that change a named model, such as its depth, ask for the difference. And some
    # published models leave out a part of their file by design.
    is_meant = config.args or not (origin.folder or fit.missing)
    if not problems or (is_meant and not config.weights and not fit.other_shape):
        return [f"Not all of the pretrained weights fit. {problem}" for problem in problems]
    name = blueprint.architecture.name
    if fit.other_shape and (advice := _size_advice(blueprint)):
        problems.append(advice)
    if (held := origin.architecture) not in (None, name):
        problems.append(f"The model folder holds a {held}; name it with model.name=.")
    raise UserError(f"The weights do not fit {name}. " + "\n".join(problems))


# From the `model` keys to a backbone: pretrained weights under a new head.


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


def new_backbone(config: Config, classes: Sequence[str], download: bool = True) -> Backbone:
    """The backbone that a run with this config starts from."""
    seed_everything(config.seed, torch.device("cpu"))  # for the new head
    return build_backbone(
        config.model,
        classes,
        config.data.image_size,
        Path(config.cache.dir).expanduser(),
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
