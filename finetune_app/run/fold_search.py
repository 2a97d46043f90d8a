"""The search of a run with folds, in which no fold's labels choose the model that scores it.

The folds are put on two sides, and each side is searched alone. The larger side's choice ships,
and scores the smaller side's folds. The smaller side's choice, the rival, scores the others.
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

Values = dict[str, Any]
# A search's decisions, its values for the plan, and its warnings.
Outcome = tuple[list[Decision], Values, list[str]]


def larger_side(count: int) -> range:
    return range(1, (count + 1) // 2 + 1)


def search_both_sides(
    request: Config, source: Source, budget: Budget, search: Callable[[Source, Budget], Outcome]
) -> tuple[Outcome, Values | None]:
    """The outcome for the shipped model, and the rival's values if they differ."""
    count = request.data.folds or 0
    folds, source, used = (
        first_deal(source, count, request.seed),
        pooled(source),
        budget.seconds_used(),
    )

    def search_side(hidden: np.ndarray) -> Outcome:
        # A search plans for the validation images too, but reads only the training images.
        splits = source.splits.copy()
        splits[hidden & (folds > 0)] = SPLITS.index(VALIDATION)
        # Half of the time, as each side's choice may have to pass over all images.
        now, minutes = time.time(), budget.minutes and budget.minutes / 2
        half = replace(budget, minutes=minutes, started=now, used_before=used / 2)
        try:
            return search(replace(source, splits=splits), half)
        except UserError as error:
            raise UserError(
                f"{error}\nWith data.folds, the search runs on each half of the images, and plans "
                "for half of any run.minutes."
            ) from error
        finally:
            budget.started += half.started - now  # its downloads

    is_larger = np.isin(folds, larger_side(count))
    decisions, values, warnings = search_side(~is_larger)
    (choice, *_), rival, more = search_side(is_larger)
    if shares := [own["data.fraction"] for own in (values, rival) if "data.fraction" in own]:
        values["data.fraction"] = rival["data.fraction"] = min(shares)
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
