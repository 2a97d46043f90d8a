"""`patches`: a small network scores every position of the middle stages, and the scores are pooled.

A class takes a soft maximum, so one position can decide it. A count takes a sum. Any other number
takes a blunt soft maximum, which is a mean that leans towards the higher scores.
"""

import itertools

import torch
from torch import nn
from torch.nn import functional

from finetune_app.models.heads.head import HEAD

_UNITS = 64


class _Hidden(nn.Linear):
    """On whitened features, in which what is rare is large."""

    def __init__(self, width: int) -> None:
        super().__init__(width, _UNITS)
        self.mean = nn.Buffer(torch.zeros(width))
        self.whitening = nn.Buffer(torch.eye(width))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        weight = self.weight @ self.whitening.T
        return functional.linear(features, weight, self.bias - weight @ self.mean)


class PatchHead(nn.Module):
    """From a map of features (N, D, rows, columns) to logits. `prime` sets its buffers."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.hidden = _Hidden(width)
        self.readout = nn.Parameter(torch.randn(classes, _UNITS) / _UNITS)
        self.offset = nn.Parameter(torch.zeros(classes))
        self.log_gain = nn.Parameter(torch.zeros(classes))
        self.bias = nn.Parameter(torch.zeros(classes))
        # For a count, its logit is `zero + unit * count`. The unit of any other output is 0.
        self.unit = nn.Buffer(torch.zeros(classes))
        self.zero = nn.Buffer(torch.zeros(classes))
        self.most = nn.Buffer(torch.ones(classes))  # the highest count of one position
        self.zoom = nn.Buffer(torch.ones(2))  # from a usual training image to the input, (y, x)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return self.pool(self.scores(features).flatten(2))

    def scores(self, features: torch.Tensor) -> torch.Tensor:
        """(N, C, rows, columns)."""
        with torch.autocast(features.device.type, enabled=False):
            return self.read_out(self.hidden(features.float().movedim(1, -1))).movedim(-1, 1)

    def read_out(self, hidden: torch.Tensor) -> torch.Tensor:
        return functional.linear(functional.gelu(hidden), self.readout, self.offset)

    def pool(self, scores: torch.Tensor, weights: torch.Tensor | None = None) -> torch.Tensor:
        """Of scores (N, C, P). `weights` (N, 1, P) says how many positions each stands for."""
        weights = torch.ones_like(scores[:, :1]) if weights is None else weights
        peak = (scores + weights.log()).logsumexp(2) - weights.sum(2).log()
        count = (self.counted(scores) * weights).sum(2)
        return self.logits(peak, count)

    def counted(self, scores: torch.Tensor) -> torch.Tensor:
        """Of scores (N, C, P). Without a bound, one odd position could count as dozens."""
        return self.most[:, None] * scores.sigmoid()

    def logits(self, peak: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
        return torch.where(
            self.unit > 0, self.zero + self.unit * count, self.bias + self.log_gain.exp() * peak
        )


def patch_head(module: nn.Module) -> PatchHead | None:
    head = getattr(module, HEAD, None)
    return head if isinstance(head, PatchHead) else None


def as_map(values: torch.Tensor, height: int, width: int) -> torch.Tensor:
    """Tokens (N, D, T) are laid out as their patches were. Class tokens come before those."""
    if values.ndim == 4:
        return values
    for patch_side in itertools.count(1):
        rows = height // patch_side
        columns = width // patch_side
        if rows * columns <= values.shape[2]:
            break
    return values[..., -rows * columns :].unflatten(2, (rows, columns))
