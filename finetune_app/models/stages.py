"""Divide any classifier into ordered stages and blocks, and select parts of it by name.

The division follows the model's structure alone. Thawing, wrapping, learning rates and the cuts of
the trunk cache all read it.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import nn

from finetune_app.core.errors import UserError, suggestion

ADAPTER = "lora_adapter"  # the attribute under which a layer holds its adapter
_RESERVED_NAMES = ("stem", "head", "all")  # a schedule gives these a meaning of its own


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


@dataclass(frozen=True)
class Layout:
    """How a model divides into stages, and these into blocks."""

    stages: list[Stage]
    blocks: list[str]  # the repeated parts of the stages, such as `layer1.0`


def parameter_sizes(stages: Sequence[Stage]) -> dict[str, int]:
    """The elements of every parameter, by its name."""
    return {name: size for stage in stages for name, size in stage.parameters.items()}


def find_layout(
    model: nn.Module,
    calls: Sequence[str],
    user_stages: dict[str, list[str]],
    classifiers: Sequence[str],
    fixed: Collection[str],
) -> Layout:
    """`calls` lists the modules that a forward pass runs. `user_stages` may be empty.

    Adapters join the stage of their layer, and have no say in the division.
    """
    tree = _CallTree(model, calls)
    if user_stages:
        modules_of = {stage: _resolve(tree, names) for stage, names in user_stages.items()}
    else:
        modules_of = _group_into_stages(tree, _top_modules(tree), classifiers)

    stage_of = {module: stage for stage, modules in modules_of.items() for module in modules}
    first_stage = next(iter(modules_of))
    parameters_of: dict[str, dict[str, int]] = {stage: {} for stage in modules_of}
    for name, parameter in model.named_parameters():
        enclosing = [stage_of[parent] for parent in lineage(name) if parent in stage_of]
        # What no stage's module holds, such as a class token, goes with the stem.
        stage = enclosing[-1] if enclosing else first_stage
        parameters_of[stage][name] = parameter.numel()

    stages = [
        Stage(
            name,
            tuple(modules_of[name]),
            parameters,
            fixed=frozenset(parameters).intersection(fixed),
            adapters=frozenset(filter(is_adapter, parameters)),
        )
        for name, parameters in parameters_of.items()
    ]
    blocks = [block for module in stage_of for block in _blocks(tree, module)]
    return Layout(stages, blocks)


def select(names: Iterable[str], patterns: Iterable[str], hints: Iterable[str] = ()) -> set[str]:
    """The names that a glob matches, themselves or through a module that holds them.

    `hints` are further words to suggest for a pattern that matches nothing.
    """
    names_under: dict[str, set[str]] = {}
    for name in names:
        for parent in lineage(name):
            names_under.setdefault(parent, set()).add(name)
    selected: set[str] = set()
    for pattern in patterns:
        if pattern in names_under:
            matches = [pattern]
        else:
            matches = [parent for parent in names_under if fnmatchcase(parent, pattern)]
        if not matches:
            nearest = suggestion(pattern, dict.fromkeys([*hints, *names_under]))
            raise UserError(f"'{pattern}' matches no parameter, or module that has any. {nearest}")
        for match in matches:
            selected |= names_under[match]
    return selected


def lineage(name: str) -> list[str]:
    """`a.b.c` -> `a`, `a.b`, `a.b.c`."""
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(1, len(parts) + 1)]


def is_within(name: str, module: str) -> bool:
    return name == module or name.startswith(f"{module}.")


def is_within_any(name: str, modules: Iterable[str]) -> bool:
    return any(is_within(name, module) for module in modules)


def is_adapter(name: str) -> bool:
    return ADAPTER in name.split(".")


class _CallTree:
    """A model's modules as a forward pass runs them, without adapters. The root's name is ""."""

    def __init__(self, model: nn.Module, calls: Sequence[str]) -> None:
        self.module = model.get_submodule
        self.calls = [name for name in calls if not is_adapter(name)]

    def size(self, name: str) -> int:
        """The number of parameter tensors in a module."""
        return sum(not is_adapter(key) for key, _ in self.module(name).named_parameters())

    def children(self, parent: str) -> list[str]:
        """The nearest modules below that run and have parameters. A ModuleList is seen through."""
        below = [name for name in self.calls if name != parent]
        if parent:
            below = [name for name in below if is_within(name, parent)]
        below_set = set(below)
        nearest = [name for name in below if below_set.isdisjoint(lineage(name)[:-1])]
        return [name for name in nearest if self.size(name)]


def _resolve(tree: _CallTree, names: Sequence[str]) -> list[str]:
    """The modules of a user's stage. A container that never runs stands for its children."""
    modules = []
    for name in names:
        running = [name] if name in tree.calls else tree.children(name)
        if not running:
            nearest = suggestion(name, tree.calls)
            raise UserError(f"model.stages: no module '{name}' runs. {nearest}")
        modules += running
    return modules


def _top_modules(tree: _CallTree) -> list[str]:
    """The top-level modules, after opening any container that holds most of the model."""
    modules = tree.children("")
    if not modules:
        raise UserError("The model has no submodule with parameters, so it has no stages.")
    while True:
        largest = max(modules, key=tree.size)
        children = tree.children(largest)
        holds_most = tree.size(largest) * 2 > tree.size("")
        family_size = sum(_family(name) == _family(largest) for name in modules)
        if not children or not holds_most or family_size > 1:
            return modules
        position = modules.index(largest)
        modules[position : position + 1] = children


def _group_into_stages(
    tree: _CallTree, modules: list[str], classifiers: Sequence[str]
) -> dict[str, list[str]]:
    """Each module of the body starts a stage.

    What precedes the body is the stem. What follows it, such as a final norm, joins its last stage.
    """
    head = []
    trunk = []
    for name in modules:
        if name == modules[-1] or any(is_within(layer, name) for layer in classifiers):
            head.append(name)
        else:
            trunk.append(name)

    body = _body_range(tree, trunk)
    stages: dict[str, list[str]] = {}
    current = "stem"
    for index, name in enumerate(trunk):
        is_norm = all(parameter.ndim <= 1 for parameter in tree.module(name).parameters())
        if index > 0 and index in body and not is_norm and name not in _RESERVED_NAMES:
            current = name
        stages.setdefault(current, []).append(name)
    stages["head"] = head
    return stages


def _body_range(tree: _CallTree, trunk: list[str]) -> range:
    """The span of the largest numbered family, or without one the whole trunk."""
    sizes: Counter[str] = Counter()
    for name in trunk:
        if _family(name) != name:
            sizes[_family(name)] += tree.size(name)
    largest = max(sizes, key=lambda family: sizes[family], default=None)
    members = [index for index, name in enumerate(trunk) if _family(name) == largest]
    if len(members) > 1:
        return range(members[0], members[-1] + 1)
    return range(len(trunk))


def _family(name: str) -> str:
    """`layer3` and `layer4` are of one family, and so are `blocks.0` and `blocks.1`."""
    return re.sub(r"\d+[a-z]?$", "#", name)


def _blocks(tree: _CallTree, name: str) -> list[str]:
    """A sequence of composite modules of one type divides into those. Anything else is a block."""
    attributes = dict(tree.module(name).named_children())
    container = name
    if "blocks" in attributes:
        container = f"{name}.blocks"
    elif "layers" in attributes:
        container = f"{name}.layers"
    if isinstance(tree.module(container), nn.Sequential | nn.ModuleList):
        children = tree.children(container)
        types = {type(tree.module(child)) for child in children}
        if len(types) == 1 and all(tree.children(child) for child in children):
            return children
    return [name]
