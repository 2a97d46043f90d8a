"""Deal images into folds: stratified, and with each group and its copies in one fold."""

from dataclasses import replace

import numpy as np

from finetune_app.data.copies import joined
from finetune_app.data.samples import SPLITS, TEST, VALIDATION, Source
from finetune_app.runtime.errors import UserError

# Two more splits of a fold's data set: the images of that fold, and those of all folds.
FOLD, POOL = "fold", "pool"


def pooled(source: Source) -> Source:
    """The source with its validation images among the training images."""
    splits = source.splits.copy()
    splits[splits == SPLITS.index(VALIDATION)] = 0
    return replace(source, splits=splits)


def first_deal(source: Source, count: int, seed: int) -> np.ndarray:
    """Each image's fold from 1, or 0 for a test image, before any is decoded.

    A search needs the folds this early, when copies are not known yet.
    """
    members = np.flatnonzero(source.splits != SPLITS.index(TEST))
    groups = source.groups.codes if source.groups else np.arange(len(source))
    return assign_folds(source, members, groups, count, seed)


def assign_folds(
    source: Source,
    members: np.ndarray,
    families: np.ndarray,
    count: int,
    seed: int,
    before: np.ndarray | None = None,
) -> np.ndarray:
    """From 1, and 0 for all but `members`. Families stay where `before` has them in one fold."""
    folds, before = np.zeros(len(source), np.int64), None if before is None else before[members] - 1
    folds[members] = 1 + deal(source.strata[members], families[members], count, seed, before)
    if len(np.unique(folds[members])) < count:
        found = len(np.unique(families[members]))
        what = "group(s)" if source.groups else "different image(s)"
        raise UserError(
            f"data.folds={count} is too many for {found} {what} outside the test split."
        )
    return folds


def deal(
    strata: np.ndarray, groups: np.ndarray, count: int, seed: int, before: np.ndarray | None = None
) -> np.ndarray:
    """Each row's fold, from 0. A group that lies whole in one fold of `before` stays there.

    The largest group goes first, to the fold that has the least of its strata. scikit-learn's
    StratifiedGroupKFold does much the same, but refuses small classes and cannot keep a group.
    """
    from scipy.sparse import coo_array

    groups = joined(groups)
    table = coo_array((np.ones(len(groups)), (groups, strata))).tocsr()
    sizes, totals = np.bincount(groups), np.bincount(strata)
    folds, counts = np.full(len(sizes), -1), np.zeros((count, len(totals)))
    if before is not None:
        folds[groups] = before
        folds[groups[folds[groups] != before]] = -1
        placed = folds[groups] >= 0
        np.add.at(counts, (before[placed], strata[placed]), 1)
    filled, by_lot = counts.sum(1), np.random.default_rng(seed).permutation(len(sizes))
    order = np.lexsort((by_lot, table.indices[table.indptr[:-1]], -sizes))
    for group in order[folds[order] < 0].tolist():
        cells = slice(*table.indptr[group : group + 2])
        own, images = table.indices[cells], table.data[cells]
        folds[group] = fold = np.lexsort((filled, counts[:, own] @ (images / totals[own])))[0]
        counts[fold, own] += images
        filled[fold] += sizes[group]
    return np.asarray(folds[groups])
