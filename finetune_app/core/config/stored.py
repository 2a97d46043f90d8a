"""A run's request and plan as YAML files, and which changes to its request a resume accepts."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, cast

import yaml
from omegaconf import OmegaConf

from finetune_app.core.config.fields import flatten, literal
from finetune_app.core.config.schema import Config, PhaseConfig, SearchConfig
from finetune_app.core.files import FORMAT_VERSION, write_text
from finetune_app.core.secrets import hidden, is_secret_key

# The keys that a resume may change. Paths are among them where their contents are compared.
_FREE_KEYS = (
    "engine.*",
    "wrap.*",
    "tracker.*",
    "run.*",
    "checkpoint.*",
    "cache.dir",
    "thaw.audit",
    "thaw.file",
    "data.workers",
    "data.root",
    "data.labels",
    "data.validation_labels",
    "data.test_labels",
    "data.more_labels",
    "data.corrections",
    "data.skip_unreadable",
    "train.accumulate",
    "train.log_every_steps",
    "train.max_skipped",
)
_PHASE_KEY = re.compile(r"thaw\.phases\.(\d+)\..+")
_LENGTH_KEY = re.compile(r"thaw\.stretch|thaw\.phases\.\d+\.(steps|min_steps|epochs|until_epoch)")
_LEAST_GAIN = "thaw.least_gain"  # a lower one can only lengthen a run


def from_settings(settings: dict[str, Any]) -> Config:
    """Checks the keys and their types. Text in `settings` is never interpolated."""
    return cast(Config, OmegaConf.to_object(OmegaConf.merge(_schema(), literal(settings))))


@cache
def _schema() -> Any:
    return OmegaConf.structured(Config)


def write_config(path: Path, config: Config) -> None:
    write_text(path, _yaml({"format_version": FORMAT_VERSION, **asdict(config)}))


def write_found_config(
    path: Path, plan: Config, phases: Sequence[PhaseConfig], max_steps: int | None
) -> None:
    """An ordinary Hydra config that trains as this run did, with nothing left to measure."""
    config = replace(
        plan,
        run=replace(plan.run, dir=None, minutes=None, max_steps=max_steps),
        search=SearchConfig(),
        thaw=replace(plan.thaw, planner="fixed", file=None, phases=list(phases)),
    )
    usage = "# To repeat the run: train.py --config-dir THIS_FOLDER --config-name schedule\n"
    write_text(path, usage + _yaml({"defaults": ["config", "_self_"], **literal(asdict(config))}))


def _yaml(settings: dict[str, Any]) -> str:
    return yaml.safe_dump(hidden(settings), sort_keys=False, allow_unicode=True)


def may_change(key: str) -> bool:
    """Whether a resume can take another value for this key, or group. Lengths may only grow."""
    is_length = key == _LEAST_GAIN or bool(_LENGTH_KEY.fullmatch(key))
    return is_length or _is_free(key) or _is_free(f"{key}.") or is_secret_key(key)


class Comparison(NamedTuple):
    differences: list[str]  # that forbid a resume
    is_longer: bool  # whether the schedule has grown


@dataclass(frozen=True)
class StoredConfigs:
    """The request and the plan of a run's latest launch."""

    request: Config
    plan: Config

    def resolved(self) -> dict[str, Any]:
        """The values that the run chose where its request left them open."""
        request = flatten(asdict(self.request))
        plan = flatten(asdict(self.plan))
        return {k: v for k, v in plan.items() if v != request.get(k) and not may_change(k)}

    def compare(self, request: Config, phases_begun: int) -> Comparison:
        before = flatten(asdict(self.request))
        now = flatten(asdict(request))
        resolved = self.resolved()
        differences = []
        is_longer = False
        for key in sorted(before.keys() | now.keys()):
            old = before.get(key)
            new = now.get(key)
            if _is_free(key) or _is_same(key, old, new) or new == resolved.get(key, old):
                continue
            if self._lengthens(key, old, new, phases_begun):
                is_longer = True
            else:
                used = resolved.get(key) if old is None else old
                differences.append(f"{key}: was {used}, is {new}")

        has_other_length = is_longer or request.run.max_steps != self.request.run.max_steps
        if self.request.data.folds and has_other_length:
            # The folds that are done would score another model than the one that ships.
            differences.append("run.max_steps or a phase's length, which all folds must share")
        return Comparison(differences, is_longer)

    def _lengthens(self, key: str, old: Any, new: Any, phases_begun: int) -> bool:
        phase = _PHASE_KEY.fullmatch(key)
        if phase and int(phase[1]) >= len(self.request.thaw.phases):  # an added phase
            return True
        if old is None:
            return False
        if key == _LEAST_GAIN:
            return bool(new is None or new < old)
        is_past = phase is not None and int(phase[1]) < phases_begun - 1
        return bool(_LENGTH_KEY.fullmatch(key) and not is_past and new is not None and new > old)


def _is_free(key: str) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in _FREE_KEYS)


def _is_same(key: str, old: Any, new: Any) -> bool:
    """A secret is stored hidden, so it cannot be compared."""
    if is_secret_key(key) and isinstance(old, str | None) and isinstance(new, str | None):
        return True
    return old in (new, hidden(new))
