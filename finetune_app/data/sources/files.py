"""Image files, labelled by their folders or by label files: to train on, or to score a model on."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from finetune_app.core.config import Config, DataConfig
from finetune_app.core.errors import UserError, counted, first_line, listing
from finetune_app.core.world import World, main_rank_first
from finetune_app.data.labels.from_names import NUMBERED_NAME, label_in_name
from finetune_app.data.labels.kind import Labels, for_scoring, with_groups
from finetune_app.data.labels.one_class import OneClass
from finetune_app.data.labels.spec import READING_KEYS, Conventions, LabelSpec
from finetune_app.data.labels.table import NoSuchColumn
from finetune_app.data.samples import MAX_IMAGES, Source, check_limit
from finetune_app.data.sources.archives import is_archive, listed, unpacked, unwrapped
from finetune_app.data.sources.folders import LabelsInNames, list_class_folders, list_images
from finetune_app.data.sources.joining import corrected, with_more_labels
from finetune_app.data.sources.label_file import NoPhotos, list_label_files
from finetune_app.data.sources.walk import Walker, existing_folder, file_state

GROUP_KEYS = ("group_column", "group_pattern")
# The keys of `data` that say where labels are and how they are read. A model fixes the others.
_SCORING_KEYS = {"root", "exclude", "skip_unreadable", *GROUP_KEYS, *READING_KEYS}
_SCORING_KEYS.remove("column_kinds")


def find(
    config: Config, world: World, kind: type[Labels], trained: "TrainedLabels | None" = None
) -> Source:
    data = config.data
    root = Path(str(data.root)).expanduser()
    if not data.labels and world.on_main(lambda: is_archive(root)):
        cache = Path(config.cache.dir).expanduser()
        folder = main_rank_first(world, lambda _: unwrapped(unpacked(root, cache)))
        data = replace(data, root=str(folder))

    def list_all() -> Source:
        if trained and data.labels:
            conventions = trained.spec.conventions
            source = list_label_files(
                data, kind, trained.classes, conventions, may_add_outputs=True
            )
        else:
            source = _list_files(data, kind, trained.classes if trained else ())
        for path in data.more_label_files:
            source = with_more_labels(source, Path(path).expanduser(), data)
        for path in data.correction_files:
            source = corrected(source, Path(path).expanduser(), data)
        return _stamped(source, data)

    return world.on_main(list_all)


def find_unlabelled(config: Config, world: World) -> Source:
    """The images of `distill.unlabelled`."""

    def list_all() -> Source:
        root = existing_folder(str(config.distill.unlabelled), "distill.unlabelled")
        source = list_images(root)
        check_limit(len(source), MAX_IMAGES, f"images under {root}")
        exists = np.array([os.path.exists(source.path(i)) for i in range(len(source))], bool)
        if not exists.any():
            raise UserError(" ".join([f"Found no images in {root}.", *source.warnings]))
        source.missing.extend(source.name(index) for index in np.flatnonzero(~exists).tolist())
        return _stamped(source.take(exists), config.data)

    return world.on_main(list_all)


def _list_files(
    config: DataConfig,
    kind: type[Labels],
    known: Sequence[str] = (),
    conventions: Conventions | None = None,
) -> Source:
    if config.labels:
        return list_label_files(config, kind, known, conventions)
    root = existing_folder(str(config.root), "data.root")
    if config.label_pattern and not _has_class_folders(root, config.label_pattern, kind, known):
        return list_label_files(config, kind, known, conventions)
    try:
        return list_class_folders(root, config)
    except LabelsInNames as finding:
        if not (finding.is_plain or set(finding.classes) & set(known)):
            raise
        source = list_label_files(replace(config, label_pattern=NUMBERED_NAME), kind, known)
        source.warnings.insert(0, finding.warning)
        return source


def _has_class_folders(root: Path, pattern: str, kind: type[Labels], known: Sequence[str]) -> bool:
    """A model that learned from file names may meet class folders later, and those count."""
    if not known or kind is not OneClass:
        return False
    names = list(Walker().names(root))
    folders = {folder for name in names for folder in name.split("/")[:-1]}
    fits_any = any(label_in_name(name, pattern) for name in names)
    return bool(folders & set(known)) or (bool(folders) and not fits_any)


def _stamped(source: Source, config: DataConfig) -> Source:
    """With its files' sizes, and a stamp that changes whenever one of them may have."""
    if missing := source.missing:
        problem = (
            f"{counted(len(missing), 'file', 'are')} missing from {source.root}:{listing(missing)}"
        )
        if not config.skip_unreadable:
            raise UserError(f"{problem}\nSet data.skip_unreadable=true to train without them.")
        source.warnings.append(problem)
    stamp = hashlib.sha256(bytes(source.root.resolve()))
    sizes = np.zeros(len(source), np.int64)
    for index in range(len(source)):
        name = source.name(index)
        state = file_state(os.path.join(source.root, name))
        stamp.update(ascii((name, state)).encode())
        sizes[index] = state[0]
    return replace(source, stamp=stamp.hexdigest(), sizes=sizes, missing=[])


