"""Look up the class or function that a `_target_` names."""

import pkgutil
from collections.abc import Callable
from typing import Any

from finetune_app.runtime.errors import UserError


def import_target(target: str) -> Callable[..., Any]:
    try:
        found: Callable[..., Any] = pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"Cannot import _target_ '{target}': {error}. Your own code must be installed or on "
            "PYTHONPATH."
        ) from error
    return found
