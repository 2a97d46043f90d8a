"""From conf/ and a command's overrides to a checked Config.

Hydra does the composing. Around it, this module quotes the paths and names that its grammar would
refuse or misread, and turns its errors into one short message.
"""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, field, fields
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

from finetune_app.core.config import DEFAULT_MODEL, Config, ModelConfig, flatten
from finetune_app.core.config.fields import literal, section
from finetune_app.core.config.schema import check_config
from finetune_app.core.config.stored import from_settings
from finetune_app.core.errors import UserError, first_line, suggestion

_PACKAGE = Path(__file__).absolute().parents[1]
# Inside the package in a wheel, and beside it in a checkout.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

# For conf/model/default.yaml.
OmegaConf.register_new_resolver(
    "default_model", lambda weights: None if weights else DEFAULT_MODEL, replace=True
)

PATH_KEYS = {
    "run.dir",
    "cache.dir",
    "model.weights",
    "thaw.file",
    "distill.teacher",
    "distill.unlabelled",
    "data.root",
    "data.labels",
    "data.validation_labels",
    "data.test_labels",
    "data.more_labels",
    "data.corrections",
}
# Keys whose value is taken as text, whatever it holds.
_TEXT_KEYS = PATH_KEYS | {
    "data.file_column",
    "data.label_column",
    "data.split_column",
    "data.group_column",
    "data.group_pattern",
    "data.label_pattern",
    "data.label_separator",
    "tracker.project",
    "tracker.group",
}
# Keys that take a list of such texts.
_LIST_KEYS = {
    "data.exclude",
    "data.ignore_labels",
    "data.label_column",
    "data.more_labels",
    "data.corrections",
}
# Sections that pass any key on to the code that they name.
_OPEN_SECTIONS = ("optim.", "model.", "data.args.")

# Hydra's parser takes minutes over a deeply nested value, and then overflows the stack.
_MAX_NESTING = 16
# A list whose items have no quotes of their own. A glob among them may hold brackets.
_UNQUOTED_LIST = re.compile(r"""\[(?!\s*['"])((?:(?!,\s*['"])[^][]|\[[^][]*\])+)\]""")
_SECTIONS = "|".join(top_level.name for top_level in fields(Config))
# In a path, `${` opens an interpolation only before a resolver or a config key. `${HOME}` is text.
_LITERAL_DOLLAR_BRACE = re.compile(rf"(?<!\\)\$\{{(?!\w*[.:]|(?:{_SECTIONS})\}})")
_COMMA_OUTSIDE_BRACES = re.compile(r",(?![^{]*\})")


@section
class _Schema(Config):
    # Untyped while Hydra composes, so that a `_target_` can have its arguments beside it.
    model: dict[str, Any] = field(default_factory=lambda: asdict(ModelConfig()))  # type: ignore[assignment]


ConfigStore.instance().store("schema", _Schema)


def compose(overrides: Sequence[str], config_dir: Path | None = None) -> Config:
    """The defaults with the overrides. `config_dir` holds the user's own config files."""
    arguments = quote_overrides(overrides)
    if config_dir:
        if not config_dir.is_dir():
            raise UserError(f"--config-dir is not a folder: {config_dir}")
        location = quoted(f"file://{config_dir.absolute()}")
        arguments.append(f"hydra.searchpath=[{location}]")
    with explaining_config_errors(), hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        return to_config(hydra.compose("config", arguments))


def compose_over(stored: Config, overrides: Sequence[str]) -> Config:
    """As `compose`, with a run's stored config in the place of the defaults."""
    defaults: list[Any] = ["schema", "_self_"]
    for path in sorted(CONF.iterdir()):
        if path.is_dir() and path.name != "experiment":
            defaults.append({path.name: None})  # empty, unless an override such as engine=ddp
    ConfigStore.instance().store("stored", {"defaults": defaults, **literal(asdict(stored))})
    with explaining_config_errors(), hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        return to_config(hydra.compose("stored", quote_overrides(overrides)))


def backbone_config(model: Path) -> Config | None:
    """For an option of `model=`, or a name as in `search.models`. None for our own model folder."""
    config_file = model / "config.json"
    if config_file.is_file() and b'"format_version"' not in config_file.read_bytes():
        name = str(model.absolute())  # a folder that another library wrote
    elif model.is_absolute() or len(model.parts) > 2 or Path(*model.parts[:1]).exists():
        return None  # even if it is mistyped, a path must not be looked up on a hub
    elif (CONF / "model" / f"{model}.yaml").is_file():
        return compose([f"model={model}"])
    else:
        name = str(model)
    return compose(["model=auto"]).with_values({"search.models": [name]})


