"""Gather FSDP's shards in 16 bits, without changing what a step computes.

Autocast rounds the weights of linear and convolution layers anyway, so they can travel rounded.
All else travels exactly in the same message: norms, BatchNorm's included, biases and embeddings.
FSDP's own `param_dtype` would round those too, and would rule out validating in fp32.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import nn

from finetune_app.models.lora import AdaptedConv2d, AdaptedLinear

# Past this, the list of their positions would cost more memory than the saving is worth.
_MOST_EXACT_SHARE = 0.1
_ROUNDING_LAYERS = {
    nn.Linear.forward: "weight",
    nn.Conv2d.forward: "weight",
    AdaptedLinear.forward: "weight",
    AdaptedConv2d.forward: "weight",
    nn.MultiheadAttention.forward: "in_proj_weight",
}


def rounded_by_autocast(model: nn.Module) -> set[str]:
    """Parameter names. A subclass with its own `forward` may use its weight in fp32."""
    rounded, exact = set[nn.Parameter](), set[nn.Parameter]()
    for module in model.modules():
        weight = _ROUNDING_LAYERS.get(type(module).forward)
        for name, parameter in module.named_parameters(recurse=False):
            (rounded if name == weight else exact).add(parameter)
    rounded -= exact
    return {name for name, parameter in model.named_parameters() if parameter in rounded}


class HalfGather:
    """The all-gather of one FSDP unit in 16 bits."""

    def __init__(
        self, exact: Sequence[range], shard_length: int, ranks: int, device: torch.device
    ) -> None:
        """`exact` has the runs of the gathered vector that must not be rounded."""
        positions = torch.cat([torch.arange(run.start, run.stop) for run in [*exact, range(0)]])
        owners = positions // shard_length
        of_rank = [positions[owners == rank] % shard_length for rank in range(ranks)]
        # All ranks send equally many. The filler is position 0, for which exact is as good.
        self._exact = nn.utils.rnn.pad_sequence([*of_rank, positions.new_zeros(1)], True)[:ranks]
        self._exact = self._exact.to(device)

    @staticmethod
    def pays(exact: Sequence[range], length: int) -> bool:
        return sum(map(len, exact)) <= _MOST_EXACT_SHARE * length

    def __call__(
        self,
        gathered: torch.Tensor,
        shard: torch.Tensor,
        group: dist.ProcessGroup,
        dtype: torch.dtype,
    ) -> None:
        ranks, count = self._exact.shape
        exact_bits = shard.index_select(0, self._exact[group.rank()]).view(dtype)
        message = torch.cat([exact_bits, shard.to(dtype)])
        messages = message.new_empty(ranks, len(message))
        all_gather(messages.view(-1), message, group)
        exact_bits, rounded = messages.split([2 * count, len(shard)], dim=1)
        rows = gathered.view(ranks, -1).copy_(rounded)
        rows.scatter_(1, self._exact, exact_bits.contiguous().view(torch.float32))


def all_gather(gathered: torch.Tensor, shard: torch.Tensor, group: dist.ProcessGroup) -> None:
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # its old name
    gather(gathered, shard, group=group)
