"""The rules that turn the search's measurements into values of the plan.

A rule is a function of a `SearchContext`. It returns a `Choice`, or None if it does not apply, and
sets only keys that are `is_open`. To add one, write it and list it at the end of this file.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from finetune_app.auto.candidate import Candidate, area, is_behind
from finetune_app.auto.context import PRETRAINED_SIZE, Choice, Costs, SearchContext
from finetune_app.auto.sample import FIRST_IMAGES
from finetune_app.core.config import DEFAULT_BATCH_SIZE
from finetune_app.core.deadline import refuse_short_budget
from finetune_app.core.errors import counted
from finetune_app.tasks.ridge import held_out_errors, standardised
from finetune_app.tasks.ridge_solver import Ridge
from finetune_app.training.planner import Decision

Rule = Callable[[SearchContext], Choice | None]

_MIN_PASSES_TO_THAW = 1.4  # over the images. With fewer, a run only fits the head
# In fewer steps, a body does not recover from the change to batch statistics.
_SHORT_THAW_STEPS = 64
_GPU_BATCH = 64  # at the pretrained size. An H100 takes as long for these as its host for any
_BATCH_MULTIPLE = 16
_MIN_EPOCH_STEPS = 16
_MIRROR_ERROR = 0.5  # below this, a head tells most images from their mirrors


def choose_model(context: SearchContext) -> Choice:
    """The leader at its size and with its best head, on as many images as the time allows."""
    if context.patch_choice:
        return context.patch_choice
    winner = context.leader
    costs = context.costs
    model = replace(winner.entry.model, head_type=winner.head_type)
    values = {"model": model, "data.image_size": winner.size}
    choice = f"{winner.name} at {winner.size} px, head_type={winner.head_type}"

    share = costs.passes(winner.image_seconds)
    if costs.deadline.minutes:
        refuse_short_budget(costs.deadline.minutes, costs.seconds_missing(winner.image_seconds))
    if context.must_leave_out_images(share):
        share = round(max(share, costs.min_share), 3)
        values["data.fraction"] = share
        if share < 1:
            choice += f", on {share:.0%} of the images (data.fraction)"

    evidence = [_evidence(candidate, costs) for candidate in context.candidates]
    rivals = [rival for rival in context.candidates if rival.is_running]
    if not costs.fits(winner.image_seconds):
        merit = "is the quickest, and none has time for enough of the images"
    elif any(rival.error < winner.error and costs.fits(rival.image_seconds) for rival in rivals):
        merit = "ties for the lowest error, and is the quickest of those"
    else:
        merit = "has the lowest error of those that fit the time"
    reason = (
        f"Of {counted(len(evidence), 'frozen candidate')} (a model at an image size), it {merit}."
    )
    return Choice(values, Decision("Which model?", choice, reason, evidence))


def choose_short_thaw(context: SearchContext) -> Choice | None:
    """Twice the steps, under the stored BatchNorm statistics, where there is time for few."""
    config = context.config
    if not (_plans_a_thaw(context) and context.world.device.type == "cpu"):
        return None
    if not (context.is_open("data.batch_size") and context.is_open("train.update_batchnorm")):
        return None
    steps = context.costs.thaw_steps(context.leader.image_seconds, DEFAULT_BATCH_SIZE)
    batch_size = DEFAULT_BATCH_SIZE // 2
    if steps > _SHORT_THAW_STEPS or batch_size < context.world.size * config.train.accumulate:
        return None
    values = {"data.batch_size": batch_size, "train.update_batchnorm": "new"}
    choice = f"{batch_size} images, with any BatchNorm statistics frozen"
    reason = "Time is short, and smaller batches give more steps."
    return Choice(values, Decision("Which batch size?", choice, reason))


def choose_gpu_batch(context: SearchContext) -> Choice | None:
    """A GPU takes a larger batch in about the same time, as the host's queueing bounds its step."""
    on_gpu = context.world.device.type != "cpu"
    if not (on_gpu and _plans_a_thaw(context) and context.is_open("data.batch_size")):
        return None
    on_each_gpu = _GPU_BATCH * min(1, PRETRAINED_SIZE**2 / area(context.leader.size))
    most = min(on_each_gpu * context.world.size, context.costs.workload.train / _MIN_EPOCH_STEPS)
    batch_size = int(most // _BATCH_MULTIPLE) * _BATCH_MULTIPLE
    if batch_size <= DEFAULT_BATCH_SIZE:
        return None
    reason = "That keeps a GPU busier, and leaves enough steps in an epoch."
    decision = Decision("Which batch size?", f"{batch_size} images", reason)
    return Choice({"data.batch_size": batch_size}, decision)


def choose_mirroring(context: SearchContext) -> Choice | None:
    """No mirrors where they can be told from the real images, as new images will not look so."""
    config = context.config
    may_choose = config.search.flip and context.is_open("augment.flip")
    if not (may_choose and config.augment.flip and _has_time_to_thaw(context)):
        return None
    leader = context.leader
    indices = leader.sample.train[:FIRST_IMAGES]
    features = leader.features(indices)
    mirrored = leader.mirrored_features(indices)
    # Pretraining with mirrors has made the last stage blind to them, but not the earlier ones.
    error = _error_of_telling_apart(leader.earlier_stages(features - mirrored))

    flip = False
    if _mirrors_mislead(context, features, mirrored):
        reason = "Flipping seems to change an image's label."
    elif error > _MIRROR_ERROR:
        flip = True
        reason = "Flipped images look as real as the others."
    else:
        reason = "Flipped images look unlike the real ones."
    evidence = [{"error": round(error, 3)}]
    decision = Decision(
        "Flip training images left to right?", "Yes" if flip else "No", reason, evidence
    )
    return Choice({"augment.flip": flip}, decision)


def _plans_a_thaw(context: SearchContext) -> bool:
    return context.config.thaw.planner == "auto" and _has_time_to_thaw(context)


def _has_time_to_thaw(context: SearchContext) -> bool:
    if context.patch_choice:  # the leader's timings say nothing of that model
        return False
    return context.costs.passes(context.leader.image_seconds) > _MIN_PASSES_TO_THAW


def _evidence(candidate: Candidate, costs: Costs) -> dict[str, Any]:
    return {
        "model": candidate.name,
        "image_size": candidate.size,
        "head_type": candidate.head_type,
        "images": len(candidate.errors),
        "error": round(candidate.error, 3),
        "passes": round(costs.passes(candidate.image_seconds), 1),
    }


def _mirrors_mislead(
    context: SearchContext, features: torch.Tensor, mirrored: torch.Tensor
) -> bool:
    """Whether a head does worse for learning mirrors under their images' labels."""
    count = len(features)
    sample = context.leader.sample
    targets = sample.targets[:count]
    # An image is held out together with its mirror.
    groups = np.arange(count) if sample.groups is None else sample.groups[:count]
    without_mirrors = held_out_errors(context.task, features, targets, groups)
    with_mirrors = held_out_errors(
        context.task,
        torch.cat([features, mirrored]),
        np.concatenate([targets, targets]),
        np.tile(groups, 2),
    )
    return is_behind(with_mirrors[:count], without_mirrors)


def _error_of_telling_apart(differences: torch.Tensor) -> float:
    """Of a head that says which of a pair is the mirror: 0 if always right, 1 for guessing."""
    count = len(differences)
    features = standardised(torch.cat([differences, -differences]))[0]
    sides = torch.eye(2).repeat_interleave(count, 0)
    pairs = np.tile(np.arange(count), 2)
    ridge = Ridge(features, sides.__getitem__, torch.ones(2 * count), pairs)
    return float(ridge.choose(any_scale=True).errors.mean())


# All are asked, in this order.
RULES: list[Rule] = [choose_model, choose_short_thaw, choose_gpu_batch, choose_mirroring]
