"""fp16's loss scale, kept beside the gradients so that changing it needs no wait for a GPU."""

import torch

_STEPS_BEFORE_DOUBLING = 2000


class LossScale:
    """Halves when gradients overflow, and doubles after many steps in which they did not."""

    def __init__(self, value: float, steps: int, device: torch.device) -> None:
        self.value = torch.full((), value, dtype=torch.float32, device=device)
        self.steps = torch.full_like(self.value, steps)  # taken at this value

    def update(self, loss: torch.Tensor, grad_norm: torch.Tensor) -> None:
        overflowed = loss.isfinite() & ~grad_norm.isfinite() & (self.value > 1)
        steps = self.steps + (loss.isfinite() & grad_norm.isfinite())
        doubles = steps == _STEPS_BEFORE_DOUBLING
        self.steps = steps.masked_fill(overflowed | doubles, 0)
        raised = torch.where(doubles, self.value * 2, self.value)
        self.value = torch.where(overflowed, self.value / 2, raised)
