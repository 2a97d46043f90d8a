"""The data check's warnings about a data set that can train, but may mislead."""

from collections.abc import Iterable
from itertools import compress
from typing import Any

import numpy as np

from finetune_app.core.errors import listing
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.data.look_alikes import Relations
from finetune_app.data.samples import TRAIN, VALIDATION, Source
from finetune_app.data.split import Splits
from finetune_app.data.store import Checks

_MOST_NAMED = 20
_MUCH_CROPPED = 0.5
_EARLIER_MODEL = "the model that this run starts from, or its teacher"


def absent_classes(source: Source, splits: Splits) -> list[str]:
    warnings = []
    for split, effect in {TRAIN: "cannot be learned", VALIDATION: "are not measured"}.items():
        absent = source.labels.counts(splits[split]) == 0
        warnings += _about_classes(f"Classes with no {split} images {effect}", source, absent)
    return warnings


def classes_in_one_fold(source: Source, train: np.ndarray, folds: np.ndarray) -> list[str]:
    spread = sum(source.labels.counts(folds == n + 1) > 0 for n in range(folds.max()))
    spread += 2 * (source.labels.counts(train[folds[train] == 0]) > 0)  # every fold learns these
    problem = "Classes that lie in one fold are scored by a model that has not learned them"
    return _about_classes(problem, source, spread == 1)


def _about_classes(problem: str, source: Source, which: Any) -> list[str]:
    names = list(compress(source.classes, which))
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return [f"{problem}: {', '.join(names[:_MOST_NAMED])}{more}."] if names else []


def not_scored(
    source: Source, left_out: Splits, train: np.ndarray, families: np.ndarray
) -> list[str]:
    trained = dict(zip(families[train].tolist(), train.tolist(), strict=True))
    why = "a copy, or of the group," if source.groups else "a copy"
    warnings = []
    for split, rows in left_out.items():
        related = [(i, trained[families[i]]) for i in rows.tolist() if families[i] in trained]
        if related:
            warnings.append(
                f"{len(related)} {split} image(s) are left out of the score, as each is {why} of a "
                f"training image:{_pairs(source, related)}"
            )
        if learned := len(rows) - len(related):
            warnings.append(
                f"{learned:,} {split} image(s) are left out of the score, as {_EARLIER_MODEL}, was "
                "trained on them."
            )
    return warnings


def _pairs(source: Source, pairs: Iterable[tuple[int, int]]) -> str:
    return listing(f"{source.name(image)} ({source.name(other)})" for image, other in pairs)


def look_alike_families(relations: Relations) -> list[str]:
    families = relations.joined_by_looks()
    if not len(families):
        return []
    images = np.isin(relations.families, families).sum()
    return [
        f"Found {len(families):,} group(s) of look-alike images, such as shots of one object, with "
        f"{images:,} images in all. A split or fold that the run makes parts none of them "
        "(data.group_look_alikes)."
    ]


def alike_classes(
    source: Source, relations: Relations, members: np.ndarray, across: dict[int, int]
) -> list[str]:
    """`members` are the validation images, and `across` their look-alikes in training."""
    images = np.append(members, list(across.values())).astype(np.int64)
    parted = images[relations.is_parted[images]]
    if not len(parted):
        return []
    problem = (
        "Many images look alike, as under a fixed camera, and lie on both sides of the split. The "
        "score holds for more images of that same scene, and says little about other objects"
    )
    if source.targets.ndim > 1:
        return [f"{problem}."]
    return _about_classes(f"{problem}. Classes", source, source.labels.counts(parted) > 0)


def look_alikes_across(
    source: Source, relations: Relations, split: str, members: np.ndarray, across: dict[int, int]
) -> list[str]:
    """Those in a class that looks all alike have their own warning."""
    if not across or (split == VALIDATION and relations.is_parted[list(across.values())].all()):
        return []
    return [
        f"{len(across):,} of the {len(members):,} {split} images have a look-alike among the "
        "training images. If those show the same objects, new ones will score lower:"
        + _pairs(source, across.items())
    ]


def kept_for_training(relations: Relations, train: np.ndarray, scored: Splits) -> list[str]:
    count = int(relations.was_learned[train].sum())
    if not count or relations.was_learned[scored[VALIDATION]].any():
        return []
    return [f"{count:,} image(s) never validate, as {_EARLIER_MODEL}, was trained on them."]


def learned_before(relations: Relations, scored: Splits) -> list[str]:
    return [
        f"{count:,} of the {len(members):,} {split} images are no test of this model, as "
        f"{_EARLIER_MODEL}, was trained on them, and too few others are left. So the {split} "
        "scores are too high. Add images that are new to that model."
        for split, members in scored.items()
        if (count := int(relations.was_learned[members].sum()))
    ]


def conflicting_labels(source: Source, usable: np.ndarray, checks: Checks) -> list[str]:
    _, firsts, inverse = np.unique(checks.pixel_digests[usable], True, True)
    pairs = np.stack([usable[firsts[inverse]], usable], 1)
    conflicts = [
        " = ".join(f"{source.name(i)} ({source.label(i)})" for i in pair)
        for pair in pairs[pairs[:, 0] != pairs[:, 1]].tolist()
        if source.label(pair[0]) != source.label(pair[1])
    ]
    problem = f"{len(conflicts)} identical image(s) with conflicting labels:"
    return [problem + listing(conflicts)] if conflicts else []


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
