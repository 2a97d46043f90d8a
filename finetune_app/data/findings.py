"""The data check's warnings about a data set that can train, but may mislead."""

import numpy as np

from finetune_app.data.preprocessing import Preprocessing
from finetune_app.data.samples import NUMBERS, SPLITS, TRAIN, VALIDATION, Source
from finetune_app.data.store import Checks
from finetune_app.runtime.errors import listing

Splits = dict[str, np.ndarray]

_MOST_NAMED = 20
_MUCH_CROPPED = 0.5


def absent_classes(source: Source, splits: Splits) -> list[str]:
    warnings = []
    for split, effect in {TRAIN: "cannot be learned", VALIDATION: "are not measured"}.items():
        counts = source.counts(splits[split])
        absent = [source.classes[at] for at in np.flatnonzero(counts == 0).tolist()]
        if absent and source.label_kind != NUMBERS:
            more = f" and {len(absent) - _MOST_NAMED} more" if len(absent) > _MOST_NAMED else ""
            names = ", ".join(absent[:_MOST_NAMED])
            warnings.append(f"Classes with no {split} images {effect}: {names}{more}.")
    return warnings


def crossing_groups(source: Source, splits: Splits) -> list[str]:
    if not source.groups:
        return []
    inside = np.zeros((len(source.groups.values), len(SPLITS)), bool)
    for code, split in enumerate(SPLITS):
        inside[source.groups.codes[splits[split]], code] = True
    crossing = [
        f"{source.groups.values[group]} ({' and '.join(np.compress(inside[group], SPLITS))})"
        for group in np.flatnonzero(inside.sum(1) > 1).tolist()
    ]
    problem = f"{len(crossing)} group(s) cross the given split, which flatters the scores:"
    return [problem + listing(crossing)] if crossing else []


def twins(source: Source, splits: Splits, checks: Checks) -> list[str]:
    order = np.concatenate([splits[split] for split in SPLITS])
    split_of = np.repeat(SPLITS, [len(splits[split]) for split in SPLITS])
    _, firsts, inverse = np.unique(checks.pixel_digests[order], True, True)
    across_splits: list[str] = []
    across_labels: list[str] = []
    for at in np.flatnonzero(firsts[inverse] != np.arange(len(order))).tolist():
        pair = firsts[inverse[at]], at
        names = [source.name(order[place]) for place in pair]
        for found, values in (
            (across_splits, [split_of[place] for place in pair]),
            (across_labels, [source.label(order[place]) for place in pair]),
        ):
            if values[0] != values[1]:
                found.append(f"{names[0]} ({values[0]}) = {names[1]} ({values[1]})")
    findings = {
        "identical image(s) in two splits, which flatters the scores": across_splits,
        "identical image(s) with conflicting labels": across_labels,
    }
    return [f"{len(pairs)} {what}:{listing(pairs)}" for what, pairs in findings.items() if pairs]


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
