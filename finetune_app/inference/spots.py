"""Predictions that may need a patch model's map of an image: spots, and full resolution.

A patch head scores every cell of a grid over the image. A spot is a local peak in that map.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

from finetune_app.core import terminal
from finetune_app.core.errors import UserError, counted
from finetune_app.data.images.decode import decode, size_of, windows_of
from finetune_app.data.images.formats import UnreadableImage
from finetune_app.inference.predictor import Answers, Predictor
from finetune_app.models.heads.head import design_of, head_input, stitched
from finetune_app.models.heads.patches import PatchHead, patch_head
from finetune_app.models.network import layer_inputs
from finetune_app.tasks.task import PredictOptions, Task

T = TypeVar("T")

_MAX_SPOTS = 10_000
# An image of over this many times the training images' area probably shows a larger scene.
_OVERSIZED_AREA_RATIO = 4


class PredictionPass:
    """How `predict` goes through images: in batches, or one by one where it needs their maps."""

    def __init__(
        self,
        predictor: Predictor,
        options: PredictOptions,
        spots: int = 0,
        full_resolution: bool = False,
    ) -> None:
        if not 0 <= spots <= _MAX_SPOTS:
            raise UserError(f"The number of spots must be from 0 to {_MAX_SPOTS:,}, not {spots}.")
        self._predictor = predictor
        self._spot_count = spots
        self._scanner = Scanner(predictor, full_resolution) if spots or full_resolution else None
        # Novelty compares an image with whole training images, so it says nothing of a larger one.
        novelty = None if full_resolution else predictor.novelty
        self._answers = Answers(predictor.task, novelty, options)

        self._max_area: float | None = None
        self._oversized: list[object] = []  # a list, as the decoding threads append to it
        head = patch_head(predictor.module)
        if head and not full_resolution:
            training_area = math.prod(predictor.preprocessing.input_size) / float(head.zoom.prod())
            self._max_area = _OVERSIZED_AREA_RATIO * training_area

    def fields(
        self, items: Iterable[T], load: Callable[[T], bytes | Image.Image]
    ) -> Iterator[tuple[T, dict[str, Any] | UnreadableImage]]:
        """Each item in order, with its prediction or the reason that it cannot be read."""
        predictor = self._predictor

        def load_and_check_size(item: T) -> bytes | Image.Image:
            content = load(item)
            if self._max_area:
                width, height = size_of(content, predictor.preprocessing)
                if width * height > self._max_area:
                    self._oversized.append(item)
            return content

        if not self._scanner:
            rows = predictor.rows(predictor.logits_and_novelty, items, load_and_check_size)
            for item, row in rows:
                if isinstance(row, UnreadableImage):
                    yield item, row
                else:
                    yield item, self._answers.of(row)
            return

        for item in items:
            try:
                scan = self._scanner.scan(load_and_check_size(item))
            except UnreadableImage as reason:
                yield item, reason
                continue
            fields = self._answers.of(scan.row)
            if self._spot_count:
                fields["spots"] = scan.spots(self._spot_count)
            yield item, fields

    def warn(self) -> None:
        self._answers.warn_if_unusual()
        if self._oversized:
            terminal.say(
                f"Warning: {counted(len(self._oversized), 'image', 'are')} far larger than the "
                "training images. Such images are shrunk to that size. If they show a larger area, "
                "use --full-resolution.",
                stderr=True,
            )


@dataclass(frozen=True)
class Scan:
    """A patch model's map of one image. Positions are (x, y) in the pixels of the upright image."""

    row: np.ndarray  # the logits, and then the novelty
    # (C, rows, columns): what is counted in each cell, or its weight in a soft maximum, where
    # 1 in all gives the logit in `row`.
    evidence: torch.Tensor
    size: tuple[int, int]  # the image's width and height
    origin: np.ndarray  # the centre of the first cell
    step: np.ndarray  # from one cell to the next
    head: PatchHead
    task: Task

    def spots(self, count: int, output: int | None = None) -> list[dict[str, Any]]:
        """The strongest first, of one output or of all."""
        outputs = range(len(self.evidence)) if output is None else [output]
        spots = [spot for index in outputs for spot in self._spots_of(index, count)]
        return sorted(spots, key=lambda spot: -spot["score"])[:count]

    def _spots_of(self, output: int, count: int) -> list[dict[str, Any]]:
        """A spot is a cell that is the highest of nine. Its mass is the sum of all nine."""
        evidence = self.evidence[output][None]
        sums = functional.avg_pool2d(evidence, 3, stride=1, padding=1, divisor_override=1)
        is_peak = evidence == functional.max_pool2d(evidence, 3, stride=1, padding=1)
        masses = sums.where(is_peak, 0).flatten()
        strongest = masses.topk(min(count, int((masses > 0).sum())))
        padded = functional.pad(evidence[0], (1, 1, 1, 1)).double().numpy()

        spots = []
        for mass, cell in zip(strongest.values.tolist(), strongest.indices.tolist(), strict=True):
            row, column = divmod(cell, evidence.shape[2])
            # The centre of mass of the nine places the spot more finely than a cell.
            nine = padded[row : row + 3, column : column + 3]
            offset = np.array([nine.sum(0), nine.sum(1)]) @ [-1, 0, 1] / nine.sum()
            position = self.origin + self.step * np.add((column, row), offset)
            x, y = position.clip(0, np.subtract(self.size, 1)).round().astype(int).tolist()
            score = round(self._score(output, mass), 4)
            spots.append({"label": self.task.classes[output], "x": x, "y": y, "score": score})
        return spots

    def _score(self, output: int, mass: float) -> float:
        """For a class, its probability if this spot were all that spoke for it."""
        if self.task.numbers[output]:
            return mass
        logits = self.row[None, :-1].copy()
        logits[0, output] += math.exp(self.head.log_gain[output].item()) * math.log(mass)
        return float(self.task.values(logits)[0, output])


