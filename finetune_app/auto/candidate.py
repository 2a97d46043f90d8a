"""A frozen backbone at one image size, measured on a sample of the training images."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional

from finetune_app.auto.costs import Pace
from finetune_app.core.config import ModelConfig
from finetune_app.core.errors import UserError
from finetune_app.core.hardware import autocast, scoring_precision, spare_bytes, tune_allocator
from finetune_app.data.copies import Seen
from finetune_app.data.images.decode import decode_with_sketch, examine
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.data.samples import Source
from finetune_app.data.store import content_digest
from finetune_app.models.backbone import Backbone
from finetune_app.models.network import head_inputs
from finetune_app.tasks.ridge import Ridge, held_out_errors, standardised
from finetune_app.tasks.task import Task

# The training images that candidates are compared on, each decoded once.


_DRAWN_FROM, _MOST, _MOST_BYTES = 20_000, 3072, 1e9
_FEWEST = 16
OF_A_CLASS = 4  # with fewer, a head learns too little for backbones to differ


class Sample:
    """Grows at its end, so that features of its first images stay valid."""

    def __init__(self, source: Source, preprocessing: Preprocessing, threads: int) -> None:
        self.preprocessing, self._source, self._threads = preprocessing, source, threads
        room = min(_MOST_BYTES, spare_bytes(torch.device("cpu")))
        most = np.clip(room // math.prod(preprocessing.decoded_shape), _FEWEST, _MOST)
        self._waiting = _in_order(source)[: int(most)].tolist()
        self.members: list[int] = []
        self.pixels: list[np.ndarray] = []
        self._sketches: list[np.ndarray] = []
        self._marks: list[int] = []
        self.pace = 0.0

    @property
    def most(self) -> int:
        return len(self.members) + len(self._waiting)

    def labels(self, count: int) -> tuple[np.ndarray, np.ndarray | None]:
        """The targets and the groups of its first images."""
        groups, members = self._source.groups, self.members[:count]
        return self._source.targets[members], groups.codes[members] if groups else None

    def seen(self, count: int) -> Seen:
        """The record of a model that has learned its first images."""
        return Seen.of(np.array(self._marks[:count]), np.stack(self._sketches[:count]))

    def grow_to(self, count: int) -> None:
        if not (taken := self._waiting[: max(0, count - len(self.members))]):
            return
        started, self._waiting = time.perf_counter(), self._waiting[len(taken) :]
        for index, found in self._source.survey(taken, self._decode, self._threads).items():
            self.members.append(index)
            self.pixels.append(found[0])
            self._sketches.append(found[1])
            self._marks.append(found[2])
        self.pace = (time.perf_counter() - started) / len(taken)
        if len(self.members) < 2:
            raise UserError("Fewer than two of the training images can be read.")

    def _decode(self, content: bytes | Image.Image) -> tuple[np.ndarray, np.ndarray, int]:
        return *decode_with_sketch(content, self.preprocessing), content_digest(content)


def longest_side(source: Source, preprocessing: Preprocessing) -> int:
    """Of a few images. A large JPEG's counts up to twice the size of `preprocessing`."""
    some = source.spread_sample(_FEWEST // 2)
    sizes = source.survey(some, lambda content: examine(content, preprocessing).size)
    return max(map(max, sizes.values()), default=0)


def _in_order(source: Source) -> np.ndarray:
    """Shuffled. Classes come a handful of images at a time, so a short sample has few classes."""
    random = np.random.default_rng(0)
    indices = random.permutation(source.spread_sample(_DRAWN_FROM))
    if source.targets.ndim > 1:
        return indices
    classes = random.permutation(len(source.classes))[source.targets[indices]]
    by_class = np.argsort(classes, kind="stable")
    place = np.arange(len(indices)) - np.searchsorted(classes[by_class], classes[by_class])
    ordered: np.ndarray = indices[by_class[np.argsort(place // OF_A_CLASS, kind="stable")]]
    return ordered


# A frozen backbone at one image size, measured on a sample of the training images.


_CPU_BATCH, _GPU_BATCH = 8, 32
_GPU_PIXELS = _GPU_BATCH * 224**2  # in a batch, so that larger images need no more memory


class Candidate:
    """Its backbone has the widest head that it can, whose features end in those of the others."""

    def __init__(
        self,
        model: ModelConfig,
        backbone: Backbone,
        sample: Sample,
        device: torch.device,
        precision: str,
    ) -> None:
        """Times the second batch, as the first warms up. `measure` goes on from there."""
        self.model, self.name = model, str(model._target_ or model.name)
        self.size: Any = backbone.preprocessing.image_size
        self.backbone: Backbone | None = backbone  # until it is out of the running
        self._sample, self._device, self._precision = sample, device, precision
        self._view, own = sample.preprocessing, backbone.preprocessing
        if self._view.channels == 3:  # that of more bands follows from the data
            self._view = replace(self._view, mean=own.mean, std=own.std)
        fitting = _GPU_PIXELS // math.prod(backbone.preprocessing.input_size)
        self._batch = _CPU_BATCH if device.type == "cpu" else max(2, min(_GPU_BATCH, fitting))
        widths, head = backbone.feature_widths, backbone.architecture.head
        quarters = widths[0] if head and head.kind == "grid" else 0
        self._first_feature = {"pooled": sum(widths[:-1]), "depths": quarters, "grid": 0}
        self._features, self._paces = self._pass(sample.pixels[: 2 * self._batch], precision)
        del self._paces[:-1]
        self._scoring = 1.0
        if (scoring := scoring_precision(precision, device)) != precision:
            self._scoring = min(self._pass(sample.pixels[: self._batch], scoring, 2)[1])
            self._scoring /= self._paces[0]
        self._errors: dict[str, np.ndarray] = {}  # of each image, under each head

    @property
    def pace(self) -> Pace:
        """Other work on the machine only ever adds time, so a quick batch is the true one."""
        return Pace(1, self._scoring).times(float(np.quantile(self._paces, 0.4)))

    @property
    def gain(self) -> float:
        """The share of the error that earlier stages take off."""
        return float(1 - self._errors["depths"].mean() / max(self._errors["pooled"].mean(), 1e-9))

    @property
    def head_type(self) -> str:
        if self.model.head_type != "auto" or self.model.weights:
            return self.model.head_type
        # Any gain from earlier stages counts, as a small sample understates it. Places must gain
        # clearly, as new images may be framed in other ways.
        simpler = "depths" if self.gain > 0 else "pooled"
        return "grid" if is_behind(self._errors[simpler], self._errors["grid"]) else simpler

    @property
    def errors(self) -> np.ndarray:
        """Of each image of the sample, under a head that did not see it."""
        return self._errors.get(self.head_type, self._errors["pooled"])

    def forgo_places(self) -> None:
        """Give up the `grid` head, unless it has under half the error of one without places."""
        errors = self._errors
        if self.model.head_type == "auto" and 2 * errors["grid"].mean() > errors["depths"].mean():
            errors["grid"] = errors["depths"]

    def seconds_to_measure(self, count: int) -> float:
        return max(0, count - len(self._features)) * self.pace.training

    def measure(self, task: Task, count: int) -> None:
        """On the first images of the sample."""
        features, labels = self._features_of(count), self._sample.labels(count)
        errors = {
            first: held_out_errors(task, features[:, first:], *labels)
            for first in set(self._first_feature.values())
        }
        self._errors = {kind: errors[first] for kind, first in self._first_feature.items()}

    def _features_of(self, count: int) -> torch.Tensor:
        """Each image passes only once."""
        if pixels := self._sample.pixels[len(self._features) : count]:
            features, paces = self._pass(pixels, self._precision)
            self._features, self._paces = torch.cat([self._features, features]), self._paces + paces
        return self._features[:count]

    def judge_mirrors(self, task: Task, count: int) -> tuple[float, bool]:
        """The error of a head that tells images from their mirrors, from 0 to 1 for guessing.

        And whether mirrors under their images' labels mislead a head, as with left and right.
        """
        pixels = [own[:, ::-1] for own in self._sample.pixels[:count]]
        plain, mirrors = self._features_of(count), self._pass(pixels, self._precision)[0]
        targets, groups = self._sample.labels(count)
        groups = np.arange(len(plain)) if groups is None else groups
        twice = np.concatenate([targets, targets]), np.tile(groups, 2)
        before = held_out_errors(task, plain, targets, groups)
        after = held_out_errors(task, torch.cat([plain, mirrors]), *twice)
        mislead = is_behind(after[: len(before)], before)
        change = plain - mirrors
        # Pretraining with mirrors has made the last stage blind to them, but not the earlier ones.
        change = change[:, self._first_feature["depths"] : self._first_feature["pooled"] or None]
        features, pairs = torch.cat([change, -change]), np.tile(np.arange(len(change)), 2)
        sides = torch.eye(2).repeat_interleave(len(change), 0)
        ridge = Ridge(standardised(features)[0], sides.__getitem__, torch.ones(len(pairs)), pairs)
        return float(ridge.choose(any_scale=True)[3].mean()), mislead

    @torch.no_grad()
    def _pass(
        self, pixels: Sequence[np.ndarray], precision: str, parts: int = 1
    ) -> tuple[torch.Tensor, list[float]]:
        """The head's inputs, and the pace of each batch. `parts` splits the batches."""
        assert self.backbone
        module, own = self.backbone.module.eval(), self.backbone.preprocessing
        # As in training, or page faults would slow convolutions more than they do there.
        tune_allocator(sum(parameter.numel() for parameter in module.parameters()))
        module.to(self._device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        view, size = self._view, self._batch // parts
        layer, features, paces = module.get_submodule(self.backbone.probe.head[-1]), [], []
        with autocast(self._device, precision), head_inputs(layer) as taken:
            for first in range(0, len(pixels), size):
                decoded = torch.from_numpy(np.stack(pixels[first : first + size]))
                inputs = view.centre_view(decoded.to(self._device))
                if inputs.shape[2:] != own.input_size:
                    inputs = functional.interpolate(
                        inputs, own.input_size, mode="bilinear", antialias=True
                    )
                started = time.perf_counter()
                module(inputs.contiguous(memory_format=torch.channels_last))
                features.append(taken().cpu())
                paces.append((time.perf_counter() - started) / len(inputs))
        module.cpu()  # the next candidate needs the room
        return torch.cat(features), paces


def is_behind(errors: np.ndarray, others: np.ndarray) -> bool:
    """By two standard errors of the difference, image by image."""
    gaps = errors - others
    return bool(gaps.mean() > 2 * gaps.std() / len(gaps) ** 0.5)


def patch_side(backbone: Backbone) -> int:
    """1 for a model that does not begin by cutting the image into patches."""
    layers = map(backbone.module.get_submodule, backbone.probe.calls)
    first = next((layer for layer in layers if isinstance(layer, nn.Conv2d)), None)
    return first.stride[0] if first and first.stride == first.kernel_size else 1
