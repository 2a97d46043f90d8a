"""Every private name of torch that the engines need. docs/engines.md has the reasons."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

_WRAPPER_ATTRIBUTES = {"_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod"}


@contextmanager
def _failing_loudly() -> Iterator[None]:
    try:
        yield
    except (AttributeError, ImportError, TypeError) as error:
        raise RuntimeError(
            f"finetune-app cannot thaw safely on torch {torch.__version__}, whose private names "
            f"have changed: {error}. Use torch 2.9 to 2.14, or upgrade finetune-app."
        ) from error


def is_wrapper_attribute(name: str) -> bool:
    return name in _WRAPPER_ATTRIBUTES


@_failing_loudly()
def flattened_names(parameter: nn.Parameter) -> list[str] | None:
    """The original names behind an FSDP1 flat parameter, or None for any other parameter."""
    from torch.distributed.fsdp import FlatParameter

    flat: Any = parameter
    if not isinstance(parameter, FlatParameter):
        return None
    shared = [f"{info.module_name}.{info.param_name}" for info in flat._shared_param_infos]
    return [*flat._fqns, *(name.removeprefix(".") for name in shared)]


@_failing_loudly()
def settle_fsdp1(unit: Any) -> None:
    """Finish what a forward pass without a backward pass left open."""
    if unit._handle is None:
        return
    if unit._handle._use_orig_params:
        restore_parameters(unit._handle.flat_param)
    if unit._is_root is not None:
        remove_stale_hook(unit._handle.flat_param)
        free_unsharded(unit)


def restore_parameters(flat_param: Any) -> None:
    """Put back the Parameters that NO_SHARD, and so any lone rank, drops from a frozen unit.

    A backward pass leaves plain views on the modules, and the next forward pass adopts them.
    An optimizer may hold the dropped Parameters, so new ones would silently never train.
    """
    known = vars(flat_param).setdefault("_parameters_last_seen", {})
    for index, tensor in enumerate(flat_param._params):
        if not isinstance(tensor, nn.Parameter):
            tensor = known[index] if index in known else _parameter_behind(tensor)
        flat_param._params[index] = known[index] = tensor


def _parameter_behind(view: torch.Tensor) -> nn.Parameter:
    """For a Parameter that was dropped before we first saw it. It shares the view's memory."""
    for candidate in gc.get_objects():
        if type(candidate) is nn.Parameter and candidate.device == view.device:
            flattened = getattr(candidate, "_fsdp_flattened", False)
            if flattened and candidate.is_set_to(view):
                return candidate
    return nn.Parameter(view.detach(), requires_grad=False)  # nothing holds the old one


def remove_stale_hook(flat_param: Any) -> None:
    """FSDP1 registers no post-backward hook, of either kind, while the old one's state exists."""
    from torch.distributed.fsdp._runtime_utils import _register_post_backward_hook as register

    # The attribute is absent between steps, so only torch's own code can show a rename.
    if "_post_backward_hook_state" not in register.__code__.co_names:
        raise AttributeError("FSDP no longer keeps its hooks in _post_backward_hook_state")
    if hasattr(flat_param, "_post_backward_hook_state"):
        flat_param._post_backward_hook_state[-1].remove()
        del flat_param._post_backward_hook_state


def free_unsharded(unit: Any) -> None:
    """SHARD_GRAD_OP would reuse the gathered parameter, and its views from before the thaw."""
    from torch.distributed.fsdp._runtime_utils import _reshard

    handle = unit._handle
    _reshard(unit, handle, False)
    if handle.uses_sharded_strategy:
        type(handle)._free_unsharded_flat_param(handle)  # even if `keep_gathered` is on


@_failing_loudly()
def refresh_fsdp2_dtypes(unit: Any) -> None:
    """FSDP2 takes a unit's reduce dtype from what was trainable at its first forward pass."""
    for group in _fsdp2_groups(unit):
        group._init_mp_dtypes()


def _fsdp2_groups(unit: Any) -> list[Any]:
    state = unit._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None)
    return list(filter(None, [state._fsdp_param_group] if groups is None else groups))


@_failing_loudly()
def gathered_layout(unit: Any, ranks: int) -> list[tuple[nn.Parameter | None, int]]:
    """The runs that make up a unit's gathered vector: whose elements, and how many.

    None stands for padding.
    """
    if isinstance(unit, FSDPModule):
        members = [member for group in _fsdp2_groups(unit) for member in group.fsdp_params]
        return [(m.sharded_param, m.padded_sharded_param_size.numel()) for m in members] * ranks
    if unit._handle is None:
        return []
    flat = unit._handle.flat_param
    parameters = iter(flat._params)
    runs = zip(flat._is_padding_mask, flat._numels_with_padding, strict=True)
    return [(None if is_padding else next(parameters), length) for is_padding, length in runs]


@_failing_loudly()
def replace_fsdp1_gather(unit: Any, gather: Callable[..., None]) -> None:
    """FSDP1 has a hook for reducing gradients, and none for gathering parameters."""
    handle = unit._handle

    def gather_flat_param(gathered: torch.Tensor) -> torch.Tensor:
        shard = handle.flat_param.data
        gather(gathered, shard, handle.process_group)
        if handle._offload_params:  # another stream made this copy of the shard
            shard.record_stream(handle._device_handle.current_stream())
        return gathered

    _override(handle, "_all_gather_flat_param", gather_flat_param)


@_failing_loudly()
def keep_fsdp1_gathered(unit: Any, keep: bool) -> None:
    """FSDP1 skips the all-gather of a unit whose gathered copy it has not freed."""
    handle = unit._handle
    free = partial(type(handle)._free_unsharded_flat_param, handle)
    _override(handle, "_free_unsharded_flat_param", (lambda: None) if keep else free)


def _override(owner: object, method: str, replacement: Callable[..., object]) -> None:
    getattr(owner, method)  # raises if torch has renamed it
    setattr(owner, method, replacement)


@_failing_loudly()
def unsupported_ddp_option(ddp: Any) -> str | None:
    if ddp.mixed_precision is not None:
        return "mixed_precision"
    if ddp._delay_all_reduce_params:
        return "delay_all_reduce_named_params"
    return "the Python reducer" if ddp._use_python_reducer else None


@_failing_loudly()
def rebuild_ddp_reducer(ddp: Any) -> None:
    """DDP all-reduces only what was trainable when it built its reducer.

    Rebuilding in place, as unpickling a DDP does, keeps its options and every reference to it.
    """
    ddp._remove_autograd_hooks()
    parameters, sparse = ddp._build_params_for_reducer()
    names = ddp._build_debug_param_to_name_mapping(parameters)
    ddp._ddp_init_helper(parameters, sparse, names, ddp.static_graph)
    ddp._has_rebuilt_buckets = False
    if ddp.static_graph:
        ddp.static_graph = False
        ddp._set_static_graph()
    hooks, ddp._comm_hooks = ddp._comm_hooks, []
    for hook, state in hooks:
        ddp.register_comm_hook(state, hook)


@_failing_loudly()
def allow_compiled_variants(count: int) -> None:
    """Blocks of one class share one limit, past which torch quietly stops compiling them."""
    config = torch._dynamo.config
    config.recompile_limit = max(config.recompile_limit, count)
    config.accumulated_recompile_limit = max(config.accumulated_recompile_limit, count)
