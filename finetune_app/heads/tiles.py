"""Cut an image into overlapping tiles of one size, and join their maps."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

_OVERLAP = 48  # pixels, so that what lies on a seam is whole in one tile


def tile_side(side: int, most: int, step: int) -> int:
    """The least multiple of `step` that takes no more tiles than `most` does."""
    if side <= most:
        return side
    count = _count(side, most)
    return min(most, math.ceil((side + (count - 1) * _overlap(most)) / count / step) * step)


def stitched(
    map_at: Callable[[int, int], torch.Tensor], size: Sequence[int], tile: Sequence[int]
) -> torch.Tensor:
    """`map_at(top, left)` gives (N, C, rows, columns) for the tile with that corner."""
    first = map_at(0, 0)
    if tuple(size) == tuple(tile):
        return first
    rows, columns = map(_spans, size, tile, first.shape[2:])

    def part(top: int, down: slice, left: int, across: slice) -> torch.Tensor:
        return (map_at(top, left) if top or left else first)[..., down, across]

    return torch.cat([torch.cat([part(*row, *own) for own in columns], 3) for row in rows], 2)


def _overlap(tile: int) -> int:
    return min(_OVERLAP, tile // 4)


def _count(side: int, tile: int) -> int:
    return math.ceil((side - _overlap(tile)) / (tile - _overlap(tile)))


def _spans(side: int, tile: int, cells: int) -> list[tuple[int, slice]]:
    """Each tile's first pixel, and the cells that it gives. All lie on the whole image's grid."""
    stride = tile / cells
    total = round(side / stride)
    starts = np.unique(np.linspace(0, total - cells, _count(side, tile)).round()).astype(int)
    seams = [0, *((starts[:-1] + cells + starts[1:]) // 2).tolist(), total]
    return [
        (min(round(start * stride), side - tile), slice(seams[at] - start, seams[at + 1] - start))
        for at, start in enumerate(starts.tolist())
    ]
