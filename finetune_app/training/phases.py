"""Resolve the configured phases against one model: which parameters train, and at which rates.

The phases come from `thaw.phases` or from a finetuning-scheduler file, which is read as it is.
"""

import math
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from finetune_app.core.config import PhaseConfig, ThawConfig
from finetune_app.core.errors import UserError, suggestion
from finetune_app.models.stages import ADAPTER, Stage, select

_SHARE_SELECTOR = re.compile(r"(top|bottom):(\d+(?:\.\d+)?)%")
_LORA_SELECTOR = re.compile(r"lora(?::(.+))?")

_FTS_KEYS = ("params", "lr", "max_transition_epoch")
_FTS_DEFAULT_LR = 1e-5  # finetuning-scheduler's `base_max_lr`
_FTS_PATIENCE = 3  # that of its early stopping
_MAX_PREFIXES = 10  # each one costs a match of every pattern against every parameter


@dataclass(frozen=True)
class Group:
    """The parameters of one stage that thawed together, and so share a rate and a warm-up."""

    stage: str
    thawed_in: int  # a phase's index
    parameters: tuple[str, ...]
    peak_lr: float


@dataclass(frozen=True)
class Phase:
    """A phase's config, with the parameters, rates and optimizer that it comes to."""

    index: int
    name: str
    config: PhaseConfig
    groups: tuple[Group, ...]  # from the head down
    optim: dict[str, Any]
    solves: bool = False  # fits the head directly, as its only step
    refits_head: bool = False  # fits one directly for its last validation

    @property
    def trainable(self) -> list[str]:
        return [name for group in self.groups for name in group.parameters]


class _Thaw(NamedTuple):
    """How a trainable parameter came to be so."""

    phase: int
    lr: float | None  # None: the optimizer's


def phase_configs(thaw: ThawConfig, stages: Sequence[Stage]) -> list[PhaseConfig]:
    if not thaw.file:
        return thaw.phases
    names = [name for stage in stages for name in stage.parameters]
    return _read_fts_schedule(Path(thaw.file).expanduser(), names, thaw.max_epochs)


def resolve_phases(
    configs: Sequence[PhaseConfig],
    optim: dict[str, Any],
    stages: Sequence[Stage],
    depth_decay: float = 1.0,
    fittable_head: Collection[str] = (),
) -> list[Phase]:
    """`fittable_head` names the head's parameters, if it can be fitted directly."""
    head = set(fittable_head)
    trainable: dict[str, _Thaw] = {}
    phases = []
    for index, config in enumerate(configs):
        optim = config.optim or optim  # a switch also holds for the later phases
        try:
            _check_phase(config, optim)
            trainable = _trainable_in(index, config, trainable, stages)
            solves = config.solve != "false" and trainable.keys() == head
            if config.solve == "true" and not solves:
                raise UserError(
                    "solve needs a head of one linear layer or a patch head, and all else frozen."
                )
        except UserError as error:
            raise UserError(f"Thaw phase {index}: {error}") from None

        groups = []
        for depth, stage in enumerate(reversed(stages)):
            depth_scale = math.pow(depth_decay, depth / max(1, len(stages) - 1))
            for thaw, names in _thawed_together(stage, trainable):
                lr = optim["lr"] if thaw.lr is None else thaw.lr
                peak_lr = lr * config.lr_scale * depth_scale
                groups.append(Group(stage.name, thaw.phase, tuple(names), peak_lr))

        trains_head = bool(head) and head <= trainable.keys()
        refits_head = config.refit_head and trains_head and not solves
        name = config.name or f"phase {index}"
        phases.append(Phase(index, name, config, tuple(groups), optim, solves, refits_head))
    return phases


def _check_phase(config: PhaseConfig, optim: dict[str, Any]) -> None:
    lengths = (config.steps, config.epochs, config.until_epoch)
    if sum(length is not None for length in lengths) != 1:
        raise UserError(
            "set exactly one of steps, epochs and until_epoch, and the others to null. With "
            "patience, that length is the cap."
        )
    if not optim.get("_target_") or optim.get("lr") is None:
        raise UserError("its optimizer needs both a _target_ and an lr.")


