"""A frozen backbone at one image size, measured on a sample of the training images."""

import time
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from finetune_app.config import ModelConfig
from finetune_app.features.pooling import head_inputs
from finetune_app.models.backbone import Backbone
from finetune_app.runtime.hardware import autocast, tune_allocator
from finetune_app.search.sample import Sample
from finetune_app.tasks.head_fit import held_out_errors, standardised
from finetune_app.tasks.ridge import Ridge
from finetune_app.tasks.task import Task

_BATCH = 16


class Candidate:
    def __init__(
        self, model: ModelConfig, backbone: Backbone, device: torch.device, precision: str
    ) -> None:
        self.model, self.name = model, str(model._target_ or model.name)
        self.size: Any = backbone.preprocessing.image_size
        self.backbone: Backbone | None = backbone  # until it is out of the running
        self._device, self._precision = device, precision
        self._batches: list[list[torch.Tensor]] = []
        self._paces: list[float] = []
        self.errors = np.zeros((2, 0))  # for each image, on the last stage and on several

    @property
    def pace(self) -> float:
        """Other work on the machine only ever adds time, so a quick batch is the true one."""
        return float(np.quantile(self._paces, 0.4))

    def first_pace(self, sample: Sample) -> float:
        """Of the second batch, as the first warms up. `measure` goes on from there."""
        self._batches = self._pass(sample, 0, sample.pixels[: 2 * _BATCH])
        return self._paces[-1]

    def measure(self, sample: Sample, task: Task) -> None:
        """Catch up with the sample."""
        self._batches += self._pass(sample, sum(len(batch[-1]) for batch in self._batches))
        blocks = [torch.cat(block) for block in zip(*self._batches, strict=True)]
        choices = blocks[-1:], blocks
        self.errors = np.stack([held_out_errors(task, own, *sample.labels) for own in choices])

    def mirror_error(self, sample: Sample, count: int) -> float:
        """Of a head that tells images from their mirrors: 1 if it cannot, 0 if it always can."""
        mirrors = self._pass(sample, 0, [pixels[:, ::-1] for pixels in sample.pixels[:count]])
        # Pretraining with mirrors has made the last stage blind to them, but not the earlier ones.
        plain, mirrored = (
            torch.cat([torch.cat(batch[:2], 1) for batch in batches])[:count]
            for batches in (self._batches, mirrors)
        )
        change = plain - mirrored
        features, pairs = torch.cat([change, -change]), np.tile(np.arange(len(change)), 2)
        sides = torch.eye(2).repeat_interleave(len(change), 0)
        ridge = Ridge(standardised(features)[0], sides.__getitem__, torch.ones(len(pairs)), pairs)
        return float(ridge.choose(any_scale=True)[3].mean())

    @torch.no_grad()
    def _pass(
        self, sample: Sample, start: int, pixels: list[np.ndarray] | None = None
    ) -> list[list[torch.Tensor]]:
        """For each batch, the mean outputs of two earlier stages, and the head's inputs."""
        assert self.backbone
        module, own = self.backbone.module.eval(), self.backbone.preprocessing
        # As in training, or page faults would slow convolutions more than they do there.
        tune_allocator(sum(parameter.numel() for parameter in module.parameters()))
        module.to(self._device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        view, pixels = sample.preprocessing, pixels or sample.pixels
        if view.channels == 3:  # that of more bands follows from the data
            view = replace(view, mean=own.mean, std=own.std)
        batches, maps = [], list[torch.Tensor]()
        with ExitStack() as stack:
            stack.enter_context(autocast(self._device, self._precision))
            taken = stack.enter_context(
                head_inputs(module.get_submodule(self.backbone.probe.head[-1]))
            )
            for name in stage_ends(self.backbone):
                hook = module.get_submodule(name).register_forward_hook
                stack.enter_context(hook(lambda _, __, output: maps.extend(_as_map(output))))
            for first in range(start, len(pixels), _BATCH):
                decoded = torch.from_numpy(np.stack(pixels[first : first + _BATCH]))
                inputs = view.centre_view(decoded.to(self._device))
                if inputs.shape[2:] != own.input_size:
                    inputs = functional.interpolate(
                        inputs, own.input_size, mode="bilinear", antialias=True
                    )
                started = time.perf_counter()
                module(inputs.contiguous(memory_format=torch.channels_last))
                last = taken().cpu()
                self._paces.append((time.perf_counter() - started) / len(inputs))
                batches.append([*(found.float().mean(2).cpu() for found in _earlier(maps)), last])
                maps.clear()
        module.cpu()  # the next candidate needs the room
        return batches


def stage_ends(backbone: Backbone) -> list[str]:
    """The module that ends each stage of the body."""
    calls = {name: place for place, name in enumerate(backbone.probe.calls)}
    ran = ([m for m in stage.modules if m in calls] for stage in backbone.layout.stages[:-1])
    return [max(names, key=calls.__getitem__) for names in ran if names]


def patch_side(backbone: Backbone) -> int:
    """1 for a model that does not begin by cutting the image into patches."""
    layers = map(backbone.module.get_submodule, backbone.probe.calls)
    first = next((layer for layer in layers if isinstance(layer, nn.Conv2d)), None)
    return first.stride[0] if first and first.stride == first.kernel_size else 1


def _as_map(output: Any) -> list[torch.Tensor]:
    """(N, channels, positions), if the output has positions."""
    found = output[0] if isinstance(output, tuple) else output
    if not isinstance(found, torch.Tensor) or found.ndim not in (3, 4):
        return []
    channels_last = found.ndim == 3 or found.shape[1] == found.shape[2] != found.shape[3]
    return [(found.movedim(-1, 1) if channels_last else found).flatten(2)]


def _earlier(maps: list[torch.Tensor]) -> list[torch.Tensor]:
    """The ends of the two resolutions before the last, or at one resolution the later half's."""
    ends = list({found.shape[2]: found for found in maps if found.shape[2] > 1}.values())
    if len(ends) > 2:
        return ends[-3:-1]
    return [maps[len(maps) * quarter // 4] for quarter in (2, 3)] if maps else []
