"""Arrays under `cache.dir` that the ranks of a node fill together and then map into memory."""

import hashlib
import json
import math
import mmap
import os
import shutil
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from finetune_app.runtime import terminal
from finetune_app.runtime.errors import Interrupted, UserError
from finetune_app.runtime.files import flush_to_disk
from finetune_app.runtime.world import World

# Raise when the same inputs come to give other contents.
_VERSION = 1
# Fixed, so that an entry's contents do not depend on the number of ranks that fill it.
_CHUNK_ROWS = 32
_IN_USE_SECONDS = 3600


@dataclass(frozen=True)
class Column:
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Rows:
    """One column of an entry."""

    def __init__(self, path: Path, column: Column) -> None:
        with path.open("rb") as file:
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._bytes = np.frombuffer(self._map, np.uint8).reshape(-1, column.row_bytes)
        self._column = column

    def read(self, indices: np.ndarray) -> torch.Tensor:
        rows = torch.from_numpy(self._bytes[indices])
        # The pages stay in the page cache, but stop counting towards this process's memory.
        self._map.madvise(mmap.MADV_DONTNEED)
        return rows.view(self._column.dtype).view(-1, *self._column.shape)


def key_of(*inputs: object) -> str:
    return hashlib.sha256(json.dumps([_VERSION, *inputs], default=str).encode()).hexdigest()[:32]


class Cache:
    def __init__(self, folder: str, max_gb: float, world: World) -> None:
        self.budget = int(max_gb * 1e9)
        self._root, self._world = Path(folder).expanduser(), world
        self._opened: set[Path] = set()

    def has_room(self, size: int, keys: Sequence[str] = ()) -> bool:
        """Whether every node has these entries already, or the disk space for `size` bytes."""
        self._root.mkdir(parents=True, exist_ok=True)
        if self._world.local_rank == 0:
            self._trim(self.budget - size, sparing={*self._opened, *map(self._path, keys)})
        self._world.barrier()
        present = bool(keys) and all(self._path(key).exists() for key in keys)
        return all(self._world.gather(present or size < shutil.disk_usage(self._root).free * 0.9))

    def entry(
        self,
        key: str,
        count: int,
        columns: Sequence[Column],
        fill: Callable[[np.ndarray], Sequence[torch.Tensor]],
        doing: str,
    ) -> list[Rows]:
        """Open the entry. If it is missing, `fill` first makes each column's rows, by chunks."""
        world, path = self._world, self._path(key)
        sizes = [count * column.row_bytes for column in columns]
        scratch = None
        if world.local_rank == 0 and path.exists() and not _is_whole(path, sizes):
            self.discard(key)
        if world.local_rank == 0 and not path.exists():
            scratch = self._path(f"partial-{uuid.uuid4().hex}")
            scratch.mkdir(parents=True)
        scratch = world.gather(scratch)[world.rank - world.local_rank]
        try:
            if scratch:
                self._fill(scratch, count, columns, fill, doing)
            if any(world.gather(world.stop_signal)):
                raise Interrupted
            if scratch and world.local_rank == 0:
                _publish(scratch, path, sizes)
        except OSError as error:
            raise UserError(
                f"Cannot write the cache in {self._root}: {error.strerror}. Free some space, or "
                "set another cache.dir."
            ) from error
        finally:
            if scratch and world.local_rank == 0:
                shutil.rmtree(scratch, ignore_errors=True)
        world.barrier()
        self._opened.add(path)
        with suppress(OSError):  # a colleague's entry can be read but not marked as used
            os.utime(path)
        return [Rows(path / f"{index}.bin", column) for index, column in enumerate(columns)]

    def discard(self, key: str) -> None:
        shutil.rmtree(self._path(key), ignore_errors=True)

    def _path(self, key: str) -> Path:
        return self._root / f"{key}.rows"

    def _fill(
        self,
        scratch: Path,
        count: int,
        columns: Sequence[Column],
        fill: Callable[[np.ndarray], Sequence[torch.Tensor]],
        doing: str,
    ) -> None:
        world = self._world
        starts = range(world.local_rank * _CHUNK_ROWS, count, world.local_size * _CHUNK_ROWS)
        with ExitStack() as stack, terminal.progress_bar(world.is_main) as bar:
            # Written, not mapped: a full disk then raises an error instead of a bus error.
            files = [
                stack.enter_context(open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb"))
                for path in (scratch / f"{index}.bin" for index in range(len(columns)))
            ]
            for start in bar.track(starts, description=doing):
                if world.stop_signal:
                    return
                chunk = fill(np.arange(start, min(start + _CHUNK_ROWS, count)))
                for file, column, rows in zip(files, columns, chunk, strict=True):
                    file.seek(start * column.row_bytes)
                    file.write(rows.cpu().flatten().view(torch.uint8).numpy().data)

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


def _is_whole(path: Path, sizes: Sequence[int]) -> bool:
    files = [path / f"{index}.bin" for index in range(len(sizes))]
    return [file.stat().st_size for file in files if file.exists()] == list(sizes)


def _publish(scratch: Path, path: Path, sizes: Sequence[int]) -> None:
    for file in scratch.iterdir():
        flush_to_disk(file)
    try:
        scratch.rename(path)
    except OSError:
        if not _is_whole(path, sizes):  # else another node or run was quicker, with the same rows
            raise
