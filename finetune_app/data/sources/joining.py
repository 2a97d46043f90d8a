"""Join sources of files: `data.more_labels`, `data.corrections`, and an update's old images."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from finetune_app.core.cache import key_of
from finetune_app.core.config import DataConfig
from finetune_app.core.errors import UserError, counted, listing
from finetune_app.data.labels.columns import FROM_FOLDERS
from finetune_app.data.labels.kind import Labels, stacked
from finetune_app.data.samples import Coded, PackedNames, Source
from finetune_app.data.sources.label_file import list_label_files
from finetune_app.data.sources.walk import Globs
from finetune_app.data.text import spelling


def joined_sources(parts: Sequence[Source]) -> Source:
    """Sources of files as one, which has the first's root, notes and warnings."""
    first, *others = parts
    if not others:
        return first
    real_root = os.path.realpath(first.root)
    names = [first.name(index) for index in range(len(first))]
    for part in others:
        files = (os.path.realpath(part.path(index)) for index in range(len(part)))
        names += [Path(os.path.relpath(file, real_root)).as_posix() for file in files]

    groups = None
    if any(part.groups for part in parts):
        group_names = [name for part in parts for name in _group_names(part) or [""] * len(part)]
        groups = Coded.of(group or name for group, name in zip(group_names, names, strict=True))
    return replace(
        first,
        name_row=PackedNames(names),
        taken=None,
        splits=np.concatenate([part.splits for part in parts]),
        labels=stacked([part.labels for part in parts]),
        groups=groups,
        stamp=key_of([(part.stamp, part.rows.tolist()) for part in parts]),
        sizes=np.concatenate([np.asarray(part.sizes) for part in parts]),
    )


def with_more_labels(source: Source, path: Path, config: DataConfig) -> Source:
    """The file's relative paths start at its own folder. Its rows without a label add nothing."""
    listed = _list_addition(source, path, config, "data.more_labels")
    added = listed.take(listed.labels.labelled)
    warnings = added.warnings + _check_new_classes(source.labels, added.labels, path)
    labels = stacked([source.labels, added.labels])

    # Rows are numbered as in `labels`. Images go by their real paths, as `..` leaves a linked
    # folder through its target.
    real_root = os.path.realpath(source.root)
    kept = list(range(len(source)))
    names = [source.name(row) for row in kept]
    row_of = {os.path.realpath(source.path(row)): row for row in kept}
    conflicts = []
    for index in range(len(added)):
        row = len(source) + index
        file = os.path.realpath(added.path(index))
        names.append(Path(os.path.relpath(file, real_root)).as_posix())
        first = row_of.setdefault(file, row)
        if first == row:
            kept.append(row)
        elif labels.agree(first, row):
            labels.merge(first, row)
        else:
            conflicts.append(names[first])
    if conflicts:
        raise UserError(
            f"{path} gives other labels than these images have already. Correct one of the two:"
            f"{listing(conflicts)}"
        )

    groups = _group_names(source) + _group_names(added)
    note = f"{path} labels {len(added):,} of its {counted(len(listed), 'image')}."
    excluded = Globs(config.exclude)
    if count := sum(excluded.fit(names[row]) for row in kept[len(source) :]):
        note += f" {count:,} of those fit data.exclude, and are used as they have a label."
    return replace(
        source,
        name_row=PackedNames(names[row] for row in kept),
        splits=np.concatenate([source.splits, added.splits])[kept],
        labels=labels.take(kept),
        groups=Coded.of(groups[row] for row in kept) if source.groups else None,
        missing=source.missing + added.missing,
        warnings=source.warnings + warnings,
        notes=[*source.notes, " ".join([note, *added.notes])],
    )


def corrected(source: Source, path: Path, config: DataConfig) -> Source:
    """An image keeps its split, its group, and any label whose cell the file leaves empty."""
    config = replace(config, group_column=None, split_column=None)
    listed = _list_addition(source, path, config, "data.corrections")
    listed = listed.take(listed.labels.labelled)
    warnings = listed.warnings + _check_new_classes(source.labels, listed.labels, path)
    labels = stacked([source.labels, listed.labels])

    row_of = {os.path.realpath(source.path(row)): row for row in range(len(source))}
    files = [os.path.realpath(listed.path(index)) for index in range(len(listed))]
    if strangers := [file for file in files if file not in row_of] + listed.missing:
        problem = f"{path} corrects images that are not in this run's data:{listing(strangers)}"
        if not row_of.keys() & files:
            raise UserError(problem)
        warnings.append(problem)  # they may have been deleted since
    changed = 0
    for correction, file in enumerate(files, len(source)):
        if file in row_of:
            changed += not labels.agree(row_of[file], correction)
            cells = labels.targets[correction]
            old_cells = labels.targets[row_of[file]]
            labels.targets[row_of[file]] = np.where(np.isnan(cells), old_cells, cells)
    return replace(
        source,
        labels=labels.take(np.arange(len(source))),
        warnings=source.warnings + warnings,
        notes=[*source.notes, f"{path} changes the labels of {counted(changed, 'image')}."],
    )


def _list_addition(source: Source, path: Path, config: DataConfig, key: str) -> Source:
    if not path.is_file():
        raise UserError(f"{key} is not a file: {path.absolute()}")
    config = replace(
        config,
        labels=str(path),
        validation_labels=None,
        test_labels=None,
        root=None,
        header=True,
        label_pattern=None,
        split_column=None if config.split_column == FROM_FOLDERS else config.split_column,
    )
    kind = type(source.labels)
    listed = list_label_files(config, kind, source.classes, source.conventions, is_addition=True)
    if not (listed.labels.labelled.any() or listed.missing):
        raise UserError(
            f"{path} has no labels yet. Fill some in and save it: guesses do not count."
        )
    return listed


def _group_names(source: Source) -> list[str]:
    if not source.groups:
        return []
    return [source.groups.values[code] for code in source.groups.codes]


def _check_new_classes(old: Labels, new: Labels, path: Path) -> list[str]:
    """A new class may be meant, or a typo. Another column of labels is a mistake."""
    old_classes = {spelling(name).casefold() for name in old.classes}
    new_classes = [name for name in new.present() if spelling(name).casefold() not in old_classes]
    headers = old.headers(old.classes)
    if new_headers := set(old.headers(new_classes)) - set(headers):
        raise UserError(f"{path} has the column {min(new_headers)}, not {', '.join(headers)}.")
    return [f"{path} adds new labels:{listing(new_classes)}"] if new_classes else []
