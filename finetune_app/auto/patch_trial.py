"""Find out whether the labels lie in small details, and at what size a patch head can see them."""

import copy
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from finetune_app.auto.candidate import Candidate, Sample, patch_side
from finetune_app.auto.costs import Costs
from finetune_app.core.config import Config
from finetune_app.core.errors import UserError
from finetune_app.core.hardware import autocast, cores_per_rank
from finetune_app.core.world import World
from finetune_app.data.images.fitting import usual_size
from finetune_app.data.samples import Source
from finetune_app.models.backbone import Backbone
from finetune_app.models.build import head_kind
from finetune_app.models.heads.head import HEAD, head_input
from finetune_app.models.heads.patch_fit import (
    PRIMING_IMAGES,
    Bag,
    bag_of,
    counted,
    fit_patches,
    logits_of,
    prime,
)
from finetune_app.models.heads.patches import patch_head
from finetune_app.models.mapped import structural_copy
from finetune_app.models.network import layer_inputs
from finetune_app.tasks.ridge import held_out_errors
from finetune_app.tasks.task import Task
from finetune_app.train.planner import Decision

# A pooled head's error: below the first it sees what matters, and above the second it is poor.
_SEEN, _POOR = 0.25, 0.65
_GUESSING = 0.95
_SOLVED = 0.1  # an error that a larger size could not lower by much
_USUAL_PIXELS, _LARGE_PIXELS = 224**2, 320**2
_MOST_KINDS = 24  # of defect. More outputs than this name things
_TRIAL_SHARE, _TRIAL_EFFORT, _FOLDS = 0.04, 0.2, 3
# The share of the pooled error to beat. Other pooled candidates would do a little better than the
# first, but a sum gains more than they do from further images.
_TO_BEAT, _TO_BEAT_FOR_COUNTS = 0.85, 1.1
# Images are left out before the others shrink below so many pixels, down to so many images.
_LEAST_PIXELS, _LEAST_IMAGES = 384**2, 600
# Beside the trunk's pass: overlap, the cache and the head; images for checks; two fits, in reports.
_OVERHEAD, _EXTRA_IMAGES, _FITTING = 1.2, 10, 5
_CACHED_BYTES = 3  # of a decoded pixel


