"""Read what a run stored, in any format, as today's. No other code knows the earlier formats.

Reading changes no file. The next launch stores the request and the plan in today's format.
"""

from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import yaml
from omegaconf.errors import OmegaConfBaseException

from finetune_app.config import Config
from finetune_app.config.resuming import StoredConfigs
from finetune_app.config.storing import from_settings
from finetune_app.runtime.errors import UserError, first_line
from finetune_app.runtime.files import FORMAT_VERSION, read_record
from finetune_app.runtime.run_folder import RunFolder
from finetune_app.runtime.secrets import restored

# For each format, the keys that the next one added, where their default would change the run.
_ADDED_AFTER: dict[int, dict[str, Any]] = {
    1: {
        "model.ignore_weights": ["*"],
        "model.thaw_fixed": True,
        "train.select": "accuracy",
        "data.value_range": "full",
    },
    2: {"data.empty_labels": "none", "data.plain_labels": True},
}


def read_configs(folder: RunFolder) -> StoredConfigs:
    """Before format 3 only the plan was stored, so it stands for the request too."""
    plan = _read_config(folder.config, folder)
    request = _read_config(folder.request, folder) if folder.request.exists() else plan
    return StoredConfigs(request, plan)


def earlier_splits(folder: RunFolder) -> dict[str, str]:
    """Each image's split in a run of an earlier format, which today's rules might divide anew."""
    record = read_record(folder.dataset)
    is_earlier = record["format_version"] < 3
    return {name: entry[0] for name, entry in record["images"].items()} if is_earlier else {}


def upgraded(record: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's record. Format 1 knew accuracy alone, and stored frozen tensors too."""
    if record["format_version"] == 1:
        progress = record["progress"]
        if best := progress["best"]:
            best["goodness"] = best.pop("accuracy")
        for phase in progress["phases"]:
            phase["score"] = phase["accuracy"]
    return record


def _read_config(path: Path, folder: RunFolder) -> Config:
    try:
        settings = restored(yaml.safe_load(path.read_bytes()))
        if (version := settings.pop("format_version")) > FORMAT_VERSION:
            raise UserError(f"{path} has a newer format version. Upgrade finetune-app.")
        settings["data"].pop("decoder", None)  # removed while format 3 was current
        config = from_settings(_known(settings, Config()) if version < FORMAT_VERSION else settings)
        for earlier in range(version, FORMAT_VERSION):
            config = config.with_values(_ADDED_AFTER[earlier])
        return config.with_values(_preprocessing(folder) if version == 1 else {})
    except (yaml.YAMLError, AttributeError, KeyError, TypeError, OmegaConfBaseException) as error:
        raise UserError(f"{path} is damaged: {first_line(error)}") from error


def _known(settings: Any, section: Any) -> Any:
    """Without the keys that have been removed since."""
    if not is_dataclass(section):
        return settings
    names = (field.name for field in fields(section) if field.name in settings)
    return {name: _known(settings[name], getattr(section, name)) for name in names}


def _preprocessing(folder: RunFolder) -> dict[str, Any]:
    """Format 1 had no keys for this, and stored it with the model alone."""
    if not (path := folder.model / "config.json").exists():
        return {"data.fit": "crop"}
    from finetune_app.data.preprocessing import FITS  # with torch, which --help does without

    stored = read_record(path)["preprocessing"]
    return {
        "data.image_size": stored["input_size"][-1],
        "data.fit": FITS[stored["crop_mode"]],
        **{f"data.{key}": stored[key] for key in ("mean", "std")},
    }
