"""`+experiment=update`: a model's own classes and images, joined with the new ones.

With its old images at hand, the run is an ordinary one on all of them. Without, the features that
the model folder stores take their place, and only the head is fitted.
"""

import copy
import os
import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np
import torch

from finetune_app.core import migrate
from finetune_app.core.config import Config, DataConfig, TaskConfig
from finetune_app.core.errors import UserError, as_user_error, counted
from finetune_app.core.files import replacing
from finetune_app.core.hardware import decoding_threads
from finetune_app.core.run_folder import RunFolder
from finetune_app.core.world import World
from finetune_app.data.copies import Seen
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.data.labels.spec import READING_KEYS
from finetune_app.data.samples import SPLITS, TEST, TRAIN, VALIDATION, Source
from finetune_app.data.sources import open_source
from finetune_app.data.sources.files import GROUP_KEYS, TrainedLabels
from finetune_app.data.sources.joining import joined_sources
from finetune_app.data.split import pooled
from finetune_app.data.store import file_digests
from finetune_app.models.for_updates import FEATURES, GoneImages, History, StoredFeatures
from finetune_app.models.heads.kinds import POOLED
from finetune_app.models.model_folder import SEEN
from finetune_app.models.origin import CONFIG, Origin, model_path, read_origin
from finetune_app.tasks.metrics import scores_by_class
from finetune_app.tasks.registry import stored_task
from finetune_app.tasks.task import Task
from finetune_app.tracking.wording import names_text

# Of the old images. The few that a user has thrown out since should not forbid a thaw.
_MIN_SHARE_AT_HAND = 0.9
_MIN_SHARE_OF_A_CLASS = 0.5
# With fewer images of a class that has a name, a thaw would lose more of that than it could learn.
_MIN_IMAGES_TO_THAW = 10
_PATH_KEYS = ("root", "labels", "validation_labels", "test_labels")
_LISTING_KEYS = ("source", "exclude", "group_column", "group_pattern", "label_case")


@dataclass(frozen=True)
class Parent:
    """The model that a run updates, apart from its weights."""

    folder: Path
    name: str
    origin: Origin
    task: Task
    seen: Seen
    history: History
    features: StoredFeatures | None

    @classmethod
    def read(cls, folder: Path) -> "Parent":
        origin = read_origin(folder)
        if not origin.classes:
            raise UserError(
                f"+experiment=update needs a model folder that a run wrote, and {folder} is none. "
                "To start from other weights, use model.weights with +experiment=folder."
            )
        with as_user_error(f"Cannot read {folder}", BadZipFile, KeyError, ValueError):
            arrays = dict(np.load(folder / SEEN)) if (folder / SEEN).is_file() else {}
            features = StoredFeatures.load(folder)
        seen = Seen.from_arrays(arrays)
        history = History.from_arrays(arrays)
        run = RunFolder(folder.resolve().parent)
        if "history" not in arrays and (trained := migrate.data_of_run(run, folder)):
            config, working_folder = trained
            history = History(
                data_settings(config.data, origin.classes, working_folder), config.augment.flip
            )
        if not len(history.marks):
            history = replace(history, marks=seen.marks[seen.is_learned & seen.is_labelled])
        name = str(arrays.get("name", run.path.name if folder.name == "model" else folder.name))
        task = stored_task(origin.task, origin.classes)
        return cls(folder, name, origin, task, seen, history, features)

    def copy_to(self, folder: Path) -> None:
        """So that a resume needs the parent no more than it needs the starting weights."""
        shutil.rmtree(folder, ignore_errors=True)
        arrays: dict[str, Any] = {"name": self.name}
        arrays |= self.seen.to_arrays() | self.history.to_arrays()
        with replacing(folder / SEEN) as scratch:
            np.savez(scratch, **arrays)
        for name in (FEATURES, CONFIG):
            if (self.folder / name).exists():
                shutil.copyfile(self.folder / name, folder / name)

    def open(self, config: Config, world: World) -> Source:
        """The images of this config, with labels that are read as the model's were."""
        task = self.task
        trained = TrainedLabels(task.label_kind, task.classes, copy.deepcopy(task.label_spec))
        return open_source(config, world, task.label_kind, trained)

    def values_for(self, request: Config) -> dict[str, Any]:
        """What the request leaves at its default is as it was for this model."""
        if request.task.name not in (TaskConfig().name, self.task.name):
            raise UserError(f"An update keeps the model's task, which is task={self.task.name}.")
        assert self.origin.preprocessing
        record = self.origin.preprocessing.to_record()
        _, height, width = record["input_size"]
        inherited = {
            **self.task.label_spec.keys,
            "image_size": height if height == width else [height, width],
            "fit": self.origin.preprocessing.fit,
            "value_range": record["value_range"],
            "mean": record["mean"],
            "std": record["std"],
            "bands": record.get("bands"),
            "skip_unreadable": any(old["skip_unreadable"] for old in self.history.sources),
        }
        for key in ("file_column", "split_column"):  # the new label file need not have them
            inherited.pop(key, None)
        if self.task.label_kind.headers(self.task.classes):  # nor a column for every output
            inherited.pop("label_column", None)
        values: dict[str, Any] = {"task.name": self.task.name}
        for key, value in inherited.items():
            if getattr(request.data, key) == getattr(DataConfig(), key):
                values[f"data.{key}"] = value
        if request.augment.flip == "auto" and self.history.flip is not None:
            values["augment.flip"] = self.history.flip
        return values


