"""All that a ridge head needs of its training images, in a size that does not grow with them.

That is the part of the features that the targets explain, such as each class's mean, and the
scatter matrix of the rest. Rows that are drawn to have just these give the same head as the images'
own features do, so every fit takes them as it takes any others. No row is that of an image.
"""

from typing import NamedTuple, Self

import numpy as np
import torch

_MIN_EIGENVALUE_SHARE = 1e-10  # of the largest. Below it lies only rounding


class Moments(NamedTuple):
    """The features are divided by `spread` first, so that 16 bits hold the largest array."""

    targets: np.ndarray  # of each image
    spread: np.ndarray  # (D,)
    coefficients: np.ndarray  # from the columns of `_design` to the features
    scatter_root: np.ndarray  # (rank, D), whose Gram matrix is the covariance of the residuals

    @classmethod
    def of(cls, features: torch.Tensor, targets: np.ndarray) -> Self:
        spread = features.std(0, correction=0).clamp(min=1e-20)
        spread = spread.maximum(1e-3 * features.abs().amax(0))  # of a feature that is constant
        coefficients, residuals = _regressed(features.double() / spread, targets)

        is_wide = len(residuals) < residuals.shape[1]
        gram = residuals @ residuals.T if is_wide else residuals.T @ residuals
        values, vectors = torch.linalg.eigh(gram)
        is_kept = values > _MIN_EIGENVALUE_SHARE * max(float(values[-1]), 1)
        vectors = vectors[:, is_kept].T
        root = vectors @ residuals if is_wide else vectors * values[is_kept, None].sqrt()
        root /= len(targets) ** 0.5
        return cls(targets, spread.numpy(), coefficients.float().numpy(), root.half().numpy())

    def rows(self) -> torch.Tensor:
        """Stand-ins for the features, one for each of `targets`."""
        count = len(self.targets)
        generator = torch.Generator().manual_seed(0)
        noise = torch.randn(count, len(self.scatter_root), generator=generator, dtype=torch.float64)
        # Orthonormal columns, of which the targets explain nothing.
        basis = torch.linalg.qr(_regressed(noise, self.targets)[1]).Q
        residuals = count**0.5 * basis.float() @ torch.from_numpy(self.scatter_root).float()
        explained = _design(self.targets).float() @ torch.from_numpy(self.coefficients)
        return (explained + residuals) * torch.from_numpy(self.spread)


def _regressed(rows: torch.Tensor, targets: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    """The least-squares coefficients of the rows on `_design`, and the residuals."""
    design = _design(targets)
    if design.is_sparse:
        class_sizes = torch.bincount(torch.from_numpy(targets)).clamp(min=1)
        coefficients = design.T @ rows / class_sizes[:, None]
    else:
        coefficients = torch.linalg.pinv(design) @ rows
    return coefficients, rows - design @ coefficients


def _design(targets: np.ndarray) -> torch.Tensor:
    """A column for each class. Or else for each output, each pattern of gaps and a bias."""
    if targets.ndim == 1:
        cells = torch.from_numpy(np.stack([np.arange(len(targets)), targets]))
        ones = torch.ones(len(targets), dtype=torch.float64)
        return torch.sparse_coo_tensor(cells, ones, check_invariants=True)
    is_known = np.column_stack([~np.isnan(targets), np.ones(len(targets), bool)])
    values = np.nan_to_num(targets).astype(float)
    values /= np.abs(values).max(0).clip(min=1e-30)  # measurements may be in any unit
    return torch.from_numpy(np.column_stack([values, np.unique(is_known, axis=1)]))
