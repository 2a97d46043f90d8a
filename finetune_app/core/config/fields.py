"""Declare a config key together with its limits."""

import copy
import math
import re
from collections.abc import Callable
from dataclasses import FrozenInstanceError, dataclass, field, replace
from typing import Any, TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass(frozen=True)
class Limit:
    """What a key's value must satisfy, and the words that say so in a message."""

    holds: Callable[[Any], bool]
    wanted: str


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def section(cls: type[T]) -> type[T]:
    """A frozen dataclass. With `frozen=True`, OmegaConf would refuse the overrides too."""

    def set_once(self: object, name: str, value: Any) -> None:
        if name in vars(self):
            raise FrozenInstanceError(f"{name} cannot be set. Use Config.with_values.")
        is_switch = vars(cls)["__dataclass_fields__"][name].metadata.get("limit") is SWITCH
        # Hydra gives YAML's true to a text field as "True".
        object.__setattr__(self, name, str(value).lower() if is_switch else value)

    cls.__setattr__ = set_once  # type: ignore[method-assign, assignment, unused-ignore]
    return dataclass(cls)


def with_value(tree: Any, key: str, value: Any) -> Any:
    """A copy of nested sections, lists and dictionaries, with one dotted key changed."""
    if not key:
        return list(value) if isinstance(value, tuple) else value
    name, _, rest = key.partition(".")
    if isinstance(tree, dict):
        return tree | {name: with_value(tree.get(name, {}), rest, value)}
    if isinstance(tree, list):
        items = list(tree)
        items[int(name)] = with_value(tree[int(name)], rest, value)
        return items
    return replace(tree, **{name: with_value(getattr(tree, name), rest, value)})


def setting(default: Any, limit: Limit | None = None) -> Any:
    """A dataclass field with a limit, which null always passes."""
    metadata = {"limit": limit}
    if isinstance(default, list | dict):
        return field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
    return field(default=default, metadata=metadata)


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def one_of(*choices: str) -> Limit:
    return Limit(lambda value: value in choices, f"one of {', '.join(choices)}")


def between(low: float, high: float) -> Limit:
    return Limit(lambda value: is_number(value) and low <= value <= high, f"from {low} to {high}")


def auto_or(limit: Limit) -> Limit:
    return Limit(lambda value: value == "auto" or limit.holds(value), f"{limit.wanted}, or auto")


POSITIVE = Limit(lambda value: is_number(value) and value > 0, "a number above 0")
NOT_NEGATIVE = Limit(lambda value: is_number(value) and value >= 0, "a number, 0 or above")
SWITCH = one_of("auto", "true", "false")


def flatten(tree: Any, prefix: str = "") -> dict[str, Any]:
    """Nested settings under the dotted keys that users type."""
    if isinstance(tree, list) and tree and isinstance(tree[0], dict):
        tree = dict(enumerate(tree))
    if not isinstance(tree, dict):
        return {prefix.removesuffix("."): tree}
    branches = (flatten(branch, f"{prefix}{key}.") for key, branch in tree.items())
    return {key: value for branch in branches for key, value in branch.items()}


def literal(value: Any) -> Any:
    """Resolved text must not be read as an interpolation a second time."""
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(literal, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
