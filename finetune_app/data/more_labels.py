"""`data.more_labels`: add the rows of further label files to class folders or a label file."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from finetune_app.config import DataConfig
from finetune_app.data.label_file import list_label_files
from finetune_app.data.labels.columns import FROM_FOLDERS
from finetune_app.data.labels.kind import Labels, stacked
from finetune_app.data.samples import Coded, PackedNames, Source
from finetune_app.data.text import spelling
from finetune_app.data.walk import Globs
from finetune_app.runtime.errors import UserError, listing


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
