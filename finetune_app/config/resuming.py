"""Which config a stored run resumes with, and which changes it refuses."""

import copy
import re
from collections.abc import Sequence
from dataclasses import asdict, fields, is_dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, cast

import yaml

from finetune_app.config.fields import flatten, literal
from finetune_app.config.schema import Config, SearchConfig
from finetune_app.config.thaw import PhaseConfig
from finetune_app.runtime.errors import UserError, first_line
from finetune_app.runtime.files import FORMAT_VERSION, write_text

# Paths may change where the content behind them is compared.
_FREE = (
    *("engine.*", "wrap.*", "tracker.*", "run.*", "checkpoint.*", "cache.dir", "thaw.audit"),
    *("data.workers", "data.root", "data.labels", "thaw.file", "data.skip_unreadable"),
    *("data.validation_labels", "data.test_labels"),
    *("train.accumulate", "train.log_every_steps", "train.max_skipped"),
)
_LENGTH = re.compile(r"thaw\.stretch|thaw\.phases\.(\d+)\.(steps|min_steps|epochs|until_epoch)")
_PHASE = re.compile(r"thaw\.phases\.(\d+)\..+")
# A preset's value in format 1, and today. A run of that format that has the first keeps it.
_CHANGED_PRESETS = {"thaw.phases.1.min_steps": (60, 100)}  # gradual


def may_change(key: str) -> bool:
    """Whether a resume can take another value for this key, or group. Lengths may only grow."""
    return _is_free(key) or _is_free(f"{key}.") or bool(_LENGTH.fullmatch(key))


def write_config(path: Path, config: Config) -> None:
    settings = {"format_version": FORMAT_VERSION, **asdict(config)}
    write_text(path, yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))


def write_found_config(
    path: Path, config: Config, phases: Sequence[PhaseConfig], max_steps: int | None
) -> None:
    """An ordinary Hydra config that trains as this run did, with nothing left to measure."""
    found = replace(
        config,
        run=replace(config.run, dir=None, minutes=None, max_steps=max_steps),
        search=SearchConfig(),
        thaw=replace(config.thaw, planner="fixed", file=None, phases=list(phases)),
    )
    settings = {"defaults": ["config", "_self_"], **literal(asdict(found))}
    usage = "# To repeat the run: train.py --config-dir THIS_FOLDER --config-name schedule\n"
    write_text(path, usage + yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))


def read_stored_config(path: Path) -> Config:
    """A key that is newer than the file gets the value that trains as its release did."""
    # Imported late, so that a run that is built in Python needs no omegaconf until it resumes.
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        stored = yaml.safe_load(path.read_bytes())
        if stored.pop("format_version") > FORMAT_VERSION:
            raise UserError(f"{path} has a newer format version. Upgrade finetune-app.")
        _add_former_values(Config(), stored)
        return cast(Config, OmegaConf.to_object(OmegaConf.merge(Config, literal(stored))))
    except (yaml.YAMLError, AttributeError, KeyError, TypeError, OmegaConfBaseException) as error:
        raise UserError(f"{path} is damaged: {first_line(error)}") from error


def keeping_stored(config: Config, stored: Config) -> Config:
    """`config`, with the stored run's value wherever it leaves the choice to a default."""
    kept = copy.deepcopy(config)
    if config.model.name == "auto":
        kept.model.library = stored.model.library
    if config.search.image_sizes and not config.data.image_size:
        kept.data.image_size = stored.data.image_size
    if config.search.flip and config.augment.flip:
        kept.augment.flip = stored.augment.flip
    _defer(kept, stored, "", _CHANGED_PRESETS if stored.data.is_format_1 else {})
    return kept


def compare(stored: Config, config: Config, phases_begun: int) -> tuple[list[str], bool]:
    """The differences that forbid a resume, and whether the schedule has become longer."""
    before, now = flatten(asdict(stored)), flatten(asdict(config))
    differences, longer = [], False
    for key in sorted(before.keys() | now.keys()):
        old, new = before.get(key), now.get(key)
        if old == new or _is_free(key):
            continue
        phase, length = _PHASE.fullmatch(key), _LENGTH.fullmatch(key)
        is_added = phase and int(phase[1]) >= len(stored.thaw.phases)
        is_ahead = length and int(length[1] or phases_begun) >= phases_begun - 1
        if is_added or (is_ahead and old is not None and new is not None and new > old):
            longer = True
        else:
            differences.append(f"{key}: was {old}, is {new}")
    return differences, longer


def _is_free(key: str) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in _FREE)


def _add_former_values(section: Any, stored: dict[str, Any]) -> None:
    for field in fields(section):
        if is_dataclass(inner := getattr(section, field.name)):
            _add_former_values(inner, stored.setdefault(field.name, {}))
        elif "formerly" in field.metadata:
            stored.setdefault(field.name, field.metadata["formerly"])


def _defer(section: Any, stored: Any, prefix: str, presets: dict[str, tuple[int, int]]) -> None:
    if isinstance(section, list):
        for index, (item, old) in enumerate(zip(section, stored, strict=False)):
            if is_dataclass(item):
                _defer(item, old, f"{prefix}{index}.", presets)
        return
    if isinstance(section, dict):
        section |= {key: stored[key] for key in stored if section.get(key) == "auto"}
        return
    defaults = type(section)()
    for field in fields(section):
        key, value, old = prefix + field.name, *(getattr(s, field.name) for s in (section, stored))
        is_newer_default = value == getattr(defaults, field.name) and (
            "formerly" in field.metadata and old == field.metadata["formerly"]
        )
        is_newer_preset = presets.get(key) == (old, value)
        if is_newer_default or is_newer_preset or (value == "auto" and not _is_free(key)):
            setattr(section, field.name, old)
        elif is_dataclass(value) or (isinstance(value, list | dict) and type(old) is type(value)):
            _defer(value, old, f"{key}.", presets)
