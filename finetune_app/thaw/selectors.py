"""Turn the words in a phase's `thaw` and `freeze` lists into parameter names."""

import math
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from finetune_app.config import PhaseConfig
from finetune_app.models.names import ADAPTER, select
from finetune_app.models.stages import Stage
from finetune_app.runtime.errors import UserError

_SHARE = re.compile(r"(top|bottom):(\d+(?:\.\d+)?)%")
_LORA = re.compile(r"lora(?::(.+))?")


def names_adapters(phases: Iterable[PhaseConfig]) -> bool:
    """Whether a schedule thaws LoRA adapters, so that the model needs them."""
    return any(_LORA.fullmatch(selector) for phase in phases for selector in phase.thaw)


def select_parameters(selectors: Iterable[str], stages: Sequence[Stage]) -> set[str]:
    """A selector is `all`, a stage, a share of the body such as `top:25%`, or a name pattern.

    These mean base weights. `lora:` before any of them means the adapters there instead.
    """
    base = {name for stage in stages for name in stage.base}
    adapters = {name for stage in stages for name in stage.adapters}
    fixed = {name for stage in stages for name in stage.fixed}
    chosen: set[str] = set()
    for selector in selectors:
        if selector in base:  # a schedule file lists thousands of these
            chosen.add(selector)
        elif lora := _LORA.fullmatch(selector):
            found = _within(lora[1] or "all", stages) & adapters
            if not found:
                raise UserError(f"'{selector}' names no adapter. See model.lora.layers.")
            chosen |= found
        else:
            found = _within(selector, stages)
            chosen |= found & (base | adapters if ADAPTER in selector else base)
            # Only a pattern for the parameter's own name overrules the model.
            chosen |= {name for name in found & fixed if fnmatchcase(name, selector)}
    return chosen


def _within(selector: str, stages: Sequence[Stage]) -> set[str]:
    named = {stage.name: [stage] for stage in stages} | {"all": list(stages)}
    if found := named.get(selector) or _share(selector, stages):
        return {name for stage in found for name in stage.parameters}
    return select((name for stage in stages for name in stage.parameters), [selector], hints=named)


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
    described = []
    for stage in stages:
        if inside := chosen.intersection(stage.parameters):
            mark = "" if inside >= stage.base else " (part)"
            described.append(stage.name + (" (lora)" if inside <= stage.adapters else mark))
    return described
