"""The checked data set of a run: its targets, splits and decoded images."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from PIL import Image

from finetune_app.core.cache import Cache
from finetune_app.core.config import Config
from finetune_app.core.errors import UserError, listing
from finetune_app.core.hardware import cores_per_rank
from finetune_app.core.world import World
from finetune_app.data import findings
from finetune_app.data.copies import Seen
from finetune_app.data.fingerprint import (
    Fingerprint,
    content_text,
    differences,
    hexdigest,
    sampled_digests,
    whole_split,
)
from finetune_app.data.images.decode import upright
from finetune_app.data.images.formats import UnreadableImage
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.data.look_alikes import Earlier, Relations, in_sequences, relate, relate_files
from finetune_app.data.samples import SPLITS, TEST, TRAIN, VALIDATION, Source
from finetune_app.data.split import (
    FOLD,
    POOL,
    Splits,
    as_stored_with_a_teacher,
    assign_folds,
    assign_splits,
    hold_out,
    pooled,
    share_of,
)
from finetune_app.data.store import Checks, Embedder, ImageStore

# From here on, a set starts without a full pass, and its fingerprint does not list each image.
_LARGE = 100_000
_QUICKLY_DECODED = 2_000


@dataclass(frozen=True)
class Dataset:
    """A source's images, split and ready to read. All arrays go by the source's image numbers."""

    source: Source
    splits: Splits  # each split's image numbers
    assigned: Splits  # the same, with the held-out images that a lazy run cannot read
    relations: Relations
    inherited: Seen  # what the model that the run starts from has seen, and its teacher
    left_out: Splits  # held out by the user, but a copy or of the group of a learned image
    images: ImageStore
    preprocessing: Preprocessing
    warnings: list[str]
    notes: list[str]  # what was chosen
    is_lazy: bool  # whether a run decodes each image only when it is met, with no full pass
    checks: Checks | None  # None if lazy, and in a quick look at a large set
    folds: np.ndarray  # each image's fold, from 1; 0 for one that no fold scores

    @property
    def classes(self) -> list[str]:
        return self.source.classes

    @property
    def targets(self) -> np.ndarray:
        """int64 (N,) for one class an image, and else float32 (N, classes) with NaN if unknown."""
        return self.source.targets

    @property
    def families(self) -> np.ndarray:
        """A number for each image, shared by its copies, its look-alikes and its group."""
        return self.relations.families

    @property
    def scored(self) -> Splits:
        """The images behind each score of the run. With folds, all of those validate."""
        validation = np.flatnonzero(self.folds) if self.folds.any() else self.splits[VALIDATION]
        return {VALIDATION: validation, TEST: self.splits[TEST]}

    def look_alikes_across(self, split: str) -> dict[int, int]:
        """From an image that is `scored` to one like it that its model has learned."""
        sides = np.full(len(self.source), -1)
        sides[self.splits[TRAIN]] = self.folds[self.splits[TRAIN]]
        return self.relations.across(self.scored[split], sides)

    def name(self, index: int) -> str:
        return self.source.name(index)

    def counts(self, split: str) -> np.ndarray:
        return self.source.labels.counts(self.splits[split])

    def fold(self, number: int, fraction: float, seed: int) -> "Dataset":
        """What trains without that fold, and validates on a `fraction` of the rest, or on it."""
        pool = self.splits[TRAIN]
        own, rest = pool[self.folds[pool] == number], pool[self.folds[pool] != number]
        splits = {TRAIN: rest, VALIDATION: own}
        if fraction:
            splits = hold_out(self.source, rest, self.relations, fraction, seed)
        splits = self.splits | splits | {FOLD: own, POOL: pool}
        return replace(self, splits=splits, assigned=self.assigned | {FOLD: own})

    @property
    def may_choose(self) -> bool:
        """Whether validation scores may pick a model. Those of a fold's own images must not."""
        return not np.isin(self.splits[VALIDATION], self.splits.get(FOLD, [])).all()

    def stored_with(self, split: str) -> tuple[str, np.ndarray]:
        """The split that a cache holds this one's images in, and their positions there.

        With folds that is the one with all of them, so that no image is computed twice.
        """
        if split == TEST or not self.folds.any():
            return split, np.arange(len(self.splits[split]))
        pool = POOL if POOL in self.splits else TRAIN
        return pool, np.searchsorted(self.splits[pool], self.splits[split])

    def original(self, index: int) -> Image.Image:
        """The whole upright RGB image, or a blank one if its file can no longer be read."""
        try:
            return upright(self.source.load(index), self.preprocessing)
        except UnreadableImage:
            return Image.new("RGB", self.preprocessing.input_size[::-1], "grey")

    def seen(self, learned: np.ndarray, labelled: np.ndarray) -> Seen:
        """The record of a model that has `learned` these images, and inherited its other ones.

        Without a full pass, only the files of those images are read, and decoded if they are few.
        """
        learned = np.concatenate([learned, *self.left_out.values()])
        if self.checks:
            rows = np.union1d(learned, labelled)
            marks, sketches = self.checks.content_digests[rows], self.checks.sketches[rows]
        else:
            rows = np.unique(learned)
            marks = self.images.marks(rows)
            sketches = self.images.sketches(rows) if len(rows) <= _QUICKLY_DECODED else None
        roles = np.isin(rows, learned), np.isin(rows, labelled)
        return Seen.of(marks, sketches, self.relations.copies[rows], *roles) | self.inherited

    def fingerprint(self) -> Fingerprint:
        source, checks = self.source, self.checks
        if checks and len(source) < _LARGE:
            return {
                source.name(i): [
                    split,
                    source.label(i),
                    content_text(int(checks.content_digests[i])),
                ]
                for split, members in self._by_fold(self.splits).items()
                for i in members.tolist()
            }
        sampled = [] if checks else sampled_digests(source)
        stand_ins = source.rows if source.sizes is None else source.sizes
        contents, fingerprint = checks.content_digests if checks else stand_ins, Fingerprint()
        for split, members in self._by_fold(self.assigned).items():
            labels = hexdigest([source.classes, source.targets[members]])
            content = hexdigest([contents[members], [] if fingerprint else sampled])
            fingerprint |= whole_split(split, len(members), labels, content)
        return fingerprint

    def _by_fold(self, splits: Splits) -> Splits:
        """With the folds as splits of their own, so that a resume notices if they have changed."""
        numbers = range(1, self.folds.max() + 1)
        folds = {f"{FOLD} {number}": np.flatnonzero(self.folds == number) for number in numbers}
        if not folds:
            return splits
        always_trained = splits[TRAIN][self.folds[splits[TRAIN]] == 0]
        if self.relations.was_learned[always_trained].any():
            folds[TRAIN] = always_trained
        return folds | {TEST: splits[TEST]}

    def differences(self, stored: Fingerprint) -> list[str]:
        return differences(stored, self.fingerprint())


