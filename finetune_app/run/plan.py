"""The plan's values that follow from the request and the images, or that a search measures."""

from dataclasses import dataclass, field
from typing import Any

from finetune_app.auto.search import search_model
from finetune_app.core.config import Config
from finetune_app.core.deadline import Deadline
from finetune_app.core.hardware import choose_precision
from finetune_app.core.world import World
from finetune_app.data.samples import Source
from finetune_app.data.split import pooled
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
    budget: Deadline,
    world: World,
) -> Choices:
    """All ranks call it. `keep` is called on rank 0 alone."""
    precision = choose_precision(request.precision, world)
    implied = prepare.implied_values(request, source.classes)
    implied |= prepare.band_values(request, source, world)
    config = request.with_values(implied)
    if not config.needs_search:
        return Choices(implied | {"search.image_sizes": []})  # so the plan shows that none ran

    images = pooled(source) if config.data.folds else source
    values, decisions, warnings = world.on_main(
        lambda: search_model(config, images, budget, precision, world)
    )
    source.warnings.extend(warnings)
    return Choices(implied | prepare.patch_values(request.with_values(values)) | values, decisions)
