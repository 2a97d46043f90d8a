"""The search of a run with folds, in which no fold's labels choose the model that scores it.

The folds are put on two sides, and each side is searched alone. The larger side's choice ships,
and scores the smaller side's folds. The smaller side's choice, the rival, scores the others.
One search on all folds would be simpler, but its winner is in part just lucky on those images.
"""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from finetune_app.checkpoint.migrate import read_configs
from finetune_app.config import Config
from finetune_app.config.storing import write_config
from finetune_app.data.folds import first_deal, pooled
from finetune_app.data.samples import SPLITS, VALIDATION, Source
from finetune_app.runtime.budget import Budget
from finetune_app.runtime.errors import UserError
from finetune_app.runtime.run_folder import RunFolder
from finetune_app.thaw.planner import Decision

# No label decides these, so both sides share them, and they alone never cost a second model.
_LABEL_FREE = ("data.fraction", "data.batch_size", "augment.flip")

Values = dict[str, Any]
# A search's decisions, its values for the plan, and its warnings.
Outcome = tuple[list[Decision], Values, list[str]]


def larger_side(count: int) -> range:
    return range(1, (count + 1) // 2 + 1)


def search_both_sides(
    request: Config, source: Source, budget: Budget, search: Callable[[Source, Budget], Outcome]
) -> tuple[Outcome, Values | None]:
    """The outcome for the shipped model, and the rival's values if they differ."""
    count, source = request.data.folds or 0, pooled(source)
    folds, used = first_deal(source, count, request.seed), budget.seconds_used()
    # Time is kept for the other side's choice to pass over the folds. Test images pass only once.
    others = np.count_nonzero(folds) / (np.count_nonzero(folds) + len(folds))
    reserve = others * budget.seconds_left() if budget.minutes else 0.0

    def search_side(hidden: np.ndarray) -> Outcome:
        # A search plans for the validation images too, but reads only the training images.
        splits = source.splits.copy()
        splits[hidden & (folds > 0)] = SPLITS.index(VALIDATION)
        # Both start from the same time, or the second would choose a cheaper model for no reason.
        own = replace(budget, started=(now := time.time()), used_before=used, reserve=reserve)
        try:
            return search(replace(source, splits=splits), own)
        except UserError as error:
            raise UserError(
                f"{error}\nWith data.folds, two searches share the images and the time, so up to "
                "twice as much may be needed."
            ) from error
        finally:
            budget.started += own.started - now  # its downloads

    is_larger = np.isin(folds, larger_side(count))
    decisions, values, warnings = search_side(~is_larger)
    (choice, *_), rival, more = search_side(is_larger)
    if shares := [own["data.fraction"] for own in (values, rival) if "data.fraction" in own]:
        values["data.fraction"] = min(shares)
    rival = values | {key: own for key, own in rival.items() if key not in _LABEL_FREE}
    last = larger_side(count)[-1]
    reason = "A search that never saw their labels chose it, so that their score is not flattered."
    question = f"Which model scores fold{f's 1 to {last}' if last > 1 else ' 1'}?"
    decisions = [*decisions, replace(choice, question=question, reason=reason)]
    outcome = decisions, values, list(dict.fromkeys(warnings + more))
    return outcome, None if rival == values else rival


def store_rival(folder: RunFolder, request: Config, values: Values) -> None:
    write_config(folder.rival().request, request)
    write_config(folder.rival().config, request.with_values(values))


def stored_rival(folder: RunFolder) -> Values | None:
    return read_configs(folder.rival()).resolved() if folder.rival().config.exists() else None
