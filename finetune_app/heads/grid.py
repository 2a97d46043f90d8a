"""`grid`: as `depths`, and the mean of each quarter of the finer map, to tell where things are."""

from collections.abc import Sequence

import torch

from finetune_app.heads.depths import Depths
from finetune_app.heads.patches import as_map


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
