"""The record that thawing, wrapping, learning rates and cache cuts all read."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Stage:
    """One slice of a model. A model's stages run from `stem` to `head`."""

    name: str
    modules: tuple[str, ...]
    parameters: dict[str, int]  # name -> number of elements
    fixed: frozenset[str] = frozenset()  # the model itself set requires_grad=False on these
    adapters: frozenset[str] = frozenset()

    @property
    def base(self) -> frozenset[str]:
        """The parameters that thaw with the stage."""
        return frozenset(self.parameters) - self.fixed - self.adapters
