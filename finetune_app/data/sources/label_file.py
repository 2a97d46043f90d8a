"""Turn a table into samples: each row's image under `data.root`, its labels, split and group.

`read_samples` does so for training, `evaluate` and `suggest` alike, whichever file or DataFrame the
table came from. `read_images` finds just the images, for `predict`. `list_label_files` makes a
`Source` of the label files in a config.
"""

import os
from collections.abc import Collection, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from finetune_app.core.config import DataConfig
from finetune_app.core.errors import UserError, counted, listing
from finetune_app.data.labels.columns import (
    FROM_FOLDERS,
    Locator,
    Roles,
    read_groups,
    read_splits,
    split_in,
)
from finetune_app.data.labels.flags import without_brackets
from finetune_app.data.labels.from_names import label_in_name
from finetune_app.data.labels.kind import Labels, stacked
from finetune_app.data.labels.one_class import OneClass
from finetune_app.data.labels.readers import read_label_file, without_guesses
from finetune_app.data.labels.spec import Conventions, LabelSpec
from finetune_app.data.labels.table import Column, NoSuchColumn, Table, TableError
from finetune_app.data.samples import (
    TEST,
    TRAIN,
    VALIDATION,
    Coded,
    PackedNames,
    Source,
    split_codes,
)
from finetune_app.data.sources.folders import is_generic, split_named_in, split_of
from finetune_app.data.sources.walk import (
    Globs,
    Walker,
    existing_folder,
    find_masks,
    look_like_masks,
    photo_near,
)
from finetune_app.data.text import is_flag, normalized, spelling

if TYPE_CHECKING:
    import pandas as pd

_LABEL_FILE_KEYS = {TRAIN: "labels", VALIDATION: "validation_labels", TEST: "test_labels"}


class NoPhotos(UserError):
    """No row of a label file fits a photo under the root."""


@dataclass(frozen=True)
class Context:
    """What is needed to read a table, and is not stored in its LabelSpec."""

    locator: Locator
    kind: type[Labels] = OneClass
    known: Sequence[str] = ()  # a model's classes, or those of the first label file
    is_addition: bool = False  # whether its labels add to those of another file
    group_column: str | None = None
    exclude: Sequence[str] = ()
    # Where each split has its own label file: this one's split, and its folder from the root.
    split: str = ""
    folder: str = ""
    may_add_outputs: bool = False  # to the known ones, as in an update


class Row(NamedTuple):
    image: str  # its path from the root. Empty if it is missing or excluded
    line: int
    split: str  # empty if the table does not say
    group: str
    missing: str = ""  # the cell, if the row needs an image and fits none
    is_excluded: bool = False  # whether data.exclude takes a row that has a label


class Samples(NamedTuple):
    """One for each row of a table."""

    rows: list[Row]
    labels: Labels
    warnings: list[str]
    notes: list[str]


def read_samples(frame: "pd.DataFrame", spec: LabelSpec, context: Context) -> Samples:
    """`frame` comes from a reader. What it shows fills in the conventions of `spec`."""
    table = _as_table(frame, spec, context)
    roles = Roles(table)
    file = roles.file(context.locator)
    split_columns = roles.split()
    label_table = _labels_in_paths(file, roles, table, context) or roles.labels(context.kind)
    for column in (file, *roles.group):
        column.refuse_empty()
        column.refuse_open_quote()
    splits = np.full(len(frame), context.split, object)
    if split_columns and context.split in ("", TRAIN):
        splits = read_splits(split_columns[0])
    groups = read_groups(roles.group[0]) if roles.group else [""] * len(frame)

    image_label_pairs = set(zip(file.codes, label_table.columns[0].codes, strict=True))
    label_table = replace(
        label_table,
        may_be_unlabelled=splits == TEST,
        has_row_per_label=len(image_label_pairs) > len(file.cells),
    )
    labels = context.kind.read(label_table)

    matches = _match_cells(file, table, context)
    rows = []
    columns = zip(file.map(), file.lines, splits, groups, labels.labelled, strict=True)
    for cell, line, split, group, is_labelled in columns:
        image = _choose_image(matches[cell], cell, line, split, context.locator)
        if context.locator.excludes(image or cell):
            rows.append(Row("", line, split, group, is_excluded=is_labelled))
        elif is_labelled and not image:
            rows.append(Row("", line, split, group, missing=cell))
        else:
            rows.append(Row(image, line, split, group))
    return Samples(rows, labels, table.warnings, table.notes)


