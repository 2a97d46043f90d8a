"""Resolve the configured phases against one model and one data set."""

import math
from collections.abc import Sequence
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
    index: int
    name: str
    config: PhaseConfig
    groups: tuple[Group, ...]
    optim: dict[str, Any]

    @property
    def trainable(self) -> list[str]:
        return [name for group in self.groups for name in group.parameters]


def resolve_phases(thaw: ThawConfig, optim: dict[str, Any], stages: Sequence[Stage]) -> list[Phase]:
    configs = thaw.phases
    if thaw.file:
        names = [name for stage in stages for name in stage.parameters]
        configs = read_fts_schedule(Path(thaw.file).expanduser(), names, thaw.max_epochs)

    phases: list[Phase] = []
    thawed_in: dict[str, int] = {}
    for index, config in enumerate(configs):
        name = config.name or f"phase {index}"
        optim = config.optim or optim
        try:
            _check(config, optim)
            thawed_in = dict.fromkeys(select_parameters(config.thaw, stages), index) | thawed_in
            for frozen in select_parameters(config.freeze, stages):
                thawed_in.pop(frozen, None)
            if not thawed_in:
                raise UserError("nothing is trainable in it.")
        except UserError as error:
            raise UserError(f"Thaw phase {index}: {error}") from None

        groups = []
        for depth, stage in enumerate(reversed(stages)):
            depth_factor = math.pow(thaw.depth_decay, depth / max(1, len(stages) - 1))
            for origin in range(index + 1):
                members = tuple(p for p in stage.parameters if thawed_in.get(p) == origin)
                own_lr = configs[origin].lr
                if members:
                    peak = (
                        (optim["lr"] if own_lr is None else own_lr) * config.lr_scale * depth_factor
                    )
                    groups.append(Group(stage.name, origin, members, peak))
        phases.append(Phase(index, name, config, tuple(groups), optim))
    return phases


def _check(config: PhaseConfig, optim: dict[str, Any]) -> None:
    lengths = [config.steps, config.epochs, config.until_epoch]
    if len(lengths) - lengths.count(None) != 1:
        raise UserError(
            "set exactly one of steps, epochs and until_epoch, and the others to null. With "
            "patience, that length is the cap."
        )
    if not optim.get("_target_") or optim.get("lr") is None:
        raise UserError("its optimizer needs both a _target_ and an lr.")
