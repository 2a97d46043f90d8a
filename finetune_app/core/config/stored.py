"""Which changes to its request a run accepts when it resumes."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import OmegaConf

from finetune_app.core.config.fields import flatten, literal
from finetune_app.core.config.schema import Config, PhaseConfig, SearchConfig
from finetune_app.core.files import FORMAT_VERSION, write_text
from finetune_app.core.secrets import hidden, is_secret_key

# Configs as YAML files.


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
    found = replace(
        plan,
        run=replace(plan.run, dir=None, minutes=None, max_steps=max_steps),
        search=SearchConfig(),
        thaw=replace(plan.thaw, planner="fixed", file=None, phases=list(phases)),
    )
    usage = "# To repeat the run: train.py --config-dir THIS_FOLDER --config-name schedule\n"
    write_text(path, usage + _yaml({"defaults": ["config", "_self_"], **literal(asdict(found))}))


def _yaml(settings: dict[str, Any]) -> str:
    return yaml.safe_dump(hidden(settings), sort_keys=False, allow_unicode=True)


# Which changes to its request a run accepts when it resumes.


# Paths may change where the content behind them is compared.
_FREE = (
    *("engine.*", "wrap.*", "tracker.*", "run.*", "checkpoint.*", "cache.dir", "thaw.audit"),
    *("data.workers", "data.root", "data.labels", "thaw.file", "data.skip_unreadable"),
    *("data.validation_labels", "data.test_labels", "data.more_labels"),
    *("train.accumulate", "train.log_every_steps", "train.max_skipped"),
)
_LENGTH = re.compile(r"thaw\.stretch|thaw\.phases\.(\d+)\.(steps|min_steps|epochs|until_epoch)")
_LEAST_GAIN = "thaw.least_gain"  # a lower one can only lengthen a run
_PHASE = re.compile(r"thaw\.phases\.(\d+)\..+")


def may_change(key: str) -> bool:
    """Whether a resume can take another value for this key, or group. Lengths may only grow."""
    is_length = key == _LEAST_GAIN or bool(_LENGTH.fullmatch(key))
    return _is_free(key) or _is_free(f"{key}.") or is_secret_key(key) or is_length


@dataclass(frozen=True)
class StoredConfigs:
    """The request and the plan of a run's latest launch."""

    request: Config
    plan: Config

    def resolved(self) -> dict[str, Any]:
        """The values that the run chose where its request left them open."""
        request, plan = flatten(asdict(self.request)), flatten(asdict(self.plan))
        return {k: v for k, v in plan.items() if v != request.get(k) and not may_change(k)}

    def compare(self, request: Config, phases_begun: int) -> tuple[list[str], bool]:
        """The differences that forbid a resume, and whether the schedule has become longer."""
        before, now = flatten(asdict(self.request)), flatten(asdict(request))
        resolved, differences, longer = self.resolved(), [], False
        for key in sorted(before.keys() | now.keys()):
            old, new = before.get(key), now.get(key)
            is_secret = is_secret_key(key) and {type(old), type(new)} <= {str, type(None)}
            if (
                new in (old, resolved.get(key, old))
                or is_secret
                or hidden(new) == old
                or _is_free(key)
            ):
                continue
            phase, length = _PHASE.fullmatch(key), _LENGTH.fullmatch(key)
            is_added = phase and int(phase[1]) >= len(self.request.thaw.phases)
            is_ahead = length and int(length[1] or phases_begun) >= phases_begun - 1
            is_lower = key == _LEAST_GAIN and old is not None and (new is None or new < old)
            grows = is_ahead and old is not None and new is not None and new > old
            if is_added or is_lower or grows:
                longer = True
            else:
                differences.append(f"{key}: was {old}, is {new}")
        if self.request.data.folds and (
            longer or request.run.max_steps != self.request.run.max_steps
        ):
            # The folds that are done would score another model than the one that ships.
            differences.append("run.max_steps or a phase's length, which all folds must share")
        return differences, longer


def _is_free(key: str) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in _FREE)
