"""How much each place in an image adds to a model's score, read from its layers' gradients.

At each layer that still has the image's layout, a place gets the amount by which the score would
fall, to first order, if its features were the image's average ones. Only features that raise the
score count. Layers are found as they run, so this needs to know nothing about the architecture.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import nn
from torch.nn import functional

Grid = tuple[int, int]
Score = Callable[[torch.Tensor], torch.Tensor]

# Finer maps are mostly noise.
_MOST_CELLS_A_SIDE = 16
# Class, distillation and register tokens, which come before the patches.
_MOST_EXTRA_TOKENS = 8


def relevance(
    module: nn.Module, image: torch.Tensor, score: Score
) -> tuple[torch.Tensor, torch.Tensor]:
    """For one input (3, H, W): the sum of the layers' maps (H, W), and the input's gradient."""
    size = (image.shape[1], image.shape[2])
    watcher = _Watcher(size)
    with ExitStack() as hooks, torch.enable_grad():
        for layer in module.modules():
            if isinstance(layer, nn.Conv2d):
                hooks.enter_context(layer.register_forward_hook(watcher.convolution))
            elif type(layer).__name__.endswith(("LayerNorm", "RMSNorm", "RmsNorm")):
                hooks.enter_context(layer.register_forward_hook(watcher.norm))
        inputs = image[None].clone().requires_grad_()
        [gradient] = torch.autograd.grad(score(module(inputs.clone()))[0], inputs)
    maps = [spread(cells, size) for cells in watcher.maps] or [image.new_ones(size)]
    return torch.stack(maps).sum(0), gradient[0]


def spread(cells: torch.Tensor, size: Grid) -> torch.Tensor:
    """A map at the input's size, in units that do not depend on its number of cells."""
    shrink = min(1, _MOST_CELLS_A_SIDE / math.sqrt(cells.numel()))
    rows, columns = (max(1, round(side * shrink)) for side in cells.shape)
    density = functional.adaptive_avg_pool2d(cells[None, None] * cells.numel(), (rows, columns))
    return functional.interpolate(density, size, mode="bilinear")[0, 0]


class _Watcher:
    """Forward hooks that leave one map for each layer, once the backward pass has run."""

    def __init__(self, size: Grid) -> None:
        self.maps: list[torch.Tensor] = []
        self._grids = [size]  # the input's, then the convolutions', a patch embedding among them

    def convolution(self, _layer: nn.Module, _inputs: object, output: torch.Tensor) -> None:
        if len(output) == 1:
            self._grids.append((output.shape[2], output.shape[3]))
            self._watch(output, self._grids[-1], lambda tensor: tensor[0].flatten(1).T)

    def norm(self, _layer: nn.Module, _inputs: object, output: torch.Tensor) -> None:
        if len(output) != 1:  # windows of the image, in an order that only the model knows
            return
        if output.ndim == 3 and (grid := self._grid_of(output.shape[1])):
            patches = math.prod(grid)
            self._watch(output, grid, lambda tensor: tensor[0, -patches:])
        elif output.ndim == 4 and (sides := (output.shape[1], output.shape[2])) in self._likely():
            self._watch(output, sides, lambda tensor: tensor[0].flatten(0, 1))

    def _grid_of(self, tokens: int) -> Grid | None:
        fitting = (g for g in self._likely() if 0 <= tokens - math.prod(g) <= _MOST_EXTRA_TOKENS)
        return next(fitting, None)

    def _likely(self) -> list[Grid]:
        """Patches come from the latest convolution, and merging them halves each side."""
        return [
            (math.ceil(rows / 2**merges), math.ceil(columns / 2**merges))
            for rows, columns in reversed(self._grids)
            for merges in range(6)
        ]

    def _watch(
        self, output: torch.Tensor, grid: Grid, by_place: Callable[[torch.Tensor], torch.Tensor]
    ) -> None:
        """`by_place` gives a tensor of the output's shape as (places, features)."""
        if math.prod(grid) == 1 or not output.requires_grad:
            return
        features = by_place(output.detach()).float()
        unusual = features - features.mean(0)  # also a copy: the model may overwrite its output

        def note(gradient: torch.Tensor) -> None:
            self.maps.append((by_place(gradient) * unusual).relu().sum(1).view(grid))

        output.register_hook(note)
