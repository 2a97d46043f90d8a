"""A frozen backbone at one image size, and the sample of training images that it is measured on."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from finetune_app.core.config import ModelConfig
from finetune_app.core.deadline import ImageSeconds
from finetune_app.core.errors import UserError
from finetune_app.core.hardware import autocast, scoring_precision, spare_bytes, tune_allocator
from finetune_app.data.images.decode import examine
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.data.samples import Source
from finetune_app.models.backbone import Backbone
from finetune_app.models.network import capture_features
from finetune_app.tasks.ridge import held_out_errors
from finetune_app.tasks.task import Task

FIRST_IMAGES = 96  # that every candidate is measured on
_MIN_IMAGES = 16
_MAX_IMAGES = 3072
_MAX_SAMPLE_BYTES = 1e9
_DRAWN_FROM = 20_000
_IMAGES_PER_CLASS = 4  # with fewer, a head learns too little for backbones to differ
_CPU_BATCH = 8
_GPU_BATCH = 32
_GPU_BATCH_PIXELS = _GPU_BATCH * 224**2  # so that larger images need no more memory
# Other work on the machine only ever adds time, so a quick batch is the true one.
_TIMING_QUANTILE = 0.4


class Profile(NamedTuple):
    """What is known of a backbone before it is measured."""

    name: str
    size: int  # where it is tried first, on a CPU
    cost: float = 0  # of an image at 224 px, against MobileNetV3. 0 is unknown
    patch: int | None = None  # its sizes are multiples of this
    is_broad: bool = False  # pretrained on far more than ImageNet-1k
    follows: str | None = None  # it is not tried once this cheaper relative has lost


class Entry(NamedTuple):
    model: ModelConfig
    profile: Profile


class Candidate:
    """Its backbone has the widest head that it can, whose features end in those of the others.

    So one pass measures the `pooled`, `depths` and `grid` heads.
    """

    def __init__(
        self,
        entry: Entry,
        backbone: Backbone,
        sample: "Sample",
        device: torch.device,
        precision: str,
    ) -> None:
        self.entry = entry
        self.name = str(entry.model._target_ or entry.model.name)
        self.size: Any = backbone.preprocessing.image_size
        self.backbone: Backbone | None = backbone  # until it is out of the running
        self.sample = sample
        self._may_take_grid = True
        self._device = device
        self._precision = precision
        self._first_column = _first_columns(backbone)
        self._errors: dict[str, np.ndarray] = {}  # of each image, by head type

        self._batch_size = _CPU_BATCH
        if device.type != "cpu":
            fitting = _GPU_BATCH_PIXELS // math.prod(backbone.preprocessing.input_size)
            self._batch_size = max(2, min(_GPU_BATCH, fitting))

        # Only the second batch is timed, as the first warms up. `measure` goes on from there.
        self._features, timings = self._forward(sample.pixels[: 2 * self._batch_size], precision)
        self._timings = timings[-1:]
        self._score_to_forward = 1.0
        scoring = scoring_precision(precision, device)
        if scoring != precision:
            _, timings = self._forward(sample.pixels[: self._batch_size], scoring, parts=2)
            self._score_to_forward = min(timings) / self._timings[0]

    @property
    def image_seconds(self) -> ImageSeconds:
        """On one rank."""
        forward = float(np.quantile(self._timings, _TIMING_QUANTILE))
        return ImageSeconds(forward, forward * self._score_to_forward)

    @property
    def gain_from_depths(self) -> float:
        """The share of the error that earlier stages take off."""
        return float(1 - self._errors["depths"].mean() / max(self._errors["pooled"].mean(), 1e-9))

    @property
    def head_type(self) -> str:
        model = self.entry.model
        if model.head_type != "auto" or model.weights:
            return model.head_type
        # Any gain from earlier stages counts, as a small sample understates it. Grid cells must
        # gain clearly, as new images may be framed in other ways.
        simpler = "depths" if self.gain_from_depths > 0 else "pooled"
        if self._may_take_grid and is_behind(self._errors[simpler], self._errors["grid"]):
            return "grid"
        return simpler

    @property
    def errors(self) -> np.ndarray:
        """Of each image of the sample, under a head that did not see it."""
        return self._errors.get(self.head_type, self._errors["pooled"])

    def forgo_grid_head(self) -> None:
        """Unless it has under half the error of the `depths` head."""
        self._may_take_grid = 2 * self._errors["grid"].mean() <= self._errors["depths"].mean()

    @property
    def is_running(self) -> bool:
        return self.backbone is not None

    def eliminate(self) -> None:
        """Its measurements stay, as evidence, and its memory is freed."""
        self.backbone = None

    def seconds_to_measure(self, count: int) -> float:
        return max(0, count - len(self._features)) * self.image_seconds.forward

    def measure(self, task: Task, count: int) -> None:
        """Find each head's errors on the first images of the sample."""
        features = self.features(count)
        targets, groups = self.sample.labels(count)
        by_first_column = {}
        for first in set(self._first_column.values()):
            by_first_column[first] = held_out_errors(task, features[:, first:], targets, groups)
        self._errors = {head: by_first_column[first] for head, first in self._first_column.items()}

    def features(self, count: int) -> torch.Tensor:
        """Of the first images of the sample. Each goes through the backbone only once."""
        new_pixels = self.sample.pixels[len(self._features) : count]
        if new_pixels:
            features, timings = self._forward(new_pixels, self._precision)
            self._features = torch.cat([self._features, features])
            self._timings += timings
        return self._features[:count]

    def features_of(self, pixels: Sequence[np.ndarray]) -> torch.Tensor:
        features, _ = self._forward(pixels, self._precision)
        return features

    def earlier_stages(self, features: torch.Tensor) -> torch.Tensor:
        """The columns that the `depths` head adds, or all if the model cannot take that head."""
        return features[:, self._first_column["depths"] : self._first_column["pooled"] or None]

    @torch.no_grad()
    def _forward(
        self, pixels: Sequence[np.ndarray], precision: str, parts: int = 1
    ) -> tuple[torch.Tensor, list[float]]:
        """The head's inputs, and each batch's seconds per image. `parts` splits the batches."""
        assert self.backbone
        module = self.backbone.module.eval()
        expected = self.backbone.preprocessing
        view = self.sample.preprocessing
        if view.channels == 3:  # the normalisation of more bands follows from the data
            view = replace(view, mean=expected.mean, std=expected.std)
        # As in training, or page faults would slow convolutions more than they do there.
        tune_allocator(sum(parameter.numel() for parameter in module.parameters()))
        module.to(self._device, memory_format=torch.channels_last)  # type: ignore[call-overload]

        batch_size = self._batch_size // parts
        last_layer = module.get_submodule(self.backbone.probe.head[-1])
        features = []
        timings = []
        with autocast(self._device, precision), capture_features(last_layer) as take_features:
            for first in range(0, len(pixels), batch_size):
                decoded = torch.from_numpy(np.stack(pixels[first : first + batch_size]))
                inputs = view.centre_view(decoded.to(self._device))
                if inputs.shape[2:] != expected.input_size:
                    inputs = functional.interpolate(
                        inputs, expected.input_size, mode="bilinear", antialias=True
                    )
                started = time.perf_counter()
                module(inputs.contiguous(memory_format=torch.channels_last))
                features.append(take_features().cpu())
                timings.append((time.perf_counter() - started) / len(inputs))
        module.cpu()  # the next candidate needs the room
        return torch.cat(features), timings