def read_images(frame: "pd.DataFrame", spec: LabelSpec, locator: Locator) -> list[str]:
    """Each row's image, as a path from the root. None may be missing, as each gets an answer."""
    roles = Roles(_as_table(frame, spec, Context(locator)))
    file = roles.file(locator)
    file.refuse_empty()
    matches = {cell: locator.exactly(cell) for cell in file.cells}
    # Only as training did, since a few rows of lost files would fit other images loosely.
    if spec.conventions.has_loose_names and not any(matches.values()):
        matches = {cell: locator.loosely(cell) for cell in file.cells}
    problem = f"which fits no image in {locator.root.absolute()}."
    file.refuse(lambda cell: not matches[cell], problem)

    splits = np.full(len(frame), "", object)
    is_ambiguous = any(len(images) > 1 for images in matches.values())
    if is_ambiguous and (split_columns := roles.split()):
        splits = read_splits(split_columns[0])
    rows = zip(file.map(), file.lines, splits, strict=True)
    return [_choose_image(matches[cell], cell, line, split, locator) for cell, line, split in rows]


def _labels_in_paths(file: Column, roles: Roles, table: Table, context: Context) -> Table | None:
    """By `data.label_pattern`, or for a bare list of paths by their folders. Else None."""
    pattern = table.config.label_pattern
    # A later file's own labels count, whatever the pattern was that training used.
    if roles.has_more_columns and (table.known or not pattern):
        return None
    paths = [next(iter(context.locator.exactly(cell, context.folder)), cell) for cell in file.cells]

    if pattern:
        labels = [label_in_name(path, pattern) for path in paths]
        if not any(labels):
            problem = f"data.label_pattern={pattern} fits no file's name, such as {paths[0]}."
            raise NoSuchColumn("label_pattern", problem)
        table.notes.append("The labels are from the files' names (data.label_pattern).")
    else:
        labels = [_class_folder(context.locator.root / path) for path in paths]
        is_enough = len(set(labels)) > 1 or set(labels) <= set(table.known)
        if context.kind is not OneClass or table.is_addition or "" in labels or not is_enough:
            return None
        table.notes.append("The labels are the names of the images' folders.")
    coded = Coded.of(labels)
    column = Column("label", coded.values, coded.codes[file.codes], file.lines)
    config = replace(table.config, empty_labels="unlabelled", plain_labels=not pattern)
    return replace(table, columns=[column], config=config)


def _class_folder(image: Path) -> str:
    """Its folder, or the one above `images/`. Empty for a split's folder."""
    folder = Path(os.path.abspath(image)).parent
    if is_generic(folder.name):
        folder = folder.parent
    return "" if split_of(folder.name) else normalized(folder.name)


def _as_table(frame: "pd.DataFrame", spec: LabelSpec, context: Context) -> Table:
    config = DataConfig(**spec.keys, group_column=context.group_column)
    table = replace(
        without_guesses(Table.of(frame, config)),
        known=context.known,
        is_addition=context.is_addition,
        may_add_outputs=context.may_add_outputs,
        conventions=spec.conventions,
    )
    # A DataFrame of a file without a header has its columns' numbers for one.
    if spec.conventions.has_header is False and all(map(str.isdecimal, table.header)):
        table = replace(table, has_header=False)

    columns = []
    for column in table.columns:
        bare = without_brackets(column, table)
        # Under multi_label, a list of one is a list, unless it is a flag.
        is_list = context.kind.are_lists and not _holds_flags(bare, table)
        columns.append(column if is_list else bare)
    return table.with_columns(columns)


def _holds_flags(column: Column, table: Table) -> bool:
    return all(cell and is_flag(cell) and cell not in table.known for cell in column.cells)


