"""Quote the overrides that hold paths and names, which Hydra's grammar would refuse or misread."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import fields
from itertools import accumulate

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from finetune_app.config import Config
from finetune_app.runtime.errors import UserError

PATH_KEYS = (
    *("run.dir", "cache.dir", "model.weights", "thaw.file"),
    *("distill.teacher", "distill.unlabelled"),
    *("data.root", "data.labels", "data.validation_labels", "data.test_labels"),
)
_TEXT_KEYS = {
    *PATH_KEYS,
    *("data.file_column", "data.label_column", "data.split_column", "data.group_column"),
    *("data.group_pattern", "data.label_separator"),
    *("data.more_labels", "tracker.project", "tracker.group"),
}
_LIST_KEYS = {"data.exclude", "data.ignore_labels", "data.label_column", "data.more_labels"}
# A list whose items have no quotes of their own. A glob among them may hold brackets.
_PLAIN_LIST = re.compile(r"""\[(?!\s*['"])((?:(?!,\s*['"])[^][]|\[[^][]*\])+)\]""")
_DEEPEST = 16
# In a path, `${` opens an interpolation only before a resolver or a config key. `${HOME}` is text.
_SECTIONS = "|".join(field.name for field in fields(Config))
_PLAIN_BRACE = re.compile(rf"(?<!\\)\$\{{(?!\w*[.:]|(?:{_SECTIONS})\}})")
_COMMA_OUTSIDE_BRACES = re.compile(r",(?![^{]*\})")


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def quote_overrides(arguments: Sequence[str]) -> list[str]:
    sweeping = not {"-m", "--multirun"}.isdisjoint(arguments)
    return [_quote(argument, sweeping) for argument in arguments]


def _quote(argument: str, sweeping: bool) -> str:
    key, is_override, value = argument.partition("=")
    if not is_override or key.startswith("-"):
        return argument
    _refuse_deep_nesting(key, value)
    name = key.lstrip("+")
    is_list = name in _LIST_KEYS and value.startswith("[")
    if is_list and (items := _PLAIN_LIST.fullmatch(value)):
        texts = (item.strip() for item in _COMMA_OUTSIDE_BRACES.split(items[1]))
        return f"{key}=[{','.join(map(quoted, texts))}]"
    if name in _TEXT_KEYS and value != "null" and not is_list:
        exists = os.path.lexists(os.path.expanduser(value))
        if exists or not value.startswith(("'", '"')):
            text = _PLAIN_BRACE.sub(r"\\${", value)
            is_sweep = sweeping and key != "run.dir" and not exists and value != ","
            choices = _COMMA_OUTSIDE_BRACES.split(text) if is_sweep else [text]
            return f"{key}=" + ",".join(map(quoted, choices))
    try:
        OverridesParser.create().parse_overrides([argument])
    except HydraException:
        spelling = f"{key}={QuotedString(value, Quote.double).with_quotes()}"
        raise UserError(
            f"Hydra cannot read the override {argument}\nIf its value is text, write: "
            f"{shlex.quote(spelling)}"
        ) from None
    return argument


def _refuse_deep_nesting(key: str, value: str) -> None:
    """Hydra's parser takes minutes over such a value, and then overflows the stack."""
    depths = accumulate((c in "[{(") - (c in "]})") for c in value)
    if max(key.count("."), *depths, 0) > _DEEPEST:
        raise UserError(f"The override of {key[:60]} is nested more than {_DEEPEST} deep.")
