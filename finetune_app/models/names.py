"""Choose parameters by the names of modules or parameters, with globs."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from finetune_app.runtime.errors import UserError, suggestion

ADAPTER = "lora_adapter"  # the attribute under which a layer holds its adapter


def is_adapter(name: str) -> bool:
    return ADAPTER in name.split(".")


def lineage(name: str) -> list[str]:
    """`a.b.c` -> `a`, `a.b`, `a.b.c`."""
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(1, len(parts) + 1)]


def is_within(name: str, module: str) -> bool:
    return name == module or name.startswith(f"{module}.")


def select(names: Iterable[str], patterns: Iterable[str], hints: Iterable[str] = ()) -> set[str]:
    """The names that a pattern matches, themselves or through a module that holds them."""
    held: dict[str, set[str]] = {}
    for name in names:
        for holder in lineage(name):
            held.setdefault(holder, set()).add(name)
    chosen: set[str] = set()
    for pattern in patterns:
        holders = [pattern] if pattern in held else [h for h in held if fnmatchcase(h, pattern)]
        if not holders:
            nearest = suggestion(pattern, dict.fromkeys([*hints, *held]))
            raise UserError(f"'{pattern}' matches no parameter, or module that has any. {nearest}")
        chosen.update(*(held[holder] for holder in holders))
    return chosen
