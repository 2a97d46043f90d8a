"""The data check's warnings about a data set that can train, but may mislead."""

from itertools import compress
from typing import Any

import numpy as np

from finetune_app.data.preprocessing import Preprocessing
from finetune_app.data.samples import TRAIN, VALIDATION, Source
from finetune_app.data.split import Splits
from finetune_app.data.store import Checks
from finetune_app.runtime.errors import listing

_MOST_NAMED = 20
_MUCH_CROPPED = 0.5


def absent_classes(source: Source, splits: Splits) -> list[str]:
    warnings = []
    for split, effect in {TRAIN: "cannot be learned", VALIDATION: "are not measured"}.items():
        absent = source.labels.counts(splits[split]) == 0
        warnings += _about_classes(f"Classes with no {split} images {effect}", source, absent)
    return warnings


def classes_in_one_fold(source: Source, folds: np.ndarray) -> list[str]:
    spread = sum(source.labels.counts(folds == n + 1) > 0 for n in range(folds.max()))
    problem = "Classes that lie in one fold are scored by a model that has not learned them"
    return _about_classes(problem, source, spread == 1)


def _about_classes(problem: str, source: Source, which: Any) -> list[str]:
    names = list(compress(source.classes, which))
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return [f"{problem}: {', '.join(names[:_MOST_NAMED])}{more}."] if names else []


def not_scored(
    source: Source, left_out: Splits, train: np.ndarray, families: np.ndarray
) -> list[str]:
    trained = dict(zip(families[train].tolist(), train.tolist(), strict=True))
    why = "a copy, or of the group," if source.groups else "a copy"
    return [
        f"{len(rows)} {split} image(s) are left out of the score, as each is {why} of a training "
        "image:"
        + listing(f"{source.name(i)} ({source.name(trained[families[i]])})" for i in rows.tolist())
        for split, rows in left_out.items()
        if len(rows)
    ]


def conflicting_labels(source: Source, usable: np.ndarray, checks: Checks) -> list[str]:
    _, firsts, inverse = np.unique(checks.pixel_digests[usable], True, True)
    pairs = np.stack([usable[firsts[inverse]], usable], 1)
    conflicts = [
        " = ".join(f"{source.name(i)} ({source.label(i)})" for i in pair)
        for pair in pairs[pairs[:, 0] != pairs[:, 1]].tolist()
        if source.label(pair[0]) != source.label(pair[1])
    ]
    problem = f"{len(conflicts)} identical image(s) with conflicting labels:"
    return [problem + listing(conflicts)] if conflicts else []


def lost_signal(
    source: Source, usable: np.ndarray, checks: Checks, preprocessing: Preprocessing
) -> list[str]:
    """What the sample that chose the preprocessing may have missed."""
    warnings = []
    sizes = np.stack([checks.widths[usable], checks.heights[usable]], 1)
    distinct, inverse = np.unique(sizes, axis=0, return_inverse=True)
    kept = np.array([preprocessing.kept_share(*size) for size in distinct.tolist()])
    if len(cropped := usable[kept[inverse.ravel()] < _MUCH_CROPPED]):
        warnings.append(
            f"The crop hides over half of {len(cropped)} image(s), such as "
            f"{source.name(cropped[0])}. data.fit=squash or data.fit=pad shows all of each."
        )
    deep = usable[checks.are_deep[usable] != 0]
    if 0 < 2 * len(deep) < len(usable):
        warnings.append(
            f"{len(deep)} image(s) have over 8 bits and the rest do not, such as "
            f"{source.name(deep[0])}. Check that data.value_range makes them look alike."
        )
    return warnings