def decodes_lazily(source: Source, config: Config) -> bool:
    decode = config.data.decode
    return decode == "lazy" or (decode == "auto" and len(source) >= _LARGE)


def load_dataset(
    source: Source,
    preprocessing: Preprocessing,
    config: Config,
    cache: Cache,
    world: World,
    quick: bool = False,
    embedder: Embedder | None = None,
    earlier: Earlier | None = None,
) -> Dataset:
    """`quick` is for a plan: it decodes all images only if they are few or already in the cache."""
    data, count, earlier = config.data, len(source), earlier or Earlier()
    warnings, notes = list(source.warnings), list(source.notes)
    if data.folds and (joining := np.count_nonzero(source.splits == SPLITS.index(VALIDATION))):
        notes.append(f"The {joining:,} validation image(s) join the folds.")
        source = pooled(source)
    threads = data.workers or cores_per_rank(world)
    images = ImageStore(source, preprocessing, data, threads, embedder)
    is_lazy = decodes_lazily(source, config)
    entry, checks = "" if is_lazy else images.plan_storage(cache), None
    if is_lazy:
        _refuse_other_copies(sampled_digests(source), world)
        notes.append(
            f"The {count:,} images are decoded when they are met, so copies are known only as "
            "whole files, and shots of one object only by following each other. data.decode=first "
            "checks all images beforehand, finds look-alikes, and caches them if they fit."
        )
    elif quick and count > _QUICKLY_DECODED and not cache.has(entry):
        notes.append(f"The {count:,} images were not decoded. A run checks each before it starts.")
    else:
        checks = images.decode_all(cache, entry)
        try:
            _refuse_other_copies(zlib.crc32(checks.content_digests.tobytes()), world)
            warnings += _unreadable(source, images, checks, data.skip_unreadable, world)
        except UserError:
            cache.discard(entry)  # the cause may pass, as when a share is mounted again
            raise

    usable = np.flatnonzero(checks.content_digests) if checks else np.arange(count)
    if checks:
        relations = world.on_main(
            lambda: relate(source, images, checks, preprocessing, data, earlier)
        )
    elif quick:
        relations = Relations.of_copies(source, usable)
    else:
        relations = world.on_main(lambda: relate_files(source, images, earlier))
    fraction, used = (0.0, [TRAIN]) if data.folds else (data.validation_fraction, SPLITS[:2])
    ties = relations
    if earlier.sides == {}:
        ties = replace(relations, was_learned=np.zeros(count, bool))
    if is_lazy and data.group_look_alikes and not source.groups:
        ties = replace(relations, families=in_sequences(source, relations.families))
    assigned = assign_splits(source, usable, ties, fraction, config.seed)
    splits, given = dict(assigned), source.splits[usable]
    left_out = {s: np.setdiff1d(usable[given == SPLITS.index(s)], assigned[s]) for s in SPLITS[1:]}
    warnings += findings.not_scored(source, left_out, usable[given == 0], relations.given)
    if data.fraction < 1:
        splits |= {s: share_of(source, splits[s], data.fraction) for s in used}
        notes.append(f"{data.fraction:.0%} of the images train and validate (data.fraction).")
    if is_lazy and data.skip_unreadable and not quick:  # a blank must never be scored
        for split in (used[-1], TEST):
            splits[split] = world.on_main(partial(images.readable, before := splits[split]))
            if lost := len(before) - len(splits[split]):
                warnings.append(f"{lost} {split} image(s) cannot be read, and are not scored.")
    if earlier.sides == {} and config.distill.teacher:
        splits = as_stored_with_a_teacher(source, splits, relations, config.seed)
    if len(source.labels.present(splits[TRAIN])) < source.labels.fewest_classes:
        raise UserError("The training split has readable images of fewer than two classes.")
    for split in used:
        if not len(splits[split]):
            raise UserError(f"The {split} split has no readable images.")
    folds = np.zeros(count, np.int64)
    if data.folds:
        folds = assign_folds(source, splits[TRAIN], ties, data.folds, config.seed)
    dataset = Dataset(
        source=source,
        splits=splits,
        assigned=assigned,
        relations=relations,
        inherited=earlier.seen,
        left_out=left_out,
        images=images,
        preprocessing=preprocessing,
        warnings=warnings,
        notes=notes,
        is_lazy=is_lazy,
        checks=checks,
        folds=folds,
    )
    dataset = _on_sides(dataset, earlier.sides) if earlier.sides else dataset
    _add_findings(dataset, usable)
    return dataset


