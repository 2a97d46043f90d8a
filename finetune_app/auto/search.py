"""Compare frozen candidates on a sample that grows while the best of them are in doubt."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from finetune_app.auto.candidate import (
    Candidate,
    Sample,
    is_behind,
    longest_side,
    patch_side,
)
from finetune_app.auto.costs import UNLIMITED_SECONDS, Costs, Pace
from finetune_app.auto.patch_trial import Detail
from finetune_app.auto.planner import refuse_short_budget
from finetune_app.core.config import DEFAULT_BATCH_SIZE, Config, ModelConfig
from finetune_app.core.deadline import Deadline
from finetune_app.core.errors import UserError, first_line, listing
from finetune_app.core.hardware import cores_per_rank
from finetune_app.core.world import World
from finetune_app.data.dataset import decodes_lazily
from finetune_app.data.images.fitting import choose_preprocessing
from finetune_app.data.samples import SPLITS, Source
from finetune_app.models.backbone import Backbone
from finetune_app.models.build import download_weights, new_backbone
from finetune_app.models.embedder import embedder_side
from finetune_app.tasks.registry import create_task
from finetune_app.train.planner import Decision

# The backbones that `model=auto` tries.


class Entry(NamedTuple):
    name: str
    size: int  # where it is tried first, on a CPU
    cost: float = 0  # of an image at 224 px, against MobileNetV3. 0 is unknown
    patch: int | None = None  # its sizes are multiples of this
    is_broad: bool = False  # pretrained on far more than ImageNet-1k
    follows: str | None = None  # it is not tried once this cheaper relative has lost


_MOBILENET, _DINOV2 = "timm/mobilenetv3_large_100.ra_in1k", "facebook/dinov2-small"
# In the order of trying: the best cheap network, the quickest to thaw, then by worth for the cost.
_KNOWN = (
    Entry(_MOBILENET, 224, 1, 1),
    Entry("timm/resnet18.a1_in1k", 64, 3, 1),
    Entry("timm/convnext_tiny.fb_in22k_ft_in1k", 160, 9, 1, True),
    Entry(_DINOV2, 168, 11, 14, True),
    Entry("facebook/dinov2-base", 168, 38, 14, True, _DINOV2),
    Entry("google/siglip-base-patch16-224", 224, 33, 16, True, _DINOV2),
    Entry("timm/efficientnet_b0.ra_in1k", 224, 2, 1, False, _MOBILENET),
)
_OTHER_SIZE = 128


def entries(config: Config) -> list[tuple[ModelConfig, Entry]]:
    known = {entry.name: entry for entry in _KNOWN}
    models = [_named(config.model, name) for name in config.search.models or known]
    return [
        (model, known.get(str(model.name), Entry(str(model._target_ or model.name), _OTHER_SIZE)))
        for model in (models if config.model.name == "auto" else [config.model])
    ]


def _named(base: ModelConfig, name: str) -> ModelConfig:
    """A name is timm's, unless it is a hub id under another owner or a folder."""
    is_timms = "/" not in name or name.startswith(("timm/", "hf-hub:"))
    return replace(base, library="timm" if is_timms else "huggingface", name=name)


# Compare frozen candidates on a sample that grows while the best of them are in doubt.


_SEARCH_SHARE = 0.2  # of the run's time, at most
_FIRST_IMAGES = 96
_USUAL_SIZE = 224  # that the backbones were trained at
# The most that a candidate may bring, as a share of the leader's error: if its pretraining is of
# the same kind, and if it is broader or unknown.
_BEST_CASES = 0.9, 2 / 3
_MOST_IMAGES, _PASSES_TO_THAW = 2 / 3, 1.4  # in passes over the images
# A small sample understates what broad pretraining and a full-sized image gain on many new images.
_BROAD, _SIZE_POWER = 0.9, 0.1
# In fewer steps, a body does not recover from the change to batch statistics.
_SHORT_THAW = 64
_EMBEDDER_COST = 0.5  # see `Entry.cost`
_MIRROR_ERROR = 0.5  # below this, a head tells most images from their mirrors


class SearchResult(NamedTuple):
    values: dict[str, Any]  # for the plan, by their dotted keys
    decisions: list[Decision]
    warnings: list[str]


def search_model(
    config: Config, source: Source, deadline: Deadline, precision: str, world: World
) -> SearchResult:
    """Choose the model and the image size. For rank 0 alone."""
    search = Search(config, source, deadline, precision, world)
    decisions = search.run()
    return SearchResult(search.values, decisions, search.warnings)


