"""Choose a backbone and an image size, by comparing frozen candidates on a sample of the images.

Among those whose pass over the images fits the time, the lowest error wins. The sample grows while
the best are in doubt. The rules in rules.py then make the plan.
"""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from finetune_app.auto.candidate import Candidate, Entry, Profile, area, is_behind, patch_side
from finetune_app.auto.context import PRETRAINED_SIZE, Choice, Costs, SearchContext
from finetune_app.auto.patch_trial import choose_patch_head, only_patches_can_win
from finetune_app.auto.rules import RULES
from finetune_app.auto.sample import Sample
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
from finetune_app.tasks.clusters import clusters_of
from finetune_app.tasks.registry import create_task
from finetune_app.tasks.ridge import standardised
from finetune_app.training.head_fit import sample_positions
from finetune_app.training.planner import Decision
from finetune_app.training.trunk_cache import KnownFeatures

_MOBILENET = "timm/mobilenetv3_large_100.ra_in1k"
_CONVNEXT = "timm/convnext_tiny.fb_in22k_ft_in1k"
_RESNET = "timm/resnet18.a1_in1k"
_DINOV2_BASE = "facebook/dinov2-base"
_DINOV2 = "facebook/dinov2-small"
_SIGLIP = "google/siglip-base-patch16-224"
# The backbones of `model=auto`, in the order of trying: the best cheap network, which fits any
# budget, and then by how often each has won.
_PROFILES = (
    Profile(_MOBILENET, size=224, cost=1, patch=1),
    Profile(_CONVNEXT, size=160, cost=9, patch=1),
    Profile(_DINOV2, size=160, cost=11, patch=14),
    Profile(_RESNET, size=224, cost=3, patch=1, follows=_MOBILENET),
    Profile(_DINOV2_BASE, size=160, cost=38, patch=14, follows=_DINOV2),
    Profile(_SIGLIP, size=224, cost=33, patch=16, follows=_DINOV2),
    Profile("timm/efficientnet_b0.ra_in1k", size=224, cost=2, patch=1, follows=_MOBILENET),
)
# On a GPU the cheap network is ResNet-18. The mobile ones have more layers for the host to queue,
# and cuDNN takes 9 s to compile MobileNetV3's kernels for a thaw.
_ORDER_ON_GPU = (_RESNET, _CONVNEXT, _DINOV2, _DINOV2_BASE, _SIGLIP, _MOBILENET)
_SIZE_WITHOUT_PROFILE = 160  # as for the costly ones above, since it may be one
# Small images are enlarged to this at first, as pretrained features fade below half their size.
_MIN_FIRST_SIZE = 128
# Smaller still, a costly backbone does no better than a cheap one at its full size.
_MIN_SIZE_TO_FIT = 96
_SAME_SIZE = 0.9  # a side that is this share of another loses nothing that matters
# Errors this close are a tie. The quicker candidate wins it, as it leaves more time to thaw.
_TIE_STANDARD_ERRORS = 1
_EMBEDDER_COST = 0.5  # of the network that finds look-alikes. See `Profile.cost`
_TYPICAL_FEATURES = 1400  # of these backbones under a `depths` head, for the time of a fit
_IMAGES_FOR_FULL_SIZE = 8  # one camera makes most images of a set


class SearchResult(NamedTuple):
    values: dict[str, Any]  # for the plan, by their dotted keys
    decisions: list[Decision]
    warnings: list[str]
    features: KnownFeatures | None = None  # the winner's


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
    context = search.run()
    choices = [choice for rule in RULES if (choice := rule(context))]
    values: dict[str, Any] = {}
    for choice in choices:
        values |= choice.values
    decisions = [choice.decision for choice in choices]
    features = None if context.patch_choice else context.leader.known_features()
    return SearchResult(values, decisions, search.warnings, features)


