"""Divide any classifier into ordered stages and blocks, from its structure alone."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import nn

from finetune_app.core.errors import UserError, suggestion

# Choose parameters by the names of modules or parameters, with globs.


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


# The record that thawing, wrapping, learning rates and cache cuts all read.


@dataclass(frozen=True)
class Stage:
    """One slice of a model. A model's stages run from `stem` to `head`."""

    name: str
    modules: tuple[str, ...]
    parameters: dict[str, int]  # name -> number of elements
    fixed: frozenset[str] = frozenset()  # the model itself set requires_grad=False on these
    adapters: frozenset[str] = frozenset()

    @property
    def base(self) -> frozenset[str]:
        """The parameters that thaw with the stage."""
        return frozenset(self.parameters) - self.fixed - self.adapters


# Divide any classifier into ordered stages and blocks, from its structure alone.


@dataclass(frozen=True)
class Layout:
    """How a model divides into stages, and these into blocks."""

    stages: list[Stage]
    blocks: list[str]  # the repeated parts of the stages, such as `layer1.0`


def find_layout(
    model: nn.Module,
    calls: Sequence[str],
    given: dict[str, list[str]],
    classifiers: Sequence[str] = (),
    fixed: Collection[str] = (),
) -> Layout:
    """`calls` lists the modules that a forward pass runs. `given` is the user's own division.

    Adapters join the stage of their layer, and have no say in the division.
    """
    calls = [name for name in calls if not is_adapter(name)]
    if given:
        groups = {
            stage: [piece for name in names for piece in _given_pieces(model, name, calls)]
            for stage, names in given.items()
        }
    else:
        groups = _group(model, _pieces(model, calls), classifiers)

    stage_of = {module: stage for stage, modules in groups.items() for module in modules}
    sizes: dict[str, dict[str, int]] = {stage: {} for stage in groups}
    for name, parameter in model.named_parameters():
        holders = [stage_of[holder] for holder in lineage(name) if holder in stage_of]
        # What no stage's module holds, such as a class token, goes with the stem.
        sizes[holders[-1] if holders else next(iter(groups))][name] = parameter.numel()
    stages = [
        Stage(
            name,
            tuple(groups[name]),
            parameters,
            fixed=frozenset(parameters).intersection(fixed),
            adapters=frozenset(filter(is_adapter, parameters)),
        )
        for name, parameters in sizes.items()
    ]
    blocks = [block for module in stage_of for block in _blocks(model, module, calls)]
    return Layout(stages, blocks)


def _tensors(model: nn.Module, name: str) -> int:
    return sum(not is_adapter(key) for key, _ in model.get_submodule(name).named_parameters())


def _children(model: nn.Module, parent: str, calls: Sequence[str]) -> list[str]:
    """The nearest modules below that run and have parameters, so a ModuleList is seen through."""
    below = [name for name in calls if name != parent and (not parent or is_within(name, parent))]
    nested = set(below)
    nearest = [name for name in below if nested.isdisjoint(lineage(name)[:-1])]
    return [name for name in nearest if _tensors(model, name)]


def _given_pieces(model: nn.Module, name: str, calls: Sequence[str]) -> list[str]:
    pieces = [name] if name in calls else _children(model, name, calls)
    if not pieces:
        raise UserError(f"model.stages: no module '{name}' runs. {suggestion(name, calls)}")
    return pieces


def _family(name: str) -> str:
    """`layer3` and `layer4` are of one family, and so are `blocks.0` and `blocks.1`."""
    return re.sub(r"\d+[a-z]?$", "#", name)


def _pieces(model: nn.Module, calls: Sequence[str]) -> list[str]:
    """The top-level modules, after opening any container that holds most of the model."""
    pieces = _children(model, "", calls)
    if not pieces:
        raise UserError("The model has no submodule with parameters, so it has no stages.")
    while True:
        largest = max(pieces, key=lambda piece: _tensors(model, piece))
        inside = _children(model, largest, calls)
        dominant = _tensors(model, largest) * 2 > _tensors(model, "")
        alone = [_family(piece) for piece in pieces].count(_family(largest)) == 1
        if not (inside and dominant and alone):
            return pieces
        position = pieces.index(largest)
        pieces[position : position + 1] = inside


def _group(model: nn.Module, pieces: list[str], classifiers: Sequence[str]) -> dict[str, list[str]]:
    head = [p for p in pieces if p == pieces[-1] or any(is_within(c, p) for c in classifiers)]
    trunk = [piece for piece in pieces if piece not in head]
    weight: Counter[str] = Counter()
    for piece in trunk:
        if _family(piece) != piece:
            weight[_family(piece)] += _tensors(model, piece)
    # The heaviest numbered family is the body. What precedes it is the stem, and what follows
    # it, such as a final norm, belongs to its last stage.
    family = max(weight, key=lambda name: weight[name], default=None)
    body = [index for index, piece in enumerate(trunk) if _family(piece) == family]
    first, last = (body[0], body[-1]) if len(body) > 1 else (0, len(trunk))
    groups = {"stem": trunk[:1]} if trunk else {}
    for index, piece in enumerate(trunk[1:], start=1):
        is_norm = all(p.ndim <= 1 for p in model.get_submodule(piece).parameters())
        if first <= index <= last and not is_norm and piece not in ("stem", "head", "all"):
            groups[piece] = []
        groups[list(groups)[-1]].append(piece)
    return groups | {"head": head}


def _blocks(model: nn.Module, name: str, calls: Sequence[str]) -> list[str]:
    module = model.get_submodule(name)
    holders = [key for key in ("blocks", "layers") if key in dict(module.named_children())]
    container = f"{name}.{holders[0]}" if holders else name
    if isinstance(model.get_submodule(container), nn.Sequential | nn.ModuleList):
        inside = _children(model, container, calls)
        alike = len({type(model.get_submodule(child)) for child in inside}) == 1
        if alike and all(_children(model, child, calls) for child in inside):
            return inside
    return [name]