# Labelled images to score a trained model on


@dataclass(frozen=True)
class TrainedLabels:
    """What a model keeps of the labels that it learned from."""

    kind: type[Labels]
    classes: Sequence[str]
    spec: LabelSpec
    root: Path | None = None  # where training found its images, if that folder is at hand
    grouping: Mapping[str, Any] = field(default_factory=dict)  # its values of GROUP_KEYS


def find_labelled(path: Path, trained: TrainedLabels, overrides: Mapping[str, Any]) -> Source:
    """A folder, an archive or a label file, read as in training. `overrides` are of `data`."""
    return listed(path, lambda path: _find_labelled(path, trained, overrides), unwrap=True)


def _find_labelled(path: Path, trained: TrainedLabels, overrides: Mapping[str, Any]) -> Source:
    settings = {**trained.spec.keys, **_scoring_settings(path, overrides)}
    grouping = {} if overrides.keys() & GROUP_KEYS else trained.grouping
    if not path.is_dir():
        settings.setdefault("group_column", grouping.get("group_column"))
    # This file may lack a column that training named, which is then found as in any label file.
    # Not so a column of measurements, as any other column of numbers could be taken for it.
    droppable = {"file_column", "split_column", "group_column"}
    if not trained.kind.numbers_among(trained.classes).all():
        droppable.add("label_column")
    droppable -= overrides.keys()

    warnings: list[str] = []
    while True:  # each retry adds the root or drops a key, so there are few
        config = DataConfig(**settings)
        try:
            source = list_labelled(config, trained.kind, trained.classes, trained.spec.conventions)
        except NoPhotos:
            if "root" in settings or not trained.root:
                raise
            settings["root"] = str(trained.root)
            warnings.append(
                f"{path} has no photos beside it. Using those in {trained.root}, as in training."
            )
        except UserError as error:
            cause = error.__cause__
            if not (isinstance(cause, NoSuchColumn) and cause.key in droppable):
                raise
            del settings[cause.key]
            warnings.append(f"Using other columns than training did. {first_line(error)}")
        else:
            source.warnings.extend(warnings)
            return _grouped_if_possible(source, grouping.get("group_pattern"))


def _grouped_if_possible(source: Source, pattern: str | None) -> Source:
    """By the pattern of training, which other files need not follow."""
    try:
        return with_groups(source, DataConfig(group_pattern=pattern))
    except UserError as error:
        source.warnings.append(f"Each image counts as its own group: {first_line(error)}")
        return source


def list_labelled(
    config: DataConfig,
    kind: type[Labels],
    classes: Sequence[str],
    conventions: Conventions | None = None,
) -> Source:
    """The images that this config names, with a model's classes in its order."""
    if not (config.labels or config.label_pattern) and kind is not OneClass:
        raise UserError("Class folders give one class an image. This model needs a label file.")
    return for_scoring(_list_files(config, kind, classes, conventions), config, classes)


def _scoring_settings(path: Path, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The path and the overrides, as the fields of a DataConfig."""
    if unknown := sorted(overrides.keys() - _SCORING_KEYS):
        allowed = ", ".join(sorted(_SCORING_KEYS))
        raise UserError(f"evaluate takes no {unknown[0]}. Its data keys: {allowed}.")
    if not path.exists():
        raise UserError(f"The folder or label file to score does not exist: {path.absolute()}")
    settings: dict[str, Any] = {"source": "csv", "labels": str(path)}
    if path.is_dir():
        if "root" in overrides:
            raise UserError(f"data.root goes with a label file, and {path} is a folder.")
        settings = {"source": "folder", "root": str(path)}
    # From Python, a root may be a Path and an ignored label a number.
    for key, value in overrides.items():
        settings[key] = str(value) if isinstance(value, Path) else value
    if "ignore_labels" in settings:
        settings["ignore_labels"] = [str(label) for label in settings["ignore_labels"]]
    return settings
