"""Configs as YAML files."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import OmegaConf

from finetune_app.config.fields import literal
from finetune_app.config.schema import Config, SearchConfig
from finetune_app.config.thaw import PhaseConfig
from finetune_app.runtime.files import FORMAT_VERSION, write_text
from finetune_app.runtime.secrets import hidden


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
