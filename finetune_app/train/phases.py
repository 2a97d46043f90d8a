"""Resolve the configured phases against one model."""

import math
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import yaml

from finetune_app.core.config import PhaseConfig, ThawConfig
from finetune_app.core.errors import UserError, suggestion
from finetune_app.models.stages import ADAPTER, Stage, select

# Turn the words in a phase's `thaw` and `freeze` lists into parameter names.


_SHARE = re.compile(r"(top|bottom):(\d+(?:\.\d+)?)%")
_LORA = re.compile(r"lora(?::(.+))?")


def select_parameters(selectors: Iterable[str], stages: Sequence[Stage]) -> set[str]:
    """A selector is `all`, a stage, a share of the body such as `top:25%`, or a name pattern.

    These mean base weights. `lora:` before any of them means the adapters there instead.
    """
    base = {name for stage in stages for name in stage.base}
    adapters = {name for stage in stages for name in stage.adapters}
    fixed = {name for stage in stages for name in stage.fixed}
    chosen: set[str] = set()
    for selector in selectors:
        if selector in base:  # a schedule file lists thousands of these
            chosen.add(selector)
        elif lora := _LORA.fullmatch(selector):
            found = _within(lora[1] or "all", stages) & adapters
            if not found:
                raise UserError(f"'{selector}' names no adapter. See model.lora.layers.")
            chosen |= found
        else:
            found = _within(selector, stages)
            chosen |= found & (base | adapters if ADAPTER in selector else base)
            # Only a pattern for the parameter's own name overrules the model.
            chosen |= {name for name in found & fixed if fnmatchcase(name, selector)}
    return chosen


def _within(selector: str, stages: Sequence[Stage]) -> set[str]:
    named = {stage.name: [stage] for stage in stages} | {"all": list(stages)}
    if found := named.get(selector) or _share(selector, stages):
        return {name for stage in found for name in stage.parameters}
    return select((name for stage in stages for name in stage.parameters), [selector], hints=named)


def _share(selector: str, stages: Sequence[Stage]) -> Sequence[Stage]:
    match = _SHARE.fullmatch(selector)
    if not match:
        return []
    percent = float(match[2])
    if not 0 < percent <= 100:
        raise UserError(f"'{selector}' needs a share above 0% and at most 100%.")
    body = stages[1:-1] or stages[:1]
    count = math.ceil(len(body) * percent / 100)
    return body[-count:] if match[1] == "top" else body[:count]


def describe(names: Iterable[str], stages: Sequence[Stage]) -> list[str]:
    """The stages that hold these parameters, marked where they hold others too."""
    chosen = set(names)
    described = []
    for stage in stages:
        if inside := chosen.intersection(stage.parameters):
            mark = "" if inside >= stage.base else " (part)"
            described.append(stage.name + (" (lora)" if inside <= stage.adapters else mark))
    return described


# Read a finetuning-scheduler schedule file as it is.


_KEYS = ("params", "lr", "max_transition_epoch")
# finetuning-scheduler's own defaults: `base_max_lr`, and the patience of its early stopping.
_DEFAULT_LR, _PATIENCE = 1e-5, 3


def read_fts_schedule(path: Path, names: Sequence[str], max_epochs: int) -> list[PhaseConfig]:
    try:
        entries = _entries(yaml.safe_load(path.read_bytes()))
        prefix = _prefix([pattern for entry in entries for pattern in entry["params"]], names)
        return [
            _phase(index, entry, names, prefix, max_epochs) for index, entry in enumerate(entries)
        ]
    except (yaml.YAMLError, re.error, ValueError, TypeError) as error:
        raise UserError(f"Schedule file {path}: {error}") from None


def _entries(document: Any) -> list[dict[str, Any]]:
    numbered = {str(key): v for key, v in document.items()} if isinstance(document, dict) else {}
    if not numbered or set(numbered) != {str(index) for index in range(len(numbered))}:
        raise ValueError("its keys must be the phase numbers 0, 1, 2 and so on.")
    entries = [numbered[str(index)] for index in range(len(numbered))]
    for index, entry in enumerate(entries):
        if not isinstance(entry, dict) or not isinstance(entry.get("params"), list):
            raise ValueError(f"phase {index} needs a list of params.")
        if unsupported := [str(key) for key in entry if key not in _KEYS]:
            raise ValueError(
                f"phase {index} uses {', '.join(unsupported)}, which finetune-app does not "
                f"support. Supported keys: {', '.join(_KEYS)}."
            )
        if empty := [key for key, value in entry.items() if value is None]:
            raise ValueError(f"{empty[0]} in phase {index} has no value. Give one or delete it.")
        entry["params"] = [str(pattern) for pattern in entry["params"]]
    return entries


def _matches(pattern: str, names: Sequence[str], prefix: str) -> list[str]:
    if pattern.startswith(prefix) and pattern.removeprefix(prefix) in names:
        return [pattern.removeprefix(prefix)]
    return [name for name in names if re.match(pattern, prefix + name)]


