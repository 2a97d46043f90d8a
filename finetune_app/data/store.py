"""Decoded images: from a store that ranks and runs share, or streamed from their files."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass
from functools import cached_property, partial
from typing import Protocol

import numpy as np
import torch
from PIL import Image

from finetune_app.core import terminal
from finetune_app.core.cache import Cache, Column, DamagedCache, Rows, key_of
from finetune_app.core.config import DataConfig
from finetune_app.core.errors import UserError
from finetune_app.data.images.decode import SKETCH_SIDE, decode, digest, examine
from finetune_app.data.images.dicom import READS_DICOM
from finetune_app.data.images.formats import READS_HEIC, UnavailableImage, UnreadableImage, opened
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.data.samples import Source

_CHECKS, _SKETCH = Column((5,), torch.int64), Column((SKETCH_SIDE**2,), torch.uint8)
# A set that is decoded lazily may hold this many bad images, or this share of those met.
_FEW_BAD_IMAGES, _FEW_BAD_SHARE = 100, 0.05
_TIMED_BY_A_THREAD = 8
_READ_AT_ONCE = 8192
_DAMAGED = "Warning: The cache of decoded images was damaged, so they stream from their files."


@dataclass(frozen=True)
class Checks:
    """What decoding showed, with an item for each image."""

    content_digests: np.ndarray  # 0 for an image that cannot be read
    pixel_digests: np.ndarray
    widths: np.ndarray
    heights: np.ndarray
    are_deep: np.ndarray
    sketches: np.ndarray


class Embedder(Protocol):
    """A small network that is the same for every run, and shows which images look alike."""

    key: str  # names what it computes
    side: int
    widths: tuple[int, ...]  # of the stages whose features lie side by side

    def __call__(self, previews: np.ndarray) -> torch.Tensor:
        """From uint8 images (N, side, side, 3) to float16 features."""


def content_digest(content: bytes | Image.Image) -> int:
    if isinstance(content, bytes):
        return digest(content)
    with opened(content) as image:
        return digest(image.tobytes())


def decoding_seconds(
    source: Source, indices: list[int], preprocessing: Preprocessing, threads: int
) -> float:
    """For one image, with all threads at work, as timed on the first few."""
    started, some = time.perf_counter(), indices[: _TIMED_BY_A_THREAD * threads]
    source.survey(some, lambda content: decode(content, preprocessing).shape, threads)
    return (time.perf_counter() - started) / max(1, len(some))


class ImageStore:
    """A source's decoded images. Stored or streamed, the pixels are the same."""

    def __init__(
        self,
        source: Source,
        preprocessing: Preprocessing,
        config: DataConfig,
        threads: int,
        embedder: Embedder | None = None,
    ) -> None:
        self._embedder = embedder
        self._embeddings: Rows | None = None
        self._source, self._preprocessing, self._config = source, preprocessing, config
        # Pillow releases the interpreter lock, so threads do without worker processes.
        self.threads = max(1, threads)
        self._pool = ThreadPoolExecutor(self.threads)
        self._pixels = Column(preprocessing.decoded_shape, torch.uint8)
        self._stored: Rows | None = None
        self._digests = np.zeros(len(source), np.int64)  # of the images that have been seen
        self._bad: set[int] = set()
        self._met = 0
        # An entry also holds which images cannot be read, and installing an extra changes that.
        extras = READS_DICOM, READS_HEIC
        self.key = key_of(
            source.stamp, digest(source.rows.tobytes()), astuple(preprocessing), extras
        )
        self._entry = key_of(self.key, embedder and embedder.key)
        self.size = len(source) * self._pixels.row_bytes
        self.streams = True

    def plan_storage(self, cache: Cache) -> str:
        """Decide whether the images fit the cache. Returns the entry that `decode_all` opens."""
        fits = self.size <= cache.budget and cache.has_room(self.size, [f"images-{self._entry}"])
        self.streams = not fits
        return f"{'images' if fits else 'checks'}-{self._entry}"

    def decode_all(self, cache: Cache, entry: str) -> Checks:
        embedder = self._embedder
        columns = [_CHECKS, _SKETCH]
        columns += [] if self.streams else [self._pixels]
        columns += [Column((sum(embedder.widths),), torch.float16)] if embedder else []
        examine_one = partial(self._examine, preview_side=embedder.side if embedder else 0)

        def fill(indices: np.ndarray) -> list[torch.Tensor]:
            *decoded, previews = zip(*self._pool.map(examine_one, indices.tolist()), strict=True)
            kept = decoded[:2] if self.streams else decoded
            chunk = [torch.from_numpy(np.stack(column)) for column in kept]
            return [*chunk, embedder(np.stack(previews))] if embedder else chunk

        found, sketches, *stored = cache.entry(
            entry, len(self._source), columns, fill, "Decoding images"
        )
        self._embeddings = stored.pop() if embedder else None
        self._stored = stored[0] if stored else None
        every = np.arange(len(self._source))
        checks = Checks(*(*found.read(every).numpy().T, sketches.read(every).numpy()))
        self._digests = checks.content_digests.copy()
        return checks

    def embeddings(self, indices: np.ndarray) -> list[torch.Tensor]:
        """The embedder's features, stage by stage. There are none without one."""
        if not (self._embedder and self._embeddings):
            return []
        return list(self._embeddings.read(indices).split(list(self._embedder.widths), 1))

    def marks(self, indices: np.ndarray) -> np.ndarray:
        """Digests of the files, or 0. Without a full pass, this reads those not met so far."""
        unknown = indices[self._digests[indices] == 0].tolist()
        for start in range(0, len(unknown), _READ_AT_ONCE):
            part = unknown[start : start + _READ_AT_ONCE]
            digests = self._source.survey(part, content_digest, self.threads)
            self._digests[list(digests)] = list(digests.values())
        return np.asarray(self._digests[indices])

    def sketches(self, indices: np.ndarray) -> np.ndarray:
        """Decodes them, where there was no full pass."""
        return np.stack(list(self._pool.map(lambda i: self._examine(i)[1], indices.tolist())))

    def read(self, indices: np.ndarray, out: torch.Tensor | None = None) -> torch.Tensor:
        """uint8 images (N, H, W, C), in the first rows of `out` if that host tensor is given."""
        if stored := self._stored:
            try:
                return stored.read(indices, out)
            except DamagedCache:
                self._stored = None
                terminal.say(_DAMAGED, stderr=True)
        if out is None:
            out = torch.empty((len(indices), *self._pixels.shape), dtype=torch.uint8)
        rows = out[: len(indices)].numpy()
        self._met += len(indices)
        for row, pixels in enumerate(self._pool.map(self._stream, indices.tolist())):
            rows[row] = pixels
        return out[: len(indices)]

    @cached_property
    def reading_seconds(self) -> float:
        """What one image takes on this rank. A stored one costs next to nothing."""
        if not self.streams:
            return 0.0
        sample = self._source.spread_sample(_TIMED_BY_A_THREAD * self.threads)
        return decoding_seconds(self._source, sample, self._preprocessing, self.threads)

    def readable(self, indices: np.ndarray) -> np.ndarray:
        return indices[
            list(self._pool.map(lambda i: self._examine(i)[0][0] != 0, indices.tolist()))
        ]

    def why_unreadable(self, index: int) -> str:
        try:
            decode(self._source.load(index), self._preprocessing)
        except UnreadableImage as reason:
            return str(reason)
        return "could not be read when the cache was made"

    def _examine(self, index: int, preview_side: int = 0) -> tuple[np.ndarray, ...]:
        """Its checks, its sketch, its pixels and its preview."""
        no_preview = np.zeros((preview_side, preview_side, 3), np.uint8)
        try:
            content = self._source.load(index)
            found = examine(content, self._preprocessing, preview_side)
        except UnreadableImage as reason:
            if isinstance(reason.__context__, MemoryError):  # the same image may fit next time
                raise self._unavailable(index, reason) from None
            return (
                np.zeros(_CHECKS.shape, np.int64),
                np.zeros(_SKETCH.shape, np.uint8),
                self._blank(),
                no_preview,
            )
        checks = np.array([content_digest(content), found.digest, *found.size, found.is_deep])
        return (
            checks,
            found.sketch,
            found.pixels,
            no_preview if found.preview is None else found.preview,
        )

    def _stream(self, index: int) -> np.ndarray:
        try:
            return decode(self._unchanged(index), self._preprocessing)
        except UnavailableImage as reason:
            raise self._unavailable(index, reason) from None
        except UnreadableImage as reason:
            return self._stand_in(index, reason)

    def _unchanged(self, index: int) -> bytes | Image.Image:
        if not isinstance(content := self._source.load(index), bytes):
            return content
        sizes, now = self._source.sizes, digest(content)
        size = 0 if sizes is None else sizes[index]
        if size not in (0, len(content)) or self._digests[index] not in (0, now):
            raise UserError(
                f"{self._source.name(index)} changed during the run. Put it back to resume, or "
                "train on the new data with another run.dir."
            )
        self._digests[index] = now
        return content

    def _stand_in(self, index: int, reason: UnreadableImage) -> np.ndarray:
        """A blank depends on the file alone, so it is the same on any rank and after a resume."""
        problem = f"{self._source.name(index)} cannot be read: {reason}"
        if not self._config.skip_unreadable:
            raise UserError(
                f"{problem}\nRun the same command with data.skip_unreadable=true to resume, with "
                "a blank image in place of each that cannot be read."
            )
        if index not in self._bad:
            self._bad.add(index)
            terminal.say(f"Warning: {problem}. A blank image takes its place.", stderr=True)
        if len(self._bad) > max(_FEW_BAD_IMAGES, _FEW_BAD_SHARE * self._met):
            raise UserError(
                f"{len(self._bad)} of the first {self._met} images cannot be read, which is too "
                "many to fill with blanks. data.decode=first finds them all and leaves them out."
            )
        return self._blank()

    def _unavailable(self, index: int, reason: UnreadableImage) -> UserError:
        is_memory = isinstance(reason.__context__, MemoryError)
        advice = "Shrink it, or lower data.workers." if is_memory else "Restore it to resume."
        return UserError(f"{self._source.name(index)} cannot be read: {reason}. {advice}")

    def _blank(self) -> np.ndarray:
        grey = [round(255 * mean) for mean in self._preprocessing.mean]
        return np.full(self._pixels.shape, grey, np.uint8)
