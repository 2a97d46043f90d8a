"""What a kind of head answers, and what it takes to build one again."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import nn

HEAD = "new_head"  # the attribute under which a model holds it


@dataclass(frozen=True)
class Tap:
    """The end of a stage: the input of the next one's first module, or its own last output."""

    module: str
    width: int
    channel_axis: int  # 1, or -1 for tokens and for maps with their channels last
    is_output: bool = False


@dataclass(frozen=True)
class Head(ABC):
    """A head, and where it joins the library's model. Each kind is a subclass."""

    earlier_stages: ClassVar[int]  # how many it taps, at most
    # Whether it also takes what the library's classifier would. If not, the last tap ends the pass.
    takes_pooled: ClassVar[bool]
    takes_last_map: ClassVar[bool] = False  # as one more tap, beside the pooled features
    # Whether it scores every position, as a `PatchHead` does. Then no image is cropped, a large one
    # goes in tiles, and the head's own map explains its answers.
    is_local: ClassVar[bool] = False
    about: ClassVar[str] = ""  # for the model card

    kind: str
    taps: list[Tap]
    dropped: list[str]  # the library's modules that it replaces
    pooled_width: int = 0
    # For a local head: the (height, width) of an input, and of what one pass takes.
    size: list[int] | None = None
    tile: list[int] | None = None

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(filter(None, [*(tap.width for tap in self.taps), self.pooled_width]))

    @abstractmethod
    def create(self, classes: int) -> nn.Module:
        """The module from `join`'s result to the logits."""

    @abstractmethod
    def join(self, found: Sequence[torch.Tensor], images: torch.Tensor) -> torch.Tensor:
        """One tensor from the taps, with their channels first, and the pooled features if taken.

        It has no parameters, so the trunk's cache can hold what it gives.
        """

    def inherit(self, module: nn.Module, weights: Mapping[str, torch.Tensor]) -> None:  # noqa: B027
        """Give the model what an earlier head of this kind learned for all classes alike."""
