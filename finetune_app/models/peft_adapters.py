"""Adapters that peft saved: find their base model, and merge them into it."""

import json
import re
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import nn

from finetune_app.core.errors import UserError, as_user_error, listing
from finetune_app.models.mapped import Weights, assign_weights, structural_copy, unmapped
from finetune_app.models.stages import is_within
from finetune_app.models.weights import FILE_NAMES, read_weights

SETTINGS = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")


def adapter_in(path: Path) -> Path | None:
    """The adapter's folder, if `path` is that or its weights."""
    folder = path.parent if path.name in WEIGHT_FILES else path
    return folder if (folder / SETTINGS).is_file() else None


def has_base_weights(folder: Path) -> bool:
    return any((folder / name).is_file() for name in FILE_NAMES)


def base_of(folder: Path) -> str:
    """The folder, or the hub id with any pinned revision, of the model that was adapted."""
    name, _ = _stated_base(folder)
    if name and not Path(name).exists() and (folder.parent / name).is_dir():
        return str(folder.parent / name)
    if not name or (name.startswith(("/", ".")) and not Path(name).is_dir()):
        raise UserError(
            f"The adapter in {folder} is for a model that is not here ({name or 'unnamed'}). Name "
            f"that with model.name=, and the adapter with model.weights={folder}."
        )
    return pinned(name, folder)


def pinned(name: str, folder: Path) -> str:
    """`name`, at the adapter's revision if it is the hub id of the adapter's base."""
    base, revision = _stated_base(folder)
    # timm's names for one repository: hf-hub:timm/NAME, timm/NAME and NAME.
    hub_id = re.sub(r"^hf[-_]hub:", "", base)
    is_base = name in (base, hub_id, f"hf-hub:{hub_id}", hub_id.removeprefix("timm/"))
    if not (revision and is_base) or "@" in name or Path(name).is_dir():
        return name
    return f"{hub_id}@{revision}"


def _stated_base(folder: Path) -> tuple[str, str | None]:
    with as_user_error(f"Cannot read {folder / SETTINGS}", ValueError, AttributeError):
        settings = json.loads((folder / SETTINGS).read_bytes())
        return settings.get("base_model_name_or_path") or "", settings.get("revision")


def merge_adapter(
    module: nn.Module, folder: Path, head: Sequence[str], own_name: Callable[[str], str | None]
) -> None:
    """`own_name` is the module's name for a stored weight, or None for a part that it drops."""
    if not find_spec("peft"):
        raise UserError(f"{folder} holds an adapter, which needs the peft extra: pip install peft")
    from peft import PeftConfig
    from peft.mapping import PEFT_TYPE_TO_PREFIX_MAPPING

    file = next((folder / name for name in WEIGHT_FILES if (folder / name).is_file()), None)
    if not file:
        raise UserError(f"{folder} has none of {', '.join(WEIGHT_FILES)}.")
    misfits = ValueError, LookupError, TypeError, RuntimeError
    with as_user_error(f"Cannot merge the adapter in {folder}", *misfits):
        settings: Any = PeftConfig.from_pretrained(str(folder))
        mark = f".{PEFT_TYPE_TO_PREFIX_MAPPING[settings.peft_type]}"
        added, replaced = _by_own_names(unmapped(read_weights(file)), mark, head, own_name)
        layers = {name.partition(mark)[0] for name in added}
        own = module.state_dict()
        if lost := sorted({*replaced, *(f"{layer}.weight" for layer in layers)} - own.keys()):
            raise UserError(f"The model has no place for the adapter's weights:{listing(lost, 5)}")
        assign_weights(module, own | replaced)
        if layers:
            _merge(module, settings, layers, added)


def _by_own_names(
    stored: Weights, mark: str, head: Sequence[str], own_name: Callable[[str], str | None]
) -> tuple[Weights, Weights]:
    """The adapter's weights, and those of the model that were trained with it. Not the head's."""
    added, replaced = Weights(), Weights()
    for key, tensor in stored.items():
        key = key.removeprefix("base_model.model.").replace(".base_layer.", ".")
        layer, is_added, rest = key.partition(mark)
        name = own_name(f"{layer}.weight" if is_added else key)
        if not name or any(is_within(name, part) for part in head):
            continue
        if is_added:
            added[name.removesuffix(".weight") + mark + rest] = tensor.float()
        else:
            replaced[name] = tensor
    return added, replaced


def _merge(module: nn.Module, settings: Any, layers: set[str], weights: Weights) -> None:
    import peft

    # The weights say which layers are adapted, as the settings may spell their names the old way.
    narrowing = ("layers_to_transform", "layers_pattern", "exclude_modules", "modules_to_save")
    vars(settings).update(dict.fromkeys(narrowing), target_modules=layers, task_type=None)
    for pattern in getattr(settings, "alpha_pattern", None) or ():
        if not any(re.fullmatch(rf"(.*\.)?({pattern})", name) for name in layers):
            raise ValueError(f"no layer fits '{pattern}' in its alpha_pattern.")
    # On a copy, as peft swaps layers and freezes parameters.
    adapted = peft.PeftModel(structural_copy(module), settings)
    named = {f"base_model.model.{name}": tensor for name, tensor in weights.items()}
    report: Any = peft.set_peft_model_state_dict(adapted, named)
    if unused := report.unexpected_keys:
        raise ValueError(f"{unused[0]} fits no layer.")
    assign_weights(module, adapted.merge_and_unload(safe_merge=True).state_dict())
