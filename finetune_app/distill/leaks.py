"""Keep what the teacher and the unlabelled images know out of the held-out splits."""

from dataclasses import replace

import numpy as np

from finetune_app.config import DataConfig
from finetune_app.data.classes import group_of
from finetune_app.data.copies import find_copies
from finetune_app.data.dataset import Dataset, name_mark
from finetune_app.data.samples import TEST, TRAIN, VALIDATION, Source
from finetune_app.data.store import Checks

# With less of a split than this, its score would mostly be chance.
_LEAST_SHARE, _ENOUGH = 0.25, 30


def seen_by_teacher(dataset: Dataset, checks: Checks, marks: np.ndarray) -> np.ndarray:
    """For each labelled image, whether the teacher was trained on it or on one of its family."""
    source = dataset.source
    seen = np.isin(checks.content_digests[: len(source)], marks)
    if source.sizes is not None:
        sizes = source.sizes.tolist()
        seen |= np.isin([name_mark(source.name(i), size) for i, size in enumerate(sizes)], marks)
    return np.isin(dataset.families, dataset.families[seen])


def holding_out_unseen(dataset: Dataset, seen: np.ndarray, seed: int) -> tuple[Dataset, list[str]]:
    """Also returns the splits that keep images that are `seen`, for want of others."""
    splits, left_out, flattered = dict(dataset.splits), dict(dataset.left_out), []
    warnings, notes = list(dataset.warnings), list(dataset.notes)
    for split in (VALIDATION, TEST):
        members = splits[split]
        if not (known := int(seen[members].sum())):
            continue
        problem = f"The teacher was trained on {known:,} of the {len(members):,} {split} images."
        held_out_here = not dataset.source.splits[members].any()
        pool = np.union1d(members, splits[TRAIN]) if held_out_here else members
        unseen = pool[~seen[pool]]
        if len(unseen) < min(_ENOUGH, _LEAST_SHARE * len(members)):
            flattered.append(split)
            warnings.append(
                f"{problem} It passes on what it learned, so the {split} scores flatter both "
                "models. Score them on other images, or train the teacher without these "
                "(train.refit=false)."
            )
        elif held_out_here:
            families = np.random.default_rng(seed).permutation(np.unique(dataset.families[unseen]))
            chosen = families[: max(1, len(families) * len(members) // len(unseen))]
            splits[split] = unseen[np.isin(dataset.families[unseen], chosen)]
            splits[TRAIN] = np.setdiff1d(pool, splits[split])
            notes.append(f"{problem} So {len(splits[split]):,} that it has not seen are held out.")
        else:
            splits[split], left_out[split] = unseen, np.union1d(left_out[split], pool[seen[pool]])
            warnings.append(f"{problem} They are not scored.")
    changed = replace(dataset, splits=splits, left_out=left_out, warnings=warnings, notes=notes)
    return changed, flattered


def copies_of_labelled(dataset: Dataset, joint: Source, checks: Checks, threads: int) -> np.ndarray:
    """For each of `joint`'s images. The labelled come first, and all targets are alike."""
    families = find_copies(joint, checks, dataset.preprocessing, threads)
    return np.isin(families, families[: len(dataset.source)])


def in_held_out_groups(dataset: Dataset, names: list[str], config: DataConfig) -> np.ndarray:
    """For each unlabelled image. Only a path can tell its group."""
    groups = dataset.source.groups
    if not (groups and config.group_pattern):
        return np.zeros(len(names), bool)
    members = np.concatenate([dataset.splits[VALIDATION], dataset.splits[TEST]])
    held_out = {groups.values[code] for code in groups.codes[members].tolist()}
    return np.array([group_of(name, config.group_pattern) in held_out for name in names], bool)