def _trainable_in(
    index: int, config: PhaseConfig, before: dict[str, _Thaw], stages: Sequence[Stage]
) -> dict[str, _Thaw]:
    to_freeze = select_parameters(config.freeze, stages)
    to_thaw = select_parameters(config.thaw, stages) - to_freeze
    trainable = {name: thaw for name, thaw in before.items() if name not in to_freeze}
    newly_thawed = to_thaw - trainable.keys()
    for name in newly_thawed:
        trainable[name] = _Thaw(index, config.lr)
    if not trainable:
        raise UserError("nothing is trainable in it.")
    if not newly_thawed and config.lr is not None:
        # With nothing new to thaw, the rate is meant for what the phase names, or else for all.
        for name in to_thaw or set(trainable):
            trainable[name] = _Thaw(trainable[name].phase, config.lr)
    return trainable


def _thawed_together(stage: Stage, trainable: dict[str, _Thaw]) -> list[tuple[_Thaw, list[str]]]:
    """The stage's trainable parameters by their thaw, the earliest first."""
    names_by_thaw: dict[_Thaw, list[str]] = {}
    for name in stage.parameters:
        if name in trainable:
            names_by_thaw.setdefault(trainable[name], []).append(name)
    return sorted(names_by_thaw.items(), key=lambda item: item[0].phase)


def select_parameters(selectors: Iterable[str], stages: Sequence[Stage]) -> set[str]:
    """A selector is `all`, a stage, a share of the body such as `top:25%`, or a name pattern.

    These mean base weights. `lora:` before any of them means the adapters there instead.
    """
    base = {name for stage in stages for name in stage.base}
    adapters = {name for stage in stages for name in stage.adapters}
    fixed = {name for stage in stages for name in stage.fixed}
    chosen: set[str] = set()
    for selector in selectors:
        if selector in base:  # a shortcut, as a schedule file lists thousands of these
            chosen.add(selector)
            continue
        lora = _LORA_SELECTOR.fullmatch(selector)
        if lora:
            matched = _parameters_within(lora[1] or "all", stages) & adapters
            if not matched:
                raise UserError(f"'{selector}' names no adapter. See model.lora.layers.")
            chosen |= matched
            continue
        matched = _parameters_within(selector, stages)
        chosen |= matched & base
        if ADAPTER in selector:
            chosen |= matched & adapters
        # Where the model itself froze a parameter, only a pattern for its own name overrules it.
        chosen |= {name for name in matched & fixed if fnmatchcase(name, selector)}
    return chosen


def _parameters_within(selector: str, stages: Sequence[Stage]) -> set[str]:
    stages_by_name = {stage.name: [stage] for stage in stages}
    stages_by_name["all"] = list(stages)
    selected = stages_by_name.get(selector) or _share_of_body(selector, stages)
    if selected:
        return {name for stage in selected for name in stage.parameters}
    names = [name for stage in stages for name in stage.parameters]
    return select(names, [selector], hints=stages_by_name)


def _share_of_body(selector: str, stages: Sequence[Stage]) -> Sequence[Stage]:
    """Empty for a selector of another form."""
    match = _SHARE_SELECTOR.fullmatch(selector)
    if not match:
        return []
    percent = float(match[2])
    if not 0 < percent <= 100:
        raise UserError(f"'{selector}' needs a share above 0% and at most 100%.")
    body = stages[1:-1] or stages[:1]  # between the stem and the head, or else the stem
    count = math.ceil(len(body) * percent / 100)
    return body[-count:] if match[1] == "top" else body[:count]


def describe(names: Iterable[str], stages: Sequence[Stage]) -> list[str]:
    """The stages that hold these parameters, marked where they hold others too."""
    chosen = set(names)
    descriptions = []
    for stage in stages:
        in_stage = chosen.intersection(stage.parameters)
        if not in_stage:
            continue
        if in_stage <= stage.adapters:
            descriptions.append(f"{stage.name} (lora)")
        elif in_stage >= stage.base:
            descriptions.append(stage.name)
        else:
            descriptions.append(f"{stage.name} (part)")
    return descriptions


