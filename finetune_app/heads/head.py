"""What a head is, and what it takes to build one again."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import nn

HEAD = "new_head"  # the attribute under which a model holds it


class Enough(Exception):
    """Ends the library's forward pass where the head needs no more of it."""


@dataclass(frozen=True)
class Tap:
    """The input of the module that begins a stage, which is the end of the stage before."""

    module: str
    width: int
    channel_axis: int  # 1, or -1 for tokens and for maps with their channels last


@dataclass(frozen=True)
class HeadDesign:
    """A head, and where it joins the library's model."""

    kind: str
    taps: list[Tap]
    dropped: list[str]  # the library's modules that it replaces
    pooled_width: int = 0  # of what the library's classifier would get, if the head takes that
    # For a head on every position: the (height, width) of an input, and of what one pass takes.
    size: list[int] | None = None
    tile: list[int] | None = None

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(filter(None, [*(tap.width for tap in self.taps), self.pooled_width]))

    @classmethod
    def from_record(cls, record: dict[str, Any] | None) -> "HeadDesign | None":
        """None is the library's own head."""
        if not record:
            return None
        return replace(cls(**record), taps=[Tap(**tap) for tap in record["taps"]])


class Head(ABC):
    """A kind of head. `join` has no parameters, so the trunk's cache can hold what it gives."""

    replacement: ClassVar[type[nn.Module]]  # for each dropped module

    @staticmethod
    @abstractmethod
    def create(design: HeadDesign, classes: int) -> nn.Module:
        """The module from `join`'s result to the logits."""

    @staticmethod
    @abstractmethod
    def join(
        design: HeadDesign, found: Sequence[torch.Tensor], images: torch.Tensor
    ) -> torch.Tensor:
        """One tensor from the taps, with their channels first, and the library's output if any."""
