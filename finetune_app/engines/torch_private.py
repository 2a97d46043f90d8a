"""Every use that the engines make of the private names of FSDP, DDP and the compiler.

They are kept together so that a new torch means reviewing one file. If a name has gone, each
entry point raises, because a repair that is skipped would train wrong weights in silence.
docs/guides/stale-hook.md describes the faults that these repairs prevent.

An FSDP1 unit stores all of its parameters in one `flat_param`, which its `_handle` gathers and
frees. A unit without parameters has no handle.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

# What FSDP1, `checkpoint_wrapper` and `torch.compile` insert into a parameter's name.
WRAPPER_NAMES = {"_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod"}

# Consecutive elements of a unit's gathered vector: their parameter, or None for padding, and
# their number.
Segment = tuple[nn.Parameter | None, int]


@contextmanager
def _failing_loudly() -> Iterator[None]:
    try:
        yield
    except (AttributeError, ImportError, TypeError) as error:
        raise RuntimeError(
            f"finetune-app cannot thaw safely on torch {torch.__version__}, whose private names "
            f"have changed: {error}. Use torch 2.9 to 2.14, or upgrade finetune-app."
        ) from error


# Thawing under FSDP1


@_failing_loudly()
def settle_fsdp1(unit: Any) -> None:
    """Finish what a forward pass without a backward pass left open.

    FSDP1 cleans up at the end of a backward pass. A skipped batch, a probe or a validation
    without `no_grad` never gets there.
    """
    handle = unit._handle
    if handle is None:
        return
    if handle._use_orig_params:
        _restore_parameters(handle.flat_param)
    has_run = unit._is_root is not None  # FSDP1 sets this in the first forward pass
    if has_run:
        _remove_stale_hook(handle.flat_param)
        free_unsharded(unit)


def _remove_stale_hook(flat_param: Any) -> None:
    """Make room for the hook that suits the unit after the thaw.

    A forward pass gives a trainable unit a post-backward hook that reduces its gradient, and a
    frozen unit one that only reshards. Both are recorded in `_post_backward_hook_state`, and FSDP1
    registers neither while that record exists. A unit that thawed with its reshard-only hook
    still recorded would never get the real one.
    """
    from torch.distributed.fsdp._runtime_utils import _register_post_backward_hook

    # The attribute is absent between steps, so only torch's own code can show a rename.
    if "_post_backward_hook_state" not in _register_post_backward_hook.__code__.co_names:
        raise AttributeError("FSDP no longer keeps its hooks in _post_backward_hook_state")
    if hasattr(flat_param, "_post_backward_hook_state"):
        hook = flat_param._post_backward_hook_state[-1]  # last in the record of either kind
        hook.remove()
        del flat_param._post_backward_hook_state


def free_unsharded(unit: Any) -> None:
    """SHARD_GRAD_OP would reuse the gathered parameter, and its views from before the thaw."""
    from torch.distributed.fsdp._runtime_utils import _reshard

    handle = unit._handle
    _reshard(unit, handle, False)  # back to the sharded views, without freeing yet
    if handle.uses_sharded_strategy:
        # Through the class, because `keep_fsdp1_gathered` may have disabled it on this handle.
        type(handle)._free_unsharded_flat_param(handle)


def _restore_parameters(flat_param: Any) -> None:
    """Put back the Parameters that NO_SHARD, and so any lone rank, drops from a frozen unit.

    A backward pass leaves plain views on the modules, and the next forward pass adopts them.
    An optimizer may hold the dropped Parameters, so new ones would silently never train.
    """
    last_seen = vars(flat_param).setdefault("_parameters_last_seen", {})
    for index, tensor in enumerate(flat_param._params):
        if isinstance(tensor, nn.Parameter):
            last_seen[index] = tensor
        elif index not in last_seen:
            last_seen[index] = _find_dropped_parameter(tensor)
        flat_param._params[index] = last_seen[index]


def _find_dropped_parameter(view: torch.Tensor) -> nn.Parameter:
    """For a Parameter that was dropped before the first thaw. It shares the view's memory."""
    for candidate in gc.get_objects():
        if type(candidate) is nn.Parameter and candidate.device == view.device:
            is_flattened = getattr(candidate, "_fsdp_flattened", False)
            if is_flattened and candidate.is_set_to(view):
                return candidate
    return nn.Parameter(view.detach(), requires_grad=False)  # nothing holds the old one


