"""Learn how a model runs from one forward pass, since the order of its attributes can mislead.

The probe also tells which modules run in evaluation mode while a part of the model is frozen.
"""

from collections import Counter
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.modules.lazy import LazyModuleMixin

from finetune_app.core.errors import UserError, as_user_error
from finetune_app.models.heads.head import design_of
from finetune_app.models.mapped import structural_copy
from finetune_app.models.stages import Stage, is_adapter, is_within_any, lineage

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Probe:
    """What one image's way through a model showed."""

    images: torch.Tensor
    logits: torch.Tensor
    calls: list[str]  # the modules that ran, in the order in which they first did
    used_parameters: set[str]
    head: tuple[str, ...]  # the classifiers: the layers whose outputs make up the logits
    norm_is_new: dict[str, bool]  # BatchNorm -> whether it has no statistics yet
    # Module -> what autograd keeps for one fp32 image inside it, when everything trains.
    activation_bytes: dict[str, int]
    # Module -> the shapes of its first input and output. Empty where that is no tensor.
    shapes: dict[str, tuple[Shape, Shape]]


def probe_model(model: nn.Module, input_shape: tuple[int, int, int], num_classes: int) -> Probe:
    """Run one random image of (channels, height, width), or one tile of it.

    A copy runs, so the model keeps its requires_grad flags and caches nothing.
    """
    channels, height, width = input_shape
    head = design_of(model)
    if head and head.tile:
        height, width = head.tile
    images = torch.randn(1, channels, height, width, generator=torch.Generator().manual_seed(0))
    images = images.contiguous(memory_format=torch.channels_last)

    size = height if height == width else f"{height} x {width}"
    problem = f"The model fails on a {size} px image (data.image_size)"
    if channels != 3:
        problem += f" of {channels} bands (data.bands)"
    with as_user_error(problem, RuntimeError, AssertionError, ValueError):
        if any(isinstance(module, LazyModuleMixin) for module in model.modules()):
            with torch.no_grad():  # lazy layers take their shapes from a first pass
                model.eval()(images.clone())
        model = structural_copy(model).eval()
        for parameter in model.parameters():
            parameter.requires_grad_(parameter.is_floating_point())
        trace = _Trace(model)
        with torch.enable_grad(), saved_tensors_hooks(trace.count_saved, _refuse_backward):
            logits = model(images.clone())
    if not isinstance(logits, torch.Tensor) or logits.shape != (1, num_classes):
        actual = tuple(logits.shape[1:]) if isinstance(logits, torch.Tensor) else type(logits)
        raise UserError(
            f"The model must give {num_classes} scores an image, one a class, not {actual}."
        )

    norm_is_new = {}
    for name, module in model.named_modules():
        running_mean = getattr(module, "running_mean", None)
        if running_mean is not None:
            norm_is_new[name] = not running_mean.any()
    return Probe(
        images=images,
        logits=logits.detach(),
        calls=list(trace.calls),
        used_parameters=_used_parameters(model, logits),
        head=_classifiers(model, logits, trace),
        norm_is_new=norm_is_new,
        activation_bytes={name: trace.saved_bytes[name] for name in trace.calls},
        shapes=trace.shapes,
    )