@dataclass(frozen=True)
class Detail:
    """For rank 0 alone. `first` is the first pooled candidate, measured on `sample`."""

    config: Config
    source: Source
    build: Callable[[Config, bool], Backbone]
    costs: Costs
    task: Task
    first: Candidate
    sample: Sample
    precision: str
    world: World

    def choose(self) -> tuple[Decision, dict[str, Any]] | None:
        """The plan's values for a patch head, or None where a pooled head is as good."""
        config, errors = self.config, self.first.errors
        is_asked = head_kind(config.model) == "patches"
        if not is_asked and (config.model.head_type != "auto" or config.model.weights):
            return None
        own = usual_size(self.source, config)
        pooled, is_large = float(errors.mean()), math.prod(own) > _LARGE_PIXELS
        counts = counted(self.task, self.sample.labels(len(self.sample.members))[0]).any()
        may_pay = pooled > (_SEEN if is_large or counts else _POOR)
        if not (is_asked or (may_pay and len(self.task.classes) <= _MOST_KINDS)):
            return None

        guess = self.first.pace.training / np.prod(np.broadcast_to(self.first.size, 2))
        trial_pixels = _TRIAL_SHARE * self.costs.seconds_left / len(errors) / guess
        try:
            backbone = self._backbone(own, max(_USUAL_PIXELS, trial_pixels))
        except UserError:  # not every model takes this head
            if is_asked:
                raise
            return None
        pixels, share = self._affordable(backbone, math.prod(self._size(own, math.inf, 1)))
        if (minutes := self.costs.budget.minutes) and not share:
            if is_asked:
                raise UserError(
                    f"run.minutes={minutes:g} is too short for a patch head on this machine. Give "
                    "it more, or a smaller data.image_size or model."
                )
            return None
        is_blind = pooled + 2 * errors.std() / math.sqrt(len(errors)) > _GUESSING
        evidence = [{"head_type": "pooled", "image_size": self.first.size, "error": pooled}]
        reason = "It is the largest size that the time allows, up to the images' own."
        if is_blind and is_large and pixels > _USUAL_PIXELS:
            reason = f"A pooled head does no better than guessing. {reason}"
        elif not is_asked:
            tried, error = backbone.preprocessing.input_size, self._error(backbone)
            if not error < pooled * (_TO_BEAT_FOR_COUNTS if counts else _TO_BEAT):
                return None
            evidence.append({"head_type": "patches", "image_size": list(tried), "error": error})
            if error < _SOLVED and math.prod(tried) < pixels:
                pixels, reason = math.prod(tried), "A larger size would add little."
            reason = f"On a sample, it promises more than a pooled head. {reason}"

        height, width = size = self._size(own, pixels, patch_side(backbone))
        model = replace(self.first.model, head_type="patches")
        values: dict[str, Any] = {"model": model, "data.image_size": size}
        choice = f"{self.first.name} at {height} x {width} px, with a head on every position"
        if self.costs.budget.minutes and share < config.data.fraction:
            values["data.fraction"] = round(share, 3)
            choice += f", on {share:.0%} of the images"
        if config.train.update_batchnorm is None:
            values["train.update_batchnorm"] = "new"  # a few large images are no sample
        rounded = [row | {"error": round(row["error"], 3)} for row in evidence]
        return Decision("Which model?", choice, reason, rounded), values

    def _size(self, own: tuple[int, int], pixels: float, patch: int) -> list[int]:
        """In the images' shape and in whole cells, unless it was given."""
        if given := self.config.data.image_size:
            return list(np.broadcast_to(given, 2).tolist())
        step = patch if patch > 8 else 16
        zoom = min(1, math.sqrt(pixels / math.prod(own)), 8192 // step * step / max(own))
        return [max(2, round(side * zoom / step)) * step for side in own]

    def _backbone(self, own: tuple[int, int], pixels: float) -> Backbone:
        assert self.first.backbone
        size = self._size(own, pixels, patch_side(self.first.backbone))
        model = replace(self.first.model, head_type="patches")
        return self.build(self.config.with_values({"model": model, "data.image_size": size}), True)

    @torch.no_grad()
    def _affordable(self, backbone: Backbone, most: int) -> tuple[float, float]:
        """The pixels of an image and the share of the images that fit. 0 is too few of them."""
        costs, device, times = self.costs, self.world.device, []
        module, tiles = structural_copy(backbone.module).to(device), backbone.probe.images
        tiles = tiles.to(device).repeat(1 if device.type == "cpu" else 8, 1, 1, 1)
        tiles = tiles.contiguous(memory_format=torch.channels_last)
        for _ in range(4):
            started = time.perf_counter()
            with autocast(device, self.precision):
                maps = head_input(module, tiles).cpu()
            times.append(time.perf_counter() - started)
        count, total = tiles[:, 0].numel(), costs.images + costs.test_images
        seconds = costs.seconds_left - (1 + _FITTING) * costs.budget.report_seconds
        seconds -= costs.decode_pace * total / costs.ranks
        in_time = seconds * costs.ranks / (_OVERHEAD * float(np.median(times[1:])) / count)
        room = min(
            in_time,
            0.9e9 * self.config.cache.max_gb / (_CACHED_BYTES + maps.nbytes / count) or math.inf,
        )
        others = costs.test_images + _EXTRA_IMAGES * costs.ranks
        least = min(_LEAST_PIXELS, room / (min(costs.images, _LEAST_IMAGES) + others))
        pixels = min(most, max(room / (costs.images + others), least, _USUAL_PIXELS / 4))
        pixels = most if self.config.data.image_size else pixels
        images = min(in_time / pixels - others, max(room / pixels - others, _LEAST_IMAGES))
        if images < 0.99 * min(costs.images, len(self.first.errors)):
            return pixels, 0.0
        return pixels, 1.0 if images > 0.99 * costs.images else images / costs.images

    def _error(self, backbone: Backbone) -> float:
        """On the images that the pooled head was measured on, and in the same terms."""
        own, device = backbone.preprocessing, self.world.device
        view = replace(self.sample.preprocessing, image_size=own.image_size, windows=1)
        sample = Sample(self.source, view, self.config.data.workers or cores_per_rank(self.world))
        sample.grow_to(len(self.first.errors))
        targets, groups = sample.labels(len(sample.members))
        inputs = [torch.tensor(pixels)[None] for pixels in sample.pixels]
        module, bags = backbone.module, list[Bag]()
        prime(module, map(view.centre_view, inputs[: PRIMING_IMAGES // 2]), self.task, targets)
        head = patch_head(module)
        assert head
        trunk = structural_copy(module).to(device)

        with layer_inputs(trunk.get_submodule(HEAD)) as maps, torch.no_grad():
            for image in inputs:
                with autocast(device, self.precision):
                    trunk(view.centre_view(image.to(device)))
                bags.append(bag_of(head, maps[0][0], len(inputs)))
        keys = np.arange(len(bags)) if groups is None else np.unique(groups, return_inverse=True)[1]
        logits = torch.zeros(len(bags), len(self.task.classes))
        for fold in range(_FOLDS):
            held, rest = (
                np.flatnonzero(keys % _FOLDS == fold),
                np.flatnonzero(keys % _FOLDS != fold),
            )
            if not (len(held) and len(rest) > 1):
                return math.inf
            fitted = copy.deepcopy(head)
            fit_patches(fitted, self.task, [bags[at] for at in rest], targets[rest], _TRIAL_EFFORT)
            logits[held] = logits_of(fitted, [bags[at] for at in held])
        return float(held_out_errors(self.task, logits, targets, groups).mean())
