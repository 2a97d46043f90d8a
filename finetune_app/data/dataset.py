"""The checked data set of a run: its classes, splits and decoded images."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from finetune_app.config import Config
from finetune_app.data.preprocessing import Preprocessing
from finetune_app.data.samples import SPLITS, TRAIN, VALIDATION, Sample, Source
from finetune_app.data.split import assign_splits
from finetune_app.data.store import ImageStore
from finetune_app.runtime.cache import Cache
from finetune_app.runtime.errors import UserError, listing
from finetune_app.runtime.world import World


@dataclass(frozen=True)
class Dataset:
    samples: Sequence[Sample]
    classes: Sequence[str]
    labels: np.ndarray  # each sample's class number
    splits: dict[str, np.ndarray]  # each split's sample numbers
    images: ImageStore
    preprocessing: Preprocessing
    warnings: list[str]

    def counts(self, split: str) -> np.ndarray:
        return np.bincount(self.labels[self.splits[split]], minlength=len(self.classes))

    def fingerprint(self) -> dict[str, list[str]]:
        """By content, so that moving or copying the files does not make them other data."""
        return {
            self.samples[i].name: [split, self.samples[i].label, digest.hex()]
            for split, members in self.splits.items()
            for i in members
            for digest in [int(self.images.content_digests[i]).to_bytes(8, signed=True)]
        }


def load_dataset(
    source: Source,
    classes: Sequence[str],
    preprocessing: Preprocessing,
    config: Config,
    cache: Cache,
    threads: int,
    world: World,
) -> Dataset:
    samples, warnings = source.listing.samples, list(source.listing.warnings)
    images = ImageStore(source, preprocessing, cache, threads)
    if len(set(world.gather(zlib.crc32(images.content_digests.tobytes())))) > 1:
        cache.discard(images.entry)
        raise UserError("The nodes do not all have the same images under data.root.")
    if not images.readable.all():
        unreadable = np.flatnonzero(~images.readable).tolist()
        reasons = world.on_main(
            lambda: [f"{samples[i].name}: {images.why_unreadable(i)}" for i in unreadable]
        )
        problem = f"{len(reasons)} image(s) cannot be read:{listing(reasons, 50)}"
        if not config.data.skip_unreadable:
            cache.discard(images.entry)  # the cause may pass, as when a share is mounted again
            raise UserError(f"{problem}\nSet data.skip_unreadable=true to train without them.")
        warnings.append(problem)

    usable = np.flatnonzero(images.readable)
    splits = assign_splits(
        samples, usable, images.pixel_digests, config.data.validation_fraction, config.seed
    )
    numbers = {name: number for number, name in enumerate(classes)}
    labels = np.array([numbers[sample.label] for sample in samples])
    dataset = Dataset(samples, classes, labels, splits, images, preprocessing, warnings)
    if np.count_nonzero(dataset.counts(TRAIN)) < 2:
        raise UserError("The training split has readable images of fewer than two classes.")
    warnings += _absent_classes(dataset) + _twins(dataset)
    return dataset


def _absent_classes(dataset: Dataset) -> list[str]:
    effects = {TRAIN: "cannot be learned", VALIDATION: "are not measured"}
    return [
        f"Classes with no {split} images {effect}: {', '.join(absent)}."
        for split, effect in effects.items()
        if (
            absent := [
                dataset.classes[i] for i in np.flatnonzero(dataset.counts(split) == 0).tolist()
            ]
        )
    ]


def _twins(dataset: Dataset) -> list[str]:
    first_seen: dict[int, tuple[Sample, str]] = {}
    across_splits, across_labels = [], []
    for split in SPLITS:
        for index in dataset.splits[split]:
            sample, digest = dataset.samples[index], dataset.images.pixel_digests[index]
            twin, twin_split = first_seen.setdefault(digest, (sample, split))
            if twin_split != split:
                across_splits.append(f"{twin.name} ({twin_split}) = {sample.name} ({split})")
            if twin.label != sample.label:
                across_labels.append(f"{twin.name} ({twin.label}) = {sample.name} ({sample.label})")
    findings = {
        "identical image(s) in two splits, which flatters the scores": across_splits,
        "identical image(s) with conflicting labels": across_labels,
    }
    return [f"{len(pairs)} {what}:{listing(pairs)}" for what, pairs in findings.items() if pairs]
