"""An optimizer whose groups follow the phases, and whose state outlives them."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from finetune_app.engines.engine import Engine
from finetune_app.engines.shards import local
from finetune_app.runtime.imports import import_target
from finetune_app.thaw.phases import Phase

States = dict[str, dict[str, Any]]  # by parameter name


def create_optimizer(spec: dict[str, Any], groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    kind = import_target(spec["_target_"])
    options = {key: value for key, value in spec.items() if key != "_target_"}
    if kind in (torch.optim.Adam, torch.optim.AdamW) and "foreach" not in options:
        options.setdefault("fused", True)
    optimizer: torch.optim.Optimizer = kind(groups, **options)
    return optimizer


class PhasedOptimizer:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._phase: Phase | None = None
        self._optimizer: torch.optim.Optimizer
        self._names: list[str] = []  # in the optimizer's order
        self._owners: list[int] = []  # for each of the optimizer's groups, the phase's group

    def enter(self, phase: Phase) -> None:
        """Parameters that stay trainable keep their state, unless the optimizer changes."""
        if phase is self._phase:
            return
        carried = self.states() if self._phase and self._phase.optim == phase.optim else {}
        decays = (
            "weight_decay" in inspect.signature(import_target(phase.optim["_target_"])).parameters
        )
        groups, self._names, self._owners = [], [], []
        for owner, group in enumerate(phase.groups):
            for exempt in (False, True):
                names = [name for name in group.parameters if self._is_norm_or_bias(name) == exempt]
                if names:
                    parameters = [self._engine.shards.by_name[name].parameter for name in names]
                    options = {"weight_decay": 0.0} if exempt and decays else {}
                    groups.append({"params": parameters, **options})
                    self._names += names
                    self._owners.append(owner)
        self._phase, self._optimizer = phase, create_optimizer(phase.optim, groups)
        for name in carried.keys() & self._names:
            self._optimizer.state[self._engine.shards.by_name[name].parameter] = carried[name]

    def _is_norm_or_bias(self, name: str) -> bool:
        owner, _, leaf = name.rpartition(".")
        is_vector = len(self._engine.shards.by_name[name].shape) <= 1
        return is_vector or leaf == "bias" or isinstance(self._engine.modules[owner], nn.LayerNorm)

    def step(self, rates: Sequence[float]) -> None:
        for group, owner in zip(self._optimizer.param_groups, self._owners, strict=True):
            group["lr"] = rates[owner]
        self._optimizer.step()

    def zero_grad(self) -> None:
        self._optimizer.zero_grad()

    def states(self) -> States:
        """Only where this rank holds elements: elsewhere FSDP1 lets the step count go stale."""
        parameters = {name: self._engine.shards.by_name[name].parameter for name in self._names}
        state = self._optimizer.state
        return {
            name: state[parameter]
            for name, parameter in parameters.items()
            if parameter in state and local(parameter).numel()
        }

    def counters(self) -> list[dict[str, float]]:
        """Some optimizers keep running values in their groups, beside the settings."""
        return [
            {key: value for key, value in group.items() if type(value) in (int, float)}
            for group in self._optimizer.param_groups
        ]

    def load(self, states: States, counters: Sequence[dict[str, float]]) -> None:
        stored = self._optimizer.state_dict()
        stored["state"] |= {i: states[name] for i, name in enumerate(self._names) if name in states}
        for group, values in zip(stored["param_groups"], counters, strict=True):
            group.update(values)
        self._optimizer.load_state_dict(stored)
