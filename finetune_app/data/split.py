"""Divide images into splits and folds: stratified, and with each family on one side.

A family is a set of images that must stay together: copies, look-alikes and the user's groups. An
image is unseen if no earlier model, such as the one that the run starts from, learned its family.
"""

from dataclasses import replace

import numpy as np

from finetune_app.core.errors import UserError
from finetune_app.data.copies import joined
from finetune_app.data.labels.kind import Labels
from finetune_app.data.look_alikes import Relations
from finetune_app.data.samples import SPLITS, TEST, TRAIN, VALIDATION, Source

# Maps a split's name to the indices of its images.
Splits = dict[str, np.ndarray]

# Two more splits of a fold's data set.
FOLD = "fold"  # the images of that fold
POOL = "pool"  # the images of all folds

# A split by group is the best of many random ones.
_MAX_TRIES = 200
# Limits tries times the cells of the targets, so that a large set is not split hundreds of times.
_MAX_CELLS_TRIED = 3_000_000
# A score on fewer images than this, and on under a quarter of its split, would be mostly chance.
_MIN_UNSEEN = 8
# The share of the training images whose classes the validation split must be able to score.
_MIN_COVERED = 0.75


def assign_splits(
    source: Source, users_splits: Splits, relations: Relations, fraction: float, seed: int
) -> Splits:
    """Keep the user's splits, and hold out a `fraction` for validation if there is none.

    An image that the user held out is dropped if a copy of it, or one of its group, is in the
    training split or was learned by an earlier model.
    """
    splits = dict(users_splits)
    groups = relations.copies_and_groups
    for split in (VALIDATION, TEST):
        has_leaked = np.isin(groups[splits[split]], groups[splits[TRAIN]])
        splits[split] = _prefer_unseen(splits[split][~has_leaked], groups, relations.was_learned)
    if len(splits[VALIDATION]) or not fraction:
        return splits
    return splits | hold_out(source, splits[TRAIN], relations, fraction, seed)


def hold_out(
    source: Source, train: np.ndarray, relations: Relations, fraction: float, seed: int
) -> Splits:
    """Divide these images into a training and a validation split, family by family."""
    validation = _draw(source, train, relations, fraction, seed)
    relations = _keep_classes_scorable(source, train, relations)
    if _shares_family(validation, relations.families, relations.was_learned).any():
        unseen = _draw_unseen(source, train, relations, fraction, seed)
        if _are_enough(unseen, validation):
            validation = unseen
    if len(validation):
        return {TRAIN: np.setdiff1d(train, validation), VALIDATION: validation}

    if source.groups:
        cause = "All training images are in one group"
    elif source.targets.ndim == 1:
        cause = "No class has two different images"
    else:
        cause = "All training images are the same"
    raise UserError(f"{cause}, so none is left for validation.")


def assign_folds(
    source: Source, train: np.ndarray, relations: Relations, count: int, seed: int
) -> np.ndarray:
    """Each image's fold, from 1. It is 0 outside `train`, and if an earlier model learned it."""
    families = relations.families
    was_learned = _keep_classes_scorable(source, train, relations).was_learned
    dealt = _prefer_unseen(train, families, was_learned)
    if len(np.unique(families[dealt])) < count:
        dealt = train
    family_count = len(np.unique(families[dealt]))
    if family_count < count:
        unit = "groups" if source.groups else "different images"
        raise UserError(
            f"data.folds={count} is too many for {family_count} {unit} outside the test split."
        )
    folds = np.zeros(len(source), np.int64)
    folds[dealt] = 1 + deal(source.strata[dealt], families[dealt], count, seed)
    return folds


