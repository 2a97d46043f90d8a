"""The one way to run a model whose weights stand still, for its logits, features or activations.

It gives what the model gives, to rounding, and is faster in three ways: BatchNorm is folded into
the convolution before it, a CPU takes batches that fit its caches, and a GPU compiles no kernels.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from finetune_app.core.hardware import autocast
from finetune_app.models.network import Cut, Network, layer_inputs, pooled

# In a batch, for each thread. Past this, feature maps leave the CPU's caches: MobileNetV3 takes
# 66 ms for a 592 px image alone, and 187 ms for each in a batch of 26.
_CPU_BATCH_VALUES = 4 * 3 * 224**2
_PLAIN_IMAGES = 24  # folding takes about as long as it saves on so many
# By name, so that timm need not be imported. Other subclasses may compute anything.
_CONVOLUTIONS = ("torch.nn.modules.conv.Conv2d", "timm.layers.conv2d_same.Conv2dSame")
_NORMS = ("torch.nn.modules.batchnorm.BatchNorm2d", "timm.layers.norm_act.BatchNormAct2d")


class FrozenNetwork:
    """Runs a module that is in evaluation mode, from `start` or the images, up to any `stop`.

    The module is left as it is. Make a new one of these once its weights have changed.
    """

    def __init__(
        self,
        module: nn.Module,
        precision: str,
        start: Cut | None = None,
        stop: Cut | None = None,
    ) -> None:
        self._module = _replaced(module, _native_depthwise(module))
        self._precision = precision
        self._cuts = (start, stop)
        self._plain_images_left: float = _PLAIN_IMAGES
        self._network = self._between_cuts(self._module)

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        return torch.cat([self._run(batch) for batch in self._batches(inputs)])

    def with_inputs_of(
        self, layer: nn.Module, inputs: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The outputs, and what this layer of the module took."""
        outputs = []
        taken = []
        batches = self._batches(inputs)
        with layer_inputs(layer) as captured:
            for batch in batches:
                outputs.append(self._run(batch))
                taken.append(captured.pop())
        return torch.cat(outputs), torch.cat(taken)

    def with_features(
        self, layer: nn.Module, inputs: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The outputs, and (N, D) features: the layer's input, averaged over any positions."""
        outputs, taken = self.with_inputs_of(layer, inputs)
        return outputs, pooled(taken, layer)

    def fold(self, inputs: torch.Tensor) -> None:
        """Now, as for a timing. Otherwise it waits until enough images have come."""
        self._plain_images_left = math.inf
        self._network = self._between_cuts(self._folded_copy(inputs[:1]))

    def _batches(self, inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        self._plain_images_left -= len(inputs)
        if self._plain_images_left < 0:
            self.fold(inputs)
        if inputs.is_cpu:
            return inputs.split(cpu_batch_size(inputs[0].numel()))
        return (inputs,)

    def _run(self, batch: torch.Tensor, network: nn.Module | None = None) -> torch.Tensor:
        # Not inference_mode: after a first forward pass under that, FSDP cannot train.
        with torch.no_grad(), autocast(batch.device, self._precision):
            outputs: torch.Tensor = (self._network if network is None else network)(batch)
        return outputs

    def _between_cuts(self, module: nn.Module) -> nn.Module:
        if not any(self._cuts):
            return module
        network = Network(module)
        network.start, network.stop = self._cuts
        return network

    def _folded_copy(self, example: torch.Tensor) -> nn.Module:
        unfolded = self._module
        if not _layers_of(unfolded, _NORMS):
            return unfolded

        replacements: dict[nn.Module, nn.Module] = {}
        originals = set()
        for convolution, norm in self._trace(unfolded, example).pairs(unfolded):
            replacements[convolution] = _folded(convolution, norm)
            replacements[norm] = getattr(norm, "act", nn.Identity())  # timm's brings its activation
            originals |= {id(convolution.weight), id(norm.running_mean)}
        folded = _replaced(unfolded, replacements)
        # A model may also reach a layer other than by its name, and would then be half folded.
        if originals and originals & self._trace(folded, example).layers_run():
            return unfolded
        return folded

    def _trace(self, module: nn.Module, example: torch.Tensor) -> "_Trace":
        example = example.clone()  # a model may overwrite its input
        with _Trace() as trace:
            self._run(example, self._between_cuts(module))
        return trace


class WrappedNetwork(FrozenNetwork):
    """For a model that must run as it is, as under FSDP, whose ranks make the same passes."""

    def __init__(self, model: nn.Module, precision: str) -> None:
        self._network = model
        self._precision = precision

    def fold(self, inputs: torch.Tensor) -> None:
        pass

    def _batches(self, inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return (inputs,)


def cpu_batch_size(values_per_image: int) -> int:
    """The most images that a CPU should take in one pass without gradients."""
    return max(1, torch.get_num_threads() * _CPU_BATCH_VALUES // values_per_image)


class _Trace(TorchFunctionMode):
    """Notes what takes each convolution's output, and where each BatchNorm's input comes from.

    A convolution goes by the id of its weight, a BatchNorm by that of its mean, others by None.
    """

    def __init__(self) -> None:
        super().__init__()
        self._made_by = WeakIdKeyDictionary()
        self._users: dict[int, set[int | None]] = defaultdict(set)
        self._sources: dict[int, set[int | None]] = defaultdict(set)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, int | torch.Size | torch.dtype | torch.device):  # reads no values
            return result
        user = None
        if func is functional.batch_norm:
            user = id(args[1])
            self._sources[user].add(self._made_by.get(args[0]))
        for argument in tree_leaves((args, kwargs)):
            if isinstance(argument, torch.Tensor) and argument in self._made_by:
                self._users[self._made_by[argument]].add(user)
        if func is functional.conv2d and len(args) > 1:
            self._made_by[result] = id(args[1])
        return result

    def layers_run(self) -> set[int]:
        return {*self._users, *self._sources}

    def pairs(self, module: nn.Module) -> list[tuple[Any, Any]]:
        """Each convolution that feeds one BatchNorm alone, with that, if nothing else feeds it."""
        norms = {
            id(norm.running_mean): norm
            for norm in _layers_of(module, _NORMS)
            if norm.running_mean is not None and not norm.training
        }
        pairs = []
        for convolution in _layers_of(module, _CONVOLUTIONS):
            user, *other_users = self._users.get(id(convolution.weight)) or [None]
            if other_users or user not in norms or len(self._sources[user]) > 1:
                continue
            norm = norms[user]
            # A hook would see other values than it does now.
            if not (convolution._forward_hooks or norm._forward_pre_hooks or norm._forward_hooks):
                pairs.append((convolution, norm))
        return pairs


def _layers_of(module: nn.Module, kinds: Collection[str]) -> list[Any]:
    return [
        layer
        for layer in module.modules()
        if f"{type(layer).__module__}.{type(layer).__name__}" in kinds
    ]


@torch.no_grad()
def _folded(convolution: nn.Conv2d, norm: Any) -> nn.Module:
    weight, bias = nn.utils.fuse_conv_bn_weights(
        convolution.weight,
        convolution.bias,
        norm.running_mean,
        norm.running_var,
        norm.eps,
        norm.weight,
        norm.bias,
    )
    folded = _shallow_copy(convolution)
    folded.weight = weight
    folded.bias = bias
    if weight.is_cpu:  # or each pass would convert it
        weight.data = weight.contiguous(memory_format=torch.channels_last)
    return folded


def _native_depthwise(module: nn.Module) -> dict[nn.Module, nn.Module]:
    """Copies of the depthwise convolutions that take their channels first, in torch's own kernel.

    With the channels last, cuDNN compiles a kernel for each layer and each size of batch or image.
    On an H100 that takes 2 s for MobileNetV3, and the slower kernel costs 0.06 ms an image.
    """
    copies: dict[nn.Module, nn.Module] = {}
    for layer in _layers_of(module, _CONVOLUTIONS):
        if layer.weight.is_cuda and 1 < layer.groups == layer.in_channels:
            native = _shallow_copy(layer)
            weight = native.weight.detach().clone(memory_format=torch.contiguous_format)
            native.weight = nn.Parameter(weight, requires_grad=False)
            native._forward_pre_hooks = native._forward_pre_hooks.copy()
            native.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
            copies[layer] = native
    return copies


def _replaced(module: nn.Module, replacements: dict[nn.Module, nn.Module]) -> nn.Module:
    """A module with these parts replaced, which shares all other parts and all hooks."""
    if module in replacements or not replacements:
        return replacements.get(module, module)
    children = {
        name: child if child is None else _replaced(child, replacements)
        for name, child in module._modules.items()
    }
    if children == module._modules:
        return module
    parent: nn.Module = _shallow_copy(module)
    parent._modules = children
    return parent


def _shallow_copy(module: nn.Module) -> Any:
    shallow = copy.copy(module)
    shallow._parameters = module._parameters.copy()
    return shallow
