"""The data check's notes and warnings about a data set that can train, but may mislead."""

from collections.abc import Iterable
from itertools import compress
from typing import TYPE_CHECKING

import numpy as np

from finetune_app.core.errors import counted, listing
from finetune_app.data.samples import TRAIN, VALIDATION, Source
from finetune_app.data.split import Splits
from finetune_app.data.store import Checks

if TYPE_CHECKING:
    from finetune_app.data.dataset import Dataset

_MAX_CLASSES_NAMED = 20
_MIN_KEPT_BY_CROP = 0.5
_EARLIER_MODEL = "an earlier model (model.weights or distill.teacher)"


def notes_about(dataset: "Dataset") -> list[str]:
    """How groups, look-alikes and an earlier model shaped the split."""
    notes = []
    relations = dataset.relations
    train = dataset.splits[TRAIN]

    groups = dataset.source.groups
    if groups and not dataset.folds.any():
        in_train = len(np.unique(groups.codes[train]))
        in_validation = len(np.unique(groups.codes[dataset.splits[VALIDATION]]))
        notes.append(
            f"Training has images of {counted(in_train, 'group')}, and validation of "
            f"{in_validation}."
        )

    families = relations.joined_by_looks()
    if len(families):
        image_count = np.isin(relations.families, families).sum()
        notes.append(
            f"Found {counted(len(families), 'group')} of look-alike images, such as shots of one "
            f"object, with {image_count:,} images in all. Where the run chooses the validation "
            "images, it never splits a group (data.group_look_alikes)."
        )

    learned_count = int(relations.was_learned[train].sum())
    if learned_count and not relations.was_learned[dataset.scored[VALIDATION]].any():
        notes.append(
            f"{counted(learned_count, 'image', 'are')} kept out of validation, as "
            f"{_EARLIER_MODEL} was trained on them."
        )
    return notes


def warnings_about(dataset: "Dataset") -> list[str]:
    warnings = []
    if dataset.folds.any():
        warnings += _classes_in_one_fold(dataset)
    warnings += _absent_classes(dataset)
    for split in dataset.scored:
        warnings += _look_alikes_in_training(dataset, split)
    warnings += _learned_before(dataset)
    if dataset.checks:
        warnings += _conflicting_labels(dataset.source, dataset.checks)
        warnings += _lost_signal(dataset, dataset.checks)
    return warnings


def not_scored(
    source: Source, left_out: Splits, train: np.ndarray, families: np.ndarray
) -> list[str]:
    """Why images that the user held out are left out of the score."""
    train_image_of = dict(zip(families[train].tolist(), train.tolist(), strict=True))
    relation = "a copy, or of the group," if source.groups else "a copy"
    warnings = []
    for split, indices in left_out.items():
        pairs = []
        for index in indices.tolist():
            if families[index] in train_image_of:
                pairs.append((index, train_image_of[families[index]]))
        if pairs:
            warnings.append(
                f"{counted(len(pairs), f'{split} image', 'are')} left out of the score, as each is "
                f"{relation} of a training image:{_list_pairs(source, pairs)}"
            )
        if learned_count := len(indices) - len(pairs):
            warnings.append(
                f"{counted(learned_count, f'{split} image', 'are')} left out of the score, as "
                f"{_EARLIER_MODEL} was trained on them."
            )
    return warnings


def _classes_in_one_fold(dataset: "Dataset") -> list[str]:
    labels = dataset.source.labels
    folds = dataset.folds
    train = dataset.splits[TRAIN]
    fold_counts = sum(labels.counts(folds == number) > 0 for number in range(1, folds.max() + 1))
    is_always_learned = labels.counts(train[folds[train] == 0]) > 0
    problem = "Classes that lie in one fold are scored by a model that has not learned them"
    return _about_classes(problem, dataset.source, (fold_counts == 1) & ~is_always_learned)


def _absent_classes(dataset: "Dataset") -> list[str]:
    source = dataset.source
    needs_images = np.array([name not in source.inherited_classes for name in source.classes])
    not_learned = needs_images & (source.labels.counts(dataset.splits[TRAIN]) == 0)
    not_measured = needs_images & (source.labels.counts(dataset.scored[VALIDATION]) == 0)
    return [
        *_about_classes("Classes with no train images cannot be learned", source, not_learned),
        *_about_classes("Classes with no validation images are not measured", source, not_measured),
    ]


