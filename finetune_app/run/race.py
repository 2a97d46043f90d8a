"""Choose the backbone and the image size by racing frozen candidates on a sample of images."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from finetune_app.config import Config, ModelConfig
from finetune_app.data.decode import upright_size
from finetune_app.data.formats import UnreadableImage, opened
from finetune_app.data.samples import Source
from finetune_app.models.build import download_weights
from finetune_app.run.candidate import Candidate, patch_side
from finetune_app.runtime.budget import Budget
from finetune_app.runtime.errors import UserError, first_line, listing
from finetune_app.runtime.world import World
from finetune_app.thaw.fit_to_time import refuse_short_budget
from finetune_app.thaw.planner import Decision

# From cheap to dear, by device. The first of each is the one that a tight budget falls back on.
_MODELS = {
    "cpu": ("timm/resnet18.a1_in1k", "facebook/dinov2-small"),
    "gpu": ("facebook/dinov2-small", "timm/convnext_tiny.fb_in22k_ft_in1k", "facebook/dinov2-base"),
}
_FIRST_SIZE = {"cpu": 96, "gpu": 224}
_SAMPLE = {"cpu": 256, "gpu": 4096}
_IMAGES_A_CLASS, _IMAGES_FOR_SIZES = 8, 32
_RACE_SHARE = 0.12  # of the budget, after which no candidate starts
_PASS_SHARE = 0.55  # of the time that is left: one pass may take no more, if there is a choice
_LARGER_SHARE = 0.2  # the same for a larger size, which pays only with time to fine-tune
_FP32_SCORING = 1.5  # a 16-bit pass on a CPU grows so much, as held-out images are scored in fp32
_DEARER = 3  # what the next candidate is taken to cost, against the last
# A cheaper model is fine-tuned for longer, so twice the cost must bring about 7% less loss.
_COST_EXPONENT = 0.1
# Past this share of the time left, a pass leaves too few steps, and cost counts four times.
# Fine-tuning narrows the gap between backbones more than that between sizes.
_ROOMY_FOR_SIZES, _ROOMY_FOR_BACKBONES = 1 / 6, 1 / 25
# On images this tiny, fine-tuning takes a network with batch statistics much further than others,
# so only a share of its frozen loss counts.
_TINY_SIDE, _LOSS_AFTER_TUNING = 48, 0.6
_MIRROR_LIMIT = 1.3  # past this growth of the loss, left and right carry meaning


class Race:
    """For rank 0 alone. The backbones meet at one size, and the winner then tries others."""

    def __init__(
        self, config: Config, source: Source, budget: Budget, precision: str, world: World
    ) -> None:
        self._config, self._source, self._budget = config, source, budget
        self._precision, self._world = precision, world
        enough = min(_IMAGES_A_CLASS * len(source.classes), _SAMPLE["gpu"])
        self._sample = source.spread_sample(max(_SAMPLE[_kind(world.device)], enough))
        self._started = budget.seconds_used()
        self._usual_side = _usual_side(source)
        self._candidates: list[Candidate] = []
        self._patch_sides: dict[str | None, int] = {}
        self._backbone: ModelConfig | None = None  # the winner, once all have met
        self.warnings: list[str] = []
        self.values: dict[str, Any] = {}  # for the plan

    def run(self) -> list[Decision]:
        """Leaves what it chooses in `values`."""
        config, device, sizes = self._config, self._world.device, self._sizes()
        first = min(sizes, key=lambda size: abs(size - _FIRST_SIZE[_kind(device)]), default=None)
        for model in candidate_models(config, device):
            # The candidates get dearer, so one that crowds the budget rules out the rest.
            last = self._candidates[-1:]
            if last and not (self._has_time(0) and self._fits(last[0], _DEARER)):
                break
            self._enter(model, first or config.data.image_size)
        if not self._candidates:
            raise UserError(f"No candidate can be used:{listing(self.warnings)}")
        self._backbone = self._leader().model
        if first:
            self._climb([size for size in reversed(sizes) if size < first])
            self._climb([size for size in sizes if size > first])

        winner = self._leader()
        self._refuse_short_budget(winner)
        self.values = {"model": winner.model, "data.image_size": winner.size}
        may_mirror = config.search.flip and config.augment.flip
        return [self._decision(winner), *([self._mirroring(winner)] if may_mirror else [])]

    def _refuse_short_budget(self, winner: Candidate) -> None:
        """Only what surely fails: the planner checks again, once it can time all of the work."""
        budget, left = self._budget, self._budget.seconds_left()
        if budget.minutes and _least_seconds(winner) > left:
            # The advice must pass that later check. Setting up takes about as long as the report.
            work = winner.decode_seconds + self._with_scoring(winner) + 2 * budget.report_seconds
            refuse_short_budget(budget.minutes, work - left)

    def _sizes(self) -> list[int]:
        """Enlarging an image far past its own size only costs time."""
        if self._config.data.image_size:
            return []
        side, sizes = self._usual_side, sorted(self._config.search.image_sizes)
        largest = max(2 * side, min(4 * side, _FIRST_SIZE["cpu"]))
        return [size for size in sizes if size <= largest] or sizes[:1]

    def _climb(self, sizes: Sequence[int]) -> None:
        """Go on through the sizes for as long as each is worth trying and takes the lead."""
        for size in sizes:
            before = self._leader()
            seconds = before.pass_seconds * (size / before.size) ** 2
            if size > before.size and seconds > _LARGER_SHARE * self._budget.seconds_left():
                return
            on_sample = seconds * self._world.size * len(self._sample) / len(self._source)
            if self._fits(before) and not self._has_time(on_sample):
                return
            if (entered := self._enter(before.model, size)) and entered.size < before.size:
                # A busy moment must not make a smaller size look as dear as a larger one.
                at_most = before.pass_seconds * entered.size / before.size
                entered.pass_seconds = min(entered.pass_seconds, at_most)
            if self._leader() is before:
                return

    def _has_time(self, seconds: float) -> bool:
        allowed = _RACE_SHARE * 60 * (self._budget.minutes or math.inf)
        return self._budget.seconds_used() - self._started + seconds <= allowed

    def _enter(self, model: ModelConfig, size: Any) -> Candidate | None:
        data = self._config, self._source, self._sample
        try:
            with self._budget.paused():
                download_weights(model)
            if size and not self._config.data.image_size:
                size = self._in_whole_patches(model, size)
            self._candidates.append(Candidate(model, size, *data, self._precision, self._world))
        except UserError as error:
            at = f" at {size} px" if size else ""
            self.warnings.append(f"Dropped the candidate {model.name}{at}: {first_line(error)}")
            return None
        return self._candidates[-1]

    def _in_whole_patches(self, model: ModelConfig, size: int) -> int:
        """A ViT refuses other sizes, or does not see the pixels past its last patch."""
        if model.name not in self._patch_sides:
            self._patch_sides[model.name] = patch_side(model, self._config, self._source.classes)
        patch = self._patch_sides[model.name]
        return max(1, round(size / patch)) * patch

    def _fits(self, candidate: Candidate, passes: float = 1) -> bool:
        left = self._budget.seconds_left() - self._budget.report_seconds
        allowed = min(_PASS_SHARE * left, left - candidate.decode_seconds)
        return passes * self._with_scoring(candidate) <= allowed

    def _with_scoring(self, candidate: Candidate) -> float:
        """The seconds of a pass in which the held-out images are scored."""
        is_mixed = self._world.device.type == "cpu" and self._precision != "fp32"
        return candidate.pass_seconds * (_FP32_SCORING if is_mixed else 1)

    def _leader(self) -> Candidate:
        if fitting := list(filter(self._fits, self._candidates)):
            own = [one for one in fitting if one.model is self._backbone]
            return min(own or fitting, key=self._loss_for_cost)
        return min(self._candidates, key=_least_seconds)

    def _loss_for_cost(self, candidate: Candidate) -> float:
        roomy = _ROOMY_FOR_SIZES if self._backbone else _ROOMY_FOR_BACKBONES
        crowding = max(1, candidate.pass_seconds / (roomy * self._budget.seconds_left()))
        gains_most = candidate.uses_batch_statistics and self._usual_side <= _TINY_SIDE
        loss = candidate.loss * (_LOSS_AFTER_TUNING if gains_most else 1)
        return loss * math.pow(candidate.pass_seconds * crowding**3, _COST_EXPONENT)

    def _decision(self, winner: Candidate) -> Decision:
        evidence = [candidate.evidence() for candidate in self._candidates]
        reason = (
            f"Of {len(evidence)} frozen candidate(s) on {len(self._sample)} training images, it "
            "has the lowest loss for its cost among those that fit the time."
        )
        size = f" at {winner.size} px" if winner.size else ""
        return Decision("Which model?", f"{winner.name}{size}", reason, evidence)

    def _mirroring(self, winner: Candidate) -> Decision:
        plain, mirrored = winner.mirror_losses()
        self.values["augment.flip"] = harmless = bool(mirrored <= _MIRROR_LIMIT * plain)
        reason = f"On mirrored images, a head's loss goes from {plain:.2f} to {mirrored:.2f}."
        evidence = [{"images": "plain", "loss": plain}, {"images": "mirrored", "loss": mirrored}]
        return Decision("Mirror training images?", "Yes" if harmless else "No", reason, evidence)


def candidate_models(config: Config, device: torch.device) -> list[ModelConfig]:
    if config.model.name != "auto":
        return [config.model]
    return [_named(config.model, name) for name in config.search.models or _MODELS[_kind(device)]]


def _least_seconds(candidate: Candidate) -> float:
    return candidate.decode_seconds + candidate.pass_seconds


def _usual_side(source: Source) -> float:
    sides = []
    for index in source.spread_sample(_IMAGES_FOR_SIZES):
        with suppress(UnreadableImage), opened(source.load(index)) as image:
            sides.append(max(upright_size(image)))
    return float(np.median(sides)) if sides else math.inf


def _kind(device: torch.device) -> str:
    return "cpu" if device.type == "cpu" else "gpu"


def _named(base: ModelConfig, name: str) -> ModelConfig:
    """A name is timm's, unless it is a hub id under another owner or a folder."""
    is_timms = "/" not in name or name.startswith(("timm/", "hf-hub:"))
    return replace(base, library="timm" if is_timms else "huggingface", name=name)
