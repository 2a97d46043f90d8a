"""Choose the backbone and the image size by racing frozen candidates on a sample of images."""

import copy
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from finetune_app.config import Config, ModelConfig
from finetune_app.data.decode import decode, upright_size
from finetune_app.data.fitting import choose_preprocessing
from finetune_app.data.formats import UnreadableImage, opened
from finetune_app.data.samples import Source
from finetune_app.features.pooling import head_inputs
from finetune_app.models.build import download_weights
from finetune_app.run.prepare import new_backbone
from finetune_app.runtime.budget import Budget
from finetune_app.runtime.errors import UserError, first_line, listing
from finetune_app.runtime.hardware import autocast, cores_per_rank
from finetune_app.runtime.world import World
from finetune_app.tasks.registry import create_task
from finetune_app.tasks.task import Scores
from finetune_app.thaw.fit_to_time import refuse_short_budget
from finetune_app.thaw.planner import Decision

# From cheap to dear, by device. The first of each is the one that a tight budget falls back on.
_MODELS = {
    "cpu": ("timm/resnet18.a1_in1k", "facebook/dinov2-small"),
    "gpu": ("facebook/dinov2-small", "facebook/dinov2-base", "timm/convnext_tiny.fb_in22k_ft_in1k"),
}
_FIRST_SIZE = {"cpu": 112, "gpu": 224}
_SAMPLE = {"cpu": 256, "gpu": 4096}
_BATCH, _IMAGES_A_CLASS = 32, 8
_RACE_SHARE = 0.12  # of the budget, after which no candidate starts
_PASS_SHARE = 0.55  # of the time that is left: one pass may take no more, if there is a choice
_LARGER_SHARE = 0.2  # the same for a larger size, which pays only with time to fine-tune
# A cheaper model is fine-tuned for longer, so twice the cost must bring about 7% less loss.
_COST_EXPONENT = 0.1
_MIRROR_LIMIT = 1.3  # past this growth of the loss, left and right carry meaning


@dataclass(frozen=True)
class _Entrant:
    model: ModelConfig
    size: int | Sequence[int] | None
    loss: float  # of heads that had not seen the image
    metric: dict[str, float]  # the task's usual one
    pass_seconds: float  # for all images, on all ranks
    mirror_losses: Callable[[], list[float]]  # of a head on plain images, and on their mirrors


