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

_LARGE_BYTES = 1 << 17


def _is_large(value: object) -> bool:
    is_plain = type(value) in (torch.Tensor, nn.Parameter)
    if not (is_plain and isinstance(value, torch.Tensor) and value.layout == torch.strided):
        return False
    return value.device.type == "cpu" and value.nbytes >= _LARGE_BYTES


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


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
        result = func(*args, **(kwargs or {}))
        if not _is_large(result) or result.requires_grad:
            return result
        storage = result.untyped_storage()
        inputs = filter(_is_large, (*args, *(kwargs or {}).values()))
        is_mapped = not storage.resizable()
        if is_mapped or result._base is not None or storage.data_ptr() in map(_address, inputs):
            return result
        mapped = self._map(storage.nbytes())
        if func not in (torch.empty, torch.empty_like):
            mapped.copy_(storage)
        return result.set_(mapped, result.storage_offset(), result.shape, result.stride())

    def _map(self, size: int) -> Any:
        with tempfile.NamedTemporaryFile(dir=self._folder, prefix=".partial-") as file:
            if hasattr(os, "posix_fallocate"):  # else a full disk shows as SIGBUS, and later
                try:
                    os.posix_fallocate(file.fileno(), 0, size)
                except OSError as error:
                    raise OSError(error.errno, error.strerror, str(self._folder)) from error
            return torch.UntypedStorage.from_file(file.name, shared=True, nbytes=size)


class _Blanks(TorchFunctionMode):
    """Gives large parameters untouched pages, and skips every write to them."""

    def __init__(self) -> None:
        super().__init__()
        self._blanks: dict[int, torch.Tensor] = {}  # held, so that no address is used twice

    def _blank_like(self, tensor: torch.Tensor) -> torch.Tensor:
        pages = mmap.mmap(-1, tensor.nbytes, flags=mmap.MAP_PRIVATE)
        blank = torch.frombuffer(pages, dtype=tensor.dtype).view(tensor.shape)
        return self._blanks.setdefault(_address(blank), blank)

    def take(self, _module: nn.Module, _name: str, parameter: nn.Parameter) -> None:
        if _is_large(parameter) and _address(parameter) not in self._blanks:
            parameter.data = self._blank_like(parameter)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        target: Any = args[0] if args else (kwargs or {}).get("tensor")
        if _is_large(target) and _address(target) in self._blanks:
            name = getattr(func, "__name__", "")
            if name == "clone":  # as when a constructor deep-copies one layer into many
                return self._blank_like(target)
            if name.endswith("_") and not name.endswith("__") and name != "requires_grad_":
                return target
        return func(*args, **(kwargs or {}))


@contextmanager
def blank_weights() -> Iterator[None]:
    """Build a model whose weights are about to be assigned, at no cost in memory.

    The meta device would not do: libraries leave the buffers that no file stores unset there.
    """
    blanks = _Blanks()
    # The discarded random start should not move the caller's generator.
    with (
        torch.random.fork_rng([]),
        register_module_parameter_registration_hook(blanks.take),
        blanks,
    ):
        yield


def assign_weights(module: nn.Module, weights: Mapping[str, torch.Tensor]) -> None:
    """Point the parameters at these tensors. Unlike torch's `assign`, this keeps tied ones tied."""
    fitting = {
        name: parameter
        for name, parameter in module.named_parameters(remove_duplicate=False)
        if name in weights and not is_lazy(parameter) and weights[name].shape == parameter.shape
    }
    for name, parameter in fitting.items():
        parameter.data = weights[name].to(parameter.dtype)
    # torch then checks the names and copies the rest. Copying a tensor onto itself writes nothing.
    state: Any = OrderedDict({**weights, **fitting})
    state._metadata = getattr(module.state_dict(), "_metadata", None)  # the modules' versions
    module.load_state_dict(state)


def unmapped(weights: Weights) -> Weights:
    """Copies that stay as they are when their file is overwritten. Make them under `OnDisk`."""
    return {name: tensor.clone() for name, tensor in weights.items()}


def structural_copy(module: nn.Module) -> nn.Module:
    """A copy with modules, buffers and requires_grad flags of its own, on the same weights."""
    shared = {id(p): nn.Parameter(p.detach(), p.requires_grad) for p in module.parameters()}
    return copy.deepcopy(module, shared)


def save_weights(path: Path, weights: Mapping[str, torch.Tensor]) -> None:
    """Write a safetensors file straight from the tensors' own memory."""
    tensors, addresses = {}, set()
    with OnDisk(path.parent):
        for name, tensor in weights.items():
            # safetensors refuses tensors that share memory, as tied weights do.
            is_part = tensor.nbytes != tensor.untyped_storage().nbytes()
            if _address(tensor) in addresses or is_part or not tensor.is_contiguous():
                tensor = tensor.detach().clone(memory_format=torch.contiguous_format)
            addresses.add(_address(tensor))
            tensors[name] = tensor
    with replacing(path) as scratch:
        scratch.touch()
        mode = scratch.stat().st_mode  # safetensors would leave the file private
        try:
            save_file(tensors, scratch, {"format": "pt", "format_version": str(FORMAT_VERSION)})
        except SafetensorError as error:
            raise OSError(f"Cannot write {path}: {error}") from error
        scratch.chmod(mode)
