"""A wrapped model behind one interface, so that training never asks which engine it runs on."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from finetune_app.core.config import Config, EngineConfig
from finetune_app.core.hardware import PRECISIONS, to_host
from finetune_app.core.world import World
from finetune_app.engines import torch_private, trainable
from finetune_app.engines.gathering import Gathering, rounded_by_autocast
from finetune_app.engines.shards import Buffers, Shards, Tensors, checksum, local
from finetune_app.engines.strategy import Strategy, choose_units, recompute_activations, wrap
from finetune_app.models.frozen import FrozenNetwork, WrappedNetwork
from finetune_app.models.mapped import structural_copy
from finetune_app.models.network import PREFIX, Cut, Network
from finetune_app.models.stages import Layout, is_within_any

# A block is compiled for training and evaluation, in two precisions, with two batch sizes.
_GRAPHS_PER_BLOCK = 8


class Engine:
    """Wraps a copy of the backbone, so that the original keeps the starting weights.

    Parameters, buffers and modules go by their names in the backbone, whatever the wrapper adds.
    """

    def __init__(
        self,
        backbone: nn.Module,
        layout: Layout,
        strategy: Strategy,
        config: Config,
        world: World,
        precision: str,
    ) -> None:
        self.start = {name: parameter.detach() for name, parameter in backbone.named_parameters()}
        # The parameters that may differ from `start`. Only these are ever copied or saved.
        self.trained: set[str] = set()
        self.state_names = _canonical_names(backbone)
        self.compiled = config.engine.compile
        self._start_buffers = dict(backbone.named_buffers())
        self._stages = layout.stages
        self._is_sharded = strategy.shards_parameters
        self._mode: tuple[bool, Collection[str]] | None = None  # as `prepare` last set it

        backbone = structural_copy(backbone).train()  # drops what modules cache in evaluation mode
        if config.train.sync_batchnorm:
            from timm.layers import convert_sync_batchnorm  # also knows timm's BatchNormAct2d

            backbone = convert_sync_batchnorm(backbone)
        self._network = Network(backbone)

        # Wrapping changes names and parameters, so all that is looked up by name comes first.
        self.modules = dict(backbone.named_modules())
        buffer_names = [name for name, _ in backbone.named_buffers() if name in self.state_names]
        rounded_names = rounded_by_autocast(backbone)
        unit_names = choose_units(backbone, layout.stages, layout.blocks, config.wrap)
        units = [self.modules[name] for name in unit_names]
        blocks = [self.modules[name] for name in layout.blocks]
        adapters = []
        for stage in layout.stages:
            adapters += [backbone.get_parameter(name) for name in sorted(stage.adapters)]

        for module in units + blocks:
            _disable_leading_inplace(module)
        for module in self.modules.values():
            if isinstance(module, nn.GroupNorm) and world.device.type == "cpu":
                module.register_forward_pre_hook(_make_frozen_input_contiguous)
        _compile_and_checkpoint(blocks, config.engine)

        communicates_in_16_bits = (
            precision != "fp32"
            and strategy.shard_size > 1
            and config.engine.communication == "auto"
        )
        reduce_dtype = PRECISIONS[precision] if communicates_in_16_bits else None
        self.model = wrap(
            self._network, units, strategy, config.engine, world, adapters, reduce_dtype
        )

        wrapped = trainable.named_parameters(self.model)
        parameters = {name: wrapped[PREFIX + name] for name in self.start}
        self._gathering = Gathering(self.model, strategy.shard_size, config.engine, world)
        if communicates_in_16_bits:
            self._gathering.use_16_bits({parameters[name] for name in rounded_names})
        shapes = {name: tensor.shape for name, tensor in self.start.items()}
        self.shards = Shards(parameters, shapes, strategy.shard_size, world)
        self.buffers = Buffers(self.modules, buffer_names, world)
        self.start_checksums = self.shards.whole_checksums(self.start)

    def set_trainable(self, names: Sequence[str]) -> None:
        """Train exactly these parameters from now on. Call on every rank, between steps."""
        self._mark_trained(names)
        self.model = trainable.set_trainable(self.model, [PREFIX + name for name in names])
        self._gathering.keep_frozen_units()
        if self.compiled:
            # Each thaw needs new graphs, and a few thaws would use up torch's recompile limit.
            torch.compiler.reset()

    def prepare(
        self,
        start: Cut | None,
        training: bool,
        evaluating: Collection[str] = (),
        stop: Cut | None = None,
    ) -> None:
        """Make `model` run between these cuts. The `evaluating` modules stay in evaluation mode."""
        self._network.start = start
        self._network.stop = stop
        mode = (training, evaluating)
        if mode == self._mode:  # this runs before every step, and `train` visits every module
            return
        self._mode = mode
        self.model.train(training)
        for name in evaluating:
            self.modules[name].training = False

    def frozen(self, start: Cut | None, precision: str, stop: Cut | None = None) -> FrozenNetwork:
        """For one pass without gradients between these cuts. Use it up before any other call."""
        self.prepare(start, training=False, stop=stop)
        if self._is_sharded or self.compiled:
            return WrappedNetwork(self.model, precision)
        return FrozenNetwork(self._network.backbone, precision, start, stop)

    def accumulating(self, more_to_come: bool) -> AbstractContextManager[object]:
        """The context for one micro-batch's forward and backward pass."""
        # FSDP reduces after every micro-batch, because waiting would keep gradients unsharded.
        if more_to_come and isinstance(self.model, DistributedDataParallel):
            return self.model.no_sync()
        return nullcontext()

    def snapshot(self) -> Tensors:
        """Host copies of this rank's trained elements, and of the buffers' average."""
        names = [name for name in self.start if name in self.trained]
        return to_host(self.shards.tensors(names)) | self.buffers.averaged()

    def load(self, weights: Tensors) -> None:
        """Overwrite this rank's parameters and buffers. What is left out goes back to its start."""
        trainable.settle(self.model)  # a unit that is still gathered would keep the old values
        self._mark_trained(name for name in weights if name in self.start)
        for name, tensor in self.shards.tensors(self.trained).items():
            if name in weights:
                tensor.copy_(weights[name])
            else:
                tensor.copy_(self.starting_elements(name))
        self.buffers.load(self._start_buffers | weights)
        # Some modules cache values in evaluation mode, such as attention biases. This drops them.
        self.model.train()
        self._mode = None

    def starting_elements(self, name: str) -> torch.Tensor:
        """The starting values of this rank's shard of a parameter."""
        return self.shards.by_name[name].part_of(self.start[name])

    def checksum_below(self, stages: int) -> list[int]:
        """Checksums of the parameters and buffers in the lowest stages, equal on every engine."""
        names = [name for stage in self._stages[:stages] for name in stage.parameters]
        current = self.shards.whole_checksums(name for name in names if name in self.trained)
        checksums = [current.get(name, self.start_checksums[name]) for name in names]

        modules_above = [module for stage in self._stages[stages:] for module in stage.modules]
        for name, buffer in self.buffers.averaged().items():
            if not is_within_any(name, modules_above):
                checksums.append(int(checksum(buffer)))
        return checksums

    def _mark_trained(self, names: Iterable[str]) -> None:
        for name in names:
            parameter = self.shards.by_name[name].parameter
            # Unsharded on the CPU, a parameter shares its memory with `start` until now.
            if local(parameter).data_ptr() == self.start[name].data_ptr():
                parameter.data = parameter.data.clone()
            self.trained.add(name)