@dataclass
class Race:
    """For rank 0 alone. The backbones meet at one size, and the winner then tries others."""

    config: Config
    source: Source
    budget: Budget
    precision: str
    world: World
    warnings: list[str] = field(default_factory=list)

    def run(self) -> list[Decision]:
        """Writes the winner into the config."""
        config, kind = self.config, _kind(self.world.device)
        enough = min(_IMAGES_A_CLASS * len(self.source.classes), _SAMPLE["gpu"])
        self._sample = self.source.spread_sample(max(_SAMPLE[kind], enough))
        self._entrants: list[_Entrant] = []
        self._started = self.budget.seconds_used()
        sizes = self._sizes()
        first = min(sizes, key=lambda size: abs(size - _FIRST_SIZE[kind]), default=None)

        for model in candidates(config, self.world.device):
            # The candidates get dearer, so one that crowds the budget rules out the rest.
            if self._entrants and not (self._has_time(0) and self._fits(self._entrants[-1], 2)):
                break
            self._enter(model, first or config.data.image_size)
        if not self._entrants:
            raise UserError(f"No candidate can be used:{listing(self.warnings)}")
        if first:
            self._climb([size for size in reversed(sizes) if size < first])
            self._climb([size for size in sizes if size > first])
        winner = self._leader()
        if self.budget.minutes:
            refuse_short_budget(
                self.budget.minutes, winner.pass_seconds - self.budget.seconds_left()
            )
        config.model, config.data.image_size = winner.model, winner.size
        may_mirror = config.search.flip and config.augment.flip
        return [self._decision(winner), *([self._mirroring(winner)] if may_mirror else [])]

    def _sizes(self) -> list[int]:
        """Enlarging an image far past its own size only costs time."""
        if self.config.data.image_size:
            return []
        sides, sizes = [], sorted(self.config.search.image_sizes)
        for index in self._sample[:_BATCH]:
            with suppress(UnreadableImage), opened(self.source.load(index)) as image:
                sides.append(max(upright_size(image)))
        side = float(np.median(sides or [math.inf]))
        return [size for size in sizes if size <= max(2 * side, min(4 * side, 112))] or sizes[:1]

    def _climb(self, sizes: Sequence[int]) -> None:
        """Go on through the sizes for as long as each is worth trying and takes the lead."""
        for size in sizes:
            before, left = self._leader(), self.budget.seconds_left()
            assert isinstance(before.size, int)
            seconds = before.pass_seconds * (size / before.size) ** 2
            if size > before.size and seconds > _LARGER_SHARE * left:
                return
            if self._fits(before) and not self._has_time(
                seconds * len(self._sample) / len(self.source)
            ):
                return
            self._enter(before.model, size)
            if self._leader() is before:
                return

    def _has_time(self, seconds: float) -> bool:
        allowed = _RACE_SHARE * 60 * (self.budget.minutes or math.inf)
        return self.budget.seconds_used() - self._started + seconds <= allowed

    def _enter(self, model: ModelConfig, size: int | None) -> None:
        try:
            with self.budget.paused():
                download_weights(model)
            self._entrants.append(self._measure(model, size))
        except UserError as error:
            self.warnings.append(f"Dropped the candidate {model.name}: {first_line(error)}")

    def _measure(self, model: ModelConfig, size: int | None) -> _Entrant:
        config, device = copy.deepcopy(self.config), self.world.device
        config.model, config.data.image_size = model, size
        source, alone = replace(self.source, notes=[], warnings=[]), World(device=device)
        backbone = new_backbone(config, source.classes)
        preprocessing = choose_preprocessing(source, backbone.preprocessing, config, alone)

        def pixels(index: int) -> np.ndarray | None:
            with suppress(UnreadableImage):  # the data check names it
                return decode(source.load(index), preprocessing)
            return None

        with ThreadPoolExecutor(cores_per_rank(self.world)) as pool:
            decoded = dict(zip(self._sample, pool.map(pixels, self._sample), strict=True))
        members = [index for index, image in decoded.items() if image is not None]
        module = backbone.module.eval().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        layer, paces = module.get_submodule(backbone.probe.head[-1]), []

        def features_of(chosen: Sequence[int], mirrored: bool = False) -> torch.Tensor:
            found = []
            with torch.no_grad(), autocast(device, self.precision), head_inputs(layer) as taken:
                for batch in np.array_split(chosen, math.ceil(len(chosen) / _BATCH)):
                    started = time.perf_counter()
                    images = torch.from_numpy(np.stack([decoded[index] for index in batch]))
                    inputs = preprocessing.centre_view(images.to(device))
                    module(inputs.flip(-1) if mirrored else inputs)
                    found.append(taken().cpu())
                    paces.append((time.perf_counter() - started) / len(batch))
            return torch.cat(found)

        features, targets = features_of(members), source.targets[members]
        groups = source.groups.codes[members] if source.groups else None
        task = create_task(config, source.classes, targets)

        def score(logits: torch.Tensor, truth: np.ndarray) -> Scores:
            return task.scores(task.reduce(logits, torch.from_numpy(truth)).numpy(), truth)

        def mirror_losses() -> list[float]:
            held = np.arange(len(members)) % 3 == 0
            weight, bias, _ = task.fit_head(features[~held], targets[~held])
            views = features[held], features_of(members[::3], mirrored=True)
            return [score(view @ weight.T + bias, targets[held])["loss"] for view in views]

        scores = score(task.out_of_fold(features, targets, groups), targets)
        seconds = float(np.median(paces)) * len(source) / self.world.size
        metric = {task.metrics[0]: round(scores[task.metrics[0]], 4)}
        return _Entrant(model, size, scores["loss"], metric, seconds, mirror_losses)

    def _mirroring(self, winner: _Entrant) -> Decision:
        plain, mirrored = winner.mirror_losses()
        self.config.augment.flip = harmless = mirrored <= _MIRROR_LIMIT * plain
        reason = f"On mirrored images, a head's loss goes from {plain:.2f} to {mirrored:.2f}."
        evidence = [{"images": "plain", "loss": plain}, {"images": "mirrored", "loss": mirrored}]
        return Decision("Mirror training images?", "Yes" if harmless else "No", reason, evidence)

    def _fits(self, entrant: _Entrant, passes: int = 1) -> bool:
        return passes * entrant.pass_seconds <= _PASS_SHARE * self.budget.seconds_left()

    def _leader(self) -> _Entrant:
        fitting = list(filter(self._fits, self._entrants))
        if not fitting:
            return min(self._entrants, key=lambda entrant: entrant.pass_seconds)
        return min(fitting, key=lambda entrant: entrant.loss * entrant.pass_seconds**_COST_EXPONENT)

    def _decision(self, winner: _Entrant) -> Decision:
        evidence = [
            {
                "model": entrant.model.name or entrant.model._target_,
                "image_size": entrant.size,
                "loss": round(entrant.loss, 4),
                **entrant.metric,
                "seconds_for_a_pass": round(entrant.pass_seconds, 1),
            }
            for entrant in self._entrants
        ]
        size = f" at {winner.size} px" if winner.size else ""
        reason = (
            f"Of {len(evidence)} frozen candidate(s) on {len(self._sample)} training images, it "
            "has the lowest loss for its cost among those that fit the time."
        )
        name = winner.model.name or winner.model._target_
        return Decision("Which model?", f"{name}{size}", reason, evidence)


def candidates(config: Config, device: torch.device) -> list[ModelConfig]:
    if config.model.name != "auto":
        return [config.model]
    return [_named(config.model, name) for name in config.search.models or _MODELS[_kind(device)]]


def _kind(device: torch.device) -> str:
    return "cpu" if device.type == "cpu" else "gpu"


def _named(base: ModelConfig, name: str) -> ModelConfig:
    """A name is timm's, unless it is a hub id under another owner or a folder."""
    is_timms = "/" not in name or name.startswith(("timm/", "hf-hub:"))
    return replace(base, library="timm" if is_timms else "huggingface", name=name)
