"""The search rule for small details: whether a patch head pays, and at what image size."""

import copy
import math
import time
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from finetune_app.auto.candidate import Sample, area, patch_side
from finetune_app.auto.context import PRETRAINED_SIZE, Choice, SearchContext
from finetune_app.core.deadline import (
    PATCH_EXTRA_IMAGES,
    PATCH_FITS_TO_REPORT,
    PATCH_TO_FORWARD,
    PATCH_TRIAL_SHARE,
)
from finetune_app.core.errors import UserError
from finetune_app.core.hardware import autocast, decoding_threads
from finetune_app.data.images.choose_preprocessing import typical_size
from finetune_app.models.backbone import Backbone
from finetune_app.models.build import new_backbone, resolve_head_type
from finetune_app.models.heads.head import HEAD, head_input
from finetune_app.models.heads.patches import (
    PRIMING_IMAGES,
    bag_of,
    counted,
    fit_patches,
    logits_of,
    patch_head,
    prime,
)
from finetune_app.models.mapped import structural_copy
from finetune_app.models.network import layer_inputs
from finetune_app.tasks.ridge import held_out_errors
from finetune_app.training.planner import Decision

# Errors on the sample, where 1 is guessing.
_SOLVED_ERROR = 0.1  # a larger size could not lower it by much
_GOOD_ERROR = 0.25  # below this, a pooled head sees what matters
_POOR_ERROR = 0.65
_GUESSING_ERROR = 0.95
# The share of the pooled error to beat. Other pooled candidates would do a little better than the
# first, but a sum gains more than they do from further images.
_TO_BEAT = 0.85
_TO_BEAT_FOR_COUNTS = 1.1
_MAX_OUTPUTS = 24  # more than this name things, and not kinds of defect
_TRIAL_EFFORT = 0.2  # of a full fit
_TRIAL_FOLDS = 3
_PRETRAINED_PIXELS = PRETRAINED_SIZE**2
_LARGE_PIXELS = 320**2
_MIN_PIXELS = _PRETRAINED_PIXELS / 4
# Images are left out before the others shrink below so many pixels, down to so many images.
_PREFERRED_PIXELS = 384**2
_PREFERRED_IMAGES = 600
_MAX_SIDE = 8192  # the limit of data.image_size
_BYTES_PER_DECODED_PIXEL = 3
_USABLE_BYTES_PER_GB = 0.9e9  # of cache.max_gb
_TIMED_PASSES = 3


class _Affordable(NamedTuple):
    pixels: float  # of an image
    share: float  # of the images. 0 if too few would fit


def choose_patch_head(context: SearchContext) -> Choice | None:
    """None where a pooled head, such as the leader's, is as good."""
    model = context.config.model
    is_asked_for = resolve_head_type(model) == "patches"
    if not is_asked_for and (model.head_type != "auto" or model.weights):
        return None
    image_size = typical_size(context.source, context.config)
    is_large = math.prod(image_size) > _LARGE_PIXELS
    if not (is_asked_for or _may_pay(context, is_large)):
        return None

    try:
        backbone = _trial_backbone(context, image_size)
    except UserError:  # not every model takes this head
        if is_asked_for:
            raise
        return None
    max_pixels = math.prod(_input_size(context, image_size, math.inf, patch=1))
    pixels, share = _affordable(context, backbone, max_pixels)
    minutes = context.costs.deadline.minutes
    if minutes and not share:
        if is_asked_for:
            raise UserError(
                f"run.minutes={minutes:g} is too short for a patch head on this machine. Give "
                "it more, or a smaller data.image_size or model."
            )
        return None

    pooled_errors = context.leader.errors
    pooled_error = float(pooled_errors.mean())
    evidence = [_evidence("pooled", context.leader.size, pooled_error)]
    reason = "It is the largest size that the time allows, up to the images' own."
    if _may_be_guessing(pooled_errors) and is_large and pixels > _PRETRAINED_PIXELS:
        reason = f"A pooled head does no better than guessing. {reason}"
    elif not is_asked_for:
        trial_size = backbone.preprocessing.input_size
        error = _trial_error(context, backbone)
        to_beat = _TO_BEAT_FOR_COUNTS if _has_counts(context) else _TO_BEAT
        if not error < pooled_error * to_beat:  # NaN loses too
            return None
        evidence.append(_evidence("patches", list(trial_size), error))
        if error < _SOLVED_ERROR and math.prod(trial_size) < pixels:
            pixels = math.prod(trial_size)
            reason = "A larger size would add little."
        reason = f"On a sample, it promises more than a pooled head. {reason}"

    size = _input_size(context, image_size, pixels, patch_side(backbone))
    values = _values(context, size)
    choice = f"{context.leader.name} at {size[0]} x {size[1]} px, with a head on every position"
    if context.must_leave_out_images(share):
        values["data.fraction"] = round(share, 3)
        choice += f", on {share:.0%} of the images (data.fraction)"
    if context.is_open("train.update_batchnorm"):
        values["train.update_batchnorm"] = "new"  # a few large images give poor batch statistics
    return Choice(values, Decision("Which model?", choice, reason, evidence))


