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
from finetune_app.models.stages import is_within_any
from finetune_app.models.weights import FILE_NAMES, first_file, read_weights

SETTINGS = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_PEFT_PREFIX = "base_model.model."  # of every name in a PeftModel

# The module's name for a stored weight, or None for a part that the module drops.
Rename = Callable[[str], str | None]


def adapter_in(path: Path) -> Path | None:
    """The adapter's folder, if `path` is that or its weights."""
    folder = path.parent if path.name in WEIGHT_FILES else path
    return folder if (folder / SETTINGS).is_file() else None


def has_base_weights(folder: Path) -> bool:
    return first_file(folder, FILE_NAMES) is not None


def base_of(folder: Path) -> str:
    """The folder, or the hub id with any pinned revision, of the model that was adapted."""
    name, _ = _base_and_revision(folder)
    if name and not Path(name).exists() and (folder.parent / name).is_dir():
        return str(folder.parent / name)
    is_missing_folder = name.startswith(("/", ".")) and not Path(name).is_dir()
    if not name or is_missing_folder:
        raise UserError(
            f"The adapter in {folder} is for a model that is not here ({name or 'unnamed'}). Name "
            f"that with model.name=, and the adapter with model.weights={folder}."
        )
    return pinned(name, folder)


def pinned(name: str, folder: Path) -> str:
    """`name`, at the adapter's revision if it is the hub id of the adapter's base."""
    base, revision = _base_and_revision(folder)
    # timm's names for one repository: hf-hub:timm/NAME, timm/NAME and NAME.
    hub_id = re.sub(r"^hf[-_]hub:", "", base)
    spellings = (base, hub_id, f"hf-hub:{hub_id}", hub_id.removeprefix("timm/"))
    if revision and name in spellings and "@" not in name and not Path(name).is_dir():
        return f"{hub_id}@{revision}"
    return name


def _base_and_revision(folder: Path) -> tuple[str, str | None]:
    with as_user_error(f"Cannot read {folder / SETTINGS}", ValueError, AttributeError):
        settings = json.loads((folder / SETTINGS).read_bytes())
        return settings.get("base_model_name_or_path") or "", settings.get("revision")


def merge_adapter(module: nn.Module, folder: Path, head: Sequence[str], rename: Rename) -> None:
    """Change the module's weights in place. What the adapter holds for the `head` is left out."""
    if not find_spec("peft"):
        raise UserError(f"{folder} holds an adapter, which needs the peft extra: pip install peft")
    from peft import PeftConfig
    from peft.mapping import PEFT_TYPE_TO_PREFIX_MAPPING

    file = first_file(folder, WEIGHT_FILES)
    if file is None:
        raise UserError(f"{folder} has none of {', '.join(WEIGHT_FILES)}.")
    problem = f"Cannot merge the adapter in {folder}"
    with as_user_error(problem, ValueError, LookupError, TypeError, RuntimeError):
        settings: Any = PeftConfig.from_pretrained(str(folder))
        marker = f".{PEFT_TYPE_TO_PREFIX_MAPPING[settings.peft_type]}"  # such as ".lora_"
        adapter, retrained = _split_weights(unmapped(read_weights(file)), marker, head, rename)
        layers = {name.partition(marker)[0] for name in adapter}

        state = module.state_dict()
        needed = retrained.keys() | {f"{layer}.weight" for layer in layers}
        absent = sorted(needed - state.keys())
        if absent:
            raise UserError(
                f"The model has no place for the adapter's weights:{listing(absent, 5)}"
            )
        assign_weights(module, state | retrained)
        if layers:
            _merge_with_peft(module, settings, layers, adapter)


def _split_weights(
    stored: Weights, marker: str, head: Sequence[str], rename: Rename
) -> tuple[Weights, Weights]:
    """The adapter's weights, and the model's that were trained with it, by the module's names."""
    adapter = {}
    retrained = {}
    for key, tensor in stored.items():
        key = key.removeprefix(_PEFT_PREFIX).replace(".base_layer.", ".")
        layer, is_adapter, suffix = key.partition(marker)
        name = rename(f"{layer}.weight" if is_adapter else key)
        if not name or is_within_any(name, head):
            continue
        if is_adapter:
            adapter[name.removesuffix(".weight") + marker + suffix] = tensor.float()
        else:
            retrained[name] = tensor
    return adapter, retrained


def _merge_with_peft(module: nn.Module, settings: Any, layers: set[str], adapter: Weights) -> None:
    import peft

    # The weights say which layers are adapted, as the settings may spell their names the old way.
    vars(settings).update(
        target_modules=layers,
        layers_to_transform=None,
        layers_pattern=None,
        exclude_modules=None,
        modules_to_save=None,
        task_type=None,
    )
    for pattern in getattr(settings, "alpha_pattern", None) or ():
        if not any(re.fullmatch(rf"(.*\.)?({pattern})", name) for name in layers):
            raise ValueError(f"no layer fits '{pattern}' in its alpha_pattern.")
    # On a copy, as peft swaps layers and freezes parameters.
    adapted = peft.PeftModel(structural_copy(module), settings)
    state = {_PEFT_PREFIX + name: tensor for name, tensor in adapter.items()}
    report: Any = peft.set_peft_model_state_dict(adapted, state)
    if report.unexpected_keys:
        raise ValueError(f"{report.unexpected_keys[0]} fits no layer.")
    assign_weights(module, adapted.merge_and_unload(safe_merge=True).state_dict())
