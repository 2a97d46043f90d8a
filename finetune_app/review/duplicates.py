"""Held-out images that are copies of training images: resized, saved again, mirrored or cropped.

How alike two images may be by chance depends on the data: parts from one factory line all look
the same. So a pair counts only when it is far closer than the image is to its other neighbours.
"""

import torch
from torch.nn import functional

_SKETCH_SIDE, _ENOUGH_SIDE = 16, 256
_NEIGHBOURS = 10
# Among fewer training images, the only other one of a kind would pass for a crop.
_FEWEST_FOR_CROPS = 100
_QUERIES_AT_ONCE = 256


def sketch(pixels: torch.Tensor) -> torch.Tensor:
    """uint8 images (N, H, W, 3) as tiny ones (N, 3, 16, 16), without brightness and contrast."""
    step = max(1, min(pixels.shape[1:3]) // _ENOUGH_SIDE)
    pixels = pixels[:, ::step, ::step]
    small = functional.adaptive_avg_pool2d(pixels.permute(0, 3, 1, 2).float(), _SKETCH_SIDE)
    small = small - small.mean((1, 2, 3), keepdim=True)
    return functional.normalize(small.flatten(1)).view(small.shape).contiguous()


def find_copies(sketches: torch.Tensor, features: torch.Tensor, train_count: int) -> dict[int, int]:
    """From a held-out row to the training row that it copies. Training rows come first."""
    train, held_out = slice(train_count), slice(train_count, None)
    if train_count < 2 or train_count == len(sketches):
        return {}
    usual = sketches[train].mean(0)
    plain, mirrored = (_unit(part - usual) for part in (sketches, sketches[held_out].flip(3)))
    features = _unit((features - features[train].mean(0)) / (features[train].std(0) + 1e-6))

    # A crop moves every pixel, so the features find it, and the edges must roughly agree.
    distances, nearest = _neighbours(features[held_out], features[train])
    alike = (_edges(sketches[held_out] - usual) * _edges(sketches[nearest] - usual)).sum(1)
    stands_out = (distances[:, 0] < 0.4 * distances[:, 1]) & (train_count >= _FEWEST_FOR_CROPS)
    copies = _pairs(stands_out & (distances[:, 0] < 0.25) & (alike > 0.6), nearest)

    for queries in (mirrored, plain[held_out]):
        distances, nearest = _neighbours(queries, plain[train])
        stands_out = distances[:, 0] < 0.05 * distances[:, -1]
        copies |= _pairs(stands_out & (distances[:, 0] < 0.02), nearest)
    return {train_count + row: original for row, original in sorted(copies.items())}


def _edges(sketches: torch.Tensor) -> torch.Tensor:
    return _unit(sketches - functional.avg_pool2d(sketches, 5, 1, 2, count_include_pad=False))


def _unit(rows: torch.Tensor) -> torch.Tensor:
    return functional.normalize(rows.flatten(1))


def _neighbours(queries: torch.Tensor, known: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The cosine distances to each query's nearest rows, and the number of the very nearest."""
    count = min(_NEIGHBOURS, 2 + len(known) // 25)  # in a small set, the tenth is another kind
    found = [(part @ known.T).topk(count) for part in queries.split(_QUERIES_AT_ONCE)]
    similarities = torch.cat([part.values for part in found])
    return (1 - similarities).clamp(min=1e-5), torch.cat([part.indices[:, 0] for part in found])


def _pairs(is_copy: torch.Tensor, nearest: torch.Tensor) -> dict[int, int]:
    return dict(zip(is_copy.nonzero()[:, 0].tolist(), nearest[is_copy].tolist(), strict=True))
