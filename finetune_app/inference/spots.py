"""A patch model's map of one image, and the strongest spots on it."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

from finetune_app.core import terminal
from finetune_app.core.errors import UserError
from finetune_app.data.images.decode import UnreadableImage, decode, size_of, windows_of
from finetune_app.inference.predictor import Answers, Predictor
from finetune_app.models.heads.head import design_of, head_input, stitched
from finetune_app.models.heads.patches import PatchHead, patch_head
from finetune_app.models.network import layer_inputs
from finetune_app.tasks.task import Question, Task

T = TypeVar("T")

_MOST_SPOTS = 10_000
_FAR_LARGER = 4  # times the area


@dataclass(frozen=True)
class Scan:
    """Places are (x, y) in the pixels of the upright image."""

    row: np.ndarray  # the logits, and then the novelty
    # (C, rows, columns): what is counted in each cell, or its weight in a soft maximum, where
    # 1 in all gives the logit in `row`.
    evidence: torch.Tensor
    size: tuple[int, int]
    origin: np.ndarray  # the first cell's place
    step: np.ndarray  # from one cell to the next
    head: PatchHead
    task: Task

    def spots(self, count: int, output: int | None = None) -> list[dict[str, Any]]:
        """The strongest first, of one output or of all."""
        outputs = range(len(self.evidence)) if output is None else [output]
        found = [spot for own in outputs for spot in self._spots_of(own, count)]
        return sorted(found, key=lambda spot: -spot["score"])[:count]

    def _spots_of(self, output: int, count: int) -> list[dict[str, Any]]:
        """A spot is a cell that is the highest of nine, with the eight around it."""
        own = self.evidence[output][None]
        masses = functional.avg_pool2d(own, 3, 1, 1, divisor_override=1)
        masses = masses.where(own == functional.max_pool2d(own, 3, 1, 1), 0).flatten()
        padded, found = functional.pad(own[0], (1, 1, 1, 1)).double().numpy(), []
        for mass, cell in zip(*masses.topk(min(count, int((masses > 0).sum()))), strict=True):
            row, column = divmod(int(cell), own.shape[2])
            around = padded[row : row + 3, column : column + 3]
            lean = np.array([around.sum(0), around.sum(1)]) @ [-1, 0, 1] / around.sum()
            place = self.origin + self.step * np.add((column, row), lean)
            x, y = place.clip(0, np.subtract(self.size, 1)).round().astype(int).tolist()
            score = round(self._score(output, float(mass)), 4)
            found.append({"label": self.task.classes[output], "x": x, "y": y, "score": score})
        return found

    def _score(self, output: int, mass: float) -> float:
        """For a class, its probability if this spot were all that spoke for it."""
        if self.task.numbers[output]:
            return mass
        logits = self.row[None, :-1].copy()
        logits[0, output] += math.exp(self.head.log_gain[output].item()) * math.log(mass)
        return float(self.task.values(logits)[0, output])


class Scanner:
    """With `full_resolution`, an image of any size is seen at the scale of the training images."""

    def __init__(self, predictor: Predictor, full_resolution: bool = False) -> None:
        head, design = patch_head(predictor.module), design_of(predictor.module)
        if not (head and design and design.tile):
            raise UserError(
                "Spots and full resolution need a model with a head on every position. Train one "
                "with model.head_type=patches."
            )
        self._predictor, self._head, self._is_full = predictor, head, full_resolution
        self._tile = design.tile[0], design.tile[1]

    @torch.no_grad()
    def scan(self, content: bytes | Image.Image) -> Scan:
        head, size = self._head, size_of(content, self._predictor.preprocessing)
        row, scores, peaks, box = (self._whole if self._is_full else self._fitted)(content, size)
        is_count = head.unit[:, None, None] > 0
        counted = head.counted(scores.flatten(1)).view(scores.shape)
        evidence = counted.where(is_count, (scores - peaks).exp())
        step = np.subtract(box[2:], box[:2]) / scores.shape[:0:-1]
        origin = box[:2] + step / 2
        return Scan(row, evidence.cpu(), size, origin, step, head, self._predictor.task)

    def _fitted(self, content: bytes | Image.Image, size: tuple[int, int]) -> tuple[Any, ...]:
        """The row, the scores, each output's logsumexp, and the box that the scores cover."""
        preprocessing = self._predictor.preprocessing
        with layer_inputs(self._head) as maps:
            decoded = torch.tensor(decode(content, preprocessing))[None]
            row = self._predictor.logits_and_novelty(decoded)[0].numpy()
        scores = self._head.scores(maps[0])[0]
        return row, scores, scores.logsumexp((1, 2), True), preprocessing.seen_box(*size)

    def _whole(self, content: bytes | Image.Image, size: tuple[int, int]) -> tuple[Any, ...]:
        """Counts add up. Other outputs are those of the strongest part of the input's size."""
        head, module, usual = self._head, self._predictor.module, self._predictor.preprocessing
        view = replace(usual, image_size=self._tile, crop_pct=1.0, windows=1)
        zoomed = (np.multiply(size, head.zoom.flip(0).tolist())).round().clip(1).astype(int)
        height, width = np.maximum(zoomed[::-1], self._tile).tolist()
        with windows_of(content, view, (int(zoomed[0]), int(zoomed[1]))) as window_at:

            def scores_at(top: int, left: int) -> torch.Tensor:
                decoded = torch.tensor(window_at((left, top)), device=head.zoom.device)
                return head.scores(head_input(module, view.centre_view(decoded[None])))

            scores = stitched(scores_at, (height, width), self._tile)[0]
        cells = np.divide(scores.shape[1:], (height, width))
        # An image that is smaller than a tile was padded.
        rows, columns = np.ceil(cells * zoomed[::-1] - 1e-6).astype(int).tolist()
        scores = scores[:, :rows, :columns]
        part = (cells * usual.input_size).round().astype(int)
        window = np.minimum(part, (rows, columns)).tolist()
        highest = scores.amax((1, 2), True)
        sums = functional.avg_pool2d(
            (scores - highest).exp(),
            window,
            [max(1, side // 4) for side in window],
            ceil_mode=True,
            divisor_override=1,
        )
        peaks = sums.amax((1, 2), True).log() + highest
        counts = head.counted(scores.flatten(1)).sum(1)
        logits = head.logits(peaks.flatten() - math.log(math.prod(window)), counts)
        logits = self._predictor.task.finished(logits).cpu()
        corner = np.divide((columns, rows), cells[::-1]) * size / zoomed
        return np.append(logits.numpy(), np.nan), scores, peaks, (0, 0, *corner)


class Reading:
    """How `predict` goes through images: in batches, or one by one where it needs their maps."""

    def __init__(
        self,
        predictor: Predictor,
        question: Question,
        spots: int = 0,
        full_resolution: bool = False,
    ) -> None:
        if not 0 <= spots <= _MOST_SPOTS:
            raise UserError(f"The number of spots must be from 0 to {_MOST_SPOTS:,}, not {spots}.")
        self._predictor, self._spots, self._is_full = predictor, spots, full_resolution
        self._scanner = Scanner(predictor, full_resolution) if spots or full_resolution else None
        # Novelty compares an image with whole training images.
        self._answers = Answers(
            predictor.task, None if full_resolution else predictor.novelty, question
        )
        self._shrunk: list[object] = []

    def fields(
        self, items: Iterable[T], load: Callable[[T], bytes | Image.Image]
    ) -> Iterator[tuple[T, dict[str, Any] | UnreadableImage]]:
        predictor = self._predictor
        head = None if self._is_full else patch_head(predictor.module)
        usual = head and math.prod(predictor.preprocessing.input_size) / float(head.zoom.prod())

        def watched(item: T) -> bytes | Image.Image:
            content = load(item)
            if usual:
                area = math.prod(size_of(content, predictor.preprocessing))
                self._shrunk += [item] * (area > _FAR_LARGER * usual)
            return content

        if not self._scanner:
            for item, row in predictor.rows(predictor.logits_and_novelty, items, watched):
                yield item, row if isinstance(row, UnreadableImage) else self._answers.of(row)
            return
        for item in items:
            try:
                scan = self._scanner.scan(watched(item))
            except UnreadableImage as reason:
                yield item, reason
                continue
            spots = {"spots": scan.spots(self._spots)} if self._spots else {}
            yield item, self._answers.of(scan.row) | spots

    def warn(self) -> None:
        self._answers.warn_if_unusual()
        if self._shrunk:
            terminal.say(
                f"Warning: {len(self._shrunk):,} image(s) are far larger than the training images, "
                "and were shrunk to their size. If they show a larger area, use --full-resolution.",
                stderr=True,
            )
