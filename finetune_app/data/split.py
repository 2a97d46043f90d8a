"""Deal images into folds: stratified, and with each family in one fold."""

from dataclasses import replace

import numpy as np

from finetune_app.core.errors import UserError
from finetune_app.data.copies import joined
from finetune_app.data.labels.kind import Labels
from finetune_app.data.look_alikes import Relations
from finetune_app.data.samples import SPLITS, TEST, TRAIN, VALIDATION, Source

# Keep the source's splits, and make a validation split where it has none.


_MOST_TRIES = 200
# Tries times the cells of the targets, so that a large set is not split hundreds of times.
_EFFORT = 3_000_000
# A score on fewer images than this, and on under a quarter of its split, would be mostly chance.
_FEWEST_UNSEEN = 8
_LEAST_COVERED = 0.75  # the share of the images whose classes can be scored

Splits = dict[str, np.ndarray]


def assign_splits(
    source: Source, usable: np.ndarray, relations: Relations, fraction: float, seed: int
) -> Splits:
    """Each split's image numbers.

    An image that the user held out is left out if a copy of it, or one of its group, is among those
    given for training or was learned by an earlier model.
    """
    members = {split: usable[source.splits[usable] == code] for code, split in enumerate(SPLITS)}
    train, given = members[TRAIN], relations.given
    for split in (VALIDATION, TEST):
        held_out = members[split][~np.isin(given[members[split]], given[train])]
        members[split] = unseen_among(held_out, given, relations.was_learned)
    if len(members[VALIDATION]) or not fraction:
        return members
    return members | hold_out(source, train, relations, fraction, seed)


def unseen_among(images: np.ndarray, families: np.ndarray, was_learned: np.ndarray) -> np.ndarray:
    """Those of whose family no earlier model learned any, or all if that leaves too few."""
    unseen = images[~np.isin(families[images], families[was_learned])]
    return unseen if len(unseen) >= min(_FEWEST_UNSEEN, len(images) / 4) else images


def scoring_all_classes(source: Source, train: np.ndarray, relations: Relations) -> Relations:
    """As if the classes that an earlier model has learned whole were new, if they are many.

    A validation split without them would pick, and calibrate, a model that has forgotten them.
    """
    if source.targets.ndim > 1:
        return relations
    families, classes = relations.families, source.targets
    unseen = train[~np.isin(families[train], families[relations.was_learned])]
    has_unseen = np.isin(classes, classes[unseen])
    if has_unseen[train].mean() >= _LEAST_COVERED:
        return relations
    learned, labelled = relations.was_learned & has_unseen, relations.was_labelled & has_unseen
    return replace(relations, was_learned=learned, was_labelled=labelled)


def hold_out(
    source: Source, train: np.ndarray, relations: Relations, fraction: float, seed: int
) -> Splits:
    """Divide these images into a training and a validation split, family by family."""
    held_out = _draw(source, train, relations, fraction, seed)
    relations = scoring_all_classes(source, train, relations)
    if np.isin(relations.families[held_out], relations.families[relations.was_learned]).any():
        unseen = _draw_unseen(source, train, relations, fraction, seed)
        held_out = unseen if len(unseen) >= min(_FEWEST_UNSEEN, len(held_out) / 4) else held_out
    if not len(held_out):
        lack = f"All training images are {'in one group' if source.groups else 'the same'}"
        if source.targets.ndim == 1 and not source.groups:
            lack = "No class has two different images"
        raise UserError(f"{lack}, so none is left for validation.")
    return {TRAIN: np.setdiff1d(train, held_out), VALIDATION: held_out}


def _draw_unseen(
    source: Source, train: np.ndarray, relations: Relations, fraction: float, seed: int
) -> np.ndarray:
    """First what an earlier model also held out. Of new images, at least half are left to learn."""
    families, wanted = relations.families, fraction * len(train)
    unseen = train[~np.isin(families[train], families[relations.was_learned])]
    is_old = np.isin(families[unseen], families[relations.was_labelled])
    old, new = unseen[is_old], unseen[~is_old]
    if len(old) > 2 * wanted:
        old = _draw(source, old, relations, wanted / len(old), seed)
    if not len(new):
        return old
    share = max(fraction, min(0.5, (wanted - len(old)) / len(new)))
    return np.union1d(old, _draw(source, new, relations, share, seed))


def _draw(
    source: Source, images: np.ndarray, relations: Relations, fraction: float, seed: int
) -> np.ndarray:
    """Whole families, which make up about this fraction of each class."""
    labels, families = source.labels.take(images), relations.families[images]
    if labels.targets.ndim > 1 or source.groups:
        return images[_hold_out_groups(labels, joined(families), fraction, seed)]
    pictures = np.unique(relations.copies[images], return_index=True)[1]
    sizes = np.bincount(families[pictures])  # copies do not make a family larger
    return images[_hold_out_by_class(labels.targets, families, sizes, fraction, seed)]


def _hold_out_by_class(
    labels: np.ndarray, families: np.ndarray, sizes: np.ndarray, fraction: float, seed: int
) -> np.ndarray:
    """Stratified, with at least one family of a class on each side.

    scikit-learn's stratified splitters refuse a class of one image.
    """
    firsts = np.sort(np.unique(families, return_index=True)[1])
    firsts = firsts[np.argsort(labels[firsts], kind="stable")]
    random, chosen = np.random.default_rng(seed), []
    for of_class in np.split(families[firsts], np.flatnonzero(np.diff(labels[firsts])) + 1):
        shuffled = random.permutation(of_class)
        wanted = max(1, round(fraction * sizes[shuffled].sum()))
        chosen.append(shuffled[_filling(sizes[shuffled], wanted)[: len(shuffled) - 1]])
    return np.isin(families, np.concatenate(chosen))


def _filling(sizes: np.ndarray, wanted: int) -> list[int]:
    """In turn, each place whose size brings the sum nearer to `wanted`. Or else the smallest."""
    places, missing = [], wanted
    for place, size in enumerate(sizes.tolist()):
        if size < 2 * missing:
            places.append(place)
            missing -= size
    return places or [int(sizes.argmin())]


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


def as_stored_with_a_teacher(
    source: Source, splits: Splits, relations: Relations, seed: int
) -> Splits:
    """The splits of a student whose run, of format 3, stored neither them nor its relations."""
    splits, families = dict(splits), relations.families
    is_seen = np.isin(families, families[relations.was_learned])
    for split in (VALIDATION, TEST):
        members = splits[split]
        is_given = source.splits[members].any()
        pool = members if is_given else np.union1d(members, splits[TRAIN])
        unseen = pool[~is_seen[pool]]
        if not is_seen[members].any() or len(unseen) < min(30, len(members) / 4):
            continue
        splits[split] = unseen
        if not is_given:
            drawn = np.random.default_rng(seed).permutation(np.unique(families[unseen]))
            drawn = drawn[: max(1, len(drawn) * len(members) // len(unseen))]
            splits[split] = unseen[np.isin(families[unseen], drawn)]
            splits[TRAIN] = np.setdiff1d(pool, splits[split])
    return splits


def share_of(source: Source, members: np.ndarray, fraction: float) -> np.ndarray:
    """The same share of each class, but at least two images of it."""
    shuffled = np.random.default_rng(0).permutation(members)
    strata = source.strata[shuffled]
    order = np.argsort(strata, kind="stable")
    place = np.arange(len(order)) - np.searchsorted(strata[order], strata[order])
    kept = np.maximum(2, np.round(fraction * np.bincount(strata)))
    return np.sort(shuffled[order[place < kept[strata[order]]]])


# Deal images into folds: stratified, and with each family in one fold.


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
