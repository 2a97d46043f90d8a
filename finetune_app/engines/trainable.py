"""The one door through which parameters thaw and freeze."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from finetune_app.core.errors import UserError
from finetune_app.engines import torch_private
from finetune_app.models.stages import select

Model = TypeVar("Model", bound=nn.Module)


def set_trainable(model: Model, patterns: str | Iterable[str]) -> Model:
    """Make exactly the named modules and parameters trainable, and freeze the rest.

    `model` is the outermost module: FSDP1, FSDP2, DDP or plain. `patterns` use the names of the
    unwrapped model, and may be globs. Call it on every rank, between steps, and train the model
    that it returns. Give newly trainable parameters to your optimizer if it lacks them.

    Raises ValueError, with nothing changed, when a pattern matches nothing or the choice is one
    that the wrapper cannot train.
    """
    settle(model)
    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in _original_names(model):
        names.setdefault(parameter, []).append(name)
    chosen = select(
        (name for aliases in names.values() for name in aliases),
        [patterns] if isinstance(patterns, str) else patterns,
    )
    wanted = {parameter: _is_wanted(parameter, names[parameter], chosen) for parameter in names}
    replicated = [m for m in model.modules() if isinstance(m, DistributedDataParallel)]
    for ddp in replicated:
        if option := torch_private.unsupported_ddp_option(ddp):
            raise UserError(f"A DistributedDataParallel that uses {option} cannot be thawed.")
        if not any(wanted[parameter] for parameter in ddp.parameters()):
            raise UserError("DistributedDataParallel needs at least one trainable parameter.")

    for parameter, trainable in wanted.items():
        parameter.requires_grad_(trainable)
        if not trainable:
            parameter.grad = None  # or the optimizer would go on applying it
    for module in model.modules():
        if isinstance(module, FSDPModule):
            torch_private.refresh_fsdp2_dtypes(module)
    for ddp in replicated:
        torch_private.rebuild_ddp_reducer(ddp)
    return model


def settle(model: nn.Module) -> None:
    """Return every FSDP unit to its state between steps, whatever forward passes have run."""
    for module in model.modules():
        settle_unit(module)


def settle_unit(module: nn.Module) -> None:
    if isinstance(module, FullyShardedDataParallel):
        torch_private.settle_fsdp1(module)
    elif isinstance(module, FSDPModule):
        # An unsharded unit shows temporary copies, on which a thaw would be lost.
        module.reshard()


def _original_names(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Parameter]]:
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        for original in torch_private.flattened_names(parameter) or [name]:
            parts = (p for p in original.split(".") if not torch_private.is_wrapper_attribute(p))
            yield prefix + ".".join(parts), parameter
    is_ddp = isinstance(module, DistributedDataParallel)
    for name, child in module.named_children():
        hidden = is_ddp or torch_private.is_wrapper_attribute(name)
        yield from _original_names(child, prefix if hidden else f"{prefix}{name}.")


def named_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """A wrapped model's parameters under the names that they had before wrapping."""
    return dict(_original_names(model))


def _is_wanted(parameter: nn.Parameter, names: list[str], chosen: set[str]) -> bool:
    inside = [name for name in names if name in chosen]
    if torch_private.flattened_names(parameter) and 0 < len(inside) < len(names):
        outside = next(name for name in names if name not in chosen)
        raise UserError(
            f"{inside[0]} and {outside} share one FSDP flat parameter, so they can only thaw "
            "together. Wrap the model with use_orig_params=True, or in smaller units."
        )
    return bool(inside) and (parameter.is_floating_point() or parameter.is_complex())