def _may_pay(context: SearchContext, is_large: bool) -> bool:
    if len(context.task.classes) > _MAX_OUTPUTS:
        return False
    min_error = _GOOD_ERROR if is_large or _has_counts(context) else _POOR_ERROR
    return float(context.leader.errors.mean()) > min_error


def _has_counts(context: SearchContext) -> bool:
    sample = context.leader.sample
    targets, _ = sample.labels(sample.count)
    return bool(counted(context.task, targets).any())


def _may_be_guessing(errors: np.ndarray) -> bool:
    standard_error = errors.std() / math.sqrt(len(errors))
    return bool(errors.mean() + 2 * standard_error > _GUESSING_ERROR)


def _evidence(head_type: str, size: Any, error: float) -> dict[str, Any]:
    return {"head_type": head_type, "image_size": size, "error": round(error, 3)}


def _values(context: SearchContext, size: list[int]) -> dict[str, Any]:
    model = replace(context.leader.entry.model, head_type="patches")
    return {"model": model, "data.image_size": size}


def _input_size(
    context: SearchContext, image_size: tuple[int, int], pixels: float, patch: int
) -> list[int]:
    """About so many pixels, in the images' shape and in whole cells. A typed size is kept."""
    if context.config.data.image_size:
        return list(np.broadcast_to(context.config.data.image_size, 2).tolist())
    cell = patch if patch > 8 else 16
    max_side = _MAX_SIDE // cell * cell
    zoom = min(1, math.sqrt(pixels / math.prod(image_size)), max_side / max(image_size))
    return [max(2, round(side * zoom / cell)) * cell for side in image_size]


def _trial_backbone(context: SearchContext, image_size: tuple[int, int]) -> Backbone:
    """The leader with a patch head, at a size that gets the sample through in the trial's time."""
    leader = context.leader
    assert leader.backbone
    seconds_per_image = PATCH_TRIAL_SHARE * context.costs.planned_seconds() / len(leader.errors)
    seconds_per_pixel = leader.image_seconds.forward / area(leader.size)
    pixels = max(_PRETRAINED_PIXELS, seconds_per_image / seconds_per_pixel)
    size = _input_size(context, image_size, pixels, patch_side(leader.backbone))
    return new_backbone(context.config.with_values(_values(context, size)), context.source.classes)


