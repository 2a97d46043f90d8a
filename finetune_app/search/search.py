"""Compare frozen candidates on a sample that grows while the best of them are in doubt."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from finetune_app.config import Config, ModelConfig
from finetune_app.data.fitting import choose_preprocessing
from finetune_app.data.samples import SPLITS, TEST, Source
from finetune_app.models.backbone import Backbone
from finetune_app.models.build import download_weights
from finetune_app.runtime.budget import Budget
from finetune_app.runtime.errors import UserError, first_line, listing
from finetune_app.runtime.hardware import cores_per_rank
from finetune_app.runtime.world import World
from finetune_app.search.backbones import Entry, entries
from finetune_app.search.candidate import Candidate, patch_side
from finetune_app.search.costs import Costs
from finetune_app.search.sample import Sample
from finetune_app.tasks.registry import create_task
from finetune_app.thaw.fit_to_time import refuse_short_budget
from finetune_app.thaw.planner import Decision

_SEARCH_SHARE, _UNLIMITED_SECONDS = 0.15, 90  # of run.minutes, and without it
_FIRST_IMAGES, _DECODED_SIZE = 96, 224
_LEAST_PASS, _THAWING_PASSES = 0.4, 4  # a candidate that would see less of the data is not tried
_FP32_SCORING = 1.5  # a 16-bit pass on a CPU grows so much, as held-out images are scored in fp32
_BROAD = 0.9  # a small sample understates what broad pretraining gains on new images
_MIRROR_ERROR = 0.5  # below this, a head tells most images from their mirrors


class Search:
    """For rank 0 alone. `build` makes a config's backbone, with or without fetching its weights."""

    def __init__(
        self,
        config: Config,
        source: Source,
        build: Callable[[Config, bool], Backbone],
        budget: Budget,
        precision: str,
        world: World,
    ) -> None:
        self._config, self._source, self._build = config, source, build
        self._budget, self._precision, self._world = budget, precision, world
        allowed = _SEARCH_SHARE * 60 * budget.minutes if budget.minutes else _UNLIMITED_SECONDS
        self._deadline = budget.seconds_used() + allowed
        tested = int(np.count_nonzero(source.splits == SPLITS.index(TEST)))
        self._costs = Costs(budget, len(source) - tested, tested, world.size)
        self._slowdown = _FP32_SCORING if world.device.type == "cpu" and precision != "fp32" else 1
        self._task = create_task(config, source.classes, source.targets[source.splits == 0])
        self._sizes = [] if config.data.image_size else sorted(config.search.image_sizes)
        self._entries: dict[Candidate, Entry] = {}
        self._tried: set[tuple[str, Any]] = set()
        self._sample: Sample
        self.warnings: list[str] = []
        self.values: dict[str, Any] = {}  # for the plan

    def run(self) -> list[Decision]:
        for model, entry in entries(self._config):
            first = entry.size if self._world.device.type == "cpu" else _DECODED_SIZE
            size = min(self._sizes, key=lambda own: abs(own - first), default=None)
            self._enter(model, entry, size)
        if not self._entries:
            raise UserError(f"No candidate can be used:{listing(self.warnings)}")
        while self._try_another_size() or self._settle_doubt():
            pass
        winner = self._running()[0]
        decisions = [self._choose(winner)]
        may_thaw = self._costs.passes(winner.pace) > 1
        if may_thaw and self._config.search.flip and self._config.augment.flip:
            decisions.append(self._mirroring(winner))
        return decisions

    def _running(self) -> list[Candidate]:
        """The best first."""
        return sorted((own for own in self._entries if own.backbone), key=self._expected)

    def _expected(self, candidate: Candidate) -> float:
        pooled, depths = candidate.errors.mean(1)
        prior = _BROAD if self._entries[candidate].is_broad else 1
        return prior * self._costs.expected_error(pooled, depths, candidate.pace * self._slowdown)

    def _has_time(self, seconds: float) -> bool:
        return self._budget.seconds_used() + seconds <= self._deadline

    def _enter(self, model: ModelConfig, entry: Entry, size: Any, pace: float = 0) -> bool:
        """Measure a candidate, unless it is known to be too slow. `pace` is a guess, or 0."""
        config = self._config.with_values({"model": model})
        known = [(own, other) for own, other in self._entries.items() if other.cost]
        if entry.cost and known and not pace:
            paces = [own.pace / other.cost / _area(own.size) for own, other in known]
            pace = min(paces) * entry.cost * _area(size or config.data.image_size or entry.size)
        if self._entries and not self._has_time(pace * len(self._sample.members)):
            return False
        # One that cannot be thawed wins by its features alone, which have just failed a slow one.
        leading = self._running()[0].pace if self._entries else 0
        slow_has_lost = any(not own.backbone and own.pace > 3 * leading for own in self._entries)
        if pace and self._costs.passes(pace) < (_THAWING_PASSES if slow_has_lost else _LEAST_PASS):
            return False
        try:
            with self._budget.paused():
                download_weights(model)
            if size:
                patch = entry.patch or patch_side(self._build(config, False))
                entry, size = entry._replace(patch=patch), max(1, round(size / patch)) * patch
                config = config.with_values({"data.image_size": size})
            backbone = self._build(config, True)
            candidate = Candidate(model, backbone, self._world.device, self._precision)
            if not self._entries:
                self._draw_sample(backbone)
            elif self._costs.passes(candidate.first_pace(self._sample)) < _LEAST_PASS:
                return False  # slower than was guessed
            candidate.measure(self._sample, self._task)
        except UserError as error:
            at = f" at {size} px" if size else ""
            self.warnings.append(f"The search left out {entry.name}{at}. {first_line(error)}")
            return False
        self._entries[candidate] = entry
        self._drop_losers()
        return True

    def _draw_sample(self, backbone: Backbone) -> None:
        """At the largest size, from which the others are resized."""
        own, source = backbone.preprocessing, replace(self._source, notes=[], warnings=[])
        given = replace(own, image_size=min(self._sizes[-1], _DECODED_SIZE)) if self._sizes else own
        threads = self._config.data.workers or cores_per_rank(self._world)
        preprocessing = choose_preprocessing(source, given, self._config, World())
        self._sample = Sample(source, preprocessing, threads)
        self._sample.grow(_FIRST_IMAGES)
        self._costs.decode_pace = self._sample.pace

    def _drop_losers(self) -> None:
        """Those behind by two standard errors of the difference, image by image."""
        leader, *others = self._running()
        for other in others:
            ahead, behind = (
                own.errors[0] * self._expected(own) / max(own.errors[0].mean(), 1e-9)
                for own in (leader, other)
            )
            if (behind - ahead).mean() > 2 * (behind - ahead).std() / math.sqrt(len(ahead)):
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
                if self._enter(leader.model, entry, size, leader.pace * (size / leader.size) ** 2):
                    return True
        return False

    def _settle_doubt(self) -> bool:
        """Double the sample for the best candidates that the time allows."""
        running, count = self._running(), len(self._sample.members)
        seconds = count * (self._sample.pace + np.cumsum([own.pace for own in running]))
        kept = sum(map(self._has_time, seconds))
        if kept < 2 or self._sample.is_whole:
            return False
        self._sample.grow(count)
        for candidate in running[kept:]:
            candidate.backbone = None
        for candidate in running[:kept]:
            candidate.measure(self._sample, self._task)
        self._drop_losers()
        return True

    def _choose(self, winner: Candidate) -> Decision:
        pace, budget = winner.pace * self._slowdown, self._budget
        self.values = {"model": winner.model, "data.image_size": winner.size}
        choice = f"{winner.name} at {winner.size} px"
        share = self._costs.passes(pace)
        if budget.minutes and share < self._config.data.fraction:
            least = min(1, _FIRST_IMAGES * 2 / self._costs.images)
            lacking = self._costs.seconds(pace, least) - budget.seconds_left()
            refuse_short_budget(budget.minutes, lacking)
            self.values["data.fraction"] = share = round(max(share, least), 3)
            choice += f", on {share:.0%} of the images" * (share < 1)
        evidence = [
            {
                "model": own.name,
                "image_size": own.size,
                "images": own.errors.shape[1],
                "error": round(float(own.errors[0].mean()), 3),
                "error_with_depths": round(float(own.errors[1].mean()), 3),
                "passes": round(self._costs.passes(own.pace * self._slowdown), 1),
                "expected_error": round(self._expected(own), 3),
            }
            for own in self._entries
        ]
        reason = f"Of {len(evidence)} frozen candidate(s), it should do best in the time left."
        return Decision("Which model?", choice, reason, evidence)

    def _mirroring(self, winner: Candidate) -> Decision:
        """Where mirrors can be told from the real images, new images will not look like them."""
        error = winner.mirror_error(self._sample, _FIRST_IMAGES)
        self.values["augment.flip"] = harmless = error > _MIRROR_ERROR
        reason = f"A head {'cannot' if harmless else 'can'} tell the images from their mirrors."
        evidence = [{"error": round(error, 3)}]
        return Decision("Mirror training images?", "Yes" if harmless else "No", reason, evidence)


def _area(size: Any) -> int:
    return int(np.prod(np.broadcast_to(size, 2)))