class Sample:
    """Training images, each decoded once. It grows at its end, so that features stay valid."""

    def __init__(self, source: Source, preprocessing: Preprocessing, threads: int) -> None:
        self.preprocessing = preprocessing
        self.pixels: list[np.ndarray] = []
        self.decode_seconds = 0.0  # per image, on one rank
        self._source = source
        self._threads = threads
        self._indices: list[int] = []
        room = min(_MAX_SAMPLE_BYTES, spare_bytes(torch.device("cpu")))
        capacity = np.clip(room // math.prod(preprocessing.decoded_shape), _MIN_IMAGES, _MAX_IMAGES)
        self._waiting = _drawing_order(source)[: int(capacity)].tolist()

    @property
    def count(self) -> int:
        return len(self._indices)

    @property
    def max_count(self) -> int:
        return self.count + len(self._waiting)

    def labels(self, count: int) -> tuple[np.ndarray, np.ndarray | None]:
        """The targets and the groups of its first images."""
        indices = self._indices[:count]
        groups = self._source.groups
        return self._source.targets[indices], groups.codes[indices] if groups else None

    def grow_to(self, count: int) -> None:
        """Images that cannot be read are left out, so it may stay a little smaller."""
        drawn = self._waiting[: max(0, count - self.count)]
        if not drawn:
            return
        self._waiting = self._waiting[len(drawn) :]
        started = time.perf_counter()
        # A run examines each image before training, so this times the same work.
        decode = partial(examine, preprocessing=self.preprocessing)
        for index, decoded in self._source.survey(drawn, decode, self._threads).items():
            self._indices.append(index)
            self.pixels.append(decoded.pixels)
        self.decode_seconds = (time.perf_counter() - started) / len(drawn)
        if self.count < 2:
            raise UserError("Fewer than two of the training images can be read.")


def is_behind(errors: np.ndarray, other_errors: np.ndarray) -> bool:
    """By two standard errors of the difference, image by image."""
    gaps = errors - other_errors
    return bool(gaps.mean() > 2 * gaps.std() / len(gaps) ** 0.5)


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


def _drawing_order(source: Source) -> np.ndarray:
    """Shuffled. Classes come a handful of images at a time, so a short sample has few classes."""
    random = np.random.default_rng(0)
    indices = random.permutation(source.fixed_sample(_DRAWN_FROM))
    if source.targets.ndim > 1:
        return indices
    classes = random.permutation(len(source.classes))[source.targets[indices]]
    by_class = np.argsort(classes, kind="stable")
    sorted_classes = classes[by_class]
    rank_in_class = np.arange(len(indices)) - np.searchsorted(sorted_classes, sorted_classes)
    by_turn = np.argsort(rank_in_class // _IMAGES_PER_CLASS, kind="stable")
    ordered: np.ndarray = indices[by_class[by_turn]]
    return ordered
