"""The plan's values that follow from the request and the images, or that a search measures."""

from collections.abc import Callable
from dataclasses import dataclass, field

from finetune_app.config import Config
from finetune_app.data.samples import Source
from finetune_app.models.backbone import Backbone
from finetune_app.run import prepare
from finetune_app.run.fold_search import Outcome, Values, search_both_sides
from finetune_app.runtime.budget import Budget
from finetune_app.runtime.hardware import choose_precision
from finetune_app.runtime.world import World
from finetune_app.search.candidate import FirstModel
from finetune_app.search.search import Search
from finetune_app.thaw.planner import Decision


@dataclass(frozen=True)
class Choices:
    values: Values
    rival: Values | None = None  # of a second model, which scores some of the folds
    decisions: list[Decision] = field(default_factory=list)


def choose(
    request: Config,
    source: Source,
    budget: Budget,
    world: World,
    keep: Callable[[FirstModel], None],
) -> Choices:
    """All ranks call it. `keep` is called on rank 0 alone."""
    precision = choose_precision(request.precision, world)
    implied = prepare.implied_values(request, source.classes)
    implied |= prepare.band_values(request, source, world)
    config = request.with_values(implied)
    if not config.needs_search:
        return Choices(implied | {"search.image_sizes": []})  # so the plan shows that none ran

    def build(candidate: Config, download: bool) -> Backbone:
        return prepare.new_backbone(candidate, source.classes, download)

    def search(images: Source, time: Budget) -> Outcome:
        # With folds each side has its own search, and neither sees all images.
        first = None if config.data.folds else keep
        own = Search(config, images, build, time, precision, world, first)
        return own.run(), own.values, own.warnings

    def completed(chosen: Values) -> Values:
        return implied | prepare.patch_values(request.with_values(chosen)) | chosen

    (decisions, values, warnings), rival = world.on_main(
        lambda: (
            search_both_sides(config, source, budget, search)
            if config.data.folds
            else (search(source, budget), None)
        )
    )
    source.warnings.extend(warnings)
    return Choices(completed(values), rival and completed(rival), decisions)
