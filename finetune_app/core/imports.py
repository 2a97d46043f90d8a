"""Look up the class or function that a `_target_` names, and tell whose code that would run."""

import inspect
import os
import pkgutil
import re
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from finetune_app.core.errors import UserError


def import_target(target: str) -> Callable[..., Any]:
    # Only when needed: on the path, a file in the current folder answers any optional import.
    package = re.split("[.:]", target)[0]
    if not PathFinder.find_spec(package) and PathFinder.find_spec(package, [os.getcwd()]):
        sys.path.append(os.getcwd())
    try:
        found: Callable[..., Any] = pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"Cannot import _target_ '{target}': {error}. Your own code must be installed or on "
            "PYTHONPATH."
        ) from error
    return found


def needs_trust(
    target: str, kind: str, foreign: Sequence[Path], own_functions: bool = False
) -> bool:
    """Whether a stored name could run a stranger's code, or any function on their arguments.

    Nothing in the `foreign` folders is imported to find out. A subclass of `kind` from elsewhere is
    harmless, and with `own_functions` so is a function that no installed library brings.
    """
    for file in _files_imported(target):
        if not _is_installed(file) and any(file.is_relative_to(f.resolve()) for f in foreign):
            return True
    found = import_target(target)
    if isinstance(found, type) and issubclass(found, pkgutil.resolve_name(kind)):
        return False
    is_own = inspect.isfunction(found) and Path(found.__code__.co_filename).is_file()
    return not (own_functions and is_own and not _is_installed(Path(inspect.getfile(found))))


def _files_imported(target: str) -> Iterator[Path]:
    places = [*sys.path, os.getcwd()]
    for name in re.split("[.:]", target):
        if not (spec := PathFinder.find_spec(name, places)):
            return
        if spec.origin:
            yield Path(spec.origin).resolve()
        places = list(spec.submodule_search_locations or ())


def _is_installed(file: Path) -> bool:
    roots = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    return any(file.resolve().is_relative_to(Path(root).resolve()) for root in roots)
