"""From conf/ and the overrides to a checked Config."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, field, fields
from itertools import accumulate
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from finetune_app.core.config import Config, ModelConfig, flatten
from finetune_app.core.config.fields import literal, section
from finetune_app.core.config.schema import check_config
from finetune_app.core.config.stored import from_settings
from finetune_app.core.errors import UserError, first_line, suggestion

# Quote the overrides that hold paths and names, which Hydra's grammar would refuse or misread.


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


# From conf/ and the overrides to a checked Config.


_PACKAGE = Path(__file__).absolute().parents[1]
# Inside the package in a wheel, and beside it in a checkout.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


@section
class _Schema(Config):
    # Untyped while Hydra composes, so that a `_target_` can have its arguments beside it.
    model: dict[str, Any] = field(default_factory=lambda: asdict(ModelConfig()))  # type: ignore[assignment]


ConfigStore.instance().store("schema", _Schema)


def compose(overrides: Sequence[str], config_dir: Path | None = None) -> Config:
    arguments = quote_overrides(overrides)
    if config_dir:
        if not config_dir.is_dir():
            raise UserError(f"--config-dir is not a folder: {config_dir}")
        location = quoted(f"file://{config_dir.absolute()}")
        arguments.append(f"hydra.searchpath=[{location}]")
    with explaining_config_errors(), hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        return to_config(hydra.compose("config", arguments))


def compose_over(stored: Config, overrides: Sequence[str]) -> Config:
    """A run's stored config in the place of the defaults."""
    groups = sorted(path.name for path in CONF.iterdir() if path.is_dir())
    defaults = ["schema", "_self_", *({group: None} for group in groups if group != "experiment")]
    ConfigStore.instance().store("stored", {"defaults": defaults, **literal(asdict(stored))})
    with explaining_config_errors(), hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        return to_config(hydra.compose("stored", quote_overrides(overrides)))


def to_config(composed: DictConfig) -> Config:
    with explaining_config_errors():
        settings: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
        settings.pop("format_version", None)  # a run's own config.yaml is a config too
        model = settings["model"]
        if model.get("_target_"):
            for key in sorted(model.keys() - {known.name for known in fields(ModelConfig)}):
                model["args"][key] = model.pop(key)
        config = from_settings(settings)
    check_config(config)
    return config


@contextmanager
def explaining_config_errors() -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        options = f" Choose from: {', '.join(error.options)}." if error.options else ""
        raise UserError(f"{first_line(error)}.{options}") from error
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(_explain(error)) from error
    except (yaml.YAMLError, UnicodeDecodeError) as error:
        raise UserError(f"A config file is not valid YAML in UTF-8: {error}") from error
    except RecursionError:
        raise UserError("The config is nested too deeply, or refers to itself.") from None


def _explain(error: BaseException) -> str:
    cause = error.__cause__ or error.__context__ if isinstance(error, HydraException) else error
    if "Could not override 'experiment'" in str(error):
        return "An experiment is added with a plus sign: +experiment=NAME"
    if "@experiment." in str(error) or getattr(cause, "full_key", None) == "experiment":
        return (
            "An experiment file must start with the line `# @package _global_`. Hydra misses it "
            "after a `---` line or a byte order mark, so remove either."
        )
    if not isinstance(cause, OmegaConfBaseException):
        return str(error).strip()
    where = re.match(r"In '(.+?)'", str(error))
    key = f"'{cause.full_key}'" + (f" in {where[1]}" if where else "")
    if cause.full_key == "data.decoder":
        return (
            f"The key {key} has been removed: images are always decoded on the host, as the GPU's "
            "decoder could corrupt memory. Delete the key. data.workers sets the decoding threads."
        )
    if isinstance(cause, AttributeError | KeyError):
        known = [*flatten(asdict(Config())), "optim.lr", "optim.weight_decay"]
        is_free = str(cause.full_key).startswith(("optim.", "model.", "data.args."))
        adding = " To pass a new argument, put + before it." if is_free else ""
        return f"Unknown config key {key}. {suggestion(str(cause.full_key), known)}{adding}"
    return f"Bad value for {key}: {first_line(cause)}"
