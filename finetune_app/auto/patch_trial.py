"""One more candidate of the search: a patch head, at the largest size that the time allows."""

import copy
import math
import time
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from finetune_app.auto.candidate import area, is_behind
from finetune_app.auto.context import PRETRAINED_SIZE, Choice, SearchContext
from finetune_app.core.deadline import (
    PATCH_EXTRA_IMAGES,
    PATCH_FITS_TO_REPORT,
    PATCH_TO_FORWARD,
    PATCH_TRIAL_SHARE,
)
from finetune_app.core.errors import UserError
from finetune_app.core.hardware import autocast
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
_POOR_ERROR = 0.65  # and below this, where the images have little more detail to show
_GUESSING_ERROR = 0.95  # the best of several penalties takes this much off by luck
_MAX_OUTPUTS = 24  # more than this name things, and not kinds of defect
_TRIAL_EFFORT = 0.2  # of a full fit, as the sample is small
_TRIAL_FOLDS = 3  # each costs a fit
_PRETRAINED_PIXELS = PRETRAINED_SIZE**2
_LARGE_PIXELS = 320**2  # the most that a pooled candidate sees
_MIN_PIXELS = _PRETRAINED_PIXELS / 4  # leaves 7 x 7 positions
# Shrinking loses a small flaw for good, so images are left out before the others shrink below so
# many pixels, down to so many images.
_PREFERRED_PIXELS = 384**2
_PREFERRED_IMAGES = 600
_MAX_SIDE = 8192  # the limit of data.image_size
_BYTES_PER_DECODED_PIXEL = 3
_USABLE_BYTES_PER_GB = 0.9e9  # of cache.max_gb, as the size is rounded to whole cells
_TIMED_PASSES = 3  # the fewest whose median ignores a disturbed one


class _Affordable(NamedTuple):
    pixels: float  # of an image
    share: float  # of the images. 0 if too few would fit


def only_patches_can_win(context: SearchContext) -> bool:
    """After the first candidate. Other pooled heads would miss a small detail just as it does."""
    if _is_asked_for(context):
        return True
    image_size = typical_size(context.source, context.config)
    is_large = math.prod(image_size) > _LARGE_PIXELS
    return is_large and _may_pay(context, is_large) and _may_be_guessing(context.leader.errors)


def choose_patch_head(context: SearchContext) -> Choice | None:
    """On the first candidate's backbone, which is a cheap one. None where the leader is as good."""
    is_asked_for = _is_asked_for(context)
    image_size = typical_size(context.source, context.config)
    is_large = math.prod(image_size) > _LARGE_PIXELS
    if not (is_asked_for or _may_pay(context, is_large)):
        return None

    first = context.candidates[0]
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

    leader = context.leader
    evidence = [_evidence(leader.head_type, leader.size, leader.error)]
    reason = "It is the largest size that the time allows, up to the images' own."
    if _may_be_guessing(leader.errors) and is_large and pixels > _PRETRAINED_PIXELS:
        reason = f"A pooled head does no better than guessing. {reason}"
    elif not is_asked_for:
        trial_size = backbone.preprocessing.input_size
        errors = _trial_errors(context, backbone)
        if errors is None or not _wins(context, errors):
            return None
        error = float(errors.mean())
        evidence.append(_evidence("patches", list(trial_size), error))
        if error < _SOLVED_ERROR and math.prod(trial_size) < pixels:
            pixels = math.prod(trial_size)
            reason = "A larger size would add little."
        reason = f"On a sample, it promises more than a pooled head. {reason}"

    size = _input_size(context, image_size, pixels, first.patch)
    values = _values(context, size)
    choice = f"{first.name} at {size[0]} x {size[1]} px, with a head on every position"
    if context.must_leave_out_images(share):
        values["data.fraction"] = round(share, 3)
        choice += f", on {share:.0%} of the images (data.fraction)"
    if context.is_open("train.update_batchnorm"):
        values["train.update_batchnorm"] = "new"  # a few large images give poor batch statistics
    return Choice(values, Decision("Which model?", choice, reason, evidence))


