"""Match the rows of label files with the images under `data.root`."""

import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from finetune_app.config import DataConfig
from finetune_app.data.labels.columns import FROM_FOLDERS, Roles, read_groups, read_splits
from finetune_app.data.labels.kind import Labels, stacked
from finetune_app.data.labels.locate import Locator, split_in
from finetune_app.data.labels.reading import read_table
from finetune_app.data.labels.suggested import without_guesses
from finetune_app.data.labels.table import Table, TableError
from finetune_app.data.samples import SPLITS, TEST, TRAIN, Coded, PackedNames, Source, split_codes
from finetune_app.data.text import spelling
from finetune_app.data.walk import Walker, existing_folder
from finetune_app.runtime.errors import UserError, listing


class _Row(NamedTuple):
    image: str  # empty if it is missing or excluded
    line: int
    split: str  # empty if the file does not say
    missing: str  # the cell, if the row needs an image and fits none
    group: str = ""


def _label_paths(config: DataConfig) -> tuple[Path, dict[str, Path]]:
    """The root of the images, and each split's label file."""
    paths = {}
    for split, key in zip(SPLITS, ("labels", "validation_labels", "test_labels"), strict=True):
        if written := getattr(config, key):
            paths[split] = Path(written).expanduser()
            if not paths[split].is_file():
                raise UserError(f"data.{key} is not a file: {paths[split].absolute()}")
    above = os.path.commonpath([os.path.abspath(path.parent) for path in paths.values()])
    return existing_folder(config.root or above, "data.root"), paths


def list_label_files(
    config: DataConfig, kind: type[Labels], known: Sequence[str] = (), is_addition: bool = False
) -> Source:
    """`known` are the classes of a trained model, or of the labels that these add to."""
    root, paths = _label_paths(config)
    locator = Locator(root, walker := Walker(config, paths.values()))
    rows: list[_Row] = []
    tables: list[Table] = []
    parts: list[Labels] = []
    for split, path in paths.items():
        folder = os.path.relpath(path.parent, root) if len(paths) > 1 else ""
        try:  # another split's file is read in terms of the first
            table = without_guesses(read_table(path, config, (locator.exactly, locator.loosely)))
            terms = parts[0].classes if parts else known
            tables.append(replace(table, known=terms, is_addition=is_addition))
            own, labels = _read(tables[-1], locator, kind, folder and split, folder)
        except TableError as error:
            raise UserError(f"Label file {path}: {error}") from None
        rows += own
        parts.append(labels)
    table, labels = tables[0], stacked(parts)

    firsts = _first_rows(rows, labels, paths[TRAIN])
    kept = [rows[at] for at in firsts.values()]
    splits = [row.split for row in kept]
    splits = splits if any(splits) else _by_folders(firsts, config, bool(known), table.notes)
    found = Source(
        PackedNames(firsts),
        split_codes(splits),
        labels.take(list(firsts.values())),
        Coded.of(row.group for row in kept) if config.group_column else None,
        root,
        missing=[f"{row.missing} (line {row.line})" for row in rows if row.missing],
        warnings=table.warnings + walker.warnings(),
        notes=table.notes,
    )
    if unlisted := locator.unlisted(firsts):
        some = f"{len(unlisted)} image(s) that {paths[TRAIN]} does not list, such as {unlisted[0]}"
        found.warnings.insert(0, f"Left out {some}.")
    # Skipping is the wrong advice where the files may be there under other names.
    are_there = 0 < len(found.missing) <= sum(split_in(name) != TEST for name in unlisted)
    if (are_there and not config.skip_unreadable) or (found.missing and not kept):
        raise UserError(
            f"{len(found.missing)} row(s) of {paths[TRAIN]} fit no image in {root}:"
            f"{listing(found.missing)}\nCheck data.root and data.file_column, correct the names, "
            f"or delete the rows of images that are gone.{listing(found.warnings)}"
        )
    return found


def _read(
    table: Table, locator: Locator, kind: type[Labels], split: str, folder: str
) -> tuple[list[_Row], Labels]:
    """Where each split has a label file, `split` and `folder` are this one's."""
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
    if not any(fitting.values()):
        fitting = {cell: locator.loosely(cell) for cell in fitting}
        pairs = (f"{cell} is taken for {own[0]}" for cell, own in fitting.items() if own)
        table.notes.extend(f"No name is exact. For one, {pair}." for pair in islice(pairs, 1))
    rows = []
    columns = file.map(), file.lines, splits, labels.labelled, *groups
    for cell, line, own, is_labelled, *group in zip(*columns, strict=True):
        if len(images := fitting[cell]) > 1:
            images = [name for name in images if split_in(name) == own != ""] or images
        if len(images) > 1:
            raise TableError(
                f"'{cell}' on line {line} could be {' or '.join(images[:3])}. Write its whole path "
                "with the extension, or narrow the images down with data.root or data.exclude."
            )
        is_excluded = locator.excludes(*images or [cell])
        missing = cell if is_labelled and not (images or is_excluded) else ""
        rows.append(_Row("" if is_excluded else "".join(images), line, own, missing, *group))
    return rows, labels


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
        raise UserError("data.split_column=folders needs every image in train/, val/ or test/.")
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
