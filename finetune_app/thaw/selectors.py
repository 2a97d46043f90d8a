"""Turn the words in a phase's `thaw` and `freeze` lists into parameter names."""

import math
import re
from collections.abc import Iterable, Sequence

from finetune_app.models.names import select
from finetune_app.models.stages import Stage
from finetune_app.runtime.errors import UserError

_SHARE = re.compile(r"(top|bottom):(\d+(?:\.\d+)?)%")


def select_parameters(selectors: Iterable[str], stages: Sequence[Stage]) -> set[str]:
    """A selector is `all`, a stage, a share of the body such as `top:25%`, or a name pattern."""
    named = {stage.name: [stage] for stage in stages} | {"all": list(stages)}
    chosen: set[str] = set()
    patterns = []
    for selector in selectors:
        if found := named.get(selector) or _share(selector, stages):
            chosen.update(*(stage.parameters for stage in found))
        else:
            patterns.append(selector)
    every_name = (name for stage in stages for name in stage.parameters)
    return chosen | select(every_name, patterns, hints=named)


def _share(selector: str, stages: Sequence[Stage]) -> Sequence[Stage]:
    match = _SHARE.fullmatch(selector)
    if not match:
        return []
    percent = float(match[2])
    if not 0 < percent <= 100:
        raise UserError(f"'{selector}' needs a share above 0% and at most 100%.")
    body = stages[1:-1] or stages[:1]
    count = math.ceil(len(body) * percent / 100)
    return body[-count:] if match[1] == "top" else body[:count]


def describe(names: Iterable[str], stages: Sequence[Stage]) -> list[str]:
    """The stages that hold these parameters, marked where they hold others too."""
    chosen = set(names)
    return [
        stage.name if chosen >= stage.parameters.keys() else f"{stage.name} (part)"
        for stage in stages
        if not chosen.isdisjoint(stage.parameters)
    ]