def _is_asked_for(context: SearchContext) -> bool:
    return resolve_head_type(context.config.model) == "patches"


def _wins(context: SearchContext, errors: np.ndarray) -> bool:
    """The leader is the quicker, and so wins a tie. But not for counts, which only a sum learns."""
    if _has_counts(context):
        return not is_behind(errors, context.leader.errors, standard_errors=1)
    return is_behind(context.leader.errors, errors, standard_errors=1)


def _may_pay(context: SearchContext, is_large: bool) -> bool:
    model = context.config.model
    if model.head_type != "auto" or model.weights or len(context.task.classes) > _MAX_OUTPUTS:
        return False
    min_error = _GOOD_ERROR if is_large or _has_counts(context) else _POOR_ERROR
    return context.leader.error > min_error


def _has_counts(context: SearchContext) -> bool:
    return bool(counted(context.task, context.leader.sample.targets).any())


def _may_be_guessing(errors: np.ndarray) -> bool:
    standard_error = errors.std() / math.sqrt(len(errors))
    return bool(errors.mean() + 2 * standard_error > _GUESSING_ERROR)


def _evidence(head_type: str, size: Any, error: float) -> dict[str, Any]:
    return {"head_type": head_type, "image_size": size, "error": round(error, 3)}


def _values(context: SearchContext, size: list[int]) -> dict[str, Any]:
    model = replace(context.candidates[0].entry.model, head_type="patches")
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
    """At a size that gets the sample through in the trial's time."""
    first = context.candidates[0]
    seconds_per_image = PATCH_TRIAL_SHARE * context.costs.planned_seconds() / len(first.sample)
    seconds_per_pixel = first.image_seconds.forward / area(first.size)
    pixels = max(_PRETRAINED_PIXELS, seconds_per_image / seconds_per_pixel)
    size = _input_size(context, image_size, pixels, first.patch)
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
    if images < 0.99 * min(costs.images, len(context.leader.sample)):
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


def _trial_errors(context: SearchContext, backbone: Backbone) -> np.ndarray | None:
    """Of the images that the leader was scored on, in the same terms. None if it fails."""
    task = context.task
    device = context.world.device
    sample = context.leader.sample
    view = replace(sample.preprocessing, image_size=backbone.preprocessing.image_size, windows=1)
    indices = sample.train + sample.validation
    targets = sample.source.targets[indices]

    priming = (sample.inputs([index], view) for index in indices[: PRIMING_IMAGES // 2])
    prime(backbone.module, priming, task, targets)
    head = patch_head(backbone.module)
    assert head
    trunk = structural_copy(backbone.module).to(device)
    bags = []
    with layer_inputs(trunk.get_submodule(HEAD)) as maps, torch.no_grad():
        for index in indices:
            with autocast(device, context.precision):
                trunk(sample.inputs([index], view).to(device))
            bags.append(bag_of(head, maps[0][0], len(indices)))

    rows = np.arange(len(indices))
    if sample.validation:
        folds = [rows[len(sample.train) :]]
    else:
        fold_of_row = np.unique(sample.clusters, return_inverse=True)[1] % _TRIAL_FOLDS
        folds = [rows[fold_of_row == fold] for fold in range(_TRIAL_FOLDS)]
    logits = torch.zeros(len(bags), len(task.classes))
    for held_out in folds:
        train = np.setdiff1d(rows, held_out)
        if len(held_out) == 0 or len(train) < 2:
            return None
        fitted = copy.deepcopy(head)
        fit_patches(fitted, task, [bags[row] for row in train], targets[train], _TRIAL_EFFORT)
        logits[held_out] = logits_of(fitted, [bags[row] for row in held_out])
    if not logits.isfinite().all():
        return None
    # A ridge on the logits brings them to the scale of the leader's errors.
    if sample.validation:
        return held_out_errors(task, logits[folds[0]], targets[folds[0]], None)
    return held_out_errors(task, logits, targets, sample.clusters)
