"""Rebuild a run's request from its folder alone, without running code that the folder names."""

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

_HARMLESS_BASE_CLASSES = ("torch.nn.Module", "torch.optim.Optimizer")
_TRUST_ADVICE = (
    "If you trust it, use finetune-app resume --trust-code, or repeat the command that started it."
)


def run_named_alone(arguments: Sequence[str]) -> Path | None:
    """The existing run that a command names with `run.dir` and only keys that may change."""
    run_dir = None
    for argument in arguments:
        key = key_of(argument)
        if argument.startswith("-") or not may_change(key):
            return None
        if key == "run.dir":
            run_dir = argument.partition("=")[2]
    if run_dir is None:
        return None
    for spelling in (run_dir, run_dir.strip("'\"")):
        folder = RunFolder(Path(os.path.expanduser(spelling)))
        if folder.identity.is_file() and folder.config.is_file():
            return folder.path
    return None


def enter_run(path: Path, overrides: Sequence[str], trust_code: bool = False) -> Config:
    """The stored request with the overrides. Moves to the directory that the run was started in.

    The stored paths, and the module of a `_target_`, are relative to that directory.
    """
    folder = RunFolder(path)
    sweep_jobs = folder.jobs()
    if sweep_jobs:
        raise UserError(
            f"{path} holds a sweep. Resume one of its runs, such as {sweep_jobs[0].path}, or "
            f"repeat the sweep's command with run.dir={path}."
        )
    folder.require_run()
    stored = read_configs(folder).request
    if _has_reached_max_steps(folder, stored) and not stored.data.folds:
        stored = stored.with_values({"run.max_steps": None})  # a resume can only mean to go on
    overrides = [override for override in overrides if key_of(override) != "run.dir"]
    request = compose_over(stored, overrides).with_values({"run.dir": str(path)})

    untrusted_dirs = [path.resolve()]
    start_dir = _starting_directory(folder, Path(stored.run.dir or path))
    if start_dir and not start_dir.samefile("."):
        # The paths that were typed just now are relative to the directory that is being left.
        typed_keys = {"run.dir"} | {key_of(override) for override in overrides}
        request = _with_absolute_paths(request, typed_keys & PATH_KEYS)
        # A run that is not where it was started may have come with the folders around it.
        if str(start_dir.resolve()) != read_record(folder.identity).get("cwd"):
            untrusted_dirs.append(start_dir.resolve())
        os.chdir(start_dir)
    if not trust_code:
        _refuse_code(folder, untrusted_dirs)
    return request


def _has_reached_max_steps(folder: RunFolder, stored: Config) -> bool:
    if not folder.summary.exists():
        return False
    summary = read_record(folder.summary)
    return summary.get("status") == "finished" and summary["steps"] == stored.run.max_steps


def _starting_directory(folder: RunFolder, stored_run_dir: Path) -> Path | None:
    cwd = read_record(folder.identity).get("cwd")
    if cwd and Path(cwd).is_dir():
        return Path(cwd)
    # None is stored, or the project has moved. A relative run.dir still leads back to it.
    if stored_run_dir.is_absolute():
        return None
    parts = Path(os.path.abspath(folder.path)).parts
    depth = len(stored_run_dir.parts)
    if parts[-depth:] != stored_run_dir.parts:
        return None
    return Path(*parts[:-depth])


def _with_absolute_paths(request: Config, keys: set[str]) -> Config:
    def absolute(path: str) -> str:
        return str(Path(path).expanduser().absolute())

    values = flatten(asdict(request))
    changes: dict[str, Any] = {}
    for key in keys:
        value = values.get(key)
        if isinstance(value, list):
            changes[key] = [absolute(path) for path in value]
        elif value:
            changes[key] = absolute(value)
    return request.with_values(changes)


def _refuse_code(folder: RunFolder, untrusted_dirs: Sequence[Path]) -> None:
    for mapping in _nested_dicts(list(_stored_records(folder))):
        custom_model = mapping.get("name") if mapping.get("library") == "custom" else None
        for target in (custom_model, mapping.get("_target_")):
            if target and not _is_harmless(target, untrusted_dirs):
                raise UserError(f"This run calls {target}. {_TRUST_ADVICE}")
        if mapping.get("trust_code"):
            raise UserError(f"This run calls its teacher's code. {_TRUST_ADVICE}")


def _is_harmless(target: str, untrusted_dirs: Sequence[Path]) -> bool:
    for base_class in _HARMLESS_BASE_CLASSES:
        if not needs_trust(target, base_class, untrusted_dirs, allow_user_functions=True):
            return True
    return False


def _stored_records(run: RunFolder) -> Iterator[Any]:
    """Everything that a resume may take a name from: the configs, decisions and starting model."""
    for folder in (run, *run.begun_folds()):
        if folder.config.exists():
            for config in asdict(read_configs(folder)).values():
                del config["data"]["column_kinds"]  # its keys are the names of the user's columns
                yield config
        for path in (folder.decisions, folder.identity, *folder.start.glob("*.json")):
            with suppress(OSError, ValueError):  # what cannot be read names nothing
                yield json.loads(path.read_bytes())
        with suppress(OSError, UserError):
            # Only the recipe, as the summary's other keys include the names of classes.
            yield read_record(folder.summary).get("recipe")


def _nested_dicts(tree: Any) -> Iterator[dict[str, Any]]:
    if isinstance(tree, dict):
        yield tree
        for value in tree.values():
            yield from _nested_dicts(value)
    elif isinstance(tree, list):
        for item in tree:
            yield from _nested_dicts(item)
