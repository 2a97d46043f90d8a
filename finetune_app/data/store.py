"""Decoded images: from a cache that ranks and runs share, or streamed from their files."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass
from functools import cached_property, partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
from PIL import Image

from finetune_app.core import terminal
from finetune_app.core.cache import Cache, Column, DamagedCache, Fill, Rows, key_of
from finetune_app.core.config import DataConfig
from finetune_app.core.errors import UserError
from finetune_app.data.images.decode import SKETCH_SIDE, decode, digest, examine
from finetune_app.data.images.dicom import READS_DICOM
from finetune_app.data.images.formats import READS_HEIC, UnavailableImage, UnreadableImage, opened
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.data.samples import Source

_FACTS_COLUMN = Column((5,), torch.int64)  # the first five fields of `Checks`
_SKETCH_COLUMN = Column((SKETCH_SIDE**2,), torch.uint8)
# A lazy run fills unreadable images with blanks, until they are over both this count and this
# share of the images read so far.
_MAX_BLANKS = 100
_MAX_BLANK_SHARE = 0.05
_TIMED_IMAGES_PER_THREAD = 8
_DIGESTED_AT_ONCE = 8192


@dataclass(frozen=True)
class Checks:
    """What the full pass over the images showed. Each array has an item for each image."""

    content_digests: np.ndarray  # of the file, or 0 if it cannot be read
    pixel_digests: np.ndarray
    widths: np.ndarray
    heights: np.ndarray
    are_deep: np.ndarray  # over 8 bits
    sketches: np.ndarray  # tiny grey thumbnails, flattened

    @property
    def readable(self) -> np.ndarray:
        return np.flatnonzero(self.content_digests)


class Embedder(Protocol):
    """A small network that is the same for every run, and shows which images look alike."""

    key: str  # names what it computes
    side: int
    widths: tuple[int, ...]  # of the stages whose features are concatenated

    def __call__(self, previews: np.ndarray) -> torch.Tensor:
        """From uint8 images (N, side, side, 3) to float16 features."""


class _Examined(NamedTuple):
    """One image's part of the full pass. An unreadable image has zeros, and blank pixels."""

    facts: np.ndarray  # a row of `_FACTS_COLUMN`
    sketch: np.ndarray
    pixels: np.ndarray
    preview: np.ndarray  # the embedder's input


