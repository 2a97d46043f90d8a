"""An image's answer with its novelty, and what is said of those that a model finds unfamiliar."""

from typing import Any

import numpy as np

from finetune_app.models.novelty import UNFAMILIAR_ABOVE, Novelty
from finetune_app.runtime import terminal
from finetune_app.tasks.task import Question, Scores, Task

# A batch is unusual from three times the usual share, where chance explains it this rarely.
_FAR_MORE, _CHANCE = 3, 0.001
_HANDED_OVER = (0.05, 0.1, 0.2, 0.3, 0.5)


class Answers:
    """Gives each image's fields, and counts the unfamiliar ones of a batch."""

    def __init__(self, task: Task, novelty: Novelty | None, question: Question) -> None:
        self._task, self._answer, self.novelty = task, task.answerer(question), novelty
        self.images = self.unfamiliar = 0

    def of(self, row: np.ndarray) -> dict[str, Any]:
        """For a row of `Predictor.logits_and_novelty`."""
        fields = self._answer(self._task.values(row[None, :-1])[0])
        if not self.novelty:
            return fields | {"novelty": None, "unfamiliar": None}
        share = round(float(row[-1]), 6)
        self.images += 1
        self.unfamiliar += share > UNFAMILIAR_ABOVE
        return fields | {"novelty": share, "unfamiliar": share > UNFAMILIAR_ABOVE}

    def warn_if_unusual(self) -> None:
        if not self.novelty:
            return
        # An ordinary image is equally likely to take each rank among the held-out ones.
        held_out = len(self.novelty.held_out)
        ranks = int((np.arange(held_out + 1) / held_out > UNFAMILIAR_ABOVE).sum())
        usual = ranks / (held_out + 1)
        if self.unfamiliar <= _FAR_MORE * usual * self.images:
            return
        from scipy.stats import betabinom  # slow to import

        if betabinom.sf(self.unfamiliar - 1, self.images, ranks, held_out + 1 - ranks) < _CHANCE:
            terminal.say(
                f"Warning: {self.unfamiliar:,} of {self.images:,} images "
                f"({self.unfamiliar / self.images:.0%}) are unfamiliar to the model, where about "
                f"{usual:.0%} is usual. Its scores and confidence may not hold for them.",
                stderr=True,
            )


def scores_by_familiarity(
    task: Task, table: np.ndarray, targets: np.ndarray, answers: list[dict[str, Any]]
) -> Scores:
    """`answers` has each image's `novelty`, `unfamiliar` and, for a class, `confidence`."""
    if answers[0]["novelty"] is None:
        return dict.fromkeys(("familiar", "unfamiliar", "hand_over"))

    def scores(rows: np.ndarray) -> Scores | None:
        return task.scores_of_part(table[rows], targets[rows]) if len(rows) else None

    # Once any go to a person, all the unfamiliar do. Then the least confident, or the most novel.
    sign, field = (-1, "confidence") if "confidence" in answers[0] else (1, "novelty")
    flagged, doubt = (np.array([a[key] for a in answers]) for key in ("unfamiliar", field))
    doubt = sign * doubt
    familiar = np.flatnonzero(~flagged)
    selections = [np.arange(len(answers))]
    for share in _HANDED_OVER if len(familiar) else ():
        most_kept = len(answers) - int(share * len(answers))
        limit = np.sort(doubt[familiar])[:most_kept][-1]
        kept = familiar[doubt[familiar] <= limit]  # with its ties, as a user's rule would
        if len(kept) < len(selections[-1]):
            selections.append(kept)
    curve = [
        {
            "share": round(1 - len(kept) / len(answers), 6),
            field: sign * float(doubt[kept].max()),
            **(scores(kept) or {}),
        }
        for kept in selections
    ]
    return {
        "familiar": scores(familiar),
        "unfamiliar": scores(np.flatnonzero(flagged)),
        "hand_over": curve,
    }