@dataclass(frozen=True)
class Update:
    parent: Parent
    values: dict[str, Any]  # for the plan, by their dotted keys
    source: Source  # with the parent's classes first
    has_old_images: bool

    @property
    def names(self) -> torch.Tensor | None:
        names = self.parent.history.names
        return None if names is None else torch.from_numpy(names)

    def without_held_out(self, seen: Seen) -> Seen:
        """Under a new head, the images that only the parent's head learned are unseen again."""
        if not self.has_old_images:
            return seen
        was_held_out = np.isin(seen.marks, self.parent.history.held_out_marks)
        return replace(seen, is_learned=seen.is_learned & ~was_held_out)

    def gone_images(self, source: Source) -> GoneImages | None:
        if self.has_old_images or not self.parent.features:
            return None
        return GoneImages.of(self.parent.features, self.parent.task.classes, source.labels)

    def history_with(self, latest: History) -> History:
        """The new model's, from that of this run alone."""
        earlier = self.parent.history
        others = [settings for settings in earlier.sources if settings not in latest.sources]
        history = replace(latest, sources=latest.sources + others, names=earlier.names)
        if self.has_old_images:
            return history
        return replace(
            history,
            marks=np.union1d(latest.marks, earlier.marks),
            held_out_marks=np.union1d(latest.held_out_marks, earlier.held_out_marks),
        )

    def summary(self) -> dict[str, Any]:
        old_classes = self.parent.task.classes
        known = set(old_classes)
        return {
            "parent": self.parent.name,
            "has_old_images": self.has_old_images,
            "has_names": self.names is not None,
            "old_classes": old_classes,
            "new_classes": [name for name in self.source.classes if name not in known],
        }

    def check_preprocessing(self, preprocessing: Preprocessing) -> None:
        assert self.parent.origin.preprocessing
        stored = self.parent.origin.preprocessing.to_record()
        for key, value in preprocessing.to_record().items():
            if key != "is_deep" and not self.has_old_images and value != stored.get(key):
                raise UserError(
                    f"Without its old images, the model's {key} must stay {stored.get(key)}, and "
                    f"these settings or images make it {value}."
                )


class _Listed(NamedTuple):
    source: Source
    marks: np.ndarray  # each file's digest, or 0 if it cannot be read


def open_update(request: Config, world: World, resumed: RunFolder | None) -> Update:
    folder = resumed.parent if resumed else model_path(str(request.model.weights))
    parent = world.on_main(lambda: Parent.read(folder))
    values = parent.values_for(request)
    values |= world.on_main(lambda: _grouping_that_fits(parent, request.with_values(values)))
    config = request.with_values(values)
    threads = decoding_threads(config.data.workers, world)

    new = parent.open(config, world)
    if parent.history.grouping and not new.groups:
        new.warnings.append(
            "The model was trained with groups, and its data.group_column or data.group_pattern "
            "does not fit these images. Set one, or a group may lie on both sides of the split."
        )
    new_marks = world.on_main(lambda: file_digests(new, np.arange(len(new)), threads))
    old = [] if new.load_row else world.on_main(lambda: _old_images(parent, config, threads))
    whole, marks = _joined([_Listed(new, new_marks), *old])
    lack = _what_is_lacking(parent, whole, marks)
    if parent.history.names is not None:
        whole = _with_names(whole, parent, config)
    if not lack:
        return _with_old_images(Update(parent, values, whole, True), request, len(new), marks)
    if not parent.features:
        raise UserError(
            f"This model can be updated only with its old images, and {lack}. It stores no "
            "features of them: it has a patch head, was cut short by run.max_steps, or is from an "
            "earlier release. Put them back where they were, or add them to the new ones."
        )
    return _without_old_images(Update(parent, values, new, False), config, new_marks, lack)


