"""A frozen backbone at one image size, with its speed and its error on the search's sample."""

import math
import time
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from finetune_app.auto.sample import Sample
from finetune_app.core.config import ModelConfig
from finetune_app.core.deadline import ImageSeconds
from finetune_app.core.hardware import (
    batches_of,
    count_parameters,
    scoring_precision,
    tune_allocator,
)
from finetune_app.models.backbone import Backbone
from finetune_app.models.frozen import FrozenNetwork, cpu_batch_size
from finetune_app.tasks.ridge import Validation, held_out_errors, validation_errors
from finetune_app.tasks.task import Task
from finetune_app.training.trunk_cache import KnownFeatures

_MAX_CPU_BATCH = 8  # so that timing a slow backbone takes little
_GPU_BATCH = 32  # as in training, whose speed it predicts
_GPU_BATCH_PIXELS = _GPU_BATCH * 224**2  # so that larger images need no more memory
# Other work on the machine only ever adds time, so a quick batch is the true one.
_TIMING_QUANTILE = 0.4


class Profile(NamedTuple):
    """What is known of a backbone before it is measured."""

    name: str
    size: int  # where it is tried first on a CPU. Larger sizes gain little for their cost
    cost: float = 0  # of an image at 224 px, against MobileNetV3. 0 is unknown
    patch: int | None = None  # its sizes are multiples of this
    follows: str | None = None  # it is not tried once this cheaper relative has lost


class Entry(NamedTuple):
    model: ModelConfig
    profile: Profile


