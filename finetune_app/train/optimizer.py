"""Try a configured optimizer on a toy parameter, before a run depends on it."""

import inspect
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim.sgd import sgd

from finetune_app.core.errors import UserError, first_line
from finetune_app.core.imports import import_target
from finetune_app.engines.engine import Engine
from finetune_app.engines.shards import local
from finetune_app.train.checkpoint import OptimizerState
from finetune_app.train.phases import Phase

# An optimizer whose groups follow the phases, and whose state outlives them.


def create_optimizer(spec: dict[str, Any], groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    kind = import_target(spec["_target_"])
    options = {key: value for key, value in spec.items() if key != "_target_"}
    if kind in (torch.optim.Adam, torch.optim.AdamW) and "foreach" not in options:
        options.setdefault("fused", True)
    optimizer: torch.optim.Optimizer = kind(groups, **options)
    return optimizer


def _is_fused_adam(optimizer: torch.optim.Optimizer) -> bool:
    is_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
    return is_adam and bool(optimizer.defaults["fused"])


def _is_plain_sgd(optimizer: torch.optim.Optimizer) -> bool:
    return type(optimizer) is torch.optim.SGD and not optimizer.defaults["dampening"]


@torch.no_grad()
def _fused_sgd_step(optimizer: torch.optim.Optimizer, skip: torch.Tensor) -> None:
    """SGD(fused=True) refuses FSDP2's tensors, and has random momentum if it skips step 1."""
    for group in optimizer.param_groups:
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        momenta: list[torch.Tensor | None] = [None] * len(parameters)
        for index, parameter in enumerate(parameters if group["momentum"] else []):
            state = optimizer.state[parameter]
            if state.get("momentum_buffer") is None:
                state["momentum_buffer"] = torch.zeros_like(parameter)
            momenta[index] = local(state["momentum_buffer"])
        settings = ("lr", "weight_decay", "momentum", "dampening", "nesterov", "maximize")
        sgd(
            [local(parameter) for parameter in parameters],
            [local(parameter.grad) for parameter in parameters],
            momenta,
            fused=True,
            found_inf=skip,
            **{name: group[name] for name in settings},
        )


class PhasedOptimizer:
    """Norms, biases and the parameters in `no_decay` get no weight decay."""

    def __init__(self, engine: Engine, no_decay: Collection[str] = ()) -> None:
        self._engine, self._no_decay = engine, no_decay
        self._phase: Phase | None = None
        self._optimizer: torch.optim.Optimizer
        self._names: list[str] = []  # in the optimizer's order
        self._owners: list[int] = []  # for each of the optimizer's groups, the phase's group

    def enter(self, phase: Phase) -> None:
        """Parameters that stay trainable keep their state, unless the optimizer changes."""
        if phase is self._phase:
            return
        carried = (
            self.state().parameters if self._phase and self._phase.optim == phase.optim else {}
        )
        decays = (
            "weight_decay" in inspect.signature(import_target(phase.optim["_target_"])).parameters
        )
        groups, self._names, self._owners = [], [], []
        for owner, group in enumerate(phase.groups):
            for exempt in (False, True):
                names = [name for name in group.parameters if self._is_exempt(name) == exempt]
                if names:
                    parameters = [self._engine.shards.by_name[name].parameter for name in names]
                    options = {"weight_decay": 0.0} if exempt and decays else {}
                    groups.append({"params": parameters, **options})
                    self._names += names
                    self._owners.append(owner)
        self._phase, self._optimizer = phase, create_optimizer(phase.optim, groups)
        for name in carried.keys() & self._names:
            self._optimizer.state[self._engine.shards.by_name[name].parameter] = carried[name]

    def _is_exempt(self, name: str) -> bool:
        owner, _, leaf = name.rpartition(".")
        is_vector = len(self._engine.shards.by_name[name].shape) <= 1
        is_norm = isinstance(self._engine.modules[owner], nn.LayerNorm)
        return is_vector or leaf == "bias" or is_norm or name in self._no_decay

    def step(self, rates: Sequence[float], skip: torch.Tensor) -> None:
        """Update the weights, unless `skip` is true.

        On a GPU, the fused kernels of Adam, AdamW and SGD read that flag themselves. For any
        other optimizer the host has to wait for it.
        """
        optimizer: Any = self._optimizer
        for group, owner in zip(optimizer.param_groups, self._owners, strict=True):
            group["lr"] = rates[owner]
        if not skip.is_cpu and _is_fused_adam(optimizer):
            optimizer.found_inf = skip.float()  # as torch's GradScaler tells it
            optimizer.step()
        elif not skip.is_cpu and _is_plain_sgd(optimizer):
            _fused_sgd_step(optimizer, skip.float())
        elif not skip:
            optimizer.step()

    def zero_grad(self) -> None:
        self._optimizer.zero_grad()

    def state(self) -> OptimizerState:
        parameters = {name: self._engine.shards.by_name[name].parameter for name in self._names}
        state = self._optimizer.state
        # Only where this rank holds elements: elsewhere FSDP1 lets the step count go stale.
        held = {name: state[p] for name, p in parameters.items() if p in state and local(p).numel()}
        # Some optimizers keep running values in their groups, beside the settings.
        groups = [
            {key: value for key, value in group.items() if type(value) in (int, float)}
            for group in self._optimizer.param_groups
        ]
        return OptimizerState(held, groups)

    def load(self, state: OptimizerState) -> None:
        stored, known = self._optimizer.state_dict(), state.parameters
        stored["state"] |= {i: known[name] for i, name in enumerate(self._names) if name in known}
        # An earlier release may have grouped a model otherwise, as with two heads.
        if len(state.groups) == len(stored["param_groups"]):
            for group, values in zip(stored["param_groups"], state.groups, strict=True):
                group.update(values)
        self._optimizer.load_state_dict(stored)


# Try a configured optimizer on a toy parameter, before a run depends on it.


def _train_toy(spec: dict[str, Any], pieces: int) -> tuple[torch.Tensor, torch.optim.Optimizer]:
    """More than one piece gives the optimizer flat parts of the matrix, as FSDP would."""

    def cut(whole: torch.Tensor) -> list[torch.Tensor]:
        return [part.clone() for part in (whole.flatten().chunk(pieces) if pieces > 1 else [whole])]

    weights, *gradients = torch.randn(4, 6, 6, generator=torch.Generator().manual_seed(0))
    parameters = [nn.Parameter(part) for part in cut(weights)]
    optimizer = create_optimizer(spec | {"lr": 0.1}, [{"params": parameters}])
    for gradient in gradients:
        for parameter, part in zip(parameters, cut(gradient), strict=True):
            parameter.grad = part
        optimizer.step()
    return torch.cat([parameter.detach().flatten() for parameter in parameters]), optimizer


def check_optimizer(spec: dict[str, Any], sharded: bool) -> None:
    name = spec["_target_"]
    try:
        whole, _ = _train_toy(spec, 1)
    except (TypeError, ValueError, RuntimeError, AttributeError) as error:
        raise UserError(f"Cannot use the optimizer {name}: {first_line(error)}") from error
    try:
        shardable = not sharded or torch.allclose(whole, _train_toy(spec, 3)[0], atol=1e-6)
    except (ValueError, RuntimeError):
        shardable = False
    if not shardable:
        raise UserError(
            f"{name} needs whole parameters, and under FSDP each rank updates only a part of "
            "each. Use engine=ddp, or an element-wise optimizer such as AdamW or SGD."
        )


def state_elements(spec: dict[str, Any]) -> float:
    """How many numbers the optimizer keeps for each trainable one."""
    weights, optimizer = _train_toy(spec, 1)
    values = [value for state in optimizer.state.values() for value in state.values()]
    return sum(v.numel() for v in values if isinstance(v, torch.Tensor) and v.ndim) / len(weights)
