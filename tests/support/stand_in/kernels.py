"""Run the stand-in's operators with the CPU's kernels, under CUDA's rules."""

from functools import cache, partial
from numbers import Number

import numpy as np
import torch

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
    name, tensor_slots, needs_values = _facts(operator)
    views = {}  # by id: a view on the host, and the tensor that it shows

    def to_host(value):
        if is_on_device(value):
            # An empty `out=` tensor gets its size from the kernel, and a view could not grow.
            view = on_host(value) if value.numel() else torch.empty(value.shape, dtype=value.dtype)
            views[id(view)] = view, value
            return view
        if isinstance(value, torch.Tensor) and value.ndim:
            if name not in _INDEXING:
                raise RuntimeError(f"{name} expected all tensors to be on the same device.")
            timeline.wait("an index on the host")
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def to_device(result):
        if id(result) in views:
            return views[id(result)][1]
        if isinstance(result, torch.Tensor):
            return _filled(torch.empty_like(result, device=NAME), result)
        return result

    if needs_values:
        timeline.wait(name)
    arguments = [
        # torch hands over a Python number where its caller gave one for a tensor.
        torch.tensor(np.array(value))
        if slot in tensor_slots and isinstance(value, Number)
        else value
        for slot, value in enumerate(arguments)
    ]
    results = _call(operator, to_host, arguments, options)
    for view, tensor in views.values():
        if view.shape != tensor.shape:
            _filled(tensor.resize_(view.shape), view)
    return _mapped(to_device, results)


@cache
def _facts(operator):
    schema = operator._schema
    positional = [slot for slot in schema.arguments if not slot.kwarg_only]
    tensor_slots = [index for index, slot in enumerate(positional) if str(slot.type) == "Tensor"]
    if torch._C._should_allow_numbers_as_tensors(schema.name.removeprefix("aten::")):
        tensor_slots = []
    # Indexing needs values only for a mask, and torch has then called `nonzero` before.
    needs_values = schema.name not in _INDEXING and bool(_NEEDS_VALUES.intersection(operator.tags))
    return schema.name, tensor_slots, needs_values


def _call(operator, convert, arguments, options):
    options = {key: _mapped(convert, value) for key, value in options.items()}
    return operator(*_mapped(convert, arguments), **options)


def _mapped(convert, value):
    """torch's `tree_map` would take longer than the kernels."""
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_mapped(convert, v) for v in value)
    return convert(value)


def _filled(tensor, values):
    on_host(tensor).copy_(values)
    return tensor


def _convolution_backward(gradient, images, weight, *settings):
    operator = aten.convolution_backward.default
    return run_on_cpu(operator, gradient, images, weight, [len(weight)], *settings)


def _autocast(operator, dtype, *arguments, **options):
    def cast(value):
        if is_on_device(value) and value.is_floating_point():
            return value.to(dtype or torch.get_autocast_dtype(NAME))
        return value

    with torch.autocast(NAME, enabled=False):
        return _call(operator, cast, arguments, options)


def register():
    everything, operators = (
        torch.library.Library("_", "IMPL"),
        torch.library.Library("aten", "IMPL"),
    )
    _libraries.extend([everything, operators])
    everything.fallback(run_on_cpu, "PrivateUse1")
    if not torch._C._dispatch_has_backend_fallback(torch.DispatchKey.AutogradPrivateUse1):
        everything.fallback(torch.library.fallthrough_kernel, "AutogradPrivateUse1")  # torch 2.9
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
