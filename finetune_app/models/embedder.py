"""The small pretrained network whose features show which images look alike."""

import math
from functools import cached_property

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn

from finetune_app.core.errors import UserError
from finetune_app.data.images.decode import size_of
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.data.samples import Source
from finetune_app.models.frozen import FrozenNetwork
from finetune_app.models.mapped import Weights
from finetune_app.models.weights import cached_file, hub_file

NETWORK = "mobilenetv3_small_100.lamb_in1k"
_MAX_SIDE = 128
_STRIDE = 32  # of the network, so a side is a multiple of it
_SIZES_SAMPLED = 16
_BATCH_SIZE = 32


class SmallEmbedder:
    """Builds its network when it is first called, which a cached data set never does."""

    widths: tuple[int, ...] = (24, 48, 576)  # of the last three stages, whose means it joins

    def __init__(self, weights: Weights, side: int, device: torch.device) -> None:
        self._weights = weights
        self._device = device
        self.side = side
        self.key = f"{NETWORK} {side}"

    def __call__(self, previews: np.ndarray) -> torch.Tensor:
        """From uint8 images (N, side, side, 3) to half-precision features on the CPU."""
        features = []
        for batch in torch.from_numpy(previews).split(_BATCH_SIZE):
            pixels = batch.to(self._device).permute(0, 3, 1, 2).float()
            # Another exposure of the same thing must give the same features.
            std, mean = torch.std_mean(pixels, (1, 2, 3), keepdim=True)
            features.append(self._network((pixels - mean) / (std + 1)).half().cpu())
        return torch.cat(features)

    @cached_property
    def _network(self) -> FrozenNetwork:
        import timm

        with torch.device("meta"):  # quicker, and it leaves the random state alone
            network = timm.create_model(NETWORK, features_only=True, out_indices=(2, 3, 4))
        network.load_state_dict(self._weights, strict=False, assign=True)
        network.register_forward_hook(_joined_means)
        return FrozenNetwork(network.eval().to(self._device), "fp32")


def _joined_means(_network: nn.Module, _inputs: object, maps: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat([feature_map.mean((2, 3)) for feature_map in maps], 1)


def embedder_weights(download: bool) -> Weights | None:
    """None if they are not in the download cache, and cannot or may not be fetched."""
    find_file = hub_file if download else cached_file
    try:
        file = find_file(f"timm/{NETWORK}", ["model.safetensors"])
    except UserError:
        return None
    return load_file(file) if file else None


def embedder_side(source: Source, preprocessing: Preprocessing) -> int:
    """No larger than the images need, as enlarging small ones would only cost time."""
    sample = source.fixed_sample(_SIZES_SAMPLED)
    sizes = source.survey(sample, lambda content: size_of(content, preprocessing))
    longest = max((max(size) for size in sizes.values()), default=1)
    return min(_MAX_SIDE, math.ceil(longest / _STRIDE) * _STRIDE)