def _look_alikes_in_training(dataset: "Dataset", split: str) -> list[str]:
    scored = dataset.scored[split]
    look_alike_of = dataset.look_alikes_across(split)
    in_training = np.array(list(look_alike_of.values()), np.int64)
    warnings = []
    if split == VALIDATION:
        warnings += _fixed_scenes(dataset, np.append(scored, in_training))
        if dataset.relations.is_fixed_scene[in_training].all():
            return warnings  # that one has said it all
    if look_alike_of:
        warnings.append(
            f"{len(look_alike_of):,} of the {len(scored):,} {split} images have a look-alike among "
            "the training images. If those show the same objects, new ones will score lower:"
            + _list_pairs(dataset.source, look_alike_of.items())
        )
    return warnings


def _fixed_scenes(dataset: "Dataset", indices: np.ndarray) -> list[str]:
    source = dataset.source
    of_a_scene = indices[dataset.relations.is_fixed_scene[indices]]
    if not len(of_a_scene):
        return []
    problem = (
        "Many images look alike, as under a fixed camera, and lie on both sides of the split. The "
        "validation score holds for that same scene, and says little about other objects"
    )
    if source.targets.ndim > 1:
        return [f"{problem}."]
    return _about_classes(f"{problem}. Classes", source, source.labels.counts(of_a_scene) > 0)


def _learned_before(dataset: "Dataset") -> list[str]:
    warnings = []
    for split, scored in dataset.scored.items():
        if count := int(dataset.relations.was_learned[scored].sum()):
            warnings.append(
                f"{count:,} of the {len(scored):,} {split} images are no test of this model, as "
                f"{_EARLIER_MODEL} was trained on them, and too few others are left. So the "
                f"{split} scores are too high. Add images that are new to that model."
            )
    return warnings


def _conflicting_labels(source: Source, checks: Checks) -> list[str]:
    """Compares each image with the first one that has the same pixels."""
    readable = checks.readable
    digests = checks.pixel_digests[readable]
    _, firsts, inverse = np.unique(digests, return_index=True, return_inverse=True)
    originals = readable[firsts[inverse]]
    is_copy = originals != readable
    conflicts = []
    for pair in zip(originals[is_copy].tolist(), readable[is_copy].tolist(), strict=True):
        original, copy = pair
        if source.label(original) != source.label(copy):
            conflicts.append(" = ".join(f"{source.name(i)} ({source.label(i)})" for i in pair))
    if not conflicts:
        return []
    return [
        f"{counted(len(conflicts), 'identical image')} with conflicting labels:{listing(conflicts)}"
    ]


def _lost_signal(dataset: "Dataset", checks: Checks) -> list[str]:
    """The preprocessing was chosen from a sample. This finds the images that it suits badly."""
    warnings = []
    readable = checks.readable

    sizes = np.stack([checks.widths[readable], checks.heights[readable]], 1)
    distinct_sizes, inverse = np.unique(sizes, axis=0, return_inverse=True)
    kept = np.array([dataset.preprocessing.kept_share(*size) for size in distinct_sizes.tolist()])
    cropped = readable[kept[inverse.ravel()] < _MIN_KEPT_BY_CROP]
    if len(cropped):
        warnings.append(
            f"The crop hides over half of {counted(len(cropped), 'image')}, such as "
            f"{dataset.name(cropped[0])}. data.fit=squash or data.fit=pad shows all of each."
        )

    deep = readable[checks.are_deep[readable] != 0]
    if 0 < len(deep) < len(readable) / 2:
        warnings.append(
            f"{counted(len(deep), 'image', 'have')} over 8 bits and the rest do not, such as "
            f"{dataset.name(deep[0])}. Check that data.value_range makes them look alike."
        )
    return warnings


def _about_classes(problem: str, source: Source, is_affected: np.ndarray) -> list[str]:
    names = list(compress(source.classes, is_affected))
    if not names:
        return []
    text = ", ".join(names[:_MAX_CLASSES_NAMED])
    if len(names) > _MAX_CLASSES_NAMED:
        text += f" and {len(names) - _MAX_CLASSES_NAMED} more"
    return [f"{problem}: {text}."]


def _list_pairs(source: Source, pairs: Iterable[tuple[int, int]]) -> str:
    return listing(f"{source.name(image)} ({source.name(other)})" for image, other in pairs)
