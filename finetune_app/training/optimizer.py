"""An optimizer whose groups follow the phases, and whose state outlives them.

A configured optimizer is also tried on a toy parameter here, before a run depends on it.
"""

import inspect
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim.sgd import sgd

from finetune_app.core.errors import UserError, first_line
from finetune_app.core.imports import import_target
from finetune_app.engines.engine import Engine
from finetune_app.engines.shards import local
from finetune_app.training.checkpoint import OptimizerState
from finetune_app.training.phases import Phase

_ADAMS = (torch.optim.Adam, torch.optim.AdamW)
_SGD_SETTINGS = ("lr", "weight_decay", "momentum", "dampening", "nesterov", "maximize")


class PhasedOptimizer:
    """Norms, biases and the parameters in `no_decay` get no weight decay."""

    def __init__(self, engine: Engine, no_decay: Collection[str] = ()) -> None:
        self._engine = engine
        self._no_decay = no_decay
        self._phase: Phase | None = None
        self._optimizer: torch.optim.Optimizer
        self._parameters: dict[str, nn.Parameter] = {}  # in the optimizer's order
        self._rate_indices: list[int] = []  # for each of the optimizer's groups, the phase's group

    def enter(self, phase: Phase) -> None:
        """Parameters that stay trainable keep their state, unless the optimizer changes."""
        if phase is self._phase:
            return
        carried = {}
        if self._phase and self._phase.optim == phase.optim:
            carried = self.state().parameters

        optimizer_class = import_target(phase.optim["_target_"])
        without_decay = {}
        if "weight_decay" in inspect.signature(optimizer_class).parameters:
            without_decay = {"weight_decay": 0.0}

        # Stages at one rate share a group, as each group costs the host a few calls in every step.
        first_at_rate: dict[tuple[float, int], int] = {}
        members: dict[tuple[int, bool], list[str]] = defaultdict(list)
        for index, group in enumerate(phase.groups):
            rate_index = first_at_rate.setdefault((group.peak_lr, group.thawed_in), index)
            for name in group.parameters:
                members[rate_index, not self._decays(name)].append(name)

        self._parameters = {}
        self._rate_indices = []
        param_groups = []
        for (rate_index, is_exempt), names in sorted(members.items()):
            parameters = {name: self._engine.shards.by_name[name].parameter for name in names}
            options = without_decay if is_exempt else {}
            param_groups.append({"params": list(parameters.values()), **options})
            self._parameters.update(parameters)
            self._rate_indices.append(rate_index)

        self._optimizer = _create_optimizer(phase.optim, param_groups)
        self._phase = phase
        for name, parameter in self._parameters.items():
            if name in carried:
                self._optimizer.state[parameter] = carried[name]

    def step(self, rates: Sequence[float], skip: torch.Tensor) -> None:
        """Update the weights, unless `skip` is true. `rates` has one for each group of the phase.

        On a GPU, the fused kernels of Adam, AdamW and SGD read that flag themselves. For any
        other optimizer the host has to wait for it.
        """
        optimizer: Any = self._optimizer
        for group, index in zip(optimizer.param_groups, self._rate_indices, strict=True):
            group["lr"] = rates[index]
        is_fused_adam = type(optimizer) in _ADAMS and optimizer.defaults["fused"]
        is_plain_sgd = type(optimizer) is torch.optim.SGD and not optimizer.defaults["dampening"]
        if is_fused_adam and not skip.is_cpu:
            optimizer.found_inf = skip.float()  # as torch's GradScaler tells it
            optimizer.step()
        elif is_plain_sgd and not skip.is_cpu:
            _fused_sgd_step(optimizer, skip.float())
        elif not skip:
            optimizer.step()

    def zero_grad(self) -> None:
        self._optimizer.zero_grad()

    def state(self) -> OptimizerState:
        state = OptimizerState()
        for name, parameter in self._parameters.items():
            # Only where this rank holds elements: elsewhere FSDP1 lets the step count go stale.
            if parameter in self._optimizer.state and local(parameter).numel():
                state.parameters[name] = self._optimizer.state[parameter]
        for group in self._optimizer.param_groups:
            # Some optimizers keep running values in their groups, beside the settings.
            numbers = {key: value for key, value in group.items() if type(value) in (int, float)}
            state.groups.append(numbers)
        return state

    def load(self, state: OptimizerState) -> None:
        state_dict = self._optimizer.state_dict()
        for index, name in enumerate(self._parameters):
            if name in state.parameters:
                state_dict["state"][index] = state.parameters[name]
        # The groups follow from the model's stages, which may be found otherwise on a resume.
        if len(state.groups) == len(state_dict["param_groups"]):
            for group, numbers in zip(state_dict["param_groups"], state.groups, strict=True):
                group.update(numbers)
        self._optimizer.load_state_dict(state_dict)

    def _decays(self, name: str) -> bool:
        module_name, _, leaf = name.rpartition(".")
        is_vector = len(self._engine.shards.by_name[name].shape) <= 1
        is_norm = isinstance(self._engine.modules[module_name], nn.LayerNorm)
        return not (is_vector or leaf == "bias" or is_norm or name in self._no_decay)


