"""Write the pages of docs/reference/ that come from the source. A test fails while they are stale.

The keys come from the comments above the config's fields, the commands from the parser, and the
functions from their docstrings.
"""

import argparse
import inspect
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import MISSING, Field, fields, is_dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

import yaml

import finetune_app
from finetune_app.cli.commands import _parser
from finetune_app.cli.compose import CONF
from finetune_app.core.config import Config, PhaseConfig

FOLDER = Path(__file__).parents[1] / "docs" / "reference"
_NOTICE = "<!-- Written by scripts/write_reference.py. Change the source, and run it again. -->"

_KEYS_INTRODUCTION = """\
Choose a group's option with `group=option`, and set a key with `key=value`. The defaults below are
the schema's; groups and experiments change some, and `--cfg job` prints the result. A run chooses
only for keys that you leave open, and keeps a value that you type even where it equals the default.
[Typing overrides](overrides.md) has the syntax."""
_COMMANDS_INTRODUCTION = """\
The commands that take a model need only its folder, and use a GPU if there is one.
[Predictions and exports](predictions.md) describes what they write."""
_PYTHON_INTRODUCTION = """\
These are all of `finetune_app`'s public names. Bad input raises a `ValueError`.
[Data in memory](data.md#data-in-memory) says how arrays and data sets are read, and
[this notebook](../../examples/from_dataframe_to_onnx.ipynb) is a whole example."""


def pages() -> dict[str, str]:
    parts = {
        "keys.md": ["# Config keys", _KEYS_INTRODUCTION, *_groups(), *_sections(Config, "")],
        "commands.md": ["# Commands", _COMMANDS_INTRODUCTION, *_commands()],
        "python.md": ["# Python functions", _PYTHON_INTRODUCTION, *_functions()],
    }
    return {name: "\n\n".join([_NOTICE, *paragraphs]) + "\n" for name, paragraphs in parts.items()}


def _groups() -> list[str]:
    entries = yaml.safe_load((CONF / "config.yaml").read_text())["defaults"]
    defaults = {key: entry[key] for entry in entries if isinstance(entry, dict) for key in entry}
    rows = []
    for group in sorted(path for path in CONF.iterdir() if path.is_dir()):
        options = ", ".join(f"`{option.stem}`" for option in sorted(group.glob("*.yaml")))
        if group.name in defaults:
            rows.append([f"`{group.name}`", f"`{defaults[group.name]}`", options])
        else:
            rows.append([f"`+{group.name}`", "", options])
    return ["## Groups", _table(["Group", "Default", "Options"], rows)]


def _sections(section: Any, prefix: str) -> Iterator[str]:
    """A table of the section's own keys, and then those of the sections in it."""
    lines = inspect.getsource(section).splitlines()
    rows = []
    inner_sections = []
    for member in fields(section):
        default = _default(member)
        if is_dataclass(default):
            inner_sections.append((type(default), f"{prefix}{member.name}."))
            continue
        if member.type == list[PhaseConfig]:
            inner_sections.append((PhaseConfig, f"{prefix}{member.name}.N."))
        meaning = _comment_above(member.name, lines)
        if limit := member.metadata.get("limit"):
            meaning += f" Must be {limit.wanted}."
        spelled = yaml.safe_dump([default], default_flow_style=True, width=1000).strip()[1:-1]
        rows.append([f"`{prefix}{member.name}`", f"`{spelled}`", meaning])

    yield f"## {prefix.removesuffix('.') or 'Top level'}"
    if prefix:
        yield inspect.getdoc(section) or ""
    yield _table(["Key", "Default", "Meaning"], rows)
    for inner, inner_prefix in inner_sections:
        yield from _sections(inner, inner_prefix)


def _default(member: Field[Any]) -> Any:
    return member.default if member.default_factory is MISSING else member.default_factory()


def _comment_above(name: str, lines: Sequence[str]) -> str:
    position = next(index for index, line in enumerate(lines) if line.startswith(f"    {name}:"))
    comments = list(takewhile(lambda line: line.startswith("    # "), reversed(lines[:position])))
    if not comments:
        raise ValueError(f"The config field {name} needs a comment above it.")
    return " ".join(line.removeprefix("    # ") for line in reversed(comments))


def _commands() -> Iterator[str]:
    [commands] = (a for a in _parser()._actions if isinstance(a, argparse._SubParsersAction))
    for summary in commands._choices_actions:
        command = commands.choices[summary.dest]
        yield f"## finetune-app {summary.dest}"
        yield f"{_sentence(summary.help)} {command.epilog or ''}".strip()
        rows = [_argument_row(action) for action in command._actions if action.dest != "help"]
        if rows:
            yield _table(["Argument", "Meaning"], rows)


def _argument_row(action: argparse.Action) -> list[str]:
    words = list(action.option_strings)
    if action.choices:
        words.append("{" + ",".join(action.choices) + "}")
    elif action.nargs != 0:
        words.append(str(action.metavar or action.dest.upper()))
    if action.nargs in ("*", "+"):
        words.append("...")
    meaning = _sentence(action.help)
    if action.default:
        meaning += f" Default: `{action.default}`."
    return [f"`{' '.join(words)}`", meaning]


def _sentence(text: str | None) -> str:
    if not text:
        raise ValueError("Every command and argument needs its help.")
    is_name = re.match(r"data\.|auto ", text)
    return f"{text if is_name else text[0].upper() + text[1:]}."


def _functions() -> Iterator[str]:
    for name in finetune_app.__all__:
        function = getattr(finetune_app, name)
        yield f"## {name}"
        yield f"```text\n{_signature(function)}\n```"
        yield inspect.getdoc(function) or ""


def _signature(function: Callable[..., Any]) -> str:
    """Without its types, whose spelling differs between versions of Python."""
    parameters = inspect.signature(function).parameters.values()
    plain = inspect.Signature([item.replace(annotation=item.empty) for item in parameters])
    return textwrap.fill(f"{function.__name__}{plain}", 100, subsequent_indent="    ")


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = []
    for row in (header, *rows):
        lines.append("| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |")
    lines.insert(1, "|---" * len(header) + "|")
    return "\n".join(lines)


if __name__ == "__main__":
    for file_name, page in pages().items():
        (FOLDER / file_name).write_text(page, encoding="utf-8")