def _canonical_names(backbone: nn.Module) -> dict[str, str]:
    """Maps each key of the state dict to the first key of its tensor, which differs if tied."""
    first_name_by_id: dict[int, str] = {}
    names = {}
    for name, tensor in backbone.state_dict(keep_vars=True).items():
        names[name] = first_name_by_id.setdefault(id(tensor), name)
    return names


def _compile_and_checkpoint(blocks: Sequence[nn.Module], config: EngineConfig) -> None:
    if config.compile:
        torch_private.allow_compiled_variants(_GRAPHS_PER_BLOCK * len(blocks))
    for block in blocks:
        if config.compile:
            block.forward = torch.compile(block.forward)
        if config.activation_checkpointing:
            recompute_activations(block)


def _disable_leading_inplace(module: nn.Module) -> None:
    """FSDP2 and recomputation both fail when a leading dropout or ReLU overwrites its input."""
    while isinstance(module, nn.Sequential) and len(module):
        module = module[0]
    if hasattr(module, "inplace"):
        module.inplace = False  # type: ignore[assignment]


def _make_frozen_input_contiguous(
    norm: nn.Module, inputs: tuple[torch.Tensor, ...]
) -> tuple[torch.Tensor, ...]:
    """torch 2.9 crashes in GroupNorm's backward if a channels-last input needs no gradient."""
    if torch.is_grad_enabled() and any(parameter.requires_grad for parameter in norm.parameters()):
        return tuple(tensor if tensor.requires_grad else tensor.contiguous() for tensor in inputs)
    return inputs