def _on_sides(dataset: Dataset, sides: Mapping[str, str]) -> Dataset:
    """With each image in the split or the fold that `sides` gives for its name."""
    named = np.array([sides.get(dataset.name(index), "") for index in range(len(dataset.source))])
    folds = np.zeros(len(named), np.int64)
    for number in range(1, dataset.folds.max() + 1):
        folds[named == f"{FOLD} {number}"] = number
    splits = {split: np.flatnonzero(named == split) for split in SPLITS}
    splits[TRAIN] = np.union1d(splits[TRAIN], np.flatnonzero(folds))
    is_unused = named == ""
    left_out = {split: rows[is_unused[rows]] for split, rows in dataset.left_out.items()}
    return replace(dataset, splits=splits, assigned=splits, left_out=left_out, folds=folds)


def _add_findings(dataset: Dataset, usable: np.ndarray) -> None:
    source, relations, scored = dataset.source, dataset.relations, dataset.scored
    warnings, notes = dataset.warnings, dataset.notes
    if dataset.folds.any():
        warnings += findings.classes_in_one_fold(source, dataset.splits[TRAIN], dataset.folds)
    elif source.groups:
        sides = (len(np.unique(source.groups.codes[dataset.splits[s]])) for s in SPLITS[:2])
        notes.append("Training has images of {} group(s), and validation of {}.".format(*sides))
    warnings += findings.absent_classes(source, dataset.splits | scored)

    notes += findings.look_alike_families(relations)
    for split, members in scored.items():
        across = dataset.look_alikes_across(split)
        if split == VALIDATION:
            warnings += findings.alike_classes(source, relations, members, across)
        warnings += findings.look_alikes_across(source, relations, split, members, across)
    notes += findings.kept_for_training(relations, dataset.splits[TRAIN], scored)
    warnings += findings.learned_before(relations, scored)
    if checks := dataset.checks:
        warnings += findings.conflicting_labels(source, usable, checks)
        warnings += findings.lost_signal(source, usable, checks, dataset.preprocessing)


def _refuse_other_copies(evidence: object, world: World) -> None:
    if any(other != evidence for other in world.gather(evidence)):
        raise UserError("The nodes do not all have the same images under data.root.")


def _unreadable(
    source: Source, images: ImageStore, checks: Checks, skip: bool, world: World
) -> list[str]:
    unreadable = np.flatnonzero(checks.content_digests == 0).tolist()
    if not unreadable:
        return []
    named = world.on_main(
        lambda: [f"{source.name(i)}: {images.why_unreadable(i)}" for i in unreadable[:50]]
    )
    named += [""] * (len(unreadable) - len(named))
    problem = f"{len(unreadable)} image(s) cannot be read:{listing(named, 50)}"
    if not skip:
        raise UserError(f"{problem}\nSet data.skip_unreadable=true to train without them.")
    return [problem]
