"""Choose a backbone and an image size, by comparing frozen candidates on a sample of the images.

The sample grows while the best candidates are in doubt. The rules in rules.py then make the plan.
"""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from finetune_app.auto.candidate import (
    FIRST_IMAGES,
    Candidate,
    Entry,
    Profile,
    Sample,
    area,
    is_behind,
    patch_side,
)
from finetune_app.auto.context import PRETRAINED_SIZE, Choice, Costs, SearchContext
from finetune_app.auto.rules import EARLY_RULES, RULES
from finetune_app.core.config import Config, ModelConfig
from finetune_app.core.deadline import (
    SEARCH_SHARE,
    UNLIMITED_SECONDS,
    Deadline,
    ImageSeconds,
    Workload,
)
from finetune_app.core.errors import UserError, first_line, listing
from finetune_app.core.hardware import decoding_threads
from finetune_app.core.world import World
from finetune_app.data.dataset import decodes_lazily
from finetune_app.data.images.choose_preprocessing import choose_preprocessing
from finetune_app.data.images.decode import examine
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.data.samples import SPLITS, Source
from finetune_app.models.backbone import Backbone
from finetune_app.models.build import download_weights, new_backbone
from finetune_app.models.embedder import embedder_side
from finetune_app.tasks.registry import create_task
from finetune_app.training.planner import Decision

_MOBILENET = "timm/mobilenetv3_large_100.ra_in1k"
_DINOV2 = "facebook/dinov2-small"
_SIGLIP = "google/siglip-base-patch16-224"
# The backbones of `model=auto`, in the order of trying: the best cheap network, the quickest to
# thaw, then by worth for the cost.
_PROFILES = (
    Profile(_MOBILENET, size=224, cost=1, patch=1),
    Profile("timm/resnet18.a1_in1k", size=64, cost=3, patch=1),
    Profile("timm/convnext_tiny.fb_in22k_ft_in1k", size=160, cost=9, patch=1, is_broad=True),
    Profile(_DINOV2, size=168, cost=11, patch=14, is_broad=True),
    Profile("facebook/dinov2-base", size=168, cost=38, patch=14, is_broad=True, follows=_DINOV2),
    Profile(_SIGLIP, size=224, cost=33, patch=16, is_broad=True, follows=_DINOV2),
    Profile("timm/efficientnet_b0.ra_in1k", size=224, cost=2, patch=1, follows=_MOBILENET),
)
_SIZE_WITHOUT_PROFILE = 128
_EMBEDDER_COST = 0.5  # of the network that finds look-alikes. See `Profile.cost`
# The lowest error to hope for from a new candidate, as a share of the leader's.
_BEST_CASE = 0.9  # if its pretraining is of the same kind
_BEST_CASE_IF_BROAD = 2 / 3  # or unknown
_MIN_PASSES_AT_FIRST_SIZE = 2 / 3
_IMAGES_FOR_FULL_SIZE = 8


class SearchResult(NamedTuple):
    values: dict[str, Any]  # for the plan, by their dotted keys
    decisions: list[Decision]
    warnings: list[str]


def search_model(
    request: Config,
    config: Config,
    source: Source,
    deadline: Deadline,
    precision: str,
    world: World,
) -> SearchResult:
    """For rank 0 alone. `config` is the request with what needs no measurement filled in."""
    search = Search(request, config, source, deadline, precision, world)
    choices = search.run()
    values: dict[str, Any] = {}
    for choice in choices:
        values |= choice.values
    return SearchResult(values, [choice.decision for choice in choices], search.warnings)


def entries(config: Config) -> list[Entry]:
    """The models to try, in that order."""
    profiles = {profile.name: profile for profile in _PROFILES}
    models = [config.model]
    if config.model.name == "auto":
        models = [_model_named(name, config.model) for name in config.search.models or profiles]
    listed = []
    for model in models:
        unknown = Profile(str(model._target_ or model.name), _SIZE_WITHOUT_PROFILE)
        listed.append(Entry(model, profiles.get(str(model.name), unknown)))
    return listed


