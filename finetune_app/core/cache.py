"""Arrays under `cache.dir` that the ranks of a node fill together, and that runs share.

An entry is a folder `KEY.rows`. Each of its columns is a file `N.bin` of equal rows, with a
checksum for each chunk of rows in `N.crc`. An entry is filled in a scratch folder and then renamed,
so no other run sees half of one. Nodes may not share a disk, so each looks after its own copy.
"""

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
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from finetune_app.core import terminal
from finetune_app.core.errors import Interrupted, UserError
from finetune_app.core.files import flush_to_disk
from finetune_app.core.hardware import prefetched
from finetune_app.core.world import World

# Part of every key. Raise it when the same inputs come to give other contents.
_VERSION = 5
# Fixed, so that an entry's contents do not depend on the number of ranks that fill it.
_MAX_CHUNK_ROWS = 32
# Large rows come in smaller chunks, so that filling an entry takes a bounded amount of memory.
_MAX_CHUNK_BYTES = 2**25
_CHECKSUM_BYTES = 4
# An entry that was used this recently may belong to a running job, and is never evicted.
_IN_USE_SECONDS = 3600
_MAX_SHARE_OF_FREE_DISK = 0.9
_SCRATCH_PREFIX = "partial-"


class Fill(NamedTuple):
    """How a chunk of an entry is made."""

    compute: Callable[[Any], Sequence[torch.Tensor]]  # a tensor for each column
    # From the rows' numbers to what that takes. It runs a chunk ahead, in a thread.
    read: Callable[[np.ndarray], Any] = np.asarray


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