class ImageStore:
    """A source's decoded images. Cached or streamed, the pixels are the same.

    It streams until `plan_storage` and `decode_all` have put the images in the cache.
    """

    def __init__(
        self,
        source: Source,
        preprocessing: Preprocessing,
        config: DataConfig,
        threads: int,
        embedder: Embedder | None = None,
    ) -> None:
        self.preprocessing = preprocessing
        self._source = source
        self.skips_unreadable = config.skip_unreadable
        self._embedder = embedder
        # Pillow releases the interpreter lock, so there is no need for worker processes.
        self.threads = max(1, threads)
        self._pool = ThreadPoolExecutor(self.threads)

        self._pixel_column = Column(preprocessing.decoded_shape, torch.uint8)
        self.size = len(source) * self._pixel_column.row_bytes
        # An entry also holds which images cannot be read, and installing an extra changes that.
        extras = (READS_DICOM, READS_HEIC)
        rows_digest = digest(source.rows.tobytes())
        self.key = key_of(source.stamp, rows_digest, astuple(preprocessing), extras)
        self.streams = True
        self._cached_pixels: Rows | None = None
        self._cached_embeddings: Rows | None = None

        self._digests = np.zeros(len(source), np.int64)  # 0 until a file has been read
        self._blanks: set[int] = set()
        self._streamed_count = 0

    def plan_storage(self, cache: Cache) -> str:
        """Decide whether the images fit the cache. Returns the entry that `decode_all` opens."""
        key = key_of(self.key, self._embedder.key if self._embedder else None)
        with_pixels = f"images-{key}"
        fits = self.size <= cache.budget and cache.has_room(self.size, [with_pixels])
        self.streams = not fits
        return with_pixels if fits else f"checks-{key}"

    def decode_all(self, cache: Cache, entry: str) -> Checks:
        """The full pass. It decodes nothing if the cache has this entry already."""
        columns = [_FACTS_COLUMN, _SKETCH_COLUMN]
        if not self.streams:
            columns.append(self._pixel_column)
        if self._embedder:
            columns.append(Column((sum(self._embedder.widths),), torch.float16))
        count = len(self._source)
        fill = Fill(self._columns_of, read=self._examine_chunk)
        cached = cache.entry(entry, count, columns, fill, "Decoding images")
        if not self.streams:
            self._cached_pixels = cached[2]
        if self._embedder:
            self._cached_embeddings = cached[-1]

        facts = cached[0].read(np.arange(count)).numpy()
        sketches = cached[1].read(np.arange(count)).numpy()
        content_digests, pixel_digests, widths, heights, are_deep = facts.T
        self._digests = content_digests.copy()
        return Checks(content_digests, pixel_digests, widths, heights, are_deep, sketches)

    def read(self, indices: np.ndarray, out: torch.Tensor | None = None) -> torch.Tensor:
        """uint8 images (N, H, W, C), in the first rows of the host tensor `out` if there is one."""
        cached = self._cached_pixels  # read once, as another thread may drop it
        if cached:
            try:
                return cached.read(indices, out)
            except DamagedCache:
                self._cached_pixels = None
                terminal.say(
                    "Warning: The cache of decoded images was damaged, so they stream from their "
                    "files.",
                    stderr=True,
                )
        if out is None:
            out = torch.empty((len(indices), *self._pixel_column.shape), dtype=torch.uint8)
        batch = out[: len(indices)]
        rows = batch.numpy()
        self._streamed_count += len(indices)
        for row, pixels in enumerate(self._pool.map(self._stream, indices.tolist())):
            rows[row] = pixels
        return batch

    @cached_property
    def reading_seconds(self) -> float:
        """Seconds per image on this rank. A cached one costs next to nothing."""
        if not self.streams:
            return 0.0
        sample = self._source.fixed_sample(_TIMED_IMAGES_PER_THREAD * self.threads)
        return decoding_seconds(self._source, sample, self.preprocessing, self.threads)

    def embeddings(self, indices: np.ndarray) -> list[torch.Tensor]:
        """The embedder's features, stage by stage. There are none without an embedder."""
        if not (self._embedder and self._cached_embeddings):
            return []
        features = self._cached_embeddings.read(indices)
        return list(features.split(list(self._embedder.widths), 1))

    def marks(self, indices: np.ndarray) -> np.ndarray:
        """Each file's digest, or 0 if it cannot be read. This reads those not read so far."""
        unread = indices[self._digests[indices] == 0]
        self._digests[unread] = file_digests(self._source, unread, self.threads)
        return np.asarray(self._digests[indices])

    def sketches(self, indices: np.ndarray) -> np.ndarray:
        """For a run without a full pass. This decodes the images."""
        sketches = self._pool.map(lambda index: self._examine(index).sketch, indices.tolist())
        return np.stack(list(sketches))

    def readable(self, indices: np.ndarray) -> np.ndarray:
        """For a run without a full pass. This decodes the images."""

        def is_readable(index: int) -> bool:
            return bool(self._examine(index).facts[0])  # its content digest

        return indices[list(self._pool.map(is_readable, indices.tolist()))]

    def why_unreadable(self, index: int) -> str:
        try:
            decode(self._source.load(index), self.preprocessing)
        except UnreadableImage as reason:
            return str(reason)
        return "could not be read when the cache was made"

    def _examine_chunk(self, indices: np.ndarray) -> list[_Examined]:
        preview_side = self._embedder.side if self._embedder else 0
        examine_one = partial(self._examine, preview_side=preview_side)
        return list(self._pool.map(examine_one, indices.tolist()))

    def _columns_of(self, examined: list[_Examined]) -> list[torch.Tensor]:
        """A tensor for each column of the entry that `decode_all` fills."""
        facts, sketches, pixels, previews = zip(*examined, strict=True)
        chunk = [torch.from_numpy(np.stack(facts)), torch.from_numpy(np.stack(sketches))]
        if not self.streams:
            chunk.append(torch.from_numpy(np.stack(pixels)))
        if self._embedder:
            chunk.append(self._embedder(np.stack(previews)))
        return chunk

    def _examine(self, index: int, preview_side: int = 0) -> _Examined:
        try:
            content = self._source.load(index)
            decoded = examine(content, self.preprocessing, preview_side)
        except UnreadableImage as reason:
            if _is_out_of_memory(reason):  # the image may fit next time, so it is not cached as bad
                raise self._unavailable(index, reason) from None
            facts = np.zeros(_FACTS_COLUMN.shape, np.int64)
            sketch = np.zeros(_SKETCH_COLUMN.shape, np.uint8)
            preview = np.zeros((preview_side, preview_side, 3), np.uint8)
            return _Examined(facts, sketch, self._blank(), preview)
        width, height = decoded.size
        facts = np.array([content_digest(content), decoded.digest, width, height, decoded.is_deep])
        return _Examined(facts, decoded.sketch, decoded.pixels, decoded.preview)

    def _stream(self, index: int) -> np.ndarray:
        try:
            content = self._source.load(index)
            if isinstance(content, bytes):
                self._refuse_changed(index, content)
            return decode(content, self.preprocessing)
        except UnavailableImage as reason:
            raise self._unavailable(index, reason) from None
        except UnreadableImage as reason:
            self._allow_blank(index, reason)
            return self._blank()

    def _refuse_changed(self, index: int, content: bytes) -> None:
        """Compares the file with its size when it was listed, and its digest when first read."""
        sizes = self._source.sizes
        listed_size = 0 if sizes is None else sizes[index]
        new_digest = digest(content)
        if listed_size not in (0, len(content)) or self._digests[index] not in (0, new_digest):
            raise UserError(
                f"{self._source.name(index)} changed during the run. Put it back to resume, or "
                "train on the new data with another run.dir."
            )
        self._digests[index] = new_digest

    def _allow_blank(self, index: int, reason: UnreadableImage) -> None:
        """A blank depends on the file alone, so it is the same on any rank and after a resume."""
        problem = f"{self._source.name(index)} cannot be read: {reason}"
        if not self.skips_unreadable:
            raise UserError(
                f"{problem}\nRun the same command with data.skip_unreadable=true to resume, with "
                "a blank image in place of each that cannot be read."
            )
        if index not in self._blanks:
            self._blanks.add(index)
            terminal.say(f"Warning: {problem}. A blank image takes its place.", stderr=True)
        if len(self._blanks) > max(_MAX_BLANKS, _MAX_BLANK_SHARE * self._streamed_count):
            raise UserError(
                f"{len(self._blanks)} of the first {self._streamed_count} images cannot be read, "
                "which is too many to fill with blanks. data.decode=first finds them all and "
                "leaves them out."
            )

    def _blank(self) -> np.ndarray:
        return np.full(self._pixel_column.shape, self.preprocessing.mean_colour, np.uint8)

    def _unavailable(self, index: int, reason: UnreadableImage) -> UserError:
        advice = "Restore it to resume."
        if _is_out_of_memory(reason):
            advice = "Shrink it, or lower data.workers."
        return UserError(f"{self._source.name(index)} cannot be read: {reason}. {advice}")


def content_digest(content: bytes | Image.Image) -> int:
    if isinstance(content, bytes):
        return digest(content)
    with opened(content) as image:
        return digest(image.tobytes())


def file_digests(source: Source, indices: np.ndarray, threads: int) -> np.ndarray:
    """The `content_digest` of each of these images, or 0 if it cannot be read."""
    digests = np.zeros(len(indices), np.int64)
    for start in range(0, len(indices), _DIGESTED_AT_ONCE):
        chunk = indices[start : start + _DIGESTED_AT_ONCE].tolist()
        digest_of = source.survey(chunk, content_digest, threads)
        digests[start : start + len(chunk)] = [digest_of.get(index, 0) for index in chunk]
    return digests


def decoding_seconds(
    source: Source, indices: list[int], preprocessing: Preprocessing, threads: int
) -> float:
    """Seconds per image with all threads at work, as timed on the first few of these."""
    timed = indices[: _TIMED_IMAGES_PER_THREAD * threads]
    started = time.perf_counter()
    source.survey(timed, lambda content: decode(content, preprocessing).shape, threads)
    return (time.perf_counter() - started) / max(1, len(timed))


def _is_out_of_memory(reason: UnreadableImage) -> bool:
    return isinstance(reason.__context__, MemoryError)
