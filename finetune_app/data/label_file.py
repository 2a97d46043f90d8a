"""Match the rows of label files with the images under `data.root`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from finetune_app.config import DataConfig
from finetune_app.data.labels.columns import FROM_FOLDERS
from finetune_app.data.labels.locate import Locator
from finetune_app.data.labels.rows import LabelRows, read_rows
from finetune_app.data.labels.table import TableError
from finetune_app.data.layout import split_of
from finetune_app.data.samples import (
    NUMBERS,
    ONE,
    SEVERAL,
    SPLITS,
    TRAIN,
    UNLABELLED,
    Coded,
    Listing,
    PackedNames,
    split_codes,
    visible,
)
from finetune_app.data.walk import Walker, existing_folder
from finetune_app.runtime.errors import UserError, listing

# A wrong root shows long before the last row.
_MISSING_UNTIL_GIVING_UP = 1000


class _Row(NamedTuple):
    number: int  # over all label files
    line: int
    split: str
    group: str


def label_paths(config: DataConfig) -> tuple[Path, dict[str, Path]]:
    """The root of the images, and each split's label file."""
    paths = {}
    for split, key in zip(SPLITS, ("labels", "validation_labels", "test_labels"), strict=True):
        if written := getattr(config, key):
            paths[split] = Path(written).expanduser()
            if not paths[split].is_file():
                raise UserError(f"data.{key} is not a file: {paths[split].absolute()}")
    folders = [path.parent for path in paths.values()]
    above = (
        folders[0] if len(set(folders)) == 1 else os.path.commonpath(map(os.path.abspath, folders))
    )
    return existing_folder(config.root or above, "data.root"), paths


def list_label_files(config: DataConfig, kind: str, known: Sequence[str] = ()) -> Listing:
    """`known` are the classes of a trained model, where the labels are to score it."""
    root, paths = label_paths(config)
    walker = Walker(config, paths.values())
    locator = Locator(root, walker, config)
    tables: list[LabelRows] = []
    by_image: dict[str, list[_Row]] = {}
    missing: list[str] = []
    for own_split, path in paths.items():
        first = sum(len(earlier.lines) for earlier in tables)
        folder = os.path.relpath(path.parent, root) if len(paths) > 1 else ""
        try:
            if tables:  # another split's file is read in terms of the first
                table = read_rows(path, config, kind, own_split, tables[0].classes)
            else:
                table = read_rows(path, config, kind, None, known)
            for at, (line, file) in enumerate(zip(table.lines, table.files, strict=True)):
                split = table.splits[at] if table.splits else TRAIN
                name = locator.find(file, line, folder, split if table.splits or folder else "")
                if locator.is_excluded(name, file):
                    continue
                if name:
                    group = table.groups[at] if table.groups else ""
                    by_image.setdefault(name, []).append(_Row(first + at, line, split, group))
                elif not table.ignored[at]:
                    missing.append(f"{file} (line {line})")
                if len(missing) >= _MISSING_UNTIL_GIVING_UP and not config.skip_unreadable:
                    raise TableError(
                        f"{len(missing)} or more of its files are missing from {root}:"
                        f"{listing(missing)}\nCheck data.root, or set data.skip_unreadable=true "
                        "to train without them."
                    )
        except TableError as error:
            raise UserError(f"Label file {path}: {error}") from None
        tables.append(table)

    found = _one_row_each(dict(sorted(by_image.items())), tables, kind, paths[TRAIN])
    found.missing = missing
    found.notes += tables[0].notes
    found.warnings += tables[0].warnings
    if len(paths) == 1 and not tables[0].splits:
        _split_by_folders(found, sorted(by_image), config, bool(known))
    if unlisted := locator.unlisted(by_image):
        found.warnings.append(
            f"Left out {len(unlisted)} image(s) that {paths[TRAIN]} does not list, such as "
            f"{unlisted[0]}."
        )
    found.warnings += walker.warnings()
    return found


def _joined(tables: Sequence[LabelRows], kind: str) -> tuple[list[str], np.ndarray]:
    """The classes of all the label files, and every row's targets in terms of those."""
    classes = list(dict.fromkeys(name for table in tables for name in table.classes))
    numbers, parts = {name: number for number, name in enumerate(classes)}, []
    for table in tables:
        places = [numbers[name] for name in table.classes]
        if kind == ONE:
            parts.append(np.array([*places, UNLABELLED])[table.targets])
        elif kind == NUMBERS and len(places) < len(classes):
            raise UserError(f"The label files do not all have the columns {', '.join(classes)}.")
        else:
            parts.append(np.zeros((len(table.lines), len(classes)), table.targets.dtype))
            parts[-1][:, places] = table.targets
            parts[-1][np.isnan(table.targets).all(1) & bool(places)] = np.nan
    return classes, np.concatenate(parts)


def _one_row_each(
    by_image: dict[str, list[_Row]], tables: Sequence[LabelRows], kind: str, path: Path
) -> Listing:
    classes, targets = _joined(tables, kind)

    def described(row: _Row) -> str:
        value = targets[row.number]
        label = f"'{visible(classes[value])}'" if kind == ONE else f"{value.tolist()}"
        group = f", group {row.group}," if row.group else ""
        return f"{'' if kind == SEVERAL else label + ' '}in {row.split}{group}"

    conflicts, repeats = [], 0
    for name, (first, *others) in by_image.items():
        for other in others:
            if described(other) != described(first):
                conflicts.append(
                    f"{name}: {described(first)} on line {first.line}, "
                    f"{described(other)} on line {other.line}"
                )
            elif kind == SEVERAL:
                repeats += not (targets[other.number] > targets[first.number]).any()
                targets[first.number] = np.fmax(targets[first.number], targets[other.number])
            else:
                repeats += 1
    if conflicts:
        advice = " For several labels an image, use task=multi_label." if kind == ONE else ""
        raise UserError(
            f"{path} gives files conflicting labels or splits.{advice}{listing(conflicts)}"
        )

    rows = [first for first, *_ in by_image.values()]
    splits = split_codes([row.split for row in rows])
    found = Listing(PackedNames(by_image), splits, classes, targets[[row.number for row in rows]])
    if tables[0].groups:
        found.groups = Coded.of(row.group for row in rows)
    if repeats:
        found.warnings.append(f"{repeats} row(s) of {path} repeat an earlier one and count once.")
    return found


def _split_by_folders(
    found: Listing, names: list[str], config: DataConfig, is_scoring: bool
) -> None:
    """A label file without a split column may still name images in train/ and val/."""
    folders = Coded.of(name.rpartition("/")[0] for name in names)
    splits = [next(filter(None, map(split_of, path.split("/"))), "") for path in folders.values]
    are_split = "" not in splits and len(set(splits)) > 1 and (is_scoring or TRAIN in splits)
    if config.split_column == FROM_FOLDERS and not are_split:
        raise UserError("data.split_column=folders needs every image in train/, val/ or test/.")
    if not are_split or config.split_column not in (None, FROM_FOLDERS):
        return
    found.splits = split_codes(splits)[folders.codes]
    found.notes.append(
        "Each image's split is that of its folder (data.split_column=none mixes them)."
    )
