"""Our heads, by the names that `model.head_type` and model folders give them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from finetune_app.models.heads.head import Head, Tap
from finetune_app.models.heads.patches import Patches, as_map

# `depths`: one linear layer on the means of earlier stages and on the library's own features.


class Depths(Head):
    earlier_stages, takes_pooled = 2, True

    def create(self, classes: int) -> nn.Module:
        return nn.Linear(sum(self.widths), classes)

    def join(self, found: Sequence[torch.Tensor], images: torch.Tensor) -> torch.Tensor:
        *maps, pooled = found
        return torch.cat([*(own.float().flatten(2).mean(2) for own in maps), pooled.float()], 1)


# `grid`: as `depths`, and the mean of each quarter of the finer map, to tell where things are.


class Grid(Depths):
    @property
    def widths(self) -> tuple[int, ...]:
        return 4 * self.taps[0].width, *super().widths

    def join(self, found: Sequence[torch.Tensor], images: torch.Tensor) -> torch.Tensor:
        finer = as_map(found[0], *images.shape[2:]).float()
        # By slices, as ONNX has no adaptive pooling for a side of odd length.
        rows, columns = (
            (slice((side + 1) // 2), slice(side // 2, None)) for side in finer.shape[2:]
        )
        quarters = [finer[:, :, row, column].mean((2, 3)) for row in rows for column in columns]
        return torch.cat([*quarters, super().join(found, images)], 1)


# Our heads, by the names that `model.head_type` and model folders give them.


POOLED = "pooled"  # the library's own head, for which there is no `Head`
HEADS: dict[str, type[Head]] = {"depths": Depths, "grid": Grid, "patches": Patches}


def is_local(kind: str) -> bool:
    return kind != POOLED and HEADS[kind].is_local


def stored_head(record: dict[str, Any] | None) -> Head | None:
    if not record:
        return None
    return replace(HEADS[record["kind"]](**record), taps=[Tap(**tap) for tap in record["taps"]])
