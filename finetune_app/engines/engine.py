"""A model on its engine: all that training needs, with no engine left to tell apart."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from finetune_app.core.config import Config
from finetune_app.core.hardware import PRECISIONS, to_host
from finetune_app.core.world import World
from finetune_app.engines import torch_private, trainable
from finetune_app.engines.gathering import Gathering, rounded_by_autocast
from finetune_app.engines.shards import Buffers, Shards, Tensors, checksum, local
from finetune_app.engines.strategy import Strategy, choose_units
from finetune_app.engines.wrappers import recompute_activations, wrap
from finetune_app.models.mapped import structural_copy
from finetune_app.models.network import PREFIX, Cut, Network
from finetune_app.models.stages import Layout, is_within


class Engine:
    """Wraps a copy of the backbone, which keeps the starting weights. Names are the backbone's."""

    def __init__(
        self,
        backbone: nn.Module,
        layout: Layout,
        strategy: Strategy,
        config: Config,
        world: World,
        precision: str = "fp32",
    ) -> None:
        self.start = {name: parameter.detach() for name, parameter in backbone.named_parameters()}
        # The parameters that may differ from `start`. Only these are ever copied or saved.
        self.trained: set[str] = set()
        self.state_names = _first_names(backbone)
        self._start_buffers = dict(backbone.named_buffers())
        backbone = structural_copy(backbone).train()  # drops what modules cache in evaluation mode
        if config.train.sync_batchnorm:
            from timm.layers import convert_sync_batchnorm  # also knows timm's BatchNormAct2d

            backbone = convert_sync_batchnorm(backbone)
        self.compiled = config.engine.compile
        self._stages = layout.stages
        self._prepared: object = None
        self._network = Network(backbone)
        self.modules = dict(backbone.named_modules())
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
        adapters = [backbone.get_parameter(n) for s in layout.stages for n in sorted(s.adapters)]
        in_16_bits = precision != "fp32" and strategy.shard_size > 1
        in_16_bits &= config.engine.communication == "auto"
        rounded = rounded_by_autocast(backbone)
        reduce_dtype = PRECISIONS[precision] if in_16_bits else None
        self.model = wrap(
            self._network, unit_modules, strategy, config.engine, world, adapters, reduce_dtype
        )

        wrapped = trainable.named_parameters(self.model)
        parameters = {name: wrapped[PREFIX + name] for name in self.start}
        self._gathering = Gathering(self.model, strategy.shard_size, config.engine, world)
        if in_16_bits:
            self._gathering.use_16_bits({parameters[name] for name in rounded})
        shapes = {name: tensor.shape for name, tensor in self.start.items()}
        self.shards = Shards(parameters, shapes, strategy.shard_size, world)
        self.buffers = Buffers(self.modules, buffer_names, world)
        self.start_checksums = self.shards.whole_checksums(self.start)

    def set_trainable(self, names: Sequence[str]) -> None:
        self._detach_from_start(names)
        self.model = trainable.set_trainable(self.model, [PREFIX + name for name in names])
        self._gathering.keep_frozen_units()
        if self.compiled:
            # Each thaw needs new graphs, and a few would use up torch's recompile limit.
            torch.compiler.reset()

    def prepare(
        self,
        start: Cut | None,
        training: bool,
        evaluating: Collection[str] = (),
        stop: Cut | None = None,
    ) -> None:
        """Run between these cuts, in this mode. The `evaluating` modules never train."""
        self._network.start, self._network.stop = start, stop
        if self._prepared != (training, evaluating):
            self._prepared = training, evaluating
            self.model.train(training)
            for name in evaluating:
                self.modules[name].training = False

    def snapshot(self) -> Tensors:
        """Host copies of this rank's trained elements, and of the buffers' average."""
        trained = self.shards.tensors(name for name in self.start if name in self.trained)
        return to_host(trained) | self.buffers.averaged()

    def load(self, weights: Tensors) -> None:
        """Overwrite this rank's parameters and buffers. What is left out goes back to its start."""
        trainable.settle(self.model)  # a unit that is still gathered would keep the old values
        self._detach_from_start(name for name in weights if name in self.start)
        for name, tensor in self.shards.tensors(self.trained).items():
            tensor.copy_(weights[name] if name in weights else self.starting_elements(name))
        self.buffers.load(self._start_buffers | weights)
        # What a module caches in evaluation mode, such as attention biases, it drops here.
        self.model.train()
        self._prepared = None

    def starting_elements(self, name: str) -> torch.Tensor:
        return self.shards.by_name[name].part_of(self.start[name])

    def checksum_below(self, stages: int) -> list[int]:
        """Follows the parameters and buffers of the lowest stages, whatever the engine."""
        names = [name for stage in self._stages[:stages] for name in stage.parameters]
        trained = self.shards.whole_checksums(name for name in names if name in self.trained)
        above = [module for stage in self._stages[stages:] for module in stage.modules]
        buffers = [
            int(checksum(buffer))
            for name, buffer in self.buffers.averaged().items()
            if not any(is_within(name, module) for module in above)
        ]
        return [trained.get(name, self.start_checksums[name]) for name in names] + buffers

    def accumulating(self, more_to_come: bool) -> AbstractContextManager[object]:
        # FSDP reduces after every micro-batch, because waiting would keep gradients unsharded.
        if more_to_come and isinstance(self.model, DistributedDataParallel):
            return self.model.no_sync()
        return nullcontext()

    def _detach_from_start(self, names: Iterable[str]) -> None:
        """Unsharded on the CPU, a parameter shares its memory with `start` until it changes."""
        for name in names:
            parameter = self.shards.by_name[name].parameter
            if local(parameter).data_ptr() == self.start[name].data_ptr():
                parameter.data = parameter.data.clone()
            self.trained.add(name)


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