class Search:
    """For rank 0 alone."""

    def __init__(
        self,
        config: Config,
        source: Source,
        budget: Deadline,
        precision: str,
        world: World,
    ) -> None:
        self._config, self._source = config, source
        self._budget, self._precision, self._world = budget, precision, world
        self._seconds = _SEARCH_SHARE * (60 * (budget.minutes or 0) or UNLIMITED_SECONDS)
        self._deadline = budget.seconds_used() + self._seconds
        train, held_out, test = np.bincount(source.splits, minlength=len(SPLITS)).tolist()
        share = held_out / (train + held_out) or config.data.validation_fraction
        trainings = 1 + (config.data.folds or 0)
        self._costs = Costs(budget, train + held_out, share, test, world.size, trainings)
        self._task = create_task(
            config, source.classes, source.targets[source.splits == 0], source.conventions
        )
        self._sizes = [] if config.data.image_size else sorted(config.search.image_sizes)
        self._entries: dict[Candidate, Entry] = {}
        self._paces: dict[Entry, Pace] = {}  # for a pixel, also of those that proved too slow
        self._tried: set[tuple[str, Any]] = set()
        self._sample: Sample
        self._count = 0  # the images of it that all running candidates are compared on
        self._full_size = _USUAL_SIZE  # or the images' own, if they are smaller
        self.warnings: list[str] = []
        self.values: dict[str, Any] = {}  # for the plan

    def run(self) -> list[Decision]:
        for model, entry in entries(self._config):
            relatives = [own for own, other in self._entries.items() if other.name == entry.follows]
            if not relatives or any(own.backbone for own in relatives):
                is_first = not self._entries
                if self._enter(model, entry, self._first_size(entry)) and is_first:
                    if found := self._detail().choose():
                        decision, self.values = found
                        return [decision]
        if not self._entries:
            raise UserError(f"No candidate can be used:{listing(self.warnings)}")
        while self._try_another_size() or self._settle_doubt():
            pass
        winner = self._running()[0]
        steps = self._costs.steps(winner.pace, DEFAULT_BATCH_SIZE)
        if self._config.thaw.planner == "auto" and steps > _SHORT_THAW:
            winner.forgo_places()  # with time to learn them, a body ends as well without
        decisions = [self._choose(winner)]
        if self._costs.passes(winner.pace) > _PASSES_TO_THAW:
            decisions += self._for_a_short_thaw(steps)
            if self._config.search.flip and self._config.augment.flip:
                decisions.append(self._mirroring(winner))
        return decisions

    def _build(self, config: Config, download: bool) -> Backbone:
        return new_backbone(config, self._source.classes, download)

    def _detail(self) -> Detail:
        return Detail(
            *(self._config, self._source, self._build, self._costs, self._task),
            *(self._running()[0], self._sample, self._precision, self._world),
        )

    def _running(self) -> list[Candidate]:
        """The best first, of those that fit the time."""
        running = (own for own in self._entries if own.backbone)
        return sorted(running, key=lambda own: (self._lacking(own.pace) > 0, self._expected(own)))

    def _expected(self, candidate: Candidate) -> float:
        error = candidate.errors.mean() * (_BROAD if self._entries[candidate].is_broad else 1)
        error *= max(1, self._full_size / _area(candidate.size) ** 0.5) ** _SIZE_POWER
        return self._costs.expected_error(error, candidate.gain, candidate.pace)

    def _has_time(self, seconds: float) -> bool:
        in_share = self._budget.seconds_used() + seconds <= self._deadline
        return in_share or self._costs.can_spare(seconds, self._running()[0].pace)

    def _may_win(self, entry: Entry, pace: Pace) -> bool:
        leader = self._running()[0]
        if self._lacking(leader.pace) > 0 > self._lacking(pace):  # the run would be refused
            return True
        error = _BEST_CASES[entry.is_broad or not entry.cost] * leader.errors.mean()
        # One that could not be measured on more images would only take the time of those that can.
        in_time = self._has_time(pace.training * min(2 * self._count, self._sample.most))
        return in_time and self._costs.expected_error(error, 0, pace) < self._expected(leader)

    @property
    def _least_share(self) -> float:
        """Of the images, that a run must have time for."""
        return min(1, _FIRST_IMAGES * 2 / self._costs.images)

    def _lacking(self, pace: Pace) -> float:
        return self._costs.seconds(pace, self._least_share) - self._budget.seconds_left()

    def _guessed_pace(self, entry: Entry, size: Any) -> Pace:
        """From the same backbone at another size, or else from the nearest one in cost."""
        area = _area(size or self._config.data.image_size or entry.size)
        if entry in self._paces:
            return self._paces[entry].times(area)
        if not (known := [other for other in self._paces if entry.cost and other.cost]):
            return Pace(1e-9, 1e-9)
        nearest = min(known, key=lambda other: abs(math.log(other.cost / entry.cost)))
        return self._paces[nearest].times(area * entry.cost / nearest.cost)

    def _first_size(self, entry: Entry) -> int | None:
        """Its usual one, or the next smaller if most of the images would not get through.

        Smaller still, a costly backbone does no better than a cheap one at full size.
        """
        usual = entry.size if self._world.device.type == "cpu" else _USUAL_SIZE
        size = min(self._sizes, key=lambda own: abs(own - usual), default=None)
        if size is None or self._costs.passes(self._guessed_pace(entry, size)) > _MOST_IMAGES:
            return size
        return max((own for own in self._sizes if own < size), default=size)

    def _enter(
        self, model: ModelConfig, entry: Entry, size: Any, built: Backbone | None = None
    ) -> bool:
        """Measure a candidate, unless it is too slow to win."""
        if self._entries and not self._may_win(entry, self._guessed_pace(entry, size)):
            return False
        config = self._config.with_values({"model": model})
        try:
            with self._budget.paused():
                download_weights(model)
            if size:
                patch = entry.patch or patch_side(self._build(config, False))
                entry, size = entry._replace(patch=patch), max(1, round(size / patch)) * patch
                config = config.with_values({"data.image_size": size})
            if built and entry.patch == 1 and entry.cost:  # it takes any size as it is
                backbone = replace(
                    built, preprocessing=replace(built.preprocessing, image_size=size)
                )
            else:
                backbone = self._with_widest_head(config, entry)
            if not self._count:
                self._draw_sample(backbone)
            typed = (key for key in ("mean", "std") if getattr(config.data, key))
            scaling = {key: getattr(self._sample.preprocessing, key) for key in typed}
            backbone = replace(backbone, preprocessing=replace(backbone.preprocessing, **scaling))
            candidate = Candidate(
                model, backbone, self._sample, self._world.device, self._precision
            )
            self._paces[entry] = candidate.pace.times(1 / _area(candidate.size))
            if not built and (smaller := self._first_size(entry)) and smaller < 0.9 * size:
                return self._enter(model, entry, smaller, backbone)  # it is slower than guessed
            if self._entries and not self._may_win(entry, candidate.pace):
                return False
            candidate.measure(self._task, self._count)
        except (UserError, torch.OutOfMemoryError) as error:
            at = f" at {size} px" if size else ""
            self.warnings.append(f"The search left out {entry.name}{at}. {first_line(error)}")
            return False
        if not self._entries and entry.cost:
            self._costs.decode_pace += self._embedding_seconds(entry)
        self._entries[candidate] = entry
        self._drop_losers()
        return True

    def _embedding_seconds(self, entry: Entry) -> float:
        """What the search for look-alikes adds to decoding an image, from this entry's pace."""
        if not self._config.data.group_look_alikes or decodes_lazily(self._source, self._config):
            return 0.0
        area = _area(embedder_side(self._source, self._sample.preprocessing))
        return self._paces[entry].scoring * area * _EMBEDDER_COST / entry.cost

    def _with_widest_head(self, config: Config, entry: Entry) -> Backbone:
        # Tokens know their places already, and are too wide to take four times.
        asked = config.model.head_type
        is_open = asked == "auto" and entry.patch == 1 and not config.model.weights
        kind = "grid" if is_open or asked == "grid" else "depths"
        with suppress(UserError):  # not every model takes that head
            return self._build(config.with_values({"model.head_type": kind}), True)
        return self._build(config, True)

    def _draw_sample(self, backbone: Backbone) -> None:
        """At the largest size, from which the others are resized."""
        given, source = backbone.preprocessing, replace(self._source, notes=[], warnings=[])
        given = replace(given, image_size=self._sizes[-1]) if self._sizes else given
        preprocessing = choose_preprocessing(source, given, self._config, World())
        if self._sizes:  # enlarging past the usual size shows nothing new
            own = longest_side(source, preprocessing)
            most, self._full_size = max(_USUAL_SIZE, self._sizes[0], own), min(_USUAL_SIZE, own)
            self._sizes = [size for size in self._sizes if size <= most]
            preprocessing = replace(preprocessing, image_size=self._sizes[-1])
        threads = self._config.data.workers or cores_per_rank(self._world)
        self._sample = Sample(source, preprocessing, threads)
        self._sample.grow_to(_FIRST_IMAGES)
        self._count, self._costs.decode_pace = len(self._sample.members), self._sample.pace

    def _drop_losers(self) -> None:
        leader, *others = self._running()
        for other in others:
            ahead, behind = (
                own.errors * self._expected(own) / max(own.errors.mean(), 1e-9)
                for own in (leader, other)
            )
            if is_behind(behind, ahead):
                other.backbone = None

    def _try_another_size(self) -> bool:
        leader = self._running()[0]
        if not self._sizes:
            return False
        entry, own = self._entries[leader], np.abs(np.subtract(self._sizes, leader.size)).argmin()
        self._tried.add((leader.name, self._sizes[own]))
        for size in self._sizes[max(0, own - 1) : own + 2]:
            if (leader.name, size) not in self._tried:
                self._tried.add((leader.name, size))
                if self._enter(leader.model, entry, size, leader.backbone):
                    return True
        return False

    def _settle_doubt(self) -> bool:
        """Double the sample for the best candidates that the time allows."""
        running, sample = self._running(), self._sample
        count = min(2 * self._count, sample.most)
        seconds = np.cumsum([own.seconds_to_measure(count) for own in running])
        kept = sum(map(self._has_time, seconds + max(0, count - len(sample.members)) * sample.pace))
        if kept < 2 or count == self._count:
            return False
        sample.grow_to(count)
        self._count = min(count, len(sample.members))
        for candidate in running[kept:]:
            candidate.backbone = None
        for candidate in running[:kept]:
            candidate.measure(self._task, self._count)
        self._drop_losers()
        return True

    def _choose(self, winner: Candidate) -> Decision:
        pace, budget = winner.pace, self._budget
        model = replace(winner.model, head_type=winner.head_type)
        self.values = {"model": model, "data.image_size": winner.size}
        choice = f"{winner.name} at {winner.size} px"
        choice += ", with a head on several depths" * (winner.head_type in ("depths", "grid"))
        choice += " and places" * (winner.head_type == "grid")
        share = self._costs.passes(pace)
        if budget.minutes and share < self._config.data.fraction:
            refuse_short_budget(budget.minutes, self._lacking(pace))
            self.values["data.fraction"] = share = round(max(share, self._least_share), 3)
            choice += f", on {share:.0%} of the images" * (share < 1)
        evidence = [
            {
                "model": own.name,
                "image_size": own.size,
                "head_type": own.head_type,
                "images": len(own.errors),
                "error": round(float(own.errors.mean()), 3),
                "gain_from_depths": round(own.gain, 3),
                "passes": round(self._costs.passes(own.pace), 1),
                "expected_error": round(self._expected(own), 3),
            }
            for own in self._entries
        ]
        reason = f"Of {len(evidence)} frozen candidate(s), it should do best in the time left."
        return Decision("Which model?", choice, reason, evidence)

    def _for_a_short_thaw(self, steps: float) -> list[Decision]:
        config, usual = self._config, DEFAULT_BATCH_SIZE
        half = usual // 2
        is_open = config.thaw.planner == "auto" and config.data.batch_size is None
        is_open &= config.train.update_batchnorm is None
        if steps > _SHORT_THAW or not is_open or half < self._world.size * config.train.accumulate:
            return []
        self.values |= {"data.batch_size": half, "train.update_batchnorm": "new"}
        choice = f"In batches of {half}, with any BatchNorm statistics kept"
        reason = f"There is time for only about {steps:.0f} steps of {usual} images."
        return [Decision("How does it thaw?", choice, reason)]

    def _mirroring(self, winner: Candidate) -> Decision:
        """Where mirrors can be told from the real images, new images will not look like them."""
        error, mislead = winner.judge_mirrors(self._task, _FIRST_IMAGES)
        self.values["augment.flip"] = harmless = error > _MIRROR_ERROR and not mislead
        reason = f"A head {'cannot' if harmless else 'can'} tell the images from their mirrors."
        reason = "A mirror seems to change an image's label." if mislead else reason
        evidence = [{"error": round(error, 3)}]
        return Decision("Mirror training images?", "Yes" if harmless else "No", reason, evidence)


def _area(size: Any) -> int:
    return int(np.prod(np.broadcast_to(size, 2)))
