"""Run the stand-in's operators with the CPU's kernels, under CUDA's rules."""

from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from support.stand_in import NAME, timeline
from support.stand_in.timeline import is_on_device, on_host

aten = torch.ops.aten
_libraries = []  # torch drops a library's kernels with the library

_INDEXING = {"aten::index", "aten::index_put_", "aten::_index_put_impl_"}
# The host needs these operators' values, or their result's shape, before it can go on.
_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# torch would otherwise take these apart, or not offer them to a device of this kind.
_WHOLE = ["_fused_adam_", "_fused_adamw_", "_fused_sgd_", "native_group_norm", "native_layer_norm"]
# The part of CUDA's autocast lists that vision models meet.
_IN_16_BITS = ["conv2d", "linear", "matmul", "bmm", "scaled_dot_product_attention"]
_IN_32_BITS = ["layer_norm", "group_norm"]


def run_on_cpu(operator, *arguments, **options):
    _apply_rules(operator, arguments, options)
    views = {}  # by id: a view on the host, and the tensor that it shows

    def to_host(value):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not is_on_device(value):
            return value
        # An empty `out=` tensor gets its size from the kernel, and a view could not grow.
        view = on_host(value) if value.numel() else torch.empty(value.shape, dtype=value.dtype)
        views[id(view)] = view, value
        return view

    def to_device(result):
        if id(result) in views:
            return views[id(result)][1]
        return _filled(torch.empty_like(result, device=NAME), result)

    results = operator(*tree_map(to_host, arguments), **tree_map(to_host, options))
    for view, tensor in views.values():
        if view.shape != tensor.shape:
            _filled(tensor.resize_(view.shape), view)
    return tree_map_only(torch.Tensor, to_device, results)


def _filled(tensor, values):
    on_host(tensor).copy_(values)
    return tensor


def _apply_rules(operator, arguments, options):
    name = operator._schema.name
    if name in _INDEXING:
        indices = [index for index in arguments[1] if index is not None]
        if any(index.is_cpu or index.dtype == torch.bool for index in indices):
            timeline.wait("indexing by a mask or from the host")
        arguments = (arguments[0], *arguments[2:])
    elif _NEEDS_VALUES.intersection(operator.tags):
        timeline.wait(name)
    for value in tree_leaves((arguments, options)):
        if isinstance(value, torch.Tensor) and value.is_cpu and value.ndim:
            raise RuntimeError(f"{name} expected all tensors to be on the same device.")


def _convolution_backward(gradient, images, weight, *settings):
    operator = aten.convolution_backward.default
    return run_on_cpu(operator, gradient, images, weight, [len(weight)], *settings)


def _autocast(operator, dtype, *arguments, **options):
    def cast(value):
        if is_on_device(value) and value.is_floating_point():
            return value.to(dtype or torch.get_autocast_dtype(NAME))
        return value

    with torch.autocast(NAME, enabled=False):
        return operator(*tree_map(cast, arguments), **tree_map(cast, options))


def register():
    everything, operators = (
        torch.library.Library("_", "IMPL"),
        torch.library.Library("aten", "IMPL"),
    )
    _libraries.extend([everything, operators])
    everything.fallback(run_on_cpu, "PrivateUse1")
    kernels = {
        "_copy_from": timeline.copy,
        "convolution_overrideable": partial(run_on_cpu, aten.convolution.default),
        "convolution_backward_overrideable": _convolution_backward,
        **{name: partial(run_on_cpu, getattr(aten, name).default) for name in _WHOLE},
    }
    for name, kernel in kernels.items():
        operators.impl(name, kernel, "PrivateUse1")
    for names, dtype in ((_IN_16_BITS, None), (_IN_32_BITS, torch.float32)):
        for name in names:
            kernel = partial(_autocast, getattr(aten, name).default, dtype)
            operators.impl(name, kernel, "AutocastPrivateUse1")
    # `parameter.data = ...` may move a parameter to or from a GPU, and so to or from this device.
    operators.impl(
        "_has_compatible_shallow_copy_type",
        lambda *_: True,
        "CompositeImplicitAutograd",
        allow_override=True,
    )
