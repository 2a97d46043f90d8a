"""The small pretrained network whose features show which images look alike."""

from functools import cached_property

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn

from finetune_app.core.errors import UserError
from finetune_app.data.images.decode import size_of
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.data.samples import Source
from finetune_app.models.weights import cached_file, hub_file

NETWORK = "mobilenetv3_small_100.lamb_in1k"
_REPOSITORY, _FILES = f"timm/{NETWORK}", ["model.safetensors"]
_LARGEST_SIDE, _STRIDE = 128, 32
_SIZES_SAMPLED = 16
_BATCH = 32

Weights = dict[str, torch.Tensor]


class SmallEmbedder:
    """Builds its network when it is first called, which a cached data set never does."""

    widths: tuple[int, ...] = (24, 48, 576)

    def __init__(self, weights: Weights, side: int, device: torch.device) -> None:
        self._weights, self._device = weights, device
        self.side = side
        self.key = f"{NETWORK} {side}"

    @cached_property
    def _network(self) -> nn.Module:
        import timm

        with torch.device("meta"):  # quicker, and it leaves the random state alone
            network = timm.create_model(NETWORK, features_only=True, out_indices=(2, 3, 4))
        network.load_state_dict(self._weights, strict=False, assign=True)
        return network.eval().to(self._device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    @torch.no_grad()
    def __call__(self, previews: np.ndarray) -> torch.Tensor:
        features = []
        for batch in torch.from_numpy(previews).split(_BATCH):
            pixels = batch.to(self._device).permute(0, 3, 1, 2).float()
            # Another exposure of the same thing must give the same features.
            spread, mean = torch.std_mean(pixels, (1, 2, 3), keepdim=True)
            stages = self._network((pixels - mean) / (spread + 1))
            features.append(torch.cat([stage.mean((2, 3)) for stage in stages], 1).half().cpu())
        return torch.cat(features)


def embedder_weights(download: bool) -> Weights | None:
    """None if they are not in the download cache, and cannot or may not be fetched."""
    try:
        file = (hub_file if download else cached_file)(_REPOSITORY, _FILES)
    except UserError:
        return None
    return load_file(file) if file else None


def embedder_side(source: Source, preprocessing: Preprocessing) -> int:
    """Enlarging small images would only cost time."""
    sample = source.spread_sample(_SIZES_SAMPLED)
    sizes = source.survey(sample, lambda content: size_of(content, preprocessing))
    longest = max(map(max, sizes.values()), default=1)
    return min(_LARGEST_SIDE, _STRIDE * -(-longest // _STRIDE))
