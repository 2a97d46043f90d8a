"""Read what any release stored as if it had today's format.

Only this module knows earlier formats, with data/migrate.py for their splits. Apart from the
`drop_` functions, it changes no file: the next launch stores everything in today's format.
"""

import shutil
from collections.abc import Iterable
from dataclasses import fields, is_dataclass
from operator import attrgetter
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

Record = dict[str, Any]

# For each format, the keys that the next one added, where their default would change the run.
_ADDED_AFTER: dict[int, Record] = {
    1: {
        "model.ignore_weights": ["*"],
        "model.thaw_fixed": True,
        "train.select": "accuracy",
        "data.value_range": "full",
    },
    2: {"data.empty_labels": "none", "data.plain_labels": True},
    3: {},
}
# Before format 4, a request held these values for keys that were not typed.
_DEFAULTS_BEFORE_4 = {
    "data.batch_size": 32,
    "data.fraction": 1.0,
    "model.name": "resnet18.a1_in1k",
    "train.update_batchnorm": "thawed",
}
_FIT_OF_CROP_MODE = {"center": "crop", "squash": "squash", "border": "pad"}
# What format 1 did not store, as it knew no other choice.
_TASK_OF_FORMAT_1 = {"name": "single_label", "select": "accuracy", "temperature": 1.0}
_SUMMARY_OF_FORMAT_1 = {
    "task": "single_label",
    "select": "accuracy",
    "metrics": ["accuracy", "balanced_accuracy"],
    "out_of_time": False,
}


# Configs


def read_configs(folder: RunFolder, request: Config | None = None) -> StoredConfigs:
    """`request` is that of a launch that wants to resume the run."""
    plan = _read_config(folder.config, folder)
    stored_request = plan  # before format 3, only the plan was stored
    if folder.request.exists():
        stored_request = _read_config(folder.request, folder)
    if "policy" not in yaml.safe_load(folder.config.read_bytes()).get("augment", {}):
        plan = plan.with_values({"augment.policy": "none"})  # it began before this key
    if folder.dataset.exists():
        # A resume keeps this file, so it has the format that the run began in.
        if request and read_record(folder.dataset)["format_version"] < 4:
            stored_request = _with_defaults_as_in(request, stored_request)
        if not folder.relations.exists():  # it was split before this key
            plan = plan.with_values({"data.group_look_alikes": False})
    return StoredConfigs(stored_request, plan)


def _read_config(path: Path, folder: RunFolder) -> Config:
    try:
        settings = restored(yaml.safe_load(path.read_bytes()))
        version = settings.pop("format_version")
        if version > FORMAT_VERSION:
            raise UserError(f"{path} has a newer format version. Upgrade finetune-app.")
        if version < FORMAT_VERSION:
            settings = _without_removed_keys(settings, Config())
        config = from_settings(settings)
        for earlier in range(version, FORMAT_VERSION):
            config = config.with_values(_ADDED_AFTER[earlier])
        if version == 1:
            config = config.with_values(_preprocessing_keys(folder))
        return config
    except (yaml.YAMLError, AttributeError, KeyError, TypeError, OmegaConfBaseException) as error:
        raise UserError(f"{path} is damaged: {first_line(error)}") from error


def _with_defaults_as_in(request: Config, stored: Config) -> Config:
    """Such a run could not tell an unset key from its typed default, so both count as the same."""
    for key, default in _DEFAULTS_BEFORE_4.items():
        before = attrgetter(key)(stored)
        now = attrgetter(key)(request)
        if {before, now} == {None, default}:
            stored = stored.with_values({key: now})
    return stored


def _without_removed_keys(settings: Any, section: Any) -> Any:
    if not is_dataclass(section):
        return settings
    names = [field.name for field in fields(section) if field.name in settings]
    return {name: _without_removed_keys(settings[name], getattr(section, name)) for name in names}


def _preprocessing_keys(folder: RunFolder) -> Record:
    """Format 1 had no keys for this, and stored it with the model alone."""
    path = folder.model / "config.json"
    if not path.exists():
        return {"data.fit": "crop"}
    stored = read_record(path)["preprocessing"]
    return {
        "data.image_size": stored["input_size"][-1],
        "data.fit": _FIT_OF_CROP_MODE[stored["crop_mode"]],
        "data.mean": stored["mean"],
        "data.std": stored["std"],
    }