class Candidate:
    """Its backbone has the widest head that it can, whose features end in those of the others.

    So one pass measures the `pooled`, `depths` and `grid` heads.
    """

    def __init__(
        self, entry: Entry, backbone: Backbone, sample: Sample, device: torch.device, precision: str
    ) -> None:
        self.entry = entry
        self.name = str(entry.model._target_ or entry.model.name)
        self.preprocessing = backbone.preprocessing
        self.size: Any = backbone.preprocessing.image_size
        self.patch = patch_side(backbone)
        self.backbone: Backbone | None = backbone  # until it is out of the running
        self.sample = sample
        self._device = device
        module = backbone.module.eval()
        module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._first_column = _first_columns(backbone)
        self._errors: dict[str, np.ndarray] = {}  # of each image, by head type
        self._features: dict[int, torch.Tensor] = {}  # by the image's index
        self._timings: list[float] = []

        pixels = math.prod(backbone.preprocessing.input_size)
        values = math.prod(backbone.preprocessing.input_shape)
        self._batch_size = min(_MAX_CPU_BATCH, cpu_batch_size(values))
        if device.type != "cpu":
            self._batch_size = max(2, min(_GPU_BATCH, _GPU_BATCH_PIXELS // pixels))
        self._batch_size = min(self._batch_size, len(sample.train))

        example = sample.inputs(sample.train[:1], self.preprocessing).to(device)
        self._network = FrozenNetwork(module, precision)
        self._network.fold(example)

        if device.type != "cpu":  # cuDNN plans each new shape at length, which is not its speed
            self._forward(sample.train[: self._batch_size], self._network)
        # Only the second batch is timed, as the first warms up. `measure` goes on from there.
        self.features(sample.train[: 2 * self._batch_size])
        del self._timings[:-1]
        self._score_to_forward = 1.0
        scoring = scoring_precision(precision, device)
        if scoring != precision:
            scorer = FrozenNetwork(module, scoring)
            scorer.fold(example)
            _, timings = self._forward(sample.train[: self._batch_size], scorer, parts=2)
            self._score_to_forward = min(timings) / self._timings[0]

    @property
    def image_seconds(self) -> ImageSeconds:
        """On one rank."""
        forward = float(np.quantile(self._timings, _TIMING_QUANTILE))
        return ImageSeconds(forward, forward * self._score_to_forward)

    @property
    def head_type(self) -> str:
        model = self.entry.model
        if model.head_type != "auto" or model.weights:
            return model.head_type
        # A small sample understates the wider head, which on all images is mostly the better one.
        is_harmed = is_behind(self._errors["depths"], self._errors["pooled"], standard_errors=1)
        has_no_depths = self._first_column["depths"] == self._first_column["pooled"]
        simpler = "pooled" if is_harmed or has_no_depths else "depths"
        # Grid cells must gain clearly, as new images may be framed in other ways.
        return "grid" if is_behind(self._errors[simpler], self._errors["grid"]) else simpler

    @property
    def errors(self) -> np.ndarray:
        """Of each scored image of the sample, under a head that did not see it."""
        return self._errors.get(self.head_type, self._errors["pooled"])

    @property
    def error(self) -> float:
        """1 for guessing, and 0 for a head that is always right."""
        return float(self.errors.mean())

    @property
    def is_running(self) -> bool:
        return self.backbone is not None

    def eliminate(self) -> None:
        """Its measurements stay, as evidence, and its memory is freed."""
        self.backbone = None
        del self._network

    def measure(self, task: Task) -> None:
        """Find each head's errors: on the validation images, or with each cluster left out."""
        sample = self.sample
        features = self.features(sample.train)
        by_first_column = {}
        for first in set(self._first_column.values()):
            if sample.validation:
                validation = Validation(
                    self.features(sample.validation)[:, first:],
                    sample.source.targets[sample.validation],
                )
                errors = validation_errors(task, features[:, first:], sample.targets, validation)
            else:
                errors = held_out_errors(task, features[:, first:], sample.targets, sample.clusters)
            by_first_column[first] = errors
        self._errors = {head: by_first_column[first] for head, first in self._first_column.items()}

    def features(self, indices: Sequence[int]) -> torch.Tensor:
        """Each image goes through the backbone only once."""
        new_indices = [index for index in indices if index not in self._features]
        if new_indices:
            features, timings = self._forward(new_indices, self._network)
            self._features.update(zip(new_indices, features, strict=True))
            self._timings += timings
        return torch.stack([self._features[index] for index in indices])

    def mirrored_features(self, indices: Sequence[int]) -> torch.Tensor:
        features, _ = self._forward(indices, self._network, mirror=True)
        return features

    def known_features(self) -> KnownFeatures:
        """All that it has computed, as its best head takes them."""
        first = self._first_column.get(self.head_type, self._first_column["pooled"])
        indices = sorted(self._features)
        features = self.features(indices)[:, first:].contiguous()
        return KnownFeatures(self.preprocessing, np.array(indices), features)

    def earlier_stages(self, features: torch.Tensor) -> torch.Tensor:
        """The columns that the `depths` head adds, or all if the model cannot take that head."""
        return features[:, self._first_column["depths"] : self._first_column["pooled"] or None]

    def _forward(
        self, indices: Sequence[int], network: FrozenNetwork, parts: int = 1, mirror: bool = False
    ) -> tuple[torch.Tensor, list[float]]:
        """The head's inputs, and the seconds per image of each full batch, which `parts` splits."""
        assert self.backbone
        module = self.backbone.module
        # As in training, or page faults would slow convolutions more than they do there.
        tune_allocator(count_parameters(module))
        last_layer = module.get_submodule(self.backbone.probe.head[-1])

        batch_size = max(1, self._batch_size // parts)
        batches = [indices[i : i + batch_size] for i in range(0, len(indices), batch_size)]
        read = partial(self.sample.inputs, preprocessing=self.preprocessing)
        features = []
        timings = []
        # On a CPU, decoding beside the model would be counted as the model's time.
        for inputs in batches_of(read, batches, self._device, decodes=False):
            inputs = (inputs.flip(3) if mirror else inputs).to(self._device)
            started = time.perf_counter()
            _, batch_features = network.with_features(last_layer, inputs)
            features.append(batch_features.cpu())
            if len(inputs) == batch_size:  # a short one has a new shape
                timings.append((time.perf_counter() - started) / batch_size)
        return torch.cat(features), timings


def is_behind(errors: np.ndarray, other_errors: np.ndarray, standard_errors: float = 2) -> bool:
    """By so many standard errors of the difference, image by image."""
    gaps = errors - other_errors
    return bool(gaps.mean() > standard_errors * gaps.std() / len(gaps) ** 0.5)


def patch_side(backbone: Backbone) -> int:
    """1 for a model that does not begin by cutting the image into patches."""
    for name in backbone.probe.calls:
        layer = backbone.module.get_submodule(name)
        if isinstance(layer, nn.Conv2d):
            return layer.stride[0] if layer.stride == layer.kernel_size else 1
    return 1


def area(size: Any) -> int:
    """The pixels of a `data.image_size`: a side, or a height and a width."""
    return int(np.prod(np.broadcast_to(size, 2)))


def _first_columns(backbone: Backbone) -> dict[str, int]:
    """Where the features of each head type begin. They all run to the last column."""
    widths = backbone.feature_widths
    head = backbone.architecture.head
    grid_width = widths[0] if head and head.kind == "grid" else 0
    return {"pooled": sum(widths[:-1]), "depths": grid_width, "grid": 0}
