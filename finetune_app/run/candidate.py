"""How well a frozen backbone at one image size tells a sample of the images apart."""

import math
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from finetune_app.config import Config, ModelConfig
from finetune_app.data.decode import decode
from finetune_app.data.fitting import choose_preprocessing
from finetune_app.data.formats import UnreadableImage
from finetune_app.data.samples import Source
from finetune_app.data.store import ImageStore
from finetune_app.features.pooling import head_inputs
from finetune_app.models.modes import body_uses_batch_statistics
from finetune_app.run.prepare import new_backbone
from finetune_app.runtime.cache import Cache
from finetune_app.runtime.errors import UserError
from finetune_app.runtime.hardware import autocast, cores_per_rank, tune_allocator
from finetune_app.runtime.world import World
from finetune_app.tasks.registry import create_task
from finetune_app.tasks.task import Scores

_BATCH = 32


class Candidate:
    """Measures itself when it is made, on this rank alone. It changes neither config nor source."""

    def __init__(
        self,
        model: ModelConfig,
        size: Any,
        config: Config,
        source: Source,
        sample: Sequence[int],
        precision: str,
        world: World,
    ) -> None:
        self.model, self.size = model, size
        self.name = model._target_ or model.name
        self._device, self._precision = world.device, precision
        source = replace(source, notes=[], warnings=[])
        config = config.with_values({"model": model, "data.image_size": size})
        self._backbone = backbone = new_backbone(config, source.classes)
        self.uses_batch_statistics = body_uses_batch_statistics(
            backbone.layout.stages, backbone.probe, config.train.update_batchnorm
        )
        # As in training, or page faults would slow convolutions more than they do there.
        tune_allocator(sum(parameter.numel() for parameter in backbone.module.parameters()))
        self._preprocessing = choose_preprocessing(source, backbone.preprocessing, config, World())
        threads, started = config.data.workers or cores_per_rank(world), time.perf_counter()
        members, self._images = self._decode(source, sample, threads)
        pace = (time.perf_counter() - started) / len(sample)
        cache = Cache(config.cache.dir, config.cache.max_gb, World())
        is_cached = ImageStore(source, self._preprocessing, config.data, threads).is_cached(cache)
        self.decode_seconds = 0.0 if is_cached else pace * len(source) / world.size
        self._targets = source.targets[members]
        self._task = task = create_task(config, source.classes, self._targets)

        self._features, pace = self._pass(self._images)
        self.pass_seconds = pace * len(source) / world.size  # for all images, on all ranks
        groups = source.groups.codes[members] if source.groups else None
        scores = self._score(task.out_of_fold(self._features, self._targets, groups), self._targets)
        self.loss: float = scores["loss"]  # of heads that had not seen the image
        self._metric = {task.metrics[0]: round(scores[task.metrics[0]], 4)}

    def evidence(self) -> dict[str, Any]:
        figures = {"loss": round(self.loss, 4), **self._metric}
        seconds = {"seconds_for_a_pass": round(self.pass_seconds, 1)}
        return {"model": self.name, "image_size": self.size, **figures, **seconds}

    def mirror_losses(self) -> list[float]:
        """A head's loss on plain images that it has not seen, and on their mirrors."""
        held = np.arange(len(self._targets)) % 3 == 0
        weight, bias, _ = self._task.fit_head(self._features[~held], self._targets[~held])
        views = self._features[held], self._pass(self._images[held], mirrored=True)[0]
        return [self._score(view @ weight.T + bias, self._targets[held])["loss"] for view in views]

    def _decode(
        self, source: Source, sample: Sequence[int], threads: int
    ) -> tuple[list[int], torch.Tensor]:
        def pixels(index: int) -> np.ndarray | None:
            with suppress(UnreadableImage):  # the data check names it
                return decode(source.load(index), self._preprocessing)
            return None

        with ThreadPoolExecutor(threads) as pool:
            decoded = zip(sample, pool.map(pixels, sample), strict=True)
            readable = {index: image for index, image in decoded if image is not None}
        if len(readable) < 2:
            raise UserError("Fewer than two of the training images can be read.")
        return list(readable), torch.from_numpy(np.stack(list(readable.values())))

    @torch.no_grad()
    def _pass(self, images: torch.Tensor, mirrored: bool = False) -> tuple[torch.Tensor, float]:
        """The features, and the seconds that an image takes."""
        module, features, paces = self._backbone.module.eval(), [], []
        module.to(self._device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        layer = module.get_submodule(self._backbone.probe.head[-1])
        with autocast(self._device, self._precision), head_inputs(layer) as taken:
            for batch in images.tensor_split(math.ceil(len(images) / _BATCH)):
                started = time.perf_counter()
                inputs = self._preprocessing.centre_view(batch.to(self._device))
                module(inputs.flip(-1) if mirrored else inputs)
                features.append(taken().cpu())
                paces.append((time.perf_counter() - started) / len(batch))
        module.cpu()  # the next candidate needs the room
        # Other work on the machine only ever adds time, and would tip the race.
        return torch.cat(features), float(np.quantile(paces, 0.25))

    def _score(self, logits: torch.Tensor, targets: np.ndarray) -> Scores:
        table = self._task.reduce(logits, torch.from_numpy(targets))
        return self._task.scores(table.numpy(), targets)


def patch_side(model: ModelConfig, config: Config, classes: Sequence[str]) -> int:
    """1 for a model that does not begin by cutting the image into patches."""
    at_its_own_size = replace(config, model=model, data=replace(config.data, image_size=None))
    backbone = new_backbone(at_its_own_size, classes, download=False)
    layers = map(backbone.module.get_submodule, backbone.probe.calls)
    first = next((layer for layer in layers if isinstance(layer, nn.Conv2d)), None)
    return first.stride[0] if first and first.stride == first.kernel_size else 1
