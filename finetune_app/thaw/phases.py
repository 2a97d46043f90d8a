"""Resolve the configured phases against one model."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from finetune_app.config import PhaseConfig, ThawConfig
from finetune_app.models.stages import Stage
from finetune_app.runtime.errors import UserError
from finetune_app.thaw.fts_file import read_fts_schedule
from finetune_app.thaw.selectors import select_parameters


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