def _create_optimizer(
    spec: dict[str, Any], param_groups: list[dict[str, Any]]
) -> torch.optim.Optimizer:
    options = dict(spec)
    optimizer_class = import_target(options.pop("_target_"))
    if optimizer_class in _ADAMS and "foreach" not in options:
        options.setdefault("fused", True)
    return optimizer_class(param_groups, **options)


@torch.no_grad()
def _fused_sgd_step(optimizer: torch.optim.Optimizer, skip: torch.Tensor) -> None:
    """SGD(fused=True) refuses FSDP2's tensors, and has random momentum if it skips step 1."""
    for group in optimizer.param_groups:
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        momenta: list[torch.Tensor | None] = []
        for parameter in parameters:
            if not group["momentum"]:
                momenta.append(None)
                continue
            state = optimizer.state[parameter]
            if state.get("momentum_buffer") is None:
                state["momentum_buffer"] = torch.zeros_like(parameter)
            momenta.append(local(state["momentum_buffer"]))
        sgd(
            [local(parameter) for parameter in parameters],
            [local(parameter.grad) for parameter in parameters],
            momenta,
            fused=True,
            found_inf=skip,
            **{name: group[name] for name in _SGD_SETTINGS},
        )


def check_optimizer(spec: dict[str, Any], sharded: bool) -> None:
    """Refuse one that cannot be built, or whose result would depend on the sharding."""
    name = spec["_target_"]
    try:
        expected, _ = _train_toy(spec, shards=1)
    except (TypeError, ValueError, RuntimeError, AttributeError) as error:
        raise UserError(f"Cannot use the optimizer {name}: {first_line(error)}") from error
    if not sharded:
        return
    try:
        from_shards, _ = _train_toy(spec, shards=3)
        is_element_wise = torch.allclose(expected, from_shards, atol=1e-6)
    except (ValueError, RuntimeError):
        is_element_wise = False
    if not is_element_wise:
        raise UserError(
            f"{name} needs whole parameters, and under FSDP each rank updates only a part of "
            "each. Use engine=ddp, or an element-wise optimizer such as AdamW or SGD."
        )


def state_elements(spec: dict[str, Any]) -> float:
    """How many numbers the optimizer keeps for each trainable one."""
    weights, optimizer = _train_toy(spec, shards=1)
    count = 0
    for state in optimizer.state.values():
        for value in state.values():
            if isinstance(value, torch.Tensor) and value.ndim > 0:
                count += value.numel()
    return count / len(weights)


def _train_toy(spec: dict[str, Any], shards: int) -> tuple[torch.Tensor, torch.optim.Optimizer]:
    """Three steps on one matrix. With several shards the optimizer gets flat parts, as in FSDP."""

    def split(matrix: torch.Tensor) -> list[torch.Tensor]:
        if shards == 1:
            return [matrix.clone()]
        return [part.clone() for part in matrix.flatten().chunk(shards)]

    weights, *gradients = torch.randn(4, 6, 6, generator=torch.Generator().manual_seed(0))
    parameters = [nn.Parameter(part) for part in split(weights)]
    optimizer = _create_optimizer(spec | {"lr": 0.1}, [{"params": parameters}])
    for gradient in gradients:
        for parameter, part in zip(parameters, split(gradient), strict=True):
            parameter.grad = part
        optimizer.step()
    trained = torch.cat([parameter.detach().flatten() for parameter in parameters])
    return trained, optimizer
