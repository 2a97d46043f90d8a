"""The data set of a run: a source whose images are checked, split and ready to read."""

import zlib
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
    differences,
    fingerprint_images,
    fingerprint_splits,
    sampled_digests,
)
from finetune_app.data.images.decode import upright
from finetune_app.data.images.formats import UnreadableImage
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.data.look_alikes import Earlier, Relations, in_sequences, relate, relate_files
from finetune_app.data.migrate import format_3_student_splits, with_stored_sides
from finetune_app.data.samples import TEST, TRAIN, VALIDATION, Source
from finetune_app.data.split import (
    FOLD,
    POOL,
    Splits,
    assign_folds,
    assign_splits,
    hold_out,
    pooled,
    subsample,
)
from finetune_app.data.store import Checks, Embedder, ImageStore

# From this size on, a set starts without a full pass, and its fingerprint does not list each image.
_LARGE_SET = 100_000
# So many images decode quickly enough to do it where no full pass is planned.
_MAX_QUICKLY_DECODED = 2_000
_MAX_UNREADABLE_NAMED = 50


@dataclass(frozen=True)
class Dataset:
    """What `load_dataset` makes of a source. Every array goes by the source's indices."""

    source: Source
    splits: Splits  # the images that the run uses
    assigned: Splits  # the same before data.fraction, and before a lazy run drops unreadable ones
    relations: Relations
    inherited: Seen  # what the model that the run starts from has seen, and its teacher
    left_out: Splits  # held out by the user, but not scored, as a relative of each is learned
    images: ImageStore
    preprocessing: Preprocessing
    warnings: list[str]
    notes: list[str]  # what was chosen
    is_lazy: bool  # whether each image is decoded only when it is needed, with no full pass
    checks: Checks | None  # None if lazy, and in a quick look at a large set
    folds: np.ndarray  # each image's fold, from 1, or 0 if no fold scores it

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
        """The images behind each score of the run. With folds, all folds validate."""
        validation = np.flatnonzero(self.folds) if self.folds.any() else self.splits[VALIDATION]
        return {VALIDATION: validation, TEST: self.splits[TEST]}

    @property
    def may_choose(self) -> bool:
        """Whether validation scores may pick a model. Those on a fold's own images must not."""
        return not np.isin(self.splits[VALIDATION], self.splits.get(FOLD, [])).all()

    def name(self, index: int) -> str:
        return self.source.name(index)

    def counts(self, split: str) -> np.ndarray:
        return self.source.labels.counts(self.splits[split])

    def original(self, index: int) -> Image.Image:
        """The whole upright RGB image, or a blank one if its file can no longer be read."""
        try:
            return upright(self.source.load(index), self.preprocessing)
        except UnreadableImage:
            height, width = self.preprocessing.input_size
            return Image.new("RGB", (width, height), "grey")

    def look_alikes_across(self, split: str) -> dict[int, int]:
        """Maps each scored image that has one to a look-alike which its model has learned."""
        train = self.splits[TRAIN]
        sides = np.full(len(self.source), -1)
        sides[train] = self.folds[train]
        return self.relations.across(self.scored[split], sides)

    def fold(self, number: int, fraction: float, seed: int) -> "Dataset":
        """The data set that trains without this fold.

        It validates on a `fraction` of the other folds or, if that is 0, on the fold itself.
        """
        pool = self.splits[TRAIN]
        in_fold = pool[self.folds[pool] == number]
        rest = pool[self.folds[pool] != number]
        if fraction:
            splits = hold_out(self.source, rest, self.relations, fraction, seed)
        else:
            splits = {TRAIN: rest, VALIDATION: in_fold}
        return replace(
            self,
            splits=self.splits | splits | {FOLD: in_fold, POOL: pool},
            assigned=self.assigned | {FOLD: in_fold},
        )

    def stored_with(self, split: str) -> tuple[str, np.ndarray]:
        """The split under which a cache holds this one's images, and their positions there.

        All folds share one cache of the whole pool, so that no image is computed twice.
        """
        if split == TEST or not self.folds.any():
            return split, np.arange(len(self.splits[split]))
        pool = POOL if POOL in self.splits else TRAIN
        return pool, np.searchsorted(self.splits[pool], self.splits[split])

    def seen(self, learned: np.ndarray, labelled: np.ndarray) -> Seen:
        """The record of a model that has learned these images, on top of what it inherited.

        Without a full pass it covers only the learned images, and decodes them only if few.
        """
        learned = np.concatenate([learned, *self.left_out.values()])
        sketches = None
        if self.checks:
            indices = np.union1d(learned, labelled)
            marks = self.checks.content_digests[indices]
            sketches = self.checks.sketches[indices]
        else:
            indices = np.unique(learned)
            marks = self.images.marks(indices)
            if len(indices) <= _MAX_QUICKLY_DECODED:
                sketches = self.images.sketches(indices)
        seen = Seen.of(
            marks,
            sketches,
            copies=self.relations.copies[indices],
            is_learned=np.isin(indices, learned),
            is_labelled=np.isin(indices, labelled),
        )
        return seen | self.inherited

    def fingerprint(self) -> Fingerprint:
        if self.checks and len(self.source) < _LARGE_SET:
            return fingerprint_images(self.source, self._by_fold(self.splits), self.checks)
        return fingerprint_splits(self.source, self._by_fold(self.assigned), self.checks)

    def differences(self, stored: Fingerprint) -> list[str]:
        return differences(stored, self.fingerprint())

    def _by_fold(self, splits: Splits) -> Splits:
        """With each fold as a split of its own, so that a resume notices if folds have changed."""
        if not self.folds.any():
            return splits
        by_fold = {}
        for number in range(1, self.folds.max() + 1):
            by_fold[f"{FOLD} {number}"] = np.flatnonzero(self.folds == number)
        always_trained = splits[TRAIN][self.folds[splits[TRAIN]] == 0]
        if self.relations.was_learned[always_trained].any():
            by_fold[TRAIN] = always_trained
        by_fold[TEST] = splits[TEST]
        return by_fold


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
    """Check a source's images, find those that belong together, and split them.

    `quick` is for a plan: it decodes all images only if they are few or already in the cache.
    """
    loader = _Loader(source, config, world, quick, earlier or Earlier())
    return loader.load(preprocessing, cache, embedder)