def _grouping_that_fits(parent: Parent, config: Config) -> dict[str, Any]:
    """The parent's keys, unless the request has its own or the new images cannot take them."""
    has_its_own = any(getattr(config.data, key) for key in GROUP_KEYS)
    if parent.history.grouping and not has_its_own:
        values = {f"data.{key}": value for key, value in parent.history.grouping.items()}
        with suppress(UserError):
            parent.open(config.with_values(values), World())
            return values
    return {}


def _old_images(parent: Parent, config: Config, threads: int) -> list[_Listed]:
    """From each place that the model learned from, if that still holds any of its images."""
    parts = []
    for settings in parent.history.sources:
        settings = settings | {"skip_unreadable": True}
        labelled_for = settings.pop("classes")
        try:
            source = parent.open(replace(config, data=DataConfig(**settings)), World())
        except UserError:  # they are gone
            continue
        if source.targets.ndim > 1:  # a list of labels says nothing of those that came later
            labels = source.labels.renamed({name: name for name in labelled_for}, source.classes)
            source = replace(source, labels=labels)
        marks = file_digests(source, np.arange(len(source)), threads)
        if np.isin(marks, parent.history.marks).any() or not len(parent.history.marks):
            parts.append(_Listed(source.take(marks != 0), marks[marks != 0]))
    return parts


def _joined(parts: list[_Listed]) -> _Listed:
    """An image in several parts has the first one's labels, and the others' in its gaps."""
    source = joined_sources([part.source for part in parts])
    marks = np.concatenate([part.marks for part in parts])
    part_of = np.repeat(np.arange(len(parts)), [len(part.marks) for part in parts])
    _, firsts, files = np.unique(marks, return_index=True, return_inverse=True)
    first_of = firsts[files]
    is_repeated = part_of != part_of[first_of]
    if source.targets.ndim > 1:
        for row in np.flatnonzero(is_repeated):
            cells = source.targets[first_of[row]]
            np.copyto(cells, source.targets[row], where=np.isnan(cells))
    return _Listed(source.take(~is_repeated), marks[~is_repeated])


def _what_is_lacking(parent: Parent, source: Source, marks: np.ndarray) -> str:
    """Of the old images, in words. Empty if they are at hand."""
    old_marks = parent.history.marks
    at_hand = int(np.isin(old_marks, marks).sum())
    if at_hand < _MIN_SHARE_AT_HAND * len(old_marks):
        return f"{len(old_marks) - at_hand:,} of its {len(old_marks):,} images are not at hand"
    classes = parent.task.classes
    needed = np.full(len(classes), parent.history.names is None)  # a name needs no image
    if parent.features:
        learned = parent.task.label_kind(classes, parent.features.train.targets)
        needed = _MIN_SHARE_OF_A_CLASS * learned.counts()
    present = source.labels.present(~source.is_in(TEST))
    short = [
        name for name, count in zip(classes, needed, strict=True) if present.get(name, 0) < count
    ]
    return f"the images of {names_text(short, 10)} are not at hand" if short else ""


def _with_old_images(update: Update, request: Config, new_count: int, marks: np.ndarray) -> Update:
    """The validation split must hold both old and new images. The new ones come first."""
    source = update.source
    is_old = np.arange(len(source)) >= new_count
    is_validation = source.is_in(VALIDATION)
    if is_validation[~is_old].any():
        was_held_out = np.isin(marks, update.parent.history.held_out_marks)
        splits = source.splits.copy()
        splits[is_old & was_held_out & source.is_in(TRAIN)] = SPLITS.index(VALIDATION)
        source = replace(source, splits=splits)
    elif is_validation.any():  # the run then draws them again first, and no refit may learn them
        source = pooled(source)
        if request.train.refit == "auto":
            update = replace(update, values=update.values | {"train.refit": "false"})
    if update.parent.history.sources or update.names is None:  # a zero-shot model has none
        source.notes.append(
            "The model's old images are still there, so it learns from old and new together. "
            f"{counted(is_old.sum(), 'old image', 'are')} added to the data that you named."
        )
    return replace(update, source=source)


