"""Which images each step trains on: a function of the seed and the step, on any number of ranks."""

import math

import numpy as np

# Independent random streams under one seed.
ORDER = 0
VIEWS = 1
MIXUP = 2
DROPOUT = 3


class Sampler:
    """Deals batches of positions in the training split, in a new random order each epoch."""

    def __init__(self, count: int, batch_size: int, seed: int) -> None:
        self.batch_size = min(batch_size, count)
        self.steps_per_epoch = math.ceil(count / self.batch_size)
        self._count = count
        self._seed = seed
        # The order of the epoch that was asked for last.
        self._epoch = -1
        self._order = np.arange(0)

    def batch(self, step: int) -> np.ndarray:
        """An epoch's last batch is filled from its first, as a small one would upset BatchNorm."""
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            self._order = self._shuffled(epoch)
            self._epoch = epoch
        start = step_in_epoch * self.batch_size
        return self._order.take(range(start, start + self.batch_size), mode="wrap")

    def drawn_in(self, steps: int) -> np.ndarray:
        """The positions that the first steps train on, up to one epoch."""
        return self._shuffled(0)[: steps * self.batch_size]

    def _shuffled(self, epoch: int) -> np.ndarray:
        return np.random.default_rng([self._seed, ORDER, epoch]).permutation(self._count)
