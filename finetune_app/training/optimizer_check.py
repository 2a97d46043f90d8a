"""Try a configured optimizer on a toy parameter, before a run depends on it."""

from typing import Any

import torch
from torch import nn

from finetune_app.runtime.errors import UserError, first_line
from finetune_app.training.optimizer import create_optimizer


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
