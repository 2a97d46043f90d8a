"""`data.more_labels`: add the rows of further label files to class folders or a label file."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from finetune_app.config import DataConfig
from finetune_app.data.classes import Labels, joined_labels, spelling
from finetune_app.data.label_file import list_label_files
from finetune_app.data.labels.columns import FROM_FOLDERS
from finetune_app.data.outputs import column_and_label
from finetune_app.data.samples import COLUMNS, NUMBERS, ONE, Coded, Listing, PackedNames
from finetune_app.runtime.errors import UserError, listing


def with_more_labels(
    root: Path, found: Listing, path: Path, config: DataConfig, kind: str
) -> Listing:
    """The file's relative paths start at its own folder. Its rows without a label add nothing."""
    if not path.is_file():
        raise UserError(f"data.more_labels is not a file: {path.absolute()}")
    alone = replace(config, labels=str(path), validation_labels=None, test_labels=None)
    split = None if config.split_column == FROM_FOLDERS else config.split_column
    alone = replace(alone, root=None, header=True, split_column=split)
    added = list_label_files(alone, kind, found.classes)
    old, new = (Labels(kind, own.classes, own.targets) for own in (found, added))
    if not len(rows := np.flatnonzero(new.labelled)) and not added.missing:
        raise UserError(
            f"{path} has no labels yet. Fill some in and save it: guesses do not count."
        )
    new.targets = new.targets[rows]
    warnings = _new_classes(old, new, path)
    labels = joined_labels([old, new])

    # By real paths, as `..` leaves a linked folder through its target.
    start, before = os.path.realpath(root), len(found.splits)
    names = [found.names[row] for row in range(before)]
    places = {os.path.realpath(root / name): row for row, name in enumerate(names)}
    kept, conflicts = list(range(before)), []
    for at, row in enumerate(rows.tolist(), before):
        file = os.path.realpath(path.parent / added.names[row])
        names.append(Path(os.path.relpath(file, start)).as_posix())
        if (first := places.setdefault(file, at)) == at:
            kept.append(at)
        elif not _merge(labels, first, at):
            conflicts.append(names[first])
    if conflicts:
        raise UserError(
            f"{path} gives other labels than these images have already. Correct one of the two:"
            f"{listing(conflicts)}"
        )
    counted = f"{path} labels {len(rows):,} of its {len(added.splits):,} image(s)."
    groups = None
    if found.groups and added.groups:
        cells = [found.groups.values[code] for code in found.groups.codes]
        cells += (added.groups.values[code] for code in added.groups.codes[rows])
        groups = Coded.of(cells[row] for row in kept)
    return replace(
        found,
        names=PackedNames(names[row] for row in kept),
        splits=np.concatenate([found.splits, added.splits[rows]])[kept],
        classes=labels.classes,
        targets=labels.targets[kept],
        groups=groups,
        missing=found.missing + added.missing,
        warnings=found.warnings + warnings,
        notes=[*found.notes, " ".join([counted, *added.notes])],
    )


def _new_classes(old: Labels, new: Labels, path: Path) -> list[str]:
    """A new class may be meant, or a typo. Another column of labels is a mistake."""
    known = {spelling(name).casefold() for name in old.classes}
    others = [name for name in new.counts() if spelling(name).casefold() not in known]
    if old.kind in (NUMBERS, COLUMNS):
        columns = dict.fromkeys(column_and_label(name)[0] for name in old.classes)
        if strays := {column_and_label(name)[0] for name in others} - columns.keys():
            raise UserError(f"{path} has the column {min(strays)}, not {', '.join(columns)}.")
    return [f"{path} adds new labels:{listing(others)}"] if others else []


def _merge(labels: Labels, first: int, other: int) -> bool:
    """Fills in what the first row lacks. Returns whether the two rows agree."""
    targets = labels.targets
    if labels.kind == ONE:
        targets[first] = targets[other] if targets[first] < 0 else targets[first]
        return len({spelling(labels.classes[targets[row]]) for row in (first, other)}) == 1
    targets[first] = np.where(np.isnan(targets[first]), targets[other], targets[first])
    return bool(((targets[first] == targets[other]) | np.isnan(targets[other])).all())
