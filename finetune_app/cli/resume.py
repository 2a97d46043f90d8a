"""The config of a run that is resumed from its folder alone."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from finetune_app.cli.compose import PATH_KEYS, compose_over, key_of
from finetune_app.core.config import Config, flatten
from finetune_app.core.config.stored import may_change
from finetune_app.core.errors import UserError
from finetune_app.core.files import read_record
from finetune_app.core.imports import needs_trust
from finetune_app.core.migrate import read_configs
from finetune_app.core.run_folder import RunFolder

_HARMLESS = "torch.nn.Module", "torch.optim.Optimizer"
_ADVICE = (
    "If you trust it, use finetune-app resume --trust-code, or repeat the command that started it."
)


def run_named_alone(arguments: Sequence[str]) -> Path | None:
    """The existing run that a command names with `run.dir` and only keys that may change."""
    values = {key_of(word): word.partition("=")[2] for word in arguments}
    if "run.dir" not in values or any(word.startswith("-") for word in arguments):
        return None
    if not all(map(may_change, values)):
        return None
    for text in (values["run.dir"], values["run.dir"].strip("'\"")):
        folder = RunFolder(Path(os.path.expanduser(text)))
        if folder.identity.is_file() and folder.config.is_file():
            return folder.path
    return None


def enter_run(path: Path, overrides: Sequence[str], trust_code: bool = False) -> Config:
    """The stored request with the overrides. Moves to the directory that the run was started in.

    The stored paths, and the module of a `_target_`, are relative to that directory.
    """
    folder = RunFolder(path)
    if jobs := folder.jobs():
        raise UserError(
            f"{path} holds a sweep. Resume one of its runs, such as {jobs[0].path}, or repeat the "
            f"sweep's command with run.dir={path}."
        )
    folder.require_run()
    stored = read_configs(folder).request
    summary = read_record(folder.summary) if folder.summary.exists() else {}
    at_limit = summary.get("status") == "finished" and summary["steps"] == stored.run.max_steps
    if at_limit and not stored.data.folds:
        # To resume a run that has reached it can only mean to go on.
        stored = stored.with_values({"run.max_steps": None})
    overrides = [word for word in overrides if key_of(word) != "run.dir"]
    request = compose_over(stored, overrides).with_values({"run.dir": str(path)})

    foreign = [path.resolve()]
    start = _starting_directory(folder, Path(stored.run.dir or path))
    if start and not start.samefile("."):
        values = flatten(asdict(request))
        paths = {*PATH_KEYS, "data.more_labels"}
        typed = filter(values.get, {"run.dir", *map(key_of, overrides)} & paths)
        request = request.with_values({key: _absolute(values[key]) for key in typed})
        # A run that is not where it was started may have come with the folders around it.
        if str(start.resolve()) != read_record(folder.identity).get("cwd"):
            foreign.append(start.resolve())
        os.chdir(start)
    if not trust_code:
        _refuse_code(folder, foreign)
    return request


def _absolute(paths: Any) -> Any:
    if isinstance(paths, list):
        return list(map(_absolute, paths))
    return str(Path(paths).expanduser().absolute())


def _refuse_code(folder: RunFolder, foreign: Sequence[Path]) -> None:
    for part in _mappings(list(_records(folder))):
        built = part.get("name") if part.get("library") == "custom" else None
        for target in filter(None, (built, part.get("_target_"))):
            if all(needs_trust(target, kind, foreign, own_functions=True) for kind in _HARMLESS):
                raise UserError(f"This run calls {target}. {_ADVICE}")
        if part.get("trust_code"):
            raise UserError(f"This run calls its teacher's code. {_ADVICE}")


def _mappings(tree: Any) -> Iterator[dict[str, Any]]:
    if isinstance(tree, dict):
        yield tree
        tree = list(tree.values())
    for branch in tree if isinstance(tree, list) else ():
        yield from _mappings(branch)


def _records(folder: RunFolder) -> Iterator[Any]:
    """Everything that a resume may take a name from: the configs, decisions and starting model."""
    for own in (folder, *folder.begun_folds()):
        if own.config.exists():
            for config in asdict(read_configs(own)).values():
                del config["data"]["column_kinds"]  # its keys are the names of the user's columns
                yield config
        for path in (own.decisions, own.identity, *own.start.glob("*.json")):
            with suppress(OSError, ValueError):  # what cannot be read names nothing
                yield json.loads(path.read_bytes())
        with suppress(OSError, UserError):  # its other keys include the names of classes
            yield read_record(own.summary).get("recipe")


def _starting_directory(folder: RunFolder, stored_dir: Path) -> Path | None:
    """A run that has none stored, or whose project has moved, shows it by its relative run.dir."""
    stored = read_record(folder.identity).get("cwd")
    if stored and Path(stored).is_dir():
        return Path(stored)
    parts, depth = Path(os.path.abspath(folder.path)).parts, len(stored_dir.parts)
    is_below = not stored_dir.is_absolute() and parts[-depth:] == stored_dir.parts
    return Path(*parts[:-depth]) if is_below else None
