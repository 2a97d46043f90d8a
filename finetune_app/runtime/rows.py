"""A file of equal rows, with a checksum for each chunk of them in a file beside it."""

import math
import os
import weakref
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch

from finetune_app.runtime.errors import UserError

# Fixed, so that an entry's contents do not depend on the number of ranks that fill it.
_CHUNK_ROWS, _CHUNK_BYTES = 32, 2**25
_CHECKSUM_BYTES = 4


class DamagedCache(UserError):
    """A cache file changed while a run was reading from it."""


@dataclass(frozen=True)
class Column:
    """The shape and type of each row in one file of a cache entry."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def chunk_rows(columns: Sequence[Column]) -> int:
    """Fewer where rows are large, so that filling an entry takes a bounded amount of memory."""
    return max(1, min(_CHUNK_ROWS, _CHUNK_BYTES // max(1, *(own.row_bytes for own in columns))))


def write_chunk(path: Path, start: int, step: int, column: Column, rows: torch.Tensor) -> None:
    """Several processes may write other chunks of the file at the same time."""
    chunk, content = start // step, _bytes_of(rows.contiguous())
    for target, offset, part in (
        (path, start * column.row_bytes, content),
        (path.with_suffix(".crc"), chunk * _CHECKSUM_BYTES, _checksum(content, chunk)),
    ):
        with open(os.open(target, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.seek(offset)
            file.write(part)


class Rows:
    """One column of a cache entry, open for reading from any thread.

    It is read, not mapped: a file that is cut short then gives an error in place of SIGBUS, and
    its pages do not count towards the process's memory.
    """

    def __init__(self, path: Path, count: int, column: Column, step: int) -> None:
        self._step = step  # the rows in a chunk
        self.count, self.column, self._folder = count, column, path.parents[1]
        self._checksums = path.with_suffix(".crc").read_bytes()
        self._checksums_digest = zlib.crc32(self._checksums)
        self._file = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._file)
        self._state_when_sound = self.state()

    def read(self, indices: np.ndarray, out: torch.Tensor | None = None) -> torch.Tensor:
        """The rows, in the first rows of `out` if that contiguous host tensor is given."""
        if out is None:
            out = torch.empty((len(indices), *self.column.shape), dtype=self.column.dtype)
        rows, size = out[: len(indices)], self.column.row_bytes
        if not len(indices):
            return rows
        buffer, numbers = _bytes_of(rows), indices.tolist()
        breaks = (np.flatnonzero(np.diff(indices) != 1) + 1).tolist()
        whole = all(
            self._read_into(buffer[first * size : end * size], numbers[first] * size)
            for first, end in pairwise([0, *breaks, len(numbers)])
        )
        # The entry was checked when it was opened, so only a later write calls for another look.
        state = self.state()
        if not (whole and (state == self._state_when_sound or self.is_sound())):
            raise DamagedCache(
                f"A cache file in {self._folder} was damaged during the run. Run the same "
                "command again: it rebuilds the cache and resumes."
            )
        self._state_when_sound = state
        return rows

    def is_sound(self, share: int = 0, shares: int = 1) -> bool:
        """Whether every `shares`-th chunk, from chunk `share` on, matches its checksum."""
        size = self.column.row_bytes
        buffer = memoryview(bytearray(min(self._step, self.count) * size))
        for start in range(share * self._step, self.count, shares * self._step):
            chunk, content = start // self._step, buffer[: (self.count - start) * size]
            stored = self._checksums[chunk * _CHECKSUM_BYTES : (chunk + 1) * _CHECKSUM_BYTES]
            if not self._read_into(content, start * size) or _checksum(content, chunk) != stored:
                return False
        return True

    def _read_into(self, buffer: memoryview, offset: int) -> bool:
        while done := os.preadv(self._file, [buffer], offset):  # one call stops at 2 GB
            if done == len(buffer):
                return True
            buffer, offset = buffer[done:], offset + done
        return False

    def state(self) -> tuple[int, ...]:
        """Changes when the file or its checksums are written or replaced."""
        stat = os.fstat(self._file)
        return stat.st_ino, stat.st_size, stat.st_mtime_ns, self._checksums_digest


def _bytes_of(rows: torch.Tensor) -> memoryview:
    return rows.detach().view(-1).view(torch.uint8).numpy().data


def _checksum(content: memoryview, chunk: int) -> bytes:
    return zlib.crc32(content, chunk).to_bytes(_CHECKSUM_BYTES)