def key_of(*inputs: object) -> str:
    text = json.dumps([_VERSION, *inputs], default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


class Cache:
    """The entries in one folder, within a disk budget. All ranks make each call together."""

    def __init__(self, folder: str, max_gb: float, world: World) -> None:
        self.budget = int(max_gb * 1e9)
        self._root = Path(folder).expanduser()
        self._world = world
        # The state of each entry's files when it was opened, which saves verifying it again.
        self._opened: dict[Path, list[tuple[int, ...]]] = {}
        # This rank's failure, until `_raise_together` shares it.
        self._error: str | None = None

    def entry(
        self,
        key: str,
        count: int,
        columns: Sequence[Column],
        fill: Fill,
        doing: str,
        lockstep: bool = False,
    ) -> list["Rows"]:
        """Open the entry. If it is missing or damaged, `fill` first makes it, by chunks of rows.

        `doing` labels the progress bar. With `lockstep`, all ranks compute equally often, so
        that this may run collectives.
        """
        world = self._world
        leads_node = world.local_rank == 0
        path = self._path(key)
        layout = _EntryLayout(count, columns)
        rows = self._open_if_intact(path, layout)

        # A node that lacks the entry gets a scratch folder, and the other nodes None.
        scratch = None
        if leads_node and not rows:
            self.discard(key)
            scratch = self._path(_SCRATCH_PREFIX + uuid.uuid4().hex)
            with self._deferring_errors():
                scratch.mkdir(parents=True)
        scratch_by_rank = world.gather(scratch)
        scratch = scratch_by_rank[world.rank - world.local_rank]

        try:
            self._raise_together()
            if any(scratch_by_rank):
                self._fill(scratch, layout, fill, doing, lockstep)
                self._raise_together()
                # Opened before the rename, the files stay readable whatever other runs then do.
                if scratch:
                    with self._deferring_errors():
                        rows = layout.open(scratch)
                self._raise_together()
                if scratch and leads_node:
                    with self._deferring_errors():
                        _publish(scratch, path)
                self._raise_together()
        finally:
            if scratch and leads_node:
                shutil.rmtree(scratch, ignore_errors=True)

        self._opened[path] = [column.file_state() for column in rows]
        with suppress(OSError):  # a colleague's entry can be read but not marked as used
            os.utime(path)
        return rows

    def has(self, key: str) -> bool:
        """Whether every node has the entry, which may still turn out to be damaged."""
        return all(self._world.gather(os.path.exists(self._path(key))))

    def has_room(self, size: int, keys: Sequence[str] = ()) -> bool:
        """Whether every node has these entries already, or the disk space for `size` bytes.

        It first evicts other entries, so that `size` more bytes stay within the budget.
        """
        paths = [self._path(key) for key in keys]
        with self._deferring_errors():
            self._root.mkdir(parents=True, exist_ok=True)
            if self._world.local_rank == 0:
                self._evict(self.budget - size, keep={*self._opened, *paths})
        self._raise_together()

        if paths and all(path.exists() for path in paths):
            fits = True
        else:
            fits = size < shutil.disk_usage(self._root).free * _MAX_SHARE_OF_FREE_DISK
        return all(self._world.gather(fits))

    def discard(self, key: str) -> None:
        shutil.rmtree(self._path(key), ignore_errors=True)

    def _path(self, key: str) -> Path:
        return self._root / f"{key}.rows"

    def _open_if_intact(self, path: Path, layout: "_EntryLayout") -> list["Rows"]:
        """The entry's columns, or none. The ranks of a node share the work of verifying them."""
        world = self._world
        try:
            rows = layout.open(path)
            is_intact = self._opened.get(path) == [column.file_state() for column in rows]
            if not is_intact:
                is_intact = all(
                    column.verify(world.local_rank, world.local_size) for column in rows
                )
        except OSError:
            is_intact = False
        first_on_node = world.rank - world.local_rank
        verdicts = world.gather(is_intact)[first_on_node : first_on_node + world.local_size]
        return rows if all(verdicts) else []

    def _fill(
        self, scratch: Path | None, layout: "_EntryLayout", fill: Fill, doing: str, lockstep: bool
    ) -> None:
        """The ranks of a node take the chunks in turn. A failure or a signal ends it early."""
        world = self._world
        chunks = range(0)
        if scratch:
            chunks = range(world.local_rank, layout.chunk_count, world.local_size)
        turns = max(world.gather(len(chunks))) if lockstep else len(chunks)

        # A rank with no chunk left computes the first, to take part in the others' collectives.
        schedule = [*chunks, *[0] * (turns - len(chunks))]
        inputs = prefetched(fill.read, map(layout.rows_of, schedule), world.device)
        with terminal.progress_bar(world.is_main) as bar, closing(inputs):
            for turn in bar.track(range(turns), description=doing):
                must_stop = bool(world.stop_signal or self._error)
                if lockstep:
                    must_stop = bool(world.sum(torch.tensor([int(must_stop)])).item())
                if must_stop:
                    return
                tensors = fill.compute(next(inputs))
                if scratch and turn < len(chunks):
                    with self._deferring_errors():
                        layout.write_chunk(scratch, chunks[turn], tensors)

    @contextmanager
    def _deferring_errors(self) -> Iterator[None]:
        """A rank that raised at once would leave the others waiting for it."""
        try:
            yield
        except OSError as error:
            self._error = _explain(error, self._root)

    def _raise_together(self) -> None:
        """Raise on all ranks if any has had an error or a signal. It is also a barrier."""
        states = self._world.gather((self._world.stop_signal, self._error))
        self._error = None
        for stop_signal, error in states:
            if error:
                raise UserError(error)
            if stop_signal:
                raise Interrupted

    def _evict(self, max_bytes: int, keep: set[Path]) -> None:
        """Delete the least recently used entries until the rest fit, and dead runs' scratch."""
        entries = []
        for path in self._root.glob("*.rows"):
            with suppress(OSError):  # another run may be evicting too
                files = [file.stat() for file in path.iterdir()]
                last_used = max(stat.st_mtime for stat in [path.stat(), *files])
                size = sum(stat.st_size for stat in files)
                entries.append((last_used, size, path))

        total = sum(size for _, size, _ in entries)
        for last_used, size, path in sorted(entries):
            if path in keep or time.time() - last_used <= _IN_USE_SECONDS:
                continue
            if total > max_bytes or path.name.startswith(_SCRATCH_PREFIX):
                shutil.rmtree(path, ignore_errors=True)
                total -= size


class _EntryLayout:
    """How an entry's rows are divided into files and chunks."""

    def __init__(self, count: int, columns: Sequence[Column]) -> None:
        self._count = count
        self._columns = columns
        max_row_bytes = max(1, *(column.row_bytes for column in columns))
        self._chunk_rows = max(1, min(_MAX_CHUNK_ROWS, _MAX_CHUNK_BYTES // max_row_bytes))
        self.chunk_count = math.ceil(count / self._chunk_rows)

    def rows_of(self, chunk: int) -> np.ndarray:
        start = chunk * self._chunk_rows
        return np.arange(start, min(start + self._chunk_rows, self._count))

    def open(self, folder: Path) -> list["Rows"]:
        return [
            Rows(folder / f"{index}.bin", self._count, column, self._chunk_rows)
            for index, column in enumerate(self._columns)
        ]

    def write_chunk(self, folder: Path, chunk: int, tensors: Sequence[torch.Tensor]) -> None:
        for index, (column, tensor) in enumerate(zip(self._columns, tensors, strict=True)):
            content = _bytes_of(tensor.cpu().contiguous())
            _write_at(folder / f"{index}.bin", chunk * self._chunk_rows * column.row_bytes, content)
            _write_at(folder / f"{index}.crc", chunk * _CHECKSUM_BYTES, _checksum(content, chunk))


class Rows:
    """One column of a cache entry, open for reading from any thread.

    It is read, not mapped: a file that is cut short then gives an error in place of SIGBUS, and
    its pages do not count towards the process's memory.
    """

    def __init__(self, path: Path, count: int, column: Column, chunk_rows: int) -> None:
        self.count = count
        self.column = column
        self._chunk_rows = chunk_rows
        self._cache_folder = path.parents[1]
        self._checksums = path.with_suffix(".crc").read_bytes()
        self._checksums_digest = zlib.crc32(self._checksums)
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._verified_state = self.file_state()

    def read(self, indices: np.ndarray, out: torch.Tensor | None = None) -> torch.Tensor:
        """The rows, in the first rows of `out` if that contiguous host tensor is given."""
        if out is None:
            out = torch.empty((len(indices), *self.column.shape), dtype=self.column.dtype)
        rows = out[: len(indices)]
        if not len(indices):
            return rows

        # One read for each stretch of consecutive rows.
        buffer = _bytes_of(rows)
        row_bytes = self.column.row_bytes
        numbers = indices.tolist()
        breaks = (np.flatnonzero(np.diff(indices) != 1) + 1).tolist()
        for start, end in pairwise([0, *breaks, len(numbers)]):
            stretch = buffer[start * row_bytes : end * row_bytes]
            if not self._read_into(stretch, numbers[start] * row_bytes):
                raise self._damaged()

        # The entry was verified when it was opened, so only a later write calls for another look.
        state = self.file_state()
        if state != self._verified_state and not self.verify():
            raise self._damaged()
        self._verified_state = state
        return rows

    def verify(self, first_chunk: int = 0, stride: int = 1) -> bool:
        """Whether every `stride`-th chunk, from `first_chunk` on, matches its checksum."""
        row_bytes = self.column.row_bytes
        buffer = memoryview(bytearray(min(self._chunk_rows, self.count) * row_bytes))
        for chunk in range(first_chunk, math.ceil(self.count / self._chunk_rows), stride):
            start = chunk * self._chunk_rows
            content = buffer[: (self.count - start) * row_bytes]  # the last chunk may be shorter
            if not self._read_into(content, start * row_bytes):
                return False
            expected = self._checksums[chunk * _CHECKSUM_BYTES : (chunk + 1) * _CHECKSUM_BYTES]
            if _checksum(content, chunk) != expected:
                return False
        return True

    def file_state(self) -> tuple[int, ...]:
        """Changes when the file or its checksums are written or replaced."""
        stat = os.fstat(self._descriptor)
        return stat.st_ino, stat.st_size, stat.st_mtime_ns, self._checksums_digest

    def _read_into(self, buffer: memoryview, offset: int) -> bool:
        """False if the file ends before the buffer is full."""
        while length := os.preadv(self._descriptor, [buffer], offset):  # one call stops at 2 GB
            if length == len(buffer):
                return True
            buffer = buffer[length:]
            offset += length
        return False

    def _damaged(self) -> DamagedCache:
        return DamagedCache(
            f"A cache file in {self._cache_folder} was damaged during the run. Run the same "
            "command again: it rebuilds the cache and resumes."
        )


def _bytes_of(rows: torch.Tensor) -> memoryview:
    return rows.detach().view(-1).view(torch.uint8).numpy().data


def _checksum(content: memoryview, chunk: int) -> bytes:
    """Seeded with the chunk's number, so that a chunk in the wrong place does not pass."""
    return zlib.crc32(content, chunk).to_bytes(_CHECKSUM_BYTES)


def _write_at(path: Path, offset: int, content: bytes | memoryview) -> None:
    """Never truncates, because other ranks write their chunks to the file at the same time."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
    with open(descriptor, "wb") as file:
        file.seek(offset)
        file.write(content)


def _publish(scratch: Path, path: Path) -> None:
    for file in scratch.iterdir():
        flush_to_disk(file)
    try:
        scratch.rename(path)
    except OSError:
        if not path.exists():  # else another node or run was quicker, with the same rows
            raise


@contextmanager
def naming_cache_errors(folder: str) -> Iterator[None]:
    """Archives, data sets and large weights go into `cache.dir` too, each by its own library."""
    root = Path(folder).expanduser().absolute()
    try:
        yield
    except OSError as error:
        path = Path(os.fsdecode(error.filename or "")).absolute()
        is_cache = path.is_relative_to(root) or root.is_relative_to(path)
        if not (error.filename and is_cache):
            raise
        raise UserError(_explain(error, root)) from error


def _explain(error: OSError, root: Path) -> str:
    was_deleted = error.errno == errno.ENOENT and root in Path(error.filename or root).parents
    if was_deleted:
        return (
            f"The cache in {root} was deleted while it was being filled. Run the same command "
            "again, or set a cache.dir that nothing cleans up."
        )
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        advice = "Free some space, or set another cache.dir."
    else:
        advice = "Name a folder you can write to with cache.dir."
    return f"Cannot write the cache in {root}: {error.strerror}. {advice}"
