"""Load libraries quickly, look up what a `_target_` names, and tell whose code that would run."""

import gc
import inspect
import os
import pkgutil
import re
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from finetune_app.core.errors import UserError


@contextmanager
def loading_libraries() -> Iterator[None]:
    """For a command's first imports, of whose time the garbage collector would take a quarter.

    What they made is never looked at again, which also shortens the process's exit.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def import_target(target: str) -> Callable[..., Any]:
    # The current folder joins the path only when the target needs it. Once it is there, any file
    # in it can answer a library's optional import.
    package = re.split("[.:]", target)[0]
    if not PathFinder.find_spec(package) and PathFinder.find_spec(package, [os.getcwd()]):
        sys.path.append(os.getcwd())
    try:
        imported: Callable[..., Any] = pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"Cannot import _target_ '{target}': {error}. Your own code must be installed or on "
            "PYTHONPATH."
        ) from error
    return imported


def needs_trust(
    target: str, kind: str, foreign: Sequence[Path], allow_user_functions: bool = False
) -> bool:
    """Whether a stored name could run a stranger's code, or any function on their arguments.

    Nothing in the `foreign` folders is imported to find out. A subclass of `kind` from elsewhere is
    harmless, and with `allow_user_functions` so is a function that no installed library brings.
    """
    for file in _files_to_import(target):
        is_foreign = any(file.is_relative_to(folder.resolve()) for folder in foreign)
        if is_foreign and not _is_installed(file):
            return True

    imported = import_target(target)
    if isinstance(imported, type) and issubclass(imported, pkgutil.resolve_name(kind)):
        return False
    if allow_user_functions and inspect.isfunction(imported):
        source = Path(imported.__code__.co_filename)
        # The frozen modules of the standard library have no file.
        return not source.is_file() or _is_installed(source)
    return True


def _files_to_import(target: str) -> Iterator[Path]:
    """The files that importing the target would run, found without running them."""
    search_path = [*sys.path, os.getcwd()]
    for name in re.split("[.:]", target):
        spec = PathFinder.find_spec(name, search_path)
        if spec is None:
            return
        if spec.origin:
            yield Path(spec.origin).resolve()
        search_path = list(spec.submodule_search_locations or ())


def _is_installed(file: Path) -> bool:
    roots = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    return any(file.resolve().is_relative_to(Path(root).resolve()) for root in roots)
