"""Run a trained model over images a batch at a time, and turn its outputs into answers."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from threading import get_ident
from typing import Any, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import nn

from finetune_app.core import hardware, terminal
from finetune_app.core.errors import UserError
from finetune_app.core.world import World
from finetune_app.data.copies import Seen
from finetune_app.data.images.decode import decode, decode_with_sketch
from finetune_app.data.images.formats import UnreadableImage
from finetune_app.data.store import content_digest
from finetune_app.models.for_updates import History
from finetune_app.models.frozen import FrozenNetwork
from finetune_app.models.heads.head import HEAD, design_of
from finetune_app.models.model_folder import Classifier, read_model
from finetune_app.models.novelty import UNFAMILIAR_ABOVE, Novelty, Observed, pixel_statistics
from finetune_app.tasks.task import PredictOptions, Task

T = TypeVar("T")
Forward = Callable[[torch.Tensor], torch.Tensor]

# Threads decode this many batches while the model works on one.
_BATCHES_AHEAD = 2
# A warning needs this many times the expected share of unfamiliar images, and this p-value.
_UNFAMILIAR_WARNING_FACTOR = 3
_UNFAMILIAR_WARNING_P_VALUE = 0.001


@dataclass(frozen=True)
class Predictor(Classifier):
    """A trained model that takes images, on the device where its module is.

    `decoded` is always a batch of uint8 images (N, H, W, C). Results are float32, on the CPU.
    """

    batch_size: int = 32
    precision: str = "auto"

    @classmethod
    def on_cpu(cls, path: Path, trust_code: bool, mapped: bool = False) -> "Predictor":
        return cls(**vars(read_model(path, trust_code, mapped)))

    @classmethod
    def open(
        cls, path: Path, trust_code: bool, batch_size: int = 32, precision: str = "auto"
    ) -> "Predictor":
        """Load a model folder, onto a GPU if there is one."""
        predictor = cls.on_cpu(path, trust_code)
        predictor.module.to(hardware.inference_device())
        return replace(predictor, batch_size=batch_size, precision=precision)

    @property
    def is_local(self) -> bool:
        """Whether its head scores every position."""
        design = design_of(self.module)
        return bool(design and design.is_local)

    @property
    def has_class_names(self) -> bool:
        """Whether `zero-shot` made it, or a model that it is an update of."""
        return History.from_arrays(self.seen).names is not None

    @property
    def blank(self) -> torch.Tensor:
        """A batch of one black image."""
        return torch.zeros(1, *self.preprocessing.decoded_shape, dtype=torch.uint8)

    @cached_property
    def novelty(self) -> Novelty | None:
        return Novelty.from_arrays(self.seen)

    @cached_property
    def seen_images(self) -> Seen:
        return Seen.from_arrays(self.seen)

    @cached_property
    def last_layer(self) -> nn.Module:
        """One of our heads, or else the last layer to run that has a row for each output."""
        if design_of(self.module):
            return self.module.get_submodule(HEAD)
        thread = get_ident()
        layers_run: list[nn.Module] = []

        def record(layer: nn.Module, _inputs: object) -> None:
            if get_ident() == thread:  # a server's threads share one model
                layers_run.append(layer)

        output_count = len(self.task.classes)
        with ExitStack() as hooks:
            for layer in self.module.modules():
                if isinstance(layer, nn.Linear | nn.Conv2d) and len(layer.weight) == output_count:
                    hooks.enter_context(layer.register_forward_pre_hook(record))
            self.logits(self.blank)
        if not layers_run:
            raise UserError("This model ends in no linear layer, whose input is the embedding.")
        return layers_run[-1]

    def inputs(self, decoded: torch.Tensor) -> torch.Tensor:
        """The normalised images, on the model's device."""
        return self.preprocessing.centre_view(hardware.to_device(decoded, self._device))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        """The logits of normalised images that are on the model's device."""
        return self._checked(self._frozen(inputs))

    def logits(self, decoded: torch.Tensor) -> torch.Tensor:
        return self.forward(self.inputs(decoded))

    def logits_and_novelty(self, decoded: torch.Tensor) -> torch.Tensor:
        """Novelty is the last column, and NaN if the model has none."""
        if not self.novelty:
            return nn.functional.pad(self.logits(decoded), (0, 1), value=torch.nan)
        inputs = self.inputs(decoded)
        pixels = pixel_statistics(inputs)
        layer = self.module.get_submodule(self.novelty.layer)
        logits, features = self._frozen.with_features(layer, inputs)
        logits = self._checked(logits)
        observed = Observed(logits, features.reshape(len(logits), -1).cpu(), pixels.cpu())
        return torch.column_stack([logits, self.novelty(observed)])

    def logits_and_embeddings(self, decoded: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """An embedding is what the last layer takes, averaged over any positions or tokens."""
        logits, features = self._frozen.with_features(self.last_layer, self.inputs(decoded))
        return self._checked(logits), features.cpu()

    def embeddings(self, decoded: torch.Tensor) -> torch.Tensor:
        return self.logits_and_embeddings(decoded)[1]

    def rows(
        self,
        forward: Forward,
        items: Iterable[T],
        load: Callable[[T], bytes | Image.Image],
        on_seen: Callable[[T, bool, bool], None] | None = None,
    ) -> Iterator[tuple[T, np.ndarray | UnreadableImage]]:
        """Each item in order, with its row of `forward` or the reason that it cannot be read.

        Before that, `on_seen` is told whether the model learned the image, and had a label for it.
        """

        def read_pixels(item: T) -> np.ndarray | UnreadableImage:
            try:
                content = load(item)
                if not on_seen:
                    return decode(content, self.preprocessing)
                pixels, sketch = decode_with_sketch(content, self.preprocessing)
                is_learned, is_labelled = self.seen_images.role(content_digest(content), sketch)
                on_seen(item, is_learned, is_labelled)
                return pixels
            except UnreadableImage as reason:
                return reason

        batch_size = self.preprocessing.at_once(self.batch_size)
        max_pending = (_BATCHES_AHEAD + 1) * batch_size
        remaining = iter(items)
        pending: deque[tuple[T, Future[np.ndarray | UnreadableImage]]] = deque()
        with ThreadPoolExecutor(hardware.cores_per_rank(World())) as threads:
            while True:
                for item in islice(remaining, max_pending - len(pending)):
                    pending.append((item, threads.submit(read_pixels, item)))
                if not pending:
                    return
                batch: list[tuple[T, np.ndarray | UnreadableImage]] = []
                while pending and len(batch) < batch_size:
                    item, future = pending.popleft()
                    batch.append((item, future.result()))
                yield from _run_batch(forward, batch)

    @cached_property
    def _device(self) -> torch.device:
        return next(self.module.parameters()).device

    @cached_property
    def _precision(self) -> str:
        requested = self.precision
        # 16 bits hold three digits, which is too few for numbers in the labels' own units.
        if requested == "auto" and (self._device.type == "cpu" or self.task.numbers.any()):
            requested = "fp32"
        return hardware.choose_precision(requested, World(device=self._device))

    @cached_property
    def _frozen(self) -> FrozenNetwork:
        return FrozenNetwork(self.module, self._precision)

    def _checked(self, logits: torch.Tensor) -> torch.Tensor:
        logits = logits.float().cpu()
        if not logits.isfinite().all():
            precision = self._precision
            advice = "" if precision == "fp32" else " Try --precision fp32."
            raise UserError(f"In {precision} the model gives outputs that are no numbers.{advice}")
        return logits


def _run_batch(
    forward: Forward, batch: list[tuple[T, np.ndarray | UnreadableImage]]
) -> Iterator[tuple[T, np.ndarray | UnreadableImage]]:
    """The batch, with a row of `forward` in place of each readable image's pixels."""
    readable = [pixels for _, pixels in batch if isinstance(pixels, np.ndarray)]
    if not readable:
        yield from batch
        return
    rows = iter(forward(torch.from_numpy(np.stack(readable))).numpy())
    for item, pixels in batch:
        if isinstance(pixels, UnreadableImage):
            yield item, pixels
        else:
            yield item, next(rows)


class Answers:
    """Gives the fields of each image's prediction, and counts the unfamiliar images."""

    def __init__(self, task: Task, novelty: Novelty | None, options: PredictOptions) -> None:
        self._task = task
        self._novelty = novelty
        self._answer = task.answerer(options)
        self._image_count = 0
        self._unfamiliar_count = 0

    def of(self, row: np.ndarray) -> dict[str, Any]:
        """For a row of `Predictor.logits_and_novelty`."""
        fields = self._answer(self._task.values(row[None, :-1])[0])
        if not self._novelty:
            return fields | {"novelty": None, "unfamiliar": None}
        novelty = round(float(row[-1]), 6)
        is_unfamiliar = novelty > UNFAMILIAR_ABOVE
        self._image_count += 1
        if is_unfamiliar:
            self._unfamiliar_count += 1
        return fields | {"novelty": novelty, "unfamiliar": is_unfamiliar}

    def warn_if_unusual(self) -> None:
        """Warn if far more of the images so far were unfamiliar than chance explains."""
        if not self._novelty:
            return
        images = self._image_count
        unfamiliar = self._unfamiliar_count
        # An ordinary image is equally likely to take each rank among the held-out ones.
        held_out = len(self._novelty.held_out)
        ranks = held_out + 1
        unfamiliar_ranks = int((np.arange(ranks) / held_out > UNFAMILIAR_ABOVE).sum())
        expected_share = unfamiliar_ranks / ranks
        if unfamiliar <= _UNFAMILIAR_WARNING_FACTOR * expected_share * images:
            return
        if expected_share**images >= _UNFAMILIAR_WARNING_P_VALUE:  # too few images to tell
            return
        from scipy.stats import betabinom  # slow to import

        p_value = betabinom.sf(unfamiliar - 1, images, unfamiliar_ranks, ranks - unfamiliar_ranks)
        if p_value < _UNFAMILIAR_WARNING_P_VALUE:
            terminal.say(
                f"Warning: {unfamiliar:,} of {images:,} images ({unfamiliar / images:.0%}) are "
                f"unfamiliar to the model, where about {expected_share:.0%} is usual. Its scores "
                "and confidence may not hold for them.",
                stderr=True,
            )
