"""Frozen modules run in evaluation mode: no dropout, and BatchNorm keeps its statistics."""

from collections import Counter
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.modules.lazy import LazyModuleMixin

from finetune_app.core.errors import UserError, as_user_error
from finetune_app.models.heads.head import design_of
from finetune_app.models.mapped import structural_copy
from finetune_app.models.stages import Stage, is_adapter, is_within, lineage

# Learn how a model runs from one forward pass, since its attributes' order can mislead.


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


class _Recorder:
    """Hooks that note the calls and count the saved activations, without keeping any."""

    def __init__(self, model: nn.Module) -> None:
        self.calls: dict[str, None] = {}
        self.saved_bytes: Counter[str] = Counter()
        self.layers: dict[Any, str] = {}  # autograd node -> the layer that it is the output of
        self.shapes: dict[str, tuple[Shape, Shape]] = {}
        self._running: list[str] = []
        self._counted = {StorageWeakRef(p.untyped_storage()) for p in model.parameters()}
        for name, module in model.named_modules():
            module.register_forward_pre_hook(partial(self._enter, name))
            module.register_forward_hook(partial(self._leave, name), always_call=True)

    def _enter(self, name: str, _module: nn.Module, _inputs: object) -> None:
        self.calls[name] = None
        self._running.append(name)

    def _leave(self, name: str, module: nn.Module, inputs: object, output: object) -> None:
        self._running.pop()
        self.shapes.setdefault(name, (_shape(inputs), _shape(output)))
        has_matrix = any(p.ndim > 1 for p in module.parameters(recurse=False))
        if name and has_matrix and isinstance(output, torch.Tensor):
            self.layers.setdefault(output.grad_fn, name)

    def count(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        if (key := StorageWeakRef(storage)) not in self._counted:
            self._counted.add(key)
            self.saved_bytes.update(dict.fromkeys(self._running, storage.nbytes()))


def _shape(values: object) -> Shape:
    first = values[0] if isinstance(values, tuple) and values else values
    return tuple(first.shape) if isinstance(first, torch.Tensor) else ()


def probe_model(model: nn.Module, shape: int | tuple[int, ...], classes: int) -> Probe:
    """`shape` is one input's, or the size of an RGB one.

    Of a tiled input, one tile is run.
    Runs a copy, so the model keeps its requires_grad flags and caches nothing.
    """
    channels, height, width = (3, shape, shape) if isinstance(shape, int) else (3, *shape)[-3:]
    if (design := design_of(model)) and design.tile:
        height, width = design.tile
    images = torch.randn(1, channels, height, width, generator=torch.Generator().manual_seed(0))
    images = images.contiguous(memory_format=torch.channels_last)
    size = height if height == width else f"{height} x {width}"
    bands = f" of {channels} bands (data.bands)" * (channels != 3)
    problem = f"The model fails on a {size} px image (data.image_size){bands}"
    with as_user_error(problem, RuntimeError, AssertionError, ValueError):
        if any(isinstance(module, LazyModuleMixin) for module in model.modules()):
            with torch.no_grad():  # lazy layers take their shapes from a first pass
                model.eval()(images.clone())
        model = structural_copy(model).eval()
        for parameter in model.parameters():
            parameter.requires_grad_(parameter.is_floating_point())
        recorder = _Recorder(model)
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(recorder.count, _no_use):
            logits = model(images.clone())
    if not isinstance(logits, torch.Tensor) or logits.shape != (1, classes):
        found = tuple(logits.shape[1:]) if isinstance(logits, torch.Tensor) else type(logits)
        raise UserError(f"The model must give {classes} scores an image, one a class, not {found}.")

    leaves = {id(node.variable) for node in _walk_back(logits) if hasattr(node, "variable")}
    means = {name: getattr(module, "running_mean", None) for name, module in model.named_modules()}
    return Probe(
        images=images,
        logits=logits.detach(),
        calls=list(recorder.calls),
        used_parameters={name for name, p in model.named_parameters() if id(p) in leaves},
        head=_classifiers(model, logits, recorder),
        norm_is_new={name: not mean.any() for name, mean in means.items() if mean is not None},
        activation_bytes={name: recorder.saved_bytes[name] for name in recorder.calls},
        shapes=recorder.shapes,
    )


def head_gives_logits(model: nn.Module, probe: Probe) -> bool:
    """Whether the logits are the mean output of plain classifiers, with nothing done after."""
    model = structural_copy(model).eval()
    layers = [model.get_submodule(name) for name in probe.head]
    classes = probe.logits.shape[1]
    rows = [
        isinstance(layer, nn.Linear | nn.Conv2d) and len(layer.weight) == classes
        for layer in layers
    ]
    if not (rows and all(rows)):
        return False
    # Values of both signs, and too large to pass any activation function unchanged.
    for planted in (torch.arange(classes) + 9.0, -torch.arange(classes) - 9.0):
        hooks = [layer.register_forward_hook(partial(_plant, planted)) for layer in layers]
        with torch.no_grad():
            logits = model(probe.images.clone())
        for hook in hooks:
            hook.remove()
        if not torch.allclose(logits[0], planted, rtol=1e-4):
            return False
    return True


def _plant(values: torch.Tensor, layer: nn.Module, _: object, output: torch.Tensor) -> torch.Tensor:
    shaped = values[:, None, None] if isinstance(layer, nn.Conv2d) else values
    return shaped.expand_as(output).clone()


def _no_use(_: object) -> torch.Tensor:
    raise RuntimeError("it takes gradients inside its forward pass")


def _walk_back(logits: torch.Tensor, stops: Container[Any] = ()) -> Iterator[Any]:
    seen, pending = set(), [logits.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            if node not in stops:
                pending += [earlier for earlier, _ in node.next_functions]


def _classifiers(model: nn.Module, logits: torch.Tensor, recorder: _Recorder) -> tuple[str, ...]:
    """The last layers on each path to the logits that have a row for each class."""
    last = {recorder.layers.get(node) for node in _walk_back(logits, recorder.layers)}
    owned = {
        name: list(model.get_submodule(name).parameters(recurse=False))
        for name in recorder.calls
        if name and not is_adapter(name)
    }
    owners = [name for name in owned if owned[name]]
    found = [
        name
        for name in owners
        if name in last and any(logits.shape[1] in p.shape[:2] for p in owned[name])
    ]
    return tuple(found or owners[-1:])


# Frozen modules run in evaluation mode: no dropout, and BatchNorm keeps its statistics.


def evaluating_modules(
    modules: Iterable[str],
    stages: Sequence[Stage],
    probe: Probe,
    trainable: Collection[str],
    update_batchnorm: str | None,
) -> set[str]:
    """A module without parameters follows the nearest one around it that has some."""
    with_parameters = {m for stage in stages for name in stage.parameters for m in lineage(name)}
    learning = {module for name in trainable for module in lineage(name)}
    in_stages = {module for stage in stages for module in stage.modules}
    # What lies loose in these, such as dropout before the head, belongs to no stage and trains.
    around_stages = {holder for module in in_stages for holder in lineage(module)[:-1]}
    holding = with_parameters - around_stages
    frozen, loose = set(), set()
    for name in modules:
        holders = [holder for holder in lineage(name) if holder in holding]
        if not holders:
            loose.add(name)
        elif holders[-1] not in learning:
            frozen.add(name)

    norms = probe.norm_is_new.keys()
    if update_batchnorm == "all":
        return frozen - norms
    # Pretrained statistics describe what comes before them, so they stay while that is frozen.
    for name in probe.calls:
        if name in holding and name in learning:
            break
        if name in loose and name in norms and not probe.norm_is_new[name]:
            frozen.add(name)
    return frozen | (norms - updatable_norms(probe, update_batchnorm))


def updatable_norms(probe: Probe, update_batchnorm: str | None) -> set[str]:
    """The BatchNorm layers that use batch statistics once they are thawed."""
    only_new = update_batchnorm == "new"
    return {name for name, is_new in probe.norm_is_new.items() if is_new or not only_new}


def body_uses_batch_statistics(
    stages: Sequence[Stage], probe: Probe, update_batchnorm: str | None
) -> bool:
    """Whether each stage between the stem and the head does, once it is thawed."""
    norms, body = updatable_norms(probe, update_batchnorm), stages[1:-1]
    return bool(body) and all(
        any(is_within(norm, module) for norm in norms for module in stage.modules) for stage in body
    )
