"""Run a model over images a batch at a time, decoding ahead of it."""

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
from finetune_app.core.hardware import to_device
from finetune_app.core.world import World
from finetune_app.data.copies import Seen
from finetune_app.data.images.decode import UnreadableImage, decode, decode_with_sketch
from finetune_app.data.store import content_digest
from finetune_app.models.heads.head import HEAD, design_of
from finetune_app.models.model_folder import Classifier, read_model
from finetune_app.models.network import head_inputs
from finetune_app.models.novelty import UNFAMILIAR_ABOVE, Novelty, Observed, pixel_statistics
from finetune_app.tasks.task import Question, Scores, Task

# An image's answer with its novelty, and what is said of those that a model finds unfamiliar.


# A batch is unusual from three times the usual share, where chance explains it this rarely.
_FAR_MORE, _CHANCE = 3, 0.001
_HANDED_OVER = (0.05, 0.1, 0.2, 0.3, 0.5)


class Answers:
    """Gives each image's fields, and counts the unfamiliar ones of a batch."""

    def __init__(self, task: Task, novelty: Novelty | None, question: Question) -> None:
        self._task, self._answer, self.novelty = task, task.answerer(question), novelty
        self.images = self.unfamiliar = 0

    def of(self, row: np.ndarray) -> dict[str, Any]:
        """For a row of `Predictor.logits_and_novelty`."""
        fields = self._answer(self._task.values(row[None, :-1])[0])
        if not self.novelty:
            return fields | {"novelty": None, "unfamiliar": None}
        share = round(float(row[-1]), 6)
        self.images += 1
        self.unfamiliar += share > UNFAMILIAR_ABOVE
        return fields | {"novelty": share, "unfamiliar": share > UNFAMILIAR_ABOVE}

    def warn_if_unusual(self) -> None:
        if not self.novelty:
            return
        # An ordinary image is equally likely to take each rank among the held-out ones.
        held_out = len(self.novelty.held_out)
        ranks = int((np.arange(held_out + 1) / held_out > UNFAMILIAR_ABOVE).sum())
        usual = ranks / (held_out + 1)
        if self.unfamiliar <= _FAR_MORE * usual * self.images:
            return
        from scipy.stats import betabinom  # slow to import

        if betabinom.sf(self.unfamiliar - 1, self.images, ranks, held_out + 1 - ranks) < _CHANCE:
            terminal.say(
                f"Warning: {self.unfamiliar:,} of {self.images:,} images "
                f"({self.unfamiliar / self.images:.0%}) are unfamiliar to the model, where about "
                f"{usual:.0%} is usual. Its scores and confidence may not hold for them.",
                stderr=True,
            )


def scores_by_familiarity(
    task: Task, table: np.ndarray, targets: np.ndarray, answers: list[dict[str, Any]]
) -> Scores:
    """`answers` has each image's `novelty`, `unfamiliar` and, for a class, `confidence`."""
    if answers[0]["novelty"] is None:
        return dict.fromkeys(("familiar", "unfamiliar", "hand_over"))

    def scores(rows: np.ndarray) -> Scores | None:
        return task.scores_of_part(table[rows], targets[rows]) if len(rows) else None

    # Once any go to a person, all the unfamiliar do. Then the least confident, or the most novel.
    sign, field = (-1, "confidence") if "confidence" in answers[0] else (1, "novelty")
    flagged, doubt = (np.array([a[key] for a in answers]) for key in ("unfamiliar", field))
    doubt = sign * doubt
    familiar = np.flatnonzero(~flagged)
    selections = [np.arange(len(answers))]
    for share in _HANDED_OVER if len(familiar) else ():
        most_kept = len(answers) - int(share * len(answers))
        limit = np.sort(doubt[familiar])[:most_kept][-1]
        kept = familiar[doubt[familiar] <= limit]  # with its ties, as a user's rule would
        if len(kept) < len(selections[-1]):
            selections.append(kept)
    curve = [
        {
            "share": round(1 - len(kept) / len(answers), 6),
            field: sign * float(doubt[kept].max()),
            **(scores(kept) or {}),
        }
        for kept in selections
    ]
    return {
        "familiar": scores(familiar),
        "unfamiliar": scores(np.flatnonzero(flagged)),
        "hand_over": curve,
    }


# Run a model over images a batch at a time, decoding ahead of it.


T = TypeVar("T")

_BATCHES_AHEAD = 2