def entries(config: Config, on_gpu: bool = False) -> list[Entry]:
    """The models to try, in that order."""
    profiles = {profile.name: profile for profile in _PROFILES}
    models = [config.model]
    if config.model.name == "auto":
        names = config.search.models or (_ORDER_ON_GPU if on_gpu else profiles)
        models = [_model_named(name, config.model) for name in names]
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
        fitted = train_targets[sample_positions(len(train_targets))]
        deadline.rates.fit = self._task.seconds_to_fit(fitted, _TYPICAL_FEATURES)

        self._sizes = [] if config.data.image_size else sorted(config.search.image_sizes)
        self._image_side = PRETRAINED_SIZE  # the longer one of the images, once that is known
        self._tried_sizes: set[tuple[str, int]] = set()  # with the model's name
        self._candidates: list[Candidate] = []
        # The seconds for a pixel, also of the backbones that proved too slow.
        self._pixel_seconds: dict[Profile, ImageSeconds] = {}
        self._sample: Sample | None = None  # drawn for the first backbone that can be built
        self.warnings: list[str] = []

    def run(self) -> SearchContext:
        has_tried_patches = False
        for entry in entries(self._config, on_gpu=self._world.device.type != "cpu"):
            if self._relative_has_lost(entry.profile):
                continue
            entered = self._enter(entry, self._first_size(entry.profile))
            if entered and len(self._candidates) == 1 and only_patches_can_win(self._context()):
                if patch_choice := choose_patch_head(self._context()):
                    return self._context(patch_choice)
                has_tried_patches = True
        if not self._candidates:
            raise UserError(f"No candidate can be used:{listing(self.warnings)}")

        if not has_tried_patches and (patch_choice := choose_patch_head(self._context())):
            return self._context(patch_choice)
        while self._try_another_size() or self._double_the_sample():
            pass
        return self._context()

    def _context(self, patch_choice: Choice | None = None) -> SearchContext:
        return SearchContext(
            request=self._request,
            config=self._config,
            source=self._source,
            task=self._task,
            precision=self._precision,
            world=self._world,
            costs=self._costs,
            leader=self._leader(),
            candidates=self._candidates,
            patch_choice=patch_choice,
        )

    # The rule

    def _leader(self) -> Candidate:
        contenders = self._contenders()
        best = contenders[0]
        tied = [best]
        for other in contenders[1:]:
            is_shrunk = area(other.size) ** 0.5 < self._least_full_size(other.entry.profile)
            if not (is_shrunk or is_behind(other.errors, best.errors, _TIE_STANDARD_ERRORS)):
                tied.append(other)
        return min(tied, key=lambda candidate: candidate.image_seconds.forward)

    def _contenders(self) -> list[Candidate]:
        """Those in the running that fit the time, from the lowest error. Or else the quickest."""
        running = self._running()
        fitting = [c for c in running if self._costs.fits(c.image_seconds)]
        quickest = min(running, key=lambda candidate: candidate.image_seconds.forward)
        return sorted(fitting, key=lambda candidate: candidate.error) or [quickest]

    def _running(self) -> list[Candidate]:
        return [candidate for candidate in self._candidates if candidate.is_running]

    def _measure(self, candidates: list[Candidate]) -> None:
        """All on the same clusters, which follow from all their features and so favour none."""
        sample = candidates[0].sample
        features = [standardised(candidate.features(sample.train))[0] for candidate in candidates]
        sample.clusters = clusters_of(torch.cat(features, 1), sample.targets, sample.groups)
        for candidate in candidates:
            candidate.measure(self._task)

    def _drop_losers(self) -> None:
        """The quickest stays, in case the time runs short for the others."""
        best = self._contenders()[0]
        running = self._running()
        quickest = min(running, key=lambda candidate: candidate.image_seconds.forward)
        for candidate in running:
            if candidate is not quickest and is_behind(candidate.errors, best.errors):
                candidate.eliminate()

    # What to measure next

    def _relative_has_lost(self, profile: Profile) -> bool:
        relatives = [c for c in self._candidates if c.entry.profile.name == profile.follows]
        return bool(relatives) and not set(relatives) & set(self._in_doubt())

    def _in_doubt(self) -> list[Candidate]:
        """The best contender, and those that are not clearly behind it."""
        contenders = self._contenders()
        return [c for c in contenders if not is_behind(c.errors, contenders[0].errors)]

    def _try_another_size(self) -> bool:
        """Enter the leader at the next larger size, or at the next smaller that loses no detail."""
        if not self._sizes:
            return False
        leader = self._leader()
        profile = leader.entry.profile
        nearest = self._nearest_size(leader.size)
        self._tried_sizes.add((leader.name, nearest))
        larger = [size for size in self._sizes if size > nearest]
        smaller = [size for size in self._sizes if self._least_full_size(profile) <= size < nearest]
        for size in larger[:1] + smaller[-1:]:
            if (leader.name, size) in self._tried_sizes:
                continue
            self._tried_sizes.add((leader.name, size))
            fits_whole = self._costs.passes(self._guess_seconds(profile, size)) >= 1
            if fits_whole and self._enter(leader.entry, size, leader.backbone):
                return True
        return False

    def _double_the_sample(self) -> bool:
        """For as many of the candidates in doubt as the time allows, if that is two or more."""
        sample = self._candidates[0].sample
        leader = self._leader()
        kept: list[Candidate] = []
        seconds = len(sample) * sample.decode_seconds
        for candidate in [leader, *(c for c in self._in_doubt() if c is not leader)]:
            seconds += self._seconds_to_measure(candidate.image_seconds)
            if not self._has_time(seconds):
                break
            kept.append(candidate)
        if len(kept) < 2 or not sample.can_grow:
            return False

        for candidate in self._running():
            if candidate not in kept:
                candidate.eliminate()
        sample.grow_to(2 * len(sample.train))
        self._measure(kept)
        self._drop_losers()
        return True

    # Time

    def _is_affordable(self, image: ImageSeconds) -> bool:
        """Whether there is time to measure a backbone of this speed, and then to use it."""
        if not self._candidates:
            return True
        leader = self._leader().image_seconds
        if not self._costs.fits(leader) and image.forward < leader.forward:
            return True  # the run may be refused without it
        return self._costs.fits(image) and self._has_time(self._seconds_to_measure(image))

    def _seconds_to_measure(self, image: ImageSeconds) -> float:
        assert self._sample
        return len(self._sample) * (image.forward + self._sample.decode_seconds)

    def _has_time(self, seconds: float) -> bool:
        if self._deadline.seconds_used() + seconds <= self._ends_at:
            return True
        return self._costs.can_spare(seconds, self._leader().image_seconds)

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

    # Sizes

    def _nearest_size(self, wanted: int) -> int:
        return min(self._sizes, key=lambda size: abs(size - wanted))

    def _least_full_size(self, profile: Profile) -> float:
        """Below this, the backbone sees less than both it and the images have."""
        return _SAME_SIZE * min(profile.size, self._image_side)

    def _first_size(self, profile: Profile) -> int | None:
        """That of the backbone or of the images, whichever is smaller, or the next that fits."""
        if not self._sizes:
            return None
        usual = profile.size if self._world.device.type == "cpu" else PRETRAINED_SIZE
        wanted = self._nearest_size(min(usual, max(self._image_side, _MIN_FIRST_SIZE)))
        sizes = [size for size in self._sizes if _MIN_SIZE_TO_FIT <= size < wanted] + [wanted]
        fitting = [size for size in sizes if self._costs.fits(self._guess_seconds(profile, size))]
        return max(fitting, default=sizes[0])

    # Building a candidate

    def _enter(self, entry: Entry, size: int | None, built: Backbone | None = None) -> bool:
        """Measure a candidate, unless it is too slow. `built` is it at another size."""
        if not self._is_affordable(self._guess_seconds(entry.profile, size)):
            return False
        try:
            with self._deadline.paused():
                download_weights(entry.model)
            if size and not entry.profile.patch:
                patch = self._find_patch_side(entry.model)
                entry = Entry(entry.model, entry.profile._replace(patch=patch))
            candidate = self._time_candidate(entry, size, built)
            if size and not built:  # its speed and the images' size were only guessed
                better_size = self._first_size(entry.profile)
                if better_size and better_size < size:
                    return self._enter(entry, better_size, candidate.backbone)
            if not self._is_affordable(candidate.image_seconds):
                return False
            self._measure([*self._running(), candidate])
        except (UserError, torch.OutOfMemoryError) as error:
            name = f"{entry.profile.name} at {size} px" if size else entry.profile.name
            self.warnings.append(f"The search left out {name}. {first_line(error)}")
            return False

        if not self._candidates:
            self._deadline.rates.decode += self._embedder_seconds(candidate) / self._world.size
        self._candidates.append(candidate)
        self._drop_losers()
        return True

    def _find_patch_side(self, model: ModelConfig) -> int:
        config = self._config.with_values({"model": model})
        return patch_side(new_backbone(config, self._source.classes, download=False))

    def _time_candidate(self, entry: Entry, size: int | None, built: Backbone | None) -> Candidate:
        if size and entry.profile.patch:
            size = max(1, round(size / entry.profile.patch)) * entry.profile.patch
        takes_any_size = entry.profile.patch == 1 and entry.profile.cost
        if built and size and takes_any_size:
            backbone = replace(built, preprocessing=replace(built.preprocessing, image_size=size))
        else:
            backbone = self._build_with_widest_head(entry, size)
        if self._sample is None:
            self._sample = self._draw_sample(backbone.preprocessing)
        backbone = replace(backbone, preprocessing=self._as_in_a_run(backbone.preprocessing))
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

    def _draw_sample(self, expected: Preprocessing) -> Sample:
        source = replace(self._source, notes=[], warnings=[])  # the run will make its own
        preprocessing = choose_preprocessing(source, expected, self._config, World())
        if self._sizes:
            largest = replace(preprocessing, image_size=self._sizes[-1])
            self._image_side = _longest_side(source, largest)
            # Enlarging images past the pretrained size shows nothing new.
            max_size = max(PRETRAINED_SIZE, self._sizes[0], self._image_side)
            self._sizes = [size for size in self._sizes if size <= max_size]
        threads = decoding_threads(self._config.data.workers, self._world)
        sample = Sample(source, preprocessing, threads)
        self._deadline.rates.decode = sample.decode_seconds / self._world.size
        return sample

    def _as_in_a_run(self, expected: Preprocessing) -> Preprocessing:
        """What the images have settled is as for the first backbone, and the rest is this one's."""
        assert self._sample
        chosen = self._sample.preprocessing
        data = self._config.data
        has_bands = chosen.channels != 3  # whose normalisation follows from the data
        return replace(
            chosen,
            image_size=expected.image_size,
            interpolation=expected.interpolation,
            crop_pct=expected.crop_pct if chosen.fit == "crop" else chosen.crop_pct,
            mean=chosen.mean if data.mean or has_bands else expected.mean,
            std=chosen.std if data.std or has_bands else expected.std,
        )

    def _embedder_seconds(self, timed: Candidate) -> float:
        """What finding look-alikes adds to decoding an image, going by a backbone that is timed."""
        profile = timed.entry.profile
        if not (profile.cost and self._config.data.group_look_alikes):
            return 0.0
        if decodes_lazily(self._source, self._config):
            return 0.0
        pixels = area(embedder_side(self._source, timed.preprocessing))
        return self._pixel_seconds[profile].score * pixels * _EMBEDDER_COST / profile.cost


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


def _longest_side(source: Source, preprocessing: Preprocessing) -> int:
    """Of a few images. A large JPEG's counts up to twice the size of `preprocessing`."""
    indices = source.fixed_sample(_IMAGES_FOR_FULL_SIZE)
    sizes = source.survey(indices, lambda content: examine(content, preprocessing).size)
    return max(map(max, sizes.values()), default=0)
