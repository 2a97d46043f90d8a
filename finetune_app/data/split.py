"""Keep the source's splits, and make a validation split where it has none."""

import numpy as np

from finetune_app.data.copies import joined
from finetune_app.data.labels.kind import Labels
from finetune_app.data.samples import SPLITS, TEST, TRAIN, VALIDATION, Source
from finetune_app.runtime.errors import UserError

_MOST_TRIES = 200
# Tries times the cells of the targets, so that a large set is not split hundreds of times.
_EFFORT = 3_000_000

Splits = dict[str, np.ndarray]


def assign_splits(
    source: Source, usable: np.ndarray, families: np.ndarray, fraction: float, seed: int
) -> Splits:
    """Each split's image numbers. Images with one number in `families` stay on one side.

    A held-out image is left out if its family has an image among those given for training.
    """
    members = {split: usable[source.splits[usable] == code] for code, split in enumerate(SPLITS)}
    train = members[TRAIN]
    for split in (VALIDATION, TEST):
        members[split] = members[split][~np.isin(families[members[split]], families[train])]
    if len(members[VALIDATION]) or not fraction:
        return members
    return members | hold_out(source, train, families, fraction, seed)


def hold_out(
    source: Source, train: np.ndarray, families: np.ndarray, fraction: float, seed: int
) -> Splits:
    """Divide these images into a training and a validation split."""
    labels, families = source.labels.take(train), families[train]
    if labels.targets.ndim == 1 and not source.groups:
        held_out = _hold_out_by_class(labels.targets, families, fraction, seed)
        lack = "No class has two different images"
    else:
        held_out = _hold_out_groups(labels, joined(families), fraction, seed)
        lack = f"All training images are {'in one group' if source.groups else 'the same'}"
    if not held_out.any():
        raise UserError(f"{lack}, so none is left for validation.")
    return {TRAIN: train[~held_out], VALIDATION: train[held_out]}


def _hold_out_by_class(
    labels: np.ndarray, copies: np.ndarray, fraction: float, seed: int
) -> np.ndarray:
    """Stratified, with copies kept together and at least one image of a class on each side.

    scikit-learn's stratified splitters refuse a class of one image.
    """
    firsts = np.sort(np.unique(copies, return_index=True)[1])
    firsts = firsts[np.argsort(labels[firsts], kind="stable")]
    random, chosen = np.random.default_rng(seed), []
    for images in np.split(copies[firsts], np.flatnonzero(np.diff(labels[firsts])) + 1):
        count = min(max(1, round(fraction * len(images))), len(images) - 1)
        chosen.append(random.permutation(images)[:count])
    return np.isin(copies, np.concatenate(chosen))


def _hold_out_groups(labels: Labels, groups: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Of many random splits by group, the one nearest to the fraction in every class."""
    from sklearn.model_selection import GroupShuffleSplit

    held_out, count = np.zeros(len(groups), bool), int(groups.max(initial=0)) + 1
    if count < 2:
        return held_out
    # A column with gaps needs its known cells on both sides.
    known = ~np.isnan(labels.targets.reshape(len(groups), -1))
    known = known[:, ~known.all(0)]
    targets = labels.targets if labels.has_classes else labels.strata

    def counts(rows: np.ndarray) -> np.ndarray:
        if targets.ndim > 1:
            return np.append((targets[rows] > 0).sum(0), known[rows].sum(0))
        found = np.bincount(targets[rows], minlength=int(targets.max()) + 1)
        return np.append(found, known[rows].sum(0))

    totals = counts(np.arange(len(groups)))

    def flaws(rows: np.ndarray) -> tuple[int, float]:
        """Classes that are left with nothing to learn from weigh most."""
        shares = counts(rows)[totals > 0] / totals[totals > 0]
        unevenness = np.abs(shares - fraction).mean() + (shares == 0).mean()
        return int((shares == 1).sum()), unevenness + abs(len(rows) / len(groups) - fraction)

    tries = min(max(1, _EFFORT // targets.size), _MOST_TRIES)
    size = min(max(1, round(fraction * count)), count - 1)
    splits = GroupShuffleSplit(tries, test_size=size, random_state=seed).split(
        groups, groups=groups
    )
    held_out[min((rows for _, rows in splits), key=flaws)] = True
    return held_out


def share_of(source: Source, members: np.ndarray, fraction: float) -> np.ndarray:
    """The same share of each class, but at least two images of it."""
    shuffled = np.random.default_rng(0).permutation(members)
    strata = source.strata[shuffled]
    order = np.argsort(strata, kind="stable")
    place = np.arange(len(order)) - np.searchsorted(strata[order], strata[order])
    kept = np.maximum(2, np.round(fraction * np.bincount(strata)))
    return np.sort(shuffled[order[place < kept[strata[order]]]])