def _prefix(patterns: Sequence[str], names: Sequence[str]) -> str:
    """The LightningModule attribute that held the backbone, such as `model.`."""
    candidates = [""]
    for pattern in patterns:
        attributes = re.findall(r"\w+\.", pattern.replace("\\.", "."))
        candidates += ["".join(attributes[:count]) for count in range(1, len(attributes) + 1)]
    return max(
        list(dict.fromkeys(candidates))[:10],
        key=lambda prefix: sum(bool(_matches(pattern, names, prefix)) for pattern in patterns),
    )


def _phase(
    index: int, entry: dict[str, Any], names: Sequence[str], prefix: str, max_epochs: int
) -> PhaseConfig:
    thaw, lr = [], None
    for pattern in entry["params"]:
        found = _matches(pattern, names, prefix)
        if not found:
            nearest = suggestion(pattern, [prefix + name for name in names])
            raise ValueError(f"'{pattern}' in phase {index} matches no parameter. {nearest}")
        thaw += found
    if "lr" in entry or index > 0:
        lr = float(entry.get("lr", _DEFAULT_LR))
        if not 0 <= lr < float("inf"):
            raise ValueError(f"the lr of phase {index} must be a number, 0 or above.")
    deadline = int(entry.get("max_transition_epoch", -1))
    if deadline < 0:
        return PhaseConfig(thaw=thaw, lr=lr, patience=_PATIENCE, epochs=max_epochs)
    return PhaseConfig(thaw=thaw, lr=lr, patience=_PATIENCE, until_epoch=deadline)


# Resolve the configured phases against one model.


@dataclass(frozen=True)
class Group:
    """The parameters of one stage that thawed together, and so share a rate and a warm-up."""

    stage: str
    thawed_in: int
    parameters: tuple[str, ...]
    peak_lr: float


@dataclass(frozen=True)
class Phase:
    """A phase's config, with the parameters, rates and optimizer that it comes to."""

    index: int
    name: str
    config: PhaseConfig
    groups: tuple[Group, ...]
    optim: dict[str, Any]
    solves: bool = False  # fits the head directly, as its only step
    refits_head: bool = False  # fits one directly for its last validation

    @property
    def trainable(self) -> list[str]:
        return [name for group in self.groups for name in group.parameters]


def phase_configs(thaw: ThawConfig, stages: Sequence[Stage]) -> list[PhaseConfig]:
    if not thaw.file:
        return thaw.phases
    names = [name for stage in stages for name in stage.parameters]
    return read_fts_schedule(Path(thaw.file).expanduser(), names, thaw.max_epochs)


def resolve_phases(
    configs: Sequence[PhaseConfig],
    optim: dict[str, Any],
    stages: Sequence[Stage],
    depth_decay: float = 1.0,
    linear_head: Collection[str] = (),
) -> list[Phase]:
    """`linear_head` names the head's parameters, if it can be fitted directly."""
    phases: list[Phase] = []
    # For each trainable parameter: the phase that thawed it, and the rate that a phase gave it.
    live: dict[str, tuple[int, float | None]] = {}
    for index, config in enumerate(configs):
        optim = config.optim or optim
        try:
            _check(config, optim)
            live = _after(live, index, config, stages)
            solves = config.solve.lower() != "false" and live.keys() == set(linear_head)
            if config.solve.lower() == "true" and not solves:
                raise UserError("solve needs a head of one linear layer, and all else frozen.")
        except UserError as error:
            raise UserError(f"Thaw phase {index}: {error}") from None

        groups = []
        for depth, stage in enumerate(reversed(stages)):
            scale = math.pow(depth_decay, depth / max(1, len(stages) - 1))
            members: dict[tuple[int, float | None], list[str]] = {}
            for name in filter(live.__contains__, stage.parameters):
                members.setdefault(live[name], []).append(name)
            for (origin, lr), names in sorted(members.items(), key=lambda item: item[0][0]):
                peak = (optim["lr"] if lr is None else lr) * config.lr_scale * scale
                groups.append(Group(stage.name, origin, tuple(names), peak))
        name = config.name or f"phase {index}"
        refits = config.refit_head and not solves and set() < set(linear_head) <= live.keys()
        phases.append(Phase(index, name, config, tuple(groups), optim, solves, refits))
    return phases


def _after(
    live: dict[str, tuple[int, float | None]],
    index: int,
    config: PhaseConfig,
    stages: Sequence[Stage],
) -> dict[str, tuple[int, float | None]]:
    frozen = select_parameters(config.freeze, stages)
    named = select_parameters(config.thaw, stages) - frozen
    kept = {name: found for name, found in live.items() if name not in frozen}
    if new := named - kept.keys():
        return kept | dict.fromkeys(new, (index, config.lr))
    if not kept:
        raise UserError("nothing is trainable in it.")
    if config.lr is None:
        return kept
    # With nothing new to thaw, the rate is meant for what the phase names, or else for all.
    return kept | {name: (kept[name][0], config.lr) for name in named or kept}


def _check(config: PhaseConfig, optim: dict[str, Any]) -> None:
    lengths = [config.steps, config.epochs, config.until_epoch]
    if len(lengths) - lengths.count(None) != 1:
        raise UserError(
            "set exactly one of steps, epochs and until_epoch, and the others to null. With "
            "patience, that length is the cap."
        )
    if not optim.get("_target_") or optim.get("lr") is None:
        raise UserError("its optimizer needs both a _target_ and an lr.")