def _read_fts_schedule(path: Path, names: Sequence[str], max_epochs: int) -> list[PhaseConfig]:
    try:
        entries = _fts_entries(yaml.safe_load(path.read_bytes()))
        patterns = [pattern for entry in entries for pattern in entry["params"]]
        prefix = _guess_prefix(patterns, names)
        return [
            _fts_phase(index, entry, names, prefix, max_epochs)
            for index, entry in enumerate(entries)
        ]
    except (yaml.YAMLError, re.error, ValueError, TypeError) as error:
        raise UserError(f"Schedule file {path}: {error}") from None


def _fts_entries(document: Any) -> list[dict[str, Any]]:
    """The file's phases in their order, checked."""
    by_number = {}
    if isinstance(document, dict):
        by_number = {str(key): entry for key, entry in document.items()}
    numbers = [str(index) for index in range(len(by_number))]
    if not by_number or set(by_number) != set(numbers):
        raise ValueError("its keys must be the phase numbers 0, 1, 2 and so on.")

    entries = [by_number[number] for number in numbers]
    for index, entry in enumerate(entries):
        if not isinstance(entry, dict) or not isinstance(entry.get("params"), list):
            raise ValueError(f"phase {index} needs a list of params.")
        unsupported = [str(key) for key in entry if key not in _FTS_KEYS]
        if unsupported:
            raise ValueError(
                f"phase {index} uses {', '.join(unsupported)}, which finetune-app does not "
                f"support. Supported keys: {', '.join(_FTS_KEYS)}."
            )
        for key, value in entry.items():
            if value is None:
                raise ValueError(f"{key} in phase {index} has no value. Give one or delete it.")
        entry["params"] = [str(pattern) for pattern in entry["params"]]
    return entries


def _guess_prefix(patterns: Sequence[str], names: Sequence[str]) -> str:
    """The LightningModule attribute that held the backbone, such as `model.`."""
    candidates = [""]
    for pattern in patterns:
        prefix = ""
        for attribute in re.findall(r"\w+\.", pattern.replace("\\.", ".")):
            prefix += attribute
            if prefix not in candidates and len(candidates) < _MAX_PREFIXES:
                candidates.append(prefix)

    def patterns_matched(prefix: str) -> int:
        return sum(bool(_fts_matches(pattern, names, prefix)) for pattern in patterns)

    return max(candidates, key=patterns_matched)


def _fts_matches(pattern: str, names: Sequence[str], prefix: str) -> list[str]:
    """A pattern is a parameter's exact name, or else a regular expression."""
    exact_name = pattern.removeprefix(prefix)
    if pattern.startswith(prefix) and exact_name in names:
        return [exact_name]
    return [name for name in names if re.match(pattern, prefix + name)]


def _fts_phase(
    index: int, entry: dict[str, Any], names: Sequence[str], prefix: str, max_epochs: int
) -> PhaseConfig:
    thaw = []
    for pattern in entry["params"]:
        matched = _fts_matches(pattern, names, prefix)
        if not matched:
            nearest = suggestion(pattern, [prefix + name for name in names])
            raise ValueError(f"'{pattern}' in phase {index} matches no parameter. {nearest}")
        thaw += matched

    lr = None  # the first phase defaults to the optimizer's
    if "lr" in entry or index > 0:
        lr = float(entry.get("lr", _FTS_DEFAULT_LR))
        if not 0 <= lr < math.inf:
            raise ValueError(f"the lr of phase {index} must be a number, 0 or above.")

    last_epoch = int(entry.get("max_transition_epoch", -1))
    if last_epoch < 0:
        return PhaseConfig(thaw=thaw, lr=lr, patience=_FTS_PATIENCE, epochs=max_epochs)
    return PhaseConfig(thaw=thaw, lr=lr, patience=_FTS_PATIENCE, until_epoch=last_epoch)
