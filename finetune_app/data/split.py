"""Keep the source's splits, and make a validation split where it has none."""

import numpy as np

from finetune_app.data.samples import ONE, SEVERAL, SPLITS, TRAIN, VALIDATION, Source
from finetune_app.runtime.errors import UserError

_MOST_TRIES = 200
# Tries times the cells of the targets, so that a large set is not split hundreds of times.
_EFFORT = 3_000_000
_BANDS = 5


def assign_splits(
    source: Source, usable: np.ndarray, copies: np.ndarray, fraction: float, seed: int
) -> dict[str, np.ndarray]:
    """Each split's image numbers. Images with one number in `copies` are copies of one image."""
    members = {split: usable[source.splits[usable] == code] for code, split in enumerate(SPLITS)}
    if len(members[VALIDATION]):
        return members
    train = members[TRAIN]
    targets, copies = source.targets[train], copies[train]
    if source.groups:
        groups = _joined(source.groups.codes[train], copies)
        held_out = _hold_out_groups(source.label_kind, targets, groups, fraction, seed)
    elif source.label_kind == ONE:
        held_out = _hold_out_by_class(targets, copies, fraction, seed)
    else:
        held_out = _hold_out_groups(source.label_kind, targets, _joined(copies), fraction, seed)
    if not held_out.any():
        lack = "No class has two different images"
        if source.groups or source.label_kind != ONE:
            lack = f"All training images are {'in one group' if source.groups else 'the same'}"
        raise UserError(f"{lack}, so none is left for validation.")
    return members | {TRAIN: train[~held_out], VALIDATION: train[held_out]}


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


def _joined(*columns: np.ndarray) -> np.ndarray:
    """One group for the images that any column links, numbered in the order of the images."""
    from scipy.sparse import coo_array, csgraph

    count = len(columns[0])
    uniques = (np.unique(column, return_index=True, return_inverse=True) for column in columns)
    firsts = np.concatenate([first[inverse] for _, first, inverse in uniques])
    images = np.tile(np.arange(count), len(columns))
    links = coo_array((np.ones(len(firsts), bool), (images, firsts)), (count, count))
    groups: np.ndarray = csgraph.connected_components(links, directed=False)[1]
    return groups


def _hold_out_groups(
    kind: str, targets: np.ndarray, groups: np.ndarray, fraction: float, seed: int
) -> np.ndarray:
    """Of many random splits by group, the one nearest to the fraction in every class."""
    from sklearn.model_selection import GroupShuffleSplit

    held_out, count = np.zeros(len(groups), bool), int(groups.max(initial=0)) + 1
    if count < 2:
        return held_out
    if targets.ndim == 2 and kind != SEVERAL:  # measurements count by bands of the first one
        edges = np.quantile(targets[:, 0], np.arange(1, _BANDS) / _BANDS)
        targets = np.searchsorted(edges, targets[:, 0])

    def counts(rows: np.ndarray) -> np.ndarray:
        if kind == SEVERAL:
            return targets[rows].sum(0)
        return np.bincount(targets[rows], minlength=int(targets.max()) + 1)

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