def deal(strata: np.ndarray, groups: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Each row's fold, from 0, with each group in one fold.

    The largest group goes first, to the fold that has the least of its strata. scikit-learn's
    StratifiedGroupKFold does much the same, but refuses small classes.
    """
    from scipy.sparse import coo_array

    groups = joined(groups)
    group_sizes = np.bincount(groups)
    stratum_sizes = np.bincount(strata)
    group_by_stratum = coo_array((np.ones(len(groups)), (groups, strata))).tocsr()
    row_starts = group_by_stratum.indptr

    # By falling size, then by first stratum, then at random.
    first_strata = group_by_stratum.indices[row_starts[:-1]]
    random_ranks = np.random.default_rng(seed).permutation(len(group_sizes))
    order = np.lexsort((random_ranks, first_strata, -group_sizes))

    fold_of_group = np.full(len(group_sizes), -1)
    fold_by_stratum = np.zeros((count, len(stratum_sizes)))
    fold_sizes = np.zeros(count)
    for group in order.tolist():
        cells = slice(row_starts[group], row_starts[group + 1])
        group_strata = group_by_stratum.indices[cells]
        group_counts = group_by_stratum.data[cells]
        overlaps = fold_by_stratum[:, group_strata] @ (group_counts / stratum_sizes[group_strata])
        fold = np.lexsort((fold_sizes, overlaps))[0]  # in a tie, the smaller fold
        fold_of_group[group] = fold
        fold_by_stratum[fold, group_strata] += group_counts
        fold_sizes[fold] += group_sizes[group]
    return np.asarray(fold_of_group[groups])


def pooled(source: Source) -> Source:
    """The source with its validation images among the training images."""
    splits = source.splits.copy()
    splits[source.is_in(VALIDATION)] = SPLITS.index(TRAIN)
    return replace(source, splits=splits)


def subsample(source: Source, indices: np.ndarray, fraction: float) -> np.ndarray:
    """The same fraction of each class, but at least two images of it."""
    shuffled = np.random.default_rng(0).permutation(indices)
    by_stratum = shuffled[np.argsort(source.strata[shuffled], kind="stable")]
    strata = source.strata[by_stratum]
    rank_in_stratum = np.arange(len(strata)) - np.searchsorted(strata, strata)
    quotas = np.maximum(2, np.round(fraction * np.bincount(strata)))
    return np.sort(by_stratum[rank_in_stratum < quotas[strata]])


def _shares_family(indices: np.ndarray, families: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """For each of these images, whether its family has an image in `mask`."""
    return np.isin(families[indices], families[mask])


def _unseen(indices: np.ndarray, families: np.ndarray, was_learned: np.ndarray) -> np.ndarray:
    return np.asarray(indices[~_shares_family(indices, families, was_learned)])


def _prefer_unseen(
    indices: np.ndarray, families: np.ndarray, was_learned: np.ndarray
) -> np.ndarray:
    """The unseen ones of these images, or all if that leaves too few."""
    unseen = _unseen(indices, families, was_learned)
    return unseen if _are_enough(unseen, indices) else indices


def _are_enough(unseen: np.ndarray, whole_split: np.ndarray) -> bool:
    return len(unseen) >= min(_MIN_UNSEEN, len(whole_split) / 4)


def _keep_classes_scorable(source: Source, train: np.ndarray, relations: Relations) -> Relations:
    """If many classes have no unseen image, treat the images of those classes as new.

    A validation split without them would pick, and calibrate, a model that has forgotten them.
    """
    if source.targets.ndim > 1:
        return relations
    unseen = _unseen(train, relations.families, relations.was_learned)
    class_has_unseen = np.isin(source.targets, source.targets[unseen])
    if class_has_unseen[train].mean() >= _MIN_COVERED:
        return relations
    return replace(
        relations,
        was_learned=relations.was_learned & class_has_unseen,
        was_labelled=relations.was_labelled & class_has_unseen,
    )


def _draw_unseen(
    source: Source, train: np.ndarray, relations: Relations, fraction: float, seed: int
) -> np.ndarray:
    """Take first what an earlier model also held out. Leave at least half of the new images."""
    wanted = fraction * len(train)
    unseen = _unseen(train, relations.families, relations.was_learned)
    is_old = _shares_family(unseen, relations.families, relations.was_labelled)
    old = unseen[is_old]
    new = unseen[~is_old]
    if len(old) > 2 * wanted:
        old = _draw(source, old, relations, wanted / len(old), seed)
    if not len(new):
        return old
    new_fraction = max(fraction, min(0.5, (wanted - len(old)) / len(new)))
    return np.union1d(old, _draw(source, new, relations, new_fraction, seed))


def _draw(
    source: Source, indices: np.ndarray, relations: Relations, fraction: float, seed: int
) -> np.ndarray:
    """Whole families, which make up about this fraction of each class."""
    labels = source.labels.take(indices)
    families = relations.families[indices]
    if labels.targets.ndim > 1 or source.groups:
        return indices[_draw_groups(labels, joined(families), fraction, seed)]
    # Copies do not make a family larger.
    _, one_of_each_picture = np.unique(relations.copies[indices], return_index=True)
    family_sizes = np.bincount(families[one_of_each_picture])
    return indices[_draw_by_class(labels.targets, families, family_sizes, fraction, seed)]


def _draw_by_class(
    classes: np.ndarray, families: np.ndarray, family_sizes: np.ndarray, fraction: float, seed: int
) -> np.ndarray:
    """A stratified mask, with at least one family of a class on each side if it has two.

    scikit-learn's stratified splitters refuse a class of one image.
    """
    # A family counts under the class of its first image.
    _, firsts = np.unique(families, return_index=True)
    firsts = np.sort(firsts)
    firsts = firsts[np.argsort(classes[firsts], kind="stable")]
    class_starts = np.flatnonzero(np.diff(classes[firsts])) + 1

    random = np.random.default_rng(seed)
    drawn = []
    for class_families in np.split(families[firsts], class_starts):
        shuffled = random.permutation(class_families)
        sizes = family_sizes[shuffled]
        wanted = max(1, round(fraction * sizes.sum()))
        picks = _fill_greedily(sizes, wanted)
        drawn.append(shuffled[picks[: len(shuffled) - 1]])  # one family must be left to learn
    return np.isin(families, np.concatenate(drawn))


def _fill_greedily(sizes: np.ndarray, wanted: int) -> list[int]:
    """Pick each size in turn that brings the sum nearer to `wanted`, or else the smallest."""
    picks = []
    missing = wanted
    for position, size in enumerate(sizes.tolist()):
        if size < 2 * missing:
            picks.append(position)
            missing -= size
    return picks or [int(sizes.argmin())]


def _draw_groups(labels: Labels, groups: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """A mask: of many random splits by group, the one nearest to the fraction in every class."""
    from sklearn.model_selection import GroupShuffleSplit

    is_drawn = np.zeros(len(groups), bool)
    group_count = int(groups.max(initial=0)) + 1
    if group_count < 2:
        return is_drawn

    targets = labels.targets if labels.has_classes else labels.strata
    # A column with gaps needs filled cells on both sides, so those count as one more class.
    is_filled = ~np.isnan(labels.targets.reshape(len(groups), -1))
    is_filled = is_filled[:, ~is_filled.all(0)]

    def count_classes(rows: np.ndarray) -> np.ndarray:
        if targets.ndim > 1:
            counts = (targets[rows] > 0).sum(0)
        else:
            counts = np.bincount(targets[rows], minlength=int(targets.max()) + 1)
        return np.append(counts, is_filled[rows].sum(0))

    totals = count_classes(np.arange(len(groups)))
    is_present = totals > 0

    def cost(rows: np.ndarray) -> tuple[int, float]:
        """Classes that are left with nothing to learn from weigh most."""
        shares = count_classes(rows)[is_present] / totals[is_present]
        unlearned_count = int((shares == 1).sum())
        unevenness = np.abs(shares - fraction).mean() + (shares == 0).mean()
        size_error = abs(len(rows) / len(groups) - fraction)
        return unlearned_count, unevenness + size_error

    tries = min(max(1, _MAX_CELLS_TRIED // targets.size), _MAX_TRIES)
    drawn_count = min(max(1, round(fraction * group_count)), group_count - 1)
    splitter = GroupShuffleSplit(tries, test_size=drawn_count, random_state=seed)
    candidates = (rows for _, rows in splitter.split(groups, groups=groups))
    is_drawn[min(candidates, key=cost)] = True
    return is_drawn
