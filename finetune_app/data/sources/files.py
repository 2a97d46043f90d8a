"""Image files, labelled by their folders or by label files."""

import hashlib
import os
import shutil
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import BadZipFile, ZipFile

import numpy as np

from finetune_app.core.cache import key_of
from finetune_app.core.config import Config, DataConfig
from finetune_app.core.errors import UserError, first_line, listing
from finetune_app.core.world import World, in_turns
from finetune_app.data.labels.classes import for_scoring
from finetune_app.data.labels.columns import FROM_FOLDERS
from finetune_app.data.labels.kind import Labels, stacked
from finetune_app.data.labels.one_class import OneClass
from finetune_app.data.labels.spec import Conventions
from finetune_app.data.samples import MAX_IMAGES, Coded, PackedNames, Source, refuse_past
from finetune_app.data.sources.folders import list_class_folders, list_images, split_of
from finetune_app.data.sources.label_file import list_label_files
from finetune_app.data.sources.walk import Globs, existing_folder, file_state, subfolders
from finetune_app.data.text import spelling

# A zip archive of class folders, unpacked once into the cache.


def is_archive(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and path.is_file()


def unpacked(archive: Path, cache: Path) -> Path:
    """The folder that stands for the archive, below the one that is often packed around all."""
    try:
        with ZipFile(archive) as file:
            members = [
                (member.filename, member.file_size, member.CRC) for member in file.infolist()
            ]
            folder = cache / "archives" / key_of(members)
            if not folder.exists():
                _unpack(file, folder)
    except (BadZipFile, RuntimeError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot unpack {archive}: {first_line(error)}") from error
    while len(inner := subfolders(folder)) == 1 and not split_of(inner[0]):
        folder /= inner[0]
    return folder


def _unpack(file: ZipFile, folder: Path) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    size = sum(member.file_size for member in file.infolist())
    if size > shutil.disk_usage(folder.parent).free:
        raise UserError(f"{file.filename} holds {size / 1e9:.1f} GB, more than cache.dir has free.")
    with TemporaryDirectory(prefix=".partial-", dir=folder.parent) as scratch:
        (whole := Path(scratch, "whole")).mkdir()
        file.extractall(whole)
        try:
            whole.rename(folder)
        except OSError:
            if not folder.exists():  # else another run has just done the same
                raise


# `data.more_labels`: add the rows of further label files to class folders or a label file.


def with_more_labels(source: Source, path: Path, config: DataConfig) -> Source:
    """The file's relative paths start at its own folder. Its rows without a label add nothing."""
    if not path.is_file():
        raise UserError(f"data.more_labels is not a file: {path.absolute()}")
    alone = replace(config, labels=str(path), validation_labels=None, test_labels=None)
    split = None if config.split_column == FROM_FOLDERS else config.split_column
    alone = replace(alone, root=None, header=True, split_column=split)
    kind = type(source.labels)
    listed = list_label_files(alone, kind, source.classes, source.conventions, is_addition=True)
    added = listed.take(listed.labels.labelled)
    if not (len(added) or added.missing):
        raise UserError(
            f"{path} has no labels yet. Fill some in and save it: guesses do not count."
        )
    warnings = added.warnings + _new_classes(source.labels, added.labels, path)
    labels = stacked([source.labels, added.labels])

    # By real paths, as `..` leaves a linked folder through its target.
    start, kept, conflicts = os.path.realpath(source.root), list(range(len(source))), []
    names = list(map(source.name, kept))
    places = {os.path.realpath(source.path(index)): index for index in kept}
    for index in range(len(added)):
        file, at = os.path.realpath(added.path(index)), len(names)
        names.append(Path(os.path.relpath(file, start)).as_posix())
        if (first := places.setdefault(file, at)) == at:
            kept.append(at)
        elif labels.agree(first, at):
            labels.merge(first, at)
        else:
            conflicts.append(names[first])
    if conflicts:
        raise UserError(
            f"{path} gives other labels than these images have already. Correct one of the two:"
            f"{listing(conflicts)}"
        )
    groups = [
        own.values[code] for own in (source.groups, added.groups) if own for code in own.codes
    ]
    counted = f"{path} labels {len(added):,} of its {len(listed):,} image(s)."
    excluded = Globs(config.exclude)
    if count := sum(excluded.fit(names[at]) for at in kept[len(source) :]):
        counted += f" {count:,} of those fit data.exclude, and are used as they have a label."
    return replace(
        source,
        name_row=PackedNames(names[at] for at in kept),
        splits=np.concatenate([source.splits, added.splits])[kept],
        labels=labels.take(kept),
        groups=source.groups and Coded.of(groups[at] for at in kept),
        missing=source.missing + added.missing,
        warnings=source.warnings + warnings,
        notes=[*source.notes, " ".join([counted, *added.notes])],
    )


def _new_classes(old: Labels, new: Labels, path: Path) -> list[str]:
    """A new class may be meant, or a typo. Another column of labels is a mistake."""
    known = {spelling(name).casefold() for name in old.classes}
    others = [name for name in new.present() if spelling(name).casefold() not in known]
    headers = old.headers(old.classes)
    if strays := set(old.headers(others)) - set(headers):
        raise UserError(f"{path} has the column {min(strays)}, not {', '.join(headers)}.")
    return [f"{path} adds new labels:{listing(others)}"] if others else []


# Image files, labelled by their folders or by label files.


def find(config: Config, world: World, kind: type[Labels]) -> Source:
    data = config.data
    root, cache = (Path(str(path)).expanduser() for path in (data.root, config.cache.dir))
    if not data.labels and world.on_main(lambda: is_archive(root)):
        data = replace(data, root=str(in_turns(world, lambda _: unpacked(root, cache))))

    def list_all() -> Source:
        source = _list_files(data, kind)
        for path in data.more_label_files:
            source = with_more_labels(source, Path(path).expanduser(), data)
        return _stamped(source, data)

    return world.on_main(list_all)


def list_labelled(
    config: DataConfig,
    kind: type[Labels],
    classes: Sequence[str],
    conventions: Conventions | None = None,
) -> Source:
    """Images to score a model with these classes on."""
    if not config.labels and kind is not OneClass:
        raise UserError("Class folders give one class an image. This model needs a label file.")
    return for_scoring(_list_files(config, kind, classes, conventions), config, classes)


def find_unlabelled(config: Config, world: World) -> Source:
    def list_all() -> Source:
        root = existing_folder(str(config.distill.unlabelled), "distill.unlabelled")
        source = list_images(root)
        refuse_past(len(source), MAX_IMAGES, f"images under {root}")
        present = np.array([os.path.exists(source.path(i)) for i in range(len(source))], bool)
        if not present.any():
            raise UserError(" ".join([f"Found no images in {root}.", *source.warnings]))
        source.missing.extend(map(source.name, np.flatnonzero(~present).tolist()))
        return _stamped(source.take(present), config.data)

    return world.on_main(list_all)


def _list_files(
    config: DataConfig,
    kind: type[Labels],
    known: Sequence[str] = (),
    conventions: Conventions | None = None,
) -> Source:
    if config.labels:
        return list_label_files(config, kind, known, conventions)
    return list_class_folders(existing_folder(str(config.root), "data.root"), config)


def _stamped(source: Source, config: DataConfig) -> Source:
    if missing := source.missing:
        problem = f"{len(missing)} file(s) are missing from {source.root}:{listing(missing)}"
        if not config.skip_unreadable:
            raise UserError(f"{problem}\nSet data.skip_unreadable=true to train without them.")
        source.warnings.append(problem)
    stamp, sizes = hashlib.sha256(bytes(source.root.resolve())), np.zeros(len(source), np.int64)
    for index in range(len(source)):
        state = file_state(os.path.join(source.root, name := source.name(index)))
        stamp.update(ascii((name, state)).encode())
        sizes[index] = state[0]
    return replace(source, stamp=stamp.hexdigest(), sizes=sizes, missing=[])
