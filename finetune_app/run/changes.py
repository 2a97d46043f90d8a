"""Refuse to resume a run whose config or data set has changed, and name what did."""

import re
from dataclasses import asdict
from fnmatch import fnmatchcase
from typing import Any

import yaml
from omegaconf import OmegaConf

from finetune_app.config import Config, flatten
from finetune_app.runtime.errors import UserError, listing
from finetune_app.runtime.files import read_record
from finetune_app.runtime.run_folder import RunFolder
from finetune_app.training.job import Job

# Paths may change where the content behind them is compared.
_SAFE_TO_CHANGE = (
    *("engine.*", "wrap.*", "tracker.*", "run.*", "checkpoint.*", "cache.dir", "thaw.audit"),
    *("data.workers", "data.root", "data.labels", "thaw.file", "data.skip_unreadable"),
    *("train.accumulate", "train.log_every_steps", "train.max_skipped"),
)
_PHASE_KEY = re.compile(r"thaw\.phases\.(\d+)\.(.+)")


def refuse_changes(job: Job, folder: RunFolder, phases_begun: int) -> bool:
    """Returns whether the schedule has become longer."""
    stored = yaml.safe_load(folder.config.read_bytes())
    del stored["format_version"]
    # Through the schema, so that a key added since then counts as its default.
    before = flatten(OmegaConf.to_container(OmegaConf.merge(Config, stored)))
    now = flatten(asdict(job.config))
    differences, longer = [], False
    for key in sorted(before.keys() | now.keys()):
        old, new = before.get(key), now.get(key)
        if old == new or any(fnmatchcase(key, safe) for safe in _SAFE_TO_CHANGE):
            continue
        if _lengthens(key, old, new, phases_begun, len(stored["thaw"]["phases"])):
            longer = True
        else:
            differences.append(f"{key}: was {old}, is {new}")
    if read_record(folder.identity)["schedule_file"] != schedule_file_phases(job):
        differences.append(f"the contents of thaw.file, {job.config.thaw.file}")
    differences += _data_differences(
        read_record(folder.dataset)["images"], job.dataset.fingerprint()
    )
    if differences:
        raise UserError(
            f"{folder.path} holds a run with another config or data set:{listing(differences, 20)}"
            "\nUndo these to resume it, or set another run.dir."
        )
    return longer


def schedule_file_phases(job: Job) -> list[dict[str, Any]]:
    return [asdict(phase.config) for phase in job.schedule.phases if job.config.thaw.file]


def _lengthens(key: str, old: Any, new: Any, phases_begun: int, phases_before: int) -> bool:
    if match := _PHASE_KEY.fullmatch(key):
        index = int(match[1])
        if index >= phases_before:
            return True
        is_length = match[2] in ("steps", "epochs", "until_epoch") and index >= phases_begun - 1
    else:
        is_length = key == "thaw.stretch"
    return is_length and None not in (old, new) and new > old


def _data_differences(before: dict[str, list[str]], now: dict[str, list[str]]) -> list[str]:
    kept = [name for name in now if name in before]
    changes = {
        "added": [name for name in now if name not in before],
        "removed": [name for name in before if name not in now],
        "relabelled": [name for name in kept if before[name][1] != now[name][1]],
        "changed": [name for name in kept if before[name][2] != now[name][2]],
        "in another split": [name for name in kept if before[name][0] != now[name][0]],
    }
    return [
        f"{len(names)} image(s) {what}: {', '.join(names[:3])}{', ...' if len(names) > 3 else ''}"
        for what, names in changes.items()
        if names
    ]