def _with_names(source: Source, parent: Parent, config: Config) -> Source:
    """Its inherited classes are those that rest on their names, as they have few images."""
    assert parent.history.names is not None
    if config.distill.teacher or config.model.head_type not in ("auto", POOLED):
        raise UserError(
            "The names of a zero-shot model's classes go with neither another model.head_type nor "
            "distill.teacher. To train without them, use model.weights with +experiment=folder."
        )
    counts = source.labels.present(source.is_in(TRAIN))
    if len(counts) < 2 and not parent.features:
        raise UserError("To weigh the names against labels, label images of two classes or more.")
    named = parent.task.classes[: len(parent.history.names)]
    few = [name for name in named if counts.get(name, 0) < _MIN_IMAGES_TO_THAW]
    return replace(source, inherited_classes=frozenset(few), has_class_names=True)


def _without_old_images(update: Update, config: Config, marks: np.ndarray, lack: str) -> Update:
    for key, value in (
        ("data.folds", config.data.folds),
        ("distill.teacher", config.distill.teacher),
    ):
        if value:
            raise UserError(f"{key} needs the model's old images, and {lack}.")
    head = update.parent.origin.head
    if config.model.head_type not in ("auto", head.kind if head else POOLED):
        raise UserError(f"Another model.head_type needs the model's old images, and {lack}.")
    source = update.source
    is_stored = np.isin(marks, update.parent.history.marks) & ~source.is_in(TEST)
    if not (source.is_in(TRAIN) & ~is_stored).any():
        raise UserError("The model has learned from all of these images already. Name new ones.")
    if is_stored.any():
        source.warnings.append(
            f"{is_stored.sum():,} of these images are left out, as the model's stored features "
            "hold them already, under the labels that they had then."
        )
    source.notes.append(
        f"The model's stored features stand in for its old images, as {lack}. So its body stays "
        "as it is, and its head is fitted to the old and the new images together."
    )
    assert update.parent.features
    if update.parent.features.held_out.was_learned.any():
        source.warnings.append(
            "The validation scores of the old classes are too high: the model's body was trained "
            "on the images whose features it stores for them."
        )
    inherited = frozenset(update.parent.task.classes)
    return replace(update, source=replace(source.take(~is_stored), inherited_classes=inherited))


def data_settings(
    data: DataConfig, classes: list[str], working_folder: str = ""
) -> list[dict[str, Any]]:
    """The keys that list these images again from anywhere, as an item of `History.sources`."""
    if data.source not in ("folder", "csv"):
        return []

    def absolute(path: str) -> str:
        return os.path.abspath(os.path.join(working_folder, os.path.expanduser(path)))

    settings = {key: getattr(data, key) for key in (*_LISTING_KEYS, *READING_KEYS)}
    settings |= {key: absolute(getattr(data, key)) for key in _PATH_KEYS if getattr(data, key)}
    settings["more_labels"] = [absolute(path) for path in data.more_label_files]
    settings["corrections"] = [absolute(path) for path in data.correction_files]
    return [settings | {"skip_unreadable": data.skip_unreadable, "classes": classes}]


def scores_apart(summary: dict[str, Any]) -> dict[str, Any]:
    """For each split, the mean score of the old classes and of the new, and those with no score."""
    update = summary["update"]
    apart: dict[str, Any] = {}
    for split in (VALIDATION, TEST):
        if not summary[split]:
            apart[split] = None
            continue
        by_class = scores_by_class(summary[split])
        apart[split] = {"unmeasured": [c for c in summary["classes"] if c not in by_class]}
        for age in ("old", "new"):
            measured = [by_class[name] for name in update[f"{age}_classes"] if name in by_class]
            apart[split][age] = {}
            for metric in dict.fromkeys(score.metric for score in measured):
                values = [score.value for score in measured if score.metric == metric]
                apart[split][age][metric] = fmean(values)
    return apart
