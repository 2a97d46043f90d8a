"""Decode every image once, into a memory-mapped store that ranks and runs share."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple

import numpy as np
import torch

from finetune_app.data.decode import UnreadableImage, decode
from finetune_app.data.preprocessing import Preprocessing
from finetune_app.data.samples import Source
from finetune_app.runtime.cache import Cache, Column, key_of
from finetune_app.runtime.errors import UserError

_DIGESTS = Column((2,), torch.int64)
_UNREADABLE = (0, 0)


class ImageStore:
    """Images that do not fit the cache's budget stream from their files, with the same pixels."""

    def __init__(
        self, source: Source, preprocessing: Preprocessing, cache: Cache, threads: int
    ) -> None:
        self._source, self._preprocessing = source, preprocessing
        # Pillow releases the interpreter lock, so threads do without worker processes.
        self._pool = ThreadPoolExecutor(max(1, threads))
        count = len(source.listing.samples)
        pixels = Column((preprocessing.resize, preprocessing.resize, 3), torch.uint8)
        self.key = key_of(source.stamp, astuple(preprocessing))
        self.size = size = count * pixels.row_bytes
        self.streams = size > cache.budget or not cache.has_room(size, [f"images-{self.key}"])
        self.entry = f"{'checks' if self.streams else 'images'}-{self.key}"

        columns = [_DIGESTS] if self.streams else [_DIGESTS, pixels]

        def fill(indices: np.ndarray) -> list[torch.Tensor]:
            decoded = zip(*self._pool.map(self._examine, indices), strict=True)
            return [torch.from_numpy(np.stack(column)) for column in decoded][: len(columns)]

        digests, *self._stored = cache.entry(self.entry, count, columns, fill, "Decoding images")
        self.content_digests, self.pixel_digests = digests.read(np.arange(count)).numpy().T
        self.readable = self.content_digests != _UNREADABLE[0]

    def read(self, indices: np.ndarray) -> torch.Tensor:
        """uint8 images, (N, H, W, 3)."""
        if self._stored:
            return self._stored[0].read(indices)
        return torch.from_numpy(np.stack(list(self._pool.map(self._decode_again, indices))))

    def why_unreadable(self, index: int) -> str:
        try:
            decode(self._source.load(index), self._preprocessing)
        except UnreadableImage as reason:
            return str(reason)
        return "could not be read when the cache was made"

    def _examine(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        try:
            content = self._source.load(index)
            pixels = decode(content, self._preprocessing)
        except UnreadableImage:
            side = self._preprocessing.resize
            return np.array(_UNREADABLE, np.int64), np.zeros((side, side, 3), np.uint8)
        raw = content if isinstance(content, bytes) else content.tobytes()
        return np.array([_digest(raw), _digest(pixels.tobytes())]), pixels

    def _decode_again(self, index: int) -> np.ndarray:
        try:
            return decode(self._source.load(index), self._preprocessing)
        except UnreadableImage as reason:
            name = self._source.listing.samples[index].name
            raise UserError(f"{name} became unreadable during the run: {reason}") from None


def _digest(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)
