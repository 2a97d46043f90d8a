"""A model on its engine: all that training needs, with no engine left to tell apart."""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from finetune_app.config import Config
from finetune_app.engines import torch_private, trainable
from finetune_app.engines.buffers import Buffers
from finetune_app.engines.recompute import recompute_activations
from finetune_app.engines.shards import Shards, Tensors
from finetune_app.engines.strategy import Strategy
from finetune_app.engines.units import choose_units
from finetune_app.engines.wrappers import wrap
from finetune_app.models.layout import Layout
from finetune_app.models.network import PREFIX, Cut, Network
from finetune_app.runtime.world import World


class Engine:
    """Takes the backbone over. Every name here is the backbone's own."""

    def __init__(
        self, backbone: nn.Module, layout: Layout, strategy: Strategy, config: Config, world: World
    ) -> None:
        if config.train.sync_batchnorm:
            from timm.layers import convert_sync_batchnorm  # also knows timm's BatchNormAct2d

            backbone = convert_sync_batchnorm(backbone)
        self.compiled = config.engine.compile
        self._prepared: object = None
        self._network = Network(backbone)
        self.modules = dict(backbone.named_modules())
        shapes = {name: parameter.shape for name, parameter in backbone.named_parameters()}
        self.state_names = _first_names(backbone)
        buffer_names = [name for name, _ in backbone.named_buffers() if name in self.state_names]

        units = list(choose_units(backbone, layout.stages, layout.blocks, config.wrap))
        for name in {*units, *layout.blocks}:
            _keep_input_intact(self.modules[name])
        for module in self.modules.values():
            if isinstance(module, nn.GroupNorm) and world.device.type == "cpu":
                module.register_forward_pre_hook(_contiguous_above_frozen_layers)
        if config.engine.compile:
            # For each block: training or evaluating, in two precisions, with two batch sizes.
            torch_private.allow_compiled_variants(8 * len(layout.blocks))
        for block in (self.modules[name] for name in layout.blocks):
            if config.engine.compile:
                block.forward = torch.compile(block.forward)
            if config.engine.activation_checkpointing:
                recompute_activations(block)
        unit_modules = [self.modules[name] for name in units]
        self.model = wrap(self._network, unit_modules, strategy, config.engine, world)

        wrapped = trainable.named_parameters(self.model)
        parameters = {name: wrapped[PREFIX + name] for name in shapes}
        self.shards = Shards(parameters, shapes, strategy.shard_size, world)
        self.buffers = Buffers(self.modules, buffer_names, world)

    def set_trainable(self, names: Sequence[str]) -> None:
        self.model = trainable.set_trainable(self.model, [PREFIX + name for name in names])
        if self.compiled:
            # Each thaw needs new graphs, and a few would use up torch's recompile limit.
            torch.compiler.reset()

    def prepare(self, cut: Cut | None, training: bool, evaluating: Collection[str] = ()) -> None:
        """Take inputs at this cut, in this mode. The `evaluating` modules never train."""
        if self._prepared != (cut, training, evaluating):
            self._prepared = cut, training, evaluating
            self._network.start_from(cut)
            self.model.train(training)
            for name in evaluating:
                self.modules[name].training = False

    def load(self, weights: Tensors) -> None:
        """Overwrite this rank's parameters and buffers."""
        trainable.settle(self.model)  # a unit that is still gathered would keep the old values
        for name, tensor in self.shards.tensors().items():
            tensor.copy_(weights[name])
        self.buffers.load(weights)

    def accumulating(self, more_to_come: bool) -> AbstractContextManager[object]:
        # FSDP reduces after every micro-batch, because waiting would keep gradients unsharded.
        if more_to_come and isinstance(self.model, DistributedDataParallel):
            return self.model.no_sync()
        return nullcontext()


def _first_names(backbone: nn.Module) -> dict[str, str]:
    """Each key of the state dict, and the name that its tensor goes by if it is tied."""
    first: dict[int, str] = {}
    state = backbone.state_dict(keep_vars=True)
    return {name: first.setdefault(id(tensor), name) for name, tensor in state.items()}


def _contiguous_above_frozen_layers(
    norm: nn.Module, inputs: tuple[torch.Tensor, ...]
) -> tuple[torch.Tensor, ...]:
    """torch 2.9 crashes in GroupNorm's backward if a channels-last input needs no gradient."""
    if torch.is_grad_enabled() and any(parameter.requires_grad for parameter in norm.parameters()):
        return tuple(tensor if tensor.requires_grad else tensor.contiguous() for tensor in inputs)
    return inputs


def _keep_input_intact(module: nn.Module) -> None:
    """FSDP2 and recomputation both fail when a leading dropout or ReLU works in place."""
    while isinstance(module, nn.Sequential) and len(module):
        module = module[0]
    if hasattr(module, "inplace"):
        module.inplace = False  # type: ignore[assignment]
