"""Arrays under `cache.dir` that the ranks of a node fill together, and that runs share."""

import errno
import hashlib
import json
import math
import os
import shutil
import time
import uuid
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch

from finetune_app.core import terminal
from finetune_app.core.errors import Interrupted, UserError
from finetune_app.core.files import flush_to_disk
from finetune_app.core.world import World

# A file of equal rows, with a checksum for each chunk of them in a file beside it.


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


# Arrays under `cache.dir` that the ranks of a node fill together, and that runs share.


__all__ = ["Cache", "CacheError", "Column", "Rows", "key_of"]

# Raise when the same inputs come to give other contents.
_VERSION = 5
_IN_USE_SECONDS = 3600

# From row numbers to each column's rows.
Fill = Callable[[np.ndarray], Sequence[torch.Tensor]]


class CacheError(UserError):
    """The cache cannot be written. All ranks raise it together."""


def key_of(*inputs: object) -> str:
    return hashlib.sha256(json.dumps([_VERSION, *inputs], default=str).encode()).hexdigest()[:32]


class Cache:
    """The entries in one folder, within a disk budget. All ranks make each call together."""

    def __init__(self, folder: str, max_gb: float, world: World) -> None:
        self.budget = int(max_gb * 1e9)
        self._root, self._world = Path(folder).expanduser(), world
        # The state of each entry's files when it was opened, which saves checking it again.
        self._opened: dict[Path, list[tuple[int, ...]]] = {}
        self._problem: str | None = None

    def has(self, key: str) -> bool:
        """Whether every node has the entry, which may still turn out to be damaged."""
        return all(self._world.gather(os.path.exists(self._path(key))))

    def has_room(self, size: int, keys: Sequence[str] = ()) -> bool:
        """Whether every node has these entries already, or the disk space for `size` bytes."""
        with self._noting_problems():
            self._root.mkdir(parents=True, exist_ok=True)
            if self._world.local_rank == 0:
                self._trim(self.budget - size, sparing={*self._opened, *map(self._path, keys)})
        self._agree()
        present = bool(keys) and all(self._path(key).exists() for key in keys)
        return all(self._world.gather(present or size < shutil.disk_usage(self._root).free * 0.9))

    def entry(
        self,
        key: str,
        count: int,
        columns: Sequence[Column],
        fill: Fill,
        doing: str,
        lockstep: bool = False,
    ) -> list[Rows]:
        """Open the entry. If it is missing or damaged, `fill` first makes it, by chunks of rows.

        With `lockstep`, all ranks call `fill` equally often, so that it may run collectives.
        """
        world, path = self._world, self._path(key)
        rows = self._open_if_sound(path, count, columns)
        scratch = None
        if world.local_rank == 0 and not rows:
            self.discard(key)
            scratch = self._path(f"partial-{uuid.uuid4().hex}")
            with self._noting_problems():
                scratch.mkdir(parents=True)
        scratches = world.gather(scratch)
        scratch = scratches[world.rank - world.local_rank]
        try:
            self._agree()
            if any(scratches):
                self._fill(scratch, count, columns, fill, doing, lockstep)
                self._agree()
                with self._noting_problems():
                    rows = _open(scratch, count, columns) if scratch else rows
                self._agree()
                if scratch and world.local_rank == 0:
                    with self._noting_problems():
                        _publish(scratch, path)
                self._agree()
        finally:
            if scratch and world.local_rank == 0:
                shutil.rmtree(scratch, ignore_errors=True)
        self._opened[path] = [column.state() for column in rows]
        with suppress(OSError):  # a colleague's entry can be read but not marked as used
            os.utime(path)
        return rows

    def discard(self, key: str) -> None:
        shutil.rmtree(self._path(key), ignore_errors=True)

    def _path(self, key: str) -> Path:
        return self._root / f"{key}.rows"

    def _open_if_sound(self, path: Path, count: int, columns: Sequence[Column]) -> list[Rows]:
        """The ranks of a node share out the checking."""
        world = self._world
        try:
            rows = _open(path, count, columns)
            sound = self._opened.get(path) == [column.state() for column in rows] or all(
                column.is_sound(world.local_rank, world.local_size) for column in rows
            )
        except OSError:
            sound = False
        first = world.rank - world.local_rank
        return rows if all(world.gather(sound)[first : first + world.local_size]) else []

    def _fill(
        self,
        scratch: Path | None,
        count: int,
        columns: Sequence[Column],
        fill: Fill,
        doing: str,
        lockstep: bool,
    ) -> None:
        world, step = self._world, chunk_rows(columns)
        own = range(world.local_rank * step, count, world.local_size * step)
        starts = own if scratch else range(0)
        turns = max(world.gather(len(starts))) if lockstep else len(starts)
        with terminal.progress_bar(world.is_main) as bar:
            for turn in bar.track(range(turns), description=doing):
                troubled = bool(world.stop_signal or self._problem)
                if world.sum(torch.tensor([int(troubled)])).item() if lockstep else troubled:
                    return
                start = starts[turn] if turn < len(starts) else 0
                chunk = fill(np.arange(start, min(start + step, count)))
                if scratch and turn < len(starts):
                    with self._noting_problems():
                        for index, (column, rows) in enumerate(zip(columns, chunk, strict=True)):
                            write_chunk(scratch / f"{index}.bin", start, step, column, rows.cpu())

    @contextmanager
    def _noting_problems(self) -> Iterator[None]:
        """A rank that raised at once would leave the others waiting for it."""
        try:
            yield
        except OSError as error:
            self._problem = _explain(error, self._root)

    def _agree(self) -> None:
        states = self._world.gather((self._world.stop_signal, self._problem))
        self._problem = None
        for stop_signal, problem in states:
            if problem:
                raise CacheError(problem)
            if stop_signal:
                raise Interrupted

    def _trim(self, size: int, sparing: set[Path]) -> None:
        """Delete the entries that have lain unused longest, until the rest fit in `size`."""
        entries = []
        for path in self._root.glob("*.rows"):
            with suppress(OSError):  # another run may be trimming too
                stats = [file.stat() for file in (path, *path.iterdir())]
                used = max(stat.st_mtime for stat in stats)
                entries.append((used, sum(stat.st_size for stat in stats[1:]), path))
        total = sum(taken for _, taken, _ in entries)
        for used, taken, path in sorted(entries):
            idle = path not in sparing and time.time() - used > _IN_USE_SECONDS
            if idle and (total > size or path.name.startswith("partial-")):
                shutil.rmtree(path, ignore_errors=True)
                total -= taken


def _open(path: Path, count: int, columns: Sequence[Column]) -> list[Rows]:
    step = chunk_rows(columns)
    return [Rows(path / f"{at}.bin", count, column, step) for at, column in enumerate(columns)]


def _publish(scratch: Path, path: Path) -> None:
    for file in scratch.iterdir():
        flush_to_disk(file)
    try:
        scratch.rename(path)
    except OSError:
        if not path.exists():  # else another node or run was quicker, with the same rows
            raise


def _explain(error: OSError, root: Path) -> str:
    if error.errno == errno.ENOENT:
        return (
            f"The cache in {root} was deleted while it was being filled. Run the same command "
            "again, or set a cache.dir that nothing cleans up."
        )
    full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    advice = "Free some space, or set another" if full else "Name a folder you can write to with"
    return f"Cannot write the cache in {root}: {error.strerror}. {advice} cache.dir."