@_failing_loudly()
def flattened_names(parameter: nn.Parameter) -> list[str] | None:
    """The original names behind an FSDP1 flat parameter, or None for any other parameter."""
    from torch.distributed.fsdp import FlatParameter

    if not isinstance(parameter, FlatParameter):
        return None
    flat_param: Any = parameter
    names = list(flat_param._fqns)
    for tied in flat_param._shared_param_infos:
        names.append(f"{tied.module_name}.{tied.param_name}".removeprefix("."))
    return names


# Thawing under FSDP2 and DDP


@_failing_loudly()
def refresh_fsdp2_dtypes(unit: Any) -> None:
    """FSDP2 takes a unit's reduce dtype from what was trainable at its first forward pass."""
    for group in _fsdp2_groups(unit):
        group._init_mp_dtypes()


def _fsdp2_groups(unit: Any) -> list[Any]:
    state = unit._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None)
    if groups is None:  # an older torch has at most one group in a unit
        groups = [state._fsdp_param_group]
    return [group for group in groups if group]


@_failing_loudly()
def unsupported_ddp_option(ddp: Any) -> str | None:
    """The name of an option under which DDP's reducer cannot be rebuilt, if one is on."""
    if ddp.mixed_precision is not None:
        return "mixed_precision"
    if ddp._delay_all_reduce_params:
        return "delay_all_reduce_named_params"
    if ddp._use_python_reducer:
        return "the Python reducer"
    return None


@_failing_loudly()
def rebuild_ddp_reducer(ddp: Any) -> None:
    """DDP all-reduces only what was trainable when it built its reducer.

    Rebuilding in place, as unpickling a DDP does, keeps its options and every reference to it.
    """
    ddp._remove_autograd_hooks()
    parameters, expect_sparse = ddp._build_params_for_reducer()
    names = ddp._build_debug_param_to_name_mapping(parameters)
    ddp._ddp_init_helper(parameters, expect_sparse, names, ddp.static_graph)
    ddp._has_rebuilt_buckets = False

    # The new reducer knows neither of a static graph nor of the communication hooks.
    if ddp.static_graph:
        ddp.static_graph = False  # or the next call would return at once
        ddp._set_static_graph()
    hooks = ddp._comm_hooks
    ddp._comm_hooks = []  # registering lists each hook again
    for hook, state in hooks:
        ddp.register_comm_hook(state, hook)


# Gathering and compiling


@_failing_loudly()
def gathered_layout(unit: Any, ranks: int) -> list[Segment]:
    """What the vector that a unit's all-gather fills is made of, in order."""
    segments: list[Segment] = []
    if isinstance(unit, FSDPModule):
        # FSDP2 shards each parameter by itself, so every rank sends a piece of all of them.
        for group in _fsdp2_groups(unit):
            for member in group.fsdp_params:
                segments.append((member.sharded_param, member.padded_sharded_param_size.numel()))
        return segments * ranks

    if unit._handle is None:
        return []
    flat_param = unit._handle.flat_param
    parameters = iter(flat_param._params)
    lengths = flat_param._numels_with_padding
    for is_padding, length in zip(flat_param._is_padding_mask, lengths, strict=True):
        parameter = None if is_padding else next(parameters)
        segments.append((parameter, length))
    return segments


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
    if keep:
        _override(handle, "_free_unsharded_flat_param", lambda: None)
    else:
        _override(handle, "_free_unsharded_flat_param", free)


def _override(owner: object, method: str, replacement: Callable[..., object]) -> None:
    getattr(owner, method)  # raises if torch has renamed it
    setattr(owner, method, replacement)


@_failing_loudly()
def allow_compiled_variants(count: int) -> None:
    """Blocks of one class share one limit, past which torch quietly stops compiling them."""
    config = torch._dynamo.config
    config.recompile_limit = max(config.recompile_limit, count)
    config.accumulated_recompile_limit = max(config.accumulated_recompile_limit, count)
