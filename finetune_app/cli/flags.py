"""Settings as other programs spell them, such as W&B's agent and SageMaker, turned into Hydra's.

They write `--key=value` or `--key value`, and a value as Python prints it.
"""

import ast
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields

from finetune_app.core.config import Config, flatten

_FIRST_WORDS = {"experiment", "hydra", *(section.name for section in fields(Config))}
# A sweep's nested parameters. In Hydra's own dicts, the keys have no quotes.
_NESTED = re.compile(r"""\{['"][\w.]+['"]:""")


def as_overrides(arguments: Sequence[str]) -> list[str]:
    """Overrides and the command's own flags, such as `--multirun`, stay as they are."""
    overrides = []
    remaining = list(arguments)
    while remaining:
        argument = remaining.pop(0)
        key, equals_sign, value = argument.partition("=")
        if _is_setting_flag(key):
            key = key.removeprefix("--")
            if not equals_sign:
                has_value = remaining and not remaining[0].startswith("--")
                value = remaining.pop(0) if has_value else "true"
            overrides += _spelled_for_hydra("+experiment" if key == "experiment" else key, value)
        elif equals_sign and not key.startswith("-"):
            overrides += _spelled_for_hydra(key, value)
        else:
            overrides.append(argument)
    return overrides


def _is_setting_flag(word: str) -> bool:
    name = word.removeprefix("--").lstrip("+")
    is_dotted = "." in name or "/" in name
    return word.startswith("--") and name != "run" and (is_dotted or name in _FIRST_WORDS)


def _spelled_for_hydra(key: str, value: str) -> list[str]:
    if value == "None":
        return [f"{key}=null"]
    if _NESTED.match(value):
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            settings = flatten({key.lstrip("+"): ast.literal_eval(value)})
            return as_overrides([f"++{name}={item}" for name, item in settings.items()])
    return [f"{key}={value}"]
