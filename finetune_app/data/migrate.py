"""Give a run of an earlier format the split that it had, which today's rules would change."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from finetune_app.data.look_alikes import Relations
from finetune_app.data.samples import SPLITS, TEST, TRAIN, VALIDATION, Source
from finetune_app.data.split import FOLD, Splits

if TYPE_CHECKING:
    from finetune_app.data.dataset import Dataset


def with_stored_sides(dataset: "Dataset", sides: Mapping[str, str]) -> "Dataset":
    """With each image in the split or fold that a run of an older format stored for its name."""
    count = len(dataset.source)
    side_of = np.array([sides.get(dataset.name(index), "") for index in range(count)])
    folds = np.zeros(count, np.int64)
    for number in range(1, dataset.folds.max() + 1):
        folds[side_of == f"{FOLD} {number}"] = number
    splits = {split: np.flatnonzero(side_of == split) for split in SPLITS}
    splits[TRAIN] = np.union1d(splits[TRAIN], np.flatnonzero(folds))
    is_unused = side_of == ""
    left_out = {split: indices[is_unused[indices]] for split, indices in dataset.left_out.items()}
    return replace(dataset, splits=splits, assigned=splits, left_out=left_out, folds=folds)


def format_3_student_splits(
    source: Source, splits: Splits, relations: Relations, seed: int
) -> Splits:
    """Redo the splits of a student whose run, of format 3, stored neither them nor its relations.

    That format moved the images that the teacher had learned out of the scored splits.
    """
    splits = dict(splits)
    families = relations.families
    is_seen = np.isin(families, families[relations.was_learned])
    for split in (VALIDATION, TEST):
        scored = splits[split]
        is_users_split = not source.is_in(TRAIN)[scored].all()
        pool = scored if is_users_split else np.union1d(scored, splits[TRAIN])
        unseen = pool[~is_seen[pool]]
        if not is_seen[scored].any() or len(unseen) < min(30, len(scored) / 4):
            continue
        if is_users_split:
            splits[split] = unseen
            continue
        shuffled = np.random.default_rng(seed).permutation(np.unique(families[unseen]))
        drawn = shuffled[: max(1, len(shuffled) * len(scored) // len(unseen))]
        splits[split] = unseen[np.isin(families[unseen], drawn)]
        splits[TRAIN] = np.setdiff1d(pool, splits[split])
    return splits