def _match_cells(file: Column, table: Table, context: Context) -> dict[str, list[str]]:
    """The images that each distinct cell could mean: loosely, if no cell fits one exactly."""
    conventions = table.conventions
    matches = {cell: context.locator.exactly(cell, context.folder) for cell in file.cells}
    is_loose = not any(matches.values())
    if is_loose:
        matches = {cell: context.locator.loosely(cell) for cell in file.cells}
        example = next((cell for cell in matches if matches[cell]), None)
        if example is not None:
            messages = table.warnings if conventions.has_loose_names is False else table.notes
            pair = f"{example} is taken for {matches[example][0]}"
            messages.append(f"No name is exact. For one, {pair}.")
    if conventions.has_loose_names is None:
        conventions.has_loose_names = is_loose

    excluded = Globs(context.exclude)
    for cell, images in matches.items():
        if len(images) > 1:  # an addition's images are listed without data.exclude
            matches[cell] = [image for image in images if not excluded.fit(image)] or images
    return matches


def _choose_image(images: list[str], cell: str, line: int, split: str, locator: Locator) -> str:
    """The image that a row means, of those that its cell fits. Empty if there is none."""
    if len(images) > 1 and split:
        images = [image for image in images if split_in(image) == split] or images
    if len(images) > 1:
        images = [image for image in images if image not in locator.masks] or images
    if len(images) > 1:
        raise TableError(
            f"'{cell}' on line {line} could be {' or '.join(images[:3])}. Write its whole path "
            "with the extension, or narrow the images down with data.root or data.exclude."
        )
    return images[0] if images else ""


# From the rows of label files to a source, which has each image once


def list_label_files(
    config: DataConfig,
    kind: type[Labels],
    known: Sequence[str] = (),
    conventions: Conventions | None = None,
    is_addition: bool = False,
    may_add_outputs: bool = False,
) -> Source:
    """`known` and `conventions` are a trained model's, or of the labels that these add to.

    Without a label file, the root's own listing stands for one, as `data.label_pattern` needs.
    """
    root = Path(config.root or images_root(config)).expanduser()
    paths = _label_paths(config) or {TRAIN: root}
    main_file = paths[TRAIN]
    existing_folder(root, "data.root")
    spec = LabelSpec.of(config, deepcopy(conventions))
    # A folder of unlabelled images is excluded so that it is no class. A sheet may label them.
    walker = Walker(() if is_addition else config.exclude, paths.values())
    locator = Locator(root, walker)
    context = Context(locator, kind, known, is_addition, config.group_column, config.exclude)
    context = replace(context, may_add_outputs=may_add_outputs)
    rows, labels, warnings, notes = _read_files(paths, spec, context)
    if excluded := sum(row.is_excluded for row in rows):
        notes.append(f"Left out {counted(excluded, 'labelled row')} by data.exclude.")

    row_of = _merge_repeated_images(rows, labels, main_file)
    unlisted = locator.unlisted(row_of)
    masks, mask_warnings = find_masks(root, list(row_of))
    row_of = {image: index for image, index in row_of.items() if image not in masks}
    warnings += mask_warnings + _check_for_masks(root, list(row_of), main_file, config)
    kept = [rows[index] for index in row_of.values()]
    splits = [row.split for row in kept]
    if not any(splits):
        splits = _splits_by_folder(row_of, config, bool(known), notes)

    about_other_files = walker.warnings()
    if unlisted:
        where = f"that {main_file} does not list" if config.labels else "beside the split folders"
        left_out = f"Left out {counted(len(unlisted), 'image')} {where}"
        about_other_files.insert(0, f"{left_out}, such as {unlisted[0]}.")
    missing = [f"{row.missing} (line {row.line})" for row in rows if row.missing]
    # Skipping is the wrong advice where the files may be there under other names.
    may_be_misnamed = len(missing) <= sum(split_in(image) != TEST for image in unlisted)
    if missing and (not kept or (may_be_misnamed and not config.skip_unreadable)):
        error_type = UserError if kept else NoPhotos
        raise error_type(
            f"In {main_file}, {counted(len(missing), 'row', 'fit')} no image in {root}:"
            f"{listing(missing)}\nCheck data.root and data.file_column, correct the names, "
            f"or delete the rows of images that are gone.{listing(about_other_files + warnings)}"
        )
    return Source(
        PackedNames(row_of),
        split_codes(splits),
        labels.take(list(row_of.values())),
        Coded.of(row.group for row in kept) if config.group_column else None,
        root,
        conventions=spec.conventions,
        missing=missing,
        warnings=warnings if is_addition else about_other_files + warnings,
        notes=notes,
    )


