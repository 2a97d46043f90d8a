"""Match the rows of label files with the images under `data.root`."""

import os
from collections.abc import Collection, Sequence
from copy import deepcopy
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from finetune_app.core.config import DataConfig
from finetune_app.core.errors import UserError, listing
from finetune_app.data.labels.columns import (
    FROM_FOLDERS,
    Locator,
    Roles,
    read_groups,
    read_splits,
    split_in,
)
from finetune_app.data.labels.flags import without_brackets
from finetune_app.data.labels.kind import Labels, stacked
from finetune_app.data.labels.readers import read_table, without_guesses
from finetune_app.data.labels.spec import Conventions
from finetune_app.data.labels.table import Column, NoSuchColumn, Table, TableError
from finetune_app.data.samples import SPLITS, TEST, TRAIN, Coded, PackedNames, Source, split_codes
from finetune_app.data.sources.walk import (
    Globs,
    Walker,
    existing_folder,
    find_masks,
    look_like_masks,
    photo_near,
)
from finetune_app.data.text import is_flag, spelling


class _Row(NamedTuple):
    image: str  # empty if it is missing or excluded
    line: int
    split: str  # empty if the file does not say
    missing: str  # the cell, if the row needs an image and fits none
    is_excluded: bool  # whether data.exclude takes a row that has a label
    group: str = ""


class NoPhotos(UserError):
    """No row of a label file fits a photo under the root."""


def _label_paths(config: DataConfig) -> dict[str, Path]:
    """Each split's label file."""
    keys = ("labels", "validation_labels", "test_labels")
    paths = {}
    for split, key in zip(SPLITS, keys, strict=True):
        if written := getattr(config, key):
            paths[split] = Path(written).expanduser()
            if not paths[split].is_file():
                raise UserError(f"data.{key} is not a file: {paths[split].absolute()}")
    return paths


def images_root(config: DataConfig) -> str:
    """Where relative names start, as an absolute path: `data.root`, or the label files' folder."""
    files = filter(None, (config.labels, config.validation_labels, config.test_labels))
    folders = [config.root] if config.root else [os.path.dirname(file) for file in files]
    return os.path.commonpath([os.path.abspath(os.path.expanduser(f)) for f in folders or ["."]])


def list_label_files(
    config: DataConfig,
    kind: type[Labels],
    known: Sequence[str] = (),
    conventions: Conventions | None = None,
    is_addition: bool = False,
) -> Source:
    """`known` and `conventions` are a trained model's, or of the labels that these add to."""
    paths = _label_paths(config)
    root = existing_folder(config.root or images_root(config), "data.root")
    conventions = deepcopy(conventions or Conventions())
    # A folder of unlabelled images is excluded so that it is no class. A sheet may label them.
    walker = Walker(None if is_addition else config, paths.values())
    locator = Locator(root, walker)
    rows: list[_Row] = []
    parts: list[Labels] = []
    warnings: list[str] = []
    notes: list[str] = []
    for split, path in paths.items():
        folder = os.path.relpath(path.parent, root) if len(paths) > 1 else ""
        try:  # another split's file is read in terms of the first
            table = without_guesses(read_table(path, config, (locator.exactly, locator.loosely)))
            table = replace(
                table,
                known=parts[0].classes if parts else known,
                is_addition=is_addition,
                conventions=conventions,
                warnings=warnings,
                notes=[] if parts else notes,
            )
            listed, labels = _read(table, locator, kind, folder and split, folder)
        except TableError as error:
            raise UserError(f"Label file {path}: {error}") from error
        rows += listed
        parts.append(labels)
    labels = stacked(parts)
    if excluded := sum(row.is_excluded for row in rows):
        notes.append(f"Left out {excluded:,} labelled row(s) by data.exclude.")

    firsts = _first_rows(rows, labels, paths[TRAIN])
    unlisted = locator.unlisted(firsts)
    masks, mask_warnings = find_masks(root, list(firsts))
    firsts = {name: row for name, row in firsts.items() if name not in masks}
    warnings += mask_warnings + _check_photos(root, list(firsts), paths[TRAIN], config)
    kept = [rows[at] for at in firsts.values()]
    splits = [row.split for row in kept]
    splits = splits if any(splits) else _by_folders(firsts, config, bool(known), notes)

    around = walker.warnings()  # about the files that the rows do not name
    if unlisted:
        some = f"{len(unlisted)} image(s) that {paths[TRAIN]} does not list, such as {unlisted[0]}"
        around.insert(0, f"Left out {some}.")
    missing = [f"{row.missing} (line {row.line})" for row in rows if row.missing]
    # Skipping is the wrong advice where the files may be there under other names.
    are_there = 0 < len(missing) <= sum(split_in(name) != TEST for name in unlisted)
    if (are_there and not config.skip_unreadable) or (missing and not kept):
        raise (UserError if kept else NoPhotos)(
            f"{len(missing)} row(s) of {paths[TRAIN]} fit no image in {root}:"
            f"{listing(missing)}\nCheck data.root and data.file_column, correct the names, "
            f"or delete the rows of images that are gone.{listing(around + warnings)}"
        )
    return Source(
        PackedNames(firsts),
        split_codes(splits),
        labels.take(list(firsts.values())),
        Coded.of(row.group for row in kept) if config.group_column else None,
        root,
        conventions=conventions,
        missing=missing,
        warnings=warnings if is_addition else around + warnings,
        notes=notes,
    )