class _Trace:
    """Hooks that note the calls and count the saved activations, without keeping any."""

    def __init__(self, model: nn.Module) -> None:
        self.calls: dict[str, None] = {}  # an ordered set
        self.saved_bytes: Counter[str] = Counter()
        self.layer_of_node: dict[Any, str] = {}  # autograd node -> the layer whose output it is
        self.shapes: dict[str, tuple[Shape, Shape]] = {}
        self._running: list[str] = []
        self._counted = {StorageWeakRef(p.untyped_storage()) for p in model.parameters()}
        for name, module in model.named_modules():
            module.register_forward_pre_hook(partial(self._enter, name))
            module.register_forward_hook(partial(self._leave, name), always_call=True)

    def count_saved(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        key = StorageWeakRef(storage)
        if key not in self._counted:
            self._counted.add(key)
            self.saved_bytes.update(dict.fromkeys(self._running, storage.nbytes()))

    def _enter(self, name: str, _module: nn.Module, _inputs: object) -> None:
        self.calls[name] = None
        self._running.append(name)

    def _leave(self, name: str, module: nn.Module, inputs: object, output: object) -> None:
        self._running.pop()
        self.shapes.setdefault(name, (_first_shape(inputs), _first_shape(output)))
        has_matrix = any(parameter.ndim > 1 for parameter in module.parameters(recurse=False))
        if name and has_matrix and isinstance(output, torch.Tensor):
            self.layer_of_node.setdefault(output.grad_fn, name)


def _first_shape(values: object) -> Shape:
    first = values[0] if isinstance(values, tuple) and values else values
    return tuple(first.shape) if isinstance(first, torch.Tensor) else ()


def _refuse_backward(_: object) -> torch.Tensor:
    raise RuntimeError("it takes gradients inside its forward pass")


def _autograd_nodes(logits: torch.Tensor, stop_at: Container[Any] = ()) -> Iterator[Any]:
    visited = set()
    pending = [logits.grad_fn]
    while pending:
        node = pending.pop()
        if node is None or node in visited:
            continue
        visited.add(node)
        yield node
        if node not in stop_at:
            pending += [earlier for earlier, _ in node.next_functions]


def _used_parameters(model: nn.Module, logits: torch.Tensor) -> set[str]:
    leaves = {id(node.variable) for node in _autograd_nodes(logits) if hasattr(node, "variable")}
    return {name for name, parameter in model.named_parameters() if id(parameter) in leaves}


def _classifiers(model: nn.Module, logits: torch.Tensor, trace: _Trace) -> tuple[str, ...]:
    """The last layers on each path to the logits that have a row for each class.

    Where there is none, the last layer that ran counts as the classifier.
    """
    nodes = _autograd_nodes(logits, stop_at=trace.layer_of_node)
    last_on_a_path = {trace.layer_of_node.get(node) for node in nodes}
    num_classes = logits.shape[1]
    layers = []
    classifiers = []
    for name in trace.calls:
        if not name or is_adapter(name):
            continue
        shapes = [p.shape for p in model.get_submodule(name).parameters(recurse=False)]
        if shapes:
            layers.append(name)
        if name in last_on_a_path and any(num_classes in shape[:2] for shape in shapes):
            classifiers.append(name)
    return tuple(classifiers or layers[-1:])


def head_gives_logits(model: nn.Module, probe: Probe) -> bool:
    """Whether the logits are the mean output of plain classifiers, with nothing done after."""
    model = structural_copy(model).eval()
    layers = [model.get_submodule(name) for name in probe.head]
    num_classes = probe.logits.shape[1]
    if not layers:
        return False
    for layer in layers:
        if not isinstance(layer, nn.Linear | nn.Conv2d) or len(layer.weight) != num_classes:
            return False
    # Values of both signs, and too large to pass any activation function unchanged.
    large = torch.arange(num_classes) + 9.0
    for values in (large, -large):
        hooks = [layer.register_forward_hook(partial(_replace_output, values)) for layer in layers]
        with torch.no_grad():
            logits = model(probe.images.clone())
        for hook in hooks:
            hook.remove()
        if not torch.allclose(logits[0], values, rtol=1e-4):
            return False
    return True


def _replace_output(
    values: torch.Tensor, layer: nn.Module, _inputs: object, output: torch.Tensor
) -> torch.Tensor:
    if isinstance(layer, nn.Conv2d):
        values = values[:, None, None]
    return values.expand_as(output).clone()


def eval_mode_modules(
    modules: Iterable[str],
    stages: Sequence[Stage],
    probe: Probe,
    trainable: Collection[str],
    update_batchnorm: str | None,
) -> set[str]:
    """Frozen modules run in evaluation mode: no dropout, and BatchNorm keeps its statistics.

    A module without parameters follows the nearest one around it that has some. One that lies loose
    between the stages, such as dropout before the head, belongs to none and stays in training mode.
    """
    owners = _parameter_owners(stages)
    training = {module for name in trainable for module in lineage(name)}
    frozen = set()
    loose = set()
    for name in modules:
        enclosing = [parent for parent in lineage(name) if parent in owners]
        if not enclosing:
            loose.add(name)
        elif enclosing[-1] not in training:
            frozen.add(name)

    norms = probe.norm_is_new.keys()
    if update_batchnorm == "all":
        return frozen - norms
    # Pretrained statistics describe what comes before them, so they stay while that is frozen.
    for name in probe.calls:
        if name in owners and name in training:
            break
        if name in loose and name in norms and not probe.norm_is_new[name]:
            frozen.add(name)
    return frozen | (norms - updatable_norms(probe, update_batchnorm))


def _parameter_owners(stages: Sequence[Stage]) -> set[str]:
    """The modules that hold parameters, apart from the containers around the stages."""
    owners = set()
    containers = set()
    for stage in stages:
        for name in stage.parameters:
            owners.update(lineage(name))
        for module in stage.modules:
            containers.update(lineage(module)[:-1])
    return owners - containers


def updatable_norms(probe: Probe, update_batchnorm: str | None) -> set[str]:
    """The BatchNorm layers that use batch statistics once they are thawed."""
    if update_batchnorm == "new":
        return {name for name, is_new in probe.norm_is_new.items() if is_new}
    return set(probe.norm_is_new)


def body_uses_batch_statistics(
    stages: Sequence[Stage], probe: Probe, update_batchnorm: str | None
) -> bool:
    """Whether each stage between the stem and the head does, once it is thawed."""
    norms = updatable_norms(probe, update_batchnorm)
    body = stages[1:-1]
    for stage in body:
        if not any(is_within_any(norm, stage.modules) for norm in norms):
            return False
    return bool(body)