def _affordable(context: SearchContext, backbone: Backbone, max_pixels: int) -> _Affordable:
    """What fits the time and `cache.max_gb`."""
    costs = context.costs
    seconds_per_pixel, cached_bytes_per_pixel = _measure_pixel(context, backbone)
    closing_seconds = (1 + PATCH_FITS_TO_REPORT) * costs.deadline.report_seconds
    seconds = costs.planned_seconds() - costs.decoding_seconds() - closing_seconds
    # Both are pixels in all images together. Without any cache, the disk sets no limit.
    in_time = seconds * costs.ranks / (PATCH_TO_FORWARD * seconds_per_pixel)
    cache_bytes = _USABLE_BYTES_PER_GB * context.config.cache.max_gb or math.inf
    on_disk = cache_bytes / (_BYTES_PER_DECODED_PIXEL + cached_bytes_per_pixel)
    total_pixels = min(in_time, on_disk)

    other_images = costs.workload.test + PATCH_EXTRA_IMAGES * costs.ranks
    if context.config.data.image_size:
        pixels: float = max_pixels
    else:
        with_all_images = total_pixels / (costs.images + other_images)
        with_fewer_images = total_pixels / (min(costs.images, _PREFERRED_IMAGES) + other_images)
        pixels = max(with_all_images, min(with_fewer_images, _PREFERRED_PIXELS), _MIN_PIXELS)
        pixels = min(pixels, max_pixels)

    images = max(total_pixels / pixels - other_images, _PREFERRED_IMAGES)
    images = min(images, in_time / pixels - other_images)
    if images < 0.99 * min(costs.images, len(context.leader.errors)):
        return _Affordable(pixels, 0.0)
    if images > 0.99 * costs.images:
        return _Affordable(pixels, 1.0)
    return _Affordable(pixels, images / costs.images)


@torch.no_grad()
def _measure_pixel(context: SearchContext, backbone: Backbone) -> tuple[float, float]:
    """The seconds that an input pixel takes in the trunk, and its bytes in the feature maps."""
    device = context.world.device
    module = structural_copy(backbone.module).to(device)
    tile_count = 1 if device.type == "cpu" else 8
    tiles = backbone.probe.images.to(device).repeat(tile_count, 1, 1, 1)
    tiles = tiles.contiguous(memory_format=torch.channels_last)
    times = []
    for _ in range(1 + _TIMED_PASSES):  # the first warms up
        started = time.perf_counter()
        with autocast(device, context.precision):
            maps = head_input(module, tiles).cpu()
        times.append(time.perf_counter() - started)
    pixels = tiles[:, 0].numel()
    return float(np.median(times[1:])) / pixels, maps.nbytes / pixels


def _trial_error(context: SearchContext, backbone: Backbone) -> float:
    """Cross-validated on the images that the pooled head was measured on, and in the same terms."""
    task = context.task
    device = context.world.device
    image_size = backbone.preprocessing.image_size
    view = replace(context.leader.sample.preprocessing, image_size=image_size, windows=1)
    threads = decoding_threads(context.config.data.workers, context.world)
    sample = Sample(context.source, view, threads)
    sample.grow_to(len(context.leader.errors))
    targets, groups = sample.labels(sample.count)
    images = [torch.tensor(pixels)[None] for pixels in sample.pixels]

    prime(backbone.module, map(view.centre_view, images[: PRIMING_IMAGES // 2]), task, targets)
    head = patch_head(backbone.module)
    assert head
    trunk = structural_copy(backbone.module).to(device)
    bags = []
    with layer_inputs(trunk.get_submodule(HEAD)) as maps, torch.no_grad():
        for image in images:
            with autocast(device, context.precision):
                trunk(view.centre_view(image.to(device)))
            bags.append(bag_of(head, maps[0][0], len(images)))

    if groups is None:
        fold_of_image = np.arange(len(bags)) % _TRIAL_FOLDS
    else:
        fold_of_image = np.unique(groups, return_inverse=True)[1] % _TRIAL_FOLDS
    logits = torch.zeros(len(bags), len(task.classes))
    for fold in range(_TRIAL_FOLDS):
        held_out = np.flatnonzero(fold_of_image == fold)
        train = np.flatnonzero(fold_of_image != fold)
        if len(held_out) == 0 or len(train) < 2:
            return math.inf
        fitted = copy.deepcopy(head)
        fit_patches(fitted, task, [bags[row] for row in train], targets[train], _TRIAL_EFFORT)
        logits[held_out] = logits_of(fitted, [bags[row] for row in held_out])
    return float(held_out_errors(task, logits, targets, groups).mean())
