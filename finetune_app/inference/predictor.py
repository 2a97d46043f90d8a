"""Run a model over images a batch at a time, decoding ahead of it."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from PIL import Image
from torch import nn

from finetune_app.data.decode import UnreadableImage, decode
from finetune_app.data.preprocessing import Preprocessing
from finetune_app.features.pooling import head_inputs
from finetune_app.heads.patches import patch_head
from finetune_app.models.model_folder import read_model
from finetune_app.models.novelty import Novelty, Observed, pixel_statistics
from finetune_app.runtime import hardware
from finetune_app.runtime.errors import UserError
from finetune_app.runtime.transfer import to_device
from finetune_app.runtime.world import World
from finetune_app.tasks.registry import stored_task
from finetune_app.tasks.task import Task

T = TypeVar("T")

_BATCHES_AHEAD = 2


@dataclass(frozen=True)
class Predictor:
    """A trained module with what it needs to take images, on the device where the module is."""

    module: nn.Module
    task: Task
    preprocessing: Preprocessing
    batch_size: int = 32
    precision: str = "auto"
    seen: Mapping[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def on_cpu(cls, path: Path, trust_code: bool) -> "Predictor":
        found = read_model(path, trust_code)
        task = stored_task(found.task, found.classes)
        return cls(found.module, task, found.preprocessing, seen=found.seen)

    @classmethod
    def open(cls, path: Path, trust_code: bool, batch_size: int, precision: str) -> "Predictor":
        """A model folder's, on a GPU if there is one."""
        found = cls.on_cpu(path, trust_code)
        found.module.to(hardware.inference_device())
        return replace(found, batch_size=batch_size, precision=precision)

    @cached_property
    def novelty(self) -> Novelty | None:
        return Novelty.from_arrays(self.seen)

    def logits(self, decoded: torch.Tensor) -> torch.Tensor:
        """For uint8 images (N, H, W, C), in float32 on the CPU."""
        return self._forward(self._inputs(decoded))

    def logits_and_novelty(self, decoded: torch.Tensor) -> torch.Tensor:
        """Novelty is the last column, and NaN if the model has none."""
        if not self.novelty:
            return nn.functional.pad(self.logits(decoded), (0, 1), value=torch.nan)
        pixels = pixel_statistics(inputs := self._inputs(decoded))
        with head_inputs(self.module.get_submodule(self.novelty.layer)) as taken:
            logits = self._forward(inputs)
            seen = Observed(logits, taken().reshape(len(logits), -1).cpu(), pixels.cpu())
        return torch.column_stack([logits, self.novelty(seen)])

    def _inputs(self, decoded: torch.Tensor) -> torch.Tensor:
        device = next(self.module.parameters()).device
        return self.preprocessing.centre_view(to_device(decoded, device))

    def _forward(self, inputs: torch.Tensor) -> torch.Tensor:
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

    def embeddings(self, decoded: torch.Tensor) -> torch.Tensor:
        """What the last layer of the head takes, averaged over any positions or tokens."""
        if head := patch_head(self.module):
            with head_inputs(head) as taken:
                self.logits(decoded)
                return taken().cpu()
        seen: list[torch.Tensor] = []
        outputs = len(self.task.classes)

        def keep(layer: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
            seen[:] = [inputs[0].movedim(-1, 1) if isinstance(layer, nn.Linear) else inputs[0]]

        with ExitStack() as hooks:
            for layer in self.module.modules():
                if isinstance(layer, nn.Linear | nn.Conv2d) and len(layer.weight) == outputs:
                    hooks.enter_context(layer.register_forward_pre_hook(keep))
            self.logits(decoded)
        if not seen:
            raise UserError(
                "This model ends in no linear layer whose input could be its embedding."
            )
        return seen[0].float().reshape(*seen[0].shape[:2], -1).mean(2).cpu()

    def rows(
        self,
        forward: Callable[[torch.Tensor], torch.Tensor],
        items: Iterable[T],
        load: Callable[[T], bytes | Image.Image],
    ) -> Iterator[tuple[T, np.ndarray | UnreadableImage]]:
        """Each item in order, with its row of `forward` or the reason that it cannot be read."""

        def pixels(item: T) -> np.ndarray | UnreadableImage:
            try:
                return decode(load(item), self.preprocessing)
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
