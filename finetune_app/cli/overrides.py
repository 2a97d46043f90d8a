"""Quote the overrides that hold paths and names, which Hydra's grammar would refuse or misread."""

import os
import shlex
from collections.abc import Sequence

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from finetune_app.runtime.errors import UserError

_TEXT_KEYS = {
    *("run.dir", "cache.dir", "model.weights", "thaw.file", "data.root", "data.labels"),
    *("data.file_column", "data.label_column", "data.split_column"),
    *("tracker.project", "tracker.group"),
}


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def quote_overrides(arguments: Sequence[str]) -> list[str]:
    sweeping = not {"-m", "--multirun"}.isdisjoint(arguments)
    return [_quote(argument, sweeping) for argument in arguments]


def _quote(argument: str, sweeping: bool) -> str:
    key, is_override, value = argument.partition("=")
    if not is_override or key.startswith("-"):
        return argument
    if key.lstrip("+") in _TEXT_KEYS and value != "null":
        if os.path.lexists(os.path.expanduser(value)):
            return f"{key}=" + quoted(value.replace("${", "\\${"))
        if not value.startswith(("'", '"')):
            is_sweep = sweeping and key != "run.dir"
            return f"{key}=" + ",".join(map(quoted, value.split(",") if is_sweep else [value]))
    try:
        OverridesParser.create().parse_overrides([argument])
    except HydraException:
        spelling = f"{key}={QuotedString(value, Quote.double).with_quotes()}"
        raise UserError(
            f"Hydra cannot read the override {argument}\nIf its value is text, write: "
            f"{shlex.quote(spelling)}"
        ) from None
    return argument