class _ScoreMap(NamedTuple):
    row: np.ndarray  # as in `Scan`
    scores: torch.Tensor  # (C, rows, columns)
    soft_maxima: torch.Tensor  # (C, 1, 1): the logsumexp of the scores that decided each output
    box: tuple[float, ...]  # the left, top, right and bottom of what the scores cover


class Scanner:
    """With `full_resolution`, an image of any size is seen at the scale of the training images."""

    def __init__(self, predictor: Predictor, full_resolution: bool = False) -> None:
        head = patch_head(predictor.module)
        design = design_of(predictor.module)
        if not (head and design and design.tile):
            raise UserError(
                "Spots and full resolution need a model with a head on every position. Train one "
                "with model.head_type=patches."
            )
        self._predictor = predictor
        self._head = head
        self._full_resolution = full_resolution
        self._tile = (design.tile[0], design.tile[1])

    @torch.no_grad()
    def scan(self, content: bytes | Image.Image) -> Scan:
        head = self._head
        size = size_of(content, self._predictor.preprocessing)
        if self._full_resolution:
            row, scores, soft_maxima, box = self._map_at_full_resolution(content, size)
        else:
            row, scores, soft_maxima, box = self._map_at_input_size(content, size)

        is_count = head.unit[:, None, None] > 0
        counts = head.counted(scores.flatten(1)).view(scores.shape)
        evidence = torch.where(is_count, counts, (scores - soft_maxima).exp())
        left, top, right, bottom = box
        _, rows, columns = scores.shape
        step = np.array([(right - left) / columns, (bottom - top) / rows])
        origin = np.array([left, top]) + step / 2
        return Scan(row, evidence.cpu(), size, origin, step, head, self._predictor.task)

    def _map_at_input_size(self, content: bytes | Image.Image, size: tuple[int, int]) -> _ScoreMap:
        preprocessing = self._predictor.preprocessing
        decoded = torch.tensor(decode(content, preprocessing))[None]
        with layer_inputs(self._head) as feature_maps:
            row = self._predictor.logits_and_novelty(decoded)[0].numpy()
        scores = self._head.scores(feature_maps[0])[0]
        soft_maxima = scores.logsumexp((1, 2), keepdim=True)
        return _ScoreMap(row, scores, soft_maxima, preprocessing.seen_box(*size))

    def _map_at_full_resolution(
        self, content: bytes | Image.Image, size: tuple[int, int]
    ) -> _ScoreMap:
        """Counts add up. Other outputs are those of the strongest window of the input's size."""
        head = self._head
        zoom_y, zoom_x = head.zoom.tolist()
        width = max(1, round(size[0] * zoom_x))
        height = max(1, round(size[1] * zoom_y))
        # An image that is smaller than a tile is padded, and the padding's cells are cut off.
        padded_size = (max(height, self._tile[0]), max(width, self._tile[1]))
        scores = self._scores_of_tiles(content, (width, height), padded_size)
        cells_per_pixel = np.divide(scores.shape[1:], padded_size)  # down, and across
        rows, columns = np.ceil(cells_per_pixel * (height, width) - 1e-6).astype(int).tolist()
        scores = scores[:, :rows, :columns]

        input_cells = cells_per_pixel * self._predictor.preprocessing.input_size
        window = np.minimum(input_cells.round().astype(int), (rows, columns)).tolist()
        soft_maxima = _largest_window_logsumexp(scores, window)
        counts = head.counted(scores.flatten(1)).sum(1)
        logits = head.logits(soft_maxima.flatten() - math.log(math.prod(window)), counts)
        logits = self._predictor.task.finished(logits).cpu()

        right = columns / cells_per_pixel[1] * size[0] / width
        bottom = rows / cells_per_pixel[0] * size[1] / height
        row = np.append(logits.numpy(), np.nan)  # it has no novelty
        return _ScoreMap(row, scores, soft_maxima, (0, 0, right, bottom))

    def _scores_of_tiles(
        self, content: bytes | Image.Image, scaled_size: tuple[int, int], area: tuple[int, int]
    ) -> torch.Tensor:
        """Scale the image to (width, height), and score an area (height, width) tile by tile."""
        module = self._predictor.module
        tile_view = replace(
            self._predictor.preprocessing, image_size=self._tile, crop_pct=1.0, windows=1
        )
        with windows_of(content, tile_view, scaled_size) as window_at:

            def scores_at(top: int, left: int) -> torch.Tensor:
                tile = torch.tensor(window_at((left, top)), device=self._head.zoom.device)
                return self._head.scores(head_input(module, tile_view.centre_view(tile[None])))

            return stitched(scores_at, area, self._tile)[0]


def _largest_window_logsumexp(scores: torch.Tensor, window: list[int]) -> torch.Tensor:
    """For scores (C, rows, columns), over windows a quarter of their side apart. (C, 1, 1)."""
    highest = scores.amax((1, 2), keepdim=True)
    stride = [max(1, side // 4) for side in window]
    sums = functional.avg_pool2d(
        (scores - highest).exp(), window, stride, ceil_mode=True, divisor_override=1
    )
    return sums.amax((1, 2), keepdim=True).log() + highest