def to_config(composed: DictConfig) -> Config:
    with explaining_config_errors():
        settings: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
        settings.pop("format_version", None)  # a run's own config.yaml is a config too
        model = settings["model"]
        if model.get("_target_"):
            # All other keys are its arguments. Sorted, as cache keys depend on their order.
            schema_keys = {model_field.name for model_field in fields(ModelConfig)}
            for key in sorted(model.keys() - schema_keys):
                model["args"][key] = model.pop(key)
        config = from_settings(settings)
    check_config(config)
    return config


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def quote_overrides(arguments: Sequence[str]) -> list[str]:
    """Let the user type paths and names as they are. Flags pass through."""
    is_sweep = "-m" in arguments or "--multirun" in arguments
    return [_quote_override(argument, is_sweep) for argument in arguments]


def _quote_override(argument: str, is_sweep: bool) -> str:
    key, equals_sign, value = argument.partition("=")
    if not equals_sign or key.startswith("-"):
        return argument
    _check_nesting(key, value)

    name = key.lstrip("+")
    if name in _LIST_KEYS and value.startswith("["):
        unquoted_list = _UNQUOTED_LIST.fullmatch(value)
        if unquoted_list:
            items = _COMMA_OUTSIDE_BRACES.split(unquoted_list[1])
            return f"{key}=[" + ",".join(quoted(item.strip()) for item in items) + "]"
    elif name in _TEXT_KEYS and value != "null":
        # A path that exists is meant as it is, even with quotes or commas in its name.
        exists = os.path.lexists(os.path.expanduser(value))
        if exists or not value.startswith(("'", '"')):
            text = _LITERAL_DOLLAR_BRACE.sub(r"\\${", value)
            choices = [text]
            if is_sweep and key != "run.dir" and not exists and value != ",":
                choices = _COMMA_OUTSIDE_BRACES.split(text)
            return f"{key}=" + ",".join(quoted(choice) for choice in choices)

    try:
        OverridesParser.create().parse_overrides([argument])
    except HydraException:
        spelling = f"{key}={QuotedString(value, Quote.double).with_quotes()}"
        raise UserError(
            f"Hydra cannot read the override {argument}\nIf its value is text, write: "
            f"{shlex.quote(spelling)}"
        ) from None
    return argument


def _check_nesting(key: str, value: str) -> None:
    max_depth = key.count(".")
    depth = 0
    for character in value:
        if character in "[{(":
            depth += 1
        elif character in "]})":
            depth -= 1
        max_depth = max(max_depth, depth)
    if max_depth > _MAX_NESTING:
        raise UserError(f"The override of {key[:60]} is nested more than {_MAX_NESTING} deep.")


@contextmanager
def explaining_config_errors() -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        message = f"{first_line(error)}."
        if error.options:
            message += f" Choose from: {', '.join(error.options)}."
        message += " For a config of your own, name its folder with --config-dir."
        raise UserError(message) from error
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(_explain(error)) from error
    except (yaml.YAMLError, UnicodeDecodeError) as error:
        raise UserError(f"A config file is not valid YAML in UTF-8: {error}") from error
    except RecursionError:
        raise UserError("The config is nested too deeply, or refers to itself.") from None


def _explain(error: BaseException) -> str:
    text = str(error)
    cause: BaseException | None = error
    if isinstance(error, HydraException):  # it wraps OmegaConf's error, which knows the key
        cause = error.__cause__ or error.__context__

    if "Could not override 'experiment'" in text:
        return "An experiment is added with a plus sign: +experiment=NAME"
    if "@experiment." in text or getattr(cause, "full_key", None) == "experiment":
        return (
            "An experiment file must start with the line `# @package _global_`. Hydra misses it "
            "after a `---` line or a byte order mark, so remove either."
        )
    if not isinstance(cause, OmegaConfBaseException):
        return text.strip()

    key = str(cause.full_key)
    location = f"'{key}'"
    config_file = re.match(r"In '(.+?)'", text)
    if config_file:
        location += f" in {config_file[1]}"
    if key == "data.decoder":
        return (
            f"The key {location} has been removed: images are always decoded on the host, as the "
            "GPU's decoder could corrupt memory. Delete the key. data.workers sets the decoding "
            "threads."
        )
    if isinstance(cause, AttributeError | KeyError):
        valid_keys = [*flatten(asdict(Config())), "optim.lr", "optim.weight_decay"]
        message = f"Unknown config key {location}. {suggestion(key, valid_keys)}"
        if key.startswith(_OPEN_SECTIONS):
            message += " To pass a new argument, put + before it."
        return message
    return f"Bad value for {location}: {first_line(cause)}"
