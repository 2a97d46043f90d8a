"""`depths`: one linear layer on the means of earlier stages and on the library's own features."""

from collections.abc import Sequence

import torch
from torch import nn

from finetune_app.heads.head import Head, HeadDesign


class Depths(Head):
    replacement = nn.Identity  # so the library's model gives what its classifier would get

    @staticmethod
    def create(design: HeadDesign, classes: int) -> nn.Module:
        return nn.Linear(sum(design.widths), classes)

    @staticmethod
    def join(
        design: HeadDesign, found: Sequence[torch.Tensor], images: torch.Tensor
    ) -> torch.Tensor:
        *maps, pooled = found
        return torch.cat([*(own.float().flatten(2).mean(2) for own in maps), pooled.float()], 1)
