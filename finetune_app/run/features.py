"""What novelty and later updates need of a run's images: their features and pixel statistics."""

from collections.abc import Sequence

import numpy as np
import torch

from finetune_app.data.samples import TRAIN
from finetune_app.models.for_updates import HeldOut, StoredFeatures
from finetune_app.models.novelty import pixel_statistics
from finetune_app.run.assemble import Setup
from finetune_app.tasks.moments import Moments
from finetune_app.tasks.predictions import Predictions, concatenate
from finetune_app.training.best_model import BestModel
from finetune_app.training.head_fit import fittable_parameters, sample_positions

_MAX_HELD_OUT = 1000  # whose features a model folder stores
_PIXEL_BATCHES = 16  # of training images
_PIXEL_BATCH_SIZE = 16


def stores_features(best: BestModel, setup: Setup) -> bool:
    """Under a linear head. A run that may have met only a few of its images is spared the pass."""
    backbone = setup.backbone
    if backbone.head_has_own_fit or not fittable_parameters(backbone):
        return False
    may_be_short = best.dataset.is_lazy or setup.plan.config.run.max_steps
    return best.has_fitted_head or not may_be_short


def features_to_store(
    best: BestModel,
    held_out: Predictions | None,
    refitted_others: Sequence[Predictions],
    refit: bool,
    setup: Setup,
) -> StoredFeatures | None:
    """All ranks call it, and rank 0 gets them. Under folds, no image is `held_out`."""
    learned = [best.training_features, *refitted_others]
    if not best.world.is_main:
        return None
    if best.gone:
        learned.append(best.gone.train)

    body_learned_all = held_out is None and not best.is_only_a_fitted_head
    if held_out is None:
        held_out, learned[0] = _set_aside(learned[0], setup.plan.config.data.validation_fraction)
    is_at_hand = held_out.indices >= 0
    is_refitted = np.full(len(held_out), refit)
    was_learned = np.full(len(held_out), body_learned_all)
    was_learned[is_at_hand] |= best.dataset.relations.was_learned[held_out.indices[is_at_hand]]
    if best.gone:
        is_refitted[~is_at_hand] = best.gone.stored.held_out.is_refitted
        was_learned[~is_at_hand] = best.gone.stored.held_out.was_learned

    is_kept = np.isin(np.arange(len(held_out)), sample_positions(len(held_out), _MAX_HELD_OUT))
    if (is_refitted & ~is_kept).any():
        learned.append(held_out.take(is_refitted & ~is_kept))
    train = concatenate(learned)
    train = train.take(sample_positions(len(train)))
    kept = held_out.take(is_kept)
    if not (train.features.isfinite().all() and kept.features.isfinite().all()):
        return None
    rows = HeldOut(
        features=kept.features.numpy(),
        targets=kept.targets,
        groups=kept.groups,
        marks=marks_of(kept.indices, best),
        pixels=pixels_of(kept.indices, setup).numpy(),
        is_refitted=is_refitted[is_kept],
        was_learned=was_learned[is_kept],
    )
    moments = Moments.of(train.features, train.targets)
    return StoredFeatures(moments, training_pixels(setup).numpy(), rows)


def _set_aside(rows: Predictions, share: float) -> tuple[Predictions, Predictions]:
    """Whole groups, and the rest."""
    groups = np.unique(rows.groups)
    chosen = groups[sample_positions(len(groups), max(1, int(share * len(groups))))]
    is_aside = np.isin(rows.groups, chosen)
    return rows.take(is_aside), rows.take(~is_aside)


def marks_of(indices: np.ndarray, best: BestModel) -> np.ndarray:
    """The digests of these images' files, which for gone ones are stored."""
    marks = np.zeros(len(indices), np.int64)
    is_at_hand = indices >= 0
    marks[is_at_hand] = best.dataset.images.marks(indices[is_at_hand])
    if best.gone:
        marks[~is_at_hand] = best.gone.stored.held_out.marks[-1 - indices[~is_at_hand]]
    return marks


def training_pixels(setup: Setup) -> torch.Tensor:
    """The statistics of a sample of the training images, among them any that are gone."""
    plan = setup.plan
    count = _PIXEL_BATCHES * plan.dataset.preprocessing.at_once(_PIXEL_BATCH_SIZE)
    train = np.random.default_rng(0).permutation(plan.dataset.splits[TRAIN])
    if not plan.gone:
        return pixels_of(train[:count], setup)
    share = len(train) / (len(train) + len(plan.gone.train))
    new = pixels_of(train[: max(1, round(share * count))], setup)
    old = torch.from_numpy(plan.gone.stored.train_pixels)
    return torch.cat([new, old[sample_positions(len(old), count - len(new))]])


def pixels_of(indices: np.ndarray, setup: Setup) -> torch.Tensor:
    dataset = setup.plan.dataset
    computed = setup.pixel_statistics
    if gone := setup.plan.gone:
        stored = torch.from_numpy(gone.stored.held_out.pixels)
        computed.update(zip(gone.validation.indices.tolist(), stored, strict=True))
    missing = np.setdiff1d(indices, list(computed))
    batch_size = dataset.preprocessing.at_once(_PIXEL_BATCH_SIZE)
    for start in range(0, len(missing), batch_size):
        batch = missing[start : start + batch_size]
        rows = pixel_statistics(dataset.preprocessing.centre_view(dataset.images.read(batch)))
        computed.update(zip(batch.tolist(), rows, strict=True))
    return torch.stack([computed[index] for index in indices.tolist()])
