"""The data set of a run: a source whose images are checked, split and ready to read."""

import zlib
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from finetune_app.core.cache import Cache
from finetune_app.core.config import Config
from finetune_app.core.errors import UserError, counted, listing
from finetune_app.core.hardware import decoding_threads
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
from finetune_app.data.samples import SPLITS, TEST, TRAIN, VALIDATION, Source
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
_LAZY_NOTE = (
    "The {:,} images are decoded when they are met, so copies are known only as whole files, and "
    "shots of one object only by following each other. data.decode=first checks all images "
    "beforehand, finds look-alikes, and caches them if they fit."
)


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
    def has_users_validation(self) -> bool:
        """Whether the user gave the validation split, where the run would else hold one out."""
        return bool(self.source.splits[self.splits[VALIDATION]].any())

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
    data = config.data
    earlier = earlier or Earlier()
    is_lazy = decodes_lazily(source, config)
    # A copy, to which the steps below add their notes and warnings.
    source = replace(source, notes=list(source.notes), warnings=list(source.warnings))
    if data.folds and source.is_in(VALIDATION).any():
        source.notes.append("The validation images join the folds.")
        source = pooled(source)

    # Check the images.
    threads = decoding_threads(data.workers, world)
    images = ImageStore(source, preprocessing, data, threads, embedder)
    checks = None
    if is_lazy:
        _refuse_different_nodes(sampled_digests(source), world)
        source.notes.append(_LAZY_NOTE.format(len(source)))
    else:
        checks = _check_images(source, images, cache, world, quick)

    # Find those that belong together.
    if checks:
        relations = world.on_main(lambda: relate(source, images, checks, data, earlier))
    elif quick:
        relations = Relations.of_copies(source, np.arange(len(source)))
    else:
        relations = world.on_main(lambda: relate_files(source, images, earlier))
    # The split obeys these, while `relations` is what gets reported.
    constraints = relations
    if is_lazy and data.group_look_alikes and not source.groups:
        constraints = replace(relations, families=in_sequences(source, relations.families))
    elif earlier.has_unlisted_sides:
        constraints = replace(relations, was_learned=np.zeros(len(source), bool))

    # Split them.
    usable = checks.readable if checks else np.arange(len(source))
    users_splits = {split: usable[source.is_in(split)[usable]] for split in SPLITS}
    # With folds, each fold makes its own validation split.
    needs_validation = not (data.folds or _has_one_label_a_class(source, constraints))
    fraction = data.validation_fraction if needs_validation else 0.0
    assigned = assign_splits(source, users_splits, constraints, fraction, config.seed)
    left_out = {
        split: np.setdiff1d(users_splits[split], assigned[split]) for split in (VALIDATION, TEST)
    }
    source.warnings.extend(
        findings.not_scored(source, left_out, users_splits[TRAIN], relations.copies_and_groups)
    )

    # Narrow the splits to the images that the run uses.
    splits = dict(assigned)
    required = [TRAIN, VALIDATION] if needs_validation else [TRAIN]
    if data.fraction and data.fraction < 1:
        splits |= {split: subsample(source, splits[split], data.fraction) for split in required}
        source.notes.append(
            f"{data.fraction:.0%} of the images train and validate (data.fraction)."
        )
    if is_lazy and data.skip_unreadable and not quick:
        for split in (TRAIN if data.folds else VALIDATION, TEST):
            splits[split] = _scorable(source, images, split, splits[split], world)
    if earlier.has_unlisted_sides and config.distill.teacher:
        splits = format_3_student_splits(source, splits, relations, config.seed)
    _refuse_unusable(source, splits, required)

    folds = np.zeros(len(source), np.int64)
    if data.folds:
        folds = assign_folds(source, splits[TRAIN], constraints, data.folds, config.seed)

    dataset = Dataset(
        source=source,
        splits=splits,
        assigned=assigned,
        relations=relations,
        inherited=earlier.seen,
        left_out=left_out,
        images=images,
        preprocessing=preprocessing,
        warnings=source.warnings,
        notes=source.notes,
        is_lazy=is_lazy,
        checks=checks,
        folds=folds,
    )
    if earlier.sides:
        dataset = with_stored_sides(dataset, earlier.sides)
    dataset.notes.extend(findings.notes_about(dataset))
    dataset.warnings.extend(findings.warnings_about(dataset))
    return dataset


def _has_one_label_a_class(source: Source, relations: Relations) -> bool:
    """That is enough where the classes' names help, and leaves no image to hold out."""
    if not source.has_class_names:
        return False
    train = source.is_in(TRAIN)
    _, firsts = np.unique(relations.families[train], return_index=True)
    return bool(np.bincount(source.targets[train][firsts]).max() == 1)


def decodes_lazily(source: Source, config: Config) -> bool:
    if config.data.decode == "auto":
        return len(source) >= _LARGE_SET
    return config.data.decode == "lazy"


def _check_images(
    source: Source, images: ImageStore, cache: Cache, world: World, quick: bool
) -> Checks | None:
    """The full pass, which decodes each image once. None if a plan skips it."""
    entry = images.plan_storage(cache)
    if quick and len(source) > _MAX_QUICKLY_DECODED and not cache.has(entry):
        source.notes.append(
            f"The {len(source):,} images were not decoded. A run checks each before it starts."
        )
        return None
    checks = images.decode_all(cache, entry)
    try:
        _refuse_different_nodes(zlib.crc32(checks.content_digests.tobytes()), world)
        _report_unreadable(source, images, checks, world)
    except UserError:
        cache.discard(entry)  # the cause may pass, as when a share is mounted again
        raise
    return checks


def _refuse_different_nodes(digest: object, world: World) -> None:
    if any(other != digest for other in world.gather(digest)):
        raise UserError("The nodes do not all have the same images under data.root.")


def _report_unreadable(source: Source, images: ImageStore, checks: Checks, world: World) -> None:
    unreadable = np.flatnonzero(checks.content_digests == 0).tolist()
    if not unreadable:
        return

    def explain() -> list[str]:
        named = unreadable[:_MAX_UNREADABLE_NAMED]
        return [f"{source.name(i)}: {images.why_unreadable(i)}" for i in named]

    reasons = world.on_main(explain)
    reasons += [""] * (len(unreadable) - len(reasons))  # so that `listing` counts the rest
    problem = f"{counted(len(unreadable), 'image')} cannot be read:"
    problem += listing(reasons, _MAX_UNREADABLE_NAMED)
    if not images.skips_unreadable:
        raise UserError(f"{problem}\nSet data.skip_unreadable=true to train without them.")
    source.warnings.append(problem)


def _scorable(
    source: Source, images: ImageStore, split: str, indices: np.ndarray, world: World
) -> np.ndarray:
    """A lazy run puts a blank in place of an unreadable image, and a blank must not be scored."""
    readable = world.on_main(lambda: images.readable(indices))
    if lost := len(indices) - len(readable):
        source.warnings.append(
            f"{counted(lost, f'{split} image')} cannot be read, and so cannot be scored."
        )
    return readable


def _refuse_unusable(source: Source, splits: Splits, required: list[str]) -> None:
    learned = source.inherited_classes.union(source.labels.present(splits[TRAIN]))
    if len(learned) < source.labels.min_classes:
        raise UserError("The training split has readable images of fewer than two classes.")
    for split in required:
        if not len(splits[split]):
            raise UserError(f"The {split} split has no readable images.")
