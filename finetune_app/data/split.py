"""Keep the source's splits, and make a validation split where it has none."""

from collections.abc import Iterable, Sequence

import numpy as np

from finetune_app.data.samples import SPLITS, TRAIN, VALIDATION, Sample
from finetune_app.runtime.errors import UserError


def assign_splits(
    samples: Sequence[Sample],
    usable: Iterable[int],
    digests: np.ndarray,
    fraction: float,
    seed: int,
) -> dict[str, np.ndarray]:
    """Each split's sample numbers. Samples with one digest are copies of one image."""
    members: dict[str, list[int]] = {split: [] for split in SPLITS}
    for index in usable:
        members[samples[index].split].append(index)
    if not members[VALIDATION]:
        held_out = _hold_out(samples, members[TRAIN], digests, fraction, seed)
        members[VALIDATION] = [index for index in members[TRAIN] if digests[index] in held_out]
        members[TRAIN] = [index for index in members[TRAIN] if digests[index] not in held_out]
    if not members[VALIDATION]:
        raise UserError("No class has two different images, so none is left for validation.")
    return {split: np.array(indices, dtype=np.int64) for split, indices in members.items()}


def _hold_out(
    samples: Sequence[Sample], train: list[int], digests: np.ndarray, fraction: float, seed: int
) -> set[int]:
    """Stratified, with copies kept together and at least one image of a class on each side."""
    first_copies = {digests[index]: index for index in reversed(train)}
    by_class: dict[str, list[int]] = {}
    for index in sorted(first_copies.values()):
        by_class.setdefault(samples[index].label, []).append(digests[index])
    random = np.random.default_rng(seed)
    held_out: set[int] = set()
    for _, images in sorted(by_class.items()):
        count = min(max(1, round(fraction * len(images))), len(images) - 1)
        held_out.update(random.permutation(images)[:count])
    return held_out