def locate_images(table: Table, root: Path) -> list[Path]:
    """Each row's image, in a table that needs no labels."""
    locator = Locator(existing_folder(root, "root"), Walker(), lists_all=False)
    roles = Roles(_numbered(table))
    file = roles.file(locator)
    file.refuse("".__eq__, "which cannot be empty.")
    fitting = {cell: locator.exactly(cell) for cell in file.cells}
    # A few rows of lost files would fit other images loosely.
    if table.conventions.has_loose_names and not any(fitting.values()):
        fitting = {cell: locator.loosely(cell) for cell in file.cells}
    file.refuse(lambda cell: not fitting[cell], f"which fits no image in {root.absolute()}.")
    splits = np.full(len(file.codes), "", object)
    if any(len(images) > 1 for images in fitting.values()):
        splits = next(map(read_splits, roles.split()), splits)
    rows = zip(file.map(), file.lines, splits, strict=True)
    return [root / _one_of(fitting[cell], cell, line, split, locator) for cell, line, split in rows]


def _read(
    table: Table, locator: Locator, kind: type[Labels], split: str, folder: str
) -> tuple[list[_Row], Labels]:
    """Where each split has a label file, `split` and `folder` are this one's."""
    table = _numbered(table)
    columns = [without_brackets(column, table) for column in table.columns]
    if kind.are_lists:  # where a list of one is a list, unless it is a flag
        pairs = zip(table.columns, columns, strict=True)
        columns = [bare if _are_flags(bare, table) else written for written, bare in pairs]
    table = replace(table, columns=columns)
    roles = Roles(table)
    file, split_column, chosen = roles.file(locator), roles.split(), roles.labels(kind)
    for column in (file, *roles.group):
        column.refuse("".__eq__, "which cannot be empty. Fill it in, or delete the row.")
        column.refuse_open_quote()
    has_splits = split_column and split in ("", TRAIN)
    splits = read_splits(*split_column) if has_splits else np.full(len(file.codes), split, object)
    groups = list(map(read_groups, roles.group))
    repeats = len(set(zip(file.codes, chosen.columns[0].codes, strict=True))) > len(file.cells)
    labels = kind.read(replace(chosen, may_await=splits == TEST, has_row_for_each=repeats))

    fitting = {cell: locator.exactly(cell, folder) for cell in file.cells}
    is_loose = not any(fitting.values())
    if is_loose:
        fitting = {cell: locator.loosely(cell) for cell in fitting}
        taken = (f"{cell} is taken for {own[0]}" for cell, own in fitting.items() if own)
        said = table.warnings if table.conventions.has_loose_names is False else table.notes
        said.extend(f"No name is exact. For one, {pair}." for pair in islice(taken, 1))
    if table.conventions.has_loose_names is None:
        table.conventions.has_loose_names = is_loose
    rows = []
    unwanted = Globs(table.config.exclude)
    fields = file.map(), file.lines, splits, labels.labelled, *groups
    for cell, line, row_split, is_labelled, *group in zip(*fields, strict=True):
        images = fitting[cell]
        if len(images) > 1:  # an addition's are listed without data.exclude
            images = [name for name in images if not unwanted.fit(name)] or images
        image = _one_of(images, cell, line, row_split, locator)
        if locator.excludes(image or cell):
            rows.append(_Row("", line, row_split, "", is_labelled, *group))
        else:
            missing = cell if is_labelled and not image else ""
            rows.append(_Row(image, line, row_split, missing, False, *group))
    return rows, labels


