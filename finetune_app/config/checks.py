"""Hold a config to the limits beside its fields, and to each section's own `check`."""

from dataclasses import fields, is_dataclass
from typing import Any

from finetune_app.config.fields import NOT_NEGATIVE, Limit, auto_or
from finetune_app.config.schema import Config
from finetune_app.runtime.errors import UserError


def check_config(config: Config) -> None:
    _check_value("optim.lr", config.optim.get("lr"), auto_or(NOT_NEGATIVE))
    _check_section(config, "")


def _check_section(section: Any, prefix: str) -> None:
    for field in fields(section):
        key, value = prefix + field.name, getattr(section, field.name)
        _check_value(key, value, field.metadata.get("limit"))
        if is_dataclass(value):
            _check_section(value, f"{key}.")
        elif isinstance(value, list):
            for index, item in enumerate(value):
                if is_dataclass(item):
                    _check_section(item, f"{key}.{index}.")
    if hasattr(section, "check"):
        section.check()


def _check_value(key: str, value: Any, limit: Limit | None) -> None:
    if limit and value is not None and not limit.holds(value):
        found = f"the text {value!r}" if isinstance(value, str) else value
        raise UserError(f"{key} must be {limit.wanted}, not {found}.")
