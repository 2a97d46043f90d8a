"""Read what a run stored, in any format, as today's. No other code knows the earlier formats.

Reading changes no file, but for `drop_rival_folds`. The next launch stores the request and the plan
in today's format.
"""

import shutil
from collections.abc import Iterable
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import yaml
from omegaconf.errors import OmegaConfBaseException

from finetune_app.core.config import Config
from finetune_app.core.config.stored import StoredConfigs, from_settings
from finetune_app.core.errors import UserError, first_line
from finetune_app.core.files import FORMAT_VERSION, read_record
from finetune_app.core.run_folder import RunFolder
from finetune_app.core.secrets import restored

# For each format, the keys that the next one added, where their default would change the run.
_ADDED_AFTER: dict[int, dict[str, Any]] = {
    1: {
        "model.ignore_weights": ["*"],
        "model.thaw_fixed": True,
        "train.select": "accuracy",
        "data.value_range": "full",
    },
    2: {"data.empty_labels": "none", "data.plain_labels": True},
    3: {},
}
_FIT_OF_CROP_MODE = {"center": "crop", "squash": "squash", "border": "pad"}


def read_configs(folder: RunFolder) -> StoredConfigs:
    """Before format 3 only the plan was stored, so it stands for the request too."""
    plan = _read_config(folder.config, folder)
    request = _read_config(folder.request, folder) if folder.request.exists() else plan
    if folder.dataset.exists() and not folder.relations.exists():  # it was split before this key
        plan = plan.with_values({"data.group_look_alikes": False})
    return StoredConfigs(request, plan)


def earlier_sides(folder: RunFolder, training: Iterable[str]) -> dict[str, str]:
    """Each image's split or fold in a run without relations.npz, which today's rules would change.

    `training` names the images that are now given for training. From format 3 on, a resume notices
    those that are new. A large set is not stored image by image, and is divided as it was.
    """
    record = read_record(folder.dataset)
    sides = {name: entry[0] for name, entry in record["images"].items() if len(entry) == 3}
    return dict.fromkeys(training, "train") | sides if sides and _lists_all(folder) else sides


def stored_listing(folder: RunFolder) -> dict[str, str]:
    """Without one, the number of images is known only of a run that used them all."""
    record = read_record(folder.dataset)
    if "listing" in record:
        return dict(record["listing"])
    summary, images = read_record(folder.summary), record["images"].values()
    count = sum(int(entry[3]) if entry[3:] else 1 for entry in images)
    count += sum((summary.get(split) or {}).get("left_out", 0) for split in ("validation", "test"))
    return {"number": str(count)} if _lists_all(folder) else {}


def _lists_all(folder: RunFolder) -> bool:
    """Before format 3, other files counted as images."""
    data = read_configs(folder).plan.data
    is_recent = read_record(folder.dataset)["format_version"] >= 3
    return is_recent and data.fraction == 1 and not data.skip_unreadable


def drop_rival_folds(folder: RunFolder) -> None:
    """Format 3 could have a second model score some folds. Then all train again, on one plan."""
    rival = RunFolder(folder.folds / "rival")
    if not rival.config.exists():
        return
    count = read_configs(folder).plan.data.folds or 0
    for number in range(count, 0, -1):
        folder.fold(number).forget_training()
    shutil.rmtree(rival.path)


def has_first_model(folder: RunFolder) -> bool:
    """Format 3 shipped a head from the search's sample, until training had a model."""
    config = folder.model / "config.json"
    return config.exists() and "is_first_model" in read_record(config)


def drop_first_model(folder: RunFolder) -> None:
    """The next model may be of another library, so none of this one's files may stay."""
    scratch = folder.path / ".first_model"
    shutil.rmtree(scratch, ignore_errors=True)
    if has_first_model(folder):
        shutil.rmtree(folder.model.rename(scratch))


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
    stored = read_record(path)["preprocessing"]
    return {
        "data.image_size": stored["input_size"][-1],
        "data.fit": _FIT_OF_CROP_MODE[stored["crop_mode"]],
        **{f"data.{key}": stored[key] for key in ("mean", "std")},
    }
