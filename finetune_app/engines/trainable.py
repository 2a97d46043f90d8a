"""`set_trainable`, the only way in which parameters thaw and freeze.

Setting `requires_grad` is enough for a plain model. Each wrapper, though, holds state that it
derived from the old flags, and most then train the wrong thing without an error:

- FSDP1 gives a frozen unit a backward hook that only reshards. After a forward pass with no
  backward pass that hook stays, and keeps out the one that reduces gradients.
- FSDP2 leaves some units gathered after a forward pass. Their modules then hold temporary copies
  of the parameters, and a flag that is set on a copy is lost.
- DDP averages only the gradients of what was trainable when it built its reducer.

So a thaw first settles every FSDP unit, then sets the flags, and then has the wrappers read them
again. The repairs are in torch_private.py, and docs/guides/stale-hook.md has the symptoms.
"""

from collections.abc import Iterable, Iterator
from itertools import chain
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
    if isinstance(patterns, str):
        patterns = [patterns]
    # Only a settled model shows its real parameters, so this comes before they are listed.
    settle(model)

    # All checks come before the first change, so that a refusal leaves the model as it was.
    flags = _requires_grad_flags(model, patterns)
    ddps = [module for module in model.modules() if isinstance(module, DistributedDataParallel)]
    for ddp in ddps:
        if option := torch_private.unsupported_ddp_option(ddp):
            raise UserError(f"A DistributedDataParallel that uses {option} cannot be thawed.")
        if not any(flags[parameter] for parameter in ddp.parameters()):
            raise UserError("DistributedDataParallel needs at least one trainable parameter.")

    for parameter, requires_grad in flags.items():
        parameter.requires_grad_(requires_grad)
        if not requires_grad:
            parameter.grad = None  # or the optimizer would go on applying it

    # FSDP1 reads the flags itself in the next forward pass, where it registers the right hook.
    for module in model.modules():
        if isinstance(module, FSDPModule):
            torch_private.refresh_fsdp2_dtypes(module)
    for ddp in ddps:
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
        module.reshard()  # puts the real parameters back in place of the gathered copies


def named_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """A wrapped model's parameters under the names that they had before wrapping."""
    return dict(_unwrapped_names(model))


def _requires_grad_flags(model: nn.Module, patterns: Iterable[str]) -> dict[nn.Parameter, bool]:
    # A parameter has several names if it is tied, or if FSDP1 flattened several into it.
    names_by_parameter: dict[nn.Parameter, list[str]] = {}
    for name, parameter in _unwrapped_names(model):
        names_by_parameter.setdefault(parameter, []).append(name)
    selected = select(chain.from_iterable(names_by_parameter.values()), patterns)

    flags = {}
    for parameter, names in names_by_parameter.items():
        thawed = [name for name in names if name in selected]
        frozen = [name for name in names if name not in selected]
        if thawed and frozen and torch_private.flattened_names(parameter):
            raise UserError(
                f"{thawed[0]} and {frozen[0]} share one FSDP flat parameter, so they can only thaw "
                "together. Wrap the model with use_orig_params=True, or in smaller units."
            )
        is_differentiable = parameter.is_floating_point() or parameter.is_complex()
        flags[parameter] = bool(thawed) and is_differentiable
    return flags


def _unwrapped_names(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Parameter]]:
    """As `named_parameters`, with every name of a parameter and without what wrappers add."""
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        for path in torch_private.flattened_names(parameter) or [name]:
            parts = [part for part in path.split(".") if part not in torch_private.WRAPPER_NAMES]
            yield prefix + ".".join(parts), parameter
    for name, child in module.named_children():
        if isinstance(module, DistributedDataParallel) or name in torch_private.WRAPPER_NAMES:
            yield from _unwrapped_names(child, prefix)
        else:
            yield from _unwrapped_names(child, f"{prefix}{name}.")