class Search:
    def __init__(
        self,
        request: Config,
        config: Config,
        source: Source,
        deadline: Deadline,
        precision: str,
        world: World,
    ) -> None:
        self._request = request
        self._config = config
        self._source = source
        self._deadline = deadline
        self._precision = precision
        self._world = world
        run_seconds = 60 * deadline.minutes if deadline.minutes else UNLIMITED_SECONDS
        self._ends_at = deadline.seconds_used() + SEARCH_SHARE * run_seconds
        trainings = 1 + (config.data.folds or 0)
        self._costs = Costs(
            deadline,
            _workload(config, source),
            world.size,
            trainings,
            typed_share=config.data.fraction,
        )
        train_targets = source.targets[source.splits == 0]
        self._task = create_task(config, source.classes, train_targets, source.conventions)

        self._sizes = [] if config.data.image_size else sorted(config.search.image_sizes)
        self._tried_sizes: set[tuple[str, int]] = set()  # with the model's name
        self._candidates: list[Candidate] = []
        # The seconds for a pixel, also of the backbones that proved too slow.
        self._pixel_seconds: dict[Profile, ImageSeconds] = {}
        self._sample: Sample  # drawn for the first backbone that can be built
        self._count = 0  # the images of it that all running candidates are compared on
        self.warnings: list[str] = []

    def run(self) -> list[Choice]:
        early_choice = self._compare_candidates()
        context = replace(self._context(), early_choice=early_choice)
        choices = [rule(context) for rule in RULES]
        return [choice for choice in choices if choice]

    def _compare_candidates(self) -> Choice | None:
        """Returns the choice of an early rule, if one ends the comparison."""
        for entry in entries(self._config):
            if self._relative_has_lost(entry.profile):
                continue
            entered = self._enter(entry, self._first_size(entry.profile))
            if entered and len(self._candidates) == 1:
                for rule in EARLY_RULES:
                    if choice := rule(self._context()):
                        return choice
        if not self._candidates:
            raise UserError(f"No candidate can be used:{listing(self.warnings)}")

        while self._try_another_size() or self._double_the_sample():
            pass
        return None

    def _context(self) -> SearchContext:
        return SearchContext(
            request=self._request,
            config=self._config,
            source=self._source,
            task=self._task,
            precision=self._precision,
            world=self._world,
            costs=self._costs,
            leader=self._ranking()[0],
            candidates=self._candidates,
        )

    def _ranking(self) -> list[Candidate]:
        """The candidates in the running, the best first. Those that do not fit the time go last."""
        return sorted((c for c in self._candidates if c.is_running), key=self._standing)

    def _standing(self, candidate: Candidate) -> tuple[bool, float]:
        is_too_slow = self._costs.seconds_missing(candidate.image_seconds) > 0
        return is_too_slow, self._costs.expected_error(candidate)

    def _relative_has_lost(self, profile: Profile) -> bool:
        relatives = [c for c in self._candidates if c.entry.profile.name == profile.follows]
        return bool(relatives) and not any(relative.is_running for relative in relatives)

    def _try_another_size(self) -> bool:
        """Enter the leader at a size next to its present one."""
        if not self._sizes:
            return False
        leader = self._ranking()[0]
        nearest = self._nearest_size(leader.size)
        self._tried_sizes.add((leader.name, nearest))
        index = self._sizes.index(nearest)
        for size in self._sizes[max(0, index - 1) : index + 2]:
            if (leader.name, size) not in self._tried_sizes:
                self._tried_sizes.add((leader.name, size))
                if self._enter(leader.entry, size, leader.backbone):
                    return True
        return False

    def _double_the_sample(self) -> bool:
        """For as many of the best candidates as the time allows, if that is two or more."""
        ranking = self._ranking()
        count = self._doubled_count()
        seconds = max(0, count - self._sample.count) * self._sample.decode_seconds
        kept = 0
        for candidate in ranking:
            seconds += candidate.seconds_to_measure(count)
            if not self._has_time(seconds):
                break
            kept += 1
        if kept < 2 or count == self._count:
            return False

        self._sample.grow_to(count)
        self._count = min(count, self._sample.count)
        for candidate in ranking[kept:]:
            candidate.eliminate()
        for candidate in ranking[:kept]:
            candidate.measure(self._task, self._count)
        self._drop_losers()
        return True

    def _doubled_count(self) -> int:
        return min(2 * self._count, self._sample.max_count)

    def _drop_losers(self) -> None:
        leader, *others = self._ranking()
        for other in others:
            if is_behind(self._expected_errors(other), self._expected_errors(leader)):
                other.eliminate()

    def _expected_errors(self, candidate: Candidate) -> np.ndarray:
        """Its errors on the sample, scaled to the mean that is expected after training."""
        errors = candidate.errors
        scaled: np.ndarray = errors * self._costs.expected_error(candidate)
        return scaled / max(float(errors.mean()), 1e-9)

    def _has_time(self, seconds: float) -> bool:
        if self._deadline.seconds_used() + seconds <= self._ends_at:
            return True
        return self._costs.can_spare(seconds, self._ranking()[0].image_seconds)

    def _may_win(self, profile: Profile, image: ImageSeconds) -> bool:
        """Whether a backbone of this speed could beat the leader, at best."""
        if not self._candidates:
            return True
        costs = self._costs
        leader = self._ranking()[0]
        if costs.seconds_missing(leader.image_seconds) > 0 > costs.seconds_missing(image):
            return True  # the run would be refused without it
        # One that could not be measured on more images would only take the time of those that can.
        if not self._has_time(image.forward * self._doubled_count()):
            return False
        best_case = _BEST_CASE_IF_BROAD if profile.is_broad or not profile.cost else _BEST_CASE
        error = costs.error_after_training(best_case * leader.errors.mean(), 0, image)
        return error < costs.expected_error(leader)

    def _guess_seconds(self, profile: Profile, size: int | None) -> ImageSeconds:
        """From the same backbone at another size, or else from the nearest one in cost."""
        pixels = area(size or self._config.data.image_size or profile.size)
        if profile in self._pixel_seconds:
            return self._pixel_seconds[profile].times(pixels)
        timed = [other for other in self._pixel_seconds if other.cost]
        if not (timed and profile.cost):
            return ImageSeconds(1e-9, 1e-9)  # so that it gets timed
        nearest = min(timed, key=lambda other: abs(math.log(other.cost / profile.cost)))
        return self._pixel_seconds[nearest].times(pixels * profile.cost / nearest.cost)

    def _nearest_size(self, wanted: int) -> int:
        return min(self._sizes, key=lambda size: abs(size - wanted))

    def _first_size(self, profile: Profile) -> int | None:
        """The profile's, or the next smaller if most of the images would not get through.

        Smaller still, a costly backbone does no better than a cheap one at full size.
        """
        if not self._sizes:
            return None
        on_cpu = self._world.device.type == "cpu"
        size = self._nearest_size(profile.size if on_cpu else PRETRAINED_SIZE)
        if self._costs.passes(self._guess_seconds(profile, size)) > _MIN_PASSES_AT_FIRST_SIZE:
            return size
        return max((smaller for smaller in self._sizes if smaller < size), default=size)

    def _enter(self, entry: Entry, size: int | None, built: Backbone | None = None) -> bool:
        """Measure a candidate, unless it is too slow to win. `built` is it at another size."""
        if not self._may_win(entry.profile, self._guess_seconds(entry.profile, size)):
            return False
        try:
            with self._deadline.paused():
                download_weights(entry.model)
            if size:
                patch = entry.profile.patch or self._find_patch_side(entry.model)
                entry = Entry(entry.model, entry.profile._replace(patch=patch))
                size = max(1, round(size / patch)) * patch
            candidate = self._time_candidate(entry, size, built)
            if size and not built:
                smaller = self._first_size(entry.profile)
                if smaller and smaller < 0.9 * size:  # it is slower than guessed
                    return self._enter(entry, smaller, candidate.backbone)
            if not self._may_win(entry.profile, candidate.image_seconds):
                return False
            candidate.measure(self._task, self._count)
        except (UserError, torch.OutOfMemoryError) as error:
            name = f"{entry.profile.name} at {size} px" if size else entry.profile.name
            self.warnings.append(f"The search left out {name}. {first_line(error)}")
            return False

        if not self._candidates:
            self._deadline.rates.decode += self._embedder_seconds(entry.profile) / self._world.size
        self._candidates.append(candidate)
        self._drop_losers()
        return True

    def _find_patch_side(self, model: ModelConfig) -> int:
        config = self._config.with_values({"model": model})
        return patch_side(new_backbone(config, self._source.classes, download=False))

    def _time_candidate(self, entry: Entry, size: int | None, built: Backbone | None) -> Candidate:
        if built and entry.profile.patch == 1 and entry.profile.cost:  # it takes any size as it is
            backbone = _with_preprocessing(built, image_size=size)
        else:
            backbone = self._build_with_widest_head(entry, size)
        if not self._count:
            self._draw_sample(backbone.preprocessing)
        if self._config.data.mean:
            backbone = _with_preprocessing(backbone, mean=self._sample.preprocessing.mean)
        if self._config.data.std:
            backbone = _with_preprocessing(backbone, std=self._sample.preprocessing.std)
        candidate = Candidate(entry, backbone, self._sample, self._world.device, self._precision)
        self._pixel_seconds[entry.profile] = candidate.image_seconds.times(1 / area(candidate.size))
        return candidate

    def _build_with_widest_head(self, entry: Entry, size: int | None) -> Backbone:
        model = entry.model
        config = self._config.with_values({"model": model})
        if size:
            config = config.with_values({"data.image_size": size})
        # Tokens know their positions already, and are too wide to take once for each grid cell.
        may_take_grid = model.head_type == "auto" and entry.profile.patch == 1 and not model.weights
        widest = "grid" if may_take_grid or model.head_type == "grid" else "depths"
        classes = self._source.classes
        with suppress(UserError):  # not every model takes that head
            return new_backbone(config.with_values({"model.head_type": widest}), classes)
        return new_backbone(config, classes)

    def _draw_sample(self, preprocessing: Preprocessing) -> None:
        """At the largest size, from which the others are resized."""
        source = replace(self._source, notes=[], warnings=[])  # the run will make its own
        if self._sizes:
            preprocessing = replace(preprocessing, image_size=self._sizes[-1])
        preprocessing = choose_preprocessing(source, preprocessing, self._config, World())
        if self._sizes:
            image_side = _longest_side(source, preprocessing)
            self._costs.full_size = min(PRETRAINED_SIZE, image_side)
            # Enlarging images past the pretrained size shows nothing new.
            max_size = max(PRETRAINED_SIZE, self._sizes[0], image_side)
            self._sizes = [size for size in self._sizes if size <= max_size]
            preprocessing = replace(preprocessing, image_size=self._sizes[-1])
        threads = decoding_threads(self._config.data.workers, self._world)
        self._sample = Sample(source, preprocessing, threads)
        self._sample.grow_to(FIRST_IMAGES)
        self._count = self._sample.count
        self._deadline.rates.decode = self._sample.decode_seconds / self._world.size

    def _embedder_seconds(self, timed: Profile) -> float:
        """What finding look-alikes adds to decoding an image, going by a backbone that is timed."""
        if not (timed.cost and self._config.data.group_look_alikes):
            return 0.0
        if decodes_lazily(self._source, self._config):
            return 0.0
        pixels = area(embedder_side(self._source, self._sample.preprocessing))
        return self._pixel_seconds[timed].score * pixels * _EMBEDDER_COST / timed.cost


def _model_named(name: str, base: ModelConfig) -> ModelConfig:
    """A name is timm's, unless it is a hub id under another owner or a folder."""
    is_timms = "/" not in name or name.startswith(("timm/", "hf-hub:"))
    return replace(base, library="timm" if is_timms else "huggingface", name=name)


def _workload(config: Config, source: Source) -> Workload:
    train, validation, test = np.bincount(source.splits, minlength=len(SPLITS)).tolist()
    if not validation:  # the run will hold some out
        validation = train * config.data.validation_fraction
        train -= validation
    return Workload(train, validation, test)


def _with_preprocessing(backbone: Backbone, **changes: Any) -> Backbone:
    return replace(backbone, preprocessing=replace(backbone.preprocessing, **changes))


def _longest_side(source: Source, preprocessing: Preprocessing) -> int:
    """Of a few images. A large JPEG's counts up to twice the size of `preprocessing`."""
    indices = source.fixed_sample(_IMAGES_FOR_FULL_SIZE)
    sizes = source.survey(indices, lambda content: examine(content, preprocessing).size)
    return max(map(max, sizes.values()), default=0)
