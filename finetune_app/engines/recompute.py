"""Activation checkpointing that is right behind a frozen trunk and around BatchNorm."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint


def recompute_activations(block: nn.Module) -> None:
    # The reentrant kind trains nothing when the block's input needs no gradient.
    block.forward = partial(
        checkpoint,
        block.forward,
        use_reentrant=False,
        context_fn=lambda: (nullcontext(), _keeping_buffers(block)),
    )


@contextmanager
def _keeping_buffers(block: nn.Module) -> Iterator[None]:
    """Without this, the second pass would update BatchNorm's statistics again."""
    before = [(buffer, buffer.clone()) for buffer in block.buffers()]
    try:
        yield
    finally:
        for buffer, value in before:
            buffer.data.copy_(value)
