"""Deal images into folds: stratified, and with each family in one fold."""

from dataclasses import replace

import numpy as np

from finetune_app.data.copies import joined
from finetune_app.data.relations import Relations
from finetune_app.data.samples import SPLITS, VALIDATION, Source
from finetune_app.data.split import scoring_all_classes, unseen_among
from finetune_app.runtime.errors import UserError

# Two more splits of a fold's data set: the images of that fold, and those of all folds.
FOLD, POOL = "fold", "pool"


def pooled(source: Source) -> Source:
    """The source with its validation images among the training images."""
    splits = source.splits.copy()
    splits[splits == SPLITS.index(VALIDATION)] = 0
    return replace(source, splits=splits)


def assign_folds(
    source: Source, members: np.ndarray, relations: Relations, count: int, seed: int
) -> np.ndarray:
    """From 1 for `members`. It is 0 for the others, and for those that an earlier model learned."""
    families = relations.families
    unseen = unseen_among(
        members, families, scoring_all_classes(source, members, relations).was_learned
    )
    dealt = unseen if len(np.unique(families[unseen])) >= count else members
    if (found := len(np.unique(families[dealt]))) < count:
        what = "group(s)" if source.groups else "different image(s)"
        raise UserError(
            f"data.folds={count} is too many for {found} {what} outside the test split."
        )
    folds = np.zeros(len(source), np.int64)
    folds[dealt] = 1 + deal(source.strata[dealt], families[dealt], count, seed)
    return folds


def deal(strata: np.ndarray, groups: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Each row's fold, from 0.

    The largest group goes first, to the fold that has the least of its strata. scikit-learn's
    StratifiedGroupKFold does much the same, but refuses small classes.
    """
    from scipy.sparse import coo_array

    groups = joined(groups)
    table = coo_array((np.ones(len(groups)), (groups, strata))).tocsr()
    sizes, totals = np.bincount(groups), np.bincount(strata)
    folds, counts = np.full(len(sizes), -1), np.zeros((count, len(totals)))
    filled, by_lot = counts.sum(1), np.random.default_rng(seed).permutation(len(sizes))
    order = np.lexsort((by_lot, table.indices[table.indptr[:-1]], -sizes))
    for group in order.tolist():
        cells = slice(*table.indptr[group : group + 2])
        own, images = table.indices[cells], table.data[cells]
        folds[group] = fold = np.lexsort((filled, counts[:, own] @ (images / totals[own])))[0]
        counts[fold, own] += images
        filled[fold] += sizes[group]
    return np.asarray(folds[groups])