def images_root(config: DataConfig) -> str:
    """Where relative names start, as an absolute path: `data.root`, or the label files' folder."""
    if config.root:
        folders = [config.root]
    else:
        files = [getattr(config, key) for key in _LABEL_FILE_KEYS.values()]
        folders = [os.path.dirname(file) for file in files if file] or ["."]
    return os.path.commonpath([os.path.abspath(os.path.expanduser(path)) for path in folders])


def _label_paths(config: DataConfig) -> dict[str, Path]:
    """Each split's label file."""
    paths = {}
    for split, key in _LABEL_FILE_KEYS.items():
        if written := getattr(config, key):
            paths[split] = Path(written).expanduser()
            if not paths[split].is_file():
                raise UserError(f"data.{key} is not a file: {paths[split].absolute()}")
    return paths


def _read_files(paths: dict[str, Path], spec: LabelSpec, context: Context) -> Samples:
    """The rows, labels and warnings of all the files, and the notes on the first."""
    locator = context.locator
    config = DataConfig(**spec.keys)
    files: list[Samples] = []
    for split, path in paths.items():
        if len(paths) > 1:
            folder = os.path.relpath(path.parent, locator.root)
            context = replace(context, split=split, folder=folder)
        try:
            if path.is_dir():
                frame = _listing(locator)
            else:
                frame = read_label_file(path, config, (locator.exactly, locator.loosely))
            files.append(read_samples(frame, spec, context))
        except TableError as error:
            what = "Folder" if path.is_dir() else "Label file"
            raise UserError(f"{what} {path}: {error}") from error
        # Another split's file is read in terms of the first.
        context = replace(context, known=files[0].labels.classes)
    rows = [row for samples in files for row in samples.rows]
    warnings = [warning for samples in files for warning in samples.warnings]
    labels = stacked([samples.labels for samples in files])
    return Samples(rows, labels, warnings, files[0].notes)


def _listing(locator: Locator) -> "pd.DataFrame":
    """Every image under the root, with the split that its outermost folder names."""
    import pandas as pd

    if not locator.images:
        raise TableError("it holds no images.")
    frame = pd.DataFrame({"file": list(locator.images)}, dtype=object)
    splits = [split_named_in(image.rpartition("/")[0].partition("/")[0]) for image in frame.file]
    if TRAIN in splits:
        frame = frame.assign(split=splits).dropna()
    return frame


def _merge_repeated_images(rows: list[Row], labels: Labels, path: Path) -> dict[str, int]:
    """Each image's first row, in order of name. That row gets the labels of the others."""

    def describe(index: int) -> str:
        """All that two rows of one image must agree in."""
        row = rows[index]
        text = f"in {row.split or TRAIN}"
        if row.group:
            text += f", group {row.group},"
        return text if labels.are_lists else f"'{spelling(labels.text(index))}' {text}"

    row_of: dict[str, int] = {}
    conflicts = []
    for index, row in enumerate(rows):
        if not row.image:
            continue
        first = row_of.setdefault(row.image, index)
        if first == index:
            continue
        if describe(index) == describe(first):
            labels.merge(first, index)
        else:
            conflicts.append(
                f"{row.image}: {describe(first)} on line {rows[first].line}, "
                f"{describe(index)} on line {row.line}"
            )
    if conflicts:
        problem = f"{path} gives conflicting labels or splits."
        if labels.targets.ndim == 1:
            problem += " For several labels an image, use task=multi_label."
        raise UserError(problem + listing(conflicts))
    return dict(sorted(row_of.items()))


def _check_for_masks(root: Path, images: list[str], path: Path, config: DataConfig) -> list[str]:
    """Label files often lie among the masks, which have the names of their photos."""
    if not look_like_masks(root, images):
        return []
    finding = f"The images that {path} names look like masks, such as {root / images[0]}."
    photo = None if config.root else photo_near(root, images[0])
    if photo:
        raise NoPhotos(
            f"{finding} For the photos, such as {photo}, set data.root to their folder. To use "
            f"the masks, set data.root={root}"
        )
    return [f"{finding} If they are, set data.root to the folder of the photos."]


def _splits_by_folder(
    images: Collection[str], config: DataConfig, is_scoring: bool, notes: list[str]
) -> list[str]:
    """A label file without a split column may still name images in train/ and val/."""
    splits = [split_in(image) for image in images]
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