# The record of the images


def earlier_sides(folder: RunFolder, training: Iterable[str]) -> dict[str, str]:
    """Each image's split or fold in a run without relations.npz, which today's rules would change.

    `training` names the images that are now given for training. From format 3 on, a resume notices
    those that are new. A large set is not stored image by image, and is divided as it was.
    """
    images = read_record(folder.dataset)["images"]
    sides = {name: entry[0] for name, entry in images.items() if len(entry) == 3}
    if sides and _lists_all_images(folder):
        return dict.fromkeys(training, "train") | sides
    return sides


def stored_listing(folder: RunFolder) -> dict[str, str]:
    """Without one, the number of images is known only of a run that used them all."""
    record = read_record(folder.dataset)
    if "listing" in record:
        return dict(record["listing"])
    if not _lists_all_images(folder):
        return {}
    count = 0
    for entry in record["images"].values():  # a whole split's has its size as a fourth field
        count += int(entry[3]) if len(entry) > 3 else 1
    summary = read_record(folder.summary)
    for split in ("validation", "test"):
        count += (summary.get(split) or {}).get("left_out", 0)
    return {"number": str(count)}


def _lists_all_images(folder: RunFolder) -> bool:
    if read_record(folder.dataset)["format_version"] < 3:  # other files counted as images
        return False
    data = read_configs(folder).plan.data
    return data.fraction == 1 and not data.skip_unreadable


# Model folders, checkpoints and results


def upgraded_model_config(config: Record) -> Record:
    """A model folder's config.json."""
    preprocessing = config["preprocessing"]
    if "value_range" not in preprocessing:  # format 1 never padded, and scaled by all 16 bits
        preprocessing = preprocessing | {
            "crop_pct": min(preprocessing["crop_pct"], 1.0),
            "crop_mode": "squash" if preprocessing["crop_mode"] == "squash" else "center",
            "value_range": "full",
        }
    task = config.get("task") or _TASK_OF_FORMAT_1
    return {"license": None} | config | {"preprocessing": preprocessing, "task": task}


def upgraded_checkpoint(record: Record) -> Record:
    if record["format_version"] == 1:  # it knew accuracy alone
        progress = record["progress"]
        if best := progress["best"]:
            best["goodness"] = best.pop("accuracy")
        for phase in progress["phases"]:
            phase["score"] = phase["accuracy"]
    return {"start_checksum": None} | record


def read_summary(folder: RunFolder) -> Record:
    return _SUMMARY_OF_FORMAT_1 | read_record(folder.summary)


def read_mistakes(folder: RunFolder) -> Record:
    return {"split": "validation"} | read_record(folder.mistakes)


def read_fold_summary(fold: RunFolder, has_deadline: bool) -> Record | None:
    """None for a fold that has not finished. In format 3, any deadline counted as shortening it."""
    if not fold.summary.exists():
        return None
    return {"is_shortened": has_deadline} | read_record(fold.summary)


# Files that are no longer written


def has_first_model(folder: RunFolder) -> bool:
    """In format 3, the search shipped a head from its sample until training had a model."""
    config = folder.model / "config.json"
    return config.exists() and "is_first_model" in read_record(config)


def drop_first_model(folder: RunFolder) -> None:
    """The next model may be of another library, so none of this one's files may stay."""
    scratch = folder.path / ".first_model"
    shutil.rmtree(scratch, ignore_errors=True)
    if has_first_model(folder):
        shutil.rmtree(folder.model.rename(scratch))


def drop_rival_folds(folder: RunFolder) -> None:
    """In format 3, a second model could score some folds. Then all train again, on one plan."""
    rival = RunFolder(folder.folds / "rival")
    if rival.config.exists():
        for number in range(read_configs(folder).plan.data.folds or 0, 0, -1):
            folder.fold(number).forget_training()
        shutil.rmtree(rival.path)


def data_of_run(run: RunFolder, model: Path) -> tuple[Config, str] | None:
    """A model folder without a history: the plan of the run around it, and where that started."""
    if not (run.config.is_file() and run.identity.is_file()) or model.resolve() != run.model:
        return None
    return read_configs(run).plan, read_record(run.identity).get("cwd") or ""