@dataclass(frozen=True)
class Predictor(Classifier):
    """A trained model that takes images, on the device where its module is."""

    batch_size: int = 32
    precision: str = "auto"

    @classmethod
    def on_cpu(cls, path: Path, trust_code: bool, mapped: bool = False) -> "Predictor":
        return cls(**vars(read_model(path, trust_code, mapped)))

    @classmethod
    def open(
        cls, path: Path, trust_code: bool, batch_size: int = 32, precision: str = "auto"
    ) -> "Predictor":
        """A model folder's, on a GPU if there is one."""
        found = cls.on_cpu(path, trust_code)
        found.module.to(hardware.inference_device())
        return replace(found, batch_size=batch_size, precision=precision)

    @property
    def is_local(self) -> bool:
        """Whether its head scores every position."""
        return bool((head := design_of(self.module)) and head.is_local)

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

    def logits(self, decoded: torch.Tensor) -> torch.Tensor:
        """For uint8 images (N, H, W, C), in float32 on the CPU."""
        return self.forward(self.inputs(decoded))

    def logits_and_novelty(self, decoded: torch.Tensor) -> torch.Tensor:
        """Novelty is the last column, and NaN if the model has none."""
        if not self.novelty:
            return nn.functional.pad(self.logits(decoded), (0, 1), value=torch.nan)
        pixels = pixel_statistics(inputs := self.inputs(decoded))
        with head_inputs(self.module.get_submodule(self.novelty.layer)) as taken:
            logits = self.forward(inputs)
            seen = Observed(logits, taken().reshape(len(logits), -1).cpu(), pixels.cpu())
        return torch.column_stack([logits, self.novelty(seen)])

    def inputs(self, decoded: torch.Tensor) -> torch.Tensor:
        device = next(self.module.parameters()).device
        return self.preprocessing.centre_view(to_device(decoded, device))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        """The logits of normalised images on the model's device."""
        device = inputs.device
        # 16 bits hold three digits, which is too few for numbers in the labels' own units.
        in_full = device.type == "cpu" or self.task.numbers.any()
        wanted = "fp32" if self.precision == "auto" and in_full else self.precision
        precision = hardware.choose_precision(wanted, World(device=device))
        with torch.no_grad(), hardware.autocast(device, precision):
            logits: torch.Tensor = self.module(inputs).float().cpu()
        if not logits.isfinite().all():
            advice = "" if precision == "fp32" else " Try --precision fp32."
            raise UserError(f"In {precision} the model gives outputs that are no numbers.{advice}")
        return logits

    @cached_property
    def last_layer(self) -> nn.Module:
        """One of our heads, or else the last layer to run that has a row for each output."""
        if design_of(self.module):
            return self.module.get_submodule(HEAD)
        last: dict[int, nn.Module] = {}  # for each thread, as a server's threads share one model

        def note(layer: nn.Module, _inputs: object) -> None:
            last[get_ident()] = layer

        outputs = len(self.task.classes)
        with ExitStack() as hooks:
            for layer in self.module.modules():
                if isinstance(layer, nn.Linear | nn.Conv2d) and len(layer.weight) == outputs:
                    hooks.enter_context(layer.register_forward_pre_hook(note))
            self.logits(self.blank)
        if get_ident() not in last:
            raise UserError("This model ends in no linear layer, whose input is the embedding.")
        return last[get_ident()]

    def logits_and_embeddings(self, decoded: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """An embedding is what the last layer takes, averaged over any positions or tokens."""
        with head_inputs(self.last_layer) as taken:
            return self.logits(decoded), taken().cpu()

    def embeddings(self, decoded: torch.Tensor) -> torch.Tensor:
        return self.logits_and_embeddings(decoded)[1]

    def rows(
        self,
        forward: Callable[[torch.Tensor], torch.Tensor],
        items: Iterable[T],
        load: Callable[[T], bytes | Image.Image],
        on_seen: Callable[[T, bool, bool], None] | None = None,
    ) -> Iterator[tuple[T, np.ndarray | UnreadableImage]]:
        """Each item in order, with its row of `forward` or the reason that it cannot be read.

        Before that, `on_seen` is told whether the model learned the image, and had a label for it.
        """

        def pixels(item: T) -> np.ndarray | UnreadableImage:
            try:
                content = load(item)
                if not on_seen:
                    return decode(content, self.preprocessing)
                decoded, sketch = decode_with_sketch(content, self.preprocessing)
                on_seen(item, *self.seen_images.role(content_digest(content), sketch))
                return decoded
            except UnreadableImage as reason:
                return reason

        remaining, size = iter(items), self.preprocessing.at_once(self.batch_size)
        ahead: deque[tuple[T, Future[np.ndarray | UnreadableImage]]] = deque()
        with ThreadPoolExecutor(hardware.cores_per_rank(World())) as pool:
            while True:
                more = islice(remaining, (_BATCHES_AHEAD + 1) * size - len(ahead))
                ahead.extend((item, pool.submit(pixels, item)) for item in more)
                if not ahead:
                    return
                taken = (ahead.popleft() for _ in range(min(size, len(ahead))))
                batch = [(item, future.result()) for item, future in taken]
                readable = [found for _, found in batch if isinstance(found, np.ndarray)]
                rows = iter(
                    forward(torch.from_numpy(np.stack(readable))).numpy() if readable else ()
                )
                for item, found in batch:
                    yield item, found if isinstance(found, UnreadableImage) else next(rows)
