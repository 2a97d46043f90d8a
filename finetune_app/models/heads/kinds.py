"""Our heads. A new one is a subclass of `HeadDesign`, and a line in `HEADS`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import nn
from torch.nn import functional

from finetune_app.core.errors import UserError
from finetune_app.data.dataset import Dataset
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.models.heads.head import HEAD, HeadDesign, HeadFit, Tap
from finetune_app.models.heads.patch_fit import PatchFit, prime_on
from finetune_app.models.heads.patches import PatchHead, as_map
from finetune_app.tasks.task import Task

POOLED = "pooled"  # the library's own head, for which there is no `HeadDesign`


class Depths(HeadDesign):
    """One linear layer on the means of earlier stages and on the library's own features."""

    earlier_stages = 2
    takes_pooled = True

    def create(self, classes: int) -> nn.Module:
        return nn.Linear(sum(self.widths), classes)

    def join(self, tapped: Sequence[torch.Tensor], images: torch.Tensor) -> torch.Tensor:
        *maps, pooled = tapped
        means = [feature_map.float().flatten(2).mean(2) for feature_map in maps]
        return torch.cat([*means, pooled.float()], 1)


class Grid(Depths):
    """As `Depths`, and the mean of each quarter of the finer map, to tell where things are."""

    @property
    def widths(self) -> tuple[int, ...]:
        return 4 * self.taps[0].width, *super().widths

    def join(self, tapped: Sequence[torch.Tensor], images: torch.Tensor) -> torch.Tensor:
        finer = as_map(tapped[0], *images.shape[2:]).float()
        quarters = []
        # By slices, as ONNX has no adaptive pooling for a side of odd length.
        for rows in _halves(finer.shape[2]):
            for columns in _halves(finer.shape[3]):
                quarters.append(finer[:, :, rows, columns].mean((2, 3)))
        return torch.cat([*quarters, super().join(tapped, images)], 1)


class Patches(HeadDesign):
    """A `PatchHead` on every position of the middle stages."""

    earlier_stages = 4
    takes_pooled = False
    is_local = True
    # A crop would cut off the very spot that the label is about.
    augmentation: ClassVar[Mapping[str, Any]] = {"min_area": 1.0, "max_aspect": 1.0}
    about = (
        "Its head scores every position of an image. `predict(..., spots=5)` lists the "
        "strongest, and `full_resolution=True` takes a larger area at the scale of training."
    )

    def create(self, classes: int) -> nn.Module:
        return PatchHead(sum(self.widths) + sum(self.widths[:-2]), classes)

    def join(self, tapped: Sequence[torch.Tensor], images: torch.Tensor) -> torch.Tensor:
        *finer, last = [as_map(values, *images.shape[2:]) for values in tapped]
        # In the finest maps a flaw is a few positions among many, and may stand out either way.
        negated = (-feature_map for feature_map in finer[:-1])
        maps = [_max_pooled(feature_map, last.shape[2:]) for feature_map in (*negated, *finer)]
        channels_last = [feature_map.float().movedim(1, -1) for feature_map in (*maps, last)]
        return torch.cat(channels_last, 3).movedim(-1, 1)

    @classmethod
    def batch_size(cls, default: int, preprocessing: Preprocessing, ranks: int) -> int:
        """Its images may be far larger than usual, and a step holds their activations."""
        images_per_rank = max(2, preprocessing.at_once(default) // 4)
        return min(default, ranks * images_per_rank)

    def inherit(self, module: nn.Module, weights: Mapping[str, torch.Tensor]) -> None:
        name = f"{HEAD}.hidden"
        hidden = module.get_submodule(name)
        hidden.load_state_dict({key: weights[f"{name}.{key}"] for key in hidden.state_dict()})

    def prepare(self, module: nn.Module, dataset: Dataset, task: Task) -> None:
        prime_on(module, dataset, task)

    def start_fit(self, weights: Mapping[str, torch.Tensor], task: Task, images: int) -> HeadFit:
        return PatchFit(weights, task, images)


# By the names that `model.head_type` and model folders give them.
HEADS: dict[str, type[HeadDesign]] = {"depths": Depths, "grid": Grid, "patches": Patches}


def head_class(kind: str) -> type[HeadDesign]:
    """For the library's own head, it is `HeadDesign` itself with its defaults."""
    if kind == POOLED:
        return HeadDesign
    if kind not in HEADS:
        choices = ", ".join(["auto", POOLED, *HEADS])
        raise UserError(f"model.head_type must be one of {choices}, not the text {kind!r}.")
    return HEADS[kind]


def is_local(kind: str) -> bool:
    return head_class(kind).is_local


def stored_head(record: dict[str, Any] | None) -> HeadDesign | None:
    if not record:
        return None
    head = HEADS[record["kind"]](**record)
    taps = [Tap(tap["module"], tap["width"], tap["channel_axis"]) for tap in record["taps"]]
    return replace(head, taps=taps)


def _halves(side: int) -> tuple[slice, slice]:
    """They share the middle of an odd side."""
    return slice((side + 1) // 2), slice(side // 2, None)


def _max_pooled(feature_map: torch.Tensor, size: Sequence[int]) -> torch.Tensor:
    window = [math.ceil(a / b) for a, b in zip(feature_map.shape[2:], size, strict=True)]
    pooled = functional.max_pool2d(feature_map, window, ceil_mode=True)
    if pooled.shape[2:] != size:  # unpadded convolutions lose a rim
        pooled = functional.interpolate(pooled, size)
    return pooled
