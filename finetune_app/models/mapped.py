"""Keep weights in mapped files, which the system can page out and all ranks can share."""

import copy
import mmap
import os
import tempfile
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from finetune_app.core.files import FORMAT_VERSION, replacing

Weights = dict[str, torch.Tensor]

_MIN_MAPPED_BYTES = 128 * 1024  # a smaller tensor is not worth a mapping


class OnDisk(TorchFunctionMode):
    """Within this context, each new large tensor moves to a nameless file in `folder`.

    So a library's own constructor and weight conversions run unchanged, with the same random
    numbers, while only one tensor at a time is in anonymous memory.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__()
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not _is_large(result) or result.requires_grad:
            return result
        storage = result.untyped_storage()
        is_mapped = not storage.resizable()
        is_view = result._base is not None
        if is_mapped or is_view:
            return result
        for argument in (*args, *kwargs.values()):
            if _is_large(argument) and _address(argument) == storage.data_ptr():
                return result  # not new, as after an operation in place
        mapped = self._new_storage(storage.nbytes())
        if func not in (torch.empty, torch.empty_like):
            mapped.copy_(storage)
        return result.set_(mapped, result.storage_offset(), result.shape, result.stride())

    def _new_storage(self, size: int) -> Any:
        with tempfile.NamedTemporaryFile(dir=self._folder, prefix=".partial-") as file:
            if hasattr(os, "posix_fallocate"):  # else a full disk shows as SIGBUS, and later
                try:
                    os.posix_fallocate(file.fileno(), 0, size)
                except OSError as error:
                    raise OSError(error.errno, error.strerror, str(self._folder)) from error
            return torch.UntypedStorage.from_file(file.name, shared=True, nbytes=size)


@contextmanager
def blank_weights() -> Iterator[None]:
    """Build a model whose weights are about to be assigned, at no cost in memory.

    The meta device would not do: libraries leave the buffers that no file stores unset there.
    """
    mode = _BlankParameters()
    with (
        torch.random.fork_rng([]),  # the discarded random start must not move the generator
        register_module_parameter_registration_hook(mode.on_new_parameter),
        mode,
    ):
        yield


class _BlankParameters(TorchFunctionMode):
    """Gives large parameters untouched pages, and skips every write to them."""

    def __init__(self) -> None:
        super().__init__()
        self._blanks: dict[int, torch.Tensor] = {}  # held, so that no address is used twice

    def on_new_parameter(self, _module: nn.Module, _name: str, parameter: nn.Parameter) -> None:
        if _is_large(parameter) and _address(parameter) not in self._blanks:
            parameter.data = self._blank_like(parameter)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        target = args[0] if args else kwargs.get("tensor")  # nn.init passes it by keyword
        if _is_large(target) and _address(target) in self._blanks:
            name = getattr(func, "__name__", "")
            if name == "clone":  # as when a constructor deep-copies one layer into many
                return self._blank_like(target)
            is_in_place = name.endswith("_") and not name.endswith("__")
            if is_in_place and name != "requires_grad_":
                return target
        return func(*args, **kwargs)

    def _blank_like(self, tensor: torch.Tensor) -> torch.Tensor:
        pages = mmap.mmap(-1, tensor.nbytes, flags=mmap.MAP_PRIVATE)
        blank = torch.frombuffer(pages, dtype=tensor.dtype).view(tensor.shape)
        return self._blanks.setdefault(_address(blank), blank)


def assign_weights(module: nn.Module, weights: Mapping[str, torch.Tensor]) -> None:
    """Point the parameters at these tensors. Unlike torch's `assign`, this keeps tied ones tied."""
    state: Any = OrderedDict(weights)
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if name in weights and not is_lazy(parameter) and weights[name].shape == parameter.shape:
            parameter.data = weights[name].to(parameter.dtype)
            state[name] = parameter
    # torch then checks the names and copies the rest. Copying a tensor onto itself writes nothing.
    state._metadata = getattr(module.state_dict(), "_metadata", None)  # the modules' versions
    module.load_state_dict(state)


def unmapped(weights: Weights) -> Weights:
    """Copies that stay as they are when their file is overwritten. Make them under `OnDisk`."""
    return {name: tensor.clone() for name, tensor in weights.items()}


def structural_copy(module: nn.Module) -> nn.Module:
    """A copy with modules, buffers and requires_grad flags of its own, on the same weights."""
    shared = {id(p): nn.Parameter(p.detach(), p.requires_grad) for p in module.parameters()}
    return copy.deepcopy(module, memo=shared)


def save_weights(path: Path, weights: Mapping[str, torch.Tensor]) -> None:
    """Write a safetensors file straight from the tensors' own memory."""
    tensors = {}
    addresses = set()
    with OnDisk(path.parent):
        for name, tensor in weights.items():
            # safetensors refuses tensors that share memory, as tied weights do.
            is_slice = tensor.nbytes != tensor.untyped_storage().nbytes()
            if _address(tensor) in addresses or is_slice or not tensor.is_contiguous():
                tensor = tensor.detach().clone(memory_format=torch.contiguous_format)
            addresses.add(_address(tensor))
            tensors[name] = tensor
    with replacing(path) as scratch:
        scratch.touch()
        permissions = scratch.stat().st_mode  # safetensors would leave the file private
        try:
            save_file(tensors, scratch, {"format": "pt", "format_version": str(FORMAT_VERSION)})
        except SafetensorError as error:
            raise OSError(f"Cannot write {path}: {error}") from error
        scratch.chmod(permissions)


def _is_large(value: Any) -> bool:
    """Whether this is a plain, dense tensor on the CPU that is worth mapping."""
    if type(value) not in (torch.Tensor, nn.Parameter) or value.layout != torch.strided:
        return False
    return value.device.type == "cpu" and value.nbytes >= _MIN_MAPPED_BYTES


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