def decodes_lazily(source: Source, config: Config) -> bool:
    if config.data.decode == "auto":
        return len(source) >= _LARGE_SET
    return config.data.decode == "lazy"


class _Loader:
    """The steps of `load_dataset`, and the warnings and notes that they gather."""

    def __init__(
        self, source: Source, config: Config, world: World, quick: bool, earlier: Earlier
    ) -> None:
        self.config = config
        self.world = world
        self.quick = quick
        self.earlier = earlier
        self.is_lazy = decodes_lazily(source, config)
        self.warnings = list(source.warnings)
        self.notes = list(source.notes)
        validation_count = np.count_nonzero(source.is_in(VALIDATION))
        if config.data.folds and validation_count:
            self.notes.append(f"The {validation_count:,} validation image(s) join the folds.")
            source = pooled(source)
        self.source = source

    def load(
        self, preprocessing: Preprocessing, cache: Cache, embedder: Embedder | None
    ) -> Dataset:
        source = self.source
        data = self.config.data
        seed = self.config.seed

        threads = data.workers or cores_per_rank(self.world)
        images = ImageStore(source, preprocessing, data, threads, embedder)
        checks = self._check_images(images, cache)
        usable = checks.readable if checks else np.arange(len(source))

        relations = self._relate(images, checks)
        constraints = self._split_constraints(relations)

        # With folds, each fold makes its own validation split.
        fraction = 0.0 if data.folds else data.validation_fraction
        assigned = assign_splits(source, usable, constraints, fraction, seed)
        left_out = self._left_out(usable, assigned, relations)
        splits = self._used_images(assigned, images)
        if self.earlier.has_unlisted_sides and self.config.distill.teacher:
            splits = format_3_student_splits(source, splits, relations, seed)
        self._refuse_unusable(splits)

        folds = np.zeros(len(source), np.int64)
        if data.folds:
            folds = assign_folds(source, splits[TRAIN], constraints, data.folds, seed)

        dataset = Dataset(
            source=source,
            splits=splits,
            assigned=assigned,
            relations=relations,
            inherited=self.earlier.seen,
            left_out=left_out,
            images=images,
            preprocessing=preprocessing,
            warnings=self.warnings,
            notes=self.notes,
            is_lazy=self.is_lazy,
            checks=checks,
            folds=folds,
        )
        if self.earlier.sides:
            dataset = with_stored_sides(dataset, self.earlier.sides)
        dataset.notes.extend(findings.notes_about(dataset))
        dataset.warnings.extend(findings.warnings_about(dataset))
        return dataset

    def _check_images(self, images: ImageStore, cache: Cache) -> Checks | None:
        """The full pass, which decodes each image once. None where it is skipped."""
        count = len(self.source)
        if self.is_lazy:
            self._refuse_different_nodes(sampled_digests(self.source))
            self.notes.append(
                f"The {count:,} images are decoded when they are met, so copies are known only as "
                "whole files, and shots of one object only by following each other. "
                "data.decode=first checks all images beforehand, finds look-alikes, and caches "
                "them if they fit."
            )
            return None
        entry = images.plan_storage(cache)
        if self.quick and count > _MAX_QUICKLY_DECODED and not cache.has(entry):
            self.notes.append(
                f"The {count:,} images were not decoded. A run checks each before it starts."
            )
            return None
        checks = images.decode_all(cache, entry)
        try:
            self._refuse_different_nodes(zlib.crc32(checks.content_digests.tobytes()))
            self._report_unreadable(images, checks)
        except UserError:
            cache.discard(entry)  # the cause may pass, as when a share is mounted again
            raise
        return checks

    def _refuse_different_nodes(self, digest: object) -> None:
        if any(other != digest for other in self.world.gather(digest)):
            raise UserError("The nodes do not all have the same images under data.root.")

    def _report_unreadable(self, images: ImageStore, checks: Checks) -> None:
        unreadable = np.flatnonzero(checks.content_digests == 0).tolist()
        if not unreadable:
            return

        def explain() -> list[str]:
            named = unreadable[:_MAX_UNREADABLE_NAMED]
            return [f"{self.source.name(i)}: {images.why_unreadable(i)}" for i in named]

        reasons = self.world.on_main(explain)
        reasons += [""] * (len(unreadable) - len(reasons))  # so that `listing` counts the rest
        problem = f"{len(unreadable)} image(s) cannot be read:"
        problem += listing(reasons, _MAX_UNREADABLE_NAMED)
        if not self.config.data.skip_unreadable:
            raise UserError(f"{problem}\nSet data.skip_unreadable=true to train without them.")
        self.warnings.append(problem)

    def _relate(self, images: ImageStore, checks: Checks | None) -> Relations:
        source = self.source
        if checks:
            data = self.config.data
            return self.world.on_main(lambda: relate(source, images, checks, data, self.earlier))
        if self.quick:
            return Relations.of_copies(source, np.arange(len(source)))
        return self.world.on_main(lambda: relate_files(source, images, self.earlier))

    def _split_constraints(self, relations: Relations) -> Relations:
        """The relations that the split obeys, where they differ from those that are reported."""
        source = self.source
        if self.is_lazy and self.config.data.group_look_alikes and not source.groups:
            return replace(relations, families=in_sequences(source, relations.families))
        if self.earlier.has_unlisted_sides:
            return replace(relations, was_learned=np.zeros(len(source), bool))
        return relations

    def _left_out(self, usable: np.ndarray, assigned: Splits, relations: Relations) -> Splits:
        """The images that the user held out, and that `assign_splits` dropped."""
        source = self.source
        left_out = {}
        for split in (VALIDATION, TEST):
            held_out = usable[source.is_in(split)[usable]]
            left_out[split] = np.setdiff1d(held_out, assigned[split])
        train = usable[source.is_in(TRAIN)[usable]]
        self.warnings += findings.not_scored(source, left_out, train, relations.copies_and_groups)
        return left_out

    def _used_images(self, assigned: Splits, images: ImageStore) -> Splits:
        data = self.config.data
        splits = dict(assigned)
        if data.fraction and data.fraction < 1:
            for split in self._required_splits:
                splits[split] = subsample(self.source, splits[split], data.fraction)
            self.notes.append(
                f"{data.fraction:.0%} of the images train and validate (data.fraction)."
            )
        # A lazy run puts a blank in place of an unreadable image, and a blank must not be scored.
        if self.is_lazy and data.skip_unreadable and not self.quick:
            scored_split = TRAIN if data.folds else VALIDATION
            for split in (scored_split, TEST):
                readable = self.world.on_main(partial(images.readable, splits[split]))
                if lost := len(splits[split]) - len(readable):
                    self.warnings.append(
                        f"{lost} {split} image(s) cannot be read, and are not scored."
                    )
                splits[split] = readable
        return splits

    @property
    def _required_splits(self) -> list[str]:
        return [TRAIN] if self.config.data.folds else [TRAIN, VALIDATION]

    def _refuse_unusable(self, splits: Splits) -> None:
        labels = self.source.labels
        if len(labels.present(splits[TRAIN])) < labels.min_classes:
            raise UserError("The training split has readable images of fewer than two classes.")
        for split in self._required_splits:
            if not len(splits[split]):
                raise UserError(f"The {split} split has no readable images.")
