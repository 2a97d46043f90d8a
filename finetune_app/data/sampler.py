"""Which images each step trains on: a function of the seed and the step, on any number of ranks."""

import math

import numpy as np

# Independent random streams under one seed.
ORDER, VIEWS, MIXUP, DROPOUT = range(4)


class Sampler:
    def __init__(self, count: int, batch_size: int, seed: int) -> None:
        self._count, self._seed = count, seed
        self.batch_size = min(batch_size, count)
        self.steps_per_epoch = math.ceil(count / self.batch_size)
        self._epoch, self._order = -1, np.arange(0)

    def drawn_in(self, steps: int) -> np.ndarray:
        """The positions that the first steps train on, up to an epoch's."""
        return self._order_of(0)[: steps * self.batch_size]

    def _order_of(self, epoch: int) -> np.ndarray:
        return np.random.default_rng([self._seed, ORDER, epoch]).permutation(self._count)

    def batch(self, step: int) -> np.ndarray:
        """Positions in the training split.

        An epoch's last batch is filled up from its first, as a small one would upset BatchNorm.
        """
        epoch, number = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            self._epoch, self._order = epoch, self._order_of(epoch)
        start = number * self.batch_size
        return self._order.take(range(start, start + self.batch_size), mode="wrap")
