"""The plan's values that follow from the request and the images, or that a search measures."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from finetune_app.auto.candidate import FirstModel
from finetune_app.auto.search import Search
from finetune_app.core.config import Config
from finetune_app.core.deadline import Budget
from finetune_app.core.hardware import choose_precision
from finetune_app.core.world import World
from finetune_app.data.samples import Source
from finetune_app.data.split import pooled
from finetune_app.models.backbone import Backbone
from finetune_app.run import prepare
from finetune_app.train.planner import Decision

Values = dict[str, Any]


@dataclass(frozen=True)
class Choices:
    values: Values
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

    def search() -> tuple[list[Decision], Values, list[str]]:
        images = pooled(source) if config.data.folds else source
        found = Search(config, images, build, budget, precision, world, keep)
        return found.run(), found.values, found.warnings

    decisions, values, warnings = world.on_main(search)
    source.warnings.extend(warnings)
    return Choices(implied | prepare.patch_values(request.with_values(values)) | values, decisions)
