"""How far each stage's weights have moved from where the run started."""

from collections.abc import Sequence

import torch

from finetune_app.engines.shards import Shards
from finetune_app.models.stages import Stage


class Drift:
    def __init__(self, shards: Shards, stages: Sequence[Stage]) -> None:
        self._shards, self._stages = shards, stages
        self._start = shards.snapshot()

    def measure(self) -> dict[str, float]:
        """The distance moved, as a fraction of the length of the starting weights."""
        squares = torch.zeros(len(self._stages), 2, dtype=torch.float64)
        for row, stage in zip(squares, self._stages, strict=True):
            for name, now in self._shards.tensors(stage.parameters).items():
                start = self._start[name]
                row += torch.stack([torch.dist(now.cpu(), start), start.norm()]).square()
        moved, length = self._shards.total(squares).sqrt().T
        fractions = (moved / length.clamp(min=1e-12)).tolist()
        return dict(zip((stage.name for stage in self._stages), fractions, strict=True))