def _are_flags(column: Column, table: Table) -> bool:
    return all(cell and is_flag(cell) and cell not in table.known for cell in column.cells)


def _numbered(table: Table) -> Table:
    """A DataFrame of a file without a header has its columns' numbers for one."""
    is_numbered = table.conventions.has_header is False and all(map(str.isdecimal, table.header))
    return replace(table, has_header=False) if is_numbered else table


def _one_of(images: list[str], cell: str, line: int, split: str, locator: Locator) -> str:
    """The image that a row means, of those that its cell fits. Empty if there is none."""
    if len(images) > 1:
        images = [name for name in images if split and split_in(name) == split] or images
    if len(images) > 1:
        images = [name for name in images if name not in locator.masks] or images
    if len(images) > 1:
        raise TableError(
            f"'{cell}' on line {line} could be {' or '.join(images[:3])}. Write its whole path "
            "with the extension, or narrow the images down with data.root or data.exclude."
        )
    return "".join(images)


def _check_photos(root: Path, names: list[str], path: Path, config: DataConfig) -> list[str]:
    """Label files often lie among the masks, which have the names of their photos."""
    if not look_like_masks(root, names):
        return []
    finding = f"The images that {path} names look like masks, such as {root / names[0]}."
    if not config.root and (photo := photo_near(root, names[0])):
        raise NoPhotos(
            f"{finding} For the photos, such as {photo}, set data.root to their folder. To use "
            f"the masks, set data.root={root}"
        )
    return [f"{finding} If they are, set data.root to the folder of the photos."]


def _by_folders(
    images: Collection[str], config: DataConfig, is_scoring: bool, notes: list[str]
) -> list[str]:
    """A label file without a split column may still name images in train/ and val/."""
    splits = list(map(split_in, images))
    are_split = "" not in splits and len(set(splits)) > 1 and (is_scoring or TRAIN in splits)
    if are_split and config.split_column in (None, FROM_FOLDERS):
        notes.append(
            "Each image's split is that of its folder (data.split_column=none mixes them)."
        )
        return splits
    if config.split_column == FROM_FOLDERS:
        problem = "data.split_column=folders needs every image in train/, val/ or test/."
        raise UserError(problem) from NoSuchColumn("split_column", problem)
    return [TRAIN] * len(images)


def _first_rows(rows: list[_Row], labels: Labels, path: Path) -> dict[str, int]:
    """Each image's first row, in order of name. It gets the labels of the others."""

    def described(at: int) -> str:
        where = f"in {rows[at].split or TRAIN}{rows[at].group and f', group {rows[at].group},'}"
        return where if labels.are_lists else f"'{spelling(labels.text(at))}' {where}"

    firsts: dict[str, int] = {}
    conflicts = []
    for at, row in enumerate(rows):
        if row.image and (first := firsts.setdefault(row.image, at)) != at:
            if described(at) != described(first):
                both = (f"{described(own)} on line {rows[own].line}" for own in (first, at))
                conflicts.append(f"{row.image}: {', '.join(both)}")
            else:
                labels.merge(first, at)
    if conflicts:
        advice = " For several labels an image, use task=multi_label." * (labels.targets.ndim == 1)
        raise UserError(f"{path} gives conflicting labels or splits.{advice}{listing(conflicts)}")
    return dict(sorted(firsts.items()))
