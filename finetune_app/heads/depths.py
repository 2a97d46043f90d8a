"""`depths`: one linear layer on the means of earlier stages and on the library's own features."""

from collections.abc import Sequence

import torch
from torch import nn

from finetune_app.heads.head import Head


class Depths(Head):
    earlier_stages, takes_pooled = 2, True

    def create(self, classes: int) -> nn.Module:
        return nn.Linear(sum(self.widths), classes)

    def join(self, found: Sequence[torch.Tensor], images: torch.Tensor) -> torch.Tensor:
        *maps, pooled = found
        return torch.cat([*(own.float().flatten(2).mean(2) for own in maps), pooled.float()], 1)
